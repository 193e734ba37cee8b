import gzip
import json
import pickle
import random
import subprocess
import sys
from functools import cache

import pytest

from tests.sources.saving import jsonl, parquet, records, rows_of, save, source_at, texts, written, zstd
from tokloom.core.errors import UserError
from tokloom.files import storage
from tokloom.sources.shards import cut_group, parse, scan
from tokloom.sources.source import groups, source_shards


@cache
def documents():
    chance = random.Random(0)
    return [f'{index} "é",\n' + chance.randbytes(chance.randrange(1, 2000)).hex() for index in range(2500)]


def as_rows(texts):
    return [{"id": len(text), "text": text} for text in texts]


def scanned(source, max_files=None):
    return [shard for group in groups(source, max_files) for shard in scan(group)]


LARGE = {
    "a.jsonl.gz": lambda texts: gzip.compress(jsonl(as_rows(texts)).encode(), 1),
    "a.json": lambda texts: written("pretty.json", as_rows(texts)),
    "a.csv": lambda texts: written("comma.csv", as_rows(texts)).decode().encode("utf-16"),
    "a.txt": lambda texts: "\n<|endoftext|>\n".join(texts),
    "a.parquet": lambda texts: parquet(as_rows(texts)),
}


@pytest.mark.parametrize("name", LARGE)
def test_an_insertion_changes_only_neighbouring_shards(tmp_path, name):
    before = list(source_shards(source_at(save(tmp_path / "one", {name: LARGE[name](documents())}))))
    edited = [*documents()[:3], "new", *documents()[3:]]
    source = source_at(save(tmp_path / "two", {name: LARGE[name](edited)}))
    after = list(source_shards(source))
    assert len(before) > 4
    assert len({shard.digest for shard in after} - {shard.digest for shard in before}) == 1
    assert sum(shard.progress for shard in after) == source.size
    rows = rows_of(after)
    assert [row["text"] for row in rows] == edited
    last = {"a.jsonl.gz": 2501, "a.json": 10_002, "a.csv": 5001, "a.txt": 7500, "a.parquet": None}
    assert rows[-1]["line"] == last[name]


@pytest.mark.parametrize("name", LARGE)
def test_shards_for_a_cluster_hold_no_text_and_notice_a_change(tmp_path, name):
    source = source_at(save(tmp_path, {name: LARGE[name](documents())}))
    sent = pickle.dumps(scanned(source))
    assert len(sent) < 10_000
    remote = pickle.loads(sent)
    expected = [(shard.digest, parse(shard).table) for shard in source_shards(source)]
    assert [(shard.digest, parse(shard).table) for shard in remote[::-1]] == expected[::-1]
    stale = scanned(source_at(save(tmp_path / "other", {name: LARGE[name](documents()[:9])})))
    save(tmp_path / "other", {name: LARGE[name](documents()[9:18])})
    with pytest.raises(UserError, match="changed during the run"):
        parse(stale[0])


def test_small_files_share_shards_up_to_a_limit(tmp_path):
    source = source_at(
        save(tmp_path, {f"{index:03}.txt": f"\n{index}" for index in range(300)}), documents="line"
    )
    cut = [shard for group in groups(source, 40) for shard in cut_group(group)]
    assert [shard.digest for shard in scanned(source, 40)] == [shard.digest for shard in cut]
    assert max(len(parse(shard).table) for shard in cut) == 40
    assert [(row["text"], row["line"]) for row in rows_of(cut)] == [(str(index), 2) for index in range(300)]


def test_a_digest_follows_the_settings(tmp_path):
    save(tmp_path, {"a.jsonl": jsonl([{"a": "x", "b": "y"}])})
    assert len({next(source_shards(source_at(tmp_path, fields={"text": key}))).digest for key in "aba"}) == 2


def test_text_is_read_from_a_url(tmp_path):
    url = f"memory://{tmp_path.name}"
    stored = {
        "a.jsonl.zst": zstd(b'{"text": "a"}'),
        "b/c.parquet": parquet([{"text": "c"}]),
        ".tokloom/d.txt": b"d",
    }
    for name, content in stored.items():
        storage.write_bytes(f"{url}/{name}", content)
    assert texts(url, ".", text_only=True) == ["a", "c"]
    assert texts(url, "**/*.parquet") == texts(url, "b/c.parquet") == ["c"]
    with pytest.raises(UserError, match="no such file"):
        records(url, "nothing")


CAPPED = """
import json, resource, sys
from tokloom.core.errors import UserError
from tokloom.core.settings import SourceSettings
from tokloom.sources.shards import parse
from tokloom.sources.source import open_source, source_shards
import pyarrow.parquet

resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
count, errors = 0, []
try:
    for shard in source_shards(open_source(SourceSettings(), sys.argv[1])):
        column = parse(shard).table["error"].to_pylist()
        count, errors = count + len(column), errors + list(filter(None, column))
except UserError as error:
    errors.append(str(error))
peak = [line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")]
slow = sorted({"pandas", "PIL", "pyarrow.compute"} & set(sys.modules))
print(json.dumps({"count": count, "errors": errors, "megabytes": int(peak[0]) >> 10, "slow": slow}))
"""
linux = pytest.mark.skipif(sys.platform != "linux", reason="caps and measures memory as Linux does")


def capped(folder):
    done = subprocess.run([sys.executable, "-c", CAPPED, folder], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def filler(megabytes, unit=b"x"):
    return gzip.compress(unit * (2**20 // len(unit))) * megabytes


def noise():
    """Enough bytes that do not compress for what follows to stay within the limit on expansion."""
    return gzip.compress(jsonl(as_rows(documents()[:500])).encode(), 1)


DEEP = b"[" * 100_000 + b"]" * 100_000
LIMITS = {
    "line.jsonl": (
        lambda: noise() + filler(130) + gzip.compress(b'\n{"text": "a"}'),
        502,
        "record too large",
    ),
    "whole.txt": (lambda: filler(70), 0, "whole.txt:1: record too large: over 64 MiB; set source.documents"),
    "open.json": (lambda: gzip.compress(b'[{"text": "') + filler(70), 0, "open.json: record too large"),
    "bomb.jsonl": (lambda: filler(5000), 0, "bomb.jsonl: expands to over 500 times its size"),
    "list.jsonl": (lambda: b'{"text": [' + b'"a",' * 10**6 + b'"a"]}', 1, "record too large: over 10,000"),
    "deep.jsonl": (lambda: b'{"text": "a"}\n{"text": ' + DEEP + b"}\n", 2, "nested too deeply"),
    "deep.json": (lambda: b'[{"text": "a"},\n{"text": ' + DEEP + b"}]", 0, "deep.json:2: nested too deeply"),
}


@linux
@pytest.mark.parametrize("name", LIMITS)
def test_each_limit_holds_under_a_cap_on_memory(tmp_path, name):
    content, count, message = LIMITS[name]
    found = capped(save(tmp_path, {name: content()}))
    assert found["count"] == count
    assert [error[: len(message)] for error in found["errors"]] == [message]


@linux
def test_memory_does_not_grow_with_the_input_and_slow_libraries_stay_unloaded(tmp_path):
    unit = LARGE["a.jsonl.gz"](documents())
    small, large = (capped(save(tmp_path / str(times), {"a.jsonl": unit * times})) for times in (2, 20))
    assert (small["count"], large["count"], large["slow"]) == (5000, 50_000, [])
    assert large["megabytes"] < small["megabytes"] + 30
