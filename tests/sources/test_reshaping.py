"""Templates and `source.map`, against the same rows written out."""

import json
import re

import pyarrow as pa
import pytest
from pyarrow import parquet

from tests.curation.support import Curated
from tests.runs import ROOT, write_photo
from tests.training.support import chat
from tokloom import UserError

PAIR = {"en": "It rains.", "fr": "Il pleut."}
SYSTEM = {"role": "system", "content": "Be kind."}


@pytest.fixture
def mapped(tmp_path, monkeypatch):
    """Samples rows through `shape` in this code."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "steps").mkdir()

    def sample(code, rows, name="steps.own:shape", path="rows.jsonl", **keys):
        (tmp_path / "steps/own.py").write_text(code)
        return Curated(
            tmp_path, rows, source={"path": path, "map": name}, tokenise__trust_remote_code=True, **keys
        )

    return sample


def texts(tmp_path, rows, objective="auto", **source):
    return Curated(tmp_path, rows, objective=objective, source={"path": "rows.jsonl", **source}).texts


@pytest.mark.parametrize(
    ("row", "source", "wanted"),
    [
        (PAIR, {"prompt": "In French: {en}", "answer": "{fr}"}, chat("In French: It rains.", "Il pleut.")),
        (PAIR, {"prompt": "{en}", "fields": {"answer": "fr"}}, chat("It rains.", "Il pleut.")),
        ({"q": "{a}", "answer": 4}, {"prompt": "{q} {{q}}"}, chat("{a} {q}", "4")),
        (
            PAIR,
            {"prompt": r'{en} \boxed{} {"a": {"b": 1}}', "answer": "{fr}"},
            chat(r'It rains. \boxed{} {"a": {"b": 1}}', "Il pleut."),
        ),
        (
            {
                "instruction": "Add.",
                "instances": [{"input": "1 + 1", "output": "2"}],
                "is_classification": False,
            },
            {"prompt": "{instruction} {instances.0.input}", "answer": "{instances[0][output]}"},
            chat("Add. 1 + 1", "2"),
        ),
        (PAIR | {"is_short": True}, {"prompt": "{en}", "answer": "{fr}"}, chat("It rains.", "Il pleut.")),
        ({"q": "Pick.", "of": ["a", "b"], "answer": "a"}, {"prompt": "{q}\n{of}"}, chat("Pick.\na\nb", "a")),
        (
            chat("A?", "B.") | {"mood": "kind"},
            {"system": "Be {mood}."},
            {"messages": [SYSTEM, *chat("A?", "B.")["messages"]]},
        ),
        (chat("A?", "B.") | {"mood": None}, {"system": "Be {mood}."}, chat("A?", "B.")),
        (
            chat("A?", "B.") | {"system": "Own."},
            {"system": "Be kind."},
            chat("A?", "B.") | {"system": "Own."},
        ),
        (
            {"q": "A?"},
            {"system": "Be kind.", "prompt": "{q}"},
            {"prompt": [SYSTEM, {"role": "user", "content": "A?"}]},
        ),
        (
            {"q": "A?", "chosen": "B.", "rejected": "C."},
            {"system": "Be kind.", "prompt": "Q: {q}"},
            {"system": "Be kind.", "prompt": "Q: A?", "chosen": "B.", "rejected": "C."},
        ),
        (
            {"chosen": chat("A?", "B.")["messages"], "rejected": chat("A?", "C.")["messages"]},
            {"system": "Be kind."},
            {"system": "Be kind.", "prompt": "A?", "chosen": "B.", "rejected": "C."},
        ),
    ],
)
def test_templates_give_what_the_written_row_does(tmp_path, row, source, wanted):
    assert texts(tmp_path, [row], **source) == texts(tmp_path, [wanted])


def test_a_row_without_a_value_is_rejected_and_conditions_see_the_columns(tmp_path):
    rows = [PAIR, {"en": None, "fr": "Non."}, {"en": "Yes.", "fr": "Oui."}]
    source = {"path": "rows.jsonl", "prompt": "Say {en}", "answer": "{fr}", "keep": ["en"]}
    done = Curated(tmp_path, rows, source=source, sample__max_rejected=1, filter__where=['en != "Yes."'])
    assert [row["reason"] for row in done.rejected] == ["empty prompt: no value for {en}"]
    assert list(done.reasons) == [3] and json.loads(done.records[0]["fields"]) == {"en": "It rains."}


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({}, "the row has en, fr;.*source.fields.*source.prompt and source.answer.*source.map"),
        ({"prompt": "{eng}", "answer": "{fr}"}, "source.prompt has {eng}, no field here; did you mean en"),
        ({"prompt": "{en.__class__}", "answer": "{fr}"}, "no field here"),
        ({"prompt": "{en!r}"}, "a template runs no code"),
        ({"prompt": "{{ en }}"}, "a template runs no code"),
        ({"prompt": "{en}", "fields": {"prompt": "en"}}, "both give the prompt"),
        ({"system": "Hi.", "fields": {"text": "en"}}, "holds no conversations"),
        ({"map": "steps.own:shape"}, "allow it with tokenise.trust_remote_code"),
    ],
)
def test_a_mistake_is_explained(tmp_path, source, message):
    with pytest.raises(UserError, match=message):
        texts(tmp_path, [PAIR], **source)


def test_an_unknown_layout_under_a_usual_name_gets_the_same_three_ways(tmp_path):
    with pytest.raises(UserError, match=r"have system, chat\..*source\.fields.*source\.prompt.*source\.map"):
        texts(tmp_path, [{"system": "SYSTEM: Hi.", "chat": "USER: Tide?"}])


@pytest.mark.parametrize("path", ["rows.jsonl", "rows.parquet"])
@pytest.mark.parametrize("size", ["all", 3])
def test_a_map_gives_any_number_of_rows_with_their_origins(tmp_path, mapped, path, size):
    rows = [{"words": words} for words in ["a b", "", "c", *[""] * 300, "d"]]
    (tmp_path / "data").mkdir()
    parquet.write_table(pa.Table.from_pylist(rows), tmp_path / "data/rows.parquet", row_group_size=2)
    code = "def shape(row, end):\n    for word in row['words'].split():\n        yield {'text': word + end}"
    done = mapped(code, rows, "steps.own:shape(end='!')", path, sample_size=size)
    kept = {(one["text"], one["line"]) for one in done.records}
    assert kept <= {("a!", 1), ("b!", 1), ("c!", 3), ("d!", 304)} and len(kept) == (4 if size == "all" else 3)
    assert done.reasons[2] == "steps.own:shape(end='!'): it returned no row"
    assert done.counts["read"] == 305 == len(kept) + done.counts["filtered"] + done.counts["not_sampled"]


def test_the_layout_is_found_after_many_dropped_rows_and_bad_lines_pass_by(tmp_path, mapped):
    write_photo(tmp_path / "data/photos/7.png", 0)
    rows = [json.dumps({"id": number}) for number in range(100, 3000)]
    (tmp_path / "data/rows.jsonl").write_text("\n".join([*rows, "{", '{"id": 7}']))
    code = "def shape(row):\n    if row['id'] == 7:\n        return {'image': '7.png', 'caption': 'A.'}"
    done = mapped(code, None)
    assert [len(one["images"]) for one in done.records] == [1] and len(done.rejected) == 1


def test_a_file_that_is_one_object_is_one_row(tmp_path, mapped):
    (tmp_path / "data").mkdir()
    whole = {"queries": {"q": "bees?"}, "corpus": {"d": "They dance."}, "relevant_docs": {"q": ["d"]}}
    (tmp_path / "data/a.json").write_text(json.dumps(whole, indent=1))
    code = """
def shape(row):
    for key, docs in row["relevant_docs"].items():
        yield {"query": row["queries"][key], "positive": [row["corpus"][doc] for doc in docs]}
"""
    made = mapped(code, None, path="a.json", objective="auto").texts
    assert made == texts(tmp_path, [{"query": "bees?", "positive": "They dance."}])


def test_random_follows_from_the_row(mapped):
    code = "import random\ndef shape(row):\n    return {'text': str(random.random())}"
    first, second = mapped(code, ["a", "b"]).texts, mapped(code, ["c", "b", "a"]).texts
    assert second[:0:-1] == first and len(set(second)) == 3


@pytest.mark.parametrize(
    ("body", "name", "message"),
    [
        ("return row['absent']", "", "rows.jsonl:1: the map steps.own:shape raised KeyError at own.py:2"),
        ("return True", "", "returned bool; return a row"),
        ("return {'text': len}", "", "only what JSON can hold"),
        ("return row", "(rate=1)", "cannot call .*unexpected keyword argument 'rate'"),
        ("return row", "(rate=open('x'))", "cannot read"),
        ("return None", "", "no record is left"),
    ],
)
def test_a_faulty_map_is_named(mapped, body, name, message):
    with pytest.raises(UserError, match=message):
        mapped(f"def shape(row):\n    {body}", ["a"], f"steps.own:shape{name}")


def documented(name):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/reshaping.md").read_text(), re.DOTALL)
    (code,) = (block for block in blocks if f"def {name}(" in block)
    return code


def test_the_manuals_transcript(tmp_path, mapped):
    row = {
        "chat": "USER: Tide in Hull?\n\nASSISTANT: At 09:30.\nBe early.\n\nUSER: Thanks.\nASSISTANT: Fine."
    }
    made = mapped(documented("transcript"), [row], "steps.own:transcript").texts
    assert made == texts(tmp_path, [chat("Tide in Hull?", "At 09:30.\nBe early.", "Thanks.", "Fine.")])


def test_the_manuals_fill_in_the_middle(mapped):
    rows = [{"content": f"def f():\n    return {number}\n"} for number in range(200)]
    made = mapped(documented("fill_in_the_middle"), rows, "steps.own:fill_in_the_middle(rate=0.25)").texts
    pattern = re.escape("<|fim_prefix|>(A)<|fim_suffix|>(A)<|fim_middle|>(A)").replace(r"\(A\)", "(.*)")
    assert [re.sub(pattern, r"\1\3\2", text, flags=re.DOTALL) for text in made] == [
        row["content"] for row in rows
    ]
    assert 30 < sum("<|fim_middle|>" in text for text in made) < 70


def test_the_manuals_redaction(tmp_path, mapped):
    done = mapped(documented("redact"), [chat("I am a.b+c@example.org.", "Hello.")], "steps.own:redact")
    assert done.texts == texts(tmp_path / "other", [chat("I am [EMAIL].", "Hello.")])
    assert not any(
        b"example.org" in path.read_bytes() for path in (tmp_path / "out").rglob("*.*") if path.is_file()
    )


def test_verls_other_columns_are_kept_for_the_reward(tmp_path):
    write_photo(tmp_path / "data/red.png", 0)
    others = {"data_source": "toy", "reward_model": {"ground_truth": "red"}}
    others["extra_info"] = {"answer": "It is red, as anyone can see."}
    row = {
        "prompt": [{"role": "user", "content": "<image>Which?"}],
        "images": [{"image": "red.png"}],
        **others,
    }
    (record,) = Curated(tmp_path, [row], objective="auto").records
    assert (
        json.loads(record["fields"]) == others and len(record["images"]) == 1 and "red" not in record["text"]
    )


def test_oumis_image_parts(tmp_path):
    write_photo(tmp_path / "data/red.png", 0)
    parts = [{"type": "image_path", "content": "red.png"}, {"type": "text", "content": "Which?"}]
    row = {"messages": [{"role": "user", "content": parts}, {"role": "assistant", "content": "Red."}]}
    assert texts(tmp_path, [row]) == texts(tmp_path, [chat("<image>Which?", "Red.", image="red.png")])
