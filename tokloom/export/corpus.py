"""Reading back what was exported: a format's folder under export/, or the OUT of `tokloom tokenise`."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from tokloom.core.errors import DamagedError, first_line
from tokloom.export.streams import LLMC_HEADER, STREAM_FORMATS
from tokloom.files import storage
from tokloom.store.arrays import Array, Ragged, offsets_of
from tokloom.store.ledger import origin_at
from tokloom.store.manifest import MANIFEST
from tokloom.store.record import SPLITS, Origin
from tokloom.store.store import Store
from tokloom.store.tables import numbers

PIPELINE = ("sample", "sample/records", "sample/images", "tokenise", "encode", "vbpe", "pack", "export")


class Document(NamedTuple):
    origin: Origin
    ids: Array


def is_pipeline(folder: str) -> bool:
    """Whether it is `intermediate/` or a run's folder, even a damaged one."""
    return any(storage.exists(f"{folder}/{name}/{MANIFEST}") for name in PIPELINE)


def is_stream(store: Store) -> bool:
    return store.meta["format"] in STREAM_FORMATS


def splits_of(store: Store) -> dict[str, dict[str, int]]:
    """Each split's counts, in the order of SPLITS."""
    return {split: store.meta["splits"][split] for split in SPLITS if split in store.meta["splits"]}


def split_files(store: Store, split: str, suffix: str) -> list[str]:
    return [name for name in store.manifest.files if name.startswith(split) and name.endswith(f".{suffix}")]


def header_bytes(store: Store) -> int:
    return 4 * LLMC_HEADER if store.meta["format"] == "llmc" else 0


def bin_files(store: Store, split: str) -> dict[str, range]:
    """Each .bin file with the positions that it holds of its split's tokens."""
    names, size = split_files(store, split, "bin"), np.dtype(store.meta["dtype"]).itemsize
    starts = offsets_of([(store.manifest.files[name].size - header_bytes(store)) // size for name in names])
    return dict(zip(names, map(range, starts.tolist(), starts[1:].tolist()), strict=False))


def read_tokens(store: Store, split: str, start: int, stop: int) -> Array:
    """A stretch of a split's .bin files, in their dtype."""
    dtype, parts = np.dtype(store.meta["dtype"]), []
    for name, held in bin_files(store, split).items():
        if (first := max(start, held.start)) < (last := min(stop, held.stop)):
            with store.open(name) as file:
                file.seek(header_bytes(store) + (first - held.start) * dtype.itemsize)
                parts.append(file.read((last - first) * dtype.itemsize))
    if len(data := b"".join(parts)) != (stop - start) * dtype.itemsize:
        raise DamagedError(f"{store.folder}/{split}.bin: it ends too early; rebuild it")
    return np.frombuffer(data, dtype)


def batches(store: Store, split: str) -> Iterator[tuple[str, Any]]:
    """Each file's name with each of its record batches: of SPLIT.origins, or of the tables themselves."""
    suffix = "origins" if is_stream(store) else store.meta["format"]
    for name in split_files(store, split, suffix):
        try:
            with store.open(name) as file:
                if suffix == "parquet":
                    from pyarrow import parquet

                    reader = parquet.ParquetFile(file).iter_batches(1024, use_threads=False)
                else:
                    reader = pa.ipc.open_stream(file)
                yield from ((name, batch) for batch in reader)
        except (OSError, pa.ArrowException) as error:
            raise DamagedError(f"{store.folder}/{name}: cannot be read ({first_line(error)})") from error


def lists(column: Any) -> Ragged:
    """A column of lists of numbers."""
    offsets = numbers(column.offsets).astype(np.int64)
    return Ragged(numbers(column.values)[offsets[0] : offsets[-1]], offsets - offsets[0])


def documents(store: Store, split: str, wanted: Array) -> Iterator[Document]:
    """The documents of a corpus's split with these ascending numbers."""
    seen = position = 0
    open_document: list[Document] = []
    for _, batch in batches(store, split):
        if is_stream(store):
            offsets = position + offsets_of(numbers(batch["tokens"]))
            for row in (wanted[(seen <= wanted) & (wanted < seen + len(batch))] - seen).tolist():
                yield Document(origin_at(batch, row), read_tokens(store, split, *offsets[row : row + 2]))
            seen, position = seen + len(batch), int(offsets[-1])
        else:
            # A long document's parts may run on into the next batch.
            firsts, ids = numbers(batch["part"]) == 0, lists(batch["input_ids"])
            for row in np.flatnonzero(np.isin(seen + np.cumsum(firsts) - 1, wanted)).tolist():
                if firsts[row] and open_document:
                    yield _joined(open_document)
                    open_document = []
                open_document.append(Document(origin_at(batch, row), ids.entry(row)))
            seen += int(firsts.sum())
        if seen > wanted.max(initial=-1) + 1:
            break
    if open_document:
        yield _joined(open_document)


def _joined(parts: list[Document]) -> Document:
    return Document(parts[0].origin, np.concatenate([part.ids for part in parts]))


def document_at(store: Store, split: str, position: int) -> tuple[Origin, range]:
    """The document of a split's .bin files that holds a position, with all its positions."""
    before = 0
    for _, batch in batches(store, split):
        offsets = before + offsets_of(numbers(batch["tokens"]))
        if position < (before := int(offsets[-1])):
            row = int(np.searchsorted(offsets, position, side="right")) - 1
            return origin_at(batch, row), range(*offsets[row : row + 2].tolist())
    raise DamagedError(f"{store.folder}/{split}.origins: it ends too early; rebuild it")
