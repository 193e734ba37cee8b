"""What an export format provides, what it is given, and what its manifest says."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np
from msgspec import Struct

from tokloom.core.errors import plural
from tokloom.core.settings import Settings
from tokloom.dataset.examples import Examples
from tokloom.packing.mix import follow_recipe
from tokloom.runner.runner import Runner, Shared
from tokloom.store.arrays import Array, offsets_of
from tokloom.store.ledger import Reason, UnusedField
from tokloom.store.record import SPLITS, TRAIN
from tokloom.store.store import Store
from tokloom.store.writer import StoreWriter
from tokloom.tokenizer.tokenizer import Tokenizer

BATCH_TOKENS = 2**22
Faults = Iterator[str]  # each starts with a file's path


def mixed_records(dataset: Examples, records: Array) -> Array:
    """Ascending records in an export's order: with a recipe, its training ones, then the others."""
    if not dataset.settings.has_recipe:
        return records
    lengths, trained = dataset.pack_array("lengths"), dataset.splits[records] == TRAIN
    members = records[trained & (lengths[records] > 0)]
    sources = dataset.stores.source_numbers(members)
    picks = follow_recipe(lengths[members], sources, dataset.settings, dataset.pack.meta.seed)
    return np.concatenate([members[picks], records[~trained]])


def record_batches(dataset: Examples, records: Array, size: int | None = None) -> list[Array]:
    if size:
        return [records[start : start + size] for start in range(0, len(records), size)]
    numbers = offsets_of(dataset.pack_array("lengths")[records])[:-1] // BATCH_TOKENS
    return np.split(records, np.flatnonzero(np.diff(numbers)) + 1) if len(records) else []


def check_count(path: str, what: str, counted: int, stated: int) -> Faults:
    if counted != stated:
        yield f"{path}: {counted:,} {what} where there should be {stated:,}"


def check_ids(path: str, ids: Array, size: int) -> Faults:
    if ids.size and not 0 <= ids.min() <= ids.max() < size:
        yield f"{path}: id {ids[(ids < 0) | (ids >= size)].flat[0]} is outside 0 to {size - 1}"


def check_lines(store: Store[Any], name: str, stated: int) -> Faults:
    with store.open(name) as file:
        yield from check_count(f"{store.folder}/{name}", "lines", sum(1 for _ in file), stated)


class SplitCounts(Struct, frozen=True, kw_only=True, omit_defaults=True):
    documents: int | None = None
    rows: int | None = None  # of a pipeline's table, in place of documents
    tokens: int


class FormatMeta(Struct, frozen=True, kw_only=True, omit_defaults=True):
    format: str
    vocab_size: int
    splits: dict[str, SplitCounts] = {}  # those that have files
    dtype: str | None = None  # of a .bin file
    max_seq_length: int | None = None  # of a row that holds a document or a part of one
    compression: str | None = None
    mode: str | None = None  # Being-VL's
    records: dict[str, int] = {}  # by what became of them, where not all are in the files
    lines: dict[str, int] = {}  # of each JSON Lines file
    inputs: dict[str, str] = {}  # the digest of the pack store that it was made from

    def type_note(self) -> str:
        """The type of a .bin file's ids, and whether the usual reader takes it."""
        if self.dtype != "uint32":
            return f"ids as {self.dtype}" if self.dtype else ""
        reader = {"bin": "nanoGPT", "llmc": "llm.c"}[self.format]
        return (
            f"ids as uint32, since the vocabulary has {self.vocab_size:,}; stock {reader} reads only uint16, "
            "so it cannot read these files until its loader is changed"
        )

    def split_lines(self) -> list[str]:
        return [
            f"  {name}: {plural(split.documents or 0, 'document')}, {plural(split.tokens, 'token')}"
            for name, split in sorted(self.splits.items(), key=lambda item: SPLITS.index(item[0]))
        ]


class CorpusMeta(FormatMeta, frozen=True, kw_only=True):
    """With no stores beside it, the OUT of `tokloom tokenise` also says how it was made."""

    name: str  # the tokenizer's
    tokenizer: Tokenizer
    appended_eos: int | None
    val_share: float
    test_share: float
    own_splits: str | None = None
    seed: int
    found: dict[str, str]  # what was detected of the source, for people to read
    versions: dict[str, str]
    rejected: list[Reason]
    unused: list[UnusedField] = []
    skipped: int = 0  # files, which skipped.jsonl lists
    text_max_len: int | None = None
    prefix: str = ""
    rewritten: int = 0  # by `filter.steps`
    context: int | None = None  # the most tokens in a row of the loader, unless the user chose their number


class Job(NamedTuple):
    dataset: Examples  # with the examples that fit no row
    shared: Shared  # stands for it on the workers
    runner: Runner
    settings: Settings

    def records(self) -> Array:
        """All, in the export's order."""
        return mixed_records(self.dataset, self.dataset.records)


class Export(Protocol):
    @property
    def holds_roles(self) -> bool:
        """Whether it takes records of several sequences."""

    def write(self, job: Job, writer: StoreWriter) -> FormatMeta: ...

    def check(self, store: Store[FormatMeta], runner: Runner) -> Faults:
        """What does not add up in files that have the right hashes."""
