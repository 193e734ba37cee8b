"""Decides each record's fate and split: the filters, de-duplication, leaks, sampling, and then the splits."""

from typing import NamedTuple

import numpy as np

from tokloom.core.errors import UserError
from tokloom.core.settings import FilterSettings, SampleSettings, Settings
from tokloom.core.terminal import log
from tokloom.curation.duplicates import Duplicates, drop_duplicates
from tokloom.curation.filters.rules import Filters
from tokloom.curation.images import Images
from tokloom.curation.sampling import take_sample
from tokloom.curation.splits import allowed_warning, check_leaks
from tokloom.curation.splitter import Splitter
from tokloom.curation.survey import Fate, Survey
from tokloom.store.arrays import Array
from tokloom.store.record import TRAIN


class Chosen(NamedTuple):
    images: Images
    duplicates: Duplicates
    splits: Array  # uint8, for every record


def choose(
    survey: Survey, filters: Filters, settings: Settings, data: str, hold_out: bool, preview: bool
) -> Chosen:
    """A `preview` takes the sample first, so that slow filters look at no more than that."""
    images, size = Images(survey, data, settings.filter), settings.sample_size
    is_sampled = size != "all" and size < len(survey.fates)
    is_partial = preview and is_sampled and settings.filter != FilterSettings()
    if is_partial:
        take_sample(survey, None, int(size), settings.seed)
    only = survey.fates == Fate.KEPT if is_partial else None
    filters.apply(survey, only)
    splitter = Splitter(survey, images, settings.sample, hold_out)
    filters.decontaminate(survey, splitter.alone)
    duplicates = Duplicates()
    if settings.sample.dedup:
        duplicates = drop_duplicates(survey, images, splitter, settings.sample.dedup == "near", only)

    leaks = _Leaks(survey, splitter.given, settings.sample, duplicates)
    leaks.leave_out(*splitter.text_leaks())
    if size == "all" or is_partial:
        records = images.records(Fate.KEPT)
        survey.fates[records] = images.verdicts(records)
    else:
        take_sample(survey, images, size, settings.seed)
    leaks.leave_out(*splitter.image_leaks())
    if allowed := np.count_nonzero(survey.fates[leaks.allowed] == Fate.KEPT):
        log.warning(allowed_warning(int(allowed), "sample.allow_leaks"))

    splits = splitter.final()
    filters.decontaminate(survey, splits.__getitem__)  # a group that is too large is in train only now
    is_kept = survey.fates == Fate.KEPT
    if np.any(splitter.given == TRAIN, where=is_kept) and not np.any(splits == TRAIN, where=is_kept):
        raise UserError(
            "no record is left in train; lower sample.val_share and sample.test_share, or keep more records"
        )
    return Chosen(images, leaks.duplicates, splits)


class _Leaks:
    """Leaves out the training records that repeat held-out ones, as duplicates of those."""

    def __init__(
        self, survey: Survey, given: Array, settings: SampleSettings, duplicates: Duplicates
    ) -> None:
        self._survey, self._given, self._settings = survey, given, settings
        self.duplicates = duplicates
        self.allowed = np.empty(0, np.int64)
        self._count = 0
        self._share = 0.0

    def leave_out(self, records: Array, repeated: Array) -> None:
        survey = self._survey
        if self._settings.allow_leaks:
            self.allowed = np.union1d(self.allowed, records)
        elif len(records):
            trained = np.count_nonzero((survey.fates == Fate.KEPT) & (self._given == TRAIN))
            self._count += len(records)
            self._share += (1 - self._share) * len(records) / int(trained)
            first = f"{survey.origin(records[0])} does {survey.origin(repeated[0])}"
            check_leaks(self._count, self._share, first, self._settings)
            survey.fates[records] = Fate.DUPLICATE
            self.duplicates = self.duplicates.with_leaks(records, repeated)
