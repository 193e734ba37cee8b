"""Reads a row of contrastive data: an anchor, its positives and any negatives, each a text or an image.

A list of anchors gives a record for each, as a list of captions does.
"""

from typing import Any, NamedTuple

from msgspec.structs import replace

from tokloom.core.errors import RecordError
from tokloom.files.archives import is_embedded
from tokloom.sources.fields.names import (
    EMPTY,
    contrastive_roles,
    is_label,
    is_turns,
    plain_name,
    roles,
    truth,
)
from tokloom.sources.fields.paths import parsed
from tokloom.sources.fields.unused import Leftover
from tokloom.sources.layouts.layout import Draft, Layout, NoLayout, SourceRow, identity_of
from tokloom.sources.layouts.slots import Slots
from tokloom.sources.layouts.turns import TurnReader
from tokloom.sources.media import parts_of
from tokloom.sources.options import MEMBER, ReadOptions, is_image
from tokloom.store.record import Kind, RecordSequence, text_of

MAX_ITEMS = 100_000  # in all the records of one row
MAX_PATH = 300  # characters; a longer string is a text, however it ends
_TEXTS, _IMAGE_ADDRESSES = ("text", "raw", "caption", "passage_text"), {MEMBER, "bytes", "path", "file_name"}


class _Item(NamedTuple):
    text: str
    images: list[Any]


def _records(row: SourceRow) -> list[Draft]:
    used, listed, options = row.roles, row.images, row.options
    if used.image and not options.images:
        raise NoLayout("source.images is false, so there is one side only; set it to true")

    def items(values: list[Any], column: str, images: str) -> list[_Item]:
        """ms-swift lists the images of each role's messages in a column of their own."""
        if values and is_turns(values[0]):
            return _of_messages([values] if isinstance(values[0], dict) else values, column, images, row)
        read = (_item(value, column, options, row.unused) for value in values if value not in EMPTY)
        return [item for item in read if item.images or item.text.strip()]

    anchors = positives = [_Item("", listed)] if listed else []
    negatives = []
    if used.anchor:
        values = map(row.values.pop, used.anchor) if used.numbered else [row.take("anchor")]
        anchors = items(
            [one for value in values for one in _listed(value, options)], used.anchor[0], "images"
        )
    if used.positive:
        good, bad = _by_label(_listed(row.take("positive"), options), row)
        positives, negatives = (items(values, used.positive[0], "positive_images") for values in (good, bad))
    for key in used.negative:
        negatives += items(_listed(row.values.pop(key), options), key, "negative_images")
    if not (anchors and positives):
        raise RecordError("empty positive" if anchors else "empty anchor")
    if len(anchors) * (len(positives) + len(negatives)) > MAX_ITEMS:
        raise RecordError(f"record too large: over {MAX_ITEMS:,} texts and images")
    if not set(map(repr, positives)).isdisjoint(map(repr, negatives)):
        raise RecordError("equal sides: a positive is among the negatives")
    return [_draft([anchor, *positives, *negatives], len(positives)) for anchor in anchors]


def _draft(items: list[_Item], positives: int) -> Draft:
    sequences = [RecordSequence.plain(item.text, parts_of(item.images)) for item in items]
    sequences[2 : 1 + positives] = [replace(one, label=True) for one in sequences[2 : 1 + positives]]
    images = [image for item in items for image in item.images]
    return Draft(Kind.CONTRASTIVE, sequences, images, identity_of(items[0].text))


def _listed(value: Any, options: ReadOptions) -> list[Any]:
    """A table's cell may spell a list, and `datasets` stores a list of objects as an object of lists."""
    if options.has_cells and isinstance(value, str) and value.startswith(('["', "['", "[]", "[{", "[[")):
        value = parsed(value, python=True)
    is_columns = isinstance(value, dict) and all(isinstance(column, list) for column in value.values())
    if is_columns and value.keys() & _TEXTS and len(set(map(len, value.values()))) == 1:
        return [dict(zip(value, cells, strict=True)) for cells in zip(*value.values(), strict=True)]
    return value if isinstance(value, list) else [value]


def _by_label(values: list[Any], row: SourceRow) -> tuple[list[Any], list[Any]]:
    """The positives and the negatives, by labels of 0 and 1 in a list beside them or inside each.

    Any other label or score stays unused, which stops the run.
    """
    for key in filter(is_label, list(row.values)):
        labels = parsed(row.values[key])
        if isinstance(labels, list) and len(labels) == len(values) and None not in map(truth, labels):
            del row.values[key]
            break
    else:
        is_objects = not row.roles.negative and all(isinstance(value, dict) for value in values)
        key = next(filter(is_label, values[0]), "") if values and is_objects else ""
        labels = [value.get(key) for value in values] if key else [None]
        if None in map(truth, labels):
            return values, []
        values = [{name: cell for name, cell in value.items() if name != key} for value in values]
    judged = list(zip(values, map(truth, labels), strict=True))
    return [value for value, is_good in judged if is_good], [
        value for value, is_good in judged if not is_good
    ]


def _of_messages(talks: list[Any], column: str, images: str, row: SourceRow) -> list[_Item]:
    """Each list of messages is one text, with a line for each message."""
    given = row.values.pop(images, None) or [] if row.options.images else []
    pictures = given if given and isinstance(given[0], list) else [given]
    items = []
    for at, talk in enumerate(talks):
        listed = pictures[at] if at < len(pictures) else []
        turns = TurnReader(row.options.ignore, row.unused, Slots(literal=not listed)).read(talk, column)
        text = "\n".join(text_of(turn.parts) for turn in turns)
        items.append(_Item(text.strip() if listed else text, listed))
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
        left += [Leftover(f"{column}.{key}", value[key]) for key in value if key not in (name, "image")]
        if isinstance(text, str):
            return _Item(text, [image] if image and options.images else [])
    elif value.keys() & _IMAGE_ADDRESSES:
        return _Item("", [value] if options.images else [])
    raise RecordError(f"malformed text: {column} holds neither a string nor an image")


def _is_contrastive(rows: list[dict[str, Any]], keys: tuple[str, ...], options: ReadOptions) -> bool:
    """By a positive's name or by a list of texts.

    For an encoder, a query with a passage and no label is too.
    """
    used = contrastive_roles(keys, options.fields)
    if not (used.anchor and used.positive):
        return False
    if any(plain_name(key).startswith("pos") for key in used.positive):
        return True
    if plain_name(used.anchor[0]) not in ("anchor", "query"):
        return False
    values = (_listed(row.get(key), options) for row in rows for key in used.positive)
    negatives = (row.get(key) for row in rows for key in used.negative)
    if any(isinstance(value, list) and not is_turns(value) for value in negatives):
        return True
    if any(len(value) > 1 and not is_turns(value) for value in values):
        return not roles(keys, options.fields).answer
    return options.model == "encoder" and not any(map(is_label, keys))


CONTRASTS = Layout(
    "contrastive",
    matches=lambda values, used: sum(map(bool, (used.anchor, used.positive, used.image))) > 1,
    records=_records,
    roles=lambda keys, options: contrastive_roles(keys, options.fields),
    suggests=_is_contrastive,
    lacking="no anchor with a positive; set source.fields.anchor and source.fields.positive to their fields",
)
