"""A file's content in bounded memory, whatever its compression: as blocks or tar members."""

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
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO, Self, TypeVar, cast

import pyarrow as pa
from isal import igzip, isal_zlib

from tokloom.core.errors import UserError, first_line
from tokloom.files import storage

T = TypeVar("T")

HEAD = 2**16  # the first block, which is enough to tell what a file is
BLOCK = 2**20
MAX_EXPANSION = 500  # times the file's size; text compresses 3 to 10 times
FREE_EXPANSION = 256 * 2**20
MAX_MEMBER = 256 * 2**20  # bytes of one image, or of anything else that is read from an archive at once

_CODECS: dict[bytes, Callable[[BinaryIO], Any]] = {
    rb"\x1f\x8b": lambda file: igzip.IGzipFile(fileobj=file, mode="rb"),  # type: ignore[no-untyped-call]
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": lambda file: pa.CompressedInputStream(_Lent(file), "zstd"),
    rb"BZh[1-9]1AY&SY": bz2.BZ2File,
    rb"\xfd7zXZ\x00": lzma.LZMAFile,
}
_DAMAGE: tuple[Any, ...] = (
    OSError,
    EOFError,
    isal_zlib.error,
    lzma.LZMAError,
    tarfile.TarError,
    pa.ArrowException,
)

# Latin letters in UTF-16 have a zero byte, which shows the byte order where no mark does.
_WIDE = {
    rb"\xff\xfe\x00\x00|\x00\x00\xfe\xff": "utf-32",
    rb"\xff\xfe|\xfe\xff": "utf-16",
    rb"(?:[^\x00]\x00){4}": "utf-16-le",
    rb"(?:\x00[^\x00]){4}": "utf-16-be",
}


class Unreadable(UserError):
    """A whole file cannot be read. The message leaves it to the caller to name the file."""


@contextmanager
def undamaged(*kinds: type[Exception]) -> Iterator[None]:
    caught = (*_DAMAGE, *kinds)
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


def _by_magic(table: dict[bytes, T], head: bytes) -> T | None:
    return next((value for magic, value in table.items() if re.match(magic, head)), None)


def is_compressed(file: BinaryIO) -> bool:
    return _by_magic(_CODECS, peek(file)) is not None


def is_plain_text(file: BinaryIO) -> bool:
    """Whether `text_blocks` gives the file's own bytes."""
    return not is_compressed(file) and not wide_encoding(peek(file))


def wide_encoding(head: bytes) -> str | None:
    """The codec of text in UTF-16 or UTF-32."""
    return _by_magic(_WIDE, head)


def blocks(file: BinaryIO) -> Iterator[bytes]:
    """The content from its start, decompressed if it is gzip, zstd, bzip2 or xz."""
    codec = _by_magic(_CODECS, peek(file))
    with undamaged():
        stream = codec(file) if codec else file
        sizes = itertools.chain([HEAD], itertools.repeat(BLOCK))
        yield from limited(itertools.takewhile(bool, map(stream.read, sizes)), file)


def limited(content: Iterable[bytes], file: BinaryIO) -> Iterator[bytes]:
    """The blocks that are made from a file, unless they outgrow it beyond reason."""
    made = 0
    for block in content:
        made += len(block)
        if made > FREE_EXPANSION and made > MAX_EXPANSION * file.tell():
            raise Unreadable(f"expands to over {MAX_EXPANSION} times its size; unpack it if that is meant")
        yield block


def text_blocks(file: BinaryIO) -> Iterator[bytes]:
    """As `blocks`, with UTF-16 and UTF-32 turned into UTF-8."""
    rest = blocks(file)
    head = next(rest, b"")
    content = itertools.chain([head], rest)
    if encoding := wide_encoding(head):
        with undamaged(UnicodeError):
            yield from (text.encode() for text in codecs.iterdecode(content, encoding))
    else:
        yield from content


class Cursor:
    """Seeks in content that can only be read from its start. Going forward, or a little back, is cheap."""

    MEMORY = 32 * 2**20

    def __init__(self, start: Callable[[], Iterator[bytes]]) -> None:
        self._start, self._blocks = start, start()
        self._kept: deque[bytes] = deque()
        self._low = self._high = self._at = 0

    @classmethod
    def over(cls, path: str, content: Callable[[BinaryIO], Iterator[bytes]]) -> Self:
        def start() -> Iterator[bytes]:
            with storage.open_file(path) as file:
                yield from content(file)

        return cls(start)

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
        found = b"".join(reversed(parts))
        self._at += len(found)
        return found


_local = threading.local()


# A cursor is a paused generator, which cannot be closed once Python has begun to unload modules.
@atexit.register
def forget_cursors() -> None:
    vars(_local).clear()


def recent(key: Hashable, make: Callable[[], T], *, anew: bool = False) -> T:
    """One of the last few cursors that this thread made. A forked process shares none with its parent.

    One whose `is_large` is true takes the place of all others.
    """
    kept: dict[Hashable, Any] = vars(_local).setdefault(f"kept{os.getpid()}", {})
    found = kept.pop(key, None)
    if found is None or anew:
        found = make()
    if getattr(found, "is_large", False):
        kept.clear()
    kept[key] = found
    if len(kept) > 4:
        del kept[next(iter(kept))]
    return cast(T, found)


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
        while (found := archive.next()) is not None:
            cast(Any, archive).members.clear()
            if found.isreg():
                member = found
                yield member, content
