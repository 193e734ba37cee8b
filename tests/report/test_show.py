import json

import numpy as np
import pytest
from transformers import AutoTokenizer

import tokloom
from tests.runs import GPT2, cli, read_jsonl
from tokloom.dataset.rows import Rows


@pytest.fixture
def facts(run_command):
    return lambda *words: json.loads(run_command("show", *words, "--json"))


@pytest.fixture(scope="module")
def official(corpora):
    """Each line's ids."""
    tokenizer = AutoTokenizer.from_pretrained(GPT2)
    texts = read_jsonl(corpora / "texts.jsonl")
    return {line: [*tokenizer.encode(row["text"]), 50256] for line, row in enumerate(texts, 1)}


def test_the_summary_accounts_for_every_record(mixed, facts, run_command):
    sources = facts(mixed)["sources"]
    assert [source["read"] for source in sources] == [23, 12, 4]
    assert sum(source["train"] + source["val"] for source in sources) == len(tokloom.load(mixed, "all"))
    assert "records: 39 read, 37 kept, 1 rejected, 1 duplicates" in run_command("show", mixed)


def test_an_example_shows_its_labels_images_and_line(coded, facts, run_command):
    example, shown = tokloom.load(coded)[2], facts(coded, "--example", 2)
    assert (shown["input_ids"], shown["labels"]) == (example.input_ids.tolist(), example.labels.tolist())
    lines = [
        line.replace("│", "").split(None, 2)
        for line in run_command("show", coded, "--example", 2).splitlines()
    ]
    assert lines[1][0] == "chats.jsonl:3,"
    answers = [line[2] for line in lines if line[1] == "supervised"]
    assert answers == ["Noise. 2<end_of_utterance>", "Quite sure. 2<end_of_utterance>"]
    (image,) = (line for line in lines if line[1] == "image")
    assert image[0] == f"{example.images[0].start}:{example.images[0].stop}" and image[2].startswith("2.png")


def test_a_terminal_gets_colour_and_none_of_a_users_controls(mixed, run_command):
    number = next(at for at, example in enumerate(tokloom.load(mixed, "all")) if example.origin.line == 23)
    plain = run_command("show", mixed, "--example", number).replace("│", "")
    assert r"\x1b[2J\u202e [red]x[/red] שלום" in plain and "\x1b" not in plain
    coloured = cli(
        "show", mixed, "--example", number, env={"FORCE_COLOR": "1", "NO_COLOR": "", "TERM": "xterm"}
    )
    assert "\x1b[32m" in coloured.stdout and "\x1b[2J" not in coloured.stdout


def test_a_position_of_a_row_leads_to_its_record(mixed, facts):
    dataset = tokloom.load(mixed, "all")
    number, row = max(
        enumerate(Rows(dataset)), key=lambda item: (len(item[1].pieces), -len(item[1].input_ids))
    )
    shown = facts(mixed, "--row", number)
    assert [piece["origin"]["line"] for piece in shown["pieces"]] == [own.origin.line for own in row.pieces]
    for position in (0, row.lengths[0] - 1, row.lengths[0], len(row.input_ids) - 1):
        found = facts(mixed, "--row", number, "--token", position)
        example = dataset[found["example"]]
        assert example.input_ids[found["offset"]] == found["id"] == row.input_ids[position]
        assert found["origin"] == example.origin._asdict()
    short = min(range(len(Rows(dataset))), key=lambda at: len(Rows(dataset)[at].input_ids))
    assert facts(mixed, "--row", short, "--token", 83)["padding"]


def test_a_position_of_an_exported_bin_leads_to_its_record(streams, facts):
    ids = np.fromfile(streams / "export/llmc/val.bin", np.uint16, offset=1024)
    examples = {example.origin: example for example in tokloom.load(streams, "val")}
    origin, example = list(examples.items())[1]
    start = ids.tobytes().index(example.input_ids.astype(np.uint16).tobytes()) // 2
    found = facts(streams, "--bin", "export/llmc/val.bin", "--token", start + 1)
    assert (found["origin"], found["offset"], found["id"]) == (origin._asdict(), 1, example.input_ids[1])


@pytest.mark.parametrize("form", ["bin", "llmc", "megatron"])
def test_a_position_of_a_corpus_leads_to_its_line(corpora, official, facts, form):
    ids = np.fromfile(corpora / form / "train.bin", np.uint16, offset=1024 * (form == "llmc"))
    first_end = int(np.argmax(ids == 50256))
    for position in (first_end, first_end + 1, len(ids) - 1):
        found = facts(corpora / form, "--token", position)
        line = official[found["origin"]["line"]]
        assert (
            ids[position - found["offset"] :][: len(line)].tolist() == line and found["id"] == ids[position]
        )


@pytest.mark.parametrize("form", ["arrow", "parquet", "bin"])
def test_a_corpus_shows_its_documents_and_rows(corpora, official, facts, run_command, form):
    for number in (0, 8, 9, 39):
        shown = facts(corpora / form, "--example", number)
        assert shown["input_ids"] == official[shown["origin"]["line"]]
    assert "records: 40 read, 40 kept" in run_command("show", corpora / form)
    if form != "bin":
        for row in (facts(corpora / form, "--row", number) for number in (4, 5, 30)):
            assert row["input_ids"] == official[row["origin"]["line"]][row["offset"] :][:16]


def test_a_mistake_gets_one_message(mixed, coded, corpora, run_command, tmp_path):
    for words, said in [
        ((mixed, "--example", 999), "out of range"),
        ((mixed, "--row", 0, "--token", 84), "give 0 to 83"),
        ((corpora / "bin", "--token", 10**9), "out of range"),
        ((mixed, "--bin", "train.bin"), "needs --token"),
        ((coded, "--token", 0), "say where"),
        ((corpora / "bin", "--row", 0), "have no rows"),
        ((corpora / "bin", "--token", 0, "--bin", "test.bin"), "has no file test.bin"),
        ((corpora / "arrow", "--row", 999), "out of range"),
        ((mixed / "pack",), "only a part"),
        ((tmp_path,), "not a finished result"),
        ((tmp_path / "gone",), "no such folder"),
    ]:
        assert said in run_command("show", *words, status=2)
