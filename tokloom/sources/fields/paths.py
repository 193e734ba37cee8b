"""Applies a source's `fields`, `keep` and `ignore` to a row.

A name is a key or a path. In a path a number picks an item of a list, and any other name is looked up in each
item: `answers.text.0` is the first answer, and `messages.name` every turn's name.
"""

import ast
import json
import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any

import msgspec

from tokloom.core.errors import RecordError
from tokloom.core.settings import Fields
from tokloom.sources.fields.names import EMPTY, given_names, is_turns, joined_key, plain_name
from tokloom.sources.fields.templates import template_key
from tokloom.sources.options import MAX_NESTING, MEDIA, MEMBER, TOO_DEEP, ReadOptions

KeyPath = tuple[str | int, ...]

_INDEX = re.compile(r"-?[0-9]{1,9}")
_LIST_ROLES = ("image", "video", "audio", "negative", "conversation", "tools")


def select(row: dict[str, Any], options: ReadOptions) -> dict[str, Any]:
    """A copy without the ignored fields, in which each path or list of names has become one key."""
    rest, chosen = dict(row), {}
    for role, names, is_list in _compound(options.fields):
        values = [split_off(row, name)[0] for name in names]
        chosen[joined_key(names)] = _joined(values, role) if is_list else values[0]
        for name in names:
            rest = split_off(rest, name)[1]
    for name in options.ignore + (_only_templated(options) if options.templates else ()):
        rest = split_off(rest, name)[1]
    return rest | chosen if chosen else rest


@lru_cache(maxsize=64)
def _only_templated(options: ReadOptions) -> tuple[str, ...]:
    """The columns that a template has used up, and the system prompt, which is no column of any layout."""
    named = {plain_name(name) for names in given_names(options.fields).values() for name in names}
    return (*(name for name in options.templated if plain_name(name) not in named), template_key("system"))


@lru_cache(maxsize=64)
def _compound(fields: Fields) -> list[tuple[str, tuple[str, ...], bool]]:
    """Every given role if one has a path or a list, since two roles may then draw on one column."""
    given = given_names(fields)
    listed = [(role, names, isinstance(getattr(fields, role), tuple)) for role, names in given.items()]
    return listed if any(is_list or "." in names[0] for _, names, is_list in listed) else []


def split_off(value: Any, path: str) -> tuple[Any, Any]:
    """What a path leads to, or None, and the value without that. The value itself is not changed."""
    inner = parsed(value) if isinstance(value, str) and value.startswith(("{", "[")) else value
    head, _, tail = path.partition(".")
    if isinstance(inner, list) and not _INDEX.fullmatch(head):
        pairs = [split_off(item, path) for item in inner]
        if any(picked is not None for picked, _ in pairs):
            return [picked for picked, _ in pairs], [rest for _, rest in pairs]
    elif isinstance(inner, list) and -len(inner) <= int(head) < len(inner):
        items = list(inner)
        picked, items[int(head)] = split_off(items[int(head)], tail) if tail else (items[int(head)], None)
        return picked, items
    elif isinstance(inner, dict):
        # A key may hold dots itself.
        for dot in re.finditer(r"\.", "" if path in inner else path):
            if (key := _key(inner, path[: dot.start()])) is not None:
                picked, rest = split_off(inner[key], path[dot.end() :])
                if picked is not None:
                    return picked, inner | {key: rest}
        if (key := _key(inner, path)) is not None:
            return inner[key], {other: item for other, item in inner.items() if other != key}
    return None, value


def has_field(row: dict[str, Any], name: str) -> bool:
    """A key counts even if its value is null."""
    return _key(row, name) is not None or split_off(row, name)[0] is not None


def _key(mapping: dict[str, Any], name: str) -> str | None:
    if name in mapping:
        return name
    return next((key for key in mapping if plain_name(str(key)) == plain_name(name)), None)


def _joined(values: list[Any], role: str) -> Any:
    values = [value for value in values if value not in EMPTY]
    if role in _LIST_ROLES or any(map(is_turns, values)):
        values = values if role in _LIST_ROLES[:4] else list(map(parsed, values))
        return [item for value in values for item in (value if isinstance(value, list) else [value])]
    return "\n".join(str(leaf) for value in values for _, leaf in leaves(value)) or None


def leaves(value: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Each value inside that is neither empty nor a container, after its path. An image counts as one."""
    if isinstance(value, dict) and MEMBER not in value and MEDIA not in value:
        items: Any = value.items()
    elif isinstance(value, list):
        items = enumerate(value)
    else:
        if value is not None and value != "":
            yield path, value
        return
    for key, item in items if len(path) < MAX_NESTING else ():
        yield from leaves(item, (*path, key))


def path_name(name: str, path: Iterable[str | int]) -> str:
    return ".".join([name, *map(str, path)])


def is_among(name: str, names: tuple[str, ...]) -> bool:
    """Whether a setting names the field, one that holds it, or its last key."""
    parts = name.split(".")
    spellings = [parts[-1], *(".".join(parts[:count]) for count in range(1, len(parts) + 1))]
    return not set(map(plain_name, names)).isdisjoint(map(plain_name, spellings))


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
