"""The same examples under every packing strategy: rows, padding and a picture of each."""

import io
from collections.abc import Sequence
from enum import IntEnum
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from PIL import Image, ImageDraw, ImageFont

from tokloom.core.errors import plural
from tokloom.core.settings import Strategy
from tokloom.dataset.examples import Examples
from tokloom.dataset.rows import plan_rows, row_lengths
from tokloom.packing.plan import by_sequence, widths
from tokloom.report.statistics import Statistics
from tokloom.store.arrays import Array, Ragged, offsets_of, ranges
from tokloom.store.record import SPLITS

# The comparison plans seven times, so it stops at this many rows' worth of tokens.
SAMPLE_ROWS = 1000
DRAWN_ROWS, COLUMNS = 16, 440
MEANINGS: dict[Strategy, str] = {
    "pad": "one each, padded to its batch's longest",
    "fixed": "one each, padded to the limit",
    "greedy": "in order, until one does not fit",
    "binpack": "longest first, into the first row with room",
    "balanced": "longest first, into the emptiest row",
    "best": "the fewest rows that can be found",
    "concat": "end to end, cut where a row ends",
}


class Cell(IntEnum):
    BLANK = 0
    PADDING = 1
    TEXT = 2
    IMAGE = 3


class Sketch(NamedTuple):
    """All that a picture needs of a row."""

    lengths: Sequence[int]  # of its pieces
    images: Sequence[Sequence[int]]  # each one's start and stop in the row
    width: int  # with its padding


class Packing(NamedTuple):
    strategy: Strategy
    rows: int
    padding: float
    cells: Array  # uint8 (at most DRAWN_ROWS, COLUMNS) of Cell


class Comparison(NamedTuple):
    split: str
    examples: int  # those that were planned
    of: int
    packings: list[Packing]


def compare(dataset: Examples, counted: Statistics) -> Comparison:
    """Plan a seeded sample of the first split that has examples."""
    split, lengths = min(counted.drawn, default=0), dataset.pack_array("lengths")
    drawn = counted.drawn.get(split, np.empty(0, np.int64))
    members = sum(count for (_, number), count in counted.placed.items() if number == split)
    # A long document counts for no more than a tenth of the sample, so that it cannot be all of it.
    budget = SAMPLE_ROWS * dataset.settings.max_len
    drawn = np.sort(drawn[offsets_of(np.minimum(lengths[drawn], budget // 10))[:-1] < budget])
    spans = Ragged(dataset.pack_array("spans"), dataset.media_entries.offsets).take(drawn)
    lengths, strategies = lengths[drawn], list(MEANINGS)
    if not dataset.stores.objective.packs:
        (lengths, spans), strategies = _by_role(dataset.sequence_sizes.take(drawn), spans), ["pad", "fixed"]
    elif dataset.stores.has_several:
        lengths, spans = by_sequence(dataset.sequence_sizes.take(drawn), spans)
    packings = [_packing(dataset, strategy, lengths, spans) for strategy in strategies]
    return Comparison(SPLITS[split], len(drawn), members, packings)


def _by_role(sequences: Ragged, spans: Ragged) -> tuple[Array, Ragged]:
    """The lengths and the images' spans of some records' sequences, with those of one role together."""
    lengths, spans = by_sequence(sequences, spans)
    order = np.argsort(ranges(0 * sequences.lengths, sequences.lengths), kind="stable")
    return lengths[order], spans.take(order)


def _packing(dataset: Examples, strategy: Strategy, lengths: Array, spans: Ragged) -> Packing:
    settings = replace(dataset.settings, strategy=strategy)
    pieces, offsets, _ = plan_rows(settings, lengths, spans)
    rows = Ragged(pieces, offsets)
    filled = row_lengths(rows)
    padded = widths(filled, strategy, dataset.pack.meta.batch_size, settings.max_len)
    count = min(len(filled), DRAWN_ROWS)
    # A strategy that sorts its rows needs some from all over the plan; `pad` needs whole batches.
    last = count if strategy in ("pad", "fixed") else len(filled)
    drawn = np.linspace(0, last - 1, count).round().astype(int)
    sketches = [_sketch(rows.entry(row), spans, int(padded[row])) for row in drawn]
    padding = 1 - int(filled.sum()) / int(padded.sum()) if len(filled) else 0.0
    return Packing(strategy, len(filled), padding, _cells(sketches, settings.max_len))


def _sketch(pieces: Array, spans: Ragged, width: int) -> Sketch:
    lengths, images = pieces[:, 2] - pieces[:, 1], []
    for (example, start, stop), filled in zip(pieces.tolist(), offsets_of(lengths).tolist(), strict=False):
        blocks = spans.entry(example)
        inside = (start <= blocks[:, 0]) & (blocks[:, 0] < stop)
        images += (blocks[inside] + filled - start).tolist()
    return Sketch(lengths.tolist(), images, width)


def _cells(sketches: Sequence[Sketch], full_width: int) -> Array:
    def column(position: int) -> int:
        return round(position * COLUMNS / full_width)

    cells = np.zeros((len(sketches), COLUMNS), np.uint8)
    for line, (lengths, images, width) in zip(cells, sketches, strict=True):
        edges = [column(edge) for edge in offsets_of(lengths).tolist()]
        line[: max(column(width), 1)] = Cell.PADDING
        line[: max(edges[-1], 1)] = Cell.TEXT
        for start, stop in images:
            line[column(start) : column(stop)] = Cell.IMAGE
        line[[left for left, right in pairwise(edges[1:]) if right - left > 3]] = Cell.BLANK
    return cells


COLOURS = np.array([(255, 255, 255), (218, 221, 227), (52, 112, 214), (240, 160, 48)], np.uint8)
INK, FAINT = (28, 32, 40), (96, 104, 118)
MARGIN, HEADING, PITCH, RULER = 16, 30, 10, 14


def pictures(comparison: Comparison, max_len: int) -> dict[str, bytes]:
    """PNG files by name: one for each strategy, and `all` with them side by side."""
    panels = {packing.strategy: _panel(*packing, max_len) for packing in comparison.packings}
    tiles = [*panels.values(), _legend(comparison.examples, max_len)]
    lines = [tiles[at : at + 2] for at in range(0, len(tiles), 2)]
    tops = offsets_of([max(tile.height for tile in line) for line in lines]).tolist()
    sheet = Image.new("RGB", (2 * tiles[0].width, tops[-1]), "white")
    for at, tile in enumerate(tiles):
        sheet.paste(tile, (at % 2 * tile.width, tops[at // 2]))
    return {name: _png(image) for name, image in [*panels.items(), ("all", sheet)]}


def batch_picture(title: str, rows: Sequence[Sketch]) -> bytes:
    """A PNG file of any rows."""
    padding = 1 - sum(sum(row.lengths) for row in rows) / sum(row.width for row in rows)
    width = max(row.width for row in rows)
    return _png(_panel(title, len(rows), padding, _cells(rows, width), width))


def _canvas(height: int) -> tuple[Image.Image, ImageDraw.ImageDraw]:
    image = Image.new("RGB", (COLUMNS + 2 * MARGIN, height + 2 * MARGIN), "white")
    return image, ImageDraw.Draw(image)


def _panel(title: str, rows: int, padding: float, cells: Array, width: int) -> Image.Image:
    """`width` is the tokens that the cells span."""
    image, draw = _canvas(HEADING + PITCH * len(cells) + RULER)
    baseline, small = MARGIN + HEADING + PITCH * len(cells) + RULER, ImageFont.load_default(13)
    draw.text((MARGIN, baseline), "0", FAINT, small, "ls")
    draw.text((MARGIN + COLUMNS // 2, baseline), "position in the row, in tokens", FAINT, small, "ms")
    draw.text((MARGIN + COLUMNS, baseline), f"{width:,}", FAINT, small, "rs")
    drawn = f" ({len(cells)} drawn)" if len(cells) < rows else ""
    figures = f"{plural(rows, 'row')}{drawn}, {padding:.1%} padding"
    draw.text((MARGIN, MARGIN + 18), title, INK, ImageFont.load_default(20), "ls")
    draw.text((MARGIN + COLUMNS, MARGIN + 18), figures, FAINT, ImageFont.load_default(16), "rs")
    cells = cells.repeat(PITCH, axis=0)
    cells[np.arange(len(cells)) % PITCH >= PITCH - 2] = Cell.BLANK
    image.paste(Image.fromarray(COLOURS[cells]), (MARGIN, MARGIN + HEADING))
    return image


def _legend(examples: int, max_len: int) -> Image.Image:
    (image, draw), font = _canvas(HEADING + 24), ImageFont.load_default(16)
    caption = f"The same {plural(examples, 'example')} in rows of {plural(max_len, 'token')}"
    draw.text((MARGIN, MARGIN + 18), caption, FAINT, font, "ls")
    for at, cell in enumerate((Cell.TEXT, Cell.IMAGE, Cell.PADDING)):
        left, top = MARGIN + 90 * at, MARGIN + HEADING + 2
        draw.rectangle((left, top, left + 13, top + 13), tuple(COLOURS[cell].tolist()))
        draw.text((left + 20, top + 12), cell.name.lower(), INK, font, "ls")
    return image


def _png(image: Image.Image) -> bytes:
    file = io.BytesIO()
    image.save(file, "PNG", compress_level=3)
    return file.getvalue()
