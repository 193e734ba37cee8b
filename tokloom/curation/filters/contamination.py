"""`filter.decontaminate`: which records hold a run of a benchmark's words, or a short question of it."""

from collections.abc import Iterator, Sequence
from functools import partial

from tokloom.curation.batch import MATCH, Filter, RecordBatch, whole_text
from tokloom.curation.benchmarks import ITEMS, index_benchmarks, matches_in
from tokloom.curation.words import in_batches
from tokloom.runner.cache import Result
from tokloom.runner.runner import Runner


def contamination_filters(runner: Runner, data: str, names: Sequence[str]) -> Iterator[Filter]:
    for name, index in zip(names, index_benchmarks(runner, data, names), strict=True):
        size = sum(file.size for file in index.shard.files.values())
        quotes = partial(_quotes, index)
        yield Filter(
            f"decontaminate {name}", quotes, list, index.key, memory=size, by_words=True, is_for_train=True
        )


def _quotes(index: Result, batch: RecordBatch) -> list[str | None]:
    """The first words that each record shares with the benchmark, and the item that has them."""
    texts, done, items = [whole_text(*record) for record in batch.records], 0, index.read(ITEMS)["item"]
    quotes: list[str | None] = [None] * len(texts)
    for words in in_batches(texts, by_characters=True):
        for text, first, count, item in matches_in(index, words):
            quotes[done + text] = f"{words.quote(text, first, count)[:200]}{MATCH}{items[item].as_py()}"
        done += len(words.hashes.lengths)
    return quotes
