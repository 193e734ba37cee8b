"""What a filter provides."""

from collections.abc import Callable
from typing import Any, NamedTuple

from tokloom.curation.batch import RecordBatch


class Filter(NamedTuple):
    """Both functions run in the worker that reads, so they have to be picklable."""

    name: str  # under which its records are counted
    # A JSON value for each record. They are cached, so a threshold belongs in `rejects`.
    measure: Callable[[RecordBatch], list[Any]]
    # For each of those values: what to say of a record that is dropped, or None.
    rejects: Callable[[list[Any]], list[str | None]]
    key: Any  # names `measure`, with all else that decides its values
    limit: Any = None  # all else that decides `rejects`
    libraries: tuple[str, ...] = ()
    memory: int = 0  # bytes, besides those for the text
    by_words: bool = False
    column: str | None = None  # a source in which no row has it is spared
    is_for_train: bool = False  # it spares held-out records
