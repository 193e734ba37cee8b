"""Vision models by name, against their official processors and on tiny models of their own classes."""

from datetime import datetime

import pytest
import torch
import transformers
from PIL import Image

import tokloom
from tests.model.tiny import tiny_model
from tests.runs import build, write_jsonl, write_photo
from tests.training.support import learnt
from tokloom.cli.main import main

FAST = ("smolvlm2", "idefics3", "llava_1_5", "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5")
GENERIC = (
    *("qwen2_5_omni", "gemma3_vision", "llama3_2_vision", "glm4_1v", "llava_next", "llava_onevision"),
    *("internvl3", "pixtral", "mistral3"),
)
SIZES = {"a.png": (96, 90), "b.png": (70, 150), "thin.png": (300, 40)}
TALKS = [
    [["a.png", "What is this?"], "Noise."],
    [["Compare\n", "b.png", " with ", "a.png"], "One is tall.", ["Sure?"], "Quite sure."],
    [["thin.png", "a.png", "Two?"], "Yes."],
    [["No image here."], "None."],
]


def messages_of(talk, image, typed_answers=True):
    def part(text):
        return {"type": "image", "image": image(text)} if text in SIZES else {"type": "text", "text": text}

    return [
        {"role": "assistant", "content": [part(turn)] if typed_answers else turn}
        if isinstance(turn, str)
        else {"role": "user", "content": list(map(part, turn))}
        for turn in talk
    ]


def made(folder, talks=TALKS, preset="chat", **keys):
    """Returns what the run printed."""
    for seed, (name, size) in enumerate(SIZES.items()):
        write_photo(folder / "data" / name, seed, size)
    write_jsonl(folder / "data/a.jsonl", [{"messages": messages_of(talk, str)} for talk in talks])
    return build(folder / "out", preset, data=folder / "data", source="a.jsonl", **keys)


def official_processor(folder):
    processor = transformers.AutoProcessor.from_pretrained(folder)
    processor.image_processor = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")
    processor.tokenizer.pad_token = processor.tokenizer.pad_token or processor.tokenizer.eos_token
    return processor


def official_batch(processor, data, talks, side, name=""):
    """What a user's own collator gives, with the stop token that two of the templates leave out."""
    stop = {"glm4_1v": "<|user|>", "llava_1_5": "</s>"}.get(name, "")
    lists = [messages_of(talk, lambda file: Image.open(data / file), name != "glm4_1v") for talk in talks]
    today = {"strftime_now": datetime(2025, 1, 1).strftime} if name == "mistral3" else {}
    texts = [processor.apply_chat_template(messages, **today) + stop for messages in lists]
    images = [
        [Image.open(data / part) for turn in talk[::2] for part in turn if part in SIZES] for talk in talks
    ]
    has_bos = texts[0].startswith(processor.tokenizer.bos_token or "\0")
    options = {
        "padding": True,
        "padding_side": side,
        "add_special_tokens": not has_bos,
        "return_tensors": "pt",
    }
    return dict(processor(text=texts, images=images if any(images) else None, **options))


def loss_of(model, batch, labels):
    """On the last tokens alone, since the logits of all would take gigabytes."""
    last = {} if "omni" in model.config.model_type else {"logits_to_keep": 16}
    return float(model(**{**batch, "labels": labels[:, -16:] if last else labels}, **last).loss)


@pytest.mark.parametrize("name", [*FAST, *GENERIC])
def test_batches_and_losses_equal_those_of_the_official_processor(tmp_path, models, name):
    printed = made(tmp_path, model=models / name, pack__max_len=2**14, pack__strategy="pad")
    assert ("through the model's own" in printed) == (name in GENERIC)
    assert "only the pixels" not in printed
    processor, examples = official_processor(models / name), tokloom.load(tmp_path / "out")
    for example, talk in zip(examples, TALKS, strict=True):
        answers = learnt(example, processor.tokenizer)
        assert len(answers) == len(talk) // 2
        assert all(got.strip().startswith(answer) for got, answer in zip(answers, talk[1::2], strict=True))

    mixes = name != "llama3_2_vision"  # whose processor refuses such a batch
    for side, group in (("right", [2, 3, 0] if mixes else [2, 0]), ("right", [3]), ("left", [0, 1])):
        loader = tokloom.loader(tmp_path / "out", batch_size=1, padding_side=side)
        batch = loader.collate_fn([loader.dataset[row] for row in group])
        official = official_batch(processor, tmp_path / "data", [TALKS[row] for row in group], side, name)
        assert batch.keys() - official.keys() <= {"labels", "use_cache", "position_ids"}
        torch.testing.assert_close({key: batch[key] for key in official}, official, rtol=0, atol=0)
    model = tiny_model(models / name, processor)
    loss = loss_of(model, batch, batch["labels"])
    assert loss == pytest.approx(loss_of(model, official, batch["labels"]), rel=1e-5)
    assert loss != loss_of(model, batch | {"pixel_values": -batch["pixel_values"]}, batch["labels"])
    main(["verify", str(tmp_path / "out")])
