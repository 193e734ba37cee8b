"""Decodes audio with PyAV to one channel at a model's rate, to the samples that torchcodec gives.

A stretch of a long file is reached by seeking, and only it is held in memory.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from tokloom.core.errors import RecordError, require
from tokloom.media.clips import SLACK, Clip, Probed, open_stream, stretch
from tokloom.store.arrays import Array

SUFFIXES = "wav|mp3|flac|og[ga]|opus|m4a|aac|aiff?|sph|wma|amr"
LEAD = 1  # seconds decoded before a stretch, in which the codec and the resampler settle
# These state their exact length. So does an MP3 file with the header that also gives its encoder's delay.
_EXACT_LENGTH = ("flac", "wav", "w64", "aiff", "nistsphere", "ogg")


def probe(data: str, clip: Clip) -> Probed:
    """Decodes all of the clip, since damage shows in no other way."""
    with open_stream(data, clip) as stream:
        rate, container = stream.rate, stream.container.format.name
        is_exact = container in _EXACT_LENGTH or (container == "mp3" and stream.start_time)
        if not rate:
            raise RecordError(f"damaged audio: it has no sampling rate, in {clip}")
        first = round((clip.start or 0) * rate)
        limit = math.inf if clip.seconds is None else first + (clip.seconds + 2 * SLACK) * rate
        length = 0
        for position, frame in _frames(stream, clip, first):
            if (length := position + frame.samples) > limit:
                break
        declared = round((stream.duration or 0) * stream.time_base * rate)
        if is_exact and length < min(declared - SLACK * rate, limit) and first < declared:
            raise RecordError(f"truncated audio: it ends before its {declared / rate:.1f} s, in {clip}")
        if declared and container.startswith("mov"):
            length = min(length, declared)  # the rest only fills AAC's last frame
    if not length and not first:
        raise RecordError(f"empty audio: it has no sample, in {clip}")
    _, stop = stretch(clip, length / rate if length else declared / rate)
    count = (length if stop is None else round(stop * rate)) - first
    return Probed(clip, count, rate, count / rate, first=first)


def _frames(stream: Any, clip: Clip, first: int) -> Iterator[tuple[int, Any]]:
    """Each frame after the number of its first sample, from some way before the sample `first` on."""
    container, rate, tick = stream.container, stream.rate, stream.time_base
    position: int | None = 0
    origin = 0
    # Matroska's times are too coarse to tell a sample by.
    if first > 2 * LEAD * rate and tick * rate <= 1:
        origin = next((frame.pts or 0 for frame in container.decode(stream)), 0)
        container.seek(origin + int((first / rate - 2 * LEAD) / tick), stream=stream)
        position = None
    for frame in container.decode(stream):
        if frame.rate != rate:
            raise RecordError(f"damaged audio: its sampling rate changes, in {clip}")
        if position is None:
            position = round((frame.pts - origin) * tick * rate)
        yield position, frame
        position += frame.samples


def decode(data: str, probed: Probed, rate: int, most: int | None = None) -> Array:
    """float32 (n,): the clip or its first `most` samples.

    A stretch is a slice of the whole file's samples.
    """
    av, clip, native = require("av", "media"), probed.clip, int(probed.rate)
    start = round((clip.start or 0) * rate)
    stop = start + most if most else math.inf
    if clip.start is not None and clip.seconds is not None:
        stop = min(stop, round((clip.start + clip.seconds) * rate))
    elif clip.seconds is not None:
        stop = min(stop, math.ceil(probed.seconds * rate))
    # The resampler has the same phase as for the whole file if it starts at a whole second.
    begin = max(probed.first // native - LEAD, 0)
    end = probed.first + probed.count + (0 if clip.seconds is None else LEAD * native)
    resampler, parts, made = av.AudioResampler("fltp", "mono", rate), list[Array](), begin * rate
    with open_stream(data, clip) as stream:
        for position, frame in _frames(stream, clip, probed.first):
            if position >= end or made >= stop:
                break
            if position + frame.samples > begin * native:
                frame = _sliced(frame, max(begin * native - position, 0), end - position)
                for part in resampler.resample(frame):
                    parts.append(part.to_ndarray()[0])
                    made += part.samples
        parts += [part.to_ndarray()[0] for part in resampler.resample(None)]
    samples = np.concatenate([np.empty(0, np.float32), *parts])
    samples = samples[start - begin * rate : None if stop == math.inf else int(stop) - begin * rate]
    if not np.isfinite(samples).all():
        raise RecordError(f"damaged audio: some samples are not numbers, in {clip}")
    return samples


def _sliced(frame: Any, start: int, stop: int) -> Any:
    frame.pts = None  # or the resampler would fill gaps between the frames' times
    if not start and stop >= frame.samples:
        return frame
    step = 1 if frame.format.is_planar else len(frame.layout.channels)
    kept = np.ascontiguousarray(frame.to_ndarray()[:, start * step : stop * step])
    part = type(frame).from_ndarray(kept, format=frame.format.name, layout=frame.layout)
    part.rate, part.time_base = frame.rate, frame.time_base
    return part
