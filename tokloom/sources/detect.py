"""Detects a file's format and encoding from its first bytes."""

import codecs
import itertools
import re
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from tokloom.core.encodings import UTF8, encoding_of, lines_before
from tokloom.core.errors import UserError
from tokloom.files import streams
from tokloom.files.streams import LFS_FIX, LFS_POINTER, Undecodable, Unreadable
from tokloom.sources import columns, delimited, jsons, parts, plain
from tokloom.sources.formats import COLUMNAR
from tokloom.sources.layout import MAX_RECORD, TEXT_SUFFIXES, FileEntry, FileLayout, media_of, stem_and_suffix
from tokloom.sources.probe import NotData, Probe, first_rows, probe_rows
from tokloom.sources.speakers import is_turns
from tokloom.store.record import Kind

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
}
_TURN = rb'(?i)\[ *\{.{0,65536}?"(?:role|from|speaker)" *:'
_FEW_LINES = re.compile(rb"(?:.*+\n){3}")
STRAY_ZEROS = 2  # bytes, which even a short text may hold
DATA_SUFFIXES = (*JSON_SUFFIXES, *TABLE_SUFFIXES, *_BINARY_SUFFIXES, ".txt")


class Unsupported(UserError):
    """Data of a kind that tokloom cannot read. Skipping it would lose records."""


def probe_file(data: str, entry: FileEntry, *, fields: bool = True) -> Probe:
    """`entry.layout` holds the user's settings; the result's holds all else but where the images are.

    Without `fields` its rows may hold anything.
    """
    with parts.opened(data, entry) as file:
        raw, whole = _head(streams.blocks(file))
        layout = _binary(raw[: streams.HEAD], entry)
        if layout is None:
            encoding = encoding_of(raw, entry.layout.encoding)
            head = raw
            if encoding != UTF8:
                head, whole = _head(streams.text_blocks(file, encoding))
            _check_text(head, whole, entry)
            layout = _textual(head, whole, entry._replace(layout=replace(entry.layout, encoding=encoding)))
            if layout.format == "txt":
                probe = _documents(entry, layout, [head] if whole else streams.text_blocks(file, encoding))
                return probe._replace(is_empty=whole and not head[layout.skip :].strip())
    entry = entry._replace(layout=layout)
    try:
        return _with_fields(data, entry) if fields else Probe(entry, Kind.DOCUMENT, ())
    except NotData:
        if stem_and_suffix(entry.file)[1] == ".txt" and layout.format.startswith("json"):
            return probe_file(data, entry._replace(layout=replace(entry.layout, format="txt")))
        raise


def _binary(head: bytes, entry: FileEntry) -> FileLayout | None:
    if head.startswith(LFS_POINTER):
        raise Unreadable(LFS_FIX)
    if re.match(rb"WARC/\d\.\d+\r?\n", head) and entry.layout.format != "txt":
        fix = "extract its text into JSON Lines first, as datatrove's WarcReader does"
        raise Unsupported(f"{entry.file}: a WARC or WET archive, which is not supported; {fix}")
    if (media := media_of(entry.file)) and not entry.layout.format:
        raise NotData(f"{entry.file}: {media} is not supported; name a file of text or of captioned images")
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


def _check_text(head: bytes, whole: bool, entry: FileEntry) -> None:
    """UTF-16 without its byte-order mark is valid UTF-8, but for its many zero bytes."""
    sample = head[: streams.HEAD]
    if sample.count(0) > max(len(sample) // 100, STRAY_ZEROS):
        if entry.layout.format or stem_and_suffix(entry.file)[1] in DATA_SUFFIXES:
            raise Undecodable(f":{sample.count(10, 0, sample.index(0)) + 1}", UTF8)
        fix = f"if it is text, save it as UTF-8 or set {entry.layout.option('encoding')}"
        raise NotData(f"{entry.file}: not text, Parquet, Arrow or a tar; {fix}")
    try:
        codecs.getincrementaldecoder(UTF8)().decode(head, final=whole)
    except UnicodeDecodeError as error:
        raise Undecodable(f":{lines_before(error) + 1}", UTF8) from None


def _textual(head: bytes, whole: bool, entry: FileEntry) -> FileLayout:
    layout, suffix = entry.layout, stem_and_suffix(entry.file)[1]
    skip = 3 if head.startswith(b"\xef\xbb\xbf") else 0
    sample = head[: streams.HEAD]
    returns = b"\r" in head and b"\n" not in head
    layout = replace(layout, skip=skip, returns=returns)
    head = head.replace(b"\r", b"\n") if returns else head
    forced = layout.format
    is_text = suffix in TEXT_SUFFIXES or (layout.documents != "auto" and suffix == ".txt")
    if forced == "txt" or (not forced and is_text):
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
    first = jsons.parsed(body.partition(b"\n")[0].decode(errors="replace")) if re.match(_TURN, body) else None
    if not forced and isinstance(first, list) and is_turns(first):
        return replace(layout, format="jsonl")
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
    layout = replace(layout, documents=documents, returns=layout.returns and documents != "file")
    meaning = "between lines of <|endoftext|>" if documents == "separator" else f"one per {documents}"
    notes = ("format", "txt"), ("documents", f"{documents} ({meaning})"), ("encoding", layout.encoding)
    return Probe(entry._replace(layout=layout), Kind.DOCUMENT, notes)


def _with_fields(data: str, entry: FileEntry) -> Probe:
    probe = probe_rows(entry, first_rows(data, entry))
    if entry.layout.format != "parquet":
        return probe
    with parts.opened(data, entry) as file:
        return probe._replace(sections=columns.sections(file, probe.entry))
