"""Rows of ids for TRL's `SFTTrainer`, which must neither cut them nor let their examples see each other."""

import re
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import datasets
import pyarrow.compute as pc

from tokloom.core.errors import UserError

LEAST_TRL = (1, 20)  # earlier ones read `seq_lengths` only under `padding_free`


def check_trl() -> None:
    version = import_module("trl").__version__ if find_spec("trl") else None
    if version and tuple(map(int, re.findall(r"\d+", version)[:2])) < LEAST_TRL:
        least = ".".join(map(str, LEAST_TRL))
        raise UserError(
            f"to_datasets: TRL {version} ignores seq_lengths, so packed examples would see each other; "
            f'pip install "trl>={least}", or set pack.strategy: pad, or use tokloom.loader'
        )


class FinishedRows(datasets.Dataset):  # type: ignore[misc]
    """By default the trainer cuts every row at 1,024 tokens, and leaves its `seq_lengths` as they were."""

    @classmethod
    def of(cls, rows: Any) -> Any:
        rows.__class__ = cls
        return rows

    def map(self, function: Any = None, *args: Any, **options: Any) -> Any:
        mapped = super().map(function, *args, **options)
        if getattr(function, "__module__", "").startswith("trl.") and _lengths(mapped) != _lengths(self):
            raise UserError(
                f"to_datasets: the trainer would cut or repack these rows of up to {max(_lengths(self)):,} "
                "tokens; give its SFTConfig max_length=None, and leave packing off"
            )
        return self.of(mapped)

    def select(self, *args: Any, **options: Any) -> Any:
        """`shuffle`, `take` and `train_test_split` go through this."""
        return self.of(super().select(*args, **options))

    def filter(self, *args: Any, **options: Any) -> Any:
        return self.of(super().filter(*args, **options))


def _lengths(rows: Any) -> list[int]:
    batches = rows.with_format("arrow", columns=["input_ids"]).iter(1000)
    return [length for batch in batches for length in pc.list_value_length(batch["input_ids"]).to_pylist()]
