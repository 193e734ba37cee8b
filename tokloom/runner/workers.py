"""Work on finished stores, spread over the runner's workers: packing, exporting, reporting and verifying.

Its results are not kept in the work cache, since they are as quick to make as to copy. Workers on a Dask
cluster see only the work cache. So the stores are mirrored there, and what the workers write is fetched.
"""

import os
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, Generic, TypeVar

from tokloom.core.settings import RuntimeSettings
from tokloom.files import storage
from tokloom.runner.runner import Runner
from tokloom.store.manifest import MANIFEST
from tokloom.store.publish import STATE
from tokloom.store.store import Store, StoreWriter, copy_here

T = TypeVar("T")

SMALL_BYTES = 32 * 2**20  # for stores below this, starting a worker takes longer than the work
BATCH_CALLS = 32
TASK_MEMORY = 128 * 2**20

_opened: dict[str, Any] = {}  # in a worker: the latest shared object


@dataclass
class Shared(Generic[T]):
    """Stands for an object that is too large to send with each task. Each worker opens it once."""

    value: T | None
    reopen: Callable[[], T]
    token: str

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "value": None}

    def get(self) -> T:
        if self.value is None:
            if self.token not in _opened:
                _opened.clear()
                _opened[self.token] = self.reopen()
            self.value = _opened[self.token]
        return self.value


@dataclass(frozen=True)
class Workers:
    runner: Runner
    inputs: str  # where the workers find the result's stores
    scratch: str  # where they may leave files for each other
    parallel: bool

    @classmethod
    @contextmanager
    def open(
        cls, runner: Runner, folder: storage.Location, stores: Sequence[Store[Any]], size: int = 0
    ) -> Iterator["Workers"]:
        """For work on these stores, which lie in `folder`, and on `size` bytes besides."""
        scratch = f"{runner.cache.scratch}/{uuid.uuid4().hex}" if runner.remote else f"{folder}/{STATE}/parts"
        inputs = f"{scratch}/inputs" if runner.remote else str(folder)
        try:
            for store in stores:
                files = store.manifest.all_files()
                size += sum(file.size for file in files.values())
                for name in (*files, MANIFEST) if runner.remote else ():
                    path = Path(store.folder, name)
                    _mirror(path, f"{inputs}/{path.relative_to(folder)}")
            yield cls(runner, inputs, scratch, runner.remote or size > SMALL_BYTES)
        finally:
            storage.remove_scratch(scratch)
            storage.remove_if_empty(os.path.dirname(scratch))

    @classmethod
    @contextmanager
    def for_reading(cls, folder: storage.Location, size: int) -> Iterator["Workers"]:
        """All cores of this machine, for a command that only reads a result of `size` bytes."""
        with tempfile.TemporaryDirectory() as work, Runner(RuntimeSettings(work_dir=work)) as runner:
            yield cls(runner, str(folder), work, size > SMALL_BYTES)

    def share(self, value: T, reopen: Callable[[str], T]) -> Shared[T]:
        """`reopen` opens the same from the folder in which a worker finds the stores."""
        return Shared(value, partial(reopen, self.inputs), uuid.uuid4().hex)

    def map(self, function: Callable[[Any], T], items: Iterable[Any]) -> Iterator[T]:
        if not self.parallel:
            return map(function, items)
        return self.runner.spread(function, items, memory=TASK_MEMORY, in_worker=True)

    def map_nearby(self, function: Callable[[Any], T], items: Iterable[Any]) -> Iterator[T]:
        """`map` for quick calls on the runner's results and this machine's files, which go in batches.

        They stay in this process on a cluster, and while the runner removes each result after its use.
        """
        if not self.parallel or self.runner.remote or not self.runner.keep:
            return map(function, items)
        waiting = iter(items)
        batches = iter(lambda: list(islice(waiting, BATCH_CALLS)), [])
        return chain.from_iterable(self.map(partial(map_batch, function), batches))

    def call(self, function: Callable[..., T], *args: Any) -> T:
        """One call, for a step that needs all records at once."""
        (result,) = self.map(partial(_apply, function), [args])
        return result

    def write(
        self, writer: StoreWriter, function: Callable[[StoreWriter, Any], T], items: Iterable[Any]
    ) -> list[T]:
        """`function(part, item)` for each item. What it adds to `part` becomes the writer's."""
        folder = self.new_folder() if self.runner.remote else str(writer.folder)
        results = []
        for result, part in self.map(partial(_write, function, folder), items):
            for name in part.manifest.all_files() if self.runner.remote else ():
                storage.copy(f"{folder}/{name}", writer.folder / name)
            writer.files |= part.files
            writer.shards += part.shards
            results.append(result)
        return results

    def new_folder(self) -> str:
        return f"{self.scratch}/{uuid.uuid4().hex}"


def copy_files(runner: Runner, copies: list[tuple[str, Path, int]]) -> None:
    """From the work cache into a result, which only this machine sees: each source, target and size."""
    size = sum(size for _, _, size in copies)
    if runner.remote or size < SMALL_BYTES:
        copy_here(copies)
        return
    step = max(1, len(copies) * SMALL_BYTES // size)
    list(runner.spread(copy_here, (copies[start : start + step] for start in range(0, len(copies), step))))


def map_batch(function: Callable[[Any], T], items: list[Any]) -> list[T]:
    return list(map(function, items))


def _apply(function: Callable[..., T], args: tuple[Any, ...]) -> T:
    return function(*args)


def _write(function: Callable[[StoreWriter, Any], T], folder: str, item: Any) -> tuple[T, StoreWriter]:
    if not storage.is_url(folder):
        os.makedirs(folder, exist_ok=True)
        return function(part := StoreWriter(Path(folder), ""), item), part
    with tempfile.TemporaryDirectory() as local:
        result, part = _write(function, local, item)
        for name in part.manifest.all_files():
            storage.move(Path(local, name), f"{folder}/{name}")
    return result, part


def _mirror(source: Path, target: str) -> None:
    """A hard link is safe here: nothing writes to the mirror, and it ends with the stage."""
    if storage.is_url(target):
        return storage.write_bytes(target, source.read_bytes())
    os.makedirs(os.path.dirname(target), exist_ok=True)
    try:
        return os.link(source, target)
    except OSError:
        return storage.copy(source, Path(target))
