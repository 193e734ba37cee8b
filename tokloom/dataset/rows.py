"""The rows that `pack` planned, filled with their examples' tokens."""

import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, overload

import numpy as np

from tokloom.core.settings import PackSettings
from tokloom.dataset.examples import IGNORE, Dataset, Image
from tokloom.packing.plan import Plan, plan
from tokloom.store.arrays import Array, Ragged, offsets_of
from tokloom.store.record import SPLITS, Origin


class Piece(NamedTuple):
    """The tokens `start:stop` of an example: all of it, unless it was too long for the row."""

    record: int
    start: int
    stop: int
    origin: Origin


@dataclass(frozen=True, eq=False)
class Row:
    input_ids: Array  # int64 (n,), without padding
    labels: Array  # int64 (n,); -100 at the start of each piece, which nothing before it may predict
    images: list[Image]  # with `start` and `stop` in the row
    pieces: list[Piece]
    split: str

    @property
    def lengths(self) -> list[int]:
        return [piece.stop - piece.start for piece in self.pieces]

    def apart(self) -> Iterator["Row"]:
        """Each piece as a row of its own."""
        for piece, (start, stop) in zip(
            self.pieces, pairwise(offsets_of(self.lengths).tolist()), strict=True
        ):
            images = [image.moved(-start) for image in self.images if start <= image.start < stop]
            yield Row(self.input_ids[start:stop], self.labels[start:stop], images, [piece], self.split)


class Rows(Sequence[Row]):
    """The rows of a data set's split, or of train, val and test in turn."""

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset
        # The pack store has one shard for each split.
        self._shards = [at for at, split in enumerate(SPLITS) if dataset.split in (None, split)]
        self._entries = range(dataset.pack.starts[self._shards[0]], dataset.pack.starts[self._shards[-1] + 1])

    def __len__(self) -> int:
        return len(self._entries)

    def piece_count(self, index: int) -> int:
        return len(self.dataset.pack.entry(self._entries[index], "pieces"))

    def longest(self) -> int:
        plans = (self.dataset.pack.ragged(shard, "pieces") for shard in self._shards)
        return max(int(row_lengths(pieces).max(initial=0)) for pieces in plans)

    @overload
    def __getitem__(self, index: int) -> Row: ...
    @overload
    def __getitem__(self, index: slice) -> list[Row]: ...
    def __getitem__(self, index: int | slice) -> Row | list[Row]:
        if isinstance(index, slice):
            return [self._row(entry) for entry in self._entries[index]]
        return self._row(self._entries[operator.index(index)])

    def _row(self, entry: int) -> Row:
        ids, labels, images, pieces, filled = [], [], [], [], 0
        for record, start, stop in self.dataset.pack.entry(entry, "pieces").tolist():
            piece_ids, piece_labels, piece_images = self._piece(record, start, stop)
            ids.append(piece_ids)
            labels.append(piece_labels)
            piece_labels[:1] = IGNORE
            images += [image.moved(filled - start) for image in piece_images]
            pieces.append(Piece(record, start, stop, self.dataset.stores.origin(record)))
            filled += stop - start
        split = SPLITS[self.dataset.pack.locate(entry)[0]]
        return Row(np.concatenate(ids), np.concatenate(labels), images, pieces, split)

    def _piece(self, record: int, start: int, stop: int) -> tuple[Array, Array, list[Image]]:
        if not len(self.dataset.image_entries.entry(record)):
            return *self.dataset.stretch(record, start, stop), []
        example = self.dataset.example(record)
        images = [image for image in example.images if start <= image.start < stop]
        return example.input_ids[start:stop], example.labels[start:stop], images


def row_lengths(pieces: Ragged) -> Array:
    """int64 (rows,), from a plan's pieces (P, 3) and their offsets."""
    return np.diff(offsets_of(pieces.values[:, 2] - pieces.values[:, 1])[pieces.offsets])


def plan_rows(settings: PackSettings, lengths: Array, spans: Ragged | None = None) -> Plan:
    """`packing.plan` by these settings. `spans` is None where no example has an image."""
    spans = spans or Ragged(np.empty((0, 2), np.int64), np.broadcast_to(np.int64(0), len(lengths) + 1))
    options = {name: getattr(settings, name) for name in ("strategy", "max_len", "max_images", "overflow")}
    return plan(lengths, spans, **options)
