"""Reads a file in bounded memory, whatever its compression: as blocks, as text or as tar members."""

import atexit
import bz2
import codecs
import io
import itertools
import lzma
import os
import re
import tarfile
import threading
import zipfile
import zlib
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO, Self, TypeVar, cast

import pyarrow as pa
from isal import igzip, isal_zlib

from tokloom.core.encodings import UTF8, lines_before
from tokloom.core.errors import UserError, first_line

T = TypeVar("T")

HEAD = 2**16  # the first block, which is enough to tell what a file is
BLOCK = 2**20
LFS_POINTER = b"version https://git-lfs"
LFS_FIX = "a Git LFS pointer: not the data itself; run `git lfs pull`"
MAX_EXPANSION = 500  # times the file's size; text compresses 3 to 10 times
FREE_EXPANSION = 256 * 2**20
MAX_MEMBER = 256 * 2**20  # bytes of one image, or of anything else that is read from an archive at once

_CODECS: dict[bytes, Callable[[BinaryIO], Any]] = {
    rb"\x1f\x8b": lambda file: igzip.IGzipFile(fileobj=file, mode="rb"),  # type: ignore[no-untyped-call]
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": lambda file: pa.CompressedInputStream(_Lent(file), "zstd"),
    rb"BZh[1-9]1AY&SY": bz2.BZ2File,
    rb"\xfd7zXZ\x00": lzma.LZMAFile,
}
_DAMAGE = (
    *(OSError, EOFError, isal_zlib.error, zlib.error, lzma.LZMAError),
    *(tarfile.TarError, zipfile.BadZipFile, pa.ArrowException),
)


class Unreadable(UserError):
    """A whole file cannot be read. The message leaves it to the caller to name the file."""


class Undecodable(Exception):
    """Text is not in the encoding that it was read in. `where` follows the file's name in the message."""

    def __init__(self, where: str, encoding: str) -> None:
        super().__init__(where, encoding)
        self.where, self.encoding = where, encoding


@contextmanager
def undamaged(*kinds: type[Exception]) -> Iterator[None]:
    caught: tuple[Any, ...] = (*_DAMAGE, *kinds)
    try:
        yield
    except Unreadable:
        raise
    except caught as error:
        raise Unreadable(f"cut short or damaged ({first_line(error)}); download or copy it again") from error


class _Lent(io.RawIOBase):
    """Arrow closes the file that it is given."""

    def __init__(self, file: BinaryIO) -> None:
        self.file = file

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        return self.file.read(size)


def peek(file: BinaryIO) -> bytes:
    file.seek(0)
    head = file.read(16)
    file.seek(0)
    return head


def _codec(file: BinaryIO) -> Callable[[BinaryIO], Any] | None:
    head = peek(file)
    return next((codec for magic, codec in _CODECS.items() if re.match(magic, head)), None)


def is_compressed(file: BinaryIO) -> bool:
    return _codec(file) is not None


def blocks(file: BinaryIO) -> Iterator[bytes]:
    """The content from its start, decompressed if it is gzip, zstd, bzip2 or xz."""
    codec = _codec(file)
    with undamaged():
        stream = codec(file) if codec else file
        sizes = itertools.chain([HEAD], itertools.repeat(BLOCK))
        yield from limited(itertools.takewhile(bool, map(stream.read, sizes)), file)


def limited(content: Iterable[bytes], file: BinaryIO) -> Iterator[bytes]:
    """The blocks that are made from a file, unless they outgrow it beyond reason."""
    made = 0
    for block in content:
        made += len(block)
        check_expansion(made, file.tell)
        yield block


def check_expansion(made: int, stored: Callable[[], int]) -> None:
    if made > FREE_EXPANSION and made > MAX_EXPANSION * stored():
        raise Unreadable(f"expands to over {MAX_EXPANSION} times its size; unpack it if that is meant")


def text_blocks(file: BinaryIO, encoding: str) -> Iterator[bytes]:
    """As `blocks`, in UTF-8. Text that is UTF-8 already is checked only when its rows are parsed."""
    if encoding == UTF8:
        return blocks(file)
    return (text.encode() for text in decoded(blocks(file), encoding))


def decoded(content: Iterable[bytes], encoding: str) -> Iterator[str]:
    line = 1
    try:
        for text in codecs.iterdecode(content, encoding):
            line += text.count("\n")
            yield text
    except UnicodeError as error:
        line += lines_before(error) if isinstance(error, UnicodeDecodeError) else 0
        raise Undecodable(f":{line}", encoding) from None


class Cursor:
    """Seeks in content that can only be read from its start. Going forward, or a little back, is cheap."""

    MEMORY = 32 * 2**20

    def __init__(self, start: Callable[[], Iterator[bytes]], *, is_large: bool = False) -> None:
        self.is_large = is_large  # see `recent`
        self._start, self._blocks = start, start()
        self._kept: deque[bytes] = deque()
        self._low = self._high = self._at = 0

    def seek(self, offset: int) -> None:
        self._at = offset

    def tell(self) -> int:
        return self._at

    def read(self, size: int) -> bytes:
        if self._at < self._low:
            self._blocks, self._kept, self._low, self._high = self._start(), deque(), 0, 0
        while self._high < self._at + size and (block := next(self._blocks, None)) is not None:
            self._kept.append(block)
            self._high += len(block)
            while self._low + len(self._kept[0]) < min(self._at, self._high) - self.MEMORY:
                self._low += len(self._kept.popleft())
        parts, start = [], self._high
        for block in reversed(self._kept):
            start -= len(block)
            parts.append(block[max(self._at - start, 0) : max(self._at + size - start, 0)])
            if start <= self._at:
                break
        content = b"".join(reversed(parts))
        self._at += len(content)
        return content


_local = threading.local()


# A cursor is a paused generator, which cannot be closed once Python has begun to unload modules.
@atexit.register
def forget_cursors() -> None:
    vars(_local).clear()


def recent(key: Hashable, make: Callable[[], T]) -> T:
    """One of the last few cursors that this thread made. A forked process shares none with its parent.

    One whose `is_large` is true replaces all others.
    """
    kept: dict[Hashable, Any] = vars(_local).setdefault(f"kept{os.getpid()}", {})
    cursor = kept.pop(key) if key in kept else make()
    if getattr(cursor, "is_large", False):
        kept.clear()
    kept[key] = cursor
    if len(kept) > 4:
        del kept[next(iter(kept))]
    return cast(T, cursor)


class _Header(tarfile.TarInfo):
    """`tarfile` takes a missing or broken header for the archive's end, and reads long names of any size."""

    @classmethod
    def fromtarfile(cls, archive: Any) -> Self:
        start = archive.fileobj.tell()
        header = archive.fileobj.read(tarfile.BLOCKSIZE)
        archive.fileobj.seek(start)
        if header != bytes(tarfile.BLOCKSIZE):
            try:
                size = tarfile.TarInfo.frombuf(header, "utf-8", "surrogateescape").size
            except tarfile.HeaderError as error:
                raise tarfile.ReadError(f"{error} at byte {start:,}") from None
            if size < 0 or (size > BLOCK and header[156:157] in b"LKxgX"):
                raise tarfile.ReadError(f"invalid header at byte {start:,}")
        return super().fromtarfile(archive)


def members(file: BinaryIO) -> Iterator[tuple[tarfile.TarInfo, Callable[[], bytes]]]:
    """A tar's regular files, each with a function that reads it."""
    stream: Any = Cursor(lambda: blocks(file)) if is_compressed(file) else file

    def content() -> bytes:
        stream.seek(member.offset_data)
        return cast(bytes, stream.read(member.size))

    with (
        undamaged(ValueError),
        tarfile.TarFile(fileobj=stream, tarinfo=_Header, encoding="utf-8") as archive,
    ):
        while (header := archive.next()) is not None:
            cast(Any, archive).members.clear()
            if header.isreg():
                member = header
                yield member, content
