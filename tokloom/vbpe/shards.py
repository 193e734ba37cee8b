"""The vbpe stage's shard functions, and the steps of them that `tokloom vbpe train` shares."""

from collections.abc import Iterable
from functools import lru_cache

import msgspec
import numpy as np
from msgspec import Struct

from tokloom.core.terminal import log
from tokloom.runner.cache import Output
from tokloom.store.arrays import Array, Ragged, id_dtype
from tokloom.store.record import SPLITS
from tokloom.vbpe.model import Method, VisualBPE

MERGES = "merges.json"
COUNTS = "counts.npy"  # int64 (3, n): a split, a token and how often it occurs. It stays in the work cache.
TRAINING_CODES = 20_000 * 32 * 32  # what training takes at most, which keeps it under 2 GB


def training_sample(order: Array, grid_size: int) -> Array:
    """As many of the first grid numbers in `order` as training takes, sorted."""
    fitting = max(1, TRAINING_CODES // grid_size)
    if fitting < len(order):
        log.info(f"learning merges from {fitting:,} of {len(order):,} training images, drawn by the seed")
    return np.sort(order[:fitting])


def learn_merges(grids: Array, num_merges: int, method: Method, init_size: int) -> Output:
    model = VisualBPE.train(grids, num_merges, method=method, init_size=init_size)
    return Output(0, {MERGES: model.to_json()})


def merge_grids(model: VisualBPE, grids: Iterable[Array]) -> Ragged:
    return Ragged.of([model.encode(grid) for grid in grids], id_dtype(model.vocab_size))


def apply_merges(merges: bytes, codes: Ragged, shapes: Array, splits: Array) -> Output:
    """One shard of tokens, and its counts. An image that could not be encoded has no codes and no tokens."""
    model = _parse(merges)
    tokens = merge_grids(model, (codes.entry(at).reshape(shape) for at, shape in enumerate(shapes)))
    pairs = np.repeat(splits.astype(np.int64), tokens.lengths) * model.vocab_size + tokens.values
    pairs, counts = np.unique(pairs, return_counts=True)
    files = tokens.files("tokens") | {COUNTS: np.stack([*np.divmod(pairs, model.vocab_size), counts])}
    images = np.bincount(splits[tokens.lengths > 0], minlength=len(SPLITS))
    return Output(len(shapes), files, {"images": images.tolist()})


@lru_cache(maxsize=1)
def _parse(merges: bytes) -> VisualBPE:
    """Once in a process, and so is the model's look-up table."""
    return msgspec.json.decode(merges, type=VisualBPE)


class VbpeMeta(Struct, frozen=True, omit_defaults=True):
    merges: int
    inputs: dict[str, str]  # the digests of the stores that it was made from
    method: str | None = None
    curve: list[tuple[int, float]] = []  # the mean tokens of a training image after so many merges
    compression: dict[str, float] = {}  # the share of tokens left in each split
