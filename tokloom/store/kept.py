"""The types of a source's `keep` columns. Records hold them as JSON; a table needs one type for each."""

from typing import Any

import msgspec
import pyarrow as pa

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
