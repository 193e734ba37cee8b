"""The runner: one `map` over a pool of processes or a Dask cluster, within the memory limit.

Every stage spreads its work through it. A function that is wrapped by `cached` keeps each result in the work
cache, which gives resuming and incremental rebuilds. Workers see the same files as this process.
"""

import itertools
import logging
import os
import tempfile
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Executor, Future, wait
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Generic, Self, TypeVar

from msgspec.structs import replace

from tokloom.core.errors import TokloomError, UserError, first_line, plural
from tokloom.core.settings import RuntimeSettings
from tokloom.core.terminal import log
from tokloom.files import storage
from tokloom.files.streams import forget_cursors
from tokloom.runner.cache import Cache, Cached, Output, Result, Tracked, default_folder
from tokloom.runner.executors import (
    LEAST_SHARD_BYTES,
    PROCESS_BYTES,
    ProcessPool,
    check_fits,
    cores,
    dask_client,
)
from tokloom.runner.fingerprints import installed_pin, stage_digest, versions
from tokloom.runner.progress import Progress
from tokloom.runner.reads import files_of
from tokloom.runner.user_code import forget_functions

T = TypeVar("T")
RESTARTS = 2  # of a pool whose worker died, without a call finishing in between
CLUSTER_SLOTS = 256
AHEAD = 4  # calls handed out for each slot
TURNS = 16  # batches for each slot, so that none is left with a long one at the end
MOST_IN_A_BATCH = 32
PATIENCE = 5.0  # seconds between two looks at the workers
SMALL_BYTES = 32 * 2**20  # for stores below this, starting a worker takes longer than the work
SHARED_MEMORY = 128 * 2**20  # of a call on such stores
_opened: dict[str, Any] = {}  # in a worker: the latest shared object


@dataclass
class Reuse:
    shards: int = 0
    reused: int = 0

    def __str__(self) -> str:
        return f"reused {self.reused:,} of {plural(self.shards, 'shard')}"


class Shared:
    """Stands for stores of `size` bytes, too much to send with each call. A worker opens them once."""

    def __init__(self, value: Any, reopen: Callable[[], Any], size: int) -> None:
        self._value, self._reopen, self.size = value, reopen, size
        self._token = uuid.uuid4().hex

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_value": None}

    def get(self) -> Any:
        if self._value is None and self._token not in _opened:
            _opened.clear()
            _opened[self._token] = self._reopen()
        return _opened[self._token] if self._value is None else self._value


class Runner:
    """Use it as a context manager: it holds the workers, and trims the cache when it ends."""

    def __init__(
        self, runtime: RuntimeSettings, *, reuse: bool = True, progress: Progress | None = None
    ) -> None:
        self.runtime, self.progress = runtime, progress or Progress()
        self.cache = Cache(runtime.work_dir or default_folder(), reuse)
        self.remote = runtime.scheduler is not None
        self.folders = [self.cache.folder]  # that a cluster's workers must see
        self.used: set[str] = set()  # the keys of the results so far
        self._listings: set[str] = set()
        self._wanted = cores() if runtime.workers == "auto" else runtime.workers
        self._elsewhere = runtime.scheduler not in (None, "local")  # the memory is then Dask's to manage
        self._libraries = dict[str, str]()  # the versions of those that cached functions use
        self._tally = Reuse()
        self._said: set[str] = set()
        self._pool: Executor | None = None
        self._size = self._held = 0  # the pool's workers, and the most that one may have held
        self._client: Any = None
        self._lock, self._workers = ExitStack(), ExitStack()

    @classmethod
    @contextmanager
    def temporary(cls, runtime: RuntimeSettings | None = None) -> Iterator["Runner"]:
        """For a command that keeps nothing. By default it has all cores of this machine."""
        with tempfile.TemporaryDirectory() as work:
            settings = replace(runtime or RuntimeSettings(), work_dir=work, scheduler=None)
            with cls(settings) as runner:
                yield runner

    def __enter__(self) -> Self:
        if "DVC_ROOT" in os.environ and not self.runtime.work_dir and not os.path.lexists(default_folder()):
            # DVC's root may lie above the project, and so above its .gitignore.
            storage.write_bytes(f"{default_folder()}/.gitignore", b"*\n")
        self._lock.enter_context(storage.locked(self.cache.folder, shared=True, wait=600))
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with self._lock:
            self._stop_workers()
        forget_functions()
        if kind is None:
            self.cache.trim(self.runtime.work_max_gb * 2**30)

    @property
    def slots(self) -> int:
        """How many calls may run at a time. A cluster is taken to be large, since workers can join it."""
        return CLUSTER_SLOTS if self._elsewhere else self._wanted

    def check_fits(self, memory: int, record: str) -> None:
        """Refuse a very long record for which one process would need too much."""
        if not self._elsewhere:
            check_fits(memory, self.runtime.max_memory_gb, record, "split it into shorter records")

    def cached(self, function: Callable[..., Output], stage: str, libraries: Sequence[str] = ()) -> Cached:
        """`libraries` are those whose version can change a result."""
        used = versions("numpy", "pyarrow", "msgspec", *libraries)
        self._libraries |= used
        return Cached(function, {"tokloom code": stage_digest(stage), **used}, self.cache)

    def tracked(self, function: Callable[..., Output], stage: str, libraries: Sequence[str] = ()) -> Tracked:
        """As `cached`, for a function that runs the user's code."""
        return Tracked(function, self.cached(function, stage, libraries).versions, self.cache)

    def users_files(self) -> set[Path]:
        """Those that the user's code read for the results so far."""
        listings = filter(None, map(Cache(os.path.dirname(self.cache.folder)).get, self._listings))
        return set(files_of(os.getcwd(), {read for listing in listings for read in listing.summary["reads"]}))

    @contextmanager
    def scratch(self) -> Iterator[str]:
        """A folder in which workers leave files for each other."""
        folder = f"{self.cache.scratch}/{uuid.uuid4().hex}"
        try:
            yield folder
        finally:
            storage.remove_scratch(folder)
            storage.remove_if_empty(self.cache.scratch)

    def map(
        self,
        function: Callable[..., T],
        items: Iterable[Any],
        *,
        memory: int = 0,
        here: bool | None = None,
        batch: int = 1,
        shared: Shared | None = None,
    ) -> Iterator[T]:
        """`function(item)` for each item, in order; with `shared`, `function(its value, item)`.

        As many workers run as fit if each holds `memory` bytes. A worker gets `batch` items at a time. With
        `here` the calls stay in this process; by default a single call does, and those on small stores.
        """
        if shared and here is None:
            here, memory = shared.size < SMALL_BYTES, max(memory, SHARED_MEMORY)
        waiting = iter(items)
        batches = iter(lambda: list(itertools.islice(waiting, batch)), [])
        for results in self._run(partial(_apply, function, shared), batches, memory, here):
            for result in results:
                if isinstance(result, Result):
                    self.count(result)
                yield result

    def batch_for(self, count: int) -> int:
        """How many of so many small calls to send at a time, since each sending costs this process time."""
        return min(count // (TURNS * self.slots) + 1, MOST_IN_A_BATCH)

    def count(self, *results: Result) -> None:
        """Add one shard's results to the tally, and log their notes."""
        self._tally.shards += 1
        self._tally.reused += all(result.reused for result in results)
        for result in results:
            self.used.add(result.key)
            if result.listing:
                self.used.add(result.listing)
                self._listings.add(result.listing)
            for note in result.notes:
                self._say(note)

    def take_tally(self) -> Reuse:
        """How many shards were mapped and reused since the last call."""
        tally, self._tally = self._tally, Reuse()
        return tally

    def renew_workers(self) -> None:
        """Free what they have loaded, such as a tokenizer, if new ones are as quick to start as a fork."""
        if isinstance(self._pool, ProcessPool) and self._pool.is_quick_to_replace():
            self._stop_workers()
            self._submit(os.getpid)  # now, since a later import could rule the fork out

    def _say(self, note: str, level: int = logging.WARNING) -> None:
        if note not in self._said:
            self._said.add(note)
            log.log(level, note)

    def _fitting(self, memory: int) -> int:
        room = int(self.runtime.max_memory_gb * 2**30) - PROCESS_BYTES
        return min(max(room // (PROCESS_BYTES + max(memory, LEAST_SHARD_BYTES)), 1), self._wanted)

    def _resize(self, memory: int) -> int:
        """The workers for calls of this size. Only a worker's end frees what it has loaded."""
        if self._elsewhere:
            return CLUSTER_SLOTS
        workers, limit = self._fitting(memory), f"{self.runtime.max_memory_gb:g} GB"
        if (least := (PROCESS_BYTES + memory) / 2**30) > self.runtime.max_memory_gb:
            self._say(f"one process alone needs about {least:.1f} GB here, more than the {limit} allowed")
        if workers < self._wanted:
            self._say(
                f"using {workers} of {self._wanted} workers, to keep within {limit} of memory", logging.INFO
            )
        if workers != self._size or (self._held and self._fitting(self._held + memory) < workers):
            self._stop_workers()
        self._size, self._held = workers, max(self._held, memory)
        return workers

    def _run(
        self, work: Callable[[Any], T], items: Iterator[Any], memory: int, here: bool | None
    ) -> Iterator[T]:
        first = list(itertools.islice(items, 2))
        if not first:
            return
        workers, items = self._resize(memory), itertools.chain(first, items)
        if here or (not self.remote and (workers == 1 or (here is None and len(first) == 1))):
            forget_cursors()  # as a new worker would
            yield from map(work, items)
            return
        if self.remote:
            work = partial(
                _on_cluster, {"tokloom code": installed_pin(), **self._libraries}, self.folders, work
            )
        flying: deque[_Flight[T]] = deque()
        try:
            for item in items:
                while flying and (flying[0].future.done() or len(flying) >= AHEAD * workers):
                    yield self._land(flying)
                call = partial(work, item)
                flying.append(_Flight(call, self._submit(call), self._pool))
            while flying:
                yield self._land(flying)
        except Exception:
            # The caller may start again, and must not find the workers busy with what nobody wants.
            self._stop_workers()
            raise

    def _submit(self, work: Callable[[], T]) -> Future[T]:
        if self._pool is None and self.runtime.scheduler:
            self._client = self._workers.enter_context(dask_client(self.runtime.scheduler, self._size))
            self._pool = self._client.get_executor(pure=False)
        if self._pool is None:
            self._pool = self._workers.enter_context(ProcessPool(self._size))
        try:
            return self._pool.submit(work)
        except Exception as error:  # a pool that broke, or a client that lost its scheduler
            failed: Future[T] = Future()
            failed.set_exception(error)
            return failed

    def _stop_workers(self) -> None:
        self._pool, self._held = None, 0
        self._workers.close()

    def _land(self, flying: "deque[_Flight[T]]") -> T:
        """The oldest call's result. Dask redoes a lost worker's calls by itself; a pool needs a restart."""
        for _ in range(RESTARTS + 1):
            try:
                while not wait([flying[0].future], timeout=PATIENCE).done:
                    self._check_workers()
                result = flying[0].future.result()
            except BrokenExecutor:
                if flying[0].pool is self._pool:  # else another map that shares the pool has replaced it
                    log.warning("a worker died; its shards are being redone")
                    self._stop_workers()
                for flight in flying:
                    has_result = flight.future.done() and not flight.future.exception()
                    if flight.pool is not self._pool and not has_result:
                        flight.future, flight.pool = self._submit(flight.work), self._pool
            except Exception as error:
                if not self.remote or isinstance(error, TokloomError) or getattr(error, "errno", None):
                    raise
                raise TokloomError(
                    f"the Dask cluster at {self.runtime.scheduler} gave up ({first_line(error)}); "
                    "see the logs of its scheduler and workers, and run it again"
                ) from error
            else:
                flying.popleft()
                return result
        raise TokloomError(
            "workers keep dying, most likely for lack of memory; use fewer workers and run it again"
        )

    def _check_workers(self) -> None:
        if isinstance(self._pool, ProcessPool):
            if self._pool.lost_a_worker():
                raise BrokenExecutor
        elif self._client.status != "running":
            raise ConnectionError("lost the scheduler")
        elif not self._client.nthreads():
            self._say(f"waiting for workers to join {self.runtime.scheduler}")


@dataclass
class _Flight(Generic[T]):
    work: Callable[[], T]
    future: Future[T]
    pool: Executor | None


def _apply(function: Callable[..., T], shared: Shared | None, items: list[Any]) -> list[T]:
    return [function(shared.get(), item) if shared else function(item) for item in items]


def _on_cluster(wanted: dict[str, str], folders: list[str], work: Callable[[Any], T], item: Any) -> T:
    """A worker's results are right only with the same code, and of use only with the same files."""
    installed = versions(*wanted) | {"tokloom code": installed_pin()}
    if odd := [
        f"{name} {installed[name]}, not {wanted[name]}" for name in wanted if installed[name] != wanted[name]
    ]:
        raise UserError(f"a worker has {'; '.join(odd)}; install the same versions on every machine")
    for folder in folders:
        if not storage.is_url(folder) and not os.path.isdir(folder):
            raise UserError(
                f"{folder}: a worker cannot see this folder; keep the data, the work cache and the result on "
                "storage that every machine has under the same path"
            )
    return work(item)
