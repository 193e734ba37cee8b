"""The views of one record, one row, one step and a comparison, as what their templates take."""

import io
import wave
from itertools import groupby
from typing import Any, NamedTuple

import msgspec
import numpy as np

from tokloom.core.errors import UserError
from tokloom.dataset.examples import IGNORE, Example, Examples
from tokloom.dataset.media import Medium, TimedMedium, Video
from tokloom.dataset.rows import Row
from tokloom.inspection.diff.changes import ASPECTS
from tokloom.inspection.diff.matching import UNMATCHED
from tokloom.inspection.diff.rendering import counts, sections
from tokloom.inspection.diff.summary import opening, side_by_side
from tokloom.inspection.trace import explained, piece_opening, served
from tokloom.inspection.view.site import Comparison, Paging, Query, Site
from tokloom.report.gallery import Gallery, Shown, as_jpeg
from tokloom.store.record import CHATS, SPLITS, Origin, marked_text

WINDOW = 2000  # tokens of a page; a medium counts as one
BEFORE = 200  # of those, before a hit
FRAMES, FRAME_SIDE = 64, 192
ROWS = 3  # of a record, with their neighbours
KINDS = ("changed", "added", "removed", "moved")
Context = dict[str, Any]


class Window(NamedTuple):
    """A stretch of a sequence or a row."""

    shown: Shown
    start: int
    stop: int
    earlier: int  # where the stretch before it starts
    media: list[Medium]


class Stretch(NamedTuple):
    """A piece of a row."""

    origin: Origin
    record: int
    sequence: int
    start: int  # in that sequence
    tokens: int
    text: str


def _window(gallery: Gallery, item: Example | Row, position: int, before: int = 0) -> Window:
    length = len(item.input_ids)
    opens = np.ones(length + 1, bool)
    for medium in item.media:
        opens[medium.start + 1 : medium.stop] = False
    starts = np.flatnonzero(opens)
    first = max(int(starts.searchsorted(min(position, length - 1), "right")) - 1 - before, 0)
    first = 0 if len(starts) <= WINDOW + 1 else first
    start, stop, earlier = starts[
        np.clip([first, first + WINDOW, first - WINDOW], 0, len(starts) - 1)
    ].tolist()
    media = [medium for medium in item.media if start <= medium.start < stop]
    shown = gallery.shown(item.input_ids[:stop], item.labels[:stop], media, start=start)
    supervised = int(np.count_nonzero(item.labels != IGNORE))
    cut = item.cut if isinstance(item, Example) else 0
    return Window(shown._replace(length=length, supervised=supervised, cut=cut), start, stop, earlier, media)


def _tokens(gallery: Gallery, record: int, query: Query | None = None) -> Context:
    """One example of a record, with its roles together, or else a stretch of one sequence."""
    dataset = gallery.dataset
    objective, count = dataset.stores.objective, int(dataset.counts(np.array([record]))[0])
    sequences = len(dataset.sequence_sizes.entry(record)) if count > 1 or not objective.packs else 1
    sequence = query.number("sequence", 0, sequences) if query else (count - 1) * objective.packs
    hit = (query.number("start"), query.number("stop")) if query else (0, 0)
    own = {"sequence": sequence, "hit": hit, "whole": None, "sides": [], "window": None}
    if objective.packs or (query and query.text("from")):
        position = query.number("from", hit[0]) if query else 0
        before = 0 if query and query.text("from") else BEFORE
        window = _window(gallery, dataset.sequence(record, sequence), position, before)
        tabs = list(range(count)) if objective.packs and count > 1 else []
        return own | {"window": window, "tabs": tabs, "clips": _clips(window.media)}
    members = [objective.members(sequences, count, at) for at in range(count)]
    number = next((at for at, some in enumerate(members) if sequence in some), 0)
    whole, sides = gallery.of_roles(example := dataset.example(record, number))
    media = {medium.entry: medium for one in example.sequences.values() for medium in one.media}
    # Each example has a sequence of its own, which leads to it.
    tabs = [
        next((one for one in some if not at or one not in members[0]), 0) for at, some in enumerate(members)
    ]
    return own | {
        "whole": whole,
        "sides": list(zip(members[number], sides, strict=False)),
        "tabs": tabs if count > 1 else [],
        "clips": _clips(list(media.values())),
    }


def _clips(media: list[Medium]) -> list[Context]:
    """Each video's frames with their times, and whether there is sound."""
    clips = []
    for clip in (one for one in media if isinstance(one, TimedMedium)):
        frames = []
        if isinstance(clip, Video):
            pixels, times = clip.frames(), clip.times
            chosen = np.linspace(0, len(pixels) - 1, min(FRAMES, len(pixels))).round().astype(int).tolist()
            frames = [(times[min(at, len(times) - 1)], as_jpeg(pixels[at], FRAME_SIDE)) for at in chosen]
        clips.append(
            {
                "entry": clip.entry,
                "place": clip.place,
                "note": clip.note,
                "frames": frames,
                "sound": bool(clip.plan.samples),
            }
        )
    return clips


def sound(site: Site, query: Query) -> bytes:
    """A clip's waveform as a WAV file."""
    stores = site.dataset.stores
    clip = Medium.of(query.number("entry", 0, len(stores.images)), 0, 0, stores)
    if not isinstance(clip, TimedMedium) or (waveform := clip.waveform()) is None:
        raise UserError("entry: that has no sound")
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, clip.rate, 0, "NONE", ""))
        writer.writeframes((waveform * 2**15).clip(-(2**15), 2**15 - 1).astype("<i2").tobytes())
    return file.getvalue()


def _stretches(dataset: Examples, pieces: list[list[int]]) -> list[Stretch]:
    stretches = []
    for record, start, stop in pieces:
        sequence, first = dataset.sequence_at(record, start)
        text = piece_opening(dataset, record, start, stop)
        stretches.append(
            Stretch(dataset.stores.origin(record), record, sequence, start - first, stop - start, text)
        )
    return stretches


def _turns(dataset: Examples, record: int) -> list[Context]:
    """The turns of each sequence, with a prompt that they share only once."""
    if dataset.is_one_pass or dataset.stores.field(record, "kind") not in CHATS:
        return []
    sequences = dataset.stores.content(record)
    roles = dataset.roles(record) if len(sequences) > 1 else []
    return [
        {
            "role": turn.role,
            "side": roles[number] if number < len(roles) and at >= one.prompt else "",
            "reasoning": turn.reasoning,
            "text": marked_text(turn.parts),
            "calls": [f"{call.name} {msgspec.json.encode(call.arguments).decode()}" for call in turn.calls],
        }
        for number, one in enumerate(sequences)
        for at, turn in enumerate(one.turns)
        if not number or at >= one.prompt
    ]


def record(site: Site, query: Query) -> Context:
    records, dataset = site.records, site.dataset
    entry = records.entry(Origin(query.text("source"), query.text("file"), query.number("index"), None))
    if entry is None:
        raise UserError("The result has no such record.")
    origin, why = records.origin(entry), records.left_out(entry)
    place = int(np.flatnonzero(records.in_order == entry)[0])
    beside = [
        records.origin(int(records.in_order[at])) if 0 <= at < len(records) else None
        for at in (place - 1, place + 1)
    ]
    context = {"origin": origin, "split": records.split(entry), "beside": beside, "left_out": None}
    if why:
        is_known = why.repeats and records.entry(why.repeats) is not None
        return context | {"left_out": explained(site.texts, origin, why), "is_known": is_known}
    split, holding = (
        SPLITS[dataset.splits[entry]],
        site.rows_with(entry) if dataset.stores.objective.packs else [],
    )
    rows = site.rows(split)
    return context | {
        "entry": entry,
        "tokens": _tokens(site.gallery, entry, query),
        "turns": _turns(dataset, entry),
        "fields": {} if dataset.is_one_pass else dataset.stores.kept(entry),
        "holding": holding,
        "packs": dataset.stores.objective.packs,
        "rows": [(at, _stretches(dataset, rows.pieces(at))) for at in holding[:ROWS]],
        "visits": site.history.visits(entry) if site.history else None,
    }


def row(site: Site, query: Query) -> Context:
    rows = site.rows(split := query.choice("split", SPLITS, "train"))
    if not len(rows):
        raise UserError(f"The result has no rows in {split}.")
    number = query.number("row", 0, len(rows))
    window = _window(site.gallery, rows[number], query.number("from"))
    stretches = _stretches(site.dataset, rows.pieces(number))
    return {
        "split": split,
        "number": number,
        "count": len(rows),
        "window": window,
        "stretches": stretches,
        "clips": _clips(window.media),
    }


def step(site: Site, query: Query) -> Context:
    if not (history := site.history):
        return {"rows": None}
    number, dataset = query.number("step"), site.dataset
    rows = [
        (visit, _stretches(dataset, [[piece.record, piece.start, piece.stop] for piece in pieces]))
        for visit, pieces in groupby(served(history, number), lambda piece: piece.visit)
    ]
    paging, has_rows = (
        Paging.of(query, len(rows)),
        dataset.stores.objective.packs and history.state.split and not history.state.source,
    )
    return {
        "number": number,
        "rows": rows[paging.span],
        "paging": paging,
        "state": history.state,
        "has_rows": has_rows,
    }


def diff(site: Site, query: Query) -> Context:
    if not (comparison := site.comparison):
        return {"summary": None}
    changes, datasets = comparison.changes, (comparison.earlier.dataset, site.dataset)
    sizes = {kind: len(getattr(changes, kind)) for kind in KINDS}
    kind = query.choice("kind", KINDS, next((kind for kind in KINDS if sizes[kind]), KINDS[0]))
    paging, listed = Paging.of(query, sizes[kind]), []
    for at, pair in enumerate(getattr(changes, kind)[paging.span].tolist(), paging.span.start):
        dataset, own = (datasets[0], pair[0]) if kind == "removed" else (datasets[1], pair[1])
        listed.append(
            (at, dataset.stores.origin(own), _differing(comparison, kind, at), opening(dataset, own))
        )
    summary = comparison.summary
    return {
        "summary": summary,
        "counts": list(counts(summary)),
        "sections": list(sections(summary)),
        "sizes": sizes,
        "kind": kind,
        "listed": listed,
        "paging": paging,
    }


def _differing(comparison: Comparison, kind: str, at: int) -> list[str]:
    aspects = comparison.changes.aspects[at] if kind == "changed" else ()
    return [name for name, differs in zip(ASPECTS, aspects, strict=False) if differs]


def change(site: Site, query: Query) -> Context:
    """One record on both sides."""
    if not (comparison := site.comparison):
        raise UserError("There is nothing to compare with; start `tokloom view` with --diff.")
    pairs = getattr(comparison.changes, kind := query.choice("kind", KINDS, KINDS[0]))
    if not len(pairs):
        raise UserError(f"No record was {kind}.")
    number, galleries = query.number("number", 0, len(pairs)), (comparison.earlier, site.gallery)
    a, b = [(gallery.dataset, own) for gallery, own in zip(galleries, pairs[number].tolist(), strict=True)]
    sides = [
        {
            "origin": dataset.stores.origin(own),
            "split": SPLITS[dataset.splits[own]],
            "tokens": _tokens(gallery, own),
        }
        if own != UNMATCHED and dataset.pack_array("fits")[own]
        else None
        for gallery, (dataset, own) in zip(galleries, (a, b), strict=True)
    ]
    excerpts = side_by_side(a, b, _differing(comparison, kind, number)) if kind == "changed" else {}
    return {
        "summary": comparison.summary,
        "kind": kind,
        "number": number,
        "count": len(pairs),
        "both": sides,
        "excerpts": excerpts,
    }
