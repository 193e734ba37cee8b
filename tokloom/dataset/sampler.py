"""Which rows each rank takes at each step. The order belongs to the epoch, not to the ranks or workers.

In contrastive training every other record's passage counts as a negative. So no step holds an anchor or a
positive twice, nor one that another record has as a negative. The records of a step also have the same roles,
with images in the same ones, since a model takes texts and images apart.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain, pairwise

import numpy as np

from tokloom.core.errors import UserError
from tokloom.core.terminal import log
from tokloom.store.arrays import Array, Ragged, scramble

FILLER = -1  # stands for a row with nothing to learn
Sizes = Callable[[int], Array]  # as `WholeRecords.sizes`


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
    is_lent: bool = False  # Accelerate has taken batches from it, which `done` knows nothing of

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
        steps = self.steps_to_come()
        return (self._dealt(steps.entry(at).tolist()) for at in range(len(steps.offsets) - 1))

    def _dealt(self, rows: list[int]) -> list[list[int]]:
        """The first ranks get a row more where they do not divide evenly."""
        size, more = divmod(len(rows), self.world_size)
        edges = [rank * size + min(rank, more) for rank in range(self.world_size + 1)]
        return [rows[start:stop] or [FILLER] for start, stop in pairwise(edges)]

    def _order(self, count: int) -> Array:
        order = np.arange(count)
        return np.argsort(scramble(scramble(order, self.seed), self.epoch)) if self.shuffle else order

    def steps_to_come(self) -> Ragged:
        """The rows of each step, for all ranks together."""
        rows = self._order(self.rows)[self.done :][: self.steps_left * self.step_rows]
        return Ragged(rows, np.append(np.arange(0, len(rows), self.step_rows), len(rows)))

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
        self.sampler.is_lent = True
        return chain.from_iterable(self.sampler.steps())


class DistinctSchedule(Schedule):
    """Each epoch is planned whole when it starts, in time and memory linear in its sequences."""

    def __init__(self, plain: Schedule, sizes: Sizes) -> None:
        super().__init__(**vars(plain))
        self._sizes = sizes
        self._planned: tuple[int, Ragged] | None = None  # an epoch, and its steps

    @property
    def _plan(self) -> Ragged:
        if self._planned is None or self._planned[0] != self.epoch:
            steps = distinct_steps(self._sizes, self._order(self.rows), self.step_rows)
            steps = [step for step in steps if len(step) == self.step_rows or not self.drop_last]
            # The small steps are the last to be begun, and would otherwise end every epoch.
            self._planned = self.epoch, Ragged.of(steps, np.int64).take(self._order(len(steps)))
        return self._planned[1]

    def __len__(self) -> int:
        """The steps of the present epoch. Another epoch may have a few more or fewer."""
        return len(self._plan.offsets) - 1

    def check_negatives(self) -> None:
        """Say so if no step would hold a second example."""
        if self._plan.lengths.max(initial=0) > 1:
            return
        if self.step_rows == 1:
            why, fix = "batch_size is 1", "raise batch_size"
        elif not len(self):
            why, fix = "no step is full", "lower batch_size, or leave drop_last out"
        else:
            why = "no two examples can share one: they have the same anchor or positive, or other roles"
            fix = "add other examples"
        problem = f"no step would have in-batch negatives, since {why}"
        lacks_own = all(len(self._sizes(row)) == 2 for row in range(self.rows))
        if not len(self) or (lacks_own and self.rows > 1):  # one example can only be a trial
            raise UserError(f"{problem}, so nothing would be learnt; {fix}")
        log.warning(f"{problem}, so only each example's own negatives count; {fix}")

    @property
    def steps_left(self) -> int:
        return max(len(self) - int(self._plan.offsets.searchsorted(self.done)), 0)

    def steps_to_come(self) -> Ragged:
        return self._plan.take(np.arange(len(self) - self.steps_left, len(self)))

    def _after_step(self) -> int:
        return int(self._plan.offsets[len(self) - self.steps_left + 1])


def distinct_steps(sizes: Sizes, order: Array, size: int) -> list[list[int]]:
    """The records of `order` in steps of at most `size`."""
    by_shape: dict[bytes, list[int]] = defaultdict(list)
    for record in order.tolist():
        by_shape[(sizes(record)[:, 1] > 0).tobytes()].append(record)
    return [step for records in by_shape.values() for step in _of_one_shape(sizes, records, size)]


def _of_one_shape(sizes: Sizes, records: list[int], size: int) -> list[list[int]]:
    """A record goes to the first step with room after the last one that it would clash with."""
    steps: list[list[int]] = []
    onward: list[int] = []  # from each step to itself or, once it is full, to a later one
    # By hash: the step after the last that holds it as an anchor or a positive, and that holds it at all.
    after_pair, after_any = dict[int, int](), dict[int, int]()
    for record in records:
        hashes = sizes(record)[:, 2].tolist()
        pair, negatives = hashes[:2], hashes[2:]
        at = max([after_any.get(key, 0) for key in pair] + [after_pair.get(key, 0) for key in negatives])
        full = []
        while at < len(steps) and onward[at] != at:
            full.append(at)
            at = onward[at]
        for skipped in full:
            onward[skipped] = at
        if at == len(steps):
            steps.append([])
            onward.append(at)
        steps[at].append(record)
        onward[at] += len(steps[at]) == size
        after_pair.update(dict.fromkeys(pair, at + 1))
        after_any.update({key: max(after_any.get(key, 0), at + 1) for key in hashes})
    return steps
