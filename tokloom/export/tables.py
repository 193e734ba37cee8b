"""What Arrow and Parquet files of token ids have in common. `datasets` opens them as they are.

A pipeline writes the lines of rows.py, and `tokloom tokenise` a row for each document or part of a long one.
Each SPLIT-00000.FORMAT is written whole by one worker.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from tokloom.core.errors import DamagedError, first_line
from tokloom.core.settings import SHORT_ROW, Compression, Settings
from tokloom.export.documents import Batcher, Documents, StoredDocuments, lists, part_starts, split_files
from tokloom.export.job import Faults, FormatMeta, Job, SplitCounts, check_count, check_ids
from tokloom.export.rows import BATCH_TOKENS, IDS, Lines
from tokloom.runner.runner import SHARED_MEMORY, SMALL_BYTES, Runner, Shared
from tokloom.store.arrays import Array, Ragged, ranges
from tokloom.store.manifest import MANIFEST, File
from tokloom.store.record import ORIGINS, SPLITS, Origin
from tokloom.store.store import Store
from tokloom.store.tables import numbers, table, take
from tokloom.store.writer import HashedFile, StoreWriter

DOCUMENTS = pa.schema([("input_ids", IDS), ("length", pa.int32()), ("part", pa.int32()), *list(ORIGINS)[:4]])
ROW_TOKENS = 16  # what a row's other columns count as in a record batch
TOKEN_BYTES = 32  # of a row's tensors, which count as one token

# A file's name, and a function that gives its rows.
FileTask = tuple[str, Callable[[], Iterator[pa.Table]]]


@dataclass(frozen=True)
class TableFormat:
    name: str
    new_writer: Callable[[HashedFile, pa.Schema, str | None], Any]  # from a file, a schema and a compression
    read_batches: Callable[[BinaryIO, list[str] | None], Iterator[pa.RecordBatch]]  # some columns, or all

    holds_roles = True

    def write(self, job: Job, writer: StoreWriter) -> FormatMeta:
        dataset, settings = job.dataset, job.settings.export
        splits, tasks, size = {}, list[FileTask](), settings.chunk_size
        for split in SPLITS:
            lines = Lines(dataset, split)
            starts = (
                part_starts(lines.lengths(), lines.hashes(), settings.part_tokens)
                if settings.part_tokens
                else [0]
            )
            tokens = int(lines.lengths().sum()) if lines.items else 0
            parts = map(range, starts, [*starts[1:], len(lines.items)])
            for number, entries in enumerate(
                part[at : at + size] for part in parts for at in range(0, len(part), size)
            ):
                tasks.append(
                    (f"{split}-{number:05d}.{self.name}", partial(_lines, job.shared, split, entries))
                )
                splits[split] = SplitCounts(rows=entries.stop, tokens=tokens)
        here = True if job.shared.size < SMALL_BYTES else None
        self._write_files(tasks, lines.schema, settings.compression, job.runner, writer, here)
        return FormatMeta(format=self.name, vocab_size=dataset.vocabulary.size, splits=splits)

    def write_documents(
        self, parts: list[Documents], vocab_size: int, settings: Settings, runner: Runner, writer: StoreWriter
    ) -> FormatMeta:
        max_len = SHORT_ROW if settings.pack.max_len == "auto" else settings.pack.max_len
        compression, documents, tasks = settings.export.compression, Counter[str](), list[FileTask]()
        for split, number, chunk in _chunks(parts, settings.export.chunk_size):
            documents[split] += sum(len(part.rows) for part in chunk)
            tasks.append((f"{split}-{number:05d}.{self.name}", partial(_document_rows, chunk, max_len)))
        tokens = self._write_files(tasks, DOCUMENTS, compression, runner, writer, None)
        splits = {
            name: SplitCounts(documents=documents[name], tokens=tokens[name])
            for name in SPLITS
            if documents[name]
        }
        meta = FormatMeta(format=self.name, vocab_size=vocab_size, splits=splits)
        return replace(meta, max_seq_length=max_len, compression=compression)

    def _write_files(
        self,
        tasks: list[FileTask],
        schema: pa.Schema,
        compression: Compression,
        runner: Runner,
        writer: StoreWriter,
        here: bool | None,
    ) -> Counter[str]:
        """Returns the tokens of each split."""
        write, tokens = partial(self._write_file, schema, compression, writer.folder), Counter[str]()
        for name, file, count in runner.map(write, tasks, memory=SHARED_MEMORY, here=here):
            writer.files[name] = file
            tokens[name.partition("-")[0]] += count
        return tokens

    def _write_file(
        self, schema: pa.Schema, compression: Compression, folder: str, task: FileTask
    ) -> tuple[str, File, int]:
        (name, tables), tokens = task, 0
        codec = None if compression == "none" else compression
        with HashedFile.create(f"{folder}/{name}") as file, self.new_writer(file, schema, codec) as stream:
            batcher = Batcher(stream.write_table, BATCH_TOKENS)
            for rows in tables():
                lengths = np.sum([ids.lengths for ids in _id_columns(rows)], axis=0)
                has_tensors = len(rows) == 1 and any(
                    name.endswith(("images", "videos", "audios")) for name in schema.names
                )
                batcher.add(rows, lengths + ROW_TOKENS + has_tensors * rows.nbytes // TOKEN_BYTES)
                tokens += int(lengths.sum())
            batcher.flush()
        return name, File(file.digest.hexdigest(), file.size), tokens

    def read(self, store: Store[Any], split: str) -> list[StoredDocuments]:
        """The documents of each file. This reads all but the ids, which are loaded a file at a time."""
        files = []
        for name in split_files(store.manifest.files, split, self.name):
            rows = pa.Table.from_batches(self._batches(store, name, ["length", "part", *Origin._fields]))
            firsts = np.flatnonzero(numbers(rows["part"]) == 0)
            lengths = np.add.reduceat(numbers(rows["length"]).astype(np.int64), firsts)
            files.append(StoredDocuments(name, take(rows, firsts), lengths, partial(self._ids, store, name)))
        return files

    def _ids(self, store: Store[Any], name: str) -> Array:
        batches = self._batches(store, name, ["input_ids"])
        return np.concatenate([lists(batch["input_ids"]).values for batch in batches])

    def _batches(self, store: Store[Any], name: str, columns: list[str] | None) -> Iterator[pa.RecordBatch]:
        try:
            with store.open(name) as file:
                yield from self.read_batches(file, columns)
        except (OSError, pa.ArrowException) as error:
            raise DamagedError(f"{store.folder}/{name}: cannot be read ({first_line(error)})") from error

    def check(self, store: Store[FormatMeta], runner: Runner) -> Faults:
        path = f"{store.folder}/{MANIFEST}"
        for split, stated in store.meta.splits.items():
            names, total = split_files(store.manifest.files, split, self.name), Counter[str]()
            for faults, counts in runner.map(partial(self._check_file, store), names, memory=SHARED_MEMORY):
                total += counts
                yield from faults
            for what in ("documents", "rows", "tokens"):
                if (count := getattr(stated, what)) is not None:
                    yield from check_count(path, f"{what} in {split}", total[what], count)

    def _check_file(self, store: Store[FormatMeta], name: str) -> tuple[list[str], Counter[str]]:
        path, faults, counts = f"{store.folder}/{name}", list[str](), Counter[str]()
        for batch in self._batches(store, name, None):
            counts.update(rows=len(batch))
            if batch.schema.names == DOCUMENTS.names:
                counts.update(documents=int(np.count_nonzero(numbers(batch["part"]) == 0)))
            for ids in _id_columns(batch):
                counts.update(tokens=len(ids.values))
                faults += check_ids(path, ids.values, store.meta.vocab_size)
        return faults, counts


def _chunks(parts: list[Documents], size: int) -> Iterator[tuple[str, int, list[Documents]]]:
    """Each file's split and number, and its `size` documents."""
    files, counts = defaultdict[tuple[str, int], list[Documents]](list), Counter[str]()
    for part in parts:
        for rows in np.split(part.rows, range(size - counts[part.split] % size, len(part.rows), size)):
            files[part.split, counts[part.split] // size].append(part._replace(rows=rows))
            counts[part.split] += len(rows)
    return ((split, number, chunk) for (split, number), chunk in files.items())


def part_offsets(lengths: Array, max_len: int) -> tuple[Array, Array]:
    """For each row of documents cut at `max_len`: its document and its part. An empty document has one."""
    counts = np.maximum(-(-lengths // max_len), 1)
    return np.repeat(np.arange(len(lengths)), counts), ranges(np.zeros_like(counts), counts)


def _document_rows(chunk: list[Documents], max_len: int) -> Iterator[pa.Table]:
    for documents in chunk:
        ids, origins = documents.load()
        owners, parts = part_offsets(ids.lengths, max_len)
        rows = Ragged(ids.values, np.append(ids.offsets[owners] + parts * max_len, len(ids.values)))
        repeated = take(origins, owners)
        columns = {"input_ids": _id_lists(rows), "length": rows.lengths, "part": parts}
        yield table(DOCUMENTS, columns | {name: repeated[name] for name in Origin._fields})


def _lines(shared: Shared, split: str, entries: range) -> Iterator[pa.Table]:
    return Lines(shared.get(), split).tables(entries)


def _id_columns(rows: pa.Table | pa.RecordBatch) -> list[Ragged]:
    """`input_ids`, or those of each role."""
    names = (
        name for name in rows.schema.names if name.endswith("input_ids") and not name.startswith("kept_")
    )
    columns = (rows[name] for name in names if rows[name].type == IDS)
    return [lists(ids.chunk(0) if isinstance(ids, pa.ChunkedArray) else ids) for ids in columns]


def _id_lists(rows: Ragged) -> pa.Array:
    ids, offsets = (pa.py_buffer(array.astype(np.int32)) for array in rows)
    values = pa.Array.from_buffers(pa.int32(), len(rows.values), [None, ids])
    return pa.Array.from_buffers(IDS, len(rows.offsets) - 1, [None, offsets], children=[values])
