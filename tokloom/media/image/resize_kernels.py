"""Pillow's resize of 8-bit images, as loops that the compiler can vectorise. Importing this imports numba.

A picture is uint32 (H, W): red, green, blue and a spare byte, as Pillow holds it. A pass weighs whole rows,
so the horizontal one works on transposed strips. Weights are integers and each pass rounds to bytes, so the
order of the sums changes nothing.
"""

import hashlib
import math
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import llvmlite.binding
import numba
import numpy as np

from tokloom.media.image.pixels import BICUBIC, BILINEAR
from tokloom.store.arrays import Array

F = TypeVar("F", bound=Callable[..., object])

BITS = 22  # of a weight's fraction: 8 more are the byte's, and 2 are for sums above 1
STRIP = 64  # rows that are transposed at a time, few enough to stay in the processor's cache


def _compiled(function: F) -> F:
    return cast(F, numba.njit(cache=True, error_model="numpy")(function))


@_compiled
def _sinc(x: float) -> float:
    return math.sin(x * math.pi) / (x * math.pi) if x else 1.0


@_compiled
def _filter(resample: int, x: float) -> float:
    distance = abs(x)
    if resample == BILINEAR:
        return max(1.0 - distance, 0.0)
    if resample != BICUBIC:
        return _sinc(x) * _sinc(x / 3) if -3.0 <= x < 3.0 else 0.0
    if distance < 1.0:
        return (1.5 * distance - 2.5) * distance * distance + 1
    return (((distance - 5) * distance + 8) * distance - 4) * -0.5 if distance < 2.0 else 0.0


@_compiled
def _weights(before: int, after: int, resample: int) -> tuple[Array, Array]:
    """For each new row: its first old row and their count (after, 2), and their weights (after, most)."""
    scale = before / after
    stretch = max(scale, 1.0)
    reach = stretch * (1.0 if resample == BILINEAR else 2.0 if resample == BICUBIC else 3.0)
    real = np.empty(math.ceil(reach) * 2 + 1)
    spans, weights = np.empty((after, 2), np.int64), np.empty((after, len(real)), np.int32)
    for row in range(after):
        centre, total = (row + 0.5) * scale, 0.0
        first = max(int(centre - reach + 0.5), 0)
        count = min(int(centre + reach + 0.5), before) - first
        for at in range(count):
            real[at] = _filter(resample, (at + first - centre + 0.5) * (1.0 / stretch))
            total += real[at]
        for at in range(count):
            share = real[at] / total if total else real[at]
            weights[row, at] = int(share * 2**BITS + math.copysign(0.5, share))
        spans[row, 0], spans[row, 1] = first, count
    return spans, weights


@_compiled
def _weigh(old: Array, new: Array, spans: Array, weights: Array) -> None:
    """Fill the rows of `new` from those of `old`; both are uint8, and equally wide."""
    sums = np.empty(old.shape[1], np.int32)
    for row in range(len(new)):
        first, count = spans[row, 0], spans[row, 1]
        sums[:] = 2 ** (BITS - 1)
        # Four rows at a time, since reading and writing the sums costs more than the arithmetic.
        for at in range(0, count - 3, 4):
            a, b, c, d = old[first + at], old[first + at + 1], old[first + at + 2], old[first + at + 3]
            p, q, r, s = weights[row, at], weights[row, at + 1], weights[row, at + 2], weights[row, at + 3]
            for x in range(len(sums)):
                sums[x] += a[x] * p + b[x] * q + c[x] * r + d[x] * s
        for at in range(count - count % 4, count):
            a, p = old[first + at], weights[row, at]
            for x in range(len(sums)):
                sums[x] += a[x] * p
        line = new[row]
        for x in range(len(sums)):
            line[x] = min(max(np.int32(sums[x] >> BITS), np.int32(0)), np.int32(255))


@_compiled
def to_height(picture: Array, height: int, resample: int) -> Array:
    result = np.empty((height, picture.shape[1]), np.uint32)
    spans, weights = _weights(len(picture), height, resample)
    _weigh(picture.view(np.uint8), result.view(np.uint8), spans, weights)
    return result


@_compiled
def to_width(picture: Array, width: int, resample: int) -> Array:
    result = np.empty((len(picture), width), np.uint32)
    spans, weights = _weights(picture.shape[1], width, resample)
    old, new = np.zeros((picture.shape[1], STRIP), np.uint32), np.empty((width, STRIP), np.uint32)
    for top in range(0, len(picture), STRIP):
        _transpose(picture[top : top + STRIP], old)
        _weigh(old.view(np.uint8), new.view(np.uint8), spans, weights)
        _transpose(new, result[top : top + STRIP])
    return result


@_compiled
def _transpose(source: Array, target: Array) -> None:
    """As much of `source` as fits, in bands that use each line of the cache whole."""
    rows, columns = min(len(source), target.shape[1]), min(source.shape[1], len(target))
    for top in range(0, rows - 3, 4):
        a, b, c, d = source[top], source[top + 1], source[top + 2], source[top + 3]
        for x in range(columns):
            target[x, top], target[x, top + 1] = a[x], b[x]
            target[x, top + 2], target[x, top + 3] = c[x], d[x]
    for top in range(rows - rows % 4, rows):
        for x in range(columns):
            target[x, top] = source[top, x]


@_compiled
def to_rgb(picture: Array) -> Array:
    """uint8 (H, W, 3)."""
    padded, result = picture.reshape(-1).view(np.uint8), np.empty(picture.size * 3, np.uint8)
    for at in range(picture.size):
        for channel in range(3):
            result[3 * at + channel] = padded[4 * at + channel]
    return result.reshape((len(picture), picture.shape[1], 3))


def receipt() -> Path:
    """A path in numba's cache, named for all that decides whether the loops there can be used."""
    made = os.stat(__file__).st_mtime, numba.__version__, sys.version, llvmlite.binding.get_host_cpu_name()
    name = hashlib.sha256(repr(made).encode()).hexdigest()[:16]
    return Path(cast(Any, to_rgb).stats.cache_path, f"resize_kernels.{name}.compiled")
