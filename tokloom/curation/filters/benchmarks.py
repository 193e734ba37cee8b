"""Reads the benchmarks of `filter.decontaminate`, in any format that a source may have."""

import os
import re
from collections.abc import Iterator, Sequence

import numpy as np

from tokloom.core.errors import RecordError, UserError
from tokloom.core.terminal import log
from tokloom.core.wording import plural
from tokloom.curation.filters.contamination import NGRAM, NGRAMS, SHORTEST
from tokloom.curation.words import in_batches
from tokloom.files.storage import sha256
from tokloom.runner.runner import Result, Runner
from tokloom.runner.tasks import Output, Task
from tokloom.sources import parts
from tokloom.sources.containers import is_about
from tokloom.sources.detect import probe_file
from tokloom.sources.layout import ERROR, FileEntry, FileLayout, is_image
from tokloom.sources.listing import Sizes, listing
from tokloom.sources.selection import leaves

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
    results = list(runner.map(index_benchmark, tasks))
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
    entry = probe_file(data, FileEntry(file, size, FileLayout(text_only=True)), fields=False).entry
    # MMLU's files have no header, so what was taken for one may be a question.
    if entry.layout.format == "csv" and len((header := "\n".join(entry.layout.columns)).split()) >= NGRAM:
        yield [header]
    for part in parts.cut(data, entry):
        for line, row in parts.rows(part):
            if isinstance(row, RecordError) or (isinstance(row, dict) and ERROR in row):
                where = f":{part.first_line + line}" if entry.layout.numbered else ""
                reason = row[ERROR] if isinstance(row, dict) else row
                raise UserError(f"{file}{where}: {reason}; fix it, since filter.decontaminate would miss it")
            yield [leaf for _, leaf in leaves(row) if isinstance(leaf, str)]
