"""Every record that a result accounts for, kept or left out, by its origin. It holds 27 bytes for each.

An *entry* is a record's number in the record store or, for one that `sample` left out, a number after those.
"""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import islice, pairwise, starmap
from typing import Any, NamedTuple

import msgspec
import numpy as np

from tokloom.core.errors import UserError, nearest, some
from tokloom.dataset.examples import Examples
from tokloom.report.statistics import supervised_counts
from tokloom.store.arrays import Array
from tokloom.store.record import SPLITS, Origin
from tokloom.store.store import Store
from tokloom.store.tables import numbers

LISTS = {"rejected": "rejected", "filtered": "filtered", "duplicate": "duplicates"}  # by fate
NO_SPLIT = len(SPLITS)
MOST_REASONS = 2**15
COLUMNS = np.dtype(
    [
        ("file", np.int32),  # in `files`
        ("index", np.uint32),
        ("line", np.uint32),  # 0 if it has none
        ("split", np.uint8),
        ("reason", np.uint16),  # in `reasons`
    ]
)
LISTED = np.dtype([*COLUMNS.descr, ("offset", np.int64)])  # of its line in the list of its fate
_NAME = re.compile(r"(.+?)(?::(\d{1,18})|\[(\d{1,18})\])")


class LeftOut(NamedTuple):
    fate: str  # a key of LISTS, "dropped" by `pack`, or "not sampled"
    reason: str
    repeats: Origin | None = None
    item: str | None = None  # of a benchmark, after its place

    def __str__(self) -> str:
        return f"{self.fate}: {self.reason}"


NOT_SAMPLED = LeftOut("not sampled", "sample_size took other records")


class _Line(msgspec.Struct):
    source: str
    file: str
    index: int
    line: int | None
    reason: str
    repeats: dict[str, Any] | None = None
    item: str | None = None


class Records:
    def __init__(self, dataset: Examples) -> None:
        self.dataset, self.stored = dataset, len(dataset.stores.records)
        self._files: dict[tuple[str, str], int] = {}
        self._reasons = {("", ""): 0}
        store = dataset.stores.records
        table = np.zeros(self.stored, COLUMNS)
        for shard, start in enumerate(store.starts[:-1]):
            self._fill(table[start : store.starts[shard + 1]], store.read(shard, "origins.arrow"))
        table["split"] = dataset.splits
        dropped, *left_out = (np.fromiter(self._listed(fate), LISTED) for fate in ("dropped", *LISTS))
        table["reason"][~dataset.pack_array("fits")] = dropped["reason"]
        more = [one[list(COLUMNS.names or ())].astype(COLUMNS) for one in left_out if len(one)]
        self.table = np.concatenate([table, *more]) if more else table
        self._left_out = np.flatnonzero(self.table["reason"])
        self._offsets = np.concatenate([one["offset"] for one in (dropped, *left_out)])
        self.files = list(self._files)  # each a source and a file of it
        self.reasons = list(self._reasons)  # each a fate and a kind of reason; the first is that of the kept

    def _fill(self, table: Array, origins: Any) -> None:
        indices, (sources, files) = numbers(origins["index"]), (origins[name] for name in ("source", "file"))
        table["index"], table["line"] = indices, numbers(origins["line"], 0)
        codes = [numbers(column.combine_chunks().dictionary_encode().indices) for column in (sources, files)]
        starts = np.flatnonzero(np.diff(codes, prepend=-1).any(axis=0)).tolist()
        own = [self._file(sources[at].as_py(), files[at].as_py()) for at in starts]
        table["file"] = np.repeat(own, np.diff([*starts, len(table)]))

    def _file(self, source: str, file: str) -> int:
        return self._files.setdefault((source, file), len(self._files))

    def _list_of(self, fate: str) -> tuple[Store[Any], str]:
        dataset = self.dataset
        store = dataset.pack if dataset.is_one_pass or fate == "dropped" else dataset.stores.sample
        return store, f"{LISTS.get(fate, fate)}.jsonl"

    def _listed(self, fate: str) -> Iterator[tuple[int, ...]]:
        (store, name), offset, decode = self._list_of(fate), 0, msgspec.json.Decoder(_Line).decode
        if name in store.manifest.files:
            with store.open(name) as file:
                for text in file:
                    line = decode(text)
                    kind = line.reason.partition(": ")[0] if len(self._reasons) < MOST_REASONS else "other"
                    reason = self._reasons.setdefault((fate, kind), len(self._reasons))
                    yield (
                        self._file(line.source, line.file),
                        line.index,
                        line.line or 0,
                        NO_SPLIT,
                        reason,
                        offset,
                    )
                    offset += len(text)

    def __len__(self) -> int:
        return len(self.table)

    @property
    def not_sampled(self) -> int:
        """These have no entry."""
        store, _ = self._list_of("rejected")
        return int(store.manifest.meta["records"].get("not_sampled", 0))

    def origin(self, entry: int) -> Origin:
        file, index, line, *_ = self.table[entry].tolist()
        source, name = self.files[file]
        return Origin(source, name, index, line or None)

    def split(self, entry: int) -> str | None:
        return (*SPLITS, None)[int(self.table["split"][entry])]

    def left_out(self, entry: int) -> LeftOut | None:
        if not (fate := self.reasons[self.table["reason"][entry]][0]):
            return None
        store, name = self._list_of(fate)
        with store.open(name) as file:
            file.seek(int(self._offsets[self._left_out.searchsorted(entry)]))
            line = msgspec.json.decode(file.readline(), type=_Line)
        return LeftOut(fate, line.reason, Origin(**line.repeats) if line.repeats else None, line.item)

    @cached_property
    def in_order(self) -> Array:
        """The entries by file and index, so that one that was left out lies among its neighbours."""
        return np.lexsort((self.table["index"], self.table["file"])).astype(np.min_scalar_type(-len(self)))

    @cached_property
    def _file_starts(self) -> Array:
        return np.append(0, np.bincount(self.table["file"], minlength=len(self.files)).cumsum())

    def _of_file(self, file: int) -> Array:
        return self.in_order[self._file_starts[file] : self._file_starts[file + 1]]

    def entry(self, origin: Origin) -> int | None:
        """None for a record that was not sampled."""
        if (file := self._files.get((origin.source, origin.file))) is None:
            return None
        own, indices = self._of_file(file), self.table["index"]
        at = bisect_left(own, origin.index, key=indices.__getitem__)
        return int(own[at]) if at < len(own) and indices[own[at]] == origin.index else None

    def named(self, name: "Name") -> list[int]:
        """A line can give several records, and a file can be in several sources."""
        files = [at for at, (_, file) in enumerate(self.files) if file == name.file]
        files = files or [at for at, (_, file) in enumerate(self.files) if name.is_of(file)]
        if len(paths := dict.fromkeys(self.files[at][1] for at in files)) > 1:
            raise UserError(f"{name}: it could be in {some(paths)}; give that whole path")
        parts = (own[self.table[name.key][own] == name.number] for own in map(self._of_file, files))
        return [entry for entries in parts for entry in entries.tolist()]

    def missing(self, name: "Name") -> UserError:
        files = [at for at, (_, file) in enumerate(self.files) if name.is_of(file)]
        if not files:
            known = [file for _, file in islice(self.files, 10_000)]
            hint = nearest(name.file, known) if len(known) < 20 else f"its files are {some(known)}"
            return UserError(f"{name}: the result has no record of such a file; {hint}")
        own = self._of_file(files[0])
        closest = self.origin(
            int(own[np.abs(self.table[name.key][own].astype(np.int64) - name.number).argmin()])
        )
        return UserError(f"{name}: no record starts there; the nearest is {closest}")

    def _by_entry(self, of_shard: Callable[[int, slice], Array]) -> Array:
        counts, spans = np.full(len(self), -1, np.int32), pairwise(self.dataset.stores.tokens.starts)
        for shard, span in enumerate(starmap(slice, spans)):
            counts[span] = np.minimum(of_shard(shard, span), 2**31 - 1)
        return counts

    @cached_property
    def tokens(self) -> Array:
        """int32: those of all of a record's sequences; -1 for one that was never tokenised."""
        return self._by_entry(lambda _, span: self.dataset.pack_array("lengths")[span])

    @cached_property
    def supervised(self) -> Array:
        """The same for its supervised tokens."""
        return self._by_entry(lambda shard, _: supervised_counts(self.dataset, shard))


class Name(NamedTuple):
    """An origin as messages give it."""

    file: str
    key: str  # line or index
    number: int

    @classmethod
    def parse(cls, text: str) -> "Name":
        if not (match := _NAME.fullmatch(text.strip())) or not int(match[2] or 1):
            raise UserError(
                f"{text}: not a record's name; write FILE:LINE, with lines from 1, or FILE[INDEX]"
            )
        return cls(match[1], "line" if match[2] else "index", int(match[2] or match[3]))

    def is_of(self, file: str) -> bool:
        """The path may be given with more folders before it, or with fewer."""
        given, own = f"/{self.file}", f"/{file}"
        return given.endswith(own) or own.endswith(given)

    def __str__(self) -> str:
        return f"{self.file}:{self.number}" if self.key == "line" else f"{self.file}[{self.number}]"
