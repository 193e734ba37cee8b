"""How many tokens a corpus has: estimated from a sample, or counted."""

import math
from functools import partial
from typing import NamedTuple

import numpy as np

from tokloom.core.errors import UserError
from tokloom.pipeline.corpus import Corpus
from tokloom.pipeline.tokenise import fast_or_reference, within_reach
from tokloom.runner.executors import text_memory
from tokloom.runner.runner import Runner
from tokloom.sources.shards import SourceShard, parse, scan
from tokloom.sources.source import groups, read_shards
from tokloom.store.arrays import Array, offsets_of, scramble
from tokloom.tokenizer.engines import tokenise_texts
from tokloom.tokenizer.tokenizer import Loadable


class Count(NamedTuple):
    documents: int
    tokens: int
    rejected: int
    margin: int | None  # of the tokens, at 95% confidence; None where all were counted


def count_all(corpus: Corpus, runner: Runner) -> Count:
    _, resident = within_reach(runner, corpus.loadable)

    def attempt(fast: bool) -> Array:
        count = partial(_count, corpus.loadable, corpus.eos is not None, fast)
        counts = read_shards(runner, corpus.source, count, lambda size: resident + text_memory(size))
        return np.array(list(counts), np.int64).reshape(-1, 3)

    documents, tokens, rejected = fast_or_reference(runner, attempt).sum(axis=0).tolist()
    if not documents:
        raise UserError(f"{corpus.source.name}: holds no documents; `tokloom check` shows what it holds")
    return Count(documents, tokens, rejected, None)


def estimate(corpus: Corpus, runner: Runner, draws: int) -> Count:
    """Draws documents in proportion to their length, at random positions in all files.

    Tokens for each byte vary far less than tokens for each document do, so the margin is small.
    Only the shards that a draw falls in are parsed.
    """
    shards = [shard for scanned in runner.map(scan, groups(corpus.source, None)) for shard in scanned]
    edges = offsets_of([shard.size for shard in shards])
    # One draw in each of `draws` equal stretches, so that no file or language is missed by chance.
    jitter = scramble(np.arange(draws), corpus.settings.seed) / 2.0**64
    positions = (np.arange(draws) + jitter) * edges[-1] / draws
    firsts = np.searchsorted(positions, edges)

    def attempt(fast: bool) -> list[Array]:
        hit = (
            (shard, (positions[firsts[at] : firsts[at + 1]] - edges[at]) / shard.size)
            for at, shard in enumerate(shards)
            if firsts[at] < firsts[at + 1]
        )
        return list(runner.map(partial(_draw, corpus.loadable, corpus.eos is not None, fast), hit))

    # Their mean is unbiased (Hansen and Hurwitz). Ignoring the stretches only widens the margin.
    totals = np.concatenate([np.empty((0, 3)), *fast_or_reference(runner, attempt)]) * edges[-1]
    if len(totals) < 2 or totals[:, 0].mean() <= draws:
        return count_all(corpus, runner)
    documents, tokens, rejected = (round(value) for value in totals.mean(axis=0))
    margin = math.ceil(1.96 * totals[:, 1].std(ddof=1) / math.sqrt(len(totals)))
    return Count(documents, tokens, rejected, margin)


def _texts(shard: SourceShard) -> tuple[list[str], int]:
    """A shard's documents, and the number of its bad records."""
    rows, texts, _, _ = parse(shard)
    valid = [text for text, error in zip(texts, rows["error"].to_pylist(), strict=True) if error is None]
    return valid, len(texts) - len(valid)


def _count(loadable: Loadable, eos: bool, fast: bool, shard: SourceShard) -> tuple[int, int, int]:
    texts, bad = _texts(shard)
    return len(texts), len(tokenise_texts(loadable, texts, fast=fast).ids.values) + eos * len(texts), bad


def _draw(loadable: Loadable, eos: bool, fast: bool, hit: tuple[SourceShard, Array]) -> Array:
    """(draws, 3): documents, tokens and bad records for each byte of the shard, as each draw has it."""
    shard, positions = hit
    texts, bad = _texts(shard)
    tokens = np.zeros(len(positions))
    if texts:
        weights = np.array([len(text.encode()) + 1 for text in texts])
        chosen = np.searchsorted(np.cumsum(weights)[:-1], positions * weights.sum(), side="right")
        distinct, which = np.unique(chosen, return_inverse=True)
        lengths = tokenise_texts(loadable, [texts[at] for at in distinct], fast=fast).ids.lengths[which] + eos
        tokens = lengths * weights.sum() / weights[chosen]
    return np.column_stack([np.full_like(tokens, len(texts)), tokens, np.full_like(tokens, bad)]) / shard.size
