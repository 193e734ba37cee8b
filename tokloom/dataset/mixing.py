"""`pack.mix` for an export that holds whole examples, and so does not follow the planned rows."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tokloom.dataset.examples import Dataset
from tokloom.packing.mix import mix
from tokloom.store.arrays import Array
from tokloom.store.record import TRAIN
from tokloom.store.store import Store


def source_numbers(records: Array, sources: Sequence[Mapping[str, Any]]) -> Array:
    """int64 (N,): each record's index in `sources`, the list in the manifest of `sample`."""
    # The record store holds one source after another.
    ends = np.cumsum([source["records"]["kept"] for source in sources])
    return np.searchsorted(ends, records, side="right")


def mixed_records(dataset: Dataset, records: Array) -> Array:
    """Ascending records in an export's order: with a mix, the mixed training ones, then the others."""
    if not dataset.settings.mix:
        return records
    lengths, trained = dataset.pack_array("lengths"), dataset.splits[records] == TRAIN
    members = records[trained & (lengths[records] > 0)]
    sources = source_numbers(members, Store(dataset.stores.folder / "sample").meta["sources"])
    picks = mix(lengths[members], sources, dataset.settings.mix, dataset.pack.meta["seed"])
    return np.concatenate([members[picks], records[~trained]])
