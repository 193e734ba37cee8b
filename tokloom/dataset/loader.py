"""A PyTorch DataLoader of batches that go straight into `model(**batch)`."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from typing import Any, Literal, get_args

import numpy as np

from tokloom.core.errors import UserError, missing_extra, nearest
from tokloom.dataset.batches import Batch, Collator, Isolation
from tokloom.dataset.examples import IGNORE, load
from tokloom.dataset.rows import Row, Rows, row_lengths
from tokloom.dataset.schedule import FILLER, Schedule

try:
    import torch
except ImportError as error:
    raise missing_extra("torch", "torch") from error


class RowDataset(torch.utils.data.Dataset[Row]):
    """The rows as a map-style data set, for this loader or the transformers `Trainer`."""

    def __init__(self, rows: Rows) -> None:
        self.rows = rows

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Row:
        return self.rows[index]

    def __getitems__(self, indices: Sequence[int]) -> list[Row]:
        if list(indices) == [FILLER]:
            row = self.rows[0]
            return [replace(row, labels=np.full_like(row.labels, IGNORE))]
        return [self.rows[index] for index in indices]


class Loader(torch.utils.data.DataLoader[Row]):
    """Each pass is one epoch, or what a loaded state left of it. After a whole pass comes the next epoch."""

    def __init__(self, rows: Rows, schedule: Schedule, collator: Collator, **options: Any) -> None:
        super().__init__(RowDataset(rows), batch_sampler=schedule, collate_fn=collator, **options)
        self.schedule = schedule
        self.vocabulary = rows.dataset.vocabulary
        self._identity = {
            "data": rows.dataset.pack.digest,
            "split": rows.dataset.split,
            "seed": schedule.seed,
            "shuffle": schedule.shuffle,
        }

    def __iter__(self) -> Iterator[Batch]:  # type: ignore[override]
        self.schedule.rewind()
        schedule, batches = self.schedule, super().__iter__()
        try:
            for batch in batches:
                schedule.advance()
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

    @property
    def epoch(self) -> int:
        """The epoch of the next batch."""
        return self.schedule.epoch

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of another epoch, but for what a loaded state has done of it."""
        self.schedule.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch that was handed over; plain JSON, and the same on all ranks."""
        return {**self._identity, "epoch": self.schedule.epoch, "row": self.schedule.done}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume at the exact next row, with any batch size and any number of workers or ranks."""
        for key, own in self._identity.items():
            if state.get(key) != own:
                raise UserError(
                    f"this state was saved with another {key} ({state.get(key)!r}, not {own!r}); "
                    "make the loader as it was then, or start afresh"
                )
        self.schedule.epoch, self.schedule.done = self.schedule.resumed = state["epoch"], state["row"]


def loader(
    folder: str | PathLike[str],
    split: str | None = "train",
    *,
    batch_size: int | None = None,
    shuffle: bool | None = None,
    seed: int | None = None,
    isolation: Isolation = "positions",
    padding_side: Literal["left", "right"] = "right",
    trim: bool = False,
    mrope: bool | None = None,
    mask_dtype: "torch.dtype | None" = None,
    rank: int | None = None,
    world_size: int | None = None,
    drop_last: bool = False,
    data: str | PathLike[str] | None = None,
    **options: Any,
) -> Loader:
    """Batches of int64 (B, L) input_ids, labels and position_ids, with the model's image inputs.

    `batch_size` and `seed` default to the pipeline's, and `shuffle` to true for the training split.
    `isolation` keeps a row's examples apart: by restarting positions, a 4D mask of `mask_dtype`, or
    FlashAttention's cumulative lengths. `trim` pads a batch only to its longest row. `mrope` gives
    Qwen-VL's positions (4, B, L), by default if the data was made for it. `rank` and `world_size` default to
    those of torch.distributed. Other options, such as num_workers and prefetch_factor, are the DataLoader's.
    """
    choices = {
        "isolation": (isolation, get_args(Isolation)),
        "padding_side": (padding_side, ("left", "right")),
    }
    for name, (given, allowed) in choices.items():
        if given not in allowed:
            raise UserError(f"{name}: there is no {given!r}; {nearest(given, allowed)}")
    if not options.get("in_order", True):
        raise UserError("in_order: batches out of order could not be resumed; leave it true")
    dataset = load(folder, split, data)
    rows, meta, encoding = Rows(dataset), dataset.pack.meta, dataset.stores.encoding
    if not rows:
        held = [name for name, figures in meta["splits"].items() if figures["rows"]]
        raise UserError(
            f"{folder}: no rows in split {split!r}; there are some in {', '.join(held) or 'none'}"
        )

    own_rank, own_size = _distributed()
    schedule = Schedule(
        rows=len(rows),
        batch_size=meta["batch_size"] if batch_size is None else batch_size,
        rank=own_rank if rank is None else rank,
        world_size=own_size if world_size is None else world_size,
        shuffle=split == "train" if shuffle is None else shuffle,
        seed=meta["seed"] if seed is None else seed,
        drop_last=drop_last,
    )
    if schedule.batch_size < 1 or not 0 <= schedule.rank < schedule.world_size:
        raise UserError("batch_size must be at least 1, and rank from 0 to world_size - 1")
    if mrope is None:
        template = dataset.stores.tokenizer.chat_template or ""
        mrope = encoding.layout == "qwen" if encoding else "<|image_pad|>" in template
    strategy, vocabulary = dataset.settings.strategy, dataset.vocabulary
    collator = Collator(
        pad_id=vocabulary.pad_id,
        image_token=vocabulary.image_token,
        encoding=encoding,
        width=None if trim or strategy == "pad" else dataset.settings.max_len,
        packed=strategy not in ("pad", "fixed"),
        padding_side=padding_side,
        isolation=isolation,
        mrope=mrope,
        mask_dtype=mask_dtype,
    )
    if isolation == "mask":
        longest = max(
            int(row_lengths(dataset.pack.ragged(at, "pieces")).max(initial=0)) for at in rows.shards
        )
        collator.check_mask(min(schedule.batch_size, len(rows)), collator.width or longest)
    return Loader(rows, schedule, collator, **options)


def _distributed() -> tuple[int, int]:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
