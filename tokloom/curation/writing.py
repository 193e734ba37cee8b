"""The last pass of `sample`: workers make the shards of `sample/records`."""

import hashlib
from functools import partial

import numpy as np
import pyarrow as pa

from tokloom.curation.images import Images
from tokloom.curation.selections import Selection, map_selections
from tokloom.curation.survey import RECORDS, ROWS, Fate, Survey, select_records
from tokloom.runner.cache import Cache
from tokloom.store.arrays import Array
from tokloom.store.manifest import Shard
from tokloom.store.store import StoreWriter, serialise


def write_records(survey: Survey, images: Images, splits: Array, writer: StoreWriter) -> None:
    """`splits` has an element for every record."""
    make, kept = partial(_kept, survey.runner.cache), survey.having(Fate.KEPT)
    for shard, folder, origins in map_selections(
        survey, make, kept, images, lambda at: splits[survey.pieces[at].span]
    ):
        writer.copy_shard(shard, folder, {"origins.arrow": origins})


def _kept(cache: Cache, selection: Selection) -> tuple[Shard, str, bytes]:
    """Origins shift with every insertion, so unlike the content they are not kept in the work cache."""
    origins, _ = serialise(selection.origins(selection.extra))
    return *_content(cache, selection, selection.surveyed.result.read(ROWS)), origins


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
