"""Decides each record's fate: the filters, then de-duplication, then sampling."""

from functools import partial

from tokloom.core.settings import FilterSettings, Settings
from tokloom.core.terminal import log
from tokloom.core.wording import plural
from tokloom.curation.duplicates import Duplicates, drop_duplicates
from tokloom.curation.filters.rules import Filters
from tokloom.curation.images import Images
from tokloom.curation.sampling import take_sample
from tokloom.curation.splits import keeps_own_splits
from tokloom.curation.survey import Fate, Survey
from tokloom.curation.writing import splits_of


def choose(
    survey: Survey, filters: Filters, settings: Settings, data: str, hold_out: bool, preview: bool
) -> tuple[Images, Duplicates]:
    """A `preview` takes the sample first, so that slow filters look at no more than that."""
    images, size = Images(survey, data, settings.filter), settings.sample_size
    splits = partial(splits_of, survey, images, settings if hold_out else None)
    is_sampled = size != "all" and size < len(survey.fates)
    is_partial = preview and is_sampled and settings.filter != FilterSettings()
    if is_partial:
        take_sample(survey, None, int(size), settings.seed)
    only = survey.fates == Fate.KEPT if is_partial else None
    filters.apply(survey, only)
    filters.decontaminate(survey, splits)
    duplicates = Duplicates()
    if settings.sample.dedup:
        duplicates = drop_duplicates(survey, images, settings, hold_out, only)
    if size == "all" or is_partial:
        records = images.records(Fate.KEPT)
        survey.fates[records] = images.verdicts(records)
    else:
        take_sample(survey, images, size, settings.seed)

    moved = images.share_splits(
        # Negatives are other records' positives, so they would join all records into one group.
        linked=settings.objective != "contrastive",
        by_look=settings.sample.dedup == "near",
        own_splits_kept=hold_out and keeps_own_splits(settings.sample),
    )
    if moved:
        log.warning(
            f"sample.dedup: near moved {plural(moved, 'record')} into val or test, where the source has a "
            "copy of the same photo"
        )
    filters.decontaminate(survey, splits)  # a record's group of images may have drawn another split
    return images, duplicates
