"""Reads a store: a folder of shards, and a manifest that is written last. docs/format.md has the layout.

first = Store(folder, TokeniseMeta).entry(0, "ids")
"""

import bisect
import hashlib
import os
import re
import time
from collections import OrderedDict
from contextlib import suppress
from functools import cached_property
from typing import Any, BinaryIO, Generic, TypeVar, overload

import msgspec
import numpy as np
import pyarrow as pa

from tokloom.core.errors import DamagedError, TokloomError, UserError, first_line
from tokloom.files import storage
from tokloom.files.storage import Location
from tokloom.store import v1
from tokloom.store.arrays import Array, Ragged, offsets_of
from tokloom.store.manifest import (
    MANIFEST,
    File,
    read_manifest,
    seal,
    shard_file,
)

MAPPED_FILES = 32  # per store; the pages that were read of a mapped file count as this process's memory
MAPPED_AT_RANDOM = 2**13  # Linux allows a process 65,530 mappings, and a loader reads five stores
MAPPED_AT_LEAST = 4
SMALL_FILE = 2**16  # quicker to read than to map
CLOCK_TICK = 20_000_000  # nanoseconds by which a file's time may lag behind the clock
# As numpy writes it. Its own parser compiles the header as Python, which takes longer than mapping the file.
_NPY_HEADER = re.compile(
    rb"(?s)\x93NUMPY\x01\x00..\{'descr': '(.\w+)', 'fortran_order': False, 'shape': \(([\d, ]*)\), \} *\n"
)
_ONE_THREAD = pa.ipc.IpcReadOptions(use_threads=False)  # a process with threads cannot fork

Meta = TypeVar("Meta")


def read_file(path: Location) -> Any:
    """The array of a .npy file or the table of an .arrow file, memory-mapped if it is large and local."""
    try:
        return _parse(path, storage.read_bytes(path) if storage.is_url(path) else _map(path)[0])
    except FileNotFoundError:
        raise _damaged(path, "it is missing") from None


def _map(path: Location) -> tuple[Any, os.stat_result]:
    """A file's bytes and its status. Unlike one of Python's `mmap`, the mapping holds no file descriptor."""
    with open(path, "rb") as file:
        status = os.fstat(file.fileno())
        if status.st_size < SMALL_FILE:
            return file.read(), status
        # The path could name another file by now; the descriptor cannot.
        with pa.memory_map(f"/dev/fd/{file.fileno()}") as mapped:
            return mapped.read_buffer(), status


def _parse(path: Location, data: Any) -> Any:
    try:
        if str(path).endswith(".json"):
            return memoryview(data)
        if not str(path).endswith(".npy"):
            return pa.ipc.open_stream(pa.py_buffer(data), options=_ONE_THREAD).read_all()
        if not (header := _NPY_HEADER.match(bytes(data[:4096]))):
            raise ValueError("its header is not that of a .npy file")
        shape = list(map(int, header[2].replace(b",", b" ").split()))
        return np.frombuffer(data, header[1].decode(), offset=header.end()).reshape(shape)
    except MemoryError:
        raise
    except Exception as error:  # numpy and Arrow raise several unrelated kinds
        raise _damaged(path, first_line(error)) from error


def _damaged(path: Location, reason: str) -> DamagedError:
    return DamagedError(f"{path}: cannot be read ({reason}); rebuild it, or run `dvc checkout`")


class Store(Generic[Meta]):
    """Reads a finished store, as it was when it was opened.

    Files are opened when they are first needed, which may be days later. One that may have been written
    since is hashed, and refused unless it is the manifest's. Any other costs one more `stat`.
    """

    @overload
    def __init__(self: "Store[Any]", folder: Location) -> None: ...
    @overload
    def __init__(self, folder: Location, meta: type[Meta]) -> None: ...
    def __init__(self, folder: Location, meta: Any = dict) -> None:
        """`meta` is the struct of its metadata. Without one, the metadata stays as the manifest's JSON."""
        self.folder = folder
        self._revision = storage.revision(f"{folder}/{MANIFEST}")
        self._opened_at = time.time_ns() - CLOCK_TICK
        self.manifest = read_manifest(folder)
        with suppress(OSError):
            self._opened_at = max(self._opened_at, os.stat(f"{folder}/{MANIFEST}").st_ctime_ns)
        self.is_v1 = self.manifest.format_version == 1
        try:
            stored = v1.upgraded_meta(self.manifest) if self.is_v1 else self.manifest.meta
            self.meta: Meta = msgspec.convert(stored, meta)
        except msgspec.ValidationError as error:
            raise _damaged(f"{folder}/{MANIFEST}", str(error)) from error
        self.shards = self.manifest.shards
        self.starts: list[int] = offsets_of([shard.entries for shard in self.shards]).tolist()
        self._open: OrderedDict[object, Any] = OrderedDict()
        self._most_open = MAPPED_FILES
        self._hashed: dict[str, tuple[int, int]] = {}  # the inode and ctime at which a file was found right

    def __len__(self) -> int:
        return self.starts[-1]

    def __bool__(self) -> bool:
        """A store without entries, such as an export, is still a store."""
        return True

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_open": OrderedDict()}

    @cached_property
    def digest(self) -> str:
        """Names this store's whole content."""
        return hashlib.sha256(seal(self.manifest)).hexdigest()

    def path(self, shard: int, name: str) -> str:
        return f"{self.folder}/{shard_file(shard, name)}"

    def expect_random_reads(self) -> None:
        """Keep many more files mapped. Not those of object storage, which are held in memory."""
        if not storage.is_url(self.folder):
            self._most_open = MAPPED_AT_RANDOM

    def expect_single_reads(self) -> None:
        """Keep only the latest few files mapped."""
        self._most_open = MAPPED_AT_LEAST

    def unmap(self) -> None:
        """Give back the memory of all that was read. The store can still be used."""
        self._open.clear()

    def locate(self, entry: int) -> tuple[int, int]:
        """The shard that holds an entry, and the entry's index in it."""
        shard = bisect.bisect_right(self.starts, entry) - 1
        return shard, entry - self.starts[shard]

    def read(self, shard: int, name: str) -> Any:
        """One of a shard's arrays or tables."""
        try:
            self._open.move_to_end(key := (shard, name))
            return self._open[key]
        except KeyError:  # not open, or just evicted by another thread
            pass
        return self._content(shard_file(shard, name), self.shards[shard].files.get(name), key)

    def array(self, name: str) -> Array:
        """A .npy file that belongs to no shard."""
        array: Array = self._content(name, self.manifest.files.get(name))
        return array

    def table(self, name: str) -> pa.Table:
        """An Arrow stream that belongs to no shard."""
        return self._content(name, self.manifest.files.get(name))

    def text(self, name: str) -> str:
        """A text file that belongs to no shard."""
        return str(self._bytes(name, self.manifest.files.get(name)), "utf-8")

    def open(self, name: str) -> BinaryIO:
        """A reader of a file that is too large to map or hash, or is in object storage."""
        try:
            file = storage.open_file(f"{self.folder}/{name}")
        except FileNotFoundError:
            raise self._changed(name, "it is missing") from None
        if not self._is_current() and self._was_replaced():
            file.close()
            raise self._changed(name, "it has changed")
        return file

    def _content(self, name: str, listed: File | None, key: object = None) -> Any:
        content = self._open.pop(key := key or name, None)
        if content is None:
            content = _parse(f"{self.folder}/{name}", self._bytes(name, listed))
            if self.is_v1 and name.endswith(".records.arrow"):
                content = v1.upgraded_records(content)
        self._open[key] = content
        if len(self._open) > self._most_open:
            self._open.popitem(last=False)
        return content

    def _bytes(self, name: str, listed: File | None) -> Any:
        if listed is None:
            raise self._changed(name, "the manifest does not list it")
        if storage.is_url(self.folder):
            with self.open(name) as file:
                return file.read()
        try:
            data, status = _map(f"{self.folder}/{name}")
        except (FileNotFoundError, NotADirectoryError):
            raise self._changed(name, "it is missing") from None
        if status.st_size != listed.size:
            raise self._changed(name, f"{status.st_size:,} bytes where the manifest says {listed.size:,}")
        # A run removes the manifest before it replaces a file. DVC and editors do not, but they leave a time.
        untouched = status.st_ctime_ns <= self._opened_at and self._is_current()
        stamp = status.st_ino, status.st_ctime_ns
        if not untouched and self._hashed.get(name) != stamp:
            if hashlib.sha256(data).hexdigest() != listed.sha256:
                raise self._changed(name, "its SHA-256 is not the manifest's")
            self._hashed[name] = stamp
        return data

    def _is_current(self) -> bool:
        return storage.revision(f"{self.folder}/{MANIFEST}") == self._revision

    def _was_replaced(self) -> bool:
        try:
            return read_manifest(self.folder) != self.manifest
        except TokloomError:
            return True

    def _changed(self, name: str, reason: str) -> TokloomError:
        if self._was_replaced():
            return UserError(
                f"{self.folder}: this result was replaced or removed after it was opened; open it again, "
                "and give a new run another folder while this one is being read"
            )
        return _damaged(f"{self.folder}/{name}", reason)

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

    def failures(self, shards: range | None = None) -> dict[int, str]:
        """The entries that were stored empty, each with its reason."""
        return {
            self.starts[shard] + int(index): reason
            for shard in (range(len(self.shards)) if shards is None else shards)
            for index, reason in self.shards[shard].summary.get("reasons", {}).items()
        }
