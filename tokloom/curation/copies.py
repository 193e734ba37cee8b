"""The exact copies among the kept records, and those of them that leak from train into val or test."""

import bisect

import numpy as np

from tokloom.curation.images import Images
from tokloom.curation.meta import CopyCounts
from tokloom.curation.survey import Fate, Survey
from tokloom.store.arrays import Array, occurrences
from tokloom.store.ledger import origin_at
from tokloom.store.record import TRAIN


def count_copies(survey: Survey, images: Images, splits: Array) -> CopyCounts:
    """`splits` has an element for every record. It sorts the survey's hashes, and reads no text."""
    records = np.flatnonzero(survey.fates == Fate.KEPT)
    hashes = survey.values("hash", records)
    rising = np.sort(hashes)
    is_repeated = np.isin(hashes, rising[1:][rising[1:] == rising[:-1]])
    records = records[is_repeated]
    earlier, firsts = occurrences(hashes[is_repeated], images.content_keys(records))
    is_trained = splits[records] == TRAIN
    leaked = records[~is_trained & np.isin(firsts, firsts[is_trained])]
    first = _origin(survey, int(leaked[0])) if len(leaked) else ""
    return CopyCounts(int(np.count_nonzero(earlier)), len(leaked), first)


def _origin(survey: Survey, record: int) -> str:
    piece = survey.pieces[bisect.bisect_right(survey.pieces, record, key=lambda piece: piece.span.stop)]
    return str(origin_at(piece.origins(np.array([record - piece.span.start])), 0))
