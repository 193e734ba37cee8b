"""A piece is the unit of work on a source: cut from a group of files, then read into a table of records.

Shard functions import this module, which keeps the listing and detection code out of their cache keys.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from xxhash import xxh3_128_hexdigest

from tokloom.files.streams import forget_cursors
from tokloom.runner.boundaries import SHARD_BYTES, shard_weight
from tokloom.runner.memory import LARGE_TEXT
from tokloom.sources import parts
from tokloom.sources.layout import FileEntry
from tokloom.sources.origins import repeated
from tokloom.sources.parts import Part
from tokloom.sources.records import Record, records
from tokloom.sources.unused import FieldLog
from tokloom.store.ledger import EMPTY_ROW
from tokloom.store.record import Kind
from tokloom.store.tables import table

# One row per record, good or bad. `line` counts from the piece's `first_line`, `images` holds paths, `name`
# is the images' base names, and `split` indexes SPLITS or is -1. A row with an `error` has no text.
RAW = pa.schema(
    [
        ("file", pa.string()),
        ("line", pa.int64()),
        ("kind", pa.uint8()),
        ("text", pa.large_string()),
        ("images", pa.list_(pa.string())),
        ("original", pa.large_string()),
        ("fields", pa.large_string()),
        ("name", pa.string()),
        ("split", pa.int8()),
        ("error", pa.string()),
        ("group", pa.uint64()),
    ]
)
DESCRIBED = pa.schema(map(RAW.field, ("file", "line", "split", "error")))


class Group(NamedTuple):
    """What one worker cuts into pieces: a large file, a row group, or some small files."""

    data: str
    entries: tuple[FileEntry, ...]
    position: int  # the size of the source's earlier files


class Piece(NamedTuple):
    """A stretch of one large file, or some whole small ones."""

    data: str
    parts: tuple[Part, ...]
    digest: str  # of all that decides what `read` returns
    size: int  # bytes of text, roughly
    first_line: int
    progress: int  # bytes on disk

    @property
    def oversized(self) -> str:
        """Where it is, for a message, if it may hold a very long record."""
        if self.size <= LARGE_TEXT:
            return ""
        return f"{self.parts[0].entry.file}: a record of up to {self.size / 1e6:,.0f} MB"

    def without_content(self) -> "Piece":
        return self._replace(parts=tuple(part._replace(content=None) for part in self.parts))


def cut_group(group: Group, budget: float = math.inf) -> Iterator[Piece]:
    """A group's pieces, with their content. Raises OverBudget at one of more than `budget` bytes."""
    # Small files can hold much text if they are compressed.
    room = 3 * shard_weight(SHARD_BYTES, group.position) if len(group.entries) > 1 else 0
    held: list[Part] = []
    filled = 0
    for entry in group.entries:
        for part in parts.cut(group.data, entry, group.position, budget=budget):
            if held and filled + part.length > room:
                yield _piece(group.data, held)
                held, filled = [], 0
            held.append(part)
            filled += part.length
    if held:
        yield _piece(group.data, held)


def scan(group: Group) -> list[Piece]:
    """A group's pieces, without their content."""
    forget_cursors()
    return [piece.without_content() for piece in cut_group(group)]


def _piece(data: str, held: list[Part]) -> Piece:
    first_line = held[0].first_line if len(held) == 1 else 0
    digest = xxh3_128_hexdigest(b"".join(parts.identity(part, part.first_line - first_line) for part in held))
    size, progress = sum(part.length for part in held), sum(part.progress for part in held)
    return Piece(data, tuple(held), digest, size, first_line, progress)


def read(piece: Piece, log: FieldLog | None = None) -> pa.Table:
    """A piece's records, good and bad, in order and with the schema RAW. `log` notes the unused fields."""
    return table(RAW, _columns(piece, log or FieldLog()))


def read_texts(piece: Piece, log: FieldLog | None = None) -> tuple[list[str], pa.Table]:
    """For a text-only source: each record's text ("" for a bad one), and its file, line, split and error."""
    columns = _columns(piece, log or FieldLog())
    texts = columns["text"]
    return texts if isinstance(texts, list) else texts.to_pylist(), table(DESCRIBED, columns)


def read_rows(piece: Piece) -> list[Any]:
    """For each record of `read`, the row of its file that it came from."""
    rows, log = [], FieldLog()
    for part in piece.parts:
        for _, row in parts.rows(parts.loaded(piece.data, part)):
            rows += [row] * len(records(row, part.entry.file, part.entry.layout, log))
    return rows


def _columns(piece: Piece, log: FieldLog) -> dict[str, Any]:
    """The values for RAW's columns. `text` is a list of str, or Arrow."""
    loaded = [parts.loaded(piece.data, part) for part in piece.parts]
    if len(loaded) == 1 and (plain := parts.documents(loaded[0])):
        count, entry = len(plain.texts), loaded[0].entry
        log.file, log.line = entry.file, 0 if entry.layout.numbered else None
        log.add_documents(plain.rows, plain.others, plain.key)
        log.has_content = any(str(text).strip() for text in plain.texts)
        return {
            "file": repeated([entry.file], [count]),
            "line": np.arange(count) if entry.layout.numbered else pa.nulls(count, pa.int64()),
            "kind": np.full(count, Kind.DOCUMENT),
            "text": plain.texts,
            "images": [()] * count,
            "original": pa.nulls(count, pa.large_string()),
            "fields": pa.nulls(count, pa.large_string()),
            "name": repeated([""], [count]),
            "split": np.full(count, entry.layout.split),
            "error": pa.nulls(count, pa.string()),
            "group": np.zeros(count, np.uint64),
        }
    names: list[str] = []
    lines: list[int | None] = []
    made: list[Record] = []
    for part in loaded:
        file, layout = part.entry.file, part.entry.layout
        first = part.first_line - piece.first_line
        for line, row in parts.rows(part):
            log.file, log.line = file, first + line if layout.numbered else None
            made += records(row, file, layout, log)
            lines += [log.line] * (len(made) - len(lines))
        names += [file] * (len(made) - len(names))
    log.has_content = any(map(_has_content, made))
    columns = {name: [record[at] for record in made] for at, name in enumerate(Record._fields)}
    return {"file": names, "line": lines, **columns}


def _has_content(record: Record) -> bool:
    """A damaged record may have had some, and is reported as that."""
    if record.error:
        return record.error not in (EMPTY_ROW, "empty text")
    return bool(record.images or record.text.strip())
