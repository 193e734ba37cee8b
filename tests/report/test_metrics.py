"""metrics.json counts what `tokloom.load` gives, for each source and split."""

import json
from collections import Counter

import numpy as np
import pytest

import tokloom
from tests.report.conftest import sentence, write_mixed
from tests.report.test_page import text_of
from tests.runs import GPT2, SMOLLM2, SMOLVLM, build, write_jsonl
from tokloom.dataset.rows import Rows


def flat(figures, prefix=""):
    """As DVC names them."""
    from dvc.utils.flatten import flatten

    return {key: value for key, value in flatten(figures).items() if key.startswith(prefix)}


def assert_counted(folder):
    wanted = Counter()
    for example in tokloom.load(folder, "all"):
        sequences = list(example.sequences.values()) or [example]
        for name in (f"sources.{example.origin.source}.{example.split}", f"splits.{example.split}"):
            wanted[f"{name}.records"] += 1
            wanted[f"{name}.tokens"] += sum(len(one.input_ids) for one in sequences)
            wanted[f"{name}.supervised"] += sum(int((one.labels != -100).sum()) for one in sequences)
    assert flat(json.loads((folder / "metrics.json").read_text()), ("sources.", "splits.")) == dict(wanted)


def test_captions_documents_conversations_and_codes_are_counted(mixed, coded):
    assert_counted(mixed)
    assert_counted(coded)


@pytest.mark.parametrize("train_on", ["assistant", "last", "all"])
@pytest.mark.parametrize("tokenizer", [GPT2, SMOLVLM, "google-bert/bert-base-uncased"])
@pytest.mark.parametrize("encoder", ["patches", "codes"])
def test_each_loss_mask_is_counted(tmp_path, train_on, tokenizer, encoder):
    data = write_mixed(tmp_path / "data")
    write_jsonl(data / "odd.jsonl", [{"text": ""}, {"text": "a"}])
    keys = {
        "tokenise": {"tokenizer": tokenizer, "train_on": train_on},
        "text_max_len": 40,
        "image_max_len": 16,
    }
    keys |= {
        "encode": {"encoder": encoder, "codebook_size": 4 if encoder == "codes" else 8192},
        "pack__append_eos": tokenizer != GPT2,
    }
    sources = ["captions.jsonl", "chats.jsonl", "odd.jsonl"]
    build(tmp_path / "out", data=data, source=sources, save_tensors=False, **keys)
    assert_counted(tmp_path / "out")


def test_a_recipe_adds_the_tokens_that_it_puts_into_the_rows(tmp_path):
    names = [write_jsonl(tmp_path / f"data/{n}.jsonl", [{"text": sentence(n, 9)}]).name for n in range(2)]
    build(out := tmp_path / "out", "corpus", data=tmp_path / "data", source=names, pack__repeat=[3, 1])
    figures = json.loads((out / "metrics.json").read_text())
    first, second = (figures["sources"][name]["train"] for name in names)
    assert (first["mixed_tokens"], second["mixed_tokens"]) == (3 * first["tokens"], second["tokens"])
    assert figures["splits"]["train"]["mixed_tokens"] == sum(
        len(row.input_ids) for row in Rows(tokloom.load(out, "all"))
    )


def test_a_record_in_train_and_in_val_is_a_leak_whose_fix_works(tmp_path):
    texts = [{"text": sentence(number, 5)} for number in range(9)]
    write_jsonl(tmp_path / "data/train.jsonl", texts[:6] + texts[:1])
    write_jsonl(tmp_path / "data/val.jsonl", [texts[8], *texts[4:8], texts[8]])
    build(out := tmp_path / "out", "corpus", data=tmp_path / "data", sample={"val_share": 0, "max_leaked": 1})
    assert json.loads((out / "metrics.json").read_text())["leaks"] == {"left_out": 2}
    assert "train.jsonl:5 repeats a held-out record val.jsonl:2" in text_of(out, "duplicates")

    build(out, "corpus", data=tmp_path / "data", sample={"val_share": 0, "allow_leaks": True})
    assert json.loads((out / "metrics.json").read_text())["leaks"] == {"records": 2}
    assert "2 of 6 (33%) val and test records are in train too" in text_of(out, "warnings")
    assert "Exact copies of an earlier record: 4" in text_of(out, "duplicates")

    build(out, "corpus", data=tmp_path / "data", sample={"val_share": 0, "dedup": True})
    assert "leaks" not in json.loads((out / "metrics.json").read_text())
    assert "4 duplicates left out" in text_of(out, "duplicates")
    assert "train.jsonl:5 exact duplicate val.jsonl:2" in text_of(out, "duplicates")


def test_one_truncated_answer_among_many_needs_attention(tmp_path):
    def chat(words):
        return {
            "messages": [
                {"role": "user", "content": "Go"},
                {"role": "assistant", "content": sentence(0, words)},
            ]
        }

    write_jsonl(tmp_path / "data/chats.jsonl", [*map(chat, np.arange(30) % 20), chat(60)])
    build(tmp_path / "out", "chat", data=tmp_path / "data", model=SMOLLM2, text_max_len=80)
    assert text_of(tmp_path / "out", "warnings").startswith("1 of 31 (3%) examples have a truncated answer")
