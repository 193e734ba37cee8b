"""Reads a turn, a part or a tool call key by key, so that what is left over can be named."""

from typing import Any

from tokloom.core.errors import RecordError
from tokloom.sources.fields import EMPTY, plain_name
from tokloom.sources.unused import Context, Leftover


class Keys:
    """A mapping's keys that are still unread, by `plain_name`. A null is no key."""

    def __init__(self, mapping: dict[Any, Any], name: str) -> None:
        self.name = name  # the mapping's path in its row, without list indices
        self.left: dict[str, tuple[str, Any]] = {}
        for key, value in mapping.items():
            if value is not None:
                plain = plain_name(str(key))
                self.left[f"{key} " if plain in self.left else plain] = str(key), value

    def entry(self, *names: str) -> tuple[str, Any]:
        """Remove the first of these keys that is not empty, or else the first. Gives its path and value."""
        present = [name for name in names if name in self.left]
        if not present:
            return self.name, None
        key, value = self.left.pop(next((n for n in present if self.left[n][1] not in EMPTY), present[0]))
        return f"{self.name}.{key}", value

    def take(self, *names: str) -> Any:
        return self.entry(*names)[1]

    def text(self, *names: str) -> str:
        value = self.take(*names)
        return "" if value is None else as_text(value)

    def leftovers(self, context: Context) -> list[Leftover]:
        return [Leftover(f"{self.name}.{key}", value, context) for key, value in self.left.values()]


def as_text(value: Any) -> str:
    if not isinstance(value, str | int | float):
        raise RecordError("malformed conversation: a text is not a string")
    return str(value)
