"""The `best` strategy: ever costlier searches, until one comes close to the lower bound."""

import sys
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from tokloom.store.arrays import Array, Ragged, offsets_of

TRIES = {2: 16, 3: 3}  # lengths tried for the shortest of a row's last two or three examples
MOST_IN_ROW = 8  # shorter examples are left to fill the gaps
MAX_PIVOTS = 5000
TOLERANCE = 1e-6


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


def fewest_rows(histogram: Histogram, bound: int) -> list[Pattern]:
    """Patterns for all examples, never more rows than first-fit decreasing needs. None has under `bound`."""
    best = fill_rows(Stock(histogram), longest_first)
    if row_count(best) > bound + bound // 10_000:
        best = min(best, fill_rows(Stock(histogram), _fill_exactly), key=row_count)
    if row_count(best) > bound + bound // 1000 and any(histogram.images):
        images = sum(held * count for held, count in zip(histogram.images, histogram.counts, strict=True))
        fill = partial(_fill_images_first, quota=-(-images // bound))
        best = min(best, fill_rows(Stock(histogram), fill), key=row_count)
    if row_count(best) > bound + bound // 1000 + 32:
        best = min(best, _follow_templates(histogram), key=row_count)
    return best


def _fill_exactly(stock: Stock) -> None:
    stock.put(stock.longest(stock.room))
    _top_up(stock)


def _top_up(stock: Stock) -> None:
    """Take the longest examples while the room is large, then the few that leave the smallest gap."""
    while (kind := stock.longest(stock.room)) >= 0:
        length = stock.lengths[kind]
        if not length:
            stock.put(kind, stock.fitting(kind))
        elif stock.room > 3 * length:
            stock.put(kind, min(stock.fitting(kind), stock.room // length - 2))
        else:
            for chosen in _closest(stock, 3)[1]:
                stock.put(chosen)


def _closest(stock: Stock, most: int) -> tuple[int, tuple[int, ...]]:
    """The smallest gap found with up to `most` more examples, and their kinds.

    Few examples of even length are tried first, which saves the short ones for gaps that nothing else fits.
    """
    if most == 1:
        kind = stock.longest(stock.room)
        return (stock.room - stock.lengths[kind], (kind,)) if kind >= 0 else (stock.room, ())
    gap, kinds = _closest(stock, most - 1)
    limit = stock.room // most
    for _ in range(TRIES[most]):
        if not gap or (first := stock.longest(limit)) < 0:
            break
        stock.put(first)
        left, others = _closest(stock, most - 1)
        stock.put_back()
        if left < gap:
            gap, kinds = left, (*others, first)
        limit = stock.lengths[first] - 1
    return gap, kinds


def _fill_images_first(stock: Stock, quota: int) -> None:
    """Give a row its share of the images before text takes the room, or the last rows hold images alone."""
    stock.put(stock.longest(stock.room))
    wanted = quota - stock.images[stock.row[0]]
    while wanted > 0:
        shelves = stock.shelves.items()
        fitting = [shelf.longest(stock.room * n // wanted) for n, shelf in shelves if 0 < n <= wanted]
        kind = max(fitting, default=-1)
        if kind >= 0:
            stock.put(kind)
        wanted -= stock.images[kind] if kind >= 0 else 1
    _top_up(stock)


def _follow_templates(histogram: Histogram) -> list[Pattern]:
    """Fill the rows that the linear programme asks for, and pack what its rounding leaves."""
    stock, patterns = Stock(histogram), []
    for limits, rows in _solve_templates(histogram):
        while rows:
            for limit in limits:
                if (kind := stock.longest(limit)) >= 0:
                    stock.put(kind)
            if not stock.row:
                break
            _top_up(stock)
            patterns.append(stock.close(rows))
            rows -= patterns[-1].repeats
    return patterns + fill_rows(stock, _fill_exactly)


def _solve_templates(histogram: Histogram) -> list[tuple[list[int], int]]:
    """Row templates, each the length limits of a row's examples, and how many such rows to make.

    Where only two or three examples fit in a row, filling each row well uses up the short ones too early.
    The cutting-stock linear programme of Gilmore and Gomory decides for all rows at once, on lengths rounded
    up to a grid. It makes no BLAS call and reorders no sum, so every processor takes the same pivots.
    """
    max_len = histogram.max_len
    # A finer grid takes more pivots and leaves more fractions of rows, which only many examples repay.
    cells = min(256 if sum(histogram.counts) > 50_000 else 128, max_len)
    demand: Counter[int] = Counter()
    for length, count in zip(histogram.lengths, histogram.counts, strict=True):
        if length * MOST_IN_ROW >= max_len:
            demand[-(-length * cells // max_len)] += count
    if not demand:
        return []
    sizes = np.array(list(demand))
    columns, rows = _simplex(sizes, np.array(list(demand.values())), cells)
    limits = (sizes * max_len // cells).tolist()
    templates = [sorted((limits[size] for size in column), reverse=True) for column in columns]
    return sorted(zip(templates, np.maximum(rows, 0).astype(np.int64).tolist(), strict=True), reverse=True)


def _simplex(sizes: Array, demand: Array, cells: int) -> tuple[list[list[int]], Array]:
    """The revised simplex method with generated columns: lists of indices into `sizes`, and their rows."""
    copies = cells // sizes
    columns = [[index] * count for index, count in enumerate(copies.tolist())]
    inverse, prices, rows = np.diag(1 / copies), 1 / copies, demand / copies
    rests = np.arange(cells + 1)[:, None] - sizes
    rests[rests < 0] = -1
    for _ in range(MAX_PIVOTS):
        column, worth = _dearest_row(prices, rests, int(sizes[0]))
        if worth <= 1 + TOLERANCE:
            break
        direction = sum((inverse[:, index] for index in column), np.zeros(len(sizes)))
        falling = np.flatnonzero(direction > TOLERANCE)
        if not len(falling):
            break
        out = falling[np.argmin(rows[falling] / direction[falling])]
        pivot, amount = inverse[out] / direction[out], rows[out] / direction[out]
        inverse -= direction[:, None] * pivot
        rows -= direction * amount
        prices -= (worth - 1) * pivot
        inverse[out], rows[out], columns[out] = pivot, amount, column
    return columns, rows


def _dearest_row(prices: Array, rests: Array, shortest: int) -> tuple[list[int], float]:
    """The unbounded knapsack. `rests[room, i]` is the room left after size i, or -1 where it does not fit."""
    cells = len(rests) - 1
    worth = np.append(np.zeros(cells + 1), -np.inf)
    # Rooms less than the shortest size apart do not depend on each other.
    for start in range(shortest, cells + 1, shortest):
        block = slice(start, min(start + shortest, cells + 1))
        worth[block] = (worth[rests[block]] + prices).max(axis=1, initial=0)
    column, room = [], cells
    while worth[room] > 0:
        column.append(int(np.argmax(worth[rests[room]] + prices)))
        room = rests[room, column[-1]]
    return column, float(worth[cells])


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
