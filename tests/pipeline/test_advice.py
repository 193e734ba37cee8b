"""Each refusal and note about fields names a setting, and giving that setting works."""

import gzip
import io
import json
import re
import shlex
import zipfile

import datasets
import pyarrow.parquet as pq
import pytest

import tokloom
from tests.runs import SMOLLM2, build, write_jsonl, write_photo
from tests.sources.messages import said
from tests.sources.saving import jsonl, parquet, picture, save
from tokloom.cli.main import main

ASKED, ANSWERED = [said("user", "Snow?")], [said("user", "Snow?"), said("assistant", "White.")]
PNG = {"bytes": picture("PNG"), "path": None}
SETTING = re.compile(r"""set (source[\w.]*) to (\[.*?\]|"[^"]*"|[\w.]*\w)""")


@pytest.fixture
def tokloom_(capsys, tmp_path, monkeypatch):
    """Runs a command in this process, and gives its exit status and all that it printed."""
    monkeypatch.chdir(tmp_path)

    def run(*words):
        try:
            main(list(map(str, words)))
            status = 0
        except SystemExit as stop:
            status = stop.code
        return status, "".join(capsys.readouterr())

    return run


def rows(*listed):
    return {"d.jsonl": jsonl(listed)}


def changes(message, count=1):
    """The first settings that a message names, as -S flags."""
    return [word for key, value in SETTING.findall(message)[:count] for word in ("-S", f"{key}={value}")]


def _key(change):
    return change.partition("=")[0].rpartition(".")[2]


def labels(folder):
    examples = tokloom.load(folder)
    return [examples.decode(example.labels).removesuffix("<|im_end|>") for example in examples]


RUN = ["run", "--preset", "chat", "--data", "data", "--out", "out", "-S", f"tokenise.tokenizer={SMOLLM2}"]
RUN += ["-S", "runtime.workers=1", "-S", "encode.encoder=patches", "-S", "encode.model=null"]
PREFERENCE = "objective: preference"
# The files, what the message names, a setting that it offers, and what is supervised with that.
REFUSED = {
    "pairs": (
        rows({"prompt": "Snow?", "chosen": "White.", "rejected": "Pink."}),
        PREFERENCE,
        "source.fields.answer=chosen",
        ["White."],
    ),
    "pairs after a history": (
        rows(
            {"messages": ANSWERED + ASKED, "chosen": said("gpt", "Still."), "rejected": said("gpt", "Pink.")}
        ),
        PREFERENCE,
        "source.fields.answer=chosen",
        ["Still."],
    ),
    "pairs of conversations": (
        rows({"prompt": "Snow?", "chosen": ANSWERED, "rejected": [*ASKED, said("assistant", "Pink.")]}),
        PREFERENCE,
        "source.fields.conversation=chosen",
        ["White."],
    ),
    "pairs of transcripts": (
        {"d.jsonl.gz": gzip.compress(jsonl([{"chosen": "Human: Hi", "rejected": "Human: No"}]).encode())},
        PREFERENCE,
        "source.fields.text=chosen",
        [": Hi"],
    ),
    "pairs about an image": (
        {"d.parquet": parquet([{"image": PNG, "prompt": "Snow?", "chosen": "White.", "rejected": "Pink."}])},
        PREFERENCE,
        "source.fields.answer=chosen",
        ["White."],
    ),
    "a worse answer": (
        rows({"messages": ANSWERED, "rejected_response": "Pink."}),
        PREFERENCE,
        "source.ignore=[rejected_response]",
        ["White."],
    ),
    "other names": (
        rows({"question": "Snow?", "good": "White.", "bad": "Pink."}),
        PREFERENCE,
        "source.fields.answer=good",
        ["White."],
    ),
    "rivals": (
        rows({"prompt": "Snow?", "response_a": "White.", "response_b": "Pink."}),
        PREFERENCE,
        "source.fields.answer=response_a",
        ["White."],
    ),
    "a label": (
        rows({"prompt": "Snow?", "completion": "Pink.", "label": False}),
        PREFERENCE,
        "source.ignore=[label]",
        ["Pink."],
    ),
    "an answer beside": (
        rows({"messages": ANSWERED + ASKED, "gold": "It is still white."}),
        "gold",
        "source.fields.answer=gold",
        ["It is still white."],
    ),
    "a weight": (
        rows({"messages": [*ASKED, said("assistant", "White.", weight=0.5)]}),
        "weight",
        "source.ignore=[messages.weight]",
        ["White."],
    ),
    "squad": (
        rows({"context": "At nine.", "question": "When?", "answers": {"start": [3], "text": ["nine"]}}),
        "answers.text.0",
        "source.fields.answer=answers.text.0",
        ["nine"],
    ),
    "a list of answers": (
        {"d.parquet": parquet([{"image": PNG, "query": "Colour?", "answer": ["red"]}])},
        "answer.0",
        "source.fields.answer=answer.0",
        ["red"],
    ),
    "an unknown answer": (
        rows({"question": "Snow?", "my reply": "White."}),
        "my reply",
        'source.fields.answer="my reply"',
        ["White."],
    ),
    "unknown messages": (
        rows({"log": ANSWERED}),
        "the row has log",
        "source.fields.conversation=log",
        ["White."],
    ),
    "audio": (
        rows({"audio": "a.wav", "sentence": "Say hello"}),
        "its audio clips, such as a.wav, are not beside",
        "source.images=false",
        [" hello"],
    ),
    "a message tree": (
        rows({"role": "prompter", "text": "A b"}, {"role": "assistant", "text": "C d", "parent_id": "a"}),
        "each row is one message",
        "source.fields.text=text",
        [" b", " d"],
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_refusals_advice_works(tmp_path, tokloom_, name):
    files, named, fix, expected = REFUSED[name]
    save(tmp_path / "data", files)
    status, message = tokloom_(*RUN)
    assert status == 2 and named in message and re.search(rf"source\..*\b{_key(fix)}\b", message)
    assert tokloom_(*RUN, "-S", fix)[0] == 0
    assert labels("out") == expected
    status, checked = tokloom_("check", "data", "--preset", "chat")
    assert status == 2 and checked.partition("error: ")[2] == message.partition("error: ")[2]
    assert tokloom_("check", "data", "--preset", "chat", "-S", fix)[0] == 0


def test_interleaved_documents_are_refused_but_give_their_text(tmp_path, tokloom_):
    row = {"images": [None, "https://example.org/a.png", None], "texts": ["A b.", None, "C."]}
    save(tmp_path / "data", {"d.parquet": parquet([row])})
    status, message = tokloom_(*RUN)
    assert status == 2 and "interleaved documents" in message
    assert tokloom_(*RUN, *changes(message, 2))[0] == 0
    assert labels("out") == [" b.\nC."]


def test_zipped_images_are_found_before_and_after_unpacking(tmp_path, tokloom_):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr("images/a.png", PNG["bytes"])
    save(tmp_path / "data", rows({"image": "a.png", "caption": "red"}) | {"images.zip": content.getvalue()})
    assert tokloom_(*RUN)[0] == 0
    zipfile.ZipFile(content).extractall(tmp_path / "data")
    assert tokloom_(*RUN)[0] == 0


@pytest.mark.parametrize(
    ("name", "content", "named"),
    [
        ("large.json", b"version https://git-lfs.github.com/spec/v1\noid sha256:aa\n", "git lfs pull"),
        ("a.warc.wet.gz", gzip.compress(b"WARC/1.0\r\nWARC-Type: conversion\r\n\r\nPage.\r\n"), "WARC"),
    ],
    ids=["lfs", "warc"],
)
def test_a_file_that_cannot_be_read_is_not_skipped(tmp_path, tokloom_, name, content, named):
    save(tmp_path / "data", rows({"text": "x"}) | {name: content})
    for words in (RUN, ["check", "data"], ["tokenise", "data", "out"], ["count", f"data/{name}"]):
        status, message = tokloom_(*words)
        assert status == 2 and name in message and named in message


@pytest.mark.parametrize(
    ("row", "field"),
    [
        (
            {"instruction": "Be brief.", "question": "A zyzzyva is what?", "answer": "A weevil."},
            "prompt=[instruction, question]",
        ),
        ({"problem": "Q?", "solution": "So the zyzzyva wins.", "answer": "42"}, "answer=[solution, answer]"),
        (
            {"question": "Q?", "choices": {"text": ["zyzzyva", "ant"], "label": ["A", "B"]}, "answer": "A"},
            "prompt=[question, choices.text]",
        ),
        (
            {"question": "Q?", "options": {"A": "ant", "B": "zyzzyva"}, "answer": "A"},
            "prompt=[question, options.A, options.B]",
        ),
        ({"question": "Q?", "deep_thought": "Think of a zyzzyva.", "answer": "A"}, "reasoning=deep_thought"),
        ({"messages": ANSWERED, "persona": "You are a zyzzyva."}, "system=persona"),
        (
            {"messages": [said("system", "Be brief."), *ANSWERED], "system": "You are a zyzzyva."},
            "system=[system, system]",
        ),
        ({"text": "A story.", "the moral": "Be a zyzzyva, always."}, 'text=[text, "the moral"]'),
        ({"text": "A riddle.", "answer": "zyzzyva"}, "answer=answer"),
    ],
)
def test_each_choice_for_an_unused_field_works(tmp_path, tokloom_, row, field):
    save(tmp_path / "data", rows(row))
    status, printed = tokloom_(*RUN)
    assert status == (0 if "text" in row else 2)
    (finding,) = re.findall(" is not used .*", printed)
    use, (keep, ignore) = f"source.fields.{field}".split("="), SETTING.findall(finding)
    assert _key(field) in finding
    for key, value in (use, keep, ignore):
        status, printed = tokloom_(*RUN, "-S", f"{key}={value}")
        examples = tokloom.load("out")
        assert status == 0 and " is not used " not in printed
        assert ("zyzzyva" in examples.decode(examples[0].input_ids)) == (key == use[0])
        assert ("zyzzyva" in str(examples[0].fields)) == (key == keep[0])


def test_the_corpus_commands_advice_is_in_its_own_flags(tmp_path, tokloom_):
    save(tmp_path / "data", rows({"id": 1, "words": "One mill.", "the moral": "Grind on and on."}))
    words = ["tokenise", "data", "out", "--num-workers", "1", "--text-field", "words"]
    status, printed = tokloom_(*words)
    assert status == 0 and "not used: id (1); --ignore" in printed and "source." not in printed
    assert "list it with the other columns of its role in --text-field" in printed
    (ignore,) = map(shlex.split, re.findall(r"pass (--[^;\n]*)", printed))
    use = [*words[-2:], "--text-field", "the moral"]
    for flags, text in ((use, "One mill.\nGrind on and on."), (words[-2:] + ignore, "One mill.")):
        status, printed = tokloom_(*words[:-2], *flags)
        examples = tokloom.load("out")
        assert (
            status == 0 and " is not used " not in printed and examples.decode(examples[0].text_ids) == text
        )
    status, message = tokloom_(*words[:-2])
    assert status == 2 and "id, words, the moral; name the columns to use in --text-field" in message


@pytest.mark.parametrize(("source", "count"), [(".", 2), ("b.jsonl", 1), ("[a.jsonl, b.jsonl]", 2)])
def test_check_takes_the_source_that_it_asks_for(tmp_path, tokloom_, source, count):
    save(tmp_path / "data", {"a.jsonl": jsonl([{"text": "x"}]), "b.jsonl": jsonl([{"messages": ANSWERED}])})
    status, message = tokloom_("check", "data")
    assert status == 2 and "set source to one of them, to a list of them, or to . for all" in message
    status, printed = tokloom_("check", "data", "-S", f"source={source}")
    assert status == 0 and f"\n{count} record" in printed


def test_check_run_metrics_and_report_name_a_column_that_starts_late(tmp_path, tokloom_):
    listed = [{"id": at, "text": f"Text {at}"} for at in range(3002)]
    listed[3000]["note"] = "A <b>late</b> note here."
    save(tmp_path / "data", rows(*listed))
    finding = "d.jsonl:3001: note is not used (1 value)"
    for words in (["check", "data", "--sample-size", "5"], [*RUN, "--sample-size", "5"]):
        status, printed = tokloom_(*words)
        assert status == 0 and printed.count(finding) == 1 and "not used: id (3,002)" in printed
    unused = json.loads((tmp_path / "out/metrics.json").read_text())["unused_fields"]["d.jsonl"]
    assert {name: field["count"] for name, field in unused.items()} == {"note": 1, "id": 3002}
    assert "set source.keep to [note]" in unused["note"]["advice"]
    assert finding in (tmp_path / "out/report.html").read_text()


def test_kept_columns_reach_examples_and_tables_with_their_types(tmp_path):
    kept = [
        {"id": 1, "score": 1, "ok": True, "tags": ["a"], "meta": {"a": 1}, "source": "web", "mixed": 1},
        {"id": 2, "score": 0.5, "ok": None, "tags": [], "meta": None, "source": "é", "mixed": "x"},
    ]
    write_photo(tmp_path / "data/a.png", 0)
    write_jsonl(tmp_path / "data/a.jsonl", [{"image": "a.png", "text": "x", **row} for row in kept])
    write_jsonl(tmp_path / "data/b.jsonl", [{"text": "y"}])
    source = [{"path": "a.jsonl", "keep": list(kept[0])}, "b.jsonl"]
    formats = {"export__formats": ["parquet", "arrow"], "pack__strategy": "greedy"}
    build(out := tmp_path / "out", data=tmp_path / "data", source=source, **formats)
    assert [example.fields for example in tokloom.load(out)] == [*kept, {}]
    expected = {
        "id": [1, 2, None],
        "score": [1.0, 0.5, None],
        "ok": [True, None, None],
        "tags": [["a"], [], None],
    }
    expected |= {
        "meta": ['{"a":1}', None, None],
        "kept_source": ["web", "é", None],
        "mixed": ["1", '"x"', None],
    }
    (row,) = pq.read_table(out / "export/parquet/train-00000.parquet").to_pylist()
    assert {name: row[name] for name in expected} == expected
    assert datasets.Dataset.from_file(str(out / "export/arrow/train-00000.arrow"))[0] == row
