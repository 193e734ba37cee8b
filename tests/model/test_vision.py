"""Vision models by name, against their official processors and on tiny models of their own classes."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import tokloom
from tests.model.tiny import tiny_model
from tests.runs import SMOLLM2, SMOLVLM, build, cli, slow_unless, tree, write_jsonl, write_photo
from tests.training.support import supervised_texts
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
    texts = [processor.apply_chat_template(messages) + stop for messages in lists]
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


@pytest.mark.parametrize(
    "name", slow_unless([*FAST, *GENERIC], "smolvlm2", "llava_1_5", "qwen2_5_vl", "llava_next")
)
def test_batches_and_losses_equal_those_of_the_official_processor(tmp_path, models, no_report, name):
    max_len = "auto" if name in ("smolvlm2", "qwen2_5_vl") else 2**14  # their contexts are shorter
    printed = made(tmp_path, model=models / name, pack__max_len=max_len, pack__strategy="pad")
    assert ("through the model's own" in printed) == (name in GENERIC)
    assert "only the pixels" not in printed
    processor, examples = official_processor(models / name), tokloom.load(tmp_path / "out")
    # An earlier answer has an example of its own, if it gets no stop token or loses its prompt's <think>.
    assert len(examples) == len(TALKS) + (name in ("llava_1_5", "qwen3_5"))
    answers = [answer for example in examples for answer in supervised_texts(example, processor.tokenizer)]
    wanted = [answer for talk in TALKS for answer in talk[1::2]]
    assert all(got.strip().startswith(answer) for got, answer in zip(answers, wanted, strict=True))
    last_rows = {example.origin.index: row for row, example in enumerate(examples)}

    for side, group in (("right", [2, 3, 0]), ("right", [3]), ("left", [0, 1])):
        loader = tokloom.loader(tmp_path / "out", batch_size=1, padding_side=side)
        batch = loader.collate_fn([loader.dataset[last_rows[talk]] for talk in group])
        official = official_batch(processor, tmp_path / "data", [TALKS[row] for row in group], side, name)
        assert batch.keys() - official.keys() <= {"labels", "use_cache", "position_ids"}
        torch.testing.assert_close({key: batch[key] for key in official}, official, rtol=0, atol=0)
    model = tiny_model(models / name, processor)
    loss = loss_of(model, batch, batch["labels"])
    assert loss == pytest.approx(loss_of(model, official, batch["labels"]), rel=1e-5)
    assert loss != loss_of(model, batch | {"pixel_values": -batch["pixel_values"]}, batch["labels"])
    main(["verify", str(tmp_path / "out")])


@pytest.mark.slow
def test_a_fast_family_that_differs_gives_way_to_the_processor_and_says_so(tmp_path, models):
    folder = shutil.copytree(models / "llava_1_5", tmp_path / "odd")
    settings = json.loads((folder / "processor_config.json").read_text())
    (folder / "processor_config.json").write_text(json.dumps(settings | {"num_additional_image_tokens": 2}))
    assert "since the fast llava family gives other input_ids for one image" in made(tmp_path, model=folder)
    official = official_batch(official_processor(folder), tmp_path / "data", TALKS[:1], "right", "llava_1_5")
    assert tokloom.load(tmp_path / "out")[0].input_ids.tolist() == official["input_ids"][0].tolist()


def test_a_processor_that_cannot_be_followed_is_refused_by_name(tmp_path, models):
    folder = shutil.copytree(models / "pixtral", tmp_path / "odd")
    words = json.loads((folder / "tokenizer.json").read_text())
    config = json.loads((folder / "tokenizer_config.json").read_text())
    for token in [*words["added_tokens"], *config.get("added_tokens_decoder", {}).values()]:
        token["rstrip"] |= token["content"] == "[IMG_END]"
    (folder / "tokenizer.json").write_text(json.dumps(words))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    with pytest.raises(
        tokloom.UserError, match=r"model: .*odd is not supported: .*PixtralProcessor \(other input_ids"
    ):
        made(tmp_path, model=folder)


def test_the_verdict_is_kept_so_that_a_second_run_imports_no_transformers(tmp_path, models):
    made(tmp_path, TALKS[:1], model=models / "llava_1_5")
    words = (
        "run",
        "--preset",
        "chat",
        "--model",
        models / "llava_1_5",
        "--data",
        "data/a.jsonl",
        "--out",
        "again",
    )
    said = cli(*words, cwd=tmp_path, env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    assert "tokloom.model.choice" in said and "transformers" not in said and "comparing with" not in said


@pytest.mark.slow
def test_a_processors_result_stands_alone_and_is_the_same_from_other_workers(tmp_path, models):
    folder = shutil.copytree(models / "pixtral", tmp_path / "model")
    made(tmp_path, model=folder, encode__lazy=False)
    main(["verify", str(tmp_path / "out"), "--against-source"])
    words = (
        "run",
        "--config",
        "out/config.json",
        "--out",
        "again",
        "-Sruntime.workers=2",
        "-Sruntime.work_dir=w",
    )
    cli(*words, cwd=tmp_path, env={"TOKLOOM_CACHE": str(tmp_path / "cache")})
    assert tree(tmp_path / "again") == tree(tmp_path / "out")
    assert not any(
        b"/model" in file.read_bytes() for file in (tmp_path / "out/encode/processor").glob("*config*")
    )
    official = official_batch(official_processor(folder), tmp_path / "data", TALKS[:2], "right")
    shutil.rmtree(folder), shutil.rmtree(tmp_path / "data")
    batch = next(iter(tokloom.loader(tmp_path / "out", shuffle=False, num_workers=1)))
    torch.testing.assert_close({key: batch[key] for key in official}, official, rtol=0, atol=0)


@pytest.mark.slow
def test_truncation_cuts_no_image_and_changes_the_ids_of_one_left_alone(tmp_path, models):
    talks = [[["a.png", "One?"], "Yes.", ["b.png", "And a second, after the cut?"], "No."]]
    made(tmp_path, talks, model=models / "llava_onevision", text_max_len=16)
    (batch,) = tokloom.loader(tmp_path / "out")
    processor = official_processor(models / "llava_onevision")
    official = official_batch(processor, tmp_path / "data", [talks[0][:2]], "right")
    torch.testing.assert_close({key: batch[key] for key in official}, official, rtol=0, atol=0)


def test_a_text_limit_encodes_no_image_again(tmp_path, models):
    for name in ("llava_1_5", "pixtral"):
        made(tmp_path, model=models / name)
        summary = made(tmp_path, model=models / name, text_max_len=64)
        assert "reused 1 of 1 shard" in next(
            line for line in summary.splitlines() if line.startswith("encode")
        )


def test_image_max_len_shrinks_an_image_for_the_processor_or_is_refused(tmp_path, models):
    made(tmp_path, model=models / "pixtral", preset="captions", image_max_len=20)
    processor = official_processor(models / "pixtral")
    (image,) = (example := tokloom.load(tmp_path / "out")[0]).images
    smaller = Image.open(tmp_path / "data/a.png").resize(image.picture().shape[1::-1])
    assert 16 <= np.count_nonzero(example.input_ids == processor.image_token_id) <= 20
    batch = next(iter(tokloom.loader(tmp_path / "out", batch_size=1, shuffle=False)))
    assert torch.equal(
        batch["pixel_values"], processor(images=[smaller], text="[IMG]", return_tensors="pt").pixel_values
    )
    with pytest.raises(
        tokloom.UserError, match=r"image_max_len: 20 is less than .* set it to 1\d\d\d or more"
    ):
        made(tmp_path, model=models / "llava_next", image_max_len=20)


@pytest.mark.parametrize("name", ["llava_1_5", "qwen2_5_vl", "llava_next", "gemma3"])
@pytest.mark.slow
def test_one_vision_models_tokenizer_is_refused_with_anothers_images(tmp_path, models, name):
    with pytest.raises(tokloom.UserError, match=f"encode.model is {SMOLVLM}, .*set model to .*{name}"):
        made(tmp_path, tokenise__tokenizer=models / name)
    made(tmp_path, TALKS[3:], tokenise__tokenizer=models / name)


@pytest.mark.slow
def test_a_tokenizer_may_be_paired_with_an_encoder_on_purpose(tmp_path, models, capsys):
    copy = shutil.copytree(models / "llava_1_5", tmp_path / "tuned")
    made(tmp_path, tokenise__tokenizer=copy, encode__model=models / "llava_1_5")
    made(tmp_path, tokenise__tokenizer=SMOLLM2, image_max_len=64)
    codes = {"image_max_len": 16, "encode__codebook_size": 4, "vbpe__num_merges": 0, "export__formats": []}
    made(tmp_path, preset="vbpe", model=models / "llava_next", **codes)
    assert tokloom.load(tmp_path / "out").vocabulary.codes == 4
    done = cli("run", "--preset", "captions", "--data", "data/a.jsonl", "--out", "patches", cwd=tmp_path)
    assert f"gets those of Qwen2-VL; to train it, set model to {SMOLVLM}" in done.stderr


def test_a_text_model_is_refused_for_images_and_takes_their_text(tmp_path, models):
    with pytest.raises(
        tokloom.UserError, match=r"model: .*mistral_v0_2 has no image processor.*source\.images"
    ):
        made(tmp_path, model=models / "mistral_v0_2")
    source = {"path": "a.jsonl", "images": False}
    build(tmp_path / "out", "chat", data=tmp_path / "data", source=source, model=models / "mistral_v0_2")
    assert len(tokloom.load(tmp_path / "out")) == len(TALKS)


@pytest.mark.parametrize("name", ["llama3_2_vision", "glm4_1v"])
@pytest.mark.slow
def test_rows_that_the_processor_has_no_tensors_for_are_refused(tmp_path, models, name):
    with pytest.raises(tokloom.UserError, match=r"pack\.strategy: \w+Processor ties.*set it to auto"):
        made(tmp_path, TALKS[:1], model=models / name, pack__strategy="best")
    assert "not packed" in made(tmp_path, TALKS[:1], model=models / name)
    with pytest.raises(tokloom.UserError, match="makes its own masks"):
        tokloom.loader(tmp_path / "out", isolation="mask")
