"""Finds the keys that many texts have, in a bucket's memory however many there are.

Keys are uniform 64-bit hashes, so a bucket is a range of them. Copies of one text count once.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_128_hexdigest

from tokloom.runner.cache import Output, Result, Task
from tokloom.runner.runner import Runner
from tokloom.store.arrays import Array, Ragged, is_in_sorted, offsets_of, scramble

TEXTS, COMMON = "texts.npy", "common.npy"
KEY_BYTES = 32  # while a bucket is sorted
BUCKET_SHARE = 1 / 16  # of runtime.max_memory_gb


def counted_files(texts: Array, keys: Ragged) -> dict[str, Array]:
    """What `find_common` takes of a shard: a hash of each text, and that text's keys."""
    return {TEXTS: texts, **keys.files("own")}


def keys_in(result: Result) -> Ragged:
    return Ragged(result.read("own.npy"), result.read("own_offsets.npy"))


def distinct_keys(keys: Array, owners: Array) -> Array:
    """Each key once for each of its owners."""
    _, firsts = np.unique(keys ^ scramble(owners, 2), return_index=True)
    return keys[firsts]


def frequent(rising: Array, least: int) -> Array:
    """The keys that occur so often."""
    later = rising[least - 1 :]
    return np.unique(later[later == rising[: len(later)]])


def bucket_edges(rising: Array, count: int) -> list[int]:
    """Where each of so many equal ranges of keys starts, and where the last ends."""
    lowest = np.array([2**64 * at // count for at in range(count)], np.uint64)
    return [*rising.searchsorted(lowest).tolist(), len(rising)]


class Common(NamedTuple):
    buckets: list[Result]

    @property
    def digest(self) -> str:
        return xxh3_128_hexdigest(repr([bucket.digests for bucket in self.buckets]).encode())

    def holds(self, keys: Array) -> Array:
        """bool, for each key."""
        order, found = np.argsort(keys), np.zeros(len(keys), bool)
        edges = pairwise(bucket_edges(keys[order], len(self.buckets)))
        for bucket, (start, stop) in zip(self.buckets, edges, strict=True):
            found[order[start:stop]] = is_in_sorted(keys[order[start:stop]], bucket.read(COMMON))
        return found


def find_common(runner: Runner, results: Sequence[Result], least: int) -> Common:
    """The keys of at least so many distinct texts. The main process holds a few numbers for each text."""
    texts = [result.read(TEXTS) for result in results]
    edges = offsets_of(list(map(len, texts)))
    is_first = np.zeros(edges[-1], bool)
    is_first[np.unique(np.concatenate(texts), return_index=True)[1]] = True
    masks = (is_first[start:stop] for start, stop in pairwise(edges))
    tasks = (
        Task([one.key, xxh3_128_hexdigest(mask.tobytes())], (one, mask))
        for one, mask in zip(results, masks, strict=True)
    )
    parts = list(runner.map(runner.cached(sort_keys, "sample"), tasks))
    total = KEY_BYTES * sum(part.shard.entries for part in parts)
    count = int(total / (runner.runtime.max_memory_gb * 2**30 * BUCKET_SHARE)) + 1
    keys = [part.key for part in parts]
    buckets = (Task([keys, at, count, least], (parts, at, count, least)) for at in range(count))
    return Common(list(runner.map(runner.cached(count_keys, "sample"), buckets, memory=total // count)))


def sort_keys(result: Result, wanted: Array) -> Output:
    keys = keys_in(result).select(wanted)
    rising = np.sort(distinct_keys(keys.values, np.repeat(np.arange(len(keys.lengths)), keys.lengths)))
    return Output(len(rising), {COMMON: rising})


def count_keys(parts: list[Result], at: int, count: int, least: int) -> Output:
    pieces = []
    for part in parts:
        edges = bucket_edges(rising := part.read(COMMON), count)
        pieces.append(rising[edges[at] : edges[at + 1]].copy())
    (keys := np.concatenate(pieces)).sort()
    return Output(len(keys), {COMMON: frequent(keys, least)})
