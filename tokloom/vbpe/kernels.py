"""The compiled loops of visual BPE. Importing this module imports numba.

They work on a board: the cells of any number of grids, end to end in raster order. A token lies on one or
more cells, the first of which is its anchor. Two tokens that share an edge make a pair `(first, second,
down, right)`: their ids in the order of their anchors, and the step from one anchor to the other. A site is
where a pair occurs: its two anchors.
"""

import heapq
from collections.abc import Callable
from typing import NamedTuple, TypeVar, cast

import numpy as np

from tokloom.core.errors import require
from tokloom.store.arrays import Array, offsets_of

F = TypeVar("F", bound=Callable[..., object])

# A cell's columns: its token's id (GONE unless it is the anchor), its anchor, and the token's next cell.
TOKEN, ANCHOR, RING = range(3)
GONE = -1


def compiled(function: F) -> F:
    return cast(F, require("numba", "vbpe").njit(cache=True)(function))


class Board(NamedTuple):
    cells: Array  # int32 (cells, 3)
    starts: Array  # int64 (grids + 1,)
    widths: Array  # int64 (grids,)
    touching: Array  # int32 (the largest grid's cells, 4): where `_touch` leaves its result

    @classmethod
    def of(cls, grids: list[Array]) -> "Board":
        """Every cell a token of its own."""
        sizes = [grid.size for grid in grids]
        cells = np.empty((sum(sizes), 3), np.int32)
        np.concatenate([grid.reshape(-1) for grid in grids], out=cells[:, TOKEN], casting="unsafe")
        cells[:, ANCHOR] = cells[:, RING] = np.arange(len(cells), dtype=np.int32)
        widths = np.array([grid.shape[1] for grid in grids], np.int64)
        return cls(cells, offsets_of(sizes), widths, np.empty((max(sizes), 4), np.int32))


@compiled
def _touch(board: Board, anchor: int) -> int:
    """Count a token's neighbours, and leave each pair in `board.touching` as two anchors and their step."""
    cells, starts, widths, touching = board
    grid = np.searchsorted(starts, anchor, side="right") - 1
    start, stop, width = starts[grid], starts[grid + 1], widths[grid]
    count, cell = 0, anchor
    while True:
        column = (cell - start) % width
        left, right = cell - (column > 0), cell + (column + 1 < width)
        for beside in (cell - width, left, right, cell + width):
            other = cells[beside, ANCHOR] if start <= beside < stop else anchor
            if other == anchor:
                continue
            first, second = min(anchor, other), max(anchor, other)
            for known in range(count):
                if touching[known, 0] == first and touching[known, 1] == second:
                    break
            else:
                row, col = divmod(first - start, width)
                to_row, to_col = divmod(second - start, width)
                touching[count, 0], touching[count, 1] = first, second
                touching[count, 2], touching[count, 3] = to_row - row, to_col - col
                count += 1
        cell = cells[cell, RING]
        if cell == anchor:
            return count


@compiled
def _join(cells: Array, first: int, second: int, token: int) -> None:
    """Make one token of those at two anchors."""
    cell = second
    while cells[cell, ANCHOR] != first:
        cells[cell, ANCHOR] = first
        cell = cells[cell, RING]
    cells[first, RING], cells[second, RING] = cells[second, RING], cells[first, RING]
    cells[first, TOKEN], cells[second, TOKEN] = token, GONE


@compiled
def anchors_by_token(cells: Array, tokens: int) -> tuple[Array, Array]:
    """The values and offsets of a ragged array: each token's anchors, in raster order."""
    offsets = np.zeros(tokens + 1, np.int64)
    for token in cells[:, TOKEN]:
        offsets[token + 1] += token != GONE
    offsets = np.cumsum(offsets)
    anchors, filled = np.empty(offsets[-1], np.int32), offsets.copy()
    for cell, token in enumerate(cells[:, TOKEN]):
        if token != GONE:
            anchors[filled[token]] = cell
            filled[token] += 1
    return anchors, offsets


@compiled
def list_pairs(board: Board, anchors: Array, least: int, ascending: bool) -> tuple[Array, Array]:
    """The pairs that one token makes with itself and with older tokens, if they occur `least` times.

    Returns int32 (pairs, 6), each a pair, its first row in the sites and its count; and the sites,
    int32 (sites, 2). With `ascending`, a pair's first id must be the smaller.
    """
    cells, touching = board.cells, board.touching
    numbers = {}
    counts: list[int] = []
    seen = []
    for anchor in anchors:
        token = cells[anchor, TOKEN]
        for at in range(_touch(board, anchor)):
            first, second = touching[at, 0], touching[at, 1]
            a, b = cells[first, TOKEN], cells[second, TOKEN]
            if max(a, b) > token or (a == b and second == anchor) or (ascending and a >= b):
                continue
            pair = (a, b, touching[at, 2], touching[at, 3])
            if pair not in numbers:
                numbers[pair] = len(counts)
                counts.append(0)
            number = numbers[pair]
            counts[number] += 1
            seen.append((np.int32(number), first, second))
    pairs, cursors = np.empty((len(counts), 6), np.int32), np.full(len(counts), -1)
    kept = total = 0
    for pair, number in numbers.items():
        if counts[number] >= least:
            pairs[kept, :4] = pair
            pairs[kept, 4], pairs[kept, 5], cursors[number] = total, counts[number], total
            kept, total = kept + 1, total + counts[number]
    sites = np.empty((total, 2), np.int32)
    for index, first, second in seen:
        if cursors[index] >= 0:
            sites[cursors[index], 0], sites[cursors[index], 1] = first, second
            cursors[index] += 1
    return pairs[:kept].copy(), sites


@compiled
def best_pair(cells: Array, pairs: Array, sites: Array) -> tuple[int, int, int, int, int, int]:
    """Of some listed pairs the most frequent, as `(-count, *pair, first row in the sites)`.

    A listed count can only be too high, so a pair is counted again only if it might win.
    """
    best = (0, 0, 0, 0, 0, 0)
    for row in range(len(pairs)):
        if pairs[row, 5] < max(-best[0], 1):
            continue
        a, b, down, right, start, count = pairs[row].astype(np.int64)
        if (-count, a, b, down, right, start) < best:
            stop = start
            for at in range(start, start + count):
                first, second = sites[at, 0], sites[at, 1]
                if cells[first, TOKEN] == a and cells[second, TOKEN] == b:
                    sites[stop, 0], sites[stop, 1] = first, second
                    stop += 1
            pairs[row, 5] = stop - start
            counted = (start - stop, a, b, down, right, start)
            if counted < best:
                best = counted
    return best


@compiled
def join_all(cells: Array, sites: Array, token: int) -> Array:
    """Merge a pair at its sites, and return the new token's anchors. Of two that overlap, the first wins."""
    anchors, count = np.empty(len(sites), np.int32), 0
    for first, second in sites:
        if cells[first, TOKEN] != GONE:
            _join(cells, first, second, token)
            anchors[count] = first
            count += 1
    return anchors[:count]


@compiled
def _queue_merges(
    board: Board,
    anchor: int,
    since: int,
    table: Array,
    firsts: Array,
    queue: list[tuple[int, int, int, int, int]],
) -> None:
    """Queue the merges that a token can make with those anchored from `since` on."""
    cells, touching = board.cells, board.touching
    for at in range(_touch(board, anchor)):
        first, second, down, right = touching[at]
        if first < since:
            continue
        a, b = cells[first, TOKEN], cells[second, TOKEN]
        row, stop = firsts[a], firsts[a + 1]
        row += np.searchsorted(table[1, row:stop], b)
        while row < stop and table[1, row] == b:
            if table[2, row] == down and table[3, row] == right:
                heapq.heappush(queue, (table[4, row], first, second, a, b))
            row += 1


@compiled
def apply_merges(board: Board, table: Array, firsts: Array) -> Array:
    """int32: the tokens that are left, as if each merge were made in turn all over the board.

    `table` is int32 (5, merges): sorted pairs, each with its token. `firsts[a]` is where those of `a` start.
    """
    cells, zero = board.cells, board.cells.dtype.type(0)
    queue = [(zero, zero, zero, zero, zero) for _ in range(0)]  # empty, but of a type that numba can infer
    for cell in range(len(cells)):
        _queue_merges(board, cell, cell, table, firsts, queue)
    while queue:
        token, first, second, a, b = heapq.heappop(queue)
        if cells[first, TOKEN] == a and cells[second, TOKEN] == b:
            _join(cells, first, second, token)
            _queue_merges(board, first, 0, table, firsts, queue)
    tokens: Array = cells[:, TOKEN][cells[:, TOKEN] != GONE]
    return tokens


@compiled
def fold(grid: Array, a: int, b: int, token: int) -> Array:
    """Being-VL's first merge: `a` takes the `b` to its right, else the one below. int32 (1, tokens left)."""
    width, flat = grid.shape[1], grid.flatten()
    for cell in range(len(flat)):
        if flat[cell] == a:
            if (cell + 1) % width and flat[cell + 1] == b:
                flat[cell], flat[cell + 1] = token, GONE
            elif cell + width < len(flat) and flat[cell + width] == b:
                flat[cell], flat[cell + width] = token, GONE
    row: Array = flat[flat != GONE].reshape(1, -1)
    return row
