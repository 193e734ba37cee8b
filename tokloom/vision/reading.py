"""From an entry of the image store, its flat `values` and its `grid`, to what a model or a person takes."""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np

from tokloom.files.images import open_image
from tokloom.store.arrays import Array
from tokloom.vision import codebook
from tokloom.vision.encoding import Colours, Encoding, Grid, Patches, Tiles
from tokloom.vision.geometry import blocks, joined, resized, shape_of, tokens_of

Entry = tuple[Array, Array | Grid]


def positions(encoding: Encoding, values: Array, grid: Array | Grid) -> Array:
    """The image as a sequence (n, D), with n at most image_max_len.

    Patches are the official processor's rows, features their vectors, and other pixels one row for each
    token's square of the image, channels first; all float32. Codes are uint16 (n, 1).
    """
    if encoding.encoder == "codes":
        return values.reshape(-1, 1)
    if encoding.encoder == "features":
        return values.reshape(tokens_of(encoding, grid), -1).astype(np.float32, copy=False)
    geometry, pixels = encoding.geometry, values.reshape(shape_of(encoding, grid))
    if isinstance(geometry, Patches):
        return _patches(geometry, encoding.colours, pixels)
    side = geometry.side // math.isqrt(geometry.tokens) if isinstance(geometry, Tiles) else geometry.patch
    return _normalised(encoding.colours, blocks(pixels, side)).reshape(-1, 3 * side * side)


def positions_shape(encoding: Encoding, grid: Array | Grid) -> tuple[int, int]:
    """The shape of what `positions` returns. For features D is 1, since only their values tell it."""
    geometry = encoding.geometry
    if encoding.encoder in ("codes", "features"):
        return tokens_of(encoding, grid), 1
    if isinstance(geometry, Tiles):
        side = geometry.side // math.isqrt(geometry.tokens)
        return int(grid[0]) * (geometry.side // side) ** 2, 3 * side * side
    frames = geometry.frames if isinstance(geometry, Patches) else 1
    return math.prod(map(int, grid)), 3 * frames * geometry.patch**2


def model_inputs(encoding: Encoding, rows: Sequence[Sequence[Entry]]) -> dict[str, Array]:
    """The model's keyword arguments for a batch of rows, each a sequence of images.

    Pixels give what `pixel_inputs` does. Features give float32 `image_features` (all vectors, D).
    """
    if encoding.encoder == "codes" or not any(rows):
        return {}
    if encoding.encoder == "features":
        vectors = [positions(encoding, *entry) for row in rows for entry in row]
        return {"image_features": np.concatenate(vectors)}
    return pixel_inputs(encoding, rows)


def pixel_inputs(encoding: Encoding, rows: Sequence[Sequence[Entry]]) -> dict[str, Array]:
    """What the official image processor returns for rows of resized images: float32 `pixel_values`.

    Patches: (all patches, D), with int64 `image_grid_thw` (images, 3).
    Tiles: (rows, most tiles, 3, H, W), with int64 `pixel_attention_mask` (rows, most tiles, H, W).
    Otherwise (images, 3, H, W).
    """
    geometry, colours = encoding.geometry, encoding.colours
    shaped = [[values.reshape(shape_of(encoding, grid)) for values, grid in row] for row in rows]
    images = [pixels for row in shaped for pixels in row]
    if isinstance(geometry, Patches):
        return {
            "pixel_values": np.concatenate([_patches(geometry, colours, pixels) for pixels in images]),
            "image_grid_thw": np.array([grid for row in rows for _, grid in row], np.int64),
        }
    if not isinstance(geometry, Tiles):
        return {"pixel_values": _normalised(colours, np.stack(images))}
    most, side = max(sum(map(len, row)) for row in shaped), geometry.side
    padded = np.zeros((len(rows), most, 3, side, side), np.float32)
    mask = np.zeros((len(rows), most, side, side), np.int64)
    for number, row in enumerate(shaped):
        for place, tile in enumerate(tile for tiles in row for tile in tiles):
            padded[number, place], mask[number, place] = _normalised(colours, tile), 1
    return {"pixel_values": padded, "pixel_attention_mask": mask}


def remake(encoding: Encoding, data: bytes) -> Array:
    """The flat uint8 values that a lazy store leaves out, from the bytes of the image's file."""
    return resized(encoding, open_image(data)).reshape(-1)


def picture(encoding: Encoding, values: Array, grid: Array | Grid, book: Array | None) -> Array | None:
    """uint8 (H, W, 3): the image as the model gets it; None where a network's output cannot show that.

    `book` is the codebook, if the values are its codes.
    """
    if book is not None:
        return codebook.decode(book, values.reshape(grid[1], grid[2]))
    if encoding.encoder in ("features", "codes"):
        return None
    pixels = values.reshape(shape_of(encoding, grid))
    if not isinstance(encoding.geometry, Tiles):
        return pixels
    return joined(pixels[:-1].reshape(grid[1], grid[2], *pixels.shape[1:])) if grid[1] else pixels[0]


def placeholder(encoding: Encoding, grid: Array | Grid, tokens: int) -> str:
    """The text that the official processor puts in place of a chat template's markup for one image."""
    if encoding.layout == "llava":
        return "<image>" * tokens
    if encoding.layout != "smolvlm":
        return f"<|vision_start|>{'<|image_pad|>' * tokens}<|vision_end|>"
    tiles, rows, columns = map(int, grid)
    border, tile = "<fake_token_around_image>", "<image>" * (tokens // tiles)
    lines = [
        "".join(f"{border}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(columns)) + "\n"
        for row in range(rows)
    ]
    return "".join([*lines, "\n" if rows else "", border, "<global-img>", tile, border])


@cache
def _tables(colours: Colours) -> Array:
    """float32 (3, 256): each byte's value in each channel, rounded at the official processor's steps."""
    scaled = (np.arange(256) * colours.scale).astype(np.float32)
    mean, std = (np.array(numbers, np.float32)[:, None] for numbers in (colours.mean, colours.std))
    tables: Array = (scaled - mean) / std
    return tables


def _normalised(colours: Colours, pixels: Array) -> Array:
    """uint8 (..., H, W, 3) as float32 (..., 3, H, W)."""
    return np.stack([table.take(pixels[..., n]) for n, table in enumerate(_tables(colours))], axis=-3)


def _patches(geometry: Patches, colours: Colours, pixels: Array) -> Array:
    """Cells in reading order, and each cell's patches in reading order."""
    patches = blocks(blocks(pixels, geometry.patch * geometry.merge), geometry.patch)
    still = _normalised(colours, patches).reshape(-1, 3, 1, geometry.patch**2)
    return still.repeat(geometry.frames, axis=2).reshape(len(still), -1)
