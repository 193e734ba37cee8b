"""Asks a model's video processor which frames it takes of a clip and at what size, and then gives it those.

Planning needs no pixels: the processor is handed tensors that have only a shape. So a video's tokens are
known before it is decoded, and its frames are resized one at a time.
"""

import copy
import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
from msgspec.structs import replace

from tokloom.core.errors import require
from tokloom.media.clip_encoding import ClipEncoding, Plan, Resize, VideoInput
from tokloom.media.clip_processor import ClipProcessor, Tensors
from tokloom.media.clips import Probed
from tokloom.media.video.decoding import decode, frame_times
from tokloom.store.arrays import Array

_LAYOUT = {"input_data_format": "channels_first"}
_UNSCALED = {"do_rescale": False, "do_normalize": False}
USUAL_FPS = 2.0  # for a processor that would take every frame
SOUND = {"load_audio_from_video": True, "audio_from_video_indices": [0]}  # a processor's audio is the video's


def plan_frames(processor: ClipProcessor, encoding: ClipEncoding, data: str, probed: Probed) -> Plan:
    sampler = processor.official.video_processor
    rate = probed.rate or encoding.fps
    assert rate
    seconds = probed.seconds or probed.count / rate
    metadata = {"total_num_frames": probed.count, "fps": rate, "duration": seconds}
    metadata |= {"width": probed.width, "height": probed.height}
    fps = encoding.fps or getattr(sampler, "fps", None) or USUAL_FPS
    most = encoding.max_frames or getattr(sampler, "max_frames", None) or getattr(sampler, "num_frames", None)
    if probed.clip.frames:
        numbers = _evenly(probed.count, min(probed.count, most or probed.count))
    else:
        numbers = _sampled(sampler, metadata, fps, most)
    # Some processors refuse fewer frames than a patch has. They fill a later patch up in this way.
    numbers += numbers[-1:] * (getattr(sampler, "temporal_patch_size", 1) - len(numbers))
    places: Sequence[float] = numbers
    if probed.is_variable:
        times = frame_times(data, probed)
        numbers = (times.searchsorted(np.array(numbers) / rate + 1e-6, "right") - 1).tolist()
        places = (times[numbers] * rate + 1e-6).tolist()
    if abs(len(numbers) - seconds * fps) >= 2:  # more than rounding to pairs of frames explains
        fps = len(numbers) / seconds
    shrink = min(math.sqrt((encoding.max_pixels or math.inf) / (probed.width * probed.height)), 1)
    size = max(int(probed.height * shrink), 1), max(int(probed.width * shrink), 1)
    plan = Plan(tuple(numbers), tuple(places), metadata, float(fps))
    steps = _resizes(processor, plan, *size)
    size = (steps[-1].height, steps[-1].width) if steps else (probed.height, probed.width)
    return replace(plan, steps=steps, shape=(len(numbers), 3, *size))


def _evenly(total: int, count: int) -> list[int]:
    return [number * total // count for number in range(count)]


def _sampled(sampler: Any, metadata: dict[str, Any], fps: float, most: int | None) -> list[int]:
    """The processor's own choice. One that has no limit on the frames is asked for a lower rate."""
    from transformers.video_utils import VideoMetadata

    sampler, total, seconds = copy.copy(sampler), metadata["total_num_frames"], metadata["duration"]
    if hasattr(sampler, "max_frames"):
        sampler.max_frames = most
    elif getattr(sampler, "num_frames", None):
        sampler.num_frames = most
    for rate in (fps, *((most + part) / seconds for part in (0.001, -0.999) if most)):
        numbers = []
        with suppress(ValueError, ArithmeticError, RuntimeError):  # of a clip with too few frames
            numbers = [int(number) for number in sampler.sample_frames(VideoMetadata(**metadata), fps=rate)]
        if not numbers:
            break
        if len(numbers) <= (most or len(numbers)):
            return [min(number, total - 1) for number in numbers]
    return _evenly(total, max(min(int(seconds * fps), total, most or total), 1))


@cache
def _recording(kind: type) -> type:
    """A video processor's class with its base's `resize` replaced by one that only takes notes."""
    import torch
    from transformers import BaseVideoProcessor

    def resize(
        self: Any, image: Any, size: Any, resample: Any = None, antialias: bool = True, **_: Any
    ) -> Any:
        height, width = size.height, size.width
        if not (height and width):
            blank = torch.zeros(image.shape[-3:], dtype=torch.uint8)
            height, width = BaseVideoProcessor.resize(self, blank, size, resample, antialias).shape[-2:]
        self.steps.append(Resize(int(height), int(width), int(resample), antialias))
        return image.new_empty((*image.shape[:-2], height, width))

    return type(kind.__name__, (kind, type("Notes", (BaseVideoProcessor,), {"resize": resize})), {})


def _resizes(processor: ClipProcessor, plan: Plan, height: int, width: int) -> tuple[Resize, ...]:
    """The whole processor is asked, since it may give its video processor sizes of its own."""
    official = copy.copy(processor.official)
    official.video_processor = recorder = copy.copy(official.video_processor)
    recorder.__class__, recorder.steps = _recording(recorder.__class__), []
    frames, options = shape_only((len(plan.numbers), 3, height, width)), _UNSCALED | _LAYOUT | timing_of(plan)
    processor.call(official, text=[official.video_token], videos=[frames], videos_kwargs=options)
    return tuple(recorder.steps)


def shape_only(shape: Sequence[int]) -> Any:
    torch = require("torch", "torch")
    return torch.empty(tuple(shape), dtype=torch.uint8, device="meta")


def resized(plan: Plan, frames: Iterable[Array]) -> Array:
    """uint8 `plan.shape`, from one frame (H, W, 3) for each of its distinct numbers."""
    torch = require("torch", "torch")
    from transformers.image_utils import SizeDict

    stored, numbers = np.empty(plan.shape, np.uint8), np.array(plan.numbers)
    for number, frame in zip(np.unique(numbers), frames, strict=True):
        image = torch.from_numpy(np.require(frame, requirements=["C", "W"])).permute(2, 0, 1)[None]
        for step in plan.steps:
            image = _resizer().resize(image, SizeDict(step.height, step.width), step.resample, step.antialias)
        for at in np.flatnonzero(numbers == number):
            torch.from_numpy(stored[at]).copy_(image[0])
    return stored


@cache
def _resizer() -> Any:
    from transformers import BaseVideoProcessor

    return BaseVideoProcessor()


def read_frames(data: str, probed: Probed, plan: Plan) -> Array:
    return resized(plan, decode(data, probed, sorted(set(plan.numbers))))


def run_video(
    processor: ClipProcessor, video: VideoInput, plan: Plan, frames: Any, sound: Tensors | None = None
) -> tuple[Array, Tensors]:
    """As `ClipProcessor.run`. `frames` may have only a shape, and `sound` has the arguments for its audio."""
    options = {"do_resize": False} | _LAYOUT | (_UNSCALED if frames.is_meta else {})
    heard = SOUND | sound if sound else {}
    return processor.run(video.markup, videos=[frames], videos_kwargs=options | timing_of(plan), **heard)


def timing_of(*plans: Plan) -> dict[str, Any]:
    """A processor's `videos_kwargs` for frames that are chosen already."""
    from transformers.video_utils import VideoMetadata

    metadata = [VideoMetadata(**plan.metadata, frames_indices=list(plan.places)) for plan in plans]
    # Qwen2.5-Omni takes the time between frames from `fps`, and not from the metadata.
    return {"do_sample_frames": False, "video_metadata": metadata, "fps": plans[0].fps}


def with_extras(plan: Plan, tensors: Tensors) -> Plan:
    """With those of a run on shapes alone that do not hold pixels."""
    small = {name: tensor.numpy() for name, tensor in tensors.items() if not tensor.is_meta}
    return replace(plan, extras={name: (array.dtype.name, array.tolist()) for name, array in small.items()})
