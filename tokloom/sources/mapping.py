"""Runs a shard function over the pieces of a source, while the workers do all the reading.

A worker gets a group of files. In one pass it cuts them into pieces, and reuses or computes each piece's
result. It leaves a file that is too large for one worker, and stops at a record that is too long for its
share of the memory. Such files are scanned for their pieces, and those are then spread over all workers.
"""

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from tokloom.files.streams import forget_cursors
from tokloom.runner.boundaries import SHARD_BYTES, shard_weight
from tokloom.runner.memory import LARGE_TEXT, text_memory
from tokloom.runner.runner import Cached, Result, Runner
from tokloom.runner.tasks import Output, Task
from tokloom.sources.layout import MAX_RECORD
from tokloom.sources.parts import OverBudget
from tokloom.sources.piece import Group, Piece, cut_group, scan
from tokloom.sources.source import Source, groups

SCAN_MEMORY = 3 * MAX_RECORD  # the longest record, its blocks and a copy
MAX_SHARE = 256 * 2**20  # bytes on disk; progress shows only when a worker has finished its group


class Mapped(NamedTuple):
    piece: Piece  # without its content, which `read` fetches from the file again
    result: Result


class _Work(NamedTuple):
    """What to do with each piece."""

    call: Cached
    key: Any
    args: tuple[Any, ...]
    budget: int  # the bytes of text that a piece may have in the single pass
    source_size: int
    workers: int

    def task(self, piece: Piece) -> Task:
        return Task([piece.digest, self.key], (piece, *self.args), text_memory(piece.size), piece.oversized)

    def is_too_large(self, group: Group) -> bool:
        """Whether its pieces had better be spread. Every worker would read all of a sequential file."""
        size = group.entries[0].size
        if group.entries[0].is_sequential:
            return size > max(self.source_size * 0.3, SHARD_BYTES)
        return size > max(min(self.source_size / self.workers / 2, MAX_SHARE), 2 * SHARD_BYTES)


class _Pass(NamedTuple):
    """How far a worker got with a group."""

    done: list[Mapped]
    unfinished: Group | None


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
    budget = 3 * shard_weight(SHARD_BYTES, source.size) + SHARD_BYTES
    if not runner.has_room(text_memory(budget)):
        budget = min(budget, LARGE_TEXT)
    work = _Work(runner.cached(function, libraries), key, args, budget, source.size, runner.slots)
    mapped, again = itertools.tee(_in_order(runner, work, deque(groups(source, max_files))))
    for _ in runner.deliver(function, (result for _, result in again)):
        yield next(mapped)


def _in_order(runner: Runner, work: _Work, waiting: deque[Group]) -> Iterator[Mapped]:
    held: list[_Pass] = []  # from the first unfinished group on

    def until_held() -> Iterator[Group]:
        while waiting and not held:
            yield waiting.popleft()

    while waiting:
        single_pass, memory = partial(_single_pass, work), text_memory(work.budget)
        in_worker = work.source_size > SHARD_BYTES
        for outcome in runner.spread(single_pass, until_held(), memory=memory, in_worker=in_worker):
            if held or outcome.unfinished:
                held.append(outcome)
            else:
                yield from outcome.done
        yield from _finish(runner, work, held)
        held.clear()


def _single_pass(work: _Work, group: Group) -> _Pass:
    done: list[Mapped] = []
    if not work.is_too_large(group):
        forget_cursors()
        with suppress(OverBudget):
            for number, piece in enumerate(cut_group(group, work.budget)):
                result = work.call.run(work.task(piece), [group.position, number])
                done.append(Mapped(piece.without_content(), result))
            return _Pass(done, None)
    return _Pass(done, group)


def _finish(runner: Runner, work: _Work, held: list[_Pass]) -> Iterator[Mapped]:
    """The pieces of these groups in order, with those that the single pass left."""
    unfinished = [outcome.unfinished for outcome in held if outcome.unfinished]
    scans = deque(runner.spread(scan, unfinished, memory=SCAN_MEMORY, in_worker=True))
    left = [scans.popleft()[len(done) :] if group else [] for done, group in held]
    results = runner.compute(work.call, map(work.task, itertools.chain.from_iterable(left)))
    for outcome, rest in zip(held, left, strict=True):
        yield from outcome.done
        for piece in rest:
            yield Mapped(piece, next(results))
