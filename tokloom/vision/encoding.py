"""How images were encoded: all that a reader of the image store needs, without the model or the hub."""

from typing import Literal

from msgspec import Struct

Layout = Literal["qwen", "smolvlm", "llava", "plain", "codes"]
Grid = tuple[int, int, int]

CODEBOOK = "codebook.npy"  # its name in the store


class Patches(Struct, frozen=True, tag="patches"):
    """Qwen2-VL's way: the image keeps its shape, in whole cells of `merge` by `merge` patches.

    Its pixels are (H, W, 3), and its grid is 1, rows and columns of patches.
    """

    patch: int
    merge: int
    frames: int  # how often a still image is repeated in each patch
    min_pixels: int
    max_pixels: int
    max_cells: int | None  # the budget, which rounding to whole cells could otherwise overshoot


class Tiles(Struct, frozen=True, tag="tiles"):
    """SmolVLM's way: square tiles in reading order, then the whole image as one more.

    Its pixels are (tiles, side, side, 3), and its grid is tiles, rows and columns; (1, 0, 0) if unsplit.
    """

    side: int
    tokens: int  # for each tile
    longest_edge: int
    split: bool
    max_tiles: int | None


class Crop(Struct, frozen=True, tag="crop"):
    """One size for all images: resize, then keep the centre.

    Its pixels are (height, width, 3), and its grid is 1, rows and columns of patches.
    """

    height: int
    width: int
    patch: int
    resize: int | tuple[int, int]  # the shorter side, or height and width
    pad: bool = False  # to a square of the mean colour, first
    extra_tokens: int = 0  # beyond one for each patch


class Colours(Struct, frozen=True):
    """A byte becomes `(byte * scale - mean) / std`."""

    scale: float = 1 / 255
    mean: tuple[float, ...] = (0.0, 0.0, 0.0)
    std: tuple[float, ...] = (1.0, 1.0, 1.0)


class Encoding(Struct, frozen=True):
    """The store's `meta["encoding"]`; `msgspec.convert(meta["encoding"], Encoding)` reads it."""

    encoder: Literal["patches", "pixels", "features", "codes"]
    layout: Layout  # which markers the language model expects round an image
    geometry: Patches | Tiles | Crop
    resample: int  # Pillow's number for the filter
    colours: Colours
    lazy: bool = False
    model: str | None = None  # one whose weights ran: NAME@COMMIT, or its folder's digest
    dtype: str | None = None  # in which they ran
    codebook: str | None = None  # the digest of a codebook of pixel blocks
    codebook_size: int = 0
