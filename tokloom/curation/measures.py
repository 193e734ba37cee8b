"""Further passes over the surveyed pieces, for the filters and the signatures.

Each measure of each piece is an entry of the work cache, and holds no threshold that can be left out of it.
A piece is read at most once in a pass, and only if one of its entries is missing.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from xxhash import xxh3_128_hexdigest

from tokloom.curation.survey import ROWS, Fate, Survey, Surveyed
from tokloom.runner.memory import check_fits, text_memory
from tokloom.runner.runner import Cached, Result
from tokloom.runner.tasks import Output, Task
from tokloom.store.arrays import Array
from tokloom.store.ledger import origin_at
from tokloom.store.record import Origin
from tokloom.store.tables import column, numbers

VALUES = "values.arrow"  # of a filter's measure, with a row for each record
RUN_BYTES = 32 * 2**20
WORD_MEMORY = 4


class OpenPiece:
    """What a measure is given. `only` limits it to some records."""

    def __init__(self, surveyed: Surveyed, only: Array | None) -> None:
        self.surveyed, self._only = surveyed, only

    @cached_property
    def wanted(self) -> Array:
        """bool: the records to measure."""
        usable: Array = numbers(self.surveyed.result.read(ROWS)["fate"]) == Fate.KEPT
        return usable if self._only is None else usable & self._only

    @cached_property
    def records(self) -> list[tuple[int, str]]:
        """Each record's kind and text. One that is not wanted is an empty document."""
        rows = self.surveyed.content()
        records = zip(rows["kind"].to_pylist(), rows["text"].to_pylist(), strict=True)
        return [record if wanted else (0, "") for record, wanted in zip(records, self.wanted, strict=True)]

    def origin(self, row: int) -> Origin:
        return origin_at(self.surveyed.origins(np.array([row])), 0)


class Measure(NamedTuple):
    function: Callable[..., Output]  # of an OpenPiece and `args`
    args: tuple[Any, ...] = ()
    key: Any = None  # all of `args` that decides the result
    libraries: tuple[str, ...] = ()
    memory: int = 0  # bytes, besides those for the text
    by_words: bool = False  # which takes WORD_MEMORY times as much for the text


def strings(columns: Sequence[Sequence[str | None]]) -> pa.Table:
    """A table of VALUES, whose columns are named by their numbers."""
    arrays = [column(values, pa.large_string()) for values in columns]
    return pa.Table.from_arrays(arrays, list(map(str, range(len(arrays)))))


def measured(survey: Survey, measures: Sequence[Measure], only: Array | None = None) -> list[list[Result]]:
    """For each measure, its result for each piece. `only` is a mask over all records."""
    if not measures:
        return []
    runner, sizes = survey.runner, [surveyed.piece.size for surveyed in survey.pieces]
    calls = [(runner.cached(measure.function, measure.libraries), measure) for measure in measures]
    # A worker gets consecutive pieces, since a compressed file is read cheaply only in order.
    limit = min(RUN_BYTES, sum(sizes) // (4 * runner.slots))

    def runs() -> Iterator[list[tuple[Surveyed, Array | None]]]:
        run, size = [], 0
        for surveyed in survey.pieces:
            run.append((surveyed, None if only is None else only[surveyed.span]))
            size += surveyed.piece.size
            if size >= limit or surveyed is survey.pieces[-1]:
                yield run
                run, size = [], 0

    largest = survey.pieces[sizes.index(max(sizes))].piece
    memory = text_memory(largest.size) * (WORD_MEMORY if any(one.by_words for one in measures) else 1)
    memory += sum(measure.memory for measure in measures)
    if largest.oversized and not runner.remote:
        check_fits(memory, runner.runtime.max_memory_gb, largest.oversized, "split it into shorter records")
    done = chain.from_iterable(runner.spread(partial(_measure_records, calls), runs(), memory=memory))
    results = list(runner.deliver(_measure_records, done))
    return [results[at :: len(measures)] for at in range(len(measures))]


def _measure_records(
    calls: list[tuple[Cached, Measure]], run: list[tuple[Surveyed, Array | None]]
) -> list[Result]:
    results = []
    for surveyed, only in run:
        piece = OpenPiece(surveyed, only)
        key = [surveyed.result.key, None if only is None else xxh3_128_hexdigest(only.tobytes())]
        for call, measure in calls:
            results.append(call.run(Task([*key, measure.key], (piece, *measure.args)), surveyed.span.start))
    return results
