"""Around the one pass: checkpoints, the status that a monitor reads, and putting the files into OUT."""

import dataclasses
import math
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from tokloom.core.errors import UserError
from tokloom.curation.survey import unchanged
from tokloom.export.formats import STREAM_FORMATS
from tokloom.export.meta import CorpusMeta
from tokloom.files import storage
from tokloom.pipeline.tokenise import fast_or_reference
from tokloom.runner.runner import Reuse, Runner
from tokloom.shortcuts.corpus import Corpus, HeldOut, write_corpus
from tokloom.shortcuts.status import STATUS, Status, StatusFile, read_status
from tokloom.sources.mapping import Mapped
from tokloom.store.manifest import MANIFEST
from tokloom.store.publish import STATE, refuse_edited, refuse_foreign, written_files
from tokloom.store.store import Store, StoreWriter


class Checkpoints(NamedTuple):
    folder: str | None = None  # None keeps them in OUT
    keep: bool = True
    resume: bool = True


def tokenise_corpus(
    corpus: Corpus, out: str, checkpoints: Checkpoints, status: Status, show: Callable[[Status], None]
) -> tuple[CorpusMeta, Reuse]:
    """Write the corpus into `out`, a folder or a URL. An earlier result stays until the new one is whole."""
    out = storage.absolute(out)
    with ExitStack() as stack:
        stack.enter_context(storage.sole_writer(out))
        _refuse_running(out)
        refuse_foreign(out, {MANIFEST} - written_files(out, "corpus"))
        refuse_edited(out, "corpus")
        stack.callback(storage.remove_scratch, passing := f"{out}/{STATE}/scratch")
        work = (checkpoints.folder or f"{out}/{STATE}/checkpoints") if checkpoints.keep else passing
        board = stack.enter_context(StatusFile([out, *filter(None, [checkpoints.folder])], status))
        # Checkpoints are not held to a size limit: resuming needs them all.
        runtime = replace(corpus.settings.runtime, work_dir=work, work_max_gb=math.inf)
        # A shard must stay until it is written, which waits for its table's file to fill, and for the splits.
        keep = checkpoints.keep or corpus.holds_out or corpus.settings.export.formats[0] not in STREAM_FORMATS
        runner, used = Runner(runtime, reuse=checkpoints.resume, keep=keep, progress=False), set[str]()

        def advance(shard: Mapped) -> None:
            result, summary = shard.result, shard.result.shard.summary
            used.add(result.key)
            documents = result.shard.entries - len(summary["errors"])
            board.advance(documents, summary["tokens"], shard.piece.progress, result.reused)
            show(status)

        def attempt(corpus: Corpus, fast: bool) -> None:
            board.restart()
            with StoreWriter.replace(out, "corpus") as writer, unchanged([corpus.source]):
                write_corpus(corpus, runner, writer, fast, advance)

        with runner:
            try:
                fast_or_reference(runner, partial(attempt, corpus))
            except HeldOut:
                runner.keep = True
                runner.take_tally()
                fast_or_reference(runner, partial(attempt, dataclasses.replace(corpus, holds_out=True)))
        if not checkpoints.folder:
            runner.cache.trim(0, keep=used)
    return Store(out, CorpusMeta).meta, runner.take_tally()


def _refuse_running(out: str) -> None:
    """An object store has no locks, so the other run's status stands in for one."""
    if storage.is_url(out) and storage.exists(f"{out}/{STATUS}") and read_status(out).verdict == "alive":
        raise UserError(f"{out}: another tokloom run is writing here; wait for it, or write elsewhere")
