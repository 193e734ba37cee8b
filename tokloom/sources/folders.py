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

from tokloom.core.errors import UserError
from tokloom.core.wording import plural
from tokloom.files import storage
from tokloom.sources.containers import is_about
from tokloom.sources.detect import DATA_SUFFIXES, Unsupported, probe_file
from tokloom.sources.layout import FileEntry, FileLayout, is_image, stem_and_suffix
from tokloom.sources.listing import Given, Sizes
from tokloom.sources.pictures import caption_files, probe_pictures, sidecars
from tokloom.sources.probe import NotData, Probe
from tokloom.sources.splits import family
from tokloom.store.record import Kind

Spread = Callable[[Callable[[Any], Any], Iterable[Any]], Iterator[Any]]  # `map`, or the same on workers

_PROSE = (".md", ".rst", ".text", ".raw", ".tokens", "")
_ONLY_DATA = (".jsonl", ".ndjson", ".parquet", ".arrow", ".tar")  # unlike .json or .csv, never notes
_KINDS = {
    Kind.DOCUMENT: "documents",
    Kind.CAPTION: "images and captions",
    Kind.CONVERSATION: "conversations",
    Kind.CONTRASTIVE: "anchors and positives",
}
FIGURES = 20  # fewer images than this beside other data are taken for its illustrations


def choose(
    data: str, given: Given, sizes: Sizes, layout: FileLayout, spread: Spread
) -> tuple[list[Probe], list[str]]:
    """The files to read, sorted by name, and those skipped."""
    pictures = [file for file in sizes if is_image(file)]
    listed = sizes if given == "folder" else None
    beside = {} if layout.text_only else sidecars(data, pictures, listed, layout)
    spoken_for = {*pictures, *caption_files(beside)}
    stale = _stale_arrow(data, sizes, given) if given != "file" else set()
    others = [file for file in sizes if file not in spoken_for and file not in stale]
    if given == "folder":
        # img2dataset lists the addresses of each tar or folder in a Parquet file of the same name.
        lists = {file.removesuffix("tar") + "parquet" for file in others if file.endswith(".tar")}
        folders = set(map(posixpath.dirname, pictures))
        lists |= {f"{folder}.parquet" for folder in folders if posixpath.basename(folder).isdigit()}
        others = [file for file in others if not is_about(file) and file not in lists]
    if layout.format == "images":
        others, beside = [], {}
    results = _probe_all(data, given, [FileEntry(file, sizes[file], layout) for file in others], spread)
    probes = [result for result in results if isinstance(result, Probe)]
    refusals = {file: why for file, why in zip(others, results, strict=True) if isinstance(why, NotData)}
    if given == "folder" and not layout.format:
        probes = _without_notes(probes, 0 if layout.text_only else len(pictures))
    use_pictures = bool(pictures) and not layout.text_only and layout.format in ("", "images")
    illustrate = probes and not beside and len(pictures) < FIGURES
    named = any(probe.paths for probe in probes)
    if use_pictures and not illustrate and not named:
        for file, refusal in refusals.items():
            if not probes and _is_meant(given, file):
                raise UserError(f"{refusal}; or, to take the images alone, set source.format to images")
        probes += probe_pictures(data, pictures, beside, sizes, layout)
    if not probes:
        nothing = UserError(f"no data among {plural(len(sizes), 'file')} ({some(sizes)})")
        raise next(iter(refusals.values()), nothing)
    taken = {probe.entry.file for probe in probes}
    families = set(map(family, taken)) if refusals else set()
    for file, refusal in refusals.items():
        if given == "glob" or family(file) in families or stem_and_suffix(file)[1] in _ONLY_DATA:
            raise refusal
    used = taken | spoken_for if taken.issuperset(pictures) or named else taken
    skipped = [file for file in sizes if file not in used]
    return sorted(probes, key=lambda probe: probe.entry.file), skipped


def only_one(probes: list[Probe]) -> str:
    """The name of the one data set among a folder's files. Several are refused."""
    groups: dict[object, list[Probe]] = defaultdict(list)
    for probe in probes:
        layout = probe.entry.layout
        loose = layout.format == "images" or (layout.format == "txt" and layout.documents != "separator")
        groups[probe.kind, layout.format == "txt", "" if loose else family(probe.entry.file)].append(probe)
    names = [(_name([probe.entry.file for probe in group]), group[0].kind) for group in groups.values()]
    if len(names) == 1:
        return names[0][0]
    lines = [f"\n  {name} ({_KINDS[kind]})" for name, kind in names]
    more = f"\n  and {len(lines) - 20:,} more" if len(lines) > 20 else ""
    raise UserError(
        f"source is auto, and the data folder holds {len(names)} sources:{''.join(lines[:20])}{more}\n"
        "set source to one of them, to a list of them, or to . for all"
    )


def some(names: Iterable[str]) -> str:
    listed = list(names)
    return ", ".join(listed[:5]) + (f" and {len(listed) - 5:,} more" if len(listed) > 5 else "")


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
    return given != "folder" or stem_and_suffix(file)[1] in DATA_SUFFIXES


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
        return result._replace(entry=entry, notes=shared(result.notes))

    with ThreadPoolExecutor(16) as pool:
        return list(pool.map(attempt, entries) if storage.is_url(data) else map(attempt, entries))


def _without_notes(probes: list[Probe], pictures: int) -> list[Probe]:
    """Plain text is a folder's data only if nothing likelier is there."""
    texts = [probe for probe in probes if probe.entry.layout.format == "txt"]
    rest = [probe for probe in probes if probe.entry.layout.format != "txt"]
    if pictures > len(texts) or any(probe.pictured for probe in rest):
        return rest
    suffixes = [stem_and_suffix(probe.entry.file)[1] for probe in texts]
    wanted = (".txt",) if rest or ".txt" in suffixes else _PROSE
    return rest + [probe for probe, suffix in zip(texts, suffixes, strict=True) if suffix in wanted]


def _name(names: list[str]) -> str:
    """A path or a glob for some files."""
    if len(names) == 1:
        return names[0]
    folder = posixpath.commonpath(names)
    endings = {"".join(posixpath.basename(name).partition(".")[1:]) for name in names}
    if len(endings) > 1 or is_image(names[0]) or any(posixpath.dirname(name) != folder for name in names):
        return folder or "."
    return f"{posixpath.commonprefix(names).rstrip('0123456789')}*{endings.pop()}"
