"""`tokloom show`: a result's summary, one example, one row or one token, as facts and as text."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from rich.text import Text

from tokloom.core.errors import UserError
from tokloom.core.terminal import plural
from tokloom.dataset.examples import IGNORE, Dataset, Example, Image
from tokloom.dataset.rows import Piece, Row, Rows
from tokloom.report.account import fates, warnings
from tokloom.report.metrics import metrics
from tokloom.report.tokens import image_tokens, reference_of, token_name, visible, words
from tokloom.store.arrays import Array
from tokloom.store.record import Origin
from tokloom.store.store import Store

STYLES = {"learnt": "green", "context": "default", "image": "yellow", "gap": "dim"}
ROLES = {"learnt": "supervised", "context": "context", "image": "image", "gap": "…"}
LISTED = 20


class View(NamedTuple):
    facts: dict[str, Any]  # for --json
    lines: Sequence[str | Text]  # a str may hold a user's text as it is


def checked(flag: str, index: int, count: int, noun: str) -> int:
    if index >= count:
        among = f"give 0 to {count - 1}" if count else "`tokloom show DIR` says why"
        raise UserError(f"{flag} {index}: out of range, with {plural(count, noun)}; {among}")
    return index


def summary(dataset: Dataset) -> View:
    stores, packed = dataset.stores, dataset.pack.meta
    sampled = Store(stores.folder / "sample")
    figures, sources, advice = metrics(dataset, sampled), fates(dataset, sampled), warnings(dataset, sampled)
    reasons = {"rejected": sampled.meta["rejected"], "dropped": packed["dropped"]}
    exports = sorted(path.parent.name for path in stores.folder.glob("export/*/manifest.json"))
    facts = {"kind": "pipeline", **figures, "sources": sources, "splits": packed["splits"], **reasons}
    facts |= {"mix": packed["mix"], "tokenizer": stores.tokens.meta["name"], "vocabulary": dataset.vocabulary}
    facts |= {"exports": exports, "warnings": [own._asdict() for own in advice]}

    lines = [f"records: {counted(figures['records'])}"]
    lines += [f"  {source['source']}: {counted(source)}" for source in sources[:LISTED]]
    lines += [f"  and {plural(len(sources) - LISTED, 'more source')}"] if sources[LISTED:] else []
    lines += [line for fate, kinds in reasons.items() for line in reason_lines(fate, kinds)]
    lines.append(f"text: {counted(figures['text'])}, by {facts['tokenizer']}")
    if stores.encoding:
        lines.append(f"images: {len(stores.images):,} distinct, as {stores.encoding.encoder}")
    lines.append(f"vocabulary: {plural(dataset.vocabulary.size, 'id')}")
    lines.append(
        f"rows: {packed['rows']:,} of up to {plural(dataset.settings.max_len, 'token')} by "
        f"{dataset.settings.strategy}, {packed['padding']:.1%} padding"
    )
    lines += [
        f"  {split}: {plural(own['rows'], 'row')}, {plural(own['tokens'], 'token')}"
        for split, own in packed["splits"].items()
        if own["rows"]
    ]
    lines += [
        f"  pack.mix gives {own['source']} {own['share']:.1%}: {counted(own) or 'each example once'}"
        for own in packed["mix"][:LISTED]
    ]
    lines += [f"exports: {', '.join(exports)}"] if exports else []
    return View(facts, lines + [f"warning: {own.finding} {own.key}: {own.cure}." for own in advice])


def counted(counts: dict[str, Any]) -> str:
    whole = ((name, count) for name, count in counts.items() if isinstance(count, int) and count)
    return ", ".join(f"{count:,} {name.replace('_', ' ')}" for name, count in whole)


def reason_lines(fate: str, kinds: list[dict[str, Any]]) -> list[str]:
    return [f"  {fate} {kind['count']:,} like {kind['first']}" for kind in kinds[:5]]


def example(dataset: Dataset, index: int, limit: int) -> View:
    found = _example(dataset, index)
    facts = {"example": index, "origin": found.origin._asdict(), "kind": found.kind.name.lower()}
    cut = f"; text_max_len cut off {found.cut:,} more" if found.cut else ""
    lines = [f"example {index}: {_heading(found)}{cut}", f"{found.origin}, a {facts['kind']}"]
    table = _table(dataset, found, 0, len(found.input_ids), limit)
    return View(facts | {"cut": found.cut} | _contents(found), [*lines, *table])


def row(dataset: Dataset, index: int, limit: int) -> View:
    found = _row(dataset, index)
    free = dataset.settings.max_len - len(found.input_ids)
    lines: list[str | Text] = [f"row {index}: {_heading(found)}; room for {free:,} more"]
    pieces, start = [], 0
    for piece in found.pieces:
        stop, number = start + piece.stop - piece.start, _number(dataset, piece.record)
        length = int(dataset.pack_array("lengths")[piece.record])
        part = f", its tokens {piece.start}:{piece.stop} of {length:,}" if stop - start < length else ""
        lines += [f"{piece.origin}, example {number}{part}", *_table(dataset, found, start, stop, limit)]
        pieces.append(
            {"start": start, "stop": stop, "example": number, "offset": piece.start}
            | {"origin": piece.origin._asdict()}
        )
        start = stop
    return View({"row": index, "pieces": pieces} | _contents(found), lines)


def row_token(dataset: Dataset, index: int, position: int) -> View:
    found = _row(dataset, index)
    if len(found.input_ids) <= position < dataset.settings.max_len:
        said = f"token {position} of row {index}: padding, after {plural(len(found.input_ids), 'token')}"
        return View({"row": index, "token": position, "padding": True}, [said])
    checked("--token", position, dataset.settings.max_len, "position")
    stops = np.cumsum(found.lengths)
    at = int(np.searchsorted(stops, position, side="right"))
    piece = found.pieces[at]
    return _traced(dataset, found, {"row": index}, position, piece, piece.stop - int(stops[at]) + position)


def example_token(dataset: Dataset, index: int, position: int) -> View:
    found = _example(dataset, index)
    checked("--token", position, len(found.input_ids), "token")
    piece = Piece(found.record, 0, len(found.input_ids), found.origin)
    return _traced(dataset, found, {"example": index}, position, piece, position)


def _traced(
    dataset: Dataset, found: Example | Row, where: dict[str, int], position: int, piece: Piece, offset: int
) -> View:
    token, label = int(found.input_ids[position]), int(found.labels[position])
    image = next((image for image in found.images if image.start <= position < image.stop), None)
    place, number = ", ".join(f"{name} {at}" for name, at in where.items()), _number(dataset, piece.record)
    facts, lines = traced(place, position, token, token_name(dataset, token), piece.origin, offset)
    said = f"example {number}; " + ("not supervised" if label == IGNORE else "supervised")
    facts |= {"example": number, "label": label, "padding": False, "image": image and _image(image)}
    return View(where | facts, [*lines, said + (f"; part of the image {image.place}" if image else "")])


def traced(place: str, position: int, token: int, name: str, origin: Origin, offset: int) -> View:
    """`offset` is the token's position in its own example or document."""
    facts = {"token": position, "id": token, "name": name, "origin": origin._asdict(), "offset": offset}
    lines = [f"token {position} of {place}: id {token}, {name}", f"it is token {offset} of {origin}"]
    return View(facts, lines)


def _example(dataset: Dataset, index: int) -> Example:
    return dataset[checked("--example", index, len(dataset), "example")]


def _row(dataset: Dataset, index: int) -> Row:
    rows = Rows(dataset)
    return rows[checked("--row", index, len(rows), "row")]


def _number(dataset: Dataset, record: int) -> int:
    return int(np.searchsorted(dataset.records, record))


def _heading(found: Example | Row) -> str:
    learnt = int(np.count_nonzero(found.labels != IGNORE))
    images = f", {plural(len(found.images), 'image')}" if found.images else ""
    return f"{found.split}, {plural(len(found.input_ids), 'token')}, {learnt:,} supervised{images}"


def _image(image: Image) -> dict[str, Any]:
    span = {"start": image.start, "stop": image.stop}
    return span | {"place": image.place, "sha256": image.hash, "grid": image.grid.tolist()}


def _contents(found: Example | Row) -> dict[str, Any]:
    arrays = {"input_ids": found.input_ids.tolist(), "labels": found.labels.tolist()}
    return {"split": found.split, "images": list(map(_image, found.images)), **arrays}


def _table(dataset: Dataset, found: Example | Row, start: int, stop: int, limit: int) -> list[Text]:
    ids, images = found.input_ids, [image for image in found.images if start <= image.start < stop]
    notes = {
        image.start: f"{visible(image.place[:200])}: {image_tokens(dataset, ids[image.start : image.stop])}"
        for image in images
    }
    return token_table(reference_of(dataset), ids[:stop], found.labels, limit, start, images, notes)


def token_table(
    reference: Any,
    ids: Array,
    labels: Array,
    limit: int,
    start: int = 0,
    images: Sequence[Image] = (),
    notes: dict[int, str] | None = None,
) -> list[Text]:
    """A line for each image and each run of tokens in one role, so that it reads without colour too."""
    lines = []
    shown = words(reference, ids, labels, images, limit, start)
    for (role, _), group in groupby(shown, lambda word: (word.role, word.role == "image" and word.start)):
        run = list(group)
        line = Text.assemble(
            (f"{run[0].start:>7}:{run[-1].stop:<7}", "dim"), (f"{ROLES[role]:<11}", STYLES[role])
        )
        parts = (Text((notes or {}).get(word.start, word.text), STYLES[role]) for word in run)
        lines.append(line + Text("│", "dim").join(parts))
    return lines
