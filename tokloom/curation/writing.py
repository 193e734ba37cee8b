"""The last pass of `sample`: workers make the shards of `sample/records`."""

import hashlib
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tokloom.core.settings import Settings
from tokloom.core.terminal import log
from tokloom.curation.images import Images
from tokloom.curation.selections import Selection, map_selections
from tokloom.curation.splits import assign_splits, follow_images, leak_warning, leaks, own_splits
from tokloom.curation.survey import RECORDS, ROWS, Fate, Survey, select_records
from tokloom.runner.cache import Cache
from tokloom.store.arrays import Array
from tokloom.store.manifest import Shard
from tokloom.store.store import StoreWriter, serialise
from tokloom.store.tables import numbers, take


class _Written(NamedTuple):
    """The kept records of one piece."""

    shard: Shard
    folder: str  # in the work cache
    origins: bytes
    span: slice
    splits: Array  # for every record in that span
    leaked: int  # from the source's own val or test into train


def write_records(survey: Survey, images: Images, settings: Settings | None, writer: StoreWriter) -> Array:
    """uint8: the split of every record that is kept. Without `settings` all are in train."""
    splits, moved = np.zeros(len(survey.fates), np.uint8), 0
    make = partial(_kept, survey.runner.cache, settings)
    made = map_selections(survey, make, survey.having(Fate.KEPT), images)
    for shard, folder, origins, span, drawn, leaked in made:
        writer.copy_shard(shard, folder, {"origins.arrow": origins})
        splits[span], moved = drawn, moved + leaked
    if moved and settings:
        log.warning(leak_warning(moved, "sample.own_splits: replace", "set it to keep to hold them out"))
    return splits


def splits_of(survey: Survey, images: Images, settings: Settings | None, records: Array) -> Array:
    """uint8: the split that each of these few records would be written with now. They are rising."""
    if not settings:
        return np.zeros(len(records), np.uint8)
    given, keys = own_splits(survey.values("split", records)), survey.values("group", records)
    rows = images.rows(records)
    follow_images(given, keys, np.arange(len(records)), rows.lengths, take(images.checks, rows.values))
    return assign_splits(given, keys, settings)


def _kept(cache: Cache, settings: Settings | None, selection: Selection) -> _Written:
    """Origins shift with every insertion, so unlike the content they are not kept in the work cache."""
    surveyed, chosen, checks, _ = selection
    rows = surveyed.result.read(ROWS)
    given, keys = own_splits(numbers(rows["split"])), numbers(rows["group"]).copy()
    if checks:
        lengths = np.diff(numbers(rows["images"].chunk(0).offsets))[chosen]
        follow_images(given, keys, np.flatnonzero(chosen), lengths, checks)
    splits = assign_splits(given, keys, settings) if settings else np.zeros_like(given)
    origins, _ = serialise(selection.origins(splits))
    shard, folder = _content(cache, selection, rows)
    return _Written(shard, folder, origins, surveyed.span, splits, leaks(given[chosen], splits[chosen]))


def _content(cache: Cache, selection: Selection, rows: pa.Table) -> tuple[Shard, str]:
    """The shard of the chosen records, and its folder in the work cache."""
    surveyed, chosen, *_ = selection
    shard, folder, *_ = surveyed.result
    if "records" in shard.summary and chosen.all():
        return Shard(shard.entries, {RECORDS: shard.files[RECORDS]}, shard.summary["records"]), folder
    hashes = selection.of_images(rows, "hash")
    # The survey's key covers the piece and the code of `select_records`.
    key = hashlib.sha256(f"{surveyed.result.key}{hashes}".encode() + chosen.tobytes()).hexdigest()[:40]
    if (selected := cache.get(key)) is None:
        output = select_records(surveyed, np.flatnonzero(chosen), hashes)
        selected = cache.put(key, output.entries, output.files, output.summary)
    return selected, cache.path(key)
