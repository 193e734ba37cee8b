"""How many tokens a corpus has: estimated from a sample, or counted."""

import math
from functools import partial
from typing import NamedTuple

import numpy as np

from tokloom.core.errors import UserError
from tokloom.curation.survey import source_pieces
from tokloom.pipeline.tokenise import fast_or_reference
from tokloom.runner.runner import Runner
from tokloom.shortcuts.corpus import Job
from tokloom.sources.source import Piece, read
from tokloom.store.arrays import Array, offsets_of, scramble
from tokloom.text.documents import tokenise_texts
from tokloom.text.tokenizer import Loadable


class Count(NamedTuple):
    documents: int
    tokens: int
    rejected: int
    margin: int | None  # of the tokens, at 95% confidence; None where all were counted


def count_all(job: Job, runner: Runner) -> Count:
    def attempt(fast: bool) -> Count:
        work = partial(_count_piece, job.loadable, job.eos is not None, fast)
        parts = list(runner.spread(work, source_pieces(runner, job.source)))
        documents, tokens, rejected = np.array(parts, np.int64).reshape(-1, 3).sum(axis=0).tolist()
        return Count(documents, tokens, rejected, None)

    counted = fast_or_reference(runner, attempt)
    if not counted.documents:
        raise UserError(f"{job.source.name}: holds no documents; `tokloom check` shows what it holds")
    return counted


def estimate(job: Job, runner: Runner, draws: int) -> Count:
    """Draws documents in proportion to their length, at random places in all files.

    Tokens for each byte vary far less than tokens for each document do, so the margin is small.
    Only the pieces that a draw falls in are parsed.
    """
    edges = offsets_of([piece.size for piece in source_pieces(runner, job.source)])
    # One draw in each of `draws` equal stretches, so that no file or language is missed by chance.
    places = (np.arange(draws) + scramble(np.arange(draws), job.seed) / 2.0**64) * edges[-1] / draws
    firsts = np.searchsorted(places, edges)

    def attempt(fast: bool) -> list[Array]:
        hit = (
            (piece, (places[firsts[at] : firsts[at + 1]] - edges[at]) / piece.size)
            for at, piece in enumerate(source_pieces(runner, job.source))
            if firsts[at] < firsts[at + 1]
        )
        return list(runner.spread(partial(_draw, job.loadable, job.eos is not None, fast), hit))

    # Their mean is unbiased (Hansen and Hurwitz). Ignoring the stretches only widens the margin.
    totals = np.concatenate([np.empty((0, 3)), *fast_or_reference(runner, attempt)]) * edges[-1]
    if len(totals) < 2 or totals[:, 0].mean() <= draws:
        return count_all(job, runner)
    documents, tokens, rejected = (round(value) for value in totals.mean(axis=0))
    return Count(
        documents, tokens, rejected, math.ceil(1.96 * totals[:, 1].std(ddof=1) / math.sqrt(len(totals)))
    )


def _texts(piece: Piece) -> tuple[list[str], int]:
    """A piece's documents, and the number of its bad records."""
    rows = read(piece)
    pairs = zip(rows["text"].to_pylist(), rows["error"].to_pylist(), strict=True)
    texts = [text for text, error in pairs if error is None]
    return texts, len(rows) - len(texts)


def _count_piece(loadable: Loadable, eos: bool, fast: bool, piece: Piece) -> tuple[int, int, int]:
    texts, bad = _texts(piece)
    return len(texts), len(tokenise_texts(loadable, texts, fast=fast).ids.values) + eos * len(texts), bad


def _draw(loadable: Loadable, eos: bool, fast: bool, hit: tuple[Piece, Array]) -> Array:
    """(draws, 3): documents, tokens and bad records for each byte of the piece, as each draw has it."""
    piece, places = hit
    texts, bad = _texts(piece)
    tokens = np.zeros(len(places))
    if texts:
        weights = np.array([len(text.encode()) + 1 for text in texts])
        chosen = np.searchsorted(np.cumsum(weights)[:-1], places * weights.sum(), side="right")
        distinct, which = np.unique(chosen, return_inverse=True)
        lengths = tokenise_texts(loadable, [texts[at] for at in distinct], fast=fast).ids.lengths[which] + eos
        tokens = lengths * weights.sum() / weights[chosen]
    return np.column_stack([np.full_like(tokens, len(texts)), tokens, np.full_like(tokens, bad)]) / piece.size
