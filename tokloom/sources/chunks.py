"""Cuts one file into chunks of whole rows, at boundaries that follow its content, and fetches one again."""

import math
import posixpath
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import BinaryIO, NamedTuple

import msgspec
import numpy as np
from xxhash import xxh3_128, xxh3_128_hexdigest

from tokloom.core.encodings import UTF8, lines_before
from tokloom.core.errors import RecordError, UserError
from tokloom.files import storage, streams
from tokloom.files.streams import Cursor, Undecodable, Unreadable
from tokloom.runner.cache import SHARD_BYTES, is_boundary, shard_weight
from tokloom.sources.formats.format import LineRows, line_end, text_content
from tokloom.sources.formats.table import FORMATS
from tokloom.sources.formats.webdataset import pack_sidecars
from tokloom.sources.options import MAX_RECORD, TOO_LARGE, ReadOptions, SourceFile


class Chunk(NamedTuple):
    entry: SourceFile
    offset: int  # in the format's content
    length: int  # bytes; 0 for a row that is too large to hold
    first_line: int
    progress: int
    digest: str  # of the content alone
    content: bytes | None


class OverBudget(Exception):
    """The next chunk has more bytes than the caller has memory for."""


class _Stuck(Exception):
    """No further row can be found. Holds the reason, and the lines since the last chunk."""


@contextmanager
def opened(data: str, entry: SourceFile) -> Iterator[BinaryIO]:
    """The file that holds an entry's text. A failure to read it is given the file's name."""
    try:
        if entry.options.format == "images":
            stem = f"{data}/{posixpath.splitext(entry.file)[0]}"
            yield pack_sidecars({end: _start(stem + end) for end in entry.options.sidecars})
        else:
            with storage.open_file(f"{data}/{entry.file}") as file:
                yield file
    except Unreadable as error:
        raise UserError(f"{entry.file}: {error}") from None
    except Undecodable as error:
        raise entry.options.undecodable(f"{entry.file}{error.where}", error.encoding) from None
    except FileNotFoundError:
        raise _changed(entry) from None


def cut(
    data: str, entry: SourceFile, position: int = 0, base: int = SHARD_BYTES, budget: float = math.inf
) -> Iterator[Chunk]:
    """The file's chunks. `position` is the size of the source's earlier files, with which chunks grow."""
    with opened(data, entry) as file:
        for chunk in _cut(file, entry, position, base, budget):
            if chunk.length > budget:
                raise OverBudget
            yield chunk


def _cut(file: BinaryIO, entry: SourceFile, position: int, base: int, budget: float) -> Iterator[Chunk]:
    options = entry.options
    line, told = options.first_line + (entry.rows.start if options.numbered else 0), 0
    blocks = FORMATS[options.format].content(file, entry)
    try:
        for offset, content, last in _spans(blocks, options, position, base, budget):
            now = entry.size if last else max(told, min(file.tell(), entry.size))
            # Several times as fast as `bytes.count`.
            lines = int(np.count_nonzero(np.frombuffer(content, np.uint8) == 10)) if content else 1
            digest = xxh3_128_hexdigest(content)
            yield Chunk(entry, offset, len(content), line, now - told, digest, content)
            line, told = line + lines, now
    except _Stuck as error:
        where = f":{line + error.args[1]}" if options.numbered else ""
        raise UserError(f"{entry.file}{where}: {error.args[0]}") from None


def _spans(
    blocks: Iterator[bytes], options: ReadOptions, position: int, base: int, budget: float
) -> Iterator[tuple[int, bytes, bool]]:
    """Each chunk's offset, its content, and whether it is the last."""
    end = FORMATS[options.format].ends(options)
    buffer, offset, final = b"", 0, False
    start = at = options.skip  # of the chunk and of its next row
    while not final:
        if len(buffer) - start > budget:
            raise OverBudget
        # Doubling what is held of an unfinished row keeps the searches for its end linear.
        wanted = max(1, min(len(buffer) - at, MAX_RECORD + 1 - (len(buffer) - at)), at - len(buffer) + 1)
        done = min(start, len(buffer))
        buffer, final = _extended(memoryview(buffer)[done:], blocks, wanted)
        offset, start, at = offset + done, start - done, at - done
        view, mean = memoryview(buffer), shard_weight(base, position + offset + start)
        while at < len(buffer):
            try:
                stop = end(buffer, at, final)
            except Unreadable as error:
                lead = len(buffer) - len(buffer[at:].lstrip(b", \t\r\n"))
                raise _Stuck(error, buffer.count(b"\n", start, lead)) from None
            if (len(buffer) if stop < 0 else stop) - at > MAX_RECORD:
                if end is not line_end:
                    raise _Stuck(_too_large(options), buffer.count(b"\n", start, at))
                if at > start:
                    yield offset + start, buffer[start:at], False
                while (stop := end(buffer, at, final)) < 0:
                    offset, at = offset + len(buffer), 0
                    buffer, final = _extended(memoryview(b""), blocks, 1)
                yield offset, b"", final and stop == len(buffer)
            elif stop < 0:
                break
            elif (last := final and stop == len(buffer)) or is_boundary(
                view[at:stop], stop - at, stop - start, mean
            ):
                place, content = offset + start, buffer[start:stop]
                if 2 * stop > len(buffer):  # so that a large chunk is not held twice while it is worked on
                    view, offset, stop = memoryview(buffer := buffer[stop:]), offset + stop, 0
                yield place, content, last
            else:
                at = stop
                continue
            start = at = stop
            view, mean = memoryview(buffer), shard_weight(base, position + offset + start)
    if start < len(buffer):
        yield offset + start, buffer[start:], True


def _extended(held: memoryview, blocks: Iterator[bytes], wanted: int) -> tuple[bytes, bool]:
    """With at least `wanted` more bytes, and whether the content ended first."""
    added: list[bytes] = []
    while wanted > 0 and (block := next(blocks, None)) is not None:
        added.append(block)
        wanted -= len(block)
    return b"".join([held, *added]), wanted > 0


def _too_large(options: ReadOptions) -> str:
    if options.format == "txt":
        return f"{TOO_LARGE}; set {options.option('documents')} to line or paragraph"
    return f"{TOO_LARGE}, or a quote or bracket is never closed"


def loaded(data: str, chunk: Chunk) -> Chunk:
    """The chunk with its content, which is fetched again if it was left out."""
    if chunk.content is not None or not chunk.length:
        return chunk
    # A remembered cursor may hold an earlier run's file, so a mismatch is tried once more.
    for _ in range(2):
        if xxh3_128_hexdigest(content := _fetch(data, chunk)) == chunk.digest:
            return chunk._replace(content=content)
        streams.forget_cursors()
    raise _changed(chunk.entry)


def _fetch(data: str, chunk: Chunk) -> bytes:
    entry, options = chunk.entry, chunk.entry.options
    content = FORMATS[options.format].content

    def start() -> Iterator[bytes]:
        with opened(data, entry) as again:
            yield from content(again, entry)

    with opened(data, entry) as file:
        is_stored = content is text_content and options.encoding == UTF8 and not options.returns
        stream: BinaryIO | Cursor = file
        if not is_stored or streams.is_compressed(file):
            stream = streams.recent(
                (data, entry), lambda: Cursor(start, is_large=content is not text_content)
            )
        stream.seek(chunk.offset)
        return stream.read(chunk.length)


def chunk_rows(chunk: Chunk) -> LineRows:
    """The rows of a loaded chunk."""
    options = chunk.entry.options
    if not chunk.content:
        yield 0, RecordError(TOO_LARGE)
    else:
        try:
            yield from FORMATS[options.format].rows(chunk.content, options)
        except UnicodeDecodeError:
            raise _undecodable(chunk, chunk.content) from None


def place_of(chunk: Chunk, line: int) -> str:
    """For a message about one of `chunk_rows`."""
    return (
        f"{chunk.entry.file}:{chunk.first_line + line}" if chunk.entry.options.numbered else chunk.entry.file
    )


def _undecodable(chunk: Chunk, content: bytes) -> UserError:
    line = chunk.first_line
    try:
        content.decode()
    except UnicodeDecodeError as error:
        line += lines_before(error)
    return chunk.entry.options.undecodable(f"{chunk.entry.file}:{line}", UTF8)


def chunk_identity(chunk: Chunk, line: int) -> bytes:
    """What decides a chunk's records, where its lines count from `line`."""
    named = chunk.entry.file.encode(errors="surrogateescape")
    return b"%s\0%s%s%d\0" % (named, _options_digest(chunk.entry.options), chunk.digest.encode(), line)


@lru_cache(maxsize=64)
def _options_digest(options: ReadOptions) -> bytes:
    reading = msgspec.structs.replace(options, skip=0, first_line=1, returns=False, joined=())
    return xxh3_128(repr(reading).encode(errors="backslashreplace")).digest()


def _start(path: str) -> bytes:
    """A small file whole, and of a large one enough to tell that it is too large."""
    with storage.open_file(path) as file:
        head = file.read(streams.HEAD)
        return head + file.read(MAX_RECORD) if len(head) == streams.HEAD else head


def _changed(entry: SourceFile) -> UserError:
    return UserError(f"{entry.file}: changed during the run; run it again")
