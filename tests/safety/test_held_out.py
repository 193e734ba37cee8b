"""What a source holds out is never trained on without a word."""

from pathlib import Path

import numpy as np
import pytest

import tokloom
from tests.runs import read_jsonl, write_jsonl, write_photo
from tests.safety.support import call, run, texts_of, tokenise
from tests.sources.saving import records

TRAIN, VAL, TEST = range(3)


@pytest.mark.parametrize(
    ("name", "split"),
    [
        *((name, VAL) for name in ("dev", "eval", "Evaluation-00001", "devset", "held-out")),
        *((name, VAL) for name in ("dev/a", "eval/part/a", "dev-clean/a", "val_set/a", "train/eval/a")),
        *((name, TEST) for name in ("testing", "test-dev2017", "Testing/a", "test_data/a")),
        *((name, TEST) for name in ("training_data_test", "test/training_manual", "training/test/a")),
        *((name, TRAIN) for name in ("training", "dev/train/a", "test/train")),
        *((name, -1) for name in ("developer", "medieval", "dev-tools/a", "tests/a", "train_val")),
    ],
)
def test_a_files_or_folders_name_holds_it_out(name, split):
    write_jsonl(Path(f"data/{name}.jsonl"), [{"text": "x"}])
    assert [row["split"] for row in records(Path("data").absolute())] == [split]


def test_a_split_value_holds_its_record_out_and_an_unknown_one_is_counted(byte_tokenizer):
    values = {"eval": "val", "DEV": "val", "hold-out": "val", "testing": "test", "public_test": "test"}
    values |= {"test_prefs": "test", "restval": "train", "train_sft": "train", "spare": "train"}
    write_jsonl(Path("data/a.jsonl"), [{"text": value, "split": value} for value in values])
    said = run(byte_tokenizer, "sample.val_share=0").stdout
    assert [example.split for example in tokloom.load("out", "all")] == list(values.values())
    assert "not used: split (1)" in said


@pytest.fixture
def own_splits():
    sizes = {"train": 200, "dev": 40, "test": 40}
    texts = {name: [f"{name} {number}" for number in range(count)] for name, count in sizes.items()}
    for name, own in texts.items():
        write_jsonl(Path(f"data/{name}.jsonl"), [{"text": text} for text in own])
    return texts


def test_a_share_is_drawn_from_train_alone_by_both_commands(byte_tokenizer, own_splits):
    assert "warning" not in run(byte_tokenizer, "sample.val_share=0.25").stderr
    tokenise(byte_tokenizer, "data", "tokens", "--output-format", "bin", "--val-share", 0.25)
    for folder in ("out/export/bin", "tokens"):
        train, val, test = (texts_of(f"{folder}/{split}.bin") for split in ("train", "val", "test"))
        assert test == own_splits["test"] and val[:40] == own_splits["dev"]
        assert sorted(train + val[40:]) == sorted(own_splits["train"]) and 30 < len(val[40:]) < 70


def test_replacing_the_sources_splits_says_how_many_went_to_train(byte_tokenizer, own_splits):
    flags = "--output-format", "bin", "--val-share", 0.25, "--own-splits", "replace"
    warnings = {
        "out/export/bin": run(byte_tokenizer, "sample.val_share=0.25", "sample.own_splits=replace").stderr,
        "tokens": tokenise(byte_tokenizer, "data", "tokens", *flags).stderr,
    }
    for folder, said in warnings.items():
        moved = sum(not text.startswith("train") for text in texts_of(f"{folder}/train.bin"))
        assert moved > 40 and f"replace moved {moved} records from the source's own val or test" in said


def test_being_vls_files_and_the_dense_tensors_keep_the_splits_apart(byte_tokenizer):
    splits = ["train", "test", "train", "val", "train"]
    rows = [{"image": f"{at}.png", "text": f"Photo {at}", "split": split} for at, split in enumerate(splits)]
    for at, row in enumerate(rows):
        write_photo(Path("data", row["image"]), at)
    write_jsonl(Path("data/captions.jsonl"), rows)
    keys = "image_max_len=4", "encode.codebook_size=4", "vbpe.num_merges=0", "sample.val_share=0"
    run(byte_tokenizer, *keys, "save_tensors=true", preset="vbpe")
    files = {
        path.name: [line["image"] for line in read_jsonl(path)] for path in Path("out").rglob("*_base.jsonl")
    }
    assert files == {
        "dataset_base.jsonl": ["0.png", "2.png", "4.png"],
        "dataset_val_base.jsonl": ["3.png"],
        "dataset_test_base.jsonl": ["1.png"],
    }
    for prefix, numbers in {"": [0, 2, 4], "val_": [3], "test_": [1]}.items():
        dense = np.load(f"out/{prefix}text_input_ids.npy")
        assert [bytes(row.tolist()).decode() for row in dense] == [f"Photo {at}" for at in numbers]
        assert len(np.load(f"out/{prefix}img_tokens.npy")) == len(numbers)
    call("verify", "out")
