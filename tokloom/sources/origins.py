"""Gives origins to the records of pieces. A piece knows only its own lines, and not what came before it."""

from collections import Counter
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tokloom.store.arrays import Array
from tokloom.store.record import ORIGINS
from tokloom.store.tables import numbers, table

Ending = tuple[str, int] | None


class Numbering(NamedTuple):
    """Where a piece of a source starts: the file of the record before it, and that file's records so far."""

    source: str
    file: str = ""
    records: int = 0

    def after(self, ending: Ending) -> "Numbering":
        """The next piece's, from the `ending_of` this one's rows."""
        if ending is None:
            return self
        file, records = ending
        return Numbering(self.source, file, records + (self.records if file == self.file else 0))

    def indices(self, rows: pa.Table) -> Array:
        """int64 (N,): each row's index in its file."""
        return self._indices(*_runs(rows["file"]))

    def origins(self, rows: pa.Table, first_line: int, splits: Array, chosen: Array) -> pa.Table:
        """The origins of these rows of a piece, which are ascending."""
        files, edges = _runs(rows["file"])
        lines = numbers(rows["line"])[chosen]
        numbered = pa.py_buffer(np.packbits(lines >= 0, bitorder="little")) if (lines < 0).any() else None
        lines = np.where(lines >= 0, lines + first_line, 0)
        columns = {
            "source": repeated([self.source], [len(chosen)]),
            "file": repeated(files, np.diff(np.searchsorted(chosen, edges)).tolist()),
            "index": self._indices(files, edges)[chosen],
            "line": pa.Array.from_buffers(pa.int64(), len(chosen), [numbered, pa.py_buffer(lines)]),
            "split": splits[chosen],
        }
        return table(ORIGINS, columns)

    def _indices(self, files: list[str], edges: list[int]) -> Array:
        indices = np.arange(edges[-1]) - np.repeat(np.array(edges[:-1], np.int64), np.diff(edges))
        if files and files[0] == self.file:
            indices[: edges[1]] += self.records
        return indices


def ending_of(rows: pa.Table) -> Ending:
    """A piece's last file and its records in the piece, for a shard's summary."""
    files, edges = _runs(rows["file"])
    return (files[-1], edges[-1] - edges[-2]) if files else None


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
