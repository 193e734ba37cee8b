"""Settles a file's fields from its first rows, and says once what would be wrong with most of them."""

import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from msgspec.structs import replace

from tokloom.core.errors import RecordError, UserError
from tokloom.core.wording import nearest
from tokloom.files.places import is_embedded
from tokloom.sources import delimited, parts
from tokloom.sources.account import FieldAccount
from tokloom.sources.bundles import OtherData
from tokloom.sources.conversations import conversation
from tokloom.sources.fields import (
    MAYBE_IMAGE,
    SPARSE_ROLES,
    Ambiguous,
    Roles,
    bundle_roles,
    given_names,
    plain_name,
    roles,
    two_readings,
)
from tokloom.sources.formats import COLUMNAR
from tokloom.sources.image_fields import image_path, take_images
from tokloom.sources.layout import ERROR, MEMBER, OUTSIDE, SKIPPED, FileEntry, FileLayout, is_image, media_of
from tokloom.sources.objectives import objective_of
from tokloom.sources.records import NoText, convert, is_conversation, read_bundles
from tokloom.sources.selection import has_field, leaves, path_name, select
from tokloom.sources.speakers import is_turns
from tokloom.sources.unused import FieldLog
from tokloom.store.record import Kind

PROBE_ROWS = 100
PROBE_PARTS = 25  # of at least one row each, so that huge rows are not all held

Rows = list[dict[str, Any]]


class NotData(UserError):
    """A file that is readable, but holds nothing known. A folder may hold such files beside its data."""


class Probe(NamedTuple):
    entry: FileEntry
    kind: Kind
    notes: tuple[tuple[str, str], ...]  # what was detected, for people to read
    paths: tuple[str, ...] = ()  # of the first images
    pictured: bool = False  # most rows name images
    sections: Sequence[FileEntry] = ()  # of a Parquet file
    columns: tuple[str, ...] = ()  # of its first rows, sorted
    is_empty: bool = False
    is_one_object: bool = False  # the file is one JSON object, and that is one row


def first_rows(data: str, entry: FileEntry) -> Rows:
    first = itertools.islice(parts.cut(data, entry, base=4096), PROBE_PARTS)
    every = (row for part in first for _, row in parts.rows(part))
    return [row for row in itertools.islice(every, PROBE_ROWS) if isinstance(row, dict)]


def probe_rows(entry: FileEntry, rows: Rows) -> Probe:
    if entry.layout.objective == "auto" and rows:
        entry = entry._replace(layout=replace(entry.layout, objective=objective_of(rows, entry.layout)))
    layout = entry.layout
    notes = {"format": layout.format}
    if layout.encoding:
        notes["encoding"] = layout.encoding
    if layout.format == "csv":
        notes["delimiter"] = delimited.DELIMITERS[layout.delimiter]
    if not rows:
        return Probe(entry, Kind.DOCUMENT, tuple(notes.items()))
    _check_given(rows, entry.file, layout)
    selected = [select(row, layout) for row in rows]
    keys = _keys(selected)
    if layout.has_bundles:
        layout = _with_conversation(selected, keys, layout)
        layout = _with_image_field(selected, keys, entry.file, layout, _roles(keys, layout))
    elif not layout.text_only:
        _refuse_interleaved(selected, entry.file, layout)
        layout = _with_images(selected, keys, entry.file, _with_conversation(selected, keys, layout))
    _check_readable(rows, entry, layout)
    used = _roles(keys, layout)
    talks = bool(used.conversation or used.prompt or used.rejected)
    if layout.format in COLUMNAR and layout.ignore:
        layout = replace(layout, columns=_needed(rows, layout))
    talk = ("conversation", "prompt", "context", "reasoning", "answer", "system", "tools")
    shown = (*(talk if talks else ["text"]), "chosen", "rejected", "label", "anchor", "positive", "negative")
    named = {role: getattr(used, role) for role in (*shown, "image", "split", "group")}
    notes["fields"] = ", ".join(f"{role}: {'/'.join(keys)}" for role, keys in named.items() if keys)
    images = [_images(row, layout) for row in (rows if layout.has_bundles else selected)]
    paths = dict.fromkeys(path for listed in images for image in listed if (path := image_path(image)))
    pictured = sum(map(bool, images)) * 2 > len(rows)
    kind = Kind.CONVERSATION if talks else Kind.CAPTION if pictured else Kind.DOCUMENT
    kind = Kind.CONTRASTIVE if used.anchor or used.positive else kind
    probe = Probe(entry._replace(layout=layout), kind, tuple(notes.items()), tuple(paths)[:50], pictured)
    return probe._replace(
        columns=tuple(sorted(keys)), is_one_object=len(rows) == 1 and layout.format == "object"
    )


def _roles(keys: tuple[str, ...], layout: FileLayout) -> Roles:
    if layout.has_bundles:
        return bundle_roles(keys, layout.fields, layout.objective)
    return roles(keys, layout.fields, layout.text_only)


def _keys(rows: Rows) -> tuple[str, ...]:
    return tuple(dict.fromkeys(key for row in rows for key in row if key not in (OUTSIDE, SKIPPED, ERROR)))


def _needed(rows: Rows, layout: FileLayout) -> tuple[str, ...]:
    """A table's columns without those that are only ignored, which then need not be read."""
    wanted = [*layout.keep, *(name for names in given_names(layout.fields).values() for name in names)]
    starts = {plain_name(start) for name in wanted for start in (name, name.partition(".")[0])}
    unread = set(map(plain_name, layout.ignore)) - starts
    return tuple(key for key in _keys(rows) if plain_name(key) not in unread)


def _check_given(rows: Rows, file: str, layout: FileLayout) -> None:
    keys = _keys(rows)
    for role, names in given_names(layout.fields).items():
        # Many rows may pass before one has these. FieldAccount checks them once all are read.
        for name in () if role in SPARSE_ROLES else names:
            if any(has_field(row, name) for row in rows):
                continue
            paths = (path_name(key, path) for key in rows[0] for path, _ in leaves(rows[0][key]))
            others = list(itertools.islice(paths, 50)) if "." in name else keys
            option = layout.option(f"fields.{role}")
            raise NotData(f'{file}: {option} is "{name}", no field here; {nearest(name, others or keys)}')


def _mostly(rows: Rows, key: str, test: Callable[[Any], bool]) -> bool:
    values = (row.get(key) for row in rows)
    firsts = (value[0] if value and isinstance(value, list) else value for value in values)
    return sum(map(test, firsts)) * 2 > len(rows)


def _refuse_interleaved(rows: Rows, file: str, layout: FileLayout) -> None:
    """OBELICS has two lists with a null wherever the other has an item, and MMC4 a list of each."""
    for row in () if layout.fields.text else rows:
        lists = {plain_name(key): key for key, value in row.items() if isinstance(value, list)}
        if {"textlist", "imageinfo"} <= lists.keys():
            texts, images = lists["textlist"], lists["imageinfo"]
        elif {"texts", "images"} <= lists.keys() and None in row[lists["texts"]]:
            texts, images = lists["texts"], lists["images"]
        else:
            continue
        raise UserError(
            f"{file}: interleaved documents ({texts} and {images}) are not supported; for the text alone, "
            f"{layout.advise('fields.text', [texts])} and set source.images to false"
        )


def _with_conversation(rows: Rows, keys: tuple[str, ...], layout: FileLayout) -> FileLayout:
    """Gemini's `contents` are turns, but elsewhere that name holds a document."""
    used = roles(keys, layout.fields, False)
    for key in () if used.conversation or used.prompt or layout.fields.text else keys:
        if plain_name(key) == "contents" and _mostly(rows, key, _is_message):
            return replace(layout, fields=replace(layout.fields, conversation=key))
    return layout


def _is_message(value: Any) -> bool:
    return is_turns(value) or (isinstance(value, dict) and "parts" in value)


def _with_image_field(
    rows: Rows, keys: tuple[str, ...], file: str, layout: FileLayout, used: Roles
) -> FileLayout:
    """With the field whose values are images, if no name says which that is."""
    if used.image or (used.anchor and used.positive):
        return layout
    taken = used.text + used.anchor + used.positive + used.negative
    pictures = [key for key in keys if key not in taken and _mostly(rows, key, _is_picture)]
    usual = [key for name in MAYBE_IMAGE for key in pictures if plain_name(key) == name]
    has_caption = "caption" in map(plain_name, keys)
    ids = [key for key in keys if has_caption and plain_name(key) in ("imageid", "imageurl")]
    if len(pictures) > 1 and not usual:
        raise UserError(f"{file}: {two_readings(pictures, 'image', layout)}")
    return replace(layout, fields=replace(layout.fields, image=next(iter(usual + pictures + ids), None)))


def _with_images(rows: Rows, keys: tuple[str, ...], file: str, layout: FileLayout) -> FileLayout:
    """Settles, by their values, the fields that their names leave open."""
    fields = _with_image_field(rows, keys, file, layout, roles(keys, layout.fields, False)).fields
    used = roles(keys, fields, False)
    has_text = used.text or used.conversation or used.prompt
    if not has_text and layout.format == "csv" and not used.image and keys[:1] == ("1",):
        wordy = [key for key in keys if _is_wordy(rows, key)]  # of a table without a header
        fields = replace(fields, text=wordy[0] if len(wordy) == 1 else None)
    if used.conversation or used.prompt or not used.image:
        return replace(layout, fields=fields)
    pictured = sum(any(row.get(key) for key in used.image) for row in rows) * 2 >= len(rows)
    if not used.text:
        other = [key for key in keys if key not in used.image + used.split and _is_wordy(rows, key)]
        if layout.format in COLUMNAR:  # a class's name is no caption
            other = [key for key in other if not re.search("label|class", plain_name(key))]
        if len(other) == 1 and layout.format == "csv":
            fields = replace(fields, text=other[0])
        elif not other or layout.fields.image:
            return replace(layout, fields=fields, expects="images")
    return replace(layout, fields=fields, expects="captions" if pictured else "")


def _is_picture(value: Any) -> bool:
    if isinstance(value, str):
        return is_image(value) or (is_embedded(value) and not re.match("data:(?!image/)", value))
    return isinstance(value, dict) and MEMBER in value and not media_of(value)


def _is_wordy(rows: Rows, key: str) -> bool:
    """Whether a column could hold captions: most values are words, or one is several."""
    phrases = (row[key] for row in rows if isinstance(row.get(key), str) and row[key].count(" ") > 1)
    return _mostly(rows, key, _is_wording) or any(map(_is_wording, phrases))


def _is_wording(value: Any) -> bool:
    """Whether a value could be a caption, rather than a number, an id or an address."""
    if isinstance(value, dict):
        texts = (item for item in value.values() if isinstance(item, str))
        return MEMBER not in value and any(map(_is_wording, texts))
    return isinstance(value, str) and not re.fullmatch(r"[\W\d]*|[!-~]*[\d/_][!-~]*", value[:200])


def _check_readable(rows: Rows, entry: FileEntry, layout: FileLayout) -> None:
    """A fault that most rows share lies in the settings, and is said once."""
    faults: dict[type, list[Exception]] = defaultdict(list)
    log = FieldLog()
    log.file = file = entry.file
    for row in rows:
        try:
            convert(row, file, layout, log)
        except (RecordError, UnicodeError, RecursionError) as error:
            faults[type(error)].append(error)
    if len(faults[Ambiguous]) * 2 > len(rows):
        raise UserError(f"{file}: {faults[Ambiguous][0]}")
    if len(faults[OtherData]) == len(rows):
        raise NotData(f"{file}: objective {layout.objective} finds {faults[OtherData][0]}")
    if len(faults[NoText]) == len(rows):
        account = FieldAccount(entry.layout)
        try:
            account.add(log.summary(), 0)
        except UserError as refusal:
            raise NotData(refusal) from None
        image = roles(_keys(rows), layout.fields, layout.text_only).image
        alone = f"; for the images alone, {layout.advise('fields.image', image[0])}" if image else ""
        fixes = f"{account.adviser.naming_text()}{alone}{account.adviser.other_objective()}"
        raise NotData(f"{file}: {faults[NoText][0]}; {fixes}")


def _images(row: dict[str, Any], layout: FileLayout) -> list[Any]:
    used, rest, listed = roles(tuple(row), layout.fields, layout.text_only), dict(row), []
    with suppress(RecordError, RecursionError, UnicodeError):
        listed = take_images(rest, used, layout)
        if layout.has_bundles:
            return [image for bundled in read_bundles(row, layout, [])[0] for image in bundled.images]
        if is_conversation(rest, used, layout):
            return conversation(rest, used, listed, layout, [])[1]
    return listed
