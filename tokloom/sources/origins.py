"""Gives origins to the records of pieces. A piece knows only its own lines, and not what came before it."""

from collections import Counter
from itertools import accumulate

import numpy as np
import pyarrow as pa

from tokloom.store.arrays import Array
from tokloom.store.record import ORIGINS
from tokloom.store.tables import numbers, table


class Numbering:
    """Counts each file's records as the pieces of one source pass in order."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._file, self._count = "", 0  # the latest file, and its records so far

    def indices(self, rows: pa.Table) -> Array:
        """int64 (N,): each row's index in its file."""
        return self._indices(*_runs(rows["file"]))

    def origins(self, rows: pa.Table, first_line: int, splits: Array, keep: Array | None = None) -> pa.Table:
        """The origins of a piece's rows, or of those at which `keep` is true."""
        chosen = np.arange(len(rows)) if keep is None else np.flatnonzero(keep)
        files, edges = _runs(rows["file"])
        lines = numbers(rows["line"])[chosen]
        numbered = pa.py_buffer(np.packbits(lines >= 0, bitorder="little")) if (lines < 0).any() else None
        lines = np.where(lines >= 0, lines + first_line, 0)
        columns = {
            "source": repeated([self._source], [len(chosen)]),
            "file": repeated(files, np.diff(np.searchsorted(chosen, edges)).tolist()),
            "index": self._indices(files, edges)[chosen],
            "line": pa.Array.from_buffers(pa.int64(), len(chosen), [numbered, pa.py_buffer(lines)]),
            "split": splits[chosen],
        }
        return table(ORIGINS, columns)

    def _indices(self, files: list[str], edges: list[int]) -> Array:
        indices = np.arange(edges[-1]) - np.repeat(np.array(edges[:-1], np.int64), np.diff(edges))
        if files:
            indices[: edges[1]] += self._count if files[0] == self._file else 0
            self._file, self._count = files[-1], int(indices[-1]) + 1
        return indices


def _runs(column: pa.ChunkedArray) -> tuple[list[str], list[int]]:
    """The files in a column, and the edges of their rows. A file's rows follow each other."""
    if len(column) and column[0] == column[-1]:
        return [column[0].as_py()], [0, len(column)]
    counts = Counter(column.to_pylist())
    return list(counts), list(accumulate(counts.values(), initial=0))


def repeated(names: list[str], counts: list[int]) -> pa.Array:
    """A string column with each name so many times. `pa.repeat` would import pandas."""
    encoded = [name.encode(errors="backslashreplace") for name in names]
    offsets = np.zeros(sum(counts) + 1, np.int32)
    np.cumsum(np.repeat(np.array(list(map(len, encoded)), np.int32), counts), out=offsets[1:])
    text = b"".join(name * count for name, count in zip(encoded, counts, strict=True))
    return pa.StringArray.from_buffers(sum(counts), pa.py_buffer(offsets), pa.py_buffer(text))
