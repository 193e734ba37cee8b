"""A source: found and recognised, cut into pieces, and each piece read into records."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import pyarrow as pa
from msgspec.structs import replace
from xxhash import xxh3_128_hexdigest

from tokloom.core.errors import UserError, nearest
from tokloom.core.settings import SourceSettings
from tokloom.core.terminal import log
from tokloom.files.columnar import SMALL_FILE, reader_memory
from tokloom.runner.boundaries import SHARD_BYTES, is_border, shard_weight
from tokloom.runner.memory import LARGE_TEXT, check_fits
from tokloom.sources import parts
from tokloom.sources.folders import choose, only_one, some
from tokloom.sources.formats import ALIASES, FORMATS
from tokloom.sources.image_folder import ImageFolders
from tokloom.sources.layout import Entry, Layout
from tokloom.sources.listing import listing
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

SMALL = SHARD_BYTES // 4  # a file with less text shares its piece with its neighbours
FILE_WEIGHT = 1024  # what opening a file is worth, in bytes of text

Spread = Callable[[Callable[[Any], Any], Iterable[Any]], Iterator[Any]]


@dataclass(frozen=True)
class Source:
    name: str
    data: str
    entries: tuple[Entry, ...]
    found: dict[str, str]  # what was detected, for people to read
    reader_memory: int = 0  # bytes, for the largest of its Parquet and Arrow files

    @property
    def files(self) -> list[str]:
        return [entry.file for entry in self.entries]

    @property
    def size(self) -> int:
        return sum(entry.size for entry in self.entries)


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


def open_source(
    settings: SourceSettings, data: str, *, text_only: bool = False, max_memory_gb: float = math.inf
) -> Source:
    """Find a source's files under `data`, an absolute folder or a URL, and how to read each.

    With `text_only` every record is a document, and messages name flags instead of parameters.
    """
    layout = Layout(
        fields=settings.fields, text_only=text_only, images=bool(settings.images) and not text_only
    )
    layout = replace(layout, format=_format(settings.format, layout), documents=settings.documents)
    auto = settings.path == "auto"
    given, sizes = listing(data, "." if auto else settings.path)
    readers = {file: reader_memory(f"{data}/{file}") for file, size in sizes.items() if size > SMALL_FILE}
    for file in filter(readers.get, readers):
        fix = "write it again with smaller row groups or batches, such as row_group_size=100"
        check_fits(readers[file], max_memory_gb, f"{file}: reading it", fix)
    probes, passed = choose(data, given, sizes, layout)
    name = only_one(probes) if auto else settings.path
    if settings.documents != "auto" and all(probe.entry.layout.format != "txt" for probe in probes):
        log.warning(f"{layout.option('documents')} has no effect: {name} holds no plain text file")
    folders = ImageFolders(data, settings.images if isinstance(settings.images, str) else None)
    entries = []
    found: dict[str, dict[str, None]] = {}
    for probe in probes:
        entry, notes = probe.entry, probe.found
        if layout.images and (
            probe.paths or probe.kind == Kind.CONVERSATION or probe.entry.layout.fields.image
        ):
            entry = entry._replace(layout=folders.settle(probe))
            notes = {**notes, "image folder": entry.layout.folder or "."} if probe.paths else notes
        entries.append(entry)
        for key, note in notes.items():
            found.setdefault(key, {})[note] = None
    said = {key: "; ".join(itertools.islice(notes, 5)) for key, notes in found.items()}
    said |= {"passed over": some(passed)} if passed else {}
    return Source(settings.name or name, data, tuple(entries), said, max(readers.values(), default=0))


def _format(name: str | None, layout: Layout) -> str:
    known = {**{name: name for name in FORMATS}, **ALIASES, "auto": ""}
    if name and name.lower() not in known:
        raise UserError(f"{layout.option('format')}: {name} is not a format; {nearest(name, known)}")
    return known[name.lower()] if name else ""


def pieces(source: Source, spread: Spread | None = None, max_files: int | None = None) -> Iterator[Piece]:
    """The source in order, in pieces of about SHARD_BYTES whose borders follow the content.

    With `spread` the files are scanned on its workers, and a piece holds no content: `read` fetches it.
    """
    sizes = (FILE_WEIGHT if entry.layout.format == "images" else entry.size for entry in source.entries)
    placed = zip(source.entries, itertools.accumulate(sizes, initial=0), strict=False)
    scanned: Iterable[Iterable[Part]]
    if spread is None:
        scanned = (parts.cut(source.data, entry, position) for entry, position in placed)
    else:
        scanned = itertools.chain.from_iterable(spread(partial(_scan, source.data), _batches(placed)))
    shared: list[Part] = []
    filled = position = 0
    for of_file in map(iter, scanned):
        first = list(itertools.islice(of_file, 2))
        if len(first) == 1 and first[0].length < SMALL:
            weight = first[0].length + FILE_WEIGHT
            shared += first
            filled += weight
            name = first[0].entry.file.encode(errors="surrogateescape")
            if len(shared) != max_files and not is_border(
                name, weight, filled, shard_weight(SHARD_BYTES, position)
            ):
                continue
            first = []
        elif not first:
            continue
        if shared:
            yield _piece(source.data, shared)
            shared, filled, position = [], 0, position + filled
        yield from (_piece(source.data, [part]) for part in itertools.chain(first, of_file))
    if shared:
        yield _piece(source.data, shared)


def _batches(placed: Iterable[tuple[Entry, int]]) -> Iterator[list[tuple[Entry, int]]]:
    """Small files go to a worker together, since a task costs more than they do."""
    batch: list[tuple[Entry, int]] = []
    for entry, position in placed:
        if batch and (len(batch) == 256 or position - batch[0][1] > SHARD_BYTES):
            yield batch
            batch = []
        batch.append((entry, position))
    yield batch


def _scan(data: str, batch: list[tuple[Entry, int]]) -> list[list[Part]]:
    return [[part._replace(content=None) for part in parts.cut(data, *placed)] for placed in batch]


def _piece(data: str, held: list[Part]) -> Piece:
    first_line = held[0].first_line if len(held) == 1 else 0
    digest = xxh3_128_hexdigest(b"".join(parts.identity(part, part.first_line - first_line) for part in held))
    size, progress = sum(part.length for part in held), sum(part.progress for part in held)
    return Piece(data, tuple(held), digest, size, first_line, progress)


def read(piece: Piece) -> pa.Table:
    """A piece's records, good and bad, in order and with the schema RAW."""
    names: list[str] = []
    lines: list[int | None] = []
    made: list[Record] = []
    for part in piece.parts:
        file, _, layout = part.entry
        first = part.first_line - piece.first_line
        for line, row in parts.rows(piece.data, part):
            made += records(row, file, layout)
            lines += [first + line if layout.numbered else None] * (len(made) - len(lines))
        names += [file] * (len(made) - len(names))
    columns = zip(*made, strict=True) if made else [()] * len(Record._fields)
    return table(RAW, {"file": names, "line": lines, **dict(zip(Record._fields, columns, strict=True))})


def read_texts(piece: Piece) -> tuple[list[str], pa.Table]:
    """For a text-only source: each record's text ("" for a bad one), and its file, line, split and error."""
    rows = read(piece)
    return rows["text"].to_pylist(), rows.select(["file", "line", "split", "error"])
