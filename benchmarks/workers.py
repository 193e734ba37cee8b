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

from benchmarks.corpus import OFFLINE, REPEATS, write_ten_copies
from benchmarks.measure import (
    PEERS,
    ROOT,
    TOKLOOM,
    Measured,
    data_folder,
    in_turns,
    measure,
    print_table,
    verdict,
)

MAIN_SHARE, BYTES_A_RECORD = 0.1, 32
STAGED_TIME, STAGED_BYTES = 2, 3.5  # times the best script's, and times train.bin
RECORDS = (1_000_000, 10_000_000)


def commands(source: Path) -> dict[str, list[object]]:
    staged = ["run", "--preset", "corpus", "--data", source, "--out", "out", "-Sruntime.workers=2"]
    return {
        "`tokloom tokenise`, bin": ["tokenise", source, "out", "--output-format", "bin", "--num-workers", 2],
        "`tokloom run --preset corpus`, bin": staged,
        "`tokloom run --preset corpus`, parquet": [*staged, "-Sexport.formats=[parquet]"],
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
    (one_pass, staged, _), (one_pass_words, staged_words, _) = zip(*commands(corpus).items(), strict=True)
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
        ratio, written = run.seconds / best, median(sizes[name])
        targets = {
            one_pass: verdict("as fast", ratio <= 1),
            staged: f"{verdict(f'{STAGED_TIME}x the time', ratio <= STAGED_TIME)}; "
            + verdict(f"{STAGED_BYTES}x the bytes", written <= STAGED_BYTES),
        }
        figures = f"{run.seconds:.1f}", f"{ratio:.2f}", f"{run.megabytes:,.0f}", f"{written:.2f}"
        rows.append([name, *figures, targets.get(name, "")])
    header = ["Tool", "Seconds", "Times the best script's", "Peak MB", "Written, times train.bin", "Target"]
    print_table("Ten times the corpus to train.bin", header, rows)


def shares(corpus: Path) -> None:
    rows = []
    for name, words in commands(corpus).items():
        usage = usage_of(words)
        share = usage["main"] / (usage["main"] + usage["workers"])
        figures = [f"{usage[key]:.1f}" for key in ("seconds", "main", "workers")]
        rows.append([name, *figures, f"{share:.1%}", verdict(f"{MAIN_SHARE:.0%}", share <= MAIN_SHARE)])
    header = ["Command", "Seconds", "Main process, CPU s", "Workers, CPU s", "Main process's share", "Target"]
    print_table("The main process's CPU time on ten times the corpus", header, rows)


def growth(folder: Path) -> None:
    peaks: dict[str, list[float]] = {}
    for count in RECORDS:
        for start in range(len(list(folder.iterdir())) * 100_000, count, 100_000):
            lines = (
                f'{{"text": "This is record {number}, a short one."}}\n'
                for number in range(start, start + 100_000)
            )
            (folder / f"{start:08d}.jsonl").write_text("".join(lines))
        for name, words in list(commands(folder).items())[:2]:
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
