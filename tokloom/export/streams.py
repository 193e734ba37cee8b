"""What the formats of whole documents end to end have in common: SPLIT.bin, and SPLIT.origins beside it.

SPLIT.origins is an Arrow stream with a row for each document, which leads from any position to its record.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from tokloom.core.errors import DamagedError
from tokloom.core.settings import Settings
from tokloom.export.blocks import Spread, write_bins
from tokloom.export.documents import (
    INDEX,
    SORTING_MEMORY,
    Batcher,
    Documents,
    StoredDocuments,
    exported_documents,
    part_starts,
    runs_of,
    shuffled,
    split_files,
)
from tokloom.export.job import Faults, FormatMeta, Job, SplitCounts, check_count, check_ids
from tokloom.runner.runner import SHARED_MEMORY, SMALL_BYTES, Runner
from tokloom.store.arrays import Array, id_dtype, offsets_of
from tokloom.store.manifest import MANIFEST
from tokloom.store.store import Store
from tokloom.store.tables import numbers
from tokloom.store.writer import StoreWriter

INDEX_ROWS = 4096  # in a record batch
INDEXED_TOKENS, INDEXED_DOCUMENTS = 2**25, 2**15  # about the most whose origins a worker sends at once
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
        narrow = id_dtype(vocab_size)
        dtype, counts = narrow if narrow == np.uint16 else np.dtype(self.wide_dtype), {}
        part_tokens, is_shuffled = settings.export.part_tokens, settings.export.shuffle
        for split in dict.fromkeys(part.split for part in parts):
            own = [part for part in parts if part.split == split]
            is_small = sum(part.tokens for part in parts) * dtype.itemsize < SMALL_BYTES
            memory = SORTING_MEMORY if is_shuffled else SHARED_MEMORY
            spread = partial(runner.map, memory=memory, here=is_small)
            with runner.scratch() as scratch:
                own = list(shuffled(runner, own, settings.seed, scratch)) if is_shuffled else own
                needs_lengths = bool(part_tokens or self.index)
                counted = _write_origins(f"{split}.origins", own, needs_lengths, spread, writer)
                starts = [0]
                if part_tokens:
                    hashes = np.concatenate(list(spread(_hashes, own)))
                    starts = offsets_of(counted.lengths)[
                        part_starts(counted.lengths, hashes, part_tokens)
                    ].tolist()
                files = self._files(split, [*starts, sum(counted.tokens)], bool(part_tokens))
                headed = {name: (self.header(dtype, tokens), tokens) for name, tokens in files.items()}
                write_bins(headed, own, counted.tokens, dtype, spread, writer)
            for name, index in self.indices(dtype, counted.lengths, files):
                with writer.open(name) as file:
                    file.writelines(index)
            counts[split] = SplitCounts(documents=counted.documents, tokens=sum(counted.tokens))
        return FormatMeta(format=self.name, vocab_size=vocab_size, splits=counts, dtype=dtype.name)

    def _files(self, split: str, edges: list[int], numbered: bool) -> dict[str, int]:
        """The tokens in each .bin file, from the positions at which they have to be cut."""
        sizes = [
            min(stop - at, self.max_tokens)
            for start, stop in pairwise(edges)
            for at in range(start, stop, self.max_tokens)
        ]
        names = (f"{split}_{at:06d}.bin" if at or numbered else f"{split}.bin" for at in itertools.count())
        return dict(zip(names, sizes or [0], strict=False))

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


class _Counted(NamedTuple):
    documents: int
    tokens: list[int]  # of each part
    lengths: Array  # of each document, if they were asked for


def _write_origins(
    name: str, parts: list[Documents], needs_lengths: bool, spread: Spread, writer: StoreWriter
) -> _Counted:
    documents, tokens, lengths = 0, list[int](), [np.empty(0, np.int64)]
    groups = (parts[run] for run in runs_of(parts, INDEXED_TOKENS, INDEXED_TOKENS // INDEXED_DOCUMENTS))
    with writer.open(name) as file, pa.ipc.new_stream(file, INDEX) as stream:
        batcher = Batcher(stream.write_table, INDEX_ROWS)
        for index, sizes in spread(_indexed, groups):
            batcher.add(index, np.ones(len(index), np.int64))
            documents += len(index)
            tokens += sizes
            lengths += [numbers(index["tokens"]).copy()] if needs_lengths else []
        batcher.flush()
    return _Counted(documents, tokens, np.concatenate(lengths))


def _indexed(parts: list[Documents]) -> tuple[pa.Table, list[int]]:
    tables = [part.index() for part in parts]
    return pa.concat_tables(tables).combine_chunks(), [int(numbers(one["tokens"]).sum()) for one in tables]


def _hashes(part: Documents) -> Array:
    return part.ids().hashes()
