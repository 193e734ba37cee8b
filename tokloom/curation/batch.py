"""A shard's records in the worker that reads them, and what can be worked out from them there.

Each measure of each shard is an entry of the work cache. The shard is parsed at most once for all of them,
and only if one is missing.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
from xxhash import xxh3_128_digest, xxh3_128_hexdigest

from tokloom.runner.cache import Cached, Result, Task
from tokloom.sources.fields.names import plain_name
from tokloom.sources.shards import Parsed, SourceShard, mapped_shard, parse
from tokloom.store.arrays import Array
from tokloom.store.record import Kind, Turn, decode_sequences
from tokloom.store.tables import numbers, utf8

STEPPED = "stepped.arrow"  # the records after `filter.steps`
VALUES = "values.json"  # a value for each record
MATCH = "\x1f"  # in what a filter says of a record, it comes before the item that the record matched


class Measure(NamedTuple):
    call: Cached  # of a RecordBatch and `args`
    args: tuple[Any, ...] = ()
    key: Any = None  # all of `args` that decides the result
    memory: int = 0  # bytes, besides those for the text
    by_words: bool = False  # which takes several times as much for the text


class RowError(Exception):
    """Stops the run. Only the main process can tell a row's origin, so it gets this and words the message."""


class RecordBatch:
    """The records as `steps` has rewritten them. `only` limits all measures to some records."""

    def __init__(self, shard: SourceShard, steps: Measure | None, only: Array | None = None) -> None:
        self.shard, self._only = shard, only
        self.results: list[Result] = []
        self._mapped = mapped_shard(shard)
        # The user's code counts by what it gave, since a file that it reads may have changed.
        self._key = [
            shard.digest,
            self._mapped and self._mapped.digests,
            None if only is None else xxh3_128_hexdigest(only.tobytes()),
        ]
        self.results += filter(None, [self._mapped])
        self.stepped = steps and self.measured(steps)
        self._key.append(self.stepped and self.stepped.digests)

    def measured(self, measure: Measure) -> Result:
        self.results.append(measure.call(Task([self._key, measure.key], (self, *measure.args))))
        return self.results[-1]

    @cached_property
    def parsed(self) -> Parsed:
        return parse(self.shard, self._mapped)

    @cached_property
    def table(self) -> pa.Table:
        """With the schema RAW."""
        return self.stepped.read(STEPPED) if self.stepped else self.parsed.table

    @cached_property
    def hashes(self) -> Array:
        return text_hashes(self.table)

    @cached_property
    def is_sound(self) -> Array:
        """bool: the records that could be read, and are asked for."""
        sound: Array = numbers(self.parsed.table["error"].is_null().cast(pa.uint8())) > 0
        return sound if self._only is None else sound & self._only

    @cached_property
    def dropped_by_steps(self) -> list[tuple[str, str] | None]:
        """For each record, the step that dropped it and its reason."""
        if not self.stepped:
            return [None] * len(self.table)
        return msgspec.json.decode(self.stepped.read(VALUES), type=list[tuple[str, str] | None])

    @cached_property
    def wanted(self) -> Array:
        """bool: the records to measure."""
        wanted: Array = self.is_sound & np.array([not reason for reason in self.dropped_by_steps], bool)
        return wanted

    @cached_property
    def records(self) -> list[tuple[int, str]]:
        """Each record's kind and text. One that is not wanted is an empty document."""
        texts = self.table["text"].to_pylist() if self.stepped else self.parsed.texts
        records = zip(self.table["kind"].to_pylist(), texts, strict=True)
        return [record if wanted else (0, "") for record, wanted in zip(records, self.wanted, strict=True)]


def text_hashes(rows: pa.Table) -> Array:
    """uint64 (N, 2): 128 bits of each record's kind and text, which decide duplicates and splits."""
    digests = map(xxh3_128_digest, utf8(rows["text"]), numbers(rows["kind"]).tolist())
    return np.frombuffer(b"".join(digests), "<u8").reshape(-1, 2)


def whole_text(kind: int, text: str, *, system: bool = True) -> str:
    """Every message, on lines of their own. A prompt that two answers share is there once."""
    return "\n".join(text_parts(kind, text, system=system))


def text_parts(kind: int, text: str, *, system: bool = True) -> list[str]:
    """The text of each sequence, after the prompt if they share one."""
    if kind < Kind.CONVERSATION:
        return [text]
    sequences = decode_sequences(kind, text)
    start = sequences[0].prompt if kind != Kind.CONVERSATION else 0
    prompts = [spoken(sequences[0].turns[:start], system)] if start else []
    return prompts + [spoken(one.turns[start and one.prompt :], system) or one.text for one in sequences]


def spoken(turns: tuple[Turn, ...], system: bool) -> str:
    strings: list[str] = []
    for turn in turns:
        if system or turn.role != "system":
            strings += [turn.reasoning, *(part for part in turn.parts if isinstance(part, str))]
            strings += [f"{call.name} {msgspec.json.encode(call.arguments).decode()}" for call in turn.calls]
    return "\n".join(filter(None, strings))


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


class Plan(NamedTuple):
    """How one source is filtered."""

    steps: Measure | None = None
    filters: tuple[Filter, ...] = ()

    @property
    def columns(self) -> set[str]:
        """Those that `filter.where` reads, by their plain names."""
        return {plain_name(one.column) for one in self.filters if one.column}
