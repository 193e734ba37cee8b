"""Reads Parquet and Arrow files as rows of plain values, in which an embedded image is only a reference.

Parquet gives a struct every key that any row has, so a null in a struct is no key. Of the features of
`datasets`, `Json` is decoded and `ClassLabel` becomes the class's name. A map becomes a mapping, and a time
becomes text.
"""

import math
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any, BinaryIO
from urllib.parse import quote

import msgspec
import pyarrow as pa
from xxhash import xxh3_128_hexdigest

from tokloom.core.encodings import UTF8
from tokloom.core.errors import RecordError
from tokloom.files import archives as places
from tokloom.files.columnar import ALL_ROWS, batches, row_groups
from tokloom.files.streams import Undecodable
from tokloom.runner.cache import SHARD_BYTES
from tokloom.sources.fields.names import roles
from tokloom.sources.fields.paths import parsed
from tokloom.sources.formats.format import Format
from tokloom.sources.formats.json import as_json_lines, line_rows
from tokloom.sources.options import ERROR, MEDIA, MEMBER, ReadOptions, SourceFile

_TEXTS = (pa.string(), pa.large_string())


def sections(file: BinaryIO, entry: SourceFile) -> list[SourceFile]:
    """An entry for each row group, so that workers can share a file. Small row groups are joined."""
    groups = row_groups(file)
    # Each entry parses the whole footer, so it needs more data where the footer lists more row groups.
    least = max(SHARD_BYTES // 4, 4096 << len(groups).bit_length())
    entries: list[SourceFile] = []
    start = stop = offset = size = 0
    for group in groups:
        if size >= least:
            entries.append(entry._replace(size=size, rows=range(start, stop)))
            start, offset, size = stop, offset + size, 0
        stop += group.num_rows
        size += sum(group.column(at).total_compressed_size for at in range(group.num_columns))
    return [*entries, entry._replace(size=entry.size - offset, rows=range(start, entry.rows.stop))]


def declared_classes(file: BinaryIO, column: str) -> tuple[str, ...]:
    """The names of a `ClassLabel`, by id."""
    for _, batch in batches(file, (), ALL_ROWS):
        return tuple(map(str, _inside(features_of(batch.schema).get(column), "names") or ()))
    return ()


def _rows(file: BinaryIO, entry: SourceFile) -> Iterator[dict[str, Any]]:
    for first, batch in batches(file, entry.options.columns, entry.rows):
        yield from _as_dicts(first, batch, entry.options)


def _as_dicts(first: int, batch: pa.RecordBatch, options: ReadOptions) -> Iterator[dict[str, Any]]:
    """`first` is the number of the batch's first row in its file."""
    texts = roles(tuple(batch.schema.names), options.fields, options.text_only).text
    features, columns, damaged = features_of(batch.schema), {}, dict[int, RecordError]()
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        values = _values(column, features.get(name), name in texts, options)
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
    for number, cells in enumerate(zip(*columns.values(), strict=True) if columns else [()] * len(batch)):
        yield {ERROR: str(damaged[number])} if number in damaged else dict(zip(columns, cells, strict=True))


def _values(column: pa.Array, feature: Any, is_text: bool, options: ReadOptions) -> list[Any]:
    read = reading(column.type, feature)
    if (as_text := times_as_text(column.type)) != column.type:
        column = column.cast(as_text)
    try:
        values: list[Any] = column.to_pylist()
    except (ValueError, OverflowError):
        values = list(map(_scalar, column))
    if is_text and "binary" in str(column.type) and not read:
        encoding = options.encoding or UTF8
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


COLUMNAR = ("parquet", "arrow")
PARQUET = Format(line_rows, content=as_json_lines(_rows), magic=rb"PAR1", suffixes=(".parquet",))
ARROW = PARQUET._replace(magic=rb"ARROW1|\xff\xff\xff\xff", suffixes=(".arrow", ".feather"))


Reading = Callable[[Any], Any]  # never given None


def features_of(schema: pa.Schema) -> dict[str, Any]:
    """Each column's `datasets` feature, where the file has them."""
    return _features((schema.metadata or {}).get(b"huggingface", b""))


@lru_cache(maxsize=8)
def _features(metadata: bytes) -> dict[str, Any]:
    described = parsed(metadata.decode(errors="replace"))
    return _inside(_inside(described, "info"), "features") or {}


def _inside(feature: Any, key: str) -> Any:
    return feature.get(key) if isinstance(feature, dict) else None


def _is_list(kind: pa.DataType) -> bool:
    return hasattr(kind, "value_field")


def reading(kind: pa.DataType, feature: Any) -> Reading | None:
    """What turns a value from `to_pylist` into its meaning; None if it is that already."""
    name = _inside(feature, "_type")
    if name == "Json" or getattr(kind, "extension_name", None) == "arrow.json":
        return parsed
    if name == "ClassLabel" and isinstance(names := feature.get("names"), list):
        return lambda label: names[label] if label in range(len(names)) else None  # -1 is no label
    if name in ("Audio", "Video"):
        return lambda clip: {MEDIA: name.lower(), **(clip if isinstance(clip, dict) else {"path": clip})}
    inner = feature[0] if feature and isinstance(feature, list) else _inside(feature, "feature")
    if pa.types.is_map(kind):
        item = reading(kind.item_type, None)
        return lambda pairs: {str(key): _read(item, value) for key, value in pairs}
    if _is_list(kind):
        item = reading(kind.value_type, inner)
        return item and (lambda values: [_read(item, value) for value in values])
    if not pa.types.is_struct(kind):
        return None
    # A `Sequence` of mappings is stored as a struct of lists.
    is_sequence = name == "Sequence"
    features = {
        one.name: [_inside(inner, one.name)] if is_sequence else _inside(feature, one.name) for one in kind
    }
    readings = {one.name: reading(one.type, features[one.name]) for one in kind}
    return lambda struct: {
        key: _read(readings[key], item) for key, item in struct.items() if item is not None
    }


def _read(read: Reading | None, value: Any) -> Any:
    return value if read is None or value is None else read(value)


def times_as_text(kind: pa.DataType) -> pa.DataType:
    """The type to cast to first. Python's own times lack nanoseconds, so pyarrow would import pandas."""
    if pa.types.is_timestamp(kind) or pa.types.is_duration(kind) or pa.types.is_time64(kind):
        return pa.string()
    if pa.types.is_struct(kind):
        return pa.struct([one.with_type(times_as_text(one.type)) for one in kind])
    if pa.types.is_map(kind):
        item = times_as_text(kind.item_type)
        return kind if item == kind.item_type else pa.map_(kind.key_type, item)
    if _is_list(kind) and (item := times_as_text(kind.value_type)) != kind.value_type:
        return pa.large_list(item)
    return kind
