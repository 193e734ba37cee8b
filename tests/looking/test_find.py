"""`tokloom find` against Python's own search of the source, and `show` for a record by its name."""

import re
import shutil

import pytest

import tokloom
from tests.looking.conftest import QUESTION
from tests.objectives.support import made
from tests.runs import GPT2, SMOLLM2, build, cli, read_jsonl, write_jsonl
from tests.training.support import built, chat
from tokloom.inspection import find
from tokloom.runner import runner

TEXTS = [
    "The Spinlock is held; a SPINLOCK_t is not.",
    "Un ÉCLAIR, un éclair et un e\u0301clair. Привет, ПРИВЕТ! 日本語のテキスト 🦜🦜",
    'Price: $5.00 (a+b)*[c] \\E end\nsecond line\tand "quotes"',
    "nothing here",
]


def lines(hits):
    return [hit["origin"]["line"] for hit in hits]


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    root = tmp_path_factory.mktemp("texts")
    write_jsonl(root / "data/t.jsonl", [{"text": text} for text in TEXTS])
    build(root / "out", "corpus", data=root / "data", tokenise__tokenizer=GPT2, sample__val_share=0)
    return root / "out"


@pytest.mark.parametrize(
    "text",
    [
        "spinlock",
        "INLOCK IS H",
        "привет",
        "本語の",
        "🦜",
        "$5.00 (a+b)*[c] \\E",
        "end\nsecond",
        '"quotes"',
        "absent",
    ],
)
def test_a_text_is_found_whatever_its_case_and_tokens(texts, as_json, text):
    hits, examples = as_json("find", texts, text), tokloom.load(texts)
    wanted = [
        (at + 1, one[0]) for at, own in enumerate(TEXTS) for one in re.finditer(re.escape(text), own, re.I)
    ]
    assert [(hit["origin"]["line"], hit["match"]) for hit in hits] == wanted
    for hit in hits:
        ids = examples[hit["origin"]["index"]].input_ids[hit["start"] : hit["stop"]]
        assert hit["match"] in examples.decode(ids) and hit["context"] in TEXTS[hit["origin"]["index"]]
        assert hit["match"] not in examples.decode(ids[1:]) and hit["match"] not in examples.decode(ids[:-1])
        assert (hit["split"], hit["supervised"]) == ("train", True)


def test_both_forms_of_an_accent_are_found(texts, as_json):
    assert [hit["match"] for hit in as_json("find", texts, "éclair")] == ["ÉCLAIR", "éclair", "e\u0301clair"]


def test_regular_expressions(texts, as_json, run_command):
    assert [hit["match"] for hit in as_json("find", texts, r"spin\w+|^second", "--regex")] == [
        "Spinlock",
        "SPINLOCK_t",
        "second",
    ]
    assert len(as_json("find", texts, "(?-i)Spin", "--regex")) == 1
    assert as_json("find", texts, "(.*)*(.*)*zzz", "--regex") == []
    assert "RE2's syntax" in run_command("find", texts, "a(", "--regex", status=2)
    for words in ([""], ["x*", "--regex"]):
        assert "matches an empty text" in run_command("find", texts, *words, status=2)


@pytest.mark.parametrize("name", ["google-bert/bert-base-uncased", "google/flan-t5-small"])
def test_a_tokenizer_that_changes_the_text_hides_nothing(tmp_path, as_json, name):
    rows = [
        {"text": "At the Café's door,  we don't wait.", "label": 0},
        {"text": "Snow ☃ falls", "label": 1},
        {"text": "Rain ☂", "label": 1},
    ]
    made(tmp_path, "classify", rows, tokenise__tokenizer=name, sample__val_share=0)
    for text in ("café's door,  we", "DON'T", "ait"):
        assert [
            (hit["origin"]["line"], hit["supervised"]) for hit in as_json("find", tmp_path / "out", text)
        ] == [(1, False)]
    assert 3 not in lines(as_json("find", tmp_path / "out", "☃"))


def test_a_tokenizer_with_byte_fallback(tmp_path, as_json, models):
    write_jsonl(tmp_path / "data/t.jsonl", [{"text": text} for text in TEXTS])
    build(
        tmp_path / "out",
        "corpus",
        data=tmp_path / "data",
        tokenise__tokenizer=models / "phi3_5",
        sample__val_share=0,
    )
    assert lines(as_json("find", tmp_path / "out", "テキスト 🦜🦜")) == [2]
    assert lines(as_json("find", tmp_path / "out", "end\nsecond line")) == [3]


def test_each_hit_in_a_conversation_has_its_own_loss_mask(tmp_path, as_json):
    rows = [
        chat("Is an okapi shy?", "The Okapi is."),
        chat("<image>An okapi?<image> okapi", "No okapi.", images=["0.png", "1.png"]),
    ]
    examples = built(tmp_path, rows, image_max_len=64, sample__val_share=0)
    hits = as_json("find", tmp_path / "out", "okapi")
    assert [(hit["origin"]["line"], hit["supervised"]) for hit in hits] == [
        (1, False),
        (1, True),
        (2, False),
        (2, False),
        (2, True),
    ]
    for hit in hits:
        assert (
            examples.decode(examples[hit["origin"]["index"]].input_ids[hit["start"] : hit["stop"]])
            .strip()
            .lower()
            == "okapi"
        )
    # The chat template's own system prompt is in no source.
    assert lines(as_json("find", tmp_path / "out", "named SmolLM")) == [1, 2]


def test_captions_pairs_and_the_out_of_tokenise(mixed, preferences, corpora, as_json):
    examples = {one.origin: one for one in tokloom.load(mixed, "all")}
    hits = as_json("find", mixed, "n1 red")
    assert [hit["origin"]["file"] for hit in hits] == ["captions.jsonl", "texts.jsonl"]
    for hit in hits:
        example = examples[tuple(hit["origin"].values())]
        assert tokloom.load(mixed).decode(example.input_ids[hit["start"] : hit["stop"]]) == "n1 red"
        assert hit["split"] == example.split
    assert [(hit["role"], hit["supervised"]) for hit in as_json("find", preferences, "is 11")] == [
        ("chosen", True),
        ("chosen", False),
        ("rejected", False),
    ]
    wanted = [
        at
        for at, row in enumerate(read_jsonl(corpora / "texts.jsonl"), 1)
        for _ in re.finditer("dog a red", row["text"])
    ]
    for form in ("arrow", "parquet", "bin", "llmc", "megatron"):
        assert sorted(lines(as_json("find", corpora / form, "DOG a red"))) == wanted


def test_workers_give_the_same_hits(curated, as_json, monkeypatch):
    alone = as_json("find", curated, "lazy dog")
    monkeypatch.setattr(runner, "SMALL_BYTES", 0)
    monkeypatch.setattr(find, "TASK_TOKENS", 500)
    assert as_json("find", curated, "lazy dog") == alone and len(alone) > 500
    assert as_json("find", curated, "lazy dog", "--limit", 3) == alone[:3]


def test_users_text_stays_text_in_the_terminal(curated):
    done = cli("find", curated, "[red]x")
    assert done.stdout.startswith("texts.jsonl:124 (train, supervised) ") and done.stderr == "1 hit\n"
    assert r"\x1b[2J\u202e [red]x[/red]" in done.stdout


def test_the_records_that_were_left_out_are_searched_on_request(curated, mixed, as_json):
    assert as_json("find", curated, "zebra") == []
    hits = as_json("find", curated, "zebra", "--left-out")
    assert [(hit["origin"]["line"], hit["left_out"], hit["split"], hit["supervised"]) for hit in hits] == [
        (122, "filtered", None, False),
        (123, "filtered", None, False),
        (126, "rejected", None, False),
    ]
    assert [hit.get("left_out") for hit in as_json("find", curated, "n7 ", "--left-out")] == [
        None,
        "duplicate",
    ]
    dropped = read_jsonl(mixed / "pack/dropped.jsonl")[0]
    text = read_jsonl(mixed.parent / "data" / dropped["file"])[dropped["index"]]["text"]
    assert [
        hit["left_out"]
        for hit in as_json("find", mixed, text, "--left-out")
        if hit["origin"]["file"] == dropped["file"]
    ] == ["dropped"]


def test_show_takes_the_name_that_messages_use(curated, mixed, as_json, run_command):
    by_number = as_json("show", curated, "--example", 4)
    for name in ("texts.jsonl:5", "texts.jsonl[4]", "data/texts.jsonl:5"):
        assert as_json("show", curated, "--example", name).items() >= by_number.items()
    for number, example in enumerate(tokloom.load(mixed, "all")):
        assert as_json("show", mixed, "--example", example.origin)["example"] == number
    for name, fix in {
        "texts.jsonl:500": "the nearest is texts.jsonl:126",
        "text.jsonl:1": "did you mean texts.jsonl",
        "-": "FILE:LINE",
        "texts.jsonl:0": "from 1",
    }.items():
        assert fix in run_command("show", curated, "--example", name, status=2)


def test_show_explains_a_record_that_was_left_out(curated, as_json, run_command):
    copy, short, leaked, broken = (
        as_json("show", curated, "--example", f"texts.jsonl:{line}") for line in (121, 122, 123, 126)
    )
    assert (copy["reason"], copy["repeats"]["line"]) == ("exact duplicate", 8)
    assert copy["text"] == copy["repeated_text"] and copy["text"].startswith("n7 ")
    assert short["text"] == "Tiny Zebra" and short["reason"].startswith("min_chars")
    assert (
        leaked["text"].startswith("Quiz.") and QUESTION in leaked["item"] and "quiz.jsonl:1" in leaked["item"]
    )
    assert (broken["left_out"], broken["text"]) == ("rejected", '{"text": "a broken zebra')
    said = run_command("show", curated, "--example", "texts.jsonl:121")
    assert "left out, duplicate: exact duplicate" in said and "it repeats texts.jsonl:8\n  n7 " in said


def test_another_records_text_is_never_shown_for_one_that_was_left_out(curated, tmp_path, run_command):
    data = shutil.copytree(curated.parent / "data", tmp_path / "data")
    (data / "texts.jsonl").write_text('{"text": "A new first zebra."}\n' + (data / "texts.jsonl").read_text())
    said = run_command("show", curated, "--example", "texts.jsonl:123", "--data", data)
    assert "decontaminate" in said and "texts.jsonl has changed since" in said and "Tiny" not in said
    assert "has changed since" in run_command(
        "find", curated, "zebra", "--left-out", "--data", data, status=2
    )


def test_a_record_that_was_not_sampled_says_so(tmp_path, as_json):
    write_jsonl(tmp_path / "data/t.jsonl", [{"text": f"word {n}."} for n in range(9)])
    build(
        tmp_path / "out",
        "corpus",
        data=tmp_path / "data",
        sample_size=3,
        tokenise__tokenizer=SMOLLM2,
        sample__val_share=0,
    )
    line = min(set(range(1, 10)) - {one.origin.line for one in tokloom.load(tmp_path / "out")})
    shown = as_json("show", tmp_path / "out", "--example", f"t.jsonl:{line}")
    assert (shown["left_out"], shown["text"]) == ("not sampled", f"word {line - 1}.")
    assert sorted(lines(as_json("find", tmp_path / "out", "word", "--left-out"))) == list(range(1, 10))
