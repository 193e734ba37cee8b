"""`tokloom tokenise`: the stages sample, tokenise and export, for a corpus whose text need not be kept.

The worker that reads a shard tokenises it at once, in place of storing its text. The export takes the ids of
the kept records straight from the work cache, and is all that the result holds.
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from msgspec.structs import asdict, replace

from tokloom.chat.findings import Changed
from tokloom.core.errors import UserError, plural
from tokloom.core.settings import SHORT_ROW, Settings, SourceSettings
from tokloom.core.terminal import log
from tokloom.curation.batch import Measure, RecordBatch
from tokloom.curation.catalogue import Catalogue, Described, unchanged
from tokloom.curation.listing import write_lists
from tokloom.curation.meta import RecordCounts, Status
from tokloom.curation.selection import select_records
from tokloom.export.documents import Documents, index_of, select_rows
from tokloom.export.formats.table import DOCUMENT_FORMATS
from tokloom.export.job import CorpusMeta
from tokloom.files import storage
from tokloom.objectives.tokenising import Options
from tokloom.pipeline.job import open_sources
from tokloom.pipeline.tokenise import LIBRARIES, check_text_max_len, fast_or_reference, within_reach
from tokloom.runner.cache import Output
from tokloom.runner.fingerprints import stage_digest, versions
from tokloom.runner.progress import Progress, sole_run
from tokloom.runner.runner import Reuse, Runner
from tokloom.sources.listing import split_location
from tokloom.sources.source import Source, open_source
from tokloom.store.arrays import Array, Ragged
from tokloom.store.manifest import MANIFEST
from tokloom.store.publish import STATE, refuse_edited, refuse_foreign, written_files
from tokloom.store.record import SPLITS
from tokloom.store.store import Store, read_file
from tokloom.store.writer import StoreWriter
from tokloom.tokenizer.engines import BATCH_SIZE, tokenise_texts
from tokloom.tokenizer.resolve import FLAGS, resolve
from tokloom.tokenizer.special import Spelt, end_with_eos, find_spelt, undecided
from tokloom.tokenizer.tokenizer import Loadable, saved_files

IDS, OFFSETS = "ids.npy", "ids_offsets.npy"


class Checkpoints(NamedTuple):
    folder: str | None = None  # None keeps them in OUT
    keep: bool = True
    resume: bool = True


class Corpus(NamedTuple):
    """Settings with their source and tokenizer opened."""

    settings: Settings
    source: Source
    loadable: Loadable
    # These two never change a byte.
    batch_size: int = BATCH_SIZE
    files_per_shard: int | None = None

    @classmethod
    def open(cls, settings: Settings) -> "Corpus":
        with Runner.temporary(settings.runtime) as runner:
            (source,) = open_sources(settings, settings.data, runner, text_only=True)
        if source.pinned:
            settings = replace(settings, source=replace(settings.sources[0], path=source.pinned))
        loadable = resolve(settings.tokenise, FLAGS)
        check_text_max_len(settings, loadable.tokenizer)
        context, max_len = loadable.profile.context, settings.pack.max_len
        if settings.model and context and max_len == "auto":
            settings = replace(settings, pack=replace(settings.pack, max_len=min(context, SHORT_ROW)))
        elif settings.model and context and int(max_len) > context:
            raise UserError(
                f"--max-seq-length: {settings.model} takes {context:,} tokens; lower it, or name only "
                "its tokenizer, with --tokenizer"
            )
        return cls(settings, source, loadable)

    @property
    def eos(self) -> int | None:
        """The id to append to each document, if any."""
        tokenizer = self.loadable.tokenizer
        if not self.settings.pack.append_eos or tokenizer.adds_own_eos:
            return None
        return tokenizer.need_eos("--eos-token", "pass --no-append-eos")


def open_corpus(location: str, settings: SourceSettings) -> Source:
    """The text at a file, folder or glob. `settings.path` is not used."""
    data, path = split_location(location)
    return open_source(replace(settings, path=path), data, text_only=True)


def tokenise_corpus(
    corpus: Corpus, out: str, checkpoints: Checkpoints, progress: Progress
) -> tuple[CorpusMeta, Reuse]:
    """Write the corpus into `out`, a folder or a URL. An earlier result stays until the new one is whole."""
    with ExitStack() as stack:
        stack.enter_context(sole_run(out))
        refuse_foreign(out, {MANIFEST} - written_files(out, "corpus"))
        refuse_edited(out, "corpus")
        stack.callback(storage.remove_scratch, passing := f"{out}/{STATE}/scratch")
        work = (checkpoints.folder or f"{out}/{STATE}/checkpoints") if checkpoints.keep else passing
        # Checkpoints are not held to a size limit: resuming needs them all.
        runtime = replace(corpus.settings.runtime, work_dir=work, work_max_gb=math.inf)
        with Runner(runtime, reuse=checkpoints.resume, progress=stack.enter_context(progress)) as runner:
            runner.folders.append(out)
            fast_or_reference(runner, partial(_write, corpus, runner, out))
        if not checkpoints.folder:
            runner.cache.trim(0, keep=runner.used)
    return Store(out, CorpusMeta).meta, runner.take_tally()


def _write(corpus: Corpus, runner: Runner, out: str, fast: bool) -> None:
    settings, source, tokenizer = corpus.settings, corpus.source, corpus.loadable.tokenizer
    options = Options("next_token", settings.text_max_len, (settings.tokenise.prefix, ""), "all", fast)
    if source.reading.formatted:
        options = options._replace(formatted=True, prefixes=("", ""))
    loadable, resident = within_reach(runner, corpus.loadable)
    call, args = (
        runner.cached(tokenise_batch, "tokenise", LIBRARIES),
        (loadable, options, corpus.eos, corpus.batch_size),
    )
    ids = {IDS: Measure(call, args, [tokenizer, options, corpus.eos, stage_digest("sample")], resident)}
    is_whole = settings.sample_size == "all"
    with (
        runner.progress.stage("tokenise", source.size),
        StoreWriter.replace(out, "corpus") as writer,
        unchanged([source]),
    ):
        selection = select_records(
            runner, [source], settings, source.data, ids if is_whole else {}, max_files=corpus.files_per_shard
        )
        catalogue = selection.catalogue
        rejected, _, skipped = write_lists(selection, [source], settings, writer)
        for name in [name for name, file in writer.files.items() if not file.size]:
            del writer.files[name]
            storage.remove(f"{writer.folder}/{name}")
        is_kept = catalogue.status == Status.KEPT
        if not is_whole:
            catalogue.measure(
                ids, entries=[entry for entry in catalogue.entries if is_kept[entry.span].any()]
            )
        runner.renew_workers()
        if source.reading.formatted is None:
            _refuse_undecided(source, catalogue)
        parts = list(_documents(catalogue, is_kept, selection.splits))
        written = DOCUMENT_FORMATS[settings.export.formats[0]].write_documents(
            parts, tokenizer.vocab_size, settings, runner, writer
        )
        for name, content in saved_files(corpus.loadable).items():
            writer.write_file(f"tokenizer/{name}", content)
        counts = asdict(RecordCounts.of(catalogue.status))
        writer.meta = CorpusMeta(
            **asdict(
                replace(
                    written,
                    records={key: count for key, count in counts.items() if count or key == "rejected"},
                )
            ),
            name=settings.tokenise.tokenizer,
            tokenizer=tokenizer,
            appended_eos=corpus.eos,
            val_share=settings.sample.val_share,
            test_share=settings.sample.test_share,
            own_splits=settings.sample.own_splits,
            seed=settings.seed,
            found=source.found,
            versions=versions("transformers", "tokenizers"),
            rejected=rejected,
            unused=selection.unused[source.name],
            skipped=skipped,
            text_max_len=settings.text_max_len,
            prefix=settings.tokenise.prefix,
            rewritten=sum(entry.summary["rewritten"] for entry in catalogue.entries),
            context=corpus.loadable.profile.context if settings.pack.max_len == "auto" else None,
        )


def tokenise_batch(
    batch: RecordBatch, loadable: Loadable, options: Options, eos: int | None, batch_size: int
) -> Output:
    """Of all records, so that other filters, shares or seeds reuse the ids."""
    texts = [text and options.prefixes[0] + text for _, text in batch.records]
    ids, cut, notes = tokenise_texts(
        loadable,
        texts,
        options.max_len,
        fast=options.fast,
        batch_size=batch_size,
        formatted=options.formatted,
    )
    lacking, summary = batch.wanted, dict[str, Any]()
    if options.formatted:
        lacking = lacking & ~(end_with_eos(loadable.tokenizer, texts) & (cut == 0))
    elif spelt := find_spelt(loadable, texts):
        summary["spelt"] = list(spelt)
    if eos is not None:
        ids = ids.append(eos, lacking)
    return Output(
        len(texts), ids.files("ids"), summary | {"tokens": len(ids.values)}, tuple(notes), is_passing=True
    )


def _refuse_undecided(source: Source, catalogue: Catalogue) -> None:
    """If few records spell a special token, they stay text."""
    tokenised = [(entry, entry.results[IDS].shard) for entry in catalogue.entries if IDS in entry.results]
    spelt = [
        (entry, Spelt(*shard.summary["spelt"])) for entry, shard in tokenised if "spelt" in shard.summary
    ]
    if spelt:
        entry, (_, row, token) = spelt[0]
        count, first = sum(one.records for _, one in spelt), str(catalogue.origin(entry.span.start + row))
        if question := undecided(
            source.name, count, sum(shard.entries for _, shard in tokenised), first, token
        ):
            raise UserError(f"{question}; here that is -S source.formatted=true or false")
        log.info(f"{first}: {Changed.SPECIAL_AS_TEXT} ({plural(count, 'record')}, like {token})")


def _documents(catalogue: Catalogue, is_kept: Array, splits: Array) -> Iterator[Documents]:
    for number, split in enumerate(SPLITS):
        is_own = is_kept & (splits == number)
        for entry in catalogue.entries if is_own.any() else ():
            if len(rows := is_own[entry.span].nonzero()[0].astype(np.int32)):
                ids = entry.results[IDS]
                tokens = ids.shard.summary["tokens"] * len(rows) // ids.shard.entries
                index = partial(_index, ids.folder, entry.described)
                yield Documents(split, partial(_ids, ids.folder), index, rows, tokens)


def _ids(folder: str, rows: Array) -> Ragged:
    return select_rows(Ragged(read_file(f"{folder}/{IDS}"), read_file(f"{folder}/{OFFSETS}")), rows)


def _index(folder: str, described: Described, rows: Array) -> pa.Table:
    return index_of(described.origins(rows), np.diff(read_file(f"{folder}/{OFFSETS}"))[rows])
