"""Which of a folder's files are the data, and which of several data sets `auto` means."""

import posixpath
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache

from msgspec.structs import replace

from tokloom.core.errors import UserError
from tokloom.core.terminal import plural
from tokloom.files import storage
from tokloom.sources.containers import SIDECARS, is_about
from tokloom.sources.detect import DATA_SUFFIXES, NotData, Probe, probe
from tokloom.sources.layout import Entry, Layout, is_image, stem_and_suffix
from tokloom.sources.listing import Given, Sizes
from tokloom.sources.splits import family, split_of_file
from tokloom.store.record import Kind

_PROSE = (".md", ".rst", ".text", ".raw", ".tokens", "")
_ONLY_DATA = (".jsonl", ".ndjson", ".parquet", ".arrow", ".tar")  # unlike .json or .csv, never notes
FIGURES = 20  # fewer images than this beside other data are taken for its illustrations


def choose(data: str, given: Given, sizes: Sizes, layout: Layout) -> tuple[list[Probe], list[str]]:
    """The files to read, sorted by name, and those passed over."""
    pictures = [file for file in sizes if is_image(file)]
    beside = _sidecars(data, pictures, sizes if given == "folder" else None) if not layout.text_only else {}
    spoken_for = {*pictures, *(posixpath.splitext(file)[0] + suffix for file, suffix in beside.items())}
    others = [file for file in sizes if file not in spoken_for]
    if given == "folder":
        # img2dataset lists each tar's addresses in a Parquet file of the same name.
        lists = {file.removesuffix("tar") + "parquet" for file in others if file.endswith(".tar")}
        others = [file for file in others if not is_about(file) and file not in lists]
    if layout.format == "images":
        others, beside = [], {}
    probes, refusals = _probe_all(data, given, [Entry(file, sizes[file], layout) for file in others])
    if given == "folder" and not layout.format:
        probes = _without_notes(probes, 0 if layout.text_only else len(pictures))
    use_pictures = bool(pictures) and not layout.text_only and layout.format in ("", "images")
    illustrate = probes and not beside and len(pictures) < FIGURES
    named = any(found.paths for found in probes)
    if use_pictures and not illustrate and not named:
        for refusal in refusals.values() if not probes else ():
            if not isinstance(refusal, _Foreign):
                raise UserError(f"{refusal}; or, to take the images alone, set source.format to images")
        probes += _pictures(pictures, beside, sizes, layout)
    if not probes:
        nothing = UserError(f"no data among {plural(len(sizes), 'file')} ({some(sizes)})")
        raise next(iter(refusals.values()), nothing)
    taken = {found.entry.file for found in probes}
    families = set(map(family, taken)) if refusals else set()
    for file, refusal in refusals.items():
        if given == "glob" or family(file) in families or stem_and_suffix(file)[1] in _ONLY_DATA:
            raise refusal
    used = taken | spoken_for if taken.issuperset(pictures) or named else taken
    passed = [file for file in sizes if file not in used]
    return sorted(probes, key=lambda found: found.entry.file), passed


def only_one(probes: list[Probe]) -> str:
    """The name of the one data set among a folder's files. Several are refused."""
    groups: dict[object, list[Probe]] = defaultdict(list)
    for found in probes:
        layout = found.entry.layout
        loose = layout.format == "images" or (layout.format == "txt" and layout.documents != "separator")
        groups[found.kind, layout.format == "txt", "" if loose else family(found.entry.file)].append(found)
    names = [_name([found.entry.file for found in group]) for group in groups.values()]
    if len(names) == 1:
        return names[0]
    kinds = {
        Kind.DOCUMENT: "documents",
        Kind.CAPTION: "images and captions",
        Kind.CONVERSATION: "conversations",
    }
    lines = [
        f"\n  {name} ({kinds[group[0].kind]})" for name, group in zip(names, groups.values(), strict=True)
    ]
    more = f"\n  and {len(lines) - 20:,} more" if len(lines) > 20 else ""
    raise UserError(
        f"source is auto, and the data folder holds {len(names)} sources:{''.join(lines[:20])}{more}\n"
        "set source to one of them, to a list of them, or to . for all"
    )


def some(names: Iterable[str]) -> str:
    listed = list(names)
    return ", ".join(listed[:5]) + (f" and {len(listed) - 5:,} more" if len(listed) > 5 else "")


class _Foreign(NotData):
    """A file that nothing suggests was meant as data."""


def _probe_all(data: str, given: Given, entries: list[Entry]) -> tuple[list[Probe], dict[str, NotData]]:
    def attempt(entry: Entry) -> Probe | NotData:
        meant = given != "folder" or stem_and_suffix(entry.file)[1] in DATA_SUFFIXES
        try:
            return probe(data, entry)
        except NotData as error:
            return error if meant else _Foreign(error)
        except UserError as error:
            if meant:
                raise
            return _Foreign(error)

    with ThreadPoolExecutor(16) as pool:
        each: Callable[..., Iterable[Probe | NotData]] = pool.map if storage.is_url(data) else map
        results = list(each(attempt, entries))
    pairs = zip(entries, results, strict=True)
    refusals = {entry.file: result for entry, result in pairs if isinstance(result, NotData)}
    return [result for result in results if isinstance(result, Probe)], refusals


def _without_notes(probes: list[Probe], pictures: int) -> list[Probe]:
    """Plain text is a folder's data only if nothing likelier is there."""
    texts = [found for found in probes if found.entry.layout.format == "txt"]
    rest = [found for found in probes if found.entry.layout.format != "txt"]
    if pictures > len(texts) or any(found.pictured for found in rest):
        return rest
    suffixes = [stem_and_suffix(found.entry.file)[1] for found in texts]
    wanted = (".txt",) if rest or ".txt" in suffixes else _PROSE
    return rest + [found for found, suffix in zip(texts, suffixes, strict=True) if suffix in wanted]


def _sidecars(data: str, pictures: list[str], listed: Sizes | None) -> dict[str, str]:
    """The suffix of each image's caption file."""
    there = listed.__contains__ if listed is not None else lambda file: storage.exists(f"{data}/{file}")
    found = {}
    for file in pictures:
        stem, own = posixpath.splitext(file)
        suffixes = (*SIDECARS, ".TXT", f"{own}.txt")
        if suffix := next((suffix for suffix in suffixes if there(stem + suffix)), None):
            found[file] = suffix
    return found


def _pictures(pictures: list[str], beside: dict[str, str], sizes: Sizes, layout: Layout) -> list[Probe]:
    if not beside and not layout.images:
        raise UserError("source.images is false, but the source has only images")

    @cache
    def shared(folder: str, sidecar: str) -> Layout:
        expects, split = "captions" if beside else "images", split_of_file(f"{folder}/")
        return replace(
            layout,
            format="images",
            sidecar=sidecar,
            expects=expects,
            split=split,
            numbered=False,
            legacy=True,
        )

    found = {"format": "images, each with a caption file" if beside else "images"}
    entries = (
        Entry(file, sizes[file], shared(posixpath.dirname(file), beside.get(file, ""))) for file in pictures
    )
    return [Probe(entry, Kind.CAPTION, found) for entry in entries]


def _name(names: list[str]) -> str:
    """A path or a glob for some files."""
    if len(names) == 1:
        return names[0]
    folder = posixpath.commonpath(names)
    endings = {"".join(posixpath.basename(name).partition(".")[1:]) for name in names}
    if len(endings) > 1 or is_image(names[0]) or any(posixpath.dirname(name) != folder for name in names):
        return folder or "."
    return f"{posixpath.commonprefix(names).rstrip('0123456789')}*{endings.pop()}"
