"""`filter.steps`: the user's functions, and datatrove's filters against datatrove's own pipeline."""

import importlib
import json
import random
import sys
import textwrap

import pytest

import tokloom
from tests.curation.support import Curated
from tests.objectives.support import pairs
from tests.runs import GPT2, build, cli, read_jsonl, write_jsonl, write_photo
from tests.training.support import chat
from tokloom import UserError

TRUSTED = {"tokenise__trust_remote_code": True, "filter__steps": ["models.clean:step"]}


@pytest.fixture
def step(tmp_path, monkeypatch):
    """Saves the body of a function of `record` as models/clean.py."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (tmp_path / "models").mkdir()

    def save(body):
        body = textwrap.indent(textwrap.dedent(body), "    ")
        (tmp_path / "models/clean.py").write_text(f"def step(record):\n{body}\n")

    return save


@pytest.mark.parametrize("size", ["all", 9])
def test_a_step_keeps_drops_and_rewrites_before_the_other_filters(tmp_path, step, size):
    step("""
        if record["row"].get("spam"):
            return False, "spam"
        if "none" not in record["text"]:
            return record["text"] == "kept" or {"text": record["text"].replace("ad ", "")}
    """)
    rows = ["kept", {"text": "buy", "spam": True}, "ad word", "word", "ad a", "none", "ad "]
    done = Curated(tmp_path, rows, filter__min_chars=2, sample__dedup=True, sample_size=size, **TRUSTED)
    assert done.texts == ["kept", "word"] and done.repeats == {4: 3} and done.meta["rewritten"] == 2
    assert done.reasons == {
        2: "models.clean:step: spam",
        5: "min_chars: 1 character",
        6: "models.clean:step: it returned None",
        7: "models.clean:step: no text is left",
    }


def test_messages_are_rewritten_with_their_images_calls_and_flags(tmp_path, step):
    step("""
        record["messages"] = record["messages"][1:]
        for message in record["messages"]:
            message["content"] = message["content"].replace("Ada", "NAME")
        return record
    """)
    write_photo(tmp_path / "data/a.png", 0)

    def row(name):
        made = chat(f"Is <image> {name}?", f"It is {name}.", "Sure?", "Yes.", image="a.png")
        made["messages"][1] |= {"weight": 0, "tool_calls": [{"name": "look", "arguments": {"far": 0.3}}]}
        return made

    given = row("Ada")
    given["messages"].insert(0, {"role": "system", "content": "Be kind."})
    (done,), (wanted,) = (
        Curated(tmp_path, [given], **TRUSTED).records,
        Curated(tmp_path, [row("NAME")]).records,
    )
    assert (done["text"], done["images"]) == (wanted["text"], wanted["images"])
    assert "Ada" not in done["original"]


def test_a_pairs_prompt_is_rewritten_on_both_sides(tmp_path, step):
    step('record["prompt"][0]["content"] = "Why?"\nreturn "It is" in record["text"]')
    done = Curated(tmp_path, pairs(2), objective="preference", **TRUSTED)
    assert done.texts == Curated(tmp_path, pairs(2, prompt="Why?"), objective="preference").texts


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return 1 / 0", r"rows.jsonl:2: the step models.clean:step raised ZeroDivisionError at clean.py:4"),
        ("return record['text']", "returned str; return True to keep it"),
        ("return {'text': 'new'}", "set text, but here only messages can be rewritten"),
        ("record['row']['id'] = 1\nreturn True", "set row"),
        ("return {'messages': []}", "without a list of messages"),
        ("return {'messages': [{'role': 'gpt', 'content': 'a'}]}", "role is not one of"),
        ("return {'messages': [{'role': 'user', 'content': 'a'}]}", "with 0 of <image> in place of 1"),
        ("return (", r"clean.py:4: .*never closed"),
    ],
)
def test_a_faulty_step_is_named_with_the_record(tmp_path, step, body, message):
    step(f"if not record['images']:\n    return True\n{body}")
    write_photo(tmp_path / "data/a.png", 0)
    with pytest.raises(UserError, match=message):
        Curated(tmp_path, [chat("A?", "B."), chat("<image>A?", "B.", image="a.png")], **TRUSTED)


def test_untrusted_code_is_not_even_imported(tmp_path, step):
    (tmp_path / "models/clean.py").write_text("open('ran', 'w')")
    with pytest.raises(UserError, match=r"allow it with tokenise\.trust_remote_code"):
        Curated(tmp_path, ["a"], filter__steps=["models.clean:step"])
    assert not (tmp_path / "ran").exists()


def test_a_change_to_the_code_its_imports_or_its_files_is_seen_and_nothing_else_runs_it(tmp_path, step):
    step("""
        from helper import word
        open("calls", "a").write(".")
        return record["text"] not in (word, open("models/blocked.txt").read())
    """)
    for word, blocked, kept in [("a", "b", "c"), ("c", "b", "a"), ("c", "a", "b")]:
        (tmp_path / "helper.py").write_text(f"word = {word!r}")
        (tmp_path / "models/blocked.txt").write_text(blocked)
        assert Curated(tmp_path, list("abc"), **TRUSTED).texts == [kept]
    Curated(tmp_path, filter__min_chars=1, **TRUSTED)
    assert (tmp_path / "calls").read_text() == "." * 9


READER = """
import functools, os
from PIL import Image
import elsewhere

AT_IMPORT = open("data/import.txt").read()

@functools.cache
def remembered():
    return open("data/once.txt").read()

def step(record):
    from steps import late
    colour = Image.open("data/" + record["images"][0]).getpixel((0, 0))
    extra = open("extra.txt").read() if os.path.exists("extra.txt") else ""
    seen = [AT_IMPORT, remembered(), elsewhere.WORD, late.WORD, colour, sorted(os.listdir("lists")), extra]
    return {"text": repr(seen)}

def shape(row):
    return row | {"caption": open("data/side/" + row["caption"]).read()}
"""


@pytest.mark.parametrize("seed", range(3))
def test_after_any_change_to_what_it_read_a_rerun_equals_one_from_an_empty_cache(tmp_path, step, seed):
    draw = random.Random(seed)
    sys.path.append(str(tmp_path / "library"))

    def write(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)

    def change(name, number):
        if name.endswith(".png"):
            write_photo(tmp_path / name, number)
        elif name == "extra.txt" and (tmp_path / name).exists():
            (tmp_path / name).unlink()
        else:
            write(name.format(number), f"WORD = {number}")

    names = ["data/import.txt", "data/once.txt", "library/elsewhere.py", "steps/late.py", "lists/{}"]
    names += ["data/0.png", "data/1.png", "data/side/0", "data/side/1", "extra.txt"]
    for name in names:
        change(name, 10)
    write("steps/own.py", READER.replace("repr(seen)", "repr(seen) + record['text']"))
    sources = []
    for number in range(2):  # a shard each, of which the second finds the files read already
        write_jsonl(tmp_path / f"data/{number}.jsonl", [{"image": f"{number}.png", "caption": str(number)}])
        sources.append({"path": f"{number}.jsonl", "map": "steps.own:shape"})
    keys = TRUSTED | {"filter__steps": ["steps.own:step"], "source": sources}
    before = Curated(tmp_path, **keys).texts
    for number, name in enumerate(draw.sample(names, len(names)), 11):
        change(name, number)
        again = Curated(tmp_path, **keys).texts
        assert (
            before != again == Curated(tmp_path, runtime__work_dir=tmp_path / f"work{number}", **keys).texts
        ), name
        before = again


def test_a_module_that_this_process_has_imported_is_read_afresh_and_left_alone(tmp_path, step):
    step("import words\nreturn record['text'] == words.WORD")
    (tmp_path / "words.py").write_text("WORD = 'a'")
    sys.path.insert(0, str(tmp_path))
    own = importlib.import_module("words")
    (tmp_path / "words.py").write_text("WORD = 'bb'")
    assert Curated(tmp_path, ["a", "bb"], **TRUSTED).texts == ["bb"] and sys.modules.pop("words") is own


CLASSIFIER = """
import numpy, tokloom

@tokloom.batched
class Long:
    def __init__(self, least):
        open("loads", "a").write(".")
        self.least = least

    def __call__(self, records):
        open("sizes", "a").write(f"{len(records)} ")
        return numpy.array([len(record["text"]) for record in records]) >= self.least

@tokloom.batched
def lazy(records):
    return [True]
"""


def test_a_step_takes_arguments_and_whole_batches(tmp_path, step):
    (tmp_path / "models/clean.py").write_text(CLASSIFIER)
    rows = list(map(str, range(300)))
    for least, kept in (3, rows[100:]), (2, rows[10:]):
        assert (
            Curated(tmp_path, rows, **TRUSTED | {"filter__steps": [f"models.clean:Long({least=})"]}).texts
            == kept
        )
    assert (tmp_path / "loads").read_text() == ".." and (tmp_path / "sizes").read_text() == "256 44 " * 2
    with pytest.raises(UserError, match="returned 1 verdict for 256 records"):
        Curated(tmp_path, **TRUSTED | {"filter__steps": ["models.clean:lazy"]})


@pytest.mark.slow
def test_the_rewritten_text_is_what_is_tokenised_and_verified(tmp_path, step):
    step("return {'text': record['text'].lower()}")
    write_jsonl(tmp_path / "data/corpus.jsonl", [{"text": "LOUD"}, {"text": "quiet"}])
    build(tmp_path / "out", "corpus", data=tmp_path / "data", tokenise__tokenizer=GPT2, **TRUSTED)
    examples = tokloom.load(tmp_path / "out")
    assert examples.tokenizer().decode(examples[0].input_ids) == "loud<|endoftext|>"
    assert "1 texts taken as stored" in cli("verify", tmp_path / "out", "--against-source").stdout


@pytest.mark.parametrize(
    ("name", "arguments"),
    [("GopherQualityFilter", {}), ("C4QualityFilter", {"min_num_sentences": 3})],
)
@pytest.mark.slow
def test_datatroves_filters_give_what_its_own_pipeline_does(tmp_path, either, name, arguments):
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline import filters
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.writers import JsonlWriter

    rows = read_jsonl(either.path("corpus.jsonl", "text/c4_demo.jsonl"))
    written = "(" + ", ".join(f"{key}={value}" for key, value in arguments.items()) + ")" if arguments else ""
    done = Curated(tmp_path, rows, filter__steps=[f"datatrove:{name}{written}"])
    writer = JsonlWriter(str(tmp_path / "theirs"), compression=None)
    pipeline = [JsonlReader(str(tmp_path / "data")), getattr(filters, name)(**arguments), writer]
    LocalPipelineExecutor(pipeline, logging_dir=str(tmp_path / "logs")).run()
    theirs = list(map(json.loads, (tmp_path / "theirs/00000.jsonl").read_bytes().splitlines()))
    assert done.texts == [row["text"] for row in theirs] and either.value(0, 100) < len(theirs) < len(rows)


def test_datatroves_formatters_rewrite_every_text(tmp_path):
    from datatrove.pipeline.formatters import PIIFormatter, SymbolLinesFormatter

    def rows(write):
        talk = chat(write(text), write("Noted."))
        talk["messages"][1]["tool_calls"] = [{"name": "send", "arguments": {"name": write("8.8.8.8")}}]
        return [write(text), write(text), talk]

    text = "Write to ada@lovelace.net\n*** ***\nor to bo@peep.org."
    done = Curated(
        tmp_path, rows(str), filter__steps=["datatrove:PIIFormatter", "datatrove:SymbolLinesFormatter"]
    )
    wanted = rows(lambda text: SymbolLinesFormatter().format(PIIFormatter().format(text)))
    assert done.texts == Curated(tmp_path, wanted).texts and not any("peep" in text for text in done.texts)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("datatrove:GopherQuality", "did you mean GopherQualityFilter"),
        ("datatrove:LanguageFilter", "use filter.languages"),
        ("datatrove:RegexFilter(regex_exp=open('x'))", "cannot read"),
        ("datatrove:GopherQualityFilter(words=3)", "unexpected keyword argument 'words'"),
        ("models/clean.py:step", "steps.clean:keep for steps/clean.py"),
        ("absent:step", "save it as steps/absent.py, and give steps.absent:step"),
    ],
)
def test_a_wrong_name_is_explained(tmp_path, name, message):
    with pytest.raises(UserError, match=message):
        Curated(tmp_path, ["a"], **TRUSTED | {"filter__steps": [name]})
