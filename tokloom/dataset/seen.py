"""`loader.save_seen`: the records that training has had so far."""

from collections.abc import Iterator
from typing import NamedTuple

import msgspec
import numpy as np

from tokloom.curation.seen import SEEN_KEY, content_keys, seen_line
from tokloom.dataset.examples import Examples
from tokloom.dataset.steps import History
from tokloom.files import storage
from tokloom.store.arrays import Array, offsets_of
from tokloom.store.ledger import origins_in
from tokloom.store.record import Origin
from tokloom.store.tables import take


class Seen(NamedTuple):
    records: int  # of this result, in the file
    in_part: int  # the records of which only a part was given, whether or not they are in the file


def save_seen(history: History, path: str, in_part: bool, epoch: int | None) -> Seen:
    dataset = history.rows.dataset
    pieces = history.rows.plan().take(history.given(epoch)).values
    records, which = np.unique(pieces[:, 0], return_inverse=True)
    extents = history.rows.extents(records)
    is_whole = _covered(pieces[:, 1:], which, extents) == extents
    listed = records if in_part else records[is_whole]
    # What was seen before this result began belongs to its first epoch.
    earlier = b"" if epoch else b"".join(_seen_earlier(dataset))
    storage.write_bytes(path, earlier, *_lines(dataset, listed))
    return Seen(len(listed), int(np.count_nonzero(~is_whole)))


def _covered(spans: Array, owners: Array, extents: Array) -> Array:
    """How much of each owner its spans cover. Those of a record that a recipe repeats can overlap."""
    placed = spans + offsets_of(extents)[owners, None]
    order = np.argsort(placed[:, 0])
    starts, stops = placed[order].T
    reached = np.append(0, np.maximum.accumulate(stops))[:-1]
    return np.bincount(owners[order], np.maximum(stops - np.maximum(starts, reached), 0), len(extents))


def _lines(dataset: Examples, records: Array) -> Iterator[bytes]:
    store = dataset.stores.records
    for shard, own in enumerate(np.split(records, records.searchsorted(store.starts[1:-1]))):
        if len(rows := own - store.starts[shard]):
            origins = origins_in(take(store.read(shard, "origins.arrow"), rows))
            keys = (
                [None] * len(rows)
                if dataset.is_one_pass
                else content_keys(take(store.read(shard, "records.arrow"), rows))
            )
            yield b"".join(map(seen_line, origins, keys))


def _seen_earlier(dataset: Examples) -> Iterator[bytes]:
    """Those that this result was made without, so that the new file can take the old one's place."""
    store = dataset.pack if dataset.is_one_pass else dataset.stores.sample
    if "filtered.jsonl" in store.manifest.files:
        with store.open("filtered.jsonl") as file:
            for line in map(msgspec.json.decode, file):
                if SEEN_KEY in line:
                    yield seen_line(Origin(*map(line.get, Origin._fields)), line[SEEN_KEY])
