"""Tokens as a person reads them, for the page and for the terminal."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Literal, NamedTuple

import numpy as np

from tokloom.core.errors import plural, printable
from tokloom.dataset.examples import IGNORE, Examples
from tokloom.dataset.media import Medium
from tokloom.store.arrays import Array
from tokloom.tokenizer.spelling import Speller

Role = Literal["supervised", "context", "image", "gap"]

CHARACTER_TOKENS = 4  # a character has at most four bytes
WORD_CHARACTERS = 120
CODES_SHOWN = 6


class Word(NamedTuple):
    """A token; or the tokens of one character, of one image, or of what is not shown."""

    start: int
    stop: int
    role: Role
    text: str  # holds nothing that a terminal or a browser would obey


def words(
    dataset: Examples, ids: Array, labels: Array, images: Sequence[Medium], limit: int, start: int = 0
) -> list[Word]:
    """At most about `limit` words, from both ends of `ids[start:]`. An image counts as one."""
    opens = np.arange(len(ids)) >= start
    for image in images:
        opens[image.start + 1 : image.stop] = False
    starts, tail = np.flatnonzero(opens), max(limit // 5, 1)
    between = partial(_words, dataset.layout.speller, ids, labels, {image.start: image for image in images})
    if len(starts) <= limit:
        return list(between(start, len(ids)))
    left, right = int(starts[limit - tail]), int(starts[-tail])
    return [*between(start, left), gap(left, right), *between(right, len(ids))]


def gap(start: int, stop: int) -> Word:
    return Word(start, stop, "gap", f"{plural(stop - start, 'token')} not shown")


def _words(
    speller: Speller | None, ids: Array, labels: Array, images: dict[int, Medium], start: int, end: int
) -> Iterator[Word]:
    before = start
    while start < end:
        if image := images.get(start):
            before = stop = image.stop
            supervised = "" if labels[stop - 1] == IGNORE else ", supervised"
            yield Word(start, stop, "image", f"{image.kind}, {plural(stop - start, 'token')}{supervised}")
        else:
            stop, text = _character(speller, ids[before:start].tolist(), ids, start, end)
            role: Role = "context" if labels[stop - 1] == IGNORE else "supervised"
            yield Word(start, stop, role, visible(text[:WORD_CHARACTERS]))
            before = start
        start = stop


def _character(
    speller: Speller | None, before: list[int], ids: Array, start: int, end: int
) -> tuple[int, str]:
    """Where the next whole text stops. Many decoders give a token its space only after another token."""
    if speller is None:
        return start + 1, f"<{ids[start]}>"
    lead, texts = speller.decode(before), []
    for stop in range(start + 1, min(start + CHARACTER_TOKENS, end) + 1):
        text = speller.decode(before + ids[start:stop].tolist())
        texts.append(text.removeprefix(lead))
        if not text.endswith("\ufffd"):
            return stop, texts[-1]
    return start + 1, texts[0]


def visible(text: str) -> str:
    """A user's text on one line."""
    return printable(text).replace("\n", "↵").replace("\t", "⇥")


def token_name(dataset: Examples, token: int) -> str:
    speller = dataset.layout.speller
    return dataset.visual_name(token) or visible((speller and speller.token(token)) or f"<{token}>")


def medium_tokens(dataset: Examples, input_ids: Array, image: Medium) -> str:
    """The start and the end of an image's block of ids, with repeats counted."""
    ids = input_ids[image.start : image.stop]
    starts = np.flatnonzero(np.diff(ids, prepend=-1))
    runs = list(zip(ids[starts].tolist(), np.diff(starts, append=len(ids)).tolist(), strict=True))
    shown = runs if len(runs) <= CODES_SHOWN + 1 else [*runs[:CODES_SHOWN], None, runs[-1]]
    return " ".join(
        token_name(dataset, run[0]) + (f"×{run[1]}" if run[1] > 1 else "") if run else "…" for run in shown
    )
