"""The plan of a split: which pieces of which examples share a row, and what is dropped."""

from bisect import bisect_left
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tokloom.core.settings import Overflow, Strategy
from tokloom.core.terminal import plural
from tokloom.packing.strategies import arrange
from tokloom.store.arrays import Array, Ragged, offsets_of


class Plan(NamedTuple):
    pieces: Array  # int64 (P, 3): example, start and stop, in row order
    offsets: Array  # int64 (rows + 1,), into `pieces`
    dropped: dict[int, str]  # example -> reason


def plan(
    lengths: Array,
    spans: Ragged,
    *,
    strategy: Strategy,
    max_len: int,
    max_images: int | None,
    overflow: Overflow,
) -> Plan:
    """Plan the rows of examples with `lengths` (N,) tokens. No cut falls inside an image.

    `spans` has an entry for each example; its values, int64 (images, 2), are each image's [start, stop)
    within its example, in order.
    """
    lengths = np.asarray(lengths, np.int64)
    spans = Ragged(np.asarray(spans.values, np.int64).reshape(-1, 2), spans.offsets)
    limit = max_images or len(spans.values) + 1
    dropped = _dropped(lengths, spans, max_len, limit, overflow)
    keep = np.ones(len(lengths), bool)
    keep[list(dropped)] = False
    lengths, spans = lengths[keep], spans.select(keep)

    # From here on the examples lie end to end, and a piece is a stretch of that stream.
    borders = offsets_of(lengths)
    images = spans.values + np.repeat(borders[:-1], spans.lengths)[:, None]
    cutter = _Cutter(images[:, 0].tolist(), images[:, 1].tolist(), max_len, limit)
    if strategy == "concat":
        cuts = np.fromiter(cutter.cuts(0, int(borders[-1])), np.int64)
        examples, starts, stops = _pieces(borders, cuts)
        offsets = offsets_of(np.bincount(np.searchsorted(cuts, starts, side="right")))
    else:
        over = np.flatnonzero((lengths > max_len) | (spans.lengths > limit))
        stretches = zip(borders[over].tolist(), borders[over + 1].tolist(), strict=True)
        cuts = np.fromiter((cut for stretch in stretches for cut in cutter.cuts(*stretch)), np.int64)
        examples, starts, stops = _pieces(borders, cuts)
        counts = np.diff(np.searchsorted(images[:, 0], stops), prepend=0)
        order, offsets = arrange(stops - starts, counts, strategy, max_len, max_images)
        examples, starts, stops = examples[order], starts[order], stops[order]
    origins = borders[examples]
    starts -= origins
    stops -= origins
    return Plan(np.stack([np.flatnonzero(keep)[examples], starts, stops], axis=1), offsets, dropped)


def widths(row_lengths: Array, strategy: Strategy, batch_size: int, max_len: int) -> Array:
    """int64 (rows,): the width that each row is padded to, with batches taken in order."""
    count = len(row_lengths)
    if strategy != "pad":
        return np.full(count, max_len, np.int64)
    longest = np.maximum.reduceat(np.asarray(row_lengths, np.int64), np.arange(0, count, batch_size))
    return longest[np.arange(count) // batch_size]


def _dropped(
    lengths: Array, spans: Ragged, max_len: int, max_images: int, overflow: Overflow
) -> dict[int, str]:
    """Where several reasons hold, the one that `overflow: split` would not cure is given."""
    sizes = spans.values[:, 1] - spans.values[:, 0]
    reasons = {}
    if overflow == "drop":
        counts = spans.lengths
        for example in np.flatnonzero(counts > max_images).tolist():
            reasons[example] = f"more images than pack.max_images: {plural(counts[example], 'image')}"
        for example in np.flatnonzero(lengths > max_len).tolist():
            reasons[example] = f"longer than pack.max_len: {lengths[example]} tokens"
    wide = np.flatnonzero(sizes > max_len)
    for example, size in zip(
        np.searchsorted(spans.offsets[1:], wide, side="right"), sizes[wide], strict=True
    ):
        reasons[int(example)] = f"an image longer than pack.max_len: {size} tokens"
    return dict(sorted(reasons.items()))


class _Cutter(NamedTuple):
    starts: list[int]  # of the stream's images
    stops: list[int]
    max_len: int
    max_images: int

    def cuts(self, start: int, stop: int) -> Iterator[int]:
        """Where to cut a stretch of the stream so that each part is as long as a row allows."""
        starts, stops, max_len, max_images = self
        while True:
            cut = start + max_len
            first = bisect_left(starts, start)
            after = bisect_left(starts, cut, first)
            if after - first > max_images:
                cut = starts[first + max_images]
            elif after > first and stops[after - 1] > cut:
                cut = starts[after - 1]
            if cut >= stop:
                return
            yield (start := cut)


def _pieces(borders: Array, cuts: Array) -> tuple[Array, Array, Array]:
    """Each piece's example, and its start and stop in the stream, once the examples are cut."""
    after = np.searchsorted(borders, cuts)
    inside = borders[after] != cuts
    edges = np.insert(borders, after[inside], cuts[inside])
    examples = np.insert(np.arange(len(borders) - 1), after[inside], after[inside] - 1)
    return examples, edges[:-1].copy(), edges[1:]
