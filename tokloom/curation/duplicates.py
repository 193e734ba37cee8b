"""De-duplication: records with the same text and the same images are one, and a held-out copy is kept.

With `sample.dedup: near`, texts need only be similar, and images only look the same.
"""

from typing import NamedTuple

import numpy as np

from tokloom.curation.buckets import map_buckets
from tokloom.curation.images import Images
from tokloom.curation.measures import Measure, measured
from tokloom.curation.minhash import minhash_signatures, same_texts
from tokloom.curation.similar import similar_groups
from tokloom.curation.splits import LEAK
from tokloom.curation.splitter import Splitter
from tokloom.curation.survey import Fate, Survey
from tokloom.runner.runner import Result
from tokloom.runner.tasks import Output
from tokloom.store.arrays import Array, occurrences
from tokloom.store.record import SPLITS

REASONS = ("exact duplicate", "near-duplicate", LEAK)
EXACT, NEAR, LEAKED = range(len(REASONS))


class Duplicates(NamedTuple):
    records: Array = np.empty(0, np.int64)  # rising
    repeated: Array = np.empty(0, np.int64)  # for each, the record that stays in its place
    reasons: Array = np.empty(0, np.uint8)  # for each, an index into REASONS

    def count_of(self, reason: int) -> int:
        return int(np.count_nonzero(self.reasons == reason))

    def with_leaks(self, records: Array, repeated: Array) -> "Duplicates":
        added = records, repeated, np.full(len(records), LEAKED, np.uint8)
        joined = list(map(np.concatenate, zip(self, added, strict=True)))
        order = np.argsort(joined[0])
        return Duplicates(*(values[order] for values in joined))


def drop_duplicates(
    survey: Survey, images: Images, splitter: Splitter, near: bool, only: Array | None
) -> Duplicates:
    """Only the images of records whose text repeats are opened. `only` masks the records that may be kept."""
    records, texts = _similar_texts(survey, only) if near else _equal_texts(survey)
    keys = [texts]
    if images.pieces:
        survey.fates[records] = images.verdicts(records)
        usable = survey.fates[records] == Fate.KEPT
        records = records[usable]
        keys = [texts[usable], images.content_keys(records, by_look=near)]

    # How far each is held out: first by its source, and then by a share.
    ranks = (len(SPLITS) * splitter.given[records] + splitter.alone(records)).astype(np.int8)
    order = np.argsort(-ranks, kind="stable")
    stays = np.empty_like(order)
    stays[order] = order[occurrences(*(key[order] for key in keys))[1]]
    goes = stays != np.arange(len(records))
    survey.fates[records[goes]] = Fate.DUPLICATE
    is_exact = goes.copy()
    for key in (survey.values("hash", records), images.content_keys(records)) if near else ():
        is_exact &= key == key[stays]
    return Duplicates(
        records[goes], records[stays[goes]], np.where(is_exact[goes], EXACT, NEAR).astype(np.uint8)
    )


def _similar_texts(survey: Survey, only: Array | None) -> tuple[Array, Array]:
    """The kept records whose text is like another's, rising, and a number for each group of them."""
    (results,) = measured(survey, [Measure(minhash_signatures, libraries=("rensa",), by_words=True)], only)
    groups = similar_groups(survey.runner, results, survey.fates == Fate.KEPT, same_texts)
    repeats = groups != np.arange(len(groups))
    repeats[groups[repeats]] = True
    return np.flatnonzero(repeats), groups[repeats]


def _equal_texts(survey: Survey) -> tuple[Array, Array]:
    buckets = map_buckets(survey, ["hash", "hash_rest", "fate"], find_repeats)
    repeats = np.hstack([bucket.read("repeats.npy") for bucket in buckets])
    repeats = repeats[:, survey.fates[repeats[0]] == Fate.KEPT]
    records, firsts = repeats[:, np.argsort(repeats[0])]
    return records, firsts


def find_repeats(parts: list[Result], name: str) -> Output:
    """int64 (2, n): a bucket's records whose text occurs more than once, and the first with that text."""
    bucket = np.hstack([part.read(name) for part in parts])
    *hashes, _, records = bucket[:, bucket[2] == Fate.KEPT]
    _, firsts = occurrences(*hashes)
    repeated = np.bincount(firsts)[firsts] > 1
    repeats = np.array([records[repeated], records[firsts[repeated]]], np.int64)
    return Output(repeats.shape[1], {"repeats.npy": repeats})
