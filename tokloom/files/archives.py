"""Reads a medium by its path in the data folder, which is `FILE//MEMBER` for one inside another file.

A path that starts with `hf:OWNER/NAME@COMMIT/` is in the hub's cache instead.
A member is a name in a tar, `ROW/COLUMN/...` in a Parquet or Arrow file, or `data:HASH` for base64.
"""

import base64
import binascii
import io
import json
import os
import posixpath
import re
import stat
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any, BinaryIO, cast
from urllib.parse import unquote

import pyarrow as pa
from xxhash import xxh3_128_hexdigest

from tokloom.core.encodings import UTF8, composed, encoding_of
from tokloom.core.errors import RecordError
from tokloom.files import columnar, storage, streams
from tokloom.files.hub_datasets import ROOT_PREFIX, on_this_machine
from tokloom.files.streams import MAX_MEMBER, Cursor, Unreadable

# Base64 without a data: URI around it is known by how a JPEG, PNG, GIF or WebP file starts, or else a WAV,
# MP3, FLAC or Ogg file.
_BARE_AUDIO = r"UklGR.{6}XQVZF|SUQz[AB]|ZkxhQ|T2dnUw"
_BARE = rf"(?:/9j/|iVBORw0KGg|R0lGOD|UklGR.{{6}}XRUJQ|{_BARE_AUDIO})"
_EMBEDDED = re.compile(rf"data:[\w/+.-]*(?:;[\w=.-]+)*;base64,|{_BARE}[A-Za-z0-9+/_-]{{32}}")
_PAYLOAD = re.compile(
    rb"(?:;base64,|(?=\\?/9j\\?/|iVBORw0KGg|R0lGOD|UklGR|SUQz[AB]|ZkxhQ|T2dnUw))"
    rb"((?:\\[/nr]|\\u00[23][bBdDfF]|\\\Z|\\u\w{0,3}\Z|[\w+/=-]++)*+)"
)
_PAYLOAD_START = 16  # bytes; enough to hold any of those starts

Stamp = tuple[int, ...]


def join(folder: str, name: str, noun: str = "image") -> str:
    """The path of `name`, as seen from a folder in the data folder."""
    path = posixpath.normpath(posixpath.join(folder, name.replace("\\", "/")))
    if path.startswith(("/", "../", ROOT_PREFIX)) or path == ".." or path[1:3] == ":/":
        raise RecordError(f"{noun} outside the data folder: {posixpath.basename(path)}")
    return path


def is_embedded(text: str) -> bool:
    """Whether a string is a data: URI, or a medium in bare base64."""
    return _EMBEDDED.match(text) is not None


def embedded_type(text: str) -> str:
    """The first half of an embedded file's media type, such as image."""
    if text.startswith("data:"):
        return text[5:64].partition("/")[0]
    return "audio" if re.match(_BARE_AUDIO, text) else "image"


def uri_member(uri: str) -> str:
    """The member under which an embedded image is found again, wherever in its file it stands."""
    return _member(uri.rpartition(",")[2].encode(errors="replace"))


def locate(data: str, path: str) -> str | None:
    """The absolute path of what is there, with its accents composed or decomposed as they are on disk."""
    if os.path.exists(located := f"{data}/{path}"):
        return located
    if storage.zipped(located):
        return located if storage.exists(located) else None
    if path.isascii() and "\\" not in path:
        return None
    located = data
    for name in path.split("/"):
        try:
            located += "/" + _spellings(located, os.stat(located).st_mtime_ns).get(composed(name), name)
        except (OSError, ValueError):
            return None
    return located if os.path.exists(located) else None


def stamp(data: str, image: str) -> Stamp:
    """Size, mtime and ctime of the file that holds an image, or () if there is none."""
    try:
        return _holder(data, image)[1]
    except (RecordError, OSError):
        return ()


def read_place(data: str, place: str, noun: str = "image") -> bytes:
    """A medium's bytes. Those in one container are read fastest in their order."""
    member = place.partition("//")[2]
    with _reading(place, noun):
        path, identity = _holder(data, place, noun)
        if member:
            return streams.recent((path, identity), lambda: _container(path, identity))(member)
        _check_size(identity[0])
        return storage.read_bytes(path)


def open_place(data: str, place: str, noun: str) -> BinaryIO:
    """A seekable reader. Only a table's cell, base64 and a member of a compressed tar are read at once."""
    member = place.partition("//")[2]
    with _reading(place, noun):
        path, identity = _holder(data, place, noun)
        if not member:
            return storage.open_file(path)
        with storage.open_file(path) as file:
            is_plain_tar = file.read(262)[257:] == b"ustar"
        if is_plain_tar:
            offset, size = _index(path, identity, True, UTF8)[member]
            return io.BufferedReader(_Window(storage.open_file(path), offset, size))
    return io.BytesIO(read_place(data, place, noun))


class _Window(io.RawIOBase):
    """A stretch of a file, as a file."""

    def __init__(self, file: BinaryIO, offset: int, size: int) -> None:
        self._file, self._offset, self._size = file, offset, size
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(offset + (0, self._position, self._size)[whence], 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        self._file.seek(self._offset + self._position)
        content = self._file.read(max(min(len(buffer), self._size - self._position), 0))
        buffer[: len(content)] = content
        self._position += len(content)
        return len(content)

    def close(self) -> None:
        super().close()
        self._file.close()


@contextmanager
def _reading(place: str, noun: str) -> Iterator[None]:
    try:
        yield
    except (Unreadable, binascii.Error) as error:
        raise RecordError(f"unreadable {noun}: {place}: {error}") from None
    except (LookupError, ValueError, TypeError, FileNotFoundError):
        raise RecordError(f"missing {noun}: {place}") from None
    except OSError as error:
        raise RecordError(f"unreadable {noun}: {place}: {error.strerror}") from None


def files_in(data: str, place: str) -> list[str] | None:
    """The places in a folder, with frame_2 before frame_10; None if it is no folder."""
    path = None if "//" in place else locate(*on_this_machine(data, place))
    if path is None or not storage.is_folder(path):
        return None
    names = storage.names_in(path) if storage.zipped(path) else os.listdir(path)
    ordered = sorted(names, key=lambda name: (re.sub(r"\d+", lambda digits: digits[0].zfill(20), name), name))
    return [f"{place}/{name}" for name in ordered if not name.startswith(".")]


def holder_of(data: str, place: str) -> str:
    """The path of the file that holds a medium, whether or not that is there."""
    return "/".join(on_this_machine(data, place.partition("//")[0]))


def _holder(data: str, place: str, noun: str = "image") -> tuple[str, Stamp]:
    data, name = on_this_machine(data, place.partition("//")[0])
    if name.startswith("/") or ".." in name.split("/"):
        raise RecordError(f"{noun} outside the data folder: {posixpath.basename(name)}")
    if (path := locate(data, name)) is None:
        raise RecordError(f"missing {noun}: {place}")
    inner = storage.zipped(path)
    status = os.stat(inner.path if inner else path)
    if not stat.S_ISREG(status.st_mode):
        raise RecordError(f"unreadable {noun}: {place}: not a regular file")
    size = (storage.size(path) or 0) if inner else status.st_size
    return path, (size, status.st_mtime_ns, status.st_ctime_ns)


@lru_cache(maxsize=16)
def _spellings(folder: str, _changed: int) -> dict[str, str]:
    return {composed(name): name for name in sorted(os.listdir(folder)) if not name.isascii()}


def _check_size(size: int) -> None:
    if size > MAX_MEMBER:
        raise Unreadable(f"larger than {MAX_MEMBER >> 20} MiB")


def _container(path: str, identity: Stamp) -> Callable[[str], bytes]:
    with storage.open_file(path) as file:
        compressed = streams.is_compressed(file)
        head = next(streams.blocks(file), b"")
    if head.startswith((b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")):
        return _Cells(path)
    is_tar = head[257:262] == b"ustar" or ".tar" in os.path.basename(path)
    # A data: URI is ASCII, so only UTF-16 and UTF-32 have to be converted to find it.
    encoding = UTF8 if is_tar else encoding_of(head)
    cursor = Cursor(partial(_blocks, path, encoding))

    def read(member: str) -> bytes:
        offset, size = _index(path, identity, is_tar, encoding)[member]
        _check_size(size)
        with storage.open_file(path) as file:
            stream = cursor if compressed or encoding != UTF8 else file
            stream.seek(offset)
            content = stream.read(size)
        return content if is_tar else _from_base64(_unescaped(content))

    return read


@lru_cache(maxsize=256)
def _index(path: str, _identity: Stamp, is_tar: bool, encoding: str) -> dict[str, tuple[int, int]]:
    """Each member's offset and size in the decompressed file."""
    if not is_tar:
        return dict(_uris(_blocks(path, encoding)))
    with storage.open_file(path) as file:
        return {composed(entry.name): (entry.offset_data, entry.size) for entry, _ in streams.members(file)}


def _blocks(path: str, encoding: str) -> Iterator[bytes]:
    with storage.open_file(path) as file:
        yield from streams.text_blocks(file, encoding)


def _uris(content: Iterator[bytes]) -> Iterator[tuple[str, tuple[int, int]]]:
    buffer, offset, more = b"", 0, True
    while more:
        block = next(content, None)
        more, buffer = block is not None, buffer + (block or b"")
        done = max(len(buffer) - _PAYLOAD_START, 0)
        for match in _PAYLOAD.finditer(buffer):
            if more and match.end() == len(buffer) and len(match[1]) <= MAX_MEMBER:
                done = match.start()
            else:
                yield _member(_unescaped(match[1])), (offset + match.start(1), len(match[1]))
        buffer, offset = buffer[done:], offset + done


def _unescaped(payload: bytes) -> bytes:
    payload = re.sub(rb"\\u00(\w\w)", lambda match: bytes.fromhex(match[1].decode()), payload)
    return payload.replace(b"\\/", b"/").replace(b"\\n", b"").replace(b"\\r", b"")


def _member(payload: bytes) -> str:
    return "data:" + xxh3_128_hexdigest(payload.translate(None, b"\r\n"))


def _from_base64(payload: bytes) -> bytes:
    return base64.urlsafe_b64decode(payload + b"==")


class _Cells:
    """Reads the cells of a Parquet or Arrow file, and keeps its position between them."""

    NEAR = 1024  # rows that are quicker read through than skipped by starting again

    def __init__(self, path: str) -> None:
        self._path, self.is_large = path, (storage.size(path) or 0) > columnar.SMALL_FILE
        self._column, self._first, self._batch = "", 0, cast(Any, ())
        self._batches: Iterator[tuple[int, Any]] = iter(())

    def __call__(self, member: str) -> bytes:
        number, column, *keys = map(unquote, member.split("/"))
        row = int(number)
        if column != self._column or not self._first <= row < self._first + self.NEAR:
            self._column, self._first, self._batch = column, 0, ()
            self._batches = _batches_at(self._path, [column], row)
        while row >= self._first + len(self._batch):
            if (following := next(self._batches, None)) is None:
                raise KeyError(member)
            self._first, self._batch = following
        value = self._batch.column(column)[row - self._first].as_py(maps_as_pydicts="lossy")
        for key in keys:
            value = json.loads(value) if isinstance(value, str) else value  # a cell of the Json type
            value = value[int(key)] if isinstance(value, list) else (value or {})[key]
        if not isinstance(value, str | bytes):
            raise KeyError(member)
        return value if isinstance(value, bytes) else _from_base64(value.rpartition(",")[2].encode())


def _batches_at(path: str, columns: Sequence[str], row: int) -> Iterator[tuple[int, pa.RecordBatch]]:
    """Not a method: a generator that held its owner would keep the pages until a garbage collection."""
    with storage.open_file(path) as file:
        yield from columnar.batches(file, columns, range(row, sys.maxsize))
