"""Where calls run, in a pool of processes or on a Dask cluster, and the memory that a process takes."""

import ctypes
import gc
import logging
import math
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from types import ModuleType
from typing import Any, TypeVar

from tokloom.core.errors import UserError, first_line, require
from tokloom.core.terminal import GC_THRESHOLD

PROCESS_BYTES = 120 * 2**20  # a process with its libraries
LEAST_SHARD_BYTES = 50 * 2**20  # the least that a worker must have for its shard to be worth starting
LARGE_TEXT = 8 * 2**20  # bytes; a shard with more may hold one very long record


def text_memory(size: int) -> int:
    """The bytes that it takes to read or tokenise `size` bytes of text.

    A Python string has up to 4 bytes a character. The tokenizer's own share is bounded by its batches.
    """
    return 12 * size + 8 * min(size, LARGE_TEXT)


def check_fits(needed: int, limit_gb: float, what: str, otherwise: str) -> None:
    """Refuse what one process could not do within the limit. `otherwise` is the fix besides a higher one."""
    least = (PROCESS_BYTES + needed) / 2**30
    if least > limit_gb:
        raise UserError(
            f"{what} needs about {least:.1f} GB of memory, more than the {limit_gb:g} GB allowed; set "
            f"runtime.max_memory_gb (--max-memory-gb) to {math.ceil(least * 12) / 10:g}, or {otherwise}"
        )


T = TypeVar("T")

# A child forked after one of these started its threads waits for ever on threads that it does not have.
_THREADED = ("torch", "tokenizers", "fastokens", "numba", "fsspec", "rensa")
# The workers are the parallelism: threads inside each would only fight over the cores.
_ONE_THREAD = {"RAYON_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false", "OMP_NUM_THREADS": "1"}
_MALLOC = {-1: 2**25, -3: 2**23}  # M_TRIM_THRESHOLD and M_MMAP_THRESHOLD


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _has_threaded() -> bool:
    return any(name in sys.modules for name in _THREADED)


class ProcessPool(ProcessPoolExecutor):
    """A pool whose workers end with its `with` block, and with this process however that dies."""

    def __init__(self, workers: int) -> None:
        # Forking saves each worker a third of a second of imports.
        self._is_forked = sys.platform == "linux" and threading.active_count() == 1 and not _has_threaded()
        context = multiprocessing.get_context("fork" if self._is_forked else "spawn")
        super().__init__(workers, context, _start_worker, (os.getpid(),))

    def is_quick_to_replace(self) -> bool:
        return self._is_forked and not _has_threaded()

    def submit(self, function: Callable[..., T], /, *args: Any, **keywords: Any) -> Future[T]:
        # A worker started here inherits the mask, so Ctrl-C is this process's alone even while that imports.
        before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
        try:
            with _without_main():
                return super().submit(function, *args, **keywords)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)

    def lost_a_worker(self) -> bool:
        """The pool does not notice by itself if one died halfway through sending a result."""
        return not all(process.is_alive() for process in list(self._processes.values()))

    def __exit__(self, *_: object) -> None:
        # Whatever still runs is wanted by nobody, and the cache is safe against a death at any moment.
        for process in list(self._processes.values()):
            process.kill()
        # Without its last writer the pipe ends, which frees a thread that waits for the rest of a result.
        self._result_queue._writer.close()  # type: ignore[attr-defined]
        self.shutdown()


@contextmanager
def _without_main() -> Iterator[None]:
    """A worker that is spawned would run the user's script again. It needs nothing from that."""
    main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


def _start_worker(parent: int) -> None:
    os.environ.update(_ONE_THREAD)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    gc.set_threshold(GC_THRESHOLD)
    # glibc would hand each image's memory back to the kernel, and fault it in again for the next.
    with suppress(OSError, AttributeError):
        for option, size in _MALLOC.items():
            ctypes.CDLL(None).mallopt(option, size)
    # The BLAS of numpy's wheels read the environment when it was imported, which was before a fork.
    with suppress(KeyError, OSError, AttributeError):
        numpy = ctypes.CDLL(sys.modules["numpy._core._multiarray_umath"].__file__)
        numpy.scipy_openblas_set_num_threads64_(1)

    def follow_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.1)
        os._exit(1)

    threading.Thread(target=follow_parent, daemon=True).start()


@contextmanager
def dask_client(scheduler: str, workers: int) -> Iterator[Any]:
    """A client of the scheduler at an address or, for `local`, of a new cluster on loopback."""
    distributed = require("distributed", "dask")
    with ExitStack() as stack:
        # Dask would log a traceback for each step of losing its scheduler; the runner says it in one line.
        stack.enter_context(distributed.utils.silence_logging_cmgr(logging.CRITICAL))
        target = scheduler
        if scheduler == "local":
            with _without_main():
                cluster = distributed.LocalCluster(
                    n_workers=workers,
                    threads_per_worker=1,
                    processes=True,
                    host="127.0.0.1",
                    protocol="tcp://",
                    dashboard_address="127.0.0.1:0",
                    worker_dashboard_address=None,
                    silence_logs=logging.CRITICAL,
                    env=_ONE_THREAD,
                )
            target = stack.enter_context(cluster)
        # Dask's own default, half a minute, is a long wait to learn of a mistyped address.
        patience = os.environ.get("DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT", "10s")
        try:
            client = stack.enter_context(distributed.Client(target, timeout=patience, set_as_default=False))
        except (OSError, ValueError) as error:
            raise UserError(
                f"runtime.scheduler: no Dask scheduler answers at {scheduler} ({first_line(error)}); "
                "give its address as tcp://HOST:PORT, or local"
            ) from error
        yield client
