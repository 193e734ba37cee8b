"""`export.part_tokens`: where a split's files end.

The content decides, so that a change in one place leaves the files far from it as they were.
"""

import numpy as np

from tokloom.store.arrays import Array, offsets_of, scramble

LEEWAY = 0.1  # of part_tokens, either way


def part_starts(lengths: Array, part_tokens: int | None) -> list[int]:
    """The first document of each file, for documents or rows of these `lengths`. None is ever cut.

    Of the boundaries within the leeway, the one whose neighbours' lengths hash lowest is taken.
    """
    starts = [0]
    if not part_tokens:
        return starts
    edges, leeway = offsets_of(lengths), int(part_tokens * LEEWAY)
    while (goal := int(edges[starts[-1]]) + part_tokens) + leeway < edges[-1]:
        first, last = edges.searchsorted([goal - leeway, goal + leeway + 1])
        if first == last:  # a long document spans the leeway, so its nearer end has to do
            first -= edges[first - 1] > edges[starts[-1]]
            choices = np.arange(first, last + 1)
            ranks = np.zeros(len(choices))
        else:
            choices = np.arange(first, last)
            ranks = scramble(scramble(lengths[choices - 1], 0) + lengths[choices].astype(np.uint64), 0)
        best = choices[np.lexsort((np.abs(edges[choices] - goal), ranks))[0]]
        if edges[best] == edges[-1]:
            break
        starts.append(int(best))
    return starts
