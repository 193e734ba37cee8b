"""One file cut into parts of whole rows, at borders that follow its content."""

import io
import posixpath
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import BinaryIO, NamedTuple

import msgspec
from xxhash import xxh3_128, xxh3_128_hexdigest

from tokloom.core.errors import RecordError, UserError
from tokloom.files import storage, streams
from tokloom.files.streams import Cursor, Unreadable
from tokloom.runner.boundaries import SHARD_BYTES, is_border, shard_weight
from tokloom.sources import plain
from tokloom.sources.containers import TOO_LARGE
from tokloom.sources.formats import FORMATS
from tokloom.sources.layout import MAX_RECORD, Entry, Layout, Rows


class Part(NamedTuple):
    entry: Entry
    offset: int  # in the format's content
    length: int  # 0 for a row that is too large to hold
    first_line: int
    progress: int
    digest: str  # of the content alone
    content: bytes | None


@contextmanager
def opened(data: str, entry: Entry) -> Iterator[BinaryIO]:
    """The file that holds an entry's text. A failure to read it is given the file's name."""
    try:
        if entry.layout.format == "images" and not entry.layout.sidecar:
            yield io.BytesIO()
        else:
            with storage.open_file(_path(data, entry)) as file:
                yield file
    except Unreadable as error:
        raise UserError(f"{entry.file}: {error}") from None
    except FileNotFoundError:
        raise _changed(entry) from None


def cut(data: str, entry: Entry, position: int = 0, base: int = SHARD_BYTES) -> Iterator[Part]:
    """The file's parts. `position` is the size of the source's earlier files, with which parts grow."""
    layout = entry.layout
    line, told = layout.first_line, 0
    with opened(data, entry) as file:
        try:
            for offset, content, last in _spans(
                FORMATS[layout.format].content(file, layout), layout, position, base
            ):
                now = entry.size if last else max(told, min(file.tell(), entry.size))
                yield Part(
                    entry, offset, len(content), line, now - told, xxh3_128_hexdigest(content), content
                )
                line, told = line + (content.count(b"\n") if content else 1), now
        except _Stuck as error:
            where = f":{line + error.args[1]}" if layout.numbered else ""
            raise UserError(f"{entry.file}{where}: {error.args[0]}") from None


class _Stuck(Exception):
    """No further row can be found. Holds the reason, and the lines since the last part."""


def _spans(
    blocks: Iterator[bytes], layout: Layout, position: int, base: int
) -> Iterator[tuple[int, bytes, bool]]:
    """Each part's offset, its content, and whether it is the last."""
    end = FORMATS[layout.format].ends(layout)
    buffer, offset, final = b"", 0, False
    start = at = layout.skip  # of the part and of its next row
    while not final:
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
            elif (last := final and stop == len(buffer)) or is_border(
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


def _too_large(layout: Layout) -> str:
    if layout.format == "txt":
        return f"{TOO_LARGE}; set {layout.option('documents')} to line or paragraph"
    return f"{TOO_LARGE}, or a quote or bracket is never closed"


def rows(data: str, part: Part) -> Rows:
    layout = part.entry.layout
    if not part.length:
        return iter([(0, RecordError(TOO_LARGE))])
    content = _fetch(data, part) if part.content is None else part.content
    return FORMATS[layout.format].rows(content, layout)


def identity(part: Part, line: int) -> bytes:
    """What decides a part's records, where its lines count from `line`."""
    named = part.entry.file.encode(errors="surrogateescape")
    return b"%s\0%s%s%d\0" % (named, _layout_digest(part.entry.layout), part.digest.encode(), line)


@lru_cache(maxsize=64)
def _layout_digest(layout: Layout) -> bytes:
    reading = msgspec.structs.replace(layout, skip=0, first_line=1, returns=False)
    return xxh3_128(repr(reading).encode(errors="backslashreplace")).digest()


def _fetch(data: str, part: Part) -> bytes:
    entry, layout = part.entry, part.entry.layout
    content = FORMATS[layout.format].content

    def start() -> Iterator[bytes]:
        with opened(data, entry) as file:
            yield from content(file, layout)

    # A remembered cursor may hold an earlier run's file, so a mismatch is tried once more.
    for anew in (False, True):
        with opened(data, entry) as file:
            direct = content is plain.content and not layout.returns and streams.is_plain_text(file)
            stream = file if direct else streams.recent((data, entry), lambda: Cursor(start), anew=anew)
            stream.seek(part.offset)
            found = stream.read(part.length)
        if xxh3_128_hexdigest(found) == part.digest:
            return found
    raise _changed(entry)


def _path(data: str, entry: Entry) -> str:
    sidecar = entry.layout.sidecar
    return f"{data}/{posixpath.splitext(entry.file)[0] + sidecar if sidecar else entry.file}"


def _changed(entry: Entry) -> UserError:
    return UserError(f"{entry.file}: changed during the run; run it again")
