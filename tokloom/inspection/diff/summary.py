"""What `tokloom diff` reports. `--json` prints these structs as they are."""

from collections import Counter
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct
from msgspec.structs import asdict

from tokloom.dataset.examples import Dataset
from tokloom.inspection.diff.changes import ASPECTS, Changes
from tokloom.inspection.diff.excerpts import Pair, opening, side_by_side
from tokloom.inspection.diff.matching import UNMATCHED
from tokloom.inspection.diff.sides import Side, Values
from tokloom.store.arrays import Array
from tokloom.store.record import SPLITS


class Name(Struct):
    name: str
    commit: str | None


class Difference(Struct):
    a: Any
    b: Any


class Position(Struct):
    """Where a record is on one side."""

    origin: dict[str, Any]
    split: str
    example: int  # its number for `tokloom show --example`


class Listed(Struct):
    """One record. `a` or `b` is None on the side that has no such example."""

    a: Position | None
    b: Position | None
    text: str
    dropped: str | None = None  # why `pack` left it out of the side that lacks it, if it did
    differs: list[str] = []
    excerpts: dict[str, Pair] = {}


class Summary(Struct):
    a: Name
    b: Name
    settings: dict[str, Difference]
    versions: dict[str, Difference]  # of the tokenizer's files and of the libraries
    totals: dict[str, Difference]
    added: int
    removed: int
    changed: int
    moved: int
    unchanged: int
    differs: dict[str, int]  # the changed records, by what differs in them
    moves: dict[str, int]  # the moved ones, by their two splits
    records: dict[str, list[Listed]]  # the first added, removed, changed and moved ones


def summarise(a: Side, b: Side, changes: Changes, limit: int | None) -> Summary:
    """`limit` is the number of records to list of each kind; None lists all."""
    old, new = a.dataset, b.dataset
    splits = zip(
        old.splits[changes.moved[:, 0]].tolist(), new.splits[changes.moved[:, 1]].tolist(), strict=True
    )
    moves = {
        f"{SPLITS[start]} to {SPLITS[end]}": count for (start, end), count in sorted(Counter(splits).items())
    }
    changed = zip(changes.changed[:limit].tolist(), changes.aspects, strict=False)
    return Summary(
        a=Name(a.name, a.commit),
        b=Name(b.name, b.commit),
        settings=_differences(a.settings, b.settings),
        versions=_differences(_versions(old), _versions(new)),
        totals=_differences(_totals(old), _totals(new)),
        added=len(changes.added),
        removed=len(changes.removed),
        changed=len(changes.changed),
        moved=len(changes.moved),
        unchanged=changes.unchanged,
        differs=dict(zip(ASPECTS, changes.aspects.sum(axis=0).tolist(), strict=True)),
        moves=moves,
        records={
            "added": [
                Listed(None, _position(new, record), opening(new, record), reason)
                for record, reason in _with_reasons(old, changes.added[:limit, ::-1])
            ],
            "removed": [
                Listed(_position(old, record), None, opening(old, record), reason)
                for record, reason in _with_reasons(new, changes.removed[:limit])
            ],
            "changed": [_changed(old, new, pair, aspects) for pair, aspects in changed],
            "moved": [_in_both(old, new, pair) for pair in changes.moved[:limit].tolist()],
        },
    )


def _differences(a: Values, b: Values) -> dict[str, Difference]:
    return {key: Difference(a[key], b[key]) for key in a if key in b and a[key] != b[key]}


def _versions(dataset: Dataset) -> Values:
    stores = dataset.stores
    return (
        {"tokenizer": stores.tokenizer.sha256[:12]}
        | stores.tokens.meta.versions
        | stores.encoded.meta.versions
    )


def _totals(dataset: Dataset) -> Values:
    packed = dataset.pack.meta
    if dataset.is_one_pass:
        records = dataset.pack.manifest.meta["records"]
    else:
        records = asdict(dataset.stores.sample.meta.records)
        records["dropped"] = sum(reason.count for reason in packed.dropped)
    totals = {f"records {fate.replace('_', ' ')}": count for fate, count in records.items()}
    for name, split in packed.splits.items():
        totals |= {f"{name} rows": split.rows, f"{name} tokens": split.tokens}
    return totals


def _position(dataset: Dataset, record: int) -> Position:
    number = int(np.searchsorted(dataset.records, record))
    return Position(dataset.stores.origin(record)._asdict(), SPLITS[dataset.splits[record]], number)


def _with_reasons(other: Dataset, pairs: Array) -> list[tuple[int, str | None]]:
    """The first record of each pair, and why `other` dropped the second, if there is one."""
    reasons: dict[int, str] = {}
    if wanted := set(pairs[:, 1].tolist()) - {UNMATCHED}:
        dropped = np.flatnonzero(~other.pack_array("fits")).tolist()
        with other.pack.open("dropped.jsonl") as file:
            lines = zip(dropped, file, strict=True)
            reasons = {at: msgspec.json.decode(line)["reason"] for at, line in lines if at in wanted}
    return [(record, reasons.get(partner)) for record, partner in pairs.tolist()]


def _in_both(old: Dataset, new: Dataset, pair: list[int]) -> Listed:
    return Listed(_position(old, pair[0]), _position(new, pair[1]), opening(new, pair[1]))


def _changed(old: Dataset, new: Dataset, pair: list[int], aspects: Array) -> Listed:
    listed = _in_both(old, new, pair)
    listed.differs = [name for name, differs in zip(ASPECTS, aspects, strict=True) if differs]
    listed.excerpts = side_by_side((old, pair[0]), (new, pair[1]), listed.differs)
    return listed
