"""`export.shuffle`: a uniform shuffle of each split's documents, in two passes and one bucket's memory.

Each document gets a random key. The first pass sorts runs of documents by it, and the second merges one
range of keys from all runs. So a bucket reads one stretch of each run, and not a shard for each document.
"""

from collections import deque
from collections.abc import Iterator
from functools import partial
from itertools import pairwise

import numpy as np
import pyarrow as pa

from tokloom.export.documents import Documents
from tokloom.files import storage
from tokloom.runner.runner import Runner
from tokloom.store.arrays import Array, Ragged, offsets_of, scramble
from tokloom.store.store import read_file
from tokloom.store.tables import take
from tokloom.store.writer import file_blocks

BUCKET_TOKENS = 2**24  # in a run, too
SORTING_MEMORY = 12 * BUCKET_TOKENS
DOCUMENT_TOKENS = 64  # what a document's origin and key count as

Loaded = tuple[Ragged, pa.Table, Array]  # ids, origins and keys


def shuffled(runner: Runner, parts: list[Documents], seed: int, scratch: str) -> Iterator[Documents]:
    """`parts` are those of one split. The sorted runs are kept in `scratch`."""
    starts = offsets_of([len(part.rows) for part in parts])
    weights = offsets_of([part.tokens + DOCUMENT_TOKENS * len(part.rows) for part in parts])
    runs = np.split(np.arange(len(parts)), np.flatnonzero(np.diff(weights[:-1] // BUCKET_TOKENS)) + 1)
    folders = [f"{scratch}/{parts[0].split}-{number}" for number in range(len(runs))]
    tasks = (
        ([parts[at] for at in run], starts[run[0]], folder) for run, folder in zip(runs, folders, strict=True)
    )
    deque(runner.map(partial(_sort_run, seed), tasks, memory=SORTING_MEMORY), maxlen=0)
    for low, high in pairwise(2**64 * at // len(runs) for at in range(len(runs) + 1)):
        yield Documents(parts[0].split, partial(_merge, folders), np.array([low, high - 1], np.uint64), 0)


def _sort_run(seed: int, task: tuple[list[Documents], int, str]) -> None:
    parts, start, folder = task
    loaded = []
    for part in parts:
        loaded.append((*part.load(), scramble(start + np.arange(len(part.rows)), seed)))
        start += len(part.rows)
    ids, origins, keys = _sorted(loaded)
    for name, content in (ids.files("ids") | {"origins.arrow": origins, "keys.npy": keys}).items():
        storage.write_bytes(f"{folder}/{name}", *file_blocks(content))


def _merge(runs: list[str], bounds: Array) -> tuple[Ragged, pa.Table]:
    """The documents whose keys lie between two, both included."""
    loaded = []
    for run in runs:
        keys, origins = read_file(f"{run}/keys.npy"), read_file(f"{run}/origins.arrow")
        ids = Ragged(read_file(f"{run}/ids.npy"), read_file(f"{run}/ids_offsets.npy"))
        rows = np.arange(keys.searchsorted(bounds[0]), keys.searchsorted(bounds[1], "right"))
        loaded.append(
            (ids.take(rows), take(origins, rows), keys[rows])
        )  # copies, so that no run stays mapped
    return _sorted(loaded)[:2]


def _sorted(loaded: list[Loaded]) -> Loaded:
    id_parts, tables, keys = zip(*loaded, strict=True)
    ids, joined = Ragged.join(id_parts, id_parts[0].values.dtype), np.concatenate(keys)
    order = np.argsort(joined)
    # In blocks, since `take` needs eight bytes of index for each token.
    blocks = np.array_split(order, len(ids.values) // 2**20 + 1)
    ids = Ragged.join([ids.take(block) for block in blocks], ids.values.dtype)
    return ids, take(pa.concat_tables(tables), order), joined[order]
