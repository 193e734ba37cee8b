"""How much of the work the workers do: speed beside gigatoken, and the main process's CPU time and memory."""

import hashlib
import json
import resource
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

from huggingface_hub import hf_hub_download
from isal import igzip

from benchmarks.corpus import OFFLINE, REPEATS, write_ten_copies
from benchmarks.measure import (
    PEERS,
    ROOT,
    TOKLOOM,
    Measured,
    data_folder,
    floor_of,
    in_turns,
    measure,
    print_budget,
    print_table,
    verdict,
)

MAIN_SHARE, BYTES_A_RECORD = 0.03, 32
ONE_PASS_SPEED, STAGED_SPEED, STAGED_BYTES = 0.8, 0.6, 3.5  # times the best script's, and times train.bin
STAGES = ("sample", "tokenise", "pack", "export", "report")  # that have work in a corpus
RECORDS = (1_000_000, 10_000_000)


def commands(source: Path) -> dict[str, list[object]]:
    staged = ["run", "--preset", "corpus", "--data", source, "--out", "out", "-Sruntime.workers=2"]
    return {
        "`tokloom tokenise`, bin": ["tokenise", source, "out", "--output-format", "bin", "--num-workers", 2],
        "`tokloom run --preset corpus`, bin": staged,
    }


def usage_of(words: list[object]) -> dict[str, float]:
    """One run from an empty work cache, in a process that reports its own use and its workers'."""
    with tempfile.TemporaryDirectory() as folder:
        run = measure([sys.executable, ROOT / "benchmarks/usage.py", *words], Path(folder), OFFLINE)
    return json.loads(run.output.splitlines()[-1]) | {"seconds": run.seconds}


def to_bin(command: Callable[[Path], list[object]], digests: set[str], sizes: list[float]) -> Measured:
    """One run in an empty folder. `sizes` gets what it wrote, as a multiple of its train.bin."""
    with tempfile.TemporaryDirectory() as folder:
        before = resource.getrusage(resource.RUSAGE_CHILDREN).ru_oublock
        run = measure(command(Path(folder)), Path(folder), OFFLINE)
        written = 512 * (resource.getrusage(resource.RUSAGE_CHILDREN).ru_oublock - before)
        (train,) = Path(folder).rglob("train.bin")
        sizes.append(written / train.stat().st_size)
        with train.open("rb") as file:
            digests.add(hashlib.file_digest(file, "sha256").hexdigest())
    return run


def speed(corpus: Path) -> None:
    script = ROOT / "benchmarks/peers/corpus_gigatoken.py"
    definition = hf_hub_download("openai-community/gpt2", "tokenizer.json")
    (one_pass, staged), (one_pass_words, staged_words) = zip(*commands(corpus).items(), strict=True)
    tools: dict[str, Callable[[Path], list[object]]] = {
        one_pass: lambda _: [TOKLOOM, *one_pass_words],
        staged: lambda _: [TOKLOOM, *staged_words],
    }
    for way in ("files", "processes", "batches"):
        tools[f"gigatoken, `{way}`"] = lambda out, way=way: [PEERS, script, way, corpus, out, definition]
    digests, sizes = set[str](), {name: list[float]() for name in tools}
    # The preset holds out 1%, so its train.bin is another.
    jobs = {
        name: partial(to_bin, command, set() if name == staged else digests, sizes[name])
        for name, command in tools.items()
    }
    runs = in_turns(jobs, REPEATS)
    assert len(digests) == 1, "the tools wrote different ids"
    best, rows = min(run.seconds for name, run in runs.items() if name not in (one_pass, staged)), []
    for name, run in runs.items():
        ratio, written = best / run.seconds, median(sizes[name])
        targets = {
            one_pass: verdict(str(ONE_PASS_SPEED), ratio >= ONE_PASS_SPEED),
            staged: f"{verdict(str(STAGED_SPEED), ratio >= STAGED_SPEED)}; "
            + verdict(f"{STAGED_BYTES}x the bytes", written <= STAGED_BYTES),
        }
        figures = f"{run.seconds:.1f}", f"{ratio:.2f}", f"{run.megabytes:,.0f}", f"{written:.2f}"
        rows.append([name, *figures, targets.get(name, "")])
    header = [
        "Tool",
        "Seconds",
        "Speed, times the best script's",
        "Peak MB",
        "Written, times train.bin",
        "Target",
    ]
    print_table("Ten times the corpus to train.bin", header, rows)
    spent = {
        name: [run.cpu] for name, run in runs.items() if name in (one_pass, staged) or run.seconds == best
    }
    print_budget("Its floor", {"907 MB": floor_of("text", corpus, definition)}, spent)


def shares(corpus: Path) -> None:
    """At two sizes, since the difference between them is free of start-up."""
    sizes = data_folder() / "text/corpus", corpus
    small, large = (
        sum(len(igzip.decompress(file.read_bytes())) for file in folder.iterdir()) for folder in sizes
    )
    gigabytes, names, used = (large - small) / 1e9, list(commands(corpus)), {}
    for name in names:
        rounds = [[usage_of(commands(folder)[name]) for folder in sizes] for _ in range(REPEATS)]
        used[name] = [
            {key: median(run[key] for run in runs) for key in runs[0]} for runs in zip(*rounds, strict=True)
        ]

    def row(label: str, once: dict[str, float], tenfold: dict[str, float], stage: str = "") -> list[str]:
        figures = [label]
        for key in (f"serial {stage}".strip(), f"main {stage}".strip()):
            figures += [
                f"{value:.2f}" for value in (once[key], tenfold[key], (tenfold[key] - once[key]) / gigabytes)
            ]
        return figures

    rows = [row(name, *used[name]) for name in names]
    rows += [row(f"its `{stage}`", *used[names[1]], stage) for stage in STAGES]
    columns = [
        f"{what}, {size}"
        for what in ("Serial s", "Main's CPU s")
        for size in ("once", "ten times", "a GB more")
    ]
    print_table("What more workers would not shorten", ["", *columns], rows)
    rows = []
    for name, (once, tenfold) in used.items():
        main, workers = (tenfold[key] - once[key] for key in ("main", "workers"))
        share = main / (main + workers)
        rows.append(
            [
                name,
                f"{workers / gigabytes:.1f}",
                f"{share:.1%}",
                verdict(f"{MAIN_SHARE:.0%}", share <= MAIN_SHARE),
            ]
        )
    print_table(
        "CPU time beyond start-up", ["", "Workers' CPU s, a GB more", "Main process's share", "Target"], rows
    )


def growth(folder: Path) -> None:
    peaks: dict[str, list[float]] = {}
    for count in RECORDS:
        for start in range(len(list(folder.iterdir())) * 100_000, count, 100_000):
            lines = (
                f'{{"text": "This is record {number}, a short one."}}\n'
                for number in range(start, start + 100_000)
            )
            (folder / f"{start:08d}.jsonl").write_text("".join(lines))
        for name, words in commands(folder).items():
            peaks.setdefault(name, []).append(usage_of(words)["bytes"])
    rows = []
    for name, (small, large) in peaks.items():
        each = (large - small) / (RECORDS[1] - RECORDS[0])
        rows.append(
            [
                name,
                f"{small / 1e6:,.0f}",
                f"{large / 1e6:,.0f}",
                f"{each:.1f}",
                verdict(str(BYTES_A_RECORD), each <= BYTES_A_RECORD),
            ]
        )
    header = ["Command", "Peak MB, one million", "Peak MB, ten million", "Bytes a record", "Target"]
    print_table("The main process's memory on short records", header, rows)


def main() -> None:
    measure([TOKLOOM, "count", data_folder() / "text/corpus"])
    with tempfile.TemporaryDirectory() as corpus, tempfile.TemporaryDirectory() as records:
        write_ten_copies(Path(corpus))
        speed(Path(corpus))
        shares(Path(corpus))
        growth(Path(records))


if __name__ == "__main__":
    main()
