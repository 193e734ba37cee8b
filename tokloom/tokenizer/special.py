"""Finds the texts that spell a special token, which may mean that they are in the model's format already."""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

import msgspec
import numpy as np

from tokloom.store.arrays import Array
from tokloom.tokenizer.tokenizer import Loadable, Tokenizer, read_definition

FORMATTED_SHARE = 0.25  # of a source's records; from there on, the user has to say what is meant
_REASONING = ("<think>", "</think>")  # which are read as such


class Spelt(NamedTuple):
    """The records that spell a special token, and the first of them."""

    records: int
    row: int
    token: str


class _Added(msgspec.Struct):
    content: str
    special: bool


class _Definition(msgspec.Struct):
    added_tokens: list[_Added]


def find_spelt(loadable: Loadable, texts: Sequence[str], are_prompts: bool = False) -> Spelt | None:
    """In prompts, a control token like Qwen's <|fim_prefix|> counts too, though it is not special."""
    tokenizer, found = loadable.tokenizer, dict[int, str]()
    place = loadable.place if tokenizer.backend in ("tokenizers", "tiktoken") else None
    named = tuple(tokenizer.special_tokens.values())
    for first, pattern in _patterns(place, tokenizer.sha256, named, tokenizer.matched_tokens, are_prompts):
        for row in [row for row, text in enumerate(texts) if first in text]:
            if match := pattern.search(texts[row]):
                found.setdefault(row, match[0])
    return Spelt(len(found), min(found), found[min(found)]) if found else None


@lru_cache(maxsize=8)
def _patterns(
    place: str | None, sha256: str, named: tuple[str, ...], matched: tuple[str, ...], are_prompts: bool
) -> list[tuple[str, re.Pattern[str]]]:
    """One for each first character, which most texts lack. `sha256` only keys the cache."""
    added = msgspec.json.decode(read_definition(place), type=_Definition).added_tokens if place else []
    tokens = {one.content for one in added if one.special or (are_prompts and one.content.startswith("<|"))}
    wanted = sorted(token for token in tokens.union(named) - {*matched, *_REASONING} if token.strip())
    return [(first, re.compile(_any_of(group))) for first, group in groupby(wanted, lambda token: token[0])]


def _any_of(tokens: Iterable[str]) -> str:
    """A pattern shaped as a trie of these sorted strings, so that a thousand cost no more than one."""
    groups = [(first, list(group)) for first, group in groupby(tokens, lambda token: token[:1])]
    branches = [first and re.escape(first) + _any_of(token[1:] for token in group) for first, group in groups]
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(reversed(branches))})"


def end_with_eos(tokenizer: Tokenizer, texts: Sequence[str]) -> Array:
    """bool: the formatted texts that need no EOS after them. A template may write a line break after it."""
    eos = tokenizer.special_tokens.get("eos_token")
    return np.array([eos is not None and text[-256:].rstrip().endswith(eos) for text in texts], bool)


def undecided(source: str, spelt: int, records: int, first: str, token: str) -> str | None:
    """The question to ask, if so many of a source's records spell a special token that they may mean it."""
    if spelt < FORMATTED_SHARE * records:
        return None
    return (
        f"{first}: holds the model's special token {token}, as {spelt:,} of the {records:,} records of "
        f"{source} hold one; if the text is in the model's format already, set source.formatted: true; to "
        "train on those strings as plain text, set source.formatted: false"
    )
