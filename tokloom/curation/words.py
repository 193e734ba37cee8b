"""Hashes of word n-grams, for many texts at once and with no Python object for each word.

A word is a run of letters, marks and digits, after NFKC and case folding. Chinese and Japanese have no
spaces, so each Han character is a word.
"""

import unicodedata
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from tokloom.store.arrays import Array, Ragged, offsets_of, ranges, scramble

# The classes of characters. A SIGN is an operator only in some places. KANA and THAI stand for all scripts
# without spaces: those of syllables, and those of letters.
UNSEEN, GAP, SPACE, SIGN, SYMBOL, HAN, LETTER, KANA, THAI = range(9)
BATCH_CHARACTERS = 2**17  # whose arrays stay in the processor's cache
_BASE = 0x9E3779B97F4A7C15
_SCRIPTS = {"CJK": HAN, "HIRAGANA": KANA, "KATAKANA": KANA, "KATAKANA-HIRAGANA": KANA}
_SCRIPTS |= dict.fromkeys(("THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN"), THAI)

_classes = np.zeros(0x110000, np.uint8)  # of each code point, filled in as they are met


@lru_cache(maxsize=1)
def _usual_powers() -> tuple[Array, Array]:
    return _powers(4 * BATCH_CHARACTERS)


def _powers(count: int) -> tuple[Array, Array]:
    """Of the base, and of its inverse."""
    ups, downs = (np.full(count, factor, np.uint64).cumprod() for factor in (_BASE, pow(_BASE, -1, 2**64)))
    return ups, downs


class Windows:
    """Hashes any stretch of some integers in constant time, whatever its position."""

    def __init__(self, values: Array) -> None:
        count = len(values)
        ups, self._downs = _usual_powers() if count < 4 * BATCH_CHARACTERS else _powers(count + 1)
        self._sums = np.zeros(count + 1, np.uint64)
        np.cumsum(np.multiply(ups[:count], values, out=self._sums[1:]), out=self._sums[1:])

    def of(self, starts: Array, stops: Array) -> Array:
        hashes: Array = (self._sums[stops] - self._sums[starts]) * self._downs[starts]
        return hashes

    def all(self, size: int) -> Array:
        """Of the stretch that starts at each position."""
        count = max(len(self._sums) - size, 0)
        hashes: Array = (self._sums[size:] - self._sums[:count]) * self._downs[:count]
        return hashes


class Words(NamedTuple):
    folded: str  # the texts, each followed by a line break
    starts: Array  # of each word in `folded`
    stops: Array
    hashes: Ragged  # uint64, an entry for each text
    windows: Windows  # of the words
    points: Array  # of each character, as `classes` is
    classes: Array
    edges: Array  # of the texts in `folded`

    def ngrams(self, size: int) -> Ragged:
        """uint64: each text's runs of `size` words, in order. A shorter text has none."""
        counts = np.maximum(self.hashes.lengths - size + 1, 0)
        return Ragged(self.windows.all(size)[ranges(self.hashes.offsets[:-1], counts)], offsets_of(counts))

    def wholes(self) -> Array:
        """uint64: a hash of each text's words."""
        return self.windows.of(self.hashes.offsets[:-1], self.hashes.offsets[1:])

    def operators(self) -> tuple[Array, Array]:
        """uint64 twice: how many operators and symbols each text has, and a hash of them in their order.

        A hyphen, a slash or a mark of emphasis is none unless it stands as in a formula.
        """
        marks = np.flatnonzero(self.classes - np.uint8(SIGN) <= SYMBOL - SIGN)
        opens = np.diff(marks, prepend=-2) > 1
        firsts = np.flatnonzero(opens)
        starts, stops = marks[firsts], np.append(marks[firsts[1:] - 1], marks[-1:]) + 1
        before, after = self.classes[starts - 1], self.classes[stops]
        has_symbol = np.logical_or.reduceat(self.classes[marks] == SYMBOL, firsts)
        is_operand = self._is_operand(starts - 1, -1, ")]"), self._is_operand(stops, 1, "([")
        is_spaced = (before == SPACE) & (after == SPACE)
        is_unary = (before <= SPACE) & is_operand[1]
        # As in f(x)*size, unlike in x-ray.
        is_joined = (is_operand[0] & is_operand[1]) | (
            (before >= HAN) & (after >= HAN) & (self.points[starts] == ord("*"))
        )
        is_last = (self.points[starts] == ord("!")) & ~is_unary
        counted = np.repeat(has_symbol | (is_spaced | is_unary | is_joined) & ~is_last, stops - starts)
        edges = starts[counted[firsts]].searchsorted(self.edges), marks[counted].searchsorted(self.edges)
        hashes = Windows(self.points[marks[counted]]).of(edges[1][:-1], edges[1][1:])
        return np.diff(edges[0]).astype(np.uint64), hashes

    def _is_operand(self, at: Array, step: int, brackets: str) -> Array:
        """Whether a digit, a bracket or a single letter stands there."""
        points, beyond = self.points[at], self.classes.take(at + step, mode="wrap")
        is_letter = (self.classes[at] == LETTER) & (beyond != LETTER)
        is_bracket = (points == ord(brackets[0])) | (points == ord(brackets[1]))
        is_operand: Array = is_letter | is_bracket | (points - np.uint32(ord("0")) < 10)
        return is_operand

    def quote(self, text: int, first: int, count: int) -> str:
        first += int(self.hashes.offsets[text])
        return " ".join(self.folded[self.starts[first] : self.stops[first + count - 1]].split())


def in_batches(texts: Sequence[str], *, by_characters: bool = False) -> Iterator[Words]:
    """The words of consecutive texts."""
    start = size = 0
    for stop, text in enumerate(texts, 1):
        size += len(text) + 1
        if size >= BATCH_CHARACTERS or stop == len(texts):
            yield words_of(texts[start:stop], by_characters=by_characters)
            start, size = stop, 0


def words_of(texts: Sequence[str], *, by_characters: bool = False) -> Words:
    """With `by_characters`, each character of every script without spaces is a word."""
    normalised = [_folded(text) + "\n" for text in texts]
    folded = "".join(normalised)
    points = np.frombuffer(folded.encode("utf-32-le", "surrogatepass"), "<u4")
    classes = _classify(points)
    inside, joins = classes >= HAN, classes == LETTER if by_characters else classes >= LETTER
    continues = np.zeros(len(points) + 1, bool)  # the word of the character before it
    continues[1:-1] = joins[1:] & joins[:-1]
    starts, stops = np.flatnonzero(inside & ~continues[:-1]), np.flatnonzero(inside & ~continues[1:]) + 1
    hashes, edges = scramble(Windows(points).of(starts, stops), 1), offsets_of(list(map(len, normalised)))
    return Words(
        folded,
        starts,
        stops,
        Ragged(hashes, starts.searchsorted(edges)),
        Windows(hashes),
        points,
        classes,
        edges,
    )


def _folded(text: str) -> str:
    """Most lines of most texts are ASCII, for which this is several times as quick."""
    if text.isascii():
        return text.lower()
    lines = text.split("\n")
    return "\n".join(
        [line.lower() if line.isascii() else unicodedata.normalize("NFKC", line).casefold() for line in lines]
    )


def _classify(points: Array) -> Array:
    classes: Array = _classes.take(points)
    if classes.all():
        return classes
    for point in np.unique(points[classes == UNSEEN]).tolist():
        category = unicodedata.category(character := chr(point))
        if category[0] in "LMN":
            _classes[point] = _SCRIPTS.get(unicodedata.name(character, "").partition(" ")[0], LETTER)
        elif character in "-*/|!~":
            _classes[point] = SIGN
        elif character in "%&^" or category in ("Sm", "Sc", "So"):
            _classes[point] = SYMBOL
        else:
            _classes[point] = SPACE if character.isspace() else GAP
    return _classify(points)
