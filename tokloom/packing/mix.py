"""Recipes: repeating and leaving out examples, so that each source has its share of the tokens."""

import math
from collections.abc import Sequence

import numpy as np

from tokloom.core.errors import UserError
from tokloom.core.settings import PackSettings
from tokloom.store.arrays import Array, offsets_of

MOST_PASSES = 1000


def follow_recipe(lengths: Array, sources: Array, settings: PackSettings, seed: int) -> Array:
    """int64 (M,): the examples of the training split by `pack.mix`, `pack.repeat` and `pack.max_tokens`."""
    if settings.mix:
        return mix(lengths, sources, settings.mix, seed, settings.max_tokens)
    lengths = np.asarray(lengths, np.int64)
    passes = settings.repeat or [1.0] * (int(sources.max(initial=0)) + 1)
    wanted = [round(count * int(lengths[sources == source].sum())) for source, count in enumerate(passes)]
    budget, total = settings.max_tokens, sum(wanted)
    if budget and budget < total:
        wanted = [tokens * budget // total for tokens in wanted]
    picks = _interleaved(lengths, sources, wanted, seed, budget)
    return picks if settings.repeat else np.sort(picks)


def mix(
    lengths: Array, sources: Array, shares: Sequence[float], seed: int, budget: int | None = None
) -> Array:
    """int64 (M,): example indices, the sources interleaved, with about as many tokens as all N examples have.

    `lengths` and `sources` are integers (N,); a source is an index into `shares`, which are relative.
    With a `budget` they fill that and never exceed it; without, a source with a share keeps at least one
    example. A source without tokens here gives up its share.
    """
    if len(sources) and sources.max() >= len(shares):
        raise UserError(f"pack.mix has no share for source {sources.max() + 1}; give one for each source")
    lengths = np.asarray(lengths, np.int64)
    shares = [share if lengths[sources == source].any() else 0 for source, share in enumerate(shares)]
    total, weight = int(lengths.sum()), math.fsum(shares)
    if budget and budget > MOST_PASSES * total > 0:
        raise UserError(
            f"pack.max_tokens: it takes over {MOST_PASSES:,} passes over {total:,} tokens; lower it"
        )
    if budget:
        wanted = [int(budget * share / weight) if share else 0 for share in shares]
    else:
        wanted = [max(round(total * share / weight), 1) if share else 0 for share in shares]
    return _interleaved(lengths, sources, wanted, seed, budget)


def _interleaved(lengths: Array, sources: Array, wanted: list[int], seed: int, budget: int | None) -> Array:
    """About the `wanted` tokens of each source, spread evenly among those of the others."""
    chosen, progress = [np.empty(0, np.int64)], [np.empty(0)]
    for source, tokens in enumerate(wanted):
        if tokens:
            members = np.flatnonzero(sources == source)
            picks = members[_draw(lengths[members], tokens, (seed, source), at_most=budget is not None)]
            ends = offsets_of(lengths[picks])
            chosen.append(picks)
            progress.append((ends[:-1] + ends[1:]) / max(ends[-1], 1))
    return np.concatenate(chosen)[np.argsort(np.concatenate(progress), kind="stable")]


def _draw(lengths: Array, tokens: int, seed: tuple[int, int], at_most: bool) -> Array:
    """Whole passes over a source, then the seeded choice, in source order, that comes nearest to `tokens`."""
    passes, rest = divmod(tokens, int(lengths.sum()))
    # numpy promises a stable stream for a bit generator's raw output, but not for `Generator` methods.
    shuffled = np.argsort(np.random.PCG64(seed).random_raw(len(lengths)), kind="stable")
    if at_most:
        chosen = _fill(lengths, shuffled, rest)
    else:
        nearest = int(np.abs(offsets_of(lengths[shuffled]) - rest).argmin())
        chosen = shuffled[: nearest if passes else max(nearest, 1)]
    return np.concatenate([np.tile(np.arange(len(lengths)), passes), np.sort(chosen)])


def _fill(lengths: Array, order: Array, room: int) -> Array:
    """Each example in turn that still fits."""
    chosen = [order[:0]]
    while room and len(order := order[lengths[order] <= room]):
        ends = np.cumsum(lengths[order])
        count = int(ends.searchsorted(room, "right"))
        chosen.append(order[:count])
        order, room = order[count:], room - int(ends[count - 1])
    return np.concatenate(chosen)
