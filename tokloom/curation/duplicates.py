"""De-duplication: records with the same text and the same images are one, and a held-out copy is kept.

With `sample.dedup: near`, texts need only be similar, and images only look the same.
"""

from typing import NamedTuple

import numpy as np

from tokloom.curation.catalogue import Catalogue
from tokloom.curation.images import Images
from tokloom.curation.meta import CopyCounts, Status
from tokloom.curation.splits import LEAK, Splitter
from tokloom.store.arrays import Array, occurrences
from tokloom.store.record import SPLITS, TRAIN

REASONS = ("exact duplicate", "near-duplicate", LEAK)
EXACT, NEAR, LEAKED = range(len(REASONS))


class Duplicates(NamedTuple):
    records: Array = np.empty(0, np.int64)  # rising
    repeated: Array = np.empty(0, np.int64)  # for each, the record that stays in its place
    reasons: Array = np.empty(0, np.uint8)  # for each, an index into REASONS

    def count_of(self, reason: int) -> int:
        return int(np.count_nonzero(self.reasons == reason))

    def with_leaks(self, records: Array, repeated: Array) -> "Duplicates":
        """If the copy that stayed now leaves, the held-out record stands for its duplicates too."""
        rising, stays, leaves = np.argsort(records), self.repeated.copy(), np.isin(self.repeated, records)
        stays[leaves] = repeated[rising[records.searchsorted(stays[leaves], sorter=rising)]]
        added = records, repeated, np.full(len(records), LEAKED, np.uint8)
        joined = list(map(np.concatenate, zip(self._replace(repeated=stays), added, strict=True)))
        order = np.argsort(joined[0])
        return Duplicates(*(values[order] for values in joined))


def drop_duplicates(
    catalogue: Catalogue, images: Images, splitter: Splitter, groups: Array | None
) -> Duplicates:
    """`groups` are those of near-duplicates. Only the images of records whose text repeats are opened."""
    near = groups is not None
    records, texts = _equal_texts(catalogue) if groups is None else _similar_texts(catalogue, groups)
    keys = [texts]
    if images.entries:
        catalogue.status[records] = images.verdicts(records)
        usable = catalogue.status[records] == Status.KEPT
        records = records[usable]
        keys = [texts[usable], images.content_keys(records, by_look=near)]

    # How far each is held out: first by its source, and then by a share.
    ranks = (len(SPLITS) * splitter.given[records] + splitter.alone(records)).astype(np.int8)
    order = np.argsort(-ranks, kind="stable")
    stays = np.empty_like(order)
    stays[order] = order[occurrences(*(key[order] for key in keys))[1]]
    goes = stays != np.arange(len(records))
    catalogue.status[records[goes]] = Status.DUPLICATE
    is_exact = goes.copy()
    for key in (catalogue.values("hash", records), images.content_keys(records)) if near else ():
        is_exact &= key == key[stays]
    return Duplicates(
        records[goes], records[stays[goes]], np.where(is_exact[goes], EXACT, NEAR).astype(np.uint8)
    )


def _similar_texts(catalogue: Catalogue, groups: Array) -> tuple[Array, Array]:
    """The kept records whose text is like another's, rising, and a number for each group of them."""
    repeats = groups != np.arange(len(groups))
    repeats[groups[repeats]] = True
    repeats &= catalogue.status == Status.KEPT
    return np.flatnonzero(repeats), groups[repeats]


def _equal_texts(catalogue: Catalogue) -> tuple[Array, Array]:
    """The kept records whose text is another's too, rising, and a number for each text."""
    records, hashes = catalogue.repeated("hash", catalogue.status == Status.KEPT)
    return records, occurrences(hashes, catalogue.values("hash_rest", records))[1]


def count_copies(catalogue: Catalogue, images: Images, splits: Array) -> CopyCounts:
    """`splits` has an element for every record. It sorts the catalogue's hashes, and reads no text."""
    records, texts = _equal_texts(catalogue)
    if not len(records):
        return CopyCounts()
    earlier, firsts = occurrences(texts, images.content_keys(records))
    is_trained = splits[records] == TRAIN
    leaked = records[~is_trained & np.isin(firsts, firsts[is_trained])]
    first = str(catalogue.origin(leaked[0])) if len(leaked) else ""
    return CopyCounts(int(np.count_nonzero(earlier)), len(leaked), first)
