"""Workers cut and read a source themselves, and give what one plain reading of it gives."""

import gzip
import os
import pickle
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.sources.saving import jsonl, parquet, save, source_at
from tests.sources.test_shards import LARGE, as_rows, documents
from tokloom.core.errors import UserError
from tokloom.core.settings import RuntimeSettings, SourceSettings
from tokloom.files import storage
from tokloom.runner.cache import Output, Task
from tokloom.runner.runner import Runner
from tokloom.sources.shards import Numbering, ending_of, parse
from tokloom.sources.source import open_source, read_shards, source_shards
from tokloom.store.tables import numbers


def copy_texts(shard):
    texts = parse(shard).texts
    return Output(len(texts), {}, {"texts": texts, "process": os.getpid()})


def cached_texts(call, shard):
    return shard.without_content(), call(Task(shard.digest, (shard,)))


def runner_in(folder, workers=2, gigabytes=4.0, **options):
    return Runner(RuntimeSettings(workers, gigabytes, work_dir=str(folder / "work")), **options)


def mapped_in(folder, source, *runtime, **options):
    with runner_in(folder, *runtime, **options) as runner:
        return list(read_shards(runner, source, partial(cached_texts, runner.cached(copy_texts, "sample"))))


def texts_of(mapped):
    return [text for _, result in mapped for text in result.shard.summary["texts"]]


def opened_here(monkeypatch):
    """The files that this process opens from now on."""
    opened, open_file = [], storage.open_file
    monkeypatch.setattr(storage, "open_file", lambda path: opened.append(str(path)) or open_file(path))
    return opened


def shards(texts, count):
    size = -(-len(texts) // count)
    parts = (jsonl(as_rows(texts[at : at + size])).encode() for at in range(0, len(texts), size))
    return {f"{at:04}.jsonl.gz": gzip.compress(part, 1) for at, part in enumerate(parts)}


def with_a_long_record():
    return [*documents()[:1200], "long " * 10**6, *documents()[1200:]]


SOURCES = {
    **{name: (documents, lambda texts, name=name: {name: LARGE[name](texts)}) for name in LARGE},
    "shards": (documents, lambda texts: shards(texts, 5)),
    "small files": (documents, lambda texts: shards(texts, 500)),
    "row groups": (documents, lambda texts: {"a.parquet": parquet(as_rows(texts), row_group_size=200)}),
    "a long record": (with_a_long_record, lambda texts: shards(texts, 5)),
}


@pytest.mark.parametrize("name", SOURCES)
def test_any_number_of_workers_gives_the_same_shards_and_shares_the_cache(tmp_path, name):
    texts, files = SOURCES[name]
    source = source_at(save(tmp_path / "data", files(texts())), ".", text_only=True)
    mapped = mapped_in(tmp_path, source, 3)
    assert texts_of(mapped) == texts()
    assert not any(result.reused for _, result in mapped)
    assert [shard.digest for shard, _ in mapped] == [shard.digest for shard in source_shards(source)]
    assert sum(shard.progress for shard, _ in mapped) == source.size
    assert len(pickle.dumps([shard for shard, _ in mapped])) < 100_000
    assert [text for shard, _ in mapped for text in parse(shard).table["text"].to_pylist()] == texts()
    assert all(result.reused for _, result in mapped_in(tmp_path, source, 1))
    assert not list(tmp_path.glob("other/work/shards/*/*"))


@pytest.mark.parametrize("name", ["a.jsonl.gz", "small files", "row groups"])
def test_the_main_process_reads_no_file_while_it_maps(tmp_path, monkeypatch, name):
    source = source_at(save(tmp_path / "data", SOURCES[name][1](documents())), ".", text_only=True)
    opened = opened_here(monkeypatch)
    processes = {result.shard.summary["process"] for _, result in mapped_in(tmp_path, source)}
    assert os.getpid() not in processes and not [path for path in opened if "/data/" in path]


def test_workers_probe_many_files_and_their_layouts_are_shared(tmp_path, monkeypatch):
    data = save(tmp_path / "data", {f"{at:03}.txt": str(at) for at in range(200)} | {"b.csv": "x,y\n1,2\n"})
    expected = source_at(data, ".")
    opened = opened_here(monkeypatch)
    with runner_in(tmp_path) as runner:
        source = open_source(SourceSettings(path="."), str(data), runner=runner)
    assert source == expected and source.found["skipped"] == "b.csv"
    assert not [path for path in opened if path.endswith((".txt", ".csv"))]
    assert len({id(entry.options) for entry in source.entries}) < 10


def test_a_changed_row_group_leaves_the_others_reused(tmp_path):
    def write(*row_groups):
        with pq.ParquetWriter(tmp_path / "a.parquet", pa.schema([("text", pa.string())])) as writer:
            for texts in row_groups:
                writer.write_table(pa.table({"text": texts}))
        return mapped_in(tmp_path, source_at(tmp_path, "a.parquet"))

    row_groups = [documents()[at : at + 250] for at in range(0, 2500, 250)]
    write(*row_groups)
    row_groups[2] = ["new", *row_groups[2]]
    mapped = write(*row_groups)
    assert texts_of(mapped) == pq.read_table(tmp_path / "a.parquet")["text"].to_pylist()
    assert len(mapped) >= 10 and sum(not result.reused for _, result in mapped) == 1


def test_a_record_too_long_for_the_memory_is_refused_by_its_file(tmp_path):
    texts = [*documents()[:1200], "long " * 8 * 10**6, *documents()[1200:]]
    source = source_at(save(tmp_path / "data", shards(texts, 5)), text_only=True)
    with pytest.raises(UserError, match=r"0002\.jsonl\.gz: a record of up to 4\d MB needs about"):
        mapped_in(tmp_path, source, 2, 0.5)


def test_origins_count_each_files_records_and_lines(tmp_path):
    files = {"a.jsonl": "\n" + jsonl(as_rows(documents())), "b.parquet": parquet(as_rows("xyz"))}
    source = source_at(save(tmp_path, files | {"c.jsonl": jsonl(as_rows("xy"))}), ".")
    expected = [("a.jsonl", at, at + 2) for at in range(2500)]
    expected += [("b.parquet", at, None) for at in range(3)] + [("c.jsonl", 0, 1), ("c.jsonl", 1, 2)]
    for step in (1, 2):
        numbering, origins, start = Numbering("name"), [], 0
        for shard in source_shards(source):
            rows = parse(shard).table
            keep = np.flatnonzero(np.arange(start, start + len(rows)) % step == 0)
            made = numbering.origins(rows, shard.first_line, numbers(rows["kind"]), keep)
            made.validate(full=True)
            origins += [(row["file"], row["index"], row["line"]) for row in made.to_pylist()]
            start, numbering = start + len(rows), numbering.after(ending_of(rows))
        assert origins == expected[::step]
