"""Chooses which of a folder's files are data or captions, and which data set `source: auto` means."""

import itertools
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any

import msgspec
from msgspec.structs import replace

from tokloom.core.encodings import encoding_of
from tokloom.core.errors import UserError, plural, some, with_article
from tokloom.files import storage
from tokloom.files.streams import HEAD
from tokloom.media.modalities import MODALITIES, kind_of_file
from tokloom.sources.detect import Unsupported, probe_file
from tokloom.sources.fields.names import roles
from tokloom.sources.fields.paths import parsed
from tokloom.sources.formats.json import as_row
from tokloom.sources.formats.table import DATA_SUFFIXES
from tokloom.sources.formats.webdataset import SIDECARS
from tokloom.sources.listing import Given, Sizes
from tokloom.sources.options import (
    TEXT_SUFFIXES,
    NotData,
    Probe,
    ReadOptions,
    SourceFile,
    is_about,
    is_readme,
    stem_and_suffix,
)
from tokloom.sources.probing import PROBE_ROWS, first_rows, probe_rows
from tokloom.sources.splits import family, is_split_name, mentions_held_out
from tokloom.store.record import Kind

Spread = Callable[[Callable[[Any], Any], Iterable[Any]], Iterator[Any]]  # `map`, or the same on workers

_PROSE = (".txt", ".text", ".raw", ".tokens", "")
_ONLY_DATA = (".jsonl", ".ndjson", ".parquet", ".arrow", ".tar")  # unlike .json or .csv, never notes
NOUNS = {
    Kind.DOCUMENT: "documents",
    Kind.CAPTION: "images and captions",
    Kind.CONVERSATION: "conversations",
    Kind.CONTRASTIVE: "anchors and positives",
    Kind.SEQ2SEQ: "inputs and targets",
    Kind.CLASSIFIED: "labelled texts",
}
FIGURES = 20  # fewer images than this beside other data are taken for its illustrations


def choose(
    data: str, given: Given, sizes: Sizes, options: ReadOptions, spread: Spread
) -> tuple[list[Probe], dict[str, str]]:
    """The files to read, sorted by name, and the others with the reason for skipping each."""
    media = {file: kind for file in sizes if (kind := kind_of_file(file))}
    # Records are made of one kind of file, since the others are more often its thumbnails or its sound.
    counts = Counter(media.values())
    commonest = max(MODALITIES, key=counts.__getitem__)
    pictures = [file for file, kind in media.items() if kind == commonest]
    listed = sizes if given == "folder" else None
    beside = {} if options.text_only else sidecars(data, pictures, listed, options)
    spoken_for = {*media, *caption_files(beside)}
    manifests = {file for file in sizes if is_about(file) and _is_nemo(f"{data}/{file}")}
    bookkeeping = _stale_arrow(data, sizes, given) if given != "file" else set()
    if given == "folder":
        # img2dataset lists the addresses of each tar or folder in a Parquet file of the same name.
        bookkeeping |= {file.removesuffix("tar") + "parquet" for file in sizes if file.endswith(".tar")}
        folders = set(map(posixpath.dirname, pictures))
        bookkeeping |= {f"{folder}.parquet" for folder in folders if posixpath.basename(folder).isdigit()}
        bookkeeping |= {
            file for file in sizes if is_about(file) and stem_and_suffix(file)[1] == ".json"
        } - manifests
    others = [file for file in sizes if file not in spoken_for and file not in bookkeeping]
    if options.format == "images":
        others, beside = [], {}
    notes = {
        file: sizes[file]
        for file in others
        if given == "folder" and _may_be_note(file) and file not in manifests
    }
    others = [file for file in others if file not in notes]

    results = _probe_all(data, given, [SourceFile(file, sizes[file], options) for file in others], spread)
    probes = [result for result in results if isinstance(result, Probe)]
    refusals = {file: why for file, why in zip(others, results, strict=True) if isinstance(why, NotData)}
    refused = {file: sizes[file] for file in refusals if _is_meant(given, file)}
    # Clips without captions are no data beside any other.
    rivals = len(pictures) if not options.text_only and (beside or commonest == "image") else 0
    if given == "folder" and not options.format:
        probes = _without_notes(probes, rivals and rivals - len(notes))
    if notes and _is_text(probes, notes, refused, rivals, options):
        as_text = replace(options, format="txt")
        top = posixpath.commonpath(list(map(posixpath.dirname, sizes)))
        wanted = [file for file in notes if not (is_readme(file) and posixpath.dirname(file) == top)]
        wanted = [file for file in wanted if options.documents in ("auto", "file") or not is_about(file)]
        read = _probe_all(data, "glob", [SourceFile(file, sizes[file], as_text) for file in wanted], spread)
        # One JSON object among source code is its configuration.
        probes = [probe for probe in probes + read if isinstance(probe, Probe) and not probe.is_one_object]

    use_pictures = bool(pictures) and not options.text_only and options.format in ("", "images")
    illustrate = probes and not beside and rivals < max(FIGURES, len(probes))
    named = any(probe.paths for probe in probes)
    if use_pictures and not illustrate and not named:
        if refused and not probes:
            raise UserError(
                f"{refusals[min(refused)]}; or, to take the images alone, set source.format to images"
            )
        probes += probe_pictures(data, pictures, beside, sizes, options)
    if not probes:
        nothing = UserError(f"no data among {plural(len(sizes), 'file')} ({some(sizes)})")
        raise next(map(refusals.__getitem__, refused or refusals), nothing)

    taken = {probe.entry.file for probe in probes}
    families = set(map(family, taken)) if refusals else set()
    # The texts are then more likely to be about the refused file than to be the data.
    outweighs = all(map(_is_txt, probes)) and sum(refused.values()) > sum(map(sizes.__getitem__, taken))
    for file, refusal in refusals.items():
        is_data = family(file) in families or stem_and_suffix(file)[1] in _ONLY_DATA
        if given == "glob" or is_data or (outweighs and file in refused):
            raise refusal
    used = (
        taken | spoken_for
        if named
        else taken | set(caption_files(beside) if taken.issuperset(pictures) else ())
    )
    skipped = {file: _why_skipped(file, bookkeeping, refusals) for file in sizes if file not in used}
    skipped |= {probe.entry.file: "it is empty" for probe in probes if probe.is_empty}
    return sorted(probes, key=lambda probe: probe.entry.file), skipped


def _why_skipped(file: str, bookkeeping: set[str], refusals: dict[str, NotData]) -> str:
    if file in refusals:
        return str(refusals[file]).removeprefix(file).lstrip(": ")
    if file in bookkeeping or is_about(file):
        return "it describes the data"
    if kind := kind_of_file(file):
        return f"{with_article(MODALITIES[kind].noun)} that no record names"
    return "not of the same kind as the folder's data"


def _is_nemo(path: str) -> bool:
    """Whether a manifest.json lists clips, and not files that describe a data set."""
    with storage.open_file(path) as file:
        return path.endswith(".json") and b'"audio_filepath"' in file.read(HEAD).replace(b"\0", b"")


def _may_be_note(file: str) -> bool:
    return is_about(file) or stem_and_suffix(file)[1] in TEXT_SUFFIXES


def _is_txt(probe: Probe) -> bool:
    return probe.entry.options.format == "txt"


def _is_text(probes: list[Probe], notes: Sizes, refused: Sizes, pictures: int, options: ReadOptions) -> bool:
    """Whether a folder is one of loose texts, so that its markup, code and licences are documents too."""
    if options.format:
        return options.format == "txt"
    texts = [size for file, size in notes.items() if not is_about(file)]
    others = list(refused.values())
    for probe in probes:
        file, size, own, _ = probe.entry
        is_corpus = own.documents == "separator" or (_is_txt(probe) and is_split_name(file))
        if is_corpus or probe.kind != Kind.DOCUMENT or stem_and_suffix(file)[1] in _ONLY_DATA:
            return False
        (texts if _is_txt(probe) else others).append(size)
    return len(texts) >= pictures and (not others or (len(texts) > len(others) and sum(texts) > sum(others)))


def only_one(probes: list[Probe]) -> str:
    """The name of the one data set among a folder's files. Several are refused."""
    groups: dict[object, list[Probe]] = defaultdict(list)
    for probe in probes:
        options = probe.entry.options
        loose = options.format == "images" or (options.format == "txt" and options.documents != "separator")
        groups[probe.kind, options.format == "txt", "" if loose else family(probe.entry.file)].append(probe)
    if _is_one_corpus(probes):
        return _name([probe.entry.file for probe in probes])
    names = [(_name([probe.entry.file for probe in group]), group[0].kind) for group in groups.values()]
    if len(names) == 1:
        return names[0][0]
    lines = [f"\n  {name} ({NOUNS[kind]})" for name, kind in names]
    more = f"\n  and {len(lines) - 20:,} more" if len(lines) > 20 else ""
    raise UserError(
        f"source is auto, and the data folder holds {len(names)} sources:{''.join(lines[:20])}{more}\n"
        "set source to one of them, to a list of them, or to . for all"
    )


def _is_one_corpus(probes: list[Probe]) -> bool:
    """Files of documents with the same columns, side by side, are named for their subjects.

    But two may well be two versions of one file, and one called test_hard may be meant to be held out.
    """
    shapes = {(posixpath.dirname(one.entry.file), one.entry.options.format, one.columns) for one in probes}
    is_plain = all(one.kind == Kind.DOCUMENT and not mentions_held_out(one.entry.file) for one in probes)
    return len(probes) > 2 and len(shapes) == 1 and is_plain


def _stale_arrow(data: str, sizes: Sizes, given: Given) -> set[str]:
    """The Arrow files in a folder of `datasets` that are not its data, but what `map` and `filter` left."""
    by_folder: dict[str, set[str]] = defaultdict(set)
    for file in sizes:
        if file.endswith(".arrow"):
            by_folder[posixpath.dirname(file)].add(file)
    stale = set()
    for folder, files in by_folder.items():
        state = posixpath.join(folder, "state.json")
        if (names := _saved_files(f"{data}/{state}")) is not None:
            listed = {posixpath.join(folder, name) for name in names}
            if given == "folder" and (missing := sorted(listed - files)):
                raise UserError(f"{state}: lists {missing[0]}, which is not there; download or save it again")
            stale |= files - listed
        elif storage.exists(f"{data}/{posixpath.join(folder, 'dataset_info.json')}"):
            stale |= {file for file in files if re.match(r"cache-[0-9a-f]{16}", posixpath.basename(file))}
    return stale


def _saved_files(state: str) -> list[str] | None:
    """The files that `save_to_disk` listed, if it wrote this state.json."""
    try:
        return [entry["filename"] for entry in msgspec.json.decode(storage.read_bytes(state))["_data_files"]]
    except (FileNotFoundError, ValueError, LookupError, TypeError):
        return None


def _is_meant(given: Given, file: str) -> bool:
    """Whether anything suggests that a file was meant as data."""
    return given != "folder" or stem_and_suffix(file)[1] in (*DATA_SUFFIXES, *filter(None, _PROSE))


def _probe_all(data: str, given: Given, entries: list[SourceFile], spread: Spread) -> list[Probe | NotData]:
    size = min(max(len(entries) // 64, 32), 1024)
    batches = [entries[start : start + size] for start in range(0, len(entries), size)]
    return list(itertools.chain.from_iterable(spread(partial(_probe_batch, data, given), batches)))


def _probe_batch(data: str, given: Given, entries: list[SourceFile]) -> list[Probe | NotData]:
    shared = cache(lambda value: value)  # equal options and notes become one object, here and once sent

    def attempt(entry: SourceFile) -> Probe | NotData:
        try:
            result = probe_file(data, entry)
        except UserError as error:
            is_bad_data = _is_meant(given, entry.file) and not isinstance(error, NotData)
            if is_bad_data or isinstance(error, Unsupported):
                raise
            return NotData(error)
        entry = result.entry._replace(options=shared(result.entry.options))
        return result._replace(entry=entry, notes=shared(result.notes), columns=shared(result.columns))

    with ThreadPoolExecutor(16) as pool:
        return list(pool.map(attempt, entries) if storage.is_url(data) else map(attempt, entries))


def _without_notes(probes: list[Probe], pictures: int) -> list[Probe]:
    """Plain text is a folder's data only if nothing likelier is there."""
    texts = list(filter(_is_txt, probes))
    rest = list(itertools.filterfalse(_is_txt, probes))
    if pictures > len(texts) or any(probe.pictured for probe in rest):
        return rest
    wanted = (".txt",) if rest else _PROSE
    return rest + [probe for probe in texts if stem_and_suffix(probe.entry.file)[1] in wanted]


def _name(names: list[str]) -> str:
    """A path or a glob for some files."""
    if len(names) == 1:
        return names[0]
    folder = posixpath.commonpath(names)
    endings = {"".join(posixpath.basename(name).partition(".")[1:]) for name in names}
    if len(endings) > 1 or kind_of_file(names[0]) or any(posixpath.dirname(name) != folder for name in names):
        return folder or "."
    return f"{posixpath.commonprefix(names).rstrip('0123456789')}*{endings.pop()}"


Sidecars = dict[str, tuple[str, ...]]  # by image: what follows its stem in the names of the files beside it


def sidecars(data: str, pictures: list[str], listed: Sizes | None, options: ReadOptions) -> Sidecars:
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
    if len(notes) * 2 <= len(pictures) or not (texts[min(notes)] or _is_sidecar(data, notes, options)):
        notes = {}
    return {file: suffixes for file in pictures if (suffixes := texts[file] + notes.get(file, ()))}


def _is_sidecar(data: str, notes: Sidecars, options: ReadOptions) -> bool:
    with storage.open_file(f"{data}/{next(caption_files(notes))}") as file:
        head = file.read(16 * HEAD)
    row = as_row(parsed(head.decode(encoding_of(head), errors="replace").removeprefix("\ufeff")))
    return isinstance(row, dict) and not roles(tuple(row), options.fields).media


def caption_files(beside: Sidecars) -> Iterator[str]:
    return (posixpath.splitext(file)[0] + suffix for file, suffixes in beside.items() for suffix in suffixes)


def probe_pictures(
    data: str, pictures: list[str], beside: Sidecars, sizes: Sizes, options: ReadOptions
) -> list[Probe]:
    if not beside and not options.images:
        raise UserError("source.images is false, but the source has only images")
    options = replace(options, format="images", expects="captions" if beside else "images", numbered=False)
    modality = str(kind_of_file(pictures[0]))
    nouns = f"{MODALITIES[modality].noun}s"
    kind, notes = Kind.CAPTION, {"format": f"{nouns}, each with a caption file" if beside else nouns}
    if (
        options.reshapes
        or (beside and modality != "image")
        or any(len(ends) > 1 or ends[0].endswith(".json") for ends in beside.values())
    ):
        files = list(beside or pictures)[:PROBE_ROWS]
        first = [SourceFile(file, 0, replace(options, sidecars=beside.get(file, ()))) for file in files]
        probe = probe_rows(first[0], [row for entry in first for row in first_rows(data, entry)])
        options, kind = probe.entry.options, probe.kind
        notes = dict(probe.notes) | {"format": f"{nouns}, each with a caption or JSON file"}

    layouts = {suffixes: replace(options, sidecars=suffixes) for suffixes in {(), *beside.values()}}
    noted, modalities = tuple(notes.items()), frozenset([modality])
    return [
        Probe(
            SourceFile(file, sizes[file], layouts[beside.get(file, ())]), kind, noted, modalities=modalities
        )
        for file in pictures
    ]
