"""The cutting-stock linear programme of Gilmore and Gomory, on lengths rounded up to a grid.

Where only two or three examples fit in a row, filling each row well uses up the short ones too early.
The programme decides for all rows at once. Its arithmetic is element by element, with no BLAS call or
reordered sum, so every processor takes the same pivots.
"""

from collections import Counter

import numpy as np

from tokloom.packing.histogram import Histogram
from tokloom.store.arrays import Array

MOST_IN_ROW = 8  # shorter examples are left to fill the gaps
MAX_PIVOTS = 5000
TOLERANCE = 1e-6


def solve_templates(histogram: Histogram) -> list[tuple[list[int], int]]:
    """Row templates, each the length limits of a row's examples, and how many such rows to make."""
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
