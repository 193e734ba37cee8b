"""The store: a folder of shards, and a manifest that is written last."""

import bisect
import hashlib
import io
import mmap
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from types import TracebackType
from typing import Any, Self, TypeAlias

import msgspec
import numpy as np
import pyarrow as pa
from msgspec import Struct, field

from tokloom.core import files
from tokloom.core.arrays import Array, Ragged, offsets_of
from tokloom.core.errors import DamagedError, UserError, first_line
from tokloom.core.files import Location

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
OPEN_FILES = 96  # per store: each mapping holds a descriptor, and a process may have only 1,024

# An array for a .npy file, a table for an .arrow file, or any file's bytes.
Content: TypeAlias = Array | pa.Table | bytes


class File(Struct, frozen=True, omit_defaults=True):
    sha256: str
    size: int
    dtype: str | None = None
    shape: tuple[int, ...] | None = None


class Shard(Struct, frozen=True, omit_defaults=True):
    """Consecutive entries. Shard 7's file `ids.npy` lies in the store as `00007.ids.npy`."""

    entries: int
    files: dict[str, File]
    summary: dict[str, Any] = field(default_factory=dict)


class Manifest(Struct, frozen=True):
    format_version: int
    kind: str
    meta: dict[str, Any]
    files: dict[str, File]  # those that belong to no shard, by their path in the store
    shards: list[Shard]


def shard_file(shard: int, name: str) -> str:
    return f"{shard:05d}.{name}"


def to_json(value: Any) -> bytes:
    return msgspec.json.format(msgspec.json.encode(value), indent=2) + b"\n"


def serialise(content: Content) -> tuple[bytes, File]:
    if isinstance(content, np.ndarray):
        buffer = io.BytesIO()
        np.save(buffer, np.ascontiguousarray(content), allow_pickle=False)
        data = buffer.getvalue()
        return data, File(hashlib.sha256(data).hexdigest(), len(data), content.dtype.name, content.shape)
    if isinstance(content, pa.Table):
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, content.schema) as writer:
            writer.write_table(content.combine_chunks())
        content = sink.getvalue().to_pybytes()
    return content, File(hashlib.sha256(content).hexdigest(), len(content))


def describe(path: Path) -> File:
    """The manifest's entry for a file that is already written."""
    digest, size = files.sha256(path), path.stat().st_size
    if path.suffix != ".npy":
        return File(digest, size)
    array = read_file(path)
    return File(digest, size, array.dtype.name, array.shape)


def read_file(path: Location) -> Any:
    """The array of a .npy file or the table of an .arrow file, memory-mapped if it is large and local."""
    try:
        with files.open_file(path) as file:
            small = files.is_url(path) or Path(path).stat().st_size < 2**16
            data = file.read() if small else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        if not str(path).endswith(".npy"):
            return pa.ipc.open_stream(pa.py_buffer(data)).read_all()
        header = io.BytesIO(data[:4096])
        np.lib.format.read_magic(header)
        shape, _, dtype = np.lib.format.read_array_header_1_0(header)
        return np.frombuffer(data, dtype, offset=header.tell()).reshape(shape)
    except Exception as error:  # numpy's header parser alone raises four unrelated kinds
        reason = "it is missing" if isinstance(error, FileNotFoundError) else first_line(error)
        raise DamagedError(f"{path}: cannot be read ({reason}); rebuild it, or run `dvc checkout`") from error


def seal(manifest: Manifest) -> bytes:
    """A manifest's file. Its last key is the digest of the rest, so that damage to it shows too."""
    body = msgspec.to_builtins(manifest)
    return to_json({**body, "sha256": hashlib.sha256(to_json(body)).hexdigest()})


def read_manifest(folder: Location) -> Manifest:
    path = f"{folder}/{MANIFEST}"
    try:
        raw = files.read_bytes(path)
    except (FileNotFoundError, NotADirectoryError):
        raise UserError(
            f"{path}: not found, so this is not a finished result; run the pipeline, or `dvc pull`"
        ) from None
    try:
        body = msgspec.json.decode(raw, type=dict[str, Any])
        version = body.get("format_version")
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise UserError(
                f"{path}: format version {version} is newer than this tokloom reads ({FORMAT_VERSION}); "
                "upgrade tokloom"
            )
        manifest = msgspec.convert(body, Manifest)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise DamagedError(f"{path}: not a tokloom manifest ({error}); rebuild it") from error
    if seal(manifest) != raw:
        raise DamagedError(f"{path}: changed since it was written; rebuild it, or run `dvc checkout`")
    return manifest


class Store:
    """Reads a finished store. Its files are opened when they are first needed."""

    def __init__(self, folder: Location) -> None:
        self.folder = folder
        self.manifest = read_manifest(folder)
        self.meta, self.shards = self.manifest.meta, self.manifest.shards
        self.starts: list[int] = offsets_of([shard.entries for shard in self.shards]).tolist()
        self._open: OrderedDict[str, Any] = OrderedDict()

    def __len__(self) -> int:
        return self.starts[-1]

    def __bool__(self) -> bool:
        """A store without entries, such as an export, is still a store."""
        return True

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_open": OrderedDict()}

    @property
    def digest(self) -> str:
        """Names this store's whole content."""
        return hashlib.sha256(seal(self.manifest)).hexdigest()

    def path(self, shard: int, name: str) -> str:
        return f"{self.folder}/{shard_file(shard, name)}"

    def locate(self, entry: int) -> tuple[int, int]:
        """The shard that holds an entry, and the entry's index in it."""
        shard = bisect.bisect_right(self.starts, entry) - 1
        return shard, entry - self.starts[shard]

    def read(self, shard: int, name: str) -> Any:
        """One of a shard's arrays or tables."""
        path = self.path(shard, name)
        content = self._open.pop(path, None)
        self._open[path] = content = read_file(path) if content is None else content
        if len(self._open) > OPEN_FILES:
            self._open.popitem(last=False)
        return content

    def ragged(self, shard: int, name: str) -> Ragged:
        return Ragged(self.read(shard, f"{name}.npy"), self.read(shard, f"{name}_offsets.npy"))

    def entry(self, entry: int, name: str) -> Array:
        """One entry of a ragged array."""
        shard, index = self.locate(entry)
        return self.ragged(shard, name).entry(index)

    def column(self, name: str) -> Array:
        """All shards' arrays of one name, end to end."""
        parts = [self.read(shard, f"{name}.npy") for shard in range(len(self.shards))]
        return np.concatenate(parts) if parts else np.empty(0, np.int64)

    def reasons(self) -> dict[int, str]:
        """The entries that were stored empty, each with its reason."""
        return {
            start + int(index): reason
            for start, shard in zip(self.starts, self.shards, strict=False)
            for index, reason in shard.summary.get("reasons", {}).items()
        }


class StoreWriter:
    """Replaces a folder with a new store, which exists for readers once the block ends without error."""

    def __init__(self, folder: Path, kind: str) -> None:
        self.folder, self.kind = folder, kind
        self.meta: dict[str, Any] = {}
        self.files: dict[str, File] = {}
        self.shards: list[Shard] = []

    def __enter__(self) -> Self:
        files.remove(self.folder / MANIFEST)
        files.remove(self.folder)
        self.folder.mkdir(parents=True)
        return self

    def __exit__(self, kind: type[BaseException] | None, error: object, trace: TracebackType | None) -> None:
        if kind is None:
            files.write_bytes(self.folder / MANIFEST, seal(self.manifest))

    @property
    def manifest(self) -> Manifest:
        meta = msgspec.json.decode(msgspec.json.encode(self.meta))
        return Manifest(FORMAT_VERSION, self.kind, meta, dict(sorted(self.files.items())), self.shards)

    def link_shard(self, shard: Shard, folder: str, extra: Mapping[str, Content] | None = None) -> None:
        """Add a shard whose files lie in `folder` (a result of the runner), and any `extra` files."""
        number = len(self.shards)
        for name in shard.files:
            files.link(f"{folder}/{name}", self.folder / shard_file(number, name))
        added = {name: self._write(shard_file(number, name), item) for name, item in (extra or {}).items()}
        self.shards.append(Shard(shard.entries, shard.files | added, shard.summary))

    def write_shard(
        self, entries: int, contents: Mapping[str, Content], summary: dict[str, Any] | None = None
    ) -> None:
        self.link_shard(Shard(entries, {}, summary or {}), "", contents)

    def write_file(self, name: str, content: Content) -> None:
        """Add a file that belongs to no shard."""
        self.files[name] = self._write(name, content)

    def adopt_file(self, name: str) -> None:
        """List a file that the caller wrote into the folder itself."""
        self.files[name] = describe(self.folder / name)

    def _write(self, name: str, content: Content) -> File:
        data, file = serialise(content)
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
        return file
