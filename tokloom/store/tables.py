"""Arrow tables to and from plain values, through their buffers.

pyarrow's own conversions (`pa.array`, `pa.table`, `pa.scalar`, `to_numpy`) import pandas wherever it is
installed. With pyarrow 27 that measured 0.3 to 0.5 s of CPU and 50 MB in every stage and worker. DLPack
avoids the import, but takes no nulls, strings or lists.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, pairwise
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from tokloom.store.arrays import Array, offsets_of

INT64 = pa.int64()


def table(schema: pa.Schema, columns: Mapping[str, Any]) -> pa.Table:
    """A table from a list, an array or an Arrow column for each field.

    Fields are booleans, numbers, strings (given as `str` or as UTF-8 bytes) or lists of those. None is null.
    """
    return pa.Table.from_arrays([column(columns[field.name], field.type) for field in schema], schema=schema)


def numbers(values: pa.Array | pa.ChunkedArray, null: int = -1) -> Array:
    """(N,) in the column's own dtype, and not to be written to. Nulls become `null`."""
    dtype = _dtype(values.type)
    parts = []
    for chunk in values.chunks if isinstance(values, pa.ChunkedArray) else [values]:
        if len(chunk):
            valid, data = chunk.buffers()
            span = slice(chunk.offset, chunk.offset + len(chunk))
            part = np.frombuffer(data, dtype, span.stop)[span]
            if chunk.null_count:
                present = np.unpackbits(np.frombuffer(valid, np.uint8), bitorder="little")[span]
                part = np.where(present, part, dtype.type(null))
            parts.append(part)
    return parts[0] if len(parts) == 1 else np.concatenate([np.empty(0, dtype), *parts])


def utf8(texts: pa.ChunkedArray) -> Iterator[memoryview]:
    """The bytes of each value of a large_string column, neither decoded nor copied."""
    for chunk in filter(len, texts.chunks):
        _, offsets, data = chunk.buffers()
        edges = np.frombuffer(offsets, np.int64, len(chunk) + 1, 8 * chunk.offset)
        text = memoryview(data or b"")
        yield from (text[start:stop] for start, stop in pairwise(edges.tolist()))


def _dtype(kind: pa.DataType) -> np.dtype[Any]:
    letter = "f" if pa.types.is_floating(kind) else "u" if pa.types.is_unsigned_integer(kind) else "i"
    return np.dtype(f"{letter}{kind.bit_width // 8}")


def column(values: Any, kind: pa.DataType = INT64) -> pa.Array | pa.ChunkedArray:
    """One column of such a table."""
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    nested = pa.types.is_list(kind) or pa.types.is_large_list(kind)
    numeric = pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)
    valid = children = None
    if not isinstance(values, np.ndarray) and None in values:
        if values.count(None) == len(values):
            return pa.nulls(len(values), kind)
        valid = pa.py_buffer(np.packbits([value is not None for value in values], bitorder="little"))
        values = [(0 if numeric else b"") if value is None else value for value in values]
    buffers: list[Array | bytes]
    if pa.types.is_boolean(kind):
        buffers = [np.packbits(np.array(values, bool), bitorder="little")]
    elif numeric:
        buffers = [np.ascontiguousarray(values, _dtype(kind))]
    elif nested:
        buffers = [_offsets(values, kind)]
        children = [column(list(chain.from_iterable(values)), kind.value_type)]
    else:
        # A file name that is not UTF-8 holds surrogates, which Arrow cannot.
        values = [
            text.encode(errors="backslashreplace") if isinstance(text, str) else text for text in values
        ]
        buffers = [_offsets(values, kind), b"".join(values)]
    return pa.Array.from_buffers(kind, len(values), [valid, *map(pa.py_buffer, buffers)], children=children)


def _offsets(values: Sequence[Any], kind: pa.DataType) -> Array:
    offsets = offsets_of(list(map(len, values)))
    if str(kind).startswith("large_"):
        return offsets
    if offsets[-1] >= 2**31:
        raise OverflowError(f"too much for one column of {kind}")
    return offsets.astype(np.int32)


def take(rows: pa.Table, indices: Array) -> pa.Table:
    """The rows at these indices, in their order."""
    return rows.take(column(np.asarray(indices, np.int64)))


_SCALARS = {"bool": pa.bool_(), "int": pa.int64(), "float": pa.float64(), "str": pa.large_string()}
# Objects, and values of several types, are exported as JSON text.
TYPES = {**_SCALARS, **{f"list of {name}": pa.list_(kind) for name, kind in _SCALARS.items()}}
TYPES["json"] = pa.large_string()


def types_of(value: Any) -> set[str]:
    if isinstance(value, list):
        return {"list", *(f"list of {kind}" for item in value for kind in types_of(item))}
    is_huge = isinstance(value, int) and not -(2**63) <= value < 2**63
    return set() if value is None else {"json" if is_huge else type(value).__name__}


def column_types(sources: list[dict[str, set[str]]]) -> dict[str, str]:
    """For each column, the key of TYPES that holds all its values, from `types_of` them in each source."""
    types = {}
    for name in dict.fromkeys(name for columns in sources for name in columns):
        kinds = {kind for columns in sources for kind in columns.get(name, ())}
        lead = "list of " if "list" in kinds else ""
        kinds = kinds - {"list"} or {f"{lead}str"}
        if kinds == {f"{lead}int", f"{lead}float"}:
            kinds = {f"{lead}float"}
        is_one = len(kinds) == 1 and min(kinds) in TYPES and min(kinds).startswith(lead)
        types[name] = min(kinds) if is_one else "json"
    return types


def as_type(value: Any, kind: str) -> Any:
    return msgspec.json.encode(value) if kind == "json" and value is not None else value
