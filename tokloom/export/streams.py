"""Whole documents end to end: the files of nanoGPT, llm.c and Megatron."""

import struct
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pyarrow as pa

from tokloom.store.arrays import Array, Ragged, id_dtype
from tokloom.store.record import ORIGINS
from tokloom.store.tables import table

STREAM_FORMATS = ("bin", "llmc", "megatron")
# One row for each document of a split's files, which leads from any position back to its record.
INDEX = pa.schema([*list(ORIGINS)[:4], ("tokens", pa.int64())])
INDEX_ROWS = 4096
LLMC_HEADER = 256  # int32s
LLMC_TOKENS = 2**31 - 1  # its header counts them in an int32
LLMC_MAGIC = {"uint16": (20240520, 1), "uint32": (20240801, 7)}
MEGATRON_CODES = {"uint16": 8, "int32": 4}


def stream_dtype(form: str, vocab_size: int) -> np.dtype[np.integer]:
    dtype = id_dtype(vocab_size)
    return np.dtype(np.int32) if form == "megatron" and dtype != np.uint16 else dtype


class StreamWriter:
    """One split's SPLIT.bin, its SPLIT.origins and, for Megatron, its SPLIT.idx, in constant memory."""

    def __init__(self, folder: Path, split: str, form: str, vocab_size: int) -> None:
        self._folder, self._split, self._form = folder, split, form
        self._dtype = stream_dtype(form, vocab_size)
        self._names = [f"{split}.origins"]
        self._index = pa.ipc.new_stream(pa.OSFile(str(folder / self._names[0]), "wb"), INDEX)
        self._waiting: dict[str, list[object]] = {name: [] for name in INDEX.names}
        self._lengths = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._documents = self._tokens = 0
        self._file = self._open(f"{split}.bin")

    def _open(self, name: str) -> BinaryIO:
        self._names.append(name)
        file = open(self._folder / name, "wb")  # noqa: SIM115
        file.seek(4 * LLMC_HEADER if self._form == "llmc" else 0)
        return file

    def add(self, documents: Ragged, origins: pa.Table) -> None:
        values = documents.values.astype(self._dtype, copy=False)
        while self._form == "llmc" and self._tokens + len(values) > LLMC_TOKENS:
            # llm.c reads a pattern of files one after another.
            room = LLMC_TOKENS - self._tokens
            self._write(values[:room])
            self._finish_file()
            self._file, values = self._open(f"{self._split}_{len(self._names) - 1:06d}.bin"), values[room:]
        self._write(values)
        self._documents += len(origins)
        self._lengths.write(documents.lengths.astype("<i4").data)
        for name, column in self._waiting.items():
            column += documents.lengths.tolist() if name == "tokens" else origins[name].to_pylist()
        self._flush_index(INDEX_ROWS)

    def _write(self, values: Array) -> None:
        self._file.write(values.data)
        self._tokens += len(values)

    def _flush_index(self, at_least: int) -> None:
        """In batches of a fixed size, so that the bytes do not depend on how the documents arrived."""
        while len(self._waiting["tokens"]) >= at_least:
            self._index.write_table(
                table(INDEX, {name: rows[:INDEX_ROWS] for name, rows in self._waiting.items()})
            )
            self._waiting = {name: rows[INDEX_ROWS:] for name, rows in self._waiting.items()}

    def _finish_file(self) -> None:
        if self._form == "llmc":
            header = np.zeros(LLMC_HEADER, "<i4")
            header[:3] = *LLMC_MAGIC[self._dtype.name], self._tokens
            self._file.seek(0)
            self._file.write(header.data)
        self._file.close()
        self._tokens = 0

    def close(self) -> list[str]:
        """Returns the names of the files."""
        self._finish_file()
        self._flush_index(1)
        self._index.close()
        if self._form == "megatron":
            self._names.append(f"{self._split}.idx")
            with open(self._folder / self._names[-1], "wb") as file:
                file.writelines(self._megatron_index())
        self._lengths.close()
        return self._names

    def _megatron_index(self) -> Iterator[bytes]:
        """Each document is one sequence: their lengths, their byte offsets, and 0 to N."""
        count, step = self._documents, 2**20
        yield b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, MEGATRON_CODES[self._dtype.name], count, count + 1)
        self._lengths.seek(0)
        yield from iter(lambda: self._lengths.read(4 * step), b"")
        self._lengths.seek(0)
        position = 0
        for block in iter(lambda: self._lengths.read(4 * step), b""):
            sizes = np.frombuffer(block, "<i4").astype("<i8") * self._dtype.itemsize
            yield (position + np.cumsum(sizes) - sizes).tobytes()
            position += int(sizes.sum())
        for start in range(0, count + 1, step):
            yield np.arange(start, min(start + step, count + 1), dtype="<i8").tobytes()
