"""Commands to disturb, and ways to catch them at an exact point."""

import io
import json
import os
import random
import re
import signal
import subprocess
import sys
import time
from contextlib import chdir, contextmanager, redirect_stdout, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from tests.runs import command
from tokloom.cli.main import main

PATIENCE = 120  # seconds, after which a wait has failed
PAUSING = [sys.executable, Path(__file__).with_name("pausing.py")]


class Job(NamedTuple):
    """A command that writes `out` in the working directory with two workers, and what it must write."""

    words: list
    keys: dict
    expected: dict | None = None

    @classmethod
    def run(cls, keys):
        changes = [f"{key.replace('__', '.')}={value}" for key, value in keys.items()]
        return cls(
            [
                "run",
                "--preset",
                "captions",
                "--out",
                "out",
                *(f"-S{change}" for change in [*changes, "runtime.workers=2"]),
            ],
            keys,
        )

    @property
    def midway(self):
        """A point at which the workers have started and most shards are still to do."""
        return ("_encode_early", 1) if self.words[0] == "run" else after_shards(3)

    def redo(self, folder, *more):
        """Run it undisturbed in this process, which saves starting one. Returns its stdout."""
        alone = ["-Sruntime.workers=1"] if self.words[0] == "run" else ["--num-workers", "1"]
        with chdir(folder), redirect_stdout(io.StringIO()) as printed:
            main([*map(str, self.words), *alone, *more])
        return printed.getvalue()

    def reading(self, data):
        """The same command on another data folder."""
        return [str(word).replace(str(self.keys["data"]), str(data)) for word in self.words]


def after_shards(count):
    return "shards", count


def documents(seed, count, words=40):
    draw = random.Random(seed)
    return [{"text": " ".join(f"{draw.getrandbits(24):x}" for _ in range(words))} for _ in range(count)]


def redone(summary):
    """How many shards all stages redid, and how many they had."""
    found = re.findall(r"reused (\d+) of (\d+) shard", summary.replace(",", ""))
    reused, shards = (sum(map(int, column)) for column in zip(*found, strict=True))
    return shards - reused, shards


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return found


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@contextmanager
def started(*words, **options):
    """A program in a process group of its own, which ends with the block."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with psutil.Popen(list(map(str, words)), start_new_session=True, **(pipes | options)) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@contextmanager
def paused(words, point, cwd, **options):
    """A tokloom command, stopped at a point: a function's name, and a count of its file operations."""
    with started(*PAUSING, *point, *words, cwd=cwd, **options) as process:
        until(lambda: process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE))
        assert process.status() == psutil.STATUS_STOPPED, process.communicate()
        yield process


def operations(words, cwd):
    """Run a command through, and count the points at which each function could be paused."""
    return json.loads(command(*PAUSING, "", 0, *words, cwd=cwd).stdout.splitlines()[-1])


def finish(process, status=0):
    """Let a command go on to its end, and see that none of its children outlives it. Returns its stderr."""
    children = process.children(recursive=True)
    process.send_signal(signal.SIGKILL if status == -signal.SIGKILL else signal.SIGCONT)
    _, errors = process.communicate(timeout=PATIENCE)
    assert process.returncode == status and "Traceback" not in errors, errors
    until(lambda: all(map(is_gone, children)))
    return errors


def kill(process):
    """SIGKILL for the main process alone."""
    finish(process, -signal.SIGKILL)


def the_error(stderr):
    """The one message of a failure, which is its last line."""
    assert stderr.count("error:") == 1 and stderr.splitlines()[-1].startswith("error: "), stderr
    return stderr.splitlines()[-1]
