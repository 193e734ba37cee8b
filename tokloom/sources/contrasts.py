"""Reads a row of contrastive data: an anchor, a positive and any negatives, each a text or an image.

A list of anchors or of positives gives a record for each, as a list of captions does.
"""

from itertools import product
from typing import Any, NamedTuple

from tokloom.core.errors import RecordError
from tokloom.files.places import is_embedded
from tokloom.sources.bundles import Bundled, OtherData, identity_of
from tokloom.sources.fields import EMPTY, Roles, take
from tokloom.sources.jsons import parsed
from tokloom.sources.layout import MEMBER, FileLayout, is_image
from tokloom.sources.unused import Leftover
from tokloom.store.record import Bundle, Kind, Member

MAX_RECORDS = 10_000  # from one row
MAX_PATH = 300  # characters; a longer string is a text, however it ends
_TEXTS, _IMAGE_ADDRESSES = ("text", "raw", "caption"), {MEMBER, "bytes", "path", "file_name"}


class _Item(NamedTuple):
    text: str
    images: list[Any]


def contrasts(
    row: dict[str, Any], used: Roles, listed: list[Any], layout: FileLayout, left: list[Leftover]
) -> list[Bundled]:
    if sum(map(bool, (used.anchor, used.positive, used.image))) < 2:
        anchor, positive = layout.option("fields.anchor"), layout.option("fields.positive")
        raise OtherData(f"no anchor with a positive; set {anchor} and {positive} to their fields")
    if used.image and not layout.images:
        raise OtherData("source.images is false, so there is one side only; set it to true")

    def items(role: str, keys: tuple[str, ...], is_several: bool = False) -> list[_Item]:
        values = [row.pop(key) for key in keys] if is_several else [take(row, keys, role, layout)]
        read = (_items(value, key, layout, left) for key, value in zip(keys, values, strict=False))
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
    return [_bundled([anchor, positive, *negatives]) for anchor, positive in product(anchors, positives)]


def _bundled(items: list[_Item]) -> Bundled:
    members = tuple(Member(text=item.text, images=len(item.images)) for item in items)
    images = [image for item in items for image in item.images]
    return Bundled(Kind.CONTRASTIVE, Bundle(members), images, identity_of(items[0].text))


def _items(value: Any, column: str, layout: FileLayout, left: list[Leftover]) -> list[_Item]:
    """A field's texts and images, without the blank ones. A table's cell may spell a list."""
    if layout.format == "csv" and isinstance(value, str) and value.startswith(('["', "['", "[]")):
        value = parsed(value, python=True)
    given = (one for one in (value if isinstance(value, list) else [value]) if one not in EMPTY)
    items = (_item(one, column, layout, left) for one in given)
    return [item for item in items if item.images or item.text.strip()]


def _item(value: Any, column: str, layout: FileLayout, left: list[Leftover]) -> _Item:
    if isinstance(value, str):
        is_path = is_image(value) and len(value) < MAX_PATH and "\n" not in value
        return _Item("", [value]) if layout.images and (is_path or is_embedded(value)) else _Item(value, [])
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
            return _Item(text, [image] if image and layout.images else [])
    elif value.keys() & _IMAGE_ADDRESSES:
        return _Item("", [value] if layout.images else [])
    raise RecordError(f"malformed text: {column} holds neither a string nor an image")
