"""Runs a function on each shard of a source, while the workers do all the reading.

A worker gets a group of files, and cuts them into shards in one pass. It leaves a file that is too large for
one worker, and stops at a record that is too long for its share of the memory. Such files are scanned for their
shards, and those are then spread over all workers.
"""

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import NamedTuple, TypeVar

from tokloom.files.streams import forget_cursors
from tokloom.runner.boundaries import SHARD_BYTES, shard_weight
from tokloom.runner.memory import text_memory
from tokloom.runner.runner import Runner
from tokloom.sources.chunks import OverBudget
from tokloom.sources.options import MAX_RECORD
from tokloom.sources.shards import FileGroup, SourceShard, cut_group, scan
from tokloom.sources.source import Source, groups

T = TypeVar("T")
SCAN_MEMORY = 3 * MAX_RECORD  # the longest record, its blocks and a copy
MAX_SHARE = 256 * 2**20  # bytes on disk; progress shows only when a worker has finished its group


class _Limits(NamedTuple):
    budget: int  # the bytes of text that a shard may have in the single pass
    source_size: int
    workers: int

    def is_too_large(self, group: FileGroup) -> bool:
        """Whether its shards had better be spread. Every worker would read all of a sequential file."""
        size = group.entries[0].size
        if group.entries[0].is_sequential:
            return size > max(self.source_size * 0.3, SHARD_BYTES)
        return size > max(min(self.source_size / self.workers / 2, MAX_SHARE), 2 * SHARD_BYTES)


def read_shards(
    runner: Runner,
    source: Source,
    function: Callable[[SourceShard], T],
    memory: Callable[[int], int] = text_memory,
    max_files: int | None = None,
) -> Iterator[T]:
    """In order. `memory` gives what a worker needs for a shard of so many bytes."""
    limits = _Limits(3 * shard_weight(SHARD_BYTES, source.size) + SHARD_BYTES, source.size, runner.slots)
    waiting, reader = deque(groups(source, max_files)), source.reader_memory
    held: list[tuple[list[T], FileGroup | None]] = []  # from the first unfinished group on

    def until_held() -> Iterator[FileGroup]:
        while waiting and not held:
            yield waiting.popleft()

    while waiting:
        single_pass, is_small = partial(_single_pass, function, limits), source.size <= SHARD_BYTES
        here = None if is_small else False
        for done, group in runner.map(
            single_pass, until_held(), memory=reader + memory(limits.budget), here=here
        ):
            if held or group:
                held.append((done, group))
            else:
                yield from done
        unfinished = [group for _, group in held if group]
        scans = deque(runner.map(scan, unfinished, memory=reader + SCAN_MEMORY, here=False))
        left = [scans.popleft()[len(done) :] if group else [] for done, group in held]
        shards = list(itertools.chain.from_iterable(left))
        needed = reader + memory(max((shard.size for shard in shards), default=0))
        if shards and (oversized := max(shards, key=lambda shard: shard.size).oversized):
            runner.check_fits(needed, oversized)
        results = runner.map(function, shards, memory=needed)
        for (done, _), rest in zip(held, left, strict=True):
            yield from itertools.chain(done, itertools.islice(results, len(rest)))
        held.clear()
    forget_cursors()


def _single_pass(
    function: Callable[[SourceShard], T], limits: _Limits, group: FileGroup
) -> tuple[list[T], FileGroup | None]:
    """The results so far, and the group if it is unfinished."""
    done = []
    if not limits.is_too_large(group):
        forget_cursors()
        with suppress(OverBudget):
            for shard in cut_group(group, limits.budget):
                done.append(function(shard))
            return done, None
    return done, group
