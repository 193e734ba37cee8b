"""`tokloom tokenise`: a text corpus in one pass, from the same settings and functions as the stages.

The stages keep a copy of the text between `sample` and `tokenise`. Here one worker reads a piece and
tokenises it at once, and the export takes the ids straight from the work cache.
"""

import glob
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from msgspec.structs import asdict, replace

from tokloom.core.errors import UserError
from tokloom.core.settings import SHORT_ROW, Settings, SourceSettings
from tokloom.curation.splits import has_shares
from tokloom.export.documents import Documents, index_of
from tokloom.export.formats import DOCUMENT_FORMATS
from tokloom.export.meta import CorpusMeta
from tokloom.files import storage
from tokloom.pipeline.tokenise import LIBRARIES, within_reach
from tokloom.runner.fingerprints import version
from tokloom.runner.runner import Runner
from tokloom.runner.tasks import Output
from tokloom.runner.workers import Workers
from tokloom.shortcuts.corpus_shard import tokenise_piece
from tokloom.shortcuts.corpus_splits import LEFT_OUT, Tokenised, corpus_splits
from tokloom.sources.account import FieldAccount
from tokloom.sources.mapping import Mapped, map_pieces
from tokloom.sources.origins import Numbering
from tokloom.sources.source import Source, open_source
from tokloom.store.arrays import Array
from tokloom.store.ledger import Ledger, check_reasons, origin_at, refuse_needed, skipped_lines
from tokloom.store.record import SPLITS, TRAIN, Origin
from tokloom.store.store import StoreWriter
from tokloom.text.engines import BATCH_SIZE
from tokloom.text.resolve import FLAGS, resolve
from tokloom.text.tokenizer import Loadable, saved_files


class HeldOut(Exception):
    """A document's own field holds it out, and those that were written before it may repeat it."""


@dataclass(frozen=True)
class Corpus:
    """Settings with their source and tokenizer opened."""

    settings: Settings
    source: Source
    loadable: Loadable
    holds_out: bool  # then no document's split is known before all have been read
    # These two never change a byte.
    batch_size: int = BATCH_SIZE
    files_per_shard: int | None = None

    @classmethod
    def open(cls, settings: Settings) -> "Corpus":
        with (
            tempfile.TemporaryDirectory() as work,
            Runner(replace(settings.runtime, work_dir=work, scheduler=None)) as runner,
        ):
            limit = settings.runtime.max_memory_gb
            source = open_source(
                settings.sources[0], settings.data, text_only=True, max_memory_gb=limit, runner=runner
            )
        loadable = resolve(settings.tokenise, FLAGS)
        context, max_len = loadable.profile.context, settings.pack.max_len
        if settings.model and context and max_len == "auto":
            settings = replace(settings, pack=replace(settings.pack, max_len=min(context, SHORT_ROW)))
        elif settings.model and context and int(max_len) > context:
            raise UserError(
                f"--max-seq-length: {settings.model} takes {context:,} tokens; lower it, or name only "
                "its tokenizer, with --tokenizer"
            )
        is_named = any(entry.layout.split > TRAIN for entry in source.entries)
        return cls(settings, source, loadable, is_named or has_shares(settings.sample))

    @property
    def eos(self) -> int | None:
        """The id to append to each document, if any."""
        tokenizer = self.loadable.tokenizer
        if not self.settings.pack.append_eos or tokenizer.adds_own_eos:
            return None
        return tokenizer.need_eos("--eos-token", "pass --no-append-eos")

    def map(self, runner: Runner, function: Callable[..., Output], fast: bool) -> Iterator[Mapped]:
        """`function(piece, loadable, eos, fast, batch_size)` for each piece."""
        loadable = within_reach(runner, self.loadable)
        key, args = [loadable.tokenizer, self.eos, fast], (loadable, self.eos, fast, self.batch_size)
        return map_pieces(
            runner, self.source, function, key, args, libraries=LIBRARIES, max_files=self.files_per_shard
        )


def split_location(location: str) -> tuple[str, str]:
    """A file, folder or glob as a data folder and a path in it."""
    if storage.exists(location) or not glob.has_magic(location):
        if not storage.exists(location):
            raise UserError(f"{location}: no such file or folder")
        whole = storage.absolute(location)
        folder, _, name = whole.rpartition("/")
        is_folder = storage.size(whole) is None if storage.is_url(whole) else os.path.isdir(whole)
        return (whole, ".") if is_folder else (folder or "/", name)
    fixed = re.split(r"[*?\[]", location)[0]
    folder = fixed[: fixed.rfind("/") + 1]
    return storage.absolute(folder or "."), location[len(folder) :]


def open_corpus(location: str, settings: SourceSettings) -> Source:
    """The text at a file, folder or glob. `settings.path` is not used."""
    data, path = split_location(location)
    return open_source(replace(settings, path=path), data, text_only=True)


class _Described(NamedTuple):
    """A shard's records, by what becomes of them."""

    parts: list[Documents]
    rejected: list[tuple[Origin, str]]


def _describe(task: tuple[Tokenised, Array]) -> _Described:
    (result, first_line, numbering, _), splits = task
    rows, errors = result.read("rows.arrow"), dict(result.shard.summary["errors"])
    lengths, valid = np.diff(result.read("ids_offsets.npy")), np.ones(len(rows), bool)
    valid[list(errors)] = False
    origins, parts = partial(numbering.origins, rows, first_line, splits), []
    for number in np.unique(splits[valid & (splits != LEFT_OUT)]).tolist():
        members = np.flatnonzero(valid & (splits == number))
        parts.append(
            Documents(SPLITS[number], result.folder, members, index_of(origins(members), lengths[members]))
        )
    bad = origins(np.flatnonzero(~valid)) if errors else None
    rejected = [(origin_at(bad, at), reason) for at, reason in enumerate(errors.values())]
    return _Described(parts, rejected)


def write_corpus(
    corpus: Corpus, runner: Runner, writer: StoreWriter, fast: bool, advance: Callable[[Mapped], None]
) -> None:
    """Fill a store with the corpus in its export format. `advance` is told of each finished shard."""
    settings, tokenizer = corpus.settings, corpus.loadable.tokenizer
    sample, listing = settings.sample, writer.folder / "rejected.jsonl"
    count, leaks = 0, list[bytes]()
    fields = FieldAccount(corpus.source.given)

    def shards() -> Iterator[Tokenised]:
        nonlocal count
        numbering = Numbering(corpus.source.name)
        for piece, result in corpus.map(runner, tokenise_piece, fast):
            fields.add(result.shard.summary["fields"], piece.first_line)
            yield Tokenised(result, piece.first_line, numbering, slice(count, count + result.shard.entries))
            count, numbering = count + result.shard.entries, numbering.after(result.shard.summary["ending"])
            advance(Mapped(piece, result))

    def with_splits() -> Iterator[tuple[Tokenised, Array]]:
        nonlocal leaks
        if not corpus.holds_out:
            for shard in shards():
                if shard.result.shard.summary["held_out"]:
                    raise HeldOut
                yield shard, np.zeros(shard.result.shard.entries, np.uint8)
        elif tokenised := list(shards()):
            splits, leaks = corpus_splits(tokenised, sample)
            yield from ((shard, splits[shard.span]) for shard in tokenised)

    def documents() -> Iterator[Documents]:
        for described in workers.map_nearby(_describe, with_splits()):
            for origin, reason in described.rejected:
                rejected.add(origin, reason)
            yield from described.parts

    with open(listing, "wb") as file, Workers.open(runner, writer.folder, [], corpus.source.size) as workers:
        rejected, form = Ledger(file), DOCUMENT_FORMATS[settings.export.formats[0]]
        with runner.reading(corpus.source.reader_memory, in_workers=False):
            written = form.write_documents(documents(), tokenizer.vocab_size, settings, workers, writer)
    unused = fields.unused(corpus.source.name) if count else []
    refuse_needed(unused)
    check_reasons(rejected.reasons, count, sample, flags=True)
    if count == len(rejected):
        raise UserError(
            f"{corpus.source.name}: holds no documents; name a file that has some{rejected.listing()}"
        )
    if leaks:
        writer.write_file("duplicates.jsonl", b"".join(leaks))
    if rejected:
        writer.adopt_file(listing.name)
    else:
        listing.unlink()
    if skipped := corpus.source.skipped | fields.skipped:
        writer.write_file("skipped.jsonl", skipped_lines(corpus.source.name, skipped))
    for name, content in saved_files(corpus.loadable).items():
        writer.write_file(f"tokenizer/{name}", content)
    records = {"read": count, "kept": count - len(rejected) - len(leaks), "rejected": len(rejected)}
    records |= {"duplicates": len(leaks)} if leaks else {}
    writer.meta = CorpusMeta(
        **asdict(replace(written, records=records)),
        name=settings.tokenise.tokenizer,
        tokenizer=tokenizer,
        appended_eos=corpus.eos,
        val_share=sample.val_share,
        test_share=sample.test_share,
        own_splits=sample.own_splits,
        seed=settings.seed,
        found=corpus.source.found,
        versions={name: version(name) for name in ("transformers", "tokenizers")},
        rejected=rejected.reasons,
        unused=unused,
        skipped=len(skipped),
        context=corpus.loadable.profile.context if settings.pack.max_len == "auto" else None,
    )
