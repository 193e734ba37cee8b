"""Decides which record of A is which record of B: first by content, then by position among the neighbours.

Records with the same content are matched wherever they are. The others lie in gaps between matched ones.
Two records of one gap are an edit if they are as far from the same neighbour. That distance is counted in
the source file, so two rows that a sample or a filter has swapped are a removal and an addition.

Every step sorts arrays of hashes, so the whole takes O(N log N).
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tokloom.store.arrays import Array, occurrences, scramble

UNMATCHED = -1


class Records(NamedTuple):
    """One side's records, sorted by file and index."""

    files: Array  # uint64 (N,): a hash of each one's file
    indices: Array  # int64 (N,): in that file
    contents: Array  # uint64 (N,)
    traits: Array  # uint64 (N, K): hashes of parts that an edit may leave alone, the surest first; 0 for none


class _Loose(NamedTuple):
    """One side's unmatched records, and where each is between the matched ones of its file."""

    records: Array
    contents: Array
    traits: Array
    before: Array  # uint64: names the pair before it, or else the file's start
    after: Array  # uint64: names the pair after it; 0 if there is none
    ahead: Array  # rows from `before` to the record
    behind: Array  # rows from the record to `after`
    gap_size: Array  # records in its gap
    is_whole: Array  # no row of the file is missing from the gap, up to its last record


Key = Callable[[_Loose], Array]


def match(a: Records, b: Records) -> Array:
    """int64 (len(a),): for each record of A, its position in B or UNMATCHED."""
    matching = _Matching(a, b)
    matching.pair(lambda loose: loose.contents, unique=True)
    # Of several copies, the one in the same position.
    matching.pair(lambda loose: _key(loose.contents, loose.before, loose.ahead))
    matching.pair(lambda loose: _key(loose.contents, loose.after, loose.behind, only=loose.after))
    matching.pair(lambda loose: _key(loose.contents, loose.before))
    matching.pair(lambda loose: loose.contents)
    # Where rows were also inserted or removed beside an edit, the distance alone cannot tell which is which.
    for column in range(a.traits.shape[1]):
        matching.pair(_by_trait(column), unique=True, nearby=True)
    matching.pair(lambda loose: _key(loose.before, loose.ahead))
    matching.pair(lambda loose: _key(loose.after, loose.behind, only=loose.after))
    return matching.in_b


def _by_trait(column: int) -> Key:
    return lambda loose: _key(loose.before, loose.traits[:, column], only=loose.traits[:, column])


def _key(*columns: Array, only: Array | None = None) -> Array:
    """uint64: a hash of each record's values in these columns. It is 0, for no key, where `only` is."""
    key = np.zeros(len(columns[0]), np.uint64)
    for column in columns:
        key = scramble(key + column.astype(np.uint64), len(columns))
    return key if only is None else key * (only != 0)


class _Matching:
    def __init__(self, a: Records, b: Records) -> None:
        self._a, self._b = a, b
        self.in_b, self.in_a = np.full(len(a.files), UNMATCHED), np.full(len(b.files), UNMATCHED)

    def pair(self, key: Key, *, unique: bool = False, nearby: bool = False) -> None:
        """Match the unmatched records that have equal keys: the first with the first, and so on.

        With `unique` a key has to occur once on each side. With `nearby` the rows that a gap has gained or
        lost have to explain the two positions.
        """
        if (self.in_b != UNMATCHED).all() or (self.in_a != UNMATCHED).all():
            return
        # A pair is named by its record of A.
        a = _loose(self._a, np.where(self.in_b == UNMATCHED, UNMATCHED, np.arange(len(self.in_b))))
        b = _loose(self._b, self.in_a)
        (rows_a, keys_a), (rows_b, keys_b) = _numbered(key(a), unique), _numbered(key(b), unique)
        _, at_a, at_b = np.intersect1d(keys_a, keys_b, return_indices=True)
        rows_a, rows_b = rows_a[at_a], rows_b[at_b]
        if nearby:
            possible = _is_nearby(_rows(a, rows_a), _rows(b, rows_b))
            rows_a, rows_b = rows_a[possible], rows_b[possible]
        self.in_b[a.records[rows_a]] = b.records[rows_b]
        self.in_a[b.records[rows_b]] = a.records[rows_a]


def _rows(loose: _Loose, rows: Array) -> _Loose:
    return _Loose(*(column[rows] for column in loose))


def _numbered(keys: Array, unique: bool) -> tuple[Array, Array]:
    """The rows that have a key, and those keys made distinct by how often each came before."""
    earlier, firsts = occurrences(keys)
    usable = keys != 0
    if unique:
        usable &= np.bincount(firsts)[firsts] == 1
    return np.flatnonzero(usable), _key(keys, earlier)[usable]


def _is_nearby(a: _Loose, b: _Loose) -> Array:
    """bool, for pairs of records in one gap: whether the shift is between 0 and the growth of the gap."""
    ends_alike = (a.after == b.after) & (a.after != 0)
    by_rows = (b.ahead + b.behind) - (a.ahead + a.behind)
    by_records = (b.gap_size - a.gap_size) * (a.is_whole & b.is_whole)
    growth, shift = np.where(ends_alike, by_rows, by_records), b.ahead - a.ahead
    nearby: Array = (np.minimum(growth, 0) <= shift) & (shift <= np.maximum(growth, 0))
    return nearby


def _loose(side: Records, pairs: Array) -> _Loose:
    """`pairs` has a number for each matched record, which its partner has too."""
    matched, records = np.flatnonzero(pairs != UNMATCHED), np.flatnonzero(pairs == UNMATCHED)
    files, indices = side.files[records], side.indices[records]
    # Where there is no neighbour, the record itself stands in.
    slots, padded = matched.searchsorted(records), np.append(matched, 0)
    previous = np.where(slots > 0, padded[slots - 1], records)
    following = np.where(slots < len(matched), padded[slots], records)
    has_previous = (previous != records) & (side.files[previous] == files)
    has_following = (following != records) & (side.files[following] == files)
    before = np.where(has_previous, _key(pairs[previous]), files)
    ahead = indices - np.where(has_previous, side.indices[previous], -1)
    _, gaps, sizes = np.unique(before, return_inverse=True, return_counts=True)
    farthest = np.zeros(len(sizes), np.int64)
    np.maximum.at(farthest, gaps, ahead)
    return _Loose(
        records,
        side.contents[records],
        side.traits[records],
        before,
        _key(pairs[following], only=has_following),
        ahead,
        side.indices[following] - indices,
        sizes[gaps],
        (farthest == sizes)[gaps],
    )
