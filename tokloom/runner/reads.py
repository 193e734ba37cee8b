"""Notes which files the user's code opens, lists or asks about, so that its results can be checked later.

Python reports each `open`, whichever library calls it. Code in C reports nothing, but libraries mostly look
whether a file exists before they hand it over, and that is seen too.
"""

import os
import stat
import sys
import sysconfig
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, lru_cache, wraps
from pathlib import Path
from typing import Any

from xxhash import xxh3_128

from tokloom.files import storage
from tokloom.runner.fingerprints import PACKAGE

# How a path was used: a file's bytes, a folder's names, or only by its size and times.
CONTENT, NAMES, STAMP = "content", "names", "stamp"
HASHED = 256 * 2**20  # bytes; a larger file is known by its size and times
_OURS = (f"{PACKAGE}/", f"{sysconfig.get_path('stdlib')}/", "/proc/", "/sys/")
_EVENTS = {"open": CONTENT, "sqlite3.connect": CONTENT, "os.listdir": NAMES, "os.scandir": NAMES}

Reads = dict[str, str]  # a fingerprint by HOW:PATH, where a path below the project's folder is relative


def is_library(path: str) -> bool:
    """Whether a package manager has installed it."""
    return "/site-packages/" in path or "/dist-packages/" in path


def is_users(path: str) -> bool:
    is_device = path.startswith("/dev/") and not path.startswith("/dev/shm/")
    return not (is_library(path) or is_device or path.startswith(_OURS))


def fingerprint(root: str, read: str) -> str:
    """Of a key of Reads, as things are now."""
    how, _, name = read.partition(":")
    try:
        status = os.stat(path := os.path.join(root, name))
        if stat.S_ISDIR(status.st_mode):
            names = sorted(set(os.listdir(path)) - {"__pycache__"}) if how == NAMES else []
            return xxh3_128(ascii(names).encode()).hexdigest()
        stamp = f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
        if how != CONTENT or not stat.S_ISREG(status.st_mode) or status.st_size > HASHED:
            return stamp
        # Two quick edits can share a time, so only a file that is slow to hash is remembered by that.
        return (_digest if status.st_size > 2**20 else _digest.__wrapped__)(path, stamp)
    except (OSError, ValueError):
        return "absent"


@lru_cache(maxsize=256)
def _digest(path: str, _stamp: str) -> str:
    digest = xxh3_128()
    with open(path, "rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()


def read_key(root: str, how: str, path: str) -> str:
    return f"{how}:{os.path.join(root, path).removeprefix(f'{root}/')}"


def files_of(root: str, reads: Iterable[str]) -> Iterator[Path]:
    """The user's files among keys of Reads."""
    paths = (os.path.join(root, read.partition(":")[2]) for read in reads)
    return (Path(path) for path in paths if is_users(path) and os.path.isfile(path))


class Recorder:
    def __init__(self, root: str) -> None:
        self.root, self.reads = root, Reads()
        self._written, self._apart = set[str](), set[str]()
        self._deaf: set[int | None] = set()  # the threads that are not running the user's code

    def note(self, how: str, given: Any, *, writes: bool = False) -> None:
        """A file that the code has written itself is none of its inputs."""
        if not isinstance(given, str | bytes | os.PathLike) or threading.get_ident() in self._deaf:
            return
        path = os.path.abspath(os.fsdecode(given))
        if writes:
            self._written.add(path)
        is_searched = how == NAMES and path in map(os.path.abspath, sys.path)  # for modules
        if (
            is_searched
            or path in self._written
            or path in self._apart
            or not (how == STAMP or is_users(path))
        ):
            return
        if (read := read_key(self.root, how, path)) not in self.reads and read.isprintable():
            with self._deafened():
                self.reads[read] = fingerprint(self.root, read)

    def note_apart(self, paths: Iterable[str]) -> Reads:
        """The stamps of files that matter to one call alone. Until the next, they stay out of `reads`."""
        self._apart = set(map(os.path.abspath, paths))
        with self._deafened():
            keys = (read_key(self.root, STAMP, _outermost(path)) for path in self._apart)
            return {read: fingerprint(self.root, read) for read in keys if read.isprintable()}

    @contextmanager
    def _deafened(self) -> Iterator[None]:
        self._deaf.add(threading.get_ident())
        try:
            yield
        finally:
            self._deaf.remove(threading.get_ident())

    @contextmanager
    def recording(self) -> Iterator[None]:
        _listen()
        self._deaf = {thread.ident for thread in threading.enumerate()} - {threading.get_ident()}
        own, os.stat = os.stat, _noted(os.stat)
        _recorders.append(self)
        try:
            yield
        finally:
            _recorders.pop()
            os.stat = own
            for path in self._written:
                self.reads.pop(read_key(self.root, CONTENT, path), None)


_recorders: list[Recorder] = []


def _outermost(path: str) -> str:
    return inner.path if (inner := storage.zipped(path)) else path


@cache
def _listen() -> None:
    """A hook cannot be removed again."""
    sys.addaudithook(_hear)


def _hear(event: str, arguments: tuple[Any, ...]) -> None:
    if _recorders and event in _EVENTS:
        with suppress(ValueError):  # without a caller in Python
            if sys._getframe(1).f_code.co_filename.startswith("<frozen importlib"):
                return  # modules are noted by their source, and not by their bytecode
        writes = event == "open" and bool(arguments[2] & (os.O_WRONLY | os.O_CREAT))
        _recorders[-1].note(_EVENTS[event], arguments[0], writes=writes)


def _noted(stat_of: Callable[..., os.stat_result]) -> Callable[..., os.stat_result]:
    @wraps(stat_of)
    def noted(path: Any, *arguments: Any, **options: Any) -> os.stat_result:
        if _recorders:
            _recorders[-1].note(CONTENT, path)
        return stat_of(path, *arguments, **options)

    return noted
