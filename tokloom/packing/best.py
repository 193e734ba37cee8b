"""The `best` strategy: ever costlier searches, until one comes close to the lower bound."""

from collections import Counter
from functools import partial

import numpy as np

from tokloom.packing.histogram import Histogram, Pattern, Stock, fill_rows, longest_first, row_count
from tokloom.store.arrays import Array

TRIES = {2: 16, 3: 3}  # lengths tried for the shortest of a row's last two or three examples
MOST_IN_ROW = 8  # shorter examples are left to fill the gaps
MAX_PIVOTS = 5000
TOLERANCE = 1e-6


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
