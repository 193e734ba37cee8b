import json
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from tests.runs import read_jsonl, settings_for, write_jsonl, write_photo
from tokloom import UserError
from tokloom.curation import images
from tokloom.curation.selection import sample_ranks
from tokloom.pipeline.run import Run
from tokloom.pipeline.sample import sample
from tokloom.store.record import SPLITS


class Sampled:
    def __init__(self, tmp_path, **keys):
        keys = {"data": tmp_path / "data", "source": "captions.jsonl", "sample_size": "all", **keys}
        with Run.open(settings_for(tmp_path / "out", **keys), tmp_path / "out") as run:
            self.summary = sample(run)
        store = run.store("sample/records")
        self.records = [
            content | origin
            for shard in range(len(store.shards))
            for content, origin in zip(
                *(store.read(shard, name).to_pylist() for name in ("records.arrow", "origins.arrow")),
                strict=True,
            )
        ]
        self.meta = run.store("sample").meta
        self.counts = self.meta["records"]
        self.rejected = read_jsonl(Path(run.out, "sample/rejected.jsonl"))
        self.lines = [record["line"] for record in self.records]
        assert self.counts["read"] == sum(self.counts.values()) - self.counts["read"]
        assert (len(self.records), len(self.rejected)) == (self.counts["kept"], self.counts["rejected"])


@pytest.fixture
def rows(tmp_path):
    for photo in range(40):
        write_photo(tmp_path / f"data/{photo}.png", photo, (8, 8))
    rows = [
        {"image": f"{photo}.png", "text": f"caption {n} of {photo}"} for photo in range(40) for n in range(5)
    ]
    write_jsonl(tmp_path / "data/captions.jsonl", rows)
    return rows


def test_a_larger_sample_holds_the_smaller_and_both_are_in_source_order(tmp_path, rows):
    small, large, other = (
        Sampled(tmp_path, sample_size=size, seed=seed) for size, seed in [(20, 1), (60, 1), (20, 2)]
    )
    assert set(small.lines) < set(large.lines)
    assert set(small.lines) != set(other.lines)
    assert large.lines == sorted(large.lines)
    assert [record["text"] for record in large.records] == [rows[line - 1]["text"] for line in large.lines]
    assert [record["index"] + 1 for record in large.records] == large.lines


def test_rewording_captions_does_not_change_the_sample(tmp_path, rows):
    before = Sampled(tmp_path, sample_size=30)
    write_jsonl(tmp_path / "data/captions.jsonl", [row | {"text": row["text"].upper()} for row in rows])
    assert Sampled(tmp_path, sample_size=30).lines == before.lines


def test_every_record_is_as_likely_to_be_sampled():
    from scipy import stats

    identity = np.repeat(np.arange(40, dtype=np.uint64), 5)
    turns = np.tile(np.arange(5), 40)
    taken = np.concatenate([sample_ranks(identity, turns, seed).argsort()[:20] for seed in range(2000)])
    assert stats.chisquare(np.bincount(taken, minlength=200)).pvalue > 0.01


def test_only_the_chosen_images_are_opened(tmp_path, rows, monkeypatch):
    opened, real = [], images.read_place
    monkeypatch.setattr(images, "read_place", lambda data, place: opened.append(place) or real(data, place))
    sampled = Sampled(tmp_path, sample_size=6)
    assert sorted(opened) == sorted({rows[line - 1]["image"] for line in sampled.lines})


def test_a_bad_record_gives_way_to_the_next_in_order(tmp_path, rows):
    nested = [set(Sampled(tmp_path, sample_size=size).lines) for size in range(1, 16)]
    order = [min(larger - smaller) for smaller, larger in zip([set(), *nested], nested, strict=False)]
    lost = rows[order[0] - 1]["image"]
    (tmp_path / "data" / lost).write_bytes(b"")
    sampled = Sampled(tmp_path, sample_size=10)
    assert sampled.lines == sorted([line for line in order if rows[line - 1]["image"] != lost][:10])
    first = next(row for row in sampled.rejected if row["line"] == order[0])
    assert (first["file"], first["index"], lost in first["reason"]) == ("captions.jsonl", order[0] - 1, True)


def test_asking_for_more_than_there_is_takes_all_and_says_so(tmp_path, rows):
    sampled = Sampled(tmp_path, sample_size=1000)
    assert sampled.counts["kept"] == 200
    assert "all were taken" in sampled.summary


def test_too_many_bad_records_fail_with_the_commonest_reasons(tmp_path, rows):
    for photo in range(3):
        (tmp_path / f"data/{photo}.png").unlink()
    with pytest.raises(
        UserError, match=r"(?s)15 of 200 .* sample.max_rejected.*15 like captions.jsonl:1: missing image"
    ):
        Sampled(tmp_path)
    assert Sampled(tmp_path, sample__max_rejected=0.1).lines == list(range(16, 201))


def test_a_broken_line_shifts_no_neighbour(tmp_path, rows):
    lines = [json.dumps(row) for row in rows]
    lines[100] = lines[100][:-5]
    (tmp_path / "data/captions.jsonl").write_text("\n".join(lines))
    sampled = Sampled(tmp_path)
    assert [row["line"] for row in sampled.rejected] == [101]
    assert all(record["text"] == rows[record["index"]]["text"] for record in sampled.records)


def chat(*images):
    turns = [{"role": "user", "content": "<image>" * len(images)}, {"role": "assistant", "content": "Yes."}]
    return {"messages": turns, "images": list(images)}


def test_no_image_is_in_two_splits_whatever_its_name_or_its_company(tmp_path, rows):
    for photo in range(40):
        shutil.copy(tmp_path / f"data/{photo}.png", tmp_path / f"data/copy{photo}.png")
    chains = [chat(f"copy{photo}.png", f"{photo + 1}.png") for photo in range(39) if photo % 4 != 3]
    write_jsonl(tmp_path / "data/chat.jsonl", chains)
    sampled = Sampled(
        tmp_path, source=["captions.jsonl", "chat.jsonl"], sample__val_share=0.15, sample__test_share=0.15
    )
    pairs = {(image, record["split"]) for record in sampled.records for image in record["images"]}
    assert len(pairs) == sampled.meta["images"]["distinct"] == 40
    assert {split for _, split in pairs} == {0, 1, 2}


def test_new_data_moves_no_record_to_another_split(tmp_path, rows):
    write_jsonl(tmp_path / "data/fewer.jsonl", rows[50:150])
    fewer, more = (
        Sampled(tmp_path, source=name, sample__val_share=0.5) for name in ("fewer.jsonl", "captions.jsonl")
    )
    assert [record["split"] for record in fewer.records] == [
        record["split"] for record in more.records[50:150]
    ]


def test_a_sources_own_splits_are_kept_and_an_image_in_two_leaves_train(tmp_path, rows):
    write_jsonl(
        tmp_path / "data/captions.jsonl",
        [row | {"split": "test" if at < 7 else "train"} for at, row in enumerate(rows)],
    )
    for allowed, trained in ((False, 190), (True, 193)):
        sampled = Sampled(tmp_path, sample__allow_leaks=allowed)
        assert Counter(SPLITS[record["split"]] for record in sampled.records) == {"test": 7, "train": trained}
        assert sampled.meta["images"]["in_two_splits"] == allowed


def test_dedup_keeps_the_first_of_each_across_sources(tmp_path, rows):
    shutil.copy(tmp_path / "data/0.png", tmp_path / "data/same.png")
    again = [rows[0] | {"image": "same.png"}, rows[0] | {"image": "1.png"}, rows[9], rows[9]]
    write_jsonl(tmp_path / "data/more.jsonl", again)
    write_jsonl(tmp_path / "data/text.jsonl", [{"text": text} for text in "abacb"])
    sampled = Sampled(tmp_path, source=["captions.jsonl", "more.jsonl", "text.jsonl"], sample__dedup=True)
    later = [(record["file"], record["line"]) for record in sampled.records[200:]]
    assert later == [("more.jsonl", 2), ("text.jsonl", 1), ("text.jsonl", 2), ("text.jsonl", 4)]
    assert sampled.counts["duplicates"] == 5


def test_the_same_data_in_any_layout_gives_the_same_sample(tmp_path, data):
    layouts = ["captions.txt", "Flickr8k.token.txt", "train.jsonl", "dataset_flickr8k.json"]
    samples = [
        Sampled(tmp_path, data=data / "flickr8k", source=name, sample_size=40).records for name in layouts
    ]
    assert len({repr([(record["text"], record["images"]) for record in records]) for records in samples}) == 1


@pytest.mark.parametrize(
    ("folder", "source", "kept", "rejected", "images"),
    [
        ("flickr8k", "dataset_flickr8k.json", 1615, 0, 323),
        ("flickr8k", "llava_pt.json", 323, 0, 323),
        ("flickr30k_text", {"path": "results.csv", "images": False}, 24_999, 1, 0),
        ("flickr30k_text", {"path": "results_20130124.token", "images": False}, 25_000, 0, 0),
        ("coco", "auto", 250, 0, 50),
        ("hf_imagefolder", "auto", 3, 0, 3),
        ("webdataset", "auto", 32, 0, 32),
        ("parquet_chat", "auto", 20, 0, None),
        ("llava", "*.json", 8, 0, 8),
        ("openai_messages", "auto", 6, 0, 3),
        ("sharegpt", "auto", 300, 0, 0),
        ("alpaca", "auto", 999, 0, 0),
        ("text", "c4_demo.jsonl", 300, 0, 0),
        ("text", "tinystories_sample.txt", 2317, 0, 0),
        ("text", {"path": "tatoeba", "documents": "line"}, 8548, 0, 0),
        ("images/exif", "auto", 8, 0, 8),
        ("images", "pngsuite", 161, 0, None),
        ("images", "formats", 20, 2, 20),
    ],
)
def test_each_real_data_set_gives_its_published_counts(
    tmp_path, data, folder, source, kept, rejected, images
):
    sampled = Sampled(tmp_path, data=data / folder, source=source, sample__max_rejected=0.1)
    assert (sampled.counts["kept"], sampled.counts["rejected"]) == (kept, rejected)
    assert images in (None, sampled.meta["images"]["distinct"])
    assert all(row["line"] == 20001 or "truncated_" in row["file"] for row in sampled.rejected)
