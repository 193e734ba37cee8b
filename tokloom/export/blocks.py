"""Writes .bin files on many workers at once: each fills some blocks in place, and hashes them as it does."""

import bisect
import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import accumulate, chain
from typing import Any, NamedTuple

import numpy as np

from tokloom.core.errors import TokloomError
from tokloom.export.documents import Documents
from tokloom.files.parts import create_part, join_parts
from tokloom.store import manifest
from tokloom.store.arrays import Array
from tokloom.store.writer import StoreWriter

Spread = Callable[..., Iterator[Any]]  # `Runner.map`, with its options
AT_A_TIME = 2**18  # ids, which are then still in the processor's cache when they are written


class _Block(NamedTuple):
    name: str
    length: int  # of its file, in bytes
    offset: int
    header: bytes
    tokens: int


class _Stretch(NamedTuple):
    """Consecutive blocks, and the documents that fill them, of which the first `skip` ids come before."""

    blocks: list[_Block]
    parts: list[tuple[Documents, int]]  # each with its number of ids
    skip: int


def write_bins(
    files: Mapping[str, tuple[bytes, int]],
    parts: list[Documents],
    sizes: list[int],
    dtype: np.dtype[Any],
    spread: Spread,
    writer: StoreWriter,
) -> None:
    """`files` has each one's header and number of ids. They hold `parts`, of these `sizes`, end to end."""
    size, digests = manifest.HASH_BLOCK, defaultdict[str, list[bytes]](list)
    blocks = [block for name in files for block in _blocks(name, *files[name], dtype.itemsize, size)]
    stretches = _stretches(blocks, parts, sizes, size // dtype.itemsize // 4)
    written = chain.from_iterable(spread(partial(_write, writer.folder, dtype), stretches))
    for block, digest in zip(blocks, written, strict=True):
        digests[block.name].append(digest)
    for name, length in {block.name: block.length for block in blocks}.items():
        join_parts(f"{writer.folder}/{name}", range(0, length, size) or [0])
        if length > size:
            writer.files[name] = manifest.File(manifest.hash_of_blocks(digests[name]), length, block=size)
        else:
            writer.files[name] = manifest.File(digests[name][0].hex(), length)


def _blocks(name: str, header: bytes, tokens: int, itemsize: int, size: int) -> Iterator[_Block]:
    length = len(header) + tokens * itemsize
    for offset in range(0, max(length, 1), size):
        own = b"" if offset else header
        yield _Block(name, length, offset, own, (min(size, length - offset) - len(own)) // itemsize)


def _stretches(
    blocks: list[_Block], parts: list[Documents], sizes: list[int], least: int
) -> Iterator[_Stretch]:
    """Each of at least so many ids, since a part is loaded for every stretch that it reaches into."""
    edges, held, start, stop = list(accumulate(sizes, initial=0)), list[_Block](), 0, 0
    for block in blocks:
        held.append(block)
        stop += block.tokens
        if stop - start >= least or block is blocks[-1]:
            first = bisect.bisect_right(edges, start) - 1
            own = range(first, bisect.bisect_left(edges, stop))
            yield _Stretch(held, [(parts[at], sizes[at]) for at in own], start - edges[first])
            held, start = [], stop


def _write(folder: str, dtype: np.dtype[Any], stretch: _Stretch) -> list[bytes]:
    """Gives each block's SHA-256."""
    coming = (_ids(*part) for part in stretch.parts)
    waiting: Array = next(coming, np.empty(0, dtype))[stretch.skip :]
    digests = []
    for name, length, offset, header, room in stretch.blocks:
        digest = hashlib.sha256(header)
        with create_part(f"{folder}/{name}", offset, length) as file:
            file.write(header)
            while room:
                waiting = waiting if len(waiting) else next(coming)
                ids = waiting[: min(room, AT_A_TIME)].astype(dtype, copy=False)
                digest.update(data := ids.view(np.uint8).data)
                file.write(data)
                room, waiting = room - len(ids), waiting[len(ids) :]
        digests.append(digest.digest())
    return digests


def _ids(part: Documents, size: int) -> Array:
    if len(ids := part.ids().values) != size:
        raise TokloomError(f"{part.split}: its documents changed while they were written; run it again")
    return ids
