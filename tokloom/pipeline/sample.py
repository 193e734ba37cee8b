"""The sample stage: reads, checks, filters, de-duplicates, samples and splits the sources' records."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

import numpy as np

from tokloom.core.errors import UserError
from tokloom.core.wording import plural
from tokloom.curation.choosing import choose
from tokloom.curation.copies import count_copies
from tokloom.curation.duplicates import LEAKED, NEAR
from tokloom.curation.filters.rules import Filters
from tokloom.curation.listing import list_duplicates, list_filtered, list_rejected
from tokloom.curation.meta import RecordCounts, SampleMeta, SourceMeta, filter_listing
from tokloom.curation.survey import Fate, Survey, survey_sources, unchanged
from tokloom.curation.writing import write_records
from tokloom.files.storage import sha256
from tokloom.files.streams import forget_cursors
from tokloom.pipeline.job import open_sources, with_objective
from tokloom.pipeline.links import refuse_untracked_links
from tokloom.pipeline.run import Run
from tokloom.sources.account import FieldAccount
from tokloom.sources.fields import plain_name
from tokloom.sources.source import Source
from tokloom.store.arrays import Array
from tokloom.store.kept import column_types
from tokloom.store.ledger import (
    Ledger,
    UnusedField,
    check_reasons,
    refuse_needed,
    skipped_lines,
    unused_lines,
)
from tokloom.store.manifest import MANIFEST, Shard
from tokloom.store.record import SPLITS, Kind, kind_counts
from tokloom.store.store import StoreWriter

SPLIT_AGAIN = "sample.val_share with sample.own_splits: replace would split the source again"


def sample(run: Run, *, hold_out: bool = True, preview: bool = False) -> str:
    """Without `hold_out` every record is in train, for an output that has no splits.

    A `preview` goes on past unused fields, which are in the manifest, and its filters see only the sample.
    """
    refuse_untracked_links("sample", run.settings.data)
    sources = run.sources or open_sources(run.settings, run.data, run.runner)
    settings = with_objective(run.settings, sources)
    filters = Filters(settings, str(run.data))
    reading = run.runner.reading(max(source.reader_memory for source in sources), in_workers=True)
    with reading, run.writer("sample") as writer, unchanged(sources):
        survey = survey_sources(run.runner, sources, settings.sample_size == "all")
        unused = {name: _unused(account, name, filters) for name, account in survey.fields.items()}
        for fields in () if preview else unused.values():
            refuse_needed(fields)
        skipped = {source.name: source.skipped | survey.fields[source.name].skipped for source in sources}
        with _listing(writer, "skipped") as file:
            file.writelines(map(skipped_lines, skipped, skipped.values()))
        images, duplicates, splits = choose(survey, filters, settings, str(run.data), hold_out, preview)
        forget_cursors()  # the second pass may open the same files again

        with _listing(writer, "rejected") as file:
            list_rejected(survey, images, rejected := Ledger(file))
        check_reasons(rejected.reasons, len(survey.fates), settings.sample)
        with _listing(writer, "filtered") as file:
            filtered = list_filtered(survey, images, filters, file)
        with _listing(writer, "duplicates") as file:
            list_duplicates(survey, duplicates, file)
        if not (survey.fates == Fate.KEPT).any():
            if filtered:
                raise UserError(f"filter: no record is left; loosen it{filter_listing(filtered)}")
            raise UserError(f"source: no record can be used; fix them{rejected.listing()}")

        with writer.inner("records") as record_store:
            write_records(survey, images, splits, record_store)
        _refuse_mixed(record_store.shards)
        with writer.inner("images") as image_store:
            image_counts = images.write_images(splits, image_store)
        writer.meta = SampleMeta(
            *_counts(survey.fates, splits),
            sources=[_account(source, survey, splits, unused[source.name]) for source in sources],
            rejected=rejected.reasons,
            images=image_counts,
            inputs={store.kind: sha256(store.folder / MANIFEST) for store in (record_store, image_store)},
            kept=column_types([account.kept for account in survey.fields.values()]),
            filtered=filtered,
            contaminated=filters.contaminated,
            rewritten=filters.rewritten,
            near_duplicates=duplicates.count_of(NEAR),
            leaks=duplicates.count_of(LEAKED),
            copies=count_copies(survey, images, splits),
            skipped=sum(map(len, skipped.values())),
        )
    return _summary(run, writer.meta, rejected)


@contextmanager
def _listing(writer: StoreWriter, name: str) -> Iterator[BinaryIO]:
    with open(writer.folder / f"{name}.jsonl", "wb") as file:
        yield file
    writer.adopt_file(f"{name}.jsonl")


def _unused(account: FieldAccount, source: str, filters: Filters) -> list[UnusedField]:
    """A column that a condition reads is used."""
    read = {plain_name(condition.column) for condition in filters.conditions}
    return [field for field in account.unused(source) if plain_name(field.name) not in read]


def _refuse_mixed(shards: list[Shard]) -> None:
    kinds = kind_counts(shards)
    if kinds[Kind.PAIR] and kinds[Kind.LABELLED]:
        both = f"{plural(kinds[Kind.PAIR], 'pair')} and {plural(kinds[Kind.LABELLED], 'labelled answer')}"
        raise UserError(f"source: {both}, which no trainer takes together; give each kind a run of its own")


def _counts(fates: Array, splits: Array) -> tuple[RecordCounts, dict[str, int]]:
    """The records of each fate, and the kept records of each split."""
    records = RecordCounts(len(fates), *(int(np.count_nonzero(fates == fate)) for fate in Fate))
    kept = splits[fates == Fate.KEPT]
    return records, {name: int(np.count_nonzero(kept == at)) for at, name in enumerate(SPLITS)}


def _account(source: Source, survey: Survey, splits: Array, unused: list[UnusedField]) -> SourceMeta:
    spans = [piece.span for piece in survey.pieces if piece.source == source.name]
    span = slice(spans[0].start, spans[-1].stop)
    return SourceMeta(source.name, source.found, *_counts(survey.fates[span], splits[span]), unused)


def _summary(run: Run, meta: SampleMeta, rejected: Ledger) -> str:
    records, images, wanted = meta.records, meta.images, run.settings.sample_size
    by_split = ", ".join(f"{count:,} {name}" for name, count in meta.splits.items() if count)
    pictured = f", with {plural(images.distinct, 'distinct image')}" if images.distinct else ""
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
    if rejected:
        lines.append(f"rejected {len(rejected):,}, listed in sample/rejected.jsonl:{rejected.listing()}")
    return "\n  ".join(lines)
