"""`llmc`, which llm.c reads: a header of 256 int32 (magic number, version, tokens), and then the ids."""

from typing import Any

import numpy as np

from tokloom.export.streams import StreamFormat

MAGIC = {"uint16": (20240520, 1), "uint32": (20240801, 7)}


def header(dtype: np.dtype[Any], tokens: int) -> bytes:
    return np.array([*MAGIC[dtype.name], tokens, *[0] * 253], "<i4").tobytes()


LLMC = StreamFormat("llmc", header=header, max_tokens=2**31 - 1)
