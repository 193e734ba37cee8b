"""From a look at the demo to packed multimodal batches: `python examples/tour.py [FOLDER]`.

Each step prints a batch's shapes and saves its picture: text is blue, images orange and padding grey.
The batches need the torch extra, and the demo's photos the demo extra.
"""

import contextlib
import io
import sys
from pathlib import Path

import tokloom
from tokloom.cli.main import main as command
from tokloom.dataset.rows import Rows
from tokloom.report.padding import Sketch, batch_picture

BATCH_SIZE = 8


def run(folder: Path, *changes: str) -> Path:
    """`tokloom run --out FOLDER -S KEY=VALUE...` on the demo's captions, without its summaries."""
    changes += (f"batch_size={BATCH_SIZE}", "save_tensors=false", f"runtime.work_dir={folder.parent}/.work")
    with contextlib.redirect_stdout(io.StringIO()):
        command(["run", "--out", str(folder), *(f"--set-param={change}" for change in changes)])
    return folder


def save(path: Path, title: str, rows: list[Sketch]) -> None:
    path.write_bytes(batch_picture(title, rows))
    positions = sum(row.width for row in rows)
    padding = positions - sum(sum(row.lengths) for row in rows)
    print(f"  {padding} of {positions} positions are padding; see {path}")


def first_batch(folder: Path, title: str) -> None:
    batch = next(iter(tokloom.loader(folder, shuffle=False)))
    for name, value in batch.items():
        if hasattr(value, "shape"):
            print(f"  {name} {tuple(value.shape)}")
    count, width = batch["input_ids"].shape
    rows = Rows(tokloom.load(folder, "train"))[:count]
    sketches = [Sketch(row.lengths, [(own.start, own.stop) for own in row.images], width) for row in rows]
    save(folder.with_suffix(".png"), title, sketches)


def tour(out: Path) -> None:
    print("1. Look at the data: an example is an image's tokens, then its caption's.")
    padded = run(out / "2-padded", "pack.strategy=pad")
    lengths = [len(example.input_ids) for example in tokloom.load(padded)]
    print(f"  {len(lengths)} examples of {min(lengths)} to {max(lengths)} tokens")
    command(["show", str(padded), "--example", "0"])

    print("\n2. Pad each batch to its longest example. One long caption widens every row.")
    first_batch(padded, "padded")

    print(
        "\n3. Set a length limit. The shapes are fixed and the padding is less, but captions lose their ends."
    )
    limited = run(out / "3-limited", "pack.strategy=fixed", "text_max_len=24", "pack.max_len=104")
    first_batch(limited, "limited")
    print(f"  {sum(example.cut for example in tokloom.load(limited))} tokens were cut off in all")

    print("\n4. Share rows instead: a knapsack. Here are the lengths 1 to 24, in rows of 100.")
    toy = list(range(1, 25))
    for strategy in ("greedy", "best"):
        rows = [[toy[index] for index in row] for row in tokloom.pack(toy, 100, strategy=strategy)]
        print(f"  {strategy} {(len(rows), 100)}: {rows}")
        save(out / f"4-{strategy}.png", strategy, [Sketch(row, [], 100) for row in rows])

    print("\n5. Pack the real examples, to a budget of tokens and one of images. Positions restart at each.")
    packed = run(out / "5-packed", "pack.strategy=best", "pack.max_len=512", "pack.max_images=6")
    first_batch(packed, "packed")
    print(f"\nEvery strategy side by side: {packed / 'report.html'}")


if __name__ == "__main__":
    tour(Path(sys.argv[1] if sys.argv[1:] else "intermediate/tour"))
