"""Packing by counts: examples of one length and image count are one kind, and equal rows one pattern.

The Python loops here run once a pattern, so their cost hardly grows with the number of examples.
"""

import sys
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tokloom.store.arrays import Array, Ragged, offsets_of


class Items(NamedTuple):
    """What is to be packed. Each item fits in a row of its own."""

    lengths: Array  # integer (N,)
    images: Array  # integer (N,)
    max_len: int
    max_images: int

    @property
    def images_bind(self) -> bool:
        return int(self.images.sum()) > self.max_images

    @property
    def lower_bound(self) -> int:
        """No packing has fewer rows."""
        tokens, images = int(self.lengths.sum()), int(self.images.sum())
        long = int(np.count_nonzero(self.lengths > self.max_len // 2))
        return max(-(-tokens // self.max_len), -(-images // self.max_images), long, 1)


class Histogram(NamedTuple):
    """The kinds, in rising order of length and then of images."""

    lengths: list[int]
    images: list[int]
    counts: list[int]
    max_len: int
    max_images: int


class Pattern(NamedTuple):
    kinds: list[int]  # one entry for each example of the row
    repeats: int


def count_kinds(items: Items, *, by_images: bool) -> tuple[Histogram, Array]:
    """The histogram, and integer (N,): the items by kind, those of one kind in their own order."""
    # Image counts that can never fill a row would only multiply the kinds.
    base = int(items.images.max()) + 1 if by_images else 1
    dtype = np.min_scalar_type((int(items.lengths.max()) + 1) * base)
    keys = items.lengths.astype(dtype) * base + (items.images.astype(dtype) if by_images else 0)
    order = stable_order(keys)
    kinds, counts = np.unique(keys, return_counts=True)
    lengths, images = np.divmod(kinds, base)
    return Histogram(lengths.tolist(), images.tolist(), counts.tolist(), *items[2:]), order


def stable_order(keys: Array) -> Array:
    # numpy sorts 16-bit keys by radix, several times faster.
    order = np.argsort(keys.astype(np.min_scalar_type(int(keys.max())), copy=False), kind="stable")
    return order.astype(np.int32) if len(order) < 2**31 else order


def row_count(patterns: list[Pattern]) -> int:
    return sum(pattern.repeats for pattern in patterns)


def deal(patterns: list[Pattern], order: Array) -> Ragged:
    """The rows of item indices that the patterns describe. `order` is from `count_kinds`."""
    dtype = np.min_scalar_type(max(max(kinds) for kinds, _ in patterns))
    tiled = (np.tile(np.array(kinds, dtype), repeats) for kinds, repeats in patterns)
    slots = stable_order(np.concatenate(list(tiled)))
    values = np.empty_like(order)
    values[slots] = order
    del slots
    sizes = np.repeat([len(kinds) for kinds, _ in patterns], [repeats for _, repeats in patterns])
    return Ragged(values, offsets_of(sizes))


class Shelf:
    """The kinds with one image count, searchable by length."""

    def __init__(self, kinds: list[int], lengths: list[int], counts: list[int], used_up: list[bool]) -> None:
        self.kinds, self.counts, self.used_up = kinds, counts, used_up
        self.lengths = [lengths[kind] for kind in kinds]
        self.below = list(range(-1, len(kinds) - 1))  # learns to skip the kinds that are used up

    def longest(self, room: int) -> int:
        """The longest kind left that fits, or -1."""
        kinds, below = self.kinds, self.below
        at = bisect_right(self.lengths, room) - 1
        while at >= 0 and not self.counts[kinds[at]]:
            lower = below[at]
            # A kind whose last copies are in the open row may yet be put back, so it is not skipped for good.
            if lower >= 0 and self.used_up[kinds[lower]]:
                below[at] = below[lower]
            at = below[at]
        return kinds[at] if at >= 0 else -1


class Stock:
    """What is still to be packed, and the row being filled from it."""

    def __init__(self, histogram: Histogram) -> None:
        self.lengths, self.images, counts, self.max_len, self.max_images = histogram
        self.counts = list(counts)
        self.left = sum(counts)
        groups: dict[int, list[int]] = {}
        for kind, images in enumerate(self.images):
            groups.setdefault(images, []).append(kind)
        self.used_up = [False] * len(counts)
        self.shelves = {n: Shelf(groups[n], self.lengths, self.counts, self.used_up) for n in sorted(groups)}
        self.row: list[int] = []
        self.room, self.slots = self.max_len, self.max_images

    def longest(self, room: int) -> int:
        """The longest kind left within `room` and the row's free image slots, or -1."""
        kind = -1
        for images, shelf in self.shelves.items():
            if images > self.slots:
                break
            kind = max(kind, shelf.longest(room))
        return kind

    def fitting(self, kind: int) -> int:
        """How many of a kind the row can still take."""
        length, images, count = self.lengths[kind], self.images[kind], self.counts[kind]
        return min(count, self.room // length if length else count, self.slots // images if images else count)

    def put(self, kind: int, copies: int = 1) -> None:
        self.row += [kind] * copies
        self.counts[kind] -= copies
        self.room -= self.lengths[kind] * copies
        self.slots -= self.images[kind] * copies

    def put_back(self) -> None:
        kind = self.row.pop()
        self.counts[kind] += 1
        self.room += self.lengths[kind]
        self.slots += self.images[kind]

    def close(self, most: int = sys.maxsize) -> Pattern:
        """Repeat the row as often as the stock allows, to `most` rows in all, and start another."""
        row, uses = self.row, Counter(self.row)
        more = min(most - 1, *(self.counts[kind] // copies for kind, copies in uses.items()))
        for kind, copies in uses.items():
            self.counts[kind] -= copies * more
            self.used_up[kind] = not self.counts[kind]
        self.left -= len(row) * (more + 1)
        self.row, self.room, self.slots = [], self.max_len, self.max_images
        return Pattern(row, more + 1)


def fill_rows(stock: Stock, fill: Callable[[Stock], None]) -> list[Pattern]:
    patterns = []
    while stock.left:
        fill(stock)
        patterns.append(stock.close())
    return patterns


def longest_first(stock: Stock) -> None:
    """Filling one row after another with the longest that fits gives the rows of first-fit decreasing."""
    while (kind := stock.longest(stock.room)) >= 0:
        stock.put(kind, stock.fitting(kind))
