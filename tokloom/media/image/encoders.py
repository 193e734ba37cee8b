"""The encoders: what each stores for an image, and what a model or a person gets from that.

An entry of the image store is its flat `values` and its `grid`. An encoder is made from an `Encoding`, so it
needs neither the model nor the hub.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tokloom.core.errors import UserError
from tokloom.files.images import decode_image, open_image
from tokloom.media.image.checkpoint import Checkpoint
from tokloom.media.image.encoding import Encoding
from tokloom.media.image.families.table import FAMILIES
from tokloom.media.image.pixels import Grid, PillowImage, joined
from tokloom.store.arrays import Array

StoredImage = tuple[Array, Array | Grid]


class Pixels:
    """uint8 pixels, resized by a fast family, which a batch turns into floats. The others differ from it."""

    gives_pixels = True  # a batch holds what the model's own tower takes, made by `collate`
    is_dense = True  # `positions` gives an image as one array
    in_vocabulary = False  # its values are ids, in place of placeholders
    is_neural = False  # it always runs a model's weights

    def __init__(self, encoding: Encoding) -> None:
        self.encoding = encoding

    @property
    def dtype(self) -> DTypeLike:
        return np.uint8

    def plan(self, width: int, height: int) -> tuple[Grid, int]:
        """An image's grid and its positions, from its size alone."""
        grid = self.encoding.family.grid_of(width, height)
        return grid, self.encoding.family.tokens_of(grid)

    def pixel_shape(self, grid: Array | Grid) -> tuple[int, ...]:
        return self.encoding.family.shape_of(_as_grid(grid))

    def encode(self, file: bytes) -> Array:
        """The values that a lazy store leaves out; for a network or a codebook, its input."""
        return self.encoding.family.pixels(decode_image(file), self.encoding.resample, self.encoding.colours)

    def placeholder(self, grid: Array | Grid, tokens: int) -> str:
        """The text that the official processor puts in place of a chat template's markup for one image."""
        return FAMILIES[self.encoding.layout].placeholder(_as_grid(grid), tokens)

    def positions(self, values: Array, grid: Array | Grid) -> Array:
        """The image as a sequence (n, D), with n at most image_max_len: float32, but uint16 for codes."""
        return self.encoding.family.positions(values.reshape(self.pixel_shape(grid)), self.encoding.colours)

    def collate(self, rows: Sequence[Sequence[StoredImage]]) -> dict[str, Array]:
        """The model's keyword arguments for rows of images, of which there is at least one."""
        pixels = [[values.reshape(self.pixel_shape(grid)) for values, grid in row] for row in rows]
        return self.encoding.family.inputs(pixels, self.encoding.colours)

    def picture(self, values: Array, grid: Array | Grid, blocks: Array | None = None) -> Array | None:
        """uint8 (H, W, 3): the image as the model gets it; None where a network's output cannot show that."""
        pixels = values.reshape(self.pixel_shape(grid))
        if pixels.ndim == 3:
            return pixels
        return joined(pixels[:-1].reshape(grid[1], grid[2], *pixels.shape[1:])) if grid[1] else pixels[0]


class Features(Pixels):
    """A frozen tower's vectors, which a batch gives as float32 `image_features` (all, D)."""

    gives_pixels = False
    is_neural = True

    @property
    def dtype(self) -> DTypeLike:
        return np.float16 if self.encoding.dtype == "float16" else np.float32

    def positions(self, values: Array, grid: Array | Grid) -> Array:
        count = self.encoding.family.tokens_of(_as_grid(grid))
        return values.reshape(count, -1).astype(np.float32, copy=False)

    def collate(self, rows: Sequence[Sequence[StoredImage]]) -> dict[str, Array]:
        return {"image_features": np.concatenate([self.positions(*image) for row in rows for image in row])}

    def picture(self, values: Array, grid: Array | Grid, blocks: Array | None = None) -> Array | None:
        return None


class Codes(Pixels):
    """A VQ-GAN's or a codebook's codes."""

    gives_pixels = False
    in_vocabulary = True

    @property
    def dtype(self) -> DTypeLike:
        return np.uint16

    def positions(self, values: Array, grid: Array | Grid) -> Array:
        return values.reshape(-1, 1)

    def collate(self, rows: Sequence[Sequence[StoredImage]]) -> dict[str, Array]:
        return {}

    def picture(self, values: Array, grid: Array | Grid, blocks: Array | None = None) -> Array | None:
        return None if blocks is None else joined(blocks[values.reshape(grid[1], grid[2])])


class ImageFiles(Pixels):
    """The files themselves, for the model's own processor, which runs on whole examples while loading."""

    gives_pixels = False
    is_dense = False

    def encode(self, file: bytes) -> Array:
        return np.frombuffer(file, np.uint8)

    def positions(self, values: Array, grid: Array | Grid) -> Array:
        raise UserError("the model's own processor makes its tensors; use tokloom.loader")

    def picture(self, values: Array, grid: Array | Grid, blocks: Array | None = None) -> Array | None:
        return np.asarray(for_processor(self.encoding, values, grid))


ENCODERS: dict[str, type[Pixels]] = {
    "patches": Pixels,
    "pixels": Pixels,
    "features": Features,
    "codes": Codes,
}


def encoder_of(encoding: Encoding) -> Pixels:
    return ImageFiles(encoding) if encoding.processed else ENCODERS[encoding.encoder](encoding)


def for_processor(encoding: Encoding, values: Array, grid: Array | Grid) -> PillowImage:
    """The image that a model's own processor is given: upright, opaque, and within image_max_len."""
    return open_image(values.tobytes()).resize((int(grid[2]), int(grid[1])), encoding.resample)


def _as_grid(numbers: Sequence[int] | Array) -> Grid:
    count, rows, columns = map(int, numbers)
    return count, rows, columns


def official_inputs(encoding: Encoding, model: str | None, image: PillowImage) -> dict[str, Array] | None:
    """What transformers' own image processor makes of one image. `model` is encode.model.

    None where there is nothing to compare with: for features and codes, and for an image so thin that the
    official processor refuses it or overshoots the budget.
    """
    if not encoder_of(encoding).gives_pixels:
        return None
    inputs = encoding.family.official(_processor(model), image)
    return {name: np.asarray(value) for name, value in inputs.items()} if inputs else None


@cache
def _processor(model: str | None) -> Any:
    import transformers

    if model is None:
        return transformers.Qwen2VLImageProcessorPil()
    checkpoint = Checkpoint.of(model)
    kind = getattr(transformers, f"{checkpoint.processor_name()}ImageProcessorPil")
    return kind.from_dict(checkpoint.image_config())
