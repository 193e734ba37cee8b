"""Whole documents on their way into an export's files, and out of them again."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from tokloom.dataset.examples import Dataset
from tokloom.export.job import Batch, Job, records_of
from tokloom.runner.workers import Shared
from tokloom.store.arrays import Array, Ragged, id_dtype, offsets_of
from tokloom.store.record import ORIGINS, SPLITS, Kind, Origin
from tokloom.store.store import read_file, write_files
from tokloom.store.tables import numbers, table, take

INDEX = pa.schema([*list(ORIGINS)[:4], ("tokens", pa.int64())])


def index_of(origins: pa.Table, lengths: Array) -> pa.Table:
    return table(INDEX, {name: origins[name] for name in Origin._fields} | {"tokens": lengths})


class Documents(NamedTuple):
    """Some documents of one split. A worker has left their ids in a folder, so this is small to send."""

    split: str
    folder: str  # holds the ragged array `ids`
    rows: Array | None = None  # their entries in it, ascending; None for all
    origins: pa.Table | None = None  # as in INDEX; None if they lie in the folder too

    def load_origins(self) -> pa.Table:
        return read_file(f"{self.folder}/origins.arrow") if self.origins is None else self.origins

    def load_ids(self) -> Ragged:
        ids = Ragged(read_file(f"{self.folder}/ids.npy"), read_file(f"{self.folder}/ids_offsets.npy"))
        return ids if self.rows is None else _selected(ids, self.rows)


class StoredDocuments(NamedTuple):
    """Consecutive documents of an export's split."""

    file: str
    origins: pa.Table
    lengths: Array
    tokens: Callable[[], Any]  # gives their ids end to end, as something that can be sliced


def exported_documents(job: Job) -> list[Documents]:
    """A data set's examples in the export's order."""
    tasks = ((batch, job.workers.new_folder()) for batch in job.batches())
    return [part for parts in job.workers.map(partial(_gather, job.dataset), tasks) for part in parts]


def _gather(shared: Shared[Dataset], task: tuple[Batch, str]) -> list[Documents]:
    dataset, parts = shared.get(), []
    records = records_of(dataset, task[0])
    for number in np.unique(dataset.splits[records]).tolist():
        ids, origins = _gathered(dataset, records[dataset.splits[records] == number])
        parts.append(Documents(SPLITS[number], f"{task[1]}/{number}"))
        write_files(parts[-1].folder, ids.files("ids") | {"origins.arrow": index_of(origins, ids.lengths)})
    return parts


def _gathered(dataset: Dataset, records: Array) -> tuple[Ragged, pa.Table]:
    """These records' ids and origins in their order, with each shard opened once."""
    store, distinct = dataset.stores.records, np.unique(records)
    edges = np.searchsorted(distinct, store.starts)
    parts, tables = [], []
    for shard in np.flatnonzero(np.diff(edges)).tolist():
        rows = distinct[edges[shard] : edges[shard + 1]] - store.starts[shard]
        parts.append(_of_shard(dataset, shard, rows))
        tables.append(take(store.read(shard, "origins.arrow"), rows))
    ids, origins = Ragged.join(parts, id_dtype(dataset.vocabulary.size)), pa.concat_tables(tables)
    if np.array_equal(records, distinct):
        return ids, origins
    order = np.searchsorted(distinct, records)
    return ids.take(order), take(origins, order)


def _of_shard(dataset: Dataset, shard: int, rows: Array) -> Ragged:
    """With `pack.append_eos` even a text that was cut gets an EOS, since only that separates documents."""
    stores, layout = dataset.stores, dataset.layout
    records, kinds = rows + stores.records.starts[shard], stores.kinds(shard)[rows]
    lacking, image_offsets = (kinds != Kind.CONVERSATION) & layout.append_eos, dataset.image_entries.offsets
    if (image_offsets[records + 1] > image_offsets[records]).any():
        examples = [dataset.example(record).input_ids for record in records.tolist()]
        ids = Ragged.of(examples, id_dtype(dataset.vocabulary.size))
        lacking &= ~layout.ends_with_eos(kinds, stores.tokens.read(shard, "cut.npy")[rows])
    else:
        ids = _selected(stores.tokens.ragged(shard, "ids"), rows)
    # `pack` has refused a tokenizer without an EOS.
    return ids.append(dataset.vocabulary.eos_id or 0, lacking) if lacking.any() else ids


def _selected(ids: Ragged, rows: Array) -> Ragged:
    """Ascending rows mostly come in long runs, which are quicker to copy than to index."""
    if len(rows) == len(ids.offsets) - 1:
        return ids
    runs = np.split(rows, np.flatnonzero(np.diff(rows) > 1) + 1)
    values = [ids.values[ids.offsets[run[0]] : ids.offsets[run[-1] + 1]] for run in runs]
    return Ragged(np.concatenate(values), offsets_of(ids.lengths[rows]))


class Batcher:
    """Hands rows on in batches that do not depend on how they arrived, so that a file's bytes do not."""

    def __init__(self, write: Callable[[pa.Table], None], limit: int) -> None:
        self._write, self._limit = write, limit
        self._tables: list[pa.Table] = []
        self._weight = 0

    def add(self, rows: pa.Table, weights: Array) -> None:
        """A batch ends with the row at which its weights reach the limit."""
        ends, start = np.cumsum(weights), 0
        before = -self._weight
        while (last := int(np.searchsorted(ends, before + self._limit))) < len(ends):
            self._tables.append(rows.slice(start, last + 1 - start))
            self.flush()
            start, before = last + 1, int(ends[last])
        if start < len(ends):
            self._tables.append(rows.slice(start))
            self._weight = int(ends[-1]) - before

    def flush(self) -> None:
        if self._tables:
            joined = pa.concat_tables(self._tables)
            # A slice would be written with the padding bytes of the buffer that it was cut from.
            columns = [pa.concat_arrays(column.chunks) for column in joined.columns]
            self._write(pa.Table.from_arrays(columns, schema=joined.schema))
        self._tables, self._weight = [], 0


def lists(column: Any) -> Ragged:
    """An Arrow array of lists of numbers."""
    offsets = numbers(column.offsets).astype(np.int64)
    return Ragged(numbers(column.values)[offsets[0] : offsets[-1]], offsets - offsets[0])


def split_files(names: Iterable[str], split: str, suffix: str) -> list[str]:
    return [name for name in names if name.startswith(split) and name.endswith(f".{suffix}")]
