"""A folder of images as a source: finds the caption and JSON files beside them, and how to read those."""

import posixpath
from collections.abc import Iterator
from functools import cache

from msgspec.structs import replace

from tokloom.core.errors import UserError
from tokloom.files import storage
from tokloom.files.streams import HEAD
from tokloom.sources.containers import SIDECARS, members_encoding
from tokloom.sources.fields import roles
from tokloom.sources.jsons import as_row, parsed
from tokloom.sources.layout import FileEntry, FileLayout
from tokloom.sources.listing import Sizes
from tokloom.sources.probe import PROBE_ROWS, Probe, first_rows, probe_rows
from tokloom.sources.splits import split_of_file
from tokloom.store.record import Kind

Sidecars = dict[str, tuple[str, ...]]  # by image: what follows its stem in the names of the files beside it


def sidecars(data: str, pictures: list[str], listed: Sizes | None, layout: FileLayout) -> Sidecars:
    there = listed.__contains__ if listed is not None else lambda file: storage.exists(f"{data}/{file}")
    texts: Sidecars = {}
    notes: Sidecars = {}
    for file in pictures:
        stem, ending = posixpath.splitext(file)
        # On a disk that ignores case, .TXT is the same file as .txt.
        plain = next((suffix for suffix in (".txt", ".TXT", f"{ending}.txt") if there(stem + suffix)), None)
        texts[file] = (*filter(None, [plain]), *(suffix for suffix in SIDECARS[1:] if there(stem + suffix)))
        if suffix := next((suffix for suffix in (".json", f"{ending}.json") if there(stem + suffix)), None):
            notes[file] = (suffix,)
    # train.json may lie beside train.png by chance, and a JSON file that names its images is data itself.
    if len(notes) * 2 <= len(pictures) or not (texts[min(notes)] or _is_sidecar(data, notes, layout)):
        notes = {}
    return {file: suffixes for file in pictures if (suffixes := texts[file] + notes.get(file, ()))}


def _is_sidecar(data: str, notes: Sidecars, layout: FileLayout) -> bool:
    with storage.open_file(f"{data}/{next(caption_files(notes))}") as file:
        row = as_row(parsed(file.read(16 * HEAD).decode("utf-8-sig", errors="replace")))
    return isinstance(row, dict) and not roles(tuple(row), layout.fields, False).image


def caption_files(beside: Sidecars) -> Iterator[str]:
    return (posixpath.splitext(file)[0] + suffix for file, suffixes in beside.items() for suffix in suffixes)


def probe_pictures(
    data: str, pictures: list[str], beside: Sidecars, sizes: Sizes, layout: FileLayout
) -> list[Probe]:
    if not beside and not layout.images:
        raise UserError("source.images is false, but the source has only images")
    small = (name for name in caption_files(beside) if sizes.get(name, 0) < HEAD)
    texts = (storage.read_bytes(f"{data}/{name}") for name in small)
    layout = replace(layout, encoding=layout.encoding or members_encoding(texts))
    layout = replace(layout, format="images", expects="captions" if beside else "images", numbered=False)
    kind, notes = Kind.CAPTION, {"format": "images, each with a caption file" if beside else "images"}
    if any(len(suffixes) > 1 or suffixes[0].endswith(".json") for suffixes in beside.values()):
        first = [
            FileEntry(file, 0, replace(layout, sidecars=beside[file])) for file in list(beside)[:PROBE_ROWS]
        ]
        probe = probe_rows(first[0], [row for entry in first for row in first_rows(data, entry)])
        layout, kind = probe.entry.layout, probe.kind
        notes = dict(probe.notes) | {"format": "images, each with a caption or JSON file"}

    @cache
    def shared(folder: str, suffixes: tuple[str, ...]) -> FileLayout:
        return replace(layout, sidecars=suffixes, split=split_of_file(f"{folder}/"))

    layouts = {file: shared(posixpath.dirname(file), beside.get(file, ())) for file in pictures}
    noted = tuple(notes.items())
    return [Probe(FileEntry(file, sizes[file], layouts[file]), kind, noted) for file in pictures]
