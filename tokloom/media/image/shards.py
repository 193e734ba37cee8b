"""The encode stage's shard functions. Each takes the data folder and some rows of `sample/images`."""

import hashlib
import itertools
import math
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from xxhash import xxh3_64_intdigest

from tokloom.core.errors import RecordError, UserError
from tokloom.files import storage
from tokloom.files.archives import read_place
from tokloom.files.images import decode_image
from tokloom.media.image import codebook
from tokloom.media.image.checkpoint import Checkpoint
from tokloom.media.image.encoders import encoder_of
from tokloom.media.image.encoding import BLOCKS, CODEBOOK, Encoding, Processed, as_runs
from tokloom.media.image.pixels import Grid
from tokloom.media.image.processor import open_processor
from tokloom.media.image.towers import assert_frozen, load_tower, run_tower
from tokloom.runner.cache import Output
from tokloom.store.arrays import Array, Ragged, offsets_of
from tokloom.store.record import TRAIN, modality_of
from tokloom.store.store import Store
from tokloom.store.tables import numbers


class Encoded(NamedTuple):
    values: Array
    grid: Grid


class FileEncoder(NamedTuple):
    """An encoding, and where this run finds what it needs. Small enough to send with every task."""

    encoding: Encoding
    checkpoint: Checkpoint | None = None  # only if its weights run
    device: str = "auto"
    batch_size: int = 1
    codebook: str | None = None  # a file's path

    def tower(self) -> Any:
        return load_tower(self.checkpoint, self.encoding, self.device) if self.checkpoint else None

    def encode(self, files: Iterable[bytes]) -> Iterator[Encoded | RecordError]:
        """For each image file, in order, its flat values and its grid, or why it has none."""
        tower, resized = self.tower(), (_resize(self.encoding, file) for file in files)
        blocks = codebook.load(self.codebook) if self.codebook else None
        while batch := list(itertools.islice(resized, 16 if self.codebook else self.batch_size)):
            valid = [item for item in batch if isinstance(item, Encoded)]
            outputs: Iterator[Array | RecordError] = (item.values for item in valid)
            if valid and self.checkpoint:
                outputs = iter(run_tower(tower, self.encoding, valid))
            elif valid and blocks is not None:
                outputs = iter(codebook.apply(blocks, np.stack([item.values for item in valid])))
            for item in batch:
                if isinstance(item, RecordError):
                    yield item
                else:
                    values = next(outputs)
                    yield values if isinstance(values, RecordError) else Encoded(values.ravel(), item.grid)


def fit_codebook(data: str, images: pa.Table, encoding: Encoding, seed: int) -> Output:
    resized = (_resize(encoding, file) for file in read_files(data, images))
    pictures = (item.values for item in resized if isinstance(item, Encoded))
    return Output(0, {CODEBOOK: codebook.fit(pictures, encoding.codebook_size, seed)})


def encode_shard(data: str, images: pa.Table, encoder: FileEncoder) -> Output:
    """One shard of the image store. An image that cannot be encoded is stored empty, with its reason."""
    encoding = encoder.encoding
    grids, tokens = (np.array(values, np.int32) for values in zip(*plans_of(encoding, images), strict=True))
    files, summary = {"grid.npy": grids, "tokens.npy": tokens}, dict[str, Any]()
    if not encoding.lazy:
        values: list[Array] = []
        for index, item in enumerate(encoder.encode(read_files(data, images))):
            if isinstance(item, RecordError):
                summary.setdefault("reasons", {})[str(index)] = str(item)
                grids[index] = tokens[index] = 0
            values.append(np.empty(0) if isinstance(item, RecordError) else item.values)
        files |= Ragged.of(values, encoder_of(encoding).dtype).files("values")
    if encoder.checkpoint:
        summary["frozen_parameters"] = assert_frozen(encoder.tower())
    return Output(len(images), files, summary)


def plans_of(encoding: Encoding, images: pa.Table) -> list[tuple[Grid, int]]:
    return list(map(encoder_of(encoding).plan, images["width"].to_pylist(), images["height"].to_pylist()))


def _resize(encoding: Encoding, file: bytes) -> Encoded | RecordError:
    try:
        image = decode_image(file)
    except RecordError as error:
        return error
    geometry = encoding.family
    return Encoded(geometry.pixels(image, encoding.resample, encoding.colours), geometry.grid_of(*image.size))


def read_files(data: str, images: pa.Table) -> Iterator[bytes]:
    """Raises rather than rejects: a result is cached under an image's hash, so it must be that image's."""
    fix = "run it again from the sample stage"
    for path, digest in zip(images["place"].to_pylist(), images["hash"].to_pylist(), strict=True):
        try:
            content = read_place(data, path)
        except RecordError as error:
            raise UserError(f"{path}: the data changed after it was sampled ({error}); {fix}") from error
        if hashlib.sha256(content).hexdigest() != digest:
            raise UserError(f"{path}: the data changed after it was sampled; {fix}")
        yield content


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


def image_tables(images: Store[Any]) -> Iterator[pa.Table]:
    return media_tables(images, "image")


def media_tables(store: Store[Any], kind: str) -> Iterator[pa.Table]:
    """The shards of `sample/images` that hold one kind of medium."""
    return (
        store.read(at, "images.arrow") for at, shard in enumerate(store.shards) if modality_of(shard) == kind
    )


def training_order(images: Store[Any], seed: int) -> Array:
    """int64: the training split's entries in `sample/images`, by a seeded hash of each image's content.

    So new images displace few of the first, and the listed order does not matter. Takes 26 bytes an image.
    """
    hashes = (digest for table in image_tables(images) for digest in table["hash"].to_pylist())
    ranks = np.fromiter((xxh3_64_intdigest(digest.encode(), seed) for digest in hashes), np.uint64)
    training: Array = np.concatenate([numbers(table["split"]) == TRAIN for table in image_tables(images)])
    order: Array = np.argsort(ranks, kind="stable")
    return order[training[order]]
