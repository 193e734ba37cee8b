"""A changed record side by side: for each thing that differs, the part where it first does.

An excerpt is one short line, and holds nothing that a terminal would obey.
"""

from collections.abc import Collection
from itertools import groupby

import msgspec
import numpy as np

from tokloom.core.wording import plural
from tokloom.curation.batch import whole_text
from tokloom.dataset.examples import IGNORE, Dataset, Example, sequences_of
from tokloom.report.tokens import Word, visible, words
from tokloom.text.answers import shared_start

CHARACTERS, CHARACTERS_BEFORE = 120, 30  # in an excerpt, and of those before the first difference
TOKENS, TOKENS_BEFORE = 14, 4
IMAGES = 3

Pair = tuple[str, str]
RecordOf = tuple[Dataset, int]  # and one of its records


def opening(dataset: Dataset, record: int) -> str:
    """The start of a record's text."""
    if not dataset.is_one_pass:
        return _window(_text(dataset, record), 0)
    ids, labels = dataset.stretch(record, 0, min(int(dataset.pack_array("lengths")[record]), CHARACTERS))
    return _window("".join(word.text for word in words(dataset, ids, labels, [], len(ids))), 0)


def side_by_side(a: RecordOf, b: RecordOf, aspects: Collection[str]) -> dict[str, Pair]:
    """A change of the text changes the ids, and that the labels, so only the first of those is shown."""
    (dataset_a, record_a), (dataset_b, record_b) = a, b
    old, new, shown = dataset_a.example(record_a), dataset_b.example(record_b), {}
    if "text" in aspects:
        texts = _text(*a), _text(*b)
        if texts[0] == texts[1]:  # so a role, a tool or a flag differs
            texts = dataset_a.stores.field(record_a, "text"), dataset_b.stores.field(record_b, "text")
        shown["text"] = _around_difference(*texts)
    elif "ids" in aspects:
        shown["ids"] = _tokens(dataset_a, old, dataset_b, new, "input_ids")
    elif "labels" in aspects:
        shown["labels"] = _tokens(dataset_a, old, dataset_b, new, "labels")
    if "images" in aspects:
        shown["images"] = _images(old), _images(new)
    if "truncation" in aspects:
        shown["truncation"] = _truncation(old), _truncation(new)
    if "fields" in aspects:
        shown["fields"] = _around_difference(
            *(msgspec.json.encode(one.fields).decode() for one in (old, new))
        )
    return shown


def _text(dataset: Dataset, record: int) -> str:
    return whole_text(dataset.stores.field(record, "kind"), dataset.stores.field(record, "text"))


def _around_difference(old: str, new: str) -> Pair:
    start = max(shared_start(old, new) - CHARACTERS_BEFORE, 0)
    return _window(old, start), _window(new, start)


def _window(text: str, start: int) -> str:
    stop = start + CHARACTERS
    return ("…" if start else "") + visible(text[start:stop]) + ("…" if stop < len(text) else "")


def _tokens(dataset_a: Dataset, a: Example, dataset_b: Dataset, b: Example, array: str) -> Pair:
    """From the first sequence in which the `input_ids` or the `labels` differ."""
    roles = list(a.sequences) or [""]
    for role, old, new in zip(roles, sequences_of(a), sequences_of(b), strict=False):
        if not np.array_equal(old[array], new[array]):
            common = min(len(old[array]), len(new[array]))
            differing = np.flatnonzero(old[array][:common] != new[array][:common])
            position, lead = int(differing[0]) if len(differing) else common, f"{role}, " if role else ""
            describe = _ids_at if array == "input_ids" else _labels_at
            return lead + describe(dataset_a, old, position), lead + describe(dataset_b, new, position)
    return plural(len(sequences_of(a)), "sequence"), plural(len(sequences_of(b)), "sequence")


def _ids_at(dataset: Dataset, example: Example, position: int) -> str:
    tokens = "│".join(word.text for word in _words_around(dataset, example, position))
    if position == len(example.input_ids):
        return f"ends after {plural(position, 'token')}: {tokens}"
    return f"token {position:,} is id {example.input_ids[position]}: {tokens}"


def _labels_at(dataset: Dataset, example: Example, position: int) -> str:
    """Supervised tokens are in double brackets."""
    runs = groupby(
        _words_around(dataset, example, position), lambda word: example.labels[word.stop - 1] != IGNORE
    )
    texts = ((supervised, "".join(word.text for word in run)) for supervised, run in runs)
    text = "".join(f"⟦{text}⟧" if supervised else text for supervised, text in texts)
    return f"{np.count_nonzero(example.labels != IGNORE):,} supervised; at token {position:,}: {text}"


def _words_around(dataset: Dataset, example: Example, position: int) -> list[Word]:
    start = max(position - TOKENS_BEFORE, 0)
    stop = start + TOKENS
    for image in example.images:  # each is shown whole, as one word
        if image.start < stop and start < image.stop:
            start, stop = min(start, image.start), stop + image.stop - max(start, image.start)
    return words(dataset, example.input_ids[:stop], example.labels, example.images, 2 * TOKENS, start)


def _images(example: Example) -> str:
    images = [image for sequence in sequences_of(example) for image in sequence.images]
    described = [
        f"{_window(image.place, 0)} (file {image.hash[:8]}, {image.encoding.encoder}, "
        f"{plural(image.stop - image.start, 'token')})"
        for image in images[:IMAGES]
    ]
    more = [f"{len(images) - IMAGES:,} more"] if len(images) > IMAGES else []
    return ", ".join(described + more) or "none"


def _truncation(example: Example) -> str:
    sequences = sequences_of(example)
    kept, cut = sum(len(one.text_ids) for one in sequences), sum(one.cut for one in sequences)
    return f"{plural(kept, 'text token')} kept, {cut:,} cut off"
