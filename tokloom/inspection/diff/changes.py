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

import numpy as np

from tokloom.api import load
from tokloom.dataset.examples import Dataset
from tokloom.inspection.diff.digests import DIGESTS, Basis, digests_of
from tokloom.inspection.diff.matching import UNMATCHED, Records, match
from tokloom.inspection.diff.sides import Side
from tokloom.runner.runner import Runner, Shared
from tokloom.store.arrays import Array, scramble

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


def _of_pairs(a: Dataset, b: Dataset, pairs: Array, aspects: Array) -> Changes:
    in_a, in_b = a.pack_array("fits")[pairs[:, 0]], b.pack_array("fits")[pairs[:, 1]]
    changed = in_a & in_b & aspects.any(axis=1)
    moved = in_a & in_b & (a.splits[pairs[:, 0]] != b.splits[pairs[:, 1]])
    unchanged = int(np.count_nonzero(in_a & in_b & ~changed & ~moved))
    added, removed = pairs[in_b & ~in_a], pairs[in_a & ~in_b]
    return Changes(added, removed, pairs[changed], aspects[changed], pairs[moved], unchanged)


def _of_equal_shards(a: Dataset, b: Dataset, shard_a: int, shard_b: int) -> Changes:
    firsts = a.stores.records.starts[shard_a], b.stores.records.starts[shard_b]
    pairs = np.arange(a.stores.records.shards[shard_a].entries)[:, None] + np.array(firsts)
    return _of_pairs(a, b, pairs, np.zeros((len(pairs), len(ASPECTS)), bool))


def _equal_shards(a: Dataset, b: Dataset) -> dict[int, int]:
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


def _beside_others(dataset: Dataset, equal: set[int]) -> set[int]:
    others = set(range(len(dataset.stores.records.shards))) - equal
    return {shard + step for shard in others for step in (-1, 1)}


def _assembly(dataset: Dataset) -> object:
    """All that decides an example besides the files of its two shards."""
    stores = dataset.stores
    text = dataset.is_one_pass, dataset.layout.append_eos, dataset.vocabulary.eos_id, stores.tokenizer.head
    if stores.encoding is None:
        return text
    markers = stores.tokenizer.sha256, dataset.vocabulary, dataset.settings.image_prompt
    images = stores.encoding, stores.encoded.meta.versions, stores.merged.manifest.files
    return text, markers, images, stores.tokens.meta.train_on


def _shard_keys(dataset: Dataset) -> Iterator[Hashable]:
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


def _basis(a: Dataset, b: Dataset) -> Basis:
    encodings = a.stores.encoding, b.stores.encoding
    has_values = all(encoding and not (encoding.lazy or encoding.processed) for encoding in encodings)
    if a.is_one_pass or b.is_one_pass:
        return Basis(False, has_values, frozenset())
    names_a, names_b = ({source.name for source in one.stores.sample.meta.sources} for one in (a, b))
    return Basis(True, has_values, frozenset(names_a & names_b))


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


def _open_all(folders: list[str]) -> list[Dataset]:
    return [load(folder, "all") for folder in folders]


def _digest(basis: Basis, datasets: list[Dataset], task: tuple[int, range]) -> Array:
    side, records = task
    return digests_of(datasets[side], records, basis)


def _records(digests: Array, basis: Basis) -> Records:
    """Without the texts, a record's content is its ids."""
    contents = scramble(digests["text"], 0) + digests["image_files"] if basis.texts else digests["ids"]
    traits = np.column_stack([digests["text"], digests["image_files"], digests["ends"]])
    return Records(digests["file"], digests["index"], contents, traits)
