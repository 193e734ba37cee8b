"""Settles a file's objective and fields from its first rows."""

import itertools
import re
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from msgspec.structs import replace
from xxhash import xxh3_128_hexdigest

from tokloom.core.errors import RecordError, UserError, nearest
from tokloom.media.modalities import CLIP_KINDS, MODALITIES
from tokloom.sources.chunks import chunk_rows, cut, place_of
from tokloom.sources.fields.account import FieldAccount, field_keys
from tokloom.sources.fields.names import (
    MAYBE_IMAGE,
    SPARSE_ROLES,
    Ambiguous,
    Roles,
    given_names,
    is_turns,
    plain_name,
    roles,
    two_readings,
)
from tokloom.sources.fields.paths import has_field, is_among, leaves, parsed, path_name, select
from tokloom.sources.fields.templates import template_of
from tokloom.sources.fields.unused import FieldLog
from tokloom.sources.formats.csv import DELIMITERS
from tokloom.sources.formats.json import as_line
from tokloom.sources.formats.parquet import COLUMNAR
from tokloom.sources.layouts.layout import NoLayout, usual_roles
from tokloom.sources.layouts.prompt import from_transcript, with_rewards_kept
from tokloom.sources.layouts.table import layouts_of, objective_of
from tokloom.sources.media import given_kind, paths_of, take_media
from tokloom.sources.options import (
    ERROR,
    MEMBER,
    OUTSIDE,
    SKIPPED,
    NotData,
    Probe,
    ReadOptions,
    SourceFile,
    clip_kind_of,
    kind_of,
)
from tokloom.sources.records import convert, read_row
from tokloom.sources.reshaping import after_map, mapped, mapped_rows, with_templates
from tokloom.store.record import Kind

PROBE_ROWS = 100
PROBE_PARTS = 25  # of at least one row each, so that huge rows are not all held
OTHER_WAYS = (
    'Or give templates over the columns in source.prompt and source.answer, such as "Translate: {column}"; '
    "or reshape each row with a function, in source.map"
)

Rows = list[dict[str, Any]]


def first_rows(data: str, entry: SourceFile) -> Rows:
    """As `source.map` gives them. It may drop the first thousands."""
    options, parts = entry.options, cut(data, entry, base=4096)
    for growth in (1, 10, 100, 1000) if options.map else (1,):
        first = itertools.islice(parts, PROBE_PARTS * growth)
        every = ((place_of(part, line), row) for part in first for line, row in chunk_rows(part))
        placed = list(itertools.islice(every, PROBE_ROWS if growth == 1 else None))
        rows = [row for _, row in placed]
        if options.map:
            digest = xxh3_128_hexdigest(
                as_line([None if isinstance(row, RecordError) else row for row in rows])
            )
            made = mapped_rows(mapped(options, digest, placed))
            rows = list(itertools.chain.from_iterable(map(after_map, rows, made)))
        if options.reshapes:
            rows = [{"text": row} if isinstance(row, str) else row for row in rows]
        if (rows := [row for row in rows if isinstance(row, dict)]) or not placed:
            break
    return rows[:PROBE_ROWS]


def _templated(rows: Rows, entry: SourceFile) -> Rows:
    """Those that have values for the templates."""
    for role, text in entry.options.templates if rows else ():
        for name in template_of(text).columns:
            if not any(has_field(row, name) for row in rows):
                fix = f"{_nearest_field(name, rows)}; for the braces themselves, write {{{{{name}}}}}"
                raise NotData(f"{entry.file}: source.{role} has {{{name}}}, no field here; {fix}")
    filled = (with_templates(row, entry.options) for row in rows)
    return [row for row in filled if isinstance(row, dict)]


def probe_rows(entry: SourceFile, rows: Rows) -> Probe:
    rows = _templated(rows, entry)
    entry = entry._replace(options=_with_clip_fields(rows, entry))
    entry = entry._replace(options=with_rewards_kept(rows, entry.options))
    if entry.options.objective == "auto" and rows:
        entry = entry._replace(options=replace(entry.options, objective=objective_of(rows, entry.options)))
    options = entry.options
    notes = {"format": options.format}
    if options.encoding:
        notes["encoding"] = options.encoding
    if options.format == "csv":
        notes["delimiter"] = DELIMITERS[options.delimiter]
    if not rows:
        return Probe(entry, Kind.DOCUMENT, tuple(notes.items()))
    _check_given(rows, entry.file, options)
    selected = [select(row, options) for row in rows]
    keys = _keys(selected)
    if options.objective != "next_token":
        options = _with_conversation(selected, keys, options)
        options = _with_image_field(selected, keys, entry.file, options, roles_in(keys, options))
    elif not options.text_only:
        _refuse_interleaved(selected, entry.file, options)
        options = _with_images(selected, keys, entry.file, _with_conversation(selected, keys, options))
    _check_readable(rows, entry, options)
    used = roles_in(keys, options)
    talks = bool(used.conversation or used.prompt or used.rejected)
    if options.format in COLUMNAR and options.ignore and not options.map:
        options = replace(options, columns=_needed(rows, options))
    talk = ("conversation", "prompt", "context", "reasoning", "answer", "system", "tools")
    shown = (*(talk if talks else ["text"]), "chosen", "rejected", "label", "anchor", "positive", "negative")
    shown += ("text_pair", "input", "target")
    named = {role: getattr(used, role) for role in (*shown, *MODALITIES, "split", "group")}
    notes["fields"] = ", ".join(f"{role}: {'/'.join(keys)}" for role, keys in named.items() if keys)
    images = [_images(row, options) for row in selected]
    paths = dict.fromkeys(path for listed in images for medium in listed for path in paths_of(medium))
    pictured = sum(map(bool, images)) * 2 > len(rows)
    kind = Kind.CONVERSATION if talks else Kind.CAPTION if pictured else Kind.DOCUMENT
    if "system" in dict(options.templates) and not (talks or used.rejected):
        raise UserError(
            f"source.system: {entry.file} holds no conversations; add source.prompt and answer, or take it "
            "out"
        )
    kind = Kind.CONTRASTIVE if used.anchor or used.positive else kind
    if options.objective == "seq2seq" or (options.objective == "classify" and not talks):
        kind = Kind.SEQ2SEQ if options.objective == "seq2seq" else Kind.CLASSIFIED
    probe = Probe(entry._replace(options=options), kind, tuple(notes.items()), tuple(paths)[:50], pictured)
    return probe._replace(
        plain_prompts=bool(used.prompt) and all(_is_plain_prompt(row, used) for row in selected),
        modalities=frozenset(given_kind(medium) for listed in images for medium in listed),
        columns=tuple(sorted(keys)),
        is_one_object=len(rows) == 1 and options.format == "object",
    )


def _is_plain_prompt(row: dict[str, Any], used: Roles) -> bool:
    if any(row.get(key) for key in used.conversation):
        return False
    values = (row.get(key) for key in used.prompt)
    return not any(is_turns(from_transcript(parsed(value, python=True))) for value in values)


def roles_in(keys: tuple[str, ...], options: ReadOptions) -> Roles:
    return layouts_of(options)[-1].roles(keys, options)


def _keys(rows: Rows) -> tuple[str, ...]:
    return tuple(dict.fromkeys(key for row in rows for key in row if key not in (OUTSIDE, SKIPPED, ERROR)))


def _needed(rows: Rows, options: ReadOptions) -> tuple[str, ...]:
    """A table's columns without those that are only ignored, which then need not be read."""
    wanted = [
        *options.keep,
        *options.templated,
        *(name for names in given_names(options.fields).values() for name in names),
    ]
    starts = {plain_name(start) for name in wanted for start in (name, name.partition(".")[0])}
    unread = set(map(plain_name, options.ignore)) - starts
    return tuple(key for key in _keys(rows) if plain_name(key) not in unread)


def _check_given(rows: Rows, file: str, options: ReadOptions) -> None:
    for role, names in given_names(options.fields).items():
        # Many rows may pass before one has these. FieldAccount checks them once all are read.
        for name in () if role in SPARSE_ROLES else names:
            if not any(has_field(row, name) for row in rows):
                option = options.option(f"fields.{role}")
                raise NotData(f'{file}: {option} is "{name}", no field here; {_nearest_field(name, rows)}')


def _nearest_field(name: str, rows: Rows) -> str:
    paths = (path_name(key, path) for key in rows[0] for path, _ in leaves(rows[0][key]))
    return nearest(name, (list(itertools.islice(paths, 50)) if "." in name else []) or _keys(rows))


def _mostly(rows: Rows, key: str, test: Callable[[Any], bool]) -> bool:
    values = (row.get(key) for row in rows)
    firsts = (value[0] if value and isinstance(value, list) else value for value in values)
    return sum(map(test, firsts)) * 2 > len(rows)


def _refuse_interleaved(rows: Rows, file: str, options: ReadOptions) -> None:
    """OBELICS has two lists with a null wherever the other has an item, and MMC4 a list of each."""
    for row in () if options.fields.text else rows:
        lists = {plain_name(key): key for key, value in row.items() if isinstance(value, list)}
        if {"textlist", "imageinfo"} <= lists.keys():
            texts, images = lists["textlist"], lists["imageinfo"]
        elif {"texts", "images"} <= lists.keys() and None in row[lists["texts"]]:
            texts, images = lists["texts"], lists["images"]
        else:
            continue
        raise UserError(
            f"{file}: interleaved documents ({texts} and {images}) are not supported; for the text alone, "
            f"{options.advise('fields.text', [texts])} and set source.images to false"
        )


def _with_conversation(rows: Rows, keys: tuple[str, ...], options: ReadOptions) -> ReadOptions:
    """Gemini's `contents` are turns, but elsewhere that name holds a document."""
    used = roles(keys, options.fields)
    for key in () if used.conversation or used.prompt or options.fields.text else keys:
        if plain_name(key) == "contents" and _mostly(rows, key, _is_message):
            return replace(options, fields=replace(options.fields, conversation=key))
    return options


def _is_message(value: Any) -> bool:
    return is_turns(value) or (isinstance(value, dict) and "parts" in value)


def _with_clip_fields(rows: Rows, entry: SourceFile) -> ReadOptions:
    """With the fields whose values are clips, if no name says which those are."""
    options, keys = entry.options, _keys(rows)
    used = roles(keys, options.fields, options.text_only)
    taken = {key for played in used.played().values() for key in played} | {
        key for key in keys if is_among(key, options.ignore + options.keep)
    }
    for kind in () if options.text_only else CLIP_KINDS:
        if getattr(used, kind) or getattr(options.fields, kind):
            continue
        clips = [key for key in keys if key not in taken and _holds(rows, key, kind)]
        if len(clips) > 1:
            raise UserError(f"{entry.file}: {two_readings(clips, kind, options)}")
        if clips:
            options = replace(options, fields=replace(options.fields, **{kind: clips[0]}))
    return options


def _holds(rows: Rows, key: str, kind: str) -> bool:
    """Whether most rows have such a clip there, or all that have anything do and its name says so."""
    values = [value[0] if isinstance(value, list) else value for row in rows if (value := row.get(key))]
    count = sum(clip_kind_of(value) == kind for value in values)
    return count * 2 > len(rows) or (0 < count == len(values) and kind in plain_name(key))


def _with_image_field(
    rows: Rows, keys: tuple[str, ...], file: str, options: ReadOptions, used: Roles
) -> ReadOptions:
    """With the field whose values are images, if no name says which that is."""
    if used.image or (used.anchor and used.positive):
        return options
    taken = used.text + used.anchor + used.positive + used.negative
    pictures = [key for key in keys if key not in taken and _mostly(rows, key, _is_picture)]
    usual = [key for name in MAYBE_IMAGE for key in pictures if plain_name(key) == name]
    has_caption = "caption" in map(plain_name, keys)
    ids = [key for key in keys if has_caption and plain_name(key) in ("imageid", "imageurl")]
    if len(pictures) > 1 and not usual:
        raise UserError(f"{file}: {two_readings(pictures, 'image', options)}")
    return replace(options, fields=replace(options.fields, image=next(iter(usual + pictures + ids), None)))


def _with_images(rows: Rows, keys: tuple[str, ...], file: str, options: ReadOptions) -> ReadOptions:
    """Settles, by their values, the fields that their names leave open."""
    fields = _with_image_field(rows, keys, file, options, roles(keys, options.fields)).fields
    used = roles(keys, fields)
    has_text = used.text or used.conversation or used.prompt
    if not has_text and options.has_cells and not used.media and keys[:1] == ("1",):
        wordy = [key for key in keys if _is_wordy(rows, key)]  # of a table without a header
        fields = replace(fields, text=wordy[0] if len(wordy) == 1 else None)
    if used.conversation or used.prompt or not used.media:
        return replace(options, fields=fields)
    pictured = sum(any(row.get(key) for key in used.media) for row in rows) * 2 >= len(rows)
    if not used.text:
        other = [key for key in keys if key not in used.media + used.split and _is_wordy(rows, key)]
        if options.format in COLUMNAR:  # a class's name is no caption
            other = [key for key in other if not re.search("label|class", plain_name(key))]
        if len(other) == 1 and options.has_cells:
            fields = replace(fields, text=other[0])
        elif not other or options.fields.image:
            return replace(options, fields=fields, expects="images")
    return replace(options, fields=fields, expects="captions" if pictured else "")


def _is_picture(value: Any) -> bool:
    return kind_of(value) == "image" and (isinstance(value, str) or MEMBER in value)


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


def _check_readable(rows: Rows, entry: SourceFile, options: ReadOptions) -> None:
    """A fault that most rows share lies in the settings, and is said once."""
    faults: dict[type, list[Exception]] = defaultdict(list)
    log = FieldLog()
    log.file = file = entry.file
    for row in rows:
        try:
            convert(row, file, options, log)
        except (RecordError, UnicodeError, RecursionError) as error:
            faults[type(error)].append(error)
    if len(faults[Ambiguous]) * 2 > len(rows):
        raise UserError(f"{file}: {faults[Ambiguous][0]}")
    if len(faults[NoLayout]) < len(rows):
        return
    ways = "" if options.text_only else f". {OTHER_WAYS}"
    if options.objective != "next_token":
        raise NotData(f"{file}: objective {options.objective} finds {faults[NoLayout][0]}{ways}")
    try:
        FieldAccount(entry.options).add(log.summary(), 0)
    except UserError as refusal:
        raise NotData(refusal) from None
    ways += ways and ". For prompts without answers, set `objective: prompt`"
    raise NotData(f"{file}: {faults[NoLayout][0]}; name the columns to use in {field_keys(options)}{ways}")


def _images(row: dict[str, Any], options: ReadOptions) -> list[Any]:
    with suppress(RecordError, RecursionError, UnicodeError):
        if drafts := read_row(row, options)[1]:
            return drafts[0].images
    with suppress(RecordError):
        return take_media(dict(row), usual_roles(tuple(row), options), options)
    return []
