"""Hands chosen records to the workers, piece by piece, with the checks of their images.

A worker gets a run of consecutive pieces, since a compressed file is read cheaply only in order.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from tokloom.curation.images import Images
from tokloom.curation.survey import Survey, Surveyed
from tokloom.runner.memory import text_memory
from tokloom.runner.workers import map_batch
from tokloom.store.arrays import Array
from tokloom.store.tables import column, numbers

T = TypeVar("T")

RUN_BYTES = 32 * 2**20
RECORD_BYTES = 1024  # what a chosen record adds to a run's size, so that a run's results stay small


class Selection(NamedTuple):
    """Some records of a piece, and the checks of their images, end to end."""

    surveyed: Surveyed
    chosen: Array  # bool, for each record of the piece
    checks: pa.Table | None
    extra: Any = None

    def of_images(self, rows: pa.Table, name: str) -> list[list[Any]]:
        """For each chosen record, its images' values in one column of the checks."""
        values = iter(self.checks[name].to_pylist() if self.checks else ())
        lengths = np.diff(numbers(rows["images"].chunk(0).offsets))[self.chosen]
        return [[next(values) for _ in range(length)] for length in lengths.tolist()]

    def origins(self, splits: Array | None = None) -> pa.Table:
        return self.surveyed.origins(np.flatnonzero(self.chosen), splits)


def map_selections(
    survey: Survey,
    function: Callable[[Selection], T],
    choose: Callable[[slice], Array],
    images: Images | None = None,
    extra: Callable[[int], Any] = lambda _: None,
) -> Iterator[T]:
    """`function` on the workers, for each piece in which `choose` marks some of its span of records.

    Without `images` none is opened. `extra` gives what else to send with a piece, from its number.
    """
    pictured = (piece.span for piece in images.pieces) if images else ()
    records = np.concatenate([np.empty(0, int), *(at.start + np.flatnonzero(choose(at)) for at in pictured)])
    rows = images.rows(records) if images else None

    def checks(span: slice) -> pa.Table | None:
        if not (images and rows):
            return None
        start, stop = rows.offsets[records.searchsorted([span.start, span.stop])]
        return images.checks.take(column(rows.values[start:stop])) if stop > start else None

    def runs() -> Iterator[list[Selection]]:
        run, size = [], 0
        for number, surveyed in enumerate(survey.pieces):
            if count := np.count_nonzero(chosen := choose(surveyed.span)):
                run.append(Selection(surveyed, chosen, checks(surveyed.span), extra(number)))
                size += surveyed.piece.size + RECORD_BYTES * int(count)
            if run and (size > RUN_BYTES or surveyed is survey.pieces[-1]):
                yield run
                run, size = [], 0

    memory = max(text_memory(surveyed.piece.size) for surveyed in survey.pieces)
    for results in survey.runner.spread(partial(map_batch, function), runs(), memory=memory, in_worker=True):
        yield from results
