"""Learns merges: again and again the most frequent pair, and of equally frequent ones the smallest.

A merge makes new pairs only with its own token, and every other count can only fall. So each token's pairs
are listed once, when it is made, and counted again only when they come to the top of a heap.
"""

import heapq
from collections.abc import Iterator

import numpy as np

from tokloom.store.arrays import Array, Ragged
from tokloom.vbpe import kernels

Step = tuple[tuple[int, ...], int]  # a merge, and the tokens that it saves over all grids


def spatial(grids: list[Array], init_size: int, *, ascending: bool = False) -> Iterator[Step]:
    """Merges `(first, second, down, right)`, until no two tokens touch."""
    board, tokens = kernels.Board.of(grids), init_size
    lists: dict[int, tuple[Array, Array]] = {}
    heap: list[tuple[tuple[int, ...], int]] = []

    def offer(token: int, least: int) -> None:
        best = kernels.best_pair(board.cells, *lists[token])
        if -best[0] >= least:
            heapq.heappush(heap, (best, token))
        else:
            del lists[token]

    # Most pairs occur once. They would fill the memory, so they are listed only when no other is left.
    for least in (2, 1):
        anchors = Ragged(*kernels.anchors_by_token(board.cells, tokens))
        for token in np.flatnonzero(anchors.lengths).tolist():
            lists[token] = kernels.list_pairs(board, anchors.entry(token), least, ascending)
            offer(token, least)
        del anchors
        while heap:
            best, token = heapq.heappop(heap)
            if best == kernels.best_pair(board.cells, *lists[token]):
                count, start = -best[0], best[5]
                joined = kernels.join_all(board.cells, lists[token][1][start : start + count], tokens)
                yield best[1:5], len(joined)
                lists[tokens] = kernels.list_pairs(board, joined, least, ascending)
                offer(tokens, least)
                tokens += 1
            offer(token, least)


def being(grids: list[Array], init_size: int) -> Iterator[Step]:
    """Being-VL's merges `(first, second)`: one on the grids, then the rest on the flattened tokens."""
    first = _first_pair(grids, init_size)
    if first is None:
        return
    rows = [kernels.fold(grid.astype(np.int32, order="C"), *first, init_size) for grid in grids]
    yield first, sum(grid.size - row.size for grid, row in zip(grids, rows, strict=True))
    for merge, saved in spatial(rows, init_size + 1, ascending=True):
        yield merge[:2], saved


def _first_pair(grids: list[Array], init_size: int) -> tuple[int, int] | None:
    """Being-VL counts diagonal neighbours too, though it never merges them."""
    keys = []
    for grid in grids:
        wide = grid.astype(np.min_scalar_type(init_size**2))
        for a, b in ((wide[:, :-1], wide[:, 1:]), (wide[:-1], wide[1:]), (wide[:-1, :-1], wide[1:, 1:])):
            keys.append((a * init_size + b)[a < b])
    pairs, counts = np.unique(np.concatenate(keys), return_counts=True)
    return divmod(int(pairs[counts.argmax()]), init_size) if len(pairs) else None
