"""The plan for an objective that is not packed. Each sequence is a row, and a record has all of its rows or none."""

import numpy as np

from tokloom.packing.plan import Plan, too_large
from tokloom.store.arrays import Array, Ragged, offsets_of, ranges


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
