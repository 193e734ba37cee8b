"""What the formats of whole documents end to end have in common: SPLIT.bin, and SPLIT.origins beside it.

SPLIT.origins is an Arrow stream with a row for each document, which leads from any position to its record.
"""

import itertools
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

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
    part_starts,
    shuffled,
    split_files,
)
from tokloom.export.job import Faults, FormatMeta, Job, SplitCounts, check_count, check_ids
from tokloom.runner.runner import SHARED_MEMORY, Runner
from tokloom.store.arrays import Array, Ragged, id_dtype, offsets_of
from tokloom.store.manifest import MANIFEST
from tokloom.store.store import Store
from tokloom.store.tables import numbers
from tokloom.store.writer import StoreWriter

INDEX_ROWS = 4096  # in a record batch
CHECKED_TOKENS = 2**24  # at a time


def _no_header(dtype: np.dtype[Any], tokens: int) -> bytes:
    return b""


@dataclass(frozen=True)
class StreamFormat:
    name: str
    wide_dtype: str = "uint32"  # for a vocabulary that uint16 cannot hold
    header: Callable[[np.dtype[Any], int], bytes] = _no_header  # of a file with so many tokens
    max_tokens: int = 2**62  # in one file; SPLIT_000001.bin takes the next
    index: Callable[[np.dtype[Any], Array], Iterator[bytes]] | None = None  # SPLIT.idx, from the lengths

    holds_roles = False

    def write(self, job: Job, writer: StoreWriter) -> FormatMeta:
        parts = exported_documents(job)
        return self.write_documents(parts, job.dataset.vocabulary.size, job.settings, job.runner, writer)

    def write_documents(
        self, parts: list[Documents], vocab_size: int, settings: Settings, runner: Runner, writer: StoreWriter
    ) -> FormatMeta:
        """A file's hash takes one pass in order, so this process writes it while a thread fetches ids."""
        narrow = id_dtype(vocab_size)
        dtype, counts = narrow if narrow == np.uint16 else np.dtype(self.wide_dtype), {}
        for split in dict.fromkeys(part.split for part in parts):
            own = [part for part in parts if part.split == split]
            with runner.scratch() as scratch:
                if settings.export.shuffle:
                    own = list(shuffled(runner, own, settings.seed, scratch))
                files = self._files(split, own, settings.export.part_tokens, runner)
                counts[split] = self._write_split(split, own, files, dtype, writer)
        return FormatMeta(format=self.name, vocab_size=vocab_size, splits=counts, dtype=dtype.name)

    def _files(
        self, split: str, parts: list[Documents], part_tokens: int | None, runner: Runner
    ) -> dict[str, int]:
        """The most tokens in each .bin file. They are counted first only for a header or for parts."""
        if self.header is _no_header and not part_tokens:
            return {f"{split}.bin": self.max_tokens}
        described = runner.map(_describe, parts, memory=SHARED_MEMORY)
        lengths, hashes = map(np.concatenate, zip(*described, strict=True))
        starts = part_starts(lengths, hashes, part_tokens) if part_tokens else [0]
        edges = offsets_of(lengths)[[*starts, len(lengths)]].tolist()
        sizes = [
            min(stop - at, self.max_tokens)
            for start, stop in pairwise(edges)
            for at in range(start, stop, self.max_tokens)
        ]
        names = (f"{split}_{at:06d}.bin" if at or part_tokens else f"{split}.bin" for at in itertools.count())
        return dict(zip(names, sizes or [0], strict=False))

    def _write_split(
        self,
        split: str,
        parts: list[Documents],
        files: dict[str, int],
        dtype: np.dtype[Any],
        writer: StoreWriter,
    ) -> SplitCounts:
        lengths, waiting = list[Array](), np.empty(0, dtype)
        with writer.open(f"{split}.origins") as file, pa.ipc.new_stream(file, INDEX) as stream:
            batcher = Batcher(stream.write_table, INDEX_ROWS)

            def blocks() -> Iterator[Array]:
                for ids, origins in _loaded(parts):
                    batcher.add(origins, np.ones(len(origins), np.int64))
                    lengths.append(ids.lengths)
                    yield ids.values.astype(dtype, copy=False)

            coming = filter(len, blocks())
            for name, room in files.items():
                with writer.open(name) as bin_file:
                    bin_file.write(self.header(dtype, room))
                    while room and len(waiting := waiting if len(waiting) else next(coming, waiting)):
                        bin_file.write(waiting[:room].data)
                        room, waiting = max(room - len(waiting), 0), waiting[room:]
            deque(coming, maxlen=0)  # empty documents at the end
            batcher.flush()
        joined = np.concatenate(lengths)
        for name, index in self.indices(dtype, joined, files):
            with writer.open(name) as file:
                file.writelines(index)
        return SplitCounts(documents=len(joined), tokens=int(joined.sum()))

    def read(self, store: Store[Any], split: str) -> list[StoredDocuments]:
        origins = store.table(f"{split}.origins")
        name = split_files(store.manifest.files, split, "bin")[0]
        return [
            StoredDocuments(name, origins, numbers(origins["tokens"]), partial(self.tokens, store, split))
        ]

    def tokens(self, store: Store[Any], split: str) -> "SplitIds":
        dtype = np.dtype(store.meta.dtype)
        header, names = len(self.header(dtype, 0)), split_files(store.manifest.files, split, "bin")
        counts = [(store.manifest.files[name].size - header) // dtype.itemsize for name in names]
        starts = offsets_of(counts).tolist()
        return SplitIds(store, dtype, header, dict(zip(names, map(range, starts, starts[1:]), strict=False)))

    def check(self, store: Store[FormatMeta], runner: Runner) -> Faults:
        for split, stated in store.meta.splits.items():
            (documents,), tokens, path = (
                self.read(store, split),
                self.tokens(store, split),
                f"{store.folder}/{MANIFEST}",
            )
            yield from check_count(path, f"tokens in {split}", len(tokens), stated.tokens)
            yield from check_count(
                path, f"documents in {split}", len(documents.lengths), stated.documents or 0
            )
            yield from check_count(
                f"{store.folder}/{split}.origins", "tokens", int(documents.lengths.sum()), len(tokens)
            )
            for name, held in tokens.files.items():
                for start in held[::CHECKED_TOKENS]:
                    ids = tokens[start : min(start + CHECKED_TOKENS, held.stop)]
                    yield from check_ids(f"{store.folder}/{name}", ids, store.meta.vocab_size)

    def indices(
        self, dtype: np.dtype[Any], lengths: Array, sizes: Mapping[str, int]
    ) -> Iterator[tuple[str, Iterator[bytes]]]:
        """The name and content of the .idx beside each .bin, whose tokens `sizes` has, if there is one."""
        if self.index:
            firsts = offsets_of(lengths).searchsorted(offsets_of(list(sizes.values()))[1:-1])
            for name, file_lengths in zip(sizes, np.split(lengths, firsts), strict=True):
                yield f"{name.removesuffix('.bin')}.idx", self.index(dtype, file_lengths)


@dataclass(frozen=True)
class SplitIds:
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


def _describe(part: Documents) -> tuple[Array, Array]:
    ids, _ = part.load()
    return ids.lengths, ids.hashes()


def _loaded(parts: list[Documents]) -> Iterator[tuple[Ragged, pa.Table]]:
    """Each is loaded while the one before it is being written."""
    with ThreadPoolExecutor(1) as pool:
        futures = itertools.chain((pool.submit(part.load) for part in parts), [None])
        yield from (future.result() for future, _ in pairwise(futures) if future)
