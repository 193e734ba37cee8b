"""`parquet`: the same tables as `arrow`, with a row group for about each million tokens."""

from collections.abc import Iterator
from typing import Any, BinaryIO

import pyarrow as pa

from tokloom.export.tables import TableFormat
from tokloom.store.writer import HashedFile


def new_writer(file: HashedFile, schema: pa.Schema, compression: str | None) -> Any:
    from pyarrow import parquet

    return parquet.ParquetWriter(file, schema, compression=compression)


def read_batches(file: BinaryIO, columns: list[str] | None) -> Iterator[pa.RecordBatch]:
    from pyarrow import parquet

    opened = parquet.ParquetFile(file)
    # One row group at a time, since a row with images can hold many megabytes.
    for group in range(opened.num_row_groups):
        yield from opened.iter_batches(1024, [group], columns, use_threads=False)


PARQUET_EXPORT = TableFormat("parquet", new_writer, read_batches)
