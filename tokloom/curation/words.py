"""Hashes of word n-grams, for many texts at once and with no Python object for each word.

A word is a run of letters, marks and digits, after NFKC and case folding. Chinese and Japanese have no
spaces, so each Han character is a word.
"""

import unicodedata
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tokloom.store.arrays import Array, Ragged, offsets_of, ranges, scramble

UNSEEN, GAP, LETTER, HAN = range(4)
BATCH_CHARACTERS = 2**18  # whose arrays stay in the processor's cache
_BASE = np.uint64(0x9E3779B97F4A7C15)

_classes = np.zeros(0x110000, np.uint8)  # of each code point, filled in as they are met


class Words(NamedTuple):
    folded: str  # the texts, each followed by a space
    starts: Array  # of each word in `folded`
    stops: Array
    hashes: Ragged  # uint64, an entry for each text

    def ngrams(self, size: int) -> Ragged:
        """uint64: each text's runs of `size` words, in order. A shorter text has none."""
        words, counts = self.hashes.values, np.maximum(self.hashes.lengths - size + 1, 0)
        runs = np.zeros(max(len(words) - size + 1, 0), np.uint64)
        for at in range(size):
            runs *= _BASE
            runs += words[at : at + len(runs)]
        return Ragged(runs[ranges(self.hashes.offsets[:-1], counts)], offsets_of(counts))

    def quote(self, text: int, first: int, count: int) -> str:
        first += int(self.hashes.offsets[text])
        return " ".join(self.folded[self.starts[first] : self.stops[first + count - 1]].split())


def in_batches(texts: Sequence[str]) -> Iterator[Words]:
    """The words of consecutive texts."""
    start = size = 0
    for stop, text in enumerate(texts, 1):
        size += len(text) + 1
        if size >= BATCH_CHARACTERS or stop == len(texts):
            yield words_of(texts[start:stop])
            start, size = stop, 0


def words_of(texts: Sequence[str]) -> Words:
    normalised = [unicodedata.normalize("NFKC", text).casefold() + " " for text in texts]
    folded = "".join(normalised)
    points = np.frombuffer(folded.encode("utf-32-le", "surrogatepass"), "<u4")
    classes = _classify(points)
    inside = classes != GAP
    continues = np.zeros(len(points) + 1, bool)  # the word of the character before it
    continues[1:-1] = (classes[1:] == LETTER) & (classes[:-1] == LETTER)
    starts, stops = np.flatnonzero(inside & ~continues[:-1]), np.flatnonzero(inside & ~continues[1:]) + 1

    lengths = stops - starts
    factors = scramble(np.arange(lengths.max(initial=0)), 0)  # for each position in a word
    terms = factors[ranges(np.zeros_like(lengths), lengths)] * points[inside]
    hashes = scramble(np.add.reduceat(terms, offsets_of(lengths)[:-1]), 1)
    firsts = starts.searchsorted(offsets_of(list(map(len, normalised))))
    return Words(folded, starts, stops, Ragged(hashes, firsts))


def _classify(points: Array) -> Array:
    classes: Array = _classes.take(points)
    if classes.all():
        return classes
    for point in np.unique(points[classes == UNSEEN]).tolist():
        if unicodedata.category(chr(point))[0] not in "LMN":
            _classes[point] = GAP
        else:
            _classes[point] = HAN if unicodedata.name(chr(point), "").startswith("CJK ") else LETTER
    return _classify(points)
