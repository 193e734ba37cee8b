"""Whole documents on their way into an export's files, and out of them again.

`export.shuffle` takes two passes and one bucket's memory. Each document gets a random key. The first pass
sorts runs of documents by it, and the second merges one range of keys from all runs.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from tokloom.core.errors import UserError
from tokloom.dataset.examples import Examples
from tokloom.export.job import Job, record_batches
from tokloom.files import storage
from tokloom.runner.runner import Runner, Shared
from tokloom.store.arrays import Array, Ragged, id_dtype, offsets_of, scramble
from tokloom.store.record import ORIGINS, SPLITS, Origin
from tokloom.store.store import read_file
from tokloom.store.tables import numbers, table, take
from tokloom.store.writer import file_blocks

INDEX = pa.schema([*list(ORIGINS)[:4], ("tokens", pa.int64())])


def index_of(origins: pa.Table, lengths: Array) -> pa.Table:
    return table(INDEX, {name: origins[name] for name in Origin._fields} | {"tokens": lengths})


class Documents(NamedTuple):
    """Some documents of one split. It is small to send, since `read` fetches them."""

    split: str
    read: Callable[[Array], tuple[Ragged, pa.Table]]  # the ids of some rows, and their origins as in INDEX
    rows: Array
    tokens: int  # roughly

    def load(self) -> tuple[Ragged, pa.Table]:
        return self.read(self.rows)


class StoredDocuments(NamedTuple):
    """Consecutive documents of an export's split."""

    file: str
    origins: pa.Table
    lengths: Array
    tokens: Callable[[], Any]  # gives their ids end to end, as something that can be sliced


def exported_documents(job: Job) -> list[Documents]:
    """A data set's examples, in the export's order within each split."""
    dataset, records, read = job.dataset, job.records(), partial(_gathered, job.shared)
    return [
        Documents(split, read, batch, int(dataset.pack_array("lengths")[batch].sum()))
        for number, split in enumerate(SPLITS)
        for batch in record_batches(dataset, records[dataset.splits[records] == number])
    ]


def _gathered(shared: Shared, records: Array) -> tuple[Ragged, pa.Table]:
    """These records' ids and origins in their order, with each shard opened once."""
    dataset = shared.get()
    store, distinct = dataset.stores.records, np.unique(records)
    edges = np.searchsorted(distinct, store.starts)
    parts, tables = [], []
    for shard in np.flatnonzero(np.diff(edges)).tolist():
        rows = distinct[edges[shard] : edges[shard + 1]] - store.starts[shard]
        parts.append(_of_shard(dataset, shard, rows))
        tables.append(take(store.read(shard, "origins.arrow"), rows))
    ids, origins = Ragged.join(parts, id_dtype(dataset.vocabulary.size)), pa.concat_tables(tables)
    origins = index_of(origins, ids.lengths)
    if np.array_equal(records, distinct):
        return ids, origins
    order = np.searchsorted(distinct, records)
    return ids.take(order), take(origins, order)


def _of_shard(dataset: Examples, shard: int, rows: Array) -> Ragged:
    """With `pack.append_eos` even a text that was cut gets an EOS, since only that separates documents."""
    stores, layout = dataset.stores, dataset.layout
    records, closed = rows + stores.records.starts[shard], stores.closed(shard)[rows]
    lacking, image_offsets = ~closed & layout.append_eos, dataset.media_entries.offsets
    if (image_offsets[records + 1] > image_offsets[records]).any():
        examples = [dataset.example(record).input_ids for record in records.tolist()]
        ids = Ragged.of(examples, id_dtype(dataset.vocabulary.size))
        lacking &= ~layout.ends_with_eos(closed, stores.tokens.read(shard, "cut.npy")[rows])
    else:
        ids = select_rows(stores.tokens.ragged(shard, "ids"), rows)
    # `pack` has refused a tokenizer without an EOS.
    return ids.append(dataset.vocabulary.eos_id or 0, lacking) if lacking.any() else ids


def select_rows(ids: Ragged, rows: Array) -> Ragged:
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


MOST_PARTS = 100_000


def part_starts(lengths: Array, hashes: Array, part_tokens: int) -> list[int]:
    """The first entry of each file, for documents or rows with these lengths and content hashes, both (N,).

    A range is cut before its entry with the lowest hash, among those that leave two thirds of `part_tokens`
    on both sides. The same is then done to both sides. So a file is within a third of `part_tokens`, unless a
    long entry is in the way. The content decides, so a change in one place leaves the other files as they
    were, and DVC stores them only once. It takes O(N log files).
    """
    edges, least = offsets_of(lengths), -(-2 * part_tokens // 3)
    if min(len(lengths), edges[-1] // part_tokens) > MOST_PARTS:
        fix = f"raise it to {int(edges[-1]) // MOST_PARTS + 1:,} or more"
        raise UserError(f"export.part_tokens: {part_tokens:,} would give over {MOST_PARTS:,} files; {fix}")
    starts, uncut = [0], [(0, len(lengths))]
    while uncut:
        start, stop = uncut.pop()
        first, last = edges.searchsorted([edges[start] + least, edges[stop] - least + 1]).tolist()
        if first < last:
            candidates = hashes[first:last]
            lowest = np.flatnonzero(candidates == candidates.min())
            cut = first + int(lowest[len(lowest) // 2])
            starts.append(cut)
            uncut += [(start, cut), (cut, stop)]
    return sorted(starts)


BUCKET_TOKENS = 2**24  # in a run, too
SORTING_MEMORY = 12 * BUCKET_TOKENS
DOCUMENT_TOKENS = 64  # what a document's origin and key count as

Loaded = tuple[Ragged, pa.Table, Array]  # ids, origins and keys


def shuffled(runner: Runner, parts: list[Documents], seed: int, scratch: str) -> Iterator[Documents]:
    """`parts` are those of one split. The sorted runs are kept in `scratch`."""
    starts = offsets_of([len(part.rows) for part in parts])
    weights = offsets_of([part.tokens + DOCUMENT_TOKENS * len(part.rows) for part in parts])
    runs = np.split(np.arange(len(parts)), np.flatnonzero(np.diff(weights[:-1] // BUCKET_TOKENS)) + 1)
    folders = [f"{scratch}/{parts[0].split}-{number}" for number in range(len(runs))]
    tasks = (
        ([parts[at] for at in run], starts[run[0]], folder) for run, folder in zip(runs, folders, strict=True)
    )
    deque(runner.map(partial(_sort_run, seed), tasks, memory=SORTING_MEMORY), maxlen=0)
    for low, high in pairwise(2**64 * at // len(runs) for at in range(len(runs) + 1)):
        yield Documents(parts[0].split, partial(_merge, folders), np.array([low, high - 1], np.uint64), 0)


def _sort_run(seed: int, task: tuple[list[Documents], int, str]) -> None:
    parts, start, folder = task
    loaded = []
    for part in parts:
        loaded.append((*part.load(), scramble(start + np.arange(len(part.rows)), seed)))
        start += len(part.rows)
    ids, origins, keys = _sorted(loaded)
    for name, content in (ids.files("ids") | {"origins.arrow": origins, "keys.npy": keys}).items():
        storage.write_bytes(f"{folder}/{name}", *file_blocks(content))


def _merge(runs: list[str], bounds: Array) -> tuple[Ragged, pa.Table]:
    """The documents whose keys lie between two, both included."""
    loaded = []
    for run in runs:
        keys, origins = read_file(f"{run}/keys.npy"), read_file(f"{run}/origins.arrow")
        ids = Ragged(read_file(f"{run}/ids.npy"), read_file(f"{run}/ids_offsets.npy"))
        rows = np.arange(keys.searchsorted(bounds[0]), keys.searchsorted(bounds[1], "right"))
        loaded.append(
            (ids.take(rows), take(origins, rows), keys[rows])
        )  # copies, so that no run stays mapped
    return _sorted(loaded)[:2]


def _sorted(loaded: list[Loaded]) -> Loaded:
    id_parts, tables, keys = zip(*loaded, strict=True)
    ids, joined = Ragged.join(id_parts, id_parts[0].values.dtype), np.concatenate(keys)
    order = np.argsort(joined)
    # In blocks, since `take` needs eight bytes of index for each token.
    blocks = np.array_split(order, len(ids.values) // 2**20 + 1)
    ids = Ragged.join([ids.take(block) for block in blocks], ids.values.dtype)
    return ids, take(pa.concat_tables(tables), order), joined[order]
