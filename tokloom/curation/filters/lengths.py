"""`filter.min_chars` and `filter.max_chars`."""

import operator
from collections.abc import Callable, Iterator
from functools import partial

from tokloom.core.errors import plural
from tokloom.core.settings import FilterSettings
from tokloom.curation.batch import Filter, RecordBatch, whole_text


def length_filters(settings: FilterSettings) -> Iterator[Filter]:
    for name, is_beyond in (("min_chars", operator.lt), ("max_chars", operator.gt)):
        if (limit := getattr(settings, name)) is not None:
            yield Filter(name, _characters, partial(_beyond, is_beyond, limit), "characters", limit)


def _characters(batch: RecordBatch) -> list[int]:
    return [len(whole_text(*record)) for record in batch.records]


def _beyond(is_beyond: Callable[[int, int], bool], limit: int, lengths: list[int]) -> list[str | None]:
    return [plural(length, "character") if is_beyond(length, limit) else None for length in lengths]
