"""`megatron`: Megatron-LM's indexed data set, in which each document is one sequence."""

import struct
from collections.abc import Iterator
from typing import Any

import numpy as np

from tokloom.export.streams import StreamFormat
from tokloom.store.arrays import Array, offsets_of

DTYPE_CODES = {"uint16": 8, "int32": 4}


def index(dtype: np.dtype[Any], lengths: Array) -> Iterator[bytes]:
    """SPLIT.idx: a header, the sequences' lengths, their byte offsets, and where each document starts."""
    count = len(lengths)
    yield b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, DTYPE_CODES[dtype.name], count, count + 1)
    yield lengths.astype("<i4").tobytes()
    yield (offsets_of(lengths)[:-1] * dtype.itemsize).tobytes()
    yield np.arange(count + 1, dtype="<i8").tobytes()


MEGATRON = StreamFormat("megatron", wide_dtype="int32", index=index)
