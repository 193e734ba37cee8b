"""How far a `tokloom tokenise` has come, kept in a small file for `tokloom monitor`."""

import os
import platform
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Literal, Self

import msgspec
import psutil
from msgspec import Struct, field

from tokloom.core.errors import UserError
from tokloom.core.settings import SourceSettings
from tokloom.core.wording import first_line
from tokloom.files import storage
from tokloom.store.publish import STATE

STATUS = f"{STATE}/status.json"
WRITE_SECONDS = 0.5
SILENT_SECONDS = 300  # after which a run on another machine counts as dead


class Status(Struct):
    input: str  # IN, as it was typed
    reading: SourceSettings
    total_bytes: int
    state: Literal["running", "finished", "failed"] = "running"
    error: str = ""
    bytes: int = 0
    documents: int = 0
    tokens: int = 0
    shards: int = 0
    reused: int = 0
    memory: int = 0
    started: float = field(default_factory=time.time)
    updated: float = field(default_factory=time.time)
    host: str = field(default_factory=platform.node)
    pid: int = field(default_factory=os.getpid)

    @property
    def seconds(self) -> float:
        return max(self.updated - self.started, 1e-3)

    @property
    def share(self) -> float:
        return 1.0 if self.state == "finished" else min(self.bytes / max(self.total_bytes, 1), 1.0)

    @property
    def seconds_left(self) -> float | None:
        return self.seconds * (1 - self.share) / self.share if self.share else None

    @property
    def verdict(self) -> Literal["alive", "dead", "finished"]:
        if self.state != "running":
            return "finished" if self.state == "finished" else "dead"
        if self.host != platform.node():
            return "alive" if time.time() - self.updated < SILENT_SECONDS else "dead"
        with suppress(psutil.Error):
            process = psutil.Process(self.pid)
            # A younger process has only inherited the number.
            if process.status() != psutil.STATUS_ZOMBIE and process.create_time() < self.started + 2:
                return "alive"
        return "dead"


class StatusFile:
    """Keeps a status up to date in each of some folders, and records how the block ended."""

    def __init__(self, folders: Sequence[str], status: Status) -> None:
        self._folders, self._status, self._written = folders, status, 0.0

    def __enter__(self) -> Self:
        self._write()
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        # The file stays in OUT, which may be shared, so it keeps nothing about this machine.
        status = self._status
        status.state = "failed" if error else "finished"
        status.error = first_line(error).replace(f"{os.getcwd()}/", "") if error else ""
        status.host, status.pid = "", 0
        with suppress(OSError):
            self._write()

    def restart(self) -> None:
        status = self._status
        status.bytes = status.documents = status.tokens = status.shards = status.reused = 0

    def advance(self, documents: int, tokens: int, size: int, reused: bool) -> None:
        status = self._status
        status.documents += documents
        status.tokens += tokens
        status.bytes += size
        status.shards += 1
        status.reused += reused
        status.updated = time.time()
        if status.shards == 1 or status.updated - self._written > WRITE_SECONDS:
            self._write()

    def _write(self) -> None:
        status, process = self._status, psutil.Process()
        status.updated = self._written = time.time()
        with suppress(psutil.Error):
            status.memory = sum(
                member.memory_info().rss for member in (process, *process.children(recursive=True))
            )
        for folder in self._folders:
            storage.write_bytes(f"{folder}/{STATUS}", msgspec.json.encode(status))


def read_status(out: str, checkpoint_dir: str | None = None) -> Status:
    others = [f"{checkpoint_dir}/{STATUS}"] if checkpoint_dir else []
    for path in (f"{out}/{STATUS}", *others):
        with suppress(FileNotFoundError, NotADirectoryError, msgspec.DecodeError):
            return msgspec.json.decode(storage.read_bytes(path), type=Status)
    raise UserError(f"{out}: no `tokloom tokenise` has started here; give the same OUT as that command")
