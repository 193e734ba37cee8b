"""Applies the filters: the workers measure, and the main process holds the results against the settings.

A record is counted under the first rule that drops it. images.py filters images when it opens them.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from tokloom.core.errors import UserError
from tokloom.core.settings import Settings
from tokloom.core.terminal import log
from tokloom.core.wording import nearest, plural
from tokloom.curation.filters import languages, steps
from tokloom.curation.filters.benchmarks import benchmark_files, index_benchmarks
from tokloom.curation.filters.conditions import Condition, check_conditions, parse
from tokloom.curation.filters.contamination import find_contamination
from tokloom.curation.filters.lengths import count_characters
from tokloom.curation.measures import VALUES, Measure, measured
from tokloom.curation.survey import Fate, Survey
from tokloom.runner.runner import Result
from tokloom.store.arrays import Array
from tokloom.store.record import TRAIN
from tokloom.store.tables import numbers

BY_IMAGE = 2**16 - 1  # in place of a rule's number


def _is_given(values: pa.ChunkedArray) -> Array:
    return numbers(values.is_valid().cast(pa.uint8())) > 0


class Rule(NamedTuple):
    name: str  # under which its records are counted
    results: list[Result]  # of its measure, for each piece
    column: int = 0  # of their VALUES
    fails: Callable[[pa.ChunkedArray], Array] = _is_given
    unit: str = ""  # of a number
    spared: frozenset[str] = frozenset()  # sources that it does not apply to

    def detail(self, value: Any) -> str:
        return plural(value, self.unit) if self.unit else str(value)


class Filters:
    """Making it checks the settings, and reads no source."""

    def __init__(self, settings: Settings, data: str | None) -> None:
        self._settings, self._data, self._whole = settings.filter, data, settings.sample_size == "all"
        self.conditions = [parse(text) for text in dict.fromkeys(settings.filter.where)]
        self.steps = steps.find_steps(settings)
        self._languages = languages.measure(settings.filter.languages) if settings.filter.languages else None
        self._benchmarks = list(dict.fromkeys(settings.filter.decontaminate))
        for name in self._benchmarks:
            if data:
                benchmark_files(data, name)
        self.rules: list[Rule] = []
        self.rewritten, self.contaminated = 0, dict.fromkeys(self._benchmarks, 0)
        self._dropped_by: Array | None = None  # uint16, for each record
        self._overlaps: dict[int, Array] = {}  # by rule: the records that share words with its benchmark

    def dropped_by(self, span: slice) -> Array:
        """uint16: for these records, the number of the rule that dropped each, or BY_IMAGE."""
        if self._dropped_by is None:
            return np.full(span.stop - span.start, BY_IMAGE, np.uint16)
        return self._dropped_by[span]

    def apply(self, survey: Survey, only: Array | None = None) -> None:
        """All but the sizes of images and decontamination. `only` is a mask of the records to look at."""
        if self.steps:
            (results,) = measured(survey, [steps.measure(self.steps, self._whole)], only)
            survey.pieces[:] = [
                one._replace(result=new) for one, new in zip(survey.pieces, results, strict=True)
            ]
            self.rewritten = sum(result.shard.summary["rewritten"] for result in results)
            self.rules += [Rule(step.name, results, at) for at, step in enumerate(self.steps)]
        measures = self._measures(survey)
        results_of = dict(zip(measures, measured(survey, list(measures.values()), only), strict=True))
        self.rules += self._rules(survey, results_of)
        if self.rules or self._benchmarks:
            self._dropped_by = np.full(len(survey.fates), BY_IMAGE, np.uint16)
        for number, rule in enumerate(self.rules):
            for records in _failing(survey, rule):
                self._drop(survey, number, records)
        for at, name in enumerate(self._benchmarks):
            self.rules.append(rule := Rule(f"decontaminate {name}", results_of["benchmarks"], at))
            self._overlaps[len(self.rules) - 1] = np.concatenate(list(_failing(survey, rule)))

    def decontaminate(self, survey: Survey, splits_of: Callable[[Array], Array]) -> None:
        """Drop the overlapping records that are in train by now. Each counts for all of its benchmarks."""
        if not self._overlaps:
            return
        records = np.unique(np.concatenate(list(self._overlaps.values())))
        records = records[survey.fates[records] == Fate.KEPT]
        trained = records[splits_of(records) == TRAIN]
        for name, (number, overlapping) in zip(self._benchmarks, self._overlaps.items(), strict=True):
            self.contaminated[name] += len(dropped := np.intersect1d(overlapping, trained))
            self._drop(survey, number, dropped)

    def _drop(self, survey: Survey, rule: int, records: Array) -> None:
        assert self._dropped_by is not None
        records = records[survey.fates[records] == Fate.KEPT]
        survey.fates[records], self._dropped_by[records] = Fate.FILTERED, rule

    def _measures(self, survey: Survey) -> dict[str, Measure]:
        measures = {}
        if self.conditions:
            measures["where"] = Measure(check_conditions, (self.conditions,), repr(self.conditions))
        if self._settings.min_chars is not None or self._settings.max_chars is not None:
            measures["characters"] = Measure(count_characters)
        if self._languages:
            measures["languages"] = self._languages
        if self._benchmarks:
            indices = index_benchmarks(survey.runner, str(self._data), self._benchmarks)
            keys = [index.key for index in indices]
            measures["benchmarks"] = Measure(find_contamination, (indices,), keys, by_words=True)
        return measures

    def _rules(self, survey: Survey, results: dict[str, list[Result]]) -> Iterator[Rule]:
        for at, condition in enumerate(self.conditions):
            spared = _sources_without(survey, results["where"], at, condition)
            yield Rule(f"where {condition.text}", results["where"], at, spared=spared)
        for key, beyond in (("min_chars", np.less), ("max_chars", np.greater)):
            if (limit := getattr(self._settings, key)) is not None:
                yield Rule(key, results["characters"], 0, partial(_is_beyond, beyond, limit), "character")
        if self._languages:
            yield Rule("languages", results["languages"], 0, partial(_is_none_of, self._settings.languages))


def _is_beyond(beyond: np.ufunc, limit: int, values: pa.ChunkedArray) -> Array:
    failing: Array = beyond(numbers(values), limit)
    return failing


def _is_none_of(wanted: tuple[str, ...], values: pa.ChunkedArray) -> Array:
    codes = values.combine_chunks().dictionary_encode()
    failing = np.array([code not in wanted for code in codes.dictionary.to_pylist()], bool)
    return failing.take(numbers(codes.indices))


def _failing(survey: Survey, rule: Rule) -> Iterator[Array]:
    for piece, result in zip(survey.pieces, rule.results, strict=True):
        if piece.source not in rule.spared:
            yield piece.span.start + np.flatnonzero(rule.fails(result.read(VALUES)[rule.column]))


def _sources_without(survey: Survey, results: list[Result], at: int, condition: Condition) -> frozenset[str]:
    """The sources in which no row has a condition's column. If that is all of them, it is misspelt."""
    summaries = [result.shard.summary for result in results]
    has_column = [summary["found"][at] for summary in summaries]
    having = {piece.source for piece in compress(survey.pieces, has_column)}
    if not having:
        names = dict.fromkeys(name for summary in summaries for name in summary["columns"])
        hint = nearest(condition.column, names) if names else "the records are plain text"
        raise UserError(f"filter.where: no record has the column {condition.column}; {hint}")
    lacking = [name for name in survey.fields if name not in having]
    for name in lacking:
        log.warning(f"filter.where: {name} has no column {condition.column}, so `{condition.text}` spares it")
    return frozenset(lacking)
