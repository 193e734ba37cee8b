"""`tokloom.run` and `tokloom.preview`, against the same data in files."""

import functools
import gc
import logging
import re
import sys
import threading
from pathlib import Path

import datasets
import numpy as np
import pandas
import pytest
from PIL import Image

import tokloom
from tests.runs import SMOLLM2, cli, command, tree, write_jsonl, write_photo
from tests.stored.make import save_byte_tokenizer
from tokloom import UserError

ROWS = [{"question": f"What is {n} + 1?", "answer": f"It is {n + 1}.", "level": n} for n in range(6)]
TEXTS = [{"text": word} for word in ("ash", "beech", "cedar", "elm")]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_byte_tokenizer(tmp_path / "bytes")


def run(data, out="out", **keys):
    keys = {"tokenise": {"tokenizer": "bytes"}, "runtime": {"workers": 1}} | keys
    tokloom.run(data, out=out, **keys)
    return tokloom.load(out, "all")


def tokens(examples):
    return [(one.input_ids.tolist(), one.labels.tolist(), one.split, one.fields) for one in examples]


def words(examples):
    return [bytes(one.text_ids.tolist()).decode() for one in examples]


@pytest.mark.parametrize(
    "make",
    [
        list,
        iter,
        pandas.DataFrame,
        datasets.Dataset.from_list,
        lambda rows: datasets.Dataset.from_list(rows[::-1]).select(range(5, -1, -1)),
    ],
)
def test_rows_in_memory_give_the_ids_of_a_file(make):
    file = write_jsonl(Path("data/a.jsonl"), ROWS)
    assert tokens(run(make(ROWS), keep=["level"])) == tokens(run(file, "theirs", keep=["level"]))


def test_a_path_gives_the_commands_bytes(tmp_path):
    write_jsonl(tmp_path / "data/a.jsonl", ROWS)
    made = tokloom.run(tmp_path / "data", "bytes", pack={"max_len": 256})
    cli("run", "--data", tmp_path / "data", "--model=bytes", "--out=theirs", "-Spack.max_len=256")
    assert tree(made.stores.folder) == tree("theirs")


@pytest.mark.parametrize("kind", ["dict", "pillow", "paths"])
def test_images_and_splits_give_what_files_do(tmp_path, kind):
    rows = [{"image": f"data/{n}.png", "caption": f"Photo {n}."} for n in range(4)]
    for n in range(4):
        write_photo(tmp_path / f"data/{n}.png", n)
    write_jsonl(tmp_path / "data/train.jsonl", rows[:3])
    write_jsonl(tmp_path / "data/test.jsonl", rows[3:])
    if kind == "pillow":
        rows = [row | {"image": Image.open(row["image"]).copy()} for row in rows]
    given = {"train": rows[:3], "test_hard": rows[3:]}
    if kind == "dict":
        given = datasets.DatasetDict({name: datasets.Dataset.from_list(given[name]) for name in given})
        given = given.cast_column("image", datasets.Image())
    ours, theirs = run(given), run("data", "theirs")
    assert tokens(ours) == tokens(theirs) and [one.split for one in ours].count("test") == 1
    assert all(
        np.array_equal(a.images[0].array(), b.images[0].array()) for a, b in zip(ours, theirs, strict=True)
    )


def test_a_frames_missing_values_numbers_and_dates():
    frame = pandas.DataFrame({"text": ["a", "b"], "day": pandas.to_datetime(["2020-01-02", None])})
    frame["score"], frame["vector"] = [np.float32(0.5), np.nan], [np.arange(2), np.arange(1)]
    first, second = (one.fields for one in run(frame, keep=["day", "score", "vector"]))
    assert first == {"day": "2020-01-02 00:00:00", "score": 0.5, "vector": [0, 1]}
    assert second == {"day": None, "score": None, "vector": [0]}


def test_a_list_of_sources_from_anywhere(tmp_path):
    write_jsonl(tmp_path / "web/pages.jsonl", [*TEXTS, {"text": "one two three four five"}])
    write_jsonl(tmp_path / "benchmarks/b.jsonl", [{"text": "one two three four five"}])
    sources = [
        {"path": "web/pages.jsonl", "filter": {"min_chars": 4}},
        {
            "path": pandas.DataFrame(TEXTS[:1]),
            "name": "own",
            "map": lambda row: {"text": row["text"].upper()},
        },
        datasets.Dataset.from_list(TEXTS[3:]),
    ]
    made = run(sources, filter={"decontaminate": ["benchmarks/b.jsonl"]})
    assert words(made) == ["beech", "cedar", "ASH", "elm"]
    assert [one.origin.source for one in made] == ["pages.jsonl", "pages.jsonl", "own", "rows3"]


def test_a_second_call_runs_no_function_and_reuses_every_shard(caplog):
    def loud(row):
        with open("calls", "a") as file:
            file.write(".")
        return {"text": row["text"].upper()}

    keys = {"map": loud, "filter": {"steps": [lambda record: len(record["text"]) > 3]}}
    assert words(run(TEXTS, **keys)) == ["BEECH", "CEDAR"]
    Path("calls").unlink()
    caplog.clear()
    with caplog.at_level(logging.INFO, "tokloom"):
        assert words(run(TEXTS, "again", **keys)) == ["BEECH", "CEDAR"]
    counts = re.findall(r"reused (\d+) of (\d+)", caplog.text)
    assert counts and all(reused == of for reused, of in counts) and not Path("calls").exists()


def test_a_function_counts_by_what_it_refers_to_and_reads():
    @functools.cache
    def banned():
        return Path("banned.txt").read_text()

    for least, word, wanted in [
        (3, "ash", "beech cedar elm"),
        (3, "elm", "ash beech cedar"),
        (4, "elm", "beech cedar"),
    ]:
        Path("banned.txt").write_text(word)
        steps = [lambda record, least=least: len(record["text"]) >= least and record["text"] != banned()]
        assert words(run(TEXTS, filter={"steps": steps})) == wanted.split()


SCRIPT = """
import functools, os, threading, time
import tokloom

# As in a notebook, so workers are spawned.
threading.Thread(target=time.sleep, args=(60,), daemon=True).start()
print("started")
MARK = "!"

@functools.cache
def pid():
    return os.getpid()

rows = [{"text": f"{number} " + "word " * 200} for number in range(3000)]
made = tokloom.run(
    rows, "bytes", "out", runtime={"workers": 2}, keep=["pid"],
    map=lambda row: {"text": row["text"][:4] + MARK, "pid": pid()},
    filter={"steps": [tokloom.batched(lambda records: ["7" in record["text"] for record in records])]},
)
print(len(made), made.decode(made[0].text_ids), any(one.fields["pid"] != os.getpid() for one in made))
"""


@pytest.mark.slow
def test_a_scripts_lambdas_run_on_the_workers_without_a_guard_or_a_flag():
    Path("script.py").write_text(SCRIPT)
    done = command(sys.executable, "script.py")
    assert done.stdout == f"started\n{sum('7' in str(n) for n in range(3000))} 7 wo! True\n"
    assert "by python:lambda" in done.stderr


@pytest.mark.parametrize(
    ("data", "keys", "message"),
    [
        (["A text."], {}, "no such file or folder; a text goes in a row"),
        ({"text": ["a"]}, {}, "a dict holds splits, and text is none"),
        (7, {}, "cannot read a int"),
        ([{"text": "a", "lock": threading.Lock()}], {}, "row 0 holds a value of the type lock"),
        (TEXTS, {"pack": {"maxlen": 9}}, "did you mean max_len"),
        (TEXTS, {"prompt": str}, "takes no function"),
        (TEXTS, {"map": lambda row, lock=threading.Lock(): row}, "cannot be sent to the workers"),  # noqa: B008
        (TEXTS, {"map": lambda row: row["txt"]}, "rows.jsonl:1: the map python:lambda raised KeyError"),
        (TEXTS, {"map": "python:lambda"}, "was passed to tokloom.run"),
    ],
)
def test_a_mistake_is_named_and_leaves_no_folder(data, keys, message):
    with pytest.raises(UserError, match=message):
        run(data, **keys)
    assert not Path("out").exists()


def test_preview_gives_a_runs_examples_and_leaves_nothing(tmp_path):
    keys = {"prompt": "Q: {question}", "system": "Be brief.", "keep": ["level"]}
    (example,) = examples = tokloom.preview(ROWS[0], model=SMOLLM2, **keys)
    assert [path.name for path in tmp_path.iterdir()] == ["bytes"]
    assert tokens(examples) == tokens(tokloom.run(ROWS[:1], SMOLLM2, **keys))
    assert "Q: What is 0 + 1?" in repr(examples) and "⟦It is 1.<|im_end|>⟧" in repr(example)
    scratch = Path(example.layout.stores.folder)
    del example, examples
    gc.collect()
    assert not scratch.parent.exists()
    assert words(tokloom.preview({"all": ["a", "b"]}, "bytes", map=lambda row: row["all"])) == ["a", "b"]
    assert tokloom.preview("a", "bytes", map=lambda row: None) == []
    with pytest.raises(UserError, match="empty answer"):
        tokloom.preview({"question": "Why?", "answer": ""}, "bytes")


def test_a_result_takes_a_list_of_indices_and_shows_text_as_text(tmp_path):
    rows = [
        {"text": " <script>\x1b[2J"},
        *TEXTS,
        {"text": "A sea.", "image": write_photo(tmp_path / "a.png", 0)},
    ]
    made = run(rows[:-1], name="<b>")
    assert words(made[[3, 1, -1]]) == words(made[np.array([3, 1, 4])]) == ["cedar", "ash", "elm"]
    assert made[[]] == []
    for shown in (made, made[0], made[:2]):
        assert "&lt;script&gt;" in shown._repr_html_() and "<script" not in shown._repr_html_()
        assert "\x1b" not in repr(shown)
    assert "<b>: 5 read, 5 in train" in repr(made) and "<td>&lt;b&gt;</td>" in made._repr_html_()
    assert re.search(r"\[image, \d+ tokens\].*A sea", repr(run(rows[-1:])[0]), re.DOTALL)
