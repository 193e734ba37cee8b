"""Groups similar items by locality-sensitive hashing, in a bucket's memory however many there are.

Items that share a key are candidates, and their signatures confirm them. Keys and signatures stay in the work
cache. The main process holds one number for each item, and the candidates of one bucket.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import groupby
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_128_hexdigest

from tokloom.runner.cache import Output, Result, Task
from tokloom.runner.runner import Runner
from tokloom.store.arrays import Array, offsets_of
from tokloom.store.store import read_file

KEYS, SIGNATURES = "keys.npy", "signatures.npy"  # each with a row for each item; the keys are uint64
KEY_BYTES = 64  # while a bucket is sorted
BUCKET_SHARE = 1 / 16  # of runtime.max_memory_gb
COMPARED_VALUES = 2**22  # of each side's signatures, in one call

Same = Callable[[Array, Array], Array]  # from the signatures of n pairs to bool (n,)


class _Candidates(NamedTuple):
    pairs: Array  # int64 (2, n)
    folders: list[str]  # of the results that hold their signatures
    starts: Array  # the first item of each of those


def similar_groups(runner: Runner, results: list[Result], wanted: Array, same: Same) -> Array:
    """int64: for each item of the results, the first of its group. One that is not `wanted` is alone."""
    groups, starts = Groups(len(wanted)), offsets_of([result.shard.entries for result in results])
    size = COMPARED_VALUES // _width(results, SIGNATURES)

    def batches(pairs: Array) -> Iterator[_Candidates]:
        for first in range(0, pairs.shape[1], size):
            batch = pairs[:, first : first + size]
            holders = np.unique(starts.searchsorted(batch, "right") - 1)
            yield _Candidates(batch, [results[at].folder for at in holders], starts[holders])

    for bucket in _candidate_buckets(runner, results, starts, wanted):
        candidates = batches(groups.apart(bucket.read("pairs.npy")))
        for confirmed in runner.map(partial(_confirmed, same), candidates, memory=24 * COMPARED_VALUES):
            groups.join(confirmed)
    return groups.of_all()


def _width(results: list[Result], name: str) -> int:
    shape = results[0].shard.files[name].shape
    assert shape
    return shape[1]


def _candidate_buckets(runner: Runner, results: list[Result], starts: Array, wanted: Array) -> list[Result]:
    width, most = _width(results, KEYS), runner.runtime.max_memory_gb * 2**30 * BUCKET_SHARE
    items = max(1, int(most / KEY_BYTES / width))  # whose keys fill a bucket
    count, memory = int(wanted.sum()) // items + 1, KEY_BYTES * width * min(len(wanted), items)
    tasks = []
    for _, numbers in groupby(range(len(results)), lambda at: starts[at] // items):
        run = list(numbers)
        start, held = int(starts[run[0]]), results[run[0] : run[-1] + 1]
        chosen = wanted[start : starts[run[-1] + 1]]
        key = [[result.key for result in held], start, xxh3_128_hexdigest(chosen.tobytes()), count]
        tasks.append(Task(key, (held, start, chosen, count)))
    parts = list(runner.map(runner.cached(partition_bands, "sample"), tasks, memory=memory))
    keys = [part.key for part in parts]
    buckets = (Task([keys, at], (parts, f"{at}.npy")) for at in range(count))
    return list(runner.map(runner.cached(find_candidates, "sample"), buckets, memory=memory))


def partition_bands(results: list[Result], start: int, chosen: Array, count: int) -> Output:
    """For each bucket, uint64 (2, n): the keys that belong there, and their items."""
    keys = np.concatenate([result.read(KEYS) for result in results])[chosen]
    items = (start + np.flatnonzero(chosen)).astype(np.uint64)
    pairs = np.vstack([keys.ravel(), np.repeat(items, keys.shape[1])])
    bucket = (pairs[0] % np.uint64(count)).astype(np.int32)
    ends = np.cumsum(np.bincount(bucket, minlength=count))
    parts = np.hsplit(pairs[:, np.argsort(bucket, kind="stable")], ends[:-1])
    return Output(len(bucket), {f"{at}.npy": part for at, part in enumerate(parts)})


def find_candidates(parts: list[Result], name: str) -> Output:
    """int64 (2, n): each item with the first and the previous of those that share a key with it.

    All pairs would be too many for a text that is repeated a million times.
    """
    keys, items = np.hstack([part.read(name) for part in parts])
    order = np.argsort(keys)
    repeats = np.flatnonzero(np.diff(keys[order]) == 0)
    shared = order[np.union1d(repeats, repeats + 1)]
    shared = shared[np.lexsort((items[shared], keys[shared]))]
    keys, items = keys[shared], items[shared].astype(np.int64)
    later = 1 + np.flatnonzero(np.diff(keys) == 0)
    earlier = np.concatenate([keys.searchsorted(keys[later]), later - 1])
    pairs = np.array([items[earlier], np.tile(items[later], 2)])
    pairs = pairs[:, np.lexsort(pairs[::-1])]
    pairs = pairs[:, np.diff(pairs, prepend=-1).any(axis=0)]
    return Output(pairs.shape[1], {"pairs.npy": pairs})


def _confirmed(same: Same, candidates: _Candidates) -> Array:
    pairs, folders, starts = candidates
    items = np.unique(pairs)
    held = zip(folders, starts, np.split(items, items.searchsorted(starts[1:])), strict=True)
    parts = [read_file(f"{folder}/{SIGNATURES}")[members - start] for folder, start, members in held]
    signatures = np.concatenate(parts)
    first, second = signatures[items.searchsorted(pairs)]
    return pairs[:, same(first, second)]


class Groups:
    """A group is named by its lowest item, so the order in which pairs come does not matter."""

    def __init__(self, count: int) -> None:
        self._parents = np.arange(count)

    def of(self, items: Array) -> Array:
        parents = self._parents
        roots: Array = parents[items]
        while ((above := parents[roots]) != roots).any():
            parents[roots] = parents[above]
            roots = parents[roots]
        parents[items] = roots
        return roots

    def of_all(self) -> Array:
        return self.of(np.arange(len(self._parents)))

    def apart(self, pairs: Array) -> Array:
        """Those of the pairs (2, n) that are in two groups."""
        first, second = self.of(pairs)
        return pairs[:, first != second]

    def join(self, pairs: Array) -> None:
        while (pairs := self.apart(pairs)).size:
            roots = self.of(pairs)
            np.minimum.at(self._parents, roots.max(axis=0), roots.min(axis=0))
