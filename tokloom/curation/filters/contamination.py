"""`filter.decontaminate`: which records share a long run of words with a benchmark, or hold a short item.

A benchmark may have any format that a source may have.
"""

import os
import re
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from tokloom.core.errors import RecordError, UserError, plural
from tokloom.core.terminal import log
from tokloom.curation.batch import Filter, RecordBatch, whole_text
from tokloom.curation.words import in_batches
from tokloom.files.storage import sha256
from tokloom.runner.cache import Output, Result, Task
from tokloom.runner.runner import Runner
from tokloom.sources.chunks import chunk_rows, cut
from tokloom.sources.detect import probe_file
from tokloom.sources.fields.paths import leaves
from tokloom.sources.listing import Sizes, listing
from tokloom.sources.options import ERROR, ReadOptions, SourceFile, is_about, is_image
from tokloom.store.arrays import is_in_sorted

NGRAM = 12  # words, as in datatrove
SHORTEST = 4  # words; a shorter item, such as a bare answer, is no evidence of a copy
NGRAMS = "ngrams.npy"


def contamination_filters(runner: Runner, data: str, names: Sequence[str]) -> Iterator[Filter]:
    for name, index in zip(names, index_benchmarks(runner, data, names), strict=True):
        yield Filter(
            f"decontaminate {name}",
            partial(_quotes, index),
            list,
            index.key,
            by_words=True,
            is_for_train=True,
        )


def _quotes(benchmark: Result, batch: RecordBatch) -> list[str | None]:
    """The first words that each record shares with the benchmark."""
    texts, done, known = [whole_text(*record) for record in batch.records], 0, benchmark.read(NGRAMS)
    quotes: list[str | None] = [None] * len(texts)
    for words in in_batches(texts):
        for size in benchmark.shard.summary["sizes"]:
            ngrams = words.ngrams(size)
            order = np.argsort(ngrams.values)  # rising values are found several times as fast
            hits = np.sort(order[is_in_sorted(ngrams.values[order], known)])
            records, firsts = np.unique(ngrams.offsets.searchsorted(hits, "right") - 1, return_index=True)
            for record, hit in zip(records.tolist(), hits[firsts].tolist(), strict=True):
                quotes[done + record] = words.quote(record, hit - int(ngrams.offsets[record]), size)[:200]
        done += len(words.hashes.lengths)
    return quotes


# Inside a word. A copy may have dropped it or kept it, so both forms are looked for.
_PUNCTUATION = re.compile(r"(?<=[^\W_])(?:[^\w\s]|_)+(?=[^\W_])")


def benchmark_files(data: str, name: str) -> Sizes:
    try:
        given, sizes = listing(data, name)
    except UserError as error:
        raise UserError(f"filter.decontaminate: {error}") from None
    return {file: sizes[file] for file in sizes if given == "file" or not (is_image(file) or is_about(file))}


def benchmark_paths(data: str, names: Sequence[str]) -> set[str]:
    """The real paths of their files, since a source may reach one through a link."""
    return {os.path.realpath(f"{data}/{file}") for name in names for file in benchmark_files(data, name)}


def index_benchmarks(runner: Runner, data: str, names: Sequence[str]) -> list[Result]:
    files = [benchmark_files(data, name) for name in names]
    tasks = (Task({file: sha256(f"{data}/{file}") for file in sizes}, (data, sizes)) for sizes in files)
    results = list(runner.map(runner.cached(index_benchmark, "sample"), tasks))
    for name, result in zip(names, results, strict=True):
        items, short = result.shard.summary["items"], result.shard.summary["short"]
        if short == items:
            raise UserError(
                f"filter.decontaminate: no item of {name} has {SHORTEST} words, so it would match nothing; "
                "take it out, or match its items in a step of filter.steps"
            )
        if short:
            log.warning(
                f"filter.decontaminate: {short:,} of {plural(items, 'item')} in {name} have fewer than "
                f"{SHORTEST} words, and match nothing"
            )
    return results


def index_benchmark(data: str, sizes: Sizes) -> Output:
    """The distinct n-grams of its items, rising. An item that is shorter than those counts as a whole."""
    items = [strings for file, size in sizes.items() for strings in _items(data, file, size)]
    texts = ["\n".join(strings) for strings in items]
    counts = [count for words in in_batches(texts) for count in words.hashes.lengths.tolist()]
    # A copy may hold a short item's question without its answer, which is most likely its longest string.
    texts += [max(item, key=len) for item, count in zip(items, counts, strict=True) if 0 < count < NGRAM]
    ngrams, found = [np.empty(0, np.uint64)], set[int]()
    for words in in_batches([*texts, *(_PUNCTUATION.sub("", text) for text in texts)]):
        lengths = np.minimum(words.hashes.lengths, NGRAM)
        for size in np.unique(lengths[lengths >= SHORTEST]).tolist():
            ngrams.append(words.ngrams(size).select(lengths == size).values)
            found.add(size)
    distinct = np.unique(np.concatenate(ngrams))
    summary = {
        "items": len(items),
        "short": sum(count < SHORTEST for count in counts),
        "sizes": sorted(found),
    }
    return Output(len(distinct), {NGRAMS: distinct}, summary)


def _items(data: str, file: str, size: int) -> Iterator[list[str]]:
    """All the strings of each row, whatever their fields are called."""
    entry = probe_file(data, SourceFile(file, size, ReadOptions(text_only=True)), fields=False).entry
    # MMLU's files have no header, so what was taken for one may be a question.
    if entry.options.has_cells and len((header := "\n".join(entry.options.columns)).split()) >= NGRAM:
        yield [header]
    for chunk in cut(data, entry):
        for line, row in chunk_rows(chunk):
            if isinstance(row, RecordError) or (isinstance(row, dict) and ERROR in row):
                where = f":{chunk.first_line + line}" if entry.options.numbered else ""
                reason = row[ERROR] if isinstance(row, dict) else row
                raise UserError(f"{file}{where}: {reason}; fix it, since filter.decontaminate would miss it")
            yield [leaf for _, leaf in leaves(row) if isinstance(leaf, str)]
