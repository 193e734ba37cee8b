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
    """Some documents of one split. It is small to send, since its two functions fetch them."""

    split: str
    read_ids: Callable[[Array], Ragged]  # of some rows
    read_index: Callable[[Array], pa.Table]  # as INDEX, and without reading the ids
    rows: Array
    tokens: int  # roughly

    def ids(self) -> Ragged:
        return self.read_ids(self.rows)

    def index(self) -> pa.Table:  # type: ignore[override]
        return self.read_index(self.rows)

    def load(self) -> tuple[Ragged, pa.Table]:
        return self.ids(), self.index()


class StoredDocuments(NamedTuple):
    """Consecutive documents of an export's split."""

    file: str
    origins: pa.Table
    lengths: Array
    tokens: Callable[[], Any]  # gives their ids end to end, as something that can be sliced


def exported_documents(job: Job) -> list[Documents]:
    """A data set's examples, in the export's order within each split."""
    dataset, records = job.dataset, job.records()
    readers, lengths = (partial(_ids, job.shared), partial(_index, job.shared)), dataset.pack_array("lengths")
    return [
        Documents(split, *readers, batch, int(lengths[batch].sum()))
        for number, split in enumerate(SPLITS)
        for batch in _batches(dataset, records[dataset.splits[records] == number])
    ]


def _batches(dataset: Examples, records: Array) -> list[Array]:
    """Records that are in their order go by shard, since a batch of one shard needs no joining."""
    if (np.diff(records) <= 0).any():
        return record_batches(dataset, records)
    edges = records.searchsorted(dataset.stores.records.starts).tolist()
    return [records[start:stop] for start, stop in pairwise(edges) if start < stop]


def _by_shard(dataset: Examples, records: Array) -> tuple[list[tuple[int, Array]], Array | None]:
    """Each shard with its distinct rows among them and, unless that is their order, where each is there."""
    starts, shard = dataset.stores.records.starts, dataset.stores.records.locate(records[0])[0]
    if records[-1] < starts[shard + 1] and (np.diff(records) > 0).all():
        return [(shard, records - starts[shard])], None
    distinct = np.unique(records)
    edges = np.searchsorted(distinct, starts)
    shards = np.flatnonzero(np.diff(edges)).tolist()
    rows = [(shard, distinct[edges[shard] : edges[shard + 1]] - starts[shard]) for shard in shards]
    return rows, None if np.array_equal(records, distinct) else np.searchsorted(distinct, records)


def _ids(shared: Shared, records: Array) -> Ragged:
    shards, order = _by_shard(dataset := shared.get(), records)
    dataset.stores.tokens.expect_single_reads()
    ids = Ragged.join([_of_shard(dataset, *shard) for shard in shards], id_dtype(dataset.vocabulary.size))
    return ids if order is None else ids.take(order)


def _index(shared: Shared, records: Array) -> pa.Table:
    shards, order = _by_shard(dataset := shared.get(), records)
    stores, tables = dataset.stores, []
    for shard, rows in shards:
        # `pack` has counted no EOS after a text that was cut.
        lacking = ~stores.closed(shard) & (stores.cuts(shard) > 0) & dataset.layout.append_eos
        lengths = dataset.pack_array("lengths")[stores.records.starts[shard] + rows] + lacking[rows]
        tables.append(index_of(take(stores.records.read(shard, "origins.arrow"), rows), lengths))
    return pa.concat_tables(tables) if order is None else take(pa.concat_tables(tables), order)


def _of_shard(dataset: Examples, shard: int, rows: Array) -> Ragged:
    """With `pack.append_eos` even a text that was cut gets an EOS, since only that separates documents."""
    stores, layout = dataset.stores, dataset.layout
    records, closed = rows + stores.records.starts[shard], stores.closed(shard)[rows]
    lacking, image_offsets = ~closed & layout.append_eos, dataset.media_entries.offsets
    if (image_offsets[records + 1] > image_offsets[records]).any():
        examples = [dataset.example(record).input_ids for record in records.tolist()]
        ids = Ragged.of(examples, id_dtype(dataset.vocabulary.size))
        lacking &= ~layout.ends_with_eos(closed, stores.cuts(shard)[rows])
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


def runs_of(parts: list[Documents], tokens: int, each: int) -> list[slice]:
    """Consecutive parts of about so many tokens, where a document counts as `each` more than it has."""
    weights = offsets_of([part.tokens + each * len(part.rows) for part in parts])
    cuts = (np.flatnonzero(np.diff(weights[:-1] // tokens)) + 1).tolist()
    return [slice(start, stop) for start, stop in pairwise([0, *cuts, len(parts)])]


def shuffled(runner: Runner, parts: list[Documents], seed: int, scratch: str) -> Iterator[Documents]:
    """`parts` are those of one split. The sorted runs are kept in `scratch`."""
    starts = offsets_of([len(part.rows) for part in parts])
    runs = runs_of(parts, BUCKET_TOKENS, DOCUMENT_TOKENS)
    folders = [f"{scratch}/{parts[0].split}-{number}" for number in range(len(runs))]
    tasks = ((parts[run], starts[run.start], folder) for run, folder in zip(runs, folders, strict=True))
    deque(runner.map(partial(_sort_run, seed), tasks, memory=SORTING_MEMORY), maxlen=0)
    for low, high in pairwise(2**64 * at // len(runs) for at in range(len(runs) + 1)):
        readers = partial(_merged_ids, folders), partial(_merged_index, folders)
        yield Documents(parts[0].split, *readers, np.array([low, high - 1], np.uint64), BUCKET_TOKENS)


def _sort_run(seed: int, task: tuple[list[Documents], int, str]) -> None:
    parts, start, folder = task
    keys = scramble(start + np.arange(sum(len(part.rows) for part in parts)), seed)
    order = np.argsort(keys)
    files = {"origins.arrow": take(pa.concat_tables([part.index() for part in parts]), order)}
    files |= _in_order([part.ids() for part in parts], order).files("ids") | {"keys.npy": keys[order]}
    for name, content in files.items():
        storage.write_bytes(f"{folder}/{name}", *file_blocks(content))


def _between(runs: list[str], bounds: Array) -> tuple[dict[str, Array], Array]:
    """The rows of each run whose keys lie between two, both included, and the order that sorts all those."""
    rows, found = {}, []
    for run in runs:
        keys = read_file(f"{run}/keys.npy")
        rows[run] = np.arange(keys.searchsorted(bounds[0]), keys.searchsorted(bounds[1], "right"))
        found.append(keys[rows[run]])  # a copy, like each `take`, so that no run stays mapped
    return rows, np.argsort(np.concatenate(found))


def _merged_ids(runs: list[str], bounds: Array) -> Ragged:
    rows, order = _between(runs, bounds)
    stored = (Ragged(read_file(f"{run}/ids.npy"), read_file(f"{run}/ids_offsets.npy")) for run in runs)
    return _in_order(list(map(Ragged.take, stored, rows.values())), order)


def _merged_index(runs: list[str], bounds: Array) -> pa.Table:
    rows, order = _between(runs, bounds)
    return take(pa.concat_tables([take(read_file(f"{run}/origins.arrow"), rows[run]) for run in runs]), order)


def _in_order(parts: list[Ragged], order: Array) -> Ragged:
    """In blocks, since `take` needs eight bytes of index for each token."""
    ids = Ragged.join(parts, parts[0].values.dtype)
    blocks = np.array_split(order, len(ids.values) // 2**20 + 1)
    return Ragged.join([ids.take(block) for block in blocks], ids.values.dtype)
