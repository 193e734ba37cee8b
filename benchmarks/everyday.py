"""How long the everyday commands keep a user waiting, once the tokenizer is cached."""

import os
import shlex
import shutil
import sys
import tempfile
from pathlib import Path
from statistics import median

from benchmarks.measure import TOKLOOM, Measured, measure, print_table, verdict

REPEATS = 3
TIMER = '#!/usr/bin/env bash\nTIMEFORMAT=%R\n{{ time {python} "$@" 2>&3; }} 3>&2 2>>{times}\n'


def row(name: str, runs: list[Measured], seconds: float, megabytes: float | None = None) -> list[str]:
    time, memory = median(run.seconds for run in runs), max(run.megabytes for run in runs)
    target = f"{seconds:g} s" + (f", {megabytes:g} MB" if megabytes else "")
    met = time <= seconds and memory <= (megabytes or memory)
    return [name, f"{time:.2f}", f"{memory:,.0f}", verdict(target, met)]


def stage_share(project: Path, env: dict[str, str], max_len: int) -> tuple[float, float, float]:
    """The stages' seconds over DVC's own, then both. A `python` in front of the real one times them."""
    with tempfile.TemporaryDirectory() as folder:
        timer, times = Path(folder, "python"), Path(folder, "times")
        timer.write_text(TIMER.format(python=shlex.quote(sys.executable), times=shlex.quote(str(times))))
        timer.chmod(0o755)
        command = ["dvc", "exp", "run", "-S", f"text_max_len={max_len}"]
        whole = measure(command, project, env | {"PATH": f"{folder}{os.pathsep}{env['PATH']}"}).seconds
        stages = sum(map(float, times.read_text().split()))
    return stages / (whole - stages), stages, whole - stages


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        env = {"PATH": f"{TOKLOOM.parent}{os.pathsep}{os.environ['PATH']}", "DVC_NO_ANALYTICS": "1"}

        def fresh(*words: str) -> Measured:
            shutil.rmtree(folder / ".work", ignore_errors=True)
            return measure([TOKLOOM, *words], folder)

        fresh("run", "--preset", "vbpe")  # fetches the tokenizer, and compiles the merge loops
        rows = [
            row("`tokloom --help`", [fresh("--help") for _ in range(REPEATS)], 0.3),
            row("`tokloom run`", [fresh("run") for _ in range(REPEATS)], 4, 500),
            row(
                "`tokloom run --preset vbpe`", [fresh("run", "--preset", "vbpe") for _ in range(REPEATS)], 60
            ),
        ]
        project = folder / "project"
        measure([TOKLOOM, "init", project], env=env)
        for command in (
            *(["git", "config", key, "bench@example.com"] for key in ("user.name", "user.email")),
            ["dvc", "repro"],
            ["git", "add", "--all"],
            ["git", "commit", "--message", "Start"],
        ):
            measure(command, project, env)
        # A value that was run before would come from DVC's run cache.
        changes = [f"text_max_len={64 + number}" for number in range(REPEATS)]
        runs = [measure(["dvc", "exp", "run", "-S", change], project, env) for change in changes]
        rows.append(row("`dvc exp run -S text_max_len=64`", runs, 10))
        shares = sorted(stage_share(project, env, 64 + REPEATS + number) for number in range(REPEATS))
    print_table("Everyday commands, on the demo", ["Command", "Seconds", "Peak MB", "Target"], rows)
    share, stages, own = shares[REPEATS // 2]
    print_table(
        "That experiment's time",
        ["The stages' processes", "DVC itself", "Ratio", "Target"],
        [[f"{stages:.2f}", f"{own:.2f}", f"{share:.2f}", verdict("at most 0.5", share <= 0.5)]],
    )


if __name__ == "__main__":
    main()
