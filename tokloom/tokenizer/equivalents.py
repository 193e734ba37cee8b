"""Rewrites a definition that fastokens runs slowly, or not at all, as one that gives the same ids.

Each rewrite comes with what has to be done to the texts, and applies only where no added token is in its way.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import msgspec
import numpy as np

from tokloom.store.arrays import Array, Ragged

Engine = Callable[[Sequence[str]], Ragged]

_DIGITS = {"type": "Digits", "individual_digits": True}
_METASPACE = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


class Equivalent(NamedTuple):
    definition: bytes
    adapted: Callable[[Engine], Engine]  # from the engine that runs it to one for the original's texts


def equivalent(definition: str, reference: Any) -> Equivalent:
    """The added tokens are those of the `tokenizers.Tokenizer`, which may have more than its definition."""
    parts: dict[str, Any] = msgspec.json.decode(definition, type=dict[str, msgspec.Raw])
    steps, normalizer = (msgspec.json.decode(parts[name]) for name in ("pre_tokenizer", "normalizer"))
    added = parts["added_tokens"] = [
        {"id": number, "content": token.content} | {flag: getattr(token, flag) for flag in _FLAGS}
        for number, token in reference.get_added_tokens_decoder().items()
    ]
    matched = [token for token in added if not (token["special"] and reference.encode_special_tokens)]
    adapted = None
    if not (normalizer or any(token["single_word"] or token["lstrip"] for token in matched)):
        if steps == _METASPACE:
            adapted = _without_metaspace(parts, matched)
        elif steps and steps.get("pretokenizers", [])[:1] == [_DIGITS]:
            adapted = _without_digits(parts, matched, steps["pretokenizers"][1:], reference)
    parts |= {"post_processor": None, "model": _with_joined_merges(parts["model"])}
    return Equivalent(msgspec.json.encode(parts), adapted or (lambda engine: engine))


def _with_joined_merges(model: msgspec.Raw) -> dict[str, Any]:
    """Each as one string, unless a token has a space. Loading pairs leaves 50 MB more in a process."""
    parts: dict[str, Any] = msgspec.json.decode(model, type=dict[str, msgspec.Raw])
    if (merges := bytes(parts.get("merges", b""))).startswith(b"[[") and b" " not in merges:
        parts["merges"] = list(map(" ".join, msgspec.json.decode(merges, type=list[tuple[str, str]])))
    return parts


def _without_metaspace(
    parts: dict[str, Any], matched: list[dict[str, Any]]
) -> Callable[[Engine], Engine] | None:
    """Llama 2's and Phi's: each space becomes a mark, and one goes before a text that starts with a word."""
    for token in matched:
        is_spaced = not {" ", "▁"}.isdisjoint(token["content"])
        if token["content"].startswith("▁") or (token["normalized"] and (is_spaced or token["rstrip"])):
            return None
    parts |= {
        "pre_tokenizer": None,
        "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
    }
    bare = (" ", "▁", *(token["content"] for token in matched))
    return lambda engine: (
        lambda texts: engine([text if text.startswith(bare) else text and f"▁{text}" for text in texts])
    )


def _without_digits(
    parts: dict[str, Any], matched: list[dict[str, Any]], rest: list[dict[str, Any]], reference: Any
) -> Callable[[Engine], Engine] | None:
    """SmolVLM2's and StarCoder's: each numeral stands alone, which fastokens does quickly for added tokens.

    0 to 9 become such tokens. A text is cut around any other numeral, and its pieces are tokenised apart.
    """
    digits, numerals = {digit: reference.token_to_id(digit) for digit in "0123456789"}, _Numerals()
    is_byte_level = [(step["type"], step.get("add_prefix_space")) for step in rest] == [("ByteLevel", False)]
    contents = [token["content"] for token in matched]
    is_free = not any(content[0] in digits or len(numerals.in_text(content)) for content in contents)
    # A special token that stays text would hide the digits in it, and is dropped. It may hide no other token.
    hides_none = len(matched) in (0, len(parts["added_tokens"]))
    if not (is_byte_level and is_free and hides_none) or None in digits.values():
        return None
    flags = dict.fromkeys(_FLAGS, False) | {"normalized": True}  # which are matched after the others
    parts["added_tokens"] = matched + [
        {"id": number, "content": digit} | flags for digit, number in digits.items()
    ]
    parts["pre_tokenizer"] = rest[0]

    def run(engine: Engine, texts: Sequence[str]) -> Ragged:
        pieces, firsts = list[str](), [0]
        has_any = numerals.in_texts(texts)
        for at, text in enumerate(texts):
            cuts = (
                [edge for place in numerals.in_text(text).tolist() for edge in (place, place + 1)]
                if at in has_any
                else []
            )
            pieces += [text[start:stop] for start, stop in pairwise([0, *cuts, None])] if cuts else [text]
            firsts.append(len(pieces))
        ids = engine(pieces)
        return Ragged(ids.values, ids.offsets[firsts])

    return lambda engine: lambda texts: run(engine, texts)


class _Numerals:
    """Finds those beyond ASCII.

    The reference is asked about each character, as its Unicode is not Python's.
    """

    def __init__(self) -> None:
        from tokenizers.pre_tokenizers import Digits

        self._split = Digits(individual_digits=True).pre_tokenize_str
        self._known = np.zeros(0x110000, np.int8)  # by code point: 1 for a numeral, -1 for any other

    def in_text(self, text: str) -> Array:
        """Their positions."""
        codes = np.frombuffer(text.encode("utf-32-le"), "<u4")
        places = np.flatnonzero(codes > 127)
        codes = codes[places]
        for code in set(codes[self._known[codes] == 0].tolist()):
            self._known[code] = 1 if len(self._split(f"a{chr(code)}")) > 1 else -1
        return places.compress(self._known[codes] > 0)

    def in_texts(self, texts: Sequence[str]) -> set[int]:
        """Which texts have one."""
        chosen = [at for at, text in enumerate(texts) if not text.isascii()]
        ends = np.cumsum([len(texts[at]) for at in chosen])
        places = self.in_text("".join([texts[at] for at in chosen]))
        return {chosen[at] for at in ends.searchsorted(places, "right").tolist()}
