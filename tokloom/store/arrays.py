"""Ragged arrays: all entries' values end to end, and the offset at which each entry starts."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray
from xxhash import xxh3_64_intdigest

Array = NDArray[Any]
STEP = 2**18  # values of a long array that are worked on at a time, to keep the copies small
LONG_ENTRY = 256  # values; longer entries are quicker to copy one by one than through a mask


def offsets_of(lengths: ArrayLike) -> Array:
    """int64 (N + 1,), from 0 to the sum of the N lengths."""
    offsets = np.empty(len(sizes := np.asarray(lengths)) + 1, np.int64)
    offsets[0], offsets[1:] = 0, sizes
    return offsets.cumsum(out=offsets)


def ranges(starts: Array, lengths: Array) -> Array:
    """int64: `arange(start, start + length)` for each pair, end to end."""
    offsets = offsets_of(lengths)
    positions: Array = np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])
    return positions


def scramble(values: Array, seed: int) -> Array:
    """uint64: a bijection that looks random and differs by seed (the finaliser of SplitMix64)."""
    mixed: Array = values.astype(np.uint64) + np.uint64(xxh3_64_intdigest(str(seed).encode()))
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
    mixed ^= mixed >> np.uint64(31)
    return mixed


def occurrences(*keys: Array) -> tuple[Array, Array]:
    """int64 (N,) twice: how many earlier items have an item's keys, and the position of the first of them."""
    order = np.lexsort(keys)
    is_first = np.arange(len(order)) == 0
    for key in keys:
        is_first[1:] |= np.diff(key[order]) != 0
    starts = np.flatnonzero(is_first)[np.cumsum(is_first) - 1]
    earlier, firsts = np.empty_like(order), np.empty_like(order)
    earlier[order], firsts[order] = np.arange(len(order)) - starts, order[starts]
    return earlier, firsts


def id_dtype(vocab_size: int) -> np.dtype[Any]:
    return np.dtype(np.uint16 if vocab_size <= 2**16 else np.uint32)


class Ragged(NamedTuple):
    values: Array
    offsets: Array

    @classmethod
    def of(cls, entries: Sequence[ArrayLike], dtype: DTypeLike) -> "Ragged":
        flat = [entry if isinstance(entry, np.ndarray) else np.asarray(entry, dtype) for entry in entries]
        values = np.concatenate([np.empty(0, dtype), *flat], axis=None, dtype=dtype, casting="unsafe")
        return cls(values, offsets_of([entry.size for entry in flat]))

    @classmethod
    def join(cls, parts: Sequence["Ragged"], dtype: DTypeLike) -> "Ragged":
        """Several ragged arrays' entries, one after another."""
        if len(parts) == 1:
            return parts[0]
        values = np.concatenate([part.values for part in parts] or [np.empty(0, dtype)])
        return cls(values, offsets_of(np.concatenate([np.empty(0, int), *(part.lengths for part in parts)])))

    @property
    def lengths(self) -> Array:
        return np.diff(self.offsets)

    def entry(self, index: int) -> Array:
        return self.values[self.offsets[index] : self.offsets[index + 1]]

    def hashes(self) -> Array:
        """uint64 (N,): a hash of each entry's bytes."""
        entries = (self.values[start:stop].data for start, stop in pairwise(self.offsets.tolist()))
        return np.fromiter(map(xxh3_64_intdigest, entries), np.uint64, len(self.offsets) - 1)

    def select(self, keep: Array) -> "Ragged":
        """The entries at which a boolean mask is true."""
        if keep.all():
            return self
        lengths = self.lengths
        return Ragged(self.values[np.repeat(keep, lengths)], offsets_of(lengths[keep]))

    def take(self, indices: Array) -> "Ragged":
        """The entries at these indices, in their order."""
        lengths = self.lengths[indices]
        return Ragged(self.values[ranges(self.offsets[indices], lengths)], offsets_of(lengths))

    def append(self, value: int, where: Array) -> "Ragged":
        """With `value` added to the end of each entry at which a boolean mask is true."""
        ends, offsets = self.offsets[1:][where], offsets_of(self.lengths + where)
        if len(self.values) < LONG_ENTRY * len(ends):
            return Ragged(np.insert(self.values, ends, value), offsets)
        added = np.array([value], self.values.dtype)
        runs = (self.values[start:stop] for start, stop in pairwise([0, *ends.tolist(), None]))
        return Ragged(np.concatenate([part for run in runs for part in (run, added)][:-1]), offsets)

    def files(self, name: str) -> dict[str, Array]:
        """The two files of a shard that hold it."""
        return {f"{name}.npy": self.values, f"{name}_offsets.npy": self.offsets}


def is_in_sorted(keys: Array, rising: Array) -> Array:
    if not len(rising):
        return np.zeros(len(keys), bool)
    found: Array = rising.take(rising.searchsorted(keys), mode="clip") == keys
    return found


def repeated_keys(keys: Array) -> Array:
    """Rising: those that occur more than once. It sorts `keys` in place."""
    keys.sort()
    return np.unique(keys[1:][keys[1:] == keys[:-1]])


def with_repeated_key(keys: Array, wanted: Array) -> Array:
    """int64, rising: the positions of a mask whose uint64 hash is at another of them too.

    Few hashes repeat, so a table of their first bits rules out most others, far quicker than a search.
    """
    repeated, found = repeated_keys(keys[wanted]), [np.empty(0, np.int64)]
    is_possible = np.zeros(2**20, bool)
    is_possible[repeated >> np.uint64(44)] = True
    for start in range(0, len(keys), STEP) if len(repeated) else ():
        part = keys[start : start + STEP]
        at = np.flatnonzero(is_possible[part >> np.uint64(44)] & wanted[start : start + STEP])
        found.append(start + at[is_in_sorted(part[at], repeated)])
    return np.concatenate(found)
