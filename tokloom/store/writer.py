"""Writes a store. Each file is hashed as it is written, and none is read again.

with StoreWriter.replace(folder, "tokenise") as writer:
    writer.write_shard(len(texts), ids.files("ids"))
    writer.meta = TokeniseMeta(...)
"""

import hashlib
import io
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, BinaryIO, TypeAlias

import msgspec
import numpy as np
import pyarrow as pa
from msgspec import Struct

from tokloom.files import storage
from tokloom.files.storage import Location
from tokloom.store.arrays import Array
from tokloom.store.manifest import FORMAT_VERSION, MANIFEST, File, Manifest, Shard, seal, shard_file
from tokloom.store.publish import publish, staging

# An array for a .npy file, a table for an .arrow file, or any file's bytes.
Content: TypeAlias = Array | pa.Table | bytes

PLACED_AT_ONCE = 256  # files, by one worker
HELD_BYTES = 2**14  # a larger file is written at once


class HashedFile(io.RawIOBase):
    """A new file. It needs no seeking, so Arrow's and Parquet's writers take it too."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.digest = hashlib.sha256()
        self.size = 0

    @classmethod
    @contextmanager
    def create(cls, path: str) -> Iterator["HashedFile"]:
        with storage.create(path) as file:
            yield cls(file)

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self.size

    def write(self, data: Any) -> int:
        self.digest.update(data)
        self._file.write(view := memoryview(data).cast("B"))
        self.size += len(view)
        return len(view)


def npy_header(dtype: np.dtype[Any], shape: tuple[int, ...]) -> bytes:
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": dtype.str, "fortran_order": False, "shape": shape})
    return header.getvalue()


def file_blocks(content: Content) -> list[Any]:
    """Buffers that make its file when they are joined. `np.save` would copy an array twice."""
    if isinstance(content, np.ndarray):
        return [npy_header(content.dtype, content.shape), content.ravel().view(np.uint8).data]
    if isinstance(content, pa.Table):
        return [arrow_stream(content)]
    return [content]


def arrow_stream(rows: pa.Table, compression: str | None = None) -> pa.Buffer:
    sink, options = (
        pa.BufferOutputStream(),
        pa.ipc.IpcWriteOptions(compression=compression, use_threads=False),
    )
    with pa.ipc.new_stream(sink, rows.schema, options=options) as writer:
        writer.write_table(rows.combine_chunks())
    return sink.getvalue()


def array_form(content: Content) -> tuple[str | None, tuple[int, ...] | None]:
    """The dtype and shape that a manifest lists."""
    return (content.dtype.name, content.shape) if isinstance(content, np.ndarray) else (None, None)


def described(blocks: list[Any], content: Content) -> File:
    """The entry in a manifest for `file_blocks(content)`."""
    digest = hashlib.sha256()
    for block in blocks:
        digest.update(block)
    return File(digest.hexdigest(), sum(map(len, blocks)), *array_form(content))


Placing = tuple[str, str | bytes]  # a file's path, and its path in the work cache or else its bytes
Spread = Callable[[Callable[[list[Placing]], None], list[list[Placing]]], Iterable[None]]


class StoreWriter:
    """Fills an empty folder with a store's files, and lists them for its manifest.

    The shards' files are many, so they are put in place at the end, by the `map` that is given as `spread`.
    """

    def __init__(self, folder: str, kind: str, spread: Spread = map) -> None:
        self.folder, self.kind, self._spread = folder, kind, spread
        self.meta: Struct | None = None
        self.files: dict[str, File] = {}
        self.shards: list[Shard] = []
        self.digest = ""  # of its manifest, once that is written
        self._waiting: list[Placing] = []

    @classmethod
    @contextmanager
    def replace(cls, target: Location, kind: str, spread: Spread = map) -> Iterator["StoreWriter"]:
        """Publishes the store when the block ends without error. Until then the earlier one stays."""
        with staging(target) as folder:
            writer = cls(folder, kind, spread)
            yield writer
            writer.seal()
            publish(folder, target, kind)

    @contextmanager
    def inner(self, name: str) -> Iterator["StoreWriter"]:
        """A store inside this one, which is published with it."""
        writer = StoreWriter(f"{self.folder}/{name}", f"{self.kind}/{name}", self._spread)
        storage.make_folder(writer.folder)
        yield writer
        writer.seal()

    def seal(self) -> None:
        waiting = self._waiting
        batches = [
            waiting[start : start + PLACED_AT_ONCE] for start in range(0, len(waiting), PLACED_AT_ONCE)
        ]
        deque(self._spread(_place, batches), maxlen=0)
        meta = msgspec.json.decode(msgspec.json.encode(self.meta or {}))
        sealed = seal(
            Manifest(FORMAT_VERSION, self.kind, meta, dict(sorted(self.files.items())), self.shards)
        )
        storage.write_bytes(f"{self.folder}/{MANIFEST}", sealed)
        self.digest = hashlib.sha256(sealed).hexdigest()

    @contextmanager
    def open(
        self, name: str, dtype: str | None = None, shape: tuple[int, ...] | None = None
    ) -> Iterator[HashedFile]:
        """A file that belongs to no shard."""
        with HashedFile.create(f"{self.folder}/{name}") as file:
            yield file
        self.files[name] = File(file.digest.hexdigest(), file.size, dtype, shape)

    def write_file(self, name: str, content: Content) -> None:
        with self.open(name, *array_form(content)) as file:
            file.writelines(file_blocks(content))

    def add_shard(self, shard: Shard, folder: str, extra: Mapping[str, Content] | None = None) -> None:
        """Add a shard whose files lie in a folder of the work cache, and any `extra` files."""
        lead, files = f"{self.folder}/{shard_file(len(self.shards), '')}", dict(shard.files)
        self._waiting += [(lead + name, f"{folder}/{name}") for name in files]
        for name, content in (extra or {}).items():
            files[name] = described(blocks := file_blocks(content), content)
            if files[name].size < HELD_BYTES:
                self._waiting.append((lead + name, b"".join(blocks)))
            else:
                storage.write_bytes(lead + name, *blocks, lasting=True)
        self.shards.append(Shard(shard.entries, files, shard.summary))

    def write_shard(self, entries: int, contents: Mapping[str, Content]) -> None:
        self.add_shard(Shard(entries, {}), "", contents)


def _place(files: list[Placing]) -> None:
    def place(placing: Placing) -> None:
        path, source = placing
        if isinstance(source, str):
            storage.link_or_copy(source, path)
        else:
            with storage.create(path) as file:
                file.write(source)

    storage.for_files(files[0][0], place, files)
