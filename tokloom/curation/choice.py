"""Sampling, de-duplication and splitting, all decided by hashes and so by nothing that shifts."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa
from xxhash import xxh3_64_intdigest, xxh3_128_digest

from tokloom.core.settings import SampleSettings
from tokloom.core.terminal import plural
from tokloom.store.arrays import Array, scramble
from tokloom.store.record import TEST, TRAIN, VAL
from tokloom.store.tables import numbers, utf8

HASHES_AT_ONCE = 4_000_000  # about 250 MB while they are sorted


def text_hashes(rows: pa.Table) -> Array:
    """uint64 (N, 2): 128 bits of each record's kind and text."""
    digests = map(xxh3_128_digest, utf8(rows["text"]), numbers(rows["kind"]).tolist())
    return np.frombuffer(b"".join(digests), "<u8").reshape(-1, 2)


def identities(names: Sequence[str], hashes: Array) -> Array:
    """uint64 (N,): what a record is sampled by. Its images' names outlast a rewording; else its text."""
    named = np.array([xxh3_64_intdigest(name.encode()) for name in names], np.uint64)
    return np.where(np.array([bool(name) for name in names], bool), named, hashes[:, 0])


def sample_order(identity: Array, seed: int) -> Array:
    """A uniform order of the records, in which no record's place depends on how many are taken."""
    by_identity = np.argsort(identity, kind="stable")
    ordered = identity[by_identity]
    # The five captions of one photo share an identity, and differ by being its first, second, ...
    occurrence = np.empty(len(identity), np.int64)
    occurrence[by_identity] = np.arange(len(identity)) - np.searchsorted(ordered, ordered)
    return np.argsort(scramble(identity ^ scramble(occurrence, 0), seed), kind="stable")


def splits_by_share(keys: Array, seed: int, val_share: float, test_share: float) -> Array:
    """uint8 (N,). The shares take opposite ends of the range, so changing one leaves the other alone."""
    position = (scramble(~keys, seed) >> np.uint64(11)) / 2.0**53
    return np.select([position < val_share, position >= 1 - test_share], [VAL, TEST], TRAIN).astype(np.uint8)


def own_splits(rows: pa.Table) -> Array:
    """uint8 (N,): the split that the source gives each record, or train."""
    given = numbers(rows["split"])
    return np.where(given < 0, TRAIN, given).astype(np.uint8)


def merged_splits(own: Array, drawn: Array, settings: SampleSettings) -> Array:
    """uint8 (N,), from the source's own splits and those drawn by share."""
    return np.where(own == TRAIN, drawn, own) if settings.own_splits == "keep" else drawn


def leaks(own: Array, splits: Array) -> int:
    """How many records that the source holds out are in train."""
    return int(np.count_nonzero((own != TRAIN) & (splits == TRAIN)))


def leak_warning(count: int, setting: str, fix: str) -> str:
    return f"{setting} moved {plural(count, 'record')} from the source's own val or test into train; {fix}"


def image_groups(records: Iterable[Sequence[str]]) -> Callable[[str], int]:
    """From an image's hash to the key of its group: all images that records link it to, however far."""
    parent: dict[str, str] = {}

    def root(image: str) -> str:
        while (above := parent.get(image, image)) != image:
            parent[image] = image = parent.get(above, above)
        return image

    for images in records:
        roots = {root(image) for image in images}
        parent |= dict.fromkeys(roots, min(roots))
    return lambda image: int(root(image)[:16], 16)


def repeats(parts: Callable[[], Iterable[tuple[Array, Array]]], count: int) -> Iterator[tuple[Array, Array]]:
    """Records whose hash occurs more than once, in order within each hash, and the first with that hash.

    `parts()` gives record numbers (n,) with their hashes (n, 2). It is read once for each slice of the
    hash space, so that memory stays bounded however many records there are.
    """
    passes = count // HASHES_AT_ONCE + 1
    for turn in range(passes):
        found = [(np.empty(0, np.int64), np.empty((0, 2), np.uint64))]
        for records, hashes in parts():
            mine = hashes[:, 1] % np.uint64(passes) == turn
            found.append((records[mine], hashes[mine]))
        records, hashes = (np.concatenate(column) for column in zip(*found, strict=True))
        order = np.lexsort((hashes[:, 1], hashes[:, 0]))
        records, hashes = records[order], hashes[order]
        opens = np.ones(len(records), bool)
        opens[1:] = (hashes[1:] != hashes[:-1]).any(axis=1)
        group = np.cumsum(opens) - 1
        repeated = np.bincount(group)[group] > 1
        yield records[repeated], records[opens][group][repeated]


def hash_texts(texts: list[str]) -> Array:
    return np.frombuffer(b"".join(xxh3_128_digest(text.encode(), 0) for text in texts), "<u8")[::2]
