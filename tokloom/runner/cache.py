"""The work cache: one folder for each finished shard, named by its key.

Each folder holds a receipt that lists its files. Only what a receipt lists is ever removed. Shard boundaries
are chosen by content, so that an insertion moves only the boundaries beside it.
"""

import hashlib
import math
import os
import re
import uuid
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec
from xxhash import xxh3_64_intdigest, xxh3_128

from tokloom.files import storage
from tokloom.runner.reads import Reads, fingerprint
from tokloom.store.manifest import File, Shard
from tokloom.store.store import read_file
from tokloom.store.writer import Content, described, file_blocks

RECEIPT = "shard.json"
_QUICK = "xxh3:"  # in a receipt, before a checksum that is no SHA-256
_KEY = re.compile(r"[0-9a-f]{40}")
_PENDING = re.compile(r"\.[0-9a-f]{32}\.receipt")  # of a shard that is being written
_PARTIAL = re.compile(r"\.[0-9a-f]{32}\.partial")  # what a kill leaves of `storage.write_bytes`


class Task(NamedTuple):
    """One call. `key` is JSON-like and holds all that decides the result, and nothing else."""

    key: Any
    args: tuple[Any, ...]


@dataclass(frozen=True)
class Output:
    """What a shard function returns. `summary` is kept with the files; `notes` are only logged."""

    entries: int
    files: Mapping[str, Content]
    summary: dict[str, Any] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    reads: Reads = field(default_factory=dict)  # of the user's code that it ran
    is_passing: bool = False  # no store takes its files, so a quick checksum serves in place of SHA-256


class Result(NamedTuple):
    shard: Shard
    folder: str
    reused: bool
    notes: tuple[str, ...] = ()
    listing: str | None = None  # the key of the entry that lists the files which it depends on

    @property
    def key(self) -> str:
        return self.folder.rpartition("/")[2]

    @property
    def digests(self) -> list[str]:
        """Of its files. Work that is keyed on these is spared when other code gives the same result."""
        return [file.sha256 for file in self.shard.files.values()]

    def read(self, name: str) -> Any:
        return read_file(f"{self.folder}/{name}")


@dataclass(frozen=True)
class Cached:
    """A shard function whose results go to the work cache. A worker calls it."""

    function: Callable[..., Output]
    versions: dict[str, str]  # of the code and the libraries
    cache: "Cache"

    def key(self, task_key: Any) -> str:
        named = msgspec.json.encode([self.function.__name__, self.versions, task_key], order="deterministic")
        return hashlib.sha256(named).hexdigest()[:40]

    def __call__(self, task: Task) -> Result:
        if shard := self.cache.get(key := self.key(task.key)):
            return Result(shard, self.cache.path(key), True)
        output = self.function(*task.args)
        return Result(self.cache.put(key, output), self.cache.path(key), False, output.notes)


@dataclass(frozen=True)
class Tracked(Cached):
    """One that runs the user's code, so that its key also holds the state of each file which that read.

    Those are known only afterwards. So an entry under the task's own key lists the files of the last call.
    """

    root: str = field(default_factory=os.getcwd)

    def __call__(self, task: Task) -> Result:
        if last := self.cache.get(listing := self.key(task.key)):
            key = self.key([task.key, {read: fingerprint(self.root, read) for read in last.summary["reads"]}])
            if shard := self.cache.get(key):
                return Result(shard, self.cache.path(key), True, (), listing)
        output = self.function(*task.args)
        shard = self.cache.put(key := self.key([task.key, output.reads]), output)
        self.cache.put(listing, Output(0, {}, {"reads": sorted(output.reads)}))
        return Result(shard, self.cache.path(key), False, output.notes, listing)


class _Usage(NamedTuple):
    key: str
    sizes: dict[str, int]  # of each file in its folder
    used: float


def default_folder() -> str:
    """Under DVC it is found through DVC_ROOT, so that queued and temporary experiments share it."""
    return os.path.join(os.environ.get("DVC_ROOT", "."), ".work")


def is_entry(folder: str) -> bool:
    """Whether a folder is a shard of some work cache."""
    above, _, key = folder.rpartition("/")
    if not above.endswith("/shards") or not _KEY.fullmatch(key):
        return False
    return bool(_written(folder, [RECEIPT] if storage.is_url(folder) else os.listdir(folder)))


class Cache:
    def __init__(self, folder: storage.Location, reuse: bool = True) -> None:
        self.reuse = reuse
        # A folder of its own, so that its lock is never that of an output, whatever the user names.
        self.folder = f"{storage.absolute(folder)}/shards"
        self.scratch = f"{storage.absolute(folder)}/.tokloom-parts"  # for files between workers

    def path(self, key: str) -> str:
        return f"{self.folder}/{key}"

    def get(self, key: str) -> Shard | None:
        """The shard kept under a key, unless it is absent or any byte of it has changed."""
        path = self.path(key)
        if not self.reuse or (shard := _read_receipt(f"{path}/{RECEIPT}")) is None:
            return None
        try:
            if not all(_is_intact(f"{path}/{name}", file) for name, file in shard.files.items()):
                return None
        except FileNotFoundError:
            return None
        with suppress(OSError):
            os.utime(path)
        return shard

    def put(self, key: str, output: Output) -> Shard:
        """Keep a shard. Each file appears whole, so writers of one key cannot clash."""
        path = self.path(key)
        blocks = {name: file_blocks(content) for name, content in output.files.items()}
        describe = _checksummed if output.is_passing else described
        files = {name: describe(blocks[name], content) for name, content in output.files.items()}
        receipt = msgspec.json.encode(Shard(output.entries, files, output.summary))
        # The receipt comes first, so that what a kill leaves can be removed. An object store cannot
        # rename it afterwards, and need not: `get` checks every file.
        pending = f"{path}/{RECEIPT if storage.is_url(path) else f'.{uuid.uuid4().hex}.receipt'}"
        storage.write_bytes(pending, hashlib.sha256(receipt).hexdigest().encode() + b"\n" + receipt)
        for name in blocks:
            storage.write_bytes(f"{path}/{name}", *blocks[name], lasting=not output.is_passing)
        if not storage.is_url(path):
            os.replace(pending, f"{path}/{RECEIPT}")
        return msgspec.json.decode(receipt, type=Shard)

    def share(self, digest: str, files: Mapping[str, bytes]) -> str:
        """The folder in which workers on other machines find these files."""
        if self.get(digest[:40]) is None:
            self.put(digest[:40], Output(0, files))
        return self.path(digest[:40])

    def remove(self, key: str, names: Collection[str]) -> None:
        """Remove these files of an entry, and its folder if nothing else is in it."""
        for name in names:
            storage.remove(f"{self.path(key)}/{name}")
        storage.remove_if_empty(self.path(key))

    def trim(self, limit: float, keep: Collection[str] = ()) -> int | None:
        """Remove the longest unused entries, but none in `keep`, until `limit` bytes are left.

        Returns the bytes removed, or None if a run is using the cache.
        """
        if limit == math.inf or not storage.exists(self.folder):
            return 0
        with storage.locked(self.folder) as alone:
            if not alone:
                return None
            if not storage.is_url(self.folder):  # there another run may be using it
                storage.remove_scratch(self.scratch)
            entries = sorted(self._entries(), key=lambda entry: entry.used)
            total, removed = sum(sum(entry.sizes.values()) for entry in entries), 0
            for entry in entries:
                if entry.key in keep or (limit and total - removed <= limit):
                    continue
                # Sizes are all that is needed of most entries, so a receipt is read only now.
                if names := _written(self.path(entry.key), entry.sizes):
                    self.remove(entry.key, names)
                    removed += sum(entry.sizes[name] for name in names)
            return removed

    def _entries(self) -> Iterator[_Usage]:
        if not storage.is_url(self.folder):
            for folder in list(os.scandir(self.folder)):
                if _KEY.fullmatch(folder.name) and folder.is_dir(follow_symlinks=False):
                    sizes = {
                        file.name: file.stat(follow_symlinks=False).st_size for file in os.scandir(folder)
                    }
                    yield _Usage(folder.name, sizes, folder.stat().st_mtime)
            return
        by_key: dict[str, dict[str, int]] = defaultdict(dict)
        written: dict[str, float] = {}
        for path, info in storage.files_below(self.folder).items():
            key, _, name = path.partition("/")
            if _KEY.fullmatch(key):
                by_key[key][name] = info["size"]
                written[key] = info["LastModified"].timestamp() if "LastModified" in info else 0.0
        yield from (_Usage(key, sizes, written[key]) for key, sizes in by_key.items())


def _read_receipt(path: str) -> Shard | None:
    try:
        checksum, _, receipt = storage.read_bytes(path).partition(b"\n")
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return None
    if checksum != hashlib.sha256(receipt).hexdigest().encode():
        return None
    return msgspec.json.decode(receipt, type=Shard)


def _written(folder: str, present: Collection[str]) -> list[str]:
    """Those of the names in an entry's folder that tokloom wrote, with the receipts last."""
    receipts, listed = [], set[str]()
    for name in present:
        if (name == RECEIPT or _PENDING.fullmatch(name)) and (shard := _read_receipt(f"{folder}/{name}")):
            receipts.append(name)
            listed |= shard.files.keys()
    return [*(name for name in present if name in listed or _PARTIAL.fullmatch(name)), *receipts]


def _checksummed(blocks: list[Any], _: Content) -> File:
    digest = xxh3_128()
    for block in blocks:
        digest.update(block)
    return File(_QUICK + digest.hexdigest(), sum(map(len, blocks)))


def _is_intact(path: str, file: File) -> bool:
    if file.sha256.startswith(_QUICK):
        return _QUICK + storage.digest(path, xxh3_128) == file.sha256
    return file.matches(path)


SHARD_BYTES = 640 * 1024
SHARD_IMAGES = 16
FULLEST = 2  # times the mean, at which a shard ends whatever it holds; these decide a worker's memory


def shard_weight(base: int, position: int) -> int:
    """The mean weight of shards that start at `position`.

    Small data needs small shards for an edit to be cheap, and large data large ones to keep its files
    few. Growing with the position, not the total, spares the early shards when the data grows. Text is
    quick to redo, so its shards grow sooner than those of images.
    """
    early = 2048 if base == SHARD_IMAGES else 64
    return base * (1 if position < early * base else 4 if position < 32768 * base else 16)


def is_boundary(content: bytes | memoryview, weight: int, filled: int, mean: int) -> bool:
    """Whether a shard ends after an item of this content and weight, with which it holds `filled`."""
    if filled < mean // 4:
        return False
    return filled >= FULLEST * mean or xxh3_64_intdigest(content) * 3 * mean < weight * 4 * 2**64


def spans(names: Sequence[str], base: int) -> Iterator[slice]:
    """Cut a list of items of equal weight into shards of `base` items on average, by their names."""
    start = 0
    for stop, name in enumerate(names, 1):
        content = name.encode(errors="surrogateescape")
        if stop == len(names) or is_boundary(content, 1, stop - start, shard_weight(base, start)):
            yield slice(start, stop)
            start = stop
