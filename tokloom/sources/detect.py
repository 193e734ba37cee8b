"""Detects a file's format and encoding from its first bytes, and its fields' roles from its first rows."""

import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from msgspec.structs import replace

from tokloom.core.errors import RecordError, UserError, nearest
from tokloom.files import streams
from tokloom.files.encodings import UTF8, guess_encoding, is_binary
from tokloom.files.streams import Unreadable
from tokloom.sources import columns, delimited, jsons, parts, plain
from tokloom.sources.containers import SIDECARS, members_encoding
from tokloom.sources.conversations import conversation
from tokloom.sources.fields import MAYBE_IMAGE, Ambiguous, plain_name, roles, two_readings
from tokloom.sources.formats import COLUMNAR
from tokloom.sources.layout import MAX_RECORD, MEMBER, FileEntry, FileLayout, is_image, stem_and_suffix
from tokloom.sources.records import NoText, convert, image_path, images_of, is_conversation
from tokloom.sources.splits import split_of_file, split_of_value
from tokloom.store.record import Kind

PROBE_ROWS = 100
PROBE_PARTS = 25  # of at least one row each, so that huge rows are not all held
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson", ".jsonlines")
TABLE_SUFFIXES = (".csv", ".tsv", ".psv", ".tab", ".token")

_MAGIC = {
    rb"PAR1": "parquet",
    rb"ARROW1|\xff\xff\xff\xff": "arrow",
    rb"(?s:.{257})ustar(?:\x00| )": "webdataset",
}
_BINARY_SUFFIXES = {
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".feather": "arrow",
    ".tar": "webdataset",
    ".tgz": "webdataset",
}
_REFUSED = {
    rb"PK\x03\x04(?s:.*)xl/|\xd0\xcf\x11\xe0": "a spreadsheet or Office file; save it as CSV",
    rb"PK\x03\x04|7z\xbc\xaf|Rar!\x1a": "an archive; unpack it first",
    rb"version https://git-lfs": "a Git LFS pointer, not the data; run `git lfs pull`",
}
_FEW_LINES = re.compile(rb"(?:.*+\n){3}")
DATA_SUFFIXES = (*JSON_SUFFIXES, *TABLE_SUFFIXES, *_BINARY_SUFFIXES, ".txt")


class NotData(UserError):
    """A file that is readable, but holds nothing known. A folder may hold such files beside its data."""


class Probe(NamedTuple):
    entry: FileEntry
    kind: Kind
    notes: tuple[tuple[str, str], ...]  # what was detected, for people to read
    paths: tuple[str, ...] = ()  # of the first images
    pictured: bool = False  # most rows name images
    sections: Sequence[FileEntry] = ()  # of a Parquet file


def probe_file(data: str, entry: FileEntry) -> Probe:
    """`entry.layout` holds the user's settings; the result's holds all else but where the images are."""
    with parts.opened(data, entry) as file:
        raw, whole = _head(streams.blocks(file))
        layout = _binary(raw[: streams.HEAD], entry)
        if layout is None:
            encoding = entry.layout.encoding or guess_encoding(raw)
            head = raw
            if encoding != UTF8:
                head, whole = _head(streams.text_blocks(file, encoding))
            layout = _textual(head, whole, entry._replace(layout=replace(entry.layout, encoding=encoding)))
            if layout.format == "txt":
                return _documents(entry, layout, [head] if whole else streams.text_blocks(file, encoding))
        elif layout.format == "webdataset" and not layout.encoding:
            first = itertools.islice(streams.members(file), PROBE_ROWS)
            texts = (
                read()
                for member, read in first
                if member.name.endswith((*SIDECARS, ".json")) and member.size < streams.HEAD
            )
            layout = replace(layout, encoding=members_encoding(texts))
    entry = entry._replace(layout=replace(layout, split=split_of_file(entry.file)))
    try:
        return _with_fields(data, entry)
    except NotData:
        if stem_and_suffix(entry.file)[1] == ".txt" and layout.format.startswith("json"):
            return probe_file(data, entry._replace(layout=replace(entry.layout, format="txt")))
        raise


def _binary(head: bytes, entry: FileEntry) -> FileLayout | None:
    for magic, what in _REFUSED.items():
        if re.match(magic, head):
            raise NotData(f"{entry.file}: {what}")
    suffix = stem_and_suffix(entry.file)[1]
    actual = next((name for magic, name in _MAGIC.items() if re.match(magic, head)), None)
    name = entry.layout.format or actual or _BINARY_SUFFIXES.get(suffix)
    if name != actual and (actual or name in COLUMNAR):
        fix = (
            f"change {entry.layout.option('format')}" if entry.layout.format else "download or copy it again"
        )
        raise Unreadable(f"not {name}{f', but {actual}' if actual else ''}; {fix}")
    return replace(entry.layout, format=name, numbered=False) if name in _MAGIC.values() else None


def _head(blocks: Iterator[bytes]) -> tuple[bytes, bool]:
    """The first block and as many more as hold a few lines, and whether that is all there is."""
    head = [next(blocks, b"")]
    for block in blocks:
        head.append(block)
        if _FEW_LINES.match(block) or _FEW_LINES.match(head[-2]) or sum(map(len, head)) > MAX_RECORD:
            return b"".join(head), False
    return b"".join(head), True


def _textual(head: bytes, whole: bool, entry: FileEntry) -> FileLayout:
    layout, suffix = entry.layout, stem_and_suffix(entry.file)[1]
    skip = 3 if head.startswith(b"\xef\xbb\xbf") else 0
    sample = head[: streams.HEAD]
    if is_binary(sample) and not layout.format:
        raise NotData(f"{entry.file}: not text, Parquet, Arrow or a tar; if it is text, save it as UTF-8")
    returns = b"\r" in head and b"\n" not in head
    layout = replace(layout, skip=skip, returns=returns)
    head = head.replace(b"\r", b"\n") if returns else head
    forced = layout.format
    if forced == "txt" or (not forced and layout.documents != "auto" and suffix == ".txt"):
        return replace(layout, format="txt")
    if forced != "csv" and (as_json := _json(head, whole, layout, suffix)):
        return as_json
    table = forced == "csv" or suffix in TABLE_SUFFIXES
    if table or not layout.text_only:
        lines = head if whole else head[: head.rfind(b"\n", 0, 4 * streams.HEAD) + 1] or head
        may_be = table or re.search(rb"(?i)\.(?:jpe?g|png|webp|gif|bmp|tif)", sample) or _has_header(sample)
        guess = delimited.guess(lines, layout, "\t" if suffix == ".tsv" else ",") if may_be else None
        if guess and (table or _is_table(guess)):
            return guess.layout
        if table and head[skip:].strip():
            raise NotData(
                f"{entry.file}: no header found; for plain text set {layout.option('format')} to txt"
            )
    return replace(layout, format="txt")


def _has_header(sample: bytes) -> bool:
    return re.match(rb'(?:\xef\xbb\xbf)?\s*"?\w+"?(?: ?[,;|\t] ?"?\w+"?)+\r?\n', sample) is not None


def _is_table(guess: delimited.Guess) -> bool:
    """Whether a file with no table's suffix is one all the same."""
    wide = len(guess.layout.columns) > 1
    return wide and guess.regular >= 0.5 and (guess.has_images or guess.names > 1)


def _json(head: bytes, whole: bool, layout: FileLayout, suffix: str) -> FileLayout | None:
    forced, body = layout.format, head[layout.skip :].lstrip()
    claimed = bool(forced) or suffix in JSON_SUFFIXES
    lines = [line.strip() for line in body[: 4 * streams.HEAD].split(b"\n")[:-1] or body.split(b"\n", 2)[:1]]
    lines = [line for line in lines if line][:20]
    closed = sum(line.startswith(b"{") and line.endswith(b"}") for line in lines)
    several = b"\n" in body.rstrip()
    if forced == "jsonl":
        return layout
    if not claimed and not re.match(rb'(?:\[\s*)?\{\s*"[^"\n]*"\s*:', body):
        return None
    stray = closed * 2 > len(lines) and lines[0].endswith(b"]")
    if body.startswith(b"[") and forced != "object" and not stray:
        skip = len(head) - len(body) + 1
        first_line = 1 + head.count(b"\n", 0, skip)
        return replace(layout, format="json", array=True, skip=skip, first_line=first_line, numbered=several)
    pretty = (
        bool(lines) and lines[0].startswith(b"{") and lines[0][-1:] in b"{[," and closed * 2 <= len(lines)
    )
    per_line = (several and closed * 2 >= len(lines)) or suffix in JSON_SUFFIXES[1:]
    if forced != "object" and (not body or (per_line and not pretty)):
        return replace(layout, format="jsonl")
    if not body.startswith(b"{"):
        raise Unreadable(f"not JSON: it starts with {body[:20].decode(errors='replace')!r}")
    if forced != "object" and jsons.has_several(body[: 2 * streams.BLOCK]):
        return replace(layout, format="json")
    if claimed:
        return replace(layout, format="object", skip=0, numbered=False)
    return replace(layout, format="json", numbered=False) if whole else None


def _documents(entry: FileEntry, layout: FileLayout, blocks: Iterable[bytes]) -> Probe:
    documents = layout.documents
    if documents == "auto":
        # Beyond the size of one record, a file without a separator is refused whatever is chosen.
        documents, tail = "file", b""
        for block in itertools.islice(blocks, 2 + MAX_RECORD // streams.BLOCK):
            block = block if tail else block[layout.skip :]
            if plain.SEPARATOR.search(tail + (block.replace(b"\r", b"\n") if layout.returns else block)):
                documents = "separator"
                break
            tail = b" " + block[-32:]
    split = split_of_file(entry.file, titled=documents == "file")
    layout = replace(layout, documents=documents, split=split, returns=layout.returns and documents != "file")
    meaning = "between lines of <|endoftext|>" if documents == "separator" else f"one per {documents}"
    notes = ("format", "txt"), ("documents", f"{documents} ({meaning})"), ("encoding", layout.encoding)
    return Probe(entry._replace(layout=layout), Kind.DOCUMENT, notes)


def _with_fields(data: str, entry: FileEntry) -> Probe:
    first = itertools.islice(parts.cut(data, entry, base=4096), PROBE_PARTS)
    every = (row for part in first for _, row in parts.rows(part))
    rows = [row for row in itertools.islice(every, PROBE_ROWS) if isinstance(row, dict)]
    layout = entry.layout
    notes = {"format": layout.format}
    if layout.encoding and (layout.format != "webdataset" or layout.encoding != UTF8):
        notes["encoding"] = layout.encoding
    if layout.format == "csv":
        notes["delimiter"] = delimited.DELIMITERS[layout.delimiter]
    if not rows:
        return Probe(entry, Kind.DOCUMENT, tuple(notes.items()))
    keys = tuple(dict.fromkeys(key for row in rows for key in row))
    _check_given(keys, entry.file, layout)
    layout = layout if layout.text_only else _with_images(rows, keys, entry.file, layout)
    _check_readable(rows, entry.file, layout)
    used = roles(keys, layout.fields, layout.text_only)
    talks = bool(used.conversation or used.prompt)
    if layout.format in COLUMNAR and not talks:
        layout = replace(layout, columns=(*used.text, *used.image, *used.split, *used.folder))
    shown = ("conversation", "prompt", "context", "answer", "system", "tools") if talks else ("text",)
    named = {role: getattr(used, role) for role in (*shown, "image", "split")}
    notes["fields"] = ", ".join(f"{role}: {'/'.join(keys)}" for role, keys in named.items() if keys)
    values = (str(row[key]) for row in rows for key in used.split if row.get(key) not in (None, ""))
    if unknown := sorted({value[:40] for value in values if split_of_value(value) < 0}):
        notes["split values that name no split"] = ", ".join(unknown[:5])
    images = [_images(row, layout) for row in rows]
    paths = dict.fromkeys(path for listed in images for image in listed if (path := image_path(image)))
    pictured = sum(map(bool, images)) * 2 > len(rows)
    kind = Kind.CONVERSATION if talks else Kind.CAPTION if pictured else Kind.DOCUMENT
    probe = Probe(entry._replace(layout=layout), kind, tuple(notes.items()), tuple(paths)[:50], pictured)
    if layout.format != "parquet":
        return probe
    with parts.opened(data, entry) as file:
        return probe._replace(sections=columns.sections(file, probe.entry))


def _check_given(keys: tuple[str, ...], file: str, layout: FileLayout) -> None:
    names = set(map(plain_name, keys))
    for role in ("text", "image", "conversation", "prompt", "answer", "split"):
        if (name := getattr(layout.fields, role)) and plain_name(name) not in names:
            option = layout.option(f"fields.{role}")
            raise NotData(f'{file}: {option} is "{name}", no field here; {nearest(name, keys)}')


def _with_images(
    rows: list[dict[str, Any]], keys: tuple[str, ...], file: str, layout: FileLayout
) -> FileLayout:
    """Settles, by their values, the fields that their names leave open."""
    used, fields = roles(keys, layout.fields, False), layout.fields

    def mostly(key: str, test: Callable[[Any], bool]) -> bool:
        values = (row.get(key) for row in rows)
        firsts = (value[0] if value and isinstance(value, list) else value for value in values)
        return sum(map(test, firsts)) * 2 > len(rows)

    if not used.image:
        pictures = [key for key in keys if key not in used.text and mostly(key, _is_picture)]
        usual = [key for name in MAYBE_IMAGE for key in pictures if plain_name(key) == name]
        has_caption = "caption" in map(plain_name, keys)
        ids = [key for key in keys if has_caption and plain_name(key) in ("imageid", "imageurl")]
        if len(pictures) > 1 and not usual:
            raise UserError(f"{file}: {two_readings(pictures, 'image', layout)}")
        fields = replace(fields, image=next(iter(usual + pictures + ids), None))
        used = roles(keys, fields, False)
    if used.conversation or used.prompt or not used.image:
        return replace(layout, fields=fields)
    pictured = sum(any(row.get(key) for key in used.image) for row in rows) * 2 >= len(rows)
    if not used.text:
        other = [key for key in keys if key not in used.image + used.split and mostly(key, _is_wording)]
        if len(other) == 1 and layout.format == "csv":
            fields = replace(fields, text=other[0])
        elif not other or layout.fields.image:
            return replace(layout, fields=fields, expects="images")
    return replace(layout, fields=fields, expects="captions" if pictured else "")


def _is_picture(value: Any) -> bool:
    if isinstance(value, str):
        return is_image(value) or value.startswith("data:image/")
    return isinstance(value, dict) and MEMBER in value


def _is_wording(value: Any) -> bool:
    """Whether a value could be a caption, rather than a number, an id or an address."""
    if isinstance(value, dict):
        texts = (item for item in value.values() if isinstance(item, str))
        return MEMBER not in value and any(map(_is_wording, texts))
    return isinstance(value, str) and not re.fullmatch(r"[\W\d]*|[!-~]*[\d/_][!-~]*", value[:200])


def _check_readable(rows: list[dict[str, Any]], file: str, layout: FileLayout) -> None:
    """A fault that most rows share lies in the settings, and is said once."""
    faults: dict[type, list[Exception]] = defaultdict(list)
    for row in rows:
        try:
            list(convert(row, file, layout))
        except (RecordError, UnicodeError, RecursionError) as error:
            faults[type(error)].append(error)
    if len(faults[Ambiguous]) * 2 > len(rows):
        raise UserError(f"{file}: {faults[Ambiguous][0]}")
    if len(faults[NoText]) == len(rows):
        alone = ", or source.fields.image to take the images alone" if layout.expects else ""
        fix = f"set {layout.option('fields.text')} to the text's field{alone}"
        raise NotData(f"{file}: {faults[NoText][0]}; {fix}")


def _images(row: dict[str, Any], layout: FileLayout) -> list[Any]:
    used = roles(tuple(row), layout.fields, layout.text_only)
    listed = []
    with suppress(RecordError, RecursionError):
        listed = images_of(row, used, layout)
        if is_conversation(row, used, layout):
            return conversation(row, used, listed, layout)[1]
    return listed
