"""`Image.resize` to the byte, and several times as fast where numba is installed."""

import os
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

import numpy as np

from tokloom.files import storage
from tokloom.files.images import Packed, as_image
from tokloom.media.image.pixels import BICUBIC, BILINEAR, LANCZOS, Picture
from tokloom.store.arrays import Array

Size = tuple[int, int]  # width and height
Order = Callable[[Size, Size], bool]  # whether the height changes first, from one size to another

FILTERS = (LANCZOS, BILINEAR, BICUBIC)
FEW_PIXELS = 2**24  # Pillow resizes these in less time than numba takes to load
# Each pass rounds, so their order shows in the result. These are the orders of Pillow 13, 12.2 and 12.0.
ORDERS: tuple[Order, ...] = (
    lambda old, new: old[1] - new[1] > max(0, 2 * (old[0] - new[0])),
    lambda old, new: old[1] > 100 * old[0] and new[1] < old[1],
    lambda old, new: False,
)
# Up and down on either side, and a pixel to each side of the boundaries of every order.
PROBES = (
    *(
        ((50, 70), (width, height))
        for width in (7, 40, 50, 61, 170)
        for height in (9, 49, 50, 69, 70, 71, 200)
    ),
    *(((4, height), new) for height in (400, 401) for new in ((3, 399), (3, 90), (9, 90), (9, 500))),
    ((700, 500), (252, 168)),
    ((1, 1), (5, 3)),
)

_pixels_seen = 0


def resize(image: Picture, sizes: Sequence[Size], resample: int, keep: int = 1) -> list[Array]:
    """An RGB image resized to each size in turn: the last `keep` results, as uint8 (H, W, 3)."""
    global _pixels_seen
    _pixels_seen += sum(width * height for width, height in (image.size, *sizes))
    if _pixels_seen > FEW_PIXELS and resample in FILTERS and _is_compiled() and (order := pillows_order()):
        return compiled_resize(image, sizes, resample, keep, order)
    step = as_image(image)
    steps = [step := step.resize(size, resample) for size in sizes]
    return list(map(np.asarray, steps[-keep:]))


def compiled_resize(
    image: Picture, sizes: Sequence[Size], resample: int, keep: int, order: Order
) -> list[Array]:
    from tokloom.media.image.resize_kernels import to_height, to_rgb, to_width

    if isinstance(image, Packed):
        picture = image.words
    else:  # writable too, since numba would compile each loop again for an array that is not
        picture = np.frombuffer(bytearray(image.tobytes("raw", "RGBX")), np.uint32).reshape(image.height, -1)
    steps = []
    for width, height in sizes:
        if order((picture.shape[1], len(picture)), (width, height)):
            picture = to_height(picture, height, resample)
        if picture.shape[1] != width:
            picture = to_width(picture, width, resample)
        if len(picture) != height:
            picture = to_height(picture, height, resample)
        steps.append(picture)
    return [to_rgb(step) for step in steps[-keep:]]


@cache
def pillows_order() -> Order | None:
    """The order with which the compiled loops give the installed Pillow's bytes on all probes, if any."""
    from PIL import Image

    if not _receipt():
        return None
    noise, probes = np.random.default_rng(0), []
    for (width, height), size in PROBES:
        image = Image.fromarray(noise.integers(0, 256, (height, width, 3), np.uint8))
        probes += [(image, size, kind, image.resize(size, kind).tobytes()) for kind in FILTERS]
    for order in ORDERS:
        if all(
            compiled_resize(image, [size], kind, 1, order)[0].tobytes() == wanted
            for image, size, kind, wanted in probes
        ):
            return order
    return None


@cache
def _receipt() -> Path | None:
    """A file that is there once numba's cache holds the loops. None without numba."""
    try:
        from tokloom.media.image.resize_kernels import receipt
    except (ImportError, RuntimeError):  # the second where numba has no folder for its cache
        return None
    return receipt()


def _is_compiled() -> bool:
    """Compiling takes many seconds, so a process of its own does it.

    Until then Pillow gives the same bytes.
    """
    return bool((receipt := _receipt()) and (receipt.exists() or _compiler().poll()))


@cache
def _compiler() -> subprocess.Popen[bytes]:
    command = [sys.executable, "-P", "-c", f"from {__name__} import compile_loops; compile_loops()"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    return subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL, env=environment)


def compile_loops() -> None:
    """Unless another process is doing so. It ends with its parent, and numba keeps each loop that is done."""

    def follow_parent() -> None:
        os.read(0, 1)
        os._exit(0)

    threading.Thread(target=follow_parent, daemon=True).start()
    if receipt := _receipt():
        with storage.locked(receipt.parent) as is_alone:
            if is_alone:
                pillows_order()
                receipt.touch()
