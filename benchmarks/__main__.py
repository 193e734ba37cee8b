"""Every benchmark in turn, or those that are named: `python -m benchmarks corpus packing`."""

import platform
import subprocess
import sys

import psutil

from tokloom.runner.executors import cores

NAMES = (
    "corpus",
    "workers",
    "curation",
    "decontamination",
    "changes",
    "conversations",
    "images",
    "loader",
    "clips",
    "looking",
    "everyday",
    "packing",
    "training",
    "vbpe",
    "scale",
)

if __name__ == "__main__":
    memory = psutil.virtual_memory().total / 2**30
    print(
        f"{platform.machine()}, {cores()} cores, {memory:.0f} GiB, Python {platform.python_version()}",
        flush=True,
    )
    runs = [subprocess.run([sys.executable, "-m", f"benchmarks.{name}"]) for name in sys.argv[1:] or NAMES]
    sys.exit(any(run.returncode for run in runs))
