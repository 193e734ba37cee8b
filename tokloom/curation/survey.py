"""The first pass of `sample`: workers read every source and describe its records in the work cache.

The main process keeps one byte for each record, its fate. Records are numbered over all sources.
"""

import bisect
import hashlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from xxhash import xxh3_64_intdigest

from tokloom.core.errors import UserError
from tokloom.curation.hashes import is_document_with_text, text_hashes
from tokloom.files.storage import revision
from tokloom.runner.runner import Result, Runner
from tokloom.runner.tasks import Output
from tokloom.sources.account import FieldAccount
from tokloom.sources.mapping import map_pieces
from tokloom.sources.origins import Numbering, ending_of
from tokloom.sources.piece import Piece, read
from tokloom.sources.source import Source
from tokloom.sources.unused import FieldLog
from tokloom.store.arrays import Array
from tokloom.store.ledger import origin_at
from tokloom.store.record import CONTENT, TRAIN, Kind, Origin
from tokloom.store.tables import column, numbers

RECORDS, ROWS = "records.arrow", "rows.arrow"


class Fate(IntEnum):
    """In the order of `RecordCounts`."""

    KEPT = 0
    REJECTED = 1
    DUPLICATE = 2
    NOT_SAMPLED = 3
    FILTERED = 4


class Surveyed(NamedTuple):
    """A piece of a source, and the cache entry that describes its records."""

    source: str
    piece: Piece
    result: Result
    span: slice  # its records' numbers
    numbering: Numbering

    def content(self) -> pa.Table:
        """With the columns of CONTENT. Reading a source twice spares a copy of all that is not sampled."""
        return self.result.read(RECORDS) if RECORDS in self.result.shard.files else read(self.piece)

    def origins(self, chosen: Array, splits: Array | None = None) -> pa.Table:
        """Of these rows, which are rising. `splits` has one for every row."""
        rows = self.result.read(ROWS)
        splits = np.zeros(len(rows), np.uint8) if splits is None else splits
        return self.numbering.origins(rows, self.piece.first_line, splits, chosen)


class Survey(NamedTuple):
    runner: Runner
    pieces: list[Surveyed]
    fates: Array  # uint8 (records,)
    fields: dict[str, FieldAccount]  # by source

    def having(self, fate: Fate) -> Callable[[slice], Array]:
        """Marks the records of this fate in a span."""
        return lambda span: self.fates[span] == fate

    def origin(self, record: int) -> Origin:
        piece = self.pieces[bisect.bisect_right(self.pieces, record, key=lambda piece: piece.span.stop)]
        return origin_at(piece.origins(np.array([record - piece.span.start])), 0)

    def values(self, name: str, records: Array) -> Array:
        """One column of ROWS for these records, which are rising."""
        parts: list[Array] = []
        for piece in self.pieces:
            inside = records[slice(*records.searchsorted([piece.span.start, piece.span.stop]))]
            if len(inside) or not parts:
                parts.append(numbers(piece.result.read(ROWS)[name])[inside - piece.span.start])
        return np.concatenate(parts)


def survey_sources(runner: Runner, sources: list[Source], whole: bool) -> Survey:
    """`whole` says that all records are wanted. Only those that cannot be read are rejected so far."""
    surveyed, fates = [], bytearray()
    fields = {source.name: FieldAccount(source.given) for source in sources}
    for source in sources:
        before, numbering = len(fates), Numbering(source.name)
        for piece, result in map_pieces(runner, source, survey_piece, whole, (whole,)):
            count = result.shard.entries
            span = slice(len(fates), len(fates) + count)
            surveyed.append(Surveyed(source.name, piece, result, span, numbering))
            numbering = numbering.after(result.shard.summary["ending"])
            fields[source.name].add(result.shard.summary["fields"], piece.first_line)
            has_errors = result.shard.summary["errors"]
            fates += numbers(result.read(ROWS)["fate"]).tobytes() if has_errors else bytes(count)
        if len(fates) == before:
            raise UserError(f"source: {source.name} holds no records; name a file that has some")
    return Survey(runner, surveyed, np.frombuffer(fates, np.uint8), fields)


def survey_piece(piece: Piece, whole: bool) -> Output:
    output = describe(read(piece, log := FieldLog()), whole)
    return Output(output.entries, output.files, {**output.summary, "fields": log.summary()})


def describe(rows: pa.Table, whole: bool, filtered: Array | None = None) -> Output:
    """With `whole`, a piece without images also becomes a shard at once, to spare a second reading."""
    hashes = text_hashes(rows)
    # A record is sampled by its images' names, which outlast a rewording, or else by its text.
    names = zip(rows["name"].to_pylist(), hashes[:, 0].tolist(), strict=True)
    identities = [xxh3_64_intdigest(name.encode()) if name else text for name, text in names]
    fates = [Fate.KEPT if error is None else Fate.REJECTED for error in rows["error"].to_pylist()]
    described = rows.select(["file", "line", "split", "images", "error", "group"])
    keys = {"hash": hashes[:, 0], "hash_rest": hashes[:, 1], "identity": identities}
    keys["document"] = np.where(is_document_with_text(rows), hashes[:, 0], np.uint64(0))
    for name, values in keys.items():
        described = described.append_column(name, column(values, pa.uint64()))
    marked = fates if filtered is None else np.where(filtered, Fate.FILTERED, fates)
    files = {ROWS: described.append_column("fate", column(marked, pa.uint8()))}
    summary: dict[str, object] = {
        "errors": any(fates),
        "images": any(len(chunk.values) for chunk in rows["images"].chunks),
        "ending": ending_of(rows),
        "prompts": bool((numbers(rows["kind"]) >= Kind.CONVERSATION).any()),
        "held_out": bool((numbers(rows["split"]) > TRAIN).any()),
    }
    if not whole or summary["images"]:
        return Output(len(rows), files, summary)
    shard = _records_shard(rows.select(CONTENT.names), hashes)
    return Output(len(rows), {**files, **shard.files}, {**summary, "records": shard.summary})


def select_records(surveyed: Surveyed, chosen: Array, image_hashes: list[list[str]]) -> Output:
    """A shard of the chosen rows."""
    rows = surveyed.content().select(["kind", "text", "original", "fields"]).take(column(chosen))
    records = rows.add_column(2, "images", column(image_hashes, CONTENT.field("images").type))
    return _records_shard(records, text_hashes(records))


def _records_shard(records: pa.Table, hashes: Array) -> Output:
    # `tokenise` keys its work on this, so that a changed image tokenises nothing.
    text = hashlib.sha256(hashes.tobytes()).hexdigest()
    kinds = np.bincount(numbers(records["kind"]), minlength=Kind.CONVERSATION + 1).tolist()
    summary: dict[str, object] = {"text": text, "kinds": kinds}
    if any(kinds[Kind.CONVERSATION : Kind.CONTRASTIVE]):
        listed = zip(records["kind"].to_pylist(), records["images"].to_pylist(), strict=True)
        summary["pictured"] = any(images for kind, images in listed if kind >= Kind.CONVERSATION)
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
