"""`tokloom show`: a result's summary, one example, one row or one token, as facts and as text."""

import os
import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from rich.text import Text

from tokloom.api import load
from tokloom.core.errors import UserError, duration, plural
from tokloom.dataset.examples import IGNORE, Example, Examples
from tokloom.dataset.media import Audio, Medium, Video
from tokloom.dataset.rows import Piece, Row, Rows
from tokloom.export.formats.table import STREAM_FORMATS
from tokloom.export.job import CorpusMeta, FormatMeta
from tokloom.media.modalities import MODALITIES
from tokloom.media.previews import wave_line
from tokloom.report.advice import warnings
from tokloom.report.metrics import fates, metrics
from tokloom.report.statistics import statistics
from tokloom.report.tokens import medium_tokens, token_name, visible, words
from tokloom.runner.runner import Runner
from tokloom.store.arrays import offsets_of
from tokloom.store.ledger import Reason, origin_at
from tokloom.store.publish import stored_kind
from tokloom.store.record import Kind, Origin
from tokloom.store.store import Store

STYLES = {"supervised": "green", "context": "default", "image": "yellow", "gap": "dim"}
LISTED = 20


class View(NamedTuple):
    facts: Any  # for --json
    lines: Sequence[str | Text]  # a str may hold a user's text as it is


def checked(flag: str, index: int, count: int, noun: str) -> int:
    if index >= count:
        among = f"give 0 to {count - 1}" if count else "`tokloom show DIR` says why"
        raise UserError(f"{flag} {index}: out of range, with {plural(count, noun)}; {among}")
    return index


def summary(folder: str) -> View:
    if stored_kind(folder) == "corpus":
        return _corpus_summary(Store(folder, CorpusMeta).meta)
    dataset = load(folder, "all")
    stores, packed = dataset.stores, dataset.pack.meta
    with Runner.temporary() as runner:
        totals = statistics(dataset, runner)
    figures, sources, advice = metrics(dataset, totals), fates(dataset, totals), warnings(dataset, totals)
    reasons = {"rejected": stores.sample.meta.rejected, "dropped": packed.dropped}
    exports = sorted(path.parent.name for path in Path(folder).glob("export/*/manifest.json"))
    facts = {"kind": "pipeline", **figures, "sources": sources, "splits": packed.splits, **reasons}
    facts |= {"mix": packed.mix, "tokenizer": stores.tokens.meta.name, "vocabulary": dataset.vocabulary}
    facts |= {"by_source": figures.get("sources", {}), "by_split": figures.get("splits", {})}
    facts |= {"exports": exports, "warnings": [one._asdict() for one in advice]}

    lines = [f"records: {counted(figures['records'])}"]
    lines += [f"  {source['source']}: {counted(source)}" for source in sources[:LISTED]]
    lines += [f"  and {plural(len(sources) - LISTED, 'more source')}"] if sources[LISTED:] else []
    lines += _reason_lines(reasons)
    lines += [f"  filtered {one.line}" for one in stores.sample.meta.filtered[:LISTED]]
    lines.append(f"text: {counted(figures['text'])}, by {facts['tokenizer']}")
    if totals.figures:
        lines.append(
            f"objective: {stores.tokens.meta.objective}; {stores.objective.describe(totals.figures)}"
        )
    if stores.encoding:
        lines.append(f"images: {stores.image_count:,} distinct, as {stores.encoding.encoder}")
    counts = stores.sample.meta.images
    lines += [
        f"{kind}: {count:,} distinct, {duration(counts.seconds[kind])}"
        for kind, count in counts.clips.items()
    ]
    lines.append(f"vocabulary: {plural(dataset.vocabulary.size, 'id')}")
    lines.append(
        f"rows: {packed.rows:,} of up to {plural(dataset.settings.max_len, 'token')} by "
        f"{dataset.settings.strategy}, {packed.padding:.1%} padding"
    )
    for name, split in packed.splits.items():
        if split.rows:
            lines.append(f"  {name}: {plural(split.rows, 'row')}, {plural(split.tokens, 'token')}")
    lines += [f"  {mixed.line(packed.settings)}" for mixed in packed.mix[:LISTED]]
    lines += [f"exports: {', '.join(exports)}"] if exports else []
    return View(facts, lines + [f"warning: {one.finding} {one.key}: {one.cure}." for one in advice])


def _corpus_summary(meta: CorpusMeta) -> View:
    keys = ("format", "records", "rejected", "vocab_size", "appended_eos", "splits")
    facts = {key: getattr(meta, key) for key in keys}
    lines = [f"records: {counted(meta.records)}", *_reason_lines({"rejected": meta.rejected})]
    lines.append(f"text: {meta.format}, by {meta.name} with {plural(meta.vocab_size, 'id')}")
    return View({"kind": "corpus", **facts, "tokenizer": meta.name}, [*lines, *meta.split_lines()])


def counted(counts: dict[str, Any]) -> str:
    whole = ((name, count) for name, count in counts.items() if isinstance(count, int) and count)
    return ", ".join(f"{count:,} {name.replace('_', ' ')}" for name, count in whole)


def _reason_lines(reasons: dict[str, list[Reason]]) -> list[str]:
    return [f"  {fate} {kind.count:,} like {kind.first}" for fate in reasons for kind in reasons[fate][:5]]


def example(dataset: Examples, index: int, position: int | None, limit: int) -> View:
    """All of it, or the token at `position`."""
    item = dataset[checked("--example", index, len(dataset), "example")]
    if item.sequences:
        return _by_role(dataset, item, index, position, limit)
    if position is not None:
        checked("--token", position, len(item.input_ids), "token")
        piece = Piece(item.record, 0, len(item.input_ids), item.origin)
        return _traced(dataset, item, {"example": index}, position, piece, position)
    facts = {"example": index, "origin": item.origin._asdict(), "offset": 0, "kind": item.kind.name.lower()}
    lines = [f"example {index}: {_heading(item)}{_truncation(item)}", f"{item.origin}, a {facts['kind']}"]
    if (count := int(dataset.counts(np.array([item.record]))[0])) > 1:
        lines[1] += f"; number {item.number + 1} of its {count:,} examples"
    table = _table(dataset, item, 0, len(item.input_ids), limit)
    return View(facts | {"cut": item.cut} | _contents(item), [*lines, *table])


def _by_role(dataset: Examples, item: Example, index: int, position: int | None, limit: int) -> View:
    """A `position` counts through the sequences, one after another."""
    starts = offsets_of([len(sequence.input_ids) for sequence in item.sequences.values()]).tolist()
    if position is not None:
        at = bisect_right(starts, checked("--token", position, starts[-1], "token")) - 1
        (role, sequence), offset = list(item.sequences.items())[at], position - starts[at]
        piece = Piece(item.record, starts[at], starts[at + 1], item.origin)
        facts, said = _traced(dataset, sequence, {"example": index}, offset, piece, offset)
        return View(facts | {"role": role}, [*said, f"in its sequence {role}"])
    kind = item.kind.name.lower()
    facts = {"example": index, "origin": item.origin._asdict(), "offset": 0, "kind": kind, "cut": item.cut}
    label = f", label {str(item.fields['label']).lower()}" if item.kind == Kind.LABELLED else ""
    if item.kind == Kind.CLASSIFIED:
        label = f", {visible(item.label_note)}"
    lines: list[str | Text] = [f"example {index}: {item.origin}, {kind}{label}"]
    for role, sequence in item.sequences.items():
        lines += [f"{role}: {_heading(sequence)}{_truncation(sequence)}"]
        lines += _table(dataset, sequence, 0, len(sequence.input_ids), limit)
    sequences = {role: _contents(one) | {"cut": one.cut} for role, one in item.sequences.items()}
    return View(facts | _contents(item) | {"sequences": sequences, "fields": item.fields}, lines)


def _truncation(item: Example) -> str:
    return f"; text_max_len cut off {item.cut:,} more" if item.cut else ""


def row(dataset: Examples, index: int, position: int | None, limit: int) -> View:
    """All of it, or the token at `position`."""
    if dataset.is_one_pass and dataset.settings.strategy == "concat":
        raise UserError("--row: .bin files have no rows; use --example, or --token alone")
    rows = Rows(dataset)
    item = rows[checked("--row", index, len(rows), "row")]
    if position is not None:
        return _row_token(dataset, item, index, position)
    free = dataset.settings.max_len - len(item.input_ids)
    lines: list[str | Text] = [f"row {index}: {_heading(item)}; room for {free:,} more"]
    pieces, start, packs = [], 0, dataset.stores.objective.packs
    for piece in item.pieces:
        stop, number = start + piece.stop - piece.start, dataset.index_of(piece.record, piece.start)
        at, offset = dataset.sequence_at(piece.record, piece.start)
        length = int(dataset.pack_array("lengths")[piece.record])
        if dataset.stores.has_several:
            length = int(dataset.sequence_sizes.entry(piece.record)[at, 0])
        part = (
            f", its tokens {piece.start - offset}:{piece.stop - offset} of {length:,}"
            if stop - start < length
            else ""
        )
        if not packs:
            part = f", {dataset.roles(piece.record)[at]}"
        lines += [f"{piece.origin}, example {number}{part}", *_table(dataset, item, start, stop, limit)]
        span = {"start": start, "stop": stop}
        pieces.append(
            span
            | {"example": number, "offset": piece.start - offset * packs, "origin": piece.origin._asdict()}
        )
        start = stop
    first = {key: pieces[0][key] for key in ("origin", "offset")}
    return View({"row": index, "pieces": pieces, **first} | _contents(item), lines)


def _row_token(dataset: Examples, item: Row, index: int, position: int) -> View:
    if len(item.input_ids) <= position < dataset.settings.max_len:
        said = f"token {position} of row {index}: padding, after {plural(len(item.input_ids), 'token')}"
        return View({"row": index, "token": position, "padding": True}, [said])
    checked("--token", position, dataset.settings.max_len, "position")
    stops = np.cumsum(item.lengths)
    at = int(np.searchsorted(stops, position, side="right"))
    piece = item.pieces[at]
    first = dataset.sequence_at(piece.record, piece.start)[1] if dataset.stores.objective.packs else 0
    return _traced(
        dataset, item, {"row": index}, position, piece, piece.stop - first - int(stops[at]) + position
    )


def file_token(folder: str, name: str, position: int) -> View:
    """A position in a .bin file, which is given by its name or its path."""
    dataset = load(folder, "all")
    paths = [f"{folder}/{file}" for file in dataset.pack.manifest.files if file.endswith(".bin")]
    paths += map(str, sorted(Path(folder).glob("export/*/*.bin")))
    given = {os.path.abspath(f"{folder}/{name}"), os.path.abspath(name)}
    named = [path for path in paths if os.path.basename(path) == name or os.path.abspath(path) in given]
    named = named or [path for path in paths if os.path.basename(path) == name.replace(".bin", "_000000.bin")]
    if not named:
        among = ", ".join(path.removeprefix(f"{folder}/") for path in paths)
        others = f", or --bin and one of {among}: {folder} has no file {name}" if paths else ""
        raise UserError(f"--token: say where, with --row N or --example N{others}")
    above, _, file = named[0].rpartition("/")
    store, split = Store(above, FormatMeta), re.split("[._]", file)[0]
    form = STREAM_FORMATS[store.meta.format]
    tokens, (documents,) = form.tokens(store, split), form.read(store, split)
    at = tokens.files[file][checked("--token", position, len(tokens.files[file]), "token")]
    offsets, token = offsets_of(documents.lengths), int(tokens[at : at + 1][0])
    row, path = int(np.searchsorted(offsets, at, side="right")) - 1, named[0].removeprefix(f"{folder}/")
    origin, offset = origin_at(documents.origins, row), at - int(offsets[row])
    facts, lines = traced(path, position, token, token_name(dataset, token), origin, offset)
    return View({"file": path} | facts, lines)


def _traced(
    dataset: Examples, item: Example | Row, where: dict[str, int], position: int, piece: Piece, offset: int
) -> View:
    token, label = int(item.input_ids[position]), int(item.labels[position])
    image = next((image for image in item.media if image.start <= position < image.stop), None)
    place, number = (
        ", ".join(f"{name} {at}" for name, at in where.items()),
        dataset.index_of(piece.record, piece.start),
    )
    number = where.get("example", number)
    facts, lines = traced(place, position, token, token_name(dataset, token), piece.origin, offset)
    said = f"example {number}; " + ("not supervised" if label == IGNORE else "supervised")
    facts |= {"example": number, "label": label, "padding": False, "image": image and _image(image)}
    return View(
        where | facts, [*lines, said + (f"; part of the {image.kind} {image.place}" if image else "")]
    )


def traced(place: str, position: int, token: int, name: str, origin: Origin, offset: int) -> View:
    """`offset` is the token's position in its own example or document."""
    facts = {"token": position, "id": token, "name": name, "origin": origin._asdict(), "offset": offset}
    lines = [f"token {position} of {place}: id {token}, {name}", f"it is token {offset} of {origin}"]
    return View(facts, lines)


def _heading(item: Example | Row) -> str:
    supervised = int(np.count_nonzero(item.labels != IGNORE))
    counts = Counter(medium.kind for medium in item.media)
    images = "".join(f", {plural(count, MODALITIES[kind].noun)}" for kind, count in counts.items())
    return f"{item.split}, {plural(len(item.input_ids), 'token')}, {supervised:,} supervised{images}"


def _image(image: Medium) -> dict[str, Any]:
    span = {"start": image.start, "stop": image.stop}
    facts = span | {"place": image.place, "sha256": image.hash, "grid": image.grid.tolist()}
    facts |= {"times": image.times.tolist()} if isinstance(image, Video) else {}
    return facts | ({"seconds": image.seconds} if isinstance(image, Video | Audio) else {})


def _described(medium: Medium) -> str:
    wave = (
        f" {wave_line(medium.stored.waveform)}"
        if isinstance(medium, Audio) and not medium.encoding.codec and not medium.encoding.lazy
        else ""
    )
    return visible(medium.place[:200]) + (f" ({medium.note}){wave}" if medium.note else "")


def _contents(item: Example | Row) -> dict[str, Any]:
    arrays = {"input_ids": item.input_ids.tolist(), "labels": item.labels.tolist()}
    media = {f"{kind}s": [_image(one) for one in item.media if one.kind == kind] for kind in MODALITIES}
    return {"split": item.split, **media, **arrays}


def _table(dataset: Examples, item: Example | Row, start: int, stop: int, limit: int) -> list[Text]:
    """A line for each image and each run of tokens in one role, so that it reads without colour too."""
    ids, images = item.input_ids, [image for image in item.media if start <= image.start < stop]
    notes = {one.start: f"{_described(one)}: {medium_tokens(dataset, ids, one)}" for one in images}
    shown, lines = words(dataset, ids[:stop], item.labels, images, limit, start), []
    for (role, _), group in groupby(shown, lambda word: (word.role, word.role == "image" and word.start)):
        run, label = list(group), "…" if role == "gap" else role
        label = (
            next((one.kind for one in images if one.start == run[0].start), label)
            if role == "image"
            else label
        )
        line = Text.assemble((f"{run[0].start:>7}:{run[-1].stop:<7}", "dim"), (f"{label:<11}", STYLES[role]))
        parts = (Text(notes.get(word.start, word.text), STYLES[role]) for word in run)
        lines.append(line + Text("│", "dim").join(parts))
    return lines
