"""How far a run has come: as a bar or in plain lines, and in a file for `tokloom monitor`."""

import os
import platform
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, Literal, Self

import msgspec
import psutil
from msgspec import Struct, field

from tokloom.core.errors import UserError, first_line, plural
from tokloom.core.settings import SourceSettings
from tokloom.core.terminal import log
from tokloom.files import storage
from tokloom.store.publish import STATE

STATUS = f"{STATE}/status.json"
WRITE_SECONDS = 0.5
MEMORY_SECONDS = 2.0  # finding the workers reads all of /proc
SILENT_SECONDS = 300  # after which a run on another machine counts as dead
REDRAW_SECONDS = 0.1
LINE_SECONDS = 5.0


class RunStatus(Struct):
    input: str = ""  # the IN of `tokloom tokenise`, as it was typed
    reading: SourceSettings | None = None  # and how that was read
    stage: str = ""
    total_bytes: int = 0  # of the stage's input; the counts below are the stage's too
    state: Literal["running", "finished", "failed"] = "running"
    error: str = ""
    bytes: int = 0
    documents: int = 0
    tokens: int = 0
    memory: int = 0
    launched: float = field(default_factory=time.time)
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
    def health(self) -> Literal["alive", "dead", "finished"]:
        if self.state != "running":
            return "finished" if self.state == "finished" else "dead"
        if self.host != platform.node():
            return "alive" if time.time() - self.updated < SILENT_SECONDS else "dead"
        with suppress(psutil.Error):
            process = psutil.Process(self.pid)
            # A younger process has only inherited the number.
            if process.status() != psutil.STATUS_ZOMBIE and process.create_time() < self.launched + 2:
                return "alive"
        return "dead"

    def totals(self) -> str:
        if not self.tokens:
            return f"{self.stage}, {self.updated - self.launched:,.1f} s"
        counts = f"{plural(self.tokens, 'token')} in {plural(self.documents, 'document')}"
        return f"{counts}, {self.seconds:,.1f} s, {self.tokens / self.seconds:,.0f} tokens/s"

    def line(self) -> str:
        return f"{self.share:4.0%}  {plural(self.documents, 'document')}  {self.rates()}"

    def rates(self) -> str:
        left = "?" if self.seconds_left is None else timedelta(seconds=round(self.seconds_left))
        rates = [f"{self.documents / self.seconds:,.0f} documents/s"]
        rates += [f"{self.tokens / self.seconds:,.0f} tokens/s"] if self.tokens else []
        return "  ".join([*rates, f"{self.memory / 1e6:,.0f} MB", f"{left} left in {self.stage}"])


class Progress:
    """In its `with` block it keeps the status in each of `folders`, and records how the block ended."""

    def __init__(
        self, folders: Sequence[str] = (), *, plain: bool = False, interval: int | None = None
    ) -> None:
        """Plain lines come whenever `interval` more documents are done, or else every few seconds."""
        self.status = RunStatus()
        self._folders, self._interval = folders, interval
        self._is_live = sys.stderr.isatty() and not plain
        self._bar: Any = None
        self._written = self._shown = self._measured = 0.0

    def __enter__(self) -> Self:
        self._measure()
        self._write()
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        # The file stays in OUT, which may be shared, so it keeps nothing about this machine.
        status = self.status
        status.state = "failed" if error else "finished"
        status.error = first_line(error).replace(f"{os.getcwd()}/", "") if error else ""
        status.host, status.pid = "", 0
        with suppress(OSError):
            self._write()

    @contextmanager
    def stage(self, name: str, total: int = 0) -> Iterator[None]:
        status = self.status
        status.stage, status.total_bytes, status.started = name, total, time.time()
        status.bytes = status.documents = status.tokens = 0
        self._shown = 0 if self._interval else status.started
        self._write()
        try:
            yield
        finally:
            if self._bar:
                self._bar.stop()
            self._bar = None

    def advance(self, size: int, documents: int, tokens: int = 0) -> None:
        status = self.status
        is_first = not status.bytes
        status.bytes += size
        status.documents += documents
        status.tokens += tokens
        status.updated = time.time()
        if is_first or status.updated - self._measured > MEMORY_SECONDS:
            self._measure()
        if is_first or status.updated - self._written > WRITE_SECONDS:
            self._write()
        if self._is_live:
            self._redraw()
        elif self._interval and status.documents // self._interval != self._shown:
            self._shown = status.documents // self._interval
            log.info(status.line())
        elif not self._interval and status.updated - self._shown > LINE_SECONDS:
            self._shown = status.updated
            log.info(status.line())

    def _redraw(self) -> None:
        if self.status.updated - self._shown < REDRAW_SECONDS:
            return
        if self._bar is None:
            from rich import console, progress

            text = progress.TextColumn("{task.percentage:3.0f}%  {task.description}", markup=False)
            # Without a thread of its own for redrawing, which would make it unsafe to fork the workers.
            options: dict[str, Any] = {
                "auto_refresh": False,
                "transient": True,
                "expand": True,
                "redirect_stdout": False,
            }
            self._bar = progress.Progress(
                progress.BarColumn(None), text, console=console.Console(stderr=True), **options
            )
            self._bar.start()
            self._bar.add_task("", total=1.0)
        self._shown = self.status.updated
        self._bar.update(0, completed=self.status.share, description=self.status.rates(), refresh=True)

    def _measure(self) -> None:
        process, self._measured = psutil.Process(), time.time()
        with suppress(psutil.Error):
            family = process, *process.children(recursive=True)
            self.status.memory = sum(member.memory_info().rss for member in family)

    def _write(self) -> None:
        status = self.status
        status.updated = self._written = time.time()
        for folder in self._folders:
            storage.write_bytes(f"{folder}/{STATUS}", msgspec.json.encode(status))


def read_status(out: str, checkpoint_dir: str | None = None) -> RunStatus:
    others = [f"{checkpoint_dir}/{STATUS}"] if checkpoint_dir else []
    for path in (f"{out}/{STATUS}", *others):
        with suppress(FileNotFoundError, NotADirectoryError, msgspec.DecodeError):
            return msgspec.json.decode(storage.read_bytes(path), type=RunStatus)
    raise UserError(f"{out}: no run has started here; give the folder that it writes to")


@contextmanager
def sole_run(out: str) -> Iterator[None]:
    """Lock a result's folder. An object store has no locks, so the other run's status stands in for one."""
    with storage.locked(out) as acquired:
        has_status = storage.is_url(out) and storage.exists(f"{out}/{STATUS}")
        if not acquired or (has_status and read_status(out).health == "alive"):
            raise UserError(f"{out}: another tokloom run is writing here; wait for it, or write elsewhere")
        yield
