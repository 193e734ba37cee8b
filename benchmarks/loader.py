"""The shuffled loader: text against a `DataLoader` over `datasets`, and tiles against the processor."""

import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

import tokloom
from benchmarks.images import SMOLVLM
from benchmarks.measure import ROOT, TOKLOOM, Measured, data_folder, in_turns, measure, print_table, verdict

SCRIPT = ROOT / "benchmarks/peers/loaders.py"
REPEATS = 3
TEXT_EPOCHS, TILE_EPOCHS = 5, 1
PHOTOS = 150
SHARD_BYTES = {10: 15_000_000, 1000: 24_000}  # which cut the corpus into about so many shards
WORKERS = (0, 2)
# The size of a shard is no setting, since no user needs it.
WITH_SHARD_BYTES = (
    "import sys, tokloom.runner.cache as c; c.SHARD_BYTES = int(sys.argv.pop(1)); "
    "from tokloom.cli.main import main; main()"
)


def build(command: list[object], out: Path, *changes: str) -> None:
    changes = (*changes, "sample_size=all", "save_tensors=false", "sample.val_share=0", "sample.test_share=0")
    flags = [word for change in changes for word in ("-S", change)]
    measure([*command, "--out", out, *flags], out.parent)


def write_rows(result: Path, path: Path) -> None:
    """The loader's own rows, padded, as a file for `datasets`."""
    batches = list(tokloom.loader(result, batch_size=256, shuffle=False))
    columns = {}
    for name in ("input_ids", "labels", "position_ids"):
        rows = np.concatenate([batch[name].numpy() for batch in batches])
        columns[name] = pa.FixedSizeListArray.from_arrays(rows.ravel().astype(np.int32), rows.shape[1])
    table = pa.table(columns)
    with pa.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table, 1000)


def compare(loaders: dict[str, list[object]], workers: int) -> dict[str, tuple[Measured, float]]:
    """Each loader's whole process, and the tokens or tiles a second from its first batch to its last."""
    jobs = {
        name: partial(measure, [sys.executable, SCRIPT, workers, *words]) for name, words in loaders.items()
    }
    runs = in_turns(jobs, REPEATS)
    counts, seconds = zip(*(run.output.split() for run in runs.values()), strict=True)
    assert len(set(counts)) == 1, f"the loaders gave different amounts: {counts}"
    return {
        name: (run, int(counts[0]) / float(own))
        for (name, run), own in zip(runs.items(), seconds, strict=True)
    }


def text(scratch: Path) -> None:
    loaders: dict[str, list[object]] = {}
    for count, size in SHARD_BYTES.items():
        command = [sys.executable, "-c", WITH_SHARD_BYTES, size, "run", "--preset", "corpus"]
        changes = f"data={data_folder()}/text/corpus", "pack.max_len=2048", "export.formats=[]"
        build(command, out := scratch / f"text{count}", *changes, "runtime.workers=1")
        shards = len(tokloom.load(out).stores.tokens.shards)
        loaders[f"`tokloom.loader`, {shards:,} shards"] = [TEXT_EPOCHS, "tokloom", out, 8]
    write_rows(out, scratch / "rows.arrow")
    loaders["`DataLoader` over `datasets`"] = [TEXT_EPOCHS, "datasets", scratch / "rows.arrow", 8]
    rows = []
    for workers in WORKERS:
        results = compare(loaders, workers)
        few, many, peer = (speed for _, speed in results.values())
        targets = (
            verdict(f"{few / peer:.2f} times the peer, at least 1", few >= peer),
            verdict(f"{many / few:.2f} times the row above, at least 0.8", many >= 0.8 * few),
            "",
        )
        rows += [
            [workers, name, f"{run.seconds:.1f}", f"{speed / 1e6:.1f}", target]
            for (name, (run, speed)), target in zip(results.items(), targets, strict=True)
        ]
    header = ["Workers", "Loader", "Seconds", "Million tokens a second", "Target"]
    print_table(f"{TEXT_EPOCHS} epochs of the corpus, in batches of 8 rows of 2,048", header, rows)


def tiles(scratch: Path) -> None:
    source, data = data_folder() / "flickr8k", scratch / "photos"
    data.mkdir()
    (data / "Images").symlink_to(source / "Images")
    lines = (source / "Flickr8k.token.txt").read_text().splitlines(keepends=True)
    (data / "Flickr8k.token.txt").write_text("".join([line for line in lines if "#0\t" in line][:PHOTOS]))
    changes = f"model={SMOLVLM}", "encode.encoder=pixels", "image_max_len=1088", "pack.strategy=pad"
    build([TOKLOOM, "run", "--preset", "captions"], out := scratch / "tiles", f"data={data}", *changes)
    loaders: dict[str, list[object]] = {"`tokloom.loader`": [TILE_EPOCHS, "tokloom", out, 2]}
    for backend in ("pil", "torchvision"):
        loaders[f"a collator that calls the processor, `{backend}`"] = [TILE_EPOCHS, backend, data, 2]
    rows = []
    for workers in WORKERS:
        results = compare(loaders, workers)
        own, pillow, torchvision = (speed for _, speed in results.values())
        # Only Pillow's pixels are tokloom's.
        judged = verdict(f"tokloom {own / pillow:.1f} times as fast, at least 5", own >= 5 * pillow)
        targets = "", judged, f"tokloom {own / torchvision:.1f} times as fast"
        rows += [
            [workers, name, f"{run.seconds:.1f}", f"{speed:,.0f}", target]
            for (name, (run, speed)), target in zip(results.items(), targets, strict=True)
        ]
    header = ["Workers", "Loader", "Seconds", "Tiles a second", "Target"]
    print_table(f"{PHOTOS} Flickr8k photos as SmolVLM's tiles, in batches of 2", header, rows)


def main() -> None:
    for part in (text, tiles):
        with tempfile.TemporaryDirectory() as scratch:
            part(Path(scratch))


if __name__ == "__main__":
    main()
