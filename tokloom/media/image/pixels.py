"""What all model families do with uint8 pixels: cut them into blocks, and turn them into floats."""

from functools import cache
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
from msgspec import Struct

from tokloom.files.images import Packed
from tokloom.store.arrays import Array

if TYPE_CHECKING:
    from PIL.Image import Image


PillowImage: TypeAlias = "Image"  # Pillow is imported only once an image is opened
Picture: TypeAlias = "Image | Packed"
Grid = tuple[int, int, int]  # each geometry says what its three numbers mean

LANCZOS, BILINEAR, BICUBIC = 1, 2, 3  # Pillow's filters
MAX_ASPECT = 200  # Qwen's processor refuses a thinner image, and a crop trims it first


class Colours(Struct, frozen=True):
    """A byte becomes `(byte * scale - mean) / std`."""

    scale: float = 1 / 255
    mean: tuple[float, ...] = (0.0, 0.0, 0.0)
    std: tuple[float, ...] = (1.0, 1.0, 1.0)

    def normalise(self, pixels: Array, out: Array | None = None) -> Array:
        """uint8 (..., H, W, 3) as float32 (..., 3, H, W), in `out` if that is given."""
        if out is None:
            out = np.empty((*pixels.shape[:-3], 3, *pixels.shape[-3:-1]), np.float32)
        for channel, table in enumerate(_tables(self)):
            # The default mode, which checks the indices, writes to a copy first.
            table.take(pixels[..., channel], out=out[..., channel, :, :], mode="wrap")
        return out


@cache
def _tables(colours: Colours) -> list[Array]:
    """Each byte's float32 value in each channel, rounded at the official processor's steps."""
    scaled = (np.arange(256) * colours.scale).astype(np.float32)
    mean, std = (np.array(numbers, np.float32)[:, None] for numbers in (colours.mean, colours.std))
    return list((scaled - mean) / std)


def blocks(pixels: Array, side: int) -> Array:
    """(..., H, W, 3) as (..., H // side, W // side, side, side, 3), without any remainder at the edges."""
    *lead, height, width, _ = pixels.shape
    rows, columns = height // side, width // side
    whole = pixels[..., : rows * side, : columns * side, :]
    return whole.reshape(*lead, rows, side, columns, side, 3).swapaxes(-4, -3)


def joined(parts: Array) -> Array:
    """(rows, columns, side, side, 3) as one picture: the inverse of `blocks`."""
    rows, columns, side = parts.shape[:3]
    return parts.swapaxes(1, 2).reshape(rows * side, columns * side, 3)
