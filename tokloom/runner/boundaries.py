"""Chooses shard boundaries by content, so that an insertion moves only the boundaries beside it."""

from collections.abc import Iterator, Sequence

from xxhash import xxh3_64_intdigest

SHARD_BYTES = 640 * 1024
SHARD_IMAGES = 16


def shard_weight(base: int, position: int) -> int:
    """The mean weight of shards that start at `position`.

    Small data needs small shards for an edit to be cheap, and large data large ones to keep its files
    few. Growing with the position, not the total, spares the early shards when the data grows.
    """
    return base * (1 if position < 2048 * base else 4 if position < 32768 * base else 16)


def is_boundary(content: bytes | memoryview, weight: int, filled: int, mean: int) -> bool:
    """Whether a shard ends after an item of this content and weight, with which it holds `filled`."""
    if filled < mean // 4:
        return False
    return filled >= 3 * mean or xxh3_64_intdigest(content) * 3 * mean < weight * 4 * 2**64


def spans(names: Sequence[str], base: int) -> Iterator[slice]:
    """Cut a list of items of equal weight into shards of `base` items on average, by their names."""
    start = 0
    for stop, name in enumerate(names, 1):
        content = name.encode(errors="surrogateescape")
        if stop == len(names) or is_boundary(content, 1, stop - start, shard_weight(base, start)):
            yield slice(start, stop)
            start = stop
