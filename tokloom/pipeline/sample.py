"""The sample stage: reads, checks, filters, de-duplicates, samples and splits the sources' records."""

from collections.abc import Callable
from functools import partial

import msgspec
import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from tokloom.core.errors import UserError, plural
from tokloom.curation.batch import Measure, text_hashes
from tokloom.curation.catalogue import RECORDS, ROWS, Described, Entry, keep_content, records_shard, unchanged
from tokloom.curation.classes import classes_of
from tokloom.curation.duplicates import LEAKED, NEAR, count_copies
from tokloom.curation.exclusion import watched_files
from tokloom.curation.images import Encode
from tokloom.curation.listing import write_lists
from tokloom.curation.meta import RecordCounts, SampleMeta, SourceMeta, Status
from tokloom.curation.selection import Selection, select_records
from tokloom.pipeline.job import open_sources, with_objective
from tokloom.pipeline.run import Run, link_used_files, refuse_untracked_links
from tokloom.runner.cache import Cached, Output, Result, Task
from tokloom.sources.source import Source
from tokloom.store.arrays import Array
from tokloom.store.ledger import (
    listing,
    unused_lines,
)
from tokloom.store.manifest import Shard
from tokloom.store.record import CONTENT, SPLITS, Kind, RecordsMeta, kind_counts
from tokloom.store.tables import column_types, table, take
from tokloom.store.writer import StoreWriter, arrow_stream

SPLIT_AGAIN = "sample.val_share with sample.own_splits: replace would split the source again"


def sample(
    run: Run,
    *,
    hold_out: bool = True,
    preview: bool = False,
    early: Callable[[Run, set[str]], Encode | None] | None = None,
) -> str:
    """The options are those of `select_records`. `early` gives its `encode`, for these kinds of media."""
    refuse_untracked_links("sample", run.settings.data)
    sources = run.sources or open_sources(run.settings, run.data, run.runner)
    settings = with_objective(run.settings, sources)
    encode = early and early(run, {kind for source in sources for kind in source.modalities})
    # A small sample is parsed again, which spares a copy of all that is not in it.
    is_whole = settings.sample_size == "all"
    measures = {RECORDS: Measure(run.runner.cached(keep_content, "sample"))} if is_whole else {}
    with run.writer("sample", sum(source.size for source in sources)) as writer, unchanged(sources):
        selection = select_records(
            run.runner,
            sources,
            settings,
            run.data,
            measures,
            hold_out=hold_out,
            preview=preview,
            encode=encode,
        )
        catalogue, images, duplicates, splits, contaminated, *_ = selection
        rejected, filtered, skipped = write_lists(selection, sources, settings, writer)
        with writer.inner("records") as record_store:
            record_store.meta = RecordsMeta(settings.objective, classes_of(catalogue, sources))
            _write_records(selection, sources, record_store)
        _refuse_mixed(record_store.shards)
        with writer.inner("images") as image_store:
            image_counts = images.write_images(splits, image_store)
        writer.meta = SampleMeta(
            *_counts(catalogue.status, splits),
            sources=[_account(source, selection) for source in sources],
            rejected=rejected,
            images=image_counts,
            inputs={store.kind: store.digest for store in (record_store, image_store)},
            kept=column_types([account.kept for account in catalogue.fields.values()]),
            filtered=filtered,
            contaminated=contaminated,
            rewritten=sum(entry.summary["rewritten"] for entry in catalogue.entries),
            near_duplicates=duplicates.count_of(NEAR),
            leaks=duplicates.count_of(LEAKED),
            copies=count_copies(catalogue, images, splits),
            skipped=skipped,
        )
    excluded = (name for own in settings.filters for name in own.exclude)
    link_used_files(run, [file for name in excluded for file in watched_files(run.data, name)])
    return _summary(run, writer.meta)


def _write_records(selection: Selection, sources: list[Source], writer: StoreWriter) -> None:
    catalogue, checks = selection.catalogue, dict(selection.images.checks_by_entry(Status.KEPT))
    is_kept, select = catalogue.status == Status.KEPT, catalogue.runner.cached(_select, "sample")
    entries = [entry for entry in catalogue.entries if is_kept[entry.span].any()]
    # A shard that was stored as it was read serves if all of it is kept, and no image needs its hash.
    results = {
        entry.span.start: entry.results[RECORDS]
        for entry in entries
        if RECORDS in entry.results and entry.span.start not in checks and is_kept[entry.span].all()
    }
    others = [entry for entry in entries if entry.span.start not in results]
    tasks = [(entry, is_kept[entry.span], checks.get(entry.span.start)) for entry in others]
    for entry, (result,) in zip(others, catalogue.map(partial(_kept_shard, select), tasks), strict=True):
        results[entry.span.start] = result
    placed = [(entry.described, is_kept[entry.span], selection.splits[entry.span]) for entry in entries]
    readings = {source.name: msgspec.to_builtins(source.reading) for source in sources}
    for entry, origins in zip(entries, catalogue.map(_origins, placed), strict=True):
        shard, folder, *_ = results[entry.span.start]
        if reading := readings[entry.numbering.source]:
            shard = replace(shard, summary=shard.summary | {"reading": reading})
        writer.add_shard(shard, folder, {"origins.arrow": origins})


def _origins(task: tuple[Described, Array, Array]) -> bytes:
    """They shift with every insertion, so they are compressed, and not kept in the work cache."""
    described, is_kept, splits = task
    return bytes(arrow_stream(described.origins(np.flatnonzero(is_kept), splits), "zstd"))


def _kept_shard(select: Cached, task: tuple[Entry, Array, pa.Table | None]) -> tuple[Result]:
    """In a tuple, since the runner has counted this shard already."""
    entry, is_kept, checks = task
    chosen, hashes = np.flatnonzero(is_kept), checks["hash"].to_pylist() if checks else []
    return (select(Task([entry.results[ROWS].key, hashes, chosen.tobytes()], (entry, chosen, hashes))),)


def _select(entry: Entry, chosen: Array, image_hashes: list[str]) -> Output:
    """With each image's hash in place of its path."""
    records, hashes = take(entry.content().select(CONTENT.names), chosen), iter(image_hashes)
    columns = {name: records[name] for name in CONTENT.names}
    columns["images"] = [[next(hashes) for _ in paths] for paths in records["images"].to_pylist()]
    return records_shard(table(CONTENT, columns), text_hashes(records), is_checked=True)


def _counts(status: Array, splits: Array) -> tuple[RecordCounts, dict[str, int]]:
    """The records of each status, and the kept records of each split."""
    kept = splits[status == Status.KEPT]
    return RecordCounts.of(status), {
        name: int(np.count_nonzero(kept == at)) for at, name in enumerate(SPLITS)
    }


def _account(source: Source, selection: Selection) -> SourceMeta:
    span = selection.catalogue.span_of(source.name)
    counts = _counts(selection.catalogue.status[span], selection.splits[span])
    return SourceMeta(source.name, source.found, *counts, selection.unused[source.name])


def _refuse_mixed(shards: list[Shard]) -> None:
    kinds = kind_counts(shards)
    if kinds[Kind.PAIR] and kinds[Kind.LABELLED]:
        both = f"{plural(kinds[Kind.PAIR], 'pair')} and {plural(kinds[Kind.LABELLED], 'labelled answer')}"
        raise UserError(f"source: {both}, which no trainer takes together; give each kind a run of its own")


def _summary(run: Run, meta: SampleMeta) -> str:
    records, images, wanted = meta.records, meta.images, run.settings.sample_size
    by_split = ", ".join(f"{count:,} {name}" for name, count in meta.splits.items() if count)
    pictured = f", with {images}" if images.distinct else ""
    lines = [
        f"sample: kept {records.kept:,} of {plural(records.read, 'record')} ({by_split}){pictured}; "
        f"{run.runner.take_tally()}"
    ]
    for source in meta.sources:
        lines.append(f"{source.name}: " + "; ".join(f"{key} {value}" for key, value in source.found.items()))
        lines += unused_lines(source.unused)
    if meta.skipped:
        lines.append(f"skipped {plural(meta.skipped, 'file')}, listed in sample/skipped.jsonl")
    if records.not_sampled:
        lines.append("this is only a sample; sample_size: all takes every record")
    if wanted != "all" and wanted > records.kept:
        lines.append(f"sample_size is {wanted:,} but only {records.kept:,} can be used, so all were taken")
    if images.in_two_splits and not run.settings.sample.allow_leaks:
        lines.append(
            f"{plural(images.in_two_splits, 'image')} in two splits, such as "
            f"{images.in_two_splits_first[0]}: as a negative, or in both val and test"
        )
    for split, share in (("val", run.settings.sample.val_share), ("test", run.settings.sample.test_share)):
        if share and not meta.splits[split]:
            lines.append(f"no record is in {split}; raise sample.{split}_share, or add unrelated records")
    if not meta.splits["train"]:
        lines.append(f"no record is in train; {SPLIT_AGAIN}")
    lines += meta.curation_lines()
    if records.rejected:
        lines.append(
            f"rejected {records.rejected:,}, listed in sample/rejected.jsonl:{listing(meta.rejected)}"
        )
    return "\n  ".join(lines)
