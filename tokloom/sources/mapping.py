"""Runs a shard function over the pieces of a source."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from tokloom.runner.memory import text_memory
from tokloom.runner.runner import Output, Result, Runner, Task
from tokloom.sources.source import Piece, Source, pieces


class Mapped(NamedTuple):
    piece: Piece  # without its content, which `read` fetches from the file again
    result: Result


def map_pieces(
    runner: Runner,
    source: Source,
    function: Callable[..., Output],
    key: Any,
    args: tuple[Any, ...] = (),
    *,
    libraries: tuple[str, ...] = (),
    max_files: int | None = None,
) -> Iterator[Mapped]:
    """`function(piece, *args)` for each piece in order. `key` is all else that decides a result."""
    waiting = deque[Piece]()

    def tasks() -> Iterator[Task]:
        for piece in pieces(source, runner.spread if runner.remote else None, max_files):
            waiting.append(piece._replace(parts=tuple(part._replace(content=None) for part in piece.parts)))
            yield Task([piece.digest, key], (piece, *args), text_memory(piece.size), piece.oversized)

    for result in runner.map(function, tasks(), libraries=libraries):
        yield Mapped(waiting.popleft(), result)
