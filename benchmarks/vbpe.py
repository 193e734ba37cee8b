"""Visual BPE: the speed of training and encoding, and how many tokens each method leaves."""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from benchmarks.measure import data_folder, measure, print_table, verdict
from tokloom.files.images import open_image
from tokloom.media.image import codebook
from tokloom.media.image.pixels import joined
from tokloom.vbpe.model import VisualBPE

MERGES, SIDE, SEED = 8192, 256, 42
GRIDS = 20_000

# A process of its own for each run, so that its memory is training's alone.
TRAIN = """
import sys, time, numpy, tokloom
grids, method = numpy.load(sys.argv[1]), sys.argv[2]
tokloom.VisualBPE.train(grids[:1], 4, method=method)
start = time.perf_counter()
model = tokloom.VisualBPE.train(grids, int(sys.argv[3]), method=method)
print(time.perf_counter() - start, len(model.merges))
"""


def square(photo, side):
    return np.asarray(ImageOps.fit(photo, (side, side), Image.Resampling.BICUBIC))


def shifted_grids(photos, blocks):
    """Many real grids from few photos: no two of a photo's 64 shifts have a block in common."""
    pictures = np.stack([square(photo, SIDE + codebook.BLOCK) for photo in photos])
    shifts = list(np.ndindex(codebook.BLOCK, codebook.BLOCK))[: -(-GRIDS // len(photos))]
    grids = [codebook.apply(blocks, pictures[:, y : y + SIDE, x : x + SIDE]) for y, x in shifts]
    return np.concatenate(grids)[:GRIDS]


def training_rows(name, grids, seconds_allowed, folder):
    np.save(folder / "grids.npy", grids)
    for method in ("spatial", "being"):
        run = measure([sys.executable, "-c", TRAIN, folder / "grids.npy", method, MERGES])
        seconds, merges = map(float, run.output.split())
        met = seconds <= seconds_allowed and run.megabytes <= 2000 and merges == MERGES
        target = verdict(f"{seconds_allowed} s and 2 GB", met)
        yield f"{len(grids):,} {name}", method, f"{seconds:.1f}", f"{run.megabytes:,.0f}", target


def encoding_row(method, train, held_out):
    model = VisualBPE.train(train, MERGES, method=method)
    model.encode(held_out[0])
    start = time.perf_counter()
    for grid in held_out:
        model.encode(grid)
    each = 1000 * (time.perf_counter() - start) / len(held_out)
    return method, f"{each:.2f}", verdict("3 ms", each <= 3)


def tokens_left(train, held_out, size, method):
    model = VisualBPE.train(train, MERGES, method=method, init_size=size)
    return np.mean([len(model.encode(grid)) for grid in held_out])


def compression_row(blocks, train_pixels, held_out_pixels):
    train, held_out = codebook.apply(blocks, train_pixels), codebook.apply(blocks, held_out_pixels)
    size = len(blocks)
    spatial, being = (tokens_left(train, held_out, size, method) for method in ("spatial", "being"))
    # On grids of one row, the spatial method is plain BPE.
    flat = tokens_left(*(grids.reshape(len(grids), 1, -1) for grids in (train, held_out)), size, "spatial")
    decoded = np.stack([joined(blocks[grid]) for grid in held_out]).astype(float)
    psnr = np.mean(10 * np.log10(255**2 / ((decoded - held_out_pixels) ** 2).mean(axis=(1, 2, 3))))
    fewer = 1 - spatial / being
    target = verdict("15%", fewer >= 0.15) if size == 1024 else "none"
    return f"{size:,}", f"{psnr:.1f}", f"{spatial:.0f}", f"{flat:.0f}", f"{being:.0f}", f"{fewer:.1%}", target


def main():
    photos = [open_image(path.read_bytes()) for path in sorted((data_folder() / "flickr8k/Images").iterdir())]
    rng = np.random.default_rng(SEED)
    pixels = rng.permutation(np.stack([square(photo, SIDE) for photo in photos]))
    train, held_out = np.split(pixels, [round(0.9 * len(pixels))])
    codebooks = [codebook.fit(train, size, SEED) for size in (1024, 8192)]
    print_table(
        f"Visual BPE: tokens left of 1,024 on {len(held_out)} unseen Flickr8k photos, {MERGES:,} merges",
        ["Codes", "PSNR, dB", "spatial", "Flattened BPE", "being", "spatial below being", "Target"],
        [compression_row(blocks, train, held_out) for blocks in codebooks],
    )

    grids = shifted_grids(photos, codebooks[-1])
    runs = [
        ("of photos", grids[:1000], 5),
        ("of photos", grids, 45),
        ("of random codes", rng.integers(0, 8192, grids.shape, np.uint16), 45),
    ]
    with tempfile.TemporaryDirectory() as folder:
        print_table(
            f"Visual BPE: training {MERGES:,} merges on 32x32 grids of 8,192 codes, once compiled",
            ["Grids", "Method", "Seconds", "Peak MB", "Target"],
            [row for run in runs for row in training_rows(*run, Path(folder))],
        )
    print_table(
        f"Visual BPE: encoding with {MERGES:,} merges",
        ["Method", "ms an image", "Target"],
        [encoding_row(method, grids[:1000], grids[-1000:]) for method in ("spatial", "being")],
    )


if __name__ == "__main__":
    main()
