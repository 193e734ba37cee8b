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
from tokloom.sources.chunks import opened
from tokloom.sources.formats.format import Head
from tokloom.sources.formats.parquet import COLUMNAR, declared_classes, sections
from tokloom.sources.formats.table import DATA_SUFFIXES, FORMATS
from tokloom.sources.formats.text import SEPARATOR
from tokloom.sources.formats.transcripts import TRANSCRIPTS, transcripts_format
from tokloom.sources.formats.xlsx import WORKBOOK, settle_workbook
from tokloom.sources.options import (
    MAX_RECORD,
    TEXT_SUFFIXES,
    NotData,
    Probe,
    ReadOptions,
    SourceFile,
    stem_and_suffix,
)
from tokloom.sources.probing import first_rows, probe_rows, roles_in
from tokloom.store.record import Kind

_REFUSED = {
    rb"PK\x03\x04(?s:.*)(?:xl|word|ppt)/|\xd0\xcf\x11\xe0": "an Office file; save it as .xlsx or as text",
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
            options = replace(entry.options, encoding=encoding)
            if not (options.format or options.text_only):
                options = replace(options, format=transcripts_format(data, entry.file, head) or "")
            options = _textual(head, whole, entry._replace(options=options))
            if options.format == "txt":
                probe = _documents(entry, options, [head] if whole else streams.text_blocks(file, encoding))
                if not (options.reshapes and fields):
                    return probe._replace(is_empty=whole and not head[options.skip :].strip())
                options = probe.entry.options
        elif options.format == "xlsx":
            options = settle_workbook(file, entry._replace(options=options))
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
    suffix = stem_and_suffix(entry.file)[1]
    if (entry.options.format or "xlsx" * (suffix in WORKBOOK.suffixes)) == "xlsx":
        return replace(entry.options, format="xlsx")
    for magic, what in _REFUSED.items():
        if re.match(magic, head):
            raise NotData(f"{entry.file}: {what}")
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
    # A map may make several records of a row, so that only the row's number leads back to it.
    return replace(entry.options, format=name, numbered=bool(entry.options.map)) if name in binary else None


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
    if FORMATS.get(forced) is TRANSCRIPTS:
        return options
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
        for column in roles_in(probe.columns, options).label[:1]:
            with opened(data, entry) as file:
                probe = probe._replace(classes=declared_classes(file, column))
    if options.format != "parquet":
        return probe
    with opened(data, entry) as file:
        return probe._replace(sections=sections(file, probe.entry))
