"""A data set's examples as whole documents, some millions of tokens at a time."""

from collections.abc import Iterator
from itertools import compress

import numpy as np
import pyarrow as pa

from tokloom.dataset.examples import Dataset
from tokloom.dataset.mixing import mixed_records
from tokloom.store.arrays import Array, Ragged, id_dtype, offsets_of
from tokloom.store.record import ORIGINS, SPLITS, Kind
from tokloom.store.tables import numbers, table

BATCH_TOKENS = 2**22


def by_split(documents: Ragged, origins: pa.Table, keep: Array) -> Iterator[tuple[str, Ragged, pa.Table]]:
    """The documents at which `keep` is true, with their origins, for each split that has any."""
    splits = numbers(origins["split"])
    for at, split in enumerate(SPLITS):
        mine = keep & (splits == at)
        if mine.all() and len(mine):
            yield split, documents, origins
        elif mine.any():
            columns = {
                name: list(compress(origins[name].to_pylist(), mine.tolist())) for name in ORIGINS.names
            }
            yield split, documents.select(mine), table(ORIGINS, columns)


def whole_documents(dataset: Dataset) -> Iterator[tuple[str, Ragged, pa.Table]]:
    """In source order, or in that of `pack.mix`: each batch's split, ids and origins."""
    records = mixed_records(dataset, dataset.records)
    before = offsets_of(dataset.pack_array("lengths")[records])[:-1]
    for batch in np.split(records, np.flatnonzero(np.diff(before // BATCH_TOKENS)) + 1):
        if len(batch):
            yield from by_split(*_gathered(dataset, batch), np.ones(len(batch), bool))


def _gathered(dataset: Dataset, records: Array) -> tuple[Ragged, pa.Table]:
    """These records' ids and origins in their order, with each shard opened once."""
    store, distinct = dataset.stores.records, np.unique(records)
    edges = np.searchsorted(distinct, store.starts)
    parts, columns = [], {name: list[object]() for name in ORIGINS.names}
    for shard in np.flatnonzero(np.diff(edges)).tolist():
        rows = distinct[edges[shard] : edges[shard + 1]] - store.starts[shard]
        parts.append(_documents(dataset, shard, rows))
        origins = store.read(shard, "origins.arrow").slice(rows[0], rows[-1] - rows[0] + 1)
        for name, column in columns.items():
            column += map(origins[name].to_pylist().__getitem__, (rows - rows[0]).tolist())
    documents = Ragged.join(parts, id_dtype(dataset.vocabulary.size))
    if not np.array_equal(records, distinct):
        order = np.searchsorted(distinct, records)
        documents = documents.take(order)
        columns = {name: [column[at] for at in order.tolist()] for name, column in columns.items()}
    return documents, table(ORIGINS, columns)


def _documents(dataset: Dataset, shard: int, rows: Array) -> Ragged:
    """With `pack.append_eos` even a text that was cut gets an EOS, since only that separates documents."""
    stores, layout = dataset.stores, dataset.layout
    records = rows + stores.records.starts[shard]
    kinds = numbers(stores.records.read(shard, "records.arrow")["kind"])[rows]
    lacking, image_offsets = (kinds != Kind.CONVERSATION) & layout.append_eos, dataset.image_entries.offsets
    if (image_offsets[records + 1] > image_offsets[records]).any():
        examples = [dataset.example(record).input_ids for record in records.tolist()]
        ids = Ragged.of(examples, id_dtype(dataset.vocabulary.size))
        lacking &= ~layout.ends_with_eos(kinds, stores.tokens.read(shard, "cut.npy")[rows])
    else:
        keep = np.zeros(stores.tokens.shards[shard].entries, bool)
        keep[rows] = True
        ids = stores.tokens.ragged(shard, "ids").select(keep)
    # `pack` has refused a tokenizer without an EOS.
    return ids.append(dataset.vocabulary.eos_id or 0, lacking) if lacking.any() else ids
