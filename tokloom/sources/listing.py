"""Lists the files that a path, a folder or a glob stands for, without tokloom's own results among them."""

import fnmatch
import glob
import itertools
import os
import posixpath
import re
import stat
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Literal

from tokloom.core.errors import UserError, nearest
from tokloom.files import archives as places
from tokloom.files import storage
from tokloom.files.hub_datasets import as_hub, is_hub
from tokloom.files.zips import is_unpacked
from tokloom.runner.cache import is_entry
from tokloom.sources.options import is_hidden
from tokloom.store.manifest import MANIFEST
from tokloom.store.publish import STATE, stored_kind, written_files

Sizes = dict[str, int]  # by path in the data folder, sorted
Given = Literal["file", "folder", "glob"]
READ_BACK = "export/jsonl"  # the one kind of result that is data, where the user names it


def listing(data: str, path: str) -> tuple[Given, Sizes]:
    path = _relative(data, path)
    shown = data if path == "." else f"{data}/{path}"
    given, sizes, everything = _remote(data, path) if storage.is_url(data) else (*_local(data, path), None)
    if not sizes:
        raise UserError(f"{shown}: {_absent(data, path) if given == 'glob' else 'the folder is empty'}")
    if given == "file" or stored_kind(shown if given == "folder" else posixpath.dirname(shown)) == READ_BACK:
        return given, {name: sizes[name] for name in sorted(sizes) if given == "file" or MANIFEST not in name}
    written = written_by_tokloom(data, sizes, everything)
    if written.issuperset(sizes):
        raise UserError(f"{shown}: holds only what tokloom wrote; name your data instead")
    return given, {name: sizes[name] for name in sorted(sizes) if name not in written}


def _relative(data: str, path: str) -> str:
    if not storage.is_url(data):
        if not os.path.isdir(data):
            raise UserError(f"{data}: the data folder does not exist")
        if os.path.isabs(path):
            path = os.path.relpath(path, data)
        if not os.path.lexists(f"{data}/{path}"):
            path = path.replace("\\", "/")
    path = posixpath.normpath(path)
    if path.split("/")[0] == ".." or ":/" in path:
        raise UserError(
            f"{path}: a source must lie in the data folder, {data}; change data, or link it in there"
        )
    return path


def _absent(data: str, path: str) -> str:
    if glob.has_magic(path):
        return "no file matches"
    folder, name = posixpath.split(f"{data}/{path}")
    beside = os.listdir(folder) if os.path.isdir(folder) else []
    others = sorted(other for other in beside if not is_hidden(other))
    hint = nearest(name, others) if others else ""
    return "no such file or folder" + (f"; {hint}" if 0 < len(hint) < 300 else "")


def _local(data: str, path: str) -> tuple[Given, Sizes]:
    if located := places.locate(data, path):
        path = os.path.relpath(located, data)
        if storage.is_folder(located):
            return "folder", dict(_members(data, path) if storage.zipped(located) else _walk(data, path))
        if (size := storage.size(located)) is None:
            raise UserError(f"{located}: not a regular file; save the data to a file first")
        return "file", {path: size}
    if (inner := storage.zipped(f"{data}/{path}")) and glob.has_magic(inner.name):
        members = _members(data, os.path.relpath(inner.path, data))
        return "glob", {name: size for name, size in members if matches(name.split("/"), path.split("/"))}
    found = glob.glob(path, root_dir=data, recursive=True) if glob.has_magic(path) else []
    visible = (name for name in found if not _hidden_in(name, path))
    return "glob", dict(item for name in visible for item in _walk(data, name))


def _hidden_in(name: str, path: str) -> bool:
    """A hidden folder that the user named is not hidden."""
    return is_hidden("/".join(set(name.split("/")) - set(path.split("/"))))


def _walk(data: str, path: str, above: tuple[tuple[int, int], ...] = ()) -> Iterator[tuple[str, int]]:
    """Follows links, but not into a folder that it is already in."""
    try:
        status = os.stat(f"{data}/{path}")
    except OSError as error:
        raise UserError(f"{data}/{path}: a broken link ({error.strerror}); fix or remove it") from None
    if stat.S_ISREG(status.st_mode) and is_archive(f"{data}/{path}"):
        yield from _members(data, posixpath.normpath(path))
    elif stat.S_ISREG(status.st_mode):
        yield posixpath.normpath(path), status.st_size
    elif stat.S_ISDIR(status.st_mode) and (identity := (status.st_dev, status.st_ino)) not in above:
        for name in os.listdir(f"{data}/{path}"):
            if not is_hidden(name):
                yield from _walk(data, f"{path}/{name}", (*above, identity))


def is_archive(path: str) -> bool:
    """Whether it is a zip archive that is read, because it has not been unpacked here."""
    return path[-4:].lower() == ".zip" and os.path.isfile(path) and not is_unpacked(path)


def _members(data: str, path: str) -> Iterator[tuple[str, int]]:
    """The files at or below a path in a zip archive."""
    inner = storage.zipped(f"{data}/{path}")
    assert inner
    if member := inner.member:
        yield path, member.file_size
    for name in inner.names or ():
        if not is_hidden(name):
            yield from _members(data, f"{path}/{name}")


def _remote(data: str, path: str) -> tuple[Given, Sizes, Sizes]:
    """Also all files that were listed on the way."""
    if path != "." and (size := storage.size(f"{data}/{path}")) is not None:
        return "file", {path: size}, {}
    pattern = [] if path == "." else path.split("/")
    fixed = list(itertools.takewhile(lambda part: not glob.has_magic(part), pattern))
    below = storage.files_below("/".join([data, *fixed]))
    everything = {"/".join([*fixed, name]): info["size"] for name, info in below.items()}
    sizes = {
        name: size
        for name, size in everything.items()
        if matches(name.split("/"), pattern) and not _hidden_in(name, path)
    }
    return "folder" if sizes and fixed == pattern else "glob", sizes, everything


def matches(parts: list[str], pattern: list[str]) -> bool:
    """As on a disk, where a glob that matches a folder takes all that is in it. fsspec's takes nothing."""
    if not pattern or not parts:
        return not pattern
    if pattern[0] == "**":
        return any(matches(parts[skipped:], pattern[1:]) for skipped in range(len(parts)))
    return fnmatch.fnmatchcase(parts[0], pattern[0]) and matches(parts[1:], pattern[1:])


# How the JSON files of `tokloom vbpe` start. Other tools space or order their keys differently.
_STARTS = {
    "_rejected.jsonl": rb'\{"source":".*","index":\d+,"line":\w+,"reason":"',
    "_duplicates.jsonl": rb'\{"source":".*","index":\d+,"line":\w+,"reason":".*","repeats":',
    "_base.jsonl": rb'\{.*"token_0":\[[\d,]*\],"token_1":\[[\d,]*\],"token_image":\[',
    "_vbpe.jsonl": rb'\{.*"token_0":\[[\d,]*\],"token_1":\[[\d,]*\],"token_image_new":\[',
    "_stats.json": rb'\{\n  "grids": \d+,\n  "codes": \d+,\n  "merges": \[',
}


def written_by_tokloom(
    data: str, names: Collection[str], everything: Collection[str] | None = None
) -> set[str]:
    """Those of these paths in the data folder that some run of tokloom wrote.

    It costs a few failed `open` calls for each folder. In object storage `everything` lists all paths, so
    that only the folders with a manifest or a journal are asked about.
    """
    parents = set(map(posixpath.dirname, names))
    parents = {folder for folder in parents if not storage.zipped(f"{data}/{folder}")}
    entries = {folder for folder in parents if is_entry(f"{data}/{folder}")}
    folders = {above for folder in parents - entries for above in _with_parents(folder)}
    if everything is not None:
        marks = (name for name in everything if posixpath.basename(name) == MANIFEST or STATE in name)
        folders &= {above for name in marks for above in _with_parents(posixpath.dirname(name))}
    written: set[str] = set()
    for folder in folders:
        path = posixpath.join(data, folder).rstrip("/")
        # DVC's intermediate/ has no manifest at its top, and neither has a result that a crash interrupted.
        for kind in {"run", "corpus", stored_kind(path) or "run"}:
            written.update(posixpath.join(folder, name) for name in written_files(path, kind))
    written.update(
        name for name in names if name.endswith(tuple(_STARTS)) and is_loose_output(Path(data, name))
    )
    return {name for name in names if name in written or posixpath.dirname(name) in entries}


def is_loose_output(path: Path) -> bool:
    """Whether a local file with one of their names holds records or figures of `tokloom vbpe`."""
    if not path.is_file():
        return False
    pattern = next(pattern for ending, pattern in _STARTS.items() if path.name.endswith(ending))
    with open(path, "rb") as file:
        start = b"".join(file.readline(2**26) for _ in range(4))
    # With no record to write, a file of records is empty.
    return re.match(pattern, start) is not None if start else path.stem.endswith(("_base", "_vbpe"))


def _with_parents(folder: str) -> list[str]:
    parts = folder.split("/") if folder else []
    return ["/".join(parts[:depth]) for depth in range(len(parts) + 1)]


def split_location(location: str) -> tuple[str, str]:
    """A file, folder or glob as a data folder and a path in it."""
    if is_hub(location := as_hub(location)):
        return os.getcwd(), location
    if storage.exists(location) or not glob.has_magic(location):
        if not storage.exists(location):
            raise UserError(f"{location}: no such file or folder")
        whole = storage.absolute(location)
        folder, _, name = whole.rpartition("/")
        is_folder = storage.size(whole) is None if storage.is_url(whole) else os.path.isdir(whole)
        return (whole, ".") if is_folder else (folder or "/", name)
    fixed = re.split(r"[*?\[]", location)[0]
    folder = fixed[: fixed.rfind("/") + 1]
    return storage.absolute(folder or "."), location[len(folder) :]
