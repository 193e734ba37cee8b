"""Writes a store. Each file is hashed as it is written, and none is read again.

with StoreWriter.replace(folder, "tokenise") as writer:
    writer.write_shard(len(texts), ids.files("ids"))
    writer.meta = TokeniseMeta(...)
"""

import hashlib
import io
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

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


class HashedFile(io.RawIOBase):
    """A new file. It needs no seeking, so Arrow's and Parquet's writers take it too."""

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file = open(path, "wb")  # noqa: SIM115
        self.digest = hashlib.sha256()
        self.size = 0

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self.size

    def write(self, data: Any) -> int:
        self.digest.update(data)
        written = self._file.write(data)
        self.size += written
        return written

    def close(self) -> None:
        super().close()
        self._file.close()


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


class StoreWriter:
    """Fills an empty folder with a store's files, and lists them for its manifest."""

    def __init__(self, folder: Path, kind: str) -> None:
        self.folder = folder
        self.kind = kind
        self.meta: Struct | None = None
        self.files: dict[str, File] = {}
        self.shards: list[Shard] = []

    @classmethod
    @contextmanager
    def replace(cls, target: Location, kind: str) -> Iterator["StoreWriter"]:
        """Publishes the store when the block ends without error. Until then the earlier one stays."""
        with staging(target) as folder:
            writer = cls(folder, kind)
            yield writer
            writer.seal()
            publish(folder, target, kind)

    @contextmanager
    def inner(self, name: str) -> Iterator["StoreWriter"]:
        """A store inside this one, which is published with it."""
        writer = StoreWriter(self.folder / name, f"{self.kind}/{name}")
        writer.folder.mkdir()
        yield writer
        writer.seal()

    def seal(self) -> None:
        meta = msgspec.json.decode(msgspec.json.encode(self.meta or {}))
        manifest = Manifest(FORMAT_VERSION, self.kind, meta, dict(sorted(self.files.items())), self.shards)
        (self.folder / MANIFEST).write_bytes(seal(manifest))

    @contextmanager
    def open(
        self, name: str, dtype: str | None = None, shape: tuple[int, ...] | None = None
    ) -> Iterator[HashedFile]:
        """A file that belongs to no shard."""
        with HashedFile(self.folder / name) as file:
            yield file
        self.files[name] = File(file.digest.hexdigest(), file.size, dtype, shape)

    def write_file(self, name: str, content: Content) -> None:
        with self.open(name, *array_form(content)) as file:
            file.writelines(file_blocks(content))

    def add_shard(self, shard: Shard, folder: str, extra: Mapping[str, Content] | None = None) -> None:
        """Add a shard whose files lie in a folder of the work cache, and any `extra` files."""
        number, files = len(self.shards), dict(shard.files)
        for name in files:
            storage.link_or_copy(f"{folder}/{name}", self.folder / shard_file(number, name))
        for name, content in (extra or {}).items():
            self.write_file(shard_file(number, name), content)
            files[name] = self.files.pop(shard_file(number, name))
        self.shards.append(Shard(shard.entries, files, shard.summary))

    def write_shard(self, entries: int, contents: Mapping[str, Content]) -> None:
        self.add_shard(Shard(entries, {}), "", contents)
