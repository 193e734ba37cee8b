"""What goes into a shard function's call and what comes out.

A shard's cache key covers all the code that its function's module imports, so these have their own.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tokloom.store.store import Content


class Task(NamedTuple):
    """One call. `key` is JSON-like and holds all that decides the result, and nothing else."""

    key: Any
    args: tuple[Any, ...]
    memory: int = 0  # bytes that the call needs, roughly
    oversized: str = ""  # names a very long record in it, for which the call may need the whole memory


@dataclass(frozen=True)
class Output:
    """What a shard function returns. `summary` is kept with the files; `notes` are only logged."""

    entries: int
    files: Mapping[str, Content]
    summary: dict[str, Any] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
