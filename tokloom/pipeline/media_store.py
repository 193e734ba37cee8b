"""What the encode stage does alike for images and for clips."""

from collections.abc import Iterable
from pathlib import Path

import pyarrow as pa

from tokloom.files.archives import holder_of
from tokloom.files.columnar import reader_memory
from tokloom.files.streams import forget_cursors
from tokloom.pipeline.run import Run
from tokloom.runner.cache import Result
from tokloom.store.arrays import Array
from tokloom.store.writer import StoreWriter

PROCESSOR_MEMORY = 2**30  # of transformers, torch and a tokenizer in each worker


def add_processor(run: Run, writer: StoreWriter, folder: Path, name: str, digest: str) -> str:
    """Copy a processor's files into the store's folder `name`. Returns where the workers find them."""
    files = {file.name: file.read_bytes() for file in sorted(folder.iterdir())}
    for file, content in files.items():
        writer.write_file(f"{name}/{file}", content)
    return run.runner.cache.share(digest, files) if run.runner.remote else str(folder)


def add_shards(run: Run, writer: StoreWriter, results: Iterable[Result]) -> None:
    for result in results:
        writer.add_shard(result.shard, result.folder)
        run.runner.progress.advance(result.shard.entries, result.shard.entries)
    forget_cursors()


def reader_memory_of(data: str, tables: Iterable[pa.Table]) -> int:
    """For the largest Parquet or Arrow file that holds some of these media."""
    paths = (path for table in tables for path in table["place"].to_pylist())
    containers = {path.partition("//")[0] for path in paths if "//" in path}
    return max((reader_memory(holder_of(data, file)) for file in containers), default=0)


def span_of(lengths: Array) -> str:
    low, high = lengths.min(), lengths.max()
    return f"{low:,}" if low == high else f"{low:,} to {high:,}"
