"""The records that differ between two results.

A shard whose files have the same hashes on both sides is not read. Only its records' splits are compared,
and whether `pack` dropped them. The main process holds about 300 bytes for each record of the other shards.
"""

import os
import re
from collections import defaultdict
from collections.abc import Hashable, Iterator
from functools import partial
from typing import NamedTuple

import msgspec
import numpy as np
from xxhash import xxh3_64, xxh3_64_intdigest

from tokloom.api import load
from tokloom.curation.batch import whole_text
from tokloom.dataset.examples import IGNORE, Examples
from tokloom.dataset.media import Image, Medium, TimedMedium
from tokloom.inspection.diff.matching import UNMATCHED, Records, match
from tokloom.inspection.diff.sides import Side
from tokloom.media.audio.features import as_float
from tokloom.media.image.encoders import encoder_of
from tokloom.runner.runner import Runner, Shared
from tokloom.store.arrays import Array, scramble
from tokloom.store.tables import numbers

# What can differ in a changed record, and the columns of DIGESTS that show it.
ASPECTS = {
    "text": ("text",),
    "ids": ("ids",),
    "labels": ("labels",),
    "images": ("image_files", "pixels"),
    "truncation": ("cut",),
    "fields": ("fields",),
}
TASK_RECORDS = 20_000
TOKEN_BYTES = 8  # that are hashed for each token


class Changes(NamedTuple):
    """Pairs are int64 (n, 2): a record's entries in A and in B, or UNMATCHED where a side lacks it.

    A record that `pack` dropped is no example, so it counts as absent, although its side has an entry.
    """

    added: Array
    removed: Array
    changed: Array
    aspects: Array  # bool (len(changed), len(ASPECTS))
    moved: Array  # to another split; it may be changed too
    unchanged: int


def find_changes(side_a: Side, side_b: Side) -> Changes:
    a, b = side_a.dataset, side_b.dataset
    equal = _equal_shards(a, b)
    parts = [_of_equal_shards(a, b, shard_a, shard_b) for shard_a, shard_b in equal.items()]
    basis = _basis(a, b)
    digests_a, digests_b = _digests((side_a, side_b), (set(equal), set(equal.values())), basis)
    in_b = match(_records(digests_a, basis), _records(digests_b, basis))
    old, new = digests_a[in_b != UNMATCHED], digests_b[in_b[in_b != UNMATCHED]]
    aspects = [np.any([old[name] != new[name] for name in names], axis=0) for names in ASPECTS.values()]
    parts.append(_of_pairs(a, b, np.column_stack([old["record"], new["record"]]), np.column_stack(aspects)))

    only_a = digests_a["record"][in_b == UNMATCHED]
    only_b = np.setdiff1d(digests_b["record"], new["record"])
    only_a, only_b = only_a[a.pack_array("fits")[only_a]], only_b[b.pack_array("fits")[only_b]]
    added = [np.column_stack([np.full_like(only_b, UNMATCHED), only_b]), *(part.added for part in parts)]
    removed = [np.column_stack([only_a, np.full_like(only_a, UNMATCHED)]), *(part.removed for part in parts)]
    changed = np.concatenate([part.changed for part in parts])
    order = np.argsort(changed[:, 1])
    return Changes(
        _sorted(added, 1),
        _sorted(removed, 0),
        changed[order],
        np.concatenate([part.aspects for part in parts])[order],
        _sorted([part.moved for part in parts], 1),
        sum(part.unchanged for part in parts),
    )


def _sorted(parts: list[Array], side: int) -> Array:
    pairs = np.concatenate(parts)
    return pairs[np.argsort(pairs[:, side])]


def _of_pairs(a: Examples, b: Examples, pairs: Array, aspects: Array) -> Changes:
    in_a, in_b = a.pack_array("fits")[pairs[:, 0]], b.pack_array("fits")[pairs[:, 1]]
    changed = in_a & in_b & aspects.any(axis=1)
    moved = in_a & in_b & (a.splits[pairs[:, 0]] != b.splits[pairs[:, 1]])
    unchanged = int(np.count_nonzero(in_a & in_b & ~changed & ~moved))
    added, removed = pairs[in_b & ~in_a], pairs[in_a & ~in_b]
    return Changes(added, removed, pairs[changed], aspects[changed], pairs[moved], unchanged)


def _of_equal_shards(a: Examples, b: Examples, shard_a: int, shard_b: int) -> Changes:
    firsts = a.stores.records.starts[shard_a], b.stores.records.starts[shard_b]
    pairs = np.arange(a.stores.records.shards[shard_a].entries)[:, None] + np.array(firsts)
    return _of_pairs(a, b, pairs, np.zeros((len(pairs), len(ASPECTS)), bool))


def _equal_shards(a: Examples, b: Examples) -> dict[int, int]:
    """The shards of A that need not be read, each with its equal in B."""
    if _assembly(a) != _assembly(b):
        return {}
    waiting = defaultdict(list)
    for shard, key in reversed(list(enumerate(_shard_keys(b)))):
        waiting[key].append(shard)
    equal = {shard: waiting[key].pop() for shard, key in enumerate(_shard_keys(a)) if waiting[key]}
    # A changed record is matched by its neighbours, so the shards beside it are read too.
    needed_a, needed_b = _beside_others(a, set(equal)), _beside_others(b, set(equal.values()))
    return {old: new for old, new in equal.items() if old not in needed_a and new not in needed_b}


def _beside_others(dataset: Examples, equal: set[int]) -> set[int]:
    others = set(range(len(dataset.stores.records.shards))) - equal
    return {shard + step for shard in others for step in (-1, 1)}


def _assembly(dataset: Examples) -> object:
    """All that decides an example besides the files of its two shards."""
    stores = dataset.stores
    text = dataset.is_one_pass, dataset.layout.append_eos, dataset.vocabulary.eos_id, stores.tokenizer.head
    if not (stores.encoding or stores.clips):
        return text, stores.tokens.meta.classes
    markers = stores.tokenizer.sha256, dataset.vocabulary, dataset.settings.image_prompt
    images = stores.encoding, stores.clips, stores.encoded.meta.versions, stores.merged.manifest.files
    return text, markers, images, stores.tokens.meta.train_on


def _shard_keys(dataset: Examples) -> Iterator[Hashable]:
    stores = dataset.stores
    if not dataset.is_one_pass:
        for records, tokens in zip(stores.records.shards, stores.tokens.shards, strict=True):
            yield records.files["records.arrow"], *sorted(tokens.files.items())
        return
    # Its shard is a table's file, or all the .bin files of a split with their origins.
    by_stem = defaultdict(list)
    for name, file in dataset.pack.manifest.files.items():
        by_stem[_stem(name)].append(file)
    for shard in range(len(stores.tokens.shards)):
        yield tuple(by_stem[_stem(os.path.basename(stores.tokens.path(shard, "")))])


def _stem(name: str) -> str:
    return re.split("[._]", name)[0]


class Basis(NamedTuple):
    """What both sides have, and can therefore be compared by."""

    texts: bool
    image_values: bool  # the pixels, features or codes are stored
    sources: frozenset[str]  # their names
    clip_values: bool = False


def _basis(a: Examples, b: Examples) -> Basis:
    encodings = a.stores.encoding, b.stores.encoding
    has_values = all(encoding and not (encoding.lazy or encoding.processed) for encoding in encodings)
    if a.is_one_pass or b.is_one_pass:
        return Basis(False, has_values, frozenset())
    names_a, names_b = ({source.name for source in one.stores.sample.meta.sources} for one in (a, b))
    return Basis(
        True,
        has_values,
        frozenset(names_a & names_b),
        all(one.stores.clips and not one.stores.clips.lazy for one in (a, b)),
    )


def _digests(sides: tuple[Side, Side], skipped: tuple[set[int], set[int]], basis: Basis) -> list[Array]:
    """For each side, the DIGESTS of all shards but the skipped ones, sorted by file and index."""
    tasks, tokens = [], 0
    for number, side in enumerate(sides):
        starts, lengths = side.dataset.stores.records.starts, side.dataset.pack_array("lengths")
        for shard in sorted(set(range(len(starts) - 1)) - skipped[number]):
            records = range(starts[shard], starts[shard + 1])
            tasks += [
                (number, records[at : at + TASK_RECORDS]) for at in range(0, len(records), TASK_RECORDS)
            ]
            tokens += int(lengths[records.start : records.stop].sum())
    parts: list[list[Array]] = [[np.empty(0, DIGESTS)] for _ in sides]
    shared = Shared(
        [side.dataset for side in sides],
        partial(_open_all, [side.folder for side in sides]),
        TOKEN_BYTES * tokens,
    )
    with Runner.temporary() as runner:
        for (number, _), digests in zip(
            tasks, runner.map(partial(_digest, basis), tasks, shared=shared), strict=True
        ):
            parts[number].append(digests)
    joined = map(np.concatenate, parts)
    return [digests[np.lexsort((digests["index"], digests["file"]))] for digests in joined]


def _open_all(folders: list[str]) -> list[Examples]:
    return [load(folder, "all") for folder in folders]


def _digest(basis: Basis, datasets: list[Examples], task: tuple[int, range]) -> Array:
    side, records = task
    return digests_of(datasets[side], records, basis)


def _records(digests: Array, basis: Basis) -> Records:
    """Without the texts, a record's content is its ids."""
    contents = scramble(digests["text"], 0) + digests["image_files"] if basis.texts else digests["ids"]
    traits = np.column_stack([digests["text"], digests["image_files"], digests["ends"]])
    return Records(digests["file"], digests["index"], contents, traits)


ENDS = (48, 12)  # characters at each end of a text, by which it is recognised after an edit
STRETCH = 2**20  # tokens of a long document that are hashed at a time

# One element for each record. Of the hashes, 0 stands for something that the record lacks.
DIGESTS = np.dtype(
    [
        ("record", np.int64),  # its entry in the record store
        ("file", np.uint64),
        ("index", np.int64),  # in that file
        ("text", np.uint64),
        ("image_files", np.uint64),
        ("ends", np.uint64, 2 * len(ENDS)),
        ("fields", np.uint64),
        ("ids", np.uint64),
        ("labels", np.uint64),
        ("pixels", np.uint64),
        ("cut", np.int64),
    ]
)


def digests_of(dataset: Examples, records: range, basis: Basis) -> Array:
    """DIGESTS of some records of one shard. It reads their text, their tokens and their images once."""
    stores, digests = dataset.stores, np.zeros(len(records), DIGESTS)
    shard, first = stores.records.locate(records.start)
    origins = stores.records.read(shard, "origins.arrow").slice(first, len(records))
    digests["record"], digests["index"] = records, numbers(origins["index"])
    # A source's name is its path by default, so one that only this side has says nothing about a file.
    paths = zip(origins["source"].to_pylist(), origins["file"].to_pylist(), strict=True)
    digests["file"] = [
        _hash(f"{source if source in basis.sources else ''}\n{file}") for source, file in paths
    ]
    digests["cut"] = stores.cuts(shard)[first : first + len(records)]
    if basis.texts:
        rows = stores.records.read(shard, "records.arrow").slice(first, len(records)).to_pylist()
        digests["text"] = [_hash(row["text"], row["kind"]) for row in rows]
        digests["image_files"] = [_hash("".join(row["images"])) for row in rows]
        digests["fields"] = [_hash(row["fields"] or "") for row in rows]
        if stores.tokens.meta.classes:  # the same name may have another id
            digests["fields"] = [_hash(repr(stores.kept(record))) for record in records]
        digests["ends"] = [list(_ends(whole_text(row["kind"], row["text"], system=False))) for row in rows]
    has_row = dataset.pack_array("fits")[records.start : records.stop]
    by_image: dict[int, bytes] = {}
    for at in np.flatnonzero(has_row).tolist():
        hashes = _token_hashes(dataset, records[at], basis, by_image)
        digests["ids"][at], digests["labels"][at], digests["pixels"][at] = hashes
    return digests


def _hash(text: str, seed: int = 0) -> int:
    return xxh3_64_intdigest(text.encode(), seed) if text else 0


def _ends(text: str) -> Iterator[int]:
    """Case and spacing are left out, since cleaning a text often changes them everywhere."""
    head, tail = ("".join(end.casefold().split()) for end in (text[: 4 * ENDS[0]], text[-4 * ENDS[0] :]))
    for size in ENDS:
        yield from (_hash(head[:size]), _hash(tail[-size:]))


def _token_hashes(dataset: Examples, record: int, basis: Basis, by_image: dict[int, bytes]) -> list[int]:
    """Of the ids, the labels and the images that `tokloom.load` gives."""
    ids, labels, pixels = hashes = xxh3_64(), xxh3_64(), xxh3_64()
    if not dataset.stores.objective.packs or len(dataset.media_entries.entry(record)):
        for number, sequence in enumerate(dataset.sequences(record)):
            separator = b"|" if number else b""
            ids.update(separator + sequence.input_ids.tobytes())
            labels.update(separator + sequence.labels.tobytes())
            for image in sequence.media:
                if image.entry not in by_image:
                    by_image[image.entry] = _image_hash(image, basis)
                pixels.update(by_image[image.entry])
    else:
        length = int(dataset.pack_array("lengths")[record])
        for start in range(0, length, STRETCH):
            some_ids, some_labels = dataset.stretch(record, start, min(start + STRETCH, length))
            if start == 0:
                some_labels[0] = IGNORE
            ids.update(some_ids.data)
            labels.update(some_labels.data)
    return [one.intdigest() for one in hashes]


def _image_hash(image: Medium, basis: Basis) -> bytes:
    """Not of the whole encoding: a new `image_max_len` leaves an image that is below it as it was."""
    if isinstance(image, TimedMedium):
        # The decoder's version can change the values, which are compared where both sides have them.
        stored = image.stores.encoded.entry(image.entry, "values") if basis.clip_values else np.empty(0)
        values = as_float(stored) if image.kind == "audio" else stored
        return xxh3_64(msgspec.json.encode(image.plan) + xxh3_64(values.data).digest()).digest()
    assert isinstance(image, Image)
    encoding, grid = image.encoding, image.grid.tolist()
    size = encoding.processed.digest if encoding.processed else encoder_of(encoding).pixel_shape(grid)
    digest = xxh3_64(msgspec.json.encode([encoding.encoder, encoding.colours, grid, size]))
    if basis.image_values:
        digest.update(np.ascontiguousarray(image.values).data)
    else:
        digest.update(msgspec.json.encode([encoding.resample, encoding.model, encoding.codebook]))
    return digest.digest()
