"""The export `jsonl`: tokloom reads it back to the same tokens, and so does `datasets`."""

import datasets
import pytest
import transformers

import tokloom
from tests.runs import SMOLLM2, cli, read_jsonl, write_jsonl, write_photo
from tests.stored.make import save_byte_tokenizer
from tests.training.support import chat
from tokloom.dataset.examples import sequences_of

TOOL = {"name": "tide", "description": "When.", "parameters": {"type": "object", "properties": {}}}
CALLING = [
    {"role": "user", "content": "When?"},
    {
        "role": "assistant",
        "content": "",
        "reasoning_content": "Look.",
        "tool_calls": [{"id": "c1", "name": "tide", "arguments": {"far": 0.3}}],
    },
    {"role": "tool", "content": "09:30", "tool_call_id": "c1"},
    {"role": "assistant", "content": "Soon."},
]
PARTS = [
    {"type": "image", "image": "a.png"},
    {"type": "text", "text": "\nWhat?"},
    {"type": "text", "text": "Say."},
]
ASKED = chat("A?", "B.", "C?")["messages"]
CASES = {
    "documents": (
        [{"text": "a\u2028b", "id": 1}, {"text": "", "id": 2}, {"text": "c", "split": "test"}],
        {"keep": ["id"]},
    ),
    "captions": ([{"image": "a.png", "caption": "A."}, {"image": ["b.png", "a.png"], "caption": "B."}], {}),
    "conversations": (
        [
            chat("Is <image> it?", "Yes.", image="a.png"),
            {"messages": [{"role": "user", "content": PARTS}, {"role": "assistant", "content": "Sea."}]},
            {"messages": CALLING, "tools": [TOOL]},
            {"prompt": ASKED, "completion": [{"role": "assistant", "content": "D."}]},
            {"prompt": chat("A?", "It is")["messages"], "completion": " so."},
        ],
        {"tokenise": {"allow_dropped": True}},
    ),
    "the last answer": ([chat("A?", "B.", "C?", "D.")], {"train_on": "last", "system": "Hi."}),
    "formatted": ([{"prompt": "a ", "completion": "b"}, {"text": "c"}], {"formatted": True}),
    "pairs": (
        [
            {"prompt": ASKED, "chosen": "Y.", "rejected": "N."},
            {"prompt": "<image>A?", "image": "a.png", "chosen": "Y.", "rejected": "N."},
        ],
        {},
    ),
    "labelled": ([{"prompt": "A?", "completion": "B.", "label": label} for label in (True, False)], {}),
    "prompts": ([chat("A?", "B.")], {"objective": "prompt"}),
    "contrastive": (
        [
            {"query": "a", "pos": ["b", "c"], "neg": ["d"]},
            {"query": "e", "pos": ["a.png"], "neg": ["f", "g"]},
        ],
        {},
    ),
    "seq2seq": ([{"source": "a", "target": "b"}], {"objective": "seq2seq"}),
    "classify": (
        [{"premise": "a", "hypothesis": "b", "label": name} for name in "xy"],
        {"objective": "classify"},
    ),
}


def content(folder):
    return [
        (
            example.split,
            example.fields,
            [
                (one.input_ids.tolist(), one.labels.tolist(), [image.hash for image in one.images])
                for one in sequences_of(example)
            ],
        )
        for split in ("train", "val", "test")
        for example in tokloom.load(folder, split)
    ]


@pytest.mark.parametrize("case", CASES)
def test_it_reads_back_to_the_same_tokens(tmp_path, monkeypatch, case):
    monkeypatch.chdir(tmp_path)
    rows, keys = CASES[case]
    save_byte_tokenizer(tmp_path / "bytes")
    for seed, name in enumerate("ab"):
        write_photo(tmp_path / f"data/{name}.png", seed)
    keys = keys | {"tokenise": keys.get("tokenise", {}) | {"tokenizer": "bytes"}, "runtime": {"workers": 1}}
    tokloom.run(
        write_jsonl(tmp_path / "data/a.jsonl", rows), out="out", export={"formats": ["jsonl"]}, **keys
    )
    again = {key: value for key, value in keys.items() if key not in ("train_on", "system")}
    tokloom.run(
        "out/export/jsonl", out="again", **again | ({"keep": ["reference"]} if case == "prompts" else {})
    )
    assert content("again") == content("out")


def test_datasets_and_the_template_give_the_same_ids_of_the_curated_records(tmp_path):
    rows = [{"instruction": f"Say {n % 9}.", "output": f"{n % 9}.", "level": n} for n in range(12)]
    keys = {
        "sample": {"dedup": True, "val_share": 0.3},
        "runtime": {"workers": 1, "work_dir": tmp_path / "work"},
    }
    made = tokloom.run(
        rows, SMOLLM2, out := tmp_path / "out", keep=["level"], export={"formats": ["jsonl"]}, **keys
    )
    assert len(read_jsonl(out / "export/jsonl/val.jsonl")) == 9 - len(made)
    read = datasets.Dataset.from_json(str(out / "export/jsonl/train.jsonl"), cache_dir=tmp_path / "cache")
    words = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    ids = [words.apply_chat_template(row["messages"], return_dict=False) for row in read]
    assert ids == [one.input_ids.tolist() for one in made] and read[0]["level"] == made[0].fields["level"]
    assert "whole" in cli("verify", out).stdout
