"""How many tokens a corpus has: estimated from a sample, or counted."""

import math
from functools import partial
from typing import NamedTuple

import numpy as np

from tokloom.core.errors import UserError
from tokloom.pipeline.tokenise import fast_or_reference
from tokloom.runner.runner import Runner
from tokloom.runner.tasks import Output
from tokloom.shortcuts.corpus import Corpus
from tokloom.sources.piece import Piece, read_texts, scan
from tokloom.sources.source import groups
from tokloom.store.arrays import Array, offsets_of, scramble
from tokloom.text.documents import tokenise_texts
from tokloom.text.tokenizer import Loadable


class Count(NamedTuple):
    documents: int
    tokens: int
    rejected: int
    margin: int | None  # of the tokens, at 95% confidence; None where all were counted


def count_all(corpus: Corpus, runner: Runner) -> Count:
    def attempt(fast: bool) -> Array:
        counts = [result.shard.summary["counts"] for _, result in corpus.map(runner, count_piece, fast)]
        return np.array(counts, np.int64).reshape(-1, 3)

    documents, tokens, rejected = fast_or_reference(runner, attempt).sum(axis=0).tolist()
    if not documents:
        raise UserError(f"{corpus.source.name}: holds no documents; `tokloom check` shows what it holds")
    return Count(documents, tokens, rejected, None)


def estimate(corpus: Corpus, runner: Runner, draws: int) -> Count:
    """Draws documents in proportion to their length, at random positions in all files.

    Tokens for each byte vary far less than tokens for each document do, so the margin is small.
    Only the pieces that a draw falls in are parsed.
    """
    pieces = [piece for scanned in runner.spread(scan, groups(corpus.source, None)) for piece in scanned]
    edges = offsets_of([piece.size for piece in pieces])
    # One draw in each of `draws` equal stretches, so that no file or language is missed by chance.
    jitter = scramble(np.arange(draws), corpus.settings.seed) / 2.0**64
    positions = (np.arange(draws) + jitter) * edges[-1] / draws
    firsts = np.searchsorted(positions, edges)

    def attempt(fast: bool) -> list[Array]:
        hit = (
            (piece, (positions[firsts[at] : firsts[at + 1]] - edges[at]) / piece.size)
            for at, piece in enumerate(pieces)
            if firsts[at] < firsts[at + 1]
        )
        return list(runner.spread(partial(_draw, corpus.loadable, corpus.eos is not None, fast), hit))

    # Their mean is unbiased (Hansen and Hurwitz). Ignoring the stretches only widens the margin.
    totals = np.concatenate([np.empty((0, 3)), *fast_or_reference(runner, attempt)]) * edges[-1]
    if len(totals) < 2 or totals[:, 0].mean() <= draws:
        return count_all(corpus, runner)
    documents, tokens, rejected = (round(value) for value in totals.mean(axis=0))
    margin = math.ceil(1.96 * totals[:, 1].std(ddof=1) / math.sqrt(len(totals)))
    return Count(documents, tokens, rejected, margin)


def _texts(piece: Piece) -> tuple[list[str], int]:
    """A piece's documents, and the number of its bad records."""
    texts, rows = read_texts(piece)
    valid = [text for text, error in zip(texts, rows["error"].to_pylist(), strict=True) if error is None]
    return valid, len(texts) - len(valid)


def count_piece(piece: Piece, loadable: Loadable, eos: int | None, fast: bool, batch_size: int) -> Output:
    texts, bad = _texts(piece)
    tokens = len(tokenise_texts(loadable, texts, fast=fast).ids.values) + (eos is not None) * len(texts)
    return Output(0, {}, {"counts": [len(texts), tokens, bad]})


def _draw(loadable: Loadable, eos: bool, fast: bool, hit: tuple[Piece, Array]) -> Array:
    """(draws, 3): documents, tokens and bad records for each byte of the piece, as each draw has it."""
    piece, positions = hit
    texts, bad = _texts(piece)
    tokens = np.zeros(len(positions))
    if texts:
        weights = np.array([len(text.encode()) + 1 for text in texts])
        chosen = np.searchsorted(np.cumsum(weights)[:-1], positions * weights.sum(), side="right")
        distinct, which = np.unique(chosen, return_inverse=True)
        lengths = tokenise_texts(loadable, [texts[at] for at in distinct], fast=fast).ids.lengths[which] + eos
        tokens = lengths * weights.sum() / weights[chosen]
    return np.column_stack([np.full_like(tokens, len(texts)), tokens, np.full_like(tokens, bad)]) / piece.size
