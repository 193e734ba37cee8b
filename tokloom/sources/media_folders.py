"""Finds the folder in which the paths of a file's media start."""

import os
import posixpath
import re
from collections.abc import Iterator
from contextlib import suppress

from msgspec.structs import replace

from tokloom.core.errors import RecordError, UserError
from tokloom.files import archives as places
from tokloom.files import storage
from tokloom.media.modalities import MODALITIES, kind_of_file
from tokloom.runner.cache import is_entry
from tokloom.sources.listing import is_archive
from tokloom.sources.options import (
    Base,
    Probe,
    ReadOptions,
    is_hidden,
)
from tokloom.sources.splits import mentioned_split

DEPTH = 3
MAX_FOLDERS = 2000  # searched below each starting point
_ROOTED = re.compile(r"/|\.\./|\w:/")
_ARCHIVE = re.compile(r"(?i)\.(?:7z|rar|tar|tgz|tar\.\w+)$")


class MediaFolders:
    """Remembers the folders that it has listed, for a source's other files."""

    def __init__(self, data: str, given: str | None) -> None:
        self.data, self.given = data, given
        self._below: dict[str, list[str]] = {}

    def settle(self, probe: Probe) -> ReadOptions:
        """The file's layout, with where its media are. Each kind may have a folder of its own."""
        options, home = probe.entry.options, posixpath.dirname(probe.entry.file)
        given = self._given(home, self.given) if self.given else []
        if not probe.paths:
            usual = [name for name in self._children(home) if posixpath.basename(name).lower() == "images"]
            likeliest = home if options.format == "webdataset" else next(iter(given + usual), home)
            return replace(options, bases=(Base("image", likeliest),))
        kinds = (kind for kind in MODALITIES if kind in dict(probe.paths))
        return replace(options, bases=tuple(self._base(probe, kind, given) for kind in kinds))

    def _base(self, probe: Probe, kind: str, given: list[str]) -> Base:
        file, paths = probe.entry.file, tuple(path for other, path in probe.paths if other == kind)
        home, most, best = posixpath.dirname(file), 0, []
        for folders in [given] if given else self._around(home):
            for prefix, suffix in _spellings(paths, kind):
                tried = [
                    Base(kind, folder, prefix, suffix) for folder in folders if self._may_drop(prefix, folder)
                ]
                hits = [self._hits(paths, base) for base in tried]
                if max(hits, default=0) > most:
                    most = max(hits)
                    best = [base for base, count in zip(tried, hits, strict=True) if count == most]
            if most * 2 > len(paths):
                break
        if best:
            return best[0] if given else self._one_of(best, file)
        if not probe.pictured or len(paths) * 2 < len(probe.paths):
            return Base(kind, given[0] if given else home)
        where = f"in {self.given}" if self.given else "beside or below it"
        fix = "set source.images to their folder" + ("" if self.given else ", or to false for the text alone")
        if archives := self._archives(home):
            fix = f"of archives only .zip is read, so unpack {' and '.join(archives[:3])} first, or {fix}"
        media = f"its {MODALITIES[kind].noun}s, such as {paths[0][:200]},"
        raise UserError(f"{file}: {media} are not {where} in the data folder; {fix}")

    def _may_drop(self, prefix: str, folder: str) -> bool:
        """Whether a prefix can stand for this folder: it is another machine's, or the folder's own name."""
        if not prefix or _ROOTED.match(prefix):
            return True
        whole = posixpath.normpath(f"{self.data}/{folder}").removesuffix(".zip")
        return whole.endswith(f"/{posixpath.normpath(prefix)}")

    def _archives(self, home: str) -> list[str]:
        names = []
        for folder in dict.fromkeys([home, posixpath.dirname(home), "", *self._children(home)[:20]]):
            with suppress(OSError):
                names += [
                    posixpath.join(folder, name) for name in sorted(os.listdir(f"{self.data}/{folder}"))
                ]
        return [name for name in names if _ARCHIVE.search(name) and not is_hidden(name)]

    def _given(self, home: str, given: str) -> list[str]:
        """The folders that the user's setting can mean: seen from the data folder, and from the file's."""
        name = os.path.relpath(given, self.data) if os.path.isabs(given) else given
        folders = []
        for start in ("", home):
            with suppress(RecordError):
                folder = places.join(start, name)
                if storage.is_folder(places.locate(self.data, folder) or ""):
                    folders.append("" if folder == "." else folder)
        if not folders:
            raise UserError(f"source.images: {given} is not a folder in the data folder")
        return folders

    def _around(self, home: str) -> Iterator[list[str]]:
        """Groups of folders, nearest first: the file's own, those below it, then the same for each parent."""
        while True:
            yield [home]
            level, room = [home], MAX_FOLDERS
            for _ in range(DEPTH):
                level = [child for folder in level for child in self._children(folder)][:room]
                room -= len(level)
                yield level
            if not home:
                return
            home = posixpath.dirname(home)

    def _children(self, folder: str) -> list[str]:
        if folder not in self._below:
            names, path = [], f"{self.data}/{folder}"
            if storage.zipped(path):
                names = [name for name in storage.names_in(path) if storage.is_folder(f"{path}/{name}")]
            with suppress(OSError), os.scandir(path) as entries:
                names = [entry.name for entry in entries if entry.is_dir() or is_archive(entry.path)]
            children = (posixpath.join(folder, name) for name in sorted(names) if not is_hidden(name))
            self._below[folder] = [child for child in children if not is_entry(f"{self.data}/{child}")]
        return self._below[folder]

    def _hits(self, paths: tuple[str, ...], base: Base) -> int:
        hits = 0
        for tried, path in enumerate(paths):
            if tried == 20 and not hits:
                break
            with suppress(RecordError):
                joined = places.join(base.folder, path.removeprefix(base.prefix) + base.suffix)
                if located := places.locate(self.data, joined):
                    is_frames = base.kind == "video" and storage.is_folder(located)
                    hits += is_frames or storage.size(located) is not None
        return hits

    def _one_of(self, choices: list[Base], file: str) -> Base:
        distinct = {os.path.realpath(f"{self.data}/{base.folder}"): base for base in reversed(choices)}
        choices = list(distinct.values())[::-1]
        split = mentioned_split(file)
        alike = [base for base in choices if split >= 0 and mentioned_split(base.folder) == split]
        if len(alike or choices) == 1:
            return (alike or choices)[0]
        both, noun = " and ".join(base.folder for base in choices[:4]), MODALITIES[choices[0].kind].noun
        raise UserError(f"{file}: two readings: its {noun}s are in {both}; set source.images to one of them")


def _spellings(paths: tuple[str, ...], kind: str) -> Iterator[tuple[str, str]]:
    """What to take from each path's start and add to its end: folders that all share, a missing suffix."""
    shared = posixpath.commonprefix([posixpath.dirname(path) + "/" for path in paths])
    suffixes = ("",) if any(map(kind_of_file, paths)) else ("", *MODALITIES[kind].implied)
    for prefix in ("", *(shared[: match.end()] for match in re.finditer("/", shared) if "/" in paths[0])):
        yield from ((prefix, suffix) for suffix in suffixes)
