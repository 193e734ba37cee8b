"""Chooses which of a folder's files are data, and which data set `source: auto` means."""

import itertools
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any

import msgspec
from msgspec.structs import replace

from tokloom.core.errors import UserError
from tokloom.core.wording import plural
from tokloom.files import storage
from tokloom.sources.containers import is_about, is_readme
from tokloom.sources.detect import DATA_SUFFIXES, Unsupported, probe_file
from tokloom.sources.layout import TEXT_SUFFIXES, FileEntry, FileLayout, is_image, stem_and_suffix
from tokloom.sources.listing import Given, Sizes
from tokloom.sources.pictures import caption_files, probe_pictures, sidecars
from tokloom.sources.probe import NotData, Probe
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
}
FIGURES = 20  # fewer images than this beside other data are taken for its illustrations


def choose(
    data: str, given: Given, sizes: Sizes, layout: FileLayout, spread: Spread
) -> tuple[list[Probe], dict[str, str]]:
    """The files to read, sorted by name, and the others with the reason for skipping each."""
    pictures = [file for file in sizes if is_image(file)]
    listed = sizes if given == "folder" else None
    beside = {} if layout.text_only else sidecars(data, pictures, listed, layout)
    spoken_for = {*pictures, *caption_files(beside)}
    bookkeeping = _stale_arrow(data, sizes, given) if given != "file" else set()
    if given == "folder":
        # img2dataset lists the addresses of each tar or folder in a Parquet file of the same name.
        bookkeeping |= {file.removesuffix("tar") + "parquet" for file in sizes if file.endswith(".tar")}
        folders = set(map(posixpath.dirname, pictures))
        bookkeeping |= {f"{folder}.parquet" for folder in folders if posixpath.basename(folder).isdigit()}
        bookkeeping |= {file for file in sizes if is_about(file) and stem_and_suffix(file)[1] == ".json"}
    others = [file for file in sizes if file not in spoken_for and file not in bookkeeping]
    if layout.format == "images":
        others, beside = [], {}
    notes = {file: sizes[file] for file in others if given == "folder" and _may_be_note(file)}
    others = [file for file in others if file not in notes]

    results = _probe_all(data, given, [FileEntry(file, sizes[file], layout) for file in others], spread)
    probes = [result for result in results if isinstance(result, Probe)]
    refusals = {file: why for file, why in zip(others, results, strict=True) if isinstance(why, NotData)}
    refused = {file: sizes[file] for file in refusals if _is_meant(given, file)}
    if given == "folder" and not layout.format:
        probes = _without_notes(probes, 0 if layout.text_only else len(pictures) - len(notes))
    if notes and _is_text(probes, notes, refused, 0 if layout.text_only else len(pictures), layout):
        as_text = replace(layout, format="txt")
        top = posixpath.commonpath(list(map(posixpath.dirname, sizes)))
        wanted = [file for file in notes if not (is_readme(file) and posixpath.dirname(file) == top)]
        wanted = [file for file in wanted if layout.documents in ("auto", "file") or not is_about(file)]
        read = _probe_all(data, "glob", [FileEntry(file, sizes[file], as_text) for file in wanted], spread)
        # One JSON object among source code is its configuration.
        probes = [probe for probe in probes + read if isinstance(probe, Probe) and not probe.is_one_object]

    use_pictures = bool(pictures) and not layout.text_only and layout.format in ("", "images")
    illustrate = probes and not beside and len(pictures) < max(FIGURES, len(probes))
    named = any(probe.paths for probe in probes)
    if use_pictures and not illustrate and not named:
        if refused and not probes:
            raise UserError(
                f"{refusals[min(refused)]}; or, to take the images alone, set source.format to images"
            )
        probes += probe_pictures(data, pictures, beside, sizes, layout)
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
    used = taken | spoken_for if taken.issuperset(pictures) or named else taken
    skipped = {file: _why_skipped(file, bookkeeping, refusals) for file in sizes if file not in used}
    skipped |= {probe.entry.file: "it is empty" for probe in probes if probe.is_empty}
    return sorted(probes, key=lambda probe: probe.entry.file), skipped


def _why_skipped(file: str, bookkeeping: set[str], refusals: dict[str, NotData]) -> str:
    if file in refusals:
        return str(refusals[file]).removeprefix(file).lstrip(": ")
    if file in bookkeeping or is_about(file):
        return "it describes the data"
    return "an image that no record names" if is_image(file) else "not of the same kind as the folder's data"


def _may_be_note(file: str) -> bool:
    return is_about(file) or stem_and_suffix(file)[1] in TEXT_SUFFIXES


def _is_txt(probe: Probe) -> bool:
    return probe.entry.layout.format == "txt"


def _is_text(probes: list[Probe], notes: Sizes, refused: Sizes, pictures: int, layout: FileLayout) -> bool:
    """Whether a folder is one of loose texts, so that its markup, code and licences are documents too."""
    if layout.format:
        return layout.format == "txt"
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
        layout = probe.entry.layout
        loose = layout.format == "images" or (layout.format == "txt" and layout.documents != "separator")
        groups[probe.kind, layout.format == "txt", "" if loose else family(probe.entry.file)].append(probe)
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
    shapes = {(posixpath.dirname(one.entry.file), one.entry.layout.format, one.columns) for one in probes}
    is_plain = all(one.kind == Kind.DOCUMENT and not mentions_held_out(one.entry.file) for one in probes)
    return len(probes) > 2 and len(shapes) == 1 and is_plain


def some(names: Iterable[str], most: int = 5) -> str:
    listed = list(names)
    return ", ".join(listed[:most]) + (f" and {len(listed) - most:,} more" if len(listed) > most else "")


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


def _probe_all(data: str, given: Given, entries: list[FileEntry], spread: Spread) -> list[Probe | NotData]:
    size = min(max(len(entries) // 64, 32), 1024)
    batches = [entries[start : start + size] for start in range(0, len(entries), size)]
    return list(itertools.chain.from_iterable(spread(partial(_probe_batch, data, given), batches)))


def _probe_batch(data: str, given: Given, entries: list[FileEntry]) -> list[Probe | NotData]:
    shared = cache(lambda value: value)  # equal layouts and notes become one object, here and once sent

    def attempt(entry: FileEntry) -> Probe | NotData:
        try:
            result = probe_file(data, entry)
        except UserError as error:
            is_bad_data = _is_meant(given, entry.file) and not isinstance(error, NotData)
            if is_bad_data or isinstance(error, Unsupported):
                raise
            return NotData(error)
        entry = result.entry._replace(layout=shared(result.entry.layout))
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
    if len(endings) > 1 or is_image(names[0]) or any(posixpath.dirname(name) != folder for name in names):
        return folder or "."
    return f"{posixpath.commonprefix(names).rstrip('0123456789')}*{endings.pop()}"
