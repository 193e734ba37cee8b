"""The hash of a record's text, by which it is de-duplicated, sampled and split wherever it stands."""

import numpy as np
import pyarrow as pa
from xxhash import xxh3_128_digest

from tokloom.store.arrays import Array
from tokloom.store.record import Kind
from tokloom.store.tables import numbers, utf8


def text_hashes(rows: pa.Table) -> Array:
    """uint64 (N, 2): 128 bits of each record's kind and text."""
    digests = map(xxh3_128_digest, utf8(rows["text"]), numbers(rows["kind"]).tolist())
    return np.frombuffer(b"".join(digests), "<u8").reshape(-1, 2)


def hash_texts(texts: list[str]) -> Array:
    """uint64 (N,): the first column of `text_hashes`, for documents."""
    digests = (xxh3_128_digest(text.encode(), Kind.DOCUMENT)[:8] for text in texts)
    return np.frombuffer(b"".join(digests), "<u8")
