"""The encode stage's shard functions for clips, and how a lazy store's values are made again.

A video's values are its frames as uint8 (T, 3, H, W), then the bytes of any sound as float32. Audio's are its
waveform or its codes.
"""

import math
from collections import deque
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from tokloom.core.errors import RecordError, UserError
from tokloom.files import storage
from tokloom.media.audio import decoding as audio
from tokloom.media.audio.codec import codes_of, load_codec
from tokloom.media.audio.features import compact
from tokloom.media.clip_encoding import BLOCK, PLANS, ClipEncoding, Plan
from tokloom.media.clip_processor import ClipProcessor, open_clip_processor
from tokloom.media.clip_tensors import audio_block, video_block, with_sound
from tokloom.media.clips import Probed, clip_hash
from tokloom.media.image.checkpoint import Checkpoint
from tokloom.media.image.towers import assert_frozen, quiet
from tokloom.media.video import decoding as video
from tokloom.media.video.frames import plan_frames, read_frames
from tokloom.runner.cache import Output
from tokloom.store.arrays import Array, Ragged, offsets_of
from tokloom.store.tables import table

NO_RUNS = np.empty((0, 3), np.int32)


class Encoded(NamedTuple):
    plan: Plan
    runs: Array
    values: Array  # empty if they are not stored


class ClipEncoder(NamedTuple):
    """An encoding, and where this run finds what it needs. Small enough to send with every task."""

    encoding: ClipEncoding
    folder: str = ""  # of the processor's files
    checkpoint: Checkpoint | None = None  # of the codec
    device: str = "auto"

    @property
    def processor(self) -> ClipProcessor:
        assert self.encoding.model
        return open_clip_processor(
            self.encoding.model, lambda name: storage.open_file(f"{self.folder}/{name}")
        )

    @property
    def codec(self) -> Any:
        return load_codec(self.checkpoint, self.encoding.codec, self.device)

    def is_stored(self, runs: Array) -> bool:
        return not self.encoding.lazy and runs[:, 1].sum() <= (self.encoding.context or math.inf)

    def plan_video(self, data: str, probed: Probed, sound: Array | None = None) -> tuple[Plan, Array]:
        """Also its ids, as runs. No frame is decoded."""
        assert self.encoding.model
        plan = plan_frames(self.processor, self.encoding, data, probed)
        return video_block(self.processor, self.encoding.model, plan, sound)

    def video(self, data: str, probed: Probed) -> Encoded:
        sound = waveform_of(data, probed.sound, self.encoding) if probed.sound else None
        plan, runs = self.plan_video(data, probed, sound)
        if self.is_stored(runs):
            return Encoded(plan, runs, with_sound(read_frames(data, probed, plan), sound))
        if self.encoding.lazy:  # damage is to be found now, and not in the middle of training
            deque(video.decode(data, probed, sorted(set(plan.numbers))), maxlen=0)
        return Encoded(plan, runs, np.empty(0, np.uint8))

    def audio(self, data: str, probed: Probed) -> Encoded:
        waveform, (model, codec) = (
            waveform_of(data, probed, self.encoding),
            (self.encoding.model, self.encoding.codec),
        )
        plan = Plan(samples=len(waveform))
        if codec:
            return Encoded(plan, NO_RUNS, codes_of(self.codec, codec, waveform))
        assert model
        runs = audio_block(self.processor, model, waveform)
        return Encoded(plan, runs, waveform if self.is_stored(runs) else waveform[:0])


def waveform_of(data: str, probed: Probed, encoding: ClipEncoding) -> Array:
    waveform = audio.decode(data, probed, encoding.audio.rate, encoding.most_samples)
    if not len(waveform):
        raise RecordError("audio too short: it has no sample at the model's rate")
    return waveform


def values_of(data: str, probed: Probed, plan: Plan, encoding: ClipEncoding) -> Array:
    """As they would have been stored."""
    if not plan.numbers:
        return waveform_of(data, probed, encoding)
    sound = waveform_of(data, probed.sound, encoding) if probed.sound else None
    return with_sound(read_frames(data, probed, plan), sound)


def clips_in(rows: pa.Table) -> list[Probed]:
    return [msgspec.json.decode(text, type=Probed) for text in rows["clip"].to_pylist()]


def _unchanged(data: str, rows: pa.Table) -> list[Probed]:
    """Raises rather than rejects: a result is cached under a clip's hash, so it must be that clip's."""
    for probed, digest in zip(clips := clips_in(rows), rows["hash"].to_pylist(), strict=True):
        try:
            is_same = clip_hash(data, probed.clip) == digest
        except RecordError:
            is_same = False
        if not is_same:
            raise UserError(
                f"{probed.clip}: the data changed after it was sampled; run it again from the sample stage"
            )
    return clips


def measure_videos(data: str, rows: pa.Table, encoder: ClipEncoder) -> Output:
    """The bytes of each one's frames, if they will be stored."""
    sizes = []
    with quiet():
        for probed in clips_in(rows):
            try:
                plan, runs = encoder.plan_video(data, probed)
                sizes.append(math.prod(plan.shape) if encoder.is_stored(runs) else 0)
            except RecordError:
                sizes.append(0)
    return Output(len(rows), {}, {"sizes": sizes})


def encode_clips(data: str, rows: pa.Table, encoder: ClipEncoder) -> Output:
    """One shard of the media store. A clip that cannot be encoded is stored empty, with its reason."""
    clips, made = _unchanged(data, rows), list[Encoded]()
    summary: dict[str, Any] = {"modality": clips[0].clip.kind}
    with quiet():
        for index, probed in enumerate(clips):
            try:
                made.append(getattr(encoder, probed.clip.kind)(data, probed))
            except RecordError as error:
                where = "" if str(probed.clip) in str(error) else f", in {probed.clip}"
                summary.setdefault("reasons", {})[str(index)] = f"{error}{where}"
                made.append(Encoded(Plan(), NO_RUNS, np.empty(0, np.uint8)))
    plans, runs, parts = zip(*made, strict=True)
    values = np.concatenate(parts) if len(parts) > 1 else parts[0]
    tokens = list(map(len, parts)) if encoder.encoding.codec else [block[:, 1].sum() for block in runs]
    grids = [(plan.shape[0], *plan.shape[2:]) if plan.shape else (0, 0, plan.samples) for plan in plans]
    files = {
        "grid.npy": np.array(grids, np.int32),
        "tokens.npy": np.array(tokens, np.int32),
        PLANS: table(pa.schema([("plan", pa.string())]), {"plan": list(map(msgspec.json.encode, plans))}),
        **Ragged(np.concatenate(runs), offsets_of(list(map(len, runs)))).files(BLOCK),
        **Ragged(
            compact(values) if values.dtype.kind == "f" else values, offsets_of(list(map(len, parts)))
        ).files("values"),
    }
    if encoder.encoding.codec:
        summary["frozen_parameters"] = assert_frozen(encoder.codec)
    return Output(len(rows), files, summary)
