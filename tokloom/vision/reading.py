"""From an entry of the image store, its flat `values` and its `grid`, to what a model or a person takes."""

from collections.abc import Sequence

import numpy as np

from tokloom.core.errors import UserError
from tokloom.files.images import open_image
from tokloom.store.arrays import Array
from tokloom.vision.encoding import Encoding
from tokloom.vision.families.table import FAMILIES
from tokloom.vision.geometry import as_grid, shape_of, tokens_of
from tokloom.vision.pixels import Grid, PillowImage, joined

StoredImage = tuple[Array, Array | Grid]


def positions(encoding: Encoding, values: Array, grid: Array | Grid) -> Array:
    """The image as a sequence (n, D), with n at most image_max_len: float32, but uint16 (n, 1) for codes."""
    if encoding.processed:
        raise UserError(f"the model's own {encoding.processed.name} makes its tensors; use tokloom.loader")
    if encoding.encoder == "codes":
        return values.reshape(-1, 1)
    if encoding.encoder == "features":
        return values.reshape(tokens_of(encoding, grid), -1).astype(np.float32, copy=False)
    return encoding.family.positions(values.reshape(shape_of(encoding, grid)), encoding.colours)


def positions_shape(encoding: Encoding, grid: Array | Grid) -> tuple[int, int]:
    """The shape of what `positions` returns. For features D is 1, since only their values tell it."""
    if encoding.encoder in ("codes", "features"):
        return tokens_of(encoding, grid), 1
    return encoding.family.positions_shape(as_grid(grid))


def model_inputs(encoding: Encoding, rows: Sequence[Sequence[StoredImage]]) -> dict[str, Array]:
    """The model's keyword arguments for rows of images. Features give float32 `image_features` (all, D)."""
    if encoding.encoder == "codes" or not any(rows):
        return {}
    if encoding.encoder == "features":
        vectors = [positions(encoding, *image) for row in rows for image in row]
        return {"image_features": np.concatenate(vectors)}
    pixels = [[values.reshape(shape_of(encoding, grid)) for values, grid in row] for row in rows]
    return encoding.family.inputs(pixels, encoding.colours)


def remake(encoding: Encoding, data: bytes) -> Array:
    """The flat uint8 values that a lazy store leaves out, from the bytes of the image's file."""
    if encoding.processed:
        return np.frombuffer(data, np.uint8)
    return encoding.family.pixels(open_image(data), encoding.resample, encoding.colours).reshape(-1)


def for_processor(encoding: Encoding, values: Array, grid: Array | Grid) -> PillowImage:
    """The image that a model's own processor is given: upright, opaque, and within image_max_len."""
    return open_image(values.tobytes()).resize((int(grid[2]), int(grid[1])), encoding.resample)


def picture(encoding: Encoding, values: Array, grid: Array | Grid, codebook: Array | None) -> Array | None:
    """uint8 (H, W, 3): the image as the model gets it; None where a network's output cannot show that."""
    if encoding.processed:
        return np.asarray(for_processor(encoding, values, grid))
    if codebook is not None:
        return joined(codebook[values.reshape(grid[1], grid[2])])
    if encoding.encoder in ("features", "codes"):
        return None
    pixels = values.reshape(shape_of(encoding, grid))
    if pixels.ndim == 3:
        return pixels
    return joined(pixels[:-1].reshape(grid[1], grid[2], *pixels.shape[1:])) if grid[1] else pixels[0]


def placeholder(encoding: Encoding, grid: Array | Grid, tokens: int) -> str:
    """The text that the official processor puts in place of a chat template's markup for one image."""
    return FAMILIES[encoding.layout].placeholder(as_grid(grid), tokens)
