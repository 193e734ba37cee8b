"""Detects a file's format and encoding from its first bytes, and settles its fields from its first rows."""

import codecs
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from tokloom.core.encodings import UTF8, encoding_of, lines_before
from tokloom.core.errors import RecordError, UserError, nearest
from tokloom.files import streams
from tokloom.files.archives import is_embedded
from tokloom.files.streams import LFS_FIX, LFS_POINTER, Undecodable, Unreadable
from tokloom.sources.chunks import chunk_rows, cut, opened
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
from tokloom.sources.fields.paths import has_field, leaves, parsed, path_name, select
from tokloom.sources.fields.unused import FieldLog
from tokloom.sources.formats.csv import DELIMITERS
from tokloom.sources.formats.format import Head
from tokloom.sources.formats.parquet import COLUMNAR, declared_classes, sections
from tokloom.sources.formats.table import DATA_SUFFIXES, FORMATS
from tokloom.sources.formats.text import SEPARATOR
from tokloom.sources.images import image_path, take_images
from tokloom.sources.layouts.layout import NoLayout, usual_roles
from tokloom.sources.layouts.prompt import from_transcript
from tokloom.sources.layouts.table import layouts_of, objective_of
from tokloom.sources.options import (
    ERROR,
    MAX_RECORD,
    MEMBER,
    OUTSIDE,
    SKIPPED,
    TEXT_SUFFIXES,
    NotData,
    Probe,
    ReadOptions,
    SourceFile,
    is_image,
    media_of,
    stem_and_suffix,
)
from tokloom.sources.records import convert, read_row
from tokloom.store.record import Kind

_REFUSED = {
    rb"PK\x03\x04(?s:.*)xl/|\xd0\xcf\x11\xe0": "a spreadsheet or Office file; save it as CSV",
    rb"PK\x03\x04|7z\xbc\xaf|Rar!\x1a": "an archive; unpack it first",
}
_FEW_LINES = re.compile(rb"(?:.*+\n){3}")
STRAY_ZEROS = 2  # bytes, which even a short text may hold


class Unsupported(UserError):
    """Data of a kind that tokloom cannot read. Skipping it would lose records."""


def probe_file(data: str, entry: SourceFile, *, fields: bool = True) -> Probe:
    """`entry.layout` holds the user's settings; the result's holds all else but where the images are.

    Without `fields` its rows may hold anything.
    """
    with opened(data, entry) as file:
        raw, whole = _head(streams.blocks(file))
        options = _binary(raw[: streams.HEAD], entry)
        if options is None:
            encoding = encoding_of(raw, entry.options.encoding)
            head = raw
            if encoding != UTF8:
                head, whole = _head(streams.text_blocks(file, encoding))
            _check_text(head, whole, entry)
            options = _textual(head, whole, entry._replace(options=replace(entry.options, encoding=encoding)))
            if options.format == "txt":
                probe = _documents(entry, options, [head] if whole else streams.text_blocks(file, encoding))
                return probe._replace(is_empty=whole and not head[options.skip :].strip())
    entry = entry._replace(options=options)
    try:
        return _with_fields(data, entry) if fields else Probe(entry, Kind.DOCUMENT, ())
    except NotData:
        if stem_and_suffix(entry.file)[1] == ".txt" and options.format.startswith("json"):
            return probe_file(data, entry._replace(options=replace(entry.options, format="txt")))
        raise


def _binary(head: bytes, entry: SourceFile) -> ReadOptions | None:
    if head.startswith(LFS_POINTER):
        raise Unreadable(LFS_FIX)
    if re.match(rb"WARC/\d\.\d+\r?\n", head) and entry.options.format != "txt":
        fix = "extract its text into JSON Lines first, as datatrove's WarcReader does"
        raise Unsupported(f"{entry.file}: a WARC or WET archive, which is not supported; {fix}")
    if (media := media_of(entry.file)) and not entry.options.format:
        raise NotData(f"{entry.file}: {media} is not supported; name a file of text or of captioned images")
    for magic, what in _REFUSED.items():
        if re.match(magic, head):
            raise NotData(f"{entry.file}: {what}")
    suffix = stem_and_suffix(entry.file)[1]
    binary = {name: form for name, form in FORMATS.items() if form.magic}
    actual = next((name for name in binary if re.match(binary[name].magic, head)), None)
    name = (
        entry.options.format
        or actual
        or next((name for name in binary if suffix in binary[name].suffixes), "")
    )
    if name != actual and (actual or name in COLUMNAR):
        fix = (
            f"change {entry.options.option('format')}"
            if entry.options.format
            else "download or copy it again"
        )
        raise Unreadable(f"not {name}{f', but {actual}' if actual else ''}; {fix}")
    return replace(entry.options, format=name, numbered=False) if name in binary else None


def _head(blocks: Iterator[bytes]) -> tuple[bytes, bool]:
    """The first block and as many more as hold a few lines, and whether that is all there is."""
    head = [next(blocks, b"")]
    for block in blocks:
        head.append(block)
        if _FEW_LINES.match(block) or _FEW_LINES.match(head[-2]) or sum(map(len, head)) > MAX_RECORD:
            return b"".join(head), False
    return b"".join(head), True


def _check_text(head: bytes, whole: bool, entry: SourceFile) -> None:
    """UTF-16 without its byte-order mark is valid UTF-8, but for its many zero bytes."""
    sample = head[: streams.HEAD]
    if sample.count(0) > max(len(sample) // 100, STRAY_ZEROS):
        if entry.options.format or stem_and_suffix(entry.file)[1] in DATA_SUFFIXES:
            raise Undecodable(f":{sample.count(10, 0, sample.index(0)) + 1}", UTF8)
        fix = f"if it is text, save it as UTF-8 or set {entry.options.option('encoding')}"
        raise NotData(f"{entry.file}: not text, Parquet, Arrow or a tar; {fix}")
    try:
        codecs.getincrementaldecoder(UTF8)().decode(head, final=whole)
    except UnicodeDecodeError as error:
        raise Undecodable(f":{lines_before(error) + 1}", UTF8) from None


def _textual(head: bytes, whole: bool, entry: SourceFile) -> ReadOptions:
    options, suffix = entry.options, stem_and_suffix(entry.file)[1]
    skip = 3 if head.startswith(b"\xef\xbb\xbf") else 0
    returns = b"\r" in head and b"\n" not in head
    options = replace(options, skip=skip, returns=returns)
    head = head.replace(b"\r", b"\n") if returns else head
    forced = options.format
    is_text = suffix in TEXT_SUFFIXES or (options.documents != "auto" and suffix == ".txt")
    if forced == "txt" or (not forced and is_text):
        return replace(options, format="txt")
    forms = [FORMATS[forced]] if forced else FORMATS.values()
    try:
        for matches in dict.fromkeys(form.matches for form in forms):
            if found := matches(Head(head, whole, options, suffix)):
                return found
    except NotData as error:
        raise NotData(f"{entry.file}: {error}") from None
    return replace(options, format="txt")


def _documents(entry: SourceFile, options: ReadOptions, blocks: Iterable[bytes]) -> Probe:
    documents = options.documents
    if documents == "auto":
        # Beyond the size of one record, a file without a separator is refused whatever is chosen.
        documents, tail = "file", b""
        for block in itertools.islice(blocks, 2 + MAX_RECORD // streams.BLOCK):
            block = block if tail else block[options.skip :]
            if SEPARATOR.search(tail + (block.replace(b"\r", b"\n") if options.returns else block)):
                documents = "separator"
                break
            tail = b" " + block[-32:]
    options = replace(options, documents=documents, returns=options.returns and documents != "file")
    meaning = "between lines of <|endoftext|>" if documents == "separator" else f"one per {documents}"
    notes = ("format", "txt"), ("documents", f"{documents} ({meaning})"), ("encoding", options.encoding)
    return Probe(entry._replace(options=options), Kind.DOCUMENT, notes)


def _with_fields(data: str, entry: SourceFile) -> Probe:
    probe = probe_rows(entry, first_rows(data, entry))
    options = probe.entry.options
    if options.objective == "classify" and options.format in COLUMNAR:
        for column in _roles(probe.columns, options).label[:1]:
            with opened(data, entry) as file:
                probe = probe._replace(classes=declared_classes(file, column))
    if options.format != "parquet":
        return probe
    with opened(data, entry) as file:
        return probe._replace(sections=sections(file, probe.entry))


PROBE_ROWS = 100
PROBE_PARTS = 25  # of at least one row each, so that huge rows are not all held

Rows = list[dict[str, Any]]


def first_rows(data: str, entry: SourceFile) -> Rows:
    first = itertools.islice(cut(data, entry, base=4096), PROBE_PARTS)
    every = (row for part in first for _, row in chunk_rows(part))
    return [row for row in itertools.islice(every, PROBE_ROWS) if isinstance(row, dict)]


def probe_rows(entry: SourceFile, rows: Rows) -> Probe:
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
        options = _with_image_field(selected, keys, entry.file, options, _roles(keys, options))
    elif not options.text_only:
        _refuse_interleaved(selected, entry.file, options)
        options = _with_images(selected, keys, entry.file, _with_conversation(selected, keys, options))
    _check_readable(rows, entry, options)
    used = _roles(keys, options)
    talks = bool(used.conversation or used.prompt or used.rejected)
    if options.format in COLUMNAR and options.ignore:
        options = replace(options, columns=_needed(rows, options))
    talk = ("conversation", "prompt", "context", "reasoning", "answer", "system", "tools")
    shown = (*(talk if talks else ["text"]), "chosen", "rejected", "label", "anchor", "positive", "negative")
    shown += ("text_pair", "input", "target")
    named = {role: getattr(used, role) for role in (*shown, "image", "split", "group")}
    notes["fields"] = ", ".join(f"{role}: {'/'.join(keys)}" for role, keys in named.items() if keys)
    images = [_images(row, options) for row in selected]
    paths = dict.fromkeys(path for listed in images for image in listed if (path := image_path(image)))
    pictured = sum(map(bool, images)) * 2 > len(rows)
    kind = Kind.CONVERSATION if talks else Kind.CAPTION if pictured else Kind.DOCUMENT
    kind = Kind.CONTRASTIVE if used.anchor or used.positive else kind
    if options.objective == "seq2seq" or (options.objective == "classify" and not talks):
        kind = Kind.SEQ2SEQ if options.objective == "seq2seq" else Kind.CLASSIFIED
    probe = Probe(entry._replace(options=options), kind, tuple(notes.items()), tuple(paths)[:50], pictured)
    return probe._replace(
        plain_prompts=bool(used.prompt) and all(_is_plain_prompt(row, used) for row in selected),
        columns=tuple(sorted(keys)),
        is_one_object=len(rows) == 1 and options.format == "object",
    )


def _is_plain_prompt(row: dict[str, Any], used: Roles) -> bool:
    if any(row.get(key) for key in used.conversation):
        return False
    values = (row.get(key) for key in used.prompt)
    return not any(is_turns(from_transcript(parsed(value, python=True))) for value in values)


def _roles(keys: tuple[str, ...], options: ReadOptions) -> Roles:
    return layouts_of(options)[-1].roles(keys, options)


def _keys(rows: Rows) -> tuple[str, ...]:
    return tuple(dict.fromkeys(key for row in rows for key in row if key not in (OUTSIDE, SKIPPED, ERROR)))


def _needed(rows: Rows, options: ReadOptions) -> tuple[str, ...]:
    """A table's columns without those that are only ignored, which then need not be read."""
    wanted = [*options.keep, *(name for names in given_names(options.fields).values() for name in names)]
    starts = {plain_name(start) for name in wanted for start in (name, name.partition(".")[0])}
    unread = set(map(plain_name, options.ignore)) - starts
    return tuple(key for key in _keys(rows) if plain_name(key) not in unread)


def _check_given(rows: Rows, file: str, options: ReadOptions) -> None:
    keys = _keys(rows)
    for role, names in given_names(options.fields).items():
        # Many rows may pass before one has these. FieldAccount checks them once all are read.
        for name in () if role in SPARSE_ROLES else names:
            if any(has_field(row, name) for row in rows):
                continue
            paths = (path_name(key, path) for key in rows[0] for path, _ in leaves(rows[0][key]))
            others = list(itertools.islice(paths, 50)) if "." in name else keys
            option = options.option(f"fields.{role}")
            raise NotData(f'{file}: {option} is "{name}", no field here; {nearest(name, others or keys)}')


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
    if not has_text and options.format == "csv" and not used.image and keys[:1] == ("1",):
        wordy = [key for key in keys if _is_wordy(rows, key)]  # of a table without a header
        fields = replace(fields, text=wordy[0] if len(wordy) == 1 else None)
    if used.conversation or used.prompt or not used.image:
        return replace(options, fields=fields)
    pictured = sum(any(row.get(key) for key in used.image) for row in rows) * 2 >= len(rows)
    if not used.text:
        other = [key for key in keys if key not in used.image + used.split and _is_wordy(rows, key)]
        if options.format in COLUMNAR:  # a class's name is no caption
            other = [key for key in other if not re.search("label|class", plain_name(key))]
        if len(other) == 1 and options.format == "csv":
            fields = replace(fields, text=other[0])
        elif not other or options.fields.image:
            return replace(options, fields=fields, expects="images")
    return replace(options, fields=fields, expects="captions" if pictured else "")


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
    if options.objective != "next_token":
        raise NotData(f"{file}: objective {options.objective} finds {faults[NoLayout][0]}")
    try:
        FieldAccount(entry.options).add(log.summary(), 0)
    except UserError as refusal:
        raise NotData(refusal) from None
    others = "" if options.text_only else "; or, for prompts without answers, set `objective: prompt`"
    raise NotData(f"{file}: {faults[NoLayout][0]}; name the columns to use in {field_keys(options)}{others}")


def _images(row: dict[str, Any], options: ReadOptions) -> list[Any]:
    with suppress(RecordError, RecursionError, UnicodeError):
        if drafts := read_row(row, options)[1]:
            return drafts[0].images
    with suppress(RecordError):
        return take_images(dict(row), usual_roles(tuple(row), options), options)
    return []
