"""`filter.exclude`: earlier results, files of records, and lists of origins."""

import json

import pytest

import tokloom
from tests.curation.support import Curated, prose
from tests.project.conftest import IDENTITY
from tests.runs import cli, command, write_jsonl, write_photo
from tests.stored.make import save_byte_tokenizer
from tests.training.support import chat
from tokloom import UserError

TEXTS = [{"text": prose(at, 60)} for at in range(6)]


@pytest.fixture
def phase(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_byte_tokenizer(tmp_path / "bytes")
    keys = {"tokenise": {"tokenizer": "bytes"}, "runtime": {"workers": 1}}
    return lambda rows, out, **more: tokloom.run(rows, out=out, **keys | more)


@pytest.mark.parametrize("name", ["first", "first/export/jsonl", "first/export/jsonl/train.jsonl"])
@pytest.mark.parametrize("dedup", [False, "near"])
def test_records_are_matched_by_content_and_listed_with_their_match(tmp_path, phase, name, dedup):
    same, _ = (str(write_photo(tmp_path / f"data/{seed}.png", seed)) for seed in range(2))
    seen = [TEXTS[0], chat(prose(7), prose(8)), {"image": same, "caption": "A."}]
    phase(seen, "first", export={"formats": ["jsonl"]})
    rows = [TEXTS[1], *seen[:2], {"image": "0.png", "caption": "A."}, {"image": "1.png", "caption": "A."}]
    rows += [TEXTS[0]["text"] + " too", chat(prose(7) + " too", prose(8)), chat(prose(7), prose(9))]
    done = Curated(tmp_path, rows, filter__exclude=[name], sample__dedup=dedup)
    matched = {2: 1, 3: 2, 4: 3} | ({6: 1, 7: 2} if dedup else {})
    file = "rows.jsonl" if name == "first" else "train.jsonl"
    assert done.reasons == {line: f"exclude {name}: matches {file}:{at}" for line, at in matched.items()}
    assert not done.repeats


def test_a_second_phase_takes_what_the_firsts_budget_left(phase):
    first = phase(TEXTS, "first", pack={"max_tokens": 700})
    trained = {piece.origin.line for row in tokloom.loader("first").rows for piece in row.pieces}
    second = phase(TEXTS, "second", filter={"exclude": ["first"]})
    assert len(first) > len(trained) > 0 and {one.origin.line for one in second} == set(range(1, 7)) - trained
    with pytest.raises(UserError, match="no record is left"):
        phase(TEXTS, "third", filter={"exclude": ["first", "second"]})


def test_a_record_is_known_before_and_after_a_step(phase):
    loud = [lambda record: {"text": record["text"].upper()}]
    phase(TEXTS[:1], "plain")
    phase(TEXTS[1:2], "loud", filter={"steps": loud})
    assert len(phase(TEXTS, "out", filter={"steps": loud, "exclude": ["plain", "loud"]})) == 4


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "\ufeffrows.jsonl:2\r\n\r\nrows.jsonl[3]\r\n"),
        ("a.json", json.dumps(["rows.jsonl:2", "rows.jsonl:4"])),
        (
            "a.jsonl",
            '{"source": "rows.jsonl", "file": "rows.jsonl", "index": 1}\n{"origin": "rows.jsonl:4"}',
        ),
        ("a.csv", "file,line\nrows.jsonl,2\nrows.jsonl,4\n"),
    ],
)
def test_a_list_of_origins(tmp_path, name, content):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / name).write_bytes(content.encode())
    done = Curated(tmp_path, TEXTS, source="auto", filter__exclude=[name])
    assert done.reasons == dict.fromkeys([2, 4], f"exclude {name}: its origin is listed")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "there is no a.txt"),
        ("rows.jsonl:2\nrows.jsonl:9", "lists rows.jsonl:9, which is no record"),
        ("rows.jsonl:2\nand more", "a.txt:2: not an origin"),
    ],
)
def test_a_wrong_list_is_refused(tmp_path, content, message):
    (tmp_path / "data").mkdir()
    if content:
        (tmp_path / "data/a.txt").write_text(content)
    with pytest.raises(UserError, match=message):
        Curated(tmp_path, TEXTS, filter__exclude=["a.txt"])


@pytest.mark.slow
def test_dvc_sees_an_excluded_result_change(tmp_path, phase):
    write_jsonl(tmp_path / "project/data/a.jsonl", TEXTS)
    save_byte_tokenizer(tmp_path / "project/models/bytes")
    phase(TEXTS[:1], "first")
    keys = "-Stokenise.tokenizer=models/bytes", f"-Sfilter.exclude=[{tmp_path}/first]"
    cli("init", "project", "--data", "project/data", *keys)
    assert "kept 5 of 6" in command("dvc", "repro", "sample", cwd="project", env=IDENTITY).stdout
    phase(TEXTS[:2], "first")
    assert "kept 4 of 6" in command("dvc", "repro", "sample", cwd="project", env=IDENTITY).stdout
