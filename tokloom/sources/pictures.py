"""A folder of images as a source: finds the caption and JSON files beside them, and how to read those."""

import posixpath
from collections.abc import Iterator

from msgspec.structs import replace

from tokloom.core.encodings import encoding_of
from tokloom.core.errors import UserError
from tokloom.files import storage
from tokloom.files.streams import HEAD
from tokloom.sources.containers import SIDECARS
from tokloom.sources.fields import roles
from tokloom.sources.jsons import as_row, parsed
from tokloom.sources.layout import FileEntry, FileLayout
from tokloom.sources.listing import Sizes
from tokloom.sources.probe import PROBE_ROWS, Probe, first_rows, probe_rows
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
        head = file.read(16 * HEAD)
    row = as_row(parsed(head.decode(encoding_of(head), errors="replace").removeprefix("\ufeff")))
    return isinstance(row, dict) and not roles(tuple(row), layout.fields, False).image


def caption_files(beside: Sidecars) -> Iterator[str]:
    return (posixpath.splitext(file)[0] + suffix for file, suffixes in beside.items() for suffix in suffixes)


def probe_pictures(
    data: str, pictures: list[str], beside: Sidecars, sizes: Sizes, layout: FileLayout
) -> list[Probe]:
    if not beside and not layout.images:
        raise UserError("source.images is false, but the source has only images")
    layout = replace(layout, format="images", expects="captions" if beside else "images", numbered=False)
    kind, notes = Kind.CAPTION, {"format": "images, each with a caption file" if beside else "images"}
    if any(len(suffixes) > 1 or suffixes[0].endswith(".json") for suffixes in beside.values()):
        first = [
            FileEntry(file, 0, replace(layout, sidecars=beside[file])) for file in list(beside)[:PROBE_ROWS]
        ]
        probe = probe_rows(first[0], [row for entry in first for row in first_rows(data, entry)])
        layout, kind = probe.entry.layout, probe.kind
        notes = dict(probe.notes) | {"format": "images, each with a caption or JSON file"}

    layouts = {suffixes: replace(layout, sidecars=suffixes) for suffixes in {(), *beside.values()}}
    noted = tuple(notes.items())
    return [
        Probe(FileEntry(file, sizes[file], layouts[beside.get(file, ())]), kind, noted) for file in pictures
    ]
