"""Draws the training images on which a codebook is fitted and merges are learned."""

import numpy as np
from xxhash import xxh3_64_intdigest

from tokloom.store.arrays import Array
from tokloom.store.record import TRAIN
from tokloom.store.store import Store


def training_order(images: Store, seed: int) -> Array:
    """int64: the training split's entries in `sample/images`, by a seeded hash of each image's content.

    So new images displace few of the first, and the listed order does not matter. Takes 26 bytes an image.
    """
    ranks, training = np.empty(len(images), np.uint64), np.empty(len(images), bool)
    for shard, start in enumerate(images.starts[:-1]):
        table = images.read(shard, "images.arrow")
        span = slice(start, start + len(table))
        ranks[span] = [xxh3_64_intdigest(digest.encode(), seed) for digest in table["hash"].to_pylist()]
        training[span] = table["split"].to_numpy() == TRAIN
    order = np.argsort(ranks, kind="stable")
    return order[training[order]]
