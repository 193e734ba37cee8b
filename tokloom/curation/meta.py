"""What the manifest of `sample/` says: how many records each source had, and what became of them."""

from collections import Counter
from enum import IntEnum

import numpy as np
from msgspec import Struct

from tokloom.core.errors import duration, plural
from tokloom.media.modalities import MODALITIES
from tokloom.store.arrays import Array
from tokloom.store.ledger import Reason, UnusedField


class RecordCounts(Struct, frozen=True):
    """`read` is the sum of the others."""

    read: int
    kept: int
    rejected: int
    duplicates: int
    not_sampled: int
    filtered: int = 0

    @classmethod
    def of(cls, status: Array) -> "RecordCounts":
        count = {one.name.lower(): int(np.count_nonzero(status == one)) for one in Status}
        filtered = count["filtered"] + count["contaminated"] + count["excluded"]
        return cls(
            len(status), count["kept"], count["rejected"], count["duplicate"], count["not_sampled"], filtered
        )


class Excerpt(Struct, frozen=True, omit_defaults=True):
    origin: str
    detail: str  # what the filter found
    text: str
    match: str = ""  # the benchmark's item, after its place


class FilterCount(Struct, frozen=True):
    """The records that one filter dropped, and the first few of them."""

    name: str
    count: int
    examples: list[Excerpt]

    @property
    def line(self) -> str:
        return f"{self.count:,} by {self.name}, like {self.examples[0].origin}: {self.examples[0].detail}"


class SourceMeta(Struct, frozen=True):
    name: str
    found: dict[str, str]  # what was detected, for people to read
    records: RecordCounts
    splits: dict[str, int]  # the kept records
    unused: list[UnusedField] = []


class ImageCounts(Struct, frozen=True, omit_defaults=True):
    distinct: int
    in_two_splits: int
    in_two_splits_first: list[str]
    clips: dict[str, int] = {}  # among the distinct ones, by kind
    seconds: dict[str, float] = {}

    @property
    def by_kind(self) -> dict[str, int]:
        return dict(Counter({"image": self.distinct - sum(self.clips.values())}) + Counter(self.clips))

    def __str__(self) -> str:
        counts = [
            plural(count, f"distinct {MODALITIES[kind].noun}")
            + (f" ({duration(self.seconds[kind])})" if self.seconds.get(kind) else "")
            for kind, count in (self.by_kind or {"image": 0}).items()
        ]
        return " and ".join(counts)


class CopyCounts(Struct, frozen=True):
    """Of the kept records."""

    repeats: int = 0  # those that equal an earlier one
    leaked: int = 0  # those of val and test that equal one of train
    first_leaked: str = ""

    @property
    def leak_line(self) -> str:
        return (
            f"{plural(self.leaked, 'record')} of val or test also in train, such as {self.first_leaked}; "
            "without sample.allow_leaks, only the held-out copy is kept"
        )


class SampleMeta(Struct, frozen=True):
    records: RecordCounts
    splits: dict[str, int]
    sources: list[SourceMeta]
    rejected: list[Reason]
    images: ImageCounts
    inputs: dict[str, str]  # the digests of the two stores inside it
    kept: dict[str, str] = {}  # each `keep` column's type, a key of `store.kept.TYPES`
    filtered: list[FilterCount] = []
    contaminated: dict[str, int] = {}  # the training records that overlapped each benchmark
    rewritten: int = 0  # by `filter.steps`, whatever became of them afterwards
    near_duplicates: int = 0  # those of the duplicates that are not exact
    copies: CopyCounts = CopyCounts()
    leaks: int = 0  # those of the duplicates that are training records, and repeat a held-out one
    skipped: int = 0  # files, which skipped.jsonl lists

    def unused_content(self) -> list[UnusedField]:
        """The fields of all sources that hold prose or images, and were not used."""
        return [field for source in self.sources for field in source.unused if field.is_content]

    def curation_lines(self) -> list[str]:
        """What the filters and de-duplication did."""
        records, lines = self.records, []
        if self.rewritten:
            lines.append(f"filter.steps rewrote {plural(self.rewritten, 'record')}")
        if records.filtered:
            listing = filter_listing(self.filtered)
            lines.append(f"filtered {records.filtered:,}, listed in sample/filtered.jsonl:{listing}")
        for name, count in self.contaminated.items():
            lines.append(f"{name} overlaps {plural(count, 'training record')}")
        if self.leaks:
            leaks = plural(self.leaks, "training record")
            lines.append(f"left out {leaks} that repeat held-out ones, listed in sample/duplicates.jsonl")
        if duplicates := records.duplicates - self.leaks:
            near = f" ({self.near_duplicates:,} of them near)" if self.near_duplicates else ""
            lines.append(
                f"left out {plural(duplicates, 'duplicate')}{near}, listed in sample/duplicates.jsonl"
            )
        return lines


def filter_listing(filtered: list[FilterCount]) -> str:
    """Each filter on a new indented line."""
    return "".join(f"\n    {one.line}" for one in filtered)


class Status(IntEnum):
    """In the order of `RecordCounts`."""

    KEPT = 0
    REJECTED = 1
    DUPLICATE = 2
    NOT_SAMPLED = 3
    FILTERED = 4
    # These count as filtered.
    CONTAMINATED = 5
    EXCLUDED = 6
