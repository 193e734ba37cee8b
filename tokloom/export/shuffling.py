"""`export.shuffle`: a uniform shuffle of each split's documents, in two passes and one bucket's memory.

Each document gets a random key. The first pass sorts runs of documents by it, and the second merges one
range of keys from all runs. So a bucket reads one stretch of each run, and not a shard for each document.
"""

from collections.abc import Iterator
from functools import partial
from itertools import pairwise

import numpy as np
import pyarrow as pa

from tokloom.export.documents import Documents
from tokloom.runner.workers import Workers
from tokloom.store.arrays import Array, Ragged, offsets_of, scramble
from tokloom.store.store import read_file, write_files
from tokloom.store.tables import numbers, take

BUCKET_TOKENS = 2**24  # in a run, too
DOCUMENT_TOKENS = 64  # what a document's origin and key count as

Loaded = tuple[Ragged, pa.Table, Array]  # ids, origins and keys


def shuffled(workers: Workers, parts: list[Documents], seed: int) -> Iterator[Documents]:
    sizes = list(workers.map(_size, parts))
    for split in dict.fromkeys(part.split for part in parts):
        members = [at for at, part in enumerate(parts) if part.split == split]
        starts, weights = (offsets_of([sizes[at][kind] for at in members]) for kind in range(2))
        runs = np.split(np.arange(len(members)), np.flatnonzero(np.diff(weights[:-1] // BUCKET_TOKENS)) + 1)
        tasks = (([parts[members[at]] for at in run], starts[run[0]], workers.new_folder()) for run in runs)
        folders = list(workers.map(partial(_sort_run, seed), tasks))
        edges = [2**64 * at // len(runs) for at in range(len(runs) + 1)]
        buckets = ((low, high - 1, workers.new_folder()) for low, high in pairwise(edges))
        yield from (Documents(split, folder) for folder in workers.map(partial(_merge, folders), buckets))


def _size(part: Documents) -> tuple[int, int]:
    """Its documents, and their weight."""
    lengths = numbers(part.load_origins()["tokens"])
    return len(lengths), int(lengths.sum()) + DOCUMENT_TOKENS * len(lengths)


def _sort_run(seed: int, task: tuple[list[Documents], int, str]) -> str:
    parts, start, folder = task
    loaded = []
    for part in parts:
        origins = part.load_origins()
        loaded.append((part.load_ids(), origins, scramble(start + np.arange(len(origins)), seed)))
        start += len(origins)
    return _write_sorted(loaded, folder)


def _merge(runs: list[str], bucket: tuple[int, int, str]) -> str:
    """The documents whose keys lie between two, both included."""
    (low, high, folder), loaded = bucket, []
    for run in runs:
        keys, documents = read_file(f"{run}/keys.npy"), Documents("", run)
        rows = np.arange(keys.searchsorted(np.uint64(low)), keys.searchsorted(np.uint64(high), "right"))
        # Copies, so that no run stays mapped.
        loaded.append((documents.load_ids().take(rows), take(documents.load_origins(), rows), keys[rows]))
    return _write_sorted(loaded, folder)


def _write_sorted(loaded: list[Loaded], folder: str) -> str:
    id_parts, tables, keys = zip(*loaded, strict=True)
    ids, joined = Ragged.join(id_parts, id_parts[0].values.dtype), np.concatenate(keys)
    order = np.argsort(joined)
    # In blocks, since `take` needs eight bytes of index for each token.
    blocks = np.array_split(order, len(ids.values) // 2**20 + 1)
    ids = Ragged.join([ids.take(block) for block in blocks], ids.values.dtype)
    origins = take(pa.concat_tables(tables), order)
    write_files(folder, ids.files("ids") | {"origins.arrow": origins, "keys.npy": joined[order]})
    return folder
