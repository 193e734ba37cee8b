"""Sampling: the first valid records of a seeded order, so that a larger sample holds every smaller one."""

import numpy as np

from tokloom.curation.buckets import map_buckets
from tokloom.curation.images import Images
from tokloom.curation.survey import Fate, Survey
from tokloom.runner.runner import Result
from tokloom.runner.tasks import Output
from tokloom.store.arrays import Array, occurrences, scramble


def take_sample(survey: Survey, images: Images | None, size: int, seed: int) -> None:
    """The main process reads only as much of the order as is needed. Without `images` none is opened."""
    buckets = list(map_buckets(survey, ["identity"], rank_records, seed))
    fates, rounds, share = survey.fates, 0, size / len(survey.fates)
    fates[fates == Fate.KEPT] = Fate.NOT_SAMPLED
    while size:
        share = min(1.0, 2 * share)
        order = _first_records(buckets, share)
        order = order[fates[order] == Fate.NOT_SAMPLED]
        while size and len(order):
            # Where round after round is spent on bad records, look further ahead than is sure to be needed.
            tried = order[: size << max(0, rounds - 8)]
            verdicts = images.verdicts(tried) if images else np.full(len(tried), Fate.KEPT)
            valid = verdicts == Fate.KEPT
            used = int(np.searchsorted(np.cumsum(valid), size)) + 1
            fates[tried[:used]] = verdicts[:used]
            size, order, rounds = size - int(valid[:used].sum()), order[len(tried) :], rounds + 1
        if share == 1:
            break


def _first_records(buckets: list[Result], share: float) -> Array:
    """int64: about this share of the records, in order."""
    limit = np.uint64(int(share * 2**64) - 1)
    ranked = (bucket.read("ranked.npy") for bucket in buckets)
    ranks, records = np.hstack([part[:, : part[0].searchsorted(limit, "right")].copy() for part in ranked])
    return np.asarray(records[np.lexsort((records, ranks))], np.int64)


def rank_records(parts: list[Result], name: str, seed: int) -> Output:
    """uint64 (2, n): a bucket's ranks, rising, and the records that have them."""
    identities, records = np.hstack([part.read(name) for part in parts])
    ranks = sample_ranks(identities, seed)
    return Output(len(ranks), {"ranked.npy": np.array([ranks, records])[:, np.argsort(ranks, kind="stable")]})


def sample_ranks(identities: Array, seed: int) -> Array:
    """uint64 (N,), uniform. The captions of one photo share an identity, and differ by their turn."""
    earlier, _ = occurrences(identities)
    return scramble(identities ^ scramble(earlier, 0), seed)
