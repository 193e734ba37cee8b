"""What is kept and how it is split, against plain Python and scipy, over many buckets and runs."""

import gzip
import json
import random

import numpy as np
import pytest
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from tests.pipeline.test_sample import Sampled, chat
from tests.runs import write_jsonl, write_photo
from tokloom.curation import batch


@pytest.fixture
def texts(tmp_path):
    """A compressed file of several shards. None stands for a broken line."""
    draw = random.Random(0)
    texts = draw.choices([None, "", *(f"{n} " * 200 for n in range(2000))], [40, 40, *[1] * 2000], k=5000)
    lines = ("{broken" if text is None else json.dumps({"text": text}) for text in texts)
    (tmp_path / "data").mkdir()
    (tmp_path / "data/a.jsonl.gz").write_bytes(gzip.compress("\n".join(lines).encode()))
    return texts


@pytest.mark.parametrize("workers", [1, 2])
def test_dedup_keeps_the_first_of_each_text_and_lists_every_broken_line(tmp_path, texts, workers):
    sampled = Sampled(tmp_path, source="a.jsonl.gz", sample__dedup=True, runtime__workers=workers)
    firsts = {}
    for index, text in enumerate(texts):
        firsts.setdefault(text, index)
    del firsts[None]
    assert [(record["text"], record["index"]) for record in sampled.records] == list(firsts.items())
    broken = [(index, index + 1) for index, text in enumerate(texts) if text is None]
    assert [(row["index"], row["line"]) for row in sampled.rejected] == broken
    (reason,) = sampled.meta["rejected"]
    assert reason["count"] == len(broken) and reason["first"].startswith(f"a.jsonl.gz:{broken[0][1]}:")


def test_a_larger_sample_holds_a_smaller_one(tmp_path, texts):
    small, large = (Sampled(tmp_path, source="a.jsonl.gz", sample_size=size) for size in (30, 300))
    assert set(small.lines) < set(large.lines)
    assert [record["text"] for record in large.records] == [texts[line - 1] for line in large.lines]


@pytest.mark.parametrize("has_images", [False, True])
def test_a_source_is_parsed_once_whatever_looks_at_its_records(tmp_path, monkeypatch, has_images):
    rows = [{"prompt": f"Why is {at} so?", "answer": "It is so. " * at, "score": at} for at in range(1, 30)]
    if has_images:
        rows = [row | {"image": write_photo(tmp_path / "data/a.png", 0).name} for row in rows]
    write_jsonl(tmp_path / "data/captions.jsonl", [*rows, rows[9]])
    write_jsonl(tmp_path / "data/bench.jsonl", [{"question": "What else could it be, my friend?"}])
    parsed, parse = [], batch.parse
    monkeypatch.setattr(batch, "parse", lambda shard, *more: parsed.append(shard) or parse(shard, *more))
    steps = ['datatrove:RegexFilter(regex_exp="Why is 7 ")']
    filters = {"where": ["score > 2"], "max_chars": 250, "steps": steps, "decontaminate": ["bench.jsonl"]}
    sampled = Sampled(tmp_path, sample_size="all", filter=filters, sample={"dedup": "near", "val_share": 0.1})
    assert sampled.counts["filtered"] == 9 and sampled.counts["duplicates"] >= 1
    assert len(parsed) == 1


def test_a_second_run_reads_no_shard_again(tmp_path, texts, monkeypatch):
    first = Sampled(tmp_path, source="a.jsonl.gz", sample_size=300)
    monkeypatch.setattr(batch, "parse", None)
    assert Sampled(tmp_path, source="a.jsonl.gz", sample_size=300).records == first.records


def test_the_same_images_in_another_order_are_no_duplicate(tmp_path):
    for name, seed in {"a": 0, "b": 1, "also_a": 0}.items():
        write_photo(tmp_path / f"data/{name}.png", seed, (8, 8))
    rows = [chat("a.png", "b.png"), chat("b.png", "a.png"), chat("also_a.png", "b.png")]
    write_jsonl(tmp_path / "data/captions.jsonl", rows)
    assert Sampled(tmp_path, sample__dedup=True).lines == [1, 2]


def test_images_that_records_link_share_a_split(tmp_path):
    for photo in range(120):
        write_photo(tmp_path / f"data/{photo}.png", photo, (8, 8))
    pairs = np.random.default_rng(0).integers(0, 120, (70, 2))
    write_jsonl(tmp_path / "data/captions.jsonl", [chat(f"{a}.png", f"{b}.png") for a, b in pairs])
    _, groups = connected_components(coo_array((np.ones(70), tuple(pairs.T)), (120, 120)), directed=False)
    groups = groups[pairs[:, 0]].tolist()
    for seed in range(3):
        splits = [
            record["split"]
            for record in Sampled(tmp_path, sample={"val_share": 0.5, "split_seed": seed}).records
        ]
        assert len(set(zip(groups, splits, strict=True))) == len(set(groups)) and set(splits) == {0, 1}
