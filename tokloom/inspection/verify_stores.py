"""Offsets, id ranges, budgets and counts in a pipeline's stores. Each check yields the faults it finds."""

from collections.abc import Iterator
from functools import partial
from math import prod
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import asdict

from tokloom.dataset.examples import Dataset
from tokloom.dataset.rows import row_lengths
from tokloom.dataset.stores import shard_groups
from tokloom.files import storage
from tokloom.report.metrics import metrics
from tokloom.report.statistics import statistics
from tokloom.runner.workers import Shared, Workers
from tokloom.store.arrays import Ragged, offsets_of
from tokloom.store.checks import Faults, check_budget, check_count, check_ids, check_lines
from tokloom.store.manifest import MANIFEST
from tokloom.store.record import SPLITS, TRAIN
from tokloom.store.store import Store
from tokloom.vision.geometry import grid_of, shape_of, tokens_of
from tokloom.vision.processed import BLOCKS


def check_stores(dataset: Dataset, workers: Workers) -> Faults:
    yield from _check_counts(dataset)
    tasks = [(at, shards) for at, store in enumerate(dataset.all_stores()) for shards in shard_groups(store)]
    for faults in workers.map(partial(_check_shards, workers.share(dataset, Dataset.open)), tasks):
        yield from faults


def _check_counts(dataset: Dataset) -> Faults:
    stores, sampled = dataset.stores, dataset.stores.sample
    path, counts = f"{sampled.folder}/{MANIFEST}", asdict(sampled.meta.records)
    accounted = sum(counts.values()) - counts["read"]
    yield from check_count(path, "records accounted for", accounted, counts["read"])
    for fate, count in counts.items():
        by_source = sum(getattr(source.records, fate) for source in sampled.meta.sources)
        yield from check_count(path, f"records {fate} over all sources", by_source, count)
    yield from check_lines(sampled, "rejected.jsonl", counts["rejected"])
    for fate in ("filtered", "duplicates"):
        if f"{fate}.jsonl" in sampled.manifest.files:  # the first release listed neither
            yield from check_lines(sampled, f"{fate}.jsonl", counts[fate])
    for number, split in enumerate(SPLITS):
        in_split = int(np.count_nonzero(dataset.splits == number))
        yield from check_count(path, f"records in {split}", in_split, sampled.meta.splits[split])
    images = sampled.meta.images.distinct
    entries = counts["kept"], images, counts["kept"], images, images * bool(stores.merged.shards)
    for store, stated in zip(stores.by_name().values(), entries, strict=True):
        yield from check_count(f"{store.folder}/{MANIFEST}", "entries", len(store), stated)


def _check_shards(shared: Shared[Dataset], task: tuple[int, range]) -> list[str]:
    dataset, (number, shards), faults = shared.get(), task, list[str]()
    store = dataset.all_stores()[number]
    checks = {"tokenise": _check_tokens, "encode": _check_images, "vbpe": _check_merged}
    check = checks.get(store.manifest.kind)
    for shard in shards:
        shapes = list(_check_shapes(store, shard))
        faults += check(dataset, shard) if check and not shapes else shapes
    return faults


def _check_shapes(store: Store[Any], shard: int) -> Faults:
    """Offsets rise from 0 to their values' end, and every other file has a row for each entry."""
    entries, names = store.shards[shard].entries, store.shards[shard].files
    for name in names:
        path, content = store.path(shard, name), store.read(shard, name)
        if name.endswith("_offsets.npy"):
            end = len(store.read(shard, name.replace("_offsets", "")))
            rising = len(content) == entries + 1 and (np.diff(content) >= 0).all()
            if not rising or content[0] != 0 or content[-1] != end:
                yield f"{path}: not {entries + 1:,} offsets that rise from 0 to {end:,}"
        elif name.replace(".npy", "_offsets.npy") not in names or name.endswith(".arrow"):
            rows = len(store.read(shard, "ids.npy")) if name == "mask.npy" else entries
            yield from check_count(path, "entries", len(content), rows)


def _check_tokens(dataset: Dataset, shard: int) -> Faults:
    tokens = dataset.stores.tokens
    path, ids = tokens.path(shard, "ids.npy"), tokens.ragged(shard, "ids")
    yield from check_ids(path, ids.values, tokens.meta.tokenizer.vocab_size)
    lengths = ids.lengths
    if dataset.stores.has_bundles:
        sequences = tokens.ragged(shard, "sequences")
        lengths = sequences.values[:, 0]
        for column, whole in ((0, ids), (1, tokens.ragged(shard, "slots"))):
            if not np.array_equal(offsets_of(sequences.values[:, column])[sequences.offsets], whole.offsets):
                yield f"{tokens.path(shard, 'sequences.npy')}: the sequences do not add up to their records"
    yield from check_budget(path, lengths, "tokens", "text_max_len", tokens.meta.text_max_len)
    if "slots.npy" in tokens.shards[shard].files:
        slots = tokens.ragged(shard, "slots")
        if ((slots.values < 0) | (slots.values > np.repeat(ids.lengths, slots.lengths))).any():
            yield f"{tokens.path(shard, 'slots.npy')}: an image lies outside its text"


def _check_images(dataset: Dataset, shard: int) -> Faults:
    """An image's size and the budget decide its grid, and the grid how much is stored."""
    encoded, encoding = dataset.stores.encoded, dataset.stores.encoding
    assert encoding
    if encoding.processed:
        for name in BLOCKS:
            path = encoded.path(shard, f"{name}.npy")
            yield from check_ids(path, encoded.read(shard, f"{name}.npy")[:, 0], dataset.vocabulary.size)
        tokens, path = encoded.read(shard, "tokens.npy"), encoded.path(shard, "tokens.npy")
        yield from check_budget(path, tokens, "positions", "image_max_len", encoding.processed.budget)
        return
    failed, grids = encoded.failures(range(shard, shard + 1)), []
    # A shard of large pixels was cut up, so the two stores' shards need not be the same.
    for entry in range(encoded.starts[shard], encoded.starts[shard + 1]):
        size = (dataset.stores.image_field(entry, side) for side in ("width", "height"))
        grids.append((0, 0, 0) if entry in failed else grid_of(encoding, *size))
    counts = [tokens_of(encoding, grid) if grid[0] else 0 for grid in grids]
    for name, wanted in (("grid.npy", grids), ("tokens.npy", counts)):
        if not np.array_equal(encoded.read(shard, name), wanted):
            yield f"{encoded.path(shard, name)}: not what the images' sizes and image_max_len give"
    if encoding.lazy or encoding.encoder == "features":
        return
    path, values = encoded.path(shard, "values.npy"), encoded.ragged(shard, "values")
    if encoding.encoder == "codes":
        yield from check_ids(path, values.values, encoding.codebook_size)
    else:
        counts = [prod(shape_of(encoding, grid)) if grid[0] else 0 for grid in grids]
    if not np.array_equal(values.lengths, counts):
        yield f"{path}: an image does not fill its grid"


def _check_merged(dataset: Dataset, shard: int) -> Faults:
    merged, size = dataset.stores.merged, dataset.vocabulary.codes + dataset.stores.merges
    yield from check_ids(merged.path(shard, "tokens.npy"), merged.read(shard, "tokens.npy"), size)


def check_plan(dataset: Dataset, workers: Workers) -> Faults:
    """The rows hold every token of every example that fits exactly once, but for what a recipe changes."""
    shared, pack = workers.share(dataset, Dataset.open), dataset.pack
    checked = workers.map(partial(_check_sizes, shared), shard_groups(dataset.stores.records))
    if faults := list(filter(None, checked)):
        yield from faults
        return
    dropped, path = sum(reason.count for reason in pack.meta.dropped), f"{pack.folder}/{MANIFEST}"
    unplaced = int(np.count_nonzero(~pack.array("fits.npy")))
    yield from check_count(path, "records without a row", unplaced, dropped)
    yield from check_lines(pack, "dropped.jsonl", dropped)
    for faults in workers.map(partial(_check_split, shared), range(len(SPLITS))):
        yield from faults
    for key in ("rows", "tokens"):
        total = sum(getattr(split, key) for split in pack.meta.splits.values())
        yield from check_count(path, key, total, getattr(pack.meta, key))
    path = f"{dataset.stores.folder}/metrics.json"
    if storage.exists(path):
        figures = metrics(dataset, statistics(dataset, workers))
        if not _agrees(storage.read_bytes(path), figures):
            yield f"{path}: not the figures of the stores beside it"


def _agrees(stored: bytes, figures: dict[str, Any]) -> bool:
    """Other releases write other keys, so the numbers that both have are compared. All have the counts."""
    try:
        numbers = dict(_numbers(msgspec.json.decode(stored)))
    except ValueError:
        return False
    same = all(numbers.get(key, value) == value for key, value in _numbers(figures))
    return same and ("records", "read") in numbers


def _numbers(value: Any, key: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], float]]:
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from _numbers(inner, (*key, name))
    elif isinstance(value, int | float):
        yield key, value


def _check_sizes(shared: Shared[Dataset], shards: range) -> str | None:
    dataset = shared.get()
    sizes, starts = dataset.layout.sizes(shards), dataset.stores.records.starts
    records = slice(starts[shards.start], starts[shards.stop])
    offsets = dataset.image_entries.offsets[records.start : records.stop + 1]
    images, usable = slice(offsets[0], offsets[-1]), ~np.isin(np.r_[records], list(sizes.failures))
    bundled = []
    if sizes.sequences:
        first, last = dataset.sequence_sizes.offsets[[records.start, records.stop]]
        bundled.append(("sequences", slice(first, last), sizes.sequences.values))
    for name, span, wanted in (
        *bundled,
        ("lengths", records, sizes.lengths),
        ("splits", records, sizes.splits),
        ("usable", records, usable),
        ("images_offsets", slice(records.start, records.stop + 1), sizes.images.offsets + offsets[0]),
        ("images", images, sizes.images.values),
        ("spans", images, sizes.spans.values),
    ):
        if not np.array_equal(dataset.pack_array(name)[span], wanted):
            return f"{dataset.pack.folder}/{name}.npy: not what the token and image stores give"
    return None


def _check_split(shared: Shared[Dataset], split: int) -> list[str]:
    dataset, name = shared.get(), SPLITS[split]
    rows, stated = dataset.pack.ragged(split, "pieces"), dataset.pack.meta.splits[name]
    path = f"{dataset.pack.folder}/{MANIFEST}"
    return [
        *_check_rows(dataset, split, rows),
        *check_count(path, f"rows in {name}", len(rows.lengths), stated.rows),
        *check_count(path, f"tokens in {name}", int(row_lengths(rows).sum()), stated.tokens),
    ]


def _check_rows(dataset: Dataset, split: int, rows: Ragged) -> Faults:
    path, lengths = dataset.pack.path(split, "pieces.npy"), dataset.pack_array("lengths")
    members = dataset.pack_array("fits") & (dataset.splits == split)
    mixed = dataset.pack.meta.mix and split == TRAIN
    (records, starts, stops), settings = rows.values.T, dataset.settings
    if not np.isin(records, np.flatnonzero(members)).all():
        yield f"{path}: a row holds a record that is dropped, or not of this split"
        return
    if not ((starts >= 0) & (starts < stops) & (stops <= lengths[records])).all():
        yield f"{path}: a piece lies outside its example"
        return
    yield from check_budget(path, row_lengths(rows), "tokens in a row", "pack.max_len", settings.max_len)

    # With all examples end to end, pieces and images are stretches of one line.
    edges = offsets_of(lengths)
    starts, stops = starts + edges[records], stops + edges[records]
    if dataset.stores.has_bundles:
        bounds = offsets_of(dataset.sequence_sizes.values[:, 0])
        following = bounds[bounds.searchsorted(starts, "right")]
        if (rows.lengths != 1).any() or not np.isin(starts, bounds).all() or (stops != following).any():
            yield f"{path}: a row is not one whole sequence"
    images = dataset.pack_array("spans") + np.repeat(edges[:-1], dataset.image_entries.lengths)[:, None]
    begun = np.searchsorted(images[:, 0], stops)
    if (begun != np.searchsorted(images[:, 1], stops, side="right")).any():
        yield f"{path}: a row ends inside an image"
    in_rows = np.diff(offsets_of(begun - np.searchsorted(images[:, 0], starts))[rows.offsets])
    yield from check_budget(path, in_rows, "images in a row", "pack.max_images", settings.max_images)

    # Each piece starts at its example's start or where another stops, and likewise at the other end.
    opens, closes = starts == edges[records], stops == edges[records + 1]
    joined = np.array_equal(np.sort(starts[~opens]), np.sort(stops[~closes]))
    uses = np.bincount(records[opens], minlength=len(members))
    if split == TRAIN:
        trained = np.array([(stops - starts).sum()])
        yield from check_budget(path, trained, "tokens", "pack.max_tokens", settings.max_tokens)
    if not joined or not (mixed or np.array_equal(uses, members)):
        yield f"{path}: the rows do not hold each example's tokens exactly once"
