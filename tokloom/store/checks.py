"""The small checks that `tokloom verify` is made of. Each fault starts with a file's path."""

from collections.abc import Iterator
from typing import Any

from tokloom.store.arrays import Array
from tokloom.store.store import Store

Faults = Iterator[str]


def check_count(path: str, what: str, counted: int, stated: int) -> Faults:
    if counted != stated:
        yield f"{path}: {counted:,} {what} where there should be {stated:,}"


def check_ids(path: str, ids: Array, size: int) -> Faults:
    if ids.size and not 0 <= ids.min() <= ids.max() < size:
        yield f"{path}: id {ids[(ids < 0) | (ids >= size)].flat[0]} is outside 0 to {size - 1}"


def check_budget(path: str, counts: Array, what: str, key: str, limit: int | None) -> Faults:
    if limit is not None and counts.max(initial=0) > limit:
        yield f"{path}: {counts.max():,} {what}, more than {key} ({limit:,})"


def check_lines(store: Store[Any], name: str, stated: int) -> Faults:
    with store.open(name) as file:
        yield from check_count(f"{store.folder}/{name}", "lines", sum(1 for _ in file), stated)
