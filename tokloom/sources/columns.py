"""Reads Parquet and Arrow files: cuts them into runs of rows, and turns cells into plain values.

A column of documents stays Arrow. Other rows become dicts, in which an embedded image is only a reference.
"""

import math
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO, NamedTuple
from urllib.parse import quote

import msgspec
import numpy as np
import pyarrow as pa
from xxhash import xxh3_128, xxh3_128_hexdigest

from tokloom.core.encodings import UTF8
from tokloom.core.errors import RecordError
from tokloom.files import places
from tokloom.files.columnar import batches, row_groups
from tokloom.files.streams import Undecodable, check_expansion
from tokloom.runner.boundaries import SHARD_BYTES, is_boundary
from tokloom.sources.features import features_of, reading, times_as_text
from tokloom.sources.fields import document_key, roles
from tokloom.sources.layout import ERROR, MAX_RECORD, MEMBER, TOO_LARGE, FileEntry, FileLayout, PlainRows

_TEXTS = (pa.string(), pa.large_string())
_NULL, _HUGE = b"\xff", b"\xfe"  # the keys of such cells; neither is UTF-8


class Chunk(NamedTuple):
    """Rows that follow each other. A row's key is bytes that decide what it gives."""

    keys: list[bytes]
    rows: list[dict[str, Any]]
    texts: pa.RecordBatch | None = None  # the column of documents, which `rows` then lack

    def cut(self, start: int, stop: int) -> "Chunk":
        texts = None if self.texts is None else self.texts[start:stop]
        return Chunk(self.keys[start:stop], self.rows[start:stop], texts)


def sections(file: BinaryIO, entry: FileEntry) -> list[FileEntry]:
    """An entry for each row group, so that workers can share a file. Small row groups are joined."""
    groups = row_groups(file)
    # Each entry parses the whole footer, so it needs more data where the footer lists more row groups.
    least = max(SHARD_BYTES // 4, 4096 << len(groups).bit_length())
    entries: list[FileEntry] = []
    start = stop = offset = size = 0
    for group in groups:
        if size >= least:
            entries.append(entry._replace(size=size, rows=range(start, stop)))
            start, offset, size = stop, offset + size, 0
        stop += group.num_rows
        size += sum(group.column(at).total_compressed_size for at in range(group.num_columns))
    return [*entries, entry._replace(size=entry.size - offset, rows=range(start, entry.rows.stop))]


def runs(file: BinaryIO, entry: FileEntry, mean: int) -> Iterator[list[Chunk]]:
    """The entry's rows in runs of about `mean` bytes, whose boundaries follow the content."""
    run: list[Chunk] = []
    made = filled = 0
    for first, batch in batches(file, entry.layout.columns, entry.rows):
        chunk, start = to_chunk(first, batch, entry.layout), 0
        made += sum(map(len, chunk.keys))
        check_expansion(made, lambda: entry.size)
        for stop, key in enumerate(chunk.keys, 1):
            filled += len(key) + 1
            if is_boundary(key, len(key) + 1, filled, mean):
                yield [*run, chunk.cut(start, stop)]
                run, start, filled = [], stop, 0
        run.append(chunk.cut(start, len(batch)))
    if filled:
        yield run


def digest(chunks: Iterable[Chunk]) -> str:
    hasher = xxh3_128()
    for chunk in chunks:
        for key in chunk.keys:
            hasher.update(b"%d:" % len(key))
            hasher.update(key)
    return hasher.hexdigest()


def to_chunk(first: int, batch: pa.RecordBatch, layout: FileLayout) -> Chunk:
    """`first` is the number of the batch's first row in its file."""
    names = batch.schema.names
    key = document_key(tuple(names), layout)
    if key is None or len(set(names)) < len(names) or batch.column(key).type not in _TEXTS:
        return _as_dicts(first, batch, layout)
    column, rest = batch.column(key), _as_dicts(first, batch.drop_columns([key]), layout)
    cells = column.view(pa.binary() if column.type == pa.string() else pa.large_binary()).to_pylist()
    keys = [_NULL if cell is None else _HUGE if len(cell) > MAX_RECORD else cell for cell in cells]
    if len(names) > 1:
        keys = [text + _NULL + others for text, others in zip(keys, rest.keys, strict=True)]
    return Chunk(keys, rest.rows, batch.select([key]))


def documents(chunks: list[Chunk]) -> PlainRows | None:
    """The text as large_string, without a copy of its bytes, if every row is a plain document."""
    columns, others = [], [row for chunk in chunks for row in chunk.rows]
    for keys, rest, batch in chunks:
        if batch is None or any(key.startswith((_NULL, _HUGE)) for key in keys):
            return None
        if any(ERROR in row for row in rest):
            return None
        name = batch.schema.names[0]
        column = batch.column(0)
        try:
            column.validate(full=True)
        except pa.ArrowInvalid:
            return None
        _, offsets, text = column.buffers()
        dtype = np.int32 if column.type == pa.string() else np.int64
        edges = np.frombuffer(offsets, dtype, len(column) + column.offset + 1)
        wide = pa.py_buffer(edges[column.offset :].astype(np.int64))
        columns.append(pa.LargeStringArray.from_buffers(len(column), wide, text))
    return PlainRows(pa.chunked_array(columns, pa.large_string()), name, others, list(others[0]))


def rows(chunks: list[Chunk], layout: FileLayout) -> Iterator[dict[str, Any]]:
    for chunk in chunks:
        if chunk.texts is None:
            yield from chunk.rows
        else:
            yield from map(dict.__or__, _as_dicts(0, chunk.texts, layout).rows, chunk.rows)


def _as_dicts(first: int, batch: pa.RecordBatch, layout: FileLayout) -> Chunk:
    texts = roles(tuple(batch.schema.names), layout.fields, layout.text_only).text
    features, columns, damaged = features_of(batch.schema), {}, dict[int, RecordError]()
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        values = _values(column, features.get(name), name in texts, layout)
        kinds = set(map(type, values))
        if RecordError in kinds:
            damaged |= {row: value for row, value in enumerate(values) if isinstance(value, RecordError)}
        # Most columns need no look at each cell.
        is_plain = kinds <= {int, bool, type(None)} or (column.type in _TEXTS and kinds <= {str, type(None)})
        may_embed = name not in texts and str in kinds
        if not is_plain or (may_embed and any(map(places.is_embedded, filter(None, values)))):
            quoted = quote(name, "")
            values = [_cell(value, f"{row}/{quoted}") for row, value in enumerate(values, first)]
        columns[name] = values
    chunk = Chunk([], [])
    for number, cells in enumerate(zip(*columns.values(), strict=True) if columns else [()] * len(batch)):
        row = {ERROR: str(damaged[number])} if number in damaged else dict(zip(columns, cells, strict=True))
        if len(key := msgspec.json.encode(row)) > MAX_RECORD:
            key, row = _HUGE, {ERROR: TOO_LARGE}
        chunk.keys.append(key)
        chunk.rows.append(row)
    return chunk


def _values(column: pa.Array, feature: Any, is_text: bool, layout: FileLayout) -> list[Any]:
    read = reading(column.type, feature)
    if (as_text := times_as_text(column.type)) != column.type:
        column = column.cast(as_text)
    try:
        values: list[Any] = column.to_pylist()
    except (ValueError, OverflowError):
        values = list(map(_scalar, column))
    if is_text and "binary" in str(column.type) and not read:
        encoding = layout.encoding or UTF8
        return [_text(value, encoding) if isinstance(value, bytes) else value for value in values]
    if read:
        return [value if isinstance(value, RecordError | None) else read(value) for value in values]
    return values


def _scalar(scalar: pa.Scalar) -> Any:
    try:
        return scalar.as_py()
    except (ValueError, OverflowError):
        return RecordError("malformed row: a cell is damaged, or not UTF-8")


def _text(content: bytes, encoding: str) -> str:
    try:
        return content.decode(encoding)
    except UnicodeError:
        raise Undecodable(" (a binary cell)", encoding) from None


def _cell(value: Any, member: str) -> Any:
    """The value with each embedded image replaced by where it lies."""
    if isinstance(value, str):
        return {MEMBER: member, "path": places.uri_member(value)} if places.is_embedded(value) else value
    if isinstance(value, bytes):
        return {MEMBER: member, "path": xxh3_128_hexdigest(value)}
    if isinstance(value, list | tuple):
        if isinstance(value, list) and value and isinstance(value[0], int | float):
            return value
        return [_cell(item, f"{member}/{index}") for index, item in enumerate(value)]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    if not isinstance(value, dict):
        return value if isinstance(value, RecordError) else msgspec.to_builtins(value)
    cells = {key: _cell(item, f"{member}/{quote(key, '')}") for key, item in value.items()}
    for key in ("bytes", "url"):
        if isinstance(image := cells.get(key), dict) and MEMBER in image and "type" not in value:
            others = {other: cell for other, cell in cells.items() if other != key}
            return {**others, **image, "path": value.get("path") or image["path"]}
    return cells
