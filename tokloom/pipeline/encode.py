"""The encode stage: each distinct image, once, to patches, pixels, features or codes."""

import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from tokloom.core.errors import UserError, plural
from tokloom.files.archives import holder_of
from tokloom.files.columnar import reader_memory
from tokloom.files.streams import forget_cursors
from tokloom.media.image import codebook
from tokloom.media.image.configuring import Encoder
from tokloom.media.image.encoders import encoder_of
from tokloom.media.image.encoding import CODEBOOK, FOLDER, EncodeMeta, Encoding
from tokloom.media.image.shards import (
    encode_shard,
    fit_codebook,
    image_tables,
    plans_of,
    processor_shard,
    training_order,
)
from tokloom.model.choice import (
    check_pairing,
    choose,
    has_own_images,
    has_pictured_conversations,
    named_tokenizer,
    shared_commit,
)
from tokloom.pipeline.run import Run
from tokloom.runner.cache import Result, Task
from tokloom.runner.fingerprints import versions
from tokloom.store.arrays import Array
from tokloom.store.manifest import MANIFEST
from tokloom.store.store import Store
from tokloom.store.tables import numbers
from tokloom.store.writer import StoreWriter

SHARD_PIXELS = 32 * 2**20  # bytes
PROCESSOR_MEMORY = 2**30  # of transformers, torch and a tokenizer in each worker
PROCESSOR_IMAGES = 64  # in a shard, which may hold their files
PROCESSOR_LIBRARIES = ("pillow", "transformers")


def encode(run: Run) -> str:
    """Write the image store, with one entry for each image of `sample/images`. Returns a summary."""
    images, settings = run.store("sample/images"), run.settings
    if not len(images):
        with run.writer("encode") as writer:
            writer.meta = EncodeMeta(None, {"sample/images": images.digest}, {})
        return ""

    # `tokenise` checks this too, but does not rerun for a new encode.model. The records are no input here.
    has_records = (run.out / "sample/records" / MANIFEST).is_file()
    if (
        has_records
        and not has_own_images(settings)
        and has_pictured_conversations(run.store("sample/records"))
    ):
        check_pairing(settings, named_tokenizer(settings))
    commit = shared_commit(settings)
    encoder, _, processor, note = choose(settings)
    if processor:
        _through_processor(run, images, encoder.encoding, processor, commit)
    else:
        _by_family(run, images, encoder, commit)
    summary = _summary(encoder.encoding, run.store("encode"))
    return "\n  ".join(filter(None, [f"encode: {summary}; {run.runner.take_tally()}", note]))


def _by_family(run: Run, images: Store[Any], encoder: Encoder, commit: str | None) -> None:
    settings, inputs = run.settings, {"sample/images": images.digest}
    neural = encoder.checkpoint is not None
    libraries = ("pillow", "torch", "transformers") if neural else ("pillow",)
    with run.writer("encode", len(images)) as writer:
        if encoder.encoding.codebook_size and not (neural or encoder.codebook):
            encoder = encoder.with_codebook(_fitted_codebook(run, encoder.encoding, images))
        tasks = (task for table in image_tables(images) for task in _tasks(run.data, table, encoder))
        memory = 0 if settings.encode.lazy else _reader_memory(run, images) + _shard_memory(images)
        # A network uses all cores or a GPU by itself.
        here = True if neural and not run.runner.remote else None
        _add_shards(
            run,
            writer,
            run.runner.map(
                run.runner.cached(encode_shard, "encode", libraries), tasks, memory=memory, here=here
            ),
        )
        if encoder.codebook:
            writer.write_file(CODEBOOK, codebook.load(encoder.codebook))
        frozen = writer.shards[0].summary.get("frozen_parameters")
        writer.meta = EncodeMeta(encoder.encoding, inputs, versions(*libraries), frozen, commit)


def _through_processor(
    run: Run, images: Store[Any], encoding: Encoding, folder: Path, commit: str | None
) -> None:
    assert encoding.processed
    files, place = {file.name: file.read_bytes() for file in sorted(folder.iterdir())}, str(folder)
    if run.runner.remote:  # whose workers find it in the work cache
        place = run.runner.cache.share(encoding.processed.digest, files)
    memory = PROCESSOR_MEMORY + (0 if encoding.lazy else _reader_memory(run, images))
    tasks = (
        Task(
            [encoding, part["hash"].to_pylist()],
            (run.data, part, encoding.processed, place, encoding.lazy),
        )
        for table in image_tables(images)
        for part in (
            table[start : start + PROCESSOR_IMAGES] for start in range(0, len(table), PROCESSOR_IMAGES)
        )
    )
    with run.writer("encode", len(images)) as writer:
        for name, content in files.items():
            writer.write_file(f"{FOLDER}/{name}", content)
        _add_shards(
            run,
            writer,
            run.runner.map(
                run.runner.cached(processor_shard, "encode", PROCESSOR_LIBRARIES), tasks, memory=memory
            ),
        )
        writer.meta = EncodeMeta(
            encoding, {"sample/images": images.digest}, versions(*PROCESSOR_LIBRARIES), commit=commit
        )


def _add_shards(run: Run, writer: StoreWriter, results: Iterable[Result]) -> None:
    for result in results:
        writer.add_shard(result.shard, result.folder)
        run.runner.progress.advance(result.shard.entries, result.shard.entries)
    forget_cursors()


def _shard_memory(images: Store[Any]) -> int:
    """For a shard of pixels, and the largest image while it is decoded."""
    sizes = (
        numbers(table["width"]).astype(np.int64) * numbers(table["height"]) for table in image_tables(images)
    )
    return 3 * SHARD_PIXELS + 8 * max(int(pixels.max()) for pixels in sizes)


def _reader_memory(run: Run, images: Store[Any]) -> int:
    """For the largest Parquet or Arrow file that holds some of the images."""
    paths = (path for table in image_tables(images) for path in table["place"].to_pylist())
    containers = {path.partition("//")[0] for path in paths if "//" in path}
    return max((reader_memory(holder_of(run.data, file)) for file in containers), default=0)


def _tasks(data: str, images: pa.Table, encoder: Encoder) -> Iterator[Task]:
    """A shard is built in memory, so one of large pixels is cut up. Codes stay aligned with the images."""
    encoding, start, filled = encoder.encoding, 0, 0
    divisible = not (encoding.lazy or encoder_of(encoding).in_vocabulary)
    for stop, (grid, _) in enumerate(plans_of(encoding, images), 1):
        filled += math.prod(encoder_of(encoding).pixel_shape(grid))
        if (divisible and filled >= SHARD_PIXELS) or stop == len(images):
            part = images[start:stop]
            # A network's floats depend on the device and the batch size; other encoders have constants there.
            key = [encoding, encoder.device, encoder.batch_size, part["hash"].to_pylist()]
            yield Task(key, (data, part, encoder))
            start, filled = stop, 0


def _fitted_codebook(run: Run, encoding: Encoding, images: Store[Any]) -> str:
    """The path, in the work cache, of a codebook fitted on the training split."""
    seed = run.settings.seed
    # They are read in the listed order, the only quick one in a compressed archive.
    entries = np.sort(training_order(images, seed)[: codebook.FIT_IMAGES])
    if not len(entries):
        raise UserError(
            "encode: no image is in the training split, so no codebook can be fitted; lower sample.val_share "
            "and sample.test_share, or name a saved one in encode.codebook"
        )
    # The rows are copied, since a slice would keep its whole shard in memory and in the task.
    rows = (images.read(shard, "images.arrow")[at : at + 1] for shard, at in map(images.locate, entries))
    chosen = pa.Table.from_pylist([row.to_pylist()[0] for row in rows])
    task = Task([encoding, seed, sorted(chosen["hash"].to_pylist())], (run.data, chosen, encoding, seed))
    (result,) = run.runner.map(run.runner.cached(fit_codebook, "encode", ("pillow",)), [task])
    return f"{result.folder}/{CODEBOOK}"


def _summary(encoding: Encoding, store: Store[Any]) -> str:
    tokens, grids = store.column("tokens"), store.column("grid")
    parts, valid = [f"{plural(len(store), 'image')} to {encoding.encoder}"], tokens > 0
    if valid.any() and encoder_of(encoding).gives_pixels:
        parts.append(f"the largest {encoder_of(encoding).pixel_shape(grids[tokens.argmax()])}")
    if valid.any():
        patches = f"{_span(grids[valid].prod(axis=1))} patches and " if encoding.encoder == "patches" else ""
        parts.append(f"{patches}{_span(tokens[valid])} tokens each")
    if encoding.codebook_size:
        parts.append(f"a codebook of {encoding.codebook_size:,}")
    if stored := [shard.files["values.npy"] for shard in store.shards if not encoding.lazy]:
        parts.append(f"{sum(file.size for file in stored) / 1e6:,.1f} MB of {stored[0].dtype}")
    else:
        parts.append("only their sizes stored")
    if not valid.all():
        parts.append(f"{(~valid).sum():,} could not be encoded")
    return ", ".join(parts)


def _span(lengths: Array) -> str:
    low, high = lengths.min(), lengths.max()
    return f"{low:,}" if low == high else f"{low:,} to {high:,}"
