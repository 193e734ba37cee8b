"""Files that are not text (Parquet, Arrow, tar, an image with its caption), each rewritten as JSON Lines."""

import posixpath
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any, BinaryIO
from urllib.parse import quote

import pyarrow as pa
from xxhash import xxh3_128_hexdigest

from tokloom.core.errors import RecordError
from tokloom.files import places, streams
from tokloom.files.columnar import batches
from tokloom.files.streams import Unreadable
from tokloom.sources import plain
from tokloom.sources.fields import roles
from tokloom.sources.jsons import as_line, parse
from tokloom.sources.layout import MAX_RECORD, Layout, is_hidden, is_image, stem_and_suffix
from tokloom.sources.records import ERROR, MEMBER

SIDECARS = (".txt", ".caption", ".text")
TOO_LARGE = f"record too large: over {MAX_RECORD >> 20} MiB"
_TABLES = (".csv", ".tsv", ".jsonl", ".parquet", ".arrow", ".token", ".tar")

Sample = dict[str, bytes | str]  # by suffix: a text's content, or an image's name


def columnar(file: BinaryIO, layout: Layout) -> Iterator[bytes]:
    for first, batch in batches(file, layout.columns):
        texts = roles(tuple(batch.schema.names), layout.fields, layout.text_only).text
        columns = {}
        for name, column in zip(batch.schema.names, batch.columns, strict=True):
            # A time has no use here, and pandas would be imported to convert it.
            if not any(
                word in str(column.type) for word in ("timestamp[", "duration[", "time64[", "interval")
            ):
                values = _values(column, name in texts, layout)
                key = quote(name, "")
                columns[name] = [_cell(value, f"{row}/{key}") for row, value in enumerate(values, first)]
        for row in zip(*columns.values(), strict=True):
            bad = next((value for value in row if isinstance(value, RecordError)), None)
            yield as_line({ERROR: str(bad)} if bad else dict(zip(columns, row, strict=True)))


def _values(column: pa.Array, is_text: bool, layout: Layout) -> list[Any]:
    try:
        values: list[Any] = column.to_pylist()
    except (ValueError, OverflowError):
        values = list(map(_scalar, column))
    if is_text and "binary" in str(column.type):
        return [_text(value, layout) if isinstance(value, bytes) else value for value in values]
    return values


def _scalar(scalar: pa.Scalar) -> Any:
    try:
        return scalar.as_py()
    except (ValueError, OverflowError):
        return RecordError("malformed row: a cell is damaged, or not UTF-8")


def _text(content: bytes, layout: Layout) -> str | RecordError:
    try:
        return plain.decode(content, layout)
    except RecordError as error:
        return error


def _cell(value: Any, member: str) -> Any:
    """The value with each embedded image replaced by where it lies."""
    if isinstance(value, str):
        return {MEMBER: member, "path": places.uri_member(value)} if places.DATA_URI.match(value) else value
    if isinstance(value, bytes):
        return {MEMBER: member, "path": xxh3_128_hexdigest(value)}
    if isinstance(value, list | tuple):
        numbers = value and isinstance(value[0], int | float)
        return value if numbers else [_cell(item, f"{member}/{index}") for index, item in enumerate(value)]
    if not isinstance(value, dict):
        return value
    cells = {key: _cell(item, f"{member}/{quote(key, '')}") for key, item in value.items()}
    for key in ("bytes", "url"):
        if isinstance(image := cells.get(key), dict) and MEMBER in image and "type" not in value:
            return {**image, "path": value.get("path") or image["path"]}
    return cells


def image(file: BinaryIO, layout: Layout) -> Iterator[bytes]:
    """`file` is the image's caption file, or empty."""
    row: dict[str, Any] = {"image": {MEMBER: ""}}
    if layout.sidecar:
        row |= _member(".txt", file.read(MAX_RECORD + 1), layout, caption=True)
    elif layout.expects == "captions":
        row[ERROR] = "no caption: the other images have a .txt beside them"
    yield as_line(row)


def tar(file: BinaryIO, layout: Layout) -> Iterator[bytes]:
    """WebDataset: the files that differ only in their suffix make one row."""
    waiting: OrderedDict[str, Sample] = OrderedDict()
    held = 0
    seen: set[tuple[bool, bool]] = set()

    def oldest() -> bytes:
        nonlocal held
        _, parts = waiting.popitem(last=False)
        held -= sum(len(part) + 1024 for part in parts.values())
        seen.add(_halves(parts))
        return as_line(_sample(parts, layout))

    for member, read in streams.members(file):
        key, suffix = posixpath.splitext(member.name)
        suffix = suffix.lower()
        if is_hidden(member.name) or is_about(member.name):
            continue
        if stem_and_suffix(member.name)[1] in _TABLES:
            raise Unreadable(f"holds {member.name}, so it is no WebDataset; unpack it first")
        if is_image(member.name):
            part: bytes | str = places.composed(member.name)
        elif suffix in (*SIDECARS, ".json"):
            if member.size > MAX_RECORD:
                raise Unreadable(f"{member.name} in it is a {TOO_LARGE}; unpack it first")
            part = read()
        else:
            continue
        if suffix in waiting.get(key, ()):
            raise Unreadable(f"holds {member.name} twice; pack it again")
        # A tar made from a folder is in no order, so a row waits for its other half while there is room.
        while waiting and key not in waiting:
            if held <= 2 * MAX_RECORD and not all(_halves(next(iter(waiting.values())))):
                break
            yield oldest()
        waiting.setdefault(key, {})[suffix] = part
        held += len(part) + 1024
    while waiting:
        yield oldest()
    if seen == {(True, False), (False, True)}:
        raise Unreadable("holds images and texts, but none under the same name; unpack it first")


def _halves(parts: Sample) -> tuple[bool, bool]:
    """Whether it has an image, and whether it has text."""
    kinds = set(map(type, parts.values()))
    return str in kinds, bytes in kinds


def _sample(parts: Sample, layout: Layout) -> dict[str, Any]:
    names = [part for part in parts.values() if isinstance(part, str)]
    row: dict[str, Any] = {}
    for suffix, part in sorted(parts.items(), key=lambda item: item[0] != ".json"):
        if isinstance(part, bytes):
            added = _member(suffix, part, layout, caption=bool(names))
            outdone = roles(tuple(row), layout.fields, False).text if not layout.fields.text else ()
            row = {key: value for key, value in row.items() if key not in outdone} | added
    if names:
        outdone = roles(tuple(row), layout.fields, False).image
        row = {key: value for key, value in row.items() if key not in outdone}
        row["image"] = [{MEMBER: name, "path": name} for name in names]
    return row


def _member(suffix: str, content: bytes, layout: Layout, *, caption: bool) -> dict[str, Any]:
    try:
        if len(content) > MAX_RECORD:
            raise RecordError(TOO_LARGE)
        if encoding := streams.wide_encoding(content):
            content = content.decode(encoding).encode()
        if suffix != ".json":
            text = plain.decode(content, layout).removeprefix("\ufeff")
            return {"text": text.strip() if caption else text}
        return value if isinstance(value := parse(content, layout), dict) else {}
    except UnicodeError:
        return {ERROR: "not UTF-8: save the file as UTF-8"}
    except RecordError as error:
        return {ERROR: str(error)}


def is_about(file: str) -> bool:
    """Whether a file describes a data set rather than belongs to it."""
    about = (
        "readme",
        "license",
        "licence",
        "copying",
        "citation",
        "sources",
        "dataset_info",
        "dataset_infos",
    )
    stem, suffix = stem_and_suffix(file)
    bookkeeping = suffix == ".json" and (
        stem in ("state", "dataset_dict", "manifest") or stem.endswith("_stats")
    )
    return bookkeeping or (stem in about and suffix in ("", ".txt", ".md", ".rst", ".json", ".cff"))
