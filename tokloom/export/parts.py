"""`export.part_tokens`: where a split's files end.

The content decides, and not the distance from the start. So a change in one place leaves the other files as
they were, and DVC stores them only once.
"""

import numpy as np

from tokloom.store.arrays import Array, offsets_of


def part_starts(lengths: Array, hashes: Array, part_tokens: int) -> list[int]:
    """The first entry of each file, for documents or rows with these lengths and content hashes, both (N,).

    A range is cut before its entry with the lowest hash, among those that leave two thirds of `part_tokens`
    on both sides. The same is then done to both sides. So a file is within a third of `part_tokens`, unless
    a long entry is in the way. It takes O(N log files).
    """
    edges, least = offsets_of(lengths), -(-2 * part_tokens // 3)
    starts, uncut = [0], [(0, len(lengths))]
    while uncut:
        start, stop = uncut.pop()
        first, last = edges.searchsorted([edges[start] + least, edges[stop] - least + 1]).tolist()
        if first < last:
            candidates = hashes[first:last]
            lowest = np.flatnonzero(candidates == candidates.min())
            cut = first + int(lowest[len(lowest) // 2])
            starts.append(cut)
            uncut += [(start, cut), (cut, stop)]
    return sorted(starts)
