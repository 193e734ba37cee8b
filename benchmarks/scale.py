"""A million captions through every stage, and from measured rates an estimate of what a terabyte costs."""

import json
import os
import shutil
import sys
import tempfile
import time
from contextlib import chdir, redirect_stdout
from pathlib import Path
from typing import NamedTuple

import numpy as np
from isal import igzip
from PIL import Image

from benchmarks.corpus import write_ten_copies
from benchmarks.images import from_nothing, run_command, size_of, write_photos
from benchmarks.measure import TOKLOOM, data_folder, print_table, verdict
from tokloom.cli.main import main as tokloom

RECORDS, IMAGES = 1_000_000, 50_000
LIMIT_MB = 2000
TERABYTE = 10**12
WORKERS = 64
STORAGE = 10**9  # bytes a second; an assumption, as no shared file system is measured here


class Cost(NamedTuple):
    """For each byte of input."""

    main: float  # CPU seconds of the main process, which more workers do not shorten
    workers: float  # CPU seconds of all workers
    written: float  # bytes


def write_captions(folder: Path) -> None:
    """Flickr8k's captions, numbered to be distinct, on tiny images: here only the bookkeeping is measured."""
    lines = (data_folder() / "flickr8k/Flickr8k.token.txt").read_text().splitlines()
    captions, random = [line.split("\t")[1] for line in lines], np.random.default_rng(0)
    (folder / "images").mkdir(parents=True)
    for at in range(IMAGES):
        Image.fromarray(random.integers(0, 256, (8, 8, 3), np.uint8)).save(folder / f"images/{at}.bmp")
    with open(folder / "captions.jsonl", "w") as listing:
        for at in range(RECORDS):
            image, caption = f"images/{at * IMAGES // RECORDS}.bmp", f"{captions[at % len(captions)]} {at}"
            print(json.dumps({"image": image, "caption": caption}), file=listing)


def cost_of(command: list[object], size: int, scratch: Path) -> Cost:
    """The command runs in this process, so that its CPU time can be told from its workers'."""
    (folder := scratch / "cost").mkdir()
    main, workers = time.process_time(), sum(os.times()[2:4])
    with redirect_stdout(sys.stderr), chdir(folder):
        tokloom([str(word) for word in command[1:]])
    spent = time.process_time() - main, sum(os.times()[2:4]) - workers, size_of(folder)
    shutil.rmtree(folder)
    return Cost(*(amount / size for amount in spent))


def estimate(label: str, cost: Cost, reads: int) -> list[str]:
    seconds = {
        "the workers": cost.workers * TERABYTE / WORKERS,
        "the main process": cost.main * TERABYTE,
        "storage": (reads + cost.written) * TERABYTE / STORAGE,
    }
    return [
        label,
        f"{(cost.main + cost.workers) * TERABYTE / 3600:,.0f}",
        f"{cost.written:.1f}",
        *(f"{amount / 3600:,.1f}" for amount in seconds.values()),
        max(seconds, key=seconds.__getitem__),
        f"{cost.workers / cost.main:.0f}",
    ]


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        (corpus := scratch / "corpus").mkdir()
        write_ten_copies(corpus)
        write_captions(captions := scratch / "captions")
        write_photos(photos := scratch / "photos")
        text = [TOKLOOM, "tokenise", corpus, "out", "--output-format", "bin", "--num-workers", 2]
        text += ["--report-interval", 10**9]
        # Fetching the tokenizers is not part of any figure.
        from_nothing(run_command(photos, "sample_size=1"), scratch)
        from_nothing([*text[:2], min(corpus.glob("*.gz")), *text[3:]], scratch)

        run, size = from_nothing(run_command(captions, "sample.dedup=true", "sample.val_share=0.01"), scratch)
        met = verdict(f"under {LIMIT_MB:,} MB", run.megabytes < LIMIT_MB)
        print_table(
            f"{RECORDS:,} captions of {IMAGES:,} tiny images through every stage, two workers",
            ["seconds", "MB written", "peak MB of all processes", "target"],
            [[f"{run.seconds:.0f}", f"{size / 1e6:,.0f}", f"{run.megabytes:,.0f}", met]],
        )
        plain = sum(len(igzip.decompress(file.read_bytes())) for file in corpus.glob("*.gz"))
        rows = [
            estimate("JSON Lines to `bin`, GPT-2", cost_of(text, plain, scratch), reads=1),
            estimate("photos to patches", cost_of(run_command(photos), size_of(photos), scratch), reads=2),
        ]
    hours = [
        f"hours: {step}"
        for step in (f"{WORKERS} workers", "main process", f"storage at {STORAGE / 1e9:g} GB/s")
    ]
    print_table(
        "A terabyte of input: an estimate, scaled up from small runs",
        ["", "core-hours", "TB written", *hours, "limited by", "workers that the main process can feed"],
        rows,
    )


if __name__ == "__main__":
    main()
