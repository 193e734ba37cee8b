"""Opens a source, and runs a function on each of its shards while the workers do all the reading.

A worker gets a group of files, and cuts them into shards in one pass. It leaves a file that is too large for
one worker, and stops at a record that is too long for its share of the memory. Such files are scanned for
their shards, and those are then spread over all workers.
"""

import itertools
import math
import os
from collections import defaultdict, deque
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, NamedTuple, TypeVar

from msgspec.structs import replace

from tokloom.core.encodings import codec_name
from tokloom.core.errors import UserError, nearest, some
from tokloom.core.settings import SourceSettings
from tokloom.core.terminal import log
from tokloom.files import storage
from tokloom.files.columnar import SMALL_FILE, reader_memory
from tokloom.files.hub_datasets import is_hub
from tokloom.files.streams import forget_cursors
from tokloom.media.modalities import MODALITIES
from tokloom.runner.cache import FULLEST, SHARD_BYTES, is_boundary, shard_weight
from tokloom.runner.executors import check_fits, text_memory
from tokloom.runner.runner import Runner
from tokloom.runner.user_code import UserFunction
from tokloom.sources.chunks import OverBudget
from tokloom.sources.fields.templates import template_key
from tokloom.sources.folders import Spread, choose, only_one
from tokloom.sources.formats.beir import JUDGEMENT_MEMORY, probe_beir
from tokloom.sources.formats.table import ALIASES, FORMATS
from tokloom.sources.formats.xlsx import WORKBOOK_MEMORY
from tokloom.sources.hub import hub_files, hub_name
from tokloom.sources.listing import listing
from tokloom.sources.media_folders import MediaFolders
from tokloom.sources.options import MAX_RECORD, Probe, ReadOptions, RowMap, SourceFile
from tokloom.sources.reshaping import map_rows
from tokloom.sources.shards import FileGroup, SourceShard, cut_group, scan
from tokloom.sources.splits import SplitNames
from tokloom.store.record import SPLITS, TRAIN, Kind, Reading

SMALL = SHARD_BYTES // 4  # a smaller file shares its shard with its neighbours
FILE_WEIGHT = 1024  # what opening a file is worth, in bytes of text


@dataclass(frozen=True)
class Source:
    name: str
    data: str
    entries: tuple[SourceFile, ...]
    found: dict[str, str]  # what was detected, for people to read
    given: ReadOptions  # what the user's settings say about every file
    skipped: dict[str, str]  # the files that give no record, each with the reason
    kinds: frozenset[Kind]  # of its files' first records, where a conversation stands for any with a prompt
    modalities: frozenset[str]  # of the media among those
    reader_memory: int = 0  # bytes that a process holds while it reads the most demanding file
    reading: Reading = Reading()  # noqa: RUF009
    classes: tuple[str, ...] = ()  # that its tables declare
    pinned: str | None = None  # its path with the commit, if it is on the hub

    @property
    def files(self) -> list[str]:
        return list(dict.fromkeys(entry.file for entry in self.entries))

    @property
    def has_splits(self) -> bool:
        """By its files' names, or by the columns of their first rows."""
        return "split: " in self.found.get("fields", "") or any(
            one.options.split > TRAIN for one in self.entries
        )

    @property
    def size(self) -> int:
        return sum(entry.size for entry in self.entries)


def open_source(
    settings: SourceSettings,
    data: str,
    *,
    objective: str = "next_token",
    barred: Mapping[str, str] | None = None,
    text_only: bool = False,
    max_memory_gb: float = math.inf,
    runner: Runner | None = None,
    model: str = "",
    trusted: bool = False,
    sound: bool = False,
) -> Source:
    """Find a source's files under `data`, an absolute folder or a URL, and how to read each.

    `barred` has the real paths of files that are never read, each with the setting that names it.
    With `text_only` every record is a document, and messages name flags instead of parameters.
    It reads the start of every file; with a `runner`, its workers do that if there are many.
    With `sound`, each video comes with its own. A `map` needs a `runner`, and `trusted` unless it was passed
    as a function.
    """
    options = replace(_given_layout(settings, text_only), objective=objective, model=model, sound=sound)
    if settings.map:
        assert runner
        function = UserFunction.find("source.map", settings.map, trusted=trusted)
        options = replace(options, map=RowMap(function, runner.tracked(map_rows, "sample")))
    auto, hub = settings.path == "auto", hub_files(settings) if is_hub(settings.path) else None
    if hub:
        data, options = hub.repository.snapshot, replace(options, root=hub.repository.root)
    given, sizes = (hub.given, hub.sizes) if hub else listing(data, "." if auto else settings.path)
    named = {
        file: key for file in sizes if barred and (key := barred.get(os.path.realpath(f"{data}/{file}")))
    }
    if named.keys() == sizes.keys():
        raise UserError(f"source: {some(sizes)} is in {min(named.values())} too; take it out of one of them")
    sizes = {file: size for file, size in sizes.items() if file not in named}
    readers = {file: reader_memory(f"{data}/{file}") for file, size in sizes.items() if size > SMALL_FILE}
    for file in filter(readers.get, readers):
        fix = "write it again with smaller row groups or batches, such as row_group_size=100"
        check_fits(readers[file], max_memory_gb, f"{file}: reading it", fix)
    reader = max(readers.values(), default=0)
    spread: Spread = partial(runner.map, memory=reader) if runner else map
    probes, skipped = probe_beir(data, sizes, options) or choose(data, given, sizes, options, spread)
    skipped |= {
        file: f"it is {'a benchmark' if 'decontaminate' in key else 'a list'} of {key}"
        for file, key in named.items()
    }
    name = hub_name(settings) if hub else only_one(probes) if auto else settings.path
    if objective == "auto":
        found = {probe.entry.options.objective: probe.entry.file for probe in probes}
        objective = only_objective({key: file for key, file in found.items() if key != "auto"})
        options = replace(options, objective=objective)
    if settings.documents != "auto" and all(probe.entry.options.format != "txt" for probe in probes):
        log.warning(f"{options.option('documents')} has no effect: {name} holds no plain text file")
    if settings.sheet and all(probe.entry.options.format != "xlsx" for probe in probes):
        raise UserError(f"{options.option('sheet')}: {name} holds no workbook; take it out")
    if hub and options.images and any(probe.paths for probe in probes):
        hub.repository.fetch(hub.media)
    names = SplitNames(data)
    probes = [_settled(probe, objective, (hub or names).split_of(probe.entry.file)) for probe in probes]
    options = replace(
        options, keep=tuple(dict.fromkeys(key for one in probes for key in one.entry.options.keep))
    )
    folders = MediaFolders(data, settings.images if isinstance(settings.images, str) else None)
    entries: list[SourceFile] = []
    notes: dict[str, dict[str, None]] = defaultdict(dict)
    for probe in probes:
        for key, note in probe.notes:
            notes[key][note] = None
        sections = probe.sections or [probe.entry]
        fields = probe.entry.options.fields
        may_have_media = (
            probe.paths or probe.kind >= Kind.CONVERSATION or fields.image or fields.video or fields.audio
        )
        if (
            options.images
            and storage.is_url(data)
            and (probe.paths or probe.pictured or probe.kind == Kind.CAPTION)
        ):
            fix = "copy the data to a disk or, for the text alone, set source.images to false"
            media = " and ".join(f"{MODALITIES[kind].noun}s" for kind in sorted(probe.modalities))
            raise UserError(f"{probe.entry.file}: has {media}, which are not read from object storage; {fix}")
        if options.images and may_have_media:
            settled = folders.settle(probe)
            sections = [entry._replace(options=settled) for entry in sections]
            for base in settled.bases if probe.paths else ():
                notes[f"{base.kind} folder"][base.folder or "."] = None
        entries += sections
    detected = (hub.notes if hub else {}) | {
        key: "; ".join(itertools.islice(values, 5)) for key, values in notes.items()
    }
    detected |= {"skipped": some(skipped)} if skipped else {}
    if held_out := [f"{name} ({SPLITS[split]})" for name, split in names.held_out.items()]:
        detected["held out"] = some(held_out, 20)
    # A file that is one JSON object is loaded whole, by each worker that reads a shard of it.
    whole = [
        2 * entry.size for entry in entries if entry.options.format == "object" and entry.size > SMALL_FILE
    ]
    whole += [JUDGEMENT_MEMORY * entry.size for entry in entries if entry.options.format == "beir"]
    whole += [WORKBOOK_MEMORY * entry.size for entry in entries if entry.options.format == "xlsx"]
    plain_prompts = {probe.plain_prompts for probe in probes if probe.kind == Kind.CONVERSATION} == {True}
    return Source(
        name=settings.name or name,
        data=data,
        entries=tuple(entries),
        found=detected,
        given=options,
        skipped=skipped,
        kinds=frozenset(probe.kind for probe in probes),
        modalities=frozenset(kind for probe in probes if options.images for kind in probe.modalities),
        reader_memory=max([reader, *whole]),
        reading=Reading(settings.formatted, plain_prompts, settings.train_on),
        classes=next((probe.classes for probe in probes if probe.classes), ()),
        pinned=hub.repository.url if hub else None,
    )


def only_objective(found: Mapping[Any, str]) -> str:
    """`found` has a file or a source for each objective that some layout suggests."""
    if len(found) > 1:
        readings = " and ".join(f"{name} is for {objective}" for objective, name in found.items())
        raise UserError(f"objective: {readings}; give each a run of its own, or set objective")
    return next(iter(found), "next_token")


def _settled(probe: Probe, objective: str, split: int) -> Probe:
    options = _settled_layout(probe.entry.options, objective, split)
    sections = [entry._replace(options=options) for entry in probe.sections]
    return probe._replace(entry=probe.entry._replace(options=options), sections=sections)


@lru_cache(maxsize=64)  # so that a folder's many files share one
def _settled_layout(options: ReadOptions, objective: str, split: int) -> ReadOptions:
    return replace(options, objective=objective, split=split, model="")


def _given_layout(settings: SourceSettings, text_only: bool) -> ReadOptions:
    """What the user's settings say about every file."""
    templates = {role: text for role in ("system", "prompt", "answer") if (text := getattr(settings, role))}
    options = ReadOptions(
        fields=replace(
            settings.fields, **{role: template_key(role) for role in templates if role != "system"}
        ),
        keep=settings.keep,
        ignore=settings.ignore,
        formatted=bool(settings.formatted),
        templates=tuple(templates.items()),
        sheets=(settings.sheet,) if isinstance(settings.sheet, str) else settings.sheet or (),
    )
    options = replace(options, text_only=text_only, images=bool(settings.images) and not text_only)
    known = {**{name: name for name in FORMATS if name != "beir"}, **ALIASES, "auto": ""}
    name = settings.format or "auto"
    if name.lower() not in known:
        raise UserError(f"{options.option('format')}: {name} is not a format; {nearest(name, known)}")
    try:
        encoding = codec_name(settings.encoding) if settings.encoding else ""
    except (LookupError, ValueError):
        fix = "name one such as utf-8, cp1252 or shift_jis"
        raise UserError(
            f"{options.option('encoding')}: {settings.encoding} is not an encoding; {fix}"
        ) from None
    return replace(options, format=known[name.lower()], documents=settings.documents, encoding=encoding)


def groups(source: Source, max_files: int | None = None) -> Iterator[FileGroup]:
    """The source's files in order. It reads nothing: a group ends by the names and sizes of its files."""
    small: list[SourceFile] = []
    position = filled = 0
    for entry in source.entries:
        weight = FILE_WEIGHT + (0 if entry.options.format == "images" else entry.size)
        if small and weight > SMALL:
            yield FileGroup(source.data, tuple(small), position)
            small, position, filled = [], position + filled, 0
        small.append(entry)
        filled += weight
        name, mean = entry.file.encode(errors="surrogateescape"), shard_weight(SHARD_BYTES, position)
        if weight > SMALL or len(small) == max_files or is_boundary(name, weight, filled, mean):
            yield FileGroup(source.data, tuple(small), position)
            small, position, filled = [], position + filled, 0
    if small:
        yield FileGroup(source.data, tuple(small), position)


def source_shards(source: Source, files: Container[str] | None = None) -> Iterator[SourceShard]:
    """The source in order, in shards of about SHARD_BYTES whose boundaries follow the content.

    With `files`, only the shards that hold some of those.
    """
    if files is None:
        return itertools.chain.from_iterable(map(cut_group, groups(source)))
    holding = (group for group in groups(source) if any(entry.file in files for entry in group.entries))
    shards = itertools.chain.from_iterable(map(cut_group, holding))
    return (shard for shard in shards if any(chunk.entry.file in files for chunk in shard.chunks))


T = TypeVar("T")
SCAN_MEMORY = 3 * MAX_RECORD  # the longest record, its blocks and a copy
MAX_SHARE = 256 * 2**20  # bytes on disk; progress shows only when a worker has finished its group


class _Limits(NamedTuple):
    budget: int  # the bytes of text that a shard may have in the single pass
    source_size: int
    workers: int

    def is_too_large(self, group: FileGroup) -> bool:
        """Whether its shards had better be spread. Every worker would read all of a sequential file."""
        size = group.entries[0].size
        if group.entries[0].is_sequential:
            return size > max(self.source_size * 0.3, SHARD_BYTES)
        return size > max(min(self.source_size / self.workers / 2, MAX_SHARE), 2 * SHARD_BYTES)


def read_shards(
    runner: Runner,
    source: Source,
    function: Callable[[SourceShard], T],
    memory: Callable[[int], int] = text_memory,
    max_files: int | None = None,
) -> Iterator[T]:
    """In order. `memory` gives what a worker needs for a shard of so many bytes."""
    budget = FULLEST * shard_weight(SHARD_BYTES, source.size) + SHARD_BYTES
    limits = _Limits(budget, source.size, runner.slots)
    waiting, reader = deque(groups(source, max_files)), source.reader_memory
    held: list[tuple[list[T], FileGroup | None]] = []  # from the first unfinished group on

    def until_held() -> Iterator[FileGroup]:
        while waiting and not held:
            yield waiting.popleft()

    while waiting:
        single_pass, is_small = partial(_single_pass, function, limits), source.size <= SHARD_BYTES
        here = None if is_small else False
        for done, group in runner.map(
            single_pass, until_held(), memory=reader + memory(limits.budget), here=here
        ):
            if held or group:
                held.append((done, group))
            else:
                yield from done
        unfinished = [group for _, group in held if group]
        scans = deque(runner.map(scan, unfinished, memory=reader + SCAN_MEMORY, here=False))
        left = [scans.popleft()[len(done) :] if group else [] for done, group in held]
        shards = list(itertools.chain.from_iterable(left))
        needed = reader + memory(max((shard.size for shard in shards), default=0))
        if shards and (oversized := max(shards, key=lambda shard: shard.size).oversized):
            runner.check_fits(needed, oversized)
        results = runner.map(function, shards, memory=needed)
        for (done, _), rest in zip(held, left, strict=True):
            yield from itertools.chain(done, itertools.islice(results, len(rest)))
        held.clear()
    forget_cursors()


def _single_pass(
    function: Callable[[SourceShard], T], limits: _Limits, group: FileGroup
) -> tuple[list[T], FileGroup | None]:
    """The results so far, and the group if it is unfinished."""
    done = []
    if not limits.is_too_large(group):
        forget_cursors()
        with suppress(OverBudget):
            for shard in cut_group(group, limits.budget):
                done.append(function(shard))
            return done, None
    return done, group
