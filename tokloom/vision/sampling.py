"""Reads `sample/images`, and draws the images from which a codebook or merges are learned."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from xxhash import xxh3_64_intdigest

from tokloom.store.arrays import Array
from tokloom.store.record import TRAIN
from tokloom.store.store import Store
from tokloom.store.tables import numbers


def image_tables(images: Store[Any]) -> Iterator[pa.Table]:
    return (images.read(shard, "images.arrow") for shard in range(len(images.shards)))


def training_order(images: Store[Any], seed: int) -> Array:
    """int64: the training split's entries in `sample/images`, by a seeded hash of each image's content.

    So new images displace few of the first, and the listed order does not matter. Takes 26 bytes an image.
    """
    hashes = (digest for table in image_tables(images) for digest in table["hash"].to_pylist())
    ranks = np.fromiter((xxh3_64_intdigest(digest.encode(), seed) for digest in hashes), np.uint64)
    training: Array = np.concatenate([numbers(table["split"]) == TRAIN for table in image_tables(images)])
    order: Array = np.argsort(ranks, kind="stable")
    return order[training[order]]
