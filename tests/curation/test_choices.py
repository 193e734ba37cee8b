"""What is kept and how it is split, against plain Python and scipy, over many buckets and runs."""

import gzip
import json
import random

import numpy as np
import pyarrow as pa
import pytest
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from tokloom.curation.hashes import document_keys

from tests.pipeline.test_sample import Sampled, chat
from tests.runs import write_jsonl, write_photo
from tokloom.curation import buckets, selections, survey
from tokloom.curation.batch import text_hashes


@pytest.fixture
def texts(tmp_path, monkeypatch):
    """A compressed file of several pieces. None stands for a broken line."""
    monkeypatch.setattr(buckets, "BUCKET_RECORDS", 700)
    monkeypatch.setattr(selections, "RUN_BYTES", 2**21)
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


def test_the_number_of_buckets_does_not_change_a_sample(tmp_path, texts, monkeypatch):
    many = Sampled(tmp_path, source="a.jsonl.gz", sample_size=300)
    monkeypatch.setattr(buckets, "BUCKET_RECORDS", 10**6)
    assert many.records == Sampled(tmp_path, source="a.jsonl.gz", sample_size=300).records
    assert [record["text"] for record in many.records] == [texts[line - 1] for line in many.lines]


def test_a_second_run_reads_no_piece_again(tmp_path, texts, monkeypatch):
    first = Sampled(tmp_path, source="a.jsonl.gz", sample_size=300)
    monkeypatch.setattr(survey, "read", None)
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


def test_a_document_has_the_same_key_as_a_string_and_as_a_row():
    texts = ["b", "a", "é😀" * 500]
    rows = pa.table({"text": pa.array(texts, pa.large_string()), "kind": pa.array([0] * 3, pa.uint8())})
    assert document_keys(texts).tolist() == text_hashes(rows)[:, 0].tolist()
