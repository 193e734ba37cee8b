"""A rebuild redoes only what changed, and has the bytes of a build from nothing."""

import gzip
import json
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.runs import build, cli, read_jsonl, tree, write_jsonl, write_photo
from tests.scale.support import documents, redone


def pair(data, number, folder="."):
    write_photo(data / folder / f"{number}.jpg", number, (28, 28))
    return {"image": f"{number}.jpg", "caption": f"photo {number}"}


@pytest.mark.slow
def test_one_per_cent_more_photos_redoes_at_most_five_per_cent_of_the_shards(tmp_path, tokenizer):
    data = tmp_path / "data"
    keys = {"data": data, "sample_size": "all", "save_tensors": False, "tokenise__tokenizer": tokenizer}
    write_jsonl(data / "captions.jsonl", rows := [pair(data, number) for number in range(3000)])
    build(tmp_path / "out", **keys)
    for at in (3000, 1500):
        rows[at:at] = [pair(data, len(rows) + number) for number in range(30)]
        write_jsonl(data / "captions.jsonl", rows)
        again, shards = redone(build(tmp_path / "out", **keys))
        assert 0 < again <= 0.05 * shards
    build(tmp_path / "fresh/out", **keys)
    assert tree(tmp_path / "out") == tree(tmp_path / "fresh/out")


@pytest.mark.slow
def test_one_per_cent_more_text_redoes_at_most_five_per_cent_of_the_shards(tmp_path, data):
    files = sorted((data / "text/corpus").glob("*.gz"))
    lines = [line for file in files for line in gzip.decompress(file.read_bytes()).splitlines(keepends=True)]
    source, words = tmp_path / "corpus.jsonl", ["tokenise", "corpus.jsonl", "--output-format", "bin"]
    source.write_bytes(b"".join(lines))
    cli(*words, "out", cwd=tmp_path)
    for at in (len(lines), len(lines) // 2):
        added = documents(at, len(lines) // 100, words=420)  # of the corpus's mean length
        lines[at:at] = [json.dumps(row).encode() + b"\n" for row in added]
        source.write_bytes(b"".join(lines))
        again, shards = redone(cli(*words, "out", cwd=tmp_path).stdout)
        assert 0 < again <= 0.05 * shards
    cli(*words, "fresh", cwd=tmp_path)
    assert tree(tmp_path / "out") == tree(tmp_path / "fresh")


def edit(data, kind, at, number):
    listings = sorted(data.glob("*.jsonl"))
    rows = read_jsonl(listing := listings[at % len(listings)])
    row = at % len(rows)
    image = data / rows[row].get("image", "unused.jpg")
    match kind:
        case "insert a row":
            rows.insert(row, pair(data, 1000 + number))
        case "repeat a row":
            rows.insert(number % len(rows), rows[row])
        case "remove a row":
            del rows[row]
        case "edit a caption":
            rows[row]["caption"] = "new " * (number % 3)
        case "repaint an image":
            write_photo(image, number, (28, 28 + number % 50))
        case "damage an image":
            image.write_bytes(b"\xff\xd8 not much of a photo")
        case "remove an image":
            image.unlink(missing_ok=True)
        case "add a file":
            write_jsonl(data / f"{number}-more.jsonl", [pair(data, 2000 + number + n) for n in range(8)])
    write_jsonl(listing, rows)
    if kind == "rename a file":
        listing.rename(data / f"{number}-moved.jsonl")
    if kind == "remove a file" and len(listings) > 1:
        listing.unlink()


ROWS = ("insert a row", "repeat a row", "remove a row", "edit a caption")
OTHERS = (
    "repaint an image",
    "damage an image",
    "remove an image",
    "add a file",
    "rename a file",
    "remove a file",
)
EDITS = st.tuples(st.sampled_from(ROWS + OTHERS), st.integers(0, 99), st.integers(0, 99))


@settings(max_examples=8, deadline=None, derandomize=True, database=None)
@given(
    rounds=st.lists(st.lists(EDITS, min_size=1, max_size=3), min_size=2, max_size=2),
    size=st.sampled_from(["all", 30]),
)
@pytest.mark.slow
def test_any_edits_give_the_bytes_of_a_fresh_build(tokenizer, rounds, size):
    with tempfile.TemporaryDirectory() as name:
        folder, data = Path(name), Path(name, "data")
        for file in range(3):
            write_jsonl(data / f"{file}.jsonl", [pair(data, 20 * file + row) for row in range(20)])
        keys = {"data": data, "source": "*.jsonl", "sample_size": size, "tokenise__tokenizer": tokenizer}
        keys |= {"sample": {"dedup": True, "val_share": 0.2, "max_rejected": 1.0}, "save_tensors": False}
        build(folder / "out", **keys)
        for at, edits in enumerate(rounds):
            for one in edits:
                edit(data, *one)
            build(folder / "out", **keys)
            build(folder / f"{at}/out", **keys)
            assert tree(folder / "out") == tree(folder / f"{at}/out")


def flip(path):
    with open(path, "r+b") as file:
        last = file.read()[-1]
        file.seek(-1, 2)
        file.write(bytes([last ^ 1]))


def cached(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def test_damaged_cache_entries_are_rebuilt_and_a_lost_output_costs_none(tmp_path, captions):
    build(out := tmp_path / "out", **captions.keys)
    entries = sorted(tmp_path.glob(".work/*/*/values.npy"))
    shutil.rmtree(out)  # whose shards are the same files
    for entry in entries:
        entry.chmod(0o644)
    flip(entries[0])
    flip(entries[1].with_name("shard.json"))
    entries[2].write_bytes(b"")
    entries[3].unlink()
    entries[4].with_name("shard.json").write_bytes(b"")
    assert redone(build(out, **captions.keys))[0] == 5
    assert tree(out) == captions.expected
    assert redone(build(out, **captions.keys))[0] == 0


def test_the_cache_keeps_to_its_limit_and_drops_the_longest_unused_first(tmp_path, captions):
    build(tmp_path / "out", **captions.keys)
    limit = cached(tmp_path / ".work") * 1.01
    for length in (4, 256):
        summary = build(tmp_path / "out", **captions.keys, image_max_len=length, runtime__work_max_gb=9)
    assert redone(summary)[0] == 0 and cached(tmp_path / ".work") > limit
    for _ in range(2):
        assert redone(build(tmp_path / "out", **captions.keys, runtime__work_max_gb=limit / 2**30))[0] == 0
        assert cached(tmp_path / ".work") <= limit
    build(tmp_path / "out", **captions.keys, runtime__work_max_gb=1e-9)
    assert cached(tmp_path / ".work") == 0 and tree(tmp_path / "out") == captions.expected


def test_clean_empties_the_cache_and_touches_nothing_else(tmp_path, job):
    job.redo(tmp_path)
    cache = tmp_path / (".work" if job.words[0] == "run" else "out/.tokloom/checkpoints")
    (mine := cache / ("a" * 40) / "notes.txt").parent.mkdir()
    mine.write_text("mine")
    cli("clean", *([] if job.words[0] == "run" else ["out"]), cwd=tmp_path)
    assert [path for path in cache.rglob("*") if path.is_file()] == [mine]
    assert tree(tmp_path / "out") == job.expected


def test_without_checkpoints_no_shard_is_left(tmp_path, corpus):
    cli(*corpus.words, "--no-checkpoint", cwd=tmp_path)
    assert tree(tmp_path / "out") == corpus.expected and not list(tmp_path.rglob("shard.json"))


def test_the_output_folder_may_hold_the_cache(tmp_path, captions):
    build(tmp_path / "out", **captions.keys, runtime__work_dir=tmp_path / "out")
    shutil.rmtree(tmp_path / "out/shards")
    assert tree(tmp_path / "out") == captions.expected
