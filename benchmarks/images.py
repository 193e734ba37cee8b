"""Captioned photos from nothing to a result: against `datasets.map`, and on one, two and Dask's workers."""

import json
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

from PIL import Image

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

CROPS, MANY_CROPS = 10, 50
TILED = 200  # photos; as floats, the tiles of each take the peers 45 MB
REPEATS = 3
TARGET = 4.5
COMPILE = "from tokloom.media.image.resizing import pillows_order; pillows_order()"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def write_photos(folder: Path, crops: int = CROPS) -> int:
    """Some crops of each Flickr8k photo, each with one of that photo's captions. Returns their count."""
    source, captions = data_folder() / "flickr8k", {}
    for line in (source / "Flickr8k.token.txt").read_text().splitlines():
        name, caption = line.split("\t")
        captions.setdefault(name.partition("#")[0], []).append(caption)
    (folder / "images").mkdir(parents=True)
    with open(folder / "captions.jsonl", "w") as listing:
        for name, own in captions.items():
            photo = Image.open(source / "Images" / name)
            for at in range(crops):
                image = f"images/{at}_{name}"
                left, top = at % CROPS, (at + at // CROPS) % CROPS
                box = (left, top, photo.width - CROPS + left, photo.height - CROPS + top)
                photo.crop(box).save(folder / image, quality=90)
                print(json.dumps({"image": image, "caption": own[at % len(own)]}), file=listing)
    return len(captions) * crops


def size_of(folder: Path) -> int:
    """Bytes on disk: a file with two names counts once."""
    found = (path.stat() for path in folder.rglob("*") if path.is_file())
    return sum({status.st_ino: status.st_size for status in found}.values())


def from_nothing(command: list[object], scratch: Path) -> tuple[Measured, int]:
    """Run a command in a new, empty folder. Also returns the bytes that it left there."""
    (folder := scratch / "run").mkdir()
    measured, size = measure(command, cwd=folder), size_of(folder)
    shutil.rmtree(folder)
    return measured, size


def run_command(data: Path, *changes: str) -> list[object]:
    """`tokloom run` on all of a folder's captions."""
    changes = (f"data={data}", "sample_size=all", "save_tensors=false", "runtime.workers=2", *changes)
    return [
        TOKLOOM,
        "run",
        "--preset",
        "captions",
        "--out",
        "out",
        *(word for change in changes for word in ("-S", change)),
    ]


def compare(title: str, commands: dict[str, list[object]], count: int, rounds: int) -> dict[str, Measured]:
    """Print a table of the commands, and return each one's run."""
    written = {}

    def job(label: str) -> Measured:
        with tempfile.TemporaryDirectory() as scratch:
            measured, written[label] = from_nothing(commands[label], Path(scratch))
        return measured

    runs = in_turns({label: partial(job, label) for label in commands}, rounds)
    print_table(
        title,
        ["", "seconds", "photos a second", "peak MB", "MB written"],
        [
            [
                label,
                f"{run.seconds:.1f}",
                f"{count / run.seconds:,.0f}",
                f"{run.megabytes:,.0f}",
                f"{written[label] / 1e6:,.0f}",
            ]
            for label, run in runs.items()
        ],
    )
    return runs


def peers(data: Path, family: str, count: int) -> dict[str, list[object]]:
    """torchvision does not import beside the peers' torch, so that script runs in this environment."""
    script = ROOT / "benchmarks/peers/images_datasets.py"
    return {
        f"`datasets.map`, the official {name} processor": [python, script, data, family, name, count]
        for name, python in (("Pillow", PEERS), ("torchvision", sys.executable))
    }


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        scratch, data = Path(name), Path(name, "data")
        count = write_photos(data)
        tiled = f"encode.model={SMOLVLM}", "encode.encoder=pixels", "image_max_len=1088"
        # Neither side pays for fetching the model's files, nor tokloom for compiling its loops.
        measure([sys.executable, "-c", COMPILE])
        for changes in ((), tiled):
            from_nothing(run_command(data, *changes, "sample_size=200"), scratch)
        commands = peers(data, "qwen", count) | {
            "`tokloom run`": run_command(data),
            "`tokloom run`, one worker": run_command(data, "runtime.workers=1"),
            "`tokloom run`, Dask's workers (`local`)": run_command(data, "runtime.scheduler=local"),
        }
        title = f"{count:,} distinct photos with captions, to Qwen2-VL's patches"
        *official, two, one, dask = (run.seconds for run in compare(title, commands, count, 1).values())
        commands = peers(data, "smolvlm", TILED)
        commands["`tokloom run`"] = run_command(data, *tiled, f"sample_size={TILED}")
        runs = compare(f"{TILED} of them to SmolVLM's tiles", commands, TILED, 1)
        *official_tiles, tiles = (run.seconds for run in runs.values())

        count = write_photos(many := scratch / "many", MANY_CROPS)
        faster = list(peers(many, "qwen", count).items())[official.index(min(official))]
        commands = dict([faster, ("`tokloom run`", run_command(many))])
        peer, own = compare(f"{count:,} photos to patches", commands, count, REPEATS).values()
        print_budget(
            "Their floor",
            {f"{count:,} photos": floor_of("photos", many / "images")},
            {"`tokloom run`": [own.cpu]},
        )
    ratio = peer.seconds / own.seconds
    print_table(
        "Speed ratios",
        ["", "times as fast", "target"],
        [
            ["patches, against the faster processor", f"{ratio:.2f}", verdict(f"{TARGET}", ratio >= TARGET)],
            ["tiles, against the faster processor", f"{min(official_tiles) / tiles:.2f}", ""],
            ["two workers against one", f"{one / two:.2f}", ""],
            ["Dask against the process pool", f"{two / dask:.2f}", ""],
        ],
    )


if __name__ == "__main__":
    main()
