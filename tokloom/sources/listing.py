"""The files that a path, a folder or a glob stands for."""

import glob
import os
import posixpath
import stat
from collections.abc import Iterator
from typing import Literal

from tokloom.core import files, places
from tokloom.core.errors import UserError, nearest
from tokloom.sources.layout import is_hidden

Sizes = dict[str, int]  # by path in the data folder, sorted
Given = Literal["file", "folder", "glob"]


def listing(data: str, path: str) -> tuple[Given, Sizes]:
    path = _relative(data, path)
    given, found = (_remote if files.is_url(data) else _local)(data, path)
    if given == "glob" and not found:
        raise UserError(f"{_shown(data, path)}: {_absent(data, path)}")
    if not found:
        raise UserError(f"{_shown(data, path)}: the folder is empty")
    return given, dict(sorted(found.items()))


def _shown(data: str, path: str) -> str:
    return data if path == "." else f"{data}/{path}"


def _relative(data: str, path: str) -> str:
    if not files.is_url(data):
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
    others = (
        sorted(other for other in os.listdir(folder) if not is_hidden(other)) if os.path.isdir(folder) else []
    )
    hint = nearest(name, others) if others else ""
    return "no such file or folder" + (f"; {hint}" if 0 < len(hint) < 300 else "")


def _local(data: str, path: str) -> tuple[Given, Sizes]:
    if located := places.locate(data, path):
        path = os.path.relpath(located, data)
        if os.path.isdir(located):
            return "folder", dict(_walk(data, path, ()))
        if not os.path.isfile(located):
            raise UserError(f"{located}: not a regular file; save the data to a file first")
        return "file", {path: os.path.getsize(located)}
    matches = glob.glob(path, root_dir=data, recursive=True) if glob.has_magic(path) else []
    return "glob", dict(
        item for name in matches if not _hidden_in(name, path) for item in _walk(data, name, ())
    )


def _hidden_in(name: str, path: str) -> bool:
    """A hidden folder that the user named is not hidden."""
    return is_hidden("/".join(set(name.split("/")) - set(path.split("/"))))


def _walk(data: str, path: str, above: tuple[tuple[int, int], ...]) -> Iterator[tuple[str, int]]:
    """Follows links, but not into a folder that it is already in."""
    try:
        status = os.stat(f"{data}/{path}")
    except OSError as error:
        raise UserError(f"{data}/{path}: a broken link ({error.strerror}); mend or remove it") from None
    if stat.S_ISREG(status.st_mode):
        yield posixpath.normpath(path), status.st_size
    elif stat.S_ISDIR(status.st_mode) and (identity := (status.st_dev, status.st_ino)) not in above:
        for name in os.listdir(f"{data}/{path}"):
            if not is_hidden(name):
                yield from _walk(data, f"{path}/{name}", (*above, identity))


def _remote(data: str, path: str) -> tuple[Given, Sizes]:
    system, root = files.filesystem(data)
    root = root.rstrip("/")
    target = root if path == "." else f"{root}/{path}"
    given: Given = "glob" if glob.has_magic(path) else "file" if system.isfile(target) else "folder"
    if given == "file":
        return given, {path: system.size(target)}
    found = system.glob(target, detail=True) if given == "glob" else system.find(target, detail=True)
    sizes = {name[len(root) + 1 :]: item["size"] for name, item in found.items() if item["type"] == "file"}
    return given if sizes else "glob", {
        name: size for name, size in sizes.items() if not _hidden_in(name, path)
    }
