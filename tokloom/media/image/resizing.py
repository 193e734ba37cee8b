"""`Image.resize` to the byte, and several times as fast where numba is installed."""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from tokloom.media.image.pixels import BICUBIC, BILINEAR, LANCZOS, PillowImage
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


def resize(image: PillowImage, sizes: Sequence[Size], resample: int, keep: int = 1) -> list[Array]:
    """An RGB image resized to each size in turn: the last `keep` results, as uint8 (H, W, 3)."""
    global _pixels_seen
    _pixels_seen += sum(width * height for width, height in (image.size, *sizes))
    if _pixels_seen > FEW_PIXELS and resample in FILTERS and (order := pillows_order()):
        return compiled_resize(image, sizes, resample, keep, order)
    steps = [image := image.resize(size, resample) for size in sizes]
    return [np.asarray(step) for step in steps[-keep:]]


def compiled_resize(
    image: PillowImage, sizes: Sequence[Size], resample: int, keep: int, order: Order
) -> list[Array]:
    from tokloom.media.image.resize_kernels import to_height, to_rgb, to_width

    picture = np.frombuffer(image.tobytes("raw", "RGBX"), np.uint32).reshape(image.height, image.width)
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

    try:
        import tokloom.media.image.resize_kernels  # noqa: F401
    except (ImportError, RuntimeError):  # the second where numba has no folder for its cache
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
