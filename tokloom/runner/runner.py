"""The runner: maps a pure function over shards, and keeps each result in the work cache."""

import hashlib
import itertools
import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Executor, Future, wait
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, NamedTuple, Self, TypeVar

import msgspec

from tokloom.core.errors import TokloomError
from tokloom.core.settings import RuntimeSettings
from tokloom.core.terminal import log
from tokloom.core.wording import first_line, plural
from tokloom.files import storage
from tokloom.files.streams import forget_cursors
from tokloom.runner.cache import RECEIPT, Cache, default_folder
from tokloom.runner.executors import Needs, ProcessPool, cores, dask_client
from tokloom.runner.fingerprints import installed_pin, versions
from tokloom.runner.memory import LEAST_SHARD_BYTES, PROCESS_BYTES, check_fits
from tokloom.runner.tasks import Output, Task
from tokloom.store.manifest import Shard
from tokloom.store.store import read_file

T = TypeVar("T")

RESTARTS = 2  # of a pool whose worker died, without a shard finishing in between
CLUSTER_SLOTS = 256
AHEAD = 4  # calls handed out for each slot
PROGRESS_SECONDS = 5.0


class Result(NamedTuple):
    shard: Shard
    folder: str
    reused: bool
    notes: tuple[str, ...] = ()

    @property
    def key(self) -> str:
        return self.folder.rpartition("/")[2]

    def read(self, name: str) -> Any:
        return read_file(f"{self.folder}/{name}")


@dataclass
class Reuse:
    shards: int = 0
    reused: int = 0

    def __str__(self) -> str:
        return f"reused {self.reused:,} of {plural(self.shards, 'shard')}"


class Cached(NamedTuple):
    """A shard function whose results go to the work cache. It can be sent to a worker."""

    needs: Needs
    cache: Cache
    reuse: bool
    keep: bool

    def run(self, task: Task, label: Any) -> Result:
        """`label` tells equal tasks apart. They must not share files that are removed after the first."""
        self.needs.check()
        function = self.needs.function
        parts = [function.__name__, self.needs.versions, task.key, None if self.keep else label]
        key = hashlib.sha256(msgspec.json.encode(parts, order="deterministic")).hexdigest()[:40]
        if self.reuse and (shard := self.cache.get(key)):
            return Result(shard, self.cache.path(key), True)
        output = function(*task.args)
        shard = self.cache.put(key, output.entries, output.files, output.summary)
        return Result(shard, self.cache.path(key), False, output.notes)


class Runner:
    """Use it as a context manager: it holds the workers, and trims the cache when it ends.

    Without `keep`, a result's files are removed as soon as the next result is asked for.
    """

    def __init__(
        self, runtime: RuntimeSettings, *, reuse: bool = True, keep: bool = True, progress: bool = True
    ) -> None:
        self.runtime, self.reuse, self.keep, self.progress = runtime, reuse and keep, keep, progress
        self.cache = Cache(runtime.work_dir or default_folder())
        self.remote = runtime.scheduler is not None
        self.workers = self._wanted = cores() if runtime.workers == "auto" else runtime.workers
        self._elsewhere = runtime.scheduler not in (None, "local")  # the memory is then Dask's to manage
        self._tally = Reuse()
        self._said: set[str] = set()
        self._pool: Executor | None = None
        self._client: Any = None
        self._lock, self._workers = ExitStack(), ExitStack()
        self.reserve(0)

    def __enter__(self) -> Self:
        if "DVC_ROOT" in os.environ and not self.runtime.work_dir and not os.path.lexists(default_folder()):
            # DVC's root may lie above the project, and so above its .gitignore.
            storage.write_bytes(f"{default_folder()}/.gitignore", b"*\n")
        self._lock.enter_context(storage.locked(self.cache.folder, shared=True, wait=600))
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with self._lock:
            self._stop_workers()
        if kind is None:
            self.cache.trim(self.runtime.work_max_gb * 2**30)

    def reserve(self, resident: int, reader: int = 0) -> None:
        """From now on each worker also holds `resident` bytes, such as a tokenizer; keep as many as fit.

        `reader` is what this process holds meanwhile.
        """
        memory = int(self.runtime.max_memory_gb * 2**30) - PROCESS_BYTES - reader
        per_worker, self._resident = PROCESS_BYTES + resident, resident
        fitting = min(max(1, memory // (per_worker + LEAST_SHARD_BYTES)), self._wanted)
        if not self._elsewhere:
            limit = f"{self.runtime.max_memory_gb:g} GB of memory"
            if resident and not reader and memory < resident + LEAST_SHARD_BYTES:
                least = (per_worker + LEAST_SHARD_BYTES) / 2**30
                self._warn(
                    f"one process alone needs about {least:.1f} GB here, more than the {limit} allowed"
                )
            if fitting < self.workers:
                log.info(f"using {fitting} of {self._wanted} workers, to keep within {limit}")
            if fitting != self.workers:
                self._stop_workers()
                self.workers = fitting
        self._spare = memory - self.workers * per_worker

    @contextmanager
    def reading(self, reader: int, *, in_workers: bool = True) -> Iterator[None]:
        """In the block this process and each worker may hold a file's reader of `reader` bytes.

        With `in_workers` the reader is all that a worker holds; without, it adds to what is reserved.
        """
        if not reader or self._elsewhere:
            yield
            return
        before = self._resident
        self._stop_workers()
        self.reserve(reader if in_workers else before + reader, reader)
        yield
        # Only a worker's end frees what it keeps open.
        self._stop_workers()
        forget_cursors()
        self.reserve(before)

    @property
    def slots(self) -> int:
        """How many calls may run at a time. A cluster is taken to be large, since workers can join it."""
        return CLUSTER_SLOTS if self._elsewhere else self.workers

    def has_room(self, memory: int) -> bool:
        """Whether a call that needs so many bytes fits beside the workers."""
        return self._elsewhere or memory <= self._spare

    def take_tally(self) -> Reuse:
        """How many shards were mapped and reused since the last call."""
        tally, self._tally = self._tally, Reuse()
        return tally

    def map(
        self,
        function: Callable[..., Output],
        tasks: Iterable[Task],
        *,
        libraries: tuple[str, ...] = (),
        in_process: bool = False,
    ) -> Iterator[Result]:
        """Each task's result, in order. `tasks` is read only as far ahead as there is room for.

        `libraries` are those whose version can change a result. `in_process` is for a function that
        uses all cores or a GPU by itself; on a cluster it still goes to the workers.
        """
        return self.deliver(function, self.compute(self.cached(function, libraries), tasks, in_process))

    def cached(self, function: Callable[..., Output], libraries: tuple[str, ...]) -> Cached:
        return Cached(self._needs(function, libraries), self.cache, self.reuse, self.keep)

    def compute(self, call: Cached, tasks: Iterable[Task], in_process: bool = False) -> Iterator[Result]:
        """Each task's result, in order and yet to be delivered."""
        calls = ((partial(call.run, task, number), task) for number, task in enumerate(tasks))
        return self._run(calls, call.needs, in_process or None)

    def deliver(self, function: Callable[..., Any], results: Iterable[Result]) -> Iterator[Result]:
        """Count each result, log its notes and the progress, and remove it after use unless it is kept."""
        last = time.monotonic()
        for done, result in enumerate(results, 1):
            self._tally.shards += 1
            self._tally.reused += result.reused
            for note in result.notes:
                self._warn(note)
            if self.progress and time.monotonic() - last > PROGRESS_SECONDS:
                last = time.monotonic()
                log.info(f"{function.__name__.strip('_').replace('_', ' ')}: {plural(done, 'shard')} done")
            yield result
            if not self.keep:
                self.cache.remove(result.key, [*result.shard.files, RECEIPT])

    def spread(
        self, function: Callable[[Any], T], items: Iterable[Any], *, memory: int = 0, in_worker: bool = False
    ) -> Iterator[T]:
        """`map(function, items)` on the workers, for small results that are not worth keeping.

        Each call needs about `memory` bytes. A single call runs in this process, unless `in_worker` is set.
        """
        needs = self._needs(function.func if isinstance(function, partial) else function, ())
        calls = ((partial(function, item), Task(None, (), memory)) for item in items)
        return self._run(calls, needs, False if in_worker else None)

    def _needs(self, function: Callable[..., Any], libraries: tuple[str, ...]) -> Needs:
        used = {"tokloom code": installed_pin(), **versions(*libraries)}
        return Needs(function, libraries, used, self.cache.folder)

    def _warn(self, note: str) -> None:
        if note not in self._said:
            self._said.add(note)
            log.warning(note)

    def _run(
        self, calls: Iterator[tuple[Callable[[], T], Task]], needs: Needs, here: bool | None
    ) -> Iterator[T]:
        """With `here` None, several calls go to the workers and a single one stays."""
        calls = map(self._checked, calls)
        first = deque(itertools.islice(calls, 2))
        here = len(first) == 1 if here is None else here
        alone = not first or (not self.remote and (here or self.workers == 1))
        # Popped, since a task holds its shard's text.
        calls = itertools.chain((first.popleft() for _ in range(len(first))), calls)
        if alone:
            yield from (self._here(*call) for call in calls)
            return
        flying: deque[_Flight[T]] = deque()
        try:
            for work, task in calls:
                needs_all = task.oversized and task.memory > self._spare and not self.remote
                while flying and (needs_all or self._must_wait(flying, task.memory)):
                    yield self._land(flying)
                if needs_all:
                    yield self._here(work, task)
                    continue
                guarded = partial(needs.run, work)
                flying.append(_Flight(guarded, task.memory, self._submit(guarded), self._pool))
            while flying:
                yield self._land(flying)
        except Exception:
            # The caller may start again, and must not find the workers busy with what nobody wants.
            self._stop_workers()
            raise

    def _checked(self, call: tuple[Callable[[], T], Task]) -> tuple[Callable[[], T], Task]:
        if (task := call[1]).oversized and not self._elsewhere:
            needed = task.memory + self._resident
            check_fits(needed, self.runtime.max_memory_gb, task.oversized, "split it into shorter records")
        return call

    def _here(self, work: Callable[[], T], task: Task) -> T:
        if task.oversized and task.memory > self._spare:
            self._stop_workers()
        return work()

    def _must_wait(self, flying: "deque[_Flight[Any]]", memory: int) -> bool:
        if flying[0].future.done() or len(flying) >= AHEAD * self.slots:
            return True
        if self._elsewhere:
            return False
        # Any of the unfinished calls may be the ones that run at the same time.
        needs = [memory, *(flight.memory for flight in flying if not flight.future.done())]
        return sum(sorted(needs)[-self.workers :]) > self._spare

    def _submit(self, work: Callable[[], T]) -> Future[T]:
        if self._pool is None and self.runtime.scheduler:
            self._client = self._workers.enter_context(dask_client(self.runtime.scheduler, self.workers))
            self._pool = self._client.get_executor(pure=False)
        if self._pool is None:
            self._pool = self._workers.enter_context(ProcessPool(self.workers))
        try:
            return self._pool.submit(work)
        except Exception as error:  # a pool that broke, or a client that lost its scheduler
            failed: Future[T] = Future()
            failed.set_exception(error)
            return failed

    def _stop_workers(self) -> None:
        self._pool = None
        self._workers.close()

    def _land(self, flying: "deque[_Flight[T]]") -> T:
        """The oldest call's result. Dask redoes a lost worker's calls by itself; a pool needs a restart."""
        for _ in range(RESTARTS + 1):
            try:
                while not wait([flying[0].future], timeout=PROGRESS_SECONDS).done:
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
            self._warn(f"waiting for workers to join {self.runtime.scheduler}")


@dataclass
class _Flight(Generic[T]):
    work: Callable[[], T]
    memory: int
    future: Future[T]
    pool: Executor | None
