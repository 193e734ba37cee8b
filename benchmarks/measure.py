"""What every benchmark shares: timing a whole process, and printing a table."""

import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

ROOT = Path(__file__).resolve().parents[1]
PEERS = ROOT / ".venv-peers/bin/python"  # the peers' own environment, which `make bench` builds
TOKLOOM = Path(sys.executable).with_name("tokloom")
# pip has compiled the peers; a checkout compiles on its first run, unless this variable forbids it.
COMPILED = {"PYTHONDONTWRITEBYTECODE": ""}


class Measured(NamedTuple):
    seconds: float
    megabytes: float  # the peak of the resident memory of all its processes together
    output: str
    cpu: float  # seconds, of all its processes


def data_folder() -> Path:
    folder = os.environ.get("TOKLOOM_TEST_DATA")
    if not folder or not Path(folder).is_dir():
        sys.exit("set TOKLOOM_TEST_DATA to the folder of real data; see docs/benchmarks.md")
    return Path(folder).resolve()


def measure(command: Sequence[object], cwd: Path = ROOT, env: Mapping[str, str] | None = None) -> Measured:
    """Run a command to its end, sampling its memory every 50 ms."""
    os.sync()  # so that it does not pay for writing out what the command before it left
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as errors:
        start, peak, cpu = time.perf_counter(), 0, sum(os.times()[2:4])
        words = [str(word) for word in command]
        process = subprocess.Popen(
            words, cwd=cwd, env={**os.environ, **COMPILED, **(env or {})}, stdout=out, stderr=errors
        )
        root = psutil.Process(process.pid)
        with ThreadPoolExecutor(1) as waiter:
            ended = waiter.submit(lambda: (process.wait(), time.perf_counter() - start))
            family = [root]
            for turn in itertools.count():
                with suppress(psutil.Error):
                    # Finding the children reads all of /proc, too slow to do on every turn.
                    family = [root, *root.children(recursive=True)] if turn % 5 == 0 else family
                peak = max(peak, sum(map(_resident, family)))
                if wait([ended], 0.05).done:
                    break
        status, seconds = ended.result()
        out.seek(0)
        errors.seek(0)
        if status:
            sys.exit(f"{' '.join(words)} failed:\n{errors.read()[-3000:]}")
        return Measured(seconds, peak / 1e6, out.read(), sum(os.times()[2:4]) - cpu)


def in_turns(jobs: Mapping[str, Callable[[], Measured]], rounds: int) -> dict[str, Measured]:
    """Each job's run of median time. They take turns, so that a slow spell of the machine hits all alike."""
    runs = [[job() for job in jobs.values()] for _ in range(rounds)]
    return {name: sorted(own)[rounds // 2] for name, own in zip(jobs, zip(*runs, strict=True), strict=True)}


def floor_of(job: str, *arguments: object) -> dict[str, float]:
    """The CPU seconds of each step that no tool can do without, from the plain script in `floors/`."""
    one_thread = {"RAYON_NUM_THREADS": "1", "FASTOKENS_BPE_THREADS": "1"}
    return json.loads(
        measure([sys.executable, "-m", f"benchmarks.floors.{job}", *arguments], env=one_thread).output
    )


def print_budget(
    title: str, floors: Mapping[str, Mapping[str, float]], spent: Mapping[str, Sequence[float]]
) -> None:
    """`floors` has a column each, and `spent` a row of tokloom's CPU seconds in those columns."""
    steps = {step: [floor[step] for floor in floors.values()] for step in next(iter(floors.values()))}
    rows = {**steps, "**the floor**": [sum(floor.values()) for floor in floors.values()], **spent}
    print_table(
        title,
        ["CPU seconds", *floors],
        [[name, *(f"{one:.1f}" for one in row)] for name, row in rows.items()],
    )


def _resident(process: psutil.Process) -> int:
    with suppress(psutil.Error):
        return process.memory_info().rss
    return 0


def verdict(target: str, met: bool) -> str:
    return f"{target}: {'met' if met else 'MISSED'}"


def print_table(title: str, header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    print(f"\n### {title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(map(str, row))} |", flush=True)
