"""Reads a row's images, each a path or embedded bytes, and finds the folder in which the paths start."""

import os
import posixpath
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any

from msgspec.structs import replace

from tokloom.core.encodings import composed
from tokloom.core.errors import RecordError, UserError
from tokloom.files import archives as places
from tokloom.files import storage
from tokloom.runner.cache import is_entry
from tokloom.sources.fields.names import Roles, take
from tokloom.sources.fields.unused import Leftover
from tokloom.sources.listing import is_archive
from tokloom.sources.options import (
    MAX_NESTING,
    MEDIA,
    MEMBER,
    TOO_DEEP,
    Probe,
    ReadOptions,
    is_hidden,
    is_image,
)
from tokloom.sources.splits import mentioned_split

_URL = re.compile(r"(?!file:)[a-z][a-z0-9]+://", re.IGNORECASE)
_ADDRESSES = ("bytes", "path", "url", "file_name", "filename", "image")  # of an image that is an object


def take_images(row: dict[str, Any], used: Roles, options: ReadOptions) -> list[Any]:
    """Remove what a row's image field holds, and give it as a list."""
    value = take(row, used.image, "image", options)
    if used.folder and isinstance(row[used.folder[0]], str) and isinstance(value, str):
        folder = row.pop(used.folder[0])
        return [folder if folder.endswith(value) else posixpath.join(folder, value)]
    return [image for image in (value if isinstance(value, list) else [value]) if image not in (None, "")]


def image_leftovers(images: list[Any], used: Roles) -> list[Leftover]:
    column, objects = (*used.image, "image")[0], (image for image in images if isinstance(image, dict))
    others = ((key, image[key]) for image in objects for key in image if key not in (MEMBER, *_ADDRESSES))
    return [Leftover(f"{column}.{key}", value) for key, value in others]


def _address(image: Any) -> Any:
    if not isinstance(image, dict) or MEMBER in image:
        return image
    given = [image[key] for key in _ADDRESSES if image.get(key)]
    if given and isinstance(given[0], dict):
        return _address(given[0])
    # In JSON, `bytes` is usable only as base64.
    usable = (value for value in given if value != image.get("bytes") or places.is_embedded(str(value)))
    return next(usable, None)


def image_path(image: Any) -> str | None:
    """The path that an image is given by, unless it is embedded or at a URL."""
    image = _address(image)
    if isinstance(image, bool) or not isinstance(image, str | int):
        return None
    path = str(image).strip()
    if _URL.match(path) or places.is_embedded(path):
        return None
    return path.removeprefix("file://").replace("\\", "/")


def locate(image: Any, file: str, options: ReadOptions) -> tuple[str, str]:
    """An image's path and its name. Where images are dropped, only the name matters."""
    image = _address(image)
    if isinstance(image, dict) and MEMBER in image:
        inside = f"{file}//{image[MEMBER]}" if image[MEMBER] else file
        return options.root + inside, _base_name(str(image.get("path") or file))
    if (path := image_path(image)) is not None:
        path = path.removeprefix(options.prefix) + options.suffix
        if len(path) > 4096 or "\0" in path:
            raise RecordError("malformed image: not a path")
        return _on_disk(options.root, options.folder, path) if options.images else ("", _base_name(path))
    address = str(image).strip()
    if places.is_embedded(address):
        member = places.uri_member(address)
        return f"{options.root}{file}//{member}", member
    if not options.images:
        return "", _base_name(address[:4096])
    if _URL.match(address):
        raise RecordError(f"image is a URL: {address[:200]}; download the images first, with img2dataset")
    raise RecordError("malformed image: neither a path nor an image's bytes")


@lru_cache(maxsize=16)  # an image's captions mostly follow each other
def _on_disk(root: str, folder: str, path: str) -> tuple[str, str]:
    return root + places.join(folder, path), _base_name(path)


def _base_name(path: str) -> str:
    return composed(path.replace("\\", "/").rpartition("/")[2])


def without_bytes(value: Any, depth: int = 0) -> Any:
    """The value with a name in place of each embedded image."""
    if isinstance(value, str):
        return places.uri_member(value) if places.is_embedded(value) else value
    if not isinstance(value, dict | list):
        return value
    if depth >= MAX_NESTING:
        raise RecordError(TOO_DEEP)
    if isinstance(value, list):
        return [without_bytes(item, depth + 1) for item in value]
    if MEMBER in value or MEDIA in value:
        return value.get("path")
    for item in value.values():
        if type(item) is not str or places.is_embedded(item):
            return {key: without_bytes(item, depth + 1) for key, item in value.items()}
    return value


DEPTH = 3
MAX_FOLDERS = 2000  # searched below each starting point
_ROOTED = re.compile(r"/|\.\./|\w:/")
_ARCHIVE = re.compile(r"(?i)\.(?:7z|rar|tar|tgz|tar\.\w+)$")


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
            fix = f"of archives only .zip is read, so unpack {' and '.join(archives[:3])} first, or {fix}"
        example = probe.paths[0][:200]
        raise UserError(f"{file}: its images, such as {example}, are not {where} in the data folder; {fix}")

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

    def _hits(self, paths: tuple[str, ...], options: ReadOptions) -> int:
        hits = 0
        for tried, path in enumerate(paths):
            if tried == 20 and not hits:
                break
            with suppress(RecordError):
                joined = places.join(options.folder, path.removeprefix(options.prefix) + options.suffix)
                hits += storage.size(places.locate(self.data, joined) or "") is not None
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
