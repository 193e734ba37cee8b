"""The tables behind the charts, which `dvc plots` reads as CSV."""

from typing import NamedTuple

import numpy as np

from tokloom.dataset.examples import Dataset
from tokloom.dataset.rows import row_lengths
from tokloom.store.arrays import Array

BINS = 48
FILL_STEP = 5


class Plot(NamedTuple):
    x: str
    y: str
    points: list[tuple[int, float]]

    def csv(self) -> bytes:
        return "".join(f"{x},{y}\n" for x, y in [(self.x, self.y), *self.points]).encode()


def plots(dataset: Dataset) -> dict[str, Plot]:
    """A histogram's point is where a bin starts, and its count. No plot is empty, which DVC would refuse."""
    lengths = dataset.pack_array("lengths")[dataset.pack_array("usable")]
    filled = [row_lengths(dataset.pack.ragged(at, "pieces")) for at in range(len(dataset.pack.shards))]
    steps = np.concatenate(filled) * 100 // dataset.settings.max_len // FILL_STEP
    rows = np.bincount(steps, minlength=100 // FILL_STEP + 1).tolist()
    curve = dataset.stores.merged.meta.get("curve") or [(0, _tokens_per_image(dataset))]
    return {
        "lengths": Plot("tokens", "examples", _histogram(lengths)),
        "fill": Plot("percent_full", "rows", [(at * FILL_STEP, count) for at, count in enumerate(rows)]),
        "merges": Plot("merges", "tokens_per_image", [(at, tokens) for at, tokens in curve]),
    }


def _histogram(lengths: Array) -> list[tuple[int, float]]:
    """Bins are a power of two wide, so that runs share edges. The last also takes any outliers."""
    top = min(int(lengths.max()), 2 * int(np.percentile(lengths, 99)))
    width = 1 << (top // BINS).bit_length()
    counts = np.bincount(np.minimum(lengths, top) // width).tolist()
    return [(at * width, count) for at, count in enumerate(counts)]


def _tokens_per_image(dataset: Dataset) -> float:
    counts = dataset.stores.encoded.column("tokens")
    return round(float(counts[counts > 0].mean()), 2) if counts.any() else 0
