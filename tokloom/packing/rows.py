"""`tokloom.pack`: rows from bare lengths."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from numbers import Integral
from typing import overload

import numpy as np

from tokloom.core.errors import UserError, nearest, plural
from tokloom.packing.strategies import STRATEGIES, arrange
from tokloom.store.arrays import Array, offsets_of, ranges

LIMIT = 2**31 - 1  # as in the settings; it keeps every sum within int64


@dataclass(frozen=True, eq=False, repr=False)
class Rows(Sequence[list[int]]):
    """Rows of example indices. It reads like a list of lists, without a Python object for each index."""

    values: Array  # int64 (examples,): the rows end to end
    offsets: Array  # int64 (rows + 1,)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @overload
    def __getitem__(self, index: int) -> list[int]: ...
    @overload
    def __getitem__(self, index: slice) -> "Rows": ...
    def __getitem__(self, index: int | slice) -> "list[int] | Rows":
        starts, stops = self.offsets[:-1][index], self.offsets[1:][index]
        if isinstance(index, slice):
            return Rows(self.values[ranges(starts, stops - starts)], offsets_of(stops - starts))
        row: list[int] = self.values[starts:stops].tolist()
        return row

    def __iter__(self) -> Iterator[list[int]]:
        return (self.values[start:stop].tolist() for start, stop in pairwise(self.offsets.tolist()))

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Rows):
            return np.array_equal(self.offsets, other.offsets) and np.array_equal(self.values, other.values)
        return list(self) == other if isinstance(other, list) else NotImplemented

    def __repr__(self) -> str:
        shown = [_shortened(row[:8], len(row)) for row in self[:3]]
        return f"Rows({_shortened(shown, len(self))}, {plural(len(self), 'row')})"


def _shortened(first: Sequence[object], count: int) -> str:
    return f"[{', '.join(map(str, first))}{', ...' if count > len(first) else ''}]"


def pack(
    lengths: Iterable[int],
    max_len: int,
    strategy: str = "best",
    *,
    images: Iterable[int] | None = None,
    max_images: int | None = None,
) -> Rows:
    """Put every example into exactly one row of at most `max_len` tokens and `max_images` images.

    `lengths` and `images` give each example's tokens and images, as integers (N,). `strategy` is `best`,
    `binpack`, `balanced`, `greedy`, `pad` or `fixed`; `concat` cuts examples, which indices cannot express.
    """
    check_options(strategy, max_len, max_images)
    sizes = _counts("lengths", lengths, "max_len", max_len)
    if images is None and max_images is not None:
        raise UserError("max_images needs images, the number of images in each example")
    pictures = np.zeros_like(sizes) if images is None else _counts("images", images, "max_images", max_images)
    if len(pictures) != len(sizes):
        raise UserError(f"images has {len(pictures):,} entries and lengths {len(sizes):,}; give one for each")
    values, offsets = arrange(sizes, pictures, strategy, int(max_len), max_images and int(max_images))
    return Rows(values.astype(np.int64, copy=False), offsets)


def check_options(strategy: str, max_len: int, max_images: int | None) -> None:
    if strategy == "concat":
        raise UserError(
            "strategy concat cuts examples, and these rows hold whole ones; "
            "use greedy to keep their order, or pack.strategy: concat in the pipeline"
        )
    if not isinstance(strategy, str) or strategy not in STRATEGIES:
        raise UserError(f"unknown strategy {strategy!r}; {nearest(strategy, STRATEGIES)}")
    check_integer("max_len", max_len)
    if max_images is not None:
        check_integer("max_images", max_images)


def check_integer(name: str, value: object, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= LIMIT:
        raise UserError(f"{name} is {value!r}; give an integer from {least} to {LIMIT:,}")


def _counts(name: str, given: Iterable[int], budget_name: str, budget: int | None) -> Array:
    wanted = f"{name} must be a flat sequence of integers, one for each example"
    try:
        values = np.asarray(given if hasattr(given, "__array__") else list(given))
    except (TypeError, ValueError) as error:
        raise UserError(wanted) from error
    if values.shape == (0,):
        return values.astype(np.int64)
    if values.ndim != 1 or values.dtype.kind not in "iu":
        raise UserError(f"{wanted}, but is {values.dtype} of shape {values.shape}")
    if values.min() < 0:
        raise UserError(f"{name}[{values.argmin()}] is {values.min()}; a count cannot be negative")
    over = np.flatnonzero(values > (budget or LIMIT))
    if len(over):
        raise UserError(
            f"{name}[{over[0]}] is {values[over[0]]:,}, more than {budget_name} {budget or LIMIT:,} "
            f"({plural(len(over), 'such example')}); cut or leave out those, or raise {budget_name}"
        )
    return values.astype(np.int64, copy=False)
