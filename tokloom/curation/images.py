"""The records' images and clips: which are valid, which are the same, and the store `sample/images`.

The main process holds one Arrow row for each checked path. Only images that are asked for are opened.
"""

import hashlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from tokloom.core.errors import RecordError
from tokloom.core.settings import FilterSettings
from tokloom.curation.catalogue import Catalogue
from tokloom.curation.meta import ImageCounts, Status
from tokloom.curation.perceptual_hash import perceptual_hashes, same_photos
from tokloom.curation.similar import similar_groups
from tokloom.files.archives import read_place
from tokloom.files.images import check_image
from tokloom.media.clips import (
    Clip,
    clip_hash,
    clip_of,
    files_hash,
    places_of,
    shown_name,
    stamps,
    with_frames,
)
from tokloom.media.modalities import MODALITIES, probe_clip
from tokloom.runner.cache import SHARD_IMAGES, Output, Result, Task, shard_weight, spans
from tokloom.store.arrays import Array, Ragged, offsets_of, ranges, scramble
from tokloom.store.manifest import Shard
from tokloom.store.record import CLIPS, IMAGES, medium_of
from tokloom.store.store import read_file
from tokloom.store.tables import column, numbers, table, take
from tokloom.store.writer import StoreWriter

STAMPS_AT_ONCE = 2**15
READ_AT_ONCE = 128  # batches of checks
SHARD_CLIPS = 32  # that are checked together

# Encodes images, given as the shards of `sample/images`, and gives the hashes of those that it could.
Encode = Callable[[list[pa.Table]], set[str]]


class Images:
    def __init__(self, catalogue: Catalogue, data: str, limits: dict[str, FilterSettings]) -> None:
        """`limits` has each source's."""
        self._catalogue, self._runner, self._status, self._data = (
            catalogue,
            catalogue.runner,
            catalogue.status,
            data,
        )
        self.entries = [entry for entry in catalogue.entries if entry.summary["images"]]
        self.checks, self.limits = table(CHECKS, dict.fromkeys(CHECKS.names, ())), limits
        self._batches: list[Result] = []  # whose rows `checks` holds
        self._stamped: list[tuple[str, pa.Array]] = []  # for each of those, its files' stamps and paths
        self._hashed: list[Result] = []  # the perceptual hashes of the first of those

    def records(self, *wanted: Status) -> Array:
        """int64, rising: the records of such a status in the entries that have images."""
        parts = (
            entry.span.start + np.flatnonzero(np.isin(self._status[entry.span], wanted))
            for entry in self.entries
        )
        return np.concatenate([np.empty(0, np.int64), *parts])

    def rows(self, records: Array, *, header_only: bool = False) -> Ragged:
        """For each record, its images' rows in `checks`. Images that are new are checked first."""
        order, lengths = np.argsort(records), np.zeros(len(records), np.int32)
        rising, paths = records[order], []
        for entry in self.entries:
            span = slice(*np.searchsorted(rising, [entry.span.start, entry.span.stop]))
            if span.stop > span.start:
                in_entry = column(rising[span] - entry.span.start)
                lists = entry.rows()["images"].chunk(0).take(in_entry)
                lengths[span] = numbers(lists.value_lengths())
                paths.append(lists.flatten().cast(pa.large_string()).dictionary_encode())
        if not paths:
            return Ragged(np.empty(0, np.int32), offsets_of(lengths))
        # One dictionary for all, which begins with the paths that are checked already.
        checked = self.checks["place"].combine_chunks().dictionary_encode()
        paths = pa.chunked_array([checked, *paths]).unify_dictionaries().chunks[1:]
        self._check(paths[0].dictionary[len(checked) :], header_only)
        rows = np.concatenate([numbers(part.indices) for part in paths])
        return Ragged(rows, offsets_of(lengths)).take(np.argsort(order))

    def checks_by_entry(self, *wanted: Status) -> Iterator[tuple[int, pa.Table]]:
        """For each entry with images: its first record, and the checks of its `wanted` records' images."""
        records = self.records(*wanted)
        records = records[
            self._catalogue.values("status", records) == Status.KEPT
        ]  # the others are never opened
        rows = self.rows(records)
        for entry in self.entries:
            start, stop = rows.offsets[records.searchsorted([entry.span.start, entry.span.stop])]
            yield entry.span.start, take(self.checks, rows.values[start:stop])

    def _check(self, paths: pa.Array, header_only: bool) -> None:
        if not len(paths):
            return
        starts = range(0, len(paths), STAMPS_AT_ONCE)
        chunks = ((start, paths.slice(start, STAMPS_AT_ONCE).to_pylist()) for start in starts)
        stamped = self._runner.map(partial(stamp_batches, self._data), chunks, here=False)
        batches = [(key, paths.slice(start, length)) for some in stamped for start, length, key in some]
        results = self._checked(batches, header_only)
        self._stamped += batches
        self._batches += results
        self.checks = pa.concat_tables([self.checks, *self._tables(results)]).combine_chunks()

    def _checked(self, batches: list[tuple[str, pa.Array]], header_only: bool) -> list[Result]:
        """Each batch is its files' stamps and their paths."""
        has_clips = any(clip_of(path) for _, paths in batches for path in paths.to_pylist())
        call = self._runner.cached(check_images, "sample", ("pillow", "simplejpeg", *["av"] * has_clips))
        tasks = (
            Task([self._data, key, header_only], (self._data, paths.to_pylist(), header_only))
            for key, paths in batches
        )
        memory, batch = self._catalogue.reader_memory, self._runner.batch_for(len(batches))
        return list(self._runner.map(call, tasks, memory=memory, batch=batch))

    def _tables(self, results: list[Result]) -> Iterator[pa.Table]:
        folders = [result.folder for result in results]
        groups = (folders[start : start + READ_AT_ONCE] for start in range(0, len(folders), READ_AT_ONCE))
        return self._runner.map(_joined_checks, groups)

    def check_by_encoding(self, records: Array, encode: Encode) -> None:
        """Check their images without decoding a photo twice. The result is that of `rows`.

        Headers tell which images will be kept. Encoding those shows that they are whole, and a batch that
        has any other is checked in the usual way.
        """
        first = len(self._batches)
        self.rows(records, header_only=True)
        rows = self.rows(records[self.verdicts(records) == Status.KEPT]).values
        firsts = np.sort(np.unique(self._contents()[rows], return_index=True)[1])
        distinct = take(self.checks.select(["hash", "place", "width", "height"]), rows[firsts])
        hashes = distinct["hash"].to_pylist()
        # A slice would be sent to its worker with the whole table.
        whole = encode(
            [take(distinct, np.arange(span.start, span.stop)) for span in spans(hashes, SHARD_IMAGES)]
        )
        is_open = np.array([digest not in whole for digest in self.checks["hash"].to_pylist()], bool)
        counts = np.diff(offsets_of(is_open)[offsets_of([len(paths) for _, paths in self._stamped])])
        if again := (first + np.flatnonzero(counts[first:])).tolist():
            for at, result in zip(
                again, self._checked([self._stamped[at] for at in again], False), strict=True
            ):
                self._batches[at] = result
            self.checks = pa.concat_tables(self._tables(self._batches)).combine_chunks()

    def verdicts(self, records: Array) -> Array:
        """uint8 (N,): each record's status by its images, which must all decode and pass the filters."""
        rows, status = self.rows(records), np.full(len(records), Status.KEPT, np.uint8)

        def has_any(fails: Array) -> Array:
            return np.diff(offsets_of(fails[rows.values])[rows.offsets]) > 0

        for source, limits in self.limits.items():
            for fails in failing_sizes(self.checks, limits).values():
                span = self._catalogue.span_of(source)
                status[has_any(fails) & (span.start <= records) & (records < span.stop)] = Status.FILTERED
        status[has_any(numbers(self.checks["width"]) < 0)] = Status.REJECTED
        return status

    def content_keys(self, records: Array, *, by_look: bool = False) -> Array:
        """int64 (N,): equal for records whose images have the same bytes or look, in the same order."""
        rows = self.rows(records)
        positions = ranges(np.zeros(len(records), np.int64), rows.lengths)
        terms = scramble((positions << 32) + self.identities(by_look=by_look)[rows.values], 0)
        return np.diff(offsets_of(terms.view(np.int64))[rows.offsets])

    def _contents(self) -> Array:
        """For each row of `checks`, a number that only rows with the same bytes share."""
        return numbers(self.checks["hash"].combine_chunks().dictionary_encode().indices)

    def _photos(self) -> Array:
        """The same for copies of one photo too."""
        if not self._batches:
            return self._contents()
        tasks = (Task(batch.key, (self._data, batch)) for batch in self._batches[len(self._hashed) :])
        self._hashed += self._runner.map(
            self._runner.cached(perceptual_hashes, "sample", ("pillow",)),
            tasks,
            memory=self._catalogue.reader_memory,
        )
        is_photo = (numbers(self.checks["width"]) > 0) & ~_are_clips(self.checks)
        photos = similar_groups(self._runner, self._hashed, is_photo, same_photos)
        return np.where(is_photo, photos, len(photos) + self._contents())

    def identities(self, *, by_look: bool) -> Array:
        """For each row of `checks`, a number that only the same image, or with `by_look` photo, shares."""
        return self._photos() if by_look else self._contents()

    def relations(self, *, by_look: bool) -> Array:
        """As `identities`, but the clips of one file share a number too."""
        _, files = np.unique(numbers(self.checks["key"]), return_inverse=True)
        return np.where(_are_clips(self.checks), 2 * len(files) + files, self.identities(by_look=by_look))

    def write_images(self, splits: Array, writer: StoreWriter) -> ImageCounts:
        """Each distinct medium of the kept records once, kind by kind, given all records' splits."""
        records = self.records(Status.KEPT)
        if not len((rows := self.rows(records)).values):
            return ImageCounts(0, 0, [])
        used_in = np.repeat(splits[records], rows.lengths)
        _, firsts, image = np.unique(self._contents()[rows.values], return_index=True, return_inverse=True)
        clashes = np.flatnonzero(used_in != used_in[firsts][image])
        _, first_clashes = np.unique(image[clashes], return_index=True)
        shown = rows.values[firsts[image[clashes[np.sort(first_clashes)[:5]]]]]
        # What is held out anywhere must not shape a codebook or merges.
        np.maximum.at(used_in, firsts[image[clashes]], used_in[clashes])
        firsts.sort()
        distinct = self.checks.take(column(rows.values[firsts]))
        distinct = distinct.append_column("split", column(used_in[firsts]))
        kinds = np.array([medium_of(digest).media for digest in distinct["hash"].to_pylist()])
        clips, seconds = {}, {}
        for kind in (kind for kind in MODALITIES if kind in kinds):
            own = take(distinct, np.flatnonzero(kinds == kind))
            if kind != "image":
                clips[kind], seconds[kind] = len(own), round(float(numbers(own["seconds"]).sum()), 3)
            for span in spans(own["hash"].to_pylist(), SHARD_IMAGES):
                _write_shard(writer, kind, own[span].to_pydict())
        paths = [shown_name(self.checks["place"][row].as_py()) for row in shown]
        return ImageCounts(len(distinct), len(first_clashes), paths, clips, seconds)


def _write_shard(writer: StoreWriter, kind: str, columns: dict[str, list[Any]]) -> None:
    if kind == "image":
        writer.write_shard(len(columns["hash"]), {"images.arrow": table(IMAGES, columns)})
    else:
        rows = table(CLIPS, columns | {"place": [places_of(name)[0] for name in columns["place"]]})
        writer.add_shard(Shard(len(rows), {}, {"modality": kind}), "", {"images.arrow": rows})


def failing_sizes(checks: pa.Table, settings: FilterSettings) -> dict[str, Array]:
    """For each key that is set, bool: the checked media that it drops."""
    short, long = np.sort([numbers(checks["width"]), numbers(checks["height"])], axis=0)
    is_image, seconds = ~_are_clips(checks), numbers(checks["seconds"], 0)
    failing = {}
    if settings.min_image_side:
        failing["min_image_side"] = is_image & (short < settings.min_image_side)
    if settings.max_image_aspect:
        failing["max_image_aspect"] = is_image & (long > settings.max_image_aspect * short)
    if settings.min_seconds:  # a list of frames has no duration
        failing["min_seconds"] = (seconds > 0) & (seconds < settings.min_seconds)
    if settings.max_seconds:
        failing["max_seconds"] = seconds > settings.max_seconds
    return failing


def _are_clips(checks: pa.Table) -> Array:
    return numbers(checks["seconds"]) >= 0


# A bad medium has only its name and an error. `key` draws the split, and is 64 bits of its file's hash.
CHECKS = pa.schema(
    dict.fromkeys(["place", "error", "hash"], pa.large_string())
    | {
        "width": pa.int32(),
        "height": pa.int32(),
        "key": pa.uint64(),
        "seconds": pa.float64(),
        "clip": pa.string(),
    }
)


def stamp_batches(data: str, chunk: tuple[int, list[str]]) -> list[tuple[int, int, str]]:
    """Cut the paths from some position on into batches: each one's position, length and cache key."""
    start, paths = chunk
    batches = []
    mean = SHARD_CLIPS if any(map(clip_of, paths)) else shard_weight(SHARD_IMAGES, start)
    for span in spans(paths, mean):
        # Like DVC, this trusts a file whose size and times are unchanged; `encode` checks the bytes again.
        stamped = [(name, stamps(data, name)) for name in paths[span]]
        batches.append((start + span.start, len(stamped), hashlib.sha256(repr(stamped).encode()).hexdigest()))
    return batches


def check_images(data: str, paths: list[str], header_only: bool) -> Output:
    rows: list[tuple[object, ...]] = []
    for path in paths:
        content = None
        try:
            if clip := clip_of(path):
                rows.append((path, None, *_checked_clip(data, clip)))
                continue
            content = read_place(data, path)
            digest = hashlib.sha256(content).hexdigest()
            size = check_image(content, header_only=header_only)
            rows.append((path, None, digest, *size, int(digest[:16], 16), None, None))
        except RecordError as error:
            # An error from reading names the path already.
            where = "" if content is None else f"{', in' if ': ' in str(error) else ':'} {path[:200]}"
            rows.append((path, f"{error}{where}", "", None, None, 0, None, None))
    columns = dict(zip(CHECKS.names, zip(*rows, strict=True), strict=True))
    return Output(len(rows), {"checks.arrow": table(CHECKS, columns)}, is_passing=True)


def _joined_checks(folders: list[str]) -> pa.Table:
    return pa.concat_tables([read_file(f"{folder}/checks.arrow") for folder in folders]).combine_chunks()


def _checked_clip(data: str, clip: Clip) -> tuple[object, ...]:
    """Its columns from `hash` on."""
    clip = with_frames(data, clip)
    probed, key = probe_clip(data, clip), int(files_hash(data, clip)[:16], 16)
    return (
        clip_hash(data, clip),
        probed.width,
        probed.height,
        key,
        probed.seconds,
        msgspec.json.encode(probed),
    )
