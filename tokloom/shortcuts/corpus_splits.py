"""The splits of `tokloom tokenise`, by the same rules as the stages'. They need every document's hash."""

from collections.abc import Iterator
from typing import NamedTuple

import msgspec
import numpy as np

from tokloom.core.settings import SampleSettings
from tokloom.core.terminal import log
from tokloom.curation import splits
from tokloom.curation.splits import Links
from tokloom.runner.runner import Result
from tokloom.sources.origins import Numbering
from tokloom.store.arrays import Array
from tokloom.store.ledger import origin_at
from tokloom.store.record import TRAIN, Origin
from tokloom.store.tables import numbers

LEFT_OUT = 255  # in place of a split


class Tokenised(NamedTuple):
    """A piece's shard, and where its documents stand among all."""

    result: Result
    first_line: int
    numbering: Numbering
    span: slice


def corpus_splits(shards: list[Tokenised], settings: SampleSettings) -> tuple[Array, list[bytes]]:
    """uint8: each document's split. Also the lines of duplicates.jsonl, for those that are LEFT_OUT."""
    own, drawn = np.zeros((2, shards[-1].span.stop), np.uint8)
    is_sound = np.ones(len(own), bool)
    for result, _, _, span in shards:
        own[span] = splits.own_splits(numbers(result.read("rows.arrow")["split"]))
        drawn[span] = splits.draw(result.read("keys.npy"), settings)
        is_sound[span][[row for row, _ in result.shard.summary["errors"]]] = False
    given = own if splits.keeps_own_splits(settings) else np.zeros_like(own)
    links, is_free = splits.shared_links(lambda: _links(shards)), given == TRAIN
    counts = is_free & is_sound

    leaked, repeated = splits.find_leaks(links, given)
    if settings.allow_leaks and len(leaked):
        log.warning(splits.allowed_warning(len(leaked), "--allow-leaks"))
        leaked = repeated = leaked[:0]
    pairs = list(zip(leaked.tolist(), repeated.tolist(), strict=True))
    origins = _origins(shards, np.union1d(leaked, repeated))
    if pairs:
        first, share = "{} does {}".format(*map(origins.get, pairs[0])), len(pairs) / int(counts.sum())
        splits.check_leaks(len(pairs), share, first, settings, flags=True)
    rows = (
        origins[record]._asdict() | {"reason": splits.LEAK, "repeats": origins[other]._asdict()}
        for record, other in pairs
    )
    lines = [msgspec.json.encode(row) + b"\n" for row in rows]

    counts[leaked] = False
    splits.draw_together(drawn, links.select(is_free[links.records]), counts, settings)
    np.copyto(drawn, given, where=~is_free)
    drawn[leaked] = LEFT_OUT
    if moved := int(np.count_nonzero((own != TRAIN) & (drawn == TRAIN) & is_sound)):
        log.warning(
            splits.moved_warning(moved, "--own-splits replace", "leave that flag out to hold them out")
        )
    return drawn, lines


def _links(shards: list[Tokenised]) -> Iterator[Links]:
    for shard in shards:
        keys = shard.result.read("keys.npy")
        yield Links(shard.span.start + np.flatnonzero(keys), keys[keys > 0])


def _origins(shards: list[Tokenised], records: Array) -> dict[int, Origin]:
    """Of these records, which are rising."""
    found: dict[int, Origin] = {}
    for result, first_line, numbering, span in shards:
        if len(inside := records[slice(*records.searchsorted([span.start, span.stop]))]):
            rows = result.read("rows.arrow")
            origins = numbering.origins(rows, first_line, np.zeros(len(rows), np.uint8), inside - span.start)
            found |= {record: origin_at(origins, at) for at, record in enumerate(inside.tolist())}
    return found
