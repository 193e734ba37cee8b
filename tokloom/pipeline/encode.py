"""The encode stage: each distinct image, once, to patches, pixels, features or codes; then the clips."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from tokloom.core.errors import UserError, plural
from tokloom.files import storage
from tokloom.media.clips import clip_of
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
from tokloom.pipeline.encode_clips import add_clips, checked_clips, clip_summaries
from tokloom.pipeline.media_store import (
    PROCESSOR_MEMORY,
    add_processor,
    add_shards,
    reader_memory_of,
    span_of,
)
from tokloom.pipeline.run import Run
from tokloom.runner.cache import Cached, Result, Task
from tokloom.runner.fingerprints import versions
from tokloom.store.manifest import MANIFEST
from tokloom.store.record import modality_counts, modality_of
from tokloom.store.store import Store
from tokloom.store.tables import numbers
from tokloom.store.writer import StoreWriter

T = TypeVar("T")

SHARDS_IN_A_CALL = 8
SHARD_PIXELS = 32 * 2**20  # bytes
PROCESSOR_IMAGES = 64  # in a shard, which may hold their files
PROCESSOR_LIBRARIES = ("pillow", "transformers")


def encode(run: Run) -> str:
    """Write the media store, with one entry for each of `sample/images`. Returns a summary."""
    media, settings = run.store("sample/images"), run.settings
    counts, inputs = modality_counts(media.shards), {"sample/images": media.digest}
    clips = checked_clips(settings, media) if counts.keys() - {"image"} else None
    # `tokenise` checks this too, but does not rerun for a new encode.model. The records are no input here.
    has_records = counts["image"] and storage.exists(f"{run.out}/sample/records/{MANIFEST}")
    if (
        has_records
        and not has_own_images(settings)
        and has_pictured_conversations(run.store("sample/records"))
    ):
        check_pairing(settings, named_tokenizer(settings))
    meta = EncodeMeta(None, inputs, {}, commit=shared_commit(settings) if counts else None)
    choice = choose(settings) if counts["image"] else None
    with run.writer("encode", len(media)) as writer:
        if choice and choice.processor:
            meta = _through_processor(run, media, choice.encoder.encoding, choice.processor, writer, meta)
        elif choice:
            meta = _by_family(run, media, choice.encoder, writer, meta)
        if clips:
            meta = replace(
                meta, clips=clips.encoding, versions=meta.versions | add_clips(run, media, clips, writer)
            )
        frozen = writer.shards[0].summary.get("frozen_parameters") if counts else None
        writer.meta = replace(meta, frozen_parameters=frozen)
    if not counts:
        return ""
    store = run.store("encode")
    parts = [_summary(meta.encoding, store)] if meta.encoding else []
    parts += clip_summaries(clips.encoding, store) if clips else []
    note = choice.note if choice else ""
    return "\n  ".join(filter(None, [f"encode: {'; '.join(parts)}; {run.runner.take_tally()}", note]))


def early_encoding(run: Run, modalities: set[str]) -> Callable[[list[pa.Table]], set[str]] | None:
    """The work of this stage, for `sample` to do in place of decoding each photo only to check it.

    None unless it is plain resizing, of all the images and no clips. It changes no output.
    """
    if modalities != {"image"} or run.settings.sample_size != "all" or run.settings.encode.lazy:
        return None
    try:
        choice = choose(run.settings)
    except UserError:  # which the stage raises in its turn
        return None
    if choice.processor or not encoder_of(choice.encoder.encoding).gives_pixels:
        return None
    return partial(_encode_early, run, choice.encoder)


def _encode_early(run: Run, encoder: Encoder, tables: list[pa.Table]) -> set[str]:
    call, whole = _shard_call(run, encoder), set[str]()
    tables = [table for table in tables if not any(map(clip_of, table["place"].to_pylist()))]
    tasks = [task for table in tables for task in _tasks(run.data, table, encoder)]
    results = _mapped(run, partial(_uncounted, call), tasks, tables, encoder)
    with run.runner.progress.stage("encode", sum(map(len, tables))):
        for task, (result,) in zip(tasks, results, strict=True):
            run.encoded[result.key] = result
            whole.update(() if "reasons" in result.shard.summary else task.key[-1])
            run.runner.progress.advance(result.shard.entries, result.shard.entries)
    return whole


def _uncounted(call: Cached, task: Task) -> tuple[Result]:
    """In a tuple, so that the runner does not count it among the shards of `sample`."""
    return (call(task),)


def _libraries(encoder: Encoder) -> tuple[str, ...]:
    return ("pillow", "torch", "transformers") if encoder.checkpoint else ("pillow",)


def _shard_call(run: Run, encoder: Encoder) -> Cached:
    return run.runner.cached(encode_shard, "encode", (*_libraries(encoder), "simplejpeg"))


def _mapped(
    run: Run, call: Callable[[Task], T], tasks: list[Task], tables: list[pa.Table], encoder: Encoder
) -> Iterator[T]:
    if not tasks:
        return iter(())
    memory = 0 if encoder.encoding.lazy else reader_memory_of(run.data, tables) + _shard_memory(tables)
    # A network uses all cores or a GPU by itself.
    here = True if encoder.checkpoint and not run.runner.remote else None
    batch = 1 if encoder.checkpoint else min(run.runner.batch_for(len(tasks)), SHARDS_IN_A_CALL)
    return run.runner.map(call, tasks, memory=memory, here=here, batch=batch)


def _by_family(
    run: Run, images: Store[Any], encoder: Encoder, writer: StoreWriter, meta: EncodeMeta
) -> EncodeMeta:
    if encoder.encoding.codebook_size and not (encoder.checkpoint or encoder.codebook):
        encoder = encoder.with_codebook(_fitted_codebook(run, encoder.encoding, images))
    call, tables = _shard_call(run, encoder), list(image_tables(images))
    tasks = [task for table in tables for task in _tasks(run.data, table, encoder)]
    early = [run.encoded.get(call.key(task.key)) for task in tasks]
    for result in filter(None, early):
        run.runner.count(result)
    rest = _mapped(
        run, call, [task for task, made in zip(tasks, early, strict=True) if not made], tables, encoder
    )
    add_shards(run, writer, (result or next(rest) for result in early))
    if encoder.codebook:
        writer.write_file(CODEBOOK, codebook.load(encoder.codebook))
    return replace(meta, encoding=encoder.encoding, versions=versions(*_libraries(encoder)))


def _through_processor(
    run: Run, images: Store[Any], encoding: Encoding, folder: Path, writer: StoreWriter, meta: EncodeMeta
) -> EncodeMeta:
    assert encoding.processed
    place = add_processor(run, writer, folder, FOLDER, encoding.processed.digest)
    memory = PROCESSOR_MEMORY + (0 if encoding.lazy else reader_memory_of(run.data, image_tables(images)))
    parts = (
        table[start : start + PROCESSOR_IMAGES]
        for table in image_tables(images)
        for start in range(0, len(table), PROCESSOR_IMAGES)
    )
    tasks = (
        Task([encoding, part["hash"].to_pylist()], (run.data, part, encoding.processed, place, encoding.lazy))
        for part in parts
    )
    call = run.runner.cached(processor_shard, "encode", PROCESSOR_LIBRARIES)
    add_shards(run, writer, run.runner.map(call, tasks, memory=memory))
    return replace(meta, encoding=encoding, versions=versions(*PROCESSOR_LIBRARIES))


def _shard_memory(tables: list[pa.Table]) -> int:
    """For a shard of pixels, and the largest image while it is decoded."""
    sizes = (numbers(table["width"]).astype(np.int64) * numbers(table["height"]) for table in tables)
    return 3 * SHARD_PIXELS + 8 * max(int(pixels.max()) for pixels in sizes)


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
    count = modality_counts(store.shards)["image"]
    tokens, grids = store.column("tokens")[:count], store.column("grid")[:count]
    parts, valid = [f"{plural(count, 'image')} to {encoding.encoder}"], tokens > 0
    if valid.any() and encoder_of(encoding).gives_pixels:
        parts.append(f"the largest {encoder_of(encoding).pixel_shape(grids[tokens.argmax()])}")
    if valid.any():
        patches = (
            f"{span_of(grids[valid].prod(axis=1))} patches and " if encoding.encoder == "patches" else ""
        )
        parts.append(f"{patches}{span_of(tokens[valid])} tokens each")
    if encoding.codebook_size:
        parts.append(f"a codebook of {encoding.codebook_size:,}")
    if stored := [
        shard.files["values.npy"]
        for shard in store.shards
        if modality_of(shard) == "image" and not encoding.lazy
    ]:
        parts.append(f"{sum(file.size for file in stored) / 1e6:,.1f} MB of {stored[0].dtype}")
    else:
        parts.append("only their sizes stored")
    if not valid.all():
        parts.append(f"{(~valid).sum():,} could not be encoded")
    return ", ".join(parts)
