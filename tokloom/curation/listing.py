"""The lists of what `sample` left out: rejected.jsonl, filtered.jsonl, duplicates.jsonl and skipped.jsonl."""

import io
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tokloom.core.errors import NothingLeft, UserError, some
from tokloom.core.settings import FilterSettings, Settings
from tokloom.curation.batch import MATCH, whole_text
from tokloom.curation.catalogue import Catalogue, Entry
from tokloom.curation.duplicates import REASONS
from tokloom.curation.exclusion import Matches
from tokloom.curation.images import failing_sizes
from tokloom.curation.meta import Excerpt, FilterCount, Status, filter_listing
from tokloom.curation.selection import Selection
from tokloom.media.clips import shown_name
from tokloom.sources.probing import OTHER_WAYS
from tokloom.sources.source import Source
from tokloom.store.arrays import Array
from tokloom.store.ledger import Ledger, Reason, check_reasons, listed_line, origins_in, skipped_lines
from tokloom.store.record import Origin
from tokloom.store.tables import take
from tokloom.store.writer import StoreWriter

EXAMPLES = 3  # of each filter
HITS = 200  # of each benchmark
EXCERPT = 240  # characters
LISTS = ("rejected", "filtered", "duplicates")
_MISREAD = ("malformed conversation", "malformed text", "unknown role")
_BY_IMAGES = (Status.REJECTED, Status.FILTERED)  # where reading found no fault, an image has one


class _LeftOut(NamedTuple):
    """What a worker needs for the lines of one entry."""

    entry: Entry
    status: Array
    checks: pa.Table | None  # of the images of its records that are _BY_IMAGES
    repeats: pa.Table | None  # for each duplicate, the origin of the record that stays
    reasons: Array  # and an index into REASONS
    limits: FilterSettings
    matches: list[Matches]  # with its own rows as the records


class _Dropped(NamedTuple):
    record: int
    origin: Origin
    filter: str
    detail: str
    match: str


class _Listed(NamedTuple):
    lines: dict[str, io.BytesIO]
    rejected: Ledger
    counts: Counter[str]  # by filter
    firsts: list[_Dropped]


def write_lists(
    selection: Selection, sources: list[Source], settings: Settings, writer: StoreWriter
) -> tuple[list[Reason], list[FilterCount], int]:
    """Gives the rejections, the filters' counts and the skipped files. Stops if too little is left."""
    catalogue = selection.catalogue
    skipped = {source.name: source.skipped | catalogue.fields[source.name].skipped for source in sources}
    writer.write_file("skipped.jsonl", b"".join(map(skipped_lines, skipped, skipped.values())))
    rejected, counts, firsts = Ledger(), Counter[str](), defaultdict[str, list[_Dropped]](list)
    with ExitStack() as stack:
        files = {name: stack.enter_context(writer.open(f"{name}.jsonl")) for name in LISTS}
        for listed in catalogue.map(_list, list(_left_out(selection))):
            for name, lines in listed.lines.items():
                files[name].write(lines.getvalue())
            rejected.extend(listed.rejected)
            counts += listed.counts
            for dropped in listed.firsts:
                firsts[dropped.filter] = [*firsts[dropped.filter], dropped][
                    : HITS if dropped.match else EXAMPLES
                ]
    filtered = [
        FilterCount(
            name,
            count,
            [_excerpt(catalogue, dropped, at < EXAMPLES) for at, dropped in enumerate(firsts[name])],
        )
        for name, count in counts.most_common()
    ]
    try:
        check_reasons(rejected.reasons, len(catalogue.status), settings.sample)
    except UserError as error:
        raise UserError("".join([str(error), *_unknown_layouts(catalogue, sources)])) from None
    if not (catalogue.status == Status.KEPT).any():
        if filtered:
            raise NothingLeft(f"filter: no record is left; loosen it{filter_listing(filtered)}")
        raise UserError(f"source: no record can be used; fix them{rejected.listing()}")
    return rejected.reasons, filtered, sum(map(len, skipped.values()))


def _unknown_layouts(catalogue: Catalogue, sources: list[Source]) -> Iterator[str]:
    """A source of which no record can be read has a layout of its own, under some usual names."""
    for source in (one for one in sources if not one.given.text_only):
        first = catalogue.entries_of(source.name)[0]
        reasons = first.rows()["reason"].to_pylist()
        if all(str(reason).startswith(_MISREAD) for reason in reasons) and (
            columns := first.summary["columns"]
        ):
            yield f"\nThe rows of {source.name} have {some(columns, 30)}. "
            yield f"Name the columns to use in source.fields. {OTHER_WAYS}"


def _left_out(selection: Selection) -> Iterator[_LeftOut]:
    catalogue, duplicates = selection.catalogue, selection.duplicates
    checks = dict(selection.images.checks_by_entry(*_BY_IMAGES))
    stayed, which = np.unique(duplicates.repeated, return_inverse=True)
    origins = catalogue.origins(stayed).combine_chunks() if len(stayed) else None
    for entry in catalogue.entries:
        status = catalogue.status[entry.span]
        if not np.isin(status, (Status.KEPT, Status.NOT_SAMPLED)).all():
            own = slice(*duplicates.records.searchsorted([entry.span.start, entry.span.stop]))
            repeats = origins and take(origins, which[own])
            limits = selection.images.limits[entry.numbering.source]
            yield _LeftOut(
                entry,
                status,
                checks.get(entry.span.start),
                repeats,
                duplicates.reasons[own],
                limits,
                [_inside(entry, one) for one in selection.matches],
            )


def _inside(entry: Entry, matches: Matches) -> Matches:
    own = slice(*matches.records.searchsorted([entry.span.start, entry.span.stop]))
    return Matches(matches.excluded.for_listing(), entry.inside(matches.records), matches.items[own])


def _list(left_out: _LeftOut) -> _Listed:
    entry, status, checks, repeats, reasons, limits, matches = left_out
    excluded = {
        row: (f"exclude {one.name}", *described)
        for one, own, items in matches
        for row, described in zip(own.tolist(), one.described(items), strict=True)
    }
    chosen = np.flatnonzero((status != Status.KEPT) & (status != Status.NOT_SAMPLED))
    rows = take(entry.rows().select(["status", "filter", "reason", "images"]), chosen).to_pylist()
    lines = {name: io.BytesIO() for name in LISTS}
    listed = _Listed(lines, Ledger(lines["rejected"]), Counter(), [])
    images = iter(_image_faults(checks, limits) if checks else ())
    stayed = zip(origins_in(repeats), reasons, strict=True) if repeats else iter(())
    for at, row, origin in zip(chosen.tolist(), rows, origins_in(entry.origins(chosen)), strict=True):
        name, detail, more = excluded.get(at) or (row["filter"], row["reason"], {})
        if status[at] in _BY_IMAGES and row["status"] == Status.KEPT:
            faults = [next(images) for _ in row["images"]]
            _, name, detail = min(filter(None, faults), key=lambda fault: fault[0])
        if status[at] == Status.REJECTED:
            listed.rejected.add(origin, detail)
        elif status[at] == Status.DUPLICATE:
            other, reason = next(stayed)
            lines["duplicates"].write(listed_line(origin, reason=REASONS[reason], repeats=other._asdict()))
        else:
            detail, _, match = (
                detail.partition(MATCH) if status[at] == Status.CONTAMINATED else (detail, "", "")
            )
            more = {"item": match} if match else more
            lines["filtered"].write(listed_line(origin, reason=f"{name}: {detail}", **more))
            listed.counts[name] += 1
            if listed.counts[name] <= (HITS if match else EXAMPLES):
                listed.firsts.append(_Dropped(entry.span.start + at, origin, name, detail, match))
    return listed


def _image_faults(checks: pa.Table, limits: FilterSettings) -> Iterator[tuple[int, str, str] | None]:
    """For each image that has one: its fault's rank, the key that drops it, and the detail."""
    failing = failing_sizes(checks, limits)
    for at, image in enumerate(checks.to_pylist()):
        measure = f"{image['seconds']:.2f} s" if image["clip"] else f"{image['width']}x{image['height']}"
        size = f"{measure}, {shown_name(image['place'])}"
        faults = ((rank, key, size) for rank, key in enumerate(failing, 1) if failing[key][at])
        yield (0, "", image["error"]) if image["error"] else next(faults, None)


def _excerpt(catalogue: Catalogue, dropped: _Dropped, with_text: bool) -> Excerpt:
    if not with_text:
        return Excerpt(str(dropped.origin), dropped.detail, "", dropped.match)
    entry = catalogue.entry_of(dropped.record)
    (record,) = entry.content().slice(dropped.record - entry.span.start, 1).to_pylist()
    text = whole_text(record["kind"], record["text"])
    return Excerpt(
        str(dropped.origin), dropped.detail, text[:EXCERPT] + "…" * (len(text) > EXCERPT), dropped.match
    )
