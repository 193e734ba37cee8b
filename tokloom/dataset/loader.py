"""A PyTorch DataLoader of batches that go straight into `model(**batch)`."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import asdict

from tokloom.core.errors import UserError, missing_extra
from tokloom.dataset.batches import Batch, Collator
from tokloom.dataset.examples import IGNORE, Example
from tokloom.dataset.roles import Filler, RoleCollator
from tokloom.dataset.rows import FillerRow, Row, Rows, WholeRecords
from tokloom.dataset.sampler import FILLER, AllRanks, DistinctSchedule, Schedule
from tokloom.dataset.seen import Seen, save_seen
from tokloom.dataset.steps import History, Pass, State

try:
    import torch

    from tokloom.dataset.worker_transfer import Sender
except ImportError as error:
    raise missing_extra("torch", "torch") from error


class RowDataset(torch.utils.data.Dataset[Row | Example]):
    """Rows or whole records as a map-style data set, for this loader or the transformers `Trainer`."""

    def __init__(self, rows: Rows | WholeRecords) -> None:
        self.rows = rows
        for store in rows.dataset.stores.by_name().values():
            store.expect_random_reads()

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Row | Example:
        return self.rows[index]

    def __getitems__(self, indices: Sequence[int]) -> list[Row | Example]:
        if list(indices) == [FILLER]:
            if isinstance(row := self.rows[0], Example):
                return [Filler(**vars(row))]
            return [FillerRow(**vars(replace(row, labels=np.full_like(row.labels, IGNORE))))]
        return [self.rows[index] for index in indices]


class Loader(torch.utils.data.DataLoader[Row | Example]):
    """Each pass is one epoch, or what a loaded state left of it. After a whole pass comes the next epoch."""

    def __init__(
        self, rows: Rows | WholeRecords, schedule: Schedule, collator: Collator | RoleCollator, **options: Any
    ) -> None:
        if not options.get("in_order", True):
            raise UserError("in_order: batches out of order could not be resumed; leave it true")
        if schedule.batch_size < 1 or not 0 <= schedule.rank < schedule.world_size:
            raise UserError("batch_size must be at least 1, and rank from 0 to world_size - 1")
        if isinstance(collator, Collator) and isinstance(rows, Rows) and collator.isolation == "mask":
            collator.check_mask(min(schedule.batch_size, len(rows)), collator.width or rows.longest())
        # Accelerate's `prepare` takes this loader's parts, and gives each rank its share of the sampler.
        super().__init__(RowDataset(rows), batch_sampler=AllRanks(schedule), collate_fn=collator, **options)
        self._own = torch.utils.data.DataLoader(self.dataset, batch_sampler=schedule, **options)
        self.rows, self.schedule = rows, schedule
        self.vocabulary = rows.dataset.vocabulary
        self._passes: list[Pass] = []
        self._peeked: list[Pass] | None = None  # the passes before a loop that has given only one batch
        self._step: int | None = 0  # of the next batch
        self._identity = {
            "data": rows.dataset.pack.digest,
            "split": rows.dataset.split,
            **({} if rows.dataset.source is None else {"source": rows.dataset.source}),
            "seed": schedule.seed,
            "shuffle": schedule.shuffle,
        }
        if isinstance(schedule, DistinctSchedule):  # whose order depends on the size of a step
            self._identity |= {"step_rows": schedule.step_rows, "drop_last": schedule.drop_last}

    def __len__(self) -> int:
        return len(self.schedule)

    def __iter__(self) -> Iterator[Batch]:  # type: ignore[override]
        self.schedule.rewind()
        if self._peeked is not None:
            self._passes, self._peeked, self._step = self._peeked, None, self._step and self._step - 1
        schedule, batches = self.schedule, self._batches()
        try:
            for number, batch in enumerate(batches):
                self._advance(is_first=not number)
                # Before the last batch is handed over, so that a state saved with it starts the next epoch.
                if last := not schedule.steps_left:
                    self.set_epoch(schedule.epoch + 1)
                yield batch
                if last:
                    return
            self.set_epoch(schedule.epoch + 1)
        except Exception:
            # The traceback would keep the workers alive until a collection, which then waits for each.
            if not self.persistent_workers and hasattr(batches, "_shutdown_workers"):
                batches._shutdown_workers()
            raise

    def _advance(self, is_first: bool) -> None:
        schedule, start = self.schedule, self.schedule.done
        self._peeked = list(self._passes) if is_first else None
        schedule.advance()
        self._passes[-1:] = Pass.of(schedule, schedule.epoch, start, schedule.done, 1).after(
            self._passes[-1:]
        )
        self._step = None if self._step is None else self._step + 1

    def _batches(self) -> Iterator[Batch]:
        """Only this loader's own workers send parcels: `collate_fn` is also called by trainers and users."""
        collate = self._own.collate_fn = self.collate_fn
        if self.num_workers and isinstance(collate, Collator):
            self._own.collate_fn = Sender(collate, self.rows.dataset.stores)
        return iter(self._own)

    @property
    def epoch(self) -> int:
        """The epoch of the next batch."""
        return self.schedule.epoch

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of another epoch, but for what a loaded state has done of it."""
        if epoch != self.epoch:
            self._peeked = None
        self.schedule.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch that was handed over; plain JSON, and the same on all ranks."""
        schedule = self.schedule
        shape = {name: getattr(schedule, name) for name in ("batch_size", "world_size", "drop_last")}
        position = {"epoch": schedule.epoch, "row": schedule.done, "step": self._step}
        return self._identity | position | shape | {"passes": list(map(asdict, self._passes))}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume at the exact next row, with any batch size and any number of workers or ranks."""
        for key, current in ({"source": None} | self._identity).items():
            if state.get(key) != current:
                raise UserError(
                    f"this state was saved with another {key} ({state.get(key)!r}, not {current!r}); "
                    "make the loader as it was then, or start without the state"
                )
        self.schedule.epoch, self.schedule.done = self.schedule.resumed = state["epoch"], state["row"]
        self._step, self._peeked = state.get("step"), None
        self._passes = [Pass(**one) for one in state.get("passes", ())]
        if "passes" not in state:  # the first release kept only the position
            stops = [len(self.rows)] * state["epoch"] + [state["row"]]
            self._passes = [Pass.of(self.schedule, epoch, 0, stop, 0) for epoch, stop in enumerate(stops)]

    def save_seen(
        self, path: str | os.PathLike[str], *, in_part: bool = True, this_epoch: bool = False
    ) -> Seen:
        """Write the records that all ranks together have been given so far, for `filter.exclude`.

        A record of which only some rows were given counts as seen, unless `in_part` is false. `this_epoch`
        leaves out what only earlier epochs gave.
        """
        if (split := self.rows.dataset.split) in ("val", "test"):
            raise UserError(
                f"save_seen: {split} is held out, and not trained on; call it on the training loader"
            )
        if self.schedule.is_lent:
            raise UserError(
                "save_seen: Accelerate has dealt this loader's batches, so it does not know which were used; "
                "loop over the loader itself, which divides the rows among the ranks"
            )
        history = History(self.rows, msgspec.convert(self.state_dict(), State))
        return save_seen(history, os.fspath(path), in_part, self.epoch if this_epoch else None)


def distributed_rank() -> tuple[int, int]:
    """This process's rank, and the number of ranks."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
