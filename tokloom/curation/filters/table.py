"""The filters. A record is counted under the first that drops it. images.py filters images."""

from collections.abc import Callable, Iterable

from tokloom.core.settings import FilterSettings, Settings
from tokloom.curation.batch import Filter, Plan
from tokloom.curation.benchmarks import benchmark_files
from tokloom.curation.exclusion import location_of
from tokloom.curation.filters.conditions import condition_filters
from tokloom.curation.filters.contamination import contamination_filters
from tokloom.curation.filters.languages import language_filters
from tokloom.curation.filters.lengths import length_filters
from tokloom.curation.filters.lines import LineRemover
from tokloom.curation.filters.steps import find_steps, steps_measure
from tokloom.runner.runner import Runner

# Each gives the filters that the settings ask for. `filter.steps` comes before them, and decontamination
# after.
FILTERS: list[Callable[[FilterSettings], Iterable[Filter]]] = [
    condition_filters,
    length_filters,
    language_filters,
]


class Filters:
    """One source's. Making it checks the settings, and reads no source."""

    def __init__(self, own: FilterSettings, settings: Settings, data: str | None) -> None:
        self._data, self._objective = data, settings.objective
        self.steps = find_steps(own.steps, trusted=settings.tokenise.trust_remote_code)
        self.listed = [one for make in FILTERS for one in make(own)]
        self.benchmarks = list(dict.fromkeys(own.decontaminate))
        for name in self.benchmarks if data else ():
            benchmark_files(str(data), name)
        for name in own.exclude if data else ():
            location_of(str(data), name)

    def plan(self, runner: Runner, lines: LineRemover | None) -> Plan:
        listed = [lines, *self.steps] if lines else self.steps
        steps = steps_measure(runner, listed, self._objective, str(self._data)) if listed else None
        return Plan(steps, (*self.listed, *contamination_filters(runner, str(self._data), self.benchmarks)))
