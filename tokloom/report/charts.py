"""Charts as shares of their frame, so that the page can draw them at any width with text of one size."""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np

from tokloom.core.terminal import plural
from tokloom.report.padding import Cell
from tokloom.report.plots import Plot
from tokloom.report.statistics import FILL_STEP
from tokloom.store.arrays import Array

BARS = 44
TICKS = 6


class Bar(NamedTuple):
    left: float
    width: float
    height: float
    title: str
    over: bool = False


class Chart(NamedTuple):
    ticks: list[tuple[float, str]]
    bars: Sequence[Bar] = ()
    limit: tuple[float, str] | None = None
    line: str = ""  # the points of a polyline in a square of side 100
    levels: Sequence[tuple[float, str]] = ()


def length_chart(counted: Counter[int], key: str, limit: int | None) -> Chart:
    """On a logarithmic axis, as lengths span orders of magnitude. A bar's area is its count."""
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
    heights = counts / widths / (counts / widths).max()
    bars = []
    for (start, stop), count, width, height in zip(pairwise(edges), counts, widths, heights, strict=True):
        if count:
            title, over = f"{count:,} of {start:,} to {stop - 1:,} tokens", bool(limit and start > limit)
            bars.append(Bar(position(start), width, max(height, 0.015), title, over))
    powers = range(low, high + 1, math.ceil((high - low) / TICKS))
    ticks = [(position(2**power), _short(2**power)) for power in powers]
    return Chart(ticks, bars, (position(limit + 1), f"{key} {limit:,}") if limit else None)


def _short(count: int) -> str:
    for unit, suffix in ((2**30, "G"), (2**20, "M"), (2**10, "K")):
        if count >= max(unit, 2**14):
            return f"{count // unit}{suffix}"
    return f"{count:,}"


def fill_chart(plot: Plot) -> Chart:
    most, width = max(rows for _, rows in plot.points), 1 / len(plot.points)
    bars = tuple(
        Bar(at * width, width, max(rows / most, 0.015), f"{plural(int(rows), 'row')}, from {percent}% full")
        for at, (percent, rows) in enumerate(plot.points)
        if rows
    )
    ticks = [((percent / FILL_STEP + 0.5) * width, f"{percent}%") for percent in range(0, 101, 25)]
    return Chart(ticks, bars)


def merge_chart(plot: Plot) -> Chart:
    (_, top), (last, _) = plot.points[0], plot.points[-1]
    line = " ".join(f"{100 * at / last:.2f},{100 - 100 * tokens / top:.2f}" for at, tokens in plot.points)
    ticks = [(at / last, f"{at:,}") for at in sorted({last * part // 4 for part in range(5)})]
    levels = [(share, f"{top * share:,.0f}") for share in (0.25, 0.5, 0.75, 1)]
    return Chart(ticks, line=line, levels=levels)


def cell_paths(cells: Array) -> dict[str, str]:
    """For each kind of cell, an SVG path with a horizontal stroke for each run of it."""
    paths: dict[str, list[str]] = {}
    for row, line in enumerate(cells.tolist()):
        column = 0
        for cell, run in groupby(line):
            length = len(list(run))
            if cell != Cell.BLANK:
                paths.setdefault(Cell(cell).name.lower(), []).append(f"M{column} {row}h{length}")
            column += length
    return {name: "".join(strokes) for name, strokes in paths.items()}
