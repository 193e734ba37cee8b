"""Patches and pixels against transformers' own processors, to the bit."""

import json
import subprocess
import sys

import numpy as np
import pytest
import transformers
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image

from tests import tiny_models
from tests.vision.support import SMOLVLM, assert_same, encoder_for, noise, saved
from tokloom.core.errors import UserError
from tokloom.media.image.encoders import encoder_of, official_inputs

sides = st.one_of(st.integers(1, 60), st.integers(1, 900))
quick = settings(max_examples=60, derandomize=True, deadline=None, database=None)


def check(encoder, model, image, budget):
    """Keeps to the budget, and equals the official result where there is one."""
    (entry,) = encoder.encode([saved(image, "BMP")])
    assert 0 < len(encoder_of(encoder.encoding).positions(*entry)) <= (budget or np.inf)
    if official := official_inputs(encoder.encoding, model, image):
        assert_same(encoder_of(encoder.encoding).collate([[entry]]), official)
    return official


def test_patches_equal_the_official_ones_for_every_photo(either, photos):
    encoder = encoder_for("patches", budget=256)
    official = transformers.Qwen2VLImageProcessorPil(size={"shortest_edge": 3136, "longest_edge": 196 * 256})
    assert len(photos) == either.value(14, 323)
    for path, entry in zip(photos, encoder.encode(path.read_bytes() for path in photos), strict=True):
        assert_same(
            encoder_of(encoder.encoding).collate([[entry]]), dict(official(images=[Image.open(path)]))
        )


@quick
@given(sides, sides, st.sampled_from([None, 4, 7, 16, 64, 256, 1024]))
@example(28, 2800, 256)
@example(1, 1, 4)
@example(20_000, 1, 256)
def test_patches_of_any_size_keep_to_the_budget(width, height, budget):
    official = check(encoder_for("patches", budget=budget), None, noise(width, height), budget)
    assert official or budget in (4, 7, 16) or max(width, height) > 8 * min(width, height)


def test_constants_come_from_the_named_model(tmp_path):
    options = {"patch_size": 16, "image_mean": [0.4, 0.5, 0.6], "min_pixels": 4096, "max_pixels": 40_000}
    official = transformers.Qwen2VLImageProcessorPil(**options)
    official.save_pretrained(tmp_path)
    encoder, images = encoder_for("pixels", str(tmp_path), 1024), [noise(500, 375), noise(9, 20)]
    entries = list(encoder.encode(map(saved, images)))
    assert encoder.encoding.encoder == "patches"
    assert_same(
        encoder_of(encoder.encoding).collate([entries[:1], [], entries[1:]]), dict(official(images=images))
    )


def test_smolvlm_batches_and_markup_equal_its_processors(photos):
    processor = transformers.AutoProcessor.from_pretrained(SMOLVLM, backend="pil")
    images = [Image.open(photos[0]), noise(300, 40)]
    for budget, edge in [(None, 2048), (64, 512)]:
        encoder = encoder_for("pixels", SMOLVLM, budget)
        entries = list(encoder.encode(map(saved, images)))
        official = processor.image_processor(images=[images, images[1:]], size={"longest_edge": edge})
        assert_same(encoder_of(encoder.encoding).collate([entries, entries[1:]]), dict(official))
        grid = entries[1].grid
        ids = processor(text="<image>", images=images[1:], size={"longest_edge": edge})["input_ids"][0]
        assert processor.decode(ids) == encoder_of(encoder.encoding).placeholder(
            grid, encoder.encoding.family.tokens_of(grid)
        )


@pytest.mark.parametrize(
    ("budget", "size", "grid"),
    [(256, (500, 375), (1, 0, 0)), (320, (500, 375), (5, 2, 2)), (256, (900, 200), (4, 1, 3))],
)
def test_smolvlm_takes_as_many_tiles_as_the_budget_allows(budget, size, grid):
    assert encoder_for("pixels", SMOLVLM, budget).encoding.family.grid_of(*size) == grid


@quick
@given(sides, sides, st.sampled_from([None, 4, 12, 20, 45]))
@example(1, 3000, None)
def test_tiles_of_any_size_equal_the_official_ones(tiny, width, height, budget):
    model = tiny("smolvlm")
    assert check(encoder_for("pixels", model, budget), model, noise(width, height), budget)


@quick
@given(sides, sides, st.sampled_from(["llava", "clip", "siglip", "vit"]))
@example(1, 100_000, "clip")
def test_fixed_sizes_equal_the_official_ones(tiny, width, height, name):
    official = check(encoder_for("pixels", tiny(name), 16), tiny(name), noise(width, height), 16)
    assert official or max(width, height) > 200 * min(width, height)


def test_llava_pads_and_counts_tokens_as_its_processor(tmp_path):
    model, image = str(tiny_models.llava(tmp_path, pad=True)), noise(90, 41)
    processor = transformers.AutoProcessor.from_pretrained(model, backend="pil")
    official, encoder = processor(text="<image>", images=[image]), encoder_for("pixels", model)
    (entry,) = encoder.encode([saved(image)])
    assert_same(encoder_of(encoder.encoding).collate([[entry]]), {"pixel_values": official["pixel_values"]})
    text = encoder_of(encoder.encoding).placeholder(entry.grid, encoder.encoding.family.tokens_of(entry.grid))
    assert text == processor.decode(official["input_ids"][0])


def test_the_picture_of_tiles_is_the_whole_image(tiny):
    encoder, image = encoder_for("pixels", tiny("smolvlm")), noise(256, 128)
    (entry,) = encoder.encode([saved(image)])
    assert np.array_equal(encoder_of(encoder.encoding).picture(*entry, None), image)


def test_pixels_import_neither_torch_nor_transformers(photos):
    script = f"""
import sys
import tokloom.pipeline.encode
assert "PIL" not in sys.modules
from tests.vision.support import *
assert next(encoder_for("pixels", SMOLVLM, 64).encode([open({str(photos[0])!r}, "rb").read()])).grid
print(sorted({{"torch", "transformers"}} & set(sys.modules)))"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "[]\n"


@pytest.mark.parametrize(
    ("encoder", "name", "budget", "message"),
    [
        ("pixels", "llava", 15, "image_max_len: 15 .* set it to 16 or more"),
        ("pixels", "smolvlm", 3, "image_max_len: 3 .* one tile"),
        ("patches", None, 3, "image_max_len: 3 .* set it to 4 or more"),
        ("patches", "clip", 256, "set encode.encoder: pixels or features"),
        ("features", "vqgan", 256, "set encode.encoder: codes"),
    ],
)
def test_what_a_model_cannot_do_is_refused_with_the_fix(tiny, encoder, name, budget, message):
    with pytest.raises(UserError, match=message):
        encoder_for(encoder, name and tiny(name), budget)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (None, "is not a folder"),
        ("{", "config.json that is not JSON"),
        (json.dumps({"model_type": "gpt2"}), "is of type gpt2"),
        (json.dumps({"model_type": "vit", "patch_size": "big"}), "cannot follow"),
    ],
)
def test_a_folder_without_a_usable_model_is_refused(tmp_path, config, message):
    if config:
        (tmp_path / "config.json").write_text(config)
    with pytest.raises(UserError, match=f"^encode.model: .*{message}"):
        encoder_for("pixels", str(tmp_path if config else tmp_path / "absent"), 256)
