"""How images were encoded: all that a reader of the image store needs, without the model or the hub.

Where no fast family serves a model, the store holds the ids that its processor writes for each image, as runs
of equal ids. The processor then makes the tensors when a batch is built.
"""

import numpy as np
from msgspec import Struct

from tokloom.media.clip_encoding import ClipEncoding
from tokloom.media.image.families.qwen import Patches as Patches
from tokloom.media.image.families.smolvlm import Tiles as Tiles
from tokloom.media.image.families.table import FAMILIES, Geometry
from tokloom.media.image.pixels import Colours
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


CODEBOOK = "codebook.npy"  # its name in the store


class Encoding(Struct, frozen=True):
    encoder: str  # a key of ENCODERS
    layout: str  # the model family, which decides the markers around an image
    geometry: Geometry | Processed
    resample: int  # Pillow's number for the filter
    colours: Colours
    lazy: bool = False
    model: str | None = None  # one whose weights ran: NAME@COMMIT, or its folder's digest
    dtype: str | None = None  # in which they ran
    codebook: str | None = None  # the digest of a codebook of pixel blocks
    codebook_size: int = 0

    def __post_init__(self) -> None:
        if self.layout not in (*FAMILIES, LAYOUT):
            raise ValueError(f"this tokloom knows no model family {self.layout}")

    @property
    def processed(self) -> Processed | None:
        """Set if the model's own processor runs, and no fast family."""
        return self.geometry if isinstance(self.geometry, Processed) else None

    @property
    def family(self) -> Geometry:
        """A fast family's arithmetic."""
        assert not isinstance(self.geometry, Processed)
        return self.geometry


class EncodeMeta(Struct, frozen=True, omit_defaults=True):
    encoding: Encoding | None  # None without images
    inputs: dict[str, str]  # the digests of the stores that it was made from
    versions: dict[str, str]
    frozen_parameters: int | None = None  # of a neural encoder
    commit: str | None = None  # of the hub model that also gives the tokenizer
    clips: ClipEncoding | None = None
