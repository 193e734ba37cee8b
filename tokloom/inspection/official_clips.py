"""Whether a stored clip gives what the model's own processor makes of it when it is decoded again."""

from functools import lru_cache
from typing import Any

import numpy as np

from tokloom.core.errors import UserError, first_line
from tokloom.dataset.media import TimedMedium
from tokloom.media.audio.codec import codes_of, load_codec
from tokloom.media.clip_processor import ClipProcessor
from tokloom.media.clip_shards import values_of, waveform_of
from tokloom.media.clip_tensors import clip_tensors
from tokloom.media.image.checkpoint import Checkpoint
from tokloom.media.image.towers import quiet
from tokloom.media.video.decoding import decode
from tokloom.media.video.frames import SOUND, timing_of

LARGEST = 2**28  # bytes of decoded frames that the processor is given at once


@lru_cache(maxsize=1)
def _processor(checkpoint: Checkpoint) -> ClipProcessor:
    try:
        return ClipProcessor(checkpoint.source, checkpoint.revision)
    except Exception as error:  # the hub, transformers and each processor have kinds of their own
        raise UserError(
            f"cannot load the processor of {checkpoint.given} ({first_line(error)}); is it still there?"
        ) from error


def is_official_clip(clip: TimedMedium, name: str) -> bool:
    """Frames that are too many for the processor, or that `video.max_pixels` shrank, are only made again."""
    checkpoint, encoding, probed, plan = Checkpoint.of(name), clip.encoding, clip.probed, clip.plan
    heard = probed if clip.kind == "audio" else probed.sound
    given: dict[str, Any] = {}
    with clip.source() as data, quiet():
        if heard:
            given = {"audio": [waveform_of(data, heard, encoding)], "sampling_rate": encoding.audio.rate}
        if codec := encoding.codec:
            return np.array_equal(
                codes_of(load_codec(checkpoint, codec, "auto"), codec, given["audio"][0]), clip.values
            )
        model, processor = encoding.model, _processor(checkpoint)
        assert model
        if plan.numbers:
            pixels = probed.width * probed.height
            if 3 * pixels * len(plan.numbers) > LARGEST or pixels > (encoding.max_pixels or pixels):
                return np.array_equal(values_of(data, probed, plan, encoding), clip.values)
            numbers, repeats = np.unique(plan.numbers, return_inverse=True)
            frames = np.stack(list(decode(data, probed, numbers.tolist())))[repeats]
            given |= {"videos": [frames], "videos_kwargs": timing_of(plan)} | (SOUND if heard else {})
        markup, made = getattr(model, clip.kind).markup, clip_tensors(model, lambda: processor, [clip.stored])
        if markup.text:
            written, wanted = processor.run(markup, **given)
            if not np.array_equal(processor.block(markup, written), clip.runs):
                return False
        else:
            wanted = processor.call(processor.official.feature_extractor, given.pop("audio"), **given)
    return all(np.array_equal(made.get(name, ()), tensor) for name, tensor in wanted.items())
