"""Parquet and Arrow files in small batches, and how much memory it takes to read them.

A reader holds a whole Parquet page or Arrow batch. With images inside, that is often a thousand of them.
"""

import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, BinaryIO

import pyarrow as pa

from tokloom.files import storage
from tokloom.files.streams import BLOCK, blocks, is_compressed, peek, undamaged

SUFFIXES = (".parquet", ".arrow", ".feather")
SMALL_FILE = 16 * 2**20  # its reader fits into what any shard is given
ALL_ROWS = range(sys.maxsize)
PAGE_COPIES = 4.2  # measured: the page as stored and as decompressed, and the dictionary twice


def batches(
    file: BinaryIO, columns: Sequence[str] = (), rows: range = ALL_ROWS
) -> Iterator[tuple[int, pa.RecordBatch]]:
    """Small batches of a Parquet or Arrow file, each after its first row's number.

    They hold `columns`, or all, of the row groups or Arrow batches that have some of `rows`.
    """
    if is_compressed(file):
        with tempfile.TemporaryFile() as plain:
            plain.writelines(blocks(file))
            yield from batches(plain, columns, rows)
        return
    with undamaged(ValueError, OverflowError, MemoryError):
        try:
            read = _parquet if peek(file).startswith(b"PAR1") else _arrow
            for first, batch in read(file, list(columns), rows):
                yield first, batch
                if batch.nbytes > BLOCK:
                    pa.default_memory_pool().release_unused()
        finally:
            # Arrow's allocator would keep the pages, beside those of the next file.
            pa.default_memory_pool().release_unused()


def row_groups(file: BinaryIO) -> list[Any]:
    """The metadata of each row group, if the file is Parquet and not compressed."""
    import pyarrow.parquet as pq

    if not peek(file).startswith(b"PAR1"):
        return []
    with undamaged(ValueError):
        metadata = pq.read_metadata(file)
    return list(map(metadata.row_group, range(metadata.num_row_groups)))


def _parquet(file: BinaryIO, columns: list[str], rows: range) -> Iterator[tuple[int, pa.RecordBatch]]:
    import pyarrow.parquet as pq

    reader = pq.ParquetFile(file, buffer_size=BLOCK, pre_buffer=False, page_checksum_verification=True)
    stop = 0
    for number in range(reader.num_row_groups):
        group = reader.metadata.row_group(number)
        first, stop = stop, stop + group.num_rows
        if stop > rows.start and first < rows.stop:
            size = _batch_rows(group.num_rows, group.total_byte_size)
            for batch in reader.iter_batches(size, [number], columns or None, use_threads=False):
                yield first, batch
                first += len(batch)
            if first != stop:
                raise EOFError(f"row group {number} lacks rows")


def _arrow(file: BinaryIO, columns: list[str], rows: range) -> Iterator[tuple[int, pa.RecordBatch]]:
    options = pa.ipc.IpcReadOptions(use_threads=False)
    if peek(file).startswith(b"ARROW1"):
        reader = pa.ipc.open_file(file, options=options)
        whole = map(reader.get_batch, range(reader.num_record_batches))
    else:
        # Arrow's reader is content with a stream that stops between two batches.
        file.seek(-8, os.SEEK_END)
        if file.read(8) != b"\xff\xff\xff\xff\x00\x00\x00\x00":
            raise EOFError("no end-of-stream mark")
        file.seek(0)
        whole = pa.ipc.open_stream(file, options=options)
    first = 0
    for batch in whole:
        if first + len(batch) > rows.start:
            batch.validate(full=True)
            batch = batch.select(columns or batch.schema.names)
            size = _batch_rows(len(batch), batch.get_total_buffer_size())
            for start in range(0, len(batch), size):
                yield first + start, batch.slice(start, size)
        first += len(batch)


def _batch_rows(rows: int, size: int) -> int:
    return max(1, min(256, 4 * BLOCK * rows // max(size, 1)))


def reader_memory(path: str) -> int:
    """The most bytes that `batches` holds for this file, from its metadata; 0 if that is little."""
    if not path.lower().endswith(SUFFIXES) or (storage.size(path) or 0) < SMALL_FILE:
        return 0
    # A damaged file gets its message when it is read.
    with suppress(OSError, ValueError, IndexError, pa.ArrowException), storage.open_file(path) as file:
        if groups := row_groups(file):
            largest = max(groups, key=lambda group: group.total_byte_size)
            pages = sum(_page_size(file, largest.column(at)) for at in range(largest.num_columns))
            return int(PAGE_COPIES * pages)
        if not storage.is_url(path):
            return 2 * _largest_batch(path)
    return 0


def _page_size(file: BinaryIO, chunk: Any) -> int:
    """The larger of a column chunk's dictionary and first data page. Only their own headers tell it."""
    if chunk.total_uncompressed_size < BLOCK:
        return int(chunk.total_uncompressed_size)
    sizes = [0]
    for offset in filter(None, (chunk.dictionary_page_offset, chunk.data_page_offset)):
        file.seek(offset)
        # Thrift's compact protocol: a field's tag and the page's type, then a tag and its size as a varint.
        digits = file.read(8)[3:]
        count = next((at + 1 for at, byte in enumerate(digits) if byte < 0x80), 0)
        sizes.append(sum((byte & 0x7F) << 7 * at for at, byte in enumerate(digits[:count])) // 2)
    return int(min(max(sizes), chunk.total_uncompressed_size))


def _largest_batch(path: str) -> int:
    """The messages are mapped, so their bodies are not read."""
    with pa.memory_map(path) as file:
        file.seek(8 if file.read(6) == b"ARROW1" else 0)
        messages = pa.ipc.MessageReader.open_stream(file)
        return max((message.body.size for message in messages if message.body), default=0)
