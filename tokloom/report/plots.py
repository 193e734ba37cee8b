"""The tables behind the charts, which `dvc plots` reads as CSV."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from tokloom.dataset.examples import Dataset
from tokloom.report.statistics import FILL_STEP, Statistics, percentiles

BINS = 48


class Plot(NamedTuple):
    x: str
    y: str
    points: list[tuple[int, float]]

    def csv(self) -> bytes:
        return "".join(f"{x},{y}\n" for x, y in [(self.x, self.y), *self.points]).encode()


def plots(dataset: Dataset, counted: Statistics) -> dict[str, Plot]:
    """A histogram's point is where a bin starts, and its count. No plot is empty, which DVC would refuse."""
    fills = [(step * FILL_STEP, counted.fills[step]) for step in range(100 // FILL_STEP + 1)]
    curve = dataset.stores.merged.meta.curve or [(0, _tokens_per_image(dataset))]
    return {
        "lengths": Plot("tokens", "examples", _histogram(counted.lengths)),
        "fill": Plot("percent_full", "rows", list(fills)),
        "merges": Plot("merges", "tokens_per_image", curve),
    }


def _histogram(lengths: Counter[int]) -> list[tuple[int, float]]:
    """Bins are a power of two wide, so that runs share edges. The last also takes any outliers."""
    top = min(max(lengths), 2 * percentiles(lengths, [0.99])[0])
    width = 1 << (top // BINS).bit_length()
    counts = np.bincount(np.minimum(list(lengths), top) // width, list(lengths.values()))
    return [(at * width, int(count)) for at, count in enumerate(counts)]


def _tokens_per_image(dataset: Dataset) -> float:
    counts = dataset.stores.encoded.column("tokens")
    return round(float(counts[counts > 0].mean()), 2) if counts.any() else 0
