"""What a file format provides. The defaults suit UTF-8 text with a row on each line."""

from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, NamedTuple

from tokloom.files.streams import text_blocks
from tokloom.sources.options import ReadOptions, SourceFile

# Each row of some content after its line, counted from 0. A row that cannot be parsed is a RecordError.
LineRows = Iterator[tuple[int, Any]]
# (buffer, start, whether the file ends with the buffer) -> where the row at `start` ends, or -1 for more.
End = Callable[[bytes, int, bool], int]
Content = Callable[[BinaryIO, SourceFile], Iterator[bytes]]


class Head(NamedTuple):
    """The start of a text file, in UTF-8."""

    text: bytes
    is_whole: bool
    options: ReadOptions
    suffix: str


def text_content(file: BinaryIO, entry: SourceFile) -> Iterator[bytes]:
    blocks = text_blocks(file, entry.options.encoding)
    return (block.replace(b"\r", b"\n") for block in blocks) if entry.options.returns else blocks


def line_end(buffer: bytes, start: int, final: bool) -> int:
    return buffer.find(b"\n", start) + 1 or (len(buffer) if final else -1)


class Format(NamedTuple):
    rows: Callable[[bytes, ReadOptions], LineRows]  # of one chunk
    ends: Callable[[ReadOptions], End] = lambda options: line_end  # by which the content is cut into chunks
    content: Content = text_content
    matches: Callable[[Head], ReadOptions | None] = lambda head: (
        None
    )  # how to read a text file, if it is one of these
    magic: bytes = b""  # the pattern that a binary one starts with
    suffixes: tuple[str, ...] = ()
