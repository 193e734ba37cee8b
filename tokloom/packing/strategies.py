"""The strategies that put whole items into rows."""

import heapq
from collections.abc import Callable

import numpy as np

from tokloom.packing.best import (
    Items,
    Stock,
    count_kinds,
    deal,
    fewest_rows,
    fill_rows,
    longest_first,
    stable_order,
)
from tokloom.store.arrays import Array, Ragged, offsets_of


def one_each(items: Items) -> Ragged:
    return Ragged(np.arange(len(items.lengths)), np.arange(len(items.lengths) + 1))


def greedy(items: Items) -> Ragged:
    """In order; a row ends at the first item that does not fit."""
    stops = _reach(items.lengths, items.max_len)
    if items.images_bind:
        stops = np.minimum(stops, _reach(items.images, items.max_images))
    starts, start = np.zeros(len(stops) + 1, bool), 0
    while start < len(stops):
        starts[start] = True
        start = stops.item(start)
    starts[-1] = True
    return Ragged(np.arange(len(stops)), np.flatnonzero(starts))


def _reach(sizes: Array, budget: int) -> Array:
    """Where a row would stop, for each item that it could start at."""
    ends = offsets_of(sizes)
    return np.searchsorted(ends[1:], ends[:-1] + budget, side="right")


def binpack(items: Items) -> Ragged:
    """First-fit decreasing."""
    histogram, order = count_kinds(items, by_images=items.images_bind)
    return deal(fill_rows(Stock(histogram), longest_first), order)


def best(items: Items) -> Ragged:
    histogram, order = count_kinds(items, by_images=items.images_bind)
    return deal(fewest_rows(histogram, items.lower_bound), order)


class _Loads:
    """Rows grouped by the images and tokens they hold, so that equally full rows move together."""

    def __init__(self) -> None:
        self.heaps: dict[int, list[int]] = {}  # images -> the token loads that rows with them have
        self.rows: dict[tuple[int, int], list[Array]] = {}

    def add(self, tokens: int, images: int, rows: Array) -> None:
        if (tokens, images) not in self.rows:
            heapq.heappush(self.heaps.setdefault(images, []), tokens)
        self.rows.setdefault((tokens, images), []).append(rows)

    def within(self, tokens: int, images: int) -> list[tuple[int, int]]:
        """The lightest load of each image count, where it is within these limits."""
        return [(heap[0], n) for n, heap in self.heaps.items() if heap and n <= images and heap[0] <= tokens]

    def take(self, tokens: int, images: int, most: int) -> Array:
        """Remove up to `most` rows that have a load from `within`."""
        parts = self.rows[tokens, images]
        rows = parts.pop()
        if len(rows) < most and parts:
            rows = np.concatenate([rows, *parts])
            parts.clear()
        if len(rows) > most:
            parts.append(rows[most:])
        if not parts:
            del self.rows[tokens, images]
            heapq.heappop(self.heaps[images])
        return rows[:most]


def balanced(items: Items) -> Ragged:
    """Longest first into the emptiest row, starting from the fewest rows that could do."""
    (lengths, images, counts, max_len, max_images), order = count_kinds(items, by_images=True)
    all_tokens, all_images = int(items.lengths.sum()), int(items.images.sum())
    loads, opened, chosen = _Loads(), items.lower_bound, []
    loads.add(0, 0, np.arange(opened))
    for length, pictures, left in zip(lengths[::-1], images[::-1], counts[::-1], strict=True):
        while left:
            fitting = loads.within(max_len - length, max_images - pictures)
            if not fitting:
                per_row = min(max_len // max(length, 1), max_images // pictures if pictures else left)
                new = -(-left // per_row)
                loads.add(0, 0, np.arange(opened, opened + new))
                opened += new
                continue
            # To an item with images, a row is as full as its shares of all tokens and all images together.
            tokens, held = min(
                fitting, key=(lambda load: load[0] * all_images + load[1] * all_tokens) if pictures else None
            )
            rows = loads.take(tokens, held, left)
            loads.add(tokens + length, held + pictures, rows)
            chosen.append(rows)
            left -= len(rows)
    row_of = np.concatenate(chosen)
    sizes = np.bincount(row_of)
    return Ragged(order[::-1][stable_order(row_of)], offsets_of(sizes[sizes > 0]))


STRATEGIES: dict[str, Callable[[Items], Ragged]] = {
    "pad": one_each,
    "fixed": one_each,
    "greedy": greedy,
    "binpack": binpack,
    "balanced": balanced,
    "best": best,
}


def arrange(lengths: Array, images: Array, strategy: str, max_len: int, max_images: int | None) -> Ragged:
    """Rows of indices into integer (N,) `lengths` and `images`, whose items each fit in a row."""
    items = Items(lengths, images, max_len, max_images or int(images.sum()) + 1)
    return STRATEGIES[strategy](items) if len(lengths) else one_each(items)
