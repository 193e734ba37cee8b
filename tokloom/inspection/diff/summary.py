"""What `tokloom diff` reports. `--json` prints these structs as they are.

An excerpt shows where a record first differs. It is one short line, and holds nothing that a terminal obeys.
"""

from collections import Counter
from collections.abc import Collection
from itertools import groupby
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct
from msgspec.structs import asdict

from tokloom.chat.edges import shared_start
from tokloom.core.errors import plural
from tokloom.dataset.examples import IGNORE, Example, Examples
from tokloom.dataset.media import Image
from tokloom.inspection.diff.changes import ASPECTS, Changes
from tokloom.inspection.diff.matching import UNMATCHED
from tokloom.inspection.diff.sides import Side, Values
from tokloom.inspection.source_records import stored_text
from tokloom.report.tokens import Word, visible, words
from tokloom.store.arrays import Array
from tokloom.store.record import SPLITS


class Name(Struct):
    name: str
    commit: str | None


class Difference(Struct):
    a: Any
    b: Any


class Position(Struct):
    """Where a record is on one side."""

    origin: dict[str, Any]
    split: str
    example: int  # its number for `tokloom show --example`


Pair = tuple[str, str]


class Listed(Struct):
    """One record. `a` or `b` is None on the side that has no such example."""

    a: Position | None
    b: Position | None
    text: str
    dropped: str | None = None  # why `pack` left it out of the side that lacks it, if it did
    differs: list[str] = []
    excerpts: dict[str, Pair] = {}


class Summary(Struct):
    a: Name
    b: Name
    settings: dict[str, Difference]
    versions: dict[str, Difference]  # of the tokenizer's files and of the libraries
    totals: dict[str, Difference]
    added: int
    removed: int
    changed: int
    moved: int
    unchanged: int
    differs: dict[str, int]  # the changed records, by what differs in them
    moves: dict[str, int]  # the moved ones, by their two splits
    records: dict[str, list[Listed]]  # the first added, removed, changed and moved ones


def summarise(a: Side, b: Side, changes: Changes, limit: int | None) -> Summary:
    """`limit` is the number of records to list of each kind; None lists all."""
    old, new = a.dataset, b.dataset
    splits = zip(
        old.splits[changes.moved[:, 0]].tolist(), new.splits[changes.moved[:, 1]].tolist(), strict=True
    )
    moves = {
        f"{SPLITS[start]} to {SPLITS[end]}": count for (start, end), count in sorted(Counter(splits).items())
    }
    changed = zip(changes.changed[:limit].tolist(), changes.aspects, strict=False)
    return Summary(
        a=Name(a.name, a.commit),
        b=Name(b.name, b.commit),
        settings=_differences(a.settings, b.settings),
        versions=_differences(_versions(old), _versions(new)),
        totals=_differences(_totals(old), _totals(new)),
        added=len(changes.added),
        removed=len(changes.removed),
        changed=len(changes.changed),
        moved=len(changes.moved),
        unchanged=changes.unchanged,
        differs=dict(zip(ASPECTS, changes.aspects.sum(axis=0).tolist(), strict=True)),
        moves=moves,
        records={
            "added": [
                Listed(None, _position(new, record), opening(new, record), reason)
                for record, reason in _with_reasons(old, changes.added[:limit, ::-1])
            ],
            "removed": [
                Listed(_position(old, record), None, opening(old, record), reason)
                for record, reason in _with_reasons(new, changes.removed[:limit])
            ],
            "changed": [_changed(old, new, pair, aspects) for pair, aspects in changed],
            "moved": [_in_both(old, new, pair) for pair in changes.moved[:limit].tolist()],
        },
    )


def _differences(a: Values, b: Values) -> dict[str, Difference]:
    return {key: Difference(a[key], b[key]) for key in a if key in b and a[key] != b[key]}


def _versions(dataset: Examples) -> Values:
    stores = dataset.stores
    return (
        {"tokenizer": stores.tokenizer.sha256[:12]}
        | stores.tokens.meta.versions
        | stores.encoded.meta.versions
    )


def _totals(dataset: Examples) -> Values:
    packed = dataset.pack.meta
    if dataset.is_one_pass:
        records = dataset.pack.manifest.meta["records"]
    else:
        records = asdict(dataset.stores.sample.meta.records)
        records["dropped"] = sum(reason.count for reason in packed.dropped)
    totals = {f"records {fate.replace('_', ' ')}": count for fate, count in records.items()}
    for name, split in packed.splits.items():
        totals |= {f"{name} rows": split.rows, f"{name} tokens": split.tokens}
    return totals


def _position(dataset: Examples, record: int) -> Position:
    number = dataset.index_of(record)
    return Position(dataset.stores.origin(record)._asdict(), SPLITS[dataset.splits[record]], number)


def _with_reasons(other: Examples, pairs: Array) -> list[tuple[int, str | None]]:
    """The first record of each pair, and why `other` dropped the second, if there is one."""
    reasons: dict[int, str] = {}
    if wanted := set(pairs[:, 1].tolist()) - {UNMATCHED}:
        dropped = np.flatnonzero(~other.pack_array("fits")).tolist()
        with other.pack.open("dropped.jsonl") as file:
            lines = zip(dropped, file, strict=True)
            reasons = {at: msgspec.json.decode(line)["reason"] for at, line in lines if at in wanted}
    return [(record, reasons.get(partner)) for record, partner in pairs.tolist()]


def _in_both(old: Examples, new: Examples, pair: list[int]) -> Listed:
    return Listed(_position(old, pair[0]), _position(new, pair[1]), opening(new, pair[1]))


def _changed(old: Examples, new: Examples, pair: list[int], aspects: Array) -> Listed:
    listed = _in_both(old, new, pair)
    listed.differs = [name for name, differs in zip(ASPECTS, aspects, strict=True) if differs]
    listed.excerpts = side_by_side((old, pair[0]), (new, pair[1]), listed.differs)
    return listed


CHARACTERS, CHARACTERS_BEFORE = 120, 30  # in an excerpt, and of those before the first difference
TOKENS, TOKENS_BEFORE = 14, 4
IMAGES = 3

RecordOf = tuple[Examples, int]  # and one of its records


def opening(dataset: Examples, record: int) -> str:
    """The start of a record's text."""
    if not dataset.is_one_pass:
        return _window(stored_text(dataset, record), 0)
    ids, labels = dataset.stretch(record, 0, min(int(dataset.pack_array("lengths")[record]), CHARACTERS))
    return _window("".join(word.text for word in words(dataset, ids, labels, [], len(ids))), 0)


def side_by_side(a: RecordOf, b: RecordOf, aspects: Collection[str]) -> dict[str, Pair]:
    """A change of the text changes the ids, and that the labels, so only the first of those is shown."""
    (dataset_a, record_a), (dataset_b, record_b) = a, b
    old, new, shown = dataset_a.example(record_a), dataset_b.example(record_b), {}
    olds, news = dataset_a.sequences(record_a), dataset_b.sequences(record_b)
    if "text" in aspects:
        texts = stored_text(*a), stored_text(*b)
        if texts[0] == texts[1]:  # so a role, a tool or a flag differs
            texts = dataset_a.stores.field(record_a, "text"), dataset_b.stores.field(record_b, "text")
        shown["text"] = _around_difference(*texts)
    elif "ids" in aspects:
        shown["ids"] = _tokens(dataset_a, old, dataset_b, new, "input_ids")
    elif "labels" in aspects:
        shown["labels"] = _tokens(dataset_a, old, dataset_b, new, "labels")
    if "images" in aspects:
        shown["images"] = _images(olds), _images(news)
    if "truncation" in aspects:
        shown["truncation"] = _truncation(olds), _truncation(news)
    if "fields" in aspects:
        shown["fields"] = _around_difference(
            *(msgspec.json.encode(one.fields).decode() for one in (old, new))
        )
    return shown


def _around_difference(old: str, new: str) -> Pair:
    start = max(shared_start(old, new) - CHARACTERS_BEFORE, 0)
    return _window(old, start), _window(new, start)


def _window(text: str, start: int) -> str:
    stop = start + CHARACTERS
    return ("…" if start else "") + visible(text[start:stop]) + ("…" if stop < len(text) else "")


def _tokens(dataset_a: Examples, a: Example, dataset_b: Examples, b: Example, array: str) -> Pair:
    """From the first sequence in which the `input_ids` or the `labels` differ."""
    olds, news = dataset_a.sequences(a.record), dataset_b.sequences(b.record)
    roles = dataset_a.roles(a.record) or [
        f"its example {at + 1}" * (len(olds) > 1) for at in range(len(olds))
    ]
    for role, old, new in zip(roles, olds, news, strict=False):
        if not np.array_equal(old[array], new[array]):
            common = min(len(old[array]), len(new[array]))
            differing = np.flatnonzero(old[array][:common] != new[array][:common])
            position, lead = int(differing[0]) if len(differing) else common, f"{role}, " if role else ""
            describe = _ids_at if array == "input_ids" else _labels_at
            return lead + describe(dataset_a, old, position), lead + describe(dataset_b, new, position)
    return plural(len(olds), "sequence"), plural(len(news), "sequence")


def _ids_at(dataset: Examples, example: Example, position: int) -> str:
    tokens = "│".join(word.text for word in _words_around(dataset, example, position))
    if position == len(example.input_ids):
        return f"ends after {plural(position, 'token')}: {tokens}"
    return f"token {position:,} is id {example.input_ids[position]}: {tokens}"


def _labels_at(dataset: Examples, example: Example, position: int) -> str:
    """Supervised tokens are in double brackets."""
    runs = groupby(
        _words_around(dataset, example, position), lambda word: example.labels[word.stop - 1] != IGNORE
    )
    texts = ((supervised, "".join(word.text for word in run)) for supervised, run in runs)
    text = "".join(f"⟦{text}⟧" if supervised else text for supervised, text in texts)
    return f"{np.count_nonzero(example.labels != IGNORE):,} supervised; at token {position:,}: {text}"


def _words_around(dataset: Examples, example: Example, position: int) -> list[Word]:
    start = max(position - TOKENS_BEFORE, 0)
    stop = start + TOKENS
    for image in example.media:  # each is shown whole, as one word
        if image.start < stop and start < image.stop:
            start, stop = min(start, image.start), stop + image.stop - max(start, image.start)
    return words(dataset, example.input_ids[:stop], example.labels, example.media, 2 * TOKENS, start)


def _images(sequences: list[Example]) -> str:
    images = [image for sequence in sequences for image in sequence.media]
    described = [
        f"{_window(image.place, 0)} (file {image.hash[:8]}, "
        f"{image.encoding.encoder if isinstance(image, Image) else image.note}, "
        f"{plural(image.stop - image.start, 'token')})"
        for image in images[:IMAGES]
    ]
    more = [f"{len(images) - IMAGES:,} more"] if len(images) > IMAGES else []
    return ", ".join(described + more) or "none"


def _truncation(sequences: list[Example]) -> str:
    kept, cut = sum(len(one.text_ids) for one in sequences), sum(one.cut for one in sequences)
    return f"{plural(kept, 'text token')} kept, {cut:,} cut off"
