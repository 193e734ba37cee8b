"""What Arrow and Parquet files of token ids have in common. `datasets` opens them as they are.

A pipeline writes the lines of rows.py, and `tokloom tokenise` a row for each document or part of a long one.
Each SPLIT-00000.FORMAT is written whole by one worker.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from tokloom.core.errors import DamagedError
from tokloom.core.settings import SHORT_ROW, Compression, Settings
from tokloom.core.wording import first_line
from tokloom.dataset.examples import Dataset
from tokloom.export.documents import Batcher, Documents, StoredDocuments, lists, split_files
from tokloom.export.job import Job
from tokloom.export.meta import FormatMeta, SplitCounts
from tokloom.export.parts import part_starts
from tokloom.export.rows import BATCH_TOKENS, IDS, Lines
from tokloom.runner.workers import Shared, Workers
from tokloom.store.arrays import Array, Ragged, offsets_of, ranges
from tokloom.store.checks import Faults, check_budget, check_count, check_ids
from tokloom.store.manifest import MANIFEST
from tokloom.store.record import ORIGINS, SPLITS, Origin
from tokloom.store.store import Store, StoreWriter
from tokloom.store.tables import numbers, table, take

DOCUMENTS = pa.schema([("input_ids", IDS), ("length", pa.int32()), ("part", pa.int32()), *list(ORIGINS)[:4]])
ROW_TOKENS = 16  # what a row's other columns count as in a record batch
TOKEN_BYTES = 32  # of a row's tensors, which count as one token

# A file's name, and a function that gives its rows.
FileTask = tuple[str, Callable[[], Iterator[pa.Table]]]


@dataclass(frozen=True)
class TableFormat:
    name: str
    new_writer: Callable[[str, pa.Schema, str | None], Any]  # from a path, a schema and a compression
    read_batches: Callable[[BinaryIO, list[str] | None], Iterator[pa.RecordBatch]]  # some columns, or all

    def export(self, job: Job, writer: StoreWriter) -> FormatMeta:
        dataset, settings = job.dataset.get(), job.settings.export
        splits, tasks = {}, list[FileTask]()
        schema, files = job.workers.call(_files, job.dataset, settings.chunk_size, settings.part_tokens)
        for split, file_entries in zip(SPLITS, files, strict=True):
            for number, entries in enumerate(file_entries):
                name = f"{split}-{number:05d}.{self.name}"
                tasks.append((name, partial(_lines, job.dataset, split, entries)))
            if file_entries:
                tokens = dataset.pack.meta.splits[split].tokens
                splits[split] = SplitCounts(rows=file_entries[-1].stop, tokens=tokens)
        job.workers.write(writer, partial(self._write_file, schema, settings.compression), tasks)
        return FormatMeta(format=self.name, vocab_size=dataset.vocabulary.size, splits=splits)

    def write_documents(
        self,
        parts: Iterable[Documents],
        vocab_size: int,
        settings: Settings,
        workers: Workers,
        writer: StoreWriter,
    ) -> FormatMeta:
        """`parts` hold their rows and origins. Files are written while later parts are still being made."""
        max_len = SHORT_ROW if settings.pack.max_len == "auto" else settings.pack.max_len
        compression = settings.export.compression
        documents, tokens = Counter[str](), Counter[str]()

        def tasks() -> Iterator[FileTask]:
            for split, number, chunk in _chunks(parts, settings.export.chunk_size):
                documents[split] += sum(len(part.origins or ()) for part in chunk)
                yield f"{split}-{number:05d}.{self.name}", partial(_document_rows, chunk, max_len)

        for name, count in workers.write(writer, partial(self._write_file, DOCUMENTS, compression), tasks()):
            tokens[name.partition("-")[0]] += count
        filled = [name for name in SPLITS if documents[name]]
        splits = {name: SplitCounts(documents=documents[name], tokens=tokens[name]) for name in filled}
        meta = FormatMeta(format=self.name, vocab_size=vocab_size, splits=splits)
        return replace(meta, max_seq_length=max_len, compression=compression)

    def _write_file(
        self, schema: pa.Schema, compression: Compression, writer: StoreWriter, task: FileTask
    ) -> tuple[str, int]:
        """Returns the file's name and its tokens."""
        (name, tables), tokens = task, 0
        codec = None if compression == "none" else compression
        with self.new_writer(str(writer.folder / name), schema, codec) as file:
            batcher = Batcher(file.write_table, BATCH_TOKENS)
            for rows in tables():
                lengths = np.sum([ids.lengths for ids in _id_columns(rows).values()], axis=0)
                has_tensors = len(rows) == 1 and any(name.endswith("images") for name in schema.names)
                batcher.add(rows, lengths + ROW_TOKENS + has_tensors * rows.nbytes // TOKEN_BYTES)
                tokens += int(lengths.sum())
            batcher.flush()
        writer.adopt_file(name)
        return name, tokens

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

    def check(self, store: Store[FormatMeta], workers: Workers) -> Faults:
        path = f"{store.folder}/{MANIFEST}"
        for split, stated in store.meta.splits.items():
            names, total = split_files(store.manifest.files, split, self.name), Counter[str]()
            for faults, counts in workers.map(partial(self._check_file, store), names):
                total += counts
                yield from faults
            for what in ("documents", "rows", "tokens"):
                if (count := getattr(stated, what)) is not None:
                    yield from check_count(path, f"{what} in {split}", total[what], count)

    def _check_file(self, store: Store[FormatMeta], name: str) -> tuple[list[str], Counter[str]]:
        path, faults, counts = f"{store.folder}/{name}", list[str](), Counter[str]()
        limit = store.meta.max_seq_length
        for batch in self._batches(store, name, None):
            counts.update(rows=len(batch))
            if is_documents := batch.schema.names == DOCUMENTS.names:
                counts.update(documents=int(np.count_nonzero(numbers(batch["part"]) == 0)))
            for role, ids in _id_columns(batch).items():
                counts.update(tokens=len(ids.values))
                faults += check_ids(path, ids.values, store.meta.vocab_size)
                faults += check_budget(path, ids.lengths, "tokens in a row", "--max-seq-length", limit)
                stated = [numbers(batch["length"])] if is_documents else _stated_lengths(batch, role)
                if not all(np.array_equal(ids.lengths, lengths) for lengths in stated):
                    faults.append(f"{path}: a row's columns disagree about its length")
        return faults, counts


def _stated_lengths(batch: pa.RecordBatch, role: str) -> list[Array]:
    """Each row's tokens, by each of its other columns."""
    if role:
        return [lists(batch[name]).lengths for name in batch.schema.names if name == f"{role}labels"]
    pieces = lists(batch["seq_lengths"])
    listed = [lists(batch[name]).lengths for name in ("labels", "position_ids")]
    return [np.diff(offsets_of(pieces.values)[pieces.offsets]), *listed]


def _chunks(parts: Iterable[Documents], size: int) -> Iterator[tuple[str, int, list[Documents]]]:
    """Each file's split, number and documents, as soon as it has `size` of them."""
    waiting: dict[str, list[Documents]] = {split: [] for split in SPLITS}
    counts = Counter[str]()
    for split, folder, rows, origins in parts:
        assert rows is not None and origins is not None
        while len(rows):
            count = min(size - counts[split] % size, len(rows))
            waiting[split].append(Documents(split, folder, rows[:count], take(origins, np.arange(count))))
            counts[split] += count
            rows, origins = rows[count:], origins.slice(count)
            if counts[split] % size == 0:
                yield split, counts[split] // size - 1, waiting[split]
                waiting[split] = []
    yield from ((split, counts[split] // size, chunk) for split, chunk in waiting.items() if chunk)


def part_offsets(lengths: Array, max_len: int) -> tuple[Array, Array]:
    """For each row of documents cut at `max_len`: its document and its part. An empty document has one."""
    counts = np.maximum(-(-lengths // max_len), 1)
    return np.repeat(np.arange(len(lengths)), counts), ranges(np.zeros_like(counts), counts)


def _document_rows(chunk: list[Documents], max_len: int) -> Iterator[pa.Table]:
    for documents in chunk:
        ids, origins = documents.load_ids(), documents.load_origins()
        owners, parts = part_offsets(ids.lengths, max_len)
        rows = Ragged(ids.values, np.append(ids.offsets[owners] + parts * max_len, len(ids.values)))
        repeated = take(origins, owners)
        columns = {"input_ids": _id_lists(rows), "length": rows.lengths, "part": parts}
        yield table(DOCUMENTS, columns | {name: repeated[name] for name in Origin._fields})


def _files(
    shared: Shared[Dataset], size: int, part_tokens: int | None
) -> tuple[pa.Schema, list[list[range]]]:
    """The schema of a pipeline's lines, and for each split the lines of each file."""
    splits, files = [Lines(shared.get(), split) for split in SPLITS], []
    for lines in splits:
        starts = part_starts(lines.lengths(), lines.hashes(), part_tokens) if part_tokens else [0]
        parts = map(range, starts, [*starts[1:], len(lines.items)])
        files.append([part[start : start + size] for part in parts for start in range(0, len(part), size)])
    return splits[0].schema, files


def _lines(shared: Shared[Dataset], split: str, entries: range) -> Iterator[pa.Table]:
    return Lines(shared.get(), split).tables(entries)


def _id_columns(rows: pa.Table | pa.RecordBatch) -> dict[str, Ragged]:
    """`input_ids`, or those of each role, by what their names start with."""
    names = (
        name for name in rows.schema.names if name.endswith("input_ids") and not name.startswith("kept_")
    )
    columns = {name.removesuffix("input_ids"): rows[name] for name in names if rows[name].type == IDS}
    return {
        role: lists(ids.chunk(0) if isinstance(ids, pa.ChunkedArray) else ids)
        for role, ids in columns.items()
    }


def _id_lists(rows: Ragged) -> pa.Array:
    ids, offsets = (pa.py_buffer(array.astype(np.int32)) for array in rows)
    values = pa.Array.from_buffers(pa.int32(), len(rows.values), [None, ids])
    return pa.Array.from_buffers(IDS, len(rows.offsets) - 1, [None, offsets], children=[values])
