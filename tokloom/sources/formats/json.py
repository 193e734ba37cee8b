"""Reads JSON rows: a value a line, values in an array or end to end, or one object that holds them all."""

import io
import json
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from typing import Any, BinaryIO

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from tokloom.core.encodings import UTF8
from tokloom.core.errors import RecordError
from tokloom.files.streams import BLOCK, HEAD, Unreadable, decoded, limited
from tokloom.sources.fields.names import (
    MAYBE_IMAGE,
    contrastive_roles,
    is_turns,
    plain_name,
    preference_roles,
    roles,
)
from tokloom.sources.fields.paths import parse_text, parsed
from tokloom.sources.formats.format import Content, End, Format, Head, LineRows, text_content
from tokloom.sources.options import MAX_NESTING, OUTSIDE, TOO_DEEP, ReadOptions, SourceFile, is_image
from tokloom.sources.splits import split_of_value

MAX_OBJECT = 2**30

_decode = msgspec.json.Decoder().decode
_CLOSED = re.compile(rb"[\s,]*\]\s*\Z")


def parse(content: bytes) -> Any:
    try:
        return _decode(content)
    except (ValueError, RecursionError):
        return parse_text(content.decode().removeprefix("\ufeff"))


def as_row(value: Any) -> Any:
    """A bare list of messages is a conversation."""
    return {"messages": value} if type(value) is list and is_turns(value) else value


def as_line(row: Any) -> bytes:
    try:
        return msgspec.json.encode(row) + b"\n"
    except UnicodeEncodeError:
        return json.dumps(row).encode() + b"\n"


def as_json_lines(rows: Callable[[BinaryIO, SourceFile], Iterator[Any]]) -> Content:
    """The content of a format that cannot be cut as it lies on disk."""
    return lambda file, entry: limited(_gathered(map(as_line, rows(file, entry))), file)


def _gathered(lines: Iterator[bytes]) -> Iterator[bytes]:
    """In blocks that start small, so that a look at the first rows reads few."""
    block, size = bytearray(), 4096
    for line in lines:
        block += line
        if len(block) >= size:
            yield bytes(block)
            block, size = bytearray(), min(2 * size, BLOCK)
    yield bytes(block)


def _row(content: bytes) -> Any:
    try:
        return as_row(parse(content))
    except RecordError as error:
        return error


def line_rows(content: bytes, options: ReadOptions) -> LineRows:
    with suppress(ValueError, RecursionError):  # the usual case, without a call for each line
        rows = list(map(_decode, io.BytesIO(content)))
        if list not in set(map(type, rows)):
            return enumerate(rows)
    lines = enumerate(io.BytesIO(content))
    return ((line, _row(text)) for line, text in lines if not text.isspace() and text != b"\x1a")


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


def value_ends(options: ReadOptions) -> End:
    match_value = _value().match

    def end(buffer: bytes, start: int, final: bool) -> int:
        match = match_value(buffer, start)
        assert match
        stop = match.end()
        closed = options.array and not match[1] and _CLOSED.match(buffer, start)
        if closed or stop == len(buffer):
            if final and options.array and not closed:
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


def value_rows(content: bytes, options: ReadOptions) -> LineRows:
    line = counted = start = 0
    while (match := _value().match(content, start)) and match[1]:
        line += content.count(b"\n", counted, match.start(1))
        counted, start = match.span(1)
        yield line, _row(match[1])


def object_rows(file: BinaryIO, entry: SourceFile) -> Iterator[Any]:
    """The rows of a file that is one object. Its parts refer to each other, so it is loaded whole."""
    whole = bytearray()
    for text in decoded(text_content(file, entry), UTF8):
        whole += text.encode()
        if len(whole) > MAX_OBJECT:
            raise Unreadable(f"one JSON object of over {MAX_OBJECT >> 30} GiB; save it as JSON Lines")
    if whole.startswith(b"\xef\xbb\xbf"):
        del whole[:3]
    try:
        yield from _object_rows(whole, entry.options)
    except (RecordError, RecursionError, msgspec.DecodeError) as error:
        raise Unreadable(f"{error}; fix the file, or download it again") from None


def _object_rows(whole: bytearray, options: ReadOptions) -> Iterator[Any]:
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
    used = roles(tuple(top), options.fields, options.text_only)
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
    elif options.map and len(lists) != 1 and not (lists and all(split_of_value(key) >= 0 for key in lists)):
        yield {key: load(value) for key, value in top.items()}
    elif top and sum(map(is_image, top)) * 2 > len(top):
        for name, value in zip(top, map(load, top.values()), strict=True):
            yield {"image": name, **(value if isinstance(value, dict) else {"caption": value})}
    elif _is_one_record(top, options):
        yield from _record_or_columns({key: load(value) for key, value in top.items()}, False)
    elif used.text or used.conversation or used.prompt or is_turns(load(lists.get("contents", Raw(b"0")))):
        yield from _record_or_columns({key: load(value) for key, value in top.items()}, bool(used.text))
    elif lists:
        yield from with_others(items(*lists.values()) if len(lists) == 1 else in_splits(), *lists)
    elif top and all(start == b'{"' for start in starts.values()):
        yield from (_keyed(name, load(value), options) for name, value in top.items())
    else:
        yield {key: load(value) for key, value in top.items()}


def _is_one_record(top: dict[str, Raw], options: ReadOptions) -> bool:
    """A pair is one record under any objective, so that the message about it is right."""
    if options.objective in ("next_token", "auto"):
        return all(key in top and is_turns(parse(bytes(top[key]))) for key in ("chosen", "rejected"))
    keys, fields = tuple(top), options.fields
    used = (
        contrastive_roles(keys, fields)
        if options.objective == "contrastive"
        else preference_roles(keys, fields)
    )
    return bool(used.rejected or used.positive or used.prompt)


def _keyed(name: str, row: dict[str, Any], options: ReadOptions) -> dict[str, Any]:
    """A row of an object of rows. kohya keys each caption by its image's name, without the suffix."""
    names = set(map(plain_name, row))
    is_pictured = options.fields.image or roles(tuple(row), options.fields).image or names & set(MAYBE_IMAGE)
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


JSON_SUFFIXES = (".json", ".jsonl", ".ndjson", ".jsonlines")
_TURN = rb'(?i)\[ *\{.{0,65536}?"(?:role|from|speaker)" *:'


def _matches(start: Head) -> ReadOptions | None:
    head, whole, options, suffix = start
    forced, body = options.format, head[options.skip :].lstrip()
    claimed = bool(forced) or suffix in JSON_SUFFIXES
    lines = [line.strip() for line in body[: 4 * HEAD].split(b"\n")[:-1] or body.split(b"\n", 2)[:1]]
    lines = [line for line in lines if line][:20]
    closed = sum(line.startswith(b"{") and line.endswith(b"}") for line in lines)
    several = b"\n" in body.rstrip()
    if forced == "jsonl":
        return options
    if not claimed and not re.match(rb'(?:\[\s*)?\{\s*"[^"\n]*"\s*:', body):
        return None
    first = parsed(body.partition(b"\n")[0].decode(errors="replace")) if re.match(_TURN, body) else None
    if not forced and isinstance(first, list) and is_turns(first):
        return replace(options, format="jsonl")
    stray = closed * 2 > len(lines) and lines[0].endswith(b"]")
    if body.startswith(b"[") and forced != "object" and not stray:
        skip = len(head) - len(body) + 1
        first_line = 1 + head.count(b"\n", 0, skip)
        return replace(options, format="json", array=True, skip=skip, first_line=first_line, numbered=several)
    pretty = (
        bool(lines) and lines[0].startswith(b"{") and lines[0][-1:] in b"{[," and closed * 2 <= len(lines)
    )
    per_line = (several and closed * 2 >= len(lines)) or suffix in JSON_SUFFIXES[1:]
    if forced != "object" and (not body or (per_line and not pretty)):
        return replace(options, format="jsonl")
    if not body.startswith(b"{"):
        raise Unreadable(f"not JSON: it starts with {body[:20].decode(errors='replace')!r}")
    if forced != "object" and has_several(body[: 2 * BLOCK]):
        return replace(options, format="json")
    if claimed:
        return replace(options, format="object", skip=0, numbered=False)
    return replace(options, format="json", numbered=False) if whole else None


JSON_LINES = Format(line_rows, matches=_matches, suffixes=JSON_SUFFIXES)
JSON_VALUES = Format(value_rows, value_ends, matches=_matches)
JSON_OBJECT = Format(line_rows, content=as_json_lines(object_rows), matches=_matches)
