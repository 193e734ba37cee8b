"""`parquet`: the same tables as `arrow`, with a row group for about each million tokens."""

from collections.abc import Iterator
from typing import Any, BinaryIO

import pyarrow as pa

from tokloom.export.tables import TableFormat


def new_writer(path: str, schema: pa.Schema, compression: str | None) -> Any:
    from pyarrow import parquet

    return parquet.ParquetWriter(path, schema, compression=compression)


def read_batches(file: BinaryIO, columns: list[str] | None) -> Iterator[pa.RecordBatch]:
    from pyarrow import parquet

    yield from parquet.ParquetFile(file).iter_batches(1024, columns=columns, use_threads=False)


FORMAT = TableFormat("parquet", new_writer, read_batches)
