"""What the formats of whole documents end to end have in common: SPLIT.bin, and SPLIT.origins beside it.

SPLIT.origins is an Arrow stream with a row for each document, which leads from any position to its record.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from tokloom.core.errors import DamagedError
from tokloom.core.settings import Settings
from tokloom.export.documents import (
    INDEX,
    Batcher,
    Documents,
    StoredDocuments,
    exported_documents,
    split_files,
)
from tokloom.export.job import HashedFile, Job
from tokloom.export.meta import FormatMeta, SplitCounts
from tokloom.export.parts import part_starts
from tokloom.export.shuffling import shuffled
from tokloom.runner.workers import Workers
from tokloom.store.arrays import Array, id_dtype, offsets_of
from tokloom.store.checks import Faults, check_count, check_ids
from tokloom.store.manifest import MANIFEST
from tokloom.store.store import Store, StoreWriter, file_entry
from tokloom.store.tables import numbers

INDEX_ROWS = 4096  # in a record batch
CHECKED_TOKENS = 2**24  # in a task


def _no_header(dtype: np.dtype[Any], tokens: int) -> bytes:
    return b""


@dataclass(frozen=True)
class StreamFormat:
    name: str
    wide_dtype: str = "uint32"  # for a vocabulary that uint16 cannot hold
    header: Callable[[np.dtype[Any], int], bytes] = _no_header  # of a file with so many tokens
    max_tokens: int = 2**63  # in one file; SPLIT_000001.bin takes the next
    index: Callable[[np.dtype[Any], Array], Iterator[bytes]] | None = None  # SPLIT.idx, from the lengths

    def export(self, job: Job, writer: StoreWriter) -> FormatMeta:
        size, parts = job.dataset.get().vocabulary.size, exported_documents(job)
        if job.settings.export.shuffle:
            parts = list(shuffled(job.workers, parts, job.dataset.get().pack.meta.seed))
        (meta,) = job.workers.write(
            writer, partial(self._write_parts, size, job.settings.export.part_tokens), [parts]
        )
        return meta

    def write_documents(
        self,
        parts: Iterable[Documents],
        vocab_size: int,
        settings: Settings,
        workers: Workers,
        writer: StoreWriter,
    ) -> FormatMeta:
        """`parts` are copied into their places while later ones are still being made."""
        return self._write(workers.map_nearby, vocab_size, writer, parts, {})

    def _write_parts(
        self, vocab_size: int, part_tokens: int | None, writer: StoreWriter, parts: list[Documents]
    ) -> FormatMeta:
        ends = {}
        if part_tokens:
            for split in {part.split for part in parts}:
                ends[split] = _file_ends([part for part in parts if part.split == split], part_tokens)
        return self._write(map, vocab_size, writer, parts, ends)

    def _write(
        self,
        spread: Callable[..., Iterator[Any]],
        vocab_size: int,
        writer: StoreWriter,
        parts: Iterable[Documents],
        ends: Mapping[str, list[int]],
    ) -> FormatMeta:
        """`ends` has, for a split in numbered files, the position at which each but the last ends."""
        narrow = id_dtype(vocab_size)
        dtype = narrow if narrow == np.uint16 else np.dtype(self.wide_dtype)
        splits: dict[str, _SplitWriter] = {}

        def copies() -> Iterator[_Copy]:
            for part in parts:
                if part.split not in splits:
                    splits[part.split] = _SplitWriter(self, dtype, writer, part.split, ends.get(part.split))
                yield from splits[part.split].place(part)

        deque(spread(_Copy.make, copies()), maxlen=0)
        counts = {name: split.close() for name, split in splits.items()}
        paths = [path for split in splits.values() for path in split.tokens]
        writer.files |= zip((path.name for path in paths), spread(file_entry, paths), strict=True)
        return FormatMeta(format=self.name, vocab_size=vocab_size, splits=counts, dtype=dtype.name)

    def read(self, store: Store[Any], split: str) -> list[StoredDocuments]:
        origins = store.table(f"{split}.origins")
        name = split_files(store.manifest.files, split, "bin")[0]
        return [
            StoredDocuments(name, origins, numbers(origins["tokens"]), partial(self.tokens, store, split))
        ]

    def tokens(self, store: Store[Any], split: str) -> "Tokens":
        dtype = np.dtype(store.meta.dtype)
        header, names = len(self.header(dtype, 0)), split_files(store.manifest.files, split, "bin")
        counts = [(store.manifest.files[name].size - header) // dtype.itemsize for name in names]
        starts = offsets_of(counts).tolist()
        return Tokens(store, dtype, header, dict(zip(names, map(range, starts, starts[1:]), strict=False)))

    def check(self, store: Store[FormatMeta], workers: Workers) -> Faults:
        for split, stated in store.meta.splits.items():
            tokens, path = self.tokens(store, split), f"{store.folder}/{MANIFEST}"
            yield from check_count(path, f"tokens in {split}", len(tokens), stated.tokens)
            yield from workers.call(self._check_split, store, split)
            stretches = (
                (name, held[start : start + CHECKED_TOKENS])
                for name, held in tokens.files.items()
                for start in range(0, len(held), CHECKED_TOKENS)
            )
            for faults in workers.map(partial(_check_stretch, tokens), stretches):
                yield from faults

    def _check_split(self, store: Store[FormatMeta], split: str) -> list[str]:
        (documents,), tokens, folder = self.read(store, split), self.tokens(store, split), store.folder
        lengths, stated = documents.lengths, store.meta.splits[split].documents or 0
        faults = [*check_count(f"{folder}/{MANIFEST}", f"documents in {split}", len(lengths), stated)]
        faults += check_count(f"{folder}/{split}.origins", "tokens", int(lengths.sum()), len(tokens))
        for name, held in tokens.files.items():
            with store.open(name) as file:
                if file.read(tokens.header) != self.header(tokens.dtype, len(held)):
                    faults.append(f"{folder}/{name}: its header does not describe its {len(held):,} tokens")
        sizes = {name: len(held) for name, held in tokens.files.items()}
        for name, blocks in self.indices(tokens.dtype, lengths, sizes):
            with store.open(name) as file:
                if any(file.read(len(block)) != block for block in blocks):
                    faults.append(f"{folder}/{name}: its lengths and offsets are not those of the documents")
        return faults

    def indices(
        self, dtype: np.dtype[Any], lengths: Array, sizes: Mapping[str, int]
    ) -> Iterator[tuple[str, Iterator[bytes]]]:
        """The name and content of the .idx beside each .bin, whose tokens `sizes` has, if there is one."""
        if self.index:
            firsts = offsets_of(lengths).searchsorted(offsets_of(list(sizes.values()))[1:-1])
            for name, file_lengths in zip(sizes, np.split(lengths, firsts), strict=True):
                yield f"{name.removesuffix('.bin')}.idx", self.index(dtype, file_lengths)


def _file_ends(parts: list[Documents], part_tokens: int) -> list[int]:
    """The position at which each file of a split ends, but for the last."""
    described = [(ids.lengths, ids.hashes()) for ids in map(Documents.load_ids, parts)]
    lengths, hashes = map(np.concatenate, zip(*described, strict=True))
    ends: list[int] = offsets_of(lengths)[part_starts(lengths, hashes, part_tokens)[1:]].tolist()
    return ends


@dataclass(frozen=True)
class Tokens:
    """A split's ids, over all its .bin files. A slice reads only what it covers."""

    store: Store[Any]
    dtype: np.dtype[Any]
    header: int  # bytes
    files: dict[str, range]  # each with the positions that it holds

    def __len__(self) -> int:
        return sum(map(len, self.files.values()))

    def __getitem__(self, span: slice) -> Array:
        parts = []
        for name, held in self.files.items():
            if (first := max(span.start, held.start)) < (last := min(span.stop, held.stop)):
                with self.store.open(name) as file:
                    file.seek(self.header + int(first - held.start) * self.dtype.itemsize)
                    parts.append(file.read(int(last - first) * self.dtype.itemsize))
        if len(data := b"".join(parts)) != (span.stop - span.start) * self.dtype.itemsize:
            raise DamagedError(f"{self.store.folder}/{next(iter(self.files))}: it ends too early; rebuild it")
        return np.frombuffer(data, self.dtype)


def _check_stretch(tokens: Tokens, stretch: tuple[str, range]) -> list[str]:
    name, positions = stretch
    ids = tokens[positions.start : positions.stop]
    return list(check_ids(f"{tokens.store.folder}/{name}", ids, tokens.store.meta.vocab_size))


class _Copy(NamedTuple):
    """A stretch of some documents' ids, and its place in a .bin file."""

    part: Documents
    stretch: slice
    dtype: np.dtype[Any]
    path: Path
    position: int  # in bytes

    def make(self) -> None:
        with open(self.path, "r+b") as file:
            file.seek(self.position)
            file.write(self.part.load_ids().values[self.stretch].astype(self.dtype, copy=False).data)


class _SplitWriter:
    """Writes a split's origins and headers, and says where its ids belong."""

    def __init__(
        self,
        form: StreamFormat,
        dtype: np.dtype[Any],
        writer: StoreWriter,
        split: str,
        ends: list[int] | None,
    ) -> None:
        self._form, self._dtype, self._writer, self._split = form, dtype, writer, split
        self._origins = pa.ipc.new_stream(str(writer.folder / f"{split}.origins"), INDEX)
        self._batcher, self._documents = Batcher(self._origins.write_table, INDEX_ROWS), 0
        self.tokens: dict[Path, int] = {}  # of each .bin file
        self._ends, self._placed = deque(ends or ()), 0
        self._start_file(f"{split}.bin" if ends is None else f"{split}_000000.bin")

    def _start_file(self, name: str) -> None:
        self._path = self._writer.folder / name
        self._path.touch()
        self.tokens[self._path] = 0

    def place(self, part: Documents) -> Iterator[_Copy]:
        origins, header = part.load_origins(), len(self._form.header(self._dtype, 0))
        self._batcher.add(origins, np.ones(len(origins), np.int64))
        self._documents += len(origins)
        start, total, part = 0, int(numbers(origins["tokens"]).sum()), part._replace(origins=None)
        while start < total:
            if is_end := bool(self._ends) and self._ends[0] == self._placed:
                self._ends.popleft()
            if is_end or self.tokens[self._path] == self._form.max_tokens:
                self._start_file(f"{self._split}_{len(self.tokens):06d}.bin")
            filled = self.tokens[self._path]
            room = min(self._form.max_tokens - filled, self._ends[0] - self._placed if self._ends else total)
            stop = min(total, start + room)
            self._placed += stop - start
            position = header + filled * self._dtype.itemsize
            yield _Copy(part, slice(start, stop), self._dtype, self._path, position)
            self.tokens[self._path], start = filled + stop - start, stop

    def close(self) -> SplitCounts:
        for path, tokens in self.tokens.items():
            with open(path, "r+b") as file:
                file.write(self._form.header(self._dtype, tokens))
        self._batcher.flush()
        self._origins.close()
        self._writer.adopt_file(name := f"{self._split}.origins")
        if self._form.index:
            with pa.ipc.open_stream(str(self._writer.folder / name)) as batches:
                lengths = np.concatenate([numbers(batch["tokens"]).astype(np.int32) for batch in batches])
            sizes = {path.name: tokens for path, tokens in self.tokens.items()}
            for name, blocks in self._form.indices(self._dtype, lengths, sizes):
                index = HashedFile(self._writer, name)
                for block in blocks:
                    index.write(block)
                index.close()
        return SplitCounts(documents=self._documents, tokens=sum(self.tokens.values()))
