"""A text corpus in one pass: the stages' own functions, a shard at a time, with no copy of the text."""

import glob
import math
import os
import re
from collections import Counter, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from tokloom.core.errors import UserError
from tokloom.core.settings import Compression, SampleSettings, SourceSettings
from tokloom.core.terminal import log
from tokloom.curation.hashes import text_hashes
from tokloom.curation.splits import (
    leak_warning,
    leaks,
    merged_splits,
    own_splits,
    splits_by_share,
)
from tokloom.curation.survey import source_pieces
from tokloom.export.documents import by_split
from tokloom.export.streams import STREAM_FORMATS, StreamWriter, stream_dtype
from tokloom.export.tables import DOCUMENTS, TableWriter
from tokloom.files import storage
from tokloom.pipeline.tokenise import LIBRARIES, within_reach
from tokloom.runner.fingerprints import version
from tokloom.runner.memory import text_memory
from tokloom.runner.runner import Output, Result, Runner, Task
from tokloom.sources.origins import Numbering
from tokloom.sources.source import Piece, Source, open_source, read
from tokloom.store.arrays import Ragged
from tokloom.store.ledger import Ledger, origin_at
from tokloom.store.store import StoreWriter
from tokloom.text.documents import BATCH_SIZE, tokenise_texts
from tokloom.text.tokenizer import Loadable, saved_files


@dataclass(frozen=True)
class Job:
    source: Source
    loadable: Loadable
    tokenizer_name: str
    append_eos: bool = True
    sample: SampleSettings = field(default_factory=SampleSettings)
    seed: int = 42
    output_format: str = "arrow"
    compression: Compression = "none"
    max_seq_length: int = 2048
    chunk_size: int = 10_000
    # These two never change a byte.
    batch_size: int = BATCH_SIZE
    files_per_shard: int | None = None

    @property
    def eos(self) -> int | None:
        """The id to append to each document, if any."""
        tokenizer = self.loadable.tokenizer
        if not self.append_eos or tokenizer.adds_own_eos:
            return None
        return tokenizer.need_eos("--eos-token", "pass --no-append-eos")


class Step(NamedTuple):
    """What one finished shard adds."""

    documents: int
    tokens: int
    bytes: int
    result: Result


def split_location(location: str) -> tuple[str, str]:
    """A file, folder or glob as a data folder and a path in it."""
    if storage.exists(location) or not glob.has_magic(location):
        if not storage.exists(location):
            raise UserError(f"{location}: no such file or folder")
        whole = storage.absolute(location)
        system, inner = storage.filesystem(whole) if storage.is_url(whole) else (os.path, whole)
        folder, _, name = whole.rpartition("/")
        return (whole, ".") if system.isdir(inner) else (folder or "/", name)
    fixed = re.split(r"[*?\[]", location)[0]
    folder = fixed[: fixed.rfind("/") + 1]
    return storage.absolute(folder or "."), location[len(folder) :]


def open_corpus(location: str, settings: SourceSettings, max_memory_gb: float = math.inf) -> Source:
    """The text at a file, folder or glob. `settings.path` is not used."""
    data, path = split_location(location)
    return open_source(replace(settings, path=path), data, text_only=True, max_memory_gb=max_memory_gb)


def tokenise_piece(piece: Piece, loadable: Loadable, eos: int | None, fast: bool, batch_size: int) -> Output:
    rows = read(piece)
    ids, _, notes = tokenise_texts(loadable, rows["text"].to_pylist(), fast=fast, batch_size=batch_size)
    if eos is not None:
        ids = ids.append(eos, np.ones(len(rows), bool))
    described = {
        "rows.arrow": rows.select(["file", "line", "split", "error"]),
        "keys.npy": text_hashes(rows)[:, 0],
    }
    return Output(len(rows), ids.files("ids") | described, notes=tuple(notes))


def _shards(job: Job, runner: Runner, fast: bool) -> Iterator[tuple[Piece, Result]]:
    loadable, waiting = within_reach(runner, job.loadable), deque[Piece]()

    def tasks() -> Iterator[Task]:
        for piece in source_pieces(runner, job.source, job.files_per_shard):
            waiting.append(piece)
            key = [piece.digest, loadable.tokenizer, job.eos, fast]
            yield Task(
                key,
                (piece, loadable, job.eos, fast, job.batch_size),
                text_memory(piece.size),
                piece.oversized,
            )

    with runner.reading(job.source.reader_memory, in_workers=False):
        for result in runner.map(tokenise_piece, tasks(), libraries=LIBRARIES):
            yield waiting.popleft(), result


class _Splits:
    """A writer for each split, opened when its first document comes."""

    def __init__(self, job: Job, folder: Path) -> None:
        self._job, self._folder = job, folder
        self._writers: dict[str, StreamWriter | TableWriter] = {}
        self.counts: dict[str, Counter[str]] = {}

    def add(self, split: str, documents: Ragged, origins: pa.Table) -> None:
        job, form = self._job, self._job.output_format
        if split not in self._writers:
            self.counts[split] = Counter()
            self._writers[split] = (
                StreamWriter(self._folder, split, form, job.loadable.tokenizer.vocab_size)
                if form in STREAM_FORMATS
                else TableWriter(self._folder, split, form, DOCUMENTS, job.compression, job.chunk_size)
            )
        writer = self._writers[split]
        if isinstance(writer, StreamWriter):
            writer.add(documents, origins)
        else:
            writer.add_documents(documents, origins, job.max_seq_length)
        self.counts[split].update(documents=len(origins), tokens=len(documents.values))

    def close(self) -> list[str]:
        return [name for writer in self._writers.values() for name in writer.close()]


def write_corpus(job: Job, runner: Runner, folder: Path, fast: bool, advance: Callable[[Step], None]) -> None:
    """Make `folder` a store of the corpus in its output format."""
    shares, numbering = (job.sample.val_share, job.sample.test_share), Numbering(job.source.name)
    with StoreWriter.create(folder, "corpus") as store, open(folder / "rejected.jsonl", "wb") as listing:
        splits, rejected, count = _Splits(job, folder), Ledger(listing), 0
        moved = 0
        for piece, result in _shards(job, runner, fast):
            rows, ids = (
                result.read("rows.arrow"),
                Ragged(result.read("ids.npy"), result.read("ids_offsets.npy")),
            )
            chosen = own = own_splits(rows)
            if any(shares):
                drawn = splits_by_share(result.read("keys.npy"), job.seed, *shares)
                chosen = merged_splits(own, drawn, job.sample)
            origins, errors = numbering.origins(rows, piece.first_line, chosen), rows["error"].to_pylist()
            sound = np.array([error is None for error in errors], bool)
            for row in np.flatnonzero(~sound).tolist():
                rejected.add(origin_at(origins, row), errors[row])
            for part in by_split(ids, origins, sound):
                splits.add(*part)
            count, moved = count + len(rows), moved + leaks(own[sound], chosen[sound])
            advance(Step(int(sound.sum()), int(ids.lengths[sound].sum()), piece.progress, result))
        listing.close()
        names = splits.close()
        rejected.check_share(len(rejected), count, job.sample.max_rejected, "--max-rejected")
        if count == len(rejected):
            raise UserError(
                f"{job.source.name}: holds no documents; name a file that has some{rejected.listing()}"
            )
        if moved:
            log.warning(leak_warning(moved, "--own-splits replace", "leave that flag out to hold them out"))
        if not rejected:
            (folder / "rejected.jsonl").unlink()
        for name in [*names, *(["rejected.jsonl"] if rejected else [])]:
            store.adopt_file(name)
        for name, content in saved_files(job.loadable).items():
            store.write_file(f"tokenizer/{name}", content)
        store.meta = _described(job) | {
            "records": {"read": count, "kept": count - len(rejected), "rejected": len(rejected)},
            "rejected": rejected.reasons,
            "splits": splits.counts,
        }


def _described(job: Job) -> dict[str, Any]:
    tokenizer, form = job.loadable.tokenizer, job.output_format
    layout = (
        {"dtype": stream_dtype(form, tokenizer.vocab_size).name}
        if form in STREAM_FORMATS
        else {"max_seq_length": job.max_seq_length, "compression": job.compression}
    )
    return {
        "format": form,
        **layout,
        "vocab_size": tokenizer.vocab_size,
        "name": job.tokenizer_name,
        "tokenizer": tokenizer,
        "appended_eos": job.eos,
        "val_share": job.sample.val_share,
        "test_share": job.sample.test_share,
        "own_splits": job.sample.own_splits,
        "seed": job.seed,
        "found": job.source.found,
        "versions": {name: version(name) for name in ("transformers", "tokenizers")},
    }
