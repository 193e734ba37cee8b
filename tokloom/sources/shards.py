"""A source's shards: each is cut from a group of files, and then parsed into a table of records.

A shard knows only its own lines, and not what came before it, so origins are numbered afterwards.
"""

import math
from collections import Counter
from collections.abc import Iterator
from itertools import accumulate
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from xxhash import xxh3_128_hexdigest

from tokloom.files.streams import forget_cursors
from tokloom.runner.cache import FULLEST, SHARD_BYTES, Result, shard_weight
from tokloom.runner.executors import LARGE_TEXT
from tokloom.sources.chunks import Chunk, chunk_identity, chunk_rows, cut, loaded, place_of
from tokloom.sources.fields.names import document_key
from tokloom.sources.fields.unused import FieldLog
from tokloom.sources.options import ReadOptions, SourceFile
from tokloom.sources.records import PlainConversations, Record, records
from tokloom.sources.reshaping import after_map, mapped, mapped_rows, with_templates
from tokloom.store.arrays import Array
from tokloom.store.ledger import EMPTY_ROW
from tokloom.store.record import ORIGINS, Kind
from tokloom.store.tables import numbers, table

# One row per record, good or bad. `line` counts from the shard's `first_line`, `images` holds paths, `name`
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


class FileGroup(NamedTuple):
    """What one worker cuts into shards: a large file, a row group, or some small files."""

    data: str
    entries: tuple[SourceFile, ...]
    position: int  # the size of the source's earlier files


class SourceShard(NamedTuple):
    """A chunk of one large file, or some whole small ones."""

    data: str
    chunks: tuple[Chunk, ...]
    digest: str  # of all that decides what `parse` returns
    size: int  # bytes of text, roughly
    first_line: int
    progress: int  # bytes on disk

    @property
    def oversized(self) -> str:
        """Where it is, for a message, if it may hold a very long record."""
        if self.size <= LARGE_TEXT:
            return ""
        return f"{self.chunks[0].entry.file}: a record of up to {self.size / 1e6:,.0f} MB"

    def without_content(self) -> "SourceShard":
        return self._replace(chunks=tuple(chunk._replace(content=None) for chunk in self.chunks))


def cut_group(group: FileGroup, budget: float = math.inf) -> Iterator[SourceShard]:
    """A group's shards, with their content. Raises OverBudget at one of more than `budget` bytes."""
    # Small files can hold much text if they are compressed.
    room = FULLEST * shard_weight(SHARD_BYTES, group.position) if len(group.entries) > 1 else 0
    held: list[Chunk] = []
    filled = 0
    for entry in group.entries:
        for chunk in cut(group.data, entry, group.position, budget=budget):
            if held and filled + chunk.length > room:
                yield _shard(group.data, held)
                held, filled = [], 0
            held.append(chunk)
            filled += chunk.length
            if filled > room:  # before the next chunk is read, so that it is not held beside these
                yield _shard(group.data, held)
                held, filled = [], 0
    if held:
        yield _shard(group.data, held)


def scan(group: FileGroup) -> list[SourceShard]:
    """A group's shards, without their content."""
    forget_cursors()
    return [shard.without_content() for shard in cut_group(group)]


def _shard(data: str, held: list[Chunk]) -> SourceShard:
    first_line = held[0].first_line if len(held) == 1 else 0
    digest = xxh3_128_hexdigest(
        b"".join(chunk_identity(chunk, chunk.first_line - first_line) for chunk in held)
    )
    size, progress = sum(chunk.length for chunk in held), sum(chunk.progress for chunk in held)
    return SourceShard(data, tuple(held), digest, size, first_line, progress)


class Parsed(NamedTuple):
    """A shard's records, good and bad, in order."""

    table: pa.Table  # with the schema RAW
    texts: list[str]  # its column `text`
    rows: list[Any]  # for each record, the row of its file that it came from
    fields: Any  # the summary of its FieldLog


def _raw_rows(shard: SourceShard) -> Iterator[tuple[Chunk, list[tuple[int, Any]]]]:
    return ((chunk, list(chunk_rows(loaded(shard.data, chunk)))) for chunk in shard.chunks)


def mapped_shard(shard: SourceShard) -> Result | None:
    """What `source.map` makes of its rows."""
    if not (options := shard.chunks[0].entry.options).map:
        return None
    placed = ((place_of(chunk, line), row) for chunk, rows in _raw_rows(shard) for line, row in rows)
    return mapped(options, shard.digest, placed)


def parse(shard: SourceShard, by_map: Result | None = None) -> Parsed:
    """`by_map` is `mapped_shard(shard)`, if the caller has it already."""
    log, files, lines, made, sources = FieldLog(), list[str](), list[int | None](), list[Record](), []
    replacements = mapped_rows(by_map) if (by_map := by_map or mapped_shard(shard)) else None
    for chunk, rows in _raw_rows(shard):
        file, options, first = chunk.entry.file, chunk.entry.options, chunk.first_line - shard.first_line
        log.file = file
        if replacements:
            rows = [(line, one) for line, row in rows for one in after_map(row, next(replacements))]
        if (
            len(shard.chunks) == 1
            and not options.reshapes
            and (documents := _plain_documents(rows, options, log))
        ):
            return documents
        plain = PlainConversations(options, log)
        for line, row in rows:
            log.line = first + line if options.numbered else None
            some = plain.records(row) or records(
                with_templates(row, options) if options.templates else row, file, options, log
            )
            made += some
            lines += [log.line] * len(some)
            sources += [row] * len(some)
        files += [file] * (len(made) - len(files))
    log.has_content = any(map(_has_content, made))
    columns = {name: list(map(itemgetter(at), made)) for at, name in enumerate(Record._fields)}
    texts = columns["text"]
    return Parsed(table(RAW, {"file": files, "line": lines, **columns}), texts, sources, log.summary())


def _plain_documents(numbered: list[tuple[int, Any]], options: ReadOptions, log: FieldLog) -> Parsed | None:
    """A short cut for a corpus, in which every row is one document. It costs little more than the parsing."""
    rows, count = [row for _, row in numbered], len(numbered)
    texts, others = rows, list[str]()
    if set(map(type, rows)) == {dict} and numbered[-1][0] == count - 1:
        shapes = dict.fromkeys(map(tuple, rows))
        key, *rivals = {document_key(keys, options) for keys in shapes}
        others = list(dict.fromkeys(other for keys in shapes for other in keys if other != key))
        # Each name costs a pass over the rows, so keys that differ from row to row are better read one by
        # one.
        if key is None or rivals or len(others) > 2 * max(map(len, shapes)):
            return None
        texts = [row[key] for row in rows]
    elif not document_key(("text",), options):
        return None
    if set(map(type, texts)) != {str} or (options.has_cells and not all(map(str.strip, texts))):
        return None
    try:
        encoded = list(map(str.encode, texts))
    except UnicodeEncodeError:
        return None
    log.line, log.has_content = 0 if options.numbered else None, any(map(str.strip, texts))
    for name in others:
        log.add(name, [row.get(name) for row in rows], "document")
    columns = {field.name: pa.nulls(count, field.type) for field in RAW} | {
        "file": repeated([log.file], [count]),
        "kind": np.full(count, Kind.DOCUMENT),
        "text": encoded,
        "images": [()] * count,
        "name": repeated([""], [count]),
        "split": np.full(count, options.split),
        "group": np.zeros(count, np.uint64),
    }
    if options.numbered:
        columns["line"] = np.array([line for line, _ in numbered])
    return Parsed(table(RAW, columns), texts, rows, log.summary())


def _has_content(record: Record) -> bool:
    """A damaged record may have had some, and is reported as that."""
    if record.error:
        return record.error not in (EMPTY_ROW, "empty text")
    return bool(record.images or record.text.strip())


Ending = tuple[str, int] | None


class Numbering(NamedTuple):
    """Where a shard of a source starts: the file of the record before it, and that file's records so far."""

    source: str
    file: str = ""
    records: int = 0

    def after(self, ending: Ending) -> "Numbering":
        """The next shard's, from the `ending_of` this one's rows."""
        if ending is None:
            return self
        file, records = ending
        return Numbering(self.source, file, records + (self.records if file == self.file else 0))

    def indices(self, rows: pa.Table) -> Array:
        """int64 (N,): each row's index in its file."""
        return self._indices(*_runs(rows["file"]))

    def origins(self, rows: pa.Table, first_line: int, splits: Array, chosen: Array) -> pa.Table:
        """The origins of these rows of a shard, which are ascending."""
        files, edges = _runs(rows["file"])
        lines = numbers(rows["line"])[chosen]
        numbered = pa.py_buffer(np.packbits(lines >= 0, bitorder="little")) if (lines < 0).any() else None
        lines = np.where(lines >= 0, lines + first_line, 0)
        columns = {
            "source": repeated([self.source], [len(chosen)]),
            "file": repeated(files, np.diff(np.searchsorted(chosen, edges)).tolist()),
            "index": self._indices(files, edges)[chosen],
            "line": pa.Array.from_buffers(pa.int64(), len(chosen), [numbered, pa.py_buffer(lines)]),
            "split": splits[chosen],
        }
        return table(ORIGINS, columns)

    def _indices(self, files: list[str], edges: list[int]) -> Array:
        indices = np.arange(edges[-1]) - np.repeat(np.array(edges[:-1], np.int64), np.diff(edges))
        if files and files[0] == self.file:
            indices[: edges[1]] += self.records
        return indices


def ending_of(rows: pa.Table) -> Ending:
    """A shard's last file and its records in the shard, for a shard's summary."""
    files, edges = _runs(rows["file"])
    return (files[-1], edges[-1] - edges[-2]) if files else None


def _runs(column: pa.ChunkedArray) -> tuple[list[str], list[int]]:
    """The files in a column, and the edges of their rows. A file's rows follow each other."""
    if len(column) and column[0] == column[-1]:
        return [column[0].as_py()], [0, len(column)]
    counts = Counter(column.to_pylist())
    return list(counts), list(accumulate(counts.values(), initial=0))


def repeated(names: list[str], counts: list[int]) -> pa.Array:
    """A string column with each name so many times. `pa.repeat` would import pandas."""
    encoded = [name.encode(errors="backslashreplace") for name in names]
    offsets = np.zeros(sum(counts) + 1, np.int32)
    np.cumsum(np.repeat(np.array(list(map(len, encoded)), np.int32), counts), out=offsets[1:])
    text = b"".join(name * count for name, count in zip(encoded, counts, strict=True))
    return pa.StringArray.from_buffers(sum(counts), pa.py_buffer(offsets), pa.py_buffer(text))
