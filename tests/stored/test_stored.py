"""What earlier releases stored still opens, whole."""

import json
import re
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import tokloom
from tests.runs import ROOT
from tests.stored.make import EOS, RUNS, TEXTS, save_byte_tokenizer
from tokloom.cli.main import main
from tokloom.store.manifest import FORMAT_VERSION


@pytest.fixture(scope="module", params=range(1, FORMAT_VERSION + 1))
def stored(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    with tarfile.open(Path(__file__).with_name(f"v{request.param}.tar.xz")) as tar:
        tar.extractall(folder, filter="data")
    return folder


@pytest.mark.parametrize("name", [*RUNS, "tokenised"])
def test_it_verifies_and_shows(stored, name, capsys):
    main(["verify", str(stored / name)])
    main(["show", str(stored / name), "--example", "2"])
    assert ".jsonl:3" in capsys.readouterr().out


@pytest.mark.parametrize("preset", RUNS)
def test_its_examples_and_batches_hold_the_texts(stored, preset):
    wanted = [[*text.encode(), EOS] for text in TEXTS]
    if preset == "captions":
        wanted[0] = wanted[0][:16]
    examples = tokloom.load(stored / preset, "all")
    if (
        preset in ("chat", "vbpe") and not examples.pack.is_v1
    ):  # the space after `Assistant:` is generated too
        wanted = [[ord(" "), *ids] for ids in wanted]
    for example, ids in zip(examples, wanted, strict=True):
        # A document's first token follows nothing, so it is not supervised.
        assert example.labels[example.labels != -100].tolist() == ids[preset == "corpus" :]
        assert len(example.images) == (preset != "corpus")
    batches = list(tokloom.loader(stored / preset, None, batch_size=1, trim=True))
    assert sum(batch["input_ids"].numel() for batch in batches) == sum(len(one.input_ids) for one in examples)


def test_the_out_of_tokenise_loads_like_any_other(stored):
    examples = tokloom.load(stored / "tokenised")
    assert [one.input_ids.tolist() for one in examples] == [[*text.encode(), EOS] for text in TEXTS]
    assert [one.origin.line for one in examples] == [1, 2, 3]
    batches = list(tokloom.loader(stored / "tokenised", batch_size=1, trim=True))
    assert sum(batch["input_ids"].numel() for batch in batches) == sum(len(one.input_ids) for one in examples)


def test_its_pixels_are_the_photos(stored):
    (image,) = tokloom.load(stored / "captions")[1].images
    assert np.array_equal(image.picture(), np.asarray(Image.open(stored / "data/1.png")))
    assert np.array_equal(image.array(), np.load(stored / "captions/img_tokens.npy")[1])


def test_its_merges_decode_to_its_codes(stored):
    examples, merges = (
        tokloom.load(stored / "vbpe", "all"),
        tokloom.VisualBPE.load(stored / "vbpe/vbpe/merges.json"),
    )
    for example in examples:
        (image,) = example.images
        tokens = example.input_ids[image.start + 1 : image.stop - 1] - examples.vocabulary.vocab_pad
        assert len(tokens) < 16
        assert merges.decode(tokens, (4, 4)).ravel().tolist() == image.values.tolist()


@pytest.fixture(scope="module")
def objectives(tmp_path_factory):
    """Results in format 1 for the other objectives, and one with splits and an unused column."""
    folder = tmp_path_factory.mktemp("objectives")
    with tarfile.open(Path(__file__).with_name("objectives-v1.tar.xz")) as tar:
        tar.extractall(folder, filter="data")
    return folder


@pytest.mark.parametrize(
    ("name", "role", "form"),
    [
        ("pairs", "chosen", "User: Q{at}?\nAssistant: {text}"),
        ("labelled", "completion", "User: Q{at}?\nAssistant: {text}"),
        ("prompts", "prompt", "User: {text}\nAssistant:"),
        ("contrastive", "anchor", "Query: {text}"),
    ],
)
def test_each_objectives_sequences_hold_the_texts(objectives, name, role, form):
    main(["verify", str(objectives / name)])
    sequences = [example.sequences[role].input_ids for example in tokloom.load(objectives / name)]
    texts = [bytes(ids[ids < EOS].tolist()).decode().rstrip() for ids in sequences]
    assert texts == [form.format(at=at, text=text) for at, text in enumerate(TEXTS)]
    batch = next(iter(tokloom.loader(objectives / name, batch_size=3)))
    assert len(batch.get(role, batch)["input_ids"]) == 3
    if name == "contrastive":  # in Jina's shape, which has a row for each image
        assert batch["positive"]["pixel_values"].shape == (3, 4, 1176)


def test_splits_stay_as_they_were_stored(objectives):
    main(["verify", str(objectives / "splits")])
    main(["show", str(objectives / "splits")])
    splits = [example.split for example in tokloom.load(objectives / "splits", "all")]
    assert splits == ["train", "val", "train", "test"]


@pytest.mark.parametrize("name", ["pairs", "labelled", "prompts", "contrastive", "splits"])
def test_format_1_does_not_differ_from_the_same_run_in_todays_format(objectives, name, monkeypatch, capsys):
    monkeypatch.chdir(objectives)
    save_byte_tokenizer("bytes")
    shutil.copytree("contrastive/tokenise/tokenizer", "jina", dirs_exist_ok=True)
    Path("jina/config.json").write_text('{"architectures": ["JinaEmbeddingsV4Model"]}')
    changes = ["-Ssample.allow_leaks=true"] if name == "splits" else []
    if name in ("pairs", "labelled", "prompts"):  # the upgrade step for a model without a template
        (template,) = re.findall(r"```jinja\n(.*?)```", (ROOT / "docs/conversations.md").read_text(), re.S)
        Path("plain.jinja").write_text(template)
        changes = ["-Stokenise.chat_template=plain.jinja"]
    main(["run", "--config", f"{name}/config.json", *changes, "--out", f"{name}-now"])
    capsys.readouterr()
    main(["diff", name, f"{name}-now", "--json"])
    counts = json.loads(capsys.readouterr().out)
    assert [counts[key] for key in ("added", "removed", "changed", "moved")] == [0, 0, 0, 0]
    assert counts["unchanged"] == len(tokloom.load(name, "all")) >= 3
