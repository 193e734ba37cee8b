"""Being-VL's merge file: a pickled list of `((first, second), id)`."""

import pickle
import pickletools
from collections.abc import Sequence

import msgspec

# Without any other instruction a pickle can name no class and call nothing.
_HARMLESS = {
    *("PROTO", "FRAME", "MARK", "STOP", "MEMOIZE", "PUT", "BINPUT", "LONG_BINPUT"),
    *("GET", "BINGET", "LONG_BINGET", "EMPTY_LIST", "LIST", "APPEND", "APPENDS"),
    *("EMPTY_TUPLE", "TUPLE", "TUPLE1", "TUPLE2", "TUPLE3"),
    *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1"),
}


def dump(merges: Sequence[tuple[int, ...]], init_size: int) -> bytes:
    return pickle.dumps([((a, b), token) for token, (a, b) in enumerate(merges, init_size)], protocol=4)


def parse(data: bytes) -> tuple[tuple[tuple[int, int], ...], int | None]:
    """The pairs and the first one's id, if there is one. Raises ValueError for anything else."""
    for instruction, argument, _ in pickletools.genops(data):
        if instruction.name not in _HARMLESS:
            raise ValueError(f"it holds more than lists, tuples and whole numbers: {instruction.name}")
        # The unpickler allocates a table as long as the largest such index.
        if instruction.name.endswith("PUT") and isinstance(argument, int) and argument > len(data):
            raise ValueError("it is damaged")
    try:
        entries = msgspec.convert(pickle.loads(data), list[tuple[tuple[int, int], int]])
    except (pickle.UnpicklingError, AttributeError, msgspec.ValidationError) as error:
        raise ValueError(f"expected a list of ((first, second), id): {error}") from error
    first = entries[0][1] if entries else None
    if any(token != entries[0][1] + at for at, (_, token) in enumerate(entries)):
        raise ValueError("its ids do not count up one by one")
    return tuple(pair for pair, _ in entries), first
