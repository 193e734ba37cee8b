"""Opens an image as it is meant to be seen: upright, opaque, and 8-bit RGB."""

import io
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from tokloom.core.errors import RecordError
from tokloom.core.wording import first_line

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PIXELS = 2**27  # above a 108-megapixel photo; 512 MiB once decoded
MAX_SIDE = 2**17

# EPS is left out because Pillow hands it to Ghostscript. The first five need no other plug-in loaded.
FORMATS = ("JPEG", "PNG", "GIF", "BMP", "PPM", "WEBP", "TIFF", "AVIF", "JPEG2000", "ICO", "QOI")

# What is often found under an image's name, by a mark near its start.
_IMPOSTORS = {
    b"git-lfs": "a Git LFS pointer; run `git lfs pull`",
    b"<html": "a web page, as a failed download leaves",
    b"<svg": "SVG; convert it to PNG",
    b"ftyphei": "HEIC; convert it to JPEG",
}
# In a JPEG's coded data, 0xFF begins a marker unless a zero or the number of a restart follows it.
_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7]")
_SEGMENT = re.compile(rb"\xff([\xc0-\xcf\xda-\xfe])(..)", re.DOTALL)  # its kind and its length
_SEQUENTIAL, _SCAN, _END = (b"\xc0", b"\xc1"), b"\xda", b"\xff\xd9"
_ORIENTATION, _BITS_PER_SAMPLE = 274, 258
# For each EXIF orientation, the value of the `Image.Transpose` that undoes it. From 5 on the sides swap.
_TRANSPOSES = {2: 0, 3: 3, 4: 1, 5: 5, 6: 4, 7: 6, 8: 2}


def open_image(data: bytes) -> "Image":
    """The first frame in mode RGB: turned as its EXIF says, with transparency on white."""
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


def check_image(data: bytes) -> tuple[int, int]:
    """The upright width and height, if `open_image` would succeed; else its error."""
    if not data.startswith(b"\xff\xd8"):
        return open_image(data).size
    with _opened(_without_coded_data(data)) as image:
        width, height = image.size
        image.draft("L", (1, 1))  # grey at an eighth of the size, which skips most of the arithmetic
        image.load()
        return (height, width) if _orientation(image) >= 5 else (width, height)


def _without_coded_data(jpeg: bytes) -> bytes:
    """A JPEG that fails to decode exactly if this one does, and is far quicker to try.

    libjpeg only warns of faults in the data of a sequential Huffman scan, and makes up what is missing. So
    if one such scan runs up to the end marker, the headers alone decide. Any other file is returned whole.
    """
    at, sequential = 2, False
    while segment := _SEGMENT.match(jpeg, at):
        at += 2 + int.from_bytes(segment[2])
        sequential |= segment[1] in _SEQUENTIAL
        if segment[1] == _SCAN:
            marker = _MARKER.search(jpeg, at)
            return jpeg[:at] + _END if sequential and marker and marker[0] == _END else jpeg
    return jpeg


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
    names = (name for mark, name in _IMPOSTORS.items() if mark in data[:512].lower())
    return f"unknown image format: {next(names, 'not one of ' + ', '.join(FORMATS))}"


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
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")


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
