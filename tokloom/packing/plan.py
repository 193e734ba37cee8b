"""The plan of a split: which pieces of which examples share a row, and what is dropped.

The kept examples lie end to end in a stream, and a piece is a stretch of one example between two cuts.
"""

from bisect import bisect_left
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tokloom.core.errors import plural
from tokloom.core.settings import Overflow, Strategy
from tokloom.packing.strategies import arrange
from tokloom.store.arrays import Array, Ragged, offsets_of, ranges

BLOCK = 2**14  # pieces that are worked out at a time


class Plan(NamedTuple):
    pieces: Array  # (P, 3): example, start and stop, in row order; int32, or int64 if that is too narrow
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

    `spans` has an entry for each example; its values, integer (images, 2), are each image's [start, stop)
    within its example, in order. Without images the peak is 20 to 32 bytes a piece, result included.
    """
    dtype = np.int32 if max(len(lengths), int(lengths.max(initial=0))) < 2**31 else np.int64
    images, owners = _images(spans)
    limit = max_images or len(images) + 1
    dropped = unfit_examples(lengths, spans, max_len, max_images, overflow)
    gaps = np.fromiter(dropped, np.int64)
    if dropped:
        lengths, kept = np.delete(lengths.astype(dtype), gaps), ~np.isin(owners, gaps)
        images, owners = images[kept], owners[kept] - np.searchsorted(gaps, owners[kept])

    boundaries = offsets_of(lengths)
    images += boundaries[owners, None]
    if strategy == "concat" and not len(images):
        cuts = np.arange(max_len, boundaries[-1], max_len)
    elif strategy == "concat":
        cuts = np.fromiter(_cuts(images, boundaries[:1], boundaries[-1:], max_len, limit), np.int64)
    else:
        over = np.union1d(np.flatnonzero(lengths > max_len), _crowded(owners, limit)[0])
        cuts = np.fromiter(_cuts(images, boundaries[over], boundaries[over + 1], max_len, limit), np.int64)
    following = np.searchsorted(boundaries, cuts)
    inside = boundaries[following] != cuts
    cut_examples = following[inside] - 1
    cut_positions = (cuts[inside] - boundaries[cut_examples]).astype(dtype)
    del boundaries
    count, order = len(lengths) + len(cut_examples), None

    if strategy == "concat":
        # A row starts at each cut, and each earlier cut inside an example has added a piece.
        following += np.cumsum(inside) - inside
        offsets = np.concatenate([[0], following, [count]]) if count else np.zeros(1, np.int64)
        del cuts, following, inside
    else:
        sizes = np.diff(_pieces(lengths, cut_examples, cut_positions, gaps, None)[:, 1:]).ravel()
        counts = np.zeros(count, np.min_scalar_type(-len(images) - 1))
        np.add.at(counts, owners + np.searchsorted(cuts, images[:, 0], side="right"), 1)
        order, offsets = arrange(sizes, counts, strategy, max_len, max_images)
        del sizes, counts
    return Plan(_pieces(lengths, cut_examples, cut_positions, gaps, order), offsets, dropped)


def widths(row_lengths: Array, strategy: Strategy, batch_size: int, max_len: int) -> Array:
    """int64 (rows,): the width that each row is padded to, with batches taken in order."""
    count = len(row_lengths)
    if strategy != "pad":
        return np.full(count, max_len, np.int64)
    longest = np.maximum.reduceat(np.asarray(row_lengths, np.int64), np.arange(0, count, batch_size))
    return longest[np.arange(count) // batch_size]


def _crowded(owners: Array, max_images: int) -> tuple[Array, Array]:
    """The examples with too many images, and how many each has. `owners` is each image's example."""
    examples, counts = np.unique(owners, return_counts=True)
    return examples[counts > max_images], counts[counts > max_images]


def too_large(lengths: Array, owners: Array, max_len: int, max_images: int | None) -> dict[int, str]:
    """The examples that no row holds whole, and why. `owners` is each image's example."""
    reasons = {}
    for example, count in zip(*_crowded(owners, max_images or len(owners)), strict=True):
        reasons[int(example)] = f"more images than pack.max_images: {plural(count, 'image')}"
    for example in np.flatnonzero(lengths > max_len):
        reasons[int(example)] = f"longer than pack.max_len: {lengths[example]} tokens"
    return reasons


def _images(spans: Ragged) -> tuple[Array, Array]:
    """int64 (images, 2), a copy of the spans, and each image's example."""
    images = np.array(spans.values, np.int64).reshape(-1, 2)
    return images, np.searchsorted(spans.offsets[1:], np.arange(len(images)), side="right")


def unfit_examples(
    lengths: Array, spans: Ragged, max_len: int, max_images: int | None, overflow: Overflow
) -> dict[int, str]:
    """Those that get no row. Of several reasons, the one that `overflow: split` would not fix is given."""
    images, owners = _images(spans)
    sizes = images[:, 1] - images[:, 0]
    reasons = too_large(lengths, owners, max_len, max_images) if overflow != "split" else {}
    for image in np.flatnonzero(sizes > max_len):
        reasons[int(owners[image])] = f"an image or clip longer than pack.max_len: {sizes[image]} tokens"
    return dict(sorted(reasons.items()))


def _cuts(images: Array, starts: Array, stops: Array, max_len: int, max_images: int) -> Iterator[int]:
    """Where to cut these stretches of the stream so that each part is as long as a row allows."""
    # A memoryview is searched almost as fast as a list, and holds no Python object for each image.
    image_starts, image_stops = images[:, 0].data, images[:, 1].data
    for start, stop in zip(starts.data, stops.data, strict=True):
        while True:
            cut = start + max_len
            first = bisect_left(image_starts, start)
            after = bisect_left(image_starts, cut, first)
            if after - first > max_images:
                cut = image_starts[first + max_images]
            elif after > first and image_stops[after - 1] > cut:
                cut = image_starts[after - 1]
            if cut >= stop:
                break
            yield (start := cut)


def _pieces(lengths: Array, examples: Array, positions: Array, gaps: Array, order: Array | None) -> Array:
    """(P, 3): the pieces in `order`, or else as in the stream, once `examples` are cut at `positions`.

    `gaps` are the dropped examples, which the result's example numbers skip.
    """
    pieces = np.zeros((len(lengths) + len(examples), 3), positions.dtype)
    cut_pieces = examples + np.arange(len(examples))  # those that end at a cut
    kept_before = gaps - np.arange(len(gaps))
    for first in range(0, len(pieces), BLOCK):
        block = pieces[first : first + BLOCK]
        numbers = np.arange(first, first + len(block)) if order is None else order[first : first + BLOCK]
        cuts = np.searchsorted(cut_pieces, numbers)  # how many come before each piece
        block[:, 0] = numbers - cuts
        block[:, 2] = lengths[block[:, 0]]
        if len(examples):
            starts_at_cut = cut_pieces[cuts - 1] == numbers - 1
            stops_at_cut = cut_pieces.take(cuts, mode="clip") == numbers
            block[starts_at_cut, 1] = positions[cuts[starts_at_cut] - 1]
            block[stops_at_cut, 2] = positions[cuts[stops_at_cut]]
        block[:, 0] += np.searchsorted(kept_before, block[:, 0], side="right")
    return pieces


def plan_sequences(lengths: Ragged, images: Array, max_len: int, max_images: int | None) -> Plan:
    """`lengths` has each record's sequences' tokens, and `images` the images of each of those sequences.

    A piece counts from the start of its record, whose sequences lie end to end.
    """
    owners = np.repeat(np.arange(len(lengths.lengths)), lengths.lengths)
    reasons = too_large(lengths.values, np.repeat(np.arange(len(images)), images), max_len, max_images)
    dropped = {int(owners[sequence]): reason for sequence, reason in sorted(reasons.items())}
    edges = offsets_of(lengths.values)
    starts = edges[:-1] - edges[lengths.offsets[owners]]
    pieces = np.column_stack([owners, starts, starts + lengths.values])[~np.isin(owners, list(dropped))]
    return Plan(pieces, np.arange(len(pieces) + 1), dropped)


def sequence_starts(sequences: Ragged) -> Array:
    """int64: the tokens of its record before each sequence. A row of `sequences` starts with its length."""
    edges = offsets_of(sequences.values[:, 0])
    starts: Array = edges[:-1] - np.repeat(edges[sequences.offsets[:-1]], sequences.lengths)
    return starts


def by_sequence(sequences: Ragged, spans: Ragged) -> tuple[Array, Ragged]:
    """Each sequence's length and its images' spans, from `Sizes.sequences` and the records' spans."""
    lengths, images = sequences.values[:, :2].T
    return lengths, Ragged(
        spans.values - np.repeat(sequence_starts(sequences), images)[:, None], offsets_of(images)
    )


def role_widths(pieces: Array, batch_size: int) -> Array:
    """int64 (rows,): the longest row of the same role in each row's batch, with records taken in order."""
    firsts = np.flatnonzero(pieces[:, 1] == 0)
    counts = np.diff(firsts, append=len(pieces))
    batches = np.repeat(np.arange(len(firsts)) // batch_size, counts)
    _, groups = np.unique(batches * counts.max(initial=0) + ranges(0 * counts, counts), return_inverse=True)
    longest = np.zeros(len(pieces), np.int64)
    np.maximum.at(longest, groups, pieces[:, 2] - pieces[:, 1])
    widths: Array = longest[groups]
    return widths
