"""A few examples, each image as the model gets it."""

import base64
import io
from typing import NamedTuple

import numpy as np
from PIL.Image import Resampling, fromarray

from tokloom.core.errors import plural
from tokloom.dataset.examples import IGNORE, Example, Examples
from tokloom.dataset.media import Image, Medium
from tokloom.media.image.families.smolvlm import Tiles
from tokloom.report.statistics import Statistics, draw
from tokloom.report.tokens import Word, gap, medium_tokens, words
from tokloom.store.arrays import Array
from tokloom.store.record import SPLITS, Kind, Origin
from tokloom.vbpe.model import VisualBPE

EXAMPLES = 5
STRIP_SIDE, SHOWN_STRIP = 960, 480  # of frames or a waveform, in the file and on the page
GRID_CELLS = 80 * 80  # finer lines would only hide the picture
END_TOKENS = 2**16  # of a long text, only so many are read at each end


class Room(NamedTuple):
    """How much of an example is shown."""

    words: int = 320  # of a sequence
    pictures: int = 2
    sides: int = 4
    pixels: int = 480  # a picture's longer side in the file, at most
    shown: int = 280  # and on the page


class Picture(NamedTuple):
    place: str
    note: str
    tokens: str
    jpeg: str = ""  # in base64; empty if a network's output cannot be turned back into pixels
    width: int = 0  # on the page
    rows: int = 1
    columns: int = 1
    lines: str = ""  # an SVG path, in cells
    kind: str = "image"


class Shown(NamedTuple):
    """A whole example, one of its sequences, or the prompt or an answer of a pair."""

    role: str
    length: int
    supervised: int
    cut: int
    images: int
    words: list[tuple[Word, list[int]]]  # each with its ids
    pictures: list[Picture]


class Exhibit(NamedTuple):
    number: int  # for `tokloom show --example`
    why: str
    origin: Origin
    split: str
    whole: Shown | None
    sides: list[Shown]  # these stand beside each other


def exhibits(dataset: Examples, counted: Statistics) -> list[Exhibit]:
    """Seeded draws, and the two where a mistake shows first: the most truncated and the longest."""
    if not counted.drawn:
        return []
    extremes = {-counted.longest[1]: "the longest"}
    extremes |= {-counted.most_cut[1]: "the most truncated"} if counted.most_cut[0] else {}
    drawn = draw(np.concatenate(list(counted.drawn.values())), dataset.pack.meta.seed, EXAMPLES).tolist()
    others = [record for record in drawn if record not in extremes][: EXAMPLES - len(extremes)]
    gallery, chosen = Gallery(dataset, Room()), dict.fromkeys(sorted(others), "") | extremes
    return [_exhibit(gallery, record, why) for record, why in chosen.items()]


def _exhibit(gallery: "Gallery", record: int, why: str) -> Exhibit:
    """Of a conversation with several examples it shows the last, which has all the turns."""
    dataset, stores = gallery.dataset, gallery.dataset.stores
    last = int(dataset.counts(np.array([record]))[0]) - 1 if stores.objective.packs else 0
    number = int(dataset.counts(np.flatnonzero(dataset.pack_array("fits")[:record])).sum()) + last
    heading = number, why, stores.origin(record), SPLITS[dataset.splits[record]]
    if not stores.objective.packs:
        return Exhibit(*heading, *gallery.of_roles(dataset.example(record)))
    length, (shard, at) = int(dataset.pack_array("lengths")[record]), stores.tokens.locate(record)
    if length > 2 * END_TOKENS and not last and not len(dataset.media_entries.entry(record)):
        ids, labels, supervised = _ends(dataset, record, length)
        images = []
    else:
        example = dataset.example(record, last)
        ids, labels, images, length = (
            example.input_ids,
            example.labels,
            example.media,
            len(example.input_ids),
        )
        supervised = int(np.count_nonzero(labels != IGNORE))
    shown = gallery.shown(ids, labels, images, left_out=length - len(ids))
    cut = int(stores.cuts(shard)[at])
    return Exhibit(*heading, shown._replace(supervised=supervised, cut=cut), [])


class Gallery:
    def __init__(self, dataset: Examples, room: Room) -> None:
        stores, self.dataset, self.room = dataset.stores, dataset, room
        self._merges = VisualBPE.load(f"{stores.merged.folder}/merges.json") if stores.merges else None

    def of_roles(self, example: Example) -> tuple[Shown | None, list[Shown]]:
        """The prompt that answers share, and the first few roles without it."""
        sequences, prompt, start = list(example.sequences.items())[: self.room.sides], None, 0
        if example.kind in (Kind.PAIR, Kind.LABELLED):
            start = min(int((one.labels != IGNORE).argmax()) for _, one in sequences)
            ids, labels = example.input_ids[:start], example.labels[:start]
            prompt = self.shown(ids, labels, example.media)._replace(role="prompt")
        sides = []
        for role, one in sequences:
            if example.kind == Kind.LABELLED:
                role = "desirable answer" if example.fields["label"] else "undesirable answer"
            elif example.kind == Kind.CLASSIFIED:
                role = example.label_note
            shown = self.shown(one.input_ids, one.labels, [] if prompt else one.media, start=start)
            sides.append(shown._replace(role=role, cut=one.cut))
        return prompt, sides

    def shown(
        self, ids: Array, labels: Array, media: list[Medium], *, start: int = 0, left_out: int = 0
    ) -> Shown:
        """Of `ids[start:]`, from whose middle `left_out` tokens are missing."""
        dataset, shown, shift = self.dataset, [], 0
        for word in words(dataset, ids, labels, media, self.room.words, start):
            word_ids = ids[word.start : word.stop].tolist() if word.role in ("supervised", "context") else []
            if word.role == "gap":
                shift = left_out
                shown.append((gap(word.start, word.stop + shift), word_ids))
            else:
                shown.append((word._replace(start=word.start + shift, stop=word.stop + shift), word_ids))
        drawn = media[: self.room.pictures]
        pictures = [_picture(one, medium_tokens(dataset, ids, one), self._merges, self.room) for one in drawn]
        supervised = int(np.count_nonzero(labels != IGNORE))
        return Shown("", len(ids) - start + left_out, supervised, 0, len(media), shown, pictures)


def _ends(dataset: Examples, record: int, length: int) -> tuple[Array, Array, int]:
    """A long text's ids and labels without its middle, and the supervised tokens of the whole."""
    ends = dataset.stretch(record, 0, END_TOKENS), dataset.stretch(record, length - END_TOKENS, length)
    ids, labels = map(np.concatenate, zip(*ends, strict=True))
    labels[0] = IGNORE
    starts = range(1, length, END_TOKENS)
    stretches = (dataset.stretch(record, start, min(start + END_TOKENS, length)) for start in starts)
    return ids, labels, sum(int(np.count_nonzero(some_labels != IGNORE)) for _, some_labels in stretches)


def _picture(image: Medium, tokens: str, merges: VisualBPE | None, room: Room) -> Picture:
    if not isinstance(image, Image):
        drawn = image.picture()
        jpeg = "" if drawn is None else as_jpeg(drawn, STRIP_SIDE)
        return Picture(image.place, image.note, tokens, jpeg, SHOWN_STRIP, kind=image.kind)
    encoding, pixels, (count, rows, columns) = image.encoding, image.picture(), image.grid.tolist()
    if pixels is None:
        return Picture(image.place, f"a network's {encoding.encoder}, which show no picture", tokens)
    note, unit = f"{pixels.shape[1]}×{pixels.shape[0]} pixels", "codes" if encoding.codebook else "patches"
    if encoding.processed:
        rows = columns = 1
        note += f", as given to {encoding.processed.name}"
    elif isinstance(encoding.geometry, Tiles):
        rows, columns = rows or 1, columns or 1
        note += f" in {rows * columns} tiles, then whole in one more" if count > 1 else " in one tile"
    else:
        note += f" {'rebuilt from' if encoding.codebook else 'in'} {columns}×{rows} {unit}"
    lines = "" if encoding.codebook else _grid(rows, columns)
    if merges:
        merged = image.stores.merged.entry(image.entry, "tokens")
        note += f", merged to {plural(len(merged), 'token')}"
        if merges.lossless:
            owners = merges.regions(merged, (rows, columns))
            lines = _outlines(np.where(merged[owners] >= merges.init_size, owners, -1))
    lines = lines if rows * columns <= GRID_CELLS else ""
    width = max(room.shown * pixels.shape[1] // max(pixels.shape[:2]), 1)
    return Picture(image.place, note, tokens, as_jpeg(pixels, room.pixels), width, rows, columns, lines)


def _grid(rows: int, columns: int) -> str:
    across = (f"M0 {row}h{columns}" for row in range(1, rows))
    return "".join([*across, *(f"M{column} 0v{rows}" for column in range(1, columns))])


def _outlines(owners: Array) -> str:
    """The boundaries between cells of different owners."""
    across = (f"M{x} {y + 1}h1" for y, x in np.argwhere(owners[1:] != owners[:-1]).tolist())
    down = (f"M{x + 1} {y}v1" for y, x in np.argwhere(owners[:, 1:] != owners[:, :-1]).tolist())
    return "".join([*across, *down])


def as_jpeg(pixels: Array, side: int) -> str:
    picture, file = fromarray(pixels), io.BytesIO()
    picture.thumbnail((side, side), Resampling.BOX)
    picture.save(file, "JPEG", quality=80)
    return base64.b64encode(file.getvalue()).decode()
