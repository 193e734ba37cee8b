"""The encode stage's shard functions. Each takes the data folder and some rows of `sample/images`."""

import hashlib
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from tokloom.core.errors import RecordError, UserError
from tokloom.files.images import open_image
from tokloom.files.places import read_place
from tokloom.runner.cache import Output
from tokloom.store.arrays import Array, Ragged
from tokloom.vision import codebook
from tokloom.vision.checkpoint import Checkpoint
from tokloom.vision.encoder_table import encoder_of
from tokloom.vision.encoding import CODEBOOK, Encoding
from tokloom.vision.pixels import Grid
from tokloom.vision.towers import assert_frozen, load_tower, run_tower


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
        image = open_image(file)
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
