"""Which rows each rank takes at each step. The order belongs to the epoch, not to the ranks or workers."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

import numpy as np

from tokloom.store.arrays import Array, scramble

FILLER = -1  # stands for a row with nothing to learn


@dataclass
class Schedule:
    rows: int
    batch_size: int
    rank: int
    world_size: int
    shuffle: bool
    seed: int
    drop_last: bool
    epoch: int = 0
    done: int = 0  # rows of this epoch that all ranks together have been given
    resumed: tuple[int, int] = (0, 0)  # a loaded epoch and `done`, until that epoch ends

    @property
    def step_rows(self) -> int:
        return self.batch_size * self.world_size

    def __len__(self) -> int:
        """The steps of a whole epoch; the same on every rank."""
        return self._steps(self.rows)

    def _steps(self, rows: int) -> int:
        return rows // self.step_rows if self.drop_last else -(-rows // self.step_rows)

    @property
    def steps_left(self) -> int:
        return self._steps(self.rows - self.done)

    def __iter__(self) -> Iterator[list[int]]:
        """This rank's batches from the present position on, however far ahead of it they are read."""
        return (batches[self.rank] for batches in self.steps())

    def steps(self) -> Iterator[list[list[int]]]:
        """For each step to come, every rank's batch."""
        shares = (np.array_split(step, self.world_size) for step in self._steps_to_come())
        return ([batch.tolist() or [FILLER] for batch in batches] for batches in shares)

    def _order(self, count: int) -> Array:
        order = np.arange(count)
        return np.argsort(scramble(scramble(order, self.seed), self.epoch)) if self.shuffle else order

    def _steps_to_come(self) -> Iterator[Array]:
        """The rows of each step, for all ranks together."""
        steps = self._order(self.rows)[self.done :][: self.steps_left * self.step_rows]
        return (steps[start : start + self.step_rows] for start in range(0, len(steps), self.step_rows))

    def _after_step(self) -> int:
        return min(self.rows, self.done + self.step_rows)

    def advance(self) -> None:
        self.done = self._after_step()
        if not self.steps_left:
            self.resumed = (0, 0)

    def rewind(self) -> None:
        """To where the epoch began. A loop that names epochs from before a resumed one finds them done."""
        first, done = self.resumed
        self.done = self.rows if self.epoch < first else done if self.epoch == first else 0

    def set_epoch(self, epoch: int) -> None:
        if epoch != self.epoch:
            self.epoch = epoch
            self.rewind()


class AllRanks:
    """A schedule's batches for every rank in turn, from which Accelerate deals each process its own.

    It has no `batch_size`, or Accelerate would fill a short batch up with rows from the epoch's start.
    """

    def __init__(self, schedule: Schedule) -> None:
        self.sampler, self.drop_last = schedule, schedule.drop_last  # Accelerate calls `sampler.set_epoch`

    def __len__(self) -> int:
        return len(self.sampler) * self.sampler.world_size

    def __iter__(self) -> Iterator[list[int]]:
        return chain.from_iterable(self.sampler.steps())
