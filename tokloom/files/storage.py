"""Reads, writes and locks files on this machine or, where a path is a URL, in storage that fsspec reaches.

A local path that leads through a zip archive can be read as if the archive were a folder.
"""

import ctypes
import errno
import fcntl
import hashlib
import os
import posixpath
import shutil
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, TypeVar, cast

from tokloom.core.errors import TokloomError, UserError, first_line, missing_extra

if TYPE_CHECKING:
    from tokloom.files.zips import Inside

Location = str | Path

T = TypeVar("T")
R = TypeVar("R")

AT_ONCE = 16  # requests to a storage; a file system joins the commits of as many flushes
READ_AHEAD = 2**21  # s3fs would fetch 50 MB for each small read


def is_url(path: Location) -> bool:
    return "://" in str(path)


def is_local(name: str) -> bool:
    """Whether a tokenizer's or model's name is meant as a path, even a mistyped one."""
    return Path(name).expanduser().exists() or name.startswith(("/", ".", "~", "models/"))


def absolute(path: Location) -> str:
    """A form that means the same in a worker with another working directory."""
    return str(path).rstrip("/") if is_url(path) else os.path.abspath(os.path.expanduser(path))


def data_and_source(path: Location) -> tuple[str, str]:
    """A file or folder as `data` and `source`."""
    if size(path) is None:
        return str(path), "auto"
    folder, name = posixpath.split(path)
    # COCO keeps its photos beside the folder of annotations, not in it.
    if posixpath.basename(folder).lower() == "annotations":
        folder, above = posixpath.split(folder)
        name = f"{above}/{name}"
    return folder or ".", name


def user_cache() -> Path:
    """The folder for small things that outlive a project: resolved tokenizers and the demo."""
    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("TOKLOOM_CACHE") or root / "tokloom")


def filesystem(url: Location) -> tuple[Any, str]:
    """The fsspec file system of a URL, and the path in it."""
    try:
        from fsspec.core import url_to_fs

        # Other processes write there too, so a remembered listing would go stale.
        system, path = url_to_fs(str(url), use_listings_cache=False)
    except ImportError as error:
        if str(url).startswith("s3"):
            raise missing_extra("s3fs", "s3") from error
        raise UserError(f"{url}: {error}") from error
    except ValueError as error:
        raise UserError(f"{url}: {error}; give a path, or a URL such as s3://bucket/folder") from error
    return system, path


@contextmanager
def remote(url: Location, *, writing: bool = False) -> Iterator[tuple[Any, str]]:
    """As `filesystem`, with each storage library's own failures in the block made into one message."""
    try:
        system, path = filesystem(url)
        # An object store has no folders to make, and would make a mistyped bucket instead.
        if writing and not hasattr(system, "split_path"):
            system.makedirs(path.rpartition("/")[0], exist_ok=True)
        yield system, path
    except (TokloomError, MemoryError):
        raise
    except Exception as error:
        if isinstance(error, FileNotFoundError) and not writing:
            raise
        raise UserError(
            f"{url}: {first_line(error)}; check the bucket's name, the credentials and the endpoint"
        ) from error


def zipped(path: Location) -> "Inside | None":
    """Where it lies in a zip archive, if it is one or leads through one."""
    if ".zip" not in str(path).lower() or is_url(path):
        return None
    from tokloom.files.zips import inside

    return inside(str(path))


def is_folder(path: str) -> bool:
    """Of this machine. A zip archive is one."""
    return inner.names is not None if (inner := zipped(path)) else os.path.isdir(path)


def open_file(path: Location) -> BinaryIO:
    """A seekable reader of the file's own bytes."""
    if not is_url(path):
        return inner.open() if (inner := zipped(path)) and inner.name else open(path, "rb")
    with remote(path) as (system, name):
        return cast(BinaryIO, system.open(name, "rb", block_size=READ_AHEAD))


def read_bytes(path: Location) -> bytes:
    if not is_url(path):
        with open_file(path) as file:
            return file.read()
    with remote(path) as (system, inner):
        return cast(bytes, system.cat_file(inner))


def exists(path: Location) -> bool:
    if not is_url(path):
        member = zipped(path)
        return (
            bool(member.member or member.names is not None)
            if member and member.name
            else os.path.lexists(path)
        )
    with remote(path) as (system, inner):
        return bool(system.exists(inner))


def size(path: Location) -> int | None:
    """A file's size; None if there is nothing, or a folder."""
    if (zip_path := zipped(path)) and zip_path.name:
        return member.file_size if (member := zip_path.member) else None
    if not is_url(path):
        return os.path.getsize(path) if os.path.isfile(path) else None
    with remote(path) as (system, inner):
        return int(system.size(inner)) if system.isfile(inner) else None


def revision(path: Location) -> object:
    """Something that changes whenever the file does; None if there is no such file."""
    with suppress(FileNotFoundError, NotADirectoryError):
        if not is_url(path):
            status = os.stat(member.path if (member := zipped(path)) else path)
            return status.st_ino, status.st_size, status.st_mtime_ns
        with remote(path) as (system, inner):
            return system.ukey(inner)
    return None


def write_bytes(path: Location, *blocks: bytes | memoryview, lasting: bool = False) -> None:
    """Write a file so that a reader sees all of it or none. A `lasting` one is going to be flushed."""
    if is_url(path):
        with remote(path, writing=True) as (system, inner):
            system.pipe_file(inner, b"".join(blocks))
        return
    if not os.path.isdir(folder := os.path.dirname(path) or "."):
        os.makedirs(folder, exist_ok=True)
    partial = f"{folder}/.{uuid.uuid4().hex}.partial"
    try:
        with open(partial, "wb") as file:
            file.writelines(blocks)
            if lasting:
                start_flush(file)
        os.replace(partial, path)
    except BaseException as error:
        Path(partial).unlink(missing_ok=True)
        if isinstance(error, OSError):
            error.filename = str(path)
        raise


@contextmanager
def create(path: Location) -> Iterator[BinaryIO]:
    """A writer of a new file, which no reader is to open before it is closed."""
    if is_url(path):
        with remote(path, writing=True) as (system, inner), system.open(inner, "wb") as file:
            yield file
        return
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path, "wb") as file:
        yield file
        start_flush(file)


def move(source: Location, target: Location) -> None:
    """Move a file, or on this machine a folder, to its final path. It replaces a file that is there."""
    if is_url(source) or is_url(target):
        copy(source, target)
        remove(source)
    else:
        os.makedirs(os.path.dirname(target) or ".", exist_ok=True)
        os.replace(source, target)


def copy(source: Location, target: Location) -> None:
    """Inside one storage, the bytes do not pass through this machine."""
    if not (is_url(source) or is_url(target)):
        shutil.copyfile(source, target)
    elif not is_url(target):
        with remote(source) as (system, inner):
            system.get_file(inner, str(target))
    else:
        with remote(target, writing=True) as (system, inner):
            if not is_url(source):
                system.put_file(str(source), inner)
            elif (origin := filesystem(source))[0].protocol == system.protocol:
                system.cp_file(origin[1], inner)
            else:
                with open_file(source) as old, create(target) as new:
                    shutil.copyfileobj(old, new)


def link_or_copy(cached: str, target: str) -> None:
    """Give a result a file of the work cache, as a hard link unless another result has one.

    The link is read-only. A forced edit reaches only the cache, which checks each file before its use.
    """
    if not is_url(target):
        remove(target)  # which a lost worker may have left
        with suppress(OSError):
            if not is_url(cached) and os.stat(cached).st_nlink == 1:
                os.link(cached, target)
                if (status := os.stat(target)).st_nlink == 2:
                    os.chmod(target, status.st_mode & ~0o222)
                    return
                os.unlink(target)  # another run was as quick
    copy(cached, target)


def link(source: Location, target: Location) -> None:
    """Give a file, if it is there, a second name. Where the storage has no hard links, that is a copy."""
    if size(source) is None:
        return
    if not is_url(source):
        os.makedirs(os.path.dirname(target), exist_ok=True)
        with suppress(OSError):
            os.link(source, target)
            return
    copy(source, target)


def at_once(function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """`map` on threads, for calls that wait for a storage."""
    step = -(-len(items) // AT_ONCE) or 1
    with ThreadPoolExecutor(AT_ONCE) as pool:
        shares = (items[start : start + step] for start in range(0, len(items), step))
        return [
            done for share in pool.map(lambda share: list(map(function, share)), shares) for done in share
        ]


def for_files(folder: Location, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """`map`, for calls about files in a folder. In object storage several run at once."""
    return at_once(function, list(items)) if is_url(folder) else list(map(function, items))


def start_flush(file: BinaryIO) -> None:
    """Have Linux write a file out while the work goes on, so that `flush` finds little to wait for."""
    file.flush()
    if start := _sync_file_range():
        start(file.fileno(), ctypes.c_int64(0), ctypes.c_int64(0), 2)  # all of it; SYNC_FILE_RANGE_WRITE


@cache
def _sync_file_range() -> Any:
    return getattr(ctypes.CDLL(None), "sync_file_range", None)


def flush(paths: Iterable[Location]) -> None:
    """Wait until these local files, and the names in these folders, are on the disk."""
    at_once(_flush, list(paths))


def _flush(path: Location) -> None:
    try:
        handle = os.open(path, os.O_RDONLY)
    except FileNotFoundError:
        return
    try:
        os.fsync(handle)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some file systems cannot flush a folder
            raise
    finally:
        os.close(handle)


def modified(path: Location) -> int:
    """A local file's time in nanoseconds; 0 in object storage."""
    return 0 if is_url(path) else os.stat(path).st_mtime_ns


def remove(path: Location) -> None:
    """Remove a file, if it is there; never a folder."""
    with suppress(FileNotFoundError, NotADirectoryError):
        if is_url(path):
            with remote(path) as (system, inner):
                system.rm_file(inner)
        elif os.path.islink(path) or not os.path.isdir(path):
            os.unlink(path)


def make_folder(folder: Location) -> None:
    """Object storage has none."""
    if not is_url(folder):
        os.makedirs(folder, exist_ok=True)


def remove_if_empty(folder: Location) -> None:
    with suppress(OSError):
        os.rmdir(folder)


def remove_scratch(folder: Location) -> None:
    """Remove a folder with all that it holds. Only for one that tokloom made for its own temporary files."""
    with suppress(FileNotFoundError):
        if is_url(folder):
            with remote(folder) as (system, inner):
                system.rm(inner, recursive=True)
        else:
            shutil.rmtree(folder)


def names_in(folder: Location) -> list[str]:
    """The names of the files and folders directly in it."""
    if not is_url(folder):
        return member.names or [] if (member := zipped(folder)) else os.listdir(folder)
    with remote(folder) as (system, inner):
        return [path.rstrip("/").rpartition("/")[2] for path in system.ls(inner, detail=False)]


def files_below(url: Location) -> dict[str, dict[str, Any]]:
    """What the storage says of each file below a URL, at any depth, by its path from there."""
    with remote(url) as (system, root):
        listed = system.find(root, detail=True)
    prefix = f"{root.rstrip('/')}/"
    return {
        path.removeprefix(prefix): info
        for path, info in listed.items()
        if path.startswith(prefix) and info["type"] == "file" and not path.endswith("/")
    }


def paths_below(folder: Location) -> list[str]:
    """Each file at any depth, by its path from there."""
    if is_url(folder):
        return list(files_below(folder))
    lead = len(f"{folder}/")
    return [f"{above}/{name}"[lead:] for above, _, names in os.walk(folder) for name in names]


def sha256(path: Location) -> str:
    return digest(path, "sha256")


def digest(path: Location, algorithm: Any) -> str:
    """`algorithm` is as for `hashlib.file_digest`."""
    with open_file(path) as file:
        return str(hashlib.file_digest(cast(Any, file), algorithm).hexdigest())


def tree_digest(path: Path) -> str:
    """One digest of a file, or of the names and bytes of a folder's visible files."""
    if path.is_file():
        return sha256(path)
    files = (f"{folder}/{name}" for folder, _, names in os.walk(path) for name in names)
    names = sorted(file.removeprefix(f"{path}/") for file in files if os.path.isfile(file))
    visible = [name for name in names if "/." not in f"/{name}" and "__pycache__" not in name]
    return hashlib.sha256(repr([(name, sha256(f"{path}/{name}")) for name in visible]).encode()).hexdigest()


_held: set[int] = set()


def _forget_locks() -> None:
    """A forked worker must not keep its parent's locks alive."""
    while _held:
        os.close(_held.pop())


os.register_at_fork(after_in_child=_forget_locks)


@contextmanager
def locked(folder: Location, *, shared: bool = False, wait: float = 0.0) -> Iterator[bool]:
    """Lock a folder until the block or the process ends. Yields false if another process has it.

    Object stores and some network file systems have no locks; there it always yields true.
    """
    if is_url(folder):
        yield True
        return
    os.makedirs(folder, exist_ok=True)
    handle = os.open(folder, os.O_RDONLY)
    _held.add(handle)
    try:
        deadline = time.monotonic() + wait
        while not (acquired := _try_lock(handle, shared)) and time.monotonic() < deadline:
            time.sleep(0.05)
        yield acquired
    finally:
        _held.discard(handle)
        os.close(handle)


def _try_lock(handle: int, shared: bool) -> bool:
    """The folder itself is locked, so that no lock file is left in a result."""
    from filelock import lock_descriptor

    try:
        if not shared:
            return lock_descriptor(handle, blocking=False)
        # filelock's only shared locks need files of their own, and would not exclude the lock above.
        fcntl.flock(handle, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True
