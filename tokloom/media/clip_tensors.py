"""What a model gets of a clip: its ids when it is encoded, and its tensors when it is loaded."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from tokloom.core.errors import RecordError, require
from tokloom.media.audio.features import as_float, audio_arguments, run_audio, widened
from tokloom.media.clip_encoding import ClipModel, Plan
from tokloom.media.clip_processor import ClipProcessor, Tensors, joined
from tokloom.media.video import qwen
from tokloom.media.video.frames import run_video, shape_only, with_extras
from tokloom.store.arrays import Array


class StoredClip(NamedTuple):
    plan: Plan
    values: Array

    @property
    def frames(self) -> Array:
        return self.values[: math.prod(self.plan.shape)].reshape(self.plan.shape)

    @property
    def waveform(self) -> Array:
        if self.plan.shape:
            return self.values[math.prod(self.plan.shape) :].copy().view(np.float32)
        return as_float(self.values)


def with_sound(frames: Array, sound: Array | None) -> Array:
    """A video's stored values."""
    return frames.ravel() if sound is None else np.concatenate([frames, sound.view(np.uint8)], axis=None)


def video_block(
    processor: ClipProcessor, model: ClipModel, plan: Plan, sound: Array | None
) -> tuple[Plan, Array]:
    """The plan with its small tensors and its sound, and the video's ids as runs. It needs no frame."""
    assert model.video
    written, tensors = run_video(processor, model.video, plan, shape_only(plan.shape))
    if sound is not None:
        assert model.audio
        plan, heard = replace(plan, samples=len(sound)), audio_arguments(model.audio, sound)
        written, _ = run_video(processor, model.video, plan, shape_only(plan.shape), heard)
    return with_extras(plan, tensors), processor.block(model.video.markup, written)


def audio_block(processor: ClipProcessor, model: ClipModel, waveform: Array) -> Array:
    """Its ids, as runs."""
    assert model.audio
    written, _ = run_audio(processor, model.audio, waveform)
    if model.audio.markup.text and processor.official.audio_token_id not in written[:, 0]:
        raise RecordError(
            f"audio too short: the model gives {len(waveform) / model.audio.rate:.3f} s no token"
        )
    return processor.block(model.audio.markup, written)


def clip_tensors(
    model: ClipModel, processor: Callable[[], ClipProcessor], media: Sequence[StoredClip | Tensors]
) -> Tensors:
    """For a batch's clips in their order, with any images that share their tensors already converted.

    The processor is opened only if it is needed, which it is not for the frames of a model like Qwen.
    """
    torch = require("torch", "torch")
    parts, heard, patched = list[Tensors](), list[Tensors](), list[Array]()
    for clip in media:
        if not isinstance(clip, StoredClip):
            parts.append(clip)
            continue
        if clip.plan.shape and model.video and model.video.patching:
            patched.append(clip.frames)
            extras = clip.plan.extras.items()
            parts.append(
                {name: torch.from_numpy(np.array(values, dtype)) for name, (dtype, values) in extras}
            )
        elif clip.plan.shape and model.video:
            parts.append(run_video(processor(), model.video, clip.plan, torch.tensor(clip.frames))[1])
        if clip.plan.samples and model.audio:
            heard.append(run_audio(processor(), model.audio, clip.waveform)[1])
        if clip.plan.samples and clip.plan.shape:
            parts.append({"use_audio_in_video": True})
    if patched and model.video and model.video.patching:
        parts.append({qwen.PIXELS: qwen.patches(model.video.patching, patched)})
    return joined(parts + (widened(model.audio, heard) if model.audio else []))
