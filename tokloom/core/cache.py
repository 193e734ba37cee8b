"""The work cache: one folder for each finished shard, named by its key."""

import hashlib
import math
import os
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from tokloom.core import files
from tokloom.core.store import Content, Shard, serialise

RECEIPT = "shard.json"
# Only names of this form are ever removed.
_ENTRY = re.compile(r"[0-9a-f]{40}")


class Entry(NamedTuple):
    name: str
    size: int
    used: float


def default_folder() -> str:
    """Under DVC it is found through DVC_ROOT, so that queued and temporary experiments share it."""
    return os.path.join(os.environ.get("DVC_ROOT", "."), ".work")


class Cache:
    def __init__(self, folder: files.Location) -> None:
        # A folder of its own, so that its lock is never that of an output, whatever the user names.
        self.folder = f"{files.absolute(folder)}/shards"

    def path(self, key: str) -> str:
        return f"{self.folder}/{key}"

    def get(self, key: str) -> Shard | None:
        """The shard kept under a key, unless it is absent or any byte of it has changed."""
        path = self.path(key)
        try:
            checksum, _, receipt = files.read_bytes(f"{path}/{RECEIPT}").partition(b"\n")
            if checksum != hashlib.sha256(receipt).hexdigest().encode():
                return None
            shard = msgspec.json.decode(receipt, type=Shard)
            if any(files.sha256(f"{path}/{name}") != file.sha256 for name, file in shard.files.items()):
                return None
        except (FileNotFoundError, NotADirectoryError):
            return None
        with suppress(OSError):
            os.utime(path)
        return shard

    def put(self, key: str, entries: int, contents: Mapping[str, Content], summary: dict[str, Any]) -> Shard:
        """Keep a shard. Each file appears whole and the receipt last, so writers of one key cannot clash."""
        described = {}
        for name, content in contents.items():
            data, described[name] = serialise(content)
            files.write_bytes(f"{self.path(key)}/{name}", data)
        receipt = msgspec.json.encode(Shard(entries, described, summary))
        checksum = hashlib.sha256(receipt).hexdigest().encode()
        files.write_bytes(f"{self.path(key)}/{RECEIPT}", checksum + b"\n" + receipt)
        return msgspec.json.decode(receipt, type=Shard)

    def trim(self, limit: float, keep: Collection[str] = ()) -> int | None:
        """Remove the longest unused entries, but none in `keep`, until `limit` bytes are left.

        Returns the bytes removed, or None if a run is using the cache.
        """
        if limit == math.inf or not files.exists(self.folder):
            return 0
        with files.locked(self.folder) as alone:
            if not alone:
                return None
            entries = sorted(self._entries(), key=lambda entry: entry.used)
            total, removed = sum(entry.size for entry in entries), 0
            for entry in entries:
                if entry.name not in keep and (total - removed > limit or not limit):
                    files.remove(self.path(entry.name))
                    removed += entry.size
            return removed

    def _entries(self) -> Iterator[Entry]:
        if not files.is_url(self.folder):
            for folder in Path(self.folder).iterdir():
                if _ENTRY.fullmatch(folder.name) and folder.is_dir():
                    size = sum(file.stat().st_size for file in os.scandir(folder))
                    yield Entry(folder.name, size, folder.stat().st_mtime)
            return
        system, root = files.filesystem(self.folder)
        found: dict[str, Entry] = {}
        for path, info in system.find(root, detail=True).items():
            name = path.removeprefix(root).strip("/").partition("/")[0]
            if _ENTRY.fullmatch(name):
                written = info["LastModified"].timestamp() if "LastModified" in info else 0.0
                found[name] = Entry(name, info["size"] + (found[name].size if name in found else 0), written)
        yield from found.values()
