"""Opens an image as it is meant to be seen: upright, opaque, and 8-bit RGB."""

import io
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokloom.core.errors import RecordError, first_line

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PIXELS = 2**27  # above a 108-megapixel photo; 512 MiB once decoded
MAX_SIDE = 2**17

SUFFIXES = "jpe?g|jfif|png|webp|gif|bmp|tiff?|avif|mpo|p[bgpn]m|jp2|heic"  # a pattern
# EPS is left out because Pillow hands it to Ghostscript. The first five need no other plug-in loaded.
FORMATS = ("JPEG", "PNG", "GIF", "BMP", "PPM", "WEBP", "TIFF", "AVIF", "JPEG2000", "ICO", "QOI")

# What is often found under an image's name, by a mark near its start.
_IMPOSTORS = {
    b"git-lfs": "unsupported image: a Git LFS pointer; run `git lfs pull`",
    b"<html": "unknown image format: a web page, as a failed download leaves",
    b"<svg": "unsupported image: SVG; convert it to PNG",
    b"ftyphei": "unsupported image: HEIC; convert it to JPEG",
}
NEAR_WHITE = 240
FEW_BYTES = 16  # twice what libjpeg reads ahead
# libjpeg's words for a fault in the coded data, after which it makes up the rest of the picture.
_DAMAGED_SCAN = re.compile(
    r"premature end|bad \w+ code|instead of RST|before marker 0xd[0-79]", re.IGNORECASE
)
_ORIENTATION, _BITS_PER_SAMPLE = 274, 258
# For each EXIF orientation, the value of the `Image.Transpose` that undoes it. From 5 on the sides swap.
_TRANSPOSES = {2: 0, 3: 3, 4: 1, 5: 5, 6: 4, 7: 6, 8: 2}
_SAMPLINGS = (
    [(1, 1)],
    *([luma, (1, 1), (1, 1)] for luma in ((1, 1), (2, 1), (2, 2))),
)  # grey, 4:4:4 to 4:2:0


class Packed(NamedTuple):
    """A picture as uint32 (H, W): red, green, blue and a spare byte.

    The compiled resizing takes it as it is.
    """

    words: NDArray[np.uint32]

    @property
    def size(self) -> tuple[int, int]:
        return self.words.shape[1], len(self.words)


def as_image(picture: "Image | Packed") -> "Image":
    from PIL import Image

    if isinstance(picture, Packed):
        return Image.frombytes("RGB", picture.size, picture.words.data, "raw", "RGBX")
    return picture


def decode_image(data: bytes) -> "Image | Packed":
    """The pixels of `open_image`, with the errors of `check_image`. A usual JPEG is decoded only once."""
    if is_jpeg(data):
        with _opened(data) as image:
            layers, orientation = getattr(image, "layer", ()), _orientation(image)
        if [(across, down) for _, across, down, _ in layers] in _SAMPLINGS and _decodes_as_pillow():
            with suppress(ValueError):
                return Packed(np.ascontiguousarray(_upright(_words(data), orientation)))
        check_image(data)
    return open_image(data)


def is_jpeg(data: bytes) -> bool:
    return data.startswith(b"\xff\xd8")


def _words(data: bytes) -> NDArray[np.uint32]:
    import simplejpeg

    return np.asarray(simplejpeg.decode_jpeg(data, "RGBX", strict=True)).view(np.uint32)[..., 0]


def _upright(words: NDArray[Any], orientation: int) -> NDArray[Any]:
    turned = words.T if orientation >= 5 else words
    return turned[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]


@cache
def _decodes_as_pillow() -> bool:
    """Whether the two libraries' copies of libjpeg agree on each of _SAMPLINGS."""
    from PIL import Image

    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (37, 51, 3), np.uint8))
    for mode, subsampling in (("L", 0), ("RGB", 0), ("RGB", 1), ("RGB", 2)):
        for progressive in (False, True):
            noise.convert(mode).save(
                file := io.BytesIO(), "JPEG", subsampling=subsampling, progressive=progressive
            )
            if as_image(Packed(_words(file.getvalue()))).tobytes() != open_image(file.getvalue()).tobytes():
                return False
    return True


def open_image(data: bytes) -> "Image":
    """The first frame in mode RGB: turned as its EXIF says, with transparency on a plain ground."""
    from PIL.Image import Transpose

    with _opened(data) as image:
        image.load()
        orientation = _orientation(image)
        flat = _opaque_rgb(image, data)
        return flat.transpose(Transpose(_TRANSPOSES[orientation])) if orientation > 1 else flat


def as_plain_rgb(data: bytes) -> bytes:
    """A file that any reader opens to the pixels of `open_image`: this one if it will do, or else a PNG."""
    with _opened(data) as image:
        if image.mode == "RGB" and not image.has_transparency_data and _orientation(image) == 1:
            return data
    picture = open_image(data)
    picture.info.clear()  # with the EXIF that would turn it once more
    picture.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def check_image(data: bytes, *, header_only: bool = False) -> tuple[int, int]:
    """The upright width and height, if the image is whole and `open_image` would succeed; else its error.

    With `header_only`, damage inside a JPEG is left for `decode_image` to find.
    """
    if not is_jpeg(data):
        return open_image(data).size
    import simplejpeg

    with _opened(data) as image:
        try:
            # Grey at an eighth of the size reads all of the coded data, and skips most of the arithmetic.
            if not header_only:
                simplejpeg.decode_jpeg(
                    data, "CMYK" if image.mode == "CMYK" else "GRAY", min_height=1, min_width=1
                )
        except ValueError as error:
            open_image(data)  # which names a truncated file as that, and opens unusual ones
            if _DAMAGED_SCAN.search(str(error)) and not _is_padding(data, str(error)):
                raise RecordError(f"damaged image: {first_line(error)}") from error
        width, height = image.size
        return (height, width) if _orientation(image) >= 5 else (width, height)


def _is_padding(data: bytes, complaint: str) -> bool:
    """Whether the bytes before the end marker are a camera's: a few, or zeros of which none was decoded."""
    if not (extra := re.search(r"(\d+) extraneous bytes before marker 0xd9", complaint)):
        return False
    coded = data[: data.rfind(b"\xff\xd9")]
    zeros = len(coded) - len(coded.rstrip(b"\0"))
    return abs(int(extra[1]) - zeros) <= FEW_BYTES


@contextmanager
def _opened(data: bytes) -> Iterator["Image"]:
    """An image of a permitted size, not yet decoded. Any failure in the block becomes a RecordError."""
    from PIL import Image, UnidentifiedImageError

    if not data:
        raise RecordError("empty image: the file has no bytes")
    limit = f"the limit is {MAX_PIXELS:,} pixels, and {MAX_SIDE:,} a side"
    try:
        with warnings.catch_warnings(action="ignore"):
            image = Image.open(io.BytesIO(data), formats=FORMATS)
            if image.width * image.height > MAX_PIXELS or max(image.size) > MAX_SIDE:
                raise RecordError(f"image too large: {image.width}x{image.height}; {limit}")
            yield image
    except (RecordError, MemoryError):
        raise
    except Image.DecompressionBombError as error:
        raise RecordError(f"image too large: {limit}") from error
    except UnidentifiedImageError as error:
        raise RecordError(_unidentified(data)) from error
    except Exception as error:  # Pillow's decoders raise a dozen unrelated kinds
        kind = "truncated" if "truncated" in str(error).lower() else "damaged"
        raise RecordError(f"{kind} image: {first_line(error)}") from error


def _unidentified(data: bytes) -> str:
    if data.startswith((b"\xff\xd8\xff", b"\x89PNG", b"GIF8")):
        return "damaged image: its header cannot be read"
    reasons = (reason for mark, reason in _IMPOSTORS.items() if mark in data[:512].lower())
    return next(reasons, f"unknown image format: not one of {', '.join(FORMATS)}")


def _orientation(image: "Image") -> int:
    try:
        value = image.getexif().get(_ORIENTATION, 1)
        return int(value) if value in _TRANSPOSES else 1
    except Exception:  # viewers too show a picture whose EXIF is broken
        return 1


def _opaque_rgb(image: "Image", data: bytes) -> "Image":
    from PIL import Image

    if image.mode[0] in "IF":
        image = Image.fromarray(_eight_bits(image))
    elif image.format == "PNG" and image.mode in ("L", "RGB") and "transparency" in image.info:
        # Pillow scales the pixels to 8 bits, but leaves the transparent colour at the file's depth.
        depth, colour = data[24], image.info["transparency"]
        if image.mode == "L" and colour < 2**depth:
            image.info["transparency"] = colour * 255 // (2**depth - 1)
        elif depth == 16:
            image.info["transparency"] = tuple(channel >> 8 for channel in colour)
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    image = image.convert("RGBA")
    ground = Image.new("RGBA", image.size, "grey" if _has_white_outline(image) else "white")
    return Image.alpha_composite(ground, image).convert("RGB")


def _has_white_outline(image: "Image") -> bool:
    """Whether most of what borders on transparency is white, and so would vanish on white."""
    pixels = np.asarray(image)
    alpha = pixels[..., 3]
    around = np.pad(alpha, 1, "edge")
    least = np.minimum.reduce(
        [alpha, around[:-2, 1:-1], around[2:, 1:-1], around[1:-1, :-2], around[1:-1, 2:]]
    )
    outline = pixels[least < 255]
    is_white = outline[:, :3].min(axis=1) >= NEAR_WHITE
    return 2 * int(outline[is_white, 3].sum()) > int(outline[:, 3].sum())


def _eight_bits(image: "Image") -> NDArray[np.uint8]:
    """uint8 (H, W) from deeper grey: scaled by its type's range or, where that says nothing, by its own."""
    deep = np.asarray(image)
    if image.mode.startswith("I;16") or (image.format == "PPM" and image.mode == "I"):
        bits = getattr(image, "tag_v2", {}).get(_BITS_PER_SAMPLE, (16,))[0]
        grey: NDArray[np.uint8] = (deep >> (bits - 8)).astype(np.uint8)
    else:
        real = np.nan_to_num(deep.astype(np.float32), posinf=0, neginf=0)
        low, high = min(real.min(), 0), max(real.max(), 1)
        grey = np.rint((real - low) * (255 / (high - low))).astype(np.uint8)
    if "transparency" in image.info:
        grey[deep == image.info["transparency"]] = 255
    return grey
