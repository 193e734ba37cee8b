"""`filter.exclude`: leaves out the records of a result, a file, a list of origins, or `save_seen`.

The main process holds three numbers for each of those, and two for each match.
"""

import hashlib
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from msgspec.structs import replace
from xxhash import xxh3_64_intdigest

from tokloom.core.errors import RecordError, UserError
from tokloom.core.settings import Settings, SourceSettings
from tokloom.curation.batch import text_hashes
from tokloom.curation.catalogue import Catalogue
from tokloom.curation.images import Images
from tokloom.curation.meta import Status
from tokloom.curation.minhash import LIBRARIES, sketch
from tokloom.curation.seen import (
    SEEN_KEY,
    content_key,
    images_key,
    is_seen_file,
    keys_of,
    origin_key,
    read_seen,
)
from tokloom.files import storage
from tokloom.media.clips import hash_of, stamps
from tokloom.runner.cache import Output, Result, Task
from tokloom.runner.runner import Runner
from tokloom.sources.chunks import chunk_rows, cut
from tokloom.sources.detect import probe_file
from tokloom.sources.listing import split_location
from tokloom.sources.options import ReadOptions, SourceFile
from tokloom.sources.shards import Ending, Numbering, SourceShard, ending_of, parse
from tokloom.sources.source import open_source, read_shards
from tokloom.store.arrays import Array, is_in_sorted, occurrences, offsets_of
from tokloom.store.ledger import origins_in
from tokloom.store.manifest import MANIFEST
from tokloom.store.publish import readable, stored_kind
from tokloom.store.store import Store
from tokloom.store.tables import column, numbers, take

SEEN = "seen.arrow"  # each record's `text` and `images` as hashes, and its `origin`
_ORIGIN = re.compile(r"(.+?)(?::(\d+)|\[(\d+)\])")

Place = tuple[str | None, str, str, int]  # a source or any, a file, and `line` or `index` with its value


class Excluded(NamedTuple):
    """One entry of `filter.exclude`."""

    name: str
    shards: list[Result]  # its records
    places: set[Place]  # or its origins
    seen: Array | None = None  # from `save_seen`: `keys_of` its lines

    def described(self, items: Array) -> list[tuple[str, dict[str, Any]]]:
        """What the records have matched, and what else their lines of filtered.jsonl are to say."""
        if self.seen is not None:
            keys = [content_key(*item) for item in items.tolist()] if items.ndim > 1 else [None] * len(items)
            return [("it was seen in training", {SEEN_KEY: key}) for key in keys]
        if not self.shards:
            return [("its origin is listed", {})] * len(items)
        starts = offsets_of([shard.shard.entries for shard in self.shards])
        holders = starts.searchsorted(items, "right") - 1
        origins = {at: self.shards[at].read(SEEN)["origin"] for at in np.unique(holders).tolist()}
        pairs = zip(holders.tolist(), (items - starts[holders]).tolist(), strict=True)
        return [(f"matches {origins[at][row].as_py()}", {}) for at, row in pairs]

    def for_listing(self) -> "Excluded":
        """Without what `described` does not need."""
        return self._replace(places=set(), seen=None if self.seen is None else self.seen[:0])


class Matches(NamedTuple):
    excluded: Excluded
    records: Array  # rising
    items: Array  # for each, the one of the shards' records, or the hashes of a seen one's text and media


def location_of(data: str, name: str) -> str:
    """In the data folder or, since a result does not lie there, from the working directory."""
    for path in (f"{data}/{name}", storage.absolute(name)):
        if storage.exists(path):
            return path
    raise UserError(f"filter.exclude: there is no {name}, in the data folder or here; check the path")


def _is_result(path: str) -> bool:
    return stored_kind(f"{readable(path)}/sample/records") is not None


def watched_files(data: str, name: str) -> list[Path]:
    """Those of which one changes whenever the entry does."""
    if _is_result(path := location_of(data, name)):
        return [one for inner in ("sample/records", "pack") if (one := Path(path, inner, MANIFEST)).is_file()]
    return [one for one in (Path(path), *Path(path).rglob("*")) if one.is_file()]


def open_excluded(runner: Runner, data: str, name: str, settings: Settings) -> Excluded:
    path, near = location_of(data, name), settings.sample.dedup == "near"
    libraries = LIBRARIES if near else ()
    if stored_kind(path) == "corpus":
        raise UserError(f"filter.exclude: {name} holds ids and no text; name the files that it was made from")
    if _is_result(path):
        call = runner.cached(describe_stored, "sample", libraries)
        return Excluded(name, list(runner.map(call, _stored_tasks(readable(path), near))), set())
    if is_seen_file(path):
        lines = (one for one in read_seen(path, name) if not one.seen)
        unhashed: set[Place] = {(one.source, one.file, "index", one.index) for one in lines}
        return Excluded(name, [], unhashed, keys_of(read_seen(path, name)))
    folder, inner = split_location(path)
    try:
        if inner != "." and (places := _listed_origins(folder, inner)) is not None:
            return Excluded(name, [], places)
        source = open_source(
            _reading(inner, settings),
            folder,
            objective=settings.objective,
            runner=runner,
            sound=settings.video.sound,
        )
    except UserError as error:
        raise UserError(f"filter.exclude: {error}") from None
    tasks, numbering = [], Numbering(source.name)
    for shard, ending, stamped in read_shards(runner, source, _scanned):
        tasks.append(
            Task([shard.digest, shard.first_line, numbering, stamped, near], (shard, numbering, near))
        )
        numbering = numbering.after(ending)
    call = runner.cached(describe_read, "sample", libraries)
    return Excluded(name, list(runner.map(call, tasks, memory=source.reader_memory)), set())


def _scanned(shard: SourceShard) -> tuple[SourceShard, Ending, int]:
    """With a hash of its images' stamps."""
    rows = parse(shard).table
    stamped = [stamps(shard.data, image) for images in rows["images"].to_pylist() for image in images]
    return shard.without_content(), ending_of(rows), xxh3_64_intdigest(repr(stamped).encode())


def _reading(path: str, settings: Settings) -> SourceSettings:
    """A file of records is read as the only source is, unless that is reshaped."""
    (first, *others), plain = settings.sources, SourceSettings(path=path)
    if others or first.map or first.prompt or first.answer:
        return plain
    return replace(plain, documents=first.documents, images=bool(first.images), formatted=first.formatted)


def _stored_tasks(folder: str, near: bool) -> Iterator[Task]:
    """Only the records that have a row: what a budget left out has not been seen."""
    records = Store(f"{folder}/sample/records")
    has_row = np.full(len(records), stored_kind(f"{folder}/pack") is None)
    if not has_row.all():
        pack = Store(f"{folder}/pack")
        for split in range(len(pack.shards)):
            has_row[pack.ragged(split, "pieces").values[:, 0]] = True
    for at, shard in enumerate(records.shards):
        if len(rows := np.flatnonzero(has_row[records.starts[at] : records.starts[at + 1]])):
            digests = [file.sha256 for file in shard.files.values()]
            yield Task([digests, hashlib.sha256(rows.data).hexdigest(), near], (records, at, rows, near))


def describe_stored(records: Store[Any], shard: int, rows: Array, near: bool) -> Output:
    content, origins = (take(records.read(shard, name), rows) for name in ("records.arrow", "origins.arrow"))
    return _described(content, content["images"].to_pylist(), origins, near)


def describe_read(shard: SourceShard, numbering: Numbering, near: bool) -> Output:
    """A record that cannot be read was never trained on."""
    rows, images = parse(shard).table, {}
    for at, row in enumerate(rows.select(["images", "error"]).to_pylist()):
        with suppress(RecordError):
            if row["error"] is None:
                images[at] = [hash_of(shard.data, name) for name in row["images"]]
    chosen = np.array(list(images), np.int64)
    origins = numbering.origins(rows, shard.first_line, np.zeros(len(rows), np.uint8), chosen)
    return _described(take(rows, chosen), list(images.values()), origins, near)


def _described(content: pa.Table, images: list[list[str]], origins: pa.Table, near: bool) -> Output:
    columns = {
        "text": column(text_hashes(content)[:, 0], pa.uint64()),
        "images": column(list(map(images_key, images)), pa.uint64()),
        "origin": column(list(map(str, origins_in(origins))), pa.string()),
    }
    records = list(zip(content["kind"].to_pylist(), content["text"].to_pylist(), strict=True))
    sketched = sketch(records).files if near else {}
    return Output(
        len(content), {SEEN: pa.Table.from_arrays(list(columns.values()), list(columns)), **sketched}
    )


def _listed_origins(folder: str, file: str) -> set[Place] | None:
    """None unless the file's first row is an origin, as tokloom's lists and messages give them."""
    options = ReadOptions(text_only=True, documents="line")
    entry = probe_file(
        folder, SourceFile(file, storage.size(f"{folder}/{file}") or 0, options), fields=False
    ).entry
    places = set[Place]()
    for chunk in cut(folder, entry):
        for line, row in chunk_rows(chunk):
            if place := _place(row):
                places.add(place)
            elif places:
                raise UserError(
                    f"{file}:{chunk.first_line + line}: not an origin; write FILE:LINE or FILE[INDEX]"
                )
            else:
                return None
    return places


def _place(row: Any) -> Place | None:
    row = row.get("origin", row) if isinstance(row, dict) and not row.keys() & {"text", "messages"} else row
    if isinstance(row, str) and (match := _ORIGIN.fullmatch(row.strip())) and re.search(r"\.\w+$", match[1]):
        return None, match[1], "line" if match[2] else "index", int(match[2] or match[3])
    if isinstance(row, dict) and isinstance(row.get("file"), str) and "text" not in row:
        for key in ("index", "line"):
            if str(row.get(key)).isdecimal():
                return row.get("source") or None, row["file"], key, int(row[key])
    return None


def find_excluded(
    catalogue: Catalogue,
    images: Images,
    excluded: Excluded,
    sources: list[str],
    groups: tuple[Array, Array] | None,
    keeps_copies: bool,
) -> Matches:
    """Marks the records of these sources.

    `groups` has the near-duplicates' of all records, and of its own. If the run `keeps_copies`, an unseen
    copy of a seen record stays.
    """
    is_own = np.zeros(len(catalogue.status), bool)
    for source in sources:
        is_own[catalogue.span_of(source)] = True
    wanted = is_own & (catalogue.status == Status.KEPT)
    if excluded.shards:
        texts, pictures = (
            np.concatenate([numbers(shard.read(SEEN)[name]) for shard in excluded.shards])
            for name in ("text", "images")
        )
        records, items = _matching(catalogue, images, wanted, texts, pictures, groups)
    elif (seen := excluded.seen) is not None and len(seen):
        # Another entry may have left out the very record that was seen.
        wanted |= is_own & (catalogue.status == Status.EXCLUDED)
        records, items = _matching(catalogue, images, wanted, seen[:, 0], seen[:, 1], None)
        if keeps_copies:
            records, items = _as_often_as_seen(catalogue, seen, records, items)
        elif groups:  # which would otherwise stay in a seen record's place
            similar = groups[0], groups[0][records]
            records, matched = _matching(catalogue, images, wanted, seen[items, 0], seen[items, 1], similar)
            items = items[matched]
        items = seen[items, :2]
    else:
        records = items = _at_places(catalogue, excluded, sources)
    is_new = catalogue.status[records] == Status.KEPT
    catalogue.status[records[is_new]] = Status.EXCLUDED
    return Matches(excluded, records[is_new], items[is_new])


def _matching(
    catalogue: Catalogue,
    images: Images,
    wanted: Array,
    texts: Array,
    pictures: Array,
    groups: tuple[Array, Array] | None,
) -> Array:
    """int64 (2, n): the `wanted` records with one of these texts and its pictures, rising, and which."""
    rising, found, wanted = np.sort(texts), [np.empty((2, 0), np.int64)], wanted.copy()
    # A step may have rewritten a text since it was seen, or as it was then.
    for name in ("hash", "given_hash"):
        hits = [
            entry.span.start + np.flatnonzero(wanted[entry.span] & is_in_sorted(numbers(rows[name]), rising))
            for entry in catalogue.entries
            if name in (rows := entry.rows()).column_names
        ]
        records = np.concatenate([np.empty(0, np.int64), *hits])
        found.append(_same_images(images, records, catalogue.values(name, records), texts + pictures))
        wanted[found[-1][0]] = False
    if groups:
        own, theirs = (numbered.astype(np.uint64) for numbered in groups)
        records = np.flatnonzero(wanted & np.isin(own, theirs))
        found.append(_same_images(images, records, own[records], theirs + pictures))
    return (pairs := np.hstack(found))[:, np.argsort(pairs[0])]


def _as_often_as_seen(catalogue: Catalogue, seen: Array, records: Array, items: Array) -> tuple[Array, Array]:
    """Of the copies of a record, as many as were seen: those at a seen origin, or else the first."""
    _, firsts, counts = np.unique(seen[:, 0] + seen[:, 1], return_index=True, return_counts=True)
    times = np.zeros(len(seen), np.int64)
    times[firsts] = counts
    goes = np.bincount(items, minlength=len(seen))[items] <= times[items]
    if len(copies := np.flatnonzero(~goes)):
        origins = np.fromiter(map(origin_key, origins_in(catalogue.origins(records[copies]))), np.uint64)
        is_listed = np.isin(origins + seen[items[copies], 0], seen[:, 2] + seen[:, 0])
        copies = copies[np.argsort(~is_listed, kind="stable")]
        goes[copies] = occurrences(items[copies])[0] < times[items[copies]]
    return records[goes], items[goes]


def _same_images(images: Images, records: Array, texts: Array, seen: Array) -> Array:
    """int64 (2, n): those records whose text and images are a seen one's, and the first such."""
    rows, keys = images.rows(records), texts.copy()
    hashes = images.checks["hash"].to_pylist() if len(rows.values) else []
    pictured = np.flatnonzero(rows.lengths).tolist()
    keys[pictured] += np.array(
        [images_key([hashes[row] for row in rows.entry(at)]) for at in pictured], np.uint64
    )
    rising, firsts = np.unique(seen, return_index=True)
    is_seen = is_in_sorted(keys, rising)
    return np.array([records[is_seen], firsts[rising.searchsorted(keys[is_seen])]])


def _at_places(catalogue: Catalogue, excluded: Excluded, sources: list[str]) -> Array:
    records, found, files = [], set[Place](), {place[1] for place in excluded.places}
    for entry in (entry for source in sources for entry in catalogue.entries_of(source)):
        if not files.isdisjoint(chunk.entry.file for chunk in entry.shard.chunks):
            for row, origin in enumerate(
                origins_in(entry.origins(np.arange(entry.span.stop - entry.span.start)))
            ):
                places = {
                    (source, origin.file, key, getattr(origin, key))
                    for source in (None, origin.source)
                    for key in ("index", "line")
                }
                if listed := places & excluded.places:
                    records.append(entry.span.start + row)
                    found |= listed
    if missing := sorted(excluded.places - found, key=str):
        source, file, key, number = missing[0]
        place = f"{file}:{number}" if key == "line" else f"{file}[{number}]"
        fix = "correct it or, if the data has changed, give the records themselves"
        raise UserError(
            f"filter.exclude: {excluded.name} lists {place}, which is no "
            f"record{f' of {source}' if source else ''}; {fix}"
        )
    return np.array(records, np.int64)
