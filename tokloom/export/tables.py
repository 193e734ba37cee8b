"""Rows of tokens as Arrow or Parquet files that `datasets` opens."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from tokloom.core.settings import Compression
from tokloom.dataset.rows import Row
from tokloom.store.arrays import Ragged, ranges
from tokloom.store.record import ORIGINS, Origin
from tokloom.store.tables import table

IDS = pa.list_(pa.int32())
# A document, or one `part` of a long one.
DOCUMENTS = pa.schema([("input_ids", IDS), ("length", pa.int32()), ("part", pa.int32()), *list(ORIGINS)[:4]])
# A packed row. `seq_lengths` are its examples' lengths, and the last four columns their origins.
PACKED = pa.schema(
    [
        *((name, IDS) for name in ("input_ids", "labels", "position_ids", "seq_lengths")),
        ("images", pa.list_(pa.string())),
        *((field.name, pa.list_(field.type)) for field in list(ORIGINS)[:4]),
    ]
)
BATCH_TOKENS = 2**20


class TableWriter:
    """One split's SPLIT-00000.FORMAT and so on. The bytes do not depend on how the rows arrive."""

    def __init__(
        self,
        folder: Path,
        split: str,
        form: str,
        schema: pa.Schema,
        compression: Compression,
        chunk_size: int,
    ) -> None:
        self._folder, self._split, self._form, self._schema = folder, split, form, schema
        self._compression, self._chunk_size = compression, chunk_size
        self._names: list[str] = []
        self._file: Any = None
        self._sink: Any = None
        self._rows: list[tuple[Any, ...]] = []
        self._tokens = self._units = 0

    def add_documents(self, documents: Ragged, origins: pa.Table, max_len: int) -> None:
        where = zip(*(origins[name].to_pylist() for name in Origin._fields), strict=True)
        for index, origin in enumerate(where):
            ids = documents.entry(index)
            parts = [ids[start : start + max_len] for start in range(0, max(len(ids), 1), max_len)]
            self._add((part, len(part), number, *origin) for number, part in enumerate(parts))

    def add_row(self, row: Row) -> None:
        lengths = np.array(row.lengths)
        positions = ranges(np.zeros_like(lengths), lengths)
        origins = map(list, zip(*(piece.origin for piece in row.pieces), strict=True))
        self._add(
            [(row.input_ids, row.labels, positions, lengths, [image.hash for image in row.images], *origins)]
        )

    def _add(self, rows: Iterable[tuple[Any, ...]]) -> None:
        """Rows that count as one towards a file's size, and stay in one file."""
        for row in rows:
            self._rows.append(row)
            self._tokens += len(row[0]) + 16
            if self._tokens >= BATCH_TOKENS:
                self._flush()
        self._units += 1
        if self._units == self._chunk_size:
            self.close()

    def _flush(self) -> None:
        if not self._rows:
            return
        if self._file is None:
            self._open()
        columns: dict[str, Any] = dict(
            zip(self._schema.names, map(list, zip(*self._rows, strict=True)), strict=True)
        )
        for name, kind in zip(self._schema.names, self._schema.types, strict=True):
            if kind == IDS:
                columns[name] = _id_lists(Ragged.of(columns[name], np.int32))
        self._file.write_table(table(self._schema, columns))
        self._rows, self._tokens = [], 0

    def _open(self) -> None:
        self._names.append(f"{self._split}-{len(self._names):05d}.{self._form}")
        self._sink = pa.OSFile(str(self._folder / self._names[-1]), "wb")
        codec = None if self._compression == "none" else self._compression
        if self._form == "parquet":
            from pyarrow import parquet

            self._file = parquet.ParquetWriter(self._sink, self._schema, compression=codec)
        else:
            # `datasets` reads Arrow's stream format, not its file format.
            options = pa.ipc.IpcWriteOptions(compression=codec, use_threads=False)
            self._file = pa.ipc.new_stream(self._sink, self._schema, options=options)

    def close(self) -> list[str]:
        """Ends the open file. Returns the names of all files so far."""
        self._flush()
        if self._file is not None:
            self._file.close()
            self._sink.close()
        self._file, self._units = None, 0
        return self._names


def _id_lists(rows: Ragged) -> pa.Array:
    values = pa.Array.from_buffers(pa.int32(), len(rows.values), [None, pa.py_buffer(rows.values)])
    offsets = pa.py_buffer(rows.offsets.astype(np.int32))
    return pa.Array.from_buffers(IDS, len(rows.offsets) - 1, [None, offsets], children=[values])
