"""The first pass of `sample`: what each record is, and which records are kept."""

import hashlib
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tokloom.core.errors import RecordError, UserError
from tokloom.curation.choice import identities, repeats, sample_order, text_hashes
from tokloom.files.places import read_place, stamp
from tokloom.files.storage import revision
from tokloom.runner.boundaries import SHARD_IMAGES, spans
from tokloom.runner.memory import text_memory
from tokloom.runner.runner import Output, Result, Runner, Task
from tokloom.sources.source import Piece, Source, pieces, read
from tokloom.store.arrays import Array
from tokloom.store.record import CONTENT, Kind
from tokloom.store.tables import numbers

RECORDS = "records.arrow"


class Fate(IntEnum):
    KEPT = 0
    REJECTED = 1
    DUPLICATE = 2
    NOT_SAMPLED = 3


class Surveyed(NamedTuple):
    """A piece of a source, and the cache entry that describes its records."""

    source: Source
    digest: str
    first_line: int
    start: int  # the number of its first record, counted over all sources
    result: Result

    @property
    def span(self) -> slice:
        return slice(self.start, self.start + self.result.shard.entries)


class Checked(NamedTuple):
    hash: str
    width: int
    height: int


def source_pieces(runner: Runner, source: Source, max_files: int | None = None) -> Iterator[Piece]:
    """On a cluster the workers scan the files, so that no data passes through this process."""
    return pieces(source, runner.spread if runner.remote else None, max_files)


@contextmanager
def unchanged(sources: Iterable[Source]) -> Iterator[None]:
    """Refuse what the block made if a file changed meanwhile: it may join one's start to another's end."""
    paths = {f"{source.data}/{name}": name for source in sources for name in source.files}
    before = list(map(revision, paths))
    yield
    for (path, name), old in zip(paths.items(), before, strict=True):
        if revision(path) != old:
            raise UserError(f"{name}: changed during the run; run it again")


def records_shard(records: pa.Table, hashes: Array) -> Output:
    """A shard of the record store, from its content and that content's `text_hashes`."""
    # `tokenise` keys its work on this, so that a changed image tokenises nothing.
    text = hashlib.sha256(hashes.tobytes()).hexdigest()
    kinds = np.bincount(numbers(records["kind"]), minlength=len(Kind)).tolist()
    return Output(len(records), {RECORDS: records}, {"text": text, "kinds": kinds})


def survey_piece(piece: Piece, whole: bool) -> Output:
    """With `whole`, a piece without images also becomes a shard at once, to spare a second reading."""
    rows = read(piece)
    hashes = text_hashes(rows)
    files = {
        "rows.arrow": rows.select(["file", "line", "split", "images", "error"]),
        "hashes.npy": hashes,
        "identities.npy": identities(rows["name"].to_pylist(), hashes),
    }
    if not whole or has_images(rows):
        return Output(len(rows), files)
    shard = records_shard(rows.select(CONTENT.names), hashes)
    return Output(len(rows), {**files, **shard.files}, shard.summary)


def has_images(rows: pa.Table) -> bool:
    return any(len(chunk.values) for chunk in rows["images"].chunks)


def check_images(data: str, places: list[str]) -> Output:
    from tokloom.files.images import check_image

    found: list[tuple[str, int, int] | str] = []
    for place in places:
        try:
            content = read_place(data, place)
            try:
                found.append((hashlib.sha256(content).hexdigest(), *check_image(content)))
            except RecordError as error:
                found.append(f"{error}{', in' if ': ' in str(error) else ':'} {place[:200]}")
        except RecordError as error:
            found.append(str(error))
    return Output(len(places), {}, {"images": found})


class Survey:
    """Every record's fate, one byte each. A record is known by its number over all sources."""

    def __init__(self, runner: Runner, data: str, sources: Iterable[Source], whole: bool) -> None:
        """`whole` says that all records are wanted."""
        self._runner, self._data = runner, data
        self.pieces: list[Surveyed] = []
        self.places: dict[int, list[str]] = {}  # of the records that have images
        self.images: dict[str, Checked | str] = {}  # by place: those opened so far, or why they are bad
        fates, count = [np.empty(0, np.uint8)], 0
        for source in sources:
            met: list[tuple[str, int]] = []
            for at, result in enumerate(runner.map(survey_piece, self._tasks(source, whole, met))):
                self.pieces.append(Surveyed(source, *met[at], count, result))
                rows = result.read("rows.arrow")
                fates.append(np.array([error is not None for error in rows["error"].to_pylist()], np.uint8))
                count += len(rows)
        self.fates = np.concatenate(fates)
        self._starts = [piece.start for piece in self.pieces]

    def _tasks(self, source: Source, whole: bool, met: list[tuple[str, int]]) -> Iterator[Task]:
        for piece in source_pieces(self._runner, source):
            met.append((piece.digest, piece.first_line))
            yield Task([piece.digest, whole], (piece, whole), text_memory(piece.size), piece.oversized)

    def count(self, fate: Fate) -> int:
        return int(np.count_nonzero(self.fates == fate))

    def hashes(self, record: int) -> list[str]:
        """The content hashes of a record's images, once they are checked and sound."""
        found = (self.images[place] for place in self.places.get(record, ()))
        return [image.hash for image in found if isinstance(image, Checked)]

    def fault(self, record: int) -> str | None:
        """Why the first bad one of a record's checked images is bad."""
        found = (self.images.get(place) for place in self.places.get(record, ()))
        return next((image for image in found if isinstance(image, str)), None)

    def open_images(self, records: Array) -> Array:
        """bool (N,): whether all of each record's images decode. No other image is opened."""
        ordered = np.sort(records)
        self._load_places(ordered)
        wanted = dict.fromkeys(place for record in self._pictured(ordered) for place in self.places[record])
        places = [place for place in wanted if place not in self.images]
        batches = [places[span] for span in spans(places, SHARD_IMAGES)]
        # Like DVC, this trusts a file whose size and times are unchanged; `encode` checks the bytes again.
        tasks = (
            Task([self._data, [(place, stamp(self._data, place)) for place in batch]], (self._data, batch))
            for batch in batches
        )
        for batch, result in zip(
            batches, self._runner.map(check_images, tasks, libraries=("pillow",)), strict=True
        ):
            for place, found in zip(batch, result.shard.summary["images"], strict=True):
                self.images[place] = found if isinstance(found, str) else Checked(*found)
        bad = [record for record in self._pictured(ordered) if self.fault(record)]
        return ~np.isin(records, bad) if bad else np.ones(len(records), bool)

    def _pictured(self, records: Array) -> list[int]:
        return [record for record in records.tolist() if record in self.places] if self.places else []

    def _load_places(self, ordered: Array) -> None:
        at = 0
        while at < len(ordered):
            piece = self.pieces[bisect_right(self._starts, ordered[at]) - 1]
            stop = int(np.searchsorted(ordered, piece.span.stop))
            if has_images(rows := piece.result.read("rows.arrow")):
                places = rows["images"].to_pylist()
                found = ((record, places[record - piece.start]) for record in ordered[at:stop].tolist())
                self.places |= {record: own for record, own in found if own}
            at = stop

    def drop_duplicates(self) -> None:
        """Of records with the same text and the same images' bytes, keep the first."""

        def parts() -> Iterator[tuple[Array, Array]]:
            for piece in self.pieces:
                sound = np.flatnonzero(self.fates[piece.span] == Fate.KEPT)
                yield sound + piece.start, piece.result.read("hashes.npy")[sound]

        for records, firsts in repeats(parts, len(self.fates)):
            sound = self.open_images(records)
            self.fates[records[~sound]] = Fate.REJECTED
            records, firsts = records[sound], firsts[sound]
            if not self.places:
                self.fates[records[records != firsts]] = Fate.DUPLICATE
                continue
            seen = set()
            for record, first in zip(records.tolist(), firsts.tolist(), strict=True):
                if (content := (first, *self.hashes(record))) in seen:
                    self.fates[record] = Fate.DUPLICATE
                seen.add(content)

    def take_all(self) -> None:
        step = 2**22
        for start in range(0, len(self.fates), step):
            records = start + np.flatnonzero(self.fates[start : start + step] == Fate.KEPT)
            self.fates[records[~self.open_images(records)]] = Fate.REJECTED

    def take(self, size: int, seed: int) -> None:
        """Keep the first `size` sound records of the seeded order."""
        identity = np.concatenate([piece.result.read("identities.npy") for piece in self.pieces])
        order = sample_order(identity, seed)
        order = order[self.fates[order] == Fate.KEPT]
        self.fates[order] = Fate.NOT_SAMPLED
        rounds = 0
        while size and len(order):
            # Where round after round is spent on bad records, look further ahead than is sure to be needed.
            tried = order[: size << max(0, rounds - 8)]
            sound = self.open_images(tried)
            used = int(np.searchsorted(np.cumsum(sound), size)) + 1
            self.fates[tried[:used]] = np.where(sound[:used], Fate.KEPT, Fate.REJECTED)
            size, order, rounds = size - int(sound[:used].sum()), order[len(tried) :], rounds + 1
