"""What reaches the terminal: log lines on stderr, and failures as one message with an exit status."""

import atexit
import errno
import gc
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from tokloom.core.errors import TokloomError, printable

# Python looks for cycles after every 700 new objects, which takes a tenth of an import or a shard.
GC_THRESHOLD = 100_000

log = logging.getLogger("tokloom")


def say(text: str) -> None:
    """Print a result, which may hold a user's text. A stage that had no work has none."""
    if text:
        print(printable(text), flush=True)


class _Stderr(logging.Handler):
    """Looks stderr up for each line, since a live display replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        lead = "warning: " if record.levelno >= logging.WARNING else ""
        print(printable(lead + record.getMessage()), file=sys.stderr, flush=True)


@contextmanager
def logging_to_stderr() -> Iterator[None]:
    handler = _Stderr()
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        yield
    finally:
        log.removeHandler(handler)


@contextmanager
def program() -> Iterator[None]:
    """The outermost frame of a command or a stage script."""
    # Without torch, transformers opens with advice that does not concern tokenising.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    # numpy's BLAS starts threads in each process, which would spin for a tenth of a second before they sleep.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "16")
    gc.set_threshold(GC_THRESHOLD)
    atexit.register(gc.freeze)  # or the exit would look through every object once more
    try:
        with logging_to_stderr():
            yield
    except TokloomError as error:
        _fail(str(error), error.exit_status)
    except KeyboardInterrupt:
        _fail("interrupted; finished shards are kept, so run it again to resume", 130)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise SystemExit(1) from None
    except MemoryError:
        _fail("out of memory; lower runtime.workers or runtime.max_memory_gb", 1)
    except OSError as error:
        path = f"{error.filename}: " if error.filename else ""
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        advice = "; free some space (`tokloom clean` empties the work cache) and run it again" if full else ""
        mistake = isinstance(
            error, PermissionError | NotADirectoryError | IsADirectoryError | FileExistsError
        )
        _fail(f"{path}{error.strerror or error}{advice}", 2 if mistake else 1)


def _fail(message: str, status: int) -> None:
    print(printable(f"error: {message}"), file=sys.stderr)
    raise SystemExit(status)
