"""`filter.repeated_lines`: takes the lines that many documents have, such as menus, out of each of them."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from tokloom.core.settings import FilterSettings
from tokloom.curation.batch import Measure, RecordBatch
from tokloom.curation.common import Common, counted_files, find_common
from tokloom.runner.cache import Output, Result
from tokloom.runner.runner import Runner
from tokloom.sources.shards import SourceShard
from tokloom.sources.source import Source, read_shards
from tokloom.store.arrays import Ragged
from tokloom.store.record import Kind


class LineRemover(NamedTuple):
    """A step. It comes before the user's."""

    common: Common
    name: str = "repeated_lines"
    takes_batches: bool = True

    def __repr__(self) -> str:
        return self.common.digest

    @contextmanager
    def running(self) -> Iterator["LineRemover"]:
        yield self

    def __call__(self, records: Any, _content: bytes) -> list[Any]:
        texts = [record["text"].splitlines(keepends=True) for record in records]
        found = iter(
            self.common.holds(np.array([_key(line) for lines in texts for line in lines], np.uint64)).tolist()
        )
        kept = [[line for line in lines if not next(found)] for lines in texts]
        return [
            len(own) == len(lines) or {"text": "".join(own).strip("\r\n")}
            for own, lines in zip(kept, texts, strict=True)
        ]


def _key(line: str) -> int:
    return xxh3_64_intdigest(line.strip().encode())


def hash_lines(batch: RecordBatch) -> Output:
    """Of the documents.

    A line without a letter, such as a rule or a closing bracket, is part of their form.
    """
    texts = [text for kind, text in batch.records if kind == Kind.DOCUMENT]
    keys = [[_key(line) for line in text.splitlines() if any(map(str.isalpha, line))] for text in texts]
    return Output(
        len(texts), counted_files(np.array(list(map(_key, texts)), np.uint64), Ragged.of(keys, np.uint64))
    )


def _hashed(measure: Measure, shard: SourceShard) -> Result:
    return RecordBatch(shard, None).measured(measure)


def line_removers(
    runner: Runner, sources: list[Source], limits: dict[str, FilterSettings]
) -> dict[int | None, LineRemover]:
    """By the setting's value.

    The sources that share one are counted together, which takes a pass over them.
    """
    hashed, call = (
        defaultdict[int, list[Result]](list),
        partial(_hashed, Measure(runner.cached(hash_lines, "sample"))),
    )
    for source in sources:
        if least := limits[source.name].repeated_lines:
            hashed[least] += read_shards(runner, source, call)
    runner.used.update(result.key for results in hashed.values() for result in results)
    return {
        least: LineRemover(find_common(runner, results, least))
        for least, results in hashed.items()
        if results
    }
