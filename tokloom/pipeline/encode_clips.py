"""The encode stage's video and audio: each distinct clip once, after a look at what they will take."""

import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from tokloom.core.errors import UserError, duration, plural
from tokloom.core.settings import Settings
from tokloom.core.terminal import log
from tokloom.files import storage
from tokloom.media.clip_encoding import FOLDER, ClipEncoding
from tokloom.media.clip_shards import ClipEncoder, clips_in, encode_clips, measure_videos
from tokloom.media.clips import Probed
from tokloom.media.image.shards import media_tables
from tokloom.media.modalities import CLIP_KINDS, MODALITIES
from tokloom.model.clip_choice import choose_clips
from tokloom.pipeline.media_store import (
    PROCESSOR_MEMORY,
    add_processor,
    add_shards,
    reader_memory_of,
    span_of,
)
from tokloom.pipeline.run import Run
from tokloom.runner.cache import Task, is_boundary, spans
from tokloom.runner.executors import check_fits
from tokloom.runner.fingerprints import versions
from tokloom.store.record import modality_counts, modality_of
from tokloom.store.store import Store
from tokloom.store.tables import take
from tokloom.store.writer import StoreWriter

LIBRARIES = ("av", "torch", "torchvision", "transformers")
SHARD_VALUES = 32 * 2**20  # bytes, on average
LEAST_WEIGHT = {
    "video": 2**21,
    "audio": 2**16,
}  # what a clip counts for, so that a shard is not hours of work
MEASURED = 16  # videos in a task
FRAME_MEMORY = 100  # bytes for each pixel of a frame, of which a decoder holds some dozens
SHORTEN = "lower video.max_frames, video.max_pixels or audio.max_seconds"


def _clips(media: Store[Any], *kinds: str) -> Iterator[Probed]:
    return (clip for kind in kinds for table in media_tables(media, kind) for clip in clips_in(table))


def _longer_than(media: Store[Any], seconds: float) -> list[Probed]:
    """The audio, and the videos' sound."""
    heard = (clip.sound or clip for clip in _clips(media, *CLIP_KINDS))
    return [clip for clip in heard if clip.clip.kind == "audio" and clip.seconds > seconds + 0.5 / clip.rate]


def checked_clips(settings: Settings, media: Store[Any]) -> ClipEncoder:
    """Refuses what would be cut unasked, and frames whose times are unknown."""
    counts = modality_counts(media.shards)
    encoder = choose_clips(settings, [kind for kind in CLIP_KINDS if counts[kind]])
    encoding = encoder.encoding
    if encoding.codec and counts["image"]:
        raise UserError("encode.model: a codec gives no codes for images; give them a run of their own")
    for listed in () if encoding.fps else (clip for clip in _clips(media, "video") if clip.clip.frames):
        raise UserError(f"video.fps: {listed.clip} is a list of frames, which has no rate; set it to theirs")
    if (counts["audio"] or settings.video.sound) and encoding.most_samples:
        limit = encoding.most_samples / encoding.audio.rate
        if (longer := _longer_than(media, limit)) and not encoding.max_seconds:
            raise UserError(
                f"{longer[0].clip}: {longer[0].seconds:.2f} s of audio, and the model takes {limit:g} s "
                f"({plural(len(longer), 'clip')} in all); to leave such records out, set filter.max_seconds: "
                f"{limit:g}; to cut the audio and keep all of the text, set audio.max_seconds: {limit:g}"
            )
        if longer:
            lost = duration(sum(clip.seconds - limit for clip in longer))
            log.warning(
                f"audio.max_seconds cuts {lost} off {plural(len(longer), 'clip')}, like {longer[0].clip}, "
                "and none of their text"
            )
    return encoder


def add_clips(run: Run, media: Store[Any], encoder: ClipEncoder, writer: StoreWriter) -> dict[str, str]:
    """Returns the versions of the libraries that decide the result."""
    encoding, runner = encoder.encoding, run.runner
    if encoding.model:
        encoder = encoder._replace(
            folder=add_processor(run, writer, Path(encoder.folder), FOLDER, encoding.model.digest)
        )
    tables = [(kind, table) for kind in CLIP_KINDS for table in media_tables(media, kind)]
    sizes = _sizes(run, [table for _, table in tables], encoder)
    largest = max(map(max, sizes))
    _announce(run, sum(map(sum, sizes)), encoding)
    memory = PROCESSOR_MEMORY + reader_memory_of(run.data, (table for _, table in tables))
    memory += 2 * (largest + 3 * SHARD_VALUES) + FRAME_MEMORY * max(
        clip.width * clip.height for clip in _clips(media, *CLIP_KINDS)
    )
    if largest > SHARD_VALUES and not runner.remote:
        check_fits(memory, run.settings.runtime.max_memory_gb, f"a clip of {largest / 1e6:,.0f} MB", SHORTEN)
    tasks = (
        Task([_for_kind(encoding, kind), encoder.device, part["hash"].to_pylist()], (run.data, part, encoder))
        for (kind, table), own in zip(tables, sizes, strict=True)
        for part in _shards(table, [max(size, LEAST_WEIGHT[kind]) for size in own])
    )
    # A network uses all cores or a GPU by itself.
    here = True if encoding.codec and not runner.remote else None
    add_shards(
        run,
        writer,
        runner.map(runner.cached(encode_clips, "encode", LIBRARIES), tasks, memory=memory, here=here),
    )
    return versions(*LIBRARIES)


def _for_kind(encoding: ClipEncoding, kind: str) -> ClipEncoding:
    """So that new settings for video leave the audio as it is."""
    return encoding if kind == "video" else replace(encoding, fps=None, max_frames=None, max_pixels=None)


def _sizes(run: Run, tables: list[pa.Table], encoder: ClipEncoder) -> list[list[int]]:
    """For each table, about how many bytes each of its clips will take."""
    encoding, runner = encoder.encoding, run.runner
    videos = (
        [] if encoding.lazy else [table for table in tables if clips_in(table[:1])[0].clip.kind == "video"]
    )
    parts = (
        take(table, np.arange(len(table))[span])
        for table in videos
        for span in spans(table["hash"].to_pylist(), MEASURED)
    )
    tasks = (Task([encoding, part["hash"].to_pylist()], (run.data, part, encoder)) for part in parts)
    # Not in this process, which would load the processor only for the workers to load it again.
    here = None if sum(map(len, videos)) < 3 else False
    results = list(
        runner.map(
            runner.cached(measure_videos, "encode", LIBRARIES), tasks, memory=PROCESSOR_MEMORY, here=here
        )
    )
    frames = (size for result in results for size in result.shard.summary["sizes"])

    def size_of(probed: Probed) -> int:
        heard = probed if probed.clip.kind == "audio" else probed.sound
        samples = min(heard.seconds * encoding.audio.rate, encoding.most_samples or np.inf) if heard else 0
        return 0 if encoding.lazy else int(4 * samples) + (0 if heard is probed else next(frames))

    return [list(map(size_of, clips_in(table))) for table in tables]


def _announce(run: Run, size: int, encoding: ClipEncoding) -> None:
    if not size or encoding.codec:
        return
    log.info(f"encode: the clips take up to {size / 1e6:,.1f} MB of disk; with encode.lazy they take none")
    if (
        not storage.is_url(folder := run.runner.cache.folder)
        and size > (disk := shutil.disk_usage(folder)).total
    ):
        raise UserError(
            f"encode: the clips need {size / 1e9:,.1f} GB, on a disk of {disk.total / 1e9:,.1f} GB; set "
            f"encode.lazy: true, or {SHORTEN}"
        )


def _shards(table: pa.Table, weights: list[int]) -> Iterator[pa.Table]:
    """They end where the hashes decide, so that a new clip changes only its own."""
    start = filled = 0
    for stop, (digest, weight) in enumerate(zip(table["hash"].to_pylist(), weights, strict=True), 1):
        filled += weight
        if stop == len(table) or is_boundary(digest.encode(), weight, filled, SHARD_VALUES):
            yield take(table, np.arange(start, stop))
            start, filled = stop, 0


def clip_summaries(encoding: ClipEncoding, store: Store[Any]) -> Iterator[str]:
    for kind in CLIP_KINDS:
        if not (own := [at for at, shard in enumerate(store.shards) if modality_of(shard) == kind]):
            continue
        tokens, grids = (
            np.concatenate([store.read(at, f"{name}.npy") for at in own]) for name in ("tokens", "grid")
        )
        parts, valid = [plural(len(tokens), MODALITIES[kind].noun)], tokens > 0
        if kind == "video" and valid.any():
            parts.append(f"{span_of(grids[valid, 0])} frames and {span_of(tokens[valid])} tokens each")
        elif valid.any():
            parts[0] += f" at {encoding.audio.rate:,} Hz"
            parts += [f"{span_of(tokens[valid])} {'codes' if encoding.codec else 'tokens'} each"] * bool(
                tokens.max() > 1
            )
        size = sum(store.shards[at].files["values.npy"].size for at in own)
        parts.append("only their plans stored" if encoding.lazy else f"{size / 1e6:,.1f} MB")
        yield ", ".join(parts + [f"{(~valid).sum():,} could not be encoded"] * (not valid.all()))
