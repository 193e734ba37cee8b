"""Puts finished files in place of tokloom's earlier ones, and touches no other file.

Every output is built in a hidden folder and then published:

    with staging(target) as folder:
        ...  # write the files
        publish(folder, target, kind)

tokloom knows its own files from the manifests in the target. While files are being replaced there are no
manifests, so that no reader sees a mixture. A journal then lists the names, and links to the earlier result
lie in the hidden folder, where `readable` leads readers until the journal is gone. So the removal of the
journal is the one step that switches results, whenever the process or the machine dies.
"""

import hashlib
import itertools
import os
import posixpath
import re
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import get_args

import msgspec
from msgspec import Struct

from tokloom.core.errors import DamagedError, UserError
from tokloom.core.settings import Strategy
from tokloom.files import storage
from tokloom.files.storage import Location
from tokloom.store.manifest import MANIFEST, File, Manifest, read_manifest, to_json

STATE = ".tokloom"  # the hidden folder of an output, for all that is not the result
# The stores inside a store, by its kind. Those of an export are in its manifest.
INNER_STORES = {
    "run": ("sample", "tokenise", "encode", "vbpe", "pack", "export"),
    "sample": ("records", "images"),
}
# The report is no store, since DVC keeps some of its files in Git and some in its cache.
REPORT_FILES = (
    "report.html",
    "metrics.json",
    *(f"plots/{name}.csv" for name in ("lengths", "fill", "merges")),
    *(f"plots/padding/{name}.png" for name in (*get_args(Strategy), "all")),
)
HASHED_ANYWAY = 2**24  # bytes
_RESULTS = ("run", "corpus")  # the kinds of output that `tokloom.load` opens
_EARLIER = f"{STATE}/earlier"
_SHARD = re.compile(r"\d{5,}\.")
_ENTRANCE = f"pack/{MANIFEST}"  # the first file that a reader of a pipeline's result opens
_HEAD = re.compile(rb'\{\n  "format_version": \d+,\n  "kind": "([\w/]+)",\n  "meta": ')


class ExportMeta(Struct, frozen=True):
    """What the manifest of `export/` says."""

    tensors: bool
    formats: list[str]
    inputs: dict[str, str]

    @property
    def stores(self) -> tuple[str, ...]:
        return (*self.formats, *(["tensors"] if self.tensors else []))


_staged: set[str] = set()  # the folders of `staging` that this process is filling


@contextmanager
def staging(target: Location) -> Iterator[str]:
    """An empty folder from which files can be moved into `target`. One writer at a time may have it.

    A new output inside such a folder is built in its place, since it is published with the outer one.
    """
    is_inner = any(f"{target}/".startswith(f"{outer}/") for outer in _staged)
    if is_inner and not storage.exists(f"{target}/{MANIFEST}"):
        storage.make_folder(target)
        try:
            yield str(target)
        except Exception:
            storage.remove_scratch(target)
            raise
        return
    building, was_there = f"{target}/{STATE}/building", storage.exists(target)
    storage.remove_scratch(building)
    # Without locks, a writer that started at the same moment must lose its files, and not mix them in.
    folder = f"{building}/{uuid.uuid4().hex}" if storage.is_url(target) else building
    storage.make_folder(folder)
    _staged.add(folder)
    try:
        yield folder
    finally:
        _staged.discard(folder)
        storage.remove_scratch(folder)
        storage.remove_if_empty(f"{target}/{STATE}")
        if not was_there:
            storage.remove_if_empty(target)


def publish(built: Location, target: Location, kind: str, unlisted: Collection[str] = ()) -> None:
    """Move all files of `built` into `target`, and remove what else an earlier output of this kind has there.

    `unlisted` names files of the earlier output that no manifest lists. If any other file is in the way,
    this raises before it changes anything.
    """
    if str(built) == str(target):
        return
    each, is_local = partial(storage.for_files, target), not storage.is_url(target)
    new, old = set(storage.paths_below(built)), written_files(target, kind) | set(unlisted)
    # A store that has no predecessor moves in one step, in place of its manifest.
    stores = (name for name in INNER_STORES.get(kind, ()) if f"{name}/{MANIFEST}" in new)
    whole = {name for name in stores if is_local and not os.path.lexists(f"{target}/{name}")}
    single = {name for name in new if name.partition("/")[0] not in whole}

    def is_same(name: str) -> bool:
        return name in new and _is_copy(f"{built}/{name}", f"{target}/{name}")

    def move(name: str) -> None:
        name = name if name in single else posixpath.dirname(name)
        storage.move(f"{built}/{name}", f"{target}/{name}")

    refuse_foreign(target, itertools.filterfalse(is_same, _taken(target, single - old)))
    if is_local:
        _refuse_detours(Path(target), single, old)
    refuse_edited(target, kind, is_same)
    journal, earlier = _journal(target, kind), f"{target}/{_EARLIER}"
    flush = storage.flush if is_local else list
    flush(f"{built}/{name}" for name in (*new, *_folders(new - single)))
    if kind in _RESULTS and not storage.exists(journal):
        storage.remove_scratch(earlier)
        each(lambda name: storage.link(f"{target}/{name}", f"{earlier}/{name}"), old)
    storage.write_bytes(journal, to_json(sorted(old | new)))
    folders = [f"{target}/{folder}" for folder in ("", STATE, *_folders(old | single))]
    flush([journal, *folders, *(f"{earlier}/{folder}" for folder in ("", *_folders(old)))])
    # A manifest vouches for all below it, so the outer ones go first and come back last.
    coming = {*filter(_is_manifest, single), *(f"{name}/{MANIFEST}" for name in whole)}
    manifests = sorted(
        coming.union(filter(_is_manifest, old)), key=lambda name: (name != _ENTRANCE, name.count("/"), name)
    )
    for name in manifests:
        storage.remove(f"{target}/{name}")
    each(move, sorted(single - coming))
    each(lambda name: storage.remove(f"{target}/{name}"), sorted(old - new))
    flush(folders)
    for name in filter(coming.__contains__, reversed(manifests)):
        move(name)
    flush(folders)
    storage.remove(journal)
    flush([f"{target}/{STATE}"])
    if kind in _RESULTS:
        storage.remove_scratch(earlier)
    for folder in [STATE, *sorted(_folders(old - new), reverse=True)]:
        storage.remove_if_empty(f"{target}/{folder}")


def publish_loose(built: Path, target: Path, kind: str, earlier: Collection[str]) -> None:
    """For files without a manifest. The user's cache keeps their hashes, so that an edit is noticed."""
    key = hashlib.sha256(os.fsencode((target / kind).resolve())).hexdigest()[:32]
    record, hashes = storage.user_cache() / f"written/{key}.json", dict[str, str]()
    if not storage.exists(_journal(target, kind)):
        with suppress(OSError, ValueError):
            hashes = msgspec.json.decode(record.read_bytes(), type=dict[str, str])
    new = {path.name: storage.sha256(path) for path in built.iterdir()}
    for name in sorted(hashes.keys() & {*earlier, *new}):
        if (target / name).is_file() and storage.sha256(target / name) not in (hashes[name], new.get(name)):
            raise _edited(target / name)
    publish(built, target, kind, earlier)
    with suppress(OSError):
        storage.write_bytes(record, to_json(new))


def readable(folder: str) -> str:
    """Where a result's files are whole: in its folder, unless a run is replacing them or died doing so."""
    is_changing = any(storage.exists(_journal(folder, kind)) for kind in _RESULTS)
    earlier = f"{folder}/{_EARLIER}"
    return earlier if is_changing and storage.exists(f"{earlier}/{MANIFEST}") else folder


def refuse_edited(target: Location, kind: str, is_same: Callable[[str], bool] = lambda name: False) -> None:
    """Raise if a file of the earlier output is not as tokloom wrote it, unless `is_same` as the new one."""
    if stored_kind(str(target)) != kind or storage.exists(_journal(target, kind)):
        return
    written = storage.modified(f"{target}/{MANIFEST}")
    files = _store_files(str(target), kind)
    edited = storage.for_files(
        target, lambda name: _is_edited(f"{target}/{name}", files[name], written), files
    )
    for name in itertools.filterfalse(is_same, itertools.compress(files, edited)):
        raise _edited(f"{target}/{name}")


def _edited(path: Location) -> UserError:
    return UserError(
        f"{path}: changed since tokloom wrote it, and this run would replace it; move it elsewhere, "
        "delete it if it is only damaged, or choose another output"
    )


def _is_edited(path: str, file: File | None, written: int) -> bool:
    """Shards and large files are hashed only if they are younger than their manifest."""
    if (size := storage.size(path)) is None:
        return False
    if file is None:
        return _is_manifest(path) and _read(posixpath.dirname(path)) is None
    is_bulk = size > HASHED_ANYWAY or _SHARD.match(posixpath.basename(path))
    if size == file.size and is_bulk and storage.modified(path) <= written:
        return False
    return size != file.size or not file.matches(path)


def written_files(folder: Location, kind: str) -> set[str]:
    """The paths in a folder that belong to an output of this kind, finished or not."""
    names = set(_store_files(str(folder), kind))
    if kind == "run" and _ENTRANCE in names:
        names.update(REPORT_FILES)
    with suppress(FileNotFoundError, NotADirectoryError, msgspec.DecodeError):
        names |= msgspec.json.decode(storage.read_bytes(_journal(folder, kind)), type=set[str])
    return {name for name in names if not name.startswith("/") and ".." not in name.split("/")}


def refuse_foreign(target: Location, names: Iterable[str]) -> None:
    """Raise if any of these paths, which are not the earlier output's, is taken."""
    if not (taken := _taken(target, names)):
        return
    path, more = f"{target}/{taken[0]}", f" (nor {len(taken) - 1:,} more)" if taken[1:] else ""
    if _is_manifest(taken[0]) and (kind := stored_kind(posixpath.dirname(path))):
        raise UserError(f"{posixpath.dirname(path)}: holds another result ({kind}); choose another output")
    raise UserError(f"{path}: tokloom did not write this{more}; move it, or choose another output")


def _taken(target: Location, names: Iterable[str]) -> list[str]:
    paths = {name: f"{target}/{name}" for name in sorted(names)}
    return list(itertools.compress(paths, storage.for_files(target, storage.exists, paths.values())))


def stored_kind(folder: str) -> str | None:
    """The kind of the store in a folder, judged by the first bytes: another tool's manifest can be huge."""
    try:
        with storage.open_file(f"{folder}/{MANIFEST}") as file:
            head = _HEAD.match(file.read(200))
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError, PermissionError):
        return None
    return head[1].decode() if head else None


def _store_files(folder: str, kind: str) -> dict[str, File | None]:
    """Each file's entry in its manifest. A manifest has none."""
    files, inner = dict[str, File | None](), INNER_STORES.get(kind, ())
    if stored_kind(folder) == kind:
        files[MANIFEST] = None
        if manifest := _read(folder):
            files |= manifest.all_files()
            files |= msgspec.convert(manifest.meta.get("report", {}), dict[str, File])
            inner = msgspec.convert(manifest.meta, ExportMeta).stores if kind == "export" else inner
            files |= {f"{name}/{MANIFEST}": None for name in inner}
    for name in inner:
        inside = _store_files(f"{folder}/{name}", name if kind == "run" else f"{kind}/{name}")
        files |= {f"{name}/{path}": file for path, file in inside.items()}
    return files


def _read(folder: str) -> Manifest | None:
    """None if it is damaged, since its list is then not to be trusted."""
    try:
        return read_manifest(folder)
    except DamagedError:
        return None


def _journal(folder: Location, kind: str) -> str:
    return f"{folder}/{STATE}/writing-{kind.replace('/', '-')}.json"


def _is_manifest(name: str) -> bool:
    return posixpath.basename(name) == MANIFEST


def _is_copy(new: str, path: str) -> bool:
    """Whether the file holds these bytes already, so that replacing it loses nothing."""
    same_size = storage.size(path) == storage.size(new) and not os.path.islink(path)
    return same_size and storage.sha256(path) == storage.sha256(new)


def _folders(names: Iterable[str]) -> set[str]:
    parents = set(map(posixpath.dirname, names))
    return {str(folder) for parent in parents for folder in Path(parent, "_").parents[:-1]}


def _refuse_detours(target: Path, new: set[str], old: set[str]) -> None:
    """A link or a file where a folder belongs, or a folder where a file does, is the user's doing."""
    links = [folder for folder in _folders(new | old) if os.path.islink(f"{target}/{folder}")]
    plain_files = [folder for folder in _folders(new) if os.path.isfile(f"{target}/{folder}")]
    folders = [name for name in new & old if os.path.isdir(f"{target}/{name}")]
    refuse_foreign(target, {*links, *plain_files, *folders})
