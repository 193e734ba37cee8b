"""Rows and time of each strategy beside TRL and seqpacker, and time and memory at ten million lengths."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import tokloom
from benchmarks.measure import PEERS, ROOT, measure, print_table, verdict

MAX_LEN = 2048
# Median and sigma of log-normal lengths, and whether the target holds. Near half a row the bound is too low.
CASES = [(300, 1.0, True), (500, 0.5, True), (800, 0.25, False)]
STRATEGIES = ["best", "binpack", "balanced", "greedy"]
HEADER = ["Packer", "Rows", "Above the bound", "Seconds", "Peak MB", "Target"]


def pack_file(path: str, max_len: int, strategy: str) -> None:
    """Print the rows and seconds as the peers' scripts do, once the rows are shown to be valid."""
    lengths, pack = np.load(path), tokloom.pack
    start = time.perf_counter()
    rows = pack(lengths, max_len, strategy)
    seconds = time.perf_counter() - start
    assert len(rows.values) == len(lengths) and np.bincount(rows.values, minlength=len(lengths)).all()
    assert np.add.reduceat(lengths[rows.values], rows.offsets[:-1]).max() <= max_len
    print(len(rows), seconds)


def seqpacker_python() -> Path | None:
    for python in (PEERS, ROOT / ".venv-seqpacker/bin/python"):
        if (
            python.exists()
            and not subprocess.run([python, "-c", "import seqpacker"], capture_output=True).returncode
        ):
            return python
    return None


def compare(count: int, median: int, sigma: float, *, target: bool, with_trl: bool) -> None:
    lengths = (
        np.random.default_rng(0).lognormal(np.log(median), sigma, count).clip(1, MAX_LEN).astype(np.int64)
    )
    bound = -(-int(lengths.sum()) // MAX_LEN)
    with tempfile.NamedTemporaryFile(suffix=".npy") as file:
        np.save(file.name, lengths)
        given = [file.name, MAX_LEN]
        commands = {
            f"`{name}`": [sys.executable, "-m", "benchmarks.packing", *given, name] for name in STRATEGIES
        }
        if with_trl:
            commands["TRL best-fit"] = [PEERS, "benchmarks/peers/packing_trl.py", *given]
        if python := seqpacker_python():
            commands["seqpacker"] = [python, "benchmarks/peers/packing_seqpacker.py", *given]
        table = []
        for name, command in commands.items():
            run = measure(command)
            rows, seconds = map(float, run.output.split()[-2:])
            excess = rows / bound - 1
            met = excess <= 0.0005 and seconds < 2
            goal = verdict("within 0.05% in under 2 s", met) if target and name == "`best`" else ""
            table.append(
                [name, f"{rows:,.0f}", f"{excess:.3%}", f"{seconds:.2f}", f"{run.megabytes:,.0f}", goal]
            )
    if not python:
        table.append(["seqpacker", "not installed; see docs/packing.md", "", "", "", ""])
    print_table(
        f"Packing {count:,} lengths (median {median}, sigma {sigma}) into rows of {MAX_LEN:,}", HEADER, table
    )


def main() -> None:
    for median, sigma, target in CASES:
        compare(1_000_000, median, sigma, target=target, with_trl=True)
    compare(10_000_000, 300, 1.0, target=False, with_trl=False)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        pack_file(sys.argv[1], int(sys.argv[2]), sys.argv[3])
    else:
        main()
