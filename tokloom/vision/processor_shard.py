"""The encode stage's shard function for a model that goes through its own processor.

An image's ids follow from its size, so the processor is run on a blank image, once for each size.
"""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from tokloom.core.errors import RecordError
from tokloom.files import storage
from tokloom.runner.cache import Output
from tokloom.store.arrays import Array, Ragged, offsets_of
from tokloom.vision.own_processor import open_processor
from tokloom.vision.processed import BLOCKS, Processed, as_runs
from tokloom.vision.shards import read_files

SMALLEST = 32  # pixels along the longer side, below which an image is not shrunk


class Planned(NamedTuple):
    grid: tuple[int, int, int]
    tokens: int
    alone: Array  # runs of ids
    among: Array


def processor_shard(data: str, images: pa.Table, processed: Processed, folder: str, lazy: bool) -> Output:
    """`folder` holds the processor's files. Unless `lazy`, each image's own file is stored as its values."""
    plans, summary = [], dict[str, Any]()
    for index, size in enumerate(zip(images["width"].to_pylist(), images["height"].to_pylist(), strict=True)):
        try:
            plans.append(_fitted(processed, folder, *size))
        except RecordError as error:
            summary.setdefault("reasons", {})[str(index)] = str(error)
            plans.append(Planned((0, 0, 0), 0, *np.empty((2, 0, 2), np.int32)))
    grids, tokens, *blocks = zip(*plans, strict=True)
    files = {"grid.npy": np.array(grids, np.int32), "tokens.npy": np.array(tokens, np.int32)}
    for name, runs in zip(BLOCKS, blocks, strict=True):
        files |= Ragged(np.concatenate(runs), offsets_of(list(map(len, runs)))).files(name)
    if not lazy:
        contents = [np.frombuffer(content, np.uint8) for content in read_files(data, images)]
        files |= Ragged.of(contents, np.uint8).files("values")
    return Output(len(images), files, summary)


@lru_cache(maxsize=4096)
def _fitted(processed: Processed, folder: str, width: int, height: int) -> Planned:
    """At its own size or, if that takes more than the budget, at about the largest that does not."""
    plan, budget = _planned(processed, folder, width, height), processed.budget or math.inf
    if plan.tokens <= budget:
        return plan
    low, high, fits = min(SMALLEST / max(width, height), 1), 1.0, None
    scale = low
    while True:
        plan = _planned(processed, folder, max(round(width * scale), 1), max(round(height * scale), 1))
        low, high, fits = (scale, high, plan) if plan.tokens <= budget else (low, scale, fits)
        if fits is None:
            raise RecordError(f"image above image_max_len: at any size it takes {plan.tokens:,} positions")
        if high / low < 1.02:
            return fits
        scale = math.sqrt(low * high)


def _planned(processed: Processed, folder: str, width: int, height: int) -> Planned:
    processor, blocks = open_processor(processed, lambda name: storage.open_file(f"{folder}/{name}")), []
    for count in (1, 2) if processed.counts_images else (1,):
        around, ids = processor.written([(width, height)] * count)
        if around != processed.around:
            raise RecordError("the model's processor writes other text around an image of this size")
        blocks.append(ids)
    tokens = max(int(np.count_nonzero(ids == processed.image_token)) for ids in blocks)
    return Planned((1, height, width), tokens, as_runs(blocks[0]), as_runs(blocks[-1]))
