"""Reads JSON rows: a value a line, values in an array or end to end, or one object that holds them all."""

import ast
import io
import json
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import Any, BinaryIO

import msgspec
from msgspec import Raw

from tokloom.core.encodings import UTF8
from tokloom.core.errors import RecordError
from tokloom.files.streams import Unreadable, decoded
from tokloom.sources import plain
from tokloom.sources.fields import MAYBE_IMAGE, bundle_roles, document_key, plain_name, roles
from tokloom.sources.layout import (
    MAX_NESTING,
    OUTSIDE,
    TOO_DEEP,
    End,
    FileLayout,
    LineRows,
    PlainRows,
    is_image,
)
from tokloom.sources.speakers import is_turns

MAX_OBJECT = 2**30

_decode = msgspec.json.Decoder().decode
_CLOSED = re.compile(rb"[\s,]*\]\s*\Z")


def parse(content: bytes) -> Any:
    try:
        return _decode(content)
    except (ValueError, RecursionError):
        return parse_text(content.decode().removeprefix("\ufeff"))


def parse_text(text: str) -> Any:
    """Also takes what Python writes and strict JSON forbids: NaN, and a tab or half a pair in a string."""
    try:
        return json.loads(text, strict=False, parse_constant=lambda _: None)
    except RecursionError:
        raise RecordError(TOO_DEEP) from None
    except ValueError as error:
        detail = error.msg.removesuffix(" at") if isinstance(error, json.JSONDecodeError) else "a huge number"
        raise RecordError(f"invalid JSON: {detail}") from None


def parsed(value: Any, *, python: bool = False) -> Any:
    """What a string of JSON holds; any other value as it is. `python` also takes what pandas prints."""
    if not isinstance(value, str):
        return value
    with suppress(RecordError):
        return parse_text(value)
    if python and value.startswith(("[", "{")):
        with (
            suppress(SyntaxError, ValueError, TypeError, MemoryError),
            warnings.catch_warnings(action="ignore"),
        ):
            # numpy separates the items by a line break alone.
            return msgspec.to_builtins(ast.literal_eval(re.sub(r"(?<=})\r?\n *(?={)", ",", value)))
    return value


def as_row(value: Any) -> Any:
    """A bare list of messages is a conversation."""
    return {"messages": value} if type(value) is list and is_turns(value) else value


def as_line(row: Any) -> bytes:
    try:
        return msgspec.json.encode(row) + b"\n"
    except UnicodeEncodeError:
        return json.dumps(row).encode() + b"\n"


def _row(content: bytes) -> Any:
    try:
        return as_row(parse(content))
    except RecordError as error:
        return error


def line_rows(content: bytes, layout: FileLayout) -> LineRows:
    for line, text in enumerate(io.BytesIO(content)):
        if not text.isspace() and text != b"\x1a":
            yield line, _row(text)


def line_documents(content: bytes, layout: FileLayout) -> PlainRows | None:
    """The text on each line, if every line is a plain document. It costs little more than the parsing."""
    try:
        if not document_key(tuple(dict.keys(_decode(io.BytesIO(content).readline()))), layout):
            return None
        rows = list(map(_decode, io.BytesIO(content)))
        shapes = dict.fromkeys(map(tuple, map(dict.keys, rows)))
        (key,) = {document_key(keys, layout) for keys in shapes}
        texts = [row[key] for row in rows]
    except (ValueError, TypeError, KeyError, RecursionError):
        return None
    others = dict.fromkeys(other for keys in shapes for other in keys if other != key)
    # Each name costs a pass over the rows, so keys that differ from row to row are better read one by one.
    is_plain = set(map(type, texts)) == {str} and len(others) <= 2 * max(map(len, shapes))
    return PlainRows(texts, key, rows, list(others)) if key and is_plain else None


@cache
def _value() -> re.Pattern[bytes]:
    """Finds a value's end without parsing it. It stops where the buffer does, and is empty if too deep."""
    string = rb'"(?:[^"\\]++|\\.?)*+"?'
    nested = b""
    for _ in range(MAX_NESTING):
        nested = rb'[\[{](?:%s|%s[^"\[\]{}]++)*+(?:[\]}]|\Z)' % (string, nested and nested + b"|")
    return re.compile(rb'[\s,]*+(%s|%s|[^\s,"\[\]{}]*+)' % (nested, string), re.DOTALL)


def has_several(content: bytes) -> bool:
    """Whether a second value follows the first."""
    match = _value().match(content)
    return bool(match and re.compile(rb"[\s,]*\{").match(content, match.end()) and match[1].endswith(b"}"))


def value_ends(layout: FileLayout) -> End:
    match_value = _value().match

    def end(buffer: bytes, start: int, final: bool) -> int:
        match = match_value(buffer, start)
        assert match
        stop = match.end()
        closed = layout.array and not match[1] and _CLOSED.match(buffer, start)
        if closed or stop == len(buffer):
            if final and layout.array and not closed:
                raise Unreadable("the array is never closed, so the file is cut short or a quote is missing")
            return len(buffer) if final else -1
        if not match[1] and buffer[stop] in b"[{":
            raise Unreadable(f"{TOO_DEEP}, or a quote or bracket is missing")
        if not match[1] or match[1][0] not in b'{["n':
            # Once a quote or bracket is lost, there is no telling where the next record starts.
            if not final and len(buffer) - stop < 64:
                return -1
            raise Unreadable("invalid JSON: a quote or bracket is missing or extra here or just above")
        return stop

    return end


def value_rows(content: bytes, layout: FileLayout) -> LineRows:
    line = counted = start = 0
    while (match := _value().match(content, start)) and match[1]:
        line += content.count(b"\n", counted, match.start(1))
        counted, start = match.span(1)
        yield line, _row(match[1])


def object_rows(file: BinaryIO, layout: FileLayout) -> Iterator[Any]:
    """The rows of a file that is one object. Its parts refer to each other, so it is loaded whole."""
    whole = bytearray()
    for text in decoded(plain.content(file, layout), UTF8):
        whole += text.encode()
        if len(whole) > MAX_OBJECT:
            raise Unreadable(f"one JSON object of over {MAX_OBJECT >> 30} GiB; save it as JSON Lines")
    if whole.startswith(b"\xef\xbb\xbf"):
        del whole[:3]
    try:
        yield from _object_rows(whole, layout)
    except (RecordError, RecursionError, msgspec.DecodeError) as error:
        raise Unreadable(f"{error}; fix the file, or download it again") from None


def _object_rows(whole: bytearray, layout: FileLayout) -> Iterator[Any]:
    try:
        top = msgspec.json.decode(whole, type=dict[str, Raw])
    except (ValueError, RecursionError):
        top = {key: Raw(as_line(value)) for key, value in parse(bytes(whole)).items()}

    def load(value: Raw) -> Any:
        return parse(bytes(value))

    def items(value: Raw) -> Iterator[Any]:
        return map(load, msgspec.json.decode(value, type=list[Raw]))

    starts = {key: re.sub(rb"\s", b"", memoryview(value)[:200])[:2] for key, value in top.items()}
    lists = {key.strip().lower(): value for key, value in top.items() if starts[key] == b"[{"}
    lists = {key: value for key, value in lists.items() if key not in ("licenses", "categories")}
    used = roles(tuple(top), layout.fields, layout.text_only)
    names = {key.strip().lower(): key for key in top}

    def with_others(rows: Iterator[Any], *taken: str) -> Iterator[Any]:
        """The first row also carries the object's other keys."""
        others = {key: load(value) for key, value in top.items() if key not in map(names.get, taken)}
        for row in rows:
            yield row | {OUTSIDE: others} if others and isinstance(row, dict) else row
            others = {} if isinstance(row, dict) else others

    def in_splits() -> Iterator[Any]:
        for key, value in lists.items():
            yield from ({"split": key, **row} if isinstance(row, dict) else row for row in items(value))

    if "images" in lists and "annotations" in lists:
        rows = _coco(items(lists["images"]), items(lists["annotations"]))
        yield from with_others(rows, "images", "annotations")
    elif top and sum(map(is_image, top)) * 2 > len(top):
        for name, value in zip(top, map(load, top.values()), strict=True):
            yield {"image": name, **(value if isinstance(value, dict) else {"caption": value})}
    elif _is_bundle(top, layout):
        yield from _record_or_columns({key: load(value) for key, value in top.items()}, False)
    elif used.text or used.conversation or used.prompt or is_turns(load(lists.get("contents", Raw(b"0")))):
        yield from _record_or_columns({key: load(value) for key, value in top.items()}, bool(used.text))
    elif lists:
        yield from with_others(items(*lists.values()) if len(lists) == 1 else in_splits(), *lists)
    elif top and all(start == b'{"' for start in starts.values()):
        yield from (_keyed(name, load(value), layout) for name, value in top.items())
    else:
        yield {key: load(value) for key, value in top.items()}


def _is_bundle(top: dict[str, Raw], layout: FileLayout) -> bool:
    """A pair is one record under any objective, so that the advice about it is right."""
    if not layout.has_bundles:
        return all(key in top and is_turns(parse(bytes(top[key]))) for key in ("chosen", "rejected"))
    used = bundle_roles(tuple(top), layout.fields, layout.objective)
    return bool(used.rejected or used.positive or used.prompt)


def _keyed(name: str, row: dict[str, Any], layout: FileLayout) -> dict[str, Any]:
    """A row of an object of rows. kohya keys each caption by its image's name, without the suffix."""
    names = set(map(plain_name, row))
    is_pictured = (
        layout.fields.image or roles(tuple(row), layout.fields, False).image or names & set(MAYBE_IMAGE)
    )
    if names & {"caption", "captions", "tags"} and "text" not in names and not is_pictured:
        return {"image": name, **row}
    return row | {OUTSIDE: {"key": name}}


def _coco(images: Iterator[Any], annotations: Iterator[Any]) -> Iterator[Any]:
    """Each annotation with its image's name as `image`, and the image's other keys as `image.KEY`."""
    columns = {}
    for image in images:
        with suppress(KeyError, TypeError, AttributeError):
            number = str(image.pop("id"))
            name = image.pop("file_name", None) or image.pop("filename", None) or image.pop("coco_url")
            columns[number] = {"image": name, **{sys.intern(f"image.{key}"): image[key] for key in image}}
    for row in annotations:
        if isinstance(row, dict):
            row |= columns.get(str(row.pop("image_id", None)), {"image": None})
        yield row


def _record_or_columns(top: dict[str, Any], has_text: bool) -> Iterator[Any]:
    """pandas writes a table as a mapping of its columns unless it is told otherwise."""
    columns = list(top.values())
    if all(isinstance(column, dict) and column.keys() == columns[0].keys() for column in columns):
        yield from ({key: column[row] for key, column in top.items()} for row in columns[0])
    elif has_text and all(isinstance(column, list) and len(column) == len(columns[0]) for column in columns):
        yield from (dict(zip(top, row, strict=True)) for row in zip(*columns, strict=True))
    else:
        yield top
