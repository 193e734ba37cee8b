"""Reads a row of contrastive data: an anchor, a positive and any negatives, each a text or an image.

A list of anchors or of positives gives a record for each, as a list of captions does.
"""

from itertools import product
from typing import Any, NamedTuple

from tokloom.core.errors import RecordError
from tokloom.files.archives import is_embedded
from tokloom.sources.fields.names import EMPTY, contrastive_roles, plain_name
from tokloom.sources.fields.paths import parsed
from tokloom.sources.fields.unused import Leftover
from tokloom.sources.layouts.layout import Draft, Layout, NoLayout, SourceRow, identity_of
from tokloom.sources.options import MEMBER, ReadOptions, is_image
from tokloom.store.record import Kind, RecordSequence

MAX_RECORDS = 10_000  # from one row
MAX_PATH = 300  # characters; a longer string is a text, however it ends
_TEXTS, _IMAGE_ADDRESSES = ("text", "raw", "caption"), {MEMBER, "bytes", "path", "file_name"}


class _Item(NamedTuple):
    text: str
    images: list[Any]


def _records(row: SourceRow) -> list[Draft]:
    used, listed, options = row.roles, row.images, row.options
    if used.image and not options.images:
        raise NoLayout("source.images is false, so there is one side only; set it to true")

    def items(role: str, keys: tuple[str, ...], is_several: bool = False) -> list[_Item]:
        values = list(map(row.values.pop, keys)) if is_several else [row.take(role)]
        read = (_items(value, key, options, row.unused) for key, value in zip(keys, values, strict=False))
        return [item for listed_items in read for item in listed_items]

    pictures = [_Item("", listed)] if listed else []
    anchors = items("anchor", used.anchor, used.numbered) if used.anchor else pictures
    positives = items("positive", used.positive) if used.positive else pictures
    negatives = items("negative", used.negative, True)
    if not (anchors and positives):
        raise RecordError("empty positive" if anchors else "empty anchor")
    if len(anchors) * len(positives) > MAX_RECORDS:
        raise RecordError(f"record too large: over {MAX_RECORDS:,} pairs of an anchor and a positive")
    if any(positive in negatives for positive in positives):
        raise RecordError("equal sides: a positive is among the negatives")
    is_grouped = len({(one.text, len(one.images)) for one in positives}) > 1
    return [
        _draft([anchor, positive, *negatives], is_grouped) for anchor, positive in product(anchors, positives)
    ]


def _draft(items: list[_Item], is_grouped: bool) -> Draft:
    """A positive draws its records' split. Several would each give their anchor a chance to be held out."""
    sequences = [RecordSequence.plain(item.text, len(item.images)) for item in items]
    images, identity = [image for item in items for image in item.images], identity_of(items[0].text)
    group = int(identity, 16) if is_grouped and not items[0].images else 0
    return Draft(Kind.CONTRASTIVE, sequences, images, identity, group=group)


def _items(value: Any, column: str, options: ReadOptions, left: list[Leftover]) -> list[_Item]:
    """A field's texts and images, without the blank ones. A table's cell may spell a list."""
    if options.format == "csv" and isinstance(value, str) and value.startswith(('["', "['", "[]")):
        value = parsed(value, python=True)
    given = (one for one in (value if isinstance(value, list) else [value]) if one not in EMPTY)
    items = (_item(one, column, options, left) for one in given)
    return [item for item in items if item.images or item.text.strip()]


def _item(value: Any, column: str, options: ReadOptions, left: list[Leftover]) -> _Item:
    if isinstance(value, str):
        is_path = is_image(value) and len(value) < MAX_PATH and "\n" not in value
        return _Item("", [value]) if options.images and (is_path or is_embedded(value)) else _Item(value, [])
    if type(value) in (int, float):
        return _Item(str(value), [])
    if not isinstance(value, dict):
        raise RecordError(f"malformed text: {column} holds neither a string nor an image")
    name = next((key for key in _TEXTS if key in value), None)
    if name or "image" in value:
        text, image = value.get(name) or "", value.get("image")
        left += [
            Leftover(f"{column}.{key}", value[key], "turn") for key in value if key not in (name, "image")
        ]
        if isinstance(text, str):
            return _Item(text, [image] if image and options.images else [])
    elif value.keys() & _IMAGE_ADDRESSES:
        return _Item("", [value] if options.images else [])
    raise RecordError(f"malformed text: {column} holds neither a string nor an image")


def _is_contrastive(rows: list[dict[str, Any]], keys: tuple[str, ...], options: ReadOptions) -> bool:
    used = contrastive_roles(keys, options.fields)
    return bool(used.anchor) and any(plain_name(key).startswith("pos") for key in used.positive)


CONTRASTS = Layout(
    "contrastive",
    matches=lambda values, used: sum(map(bool, (used.anchor, used.positive, used.image))) > 1,
    records=_records,
    roles=lambda keys, options: contrastive_roles(keys, options.fields),
    suggests=_is_contrastive,
    lacking="no anchor with a positive; set source.fields.anchor and source.fields.positive to their fields",
)
