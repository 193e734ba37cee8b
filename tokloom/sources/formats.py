"""The table of formats that are cut as bytes. Each gives its content, where a row ends, and the rows."""

from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, NamedTuple

from tokloom.files import streams
from tokloom.sources import containers, delimited, jsons, plain
from tokloom.sources.layout import End, FileLayout, LineRows


class Format(NamedTuple):
    content: Callable[[BinaryIO, FileLayout], Iterator[bytes]]
    ends: Callable[[FileLayout], End]
    rows: Callable[[bytes, FileLayout], LineRows]


def _rewritten(rows: Callable[[BinaryIO, FileLayout], Iterator[Any]]) -> Format:
    """A format that cannot be cut as it lies on disk, and is rewritten as JSON Lines on the way."""

    def content(file: BinaryIO, layout: FileLayout) -> Iterator[bytes]:
        return streams.limited(_gathered(map(jsons.as_line, rows(file, layout))), file)

    return Format(content, lambda _: plain.line_end, jsons.line_rows)


def _gathered(lines: Iterator[bytes]) -> Iterator[bytes]:
    """In blocks that start small, so that a look at the first rows reads few."""
    block, size = bytearray(), 4096
    for line in lines:
        block += line
        if len(block) >= size:
            yield bytes(block)
            block, size = bytearray(), min(2 * size, streams.BLOCK)
    yield bytes(block)


FORMATS = {
    "jsonl": Format(plain.content, lambda _: plain.line_end, jsons.line_rows),
    "json": Format(plain.content, jsons.value_ends, jsons.value_rows),
    "csv": Format(plain.content, delimited.ends, delimited.rows),
    "txt": Format(plain.content, plain.ends, plain.rows),
    "object": _rewritten(jsons.object_rows),
    "webdataset": _rewritten(containers.tar),
    "images": _rewritten(containers.image),
}
COLUMNAR = ("parquet", "arrow")  # read by sources/columns.py
ALIASES = {
    "ndjson": "jsonl",
    "tsv": "csv",
    "text": "txt",
    "tar": "webdataset",
    "coco": "object",
    "karpathy": "object",
}
