"""The compiled resize against the installed Pillow."""

import sys

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image

from tests.runs import command
from tokloom.media.image import resizing
from tokloom.media.image.resizing import FILTERS, compiled_resize, pillows_order, resize

sides = st.integers(1, 12) | st.integers(1, 300) | st.integers(1, 1500)
sizes = st.tuples(sides, sides).filter(lambda size: size[0] * size[1] < 300_000)


def picture(size, seed, stark=False):
    """Black beside white makes a filter overshoot, so that sums are clipped."""
    noise = np.random.default_rng(seed).integers(0, 256, (*size[::-1], 3), np.uint8)
    return Image.fromarray(noise // 128 * 255 if stark else noise)


@pytest.fixture
def probed_afresh():
    pillows_order.cache_clear(), resizing._receipt.cache_clear()
    yield
    pillows_order.cache_clear(), resizing._receipt.cache_clear()


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(sizes, st.lists(sizes, min_size=1, max_size=3), st.sampled_from(FILTERS), st.booleans())
@example((500, 375), [(2048, 1536), (2048, 1536), (512, 512)], Image.LANCZOS, False)
@example((3, 4000), [(28, 2800)], Image.BICUBIC, True)
@example((4000, 3000), [(1, 1)], Image.LANCZOS, True)
def test_every_step_has_pillows_bytes(size, steps, resample, stark):
    image = picture(size, sum(size), stark)
    made = compiled_resize(image, steps, resample, len(steps), pillows_order())
    for step, pixels in zip(steps, made, strict=True):
        image = image.resize(step, resample)
        assert np.array_equal(pixels, np.asarray(image))


@pytest.mark.parametrize("resample", list(Image.Resampling))
def test_any_filter_gives_pillows_bytes(probed_afresh, resample):
    image = picture((90, 70), 0)
    assert resize(image, [(41, 99)], resample)[0].tobytes() == image.resize((41, 99), resample).tobytes()


def test_pillow_resizes_without_numba(probed_afresh, monkeypatch):
    monkeypatch.setitem(sys.modules, "tokloom.media.image.resize_kernels", None)
    image = picture((90, 70), 0)
    assert resize(image, [(41, 99)], Image.BICUBIC)[0].tobytes() == image.resize((41, 99)).tobytes()
    assert pillows_order() is None


def test_a_pillow_that_computes_otherwise_is_followed(probed_afresh, monkeypatch):
    usual = Image.Image.resize
    monkeypatch.setattr(Image.Image, "resize", lambda *given: usual(*given, reducing_gap=1))
    image = picture((900, 700), 0)
    wanted = image.resize((41, 99), Image.BICUBIC).tobytes()
    assert resize(image, [(41, 99)], Image.BICUBIC)[0].tobytes() == wanted != usual(image, (41, 99)).tobytes()


FIRST_USE = """
import time
from PIL import Image
from tokloom.media.image import resize_kernels, resizing

image, resizing.FEW_PIXELS = Image.effect_noise((90, 70), 50).convert("RGB"), -1
wanted, by_pillow = image.resize((41, 99)).tobytes(), 0
while not resize_kernels.to_rgb.signatures:
    assert resizing.resize(image, [(41, 99)], Image.BICUBIC)[0].tobytes() == wanted
    by_pillow += 1
    time.sleep(0.1)
loops = resize_kernels.to_width, resize_kernels.to_height, resize_kernels.to_rgb
print(by_pillow > 1, sum(len(loop.stats.cache_misses) for loop in loops))
"""


@pytest.mark.slow
def test_pillow_resizes_while_another_process_compiles_the_loops(tmp_path):
    run = [sys.executable, "-c", FIRST_USE]
    printed = [command(*run, env={"NUMBA_CACHE_DIR": str(tmp_path)}).stdout.split() for _ in range(2)]
    assert printed == [["True", "0"], ["False", "0"]]
