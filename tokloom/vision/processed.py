"""What the image store says of a model that no fast family serves, whose own processor is run instead.

For each image the store holds the ids that the processor writes for it, as runs of equal ids. The tensors are
made by the processor when a batch is built.
"""

import numpy as np
from msgspec import Struct

from tokloom.store.arrays import Array, Ragged, offsets_of

LAYOUT = "processor"
FOLDER = "processor"  # of its files, in the image store
# Ragged arrays: an image's ids as the only one of its example, and as one of several.
BLOCKS = ("ids_alone", "ids_among")


class Processed(Struct, frozen=True, tag="processor"):
    """The grid is 1, and the height and width at which the processor is given the image."""

    name: str  # of the processor's class
    files: tuple[str, ...]  # as `save_pretrained` wrote them
    digest: str  # of those
    markup: str  # what it replaces by an image's tokens
    around: tuple[str, str]  # the plain text that it writes before and after them, which `tokenise` adds
    image_token: int  # stands for one position
    least_tokens: int  # of a small image
    counts_images: bool  # an image's ids depend on whether its example has others
    packable: bool  # no tensor ties an image to a whole row
    budget: int | None = None


def as_runs(ids: Array) -> Array:
    """int32 (runs, 2): each id, and how often it is repeated."""
    starts = np.flatnonzero(np.diff(ids, prepend=-1))
    return np.column_stack([ids[starts], np.diff(starts, append=len(ids))]).astype(np.int32)


def from_runs(runs: Array) -> Array:
    return np.repeat(runs[:, 0], runs[:, 1]).astype(np.int64)


def block_lengths(runs: Ragged) -> Array:
    """int64: the ids of each image."""
    return np.diff(offsets_of(runs.values[:, 1])[runs.offsets])
