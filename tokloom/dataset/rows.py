"""The rows that `pack` planned, filled with their examples' tokens."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, overload

import numpy as np

from tokloom.dataset.examples import IGNORE, Dataset, Image
from tokloom.store.arrays import Array, Ragged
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


class Rows(Sequence[Row]):
    """The rows of a data set's split, or of train, val and test in turn."""

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset
        # The pack store has one shard for each split.
        self._shards = [at for at, split in enumerate(SPLITS) if dataset.split in (None, split)]
        self._entries = range(dataset.pack.starts[self._shards[0]], dataset.pack.starts[self._shards[-1] + 1])

    def __len__(self) -> int:
        return len(self._entries)

    def longest(self) -> int:
        return max(
            int(row_lengths(self.dataset.pack.ragged(at, "pieces")).max(initial=0)) for at in self._shards
        )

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
            shift = filled - start
            images += [replace(one, start=one.start + shift, stop=one.stop + shift) for one in piece_images]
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
    before = np.concatenate([[0], np.cumsum(pieces.values[:, 2] - pieces.values[:, 1])])
    return np.diff(before[pieces.offsets])
