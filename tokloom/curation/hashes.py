"""The hash of a record's text, by which it is de-duplicated, sampled and split wherever it stands."""

import numpy as np
import pyarrow as pa
from xxhash import xxh3_128_digest

from tokloom.store.arrays import Array
from tokloom.store.record import Kind
from tokloom.store.tables import numbers, utf8

LONGEST_BLANK = 64  # bytes; a longer text is not searched for a letter


def text_hashes(rows: pa.Table) -> Array:
    """uint64 (N, 2): 128 bits of each record's kind and text."""
    digests = map(xxh3_128_digest, utf8(rows["text"]), numbers(rows["kind"]).tolist())
    return np.frombuffer(b"".join(digests), "<u8").reshape(-1, 2)


def is_document_with_text(rows: pa.Table) -> Array:
    """bool (N,). A blank document says nothing, so it is no copy of another and is never held out."""
    filled = (len(text) > LONGEST_BLANK or bool(str(text, "utf-8").strip()) for text in utf8(rows["text"]))
    wanted: Array = np.fromiter(filled, bool, len(rows)) & (numbers(rows["kind"]) == Kind.DOCUMENT)
    return wanted


def document_keys(texts: list[str]) -> Array:
    """uint64 (N,): the first column of `text_hashes` where `is_document_with_text`, and else 0."""
    digests = (
        xxh3_128_digest(content, Kind.DOCUMENT)[:8]
        if len(content) > LONGEST_BLANK or text.strip()
        else bytes(8)
        for text, content in zip(texts, map(str.encode, texts), strict=True)
    )
    return np.frombuffer(b"".join(digests), "<u8")
