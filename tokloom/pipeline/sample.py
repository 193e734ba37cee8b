"""The sample stage: reads, checks, filters, de-duplicates, samples and splits the sources' records."""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

import numpy as np

from tokloom.core.errors import UserError
from tokloom.core.terminal import log
from tokloom.core.wording import plural
from tokloom.curation.choosing import choose
from tokloom.curation.copies import count_copies
from tokloom.curation.filters.rules import Filters
from tokloom.curation.listing import list_duplicates, list_filtered, list_rejected
from tokloom.curation.meta import RecordCounts, SampleMeta, SourceMeta, filter_listing
from tokloom.curation.survey import Fate, Survey, survey_sources, unchanged
from tokloom.curation.writing import write_records
from tokloom.files.storage import sha256
from tokloom.files.streams import forget_cursors
from tokloom.pipeline.run import Run
from tokloom.sources.account import FieldAccount
from tokloom.sources.fields import plain_name
from tokloom.sources.source import Source, open_source
from tokloom.store.arrays import Array
from tokloom.store.kept import column_types
from tokloom.store.ledger import Ledger, UnusedField, quiet_lines, warning_lines
from tokloom.store.manifest import MANIFEST, Shard
from tokloom.store.record import SPLITS, Kind, kind_counts
from tokloom.store.store import StoreWriter

SPLIT_AGAIN = "sample.val_share with sample.own_splits: replace would split the source again"


def sample(run: Run, *, hold_out: bool = True, warn: bool = True, preview: bool = False) -> str:
    """Without `hold_out` every record is in train, for an output that has no splits.

    Without `warn`, the caller tells the user of the unused fields, which are in the manifest.
    With `preview` the filters see only the sample.
    """
    settings, sources = run.settings, _open_sources(run)
    filters = Filters(settings, str(run.data))
    reading = run.runner.reading(max(source.reader_memory for source in sources), in_workers=True)
    with reading, run.writer("sample") as writer, unchanged(sources):
        survey = survey_sources(run.runner, sources, settings.sample_size == "all")
        unused = {name: _unused(account, name, filters) for name, account in survey.fields.items()}
        if warn:
            for fields in unused.values():
                for line in warning_lines(fields):
                    log.warning(line)
        images, duplicates = choose(survey, filters, settings, str(run.data), hold_out, preview)
        forget_cursors()  # the second pass may open the same files again

        with _listing(writer, "rejected") as file:
            list_rejected(survey, images, rejected := Ledger(file))
        rejected.check_share(
            len(rejected), len(survey.fates), settings.sample.max_rejected, "sample.max_rejected"
        )
        with _listing(writer, "filtered") as file:
            filtered = list_filtered(survey, images, filters, file)
        with _listing(writer, "duplicates") as file:
            list_duplicates(survey, duplicates, file)
        if not (survey.fates == Fate.KEPT).any():
            if filtered:
                raise UserError(f"filter: no record is left; loosen it{filter_listing(filtered)}")
            raise UserError(f"source: no record can be used; fix them{rejected.listing()}")

        with writer.inner("records") as record_store:
            splits = write_records(survey, images, settings if hold_out else None, record_store)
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
            near_duplicates=int(np.count_nonzero(~duplicates.is_exact)),
            copies=count_copies(survey, images, splits),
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


def _open_sources(run: Run) -> list[Source]:
    if not run.data.is_dir():
        fix = "give its folder as `data` and its name as `source`" if run.data.exists() else "check the path"
        raise UserError(f"data: {run.settings.data} is not a folder; {fix}")
    limit, objective = run.settings.runtime.max_memory_gb, run.settings.objective
    sources = [
        open_source(settings, str(run.data), objective=objective, max_memory_gb=limit, runner=run.runner)
        for settings in run.settings.sources
    ]
    name, count = Counter(source.name for source in sources).most_common(1)[0]
    if count > 1:
        raise UserError(f"source: {count} entries are called {name}; give each a `name` of its own")
    if "DVC_ROOT" in os.environ:
        for folder, inner, _ in os.walk(run.data):
            for link in filter(os.path.islink, (os.path.join(folder, name) for name in inner)):
                log.warning(
                    f"DVC does not look behind the linked folder {os.path.relpath(link)}; "
                    "after a change there, run `dvc repro -f sample`"
                )
    return sources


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
    lines = [
        f"sample: kept {records.kept:,} of {plural(records.read, 'record')} ({by_split}), with "
        f"{plural(images.distinct, 'distinct image')}; {run.runner.take_tally()}"
    ]
    for source in meta.sources:
        lines.append(f"{source.name}: " + "; ".join(f"{key} {value}" for key, value in source.found.items()))
        lines += quiet_lines(source.unused)
    if wanted != "all" and wanted > records.kept:
        lines.append(f"sample_size is {wanted:,} but only {records.kept:,} can be used, so all were taken")
    if images.in_two_splits and run.settings.objective == "contrastive":
        lines.append(
            f"{plural(images.in_two_splits, 'image')} in two splits, such as "
            f"{images.in_two_splits_first[0]}; a record's split follows its first image alone"
        )
    elif images.in_two_splits:
        lines.append(
            f"the source puts {plural(images.in_two_splits, 'image')} in two splits, such as "
            f"{images.in_two_splits_first[0]}; {SPLIT_AGAIN}"
        )
    if meta.copies.leaked:
        lines.append(meta.copies.leak_line)
    if not meta.splits["train"]:
        lines.append(f"no record is in train; {SPLIT_AGAIN}")
    lines += meta.curation_lines()
    if rejected:
        lines.append(f"rejected {len(rejected):,}, listed in sample/rejected.jsonl:{rejected.listing()}")
    return "\n  ".join(lines)
