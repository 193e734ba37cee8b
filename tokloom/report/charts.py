"""The report's plots: as tables for DVC, and as SVG for the page."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tokloom.core.errors import plural
from tokloom.dataset.examples import Examples
from tokloom.report.padding import Cell
from tokloom.report.statistics import FILL_STEP, Statistics, percentiles
from tokloom.store.arrays import Array

BINS = 48


class Plot(NamedTuple):
    x: str
    y: str
    points: list[tuple[int, float]]

    def csv(self) -> bytes:
        return "".join(f"{x},{y}\n" for x, y in [(self.x, self.y), *self.points]).encode()


def plots(dataset: Examples, counted: Statistics) -> dict[str, Plot]:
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


def _tokens_per_image(dataset: Examples) -> float:
    counts = dataset.stores.encoded.column("tokens")
    return round(float(counts[counts > 0].mean()), 2) if counts.any() else 0


BARS = 44
TICKS, LEVELS = 6, 4  # steps along the two axes, at most
LOWEST_BAR = 0.015  # so that one record among millions still shows


class Bar(NamedTuple):
    left: float
    width: float
    height: float
    title: str
    over: bool = False
    span: tuple[int, int] = (0, 0)  # the least and the most that it counts


class Axis(NamedTuple):
    title: str
    ticks: list[tuple[float, str]]


class Chart(NamedTuple):
    x: Axis
    y: Axis
    bars: Sequence[Bar] = ()
    limit: tuple[float, str] | None = None
    line: str = ""  # the points of a polyline in a square of side 100


def _count_axis(title: str, most: float) -> tuple[Axis, int]:
    """An axis from 0 in round steps, and the value at its top."""
    steps = (digit * 10**power for power in itertools.count() for digit in (1, 2, 5))
    step = next(step for step in steps if LEVELS * step >= most)
    top = max(math.ceil(most / step), 1) * step
    return Axis(title, [(value / top, _rounded(value)) for value in range(0, top + 1, step)]), top


def _rounded(count: int) -> str:
    for unit, suffix in ((10**9, "B"), (10**6, "M"), (10**3, "k")):
        if count >= unit:
            return f"{count / unit:g}{suffix}"
    return str(count)


def length_chart(counted: Counter[int], noun: str, key: str, limit: int | None) -> Chart:
    """On a logarithmic axis, as lengths span orders of magnitude."""
    lengths = np.maximum(list(counted), 1)
    ends = [int(lengths.min()), int(lengths.max()), *([limit] if limit else [])]
    low, high = min(ends).bit_length() - 1, max(ends).bit_length()

    def position(length: int) -> float:
        return (math.log2(length) - low) / (high - low)

    # The limit is an edge too, so that no bar lies on both sides of it.
    steps = np.round(2 ** np.linspace(low, high, BARS + 1)).astype(np.int64)
    if limit:
        steps[1 + np.abs(steps[1:-1] - limit).argmin()] = limit + 1
    edges = np.unique(steps).tolist()
    bins = np.searchsorted(edges, lengths, side="right") - 1
    counts = np.bincount(bins, list(counted.values()), len(edges) - 1).astype(np.int64)
    widths = np.diff([position(edge) for edge in edges])
    y, top = _count_axis(f"{noun}s", counts.max())
    bars = []
    for (start, stop), count, width in zip(itertools.pairwise(edges), counts.tolist(), widths, strict=True):
        if count:
            span = 0 if start == 1 and 0 in counted else start, stop - 1
            title, over = f"{count:,} of {span[0]:,} to {span[1]:,} tokens", bool(limit and start > limit)
            bars.append(Bar(position(start), width, max(count / top, LOWEST_BAR), title, over, span))
    powers = range(low, high + 1, math.ceil((high - low) / TICKS))
    ticks = [(position(2**power), _short(2**power)) for power in powers]
    x = Axis("length in tokens (log scale)", ticks)
    return Chart(x, y, bars, (position(limit + 1), f"{key} {limit:,}") if limit else None)


def _short(count: int) -> str:
    for unit, suffix in ((2**30, "G"), (2**20, "M"), (2**10, "K")):
        if count >= max(unit, 2**14):
            return f"{count // unit}{suffix}"
    return f"{count:,}"


def fill_chart(plot: Plot) -> Chart:
    y, top = _count_axis("rows", max(rows for _, rows in plot.points))
    bars, width = [], 1 / len(plot.points)
    for at, (percent, rows) in enumerate(plot.points):
        if rows:
            title = f"{plural(int(rows), 'row')}, from {percent}% full"
            bars.append(Bar(at * width, width, max(rows / top, LOWEST_BAR), title))
    ticks = [((percent / FILL_STEP + 0.5) * width, f"{percent}%") for percent in range(0, 101, 25)]
    return Chart(Axis("share of the row that is filled", ticks), y, bars)


def merge_chart(plot: Plot) -> Chart:
    (_, unmerged), (last, _) = plot.points[0], plot.points[-1]
    y, top = _count_axis("tokens in an image", unmerged)
    line = " ".join(f"{100 * at / last:.2f},{100 - 100 * tokens / top:.2f}" for at, tokens in plot.points)
    ticks = [(at / last, f"{at:,}") for at in sorted({last * part // 4 for part in range(5)})]
    return Chart(Axis("merges", ticks), y, line=line)


def cell_paths(cells: Array) -> dict[str, str]:
    """For each kind of cell, an SVG path with a horizontal stroke for each run of it."""
    paths: dict[str, list[str]] = {}
    for row, line in enumerate(cells.tolist()):
        column = 0
        for cell, run in itertools.groupby(line):
            length = len(list(run))
            if cell != Cell.BLANK:
                paths.setdefault(Cell(cell).name.lower(), []).append(f"M{column} {row}h{length}")
            column += length
    return {name: "".join(strokes) for name, strokes in paths.items()}
