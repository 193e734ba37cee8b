"""The second pass of `sample`: workers make the shards of `sample/records` and the lines of rejected.jsonl.

A worker gets a run of consecutive pieces, since a compressed file is read cheaply only in order.
"""

import hashlib
import io
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from tokloom.core.settings import Settings
from tokloom.core.terminal import log
from tokloom.curation.images import Images
from tokloom.curation.splits import assign_splits, leak_warning, leaks, own_splits
from tokloom.curation.survey import RECORDS, ROWS, Fate, Survey, Surveyed, select_records
from tokloom.runner.cache import Cache
from tokloom.runner.memory import text_memory
from tokloom.runner.workers import map_batch
from tokloom.store.arrays import Array
from tokloom.store.ledger import Ledger, origin_at
from tokloom.store.manifest import Shard
from tokloom.store.store import StoreWriter, serialise
from tokloom.store.tables import column, numbers

T = TypeVar("T")

RUN_BYTES = 32 * 2**20
RECORD_BYTES = 1024  # what a chosen record adds to a run's size, so that a run's results stay small


class Selection(NamedTuple):
    """Some records of a piece, and the checks of their images, end to end."""

    surveyed: Surveyed
    chosen: Array  # bool, for each record of the piece
    checks: pa.Table | None

    def of_images(self, rows: pa.Table, name: str) -> list[list[Any]]:
        """For each chosen record, its images' values in one column of the checks."""
        values = iter(self.checks[name].to_pylist() if self.checks else ())
        lengths = np.diff(numbers(rows["images"].chunk(0).offsets))[self.chosen]
        return [[next(values) for _ in range(length)] for length in lengths.tolist()]

    def origins(self, rows: pa.Table, splits: Array) -> pa.Table:
        chosen = np.flatnonzero(self.chosen)
        return self.surveyed.numbering.origins(rows, self.surveyed.piece.first_line, splits, chosen)


def _map_runs(survey: Survey, images: Images, fate: Fate, function: Callable[[Selection], T]) -> Iterator[T]:
    """`function` on the workers, for each piece that has records of this fate."""
    records = images.records(fate)
    rows = images.rows(records)

    def runs() -> Iterator[list[Selection]]:
        run, size = [], 0
        for surveyed in survey.pieces:
            if count := np.count_nonzero(chosen := survey.fates[surveyed.span] == fate):
                start, stop = rows.offsets[records.searchsorted([surveyed.span.start, surveyed.span.stop])]
                checks = images.checks.take(column(rows.values[start:stop])) if stop > start else None
                run.append(Selection(surveyed, chosen, checks))
                size += surveyed.piece.size + RECORD_BYTES * int(count)
            if run and (size > RUN_BYTES or surveyed is survey.pieces[-1]):
                yield run
                run, size = [], 0

    memory = max(text_memory(surveyed.piece.size) for surveyed in survey.pieces)
    for results in survey.runner.spread(partial(map_batch, function), runs(), memory=memory, in_worker=True):
        yield from results


def list_rejected(survey: Survey, images: Images, ledger: Ledger) -> None:
    for lines, part in _map_runs(survey, images, Fate.REJECTED, _rejected):
        ledger.extend(part, lines.getvalue())


def _rejected(selection: Selection) -> tuple[io.BytesIO, Ledger]:
    rows, lines = selection.surveyed.result.read(ROWS), io.BytesIO()
    origins, ledger = selection.origins(rows, own_splits(rows)), Ledger(lines)
    errors = rows["error"].take(column(np.flatnonzero(selection.chosen))).to_pylist()
    for at, image_errors in enumerate(selection.of_images(rows, "error")):
        ledger.add(origin_at(origins, at), errors[at] or next(filter(None, image_errors), ""))
    return lines, ledger


def write_records(survey: Survey, images: Images, settings: Settings | None, writer: StoreWriter) -> Array:
    """uint8: the split of every record that is kept. Without `settings` all are in train."""
    splits, moved = np.zeros(len(survey.fates), np.uint8), 0
    make = partial(_kept, survey.runner.cache, settings)
    for shard, folder, origins, span, drawn, leaked in _map_runs(survey, images, Fate.KEPT, make):
        writer.copy_shard(shard, folder, {"origins.arrow": origins})
        splits[span], moved = drawn, moved + leaked
    if moved and settings:
        log.warning(leak_warning(moved, "sample.own_splits: replace", "set it to keep to hold them out"))
    return splits


def _kept(
    cache: Cache, settings: Settings | None, selection: Selection
) -> tuple[Shard, str, bytes, slice, Array, int]:
    """Origins shift with every insertion, so unlike the content they are not kept in the work cache."""
    surveyed, chosen, checks = selection
    rows = surveyed.result.read(ROWS)
    given, keys = own_splits(rows), numbers(rows["group"]).copy()
    if checks:
        grouped = zip(selection.of_images(rows, "key"), keys[chosen].tolist(), strict=True)
        keys[chosen] = [image_keys[0] if image_keys else key for image_keys, key in grouped]
    splits = assign_splits(given, keys, settings) if settings else np.zeros_like(given)
    origins, _ = serialise(selection.origins(rows, splits))
    return (
        *_content(cache, selection, rows),
        origins,
        surveyed.span,
        splits,
        leaks(given[chosen], splits[chosen]),
    )


def _content(cache: Cache, selection: Selection, rows: pa.Table) -> tuple[Shard, str]:
    """The shard of the chosen records, and its folder in the work cache."""
    surveyed, chosen, _ = selection
    shard, folder, *_ = surveyed.result
    if RECORDS in shard.files and chosen.all():
        return Shard(shard.entries, {RECORDS: shard.files[RECORDS]}, shard.summary["records"]), folder
    hashes = selection.of_images(rows, "hash")
    # The survey's key covers the piece and the code of `select_records`.
    key = hashlib.sha256(f"{surveyed.result.key}{hashes}".encode() + chosen.tobytes()).hexdigest()[:40]
    if (selected := cache.get(key)) is None:
        output = select_records(surveyed, np.flatnonzero(chosen), hashes)
        selected = cache.put(key, output.entries, output.files, output.summary)
    return selected, cache.path(key)
