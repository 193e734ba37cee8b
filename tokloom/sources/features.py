"""Gives Arrow values the meaning of their types, and of the `datasets` features in a file's metadata.

Parquet gives a struct every key that any row has, so a null in a struct is no key. `Json` is decoded,
`ClassLabel` becomes the class's name, a map becomes a mapping, and a time becomes text.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import pyarrow as pa

from tokloom.sources.jsons import parsed
from tokloom.sources.layout import MEDIA

Reading = Callable[[Any], Any]  # never given None


def features_of(schema: pa.Schema) -> dict[str, Any]:
    """Each column's `datasets` feature, where the file has them."""
    return _features((schema.metadata or {}).get(b"huggingface", b""))


@lru_cache(maxsize=8)
def _features(metadata: bytes) -> dict[str, Any]:
    described = parsed(metadata.decode(errors="replace"))
    return _inside(_inside(described, "info"), "features") or {}


def _inside(feature: Any, key: str) -> Any:
    return feature.get(key) if isinstance(feature, dict) else None


def _is_list(kind: pa.DataType) -> bool:
    return hasattr(kind, "value_field")


def reading(kind: pa.DataType, feature: Any) -> Reading | None:
    """What turns a value from `to_pylist` into its meaning; None if it is that already."""
    name = _inside(feature, "_type")
    if name == "Json" or getattr(kind, "extension_name", None) == "arrow.json":
        return parsed
    if name == "ClassLabel" and isinstance(names := feature.get("names"), list):
        return lambda label: names[label] if label in range(len(names)) else None  # -1 is no label
    if name in ("Audio", "Video"):
        return lambda media: {MEDIA: name.lower(), "path": _inside(media, "path")}
    inner = feature[0] if feature and isinstance(feature, list) else _inside(feature, "feature")
    if pa.types.is_map(kind):
        item = reading(kind.item_type, None)
        return lambda pairs: {str(key): _read(item, value) for key, value in pairs}
    if _is_list(kind):
        item = reading(kind.value_type, inner)
        return item and (lambda values: [_read(item, value) for value in values])
    if not pa.types.is_struct(kind):
        return None
    # A `Sequence` of mappings is stored as a struct of lists.
    is_sequence = name == "Sequence"
    features = {
        one.name: [_inside(inner, one.name)] if is_sequence else _inside(feature, one.name) for one in kind
    }
    readings = {one.name: reading(one.type, features[one.name]) for one in kind}
    return lambda struct: {
        key: _read(readings[key], item) for key, item in struct.items() if item is not None
    }


def _read(read: Reading | None, value: Any) -> Any:
    return value if read is None or value is None else read(value)


def times_as_text(kind: pa.DataType) -> pa.DataType:
    """The type to cast to first. Python's own times lack nanoseconds, so pyarrow would import pandas."""
    if pa.types.is_timestamp(kind) or pa.types.is_duration(kind) or pa.types.is_time64(kind):
        return pa.string()
    if pa.types.is_struct(kind):
        return pa.struct([one.with_type(times_as_text(one.type)) for one in kind])
    if pa.types.is_map(kind):
        item = times_as_text(kind.item_type)
        return kind if item == kind.item_type else pa.map_(kind.key_type, item)
    if _is_list(kind) and (item := times_as_text(kind.value_type)) != kind.value_type:
        return pa.large_list(item)
    return kind
