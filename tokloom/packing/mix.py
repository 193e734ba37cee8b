"""Repeating and leaving out examples, so that each source has its share of the tokens."""

import math
from collections.abc import Sequence

import numpy as np

from tokloom.core.errors import UserError
from tokloom.store.arrays import Array, offsets_of


def mix(lengths: Array, sources: Array, shares: Sequence[float], seed: int) -> Array:
    """int64 (M,): example indices with about as many tokens as all N examples have, the sources interleaved.

    `lengths` and `sources` are integers (N,); a source is an index into `shares`, which are relative.
    A source with no tokens here gives up its share, and one with a share keeps at least one example.
    """
    if len(sources) and sources.max() >= len(shares):
        raise UserError(f"pack.mix has no share for source {sources.max() + 1}; give one for each source")
    lengths = np.asarray(lengths, np.int64)
    members = [np.flatnonzero(sources == source) for source in range(len(shares))]
    present = [source for source, share in enumerate(shares) if share > 0 and lengths[members[source]].any()]
    total, weight = int(lengths.sum()), math.fsum(shares[source] for source in present)
    chosen, progress = [np.empty(0, np.int64)], [np.empty(0)]
    for source in present:
        tokens = max(round(total * shares[source] / weight), 1)
        picks = members[source][_draw(lengths[members[source]], tokens, (seed, source))]
        ends = offsets_of(lengths[picks])
        chosen.append(picks)
        progress.append((ends[:-1] + ends[1:]) / max(ends[-1], 1))
    return np.concatenate(chosen)[np.argsort(np.concatenate(progress), kind="stable")]


def _draw(lengths: Array, tokens: int, seed: tuple[int, int]) -> Array:
    """Whole passes over a source, then the seeded choice, in source order, that comes nearest to `tokens`."""
    passes, rest = divmod(tokens, int(lengths.sum()))
    # numpy promises a stable stream for a bit generator's raw output, but not for `Generator` methods.
    shuffled = np.argsort(np.random.PCG64(seed).random_raw(len(lengths)), kind="stable")
    count = max(int(np.abs(offsets_of(lengths[shuffled]) - rest).argmin()), 0 if passes else 1)
    return np.concatenate([np.tile(np.arange(len(lengths)), passes), np.sort(shuffled[:count])])
