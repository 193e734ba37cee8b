"""Resizing, with the arithmetic of the official processors: every rounding here decides pixels."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from tokloom.files.images import MAX_PIXELS
from tokloom.store.arrays import Array
from tokloom.vision.encoding import Crop, Encoding, Grid, Patches, Tiles

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_ASPECT = 200  # a thinner image is trimmed before it is enlarged, as only its centre is kept anyway
MAX_TILED_EDGE = 4096


def grid_of(encoding: Encoding, width: int, height: int) -> Grid:
    """The grid of an upright image of this size."""
    match geometry := encoding.geometry:
        case Patches():
            rows, columns = _cells(geometry, width, height)
            return 1, rows * geometry.merge, columns * geometry.merge
        case Tiles():
            _, rows, columns = _tiling(geometry, width, height)
            return (rows * columns + 1, rows, columns) if rows * columns > 1 else (1, 0, 0)
        case Crop():
            return 1, geometry.height // geometry.patch, geometry.width // geometry.patch


def tokens_of(encoding: Encoding, grid: Sequence[int] | Array) -> int:
    """How many positions the language model gives an image, markers aside."""
    count, rows, columns = map(int, grid)
    match geometry := encoding.geometry:
        case Patches():
            return rows * columns // geometry.merge**2
        case Tiles():
            return count * geometry.tokens
        case Crop():
            return rows * columns + geometry.extra_tokens


def shape_of(encoding: Encoding, grid: Sequence[int] | Array) -> tuple[int, ...]:
    """The shape of what `resized` returns."""
    count, rows, columns = map(int, grid)
    match geometry := encoding.geometry:
        case Patches():
            return rows * geometry.patch, columns * geometry.patch, 3
        case Tiles():
            return count, geometry.side, geometry.side, 3
        case Crop():
            return geometry.height, geometry.width, 3


def resized(encoding: Encoding, image: "Image") -> Array:
    """An RGB image as the model's processor has it just before scaling: uint8, channels last."""
    match geometry := encoding.geometry:
        case Patches():
            height, width, _ = shape_of(encoding, grid_of(encoding, *image.size))
            return np.asarray(image.resize((width, height), encoding.resample))
        case Tiles():
            return _tiles(geometry, image, encoding.resample)
        case Crop():
            if geometry.pad:
                image = _on_square(image, tuple(int(mean * 255) for mean in encoding.colours.mean))
            return np.asarray(_cropped(geometry, image, encoding.resample))


def blocks(pixels: Array, side: int) -> Array:
    """(..., H, W, 3) as (..., H // side, W // side, side, side, 3); what is left at the edges goes."""
    *lead, height, width, _ = pixels.shape
    rows, columns = height // side, width // side
    whole = pixels[..., : rows * side, : columns * side, :]
    return whole.reshape(*lead, rows, side, columns, side, 3).swapaxes(-4, -3)


def joined(parts: Array) -> Array:
    """(rows, columns, side, side, 3) as one picture: the inverse of `blocks`."""
    rows, columns, side = parts.shape[:3]
    return parts.swapaxes(1, 2).reshape(rows * side, columns * side, 3)


def _cells(geometry: Patches, width: int, height: int) -> tuple[int, int]:
    cell = geometry.patch * geometry.merge
    sides = [round(side / cell) for side in (height, width)]
    if math.prod(sides) * cell**2 > geometry.max_pixels:
        shrink = math.sqrt(height * width / geometry.max_pixels)
        sides = [max(1, math.floor(side / shrink / cell)) for side in (height, width)]
    elif math.prod(sides) * cell**2 < geometry.min_pixels:
        grow = math.sqrt(geometry.min_pixels / (height * width))
        sides = [math.ceil(side * grow / cell) for side in (height, width)]
    if geometry.max_cells and math.prod(sides) > geometry.max_cells:
        short = min(*sides, math.isqrt(geometry.max_cells))
        long = min(max(sides), geometry.max_cells // short)
        sides = [short, long] if height <= width else [long, short]
    return sides[0], sides[1]


def _tiling(geometry: Tiles, width: int, height: int) -> tuple[tuple[int, int], int, int]:
    """The first resize's width and height, then rows and columns: the finest that the budget allows."""
    edge, side = geometry.longest_edge, geometry.side
    while True:
        size = _with_longest_edge(width, height, edge, even=True)
        if max(size) > MAX_TILED_EDGE:
            size = _with_longest_edge(*size, MAX_TILED_EDGE, even=False)
        if not geometry.split:
            return size, 1, 1
        long = math.ceil(max(size) / side)
        aspect = size[0] / size[1]
        short = max(1, math.ceil(int(long * side / aspect if aspect >= 1 else long * side * aspect) / side))
        if long == 1 or geometry.max_tiles is None or long * short < geometry.max_tiles:
            return (size, short, long) if aspect >= 1 else (size, long, short)
        edge = (long - 1) * side


def _with_longest_edge(width: int, height: int, edge: int, *, even: bool) -> tuple[int, int]:
    aspect = width / height
    short = int(edge / aspect if width >= height else edge * aspect)
    short = max(1, short + (short % 2 if even else 0))
    return (edge, short) if width >= height else (short, edge)


def _tiles(geometry: Tiles, image: "Image", resample: int) -> Array:
    size, rows, columns = _tiling(geometry, *image.size)
    side = geometry.side
    sheet = image.resize(size, resample).resize((columns * side, rows * side), resample)
    tiles = blocks(np.asarray(sheet), side).reshape(-1, side, side, 3)
    if len(tiles) == 1:
        return tiles
    return np.concatenate([tiles, np.asarray(sheet.resize((side, side), resample))[None]])


def _on_square(image: "Image", colour: tuple[int, ...]) -> "Image":
    from PIL import Image

    if max(image.size) ** 2 > MAX_PIXELS:
        image = image.reduce(math.ceil(max(image.size) / math.isqrt(MAX_PIXELS)))
    side = max(image.size)
    square = Image.new("RGB", (side, side), colour)
    square.paste(image, ((side - image.width) // 2, (side - image.height) // 2))
    return square


def _cropped(geometry: Crop, image: "Image", resample: int) -> "Image":
    if isinstance(geometry.resize, int):
        short = min(image.size)
        if max(image.size) > MAX_ASPECT * short:
            image = _centre(image, *(min(side, MAX_ASPECT * short) for side in image.size))
        width, height = (int(geometry.resize * side / short) for side in image.size)
    else:
        height, width = geometry.resize
    return _centre(image.resize((width, height), resample), geometry.width, geometry.height)


def _centre(image: "Image", width: int, height: int) -> "Image":
    left, top = (image.width - width) // 2, (image.height - height) // 2
    return image.crop((left, top, left + width, top + height))
