"""`filter.decontaminate`: which records share a long run of words with a benchmark, or hold a short item."""

from collections.abc import Sequence

import numpy as np

from tokloom.curation.measures import VALUES, OpenPiece, strings
from tokloom.curation.texts import whole_text
from tokloom.curation.words import in_batches
from tokloom.runner.runner import Result
from tokloom.runner.tasks import Output

NGRAM = 12  # words, as in datatrove
SHORTEST = 4  # words; a shorter item, such as a bare answer, is no evidence of a copy
NGRAMS = "ngrams.npy"


def find_contamination(piece: OpenPiece, benchmarks: Sequence[Result]) -> Output:
    """Each benchmark's column of VALUES quotes the first words that a record shares with it."""
    texts, done = [whole_text(*record) for record in piece.records], 0
    indices = [benchmark.read(NGRAMS) for benchmark in benchmarks]
    sizes = sorted({size for benchmark in benchmarks for size in benchmark.shard.summary["sizes"]})
    quotes: list[list[str | None]] = [[None] * len(texts) for _ in benchmarks]
    for words in in_batches(texts):
        for size in sizes:
            ngrams = words.ngrams(size)
            order = np.argsort(ngrams.values)  # rising values are found several times as fast
            rising = ngrams.values[order]
            for known, quoted in zip(indices, quotes, strict=True):
                hits = np.sort(order[known.take(known.searchsorted(rising), mode="clip") == rising])
                records, firsts = np.unique(ngrams.offsets.searchsorted(hits, "right") - 1, return_index=True)
                for record, hit in zip(records.tolist(), hits[firsts].tolist(), strict=True):
                    quoted[done + record] = words.quote(record, hit - int(ngrams.offsets[record]), size)[:200]
        done += len(words.hashes.lengths)
    return Output(len(texts), {VALUES: strings(quotes)})
