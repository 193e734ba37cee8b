"""What a layout is given, and what it gives."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import msgspec
from xxhash import xxh3_64_hexdigest

from tokloom.core.errors import RecordError
from tokloom.sources.fields.names import EMPTY, Roles, roles, take
from tokloom.sources.fields.unused import Leftover
from tokloom.sources.options import ReadOptions
from tokloom.store.record import Kind, RecordSequence


class SourceRow(NamedTuple):
    """A layout takes each value that it uses out of `values`, so that what is left can be named."""

    values: dict[str, Any]
    roles: Roles
    options: ReadOptions
    images: list[Any]  # those of its image column
    unused: list[Leftover]  # keys inside the used values, such as a turn's
    split: int = -1
    system: str = ""  # for a conversation that has no system prompt

    def take(self, role: str) -> Any:
        return take(self.values, getattr(self.roles, role), role, self.options)

    def text(self, role: str) -> str:
        """As `take`, for a role whose value is one text."""
        value = self.take(role)
        if type(value) not in (str, int, float, type(None)):
            raise RecordError(f"malformed text: {getattr(self.roles, role)[0]} is not a string")
        if value is None or not str(value).strip():
            raise RecordError(f"empty {role}")
        return str(value)

    def has(self, *keys: str) -> bool:
        return any(self.values[key] not in EMPTY for key in keys)


class Draft(NamedTuple):
    """A record whose images are yet to be found."""

    kind: Kind
    sequences: Sequence[RecordSequence]
    images: list[Any]  # as the row gives them, sequence by sequence
    identity: str = ""  # a hash of its prompt or anchor, by which it is sampled if it has no image
    fields: dict[str, Any] | None = None  # for `example.fields`, besides the `keep` columns
    group: int = 0  # as `fields.group` gives one
    error: str | None = None


def usual_roles(keys: tuple[str, ...], options: ReadOptions) -> Roles:
    return roles(keys, options.fields, options.text_only)


class Layout(NamedTuple):
    objective: str
    matches: Callable[[dict[str, Any], Roles], bool]  # a row's columns, and their roles
    records: Callable[[SourceRow], list[Draft]]
    roles: Callable[[tuple[str, ...], ReadOptions], Roles] = usual_roles
    # For `objective: auto`: whether a file's first rows, which have these columns, can only be this.
    suggests: Callable[[list[dict[str, Any]], tuple[str, ...], ReadOptions], bool] | None = None
    lacking: str = (
        "no such columns; check source.fields"  # the problem and the fix, for a row that does not match
    )


class NoLayout(RecordError):
    """A row that lacks the columns which the objective reads."""


def identity_of(value: Any) -> str:
    return xxh3_64_hexdigest(msgspec.json.encode(value))
