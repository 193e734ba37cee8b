"""Where shard functions run: in this process, in a pool of processes, or on a Dask cluster."""

import logging
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any

from tokloom.core.errors import UserError, first_line, require

# A child forked after one of these started its threads waits for ever on threads that it does not have.
_THREADED = ("torch", "tokenizers", "fastokens", "numba", "fsspec")
# The workers are the parallelism: threads inside each would only fight over the cores.
_ONE_THREAD = {"RAYON_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false", "OMP_NUM_THREADS": "1"}


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextmanager
def process_pool(workers: int) -> Iterator[Executor]:
    """A pool whose workers end with the block, and with this process however that dies."""
    quiet = threading.active_count() == 1 and not any(name in sys.modules for name in _THREADED)
    # Forking saves each worker a third of a second of imports.
    context = multiprocessing.get_context("fork" if sys.platform == "linux" and quiet else "spawn")
    pool = ProcessPoolExecutor(workers, context, _start_worker, (os.getpid(),))
    try:
        yield pool
    finally:
        # Whatever still runs is wanted by nobody, and the cache is safe against a death at any moment.
        for process in list((pool._processes or {}).values()):
            process.kill()
        pool.shutdown(cancel_futures=True)


def _start_worker(parent: int) -> None:
    os.environ.update(_ONE_THREAD)
    signal.signal(signal.SIGINT, signal.SIG_IGN)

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
        target = scheduler
        if scheduler == "local":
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
        try:
            client = stack.enter_context(distributed.Client(target, timeout=10, set_as_default=False))
        except (OSError, ValueError) as error:
            raise UserError(
                f"runtime.scheduler: no Dask scheduler answers at {scheduler} ({first_line(error)}); "
                "give its address as tcp://HOST:PORT, or local"
            ) from error
        yield client
