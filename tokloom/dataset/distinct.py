"""The steps of contrastive training, in which every other record's passage counts as a negative.

So no step holds an anchor or a positive twice, nor one that another record has as a negative. The records of
a step also have the same roles, with images in the same ones, since a model takes texts and images apart.
"""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from tokloom.dataset.schedule import Schedule
from tokloom.store.arrays import Array, Ragged


class DistinctSchedule(Schedule):
    """Each epoch is planned whole when it starts, in time and memory linear in its sequences."""

    def __init__(self, plain: Schedule, sizes: Ragged) -> None:
        """`sizes` is `Dataset.sequence_sizes`, with an entry for each of the schedule's rows."""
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

    @property
    def steps_left(self) -> int:
        return max(len(self) - int(self._plan.offsets.searchsorted(self.done)), 0)

    def _steps_to_come(self) -> Iterator[Array]:
        return map(self._plan.entry, range(len(self) - self.steps_left, len(self)))

    def _after_step(self) -> int:
        return int(self._plan.offsets[len(self) - self.steps_left + 1])


def distinct_steps(sizes: Ragged, order: Array, size: int) -> list[list[int]]:
    """The records of `order` in steps of at most `size`."""
    by_shape: dict[bytes, list[int]] = defaultdict(list)
    for record in order.tolist():
        by_shape[(sizes.entry(record)[:, 1] > 0).tobytes()].append(record)
    return [step for records in by_shape.values() for step in _of_one_shape(sizes, records, size)]


def _of_one_shape(sizes: Ragged, records: list[int], size: int) -> list[list[int]]:
    """A record goes to the first step with room after the last one that it would clash with."""
    steps: list[list[int]] = []
    onward: list[int] = []  # from each step to itself or, once it is full, to a later one
    # By hash: the step after the last that holds it as an anchor or a positive, and that holds it at all.
    after_pair, after_any = dict[int, int](), dict[int, int]()
    for record in records:
        hashes = sizes.entry(record)[:, 2].tolist()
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
