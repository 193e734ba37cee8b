"""Brings records with equal keys together on the workers, in linear time and a bucket's memory.

Each key is written to the work cache once, into the bucket that it belongs to, and read once from there.
"""

from collections.abc import Callable, Iterator
from itertools import groupby
from typing import Any

import numpy as np

from tokloom.curation.survey import ROWS, Survey
from tokloom.runner.runner import Result
from tokloom.runner.tasks import Output, Task
from tokloom.store.arrays import Array
from tokloom.store.tables import numbers

BUCKET_RECORDS = 2**20
RECORD_BYTES = 128  # while a bucket is sorted


def map_buckets(
    survey: Survey, columns: list[str], function: Callable[..., Output], *args: Any
) -> Iterator[Result]:
    """`function(parts, name, *args)` for each bucket, which is the file `name` of all `parts`.

    Each file is uint64 (len(columns) + 1, n): those columns of the survey, and the records' numbers, rising.
    """
    count = len(survey.fates) // BUCKET_RECORDS + 1
    memory = RECORD_BYTES * min(len(survey.fates), BUCKET_RECORDS)
    tasks = []
    for _, run in groupby(survey.pieces, lambda piece: piece.span.start // BUCKET_RECORDS):
        pieces = list(run)
        results, start = [piece.result for piece in pieces], pieces[0].span.start
        key = [[result.key for result in results], start, columns, count]
        tasks.append(Task(key, (results, start, columns, count), memory))
    parts = list(survey.runner.map(partition_keys, tasks))
    keys = [part.key for part in parts]
    buckets = (Task([keys, at, args], (parts, f"{at}.npy", *args), memory) for at in range(count))
    return survey.runner.map(function, buckets)


def partition_keys(results: list[Result], start: int, columns: list[str], count: int) -> Output:
    tables = (result.read(ROWS) for result in results)
    keys = np.hstack([np.array([numbers(rows[name]) for name in columns], np.uint64) for rows in tables])
    return partitioned(np.vstack([keys, np.arange(start, start + keys.shape[1], dtype=np.uint64)]), count)


def partitioned(keys: Array, count: int) -> Output:
    """A file for each bucket, with the columns of uint64 (k, n) whose first row belongs there, in order."""
    bucket = (keys[0] % np.uint64(count)).astype(np.int32)
    ends = np.cumsum(np.bincount(bucket, minlength=count))
    parts = np.hsplit(keys[:, np.argsort(bucket, kind="stable")], ends[:-1])
    return Output(len(bucket), {f"{at}.npy": part for at, part in enumerate(parts)})
