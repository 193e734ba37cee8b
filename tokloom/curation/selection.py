"""Decides each record's status and split: the filters, de-duplication, leaks, sampling, and then the splits.

A sample is the first valid records of a seeded order, so that a larger one holds every smaller one.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tokloom.core.errors import UserError, nearest, plural
from tokloom.core.settings import SampleSettings, Settings
from tokloom.core.terminal import log
from tokloom.curation.batch import Measure, Plan
from tokloom.curation.catalogue import Catalogue
from tokloom.curation.duplicates import Duplicates, drop_duplicates
from tokloom.curation.exclusion import Matches, find_excluded, open_excluded
from tokloom.curation.filters.lines import line_removers
from tokloom.curation.filters.table import Filters
from tokloom.curation.images import Encode, Images
from tokloom.curation.meta import Status
from tokloom.curation.minhash import LIBRARIES, sketch_batch, text_groups
from tokloom.curation.prompts import PROMPTS, hash_prompts
from tokloom.curation.similar import SIGNATURES
from tokloom.curation.splits import Splitter, has_shares
from tokloom.runner.runner import Runner
from tokloom.sources.source import Source
from tokloom.store.arrays import Array, occurrences, offsets_of, scramble
from tokloom.store.ledger import UnusedField, refuse_needed
from tokloom.store.record import TRAIN, Kind
from tokloom.store.tables import numbers


class Selection(NamedTuple):
    catalogue: Catalogue
    images: Images
    duplicates: Duplicates
    splits: Array  # uint8, for every record
    contaminated: dict[str, int]  # the training records that overlapped each benchmark
    unused: dict[str, list[UnusedField]]  # by source
    matches: list[Matches]  # of `filter.exclude`


def select_records(
    runner: Runner,
    sources: list[Source],
    settings: Settings,
    data: str,
    measures: dict[str, Measure],
    *,
    hold_out: bool = True,
    preview: bool = False,
    max_files: int | None = None,
    encode: Encode | None = None,
) -> Selection:
    """`measures` are worked out while the sources are read. Without `hold_out` every record is in train.

    A `preview` goes on past unused fields, and takes the sample first, so that slow filters see no more than
    that. `encode` does the encode stage's work at once, if all records are taken.
    """
    limits, size = (
        dict(zip((one.name for one in sources), settings.filters, strict=True)),
        settings.sample_size,
    )
    filters = {own: Filters(own, settings, data) for own in dict.fromkeys(limits.values())}
    removers = line_removers(runner, sources, limits)
    distinct = {own: filters[own].plan(runner, removers.get(own.repeated_lines)) for own in filters}
    plans = {name: distinct[own] for name, own in limits.items()}
    measures = measures | _measures(runner, sources, settings.sample)
    is_partial = preview and size != "all" and any(plan != Plan() for plan in plans.values())
    if is_partial:
        catalogue = Catalogue(runner, sources, plans, {}, filtered=False)
        catalogue.update_status()
        take_sample(catalogue, None, int(size), settings.seed)
        only = catalogue.status == Status.KEPT
        for name, plan in plans.items():
            catalogue.refilter(name, plan, measures, only)
    else:
        catalogue, only = Catalogue(runner, sources, plans, measures, max_files), None
    unused = {name: account.unused(name) for name, account in catalogue.fields.items()}
    for fields in () if preview else unused.values():
        refuse_needed(fields)
    _spare_sources(catalogue, plans, only)
    catalogue.update_status()

    images = Images(catalogue, data, limits)
    splitter = Splitter(catalogue, images, settings.sample, hold_out)
    contaminated = {name: 0 for own in limits.values() for name in own.decontaminate}
    _decontaminate(catalogue, splitter.alone, contaminated)
    groups, matches = _exclude(catalogue, images, settings, data)
    duplicates = (
        drop_duplicates(catalogue, images, splitter, groups) if settings.sample.dedup else Duplicates()
    )
    leaks = _Leaks(catalogue, splitter.given, settings.sample, duplicates)
    leaks.leave_out(*splitter.text_leaks())
    if size == "all" or is_partial:
        records = images.records(Status.KEPT)
        if encode and len(records):
            images.check_by_encoding(records, encode)
        catalogue.status[records] = images.verdicts(records)
    else:
        take_sample(catalogue, images, size, settings.seed)
    leaks.leave_out(*splitter.image_leaks())
    if allowed := np.count_nonzero(catalogue.status[leaks.allowed] == Status.KEPT):
        log.warning(
            f"sample.allow_leaks keeps {plural(int(allowed), 'training record')} that repeat held-out ones"
        )

    seen = [one.records for one in matches if one.excluded.seen is not None]
    splits = splitter.final(np.sort(np.concatenate([np.empty(0, np.int64), *seen])))
    _decontaminate(
        catalogue, splits.__getitem__, contaminated
    )  # a group that is too large is in train only now
    is_kept = catalogue.status == Status.KEPT
    if np.any(splitter.given == TRAIN, where=is_kept) and not np.any(splits == TRAIN, where=is_kept):
        raise UserError(
            "no record is left in train; lower sample.val_share and sample.test_share, or keep more records"
        )
    return Selection(catalogue, images, leaks.duplicates, splits, contaminated, unused, matches)


def _measures(runner: Runner, sources: list[Source], settings: SampleSettings) -> dict[str, Measure]:
    """Those that de-duplication and the splits are known to need."""
    measures = {}
    if settings.dedup == "near":
        measures[SIGNATURES] = Measure(runner.cached(sketch_batch, "sample", LIBRARIES), by_words=True)
    has_splits = has_shares(settings) or any(source.has_splits for source in sources)
    if has_splits and any(max(source.kinds) >= Kind.CONVERSATION for source in sources):
        measures[PROMPTS] = Measure(runner.cached(hash_prompts, "sample"))
    return measures


def _exclude(
    catalogue: Catalogue, images: Images, settings: Settings, data: str
) -> tuple[Array | None, list[Matches]]:
    """Also gives any groups of near-duplicates, since the excluded records take part in those."""
    runner, count = catalogue.runner, len(catalogue.status)
    names = dict.fromkeys(name for own in images.limits.values() for name in own.exclude)
    listed = [open_excluded(runner, data, name, settings) for name in names]
    edges = count + offsets_of([sum(shard.shard.entries for shard in one.shards) for one in listed])
    groups = None
    if settings.sample.dedup == "near":
        sketches = catalogue.results(SIGNATURES) + [shard for one in listed for shard in one.shards]
        groups = text_groups(
            runner, sketches, np.append(catalogue.status == Status.KEPT, np.ones(edges[-1] - count, bool))
        )
    matches = []
    for one, (start, stop) in zip(listed, pairwise(edges), strict=True):
        sources = [source for source, own in images.limits.items() if one.name in own.exclude]
        near = None if groups is None else (groups[:count], groups[start:stop])
        matches.append(find_excluded(catalogue, images, one, sources, near, not settings.sample.dedup))
    return None if groups is None else groups[:count], matches


def _spare_sources(catalogue: Catalogue, plans: dict[str, Plan], only: Array | None) -> None:
    """Read a source again without a condition whose column it lacks. If all lack it, it is misspelt."""
    found = {(entry.numbering.source, name) for entry in catalogue.entries for name in entry.summary["found"]}
    for source, plan in plans.items():
        lacking = [one for one in plan.filters if one.column and (source, one.name) not in found]
        for one in lacking:
            if not any((other, one.name) in found for other in plans):
                sharing = [
                    other for other in plans if one.name in (each.name for each in plans[other].filters)
                ]
                entries = (entry for other in sharing for entry in catalogue.entries_of(other))
                names = dict.fromkeys(name for entry in entries for name in entry.summary["columns"])
                hint = nearest(one.column, names) if names else "the records are plain text"
                raise UserError(f"filter.where: no record has the column {one.column}; {hint}")
            condition = one.name.removeprefix("where ")
            log.warning(f"filter.where: {source} has no column {one.column}, so `{condition}` spares it")
        if lacking:
            rest = tuple(one for one in plan.filters if one not in lacking)
            catalogue.refilter(source, plan._replace(filters=rest), {}, only)


def _decontaminate(catalogue: Catalogue, splits_of: Callable[[Array], Array], counts: dict[str, int]) -> None:
    """Drop the overlapping records that are in train by now. Each counts for all of its benchmarks."""
    if not counts:
        return
    is_kept = catalogue.status == Status.KEPT
    for name in counts:
        rows = (
            (entry.span.start, entry.summary["overlaps"].get(f"decontaminate {name}", []))
            for entry in catalogue.entries
        )
        records = np.concatenate([start + np.array(overlapping, np.int64) for start, overlapping in rows])
        records = records[is_kept[records]]
        trained = records[splits_of(records) == TRAIN]
        counts[name] += len(trained)
        catalogue.status[trained] = Status.CONTAMINATED


class _Leaks:
    """Leaves out the training records that repeat held-out ones, as duplicates of those."""

    def __init__(
        self, catalogue: Catalogue, given: Array, settings: SampleSettings, duplicates: Duplicates
    ) -> None:
        self._catalogue, self._given, self._settings = catalogue, given, settings
        self.duplicates = duplicates
        self.allowed = np.empty(0, np.int64)
        self._count = 0
        self._share = 0.0

    def leave_out(self, records: Array, repeated: Array) -> None:
        catalogue = self._catalogue
        if self._settings.allow_leaks:
            self.allowed = np.union1d(self.allowed, records)
        elif len(records):
            trained = np.count_nonzero((catalogue.status == Status.KEPT) & (self._given == TRAIN))
            self._count += len(records)
            self._share += (1 - self._share) * len(records) / int(trained)
            first = f"{catalogue.origin(records[0])} does {catalogue.origin(repeated[0])}"
            # So many are more likely a fault in the splits, or a prompt that all records have.
            if self._share > self._settings.max_leaked:
                raise UserError(
                    f"{plural(self._count, 'training record')} ({self._share:.0%}) repeat the text, "
                    f"prompt, image or group of a held-out one, as {first}; to leave them out, set "
                    "sample.max_leaked: 1; to train on them, set sample.allow_leaks: true"
                )
            catalogue.status[records] = Status.DUPLICATE
            self.duplicates = self.duplicates.with_leaks(records, repeated)


def take_sample(catalogue: Catalogue, images: Images | None, size: int, seed: int) -> None:
    """It holds only as much of the order as is needed. Without `images` none is opened."""
    # The captions of one photo share an identity, and differ by their turn.
    sharing, identities = catalogue.repeated("identity", np.ones(len(catalogue.status), bool))
    turns, _ = occurrences(identities)
    status, rounds, share = catalogue.status, 0, size / len(catalogue.status)
    status[status == Status.KEPT] = Status.NOT_SAMPLED
    while size:
        share = min(1.0, 2 * share)
        order = _first_records(catalogue, sharing, turns, seed, share)
        order = order[status[order] == Status.NOT_SAMPLED]
        while size and len(order):
            # Where round after round is spent on bad records, look further ahead than is sure to be needed.
            tried = order[: size << max(0, rounds - 8)]
            verdicts = images.verdicts(tried) if images else np.full(len(tried), Status.KEPT)
            valid = verdicts == Status.KEPT
            used = int(np.searchsorted(np.cumsum(valid), size)) + 1
            status[tried[:used]] = verdicts[:used]
            size, order, rounds = size - int(valid[:used].sum()), order[len(tried) :], rounds + 1
        if share == 1:
            break


def _first_records(catalogue: Catalogue, sharing: Array, turns: Array, seed: int, share: float) -> Array:
    """int64: about this share of the records, in order. Those in `sharing` have these `turns`."""
    limit, ranks, records = np.uint64(int(share * 2**64) - 1), [], []
    for entry in catalogue.entries:
        earlier, rows = np.zeros(entry.span.stop - entry.span.start, np.int64), entry.inside(sharing)
        earlier[rows] = turns[sharing.searchsorted(entry.span.start + rows)]
        own = sample_ranks(numbers(entry.rows()["identity"]), earlier, seed)
        ranks.append(own[own <= limit])
        records.append(entry.span.start + np.flatnonzero(own <= limit))
    return np.concatenate(records)[np.argsort(np.concatenate(ranks), kind="stable")]


def sample_ranks(identities: Array, turns: Array, seed: int) -> Array:
    """uint64 (N,), uniform."""
    return scramble(identities ^ scramble(turns, 0), seed)
