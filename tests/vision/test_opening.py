import io
import random
import struct
import zlib

import numpy as np
import pytest
import simplejpeg
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps

from tests.vision.support import noise, saved
from tokloom.core.errors import RecordError
from tokloom.files.images import Packed, as_image, check_image, decode_image, open_image

markers = st.integers(0xC0, 0xFF).map(lambda kind: bytes([0xFF, kind]))


def checked(content):
    """The check's outcome. It is that of opening, unless libjpeg itself says that it makes up data."""
    size = outcome(check_image, content)
    assert outcome(decode_image, content) == size
    if size:
        assert check_image(content, header_only=True) == size
        assert as_image(decode_image(content)).tobytes() == open_image(content).tobytes()
    if size != outcome(open_image, content):
        assert size is None
        with pytest.raises(ValueError, match=r"Corrupt JPEG|Premature end"):
            simplejpeg.decode_jpeg(content)
    return size


def outcome(function, content):
    try:
        result = function(content)
    except RecordError:
        return None
    return getattr(result, "size", result)


def png(width, height, depth=8, colour=0, rows=b"", transparent=None):
    chunks = [(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, colour, 0, 0, 0))]
    chunks += [(b"tRNS", transparent)] if transparent else []
    chunks += [(b"IDAT", zlib.compress(rows)), (b"IEND", b"")]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(body)) + name + body + struct.pack(">I", zlib.crc32(name + body))
        for name, body in chunks
    )


def test_all_exif_orientations_come_out_upright(data):
    paths = sorted((data / "images/exif").glob("*.jpg"))
    pictures = [np.asarray(open_image(path.read_bytes()), np.int16) for path in paths]
    assert len(paths) == 8
    for path, pixels in zip(paths, pictures, strict=True):
        assert np.array_equal(pixels, ImageOps.exif_transpose(Image.open(path)))
        assert np.abs(pixels - pictures[0]).mean() < 5
        assert check_image(path.read_bytes()) == pixels.shape[1::-1]


@pytest.mark.parametrize("form", ["PNG", "TIFF", "WEBP", "AVIF"])
def test_other_formats_are_turned_exactly_once(form):
    exif, image = Image.Exif(), Image.linear_gradient("L").resize((64, 32)).convert("RGB")
    exif[274] = 6
    upright = np.asarray(open_image(saved(image, form, exif=exif)), np.int16)
    assert np.abs(upright - np.rot90(image, -1)).mean() < 3


def test_of_the_real_files_only_the_truncated_are_rejected(data):
    paths = [*(data / "images/pngsuite").glob("*.png"), *(data / "images/formats").iterdir()]
    assert len(paths) == 161 + 22
    for path in paths:
        if path.name.startswith("truncated"):
            for function in (open_image, check_image):
                with pytest.raises(RecordError, match=r"^truncated image"):
                    function(path.read_bytes())
        else:
            image = open_image(path.read_bytes())
            assert (image.mode, image.size) == ("RGB", check_image(path.read_bytes())), path.name


def test_transparency_is_blended_onto_white():
    pixels = np.array([[[10, 20, 30, 0], [10, 20, 30, 255], [0, 0, 0, 128]]], np.uint8)
    flat = open_image(saved(Image.fromarray(pixels)))
    assert np.asarray(flat).tolist() == [[[255, 255, 255], [10, 20, 30], [127, 127, 127]]]


@pytest.mark.parametrize(
    ("depth", "colour", "row", "transparent"),
    [
        (1, 0, b"\x40", b"\0\0"),
        (2, 0, b"\x40", b"\0\1"),
        (4, 0, b"\x50", b"\0\5"),
        (8, 0, b"\5\0", b"\0\5"),
        (16, 0, b"\x12\x34\0\0", b"\x12\x34"),
        (16, 2, b"\x12\x34" * 3 + b"\0" * 6, b"\x12\x34" * 3),
    ],
)
def test_a_transparent_colour_becomes_the_ground_at_every_depth(depth, colour, row, transparent):
    pixels = np.asarray(open_image(png(2, 1, depth, colour, b"\0" + row, transparent)))
    assert pixels[0, :, 0].tolist() == ([128, 255] if depth == 1 else [255, 0])


@pytest.mark.parametrize("form", ["PNG", "TIFF", "PPM"])
def test_sixteen_bits_are_scaled_not_clipped(form):
    ramp = np.arange(256, dtype=np.uint16)[None]
    assert np.array_equal(np.asarray(open_image(saved(Image.fromarray(ramp * 257), form)))[..., 0], ramp)


def test_floats_from_0_to_1_span_black_to_white():
    image = Image.fromarray(np.array([[0, 0.2, 1, np.nan]], np.float32))
    assert np.asarray(open_image(saved(image, "TIFF")))[0, :, 0].tolist() == [0, 51, 255, 0]


def test_an_animation_gives_its_first_frame():
    red, blue = (Image.new("RGB", (4, 4), colour) for colour in ("red", "blue"))
    assert open_image(saved(red, "GIF", save_all=True, append_images=[blue])).getpixel((0, 0)) == (255, 0, 0)


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "empty image"),
        (b"<!DOCTYPE html><HTML>Not found", "unknown image format: a web page"),
        (b"version https://git-lfs.github.com/spec/v1\n", "unsupported image: a Git LFS pointer"),
        (saved(noise(4, 4), "EPS"), "unknown image format"),
        (b"\x89PNG\r\n\x1a\n" + bytes(40), "damaged image"),
        (png(12_000, 12_000), "image too large: 12000x12000"),
        (png(100_000, 100_000), "image too large"),
        (png(1, 50_000_000), "image too large"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_rejected_with_its_reason(content, reason):
    for function in (open_image, check_image):
        with pytest.raises(RecordError, match=f"^{reason}"):
            function(content)


@pytest.mark.parametrize(
    ("form", "options"),
    [("JPEG", {}), ("JPEG", {"progressive": True}), ("PNG", {}), ("GIF", {}), ("WEBP", {})],
)
def test_the_quick_check_agrees_with_opening_on_damaged_files(form, options):
    whole, chance, seen = saved(noise(40, 24), form, **options), random.Random(0), set()
    for trial in range(300):
        content = bytearray(whole[: -1 - trial // 2 * 7] if trial % 2 else whole)
        if not trial % 2:
            content[chance.randrange(len(whole))] = chance.randrange(256)
        seen.add(checked(bytes(content)) is None)
    assert True in seen


@settings(max_examples=500, derandomize=True, deadline=None, database=None)
@given(
    st.tuples(st.integers(1, 70), st.integers(1, 70)),
    st.sampled_from(["L", "RGB", "CMYK"]),
    st.fixed_dictionaries(
        {
            "subsampling": st.integers(0, 2),
            "optimize": st.booleans(),
            "restart_marker_blocks": st.integers(0, 3),
        }
    ),
    st.lists(st.tuples(st.floats(0, 1), st.integers(0, 40), st.binary(max_size=4) | markers), max_size=3),
)
def test_a_jpeg_passes_the_check_only_if_it_opens(size, mode, options, edits):
    content = bytearray(saved(noise(*size).convert(mode), "JPEG", **options))
    for place, length, new in edits:
        start = int(place * len(content))
        content[start : start + length] = new
    assert checked(bytes(content)) == size or edits


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize(("mode", "subsampling"), [("L", 0), ("RGB", 0), ("RGB", 1), ("RGB", 2)])
def test_a_usual_jpeg_is_decoded_straight_into_upright_words(mode, subsampling, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    content = saved(noise(45, 31).convert(mode), "JPEG", subsampling=subsampling, exif=exif)
    wanted = ImageOps.exif_transpose(Image.open(io.BytesIO(content))).convert("RGB")
    assert isinstance(picture := decode_image(content), Packed)
    assert (picture.size, as_image(picture).tobytes()) == (wanted.size, wanted.tobytes())


def test_every_real_jpeg_decodes_to_pillows_pixels(data):
    sizes = [checked(path.read_bytes()) for path in data.rglob("*.jp*g") if path.is_file()]
    assert len(list(filter(None, sizes))) > 380
