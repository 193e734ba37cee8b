"""The catalogue: workers read each source once, filter its records, and describe them in the work cache.

The main process keeps one byte for each record, its status. Records are numbered over all sources.
"""

import bisect
import hashlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, TypeVar

import msgspec
import numpy as np
import pyarrow as pa
from xxhash import xxh3_64_intdigest

from tokloom.core.errors import UserError
from tokloom.curation.batch import VALUES, Filter, Measure, Plan, RecordBatch, RowError, text_hashes
from tokloom.curation.meta import Status
from tokloom.files.storage import revision
from tokloom.runner.cache import Output, Result
from tokloom.runner.executors import text_memory
from tokloom.runner.runner import Runner
from tokloom.sources.fields.account import FieldAccount
from tokloom.sources.fields.paths import has_field
from tokloom.sources.reshaping import DROPPED
from tokloom.sources.shards import Numbering, SourceShard, ending_of, parse
from tokloom.sources.source import Source, read_shards
from tokloom.store.arrays import Array, with_repeated_key
from tokloom.store.ledger import origin_at
from tokloom.store.record import CHATS, CONTENT, TRAIN, Kind, Label, Origin, decode_sequences, medium_of
from tokloom.store.store import read_file
from tokloom.store.tables import column, numbers, utf8
from tokloom.store.writer import arrow_stream

T = TypeVar("T")
RECORDS, ROWS = "records.arrow", "rows.arrow"
LONGEST_BLANK = 64  # bytes; a longer text is not searched for a letter
WORD_MEMORY = 4  # times that for the text
BATCH_SHARDS = 32  # a worker gets consecutive ones, since a compressed file is read cheaply only in order


class Described(NamedTuple):
    """The rows that describe an entry's records. Unlike the entry, it is quick to send to a worker."""

    folder: str
    start: int  # its first record's number
    numbering: Numbering
    first_line: int

    def rows(self) -> pa.Table:
        return read_file(f"{self.folder}/{ROWS}")

    def origins(self, chosen: Array, splits: Array | None = None) -> pa.Table:
        """Of these rows, which are rising. `splits` has one for every row."""
        rows = self.rows()
        splits = np.zeros(len(rows), np.uint8) if splits is None else splits
        return self.numbering.origins(rows, self.first_line, splits, chosen)


class Entry(NamedTuple):
    """A shard of a source, and its measures by name. ROWS describes its records."""

    shard: SourceShard  # without its content
    results: dict[str, Result]
    span: slice  # its records' numbers
    numbering: Numbering
    steps: Measure | None

    @property
    def summary(self) -> dict[str, Any]:
        return self.results[ROWS].shard.summary

    def rows(self) -> pa.Table:
        return self.results[ROWS].read(ROWS)

    def inside(self, records: Array) -> Array:
        """The rows of those of these rising records that are its own."""
        return records[slice(*records.searchsorted([self.span.start, self.span.stop]))] - int(self.span.start)

    @property
    def described(self) -> Described:
        return Described(self.results[ROWS].folder, self.span.start, self.numbering, self.shard.first_line)

    def origins(self, chosen: Array) -> pa.Table:
        return self.described.origins(chosen)

    def content(self) -> pa.Table:
        """With the columns of CONTENT. If it was not kept, as for a small sample, it is parsed again."""
        if RECORDS in self.results:
            return self.results[RECORDS].read(RECORDS)
        return RecordBatch(self.shard, self.steps).table


class Catalogue:
    """`measures` are worked out while the records are read. `plans` has one for each source, by its name.

    Unless `filtered`, they are left to `refilter`.
    """

    def __init__(
        self,
        runner: Runner,
        sources: list[Source],
        plans: dict[str, Plan],
        measures: dict[str, Measure],
        max_files: int | None = None,
        filtered: bool = True,
    ) -> None:
        self.runner = runner
        self._steps = [plan.steps for plan in plans.values() if plan.steps]
        self.entries: list[Entry] = []
        self.fields = {
            source.name: FieldAccount(source.given, plans[source.name].columns) for source in sources
        }
        self.reader_memory = max(source.reader_memory for source in sources)
        count = 0
        for source in sources:
            before, numbering = count, Numbering(source.name)
            steps, filters = plans[source.name] if filtered else Plan()
            own = measures | {ROWS: self._describing(filters)}
            read, memory = partial(_read, steps, own, None), partial(self.memory, own)
            for shard, outcome, used in read_shards(runner, source, read, memory, max_files):
                results = self._results(shard, outcome, used, numbering)
                described = results[ROWS].shard
                self.entries.append(
                    Entry(shard, results, slice(count, count + described.entries), numbering, steps)
                )
                count += described.entries
                numbering = numbering.after(described.summary["ending"])
                self.fields[source.name].add(described.summary["fields"], shard.first_line)
                tokens = sum(result.shard.summary.get("tokens", 0) for result in results.values())
                runner.progress.advance(shard.progress, described.entries, tokens)
            if count == before:
                raise UserError(f"source: {source.name} holds no records; name a file that has some")
        self.status = np.zeros(count, np.uint8)

    def _describing(self, filters: tuple[Filter, ...]) -> Measure:
        """The measure ROWS, under these filters."""
        calls = [
            (one, Measure(self.runner.cached(_values, "sample", one.libraries), (one,), one.key))
            for one in filters
        ]
        key = [[one.name, one.limit, measure.key, measure.call.versions] for one, measure in calls]
        memory, by_words = sum(one.memory for one in filters), any(one.by_words for one in filters)
        return Measure(self.runner.cached(describe_records, "sample"), (calls,), key, memory, by_words)

    def memory(self, measures: dict[str, Measure], size: int) -> int:
        """What a worker needs for a shard of so many bytes."""
        used = [*measures.values(), *sorted(self._steps, key=lambda steps: steps.memory)[-1:]]
        factor = WORD_MEMORY if any(measure.by_words for measure in used) else 1
        return factor * text_memory(size) + sum(measure.memory for measure in used)

    def _results(
        self,
        shard: SourceShard,
        outcome: dict[str, Result] | RowError,
        used: list[Result],
        numbering: Numbering,
    ) -> dict[str, Result]:
        if isinstance(outcome, RowError):
            row, problem, rows = outcome.args
            origins = numbering.origins(
                rows, shard.first_line, np.zeros(len(rows), np.uint8), np.array([row])
            )
            raise UserError(f"{origin_at(origins, 0)}: {problem}")
        self.runner.count(*used)
        return outcome

    def update_status(self) -> None:
        """Take over what reading has rejected and filtered."""
        for entry in self.entries:
            if entry.summary["left_out"]:
                own, status = numbers(entry.rows()["status"]), self.status[entry.span]
                np.copyto(status, own, where=status == Status.KEPT)

    def measure(
        self, measures: dict[str, Measure], only: Array | None = None, entries: list[Entry] | None = None
    ) -> None:
        """Read the sources again, for what was not known to be needed. `only` is a mask over all records."""
        entries = self.entries if entries is None else entries
        tasks = [(entry.steps, None if only is None else only[entry.span], entry.shard) for entry in entries]
        outcomes = self.map(partial(_read_again, measures), tasks, measures)
        for entry, outcome in zip(entries, outcomes, strict=True):
            entry.results.update(self._results(*outcome, entry.numbering))

    def refilter(self, source: str, plan: Plan, measures: dict[str, Measure], only: Array | None) -> None:
        """Read one source again, under another plan."""
        self.entries = [
            entry._replace(steps=plan.steps) if entry.numbering.source == source else entry
            for entry in self.entries
        ]
        self.measure(measures | {ROWS: self._describing(plan.filters)}, only, self.entries_of(source))

    def entries_of(self, source: str) -> list[Entry]:
        return [entry for entry in self.entries if entry.numbering.source == source]

    def span_of(self, source: str) -> slice:
        entries = self.entries_of(source)
        return slice(entries[0].span.start, entries[-1].span.stop)

    def map(
        self, function: Callable[[Any], T], tasks: list[Any], measures: dict[str, Measure] | None = None
    ) -> Iterator[T]:
        """`function` on the workers, for tasks that are each about one shard."""
        memory = self.reader_memory + self.memory(
            measures or {}, max(entry.shard.size for entry in self.entries)
        )
        batch = min(len(tasks) // (4 * self.runner.slots) + 1, BATCH_SHARDS)
        return self.runner.map(function, tasks, memory=memory, batch=batch)

    def results(self, name: str) -> list[Result]:
        return [entry.results[name] for entry in self.entries]

    def entry_of(self, record: int) -> Entry:
        return self.entries[bisect.bisect_right(self.entries, record, key=lambda entry: entry.span.stop)]

    def origins(self, records: Array) -> pa.Table:
        """Of these records, which are rising."""
        inside = ((entry, entry.inside(records)) for entry in self.entries)
        return pa.concat_tables([entry.origins(rows) for entry, rows in inside if len(rows)])

    def origin(self, record: int) -> Origin:
        return origin_at(self.origins(np.array([record])), 0)

    def values(self, name: str, records: Array) -> Array:
        """uint64: one column of ROWS for these records, which are rising."""
        inside = ((entry, entry.inside(records)) for entry in self.entries)
        parts = (numbers(entry.rows()[name])[rows] for entry, rows in inside if len(rows))
        return np.concatenate([np.empty(0, np.uint64), *parts])

    def columns(self, *names: str) -> list[Array]:
        """uint64: these columns of ROWS, for all records. One of only zeros takes no memory."""
        entries = [entry.described for entry in self.entries]
        groups = [entries[start : start + BATCH_SHARDS] for start in range(0, len(entries), BATCH_SHARDS)]
        columns = [np.zeros(len(self.status), np.uint64) for _ in names]
        for group, parts in zip(groups, self.runner.map(partial(_columns, names), groups), strict=True):
            for whole, part in zip(columns, parts, strict=True):
                if len(part):
                    whole[group[0].start :][: len(part)] = part
        return columns

    def repeated(self, name: str, wanted: Array) -> tuple[Array, Array]:
        """The `wanted` records whose hash in a column is another's too, rising, and those hashes."""
        (keys,) = self.columns(name)
        records = with_repeated_key(keys, wanted)
        return records, keys[records]


def _columns(names: tuple[str, ...], group: list[Described]) -> list[Array]:
    """Empty for one of only zeros."""
    tables = [described.rows() for described in group]
    columns = [np.concatenate([numbers(rows[name]) for rows in tables]) for name in names]
    return [values if values.any() else values[:0] for values in columns]


Outcome = tuple[SourceShard, dict[str, Result] | RowError, list[Result]]


def _read(
    steps: Measure | None, measures: dict[str, Measure], only: Array | None, shard: SourceShard
) -> Outcome:
    try:
        batch = RecordBatch(shard, steps, only)
        results = {name: batch.measured(measure) for name, measure in measures.items()}
    except RowError as error:
        return shard.without_content(), RowError(*error.args, parse(shard).table.select(["file", "line"])), []
    return shard.without_content(), results, batch.results


def _read_again(
    measures: dict[str, Measure], task: tuple[Measure | None, Array | None, SourceShard]
) -> Outcome:
    return _read(task[0], measures, *task[1:])


def _values(batch: RecordBatch, one: Filter) -> Output:
    return Output(len(batch.table), {VALUES: msgspec.json.encode(one.measure(batch))})


def describe_records(batch: RecordBatch, filters: list[tuple[Filter, Measure]]) -> Output:
    """ROWS has each record's place, hashes and `status`, and the `filter` and `reason` that drop it.

    A benchmark's overlap leaves the status as it is, since only a training record is dropped for that.
    """
    rows, hashes = batch.table, batch.hashes
    errors = rows["error"].to_pylist()
    status = np.where([error is None for error in errors], Status.KEPT, Status.REJECTED).astype(np.uint8)
    dropped = list(batch.dropped_by_steps)
    if row_map := batch.shard.chunks[0].entry.options.map:
        reason = row_map.function.name, "it returned no row"
        dropped = [reason if error == DROPPED else pair for pair, error in zip(dropped, errors, strict=True)]
    status[np.flatnonzero(list(map(bool, dropped)))] = Status.FILTERED
    overlaps, found = {}, []
    for one, measure in filters:
        details = one.rejects(msgspec.json.decode(batch.measured(measure).read(VALUES)))
        failing = [row for row in np.flatnonzero(batch.wanted).tolist() if details[row] is not None]
        for row in failing:
            dropped[row] = dropped[row] or (one.name, str(details[row]))
        if one.is_for_train:
            overlaps[one.name] = failing
        else:
            status[failing] = Status.FILTERED
        if one.column and any(has_field(row, one.column) for row in batch.parsed.rows if type(row) is dict):
            found.append(one.name)

    # A record is sampled by its images' names, which outlast a rewording, or else by its text.
    names = zip(rows["name"].to_pylist(), hashes[:, 0].tolist(), strict=True)
    # A blank document says nothing, so it is no copy of another and is never held out.
    filled = [len(text) > LONGEST_BLANK or bool(str(text, "utf-8").strip()) for text in utf8(rows["text"])]
    kinds = numbers(rows["kind"])
    columns = {
        "hash": column(hashes[:, 0], pa.uint64()),
        "hash_rest": column(hashes[:, 1], pa.uint64()),
        "identity": column(
            [xxh3_64_intdigest(name.encode()) if name else text for name, text in names], pa.uint64()
        ),
        "document": column(hashes[:, 0] * (np.array(filled, bool) & (kinds == Kind.DOCUMENT)), pa.uint64()),
        "status": column(status, pa.uint8()),
        "filter": column([pair and pair[0] for pair in dropped], pa.string()),
        "reason": column(
            [pair[1] if pair else error for pair, error in zip(dropped, errors, strict=True)], pa.string()
        ),
    }
    if batch.stepped:
        columns["given_hash"] = column(text_hashes(batch.parsed.table)[:, 0], pa.uint64())
    columns |= {name: rows[name] for name in ("file", "line", "split", "images", "group")}
    summary = {
        "left_out": bool(status.any()),
        "images": any(len(chunk.values) for chunk in rows["images"].chunks),
        "prompts": bool((kinds >= Kind.CONVERSATION).any()),
        "held_out": bool((numbers(rows["split"]) > TRAIN).any()),
        "rewritten": batch.stepped.shard.summary["rewritten"] if batch.stepped else 0,
        "overlaps": overlaps,
        "found": found,
        "labels": _labels(batch, np.flatnonzero((kinds == Kind.CLASSIFIED) & (status == Status.KEPT))),
        "columns": next((list(row)[:50] for row in batch.parsed.rows if type(row) is dict), []),
        "ending": ending_of(rows),
        "fields": batch.parsed.fields,
    }
    described = pa.Table.from_arrays(list(columns.values()), list(columns))
    return Output(len(rows), {ROWS: arrow_stream(described, "lz4")}, summary, is_passing=True)


def _labels(batch: RecordBatch, rows: Array) -> list[tuple[Label | None, int]]:
    """Each class with its first row. One score stands for all."""
    firsts: dict[object, tuple[Label | None, int]] = {}
    for row in rows.tolist():
        label = decode_sequences(*batch.records[row])[0].label
        firsts.setdefault(float if isinstance(label, float) else repr(label), (label, row))
    return list(firsts.values())


def keep_content(batch: RecordBatch) -> Output:
    """The measure RECORDS. If all are kept and none has an image, it is the record store's shard."""
    return records_shard(batch.table.select(CONTENT.names), batch.hashes)


def records_shard(records: pa.Table, hashes: Array, is_checked: bool = False) -> Output:
    """Its media have their hashes if it `is_checked`. Otherwise it is used only if it has none."""
    kinds, images = numbers(records["kind"]), np.diff(numbers(records["images"].combine_chunks().offsets))
    media = (
        [medium_of(digest).media for digest in records["images"].combine_chunks().flatten().to_pylist()]
        if is_checked
        else []
    )
    owners = np.repeat(kinds, images)[: len(media)]
    summary: dict[str, Any] = {
        # `tokenise` keys its work on this, so that a changed image tokenises nothing.
        "text": hashlib.sha256(hashes.tobytes() + images.tobytes() + "".join(media).encode()).hexdigest(),
        "kinds": np.bincount(kinds, minlength=Kind.CONVERSATION + 1).tolist(),
        "pictured": bool(np.any(np.isin(owners, CHATS) & (np.array(media, str) == "image"))),
    }
    if set(media) - {"image"}:
        summary["clips"] = sorted(set(media) - {"image"})
    if captioned := {kind for kind, owner in zip(media, owners, strict=True) if owner == Kind.CAPTION}:
        summary["captioned"] = sorted(captioned)
    return Output(len(records), {RECORDS: records}, summary)


@contextmanager
def unchanged(sources: Iterable[Source]) -> Iterator[None]:
    """Refuse what the block made if a file changed meanwhile: it may join one's start to another's end."""
    paths = {f"{source.data}/{name}": name for source in sources for name in source.files}
    before = list(map(revision, paths))
    yield
    for (path, name), old in zip(paths.items(), before, strict=True):
        if revision(path) != old:
            raise UserError(f"{name}: changed during the run; run it again")
