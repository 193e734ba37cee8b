"""De-duplication: of records with the same text and the same images' bytes, only the first is kept."""

import numpy as np

from tokloom.curation.buckets import map_buckets, occurrences
from tokloom.curation.images import Images
from tokloom.curation.survey import Fate, Survey
from tokloom.runner.runner import Result
from tokloom.runner.tasks import Output


def drop_duplicates(survey: Survey, images: Images) -> None:
    """Only the images of records whose text repeats are opened."""
    buckets = map_buckets(survey, ["hash", "hash_rest", "fate"], find_repeats)
    repeats = (bucket.read("repeats.npy") for bucket in buckets)
    if not images.pieces:
        for records, firsts in repeats:
            survey.fates[records[records != firsts]] = Fate.DUPLICATE
        return
    records, firsts = np.hstack(list(repeats))
    valid = images.valid(records)
    survey.fates[records[~valid]] = Fate.REJECTED
    records, firsts = records[valid], firsts[valid]
    earlier, _ = occurrences(firsts, images.content_keys(records))
    survey.fates[records[earlier > 0]] = Fate.DUPLICATE


def find_repeats(parts: list[Result], name: str) -> Output:
    """int64 (2, n): a bucket's records whose text occurs more than once, and the first with that text."""
    bucket = np.hstack([part.read(name) for part in parts])
    *hashes, _, records = bucket[:, bucket[2] == Fate.KEPT]
    _, firsts = occurrences(*hashes)
    repeated = np.bincount(firsts)[firsts] > 1
    repeats = np.array([records[repeated], records[firsts[repeated]]], np.int64)
    return Output(repeats.shape[1], {"repeats.npy": repeats})
