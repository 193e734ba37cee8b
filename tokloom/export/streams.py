"""What the formats of whole documents end to end have in common: SPLIT.bin, and SPLIT.origins beside it.

SPLIT.origins is an Arrow stream with a row for each document, which leads from any position to its record.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from tokloom.core.errors import DamagedError
from tokloom.core.settings import Settings
from tokloom.export.documents import Batcher, Documents, StoredDocuments, exported_documents, split_files
from tokloom.export.job import HashedFile, Job
from tokloom.export.meta import FormatMeta, SplitCounts
from tokloom.runner.workers import Workers
from tokloom.store.arrays import Array, Ragged, id_dtype, offsets_of
from tokloom.store.checks import Faults, check_count, check_ids
from tokloom.store.manifest import MANIFEST
from tokloom.store.record import ORIGINS
from tokloom.store.store import Store, StoreWriter
from tokloom.store.tables import numbers, table

INDEX = pa.schema([*list(ORIGINS)[:4], ("tokens", pa.int64())])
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
        (meta,) = job.workers.write(writer, partial(self._write, size), [parts])
        return meta

    def write_documents(
        self,
        parts: Iterable[Documents],
        vocab_size: int,
        settings: Settings,
        workers: Workers,
        writer: StoreWriter,
    ) -> FormatMeta:
        """In this process, so that it goes on while the workers tokenise. It is one copy and one hash."""
        return self._write(vocab_size, writer, parts)

    def _write(self, vocab_size: int, writer: StoreWriter, parts: Iterable[Documents]) -> FormatMeta:
        narrow = id_dtype(vocab_size)
        dtype = narrow if narrow == np.uint16 else np.dtype(self.wide_dtype)
        splits: dict[str, _SplitWriter] = {}
        for part in parts:
            if part.split not in splits:
                splits[part.split] = _SplitWriter(self, dtype, writer, part.split)
            splits[part.split].add(*part.load())
        counts = {name: split.close() for name, split in splits.items()}
        return FormatMeta(format=self.name, vocab_size=vocab_size, splits=counts, dtype=dtype.name)

    def read(self, store: Store[Any], split: str) -> list[StoredDocuments]:
        origins = store.table(f"{split}.origins")
        return [
            StoredDocuments(
                f"{split}.bin", origins, numbers(origins["tokens"]), partial(self.tokens, store, split)
            )
        ]

    def tokens(self, store: Store[Any], split: str) -> "Tokens":
        dtype = np.dtype(store.meta.dtype)
        header, names = len(self.header(dtype, 0)), split_files(store.manifest.files, split, "bin")
        starts = offsets_of(
            [(store.manifest.files[name].size - header) // dtype.itemsize for name in names]
        ).tolist()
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
        if self.index:
            with store.open(f"{split}.idx") as file:
                if any(file.read(len(block)) != block for block in self.index(tokens.dtype, lengths)):
                    faults.append(
                        f"{folder}/{split}.idx: its lengths and offsets are not those of the documents"
                    )
        return faults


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


class _SplitWriter:
    def __init__(self, form: StreamFormat, dtype: np.dtype[Any], writer: StoreWriter, split: str) -> None:
        self._form, self._dtype, self._writer, self._split = form, dtype, writer, split
        self._origins = pa.ipc.new_stream(str(writer.folder / f"{split}.origins"), INDEX)
        self._batcher = Batcher(self._origins.write_table, INDEX_ROWS)
        self._documents = self._tokens = self._files = 0
        self._open(f"{split}.bin")

    def _open(self, name: str) -> None:
        self._name, self._in_file, self._files = name, 0, self._files + 1
        self._file = HashedFile(self._writer, name)
        self._file.write(self._form.header(self._dtype, 0))

    def add(self, documents: Ragged, origins: pa.Table) -> None:
        values, lengths = documents.values.astype(self._dtype, copy=False), documents.lengths
        self._documents, self._tokens = self._documents + len(lengths), self._tokens + len(values)
        while len(values) > (room := self._form.max_tokens - self._in_file):
            self._append(values[:room])
            self._finish_file()
            self._open(f"{self._split}_{self._files:06d}.bin")
            values = values[room:]
        self._append(values)
        columns = {name: origins[name] for name in origins.column_names}
        self._batcher.add(table(INDEX, columns | {"tokens": lengths}), np.ones(len(lengths), np.int64))

    def _append(self, values: Array) -> None:
        self._file.write(values.data.cast("B") if len(values) else b"")
        self._in_file += len(values)

    def _finish_file(self) -> None:
        self._file.close()
        if header := self._form.header(self._dtype, self._in_file):
            # The count is known only now, so this file is hashed a second time.
            with open(self._writer.folder / self._name, "r+b") as file:
                file.write(header)
            self._writer.adopt_file(self._name)

    def close(self) -> SplitCounts:
        self._finish_file()
        self._batcher.flush()
        self._origins.close()
        self._writer.adopt_file(name := f"{self._split}.origins")
        if self._form.index:
            index = HashedFile(self._writer, f"{self._split}.idx")
            with pa.ipc.open_stream(str(self._writer.folder / name)) as batches:
                lengths = np.concatenate([numbers(batch["tokens"]).astype(np.int32) for batch in batches])
            for block in self._form.index(self._dtype, lengths):
                index.write(block)
            index.close()
        return SplitCounts(documents=self._documents, tokens=self._tokens)
