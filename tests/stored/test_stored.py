"""What earlier releases stored still opens, whole."""

import tarfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import tokloom
from tests.stored.make import EOS, RUNS, TEXTS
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
    examples = tokloom.load(stored / preset)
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
    examples, merges = tokloom.load(stored / "vbpe"), tokloom.VisualBPE.load(stored / "vbpe/vbpe/merges.json")
    for example in examples:
        (image,) = example.images
        tokens = example.input_ids[image.start + 1 : image.stop - 1] - examples.vocabulary.vocab_pad
        assert len(tokens) < 16
        assert merges.decode(tokens, (4, 4)).ravel().tolist() == image.values.tolist()
