"""The exact copies among the kept records, and those of them that leak from train into val or test."""

from collections.abc import Iterator

import numpy as np

from tokloom.curation.images import Images
from tokloom.curation.meta import CopyCounts
from tokloom.curation.splits import is_among, repeated_keys
from tokloom.curation.survey import ROWS, Fate, Survey
from tokloom.store.arrays import Array, occurrences
from tokloom.store.record import TRAIN
from tokloom.store.tables import numbers


def count_copies(survey: Survey, images: Images, splits: Array) -> CopyCounts:
    """`splits` has an element for every record. It sorts the survey's hashes, and reads no text."""
    repeated = repeated_keys(lambda: (hashes for _, hashes in _kept(survey)))
    if not len(repeated):
        return CopyCounts()
    parts = []
    for numbered, hashes in _kept(survey):
        is_repeated = is_among(hashes, repeated)
        parts.append((numbered[is_repeated], hashes[is_repeated]))
    records, hashes = map(np.concatenate, zip(*parts, strict=True))
    earlier, firsts = occurrences(hashes, images.content_keys(records))
    is_trained = splits[records] == TRAIN
    leaked = records[~is_trained & np.isin(firsts, firsts[is_trained])]
    first = str(survey.origin(leaked[0])) if len(leaked) else ""
    return CopyCounts(int(np.count_nonzero(earlier)), len(leaked), first)


def _kept(survey: Survey) -> Iterator[tuple[Array, Array]]:
    """For each piece, the numbers of its kept records and the hashes of their texts."""
    for piece in survey.pieces:
        if len(kept := np.flatnonzero(survey.fates[piece.span] == Fate.KEPT)):
            yield piece.span.start + kept, numbers(piece.result.read(ROWS)["hash"])[kept]
