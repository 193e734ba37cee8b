"""The rows that `pack` planned, filled with their examples' tokens."""

import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple, overload

import numpy as np

from tokloom.core.errors import UserError
from tokloom.core.settings import RowSettings
from tokloom.dataset.examples import IGNORE, Example, Examples
from tokloom.dataset.media import HasMedia, Medium
from tokloom.dataset.stores import Stores
from tokloom.packing.plan import Plan, plan
from tokloom.store.arrays import Array, Ragged, offsets_of
from tokloom.store.record import SPLITS, Origin


class Piece(NamedTuple):
    """The tokens `start:stop` of a record: a whole example, unless that was too long for the row."""

    record: int
    start: int
    stop: int
    origin: Origin


class Pieces(Sequence[Piece]):
    """A row's pieces, whose origins are read only when they are asked for: training does without."""

    def __init__(self, plan: list[list[int]], stores: Stores) -> None:
        self.plan, self._stores = plan, stores  # each piece's record, start and stop

    def __len__(self) -> int:
        return len(self.plan)

    @overload
    def __getitem__(self, index: int) -> Piece: ...
    @overload
    def __getitem__(self, index: slice) -> list[Piece]: ...
    def __getitem__(self, index: int | slice) -> Piece | list[Piece]:
        return self._whole[index]

    @cached_property
    def _whole(self) -> list[Piece]:
        return [Piece(record, start, stop, self._stores.origin(record)) for record, start, stop in self.plan]

    def __eq__(self, other: object) -> bool:
        return self._whole == other

    def __repr__(self) -> str:
        return repr(self._whole)

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (self._whole,)


@dataclass(frozen=True, eq=False)
class Row(HasMedia):
    input_ids: Array  # int64 (n,), without padding
    labels: Array  # int64 (n,); -100 at the start of each piece, which nothing before it may predict
    media: list[Medium]  # with `start` and `stop` in the row
    pieces: Sequence[Piece]
    split: str

    @classmethod
    def of(cls, example: Example, start: int = 0) -> "Row":
        """A row of one sequence, which has `start` tokens of its record before it."""
        piece = Piece(example.record, start, start + len(example.input_ids), example.origin)
        return cls(example.input_ids, example.labels, example.media, [piece], example.split)

    @property
    def lengths(self) -> list[int]:
        plan = self.pieces.plan if isinstance(self.pieces, Pieces) else self.pieces
        return [piece[2] - piece[1] for piece in plan]

    def apart(self) -> Iterator["Row"]:
        """Each piece as a row of its own."""
        spans = pairwise(offsets_of(self.lengths).tolist())
        for piece, (start, stop) in zip(self.pieces, spans, strict=True):
            images = [image.moved(-start) for image in self.media if start <= image.start < stop]
            yield Row(self.input_ids[start:stop], self.labels[start:stop], images, [piece], self.split)


class FillerRow(Row):
    """Stands in, with nothing supervised, where a rank has no row left."""


class Rows(Sequence[Row]):
    """The rows of a data set's split, or of train, val and test in turn."""

    def __init__(self, dataset: Examples) -> None:
        self.dataset, self._has_images = dataset, len(dataset.stores.images) > 0
        # The pack store has one shard for each split.
        self._shards = [at for at, split in enumerate(SPLITS) if dataset.split in (None, split)]
        first, stop = dataset.pack.starts[self._shards[0]], dataset.pack.starts[self._shards[-1] + 1]
        self._entries: Sequence[int] = range(first, stop)
        if dataset.source is not None:
            is_own = np.zeros(len(dataset.stores.records), bool)
            is_own[dataset.span.start : dataset.span.stop] = True
            own = self.of_records(is_own)
            if not set(own).isdisjoint(self.of_records(~is_own)):
                fix = "give a held-out split, or give the source a run of its own"
                raise UserError(f"source: {dataset.source} shares its rows with other sources; {fix}")
            self._entries = [first + row for row in own]

    def __len__(self) -> int:
        return len(self._entries)

    def pieces(self, index: int) -> list[list[int]]:
        """The record, start and stop of each."""
        pieces: list[list[int]] = self.dataset.pack.entry(self._entries[index], "pieces").tolist()
        return pieces

    def plan(self) -> Ragged:
        """For each row, int64 (n, 3): its pieces' records, starts and stops."""
        whole = Ragged.join([self.dataset.pack.ragged(shard, "pieces") for shard in self._shards], np.int64)
        first = self.dataset.pack.starts[self._shards[0]]
        return whole if self.dataset.source is None else whole.take(np.array(self._entries, np.int64) - first)

    def extents(self, records: Array) -> Array:
        """Where the last piece of each record stops."""
        return np.asarray(self.dataset.pack_array("lengths")[records])

    def of_records(self, wanted: Array) -> list[int]:
        """The rows that hold a record at which a boolean mask is true."""
        plans = [self.dataset.pack.ragged(shard, "pieces") for shard in self._shards]
        counts = (np.diff(offsets_of(wanted[pieces.values[:, 0]])[pieces.offsets]) for pieces in plans)
        rows: list[int] = np.flatnonzero(np.concatenate(list(counts))).tolist()
        return rows

    def lengths(self) -> Array:
        """int64: the tokens of each row."""
        lengths = np.concatenate([row_lengths(self.dataset.pack.ragged(at, "pieces")) for at in self._shards])
        first = self.dataset.pack.starts[self._shards[0]]
        return lengths if self.dataset.source is None else lengths[np.array(self._entries, np.int64) - first]

    def longest(self) -> int:
        return int(self.lengths().max(initial=0))

    @overload
    def __getitem__(self, index: int) -> Row: ...
    @overload
    def __getitem__(self, index: slice) -> list[Row]: ...
    def __getitem__(self, index: int | slice) -> Row | list[Row]:
        if isinstance(index, slice):
            return [self._row(entry) for entry in self._entries[index]]
        return self._row(self._entries[operator.index(index)])

    def _row(self, entry: int) -> Row:
        dataset, (shard, at) = self.dataset, self.dataset.pack.locate(entry)
        offsets = dataset.pack.read(shard, "pieces_offsets.npy")
        plan = dataset.pack.read(shard, "pieces.npy")[offsets.item(at) : offsets.item(at + 1)].tolist()
        if not dataset.stores.objective.packs:
            ((record, start, _),) = plan
            return Row.of(dataset.sequence(record, dataset.sequence_at(record, start)[0]), start)
        if self._has_images and any(len(dataset.media_entries.entry(piece[0])) for piece in plan):
            ids, labels, media = self._with_media(plan)
        else:
            (ids, labels), media = dataset.stretches(plan), []
        filled = 0
        for _, start, stop in plan:
            if start < stop:
                labels[filled] = IGNORE
                filled += stop - start
        return Row(ids, labels, media, Pieces(plan, dataset.stores), SPLITS[shard])

    def _with_media(self, plan: list[list[int]]) -> tuple[Array, Array, list[Medium]]:
        dataset, parts, media, filled = self.dataset, [], [], 0
        for record, start, stop in plan:
            if len(dataset.media_entries.entry(record)):
                number, first = dataset.sequence_at(record, start)
                example, start, stop = dataset.sequence(record, number), start - first, stop - first
                parts.append((example.input_ids[start:stop], example.labels[start:stop]))
                media += [one.moved(filled - start) for one in example.media if start <= one.start < stop]
            else:
                parts.append(dataset.stretch(record, start, stop))
            filled += stop - start
        ids, labels = (np.concatenate(arrays, dtype=np.int64) for arrays in zip(*parts, strict=True))
        return ids, labels, media


class WholeRecords(Sequence[Example]):
    """The examples that have rows, in the rows' order, for an objective whose examples are batched whole."""

    def __init__(self, dataset: Examples) -> None:
        self.dataset = dataset
        self.records, self.numbers = dataset.expanded(records_with_rows(dataset))

    def members(self, index: int) -> Sequence[int]:
        """An example's sequences, among those of its record."""
        dataset, record = self.dataset, self.records[index : index + 1]
        count = len(dataset.sequence_sizes.entry(record[0]))
        return dataset.stores.objective.members(
            count, int(dataset.counts(record)[0]), int(self.numbers[index])
        )

    def plan(self) -> Ragged:
        """As `Rows.plan`, with one piece each, which counts the record's examples in place of its tokens."""
        pieces = np.column_stack([self.records, self.numbers, self.numbers + 1])
        return Ragged(pieces, np.arange(len(pieces) + 1))

    def extents(self, records: Array) -> Array:
        return self.dataset.counts(records)

    def sizes(self, index: int) -> Array:
        """int64 (n, 3): the tokens, the images and the hash of each of an example's sequences."""
        sizes = self.dataset.sequence_sizes.entry(self.records[index])
        return sizes[self.members(index)] if self.dataset.stores.has_several else sizes

    def __len__(self) -> int:
        return len(self.records)

    @overload
    def __getitem__(self, index: int) -> Example: ...
    @overload
    def __getitem__(self, index: slice) -> list[Example]: ...
    def __getitem__(self, index: int | slice) -> Example | list[Example]:
        return self.dataset.pick(self.records, self.numbers, index)


def rows_of(dataset: Examples) -> Rows | WholeRecords:
    """What a loader makes its batches of."""
    return Rows(dataset) if dataset.stores.objective.packs else WholeRecords(dataset)


def records_with_rows(dataset: Examples) -> Array:
    """int64: the records in the order of their first rows, with the repeats of a recipe."""
    shards = (at for at, split in enumerate(SPLITS) if dataset.split in (None, split))
    plans = (dataset.pack.ragged(shard, "pieces").values for shard in shards)
    records = np.concatenate([pieces[pieces[:, 1] == 0, 0] for pieces in plans])
    return records[(dataset.span.start <= records) & (records < dataset.span.stop)]


def row_lengths(pieces: Ragged) -> Array:
    """int64 (rows,), from a plan's pieces (P, 3) and their offsets."""
    return np.diff(offsets_of(pieces.values[:, 2] - pieces.values[:, 1])[pieces.offsets])


def plan_rows(settings: RowSettings, lengths: Array, spans: Ragged | None = None) -> Plan:
    """`packing.plan` by these settings. `spans` is None where no example has an image."""
    spans = spans or Ragged(np.empty((0, 2), np.int64), np.broadcast_to(np.int64(0), len(lengths) + 1))
    options = {name: getattr(settings, name) for name in ("strategy", "max_len", "max_images", "overflow")}
    return plan(lengths, spans, **options)
