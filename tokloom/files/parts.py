"""One large file that several processes write at once, each its own part."""

import fcntl
import io
import mmap
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO

from tokloom.files import storage

BUFFER = 2**22  # bytes
_DIRECT = getattr(os, "O_DIRECT", 0)


class _Direct(io.RawIOBase):
    """Writes past the page cache, for which ext4 and XFS let in only one writer of a file at a time."""

    def __init__(self, handle: int, offset: int) -> None:
        self._handle, self._offset, self._filled = handle, offset, 0
        self._buffer = memoryview(mmap.mmap(-1, BUFFER))  # which is aligned, as the disk needs it
        with suppress(OSError):  # not every file system can
            fcntl.fcntl(handle, fcntl.F_SETFL, _DIRECT)

    def write(self, data: Any) -> int:
        rest = memoryview(data)
        while rest:
            part, rest = rest[: BUFFER - self._filled], rest[BUFFER - self._filled :]
            self._buffer[self._filled : self._filled + len(part)] = part
            self._filled += len(part)
            if self._filled == BUFFER:
                self._empty()
        return len(data)

    def finish(self) -> None:
        """The disk takes only whole sectors, so the rest goes the usual way."""
        fcntl.fcntl(self._handle, fcntl.F_SETFL, 0)
        self._empty()

    def _empty(self) -> None:
        rest, self._filled = self._buffer[: self._filled], 0
        while rest:
            written = os.pwrite(self._handle, rest, self._offset)
            rest, self._offset = rest[written:], self._offset + written


@contextmanager
def create_part(path: str, offset: int, size: int) -> Iterator[BinaryIO | _Direct]:
    """A writer from an offset on, of a new file of `size` bytes in all. `join_parts` completes the file."""
    if storage.is_url(path):
        with storage.create(_part(path, offset)) as file:
            yield file
        return
    handle = os.open(path, os.O_WRONLY | os.O_CREAT, 0o666)
    try:
        os.ftruncate(handle, size)
        yield (writer := _Direct(handle, offset))
        writer.finish()
    except OSError as error:
        error.filename = error.filename or path
        raise
    finally:
        os.close(handle)


def join_parts(path: str, offsets: Sequence[int]) -> None:
    """An object cannot be written in place, but S3 joins several without sending them anywhere."""
    if not storage.is_url(path) or len(offsets) == 1:
        return
    parts = [_part(path, offset) for offset in offsets]
    with storage.remote(path, writing=True) as (system, inner):
        if "s3" in system.protocol:
            system.merge(inner, [storage.filesystem(part)[1] for part in parts])
        else:
            first = storage.read_bytes(path)
            with storage.create(path) as whole:
                whole.write(first)
                whole.writelines(map(storage.read_bytes, parts[1:]))
    storage.at_once(storage.remove, parts[1:])


def _part(path: str, offset: int) -> str:
    return f"{path}.{offset}.part" if offset else path
