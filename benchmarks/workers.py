"""How much of the work the workers do: speed beside gigatoken, and the main process's CPU time and memory."""

import json
import sys
import tempfile
from pathlib import Path

from huggingface_hub import hf_hub_download

from benchmarks.corpus import OFFLINE, REPEATS, median_run, write_ten_copies
from benchmarks.measure import PEERS, ROOT, TOKLOOM, data_folder, measure, print_table, verdict

MAIN_SHARE, BYTES_A_RECORD = 0.1, 32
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


def speed(corpus: Path) -> None:
    script, definition = (
        ROOT / "benchmarks/peers/corpus_gigatoken.py",
        hf_hub_download("openai-community/gpt2", "tokenizer.json"),
    )
    flags = "--output-format", "bin", "--num-workers", 2
    ours, digest = median_run(lambda out: [TOKLOOM, "tokenise", corpus, out, *flags], REPEATS, "train.bin")
    rows = [["`tokloom tokenise`", f"{ours.seconds:.1f}", f"{ours.megabytes:,.0f}", "", ""]]
    for way in ("files", "processes", "batches"):
        peer, same = median_run(
            lambda out, way=way: [PEERS, script, way, corpus, out, definition], REPEATS, "train.bin"
        )
        assert same == digest, "the tools wrote different ids"
        ratio = peer.seconds / ours.seconds
        rows.append(
            [
                f"gigatoken, `{way}`",
                f"{peer.seconds:.1f}",
                f"{peer.megabytes:,.0f}",
                f"{ratio:.2f}x",
                verdict("1x", ratio >= 1),
            ]
        )
    print_table(
        "Ten times the corpus to train.bin", ["Tool", "Seconds", "Peak MB", "tokloom's speed", "Target"], rows
    )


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
