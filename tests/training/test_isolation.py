"""Packed rows give the loss of their examples one by one."""

import numpy as np
import pytest
import torch
import transformers

import tokloom
from tests import tiny_models
from tests.runs import SMOLLM2, SMOLVLM
from tests.training.support import ONE_TILE, built, chat, pictured
from tools.flash import flash_attention

WAYS = [(isolation, side) for isolation in ("positions", "mask") for side in ("left", "right")]


@torch.no_grad()
def summed(model, batch):
    return float(model(**batch).loss) * int((batch["labels"][:, 1:] != -100).sum())


def alone(example):
    """With no positions and no mask, so that the model uses its own."""
    return {name: torch.tensor(example[name])[None] for name in ("input_ids", "labels")}


def check(model, out, expected, ways=WAYS):
    def loss(isolation, side):
        batches = tokloom.loader(out, isolation=isolation, padding_side=side, batch_size=2)
        return sum(summed(model, batch) for batch in batches)

    rows = tokloom.loader(out).dataset.rows
    assert max(len(row.pieces) for row in rows) > 1
    assert min(len(row.input_ids) for row in rows) < rows.dataset.settings.max_len
    for way in ways:
        assert loss(*way) == pytest.approx(expected, rel=1e-4), way
    assert loss("none", "right") != pytest.approx(expected, rel=1e-3)


def test_on_smollm2(tmp_path):
    rows = [chat("Name a colour.", "Teal.", system="Hi"), chat("Again.", "Teal.", system="Hi")]
    examples = built(tmp_path, [*rows, chat("Count.", "One, two, three.", system="Hi")], pack__max_len=56)
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    check(model, tmp_path / "out", sum(summed(model, alone(example)) for example in examples))


@pytest.mark.slow
def test_on_smolvlm(tmp_path):
    rows = [
        chat("<image>What?", "Noise.", images=["0.png"]),
        chat("And <image>?", "Noise too.", images=["1.png"]),
    ]
    examples = built(tmp_path, rows, tokenise__tokenizer=SMOLVLM, pack__max_len=172, **ONE_TILE)
    model = transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    processor = transformers.AutoProcessor.from_pretrained(SMOLVLM, backend="pil").image_processor
    tower, seen = model.model.vision_model.forward, {}

    def once_a_tile(pixel_values, patch_attention_mask, **options):
        """The tower takes seconds for each tile, and sees them one by one anyway."""
        assert patch_attention_mask.all()
        keys = [tile.numpy().tobytes() for tile in pixel_values]
        for key, tile in zip(keys, pixel_values, strict=True):
            if key not in seen:
                seen[key] = tower(tile[None], patch_attention_mask[:1], **options).last_hidden_state
        return transformers.modeling_outputs.BaseModelOutputWithPooling(
            torch.cat([seen[key] for key in keys])
        )

    model.model.vision_model.forward = once_a_tile
    expected = 0
    for example in examples:
        photo = transformers.image_utils.load_image(str(tmp_path / "data" / example.images[0].place))
        pixels = processor([photo], size={"longest_edge": 512}, return_tensors="pt")
        expected += summed(model, {**alone(example), **pixels})
    check(model, tmp_path / "out", expected)


@pytest.fixture(scope="module")
def for_qwen(tmp_path_factory, qwen_keys):
    return built(
        tmp_path_factory.mktemp("rows"), pictured(3), image_max_len=48, pack__max_len=104, **qwen_keys
    )


def qwen_inputs(model, example):
    inputs = alone(example)
    inputs["mm_token_type_ids"] = (inputs["input_ids"] == model.config.image_token_id).int()
    if example.images:
        inputs["pixel_values"] = torch.tensor(np.concatenate([image.array() for image in example.images]))
        inputs["image_grid_thw"] = torch.tensor(np.stack([image.grid for image in example.images]))
    return inputs


def test_on_qwen(qwen, for_qwen):
    expected = sum(summed(qwen, qwen_inputs(qwen, example)) for example in for_qwen)
    check(qwen, for_qwen.stores.folder, expected, [*WAYS, ("flash", "right")])


@pytest.mark.parametrize("side", ["left", "right"])
def test_rope_positions_are_the_models_own(qwen, for_qwen, side):
    loader = tokloom.loader(for_qwen.stores.folder, padding_side=side)
    rows = loader.dataset.rows[:]
    assert len({tuple(image.grid) for row in rows for image in row.images}) > 2
    for row, positions in zip(rows, loader.collate_fn(rows)["position_ids"].unbind(1), strict=True):
        examples = [qwen_inputs(qwen, for_qwen.example(piece.record)) for piece in row.pieces]
        rope = torch.cat([qwen.model.get_rope_index(**inputs)[0][:, 0] for inputs in examples], 1)
        real = positions[:, -rope.shape[1] :] if side == "left" else positions[:, : rope.shape[1]]
        assert torch.equal(real[1:], rope)
        assert real[0].tolist() == [at for length in row.lengths for at in range(length)]


def test_flash_batches_equal_those_of_the_flattening_collator(tmp_path):
    examples = built(tmp_path, [chat("Q" + " q" * at, "A") for at in range(7)], pack__max_len=100)
    loader = tokloom.loader(tmp_path / "out", isolation="flash", shuffle=False, batch_size=3)
    members = [examples.example(piece.record) for row in loader.dataset.rows[:3] for piece in row.pieces]
    flatten = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    official = flatten([{name: one[name].tolist() for name in ("input_ids", "labels")} for one in members])
    torch.testing.assert_close(next(iter(loader)), {**official, "use_cache": False}, rtol=0, atol=0)


@pytest.mark.parametrize("strategy", ["pad", "fixed"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_unpacked_batches_are_padded_as_the_tokenizer_pads(tmp_path, smollm2_words, strategy, side):
    examples = built(
        tmp_path, [chat("Q", "A"), chat("Q q q", "A")], pack__strategy=strategy, pack__max_len=64
    )
    (batch,) = tokloom.loader(tmp_path / "out", padding_side=side, shuffle=False)
    official = smollm2_words.pad(
        [{"input_ids": example.input_ids.tolist()} for example in examples],
        **({"padding": "max_length", "max_length": 64} if strategy == "fixed" else {}),
        padding_side=side,
        return_tensors="pt",
    )
    torch.testing.assert_close({name: batch[name] for name in official}, dict(official))
    assert (batch["labels"][batch["attention_mask"] == 0] == -100).all()


@pytest.mark.parametrize("family", ["qwen", "smolvlm", "llava"])
@pytest.mark.slow
def test_rows_with_images_are_safe_under_flash_attention(tmp_path, qwen, qwen_keys, tiny_smolvlm, family):
    if family == "qwen":
        model, keys = qwen, qwen_keys | {"image_max_len": 48, "pack__max_len": 104}
    else:
        folder = tiny_smolvlm if family == "smolvlm" else tiny_models.llava(tmp_path / "llava")
        model = transformers.AutoModelForImageTextToText.from_pretrained(folder)
        keys = {"tokenise__tokenizer": folder, "encode__model": folder, "pack__max_len": 256}
    built(tmp_path, pictured(15), **keys)
    for batch_size in (1, 2):
        loader = tokloom.loader(tmp_path / "out", batch_size=batch_size)
        with flash_attention(model):
            check = tokloom.check_packing(model, loader)
        assert check.passed and check.examples > check.rows == batch_size
