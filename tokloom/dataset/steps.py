"""From a training step to its rows, and back. A loader's state lists its passes, and these are replayed."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from tokloom.core.errors import UserError
from tokloom.dataset.rows import Rows, WholeRecords
from tokloom.dataset.sampler import DistinctSchedule, Schedule
from tokloom.store.arrays import Array, Ragged


class Pass(Struct, frozen=True):
    """Steps of one size that followed each other, and gave the rows `start:stop` of an epoch's order."""

    epoch: int
    start: int
    stop: int
    steps: int
    batch_size: int
    world_size: int
    drop_last: bool

    @classmethod
    def of(cls, shape: "Schedule | State", epoch: int, start: int, stop: int, steps: int) -> Self:
        return cls(epoch, start, stop, steps, shape.batch_size, shape.world_size, shape.drop_last)

    def after(self, earlier: list["Pass"]) -> list["Pass"]:
        """These passes and then itself, as one with the last if it goes on from there."""
        if (
            earlier
            and replace(last := earlier[-1], start=last.stop, stop=self.stop, steps=self.steps) == self
        ):
            return [*earlier[:-1], replace(last, stop=self.stop, steps=last.steps + self.steps)]
        return [*earlier, self]


class State(Struct, frozen=True):
    """`Loader.state_dict()`."""

    data: str  # the digest of the pack store
    split: str | None
    seed: int
    shuffle: bool
    epoch: int
    row: int
    source: str | None = None
    step: int | None = None  # that of the next batch; unknown in a run that began with the first release
    batch_size: int = 1
    world_size: int = 1
    drop_last: bool = False
    passes: list[Pass] = []


class Visit(NamedTuple):
    step: int
    rank: int
    epoch: int
    row: int  # in the loader's split


class Holders:
    """Which of a loader's rows hold a record."""

    def __init__(self, rows: Rows | WholeRecords) -> None:
        self.plan = rows.plan()
        self._order = np.argsort(self.plan.values[:, 0], kind="stable")
        self._records = self.plan.values[self._order, 0]

    def of(self, record: int, start: int = 0, stop: int = 2**62) -> list[int]:
        """Those with any of `start:stop`, as the plan counts."""
        own = self._order[slice(*self._records.searchsorted([record, record + 1]))]
        own = own[(self.plan.values[own, 1] < stop) & (start < self.plan.values[own, 2])]
        return sorted(set((self.plan.offsets.searchsorted(own, "right") - 1).tolist()))


class History:
    """What the loaders that led to a state gave, on all ranks."""

    def __init__(self, rows: Rows | WholeRecords, state: State) -> None:
        self.rows, self.state = rows, state

    @cached_property
    def holders(self) -> Holders:
        return Holders(self.rows)

    def _to_come(self, own: Pass) -> Ragged:
        """The rows of each step, from its start to the epoch's end."""
        rows, state = self.rows, self.state
        schedule = Schedule(
            len(rows),
            own.batch_size,
            0,
            own.world_size,
            state.shuffle,
            state.seed,
            own.drop_last,
            own.epoch,
            own.start,
        )
        if isinstance(rows, WholeRecords) and rows.dataset.stores.objective.embeds:
            schedule = DistinctSchedule(schedule, rows.sizes)
        return schedule.steps_to_come()

    def given(self, epoch: int | None = None) -> Array:
        """int64, rising: the rows that were given in this epoch, or in any."""
        is_given = np.zeros(len(self.rows), bool)
        for own in self.state.passes:
            if epoch in (None, own.epoch):
                is_given[self._to_come(own).values[: own.stop - own.start]] = True
        return np.flatnonzero(is_given)

    def step(self, number: int) -> list[Visit]:
        """Past the state, it is what the same loaders give in the rest of that epoch."""
        state, first = self.state, 0
        for own in state.passes:
            if number < first + own.steps:
                steps = self._to_come(own)
                break
            first += own.steps
        else:
            steps = self._to_come(own := Pass.of(state, state.epoch, state.row, state.row, 0))
            if number >= (end := first + len(steps.offsets) - 1):
                raise UserError(
                    f"step {number:,}: the state was saved after {first:,} steps, and its epoch ends with "
                    f"step {end - 1:,}; give a later state"
                )
        shares = np.array_split(steps.entry(number - first), own.world_size)
        return [
            Visit(number, rank, own.epoch, row) for rank, rows in enumerate(shares) for row in rows.tolist()
        ]

    @cached_property
    def _replayed(self) -> list[tuple[Array, Array, Array]]:
        """For each pass: its rows, the order that sorts them, and where its steps start."""
        steps = ((self._to_come(own), own.stop - own.start) for own in self.state.passes)
        return [(rows[:count], np.argsort(rows[:count]), edges) for (rows, edges), count in steps]

    def visits(self, record: int, start: int = 0, stop: int = 2**62) -> list[Visit]:
        """When any of `start:stop` of a record was given, up to the state."""
        return sorted(visit for row in self.holders.of(record, start, stop) for visit in self._of_row(row))

    def _of_row(self, row: int) -> Iterator[Visit]:
        first = 0
        for own, (rows, order, edges) in zip(self.state.passes, self._replayed, strict=True):
            if (at := rows.searchsorted(row, sorter=order)) < len(rows) and rows[place := order[at]] == row:
                step = int(edges.searchsorted(place, "right")) - 1
                # As `np.array_split` deals them: the first ranks have one more.
                size, longer = divmod(int(edges[step + 1] - edges[step]), own.world_size)
                inside = int(place - edges[step])
                rank = inside // (size + 1) if inside < longer * (size + 1) else (inside - longer) // size
                yield Visit(first + step, rank, own.epoch, row)
            first += own.steps
