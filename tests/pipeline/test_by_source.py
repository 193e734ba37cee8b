"""A source's own weight, filter and loss mask, and its own held-out rows."""

import pytest

import tokloom
from tests.curation.support import Curated
from tests.runs import write_jsonl, write_photo
from tests.stored.make import save_byte_tokenizer
from tests.training.support import chat
from tokloom import UserError


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_byte_tokenizer(tmp_path / "bytes")
    for name in "ab":
        write_jsonl(
            tmp_path / f"data/{name}.jsonl", [chat(f"{name}{n}?", "No.", "Sure?", "Yes.") for n in range(40)]
        )

    def run(a=(), b=(), out="out", **keys):
        sources = [{"path": "a.jsonl", **dict(a)}, {"path": "b.jsonl", **dict(b)}]
        return tokloom.run("data", "bytes", out, source=sources, runtime={"workers": 1}, **keys)

    return run


def test_weights_are_the_mix(run):
    ours, theirs = run({"weight": 3}, {"weight": 1}), run(out="theirs", pack={"mix": [3, 1]})
    assert ours.pack.digest == theirs.pack.digest and round(ours.pack.meta.mix[0].share, 1) in (0.7, 0.8)
    with pytest.raises(UserError, match="give one to every source"):
        run({"weight": 3})
    with pytest.raises(UserError, match=r"source\.weight and pack\.mix both"):
        run({"weight": 3}, {"weight": 1}, pack={"mix": [1, 1]})


def test_each_source_has_its_own_loss_mask(run):
    made = run(b={"train_on": "last"})
    assert ["No." in made.decode(one.labels) for one in made] == [True] * 40 + [False] * 40


def test_a_sources_filter_spares_the_others_and_adds_to_the_common_one(tmp_path):
    write_photo(tmp_path / "data/small.png", 0, (8, 8))
    rows = [
        {"text": "ab", "ok": 1},
        {"text": "abcdef", "ok": 1},
        {"text": "abcd", "ok": 0},
        {"text": "a" * 9, "ok": 1},
    ]
    write_jsonl(tmp_path / "data/web.jsonl", rows)
    write_jsonl(tmp_path / "data/photos.jsonl", [{"image": "small.png", "caption": "A dot."}])
    sources = [
        {"path": "web.jsonl", "filter": {"min_chars": 3, "where": ["ok == 1"]}},
        {"path": "rows.jsonl", "filter": {"max_chars": 20}},
        {"path": "photos.jsonl", "name": "any"},
        {"path": "photos.jsonl", "filter": {"min_image_side": 9}},
    ]
    done = Curated(tmp_path, rows, source=sources, filter__max_chars=8)
    assert done.texts == ["abcdef", "ab", "abcdef", "abcd", "a" * 9, "A dot."]
    assert [one["records"]["filtered"] for one in done.meta["sources"]] == [3, 0, 0, 1]


def test_the_loader_gives_one_sources_held_out_rows(run):
    run(sample={"val_share": 0.3}, pack={"strategy": "greedy"})
    for name in ("a.jsonl", "b.jsonl"):
        examples = tokloom.load("out", "val", source=name)
        assert {one.origin.source for one in examples} == {name}
        batches = list(tokloom.loader("out", "val", source=name))
        supervised = sum(int((batch["labels"] != -100).sum()) for batch in batches)
        assert supervised == sum(int((one.labels != -100).sum()) for one in examples) > 0
        assert sum(map(len, examples.to_datasets()["input_ids"])) == sum(
            len(one.input_ids) for one in examples
        )
    with pytest.raises(UserError, match=r"did you mean a\.jsonl"):
        tokloom.loader("out", "val", source="a.json")
    with pytest.raises(UserError, match="shares its rows with other sources"):
        tokloom.loader("out", source="a.jsonl")
