"""Captioned photos from nothing to a result: against `datasets.map`, and on one, two and Dask's workers."""

import json
import shutil
import tempfile
from pathlib import Path

from PIL import Image

from benchmarks.measure import PEERS, ROOT, TOKLOOM, Measured, data_folder, measure, print_table, verdict

CROPS = 10
TARGET = 2.5


def write_photos(folder: Path) -> int:
    """Ten crops of each Flickr8k photo, each with one of that photo's captions. Returns their count."""
    source, captions = data_folder() / "flickr8k", {}
    for line in (source / "Flickr8k.token.txt").read_text().splitlines():
        name, caption = line.split("\t")
        captions.setdefault(name.partition("#")[0], []).append(caption)
    (folder / "images").mkdir(parents=True)
    with open(folder / "captions.jsonl", "w") as listing:
        for name, own in captions.items():
            photo = Image.open(source / "Images" / name)
            for at in range(CROPS):
                image = f"images/{at}_{name}"
                box = (at, at, photo.width - CROPS + at, photo.height - CROPS + at)
                photo.crop(box).save(folder / image, quality=90)
                print(json.dumps({"image": image, "caption": own[at % len(own)]}), file=listing)
    return len(captions) * CROPS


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
    return [TOKLOOM, "run", "--out", "out", *(word for change in changes for word in ("-S", change))]


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        scratch, data = Path(name), Path(name, "data")
        count = write_photos(data)
        # Neither side pays for fetching the tokenizer.
        from_nothing(run_command(data, "sample_size=1"), scratch)
        peer = [PEERS, ROOT / "benchmarks/peers/images_datasets.py", data, 2, "cache"]
        commands = {
            "`datasets.map`, official processor, two workers": peer,
            "`tokloom run`, two workers": run_command(data),
            "`tokloom run`, one worker": run_command(data, "runtime.workers=1"),
            "`tokloom run`, two Dask workers (`local`)": run_command(data, "runtime.scheduler=local"),
        }
        runs = {label: from_nothing(command, scratch) for label, command in commands.items()}
    print_table(
        f"{count:,} distinct photos with captions, to patches",
        ["", "seconds", "photos a second", "peak MB", "MB written"],
        [
            [
                label,
                f"{run.seconds:.1f}",
                f"{count / run.seconds:,.0f}",
                f"{run.megabytes:,.0f}",
                f"{size / 1e6:,.0f}",
            ]
            for label, (run, size) in runs.items()
        ],
    )
    official, two, one, dask = (run.seconds for run, _ in runs.values())
    print_table(
        "Speed ratios",
        ["", "times as fast", "target"],
        [
            [
                "tokloom against `datasets.map`",
                f"{official / two:.2f}",
                verdict(f"{TARGET}", official / two >= TARGET),
            ],
            ["two workers against one", f"{one / two:.2f}", ""],
            ["Dask against the process pool", f"{two / dask:.2f}", ""],
        ],
    )


if __name__ == "__main__":
    main()
