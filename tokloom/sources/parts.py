"""Cuts one file into parts of whole rows, at boundaries that follow its content, and fetches a part again."""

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
from tokloom.files.columnar import Reader
from tokloom.files.streams import Cursor, Undecodable, Unreadable
from tokloom.runner.boundaries import SHARD_BYTES, is_boundary, shard_weight
from tokloom.sources import columns, containers, jsons, plain
from tokloom.sources.formats import COLUMNAR, FORMATS
from tokloom.sources.layout import MAX_RECORD, TOO_LARGE, FileEntry, FileLayout, LineRows, PlainRows


class Part(NamedTuple):
    entry: FileEntry
    offset: int  # in the format's content; in Parquet and Arrow, a row's number
    length: int  # bytes; 0 for a row that is too large to hold
    lines: int  # in Parquet and Arrow, rows
    first_line: int
    progress: int
    digest: str  # of the content alone
    content: bytes | list[columns.Chunk] | None


class OverBudget(Exception):
    """The next part has more bytes than the caller has memory for."""


class _Stuck(Exception):
    """No further row can be found. Holds the reason, and the lines since the last part."""


@contextmanager
def opened(data: str, entry: FileEntry) -> Iterator[BinaryIO]:
    """The file that holds an entry's text. A failure to read it is given the file's name."""
    try:
        if entry.layout.format == "images":
            stem = f"{data}/{posixpath.splitext(entry.file)[0]}"
            yield containers.pack_sidecars({end: _start(stem + end) for end in entry.layout.sidecars})
        else:
            with storage.open_file(f"{data}/{entry.file}") as file:
                yield file
    except Unreadable as error:
        raise UserError(f"{entry.file}: {error}") from None
    except Undecodable as error:
        raise entry.layout.undecodable(f"{entry.file}{error.where}", error.encoding) from None
    except FileNotFoundError:
        raise _changed(entry) from None


def cut(
    data: str, entry: FileEntry, position: int = 0, base: int = SHARD_BYTES, budget: float = math.inf
) -> Iterator[Part]:
    """The file's parts. `position` is the size of the source's earlier files, with which parts grow."""
    with opened(data, entry) as file:
        if entry.layout.format in COLUMNAR:
            cutter = _cut_columns(file, entry, shard_weight(base, position))
        else:
            cutter = _cut_text(file, entry, position, base, budget)
        for part in cutter:
            if part.length > budget:
                raise OverBudget
            yield part


def _cut_columns(file: BinaryIO, entry: FileEntry, mean: int) -> Iterator[Part]:
    """The entry's whole size counts as progress with its last part."""
    row, part = entry.rows.start, None
    for chunks in columns.runs(file, entry, mean):
        if part:
            yield part
        count = sum(len(chunk.keys) for chunk in chunks)
        length = count + sum(len(key) for chunk in chunks for key in chunk.keys)
        part = Part(entry, row, length, count, 1, 0, columns.digest(chunks), chunks)
        row += count
    if part:
        yield part._replace(progress=entry.size)


def _cut_text(file: BinaryIO, entry: FileEntry, position: int, base: int, budget: float) -> Iterator[Part]:
    layout = entry.layout
    line, told = layout.first_line, 0
    blocks = FORMATS[layout.format].content(file, layout)
    try:
        for offset, content, last in _spans(blocks, layout, position, base, budget):
            now = entry.size if last else max(told, min(file.tell(), entry.size))
            # Several times as fast as `bytes.count`.
            lines = int(np.count_nonzero(np.frombuffer(content, np.uint8) == 10)) if content else 1
            digest = xxh3_128_hexdigest(content)
            yield Part(entry, offset, len(content), lines, line, now - told, digest, content)
            line, told = line + lines, now
    except _Stuck as error:
        where = f":{line + error.args[1]}" if layout.numbered else ""
        raise UserError(f"{entry.file}{where}: {error.args[0]}") from None


def _spans(
    blocks: Iterator[bytes], layout: FileLayout, position: int, base: int, budget: float
) -> Iterator[tuple[int, bytes, bool]]:
    """Each part's offset, its content, and whether it is the last."""
    end = FORMATS[layout.format].ends(layout)
    buffer, offset, final = b"", 0, False
    start = at = layout.skip  # of the part and of its next row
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
                if end is not plain.line_end:
                    raise _Stuck(_too_large(layout), buffer.count(b"\n", start, at))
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
                yield offset + start, buffer[start:stop], last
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


def _too_large(layout: FileLayout) -> str:
    if layout.format == "txt":
        return f"{TOO_LARGE}; set {layout.option('documents')} to line or paragraph"
    return f"{TOO_LARGE}, or a quote or bracket is never closed"


def loaded(data: str, part: Part) -> Part:
    """The part with its content, which is fetched again if it was left out."""
    if part.content is not None or not part.length:
        return part
    is_columnar = part.entry.layout.format in COLUMNAR
    # A remembered cursor may hold an earlier run's file, so a mismatch is tried once more.
    for _ in range(2):
        with opened(data, part.entry) as file:
            content, digest = _fetch_columns(data, part) if is_columnar else _fetch_text(data, part, file)
        if digest == part.digest:
            return part._replace(content=content)
        streams.forget_cursors()
    raise _changed(part.entry)


def rows(part: Part) -> LineRows:
    """The rows of a loaded part."""
    layout = part.entry.layout
    if not part.content:
        yield 0, RecordError(TOO_LARGE)
    elif isinstance(part.content, list):
        yield from enumerate(columns.rows(part.content, layout))
    else:
        try:
            yield from FORMATS[layout.format].rows(part.content, layout)
        except UnicodeDecodeError:
            raise _undecodable(part, part.content) from None


def _undecodable(part: Part, content: bytes) -> UserError:
    line = part.first_line
    try:
        content.decode()
    except UnicodeDecodeError as error:
        line += lines_before(error)
    return part.entry.layout.undecodable(f"{part.entry.file}:{line}", UTF8)


def documents(part: Part) -> PlainRows | None:
    """The texts of a loaded part, if it is one plain document for each line or row, as a corpus is."""
    layout = part.entry.layout
    if isinstance(part.content, list):
        return columns.documents(part.content)
    if part.content and layout.format == "jsonl":
        return jsons.line_documents(part.content, layout)
    return None


def identity(part: Part, line: int) -> bytes:
    """What decides a part's records, where its lines count from `line`."""
    named = part.entry.file.encode(errors="surrogateescape")
    return b"%s\0%s%s%d\0" % (named, _layout_digest(part.entry.layout), part.digest.encode(), line)


@lru_cache(maxsize=64)
def _layout_digest(layout: FileLayout) -> bytes:
    reading = msgspec.structs.replace(layout, skip=0, first_line=1, returns=False)
    return xxh3_128(repr(reading).encode(errors="backslashreplace")).digest()


def _fetch_columns(data: str, part: Part) -> tuple[list[columns.Chunk], str]:
    entry, layout = part.entry, part.entry.layout
    reader = streams.recent((data, entry), lambda: Reader(f"{data}/{entry.file}", layout.columns))
    batches = reader.rows(part.offset, part.offset + part.lines)
    chunks = [columns.to_chunk(first, batch, layout) for first, batch in batches]
    return chunks, columns.digest(chunks)


def _fetch_text(data: str, part: Part, file: BinaryIO) -> tuple[bytes, str]:
    entry, layout = part.entry, part.entry.layout
    blocks = FORMATS[layout.format].content

    def start() -> Iterator[bytes]:
        with opened(data, entry) as again:
            yield from blocks(again, layout)

    as_stored = blocks is plain.content and layout.encoding == UTF8 and not layout.returns
    direct = as_stored and not streams.is_compressed(file)
    stream = file if direct else streams.recent((data, entry), lambda: Cursor(start))
    stream.seek(part.offset)
    content = stream.read(part.length)
    return content, xxh3_128_hexdigest(content)


def _start(path: str) -> bytes:
    """A small file whole, and of a large one enough to tell that it is too large."""
    with storage.open_file(path) as file:
        head = file.read(streams.HEAD)
        return head + file.read(MAX_RECORD) if len(head) == streams.HEAD else head


def _changed(entry: FileEntry) -> UserError:
    return UserError(f"{entry.file}: changed during the run; run it again")
