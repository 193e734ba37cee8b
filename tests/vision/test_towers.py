"""Features and VQ-GAN codes against calling the whole model on its own processor's pixels."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

from tests.vision.support import encoder_for
from tokloom.core.errors import RecordError, UserError
from tokloom.media.image.encoders import encoder_of
from tokloom.media.image.towers import assert_frozen, pick_device


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def three(photos):
    return photos[:3]


def processed(kind, model, paths, **options):
    processor = getattr(transformers, f"{kind}ImageProcessorPil").from_pretrained(model)
    return processor(
        images=[Image.open(path).convert("RGB") for path in paths], return_tensors="pt", **options
    )


def features(model, paths, budget=None, **settings):
    encoder = encoder_for("features", model, budget, **settings)
    entries = list(encoder.encode(path.read_bytes() for path in paths))
    assert all(len(encoder_of(encoder.encoding).positions(*entry)) <= (budget or np.inf) for entry in entries)
    return torch.from_numpy(encoder_of(encoder.encoding).collate([entries])["image_features"])


def test_real_dinov2_gives_its_patch_vectors(three):
    name = "facebook/dinov2-small"
    hidden = transformers.AutoModel.from_pretrained(name)(**processed("Bit", name, three)).last_hidden_state
    torch.testing.assert_close(features(name, three, 256), hidden[:, 1:].flatten(0, 1), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("budget", [None, 10])
@pytest.mark.parametrize(("kind", "side", "skip"), [("CLIP", 48, 1), ("Siglip", 42, 0), ("ViT", 48, 1)])
def test_towers_give_their_patch_vectors_also_when_resized(tiny, three, kind, side, skip, budget):
    folder = tiny(kind.lower())
    model = transformers.AutoModel.from_pretrained(folder)
    smaller = (
        {"size": side, "crop_size": side} if kind == "CLIP" else {"size": {"height": side, "width": side}}
    )
    inputs = processed(kind, folder, three, **(smaller if budget else {}))
    hidden = getattr(model, "vision_model", model)(**inputs, interpolate_pos_encoding=bool(budget))
    expected = hidden.last_hidden_state[:, skip:].flatten(0, 1)
    torch.testing.assert_close(features(folder, three, budget), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "kind", "budget", "options"),
    [
        ("qwen2_5_vl", "Qwen2VL", 64, {"size": {"shortest_edge": 3136, "longest_edge": 784 * 64}}),
        ("smolvlm", "Idefics3", None, {}),
        ("llava", "Llava", None, {}),
    ],
)
def test_a_language_models_features_are_those_it_puts_among_its_embeddings(
    tiny, three, name, kind, budget, options
):
    model = transformers.AutoModel.from_pretrained(tiny(name))
    expected = model.get_image_features(**processed(kind, tiny(name), three, **options)).pooler_output
    torch.testing.assert_close(features(tiny(name), three, budget), torch.cat(list(expected)))


def test_a_checkpoint_that_names_no_model_type_is_known_by_its_processor(tiny, three, tmp_path):
    """Jina v4's config.json is Qwen2.5-VL's, under an architecture of its own and without a model_type."""
    folder = shutil.copytree(tiny("qwen2_5_vl"), tmp_path / "jina")
    config = json.loads((folder / "config.json").read_text())
    del config["model_type"]
    (folder / "config.json").write_text(json.dumps({**config, "architectures": ["JinaEmbeddingsV4Model"]}))
    model = transformers.AutoModel.from_pretrained(tiny("qwen2_5_vl"))
    expected = model.get_image_features(**processed("Qwen2VL", folder, three[:1])).pooler_output[0]
    torch.testing.assert_close(features(str(folder), three[:1]), expected)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_stays_near_full(tiny, three, dtype):
    half, full = features(tiny("vit"), three, dtype=dtype), features(tiny("vit"), three)
    assert 0 < (half - full).abs().mean() < 0.05


@pytest.mark.parametrize("name", ["vqgan", "chameleon"])
def test_codes_equal_the_vqgans_own_alone_or_inside_a_checkpoint(tiny, three, name):
    if name == "vqgan":
        model = transformers.ChameleonVQVAE.from_pretrained(tiny(name))
    else:
        model = transformers.ChameleonModel.from_pretrained(tiny(name)).vqmodel
    pixels = processed("Chameleon", tiny("chameleon"), three[:2])["pixel_values"]
    expected = model.encode(pixels).image_tokens.reshape(2, 1024).numpy()
    encoder = encoder_for("codes", tiny(name), 1024)
    first, second, bad = encoder.encode([three[0].read_bytes(), three[1].read_bytes(), b""])
    assert len(np.unique(expected)) > 4
    assert np.array_equal([first.values, second.values], expected)
    assert (first.grid, encoder.encoding.codebook_size) == ((1, 32, 32), 64)
    assert isinstance(bad, RecordError)


def test_the_frozen_check_fires_on_one_trainable_tensor():
    layer = torch.nn.Linear(3, 2).requires_grad_(False)
    assert assert_frozen(layer) == 8
    layer.bias.requires_grad_(True)
    with pytest.raises(AssertionError, match="not frozen, such as bias"):
        assert_frozen(layer)


def test_missing_weights_are_refused_not_filled_at_random(tiny, three, tmp_path):
    folder = shutil.copytree(tiny("vit"), tmp_path / "vit")
    weights = load_file(folder / "model.safetensors")
    save_file(
        {key: value for key, value in weights.items() if "cls" not in key}, folder / "model.safetensors"
    )
    with pytest.raises(UserError, match="lacks 1 of its encoder's weights"):
        features(str(folder), three)
    (folder / "model.safetensors").unlink()
    with pytest.raises(UserError, match="cannot be loaded"):
        features(str(folder), three)


def test_an_absent_device_is_refused_and_auto_takes_what_there_is(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert pick_device("auto") == "mps"
    with pytest.raises(UserError, match=r"encode\.device: .* no cuda"):
        pick_device("cuda")
