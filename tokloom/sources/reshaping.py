"""What happens to a raw row before a layout reads it: `source.map`, and then the templates."""

import io
import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import msgspec

from tokloom.core.errors import RecordError, UserError, first_line
from tokloom.runner.cache import Output, Result, Task
from tokloom.runner.user_code import Loaded, UserFunction
from tokloom.sources.fields.paths import leaves, split_off
from tokloom.sources.fields.templates import template_key, template_of
from tokloom.sources.formats.json import as_line, parse
from tokloom.sources.options import ERROR, MEMBER, OUTSIDE, SKIPPED, ReadOptions

# A line for each row, with the list of those that it became; null for one that could not be read.
MAPPED = "mapped.json"
MOST_ROWS = 100_000  # from one
DROPPED = "tokloom:dropped"  # the error of a row of which `map` returned nothing; it counts as filtered

Placed = tuple[str, Any]  # a row after its place, for a message


def map_rows(function: UserFunction, rows: Iterable[Placed]) -> Output:
    lines, waiting = [], list(rows)
    with function.running() as call:
        for place, row in waiting:
            try:
                lines.append(b"null\n" if _is_bad(row) else _mapped(call, row))
            except UserError as error:
                raise UserError(f"{place}: the map {function.name} {error}") from error
    return Output(len(lines), {MAPPED: b"".join(lines)}, reads=dict(call.recorder.reads))


def _is_bad(row: Any) -> bool:
    return isinstance(row, RecordError) or (isinstance(row, dict) and ERROR in row)


def _mapped(call: Loaded, row: Any) -> bytes:
    if isinstance(row, dict):
        row = {key: value for key, value in row.items() if key not in (OUTSIDE, SKIPPED)}
    line = as_line({"text": row} if isinstance(row, str) else row)
    made = call(parse(line), line)  # a copy, which it may change
    rows = [] if made is None else list(made) if isinstance(made, list | tuple) else [made]
    if odd := [one for one in rows if not isinstance(one, Mapping | str | None)]:
        raise UserError(f"returned {type(odd[0]).__name__}; return a row as a dict, a list of rows, or None")
    if len(rows) > MOST_ROWS:
        raise UserError(f"returned over {MOST_ROWS:,} rows for one; save those as a file of their own")
    try:
        rows = [one for one in rows if one is not None]
        return as_line(msgspec.to_builtins(rows, builtin_types=(), str_keys=True, enc_hook=_as_plain))
    except (TypeError, ValueError, RecursionError) as error:
        raise UserError(f"returned {first_line(error)}; return only what JSON can hold") from None


def _as_plain(value: Any) -> Any:
    """numpy's numbers and arrays."""
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"a value of the type {type(value).__name__}")


def mapped(options: ReadOptions, digest: str, rows: Iterable[Placed]) -> Result:
    """`digest` stands for the rows, which are read only if the work cache lacks the result."""
    assert options.map
    return options.map.call(Task([digest, repr(options.map.function)], (options.map.function, rows)))


def mapped_rows(result: Result) -> Iterator[list[Any] | None]:
    return map(parse, io.BytesIO(result.read(MAPPED)))


def after_map(row: Any, made: list[Any] | None) -> list[Any]:
    """The rows that a layout is to read for a raw one, from its item of `mapped_rows`."""
    if made is None:
        return [row]
    beside = {key: row[key] for key in (SKIPPED,) if isinstance(row, dict) and key in row}
    return [one | beside if isinstance(one, dict) else one for one in made] or [RecordError(DROPPED)]


def with_templates(row: Any, options: ReadOptions) -> Any:
    """With a column for each template, or else the reason why it has none."""
    if not (options.templates and isinstance(row, dict | str)) or _is_bad(row):
        return row
    row = {"text": row} if isinstance(row, str) else row
    try:
        return row | {template_key(role): filled(role, text, row) for role, text in options.templates}
    except RecordError as error:
        return error


def filled(role: str, text: str, row: dict[str, Any]) -> str:
    """A system prompt whose columns are all empty is none."""
    texts, columns = template_of(text)
    values = [split_off(row, column)[0] for column in columns]
    is_empty = bool(values) and all(value is None or not _as_text(value).strip() for value in values)
    if is_empty and role == "system":
        return ""
    if is_empty or None in values:
        raise RecordError(f"empty {role}: no value for {{{columns[0 if is_empty else values.index(None)]}}}")
    return "".join(before + _as_text(value) for before, value in zip(texts, [*values, ""], strict=True))


def _as_text(value: Any) -> str:
    """A list of texts is joined by line breaks, as in `source.fields`."""
    if isinstance(value, str):
        return value
    if any(isinstance(leaf, dict) and MEMBER in leaf for _, leaf in leaves(value)):
        raise RecordError("unsupported content: an image in a template; write <image> where it goes")
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return "\n".join(value)
    return json.dumps(value, ensure_ascii=False)
