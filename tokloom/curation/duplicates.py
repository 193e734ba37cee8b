"""De-duplication: records with the same text and the same images are one, and a held-out copy is kept.

With `sample.dedup: near`, texts need only be similar, and images only look the same.
"""

from typing import NamedTuple

import numpy as np

from tokloom.core.settings import Settings
from tokloom.curation.buckets import map_buckets
from tokloom.curation.images import Images
from tokloom.curation.measures import Measure, measured
from tokloom.curation.minhash import minhash_signatures, same_texts
from tokloom.curation.similar import similar_groups
from tokloom.curation.splits import assign_splits, keeps_own_splits, own_splits
from tokloom.curation.survey import Fate, Survey
from tokloom.runner.runner import Result
from tokloom.runner.tasks import Output
from tokloom.store.arrays import Array, occurrences
from tokloom.store.record import SPLITS


class Duplicates(NamedTuple):
    records: Array = np.empty(0, np.int64)  # rising
    repeated: Array = np.empty(0, np.int64)  # for each, the record that stays in its place
    is_exact: Array = np.empty(0, bool)


def drop_duplicates(
    survey: Survey, images: Images, settings: Settings, hold_out: bool, only: Array | None
) -> Duplicates:
    """Only the images of records whose text repeats are opened. `only` masks the records that may be kept."""
    near = settings.sample.dedup == "near"
    records, texts = _similar_texts(survey, only) if near else _equal_texts(survey)
    keys, is_pictured = [texts], np.zeros(len(records), bool)
    if images.pieces:
        survey.fates[records] = images.verdicts(records)
        usable = survey.fates[records] == Fate.KEPT
        records, is_pictured = records[usable], images.rows(records[usable]).lengths > 0
        keys = [texts[usable], images.content_keys(records, by_look=near)]

    ranks = _ranks(survey, records, is_pictured, settings) if hold_out else np.zeros(len(records), np.int8)
    order = np.argsort(-ranks, kind="stable")
    stays = np.empty_like(order)
    stays[order] = order[occurrences(*(key[order] for key in keys))[1]]
    goes = stays != np.arange(len(records))
    survey.fates[records[goes]] = Fate.DUPLICATE
    is_exact = goes.copy()
    for key in (survey.values("hash", records), images.content_keys(records)) if near else ():
        is_exact &= key == key[stays]
    return Duplicates(records[goes], records[stays[goes]], is_exact[goes])


def _ranks(survey: Survey, records: Array, is_pictured: Array, settings: Settings) -> Array:
    """int8: how far each is held out, first by its source and then by a share. Images draw as a group."""
    given = own_splits(survey.values("split", records)) * keeps_own_splits(settings.sample)
    drawn = assign_splits(given, survey.values("group", records), settings) * ~is_pictured
    return np.asarray(len(SPLITS) * given + drawn, np.int8)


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
