"""`arrow`: tables in Arrow's stream format, which is the one that `datasets` reads."""

from collections.abc import Iterator
from typing import Any, BinaryIO

import pyarrow as pa

from tokloom.export.tables import TableFormat
from tokloom.store.writer import HashedFile


def new_writer(file: HashedFile, schema: pa.Schema, compression: str | None) -> Any:
    options = pa.ipc.IpcWriteOptions(compression=compression, use_threads=False)
    return pa.ipc.new_stream(file, schema, options=options)


def read_batches(file: BinaryIO, columns: list[str] | None) -> Iterator[pa.RecordBatch]:
    for batch in pa.ipc.open_stream(file):
        # Copied, since a column would keep its whole batch in memory.
        yield batch.select(columns).copy_to(pa.default_cpu_memory_manager()) if columns else batch


ARROW_EXPORT = TableFormat("arrow", new_writer, read_batches)
