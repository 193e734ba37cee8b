"""Train, val or test for each record, from arrays alone: by the source's word, or else by a hash.

Records are related through *links*: pairs of a record and a key, such as the hash of its prompt. Each record
draws a split by one key, and a group of related records is held out if any of them draws that. So new
records never move one back into train, as they would if a group drew by its least key.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from tokloom.core.errors import UserError
from tokloom.core.settings import SampleSettings
from tokloom.core.wording import plural
from tokloom.curation.groups import Groups
from tokloom.store.arrays import Array, scramble
from tokloom.store.record import TEST, TRAIN, VAL

LEAK = "repeats a held-out record"  # the reason in duplicates.jsonl


class Links(NamedTuple):
    records: Array = np.empty(0, np.int64)
    keys: Array = np.empty(0, np.uint64)

    @classmethod
    def join(cls, *parts: "Links") -> "Links":
        return cls(*map(np.concatenate, zip(cls(), *parts, strict=True)))

    def select(self, wanted: Array) -> "Links":
        return Links(self.records[wanted], self.keys[wanted])


def repeated_keys(parts: Callable[[], Iterator[Array]]) -> Array:
    """Rising: the uint64 keys that occur more than once in some arrays. It takes nine bytes for each key."""
    rising, filled = np.empty(sum(map(len, parts())), np.uint64), 0
    for keys in parts():
        rising[filled : filled + len(keys)] = keys
        filled += len(keys)
    rising.sort()
    return np.unique(rising[1:][rising[1:] == rising[:-1]])


def is_among(keys: Array, rising: Array) -> Array:
    if not len(rising):
        return np.zeros(len(keys), bool)
    found: Array = rising.take(rising.searchsorted(keys), mode="clip") == keys
    return found


def shared_links(parts: Callable[[], Iterator[Links]]) -> Links:
    """Those whose key another link has too, which are the only ones that relate records."""
    repeated = repeated_keys(lambda: (links.keys for links in parts()))
    return Links.join(*(links.select(is_among(links.keys, repeated)) for links in parts()))


def own_splits(given: Array) -> Array:
    """uint8 (N,): the split that the source gives each record, or train where it gives -1."""
    return np.where(given < 0, TRAIN, given).astype(np.uint8)


def has_shares(settings: SampleSettings) -> bool:
    return bool(settings.val_share or settings.test_share)


def keeps_own_splits(settings: SampleSettings) -> bool:
    return settings.own_splits == "keep" or not has_shares(settings)


def draw(keys: Array, settings: SampleSettings) -> Array:
    """uint8 (N,); train for the key 0. The shares take opposite ends, so neither moves the other."""
    position = (scramble(~keys, settings.split_seed) >> np.uint64(11)) / 2.0**53
    choices = [keys == 0, position < settings.val_share, position >= 1 - settings.test_share]
    return np.select(choices, [TRAIN, VAL, TEST], TRAIN).astype(np.uint8)


def draw_together(drawn: Array, links: Links, counts: Array, settings: SampleSettings) -> None:
    """Give each group one split in `drawn`. `counts` is true for the records that the shares are taken of.

    A group of more records than its share stays in train. So do all records, if every one was drawn.
    """
    records, members = np.unique(links.records, return_inverse=True)
    _, firsts, key_numbers = np.unique(links.keys, return_index=True, return_inverse=True)
    joined = Groups(len(records))
    joined.join(np.array([members, members[firsts][key_numbers]]))
    groups = joined.of_all()
    splits = np.zeros(len(records), np.uint8)
    np.maximum.at(splits, groups, drawn[records])
    sizes = np.bincount(groups, counts[records], len(records))
    room = np.array([0, settings.val_share, settings.test_share]) * np.count_nonzero(counts)
    splits[sizes > np.maximum(room[splits], 1)] = TRAIN
    drawn[records] = splits[groups]
    if not np.any(drawn == TRAIN, where=counts):
        drawn[:] = TRAIN


def find_leaks(links: Links, given: Array) -> tuple[Array, Array]:
    """The training records that share a key with a held-out one, rising, and such a record for each."""
    is_held = given[links.records] != TRAIN
    held = links.select(is_held)
    keys, firsts = np.unique(held.keys, return_index=True)
    leaking = links.select(~is_held & is_among(links.keys, keys))
    records, at = np.unique(leaking.records, return_index=True)
    return records, held.records[firsts[keys.searchsorted(leaking.keys[at])]]


def check_leaks(
    count: int, share: float, first: str, settings: SampleSettings, *, flags: bool = False
) -> None:
    """So many are more likely a fault in the splits, or a prompt that all records have."""
    if share <= settings.max_leaked:
        return
    drop, keep = "set sample.max_leaked: 1", "set sample.allow_leaks: true"
    if flags:
        drop, keep = "pass --max-leaked 1", "pass --allow-leaks (sample.allow_leaks)"
    raise UserError(
        f"{plural(count, 'training record')} ({share:.0%}) repeat the text, prompt, image or group of a "
        f"held-out one, as {first}; to leave them out, {drop}; to train on them, {keep}"
    )


def moved_warning(count: int, setting: str, fix: str) -> str:
    return f"{setting} moved {plural(count, 'record')} from the source's own val or test into train; {fix}"


def allowed_warning(count: int, setting: str) -> str:
    return f"{setting} keeps {plural(count, 'training record')} that repeat held-out ones"
