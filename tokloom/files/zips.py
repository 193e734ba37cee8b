"""A zip archive as a folder: `photos.zip/cats/1.jpg` is one of its members. Nothing is unpacked."""

import os
import posixpath
import re
import zipfile
from contextlib import suppress
from functools import lru_cache
from typing import Any, BinaryIO, NamedTuple, cast

from tokloom.core.encodings import composed
from tokloom.core.errors import UserError
from tokloom.files.streams import LFS_FIX, LFS_POINTER, Unreadable, check_expansion, undamaged

_UTF8, _ENCRYPTED = 0x800, 0x1  # flags of a member


class Archive(NamedTuple):
    file: zipfile.ZipFile
    members: dict[str, zipfile.ZipInfo]
    folders: dict[str, dict[str, None]]  # the names in each


class Inside(NamedTuple):
    """A path in an archive, at which there may be nothing."""

    path: str  # of the archive
    name: str  # empty for the archive itself

    @property
    def archive(self) -> Archive:
        status = os.stat(self.path)
        return _archive(self.path, (os.getpid(), status.st_size, status.st_mtime_ns, status.st_ctime_ns))

    @property
    def member(self) -> zipfile.ZipInfo | None:
        return self.archive.members.get(composed(self.name))

    @property
    def names(self) -> list[str] | None:
        """None unless it is a folder."""
        return None if (names := self.archive.folders.get(composed(self.name))) is None else list(names)

    def open(self) -> BinaryIO:
        if (member := self.member) is None:
            raise FileNotFoundError(2, "No such file in the archive", f"{self.path}/{self.name}")
        if member.flag_bits & _ENCRYPTED:
            raise Unreadable("it has a password; unpack the archive first")
        check_expansion(member.file_size, lambda: member.compress_size)
        try:
            with undamaged():
                file: Any = self.archive.file.open(member)
        except NotImplementedError as error:
            raise Unreadable(f"{error}; unpack the archive first") from None
        file.read = undamaged()(file.read)
        return cast(BinaryIO, file)


def inside(path: str) -> Inside | None:
    """None unless the path is an archive, or leads through one."""
    for match in re.finditer(r"(?i)\.zip(?=/|$)", path):
        if os.path.isfile(path[: match.end()]):
            return Inside(path[: match.end()], posixpath.normpath(path[match.end() :] or "/").strip("/"))
    return None


def is_unpacked(path: str) -> bool:
    """Whether an archive's files lie beside it too, or in a folder of its name."""
    names = [name for name in Inside(path, "").archive.members if "/." not in f"/{name}"]
    tried = names[:: len(names) // 10 + 1]
    folders = (path[: -len(".zip")], os.path.dirname(path))
    return any(all(os.path.isfile(f"{folder}/{name}") for name in tried) for folder in folders)


@lru_cache(maxsize=16)
def _archive(path: str, _identity: tuple[int, ...]) -> Archive:
    """A forked process would share the position in the file, so each process opens it."""
    try:
        with undamaged(ValueError, NotImplementedError):
            archive = Archive(zipfile.ZipFile(path), {}, {"": {}})
    except Unreadable as error:
        with open(path, "rb") as file:
            raise UserError(
                f"{os.path.normpath(path)}: {LFS_FIX if file.read(64).startswith(LFS_POINTER) else error}"
            ) from None
    for member in archive.file.infolist():
        name = member.filename
        with suppress(UnicodeError):  # macOS writes UTF-8 without saying so
            name = name if member.flag_bits & _UTF8 else name.encode("cp437").decode()
        if name.endswith(("/", "\\")):
            continue
        name = composed(posixpath.normpath("/" + name.replace("\\", "/")).lstrip("/"))
        archive.members[name] = member
        while name:
            name, last = posixpath.split(name)
            archive.folders.setdefault(name, {})[last] = None
    return archive
