"""A store's manifest.json: what the store holds, and the size and SHA-256 of each of its files."""

import hashlib
from collections.abc import Iterable
from typing import Any

import msgspec
from msgspec import Struct, field

from tokloom.core.errors import DamagedError, UserError
from tokloom.files import storage
from tokloom.files.storage import Location

FORMAT_VERSION = 2
MANIFEST = "manifest.json"
HASH_BLOCK = 2**27  # bytes of a large .bin file that one worker writes and hashes


class File(Struct, frozen=True, omit_defaults=True):
    sha256: str
    size: int
    dtype: str | None = None
    shape: tuple[int, ...] | None = None
    block: int | None = None  # with it, `sha256` is that of the digests of blocks of so many bytes

    def matches(self, path: Location) -> bool:
        """Whether the file at a path has this hash."""
        if not self.block:
            return storage.sha256(path) == self.sha256
        with storage.open_file(path) as file:
            blocks = iter(lambda: file.read(self.block or 0), b"")
            return hash_of_blocks(hashlib.sha256(block).digest() for block in blocks) == self.sha256


def hash_of_blocks(digests: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(digests)).hexdigest()


class Shard(Struct, frozen=True, omit_defaults=True):
    """Consecutive entries. Shard 7's file `ids.npy` lies in the store as `00007.ids.npy`."""

    entries: int
    files: dict[str, File]
    summary: dict[str, Any] = field(default_factory=dict)


class Manifest(Struct, frozen=True):
    format_version: int
    kind: str
    meta: dict[str, Any]
    files: dict[str, File]  # those that belong to no shard, by their path in the store
    shards: list[Shard]

    def all_files(self) -> dict[str, File]:
        """The shards' files too, by their path in the store."""
        return self.files | {
            shard_file(number, name): file
            for number, shard in enumerate(self.shards)
            for name, file in shard.files.items()
        }


def shard_file(shard: int, name: str) -> str:
    return f"{shard:05d}.{name}"


def to_json(value: Any) -> bytes:
    return msgspec.json.format(msgspec.json.encode(value), indent=2) + b"\n"


def seal(manifest: Manifest) -> bytes:
    """A manifest's file. Its last key is the digest of the rest, so that damage to it shows too."""
    body = msgspec.to_builtins(manifest)
    return to_json({**body, "sha256": hashlib.sha256(to_json(body)).hexdigest()})


def read_manifest(folder: Location) -> Manifest:
    path = f"{folder}/{MANIFEST}"
    try:
        raw = storage.read_bytes(path)
    except (FileNotFoundError, NotADirectoryError):
        raise UserError(
            f"{path}: not found, so this is not a finished result; run the pipeline, or `dvc pull`"
        ) from None
    try:
        body = msgspec.json.decode(raw, type=dict[str, Any])
        version = body.get("format_version")
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise UserError(
                f"{path}: format version {version} is newer than this tokloom reads ({FORMAT_VERSION}); "
                "upgrade tokloom"
            )
        manifest = msgspec.convert(body, Manifest)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise DamagedError(f"{path}: not a tokloom manifest ({error}); rebuild it") from error
    if seal(manifest) != raw:
        raise DamagedError(f"{path}: changed since it was written; rebuild it, or run `dvc checkout`")
    return manifest
