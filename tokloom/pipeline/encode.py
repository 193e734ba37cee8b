"""The encode stage: each distinct image, once, to patches, pixels, features or codes."""

import hashlib
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from tokloom.core.errors import RecordError, UserError
from tokloom.core.terminal import plural
from tokloom.files.columnar import reader_memory
from tokloom.files.places import read_place
from tokloom.pipeline.run import Run
from tokloom.runner.fingerprints import version
from tokloom.runner.runner import Output, Task
from tokloom.store.arrays import Array, Ragged
from tokloom.store.record import SPLITS
from tokloom.store.store import Content, Store
from tokloom.vision import codebook
from tokloom.vision.encoders import Encoder
from tokloom.vision.encoding import CODEBOOK, Encoding
from tokloom.vision.geometry import grid_of, shape_of, tokens_of
from tokloom.vision.reading import positions

SHARD_PIXELS = 32 * 2**20  # bytes


class Listed(NamedTuple):
    """A row of `store.record.IMAGES`."""

    hash: str
    split: int
    place: str
    width: int
    height: int


def encode(run: Run) -> str:
    """Write the image store, with one entry for each image of `sample/images`. Returns a summary."""
    images, settings = run.store("sample/images"), run.settings
    if not len(images):
        with run.writer("encode") as writer:
            writer.meta = {"encoding": None, "inputs": {"sample/images": images.digest}, "versions": {}}
        return "encode: no images"

    encoder = Encoder.of(settings.encode, settings.image_max_len, settings.batch_size)
    neural = encoder.checkpoint is not None
    libraries = ("pillow", "torch", "transformers") if neural else ("pillow",)
    with run.runner.reading(0 if settings.encode.lazy else _reader_memory(run, images), in_workers=True):
        if encoder.needs_codebook:
            encoder = encoder.with_codebook(_fitted_codebook(run, encoder, images))
        tasks = (
            _task(encoder, str(run.data), part)
            for shard in _shards(images)
            for part in _parts(encoder.encoding, shard)
        )
        results = list(run.runner.map(_encode_shard, tasks, libraries=libraries, in_process=neural))
    blocks = codebook.load(encoder.codebook) if encoder.codebook else None
    with run.writer("encode") as writer:
        for result in results:
            writer.copy_shard(result.shard, result.folder)
        if blocks is not None:
            writer.write_file(CODEBOOK, blocks)
        writer.meta = {
            "encoding": encoder.encoding,
            "inputs": {"sample/images": images.digest},
            "versions": {name: version(name) for name in libraries},
        }
        if neural:
            writer.meta["frozen_parameters"] = results[0].shard.summary["frozen_parameters"]
    return f"encode: {_summary(encoder.encoding, run.store('encode'))}; {run.runner.take_tally()}"


def _shards(images: Store) -> Iterator[list[Listed]]:
    for shard in range(len(images.shards)):
        yield [Listed(**row) for row in images.read(shard, "images.arrow").to_pylist()]


def _reader_memory(run: Run, images: Store) -> int:
    """For the largest Parquet or Arrow file that holds some of the images."""
    places = (
        place
        for at in range(len(images.shards))
        for place in images.read(at, "images.arrow")["place"].to_pylist()
    )
    containers = {place.partition("//")[0] for place in places if "//" in place}
    return max((reader_memory(f"{run.data}/{file}") for file in containers), default=0)


def _parts(encoding: Encoding, images: list[Listed]) -> Iterator[list[Listed]]:
    """A shard is built in memory, so one of large pixels is cut up. Codes stay aligned with the images."""
    start = filled = 0
    for stop, image in enumerate(images, 1):
        filled += 0 if encoding.lazy or encoding.encoder == "codes" else _pixel_bytes(encoding, image)
        if filled >= SHARD_PIXELS or stop == len(images):
            yield images[start:stop]
            start, filled = stop, 0


def _pixel_bytes(encoding: Encoding, image: Listed) -> int:
    return math.prod(shape_of(encoding, grid_of(encoding, image.width, image.height)))


def _task(encoder: Encoder, data: str, images: list[Listed]) -> Task:
    encoding = encoder.encoding
    # A network's floats depend on both; for the other encoders they are constants.
    key = [encoding, encoder.device, encoder.batch_size, [image.hash for image in images]]
    stored = sum(_pixel_bytes(encoding, image) for image in images)
    decoded = max((image.width * image.height for image in images), default=0)
    return Task(key, (encoder, data, images), 0 if encoding.lazy else 4 * stored + 8 * decoded)


def _fitted_codebook(run: Run, encoder: Encoder, images: Store) -> str:
    """The location, in the work cache, of a codebook fitted on the training split."""
    seed, chosen = run.settings.seed, dict[str, Listed]()
    for shard in _shards(images):
        chosen |= {image.hash: image for image in shard if SPLITS[image.split] == "train"}
        names = set(codebook.choose(chosen, seed))
        # They stay in the listed order, the only quick one in a compressed archive.
        chosen = {name: image for name, image in chosen.items() if name in names}
    if not chosen:
        raise UserError(
            "encode: no image is in the training split, so no codebook can be fitted; lower sample.val_share "
            "and sample.test_share, or name a saved one in encode.codebook"
        )
    task = Task(
        [encoder.encoding, seed, sorted(chosen)], (encoder, str(run.data), list(chosen.values()), seed)
    )
    (result,) = run.runner.map(_fit_codebook, [task], libraries=("pillow",), in_process=True)
    return f"{result.folder}/{CODEBOOK}"


def _fit_codebook(encoder: Encoder, data: str, images: list[Listed], seed: int) -> Output:
    return Output(0, {CODEBOOK: encoder.fit_codebook((_read(data, image) for image in images), seed)})


def _encode_shard(encoder: Encoder, data: str, images: list[Listed]) -> Output:
    encoding, reasons = encoder.encoding, {}
    grids = np.array([grid_of(encoding, image.width, image.height) for image in images], np.int32)
    tokens = np.array([tokens_of(encoding, grid) for grid in grids], np.int32)
    contents: dict[str, Content] = {"grid.npy": grids.reshape(-1, 3), "tokens.npy": tokens}
    if not encoding.lazy:
        values: list[Array] = []
        for index, item in enumerate(encoder.encode(_read(data, image) for image in images)):
            if isinstance(item, RecordError):
                reasons[str(index)], grids[index], tokens[index] = str(item), 0, 0
            values.append(np.empty(0) if isinstance(item, RecordError) else item.values)
        contents |= Ragged.of(values, encoder.dtype).files("values")
    summary: dict[str, Any] = {"reasons": reasons} if reasons else {}
    if tower := encoder.tower():
        summary["frozen_parameters"] = tower.parameters
    return Output(len(images), contents, summary)


def _read(data: str, image: Listed) -> bytes:
    """Raises rather than rejects: a result is cached under the hash, so it must be that image's."""
    cure = "run it again from the sample stage"
    try:
        content = read_place(data, image.place)
    except RecordError as error:
        raise UserError(f"{image.place}: the data changed after it was sampled ({error}); {cure}") from error
    if hashlib.sha256(content).hexdigest() != image.hash:
        raise UserError(f"{image.place}: the data changed after it was sampled; {cure}")
    return content


def _summary(encoding: Encoding, store: Store) -> str:
    tokens, grids = store.column("tokens"), store.column("grid")
    parts, good = [f"{plural(len(store), 'image')} to {encoding.encoder}"], tokens > 0
    if good.any():
        largest = int(tokens.argmax())
        shape = shape_of(encoding, grids[largest])
        if encoding.encoder == "features":
            shape = positions(encoding, store.entry(largest, "values"), grids[largest]).shape
        elif encoding.encoder == "codes":
            shape = tuple(grids[largest, 1:].tolist())
        patches = f"{_span(grids[good].prod(axis=1))} patches and " if encoding.encoder == "patches" else ""
        parts += [f"the largest {shape}", f"{patches}{_span(tokens[good])} tokens each"]
    if encoding.codebook_size:
        parts.append(f"a codebook of {encoding.codebook_size:,}")
    if stored := [shard.files["values.npy"] for shard in store.shards if not encoding.lazy]:
        parts.append(f"{sum(file.size for file in stored) / 1e6:,.1f} MB of {stored[0].dtype}")
    else:
        parts.append("only their sizes stored")
    if not good.all():
        parts.append(f"{(~good).sum():,} could not be encoded")
    return ", ".join(parts)


def _span(lengths: Array) -> str:
    low, high = lengths.min(), lengths.max()
    return f"{low:,}" if low == high else f"{low:,} to {high:,}"
