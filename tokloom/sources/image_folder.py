"""Finds the folder in which the images that a file names lie."""

import os
import posixpath
import re
from collections.abc import Iterator
from contextlib import suppress

from msgspec.structs import replace

from tokloom.core.errors import RecordError, UserError
from tokloom.files import places
from tokloom.runner.cache import is_entry
from tokloom.sources.options import ReadOptions, is_hidden, is_image
from tokloom.sources.probe import Probe
from tokloom.sources.splits import mentioned_split

DEPTH = 3
MAX_FOLDERS = 2000  # searched below each starting point
_ROOTED = re.compile(r"/|\.\./|\w:/")
_ARCHIVE = re.compile(r"(?i)\.(?:zip|7z|rar|tar|tgz|tar\.\w+)$")


class ImageFolders:
    """Remembers the folders that it has listed, for a source's other files."""

    def __init__(self, data: str, given: str | None) -> None:
        self.data, self.given = data, given
        self._below: dict[str, list[str]] = {}

    def settle(self, probe: Probe) -> ReadOptions:
        """The file's layout, with where its images are."""
        file, options = probe.entry.file, probe.entry.options
        home = posixpath.dirname(file)
        given = self._given(home, self.given) if self.given else []
        if not probe.paths:
            usual = [name for name in self._children(home) if posixpath.basename(name).lower() == "images"]
            likeliest = next(iter(given + usual), home)
            return replace(options, folder=home if options.format == "webdataset" else likeliest)
        most, best = 0, []
        for folders in [given] if given else self._around(home):
            for prefix, suffix in _spellings(probe.paths):
                starts = [folder for folder in folders if self._may_drop(prefix, folder)]
                tried = [replace(options, folder=folder, prefix=prefix, suffix=suffix) for folder in starts]
                hits = [self._hits(probe.paths, option) for option in tried]
                if max(hits, default=0) > most:
                    most = max(hits)
                    best = [option for option, count in zip(tried, hits, strict=True) if count == most]
            if most * 2 > len(probe.paths):
                break
        if best:
            return best[0] if given else self._one_of(best, file)
        if not probe.pictured:
            return replace(options, folder=given[0] if given else home)
        where = f"in {self.given}" if self.given else "beside or below it"
        fix = "set source.images to their folder" + ("" if self.given else ", or to false for the text alone")
        if archives := self._archives(home):
            fix = f"images are not read from archives, so unpack {' and '.join(archives[:3])} first, or {fix}"
        example = probe.paths[0][:200]
        raise UserError(f"{file}: its images, such as {example}, are not {where} in the data folder; {fix}")

    def _may_drop(self, prefix: str, folder: str) -> bool:
        """Whether a prefix can stand for this folder: it is another machine's, or the folder's own name."""
        if not prefix or _ROOTED.match(prefix):
            return True
        return posixpath.normpath(f"{self.data}/{folder}").endswith(f"/{posixpath.normpath(prefix)}")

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
                if os.path.isdir(places.locate(self.data, folder) or ""):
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
            names = []
            with suppress(OSError), os.scandir(f"{self.data}/{folder}") as entries:
                names = [entry.name for entry in entries if entry.is_dir() and not is_hidden(entry.name)]
            children = (posixpath.join(folder, name) for name in sorted(names))
            self._below[folder] = [child for child in children if not is_entry(f"{self.data}/{child}")]
        return self._below[folder]

    def _hits(self, paths: tuple[str, ...], options: ReadOptions) -> int:
        hits = 0
        for tried, path in enumerate(paths):
            if tried == 20 and not hits:
                break
            with suppress(RecordError):
                joined = places.join(options.folder, path.removeprefix(options.prefix) + options.suffix)
                hits += os.path.isfile(places.locate(self.data, joined) or "")
        return hits

    def _one_of(self, choices: list[ReadOptions], file: str) -> ReadOptions:
        distinct = {os.path.realpath(f"{self.data}/{option.folder}"): option for option in reversed(choices)}
        choices = list(distinct.values())[::-1]
        split = mentioned_split(file)
        alike = [option for option in choices if split >= 0 and mentioned_split(option.folder) == split]
        if len(alike or choices) == 1:
            return (alike or choices)[0]
        both = " and ".join(option.folder for option in choices[:4])
        raise UserError(f"{file}: two readings: its images are in {both}; set source.images to one of them")


def _spellings(paths: tuple[str, ...]) -> Iterator[tuple[str, str]]:
    """What to take from each path's start and add to its end: folders that all share, a missing suffix."""
    shared = posixpath.commonprefix([posixpath.dirname(path) + "/" for path in paths])
    suffixes = ("",) if any(map(is_image, paths)) else ("", ".jpg", ".png", ".jpeg", ".webp")
    for prefix in ("", *(shared[: match.end()] for match in re.finditer("/", shared) if "/" in paths[0])):
        yield from ((prefix, suffix) for suffix in suffixes)
