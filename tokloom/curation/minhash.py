"""Which texts are alike: MinHash with FineWeb's settings, of word 5-grams and 112 hashes in 14 bands of 8.

A document is judged whole. Any other record is judged part by part, and without the n-grams that many parts
have, such as an instruction's or a passage's. Those are known only once all are read, so such a record's
signature is made in a second step, from n-grams that the work cache keeps.
"""

from collections.abc import Sequence

import numpy as np
from xxhash import xxh3_64_intdigest

from tokloom.core.errors import require
from tokloom.curation.batch import RecordBatch, spoken, text_parts
from tokloom.curation.common import TEXTS, Common, counted_files, find_common, keys_in
from tokloom.curation.similar import KEYS, SIGNATURES, similar_groups
from tokloom.curation.words import Words, in_batches
from tokloom.runner.cache import Output, Result, Task
from tokloom.runner.runner import Runner
from tokloom.store.arrays import Array, Ragged, offsets_of, ranges, scramble
from tokloom.store.record import Kind, decode_sequences

NGRAM, BANDS, BAND_HASHES = 5, 14, 8
HASHES = BANDS * BAND_HASHES
# The share of equal hashes that confirms a candidate. Its standard error is below 0.05, so a Jaccard
# similarity of 0.85 lies four of them above it, and one of 0.4 six below.
CONFIRMED = 0.7
MANY = 5  # distinct parts, which share a text
# After its hashes, a signature has these of a document. They are 0 for other records.
WORDS, OPERATOR_COUNT, OPERATORS = range(HASHES, HASHES + 3)
PARTS = "parts.npy"  # uint64 (n, 2): each part's row, and a hash of its operators
LIBRARIES = ("rensa",)


def sketch_batch(batch: RecordBatch) -> Output:
    return sketch(batch.records)


def sketch(records: Sequence[tuple[int, str]]) -> Output:
    """The documents' signatures, and the n-grams of the other records' parts."""
    documents = [text if kind < Kind.CONVERSATION else "" for kind, text in records]
    files = _with_keys(signatures_of(documents))
    listed = [
        (row, part)
        for row, record in enumerate(records)
        if record[0] >= Kind.CONVERSATION
        for part in _parts(*record)
    ]
    if listed:
        texts, ngrams, operators = [part for _, part in listed], [], []
        wholes = []
        for words in in_batches(texts):
            ngrams.append(words.ngrams(NGRAM))
            operators.append(words.operators()[1])
            wholes.append(words.wholes() + scramble(operators[-1], 3))
        rows = np.array([row for row, _ in listed], np.uint64)
        files |= counted_files(np.concatenate(wholes), Ragged.join(ngrams, np.uint64))
        files[PARTS] = np.column_stack([rows, np.concatenate(operators)])
    return Output(len(records), files)


def _parts(kind: int, text: str) -> list[str]:
    """A system prompt is left out: a long one would make even two records alike."""
    sequences = decode_sequences(kind, text)
    label = [str(sequences[0].label)] if kind in (Kind.LABELLED, Kind.CLASSIFIED) else []
    if kind not in (Kind.CONVERSATION, Kind.CLASSIFIED) or not (turns := sequences[0].turns):
        return text_parts(kind, text, system=False) + label
    sides = (
        tuple(turn for turn in turns if (turn.role == "assistant") == answers) for answers in (False, True)
    )
    return [spoken(side, system=False) for side in sides] + label


def sign_parts(sketched: Result, common: Common) -> Output:
    """Two records share a hash only where all of their parts do, and none unless their operators agree."""
    ngrams, (rows, operators) = keys_in(sketched), sketched.read(PARTS).T
    is_own = ~common.holds(ngrams.values)
    own = Ragged(ngrams.values[is_own], offsets_of(is_own)[ngrams.offsets])
    hashes = (
        _minhashes(own, sketched.read(TEXTS)[own.lengths == 0])
        + scramble(operators, 4).astype(np.uint32)[:, None]
    )
    rows, firsts, counts = np.unique(rows, return_index=True, return_counts=True)
    hashes *= 2 * ranges(0 * counts, counts).astype(np.uint32)[:, None] + 1
    signatures = np.array(sketched.read(SIGNATURES))
    signatures[rows] = 0
    signatures[rows, :HASHES] = np.add.reduceat(hashes, firsts, dtype=np.uint32)
    return Output(len(signatures), _with_keys(signatures))


def _with_keys(signatures: Array) -> dict[str, Array]:
    """A key for each band, and one for all, so that equal texts meet however many others are like them."""
    salted = scramble((np.arange(signatures.shape[1], dtype=np.uint64) << np.uint64(32)) + signatures, 0)
    bands = salted[:, :HASHES].reshape(-1, BANDS, BAND_HASHES).sum(axis=2)
    return {SIGNATURES: signatures, KEYS: np.column_stack([bands, salted.sum(axis=1)])}


def signatures_of(texts: Sequence[str]) -> Array:
    """uint32 (N, HASHES + 3), of documents. One of too few words for an n-gram matches only the very same."""
    signatures, done = np.empty((len(texts), HASHES + 3), np.uint32), 0
    for words in in_batches(texts):
        count = len(words.hashes.lengths)
        signatures[done : done + count] = _signatures(words, texts[done : done + count])
        done += count
    return signatures


def _signatures(words: Words, texts: Sequence[str]) -> Array:
    ngrams = words.ngrams(NGRAM)
    wholes = [xxh3_64_intdigest(texts[at].encode()) for at in np.flatnonzero(ngrams.lengths == 0).tolist()]
    counts, operators = words.operators()
    more = np.column_stack([words.wholes() >> np.uint64(32), counts, scramble(operators, 4)]).astype(
        np.uint32
    )
    return np.hstack([_minhashes(ngrams, np.array(wholes, np.uint64)), more])


def _minhashes(ngrams: Ragged, wholes: Array) -> Array:
    """uint32 (N, HASHES). `wholes` stand for the texts without an n-gram."""
    is_short = ngrams.lengths == 0
    values = np.insert(ngrams.values, ngrams.offsets[:-1][is_short], wholes) if len(wholes) else ngrams.values
    values = scramble(values, 0)
    offsets = offsets_of(ngrams.lengths + is_short).astype(np.uint64)
    digests = require("rensa", "curation").RMinHash.digest_matrix_from_flat_token_hashes(
        values, offsets, HASHES, 1
    )
    return np.array(digests.to_rows(), np.uint32)


def same_texts(first: Array, second: Array) -> Array:
    """bool (n,), from the signatures of n pairs.

    An edit of a page may add or remove an operator. If one is only exchanged, or is all that has changed, the
    two say different things.
    """
    equal = first == second
    differs = ~equal[:, OPERATORS] & (equal[:, OPERATOR_COUNT] | equal[:, WORDS])
    confirmed: Array = (equal[:, :HASHES].mean(axis=1) >= CONFIRMED) & ~differs
    return confirmed


def text_groups(runner: Runner, sketches: list[Result], wanted: Array) -> Array:
    """As `similar_groups`, for the records of these results of `sketch`."""
    signed = dict(enumerate(sketches))
    if parted := {at: result for at, result in signed.items() if PARTS in result.shard.files}:
        common = find_common(runner, list(parted.values()), MANY)
        tasks = (Task([result.key, common.digest], (result, common)) for result in parted.values())
        signed |= zip(parted, runner.map(runner.cached(sign_parts, "sample", LIBRARIES), tasks), strict=True)
    return similar_groups(runner, list(signed.values()), wanted, same_texts)
