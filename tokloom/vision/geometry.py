"""An image's sizes under an encoding, whatever its model family. A grid may be a row of the store's array."""

from collections.abc import Sequence

from tokloom.store.arrays import Array
from tokloom.vision.encoding import Encoding
from tokloom.vision.pixels import Grid


def as_grid(numbers: Sequence[int] | Array) -> Grid:
    count, rows, columns = map(int, numbers)
    return count, rows, columns


def grid_of(encoding: Encoding, width: int, height: int) -> Grid:
    return encoding.family.grid_of(width, height)


def tokens_of(encoding: Encoding, grid: Sequence[int] | Array) -> int:
    return encoding.family.tokens_of(as_grid(grid))


def shape_of(encoding: Encoding, grid: Sequence[int] | Array) -> tuple[int, ...]:
    return encoding.family.shape_of(as_grid(grid))
