"""Origins for the records of pieces, which know only their own lines and not what came before."""

from itertools import groupby

import numpy as np
import pyarrow as pa

from tokloom.store.arrays import Array
from tokloom.store.record import ORIGINS
from tokloom.store.tables import numbers, table


class Numbering:
    """Counts each file's records as the pieces of one source pass in order."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._seen: dict[str, int] = {}

    def indices(self, rows: pa.Table) -> Array:
        """int64 (N,): each row's index in its file."""
        runs = [np.empty(0, np.int64)]
        for file, run in groupby(rows["file"].to_pylist()):
            start = self._seen.get(file, 0)
            self._seen[file] = start + sum(1 for _ in run)
            runs.append(np.arange(start, self._seen[file]))
        return np.concatenate(runs)

    def origins(self, rows: pa.Table, first_line: int, splits: Array, keep: Array | None = None) -> pa.Table:
        """The origins of a piece's rows, or of those at which `keep` is true."""
        chosen = np.arange(len(rows)) if keep is None else np.flatnonzero(keep)
        files, lines = rows["file"].to_pylist(), numbers(rows["line"])[chosen]
        columns = {
            "source": [self._source] * len(chosen),
            "file": [files[at] for at in chosen.tolist()],
            "index": self.indices(rows)[chosen],
            "line": [line + first_line if line >= 0 else None for line in lines.tolist()],
            "split": splits[chosen],
        }
        return table(ORIGINS, columns)
