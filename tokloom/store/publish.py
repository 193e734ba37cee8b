"""Puts finished files in place of tokloom's earlier ones, and touches no other file.

Every output is built in a hidden folder and then published:

    with staging(target) as folder:
        ...  # write the files
        publish(folder, target, kind)

tokloom knows its own files from the manifests in the target. While files are being replaced there are no
manifests, so that no reader sees a mixture; a journal then lists the names, in case the process dies.
"""

import os
import posixpath
import re
import tempfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import get_args

import msgspec
from msgspec import Struct

from tokloom.core.errors import DamagedError, UserError
from tokloom.core.settings import Strategy
from tokloom.files import storage
from tokloom.files.storage import Location
from tokloom.store.manifest import MANIFEST, read_manifest, to_json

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


@contextmanager
def staging(target: Location) -> Iterator[Path]:
    """An empty folder from which files can be renamed into `target`. One writer at a time may have it."""
    if storage.is_url(target):
        with tempfile.TemporaryDirectory() as scratch:
            yield Path(scratch)
        return
    folder, was_there = Path(target, STATE, "building"), os.path.lexists(target)
    storage.remove_scratch(folder)
    folder.mkdir(parents=True)
    try:
        yield folder
    finally:
        storage.remove_scratch(folder)
        storage.remove_if_empty(folder.parent)
        if not was_there:
            storage.remove_if_empty(target)


def publish(built: Path, target: Location, kind: str, unlisted: Collection[str] = ()) -> None:
    """Move all files of `built` into `target`, and remove what else an earlier output of this kind has there.

    `unlisted` names files of the earlier output that no manifest lists. If any other file is in the way,
    this raises before it changes anything.
    """
    new = {
        os.path.relpath(f"{folder}/{name}", built) for folder, _, names in os.walk(built) for name in names
    }
    old = written_files(target, kind) | set(unlisted)
    refuse_foreign(target, [name for name in new - old if not _is_copy(built / name, f"{target}/{name}")])
    if not storage.is_url(target):
        _refuse_detours(Path(target), new, old)

    journal = _journal(target, kind)
    storage.write_bytes(journal, to_json(sorted(old | new)))
    # A manifest vouches for all below it, so the outer ones go first and come back last.
    manifests = sorted(
        filter(_is_manifest, old | new), key=lambda name: (name != _ENTRANCE, name.count("/"), name)
    )
    for name in [*manifests, *sorted(old - new)]:
        storage.remove(f"{target}/{name}")
    for name in [*sorted(new.difference(manifests)), *reversed(manifests)]:
        if name in new:
            storage.move(built / name, f"{target}/{name}")
    storage.remove(journal)
    for folder in [STATE, *sorted(_folders(old - new), reverse=True)]:
        storage.remove_if_empty(f"{target}/{folder}")


def written_files(folder: Location, kind: str) -> set[str]:
    """The paths in a folder that belong to an output of this kind, finished or not."""
    names = _store_files(str(folder), kind)
    if kind == "run" and _ENTRANCE in names:
        names.update(REPORT_FILES)
    with suppress(FileNotFoundError, NotADirectoryError, msgspec.DecodeError):
        names |= msgspec.json.decode(storage.read_bytes(_journal(folder, kind)), type=set[str])
    return {name for name in names if not name.startswith("/") and ".." not in name.split("/")}


def refuse_foreign(target: Location, names: Iterable[str]) -> None:
    """Raise if any of these paths, which are not the earlier output's, is taken."""
    taken = [name for name in sorted(names) if storage.exists(f"{target}/{name}")]
    if not taken:
        return
    path, more = f"{target}/{taken[0]}", f" (nor {len(taken) - 1:,} more)" if taken[1:] else ""
    if _is_manifest(taken[0]) and (kind := stored_kind(posixpath.dirname(path))):
        raise UserError(f"{posixpath.dirname(path)}: holds another result ({kind}); choose another output")
    raise UserError(f"{path}: tokloom did not write this{more}; move it, or choose another output")


def stored_kind(folder: str) -> str | None:
    """The kind of the store in a folder, judged by the first bytes: another tool's manifest can be huge."""
    try:
        with storage.open_file(f"{folder}/{MANIFEST}") as file:
            head = _HEAD.match(file.read(200))
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError, PermissionError):
        return None
    return head[1].decode() if head else None


def _store_files(folder: str, kind: str) -> set[str]:
    names, inner = set[str](), INNER_STORES.get(kind, ())
    if stored_kind(folder) == kind:
        names.add(MANIFEST)
        with suppress(DamagedError):  # then its list is not to be trusted
            manifest = read_manifest(folder)
            names.update(manifest.all_files())
            inner = msgspec.convert(manifest.meta, ExportMeta).stores if kind == "export" else inner
            names.update(f"{name}/{MANIFEST}" for name in inner)
    for name in inner:
        paths = _store_files(f"{folder}/{name}", name if kind == "run" else f"{kind}/{name}")
        names.update(f"{name}/{path}" for path in paths)
    return names


def _journal(folder: Location, kind: str) -> str:
    return f"{folder}/{STATE}/writing-{kind.replace('/', '-')}.json"


def _is_manifest(name: str) -> bool:
    return posixpath.basename(name) == MANIFEST


def _is_copy(new: Path, path: str) -> bool:
    """Whether the file holds these bytes already, so that replacing it loses nothing."""
    same_size = storage.size(path) == new.stat().st_size and not os.path.islink(path)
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
