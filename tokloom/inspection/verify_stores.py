"""Offsets, id ranges, budgets and counts in a pipeline's stores. Each check yields the faults it finds."""

from collections.abc import Iterator
from math import prod

import msgspec
import numpy as np

from tokloom.dataset.examples import Dataset
from tokloom.dataset.layout import Sizes
from tokloom.dataset.rows import row_lengths
from tokloom.files import storage
from tokloom.report.metrics import metrics
from tokloom.store.arrays import Array, Ragged, offsets_of
from tokloom.store.manifest import MANIFEST, to_json
from tokloom.store.record import SPLITS
from tokloom.store.store import Store
from tokloom.store.tables import numbers
from tokloom.vision.encoding import Encoding
from tokloom.vision.geometry import grid_of, shape_of, tokens_of

Faults = Iterator[str]


def check_count(path: str, what: str, found: int, stated: int) -> Faults:
    if found != stated:
        yield f"{path}: {found:,} {what} where there should be {stated:,}"


def check_ids(path: str, ids: Array, size: int) -> Faults:
    if ids.size and not 0 <= ids.min() <= ids.max() < size:
        yield f"{path}: id {ids[(ids < 0) | (ids >= size)].flat[0]} is outside 0 to {size - 1}"


def check_budget(path: str, counts: Array, what: str, key: str, limit: int | None) -> Faults:
    if limit is not None and counts.max(initial=0) > limit:
        yield f"{path}: {counts.max():,} {what}, more than {key} ({limit:,})"


def check_lines(store: Store, name: str, stated: int) -> Faults:
    with storage.open_file(f"{store.folder}/{name}") as file:
        yield from check_count(f"{store.folder}/{name}", "lines", sum(1 for _ in file), stated)


def check_stores(stores: dict[str, Store]) -> Faults:
    shapes = [fault for store in stores.values() for fault in _check_shapes(store)]
    yield from shapes or _check_counts(stores)
    if not shapes:
        yield from _check_tokens(stores["tokenise"])
        yield from _check_images(stores["sample/images"], stores["encode"], stores["vbpe"])


def _check_shapes(store: Store) -> Faults:
    """Offsets rise from 0 to their values' end, and every other file has a row for each entry."""
    for at, shard in enumerate(store.shards):
        for name in shard.files:
            path, content = store.path(at, name), store.read(at, name)
            if name.endswith("_offsets.npy"):
                end = len(store.read(at, name.replace("_offsets", "")))
                rising = len(content) == shard.entries + 1 and (np.diff(content) >= 0).all()
                if not rising or content[0] != 0 or content[-1] != end:
                    yield f"{path}: not {shard.entries + 1:,} offsets that rise from 0 to {end:,}"
            elif name.replace(".npy", "_offsets.npy") not in shard.files or name.endswith(".arrow"):
                rows = len(store.read(at, "ids.npy")) if name == "mask.npy" else shard.entries
                yield from check_count(path, "entries", len(content), rows)


def _check_counts(stores: dict[str, Store]) -> Faults:
    sampled, records = stores["sample"], stores["sample/records"]
    path, counts = f"{sampled.folder}/{MANIFEST}", sampled.meta["records"]
    fates = sum(count for fate, count in counts.items() if fate != "read")
    yield from check_count(path, "records accounted for", fates, counts["read"])
    for fate, count in counts.items():
        by_source = sum(source["records"][fate] for source in sampled.meta["sources"])
        yield from check_count(path, f"records {fate} over all sources", by_source, count)
    yield from check_lines(sampled, "rejected.jsonl", counts["rejected"])
    splits = [numbers(records.read(at, "origins.arrow")["split"]) for at in range(len(records.shards))]
    for at, split in enumerate(SPLITS):
        found = sum(int(np.count_nonzero(part == at)) for part in splits)
        yield from check_count(path, f"records in {split}", found, sampled.meta["splits"][split])

    images = sampled.meta["images"]["distinct"]
    entries = dict.fromkeys(("sample/records", "tokenise"), counts["kept"])
    entries |= {"sample/images": images, "encode": images, "vbpe": images * bool(stores["vbpe"].shards)}
    for name, stated in entries.items():
        yield from check_count(f"{stores[name].folder}/{MANIFEST}", "entries", len(stores[name]), stated)


def _check_tokens(tokens: Store) -> Faults:
    for at, shard in enumerate(tokens.shards):
        path, ids = tokens.path(at, "ids.npy"), tokens.ragged(at, "ids")
        yield from check_ids(path, ids.values, tokens.meta["tokenizer"]["vocab_size"])
        yield from check_budget(path, ids.lengths, "tokens", "text_max_len", tokens.meta["text_max_len"])
        if "slots.npy" in shard.files:
            slots = tokens.ragged(at, "slots")
            if ((slots.values < 0) | (slots.values > np.repeat(ids.lengths, slots.lengths))).any():
                yield f"{tokens.path(at, 'slots.npy')}: an image lies outside its text"


def _check_images(images: Store, encoded: Store, merged: Store) -> Faults:
    """An image's size and the budget decide its grid, and the grid how much is stored."""
    if not len(encoded):
        return
    encoding, failed = msgspec.convert(encoded.meta["encoding"], Encoding), encoded.reasons()
    for at, start in enumerate(encoded.starts[:-1]):
        listed = images.read(at, "images.arrow").select(["width", "height"]).to_pylist()
        grids = [
            (0, 0, 0) if n in failed else grid_of(encoding, **size) for n, size in enumerate(listed, start)
        ]
        counts = [tokens_of(encoding, grid) if grid[0] else 0 for grid in grids]
        for name, wanted in (("grid.npy", grids), ("tokens.npy", counts)):
            if not np.array_equal(encoded.read(at, name), wanted):
                yield f"{encoded.path(at, name)}: not what the images' sizes and image_max_len give"
        if encoding.lazy or encoding.encoder == "features":
            continue
        path, values = encoded.path(at, "values.npy"), encoded.ragged(at, "values")
        if encoding.encoder == "codes":
            yield from check_ids(path, values.values, encoding.codebook_size)
        else:
            counts = [prod(shape_of(encoding, grid)) if grid[0] else 0 for grid in grids]
        if not np.array_equal(values.lengths, counts):
            yield f"{path}: an image does not fill its grid"
    for at in range(len(merged.shards)):
        size = encoding.codebook_size + merged.meta["merges"]
        yield from check_ids(merged.path(at, "tokens.npy"), merged.read(at, "tokens.npy"), size)


def check_plan(dataset: Dataset, sampled: Store, pack: Store) -> Faults:
    """The rows hold every token of every example that fits exactly once, but for what pack.mix changes."""
    sizes, fits, meta = dataset.layout.sizes(), dataset.pack_array("fits"), pack.meta
    arrays = {
        "lengths": sizes.lengths,
        "spans": sizes.spans.values,
        "images": sizes.images.values,
        "images_offsets": sizes.images.offsets,
        "splits": dataset.stores.record_column("origins.arrow", "split"),
        "usable": ~np.isin(np.arange(len(sizes.lengths)), list(sizes.reasons)),
    }
    for name, wanted in arrays.items():
        if not np.array_equal(dataset.pack_array(name), wanted):
            yield f"{pack.folder}/{name}.npy: not what the token and image stores give"
            return
    dropped, path = sum(kind["count"] for kind in meta["dropped"]), f"{pack.folder}/{MANIFEST}"
    yield from check_count(path, "records without a row", int(np.count_nonzero(~fits)), dropped)
    yield from check_lines(pack, "dropped.jsonl", dropped)
    for at, split in enumerate(SPLITS):
        rows, stated = pack.ragged(at, "pieces"), meta["splits"][split]
        members, mixed = fits & (dataset.splits == at), bool(meta["mix"]) and split == "train"
        yield from _check_rows(dataset, pack.path(at, "pieces.npy"), rows, sizes, members, mixed)
        yield from check_count(path, f"rows in {split}", len(rows.lengths), stated["rows"])
        yield from check_count(path, f"tokens in {split}", int(row_lengths(rows).sum()), stated["tokens"])
    for key in ("rows", "tokens"):
        yield from check_count(path, key, sum(own[key] for own in meta["splits"].values()), meta[key])

    path = f"{str(pack.folder).removesuffix('pack')}metrics.json"
    if storage.exists(path) and storage.read_bytes(path) != to_json(metrics(dataset, sampled)):
        yield f"{path}: not the figures of the stores beside it"


def _check_rows(
    dataset: Dataset, path: str, rows: Ragged, sizes: Sizes, members: Array, mixed: bool
) -> Faults:
    (records, starts, stops), settings = rows.values.T, dataset.settings
    if not np.isin(records, np.flatnonzero(members)).all():
        yield f"{path}: a row holds a record that is dropped, or not of this split"
        return
    if not ((starts >= 0) & (starts < stops) & (stops <= sizes.lengths[records])).all():
        yield f"{path}: a piece lies outside its example"
        return
    yield from check_budget(path, row_lengths(rows), "tokens in a row", "pack.max_len", settings.max_len)

    # With all examples end to end, pieces and images are stretches of one line.
    borders = offsets_of(sizes.lengths)
    starts, stops = starts + borders[records], stops + borders[records]
    images = sizes.spans.values + np.repeat(borders[:-1], sizes.spans.lengths)[:, None]
    begun = np.searchsorted(images[:, 0], stops)
    if (begun != np.searchsorted(images[:, 1], stops, side="right")).any():
        yield f"{path}: a row ends inside an image"
    in_rows = np.diff(offsets_of(begun - np.searchsorted(images[:, 0], starts))[rows.offsets])
    yield from check_budget(path, in_rows, "images in a row", "pack.max_images", settings.max_images)

    # Each piece starts at its example's start or where another stops, and likewise at the other end.
    opens, closes = starts == borders[records], stops == borders[records + 1]
    joined = np.array_equal(np.sort(starts[~opens]), np.sort(stops[~closes]))
    uses = np.bincount(records[opens], minlength=len(members))
    if not joined or not (mixed or np.array_equal(uses, members)):
        yield f"{path}: the rows do not hold each example's tokens exactly once"
