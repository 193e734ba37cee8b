"""What the manifest of `sample/` says: how many records each source had, and what became of them."""

from msgspec import Struct

from tokloom.store.ledger import Reason, UnusedField


class RecordCounts(Struct, frozen=True):
    """`read` is the sum of the others."""

    read: int
    kept: int
    rejected: int
    duplicates: int
    not_sampled: int


class SourceMeta(Struct, frozen=True):
    name: str
    found: dict[str, str]  # what was detected, for people to read
    records: RecordCounts
    splits: dict[str, int]  # the kept records
    unused: list[UnusedField] = []


class ImageCounts(Struct, frozen=True):
    distinct: int
    in_two_splits: int
    in_two_splits_first: list[str]


class SampleMeta(Struct, frozen=True):
    records: RecordCounts
    splits: dict[str, int]
    sources: list[SourceMeta]
    rejected: list[Reason]
    images: ImageCounts
    inputs: dict[str, str]  # the digests of the two stores inside it
    kept: dict[str, str] = {}  # each `keep` column's type, a key of `store.kept.TYPES`
