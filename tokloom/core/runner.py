"""The runner: maps a pure function over shards, and keeps each result in the work cache."""

import hashlib
import inspect
import itertools
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import BrokenExecutor, CancelledError, Executor, Future, wait
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, NamedTuple, Self, TypeVar

import msgspec

from tokloom.core import files
from tokloom.core.cache import Cache, default_folder
from tokloom.core.code import fingerprint
from tokloom.core.errors import TokloomError, UserError
from tokloom.core.executors import cores, dask_client, process_pool
from tokloom.core.settings import RuntimeSettings
from tokloom.core.store import Content, Shard, read_file
from tokloom.core.terminal import log, plural

T = TypeVar("T")

PROCESS_BYTES = 120 * 2**20  # a process with its libraries
SHARD_BYTES = 50 * 2**20  # the least that a worker must have for its shard to be worth starting
RESTARTS = 2  # of a pool whose worker died, without a shard finishing in between
PROGRESS_SECONDS = 5.0


class Task(NamedTuple):
    """One call. `key` is JSON-like and holds all that decides the result, and nothing else."""

    key: Any
    args: tuple[Any, ...]
    memory: int = 0  # bytes that the call needs, roughly


@dataclass(frozen=True)
class Output:
    """What a shard function returns. `summary` is kept with the files; `notes` are only logged."""

    entries: int
    files: Mapping[str, Content]
    summary: dict[str, Any] = field(default_factory=dict)
    notes: tuple[str, ...] = ()


class Result(NamedTuple):
    shard: Shard
    folder: str
    reused: bool
    notes: tuple[str, ...] = ()

    def read(self, name: str) -> Any:
        return read_file(f"{self.folder}/{name}")


@dataclass
class Tally:
    shards: int = 0
    reused: int = 0

    def __str__(self) -> str:
        return f"reused {self.reused:,} of {plural(self.shards, 'shard')}"


class Runner:
    """Use it as a context manager: it holds the workers, and trims the cache when it ends."""

    def __init__(self, runtime: RuntimeSettings, *, reuse: bool = True, progress: bool = True) -> None:
        self.runtime, self.reuse, self.progress = runtime, reuse, progress
        self.cache = Cache(runtime.work_dir or default_folder())
        self.remote = runtime.scheduler is not None
        self.workers = cores() if runtime.workers == "auto" else runtime.workers
        self._tally = Tally()
        self._said: set[str] = set()
        self._pool: Executor | None = None
        self._client: Any = None
        self._lock, self._workers = ExitStack(), ExitStack()
        self.reserve(0)

    def __enter__(self) -> Self:
        self._lock.enter_context(files.locked(self.cache.folder, shared=True, wait=600))
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._workers.close()
        self._lock.close()
        if kind is None:
            self.cache.trim(self.runtime.work_max_gb * 2**30)

    def reserve(self, resident: int) -> None:
        """From now on each worker also holds this many bytes, such as a tokenizer; keep as many as fit."""
        memory, each = int(self.runtime.max_memory_gb * 2**30) - PROCESS_BYTES, PROCESS_BYTES + resident
        fitting = max(1, memory // (each + SHARD_BYTES))
        if fitting < self.workers and not self.remote:
            limit = f"{self.runtime.max_memory_gb:g} GB of memory"
            log.info(f"using {fitting} of {self.workers} workers, to keep within {limit}")
            self._workers.close()
            self._pool, self.workers = None, fitting
        self._spare = memory - self.workers * each

    def take_tally(self) -> Tally:
        """How many shards were mapped and reused since the last call."""
        tally, self._tally = self._tally, Tally()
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
        expected = fingerprint(inspect.getfile(function), libraries)

        def call(task: Task) -> tuple[Callable[[], Result], int]:
            named = msgspec.json.encode([function.__name__, expected, task.key], order="deterministic")
            key = hashlib.sha256(named).hexdigest()[:40]
            work = partial(_execute, function, task.args, self.cache, key, self.reuse, libraries, expected)
            return work, task.memory

        last = time.monotonic()
        for done, result in enumerate(self._run(map(call, tasks), in_process), 1):
            self._tally.shards += 1
            self._tally.reused += result.reused
            for note in sorted(set(result.notes) - self._said):
                self._said.add(note)
                log.warning(note)
            if self.progress and time.monotonic() - last > PROGRESS_SECONDS:
                last = time.monotonic()
                log.info(f"{function.__name__.strip('_').replace('_', ' ')}: {plural(done, 'shard')} done")
            yield result

    def spread(self, function: Callable[[Any], T], items: Iterable[Any]) -> Iterator[T]:
        """`map(function, items)` on the workers, for small results that are not worth keeping."""
        return self._run(((partial(function, item), 0) for item in items), False)

    def _run(self, calls: Iterator[tuple[Callable[[], T], int]], in_process: bool) -> Iterator[T]:
        first = list(itertools.islice(calls, 2))
        calls = itertools.chain(first, calls)
        if not first or (not self.remote and (in_process or self.workers == 1 or len(first) == 1)):
            yield from (work() for work, _ in calls)
            return
        flying: deque[_Flight[T]] = deque()
        for work, memory in calls:
            while flying and self._must_wait(flying, memory):
                yield self._land(flying)
            flying.append(_Flight(work, memory, self._submit(work)))
        while flying:
            yield self._land(flying)

    def _must_wait(self, flying: "deque[_Flight[Any]]", memory: int) -> bool:
        if self.remote:
            return len(flying) >= 256 or flying[0].future.done()
        # Any of the unfinished calls may be the ones that run at the same time.
        needs = [memory, *(flight.memory for flight in flying if not flight.future.done())]
        held = sum(sorted(needs)[-self.workers :])
        return len(flying) >= 4 * self.workers or held > self._spare or flying[0].future.done()

    def _submit(self, work: Callable[[], T]) -> Future[T]:
        if self._pool is None and self.runtime.scheduler:
            self._client = self._workers.enter_context(dask_client(self.runtime.scheduler, self.workers))
            self._pool = self._client.get_executor(pure=False)
        if self._pool is None:
            self._pool = self._workers.enter_context(process_pool(self.workers))
        try:
            return self._pool.submit(work)
        except BrokenExecutor as error:
            failed: Future[T] = Future()
            failed.set_exception(error)
            return failed

    def _land(self, flying: "deque[_Flight[T]]") -> T:
        """The oldest call's result. Dask redoes a lost worker's calls by itself; a pool needs a restart."""
        for _ in range(RESTARTS + 1):
            try:
                while self.remote and not wait([flying[0].future], timeout=15).done:
                    self._check_cluster()
                result = flying[0].future.result()
            except BrokenExecutor:
                log.warning("a worker died; its shards are being redone")
                self._workers.close()
                self._pool = None
                for flight in flying:
                    flight.future = self._submit(flight.work)
            except Exception as error:
                if isinstance(error, CancelledError) or type(error).__module__.startswith("distributed"):
                    raise TokloomError(f"the Dask cluster gave up ({error!r}); run it again") from error
                raise
            else:
                flying.popleft()
                return result
        raise TokloomError(
            "workers keep dying, most likely for lack of memory; lower runtime.workers and run it again"
        )

    def _check_cluster(self) -> None:
        if self._client.status != "running":
            raise TokloomError(f"lost the Dask scheduler at {self.runtime.scheduler}; run it again")
        if not self._client.nthreads():
            log.warning(f"waiting for workers to join {self.runtime.scheduler}")


@dataclass
class _Flight(Generic[T]):
    work: Callable[[], T]
    memory: int
    future: Future[T]


def _execute(
    function: Callable[..., Output],
    args: tuple[Any, ...],
    cache: Cache,
    key: str,
    reuse: bool,
    libraries: tuple[str, ...],
    expected: dict[str, str],
) -> Result:
    found = fingerprint(inspect.getfile(function), libraries)
    if found != expected:
        odd = ", ".join(
            f"{name} {found[name]}, not {own}" for name, own in expected.items() if found[name] != own
        )
        raise UserError(f"a worker has {odd}; install the same versions on every machine")
    if reuse and (shard := cache.get(key)):
        return Result(shard, cache.path(key), True)
    output = function(*args)
    shard = cache.put(key, output.entries, output.files, output.summary)
    return Result(shard, cache.path(key), False, output.notes)
