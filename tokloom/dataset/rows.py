"""The rows that `pack` planned, filled with their examples' tokens."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, overload

import numpy as np

from tokloom.core.arrays import Array, Ragged
from tokloom.core.record import SPLITS, Origin
from tokloom.dataset.examples import IGNORE, Dataset, Example, Image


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
        starts, at = dataset.pack.starts, SPLITS.index(dataset.split) if dataset.split else None
        self._entries = range(starts[-1]) if at is None else range(starts[at], starts[at + 1])
        self._last: Example | None = None

    def __len__(self) -> int:
        return len(self._entries)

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
            # A long document runs through many rows in turn, and is built only once for them.
            example = self._last
            if example is None or example.record != record:
                example = self._last = self.dataset.example(record)
            ids.append(example.input_ids[start:stop])
            labels += [np.array([IGNORE]), example.labels[start + 1 : stop]]
            for image in example.images:
                if start <= image.start < stop:
                    images.append(
                        replace(image, start=image.start - start + filled, stop=image.stop - start + filled)
                    )
            pieces.append(Piece(record, start, stop, example.origin))
            filled += stop - start
        split = SPLITS[self.dataset.pack.locate(entry)[0]]
        return Row(np.concatenate(ids), np.concatenate(labels), images, pieces, split)


def row_lengths(pieces: Ragged) -> Array:
    """int64 (rows,), from a plan's pieces (P, 3) and their offsets."""
    before = np.concatenate([[0], np.cumsum(pieces.values[:, 2] - pieces.values[:, 1])])
    return np.diff(before[pieces.offsets])
