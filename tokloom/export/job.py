"""What every format's export is given, and how it divides a data set among the workers."""

import hashlib
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np

from tokloom.core.settings import Settings
from tokloom.dataset.examples import Dataset
from tokloom.files import storage
from tokloom.packing.mix import follow_recipe
from tokloom.runner.workers import Shared, Workers
from tokloom.store.arrays import Array, offsets_of
from tokloom.store.manifest import File
from tokloom.store.record import TRAIN
from tokloom.store.store import StoreWriter

BATCH_TOKENS = 2**22
# Records in an export's order. A range stands for the data set's records in it, and costs no memory.
Batch: TypeAlias = range | Array


class Job(NamedTuple):
    dataset: Shared[Dataset]  # with the examples that fit no row
    workers: Workers
    settings: Settings

    @classmethod
    def of(cls, dataset: Dataset, workers: Workers, settings: Settings) -> "Job":
        reopen = partial(Dataset.open, data=dataset.stores.data_folder, unpacked=True)
        return cls(workers.share(dataset, reopen), workers, settings)

    def batches(self, size: int | None = None) -> list[Batch]:
        """All records in the export's order, in batches of `size`, or else of some million tokens."""
        return self.workers.call(_batches, self.dataset, size)


def records_of(dataset: Dataset, batch: Batch) -> Array:
    return dataset.records_in(batch) if isinstance(batch, range) else batch


def mixed_records(dataset: Dataset, records: Array) -> Array:
    """Ascending records in an export's order: with a recipe, its training ones, then the others."""
    if not dataset.settings.has_recipe:
        return records
    lengths, trained = dataset.pack_array("lengths"), dataset.splits[records] == TRAIN
    members = records[trained & (lengths[records] > 0)]
    sources = dataset.stores.source_numbers(members)
    picks = follow_recipe(lengths[members], sources, dataset.settings, dataset.pack.meta.seed)
    return np.concatenate([members[picks], records[~trained]])


def in_batches(dataset: Dataset, records: Array, size: int | None = None) -> list[Array]:
    if size:
        return [records[start : start + size] for start in range(0, len(records), size)]
    numbers = offsets_of(dataset.pack_array("lengths")[records])[:-1] // BATCH_TOKENS
    return np.split(records, np.flatnonzero(np.diff(numbers)) + 1) if len(records) else []


def _batches(shared: Shared[Dataset], size: int | None) -> list[Batch]:
    dataset = shared.get()
    batches = in_batches(dataset, mixed_records(dataset, dataset.records), size)
    return [batch if dataset.settings.has_recipe else range(batch[0], batch[-1] + 1) for batch in batches]


class HashedFile:
    """A new file of a store, hashed while it is written."""

    def __init__(self, writer: StoreWriter, name: str) -> None:
        self._writer, self._name, self._digest = writer, name, hashlib.sha256()
        self._file = open(Path(writer.folder, name), "wb")  # noqa: SIM115

    def write(self, data: bytes | memoryview) -> None:
        self._digest.update(data)
        self._file.write(data)

    def close(self, dtype: str | None = None, shape: tuple[int, ...] | None = None) -> None:
        self._writer.files[self._name] = File(self._digest.hexdigest(), self._file.tell(), dtype, shape)
        self._file.close()


def join_parts(file: HashedFile, paths: Iterable[str]) -> None:
    """Append what several workers wrote."""
    for path in paths:
        with storage.open_file(path) as part:
            while block := part.read(2**22):
                file.write(block)
