"""What Arrow and Parquet files of token ids have in common. `datasets` opens them as they are.

A pipeline writes its packed rows, and `tokloom tokenise` a row for each document or part of a long one.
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

from tokloom.core.errors import DamagedError, first_line
from tokloom.core.settings import Compression, Settings
from tokloom.dataset.examples import Dataset
from tokloom.dataset.rows import Row, Rows
from tokloom.export.documents import Batcher, Documents, StoredDocuments, lists, split_files
from tokloom.export.job import Job
from tokloom.export.meta import FormatMeta, SplitCounts
from tokloom.runner.workers import Shared, Workers
from tokloom.store.arrays import Array, Ragged, offsets_of, ranges
from tokloom.store.checks import Faults, check_budget, check_count, check_ids
from tokloom.store.kept import TYPES, as_type
from tokloom.store.manifest import MANIFEST
from tokloom.store.record import ORIGINS, SPLITS, Origin
from tokloom.store.store import Store, StoreWriter
from tokloom.store.tables import numbers, table, take

IDS = pa.list_(pa.int32())
DOCUMENTS = pa.schema([("input_ids", IDS), ("length", pa.int32()), ("part", pa.int32()), *list(ORIGINS)[:4]])
# `seq_lengths` are the lengths of a row's examples, and the last four columns their origins.
PACKED = pa.schema(
    [
        *((name, IDS) for name in ("input_ids", "labels", "position_ids", "seq_lengths")),
        ("images", pa.list_(pa.string())),
        *((field.name, pa.list_(field.type)) for field in list(ORIGINS)[:4]),
    ]
)
BATCH_TOKENS, ROW_TOKENS = 2**20, 16  # in a record batch, and what a row's other columns count as

# A file's name, and a function that gives its rows.
FileTask = tuple[str, Callable[[], Iterator[pa.Table]]]


@dataclass(frozen=True)
class TableFormat:
    name: str
    new_writer: Callable[[str, pa.Schema, str | None], Any]  # from a path, a schema and a compression
    read_batches: Callable[[BinaryIO, list[str] | None], Iterator[pa.RecordBatch]]  # some columns, or all

    def export(self, job: Job, writer: StoreWriter) -> FormatMeta:
        dataset, settings = job.dataset.get(), job.settings.export
        splits, tasks, kept = {}, list[FileTask](), dataset.stores.sample.meta.kept
        for shard, split in enumerate(SPLITS):
            entries, size = range(*dataset.pack.starts[shard : shard + 2]), settings.chunk_size
            for number, start in enumerate(range(0, len(entries), size)):
                rows = partial(_packed_rows, job.dataset, kept, entries[start : start + size])
                tasks.append((f"{split}-{number:05d}.{self.name}", rows))
            if entries:
                splits[split] = SplitCounts(rows=len(entries), tokens=dataset.pack.meta.splits[split].tokens)
        schema = _packed_schema(kept)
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
        max_len, compression = settings.pack.max_len, settings.export.compression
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
                lengths = lists(rows["input_ids"].chunk(0)).lengths
                batcher.add(rows, lengths + ROW_TOKENS)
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
        for batch in self._batches(store, name, None):
            ids, limit = lists(batch["input_ids"]), store.meta.max_seq_length
            counts.update(rows=len(batch), tokens=len(ids.values))
            faults += check_ids(path, ids.values, store.meta.vocab_size)
            faults += check_budget(path, ids.lengths, "tokens in a row", "--max-seq-length", limit)
            if "part" in batch.schema.names:
                counts.update(documents=int(np.count_nonzero(numbers(batch["part"]) == 0)))
                lengths = [numbers(batch["length"])]
            else:
                pieces = lists(batch["seq_lengths"])
                lengths = [np.diff(offsets_of(pieces.values)[pieces.offsets])]
                lengths += [lists(batch[column]).lengths for column in ("labels", "position_ids")]
            if not all(np.array_equal(ids.lengths, column) for column in lengths):
                faults.append(f"{path}: a row's columns disagree about its length")
        return faults, counts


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


def _packed_schema(kept: dict[str, str]) -> pa.Schema:
    """PACKED, then a list for each `keep` column, as `kept_NAME` where its own name is taken."""
    schema = PACKED
    for name, kind in kept.items():
        while name in schema.names:
            name = f"kept_{name}"
        schema = schema.append(pa.field(name, pa.list_(TYPES[kind])))
    return schema


def _packed_rows(shared: Shared[Dataset], kept: dict[str, str], entries: range) -> Iterator[pa.Table]:
    dataset = shared.get()
    rows, step = Rows(dataset), max(1, BATCH_TOKENS // dataset.settings.max_len)
    for start in entries[::step]:
        yield _packed_table(dataset, kept, rows[start : min(start + step, entries.stop)])


def _packed_table(dataset: Dataset, kept: dict[str, str], rows: list[Row]) -> pa.Table:
    lengths = [np.array(row.lengths) for row in rows]
    arrays = {
        "input_ids": [row.input_ids for row in rows],
        "labels": [row.labels for row in rows],
        "position_ids": [ranges(np.zeros_like(pieces), pieces) for pieces in lengths],
        "seq_lengths": lengths,
    }
    columns = {name: _id_lists(Ragged.of(values, np.int32)) for name, values in arrays.items()}
    columns["images"] = [[image.hash for image in row.images] for row in rows]
    for name in Origin._fields:
        columns[name] = [[getattr(piece.origin, name) for piece in row.pieces] for row in rows]
    schema = _packed_schema(kept)
    fields = [[dataset.stores.kept(piece.record) for piece in row.pieces] for row in rows] if kept else []
    for column, (name, kind) in zip(schema.names[len(PACKED) :], kept.items(), strict=True):
        columns[column] = [[as_type(values.get(name), kind) for values in row] for row in fields]
    return table(schema, columns)


def _id_lists(rows: Ragged) -> pa.Array:
    ids, offsets = (pa.py_buffer(array.astype(np.int32)) for array in rows)
    values = pa.Array.from_buffers(pa.int32(), len(rows.values), [None, ids])
    return pa.Array.from_buffers(IDS, len(rows.offsets) - 1, [None, offsets], children=[values])
