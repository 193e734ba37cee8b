"""A source: found and recognised, cut into pieces, and each piece read into records."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa
from msgspec.structs import replace
from xxhash import xxh3_128_hexdigest

from tokloom.core.errors import UserError, nearest
from tokloom.core.settings import SourceSettings
from tokloom.core.terminal import log
from tokloom.files.columnar import SMALL_FILE, reader_memory
from tokloom.files.encodings import CERTAIN, codec_name
from tokloom.files.streams import forget_cursors
from tokloom.runner.boundaries import SHARD_BYTES, is_boundary, shard_weight
from tokloom.runner.memory import LARGE_TEXT, check_fits
from tokloom.sources import parts
from tokloom.sources.detect import Probe
from tokloom.sources.folders import Spread, choose, only_one, some
from tokloom.sources.formats import ALIASES, COLUMNAR, FORMATS
from tokloom.sources.image_folder import ImageFolders
from tokloom.sources.layout import Entry, Layout
from tokloom.sources.listing import listing
from tokloom.sources.origins import repeated
from tokloom.sources.parts import Part
from tokloom.sources.records import Record, records
from tokloom.store.record import Kind
from tokloom.store.tables import table

# One row per record, good or bad. `line` counts from the piece's `first_line`, `images` holds places, `name`
# is the images' base names, and `split` indexes SPLITS or is -1. A row with an `error` has no text.
RAW = pa.schema(
    [
        ("file", pa.string()),
        ("line", pa.int64()),
        ("kind", pa.uint8()),
        ("text", pa.large_string()),
        ("images", pa.list_(pa.string())),
        ("original", pa.large_string()),
        ("name", pa.string()),
        ("split", pa.int8()),
        ("error", pa.string()),
    ]
)
DESCRIBED = pa.schema(map(RAW.field, ("file", "line", "split", "error")))

SMALL = SHARD_BYTES // 4  # a smaller file shares its piece with its neighbours
FILE_WEIGHT = 1024  # what opening a file is worth, in bytes of text


class Spreader(Protocol):
    """The runner. Importing it would put its code into the cache key of every function that reads a piece."""

    def spread(
        self, function: Callable[[Any], Any], items: Iterable[Any], *, memory: int
    ) -> Iterator[Any]: ...


@dataclass(frozen=True)
class Source:
    name: str
    data: str
    entries: tuple[Entry, ...]
    found: dict[str, str]  # what was detected, for people to read
    reader_memory: int = 0  # bytes, for the largest of its Parquet and Arrow files

    @property
    def files(self) -> list[str]:
        return list(dict.fromkeys(entry.file for entry in self.entries))

    @property
    def size(self) -> int:
        return sum(entry.size for entry in self.entries)


class Group(NamedTuple):
    """What one worker cuts into pieces: a large file, a row group, or some small files."""

    data: str
    entries: tuple[Entry, ...]
    position: int  # the size of the source's earlier files


class Piece(NamedTuple):
    """A stretch of one large file, or some whole small ones."""

    data: str
    parts: tuple[Part, ...]
    digest: str  # of all that decides what `read` returns
    size: int  # bytes of text, roughly
    first_line: int
    progress: int  # bytes on disk

    @property
    def oversized(self) -> str:
        """Where it is, for a message, if it may hold a very long record."""
        if self.size <= LARGE_TEXT:
            return ""
        return f"{self.parts[0].entry.file}: a record of up to {self.size / 1e6:,.0f} MB"

    def without_content(self) -> "Piece":
        return self._replace(parts=tuple(part._replace(content=None) for part in self.parts))


def open_source(
    settings: SourceSettings,
    data: str,
    *,
    text_only: bool = False,
    max_memory_gb: float = math.inf,
    runner: Spreader | None = None,
) -> Source:
    """Find a source's files under `data`, an absolute folder or a URL, and how to read each.

    With `text_only` every record is a document, and messages name flags instead of parameters.
    It reads the start of every file; with a `runner`, its workers do that if there are many.
    """
    layout = _given_layout(settings, text_only)
    auto = settings.path == "auto"
    given, sizes = listing(data, "." if auto else settings.path)
    readers = {file: reader_memory(f"{data}/{file}") for file, size in sizes.items() if size > SMALL_FILE}
    for file in filter(readers.get, readers):
        fix = "write it again with smaller row groups or batches, such as row_group_size=100"
        check_fits(readers[file], max_memory_gb, f"{file}: reading it", fix)
    reader = max(readers.values(), default=0)
    probes, skipped = choose(
        data, given, sizes, layout, partial(runner.spread, memory=reader) if runner else map
    )
    name = only_one(probes) if auto else settings.path
    if settings.documents != "auto" and all(probe.entry.layout.format != "txt" for probe in probes):
        log.warning(f"{layout.option('documents')} has no effect: {name} holds no plain text file")
    if not settings.encoding:
        _warn_of_guesses(probes)
    folders = ImageFolders(data, settings.images if isinstance(settings.images, str) else None)
    entries: list[Entry] = []
    notes: dict[str, dict[str, None]] = defaultdict(dict)
    for probe in probes:
        for key, note in probe.notes:
            notes[key][note] = None
        sections = probe.sections or [probe.entry]
        if layout.images and (
            probe.paths or probe.kind == Kind.CONVERSATION or probe.entry.layout.fields.image
        ):
            settled = folders.settle(probe)
            sections = [entry._replace(layout=settled) for entry in sections]
            if probe.paths:
                notes["image folder"][settled.folder or "."] = None
        entries += sections
    detected = {key: "; ".join(itertools.islice(values, 5)) for key, values in notes.items()}
    detected |= {"skipped": some(skipped)} if skipped else {}
    return Source(settings.name or name, data, tuple(entries), detected, reader)


def _given_layout(settings: SourceSettings, text_only: bool) -> Layout:
    """What the user's settings say about every file."""
    layout = Layout(
        fields=settings.fields, text_only=text_only, images=bool(settings.images) and not text_only
    )
    known = {**{name: name for name in (*FORMATS, *COLUMNAR)}, **ALIASES, "auto": ""}
    name = settings.format or "auto"
    if name.lower() not in known:
        raise UserError(f"{layout.option('format')}: {name} is not a format; {nearest(name, known)}")
    try:
        encoding = codec_name(settings.encoding) if settings.encoding else ""
    except (LookupError, ValueError):
        fix = "name one such as utf-8, cp1252 or shift_jis"
        raise UserError(
            f"{layout.option('encoding')}: {settings.encoding} is not an encoding; {fix}"
        ) from None
    return replace(layout, format=known[name.lower()], documents=settings.documents, encoding=encoding)


def _warn_of_guesses(probes: list[Probe]) -> None:
    guessed: dict[str, list[str]] = defaultdict(list)
    for probe in probes:
        if probe.entry.layout.encoding not in ("", *CERTAIN):
            guessed[probe.entry.layout.encoding].append(probe.entry.file)
    for encoding, files in guessed.items():
        fix = f"set {probes[0].entry.layout.option('encoding')} to confirm or change it"
        log.warning(f"{some(files)}: not UTF-8, so read as {encoding}, which is a guess; {fix}")


def groups(source: Source, max_files: int | None = None) -> Iterator[Group]:
    """The source's files in order. It reads nothing: a group ends by the names and sizes of its files."""
    small: list[Entry] = []
    position = filled = 0
    for entry in source.entries:
        weight = FILE_WEIGHT + (0 if entry.layout.format == "images" else entry.size)
        if small and weight > SMALL:
            yield Group(source.data, tuple(small), position)
            small, position, filled = [], position + filled, 0
        small.append(entry)
        filled += weight
        name, mean = entry.file.encode(errors="surrogateescape"), shard_weight(SHARD_BYTES, position)
        if weight > SMALL or len(small) == max_files or is_boundary(name, weight, filled, mean):
            yield Group(source.data, tuple(small), position)
            small, position, filled = [], position + filled, 0
    if small:
        yield Group(source.data, tuple(small), position)


def cut_group(group: Group, budget: float = math.inf) -> Iterator[Piece]:
    """A group's pieces, with their content. Raises OverBudget at one of more than `budget` bytes."""
    # Small files can hold much text if they are compressed.
    room = 3 * shard_weight(SHARD_BYTES, group.position) if len(group.entries) > 1 else 0
    held: list[Part] = []
    filled = 0
    for entry in group.entries:
        for part in parts.cut(group.data, entry, group.position, budget=budget):
            if held and filled + part.length > room:
                yield _piece(group.data, held)
                held, filled = [], 0
            held.append(part)
            filled += part.length
    if held:
        yield _piece(group.data, held)


def scan(group: Group) -> list[Piece]:
    """A group's pieces, without their content."""
    forget_cursors()
    return [piece.without_content() for piece in cut_group(group)]


def pieces(source: Source, spread: Spread | None = None, max_files: int | None = None) -> Iterator[Piece]:
    """The source in order, in pieces of about SHARD_BYTES whose boundaries follow the content.

    With `spread` the files are scanned on its workers, and a piece holds no content: `read` fetches it.
    """
    grouped = groups(source, max_files)
    return itertools.chain.from_iterable(spread(scan, grouped) if spread else map(cut_group, grouped))


def _piece(data: str, held: list[Part]) -> Piece:
    first_line = held[0].first_line if len(held) == 1 else 0
    digest = xxh3_128_hexdigest(b"".join(parts.identity(part, part.first_line - first_line) for part in held))
    size, progress = sum(part.length for part in held), sum(part.progress for part in held)
    return Piece(data, tuple(held), digest, size, first_line, progress)


def read(piece: Piece) -> pa.Table:
    """A piece's records, good and bad, in order and with the schema RAW."""
    return table(RAW, _columns(piece))


def read_texts(piece: Piece) -> tuple[list[str], pa.Table]:
    """For a text-only source: each record's text ("" for a bad one), and its file, line, split and error."""
    columns = _columns(piece)
    texts = columns["text"]
    return texts if isinstance(texts, list) else texts.to_pylist(), table(DESCRIBED, columns)


def _columns(piece: Piece) -> dict[str, Any]:
    """The values for RAW's columns. `text` is a list of str, or Arrow."""
    loaded = [parts.loaded(piece.data, part) for part in piece.parts]
    if len(loaded) == 1 and (texts := parts.documents(loaded[0])) is not None:
        count, entry = len(texts), loaded[0].entry
        return {
            "file": repeated([entry.file], [count]),
            "line": np.arange(count) if entry.layout.numbered else pa.nulls(count, pa.int64()),
            "kind": np.full(count, Kind.DOCUMENT),
            "text": texts,
            "images": [()] * count,
            "original": pa.nulls(count, pa.large_string()),
            "name": repeated([""], [count]),
            "split": np.full(count, entry.layout.split),
            "error": pa.nulls(count, pa.string()),
        }
    names: list[str] = []
    lines: list[int | None] = []
    made: list[Record] = []
    for part in loaded:
        file, layout = part.entry.file, part.entry.layout
        first = part.first_line - piece.first_line
        for line, row in parts.rows(part):
            made += records(row, file, layout)
            lines += [first + line if layout.numbered else None] * (len(made) - len(lines))
        names += [file] * (len(made) - len(names))
    columns = {name: [record[at] for record in made] for at, name in enumerate(Record._fields)}
    return {"file": names, "line": lines, **columns}
