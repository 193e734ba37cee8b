"""MinHash signatures with FineWeb's settings: word 5-grams, and 112 hashes in 14 bands of 8."""

from collections.abc import Sequence

import numpy as np
from xxhash import xxh3_64_intdigest

from tokloom.core.errors import require
from tokloom.curation.batch import RecordBatch, text_parts
from tokloom.curation.similar import KEYS, SIGNATURES
from tokloom.curation.words import in_batches
from tokloom.runner.cache import Output
from tokloom.store.arrays import Array, Ragged, offsets_of, ranges, scramble
from tokloom.store.record import Kind, decode_sequences

NGRAM, BANDS, BAND_HASHES = 5, 14, 8
HASHES = BANDS * BAND_HASHES
# The share of equal hashes that confirms a candidate. Its standard error is below 0.05, so a Jaccard
# similarity of 0.85 lies four of them above it, and one of 0.4 six below.
CONFIRMED = 0.7


def minhash_signatures(batch: RecordBatch) -> Output:
    """A system prompt is left out: a long one that all records share would make them all alike.

    A record of several sequences has equal hashes with another only where all of their parts do, so that two answers to one
    long prompt stay two records.
    """
    parts = [text_parts(kind, text, system=False) + _label(kind, text) for kind, text in batch.records]
    counts = np.array(list(map(len, parts)), np.int64)
    by_part = signatures_of([part for record in parts for part in record])
    by_part *= 2 * ranges(0 * counts, counts).astype(np.uint32)[:, None] + 1
    signatures = np.add.reduceat(by_part, offsets_of(counts)[:-1], dtype=np.uint32)
    salted = scramble((np.arange(HASHES, dtype=np.uint64) << np.uint64(32)) + signatures, 0)
    keys = salted.reshape(-1, BANDS, BAND_HASHES).sum(axis=2)
    return Output(len(parts), {SIGNATURES: signatures, KEYS: keys})


def _label(kind: int, text: str) -> list[str]:
    return [str(decode_sequences(kind, text)[0].label)] if kind == Kind.LABELLED else []


def signatures_of(texts: Sequence[str]) -> Array:
    """uint32 (N, HASHES). A text of too few words for an n-gram matches only the very same text."""
    sketch = require("rensa", "curation").RMinHash.digest_matrix_from_flat_token_hashes
    signatures, done = np.empty((len(texts), HASHES), np.uint32), 0
    for words in in_batches(texts):
        ngrams = words.ngrams(NGRAM)
        is_short = ngrams.lengths == 0
        wholes = [xxh3_64_intdigest(texts[done + at].encode()) for at in np.flatnonzero(is_short).tolist()]
        values = np.insert(ngrams.values, ngrams.offsets[:-1][is_short], np.array(wholes, np.uint64))
        shingles = Ragged(scramble(values, 0), offsets_of(ngrams.lengths + is_short))
        rows = sketch(shingles.values, shingles.offsets.astype(np.uint64), HASHES, 1).to_rows()
        signatures[done : done + len(rows)] = rows
        done += len(rows)
    return signatures


def same_texts(first: Array, second: Array) -> Array:
    """bool (n,), from the signatures of n pairs."""
    confirmed: Array = (first == second).mean(axis=1) >= CONFIRMED
    return confirmed
