"""A data set's examples as whole documents in source order, a shard at a time."""

from collections.abc import Iterator
from itertools import compress

import numpy as np
import pyarrow as pa

from tokloom.core.arrays import Array, Ragged, id_dtype
from tokloom.core.record import ORIGINS, SPLITS, Kind
from tokloom.core.tables import numbers, table
from tokloom.dataset.examples import Dataset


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
    """Each ends with one EOS, whatever `pack` says; a conversation ends as its template ends it."""
    stores, usable, layout = dataset.stores, dataset.pack_array("usable"), dataset.layout
    dtype, images = id_dtype(dataset.vocabulary.size), dataset.image_entries.lengths
    for shard, span in enumerate(map(slice, stores.records.starts, stores.records.starts[1:])):
        kinds = numbers(stores.records.read(shard, "records.arrow")["kind"])
        lacking = (kinds != Kind.CONVERSATION) & (not stores.tokenizer.adds_own_eos)
        ids = stores.tokens.ragged(shard, "ids")
        if images[span].any():
            records = range(span.start, span.stop)
            ids = Ragged.of([dataset.example(at).input_ids if usable[at] else () for at in records], dtype)
            lacking &= ~layout.ends_with_eos(kinds, stores.tokens.read(shard, "cut.npy"))
        if np.any(lacking):
            ids = ids.append(
                stores.tokenizer.need_eos("tokenise.eos_token", "export arrow or parquet"), lacking
            )
        yield from by_split(ids, stores.records.read(shard, "origins.arrow"), usable[span])
