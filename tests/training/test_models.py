"""Models train on what the loader and prepare_decoder_inputs give."""

import json
import math
import re
import runpy
from dataclasses import replace

import pytest
import torch
import transformers
from PIL import Image

import tokloom
from tests.runs import GPT2, ROOT, build
from tests.tiny_models import LANGUAGE
from tests.training.support import built, pictured

CODES = {
    "tokenise__tokenizer": GPT2,
    "encode__encoder": "codes",
    "encode__model": None,
    "encode__codebook_size": 16,
    "image_max_len": 36,
    "vbpe__num_merges": 8,
}
JINA_ROW = "<|im_start|>user\n<|vision_start|>{}<|vision_end|>Describe the image.<|im_end|>\n"


def for_tiny(folder, model, **keys):
    keys = {
        "tokenise__tokenizer": model,
        "encode__model": model,
        "image_max_len": 20,
        "pack__max_len": 128,
        **keys,
    }
    return built(folder, pictured(5), **keys).stores.folder


@pytest.fixture
def smolvlm(tiny_smolvlm):
    return transformers.AutoModelForImageTextToText.from_pretrained(tiny_smolvlm)


def test_the_trainer_trains_and_evaluates(tmp_path, tiny_smolvlm, smolvlm):
    loader = tokloom.loader(for_tiny(tmp_path, tiny_smolvlm, encode__lazy=True), batch_size=8)
    arguments = transformers.TrainingArguments(
        tmp_path / "trainer",
        max_steps=3,
        learning_rate=0.02,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=2,
        dataloader_num_workers=1,
        save_strategy="no",
        report_to=[],
        use_cpu=True,
    )
    trainer = transformers.Trainer(smolvlm, arguments, loader.collate_fn, loader.dataset, loader.dataset)
    before = trainer.evaluate()["eval_loss"]
    assert before == pytest.approx(smolvlm(**next(iter(loader))).loss.item(), rel=1e-4)
    trainer.train()
    assert trainer.evaluate()["eval_loss"] < before - 0.1


def test_a_filler_row_changes_no_weight(tmp_path, tiny_smolvlm, smolvlm):
    (batch,) = tokloom.loader(for_tiny(tmp_path, tiny_smolvlm), rank=9, world_size=10)
    smolvlm(**batch).loss.backward()
    assert {float(one.grad.abs().sum()) for one in smolvlm.parameters() if one.grad is not None} == {0}


def test_stored_features_give_what_pixels_do(tmp_path, tiny_smolvlm, smolvlm):
    (pixels,) = tokloom.loader(for_tiny(tmp_path, tiny_smolvlm), batch_size=8)
    (batch,) = tokloom.loader(for_tiny(tmp_path, tiny_smolvlm, encode__encoder="features"), batch_size=8)
    expected, got = smolvlm(**pixels), smolvlm(**tokloom.embed(smolvlm, batch))
    torch.testing.assert_close((got.loss, got.logits), (expected.loss, expected.logits))
    with pytest.raises(tokloom.UserError, match="project the features"):
        tokloom.embed(smolvlm, batch | {"image_features": batch["image_features"].repeat(1, 2)})

    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/images.md").read_text(), re.DOTALL)
    names = {"tokloom": tokloom, "model": smolvlm, "batch": batch}
    exec(next(block for block in blocks if "loss" in block), names)
    torch.testing.assert_close(names["loss"], expected.loss)


def test_the_example_fine_tunes(tmp_path, tiny_smolvlm, capsys):
    built(tmp_path, pictured(3), tokenise__tokenizer=tiny_smolvlm, encode__model=tiny_smolvlm)
    main = runpy.run_path(str(ROOT / "examples/finetune.py"))["main"]
    words = [
        "--model",
        tiny_smolvlm,
        "--data",
        tmp_path / "data",
        "--out",
        tmp_path / "rows",
        "--save",
        tmp_path / "new",
    ]
    main([*map(str, words), "--image-max-len", "4", "--steps", "3", "--lr", "0.02"])
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", capsys.readouterr().out)]
    assert len(losses) == 3 and losses[2] < losses[0]
    assert (tmp_path / "new/model.safetensors").exists()


def test_a_language_model_learns_the_enlarged_vocabulary(tmp_path):
    dataset = built(tmp_path, pictured(3), pack__max_len=160, tokenise__train_on="all", **CODES)
    loader, size = tokloom.loader(tmp_path / "out"), dataset.vocabulary.size
    assert size == 50257 + 3 + 16 + 8
    assert dataset[0].labels.max() == dataset[0].input_ids.max() >= size - 8
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**LANGUAGE, vocab_size=size))
    optimiser, losses = torch.optim.Adam(model.parameters(), 0.05), []
    for batch in (batch for _ in range(6) for batch in loader):
        losses.append(model(**batch).loss)
        losses[-1].backward()
        optimiser.step()
        optimiser.zero_grad()
    assert losses[0].item() == pytest.approx(math.log(size), rel=0.01) and losses[-1] < 0.8 * losses[0]


@pytest.mark.parametrize(
    "ranges",
    [
        {"pack__vocab_pad": 50256},
        {"pack__vocab_pad": 50258},
        {"pack__vocab_end": 7},
        {"pack__vocab_pad": 60000, "pack__vocab_end": 59995},
    ],
)
def test_an_overlap_is_refused_with_values_that_work(tmp_path, ranges):
    with pytest.raises(tokloom.UserError, match="would overlap") as refusal:
        built(tmp_path, pictured(3), **CODES, **ranges)
    cure = {
        f"pack__{key}": int(value) for key, value in re.findall(r"pack\.(\w+): (\d+)", str(refusal.value))
    }
    vocabulary = built(tmp_path, pictured(3), **CODES, **cure).vocabulary
    assert 50260 <= vocabulary.vocab_pad == cure["pack__vocab_pad"] <= vocabulary.vocab_end - 16


@pytest.mark.parametrize(
    "keys",
    [
        {"encode__encoder": "patches", "encode__model": None},
        {**CODES, "pack__vocab_pad": 50300, "pack__vocab_end": 50270},
    ],
    ids=["markers", "codes and merges"],
)
def test_the_data_sets_tokenizer_has_the_whole_vocabulary(tmp_path, keys):
    dataset = built(tmp_path, pictured(3), **keys)
    dataset.tokenizer().save_pretrained(tmp_path / "words")
    words, vocabulary = transformers.AutoTokenizer.from_pretrained(tmp_path / "words"), dataset.vocabulary
    assert (len(words), words.pad_token_id) == (vocabulary.size, vocabulary.pad_id)
    assert words.convert_tokens_to_ids(list(vocabulary.appended)) == [
        vocabulary.text_size + at for at in range(3)
    ]
    for example in dataset:
        assert words.encode(dataset.decode(example.input_ids)) == example.input_ids.tolist()


@pytest.fixture(scope="module")
def pairs(either, tmp_path_factory, qwen_keys):
    out, file = (
        tmp_path_factory.mktemp("pairs") / "out",
        either.path("captions.jsonl", "flickr8k/captions.txt"),
    )
    build(out, data=file.parent, source=file.name, sample_size=12, tokenise__prefix="Query: ", **qwen_keys)
    return list({pair.images[0].grid.prod(): pair for pair in tokloom.load(out)}.values())


def jina_forward(model, input_ids, attention_mask, pixel_values, image_grid_thw):
    """As Jina Embeddings v4 does it: strip each image's padding by its grid, then work out the positions."""
    patches = [image[: grid.prod()] for image, grid in zip(pixel_values, image_grid_thw, strict=True)]
    inputs = {"input_ids": input_ids, "attention_mask": attention_mask, "image_grid_thw": image_grid_thw}
    kinds = (input_ids == model.config.image_token_id).int()
    positions, _ = model.model.get_rope_index(mm_token_type_ids=kinds, **inputs)
    return model.model(**inputs, pixel_values=torch.cat(patches), position_ids=positions).last_hidden_state


def test_decoder_inputs_equal_what_jinas_processor_makes(either, pairs, qwen_words):
    folder = either.path(".", "flickr8k")
    photos = [Image.open(folder / pair.images[0].place) for pair in pairs]
    official = transformers.Qwen2VLImageProcessorPil(size={"shortest_edge": 3136, "longest_edge": 196 * 256})
    pixels = dict(official(photos, return_tensors="pt"))
    counts = pixels["image_grid_thw"].prod(1).tolist()
    assert len(set(counts)) > 1
    pixels["pixel_values"] = torch.nn.utils.rnn.pad_sequence(
        pixels["pixel_values"].split(counts), batch_first=True
    )
    caption_of = either.value(
        lambda line: json.loads(line)["text"], lambda line: line.split(",", 1)[1].strip('"')
    )
    lines = (folder / pairs[0].origin.file).read_text().splitlines()
    texts = ["Query: " + caption_of(lines[pair.origin.line - 1]) for pair in pairs]
    rows = [JINA_ROW.format("<|image_pad|>" * (count // 4)) for count in counts]

    def ids(strings):
        return dict(qwen_words(list(strings), padding=True, padding_side="right", return_tensors="pt"))

    together = ids(map("".join, zip(rows, texts, strict=True))) | pixels
    apart = {"text": ids(texts), "image": ids(rows) | pixels}
    torch.testing.assert_close(tokloom.prepare_decoder_inputs(pairs), together, rtol=0, atol=0)
    torch.testing.assert_close(tokloom.prepare_decoder_inputs(pairs, separate=True), apart, rtol=0, atol=0)


def test_qwen_runs_on_decoder_inputs_and_sees_the_image(qwen, pairs):
    hidden = jina_forward(qwen, **tokloom.prepare_decoder_inputs(pairs))
    stock = qwen.model(**tokloom.prepare_decoder_inputs(pairs, flat=True)).last_hidden_state
    torch.testing.assert_close(stock, hidden)

    inputs = tokloom.prepare_decoder_inputs(pairs[:1])
    other = inputs | {"pixel_values": inputs["pixel_values"].flip(1)}
    assert not torch.allclose(qwen(**inputs).logits[0, -1], qwen(**other).logits[0, -1], atol=1e-3)
    # The stock model does not strip padding, and must not run on it unnoticed.
    with pytest.raises(RuntimeError):
        qwen(**tokloom.prepare_decoder_inputs(pairs))


def test_what_is_no_batch_of_pairs_is_refused(pairs):
    for batch in ([], {"input_ids": [1]}):
        with pytest.raises(tokloom.UserError, match="list of examples"):
            tokloom.prepare_decoder_inputs(batch)
    with pytest.raises(tokloom.UserError, match="not a caption pair"):
        tokloom.prepare_decoder_inputs([replace(pairs[0], media=[])], separate=True)
