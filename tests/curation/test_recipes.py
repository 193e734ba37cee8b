"""`pack.repeat`, `pack.max_tokens`, `export.shuffle` and `export.part_tokens`."""

import random
import warnings
from collections import Counter

import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tokloom
from tests.curation.support import prose
from tests.runs import build, cli, tree, write_jsonl
from tokloom import UserError
from tokloom.core.settings import PackSettings
from tokloom.export import documents as shuffling
from tokloom.export import job
from tokloom.export.documents import part_starts
from tokloom.packing.mix import follow_recipe

EOS = 50256
FORMATS = ["bin", "llmc", "megatron", "parquet"]


@pytest.fixture
def made(tmp_path):
    draw = random.Random(0)
    for name, seeds in {"a": range(200), "b": range(200, 260)}.items():
        write_jsonl(
            tmp_path / f"data/{name}.jsonl", [{"text": prose(at, draw.randint(5, 40))} for at in seeds]
        )

    def make(out="out", **keys):
        keys = {"source": ["a.jsonl", "b.jsonl"], "export__formats": FORMATS, "sample__val_share": 0.1} | keys
        return build(tmp_path / out, "corpus", data=tmp_path / "data", **keys)

    return make


def documents(ids):
    ids = np.asarray(ids)
    assert ids[-1] == EOS
    return [tuple(part.tolist()) for part in np.split(ids, np.flatnonzero(ids == EOS)[:-1] + 1)]


def exported(out, form, split="train"):
    """The documents of each file."""
    paths = sorted((out / "export" / form).glob(f"{split}*.bin"))
    return [documents(np.fromfile(path, np.uint16, offset=1024 * (form == "llmc"))) for path in paths]


@pytest.mark.parametrize(
    "recipe",
    [
        {"repeat": [0.5, 5]},
        {"max_tokens": 3000},
        {"repeat": [1, 3], "max_tokens": 4000},
        {"mix": [1, 1], "max_tokens": 20_000},
    ],
)
def test_a_recipe_reaches_the_loader_and_every_export_and_spares_val(tmp_path, made, recipe, caplog):
    summary, out = made(**{f"pack__{key}": value for key, value in recipe.items()}), tmp_path / "out"
    rows = tokloom.loader(out, shuffle=False).dataset
    trained = documents(np.concatenate([row.input_ids for row in rows]))
    assert all(exported(out, form) == [trained] for form in FORMATS[:3])
    table = pq.read_table(out / "export/parquet/train-00000.parquet")
    assert documents(np.concatenate(table["input_ids"].to_pylist())) == trained

    uses, tokens, passes = Counter(trained), Counter(), {}
    for name in ("a.jsonl", "b.jsonl"):
        own = [
            tuple(one.input_ids.tolist()) for one in tokloom.load(out, "train") if one.origin.source == name
        ]
        tokens[name] = sum(len(ids) * uses[ids] for ids in own)
        passes[name] = tokens[name] / sum(map(len, own))
        assert max(map(uses.__getitem__, own)) - min(map(uses.__getitem__, own)) <= 1
        assert f"left out, {round(passes[name], 2):g} pass" in summary
    if budget := recipe.get("max_tokens"):
        assert 0.99 * budget <= tokens.total() <= budget
    if "mix" in recipe:
        assert tokens["a.jsonl"] == pytest.approx(tokens["b.jsonl"], rel=0.01)
    else:
        first, second = recipe.get("repeat", (1, 1))
        assert passes["b.jsonl"] / passes["a.jsonl"] == pytest.approx(second / first, rel=0.03)
        assert budget or passes["b.jsonl"] == 5
    assert ("b.jsonl is seen" in caplog.text) == (passes["b.jsonl"] > 4)
    assert exported(out, "bin", "val") == [
        [tuple(one.input_ids.tolist()) for one in tokloom.load(out, "val")]
    ]
    cli("verify", out)


@given(st.lists(st.tuples(st.integers(1, 50), st.integers(0, 1)), min_size=1), st.integers(1, 900), st.data())
def test_a_budget_is_never_exceeded(examples, budget, data):
    lengths, sources = np.array(examples).T
    recipe = data.draw(st.sampled_from([{}, {"mix": (0.1, 0.7)}, {"repeat": (2.5, 0.3)}]))
    picks = follow_recipe(lengths, sources, PackSettings(max_tokens=budget, **recipe), 0)
    assert lengths[picks].sum() <= budget
    assert recipe or budget < lengths.sum() or picks.tolist() == list(range(len(lengths)))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"pack__repeat": [2]}, r"one number of passes for each entry of `source` \(2\)"),
        ({"pack__repeat": [1, 1], "pack__mix": [1, 1]}, r"set one to \[\]"),
        ({"pack__max_tokens": 3}, "no example fits in 3 tokens"),
        ({"export__shuffle": True, "export__formats": ["parquet"]}, "no effect without bin"),
    ],
)
def test_a_recipe_that_cannot_work_is_refused(made, keys, message):
    with pytest.raises(UserError, match=message):
        made(**keys)


@pytest.mark.slow
def test_shuffling_mixes_whole_documents_by_the_seed_alone(tmp_path, made, monkeypatch):
    for out, keys in {"plain": {"export__shuffle": False}, "one": {}, "other": {"seed": 1}}.items():
        made(out, **{"export__shuffle": True, "sample__val_share": 0} | keys)
    (plain,), (one,), (other,) = (exported(tmp_path / out, "bin") for out in ("plain", "one", "other"))
    assert sorted(plain) == sorted(one) == sorted(other) and one != other
    assert abs(np.corrcoef(list(map(plain.index, one)), range(len(one)))[0, 1]) < 0.2
    monkeypatch.setattr(job, "BATCH_TOKENS", 100)
    monkeypatch.setattr(shuffling, "BUCKET_TOKENS", 300)
    made("small", export__shuffle=True, sample__val_share=0)
    assert tree(tmp_path / "small") == tree(tmp_path / "one")
    origin = tokloom.load(tmp_path / "one")[plain.index(one[0])].origin
    assert f"token 0 of {origin}" in cli("show", tmp_path / "one", "--token", 0).stdout


def test_parts_hold_whole_documents_and_megatron_reads_each(tmp_path, made):
    with warnings.catch_warnings(action="ignore"):
        from megatron.core.datasets.indexed_dataset import IndexedDataset

    made("whole", export__shuffle=True, pack__max_len=64)
    made(export__shuffle=True, export__part_tokens=2000, pack__max_len=64)
    out, (whole,) = tmp_path / "out", exported(tmp_path / "whole", "bin")
    for form in FORMATS[:3]:
        parts = exported(out, form)
        assert [one for part in parts for one in part] == whole and len(parts) > 3
        assert all(1334 <= sum(map(len, part)) <= 2700 for part in parts)
    for at, part in enumerate(parts):
        assert np.fromfile(out / f"export/llmc/train_{at:06d}.bin", np.int32, 3)[2] == sum(map(len, part))
        read = IndexedDataset(str(out / f"export/megatron/train_{at:06d}"))
        assert [tuple(read[entry].tolist()) for entry in range(len(read))] == part
    tables = [pq.read_table(path) for path in sorted(out.glob("export/parquet/train-*"))]
    assert all(1334 <= sum(map(len, table["input_ids"].to_pylist())) <= 2730 for table in tables)
    rows = pq.read_table(tmp_path / "whole/export/parquet/train-00000.parquet").to_pylist()
    assert [row for table in tables for row in table.to_pylist()] == rows and len(tables) > 3
    cli("verify", out)
    assert "token 0 of" in cli("show", out, "--token", 0).stdout


@given(st.lists(st.sampled_from([0, 1, 7, 30, 500]), min_size=1), st.integers(1, 200))
def test_no_part_is_empty_or_longer_than_it_has_to_be(lengths, size):
    starts = part_starts(np.array(lengths), np.array(lengths) % 3, size)
    for part in np.split(lengths, starts[1:]):
        assert (part.sum() or len(starts) == 1) and part.sum() <= 4 / 3 * size + part.max()


@pytest.mark.parametrize("equal_lengths", [False, True])
@pytest.mark.parametrize(("inserted", "mean_parts"), [(3, 1.2), (26, 1.3), (300, 2.2)])
def test_an_insertion_anywhere_changes_only_the_parts_beside_it(inserted, mean_parts, equal_lengths):
    def parts(hashes):
        lengths = np.full(len(hashes), 1000) if equal_lengths else 50 + hashes % 1900
        return {part.tobytes() for part in np.split(hashes, part_starts(lengths, hashes, 10**6)[1:])}

    random, changed = np.random.default_rng(0), []
    for _ in range(100):
        before = random.integers(0, 2**62, 30_000)
        after = np.insert(before, random.integers(30_000), random.integers(0, 2**62, inserted))
        changed.append(len(parts(after) - parts(before)))
    assert len(parts(before)) > 25 and np.mean(changed) <= mean_parts and max(changed) <= 5
