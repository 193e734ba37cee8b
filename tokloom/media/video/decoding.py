"""Counts and decodes a video's frames with PyAV, to the bytes that torchcodec gives.

A frame's number is its place in the order of display. Headers miscount frames, so the packets are counted,
which costs one read of the file and no decoding. One frame is held at a time.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from tokloom.core.errors import RecordError, require
from tokloom.files.archives import read_place
from tokloom.files.images import MAX_PIXELS, check_image, open_image
from tokloom.media.clips import Clip, Probed, open_stream, stretch
from tokloom.store.arrays import Array

SUFFIXES = "mp4|mkv|webm|avi|mov|m4v|mpe?g|flv|wmv|ogv|3gp"
# In other containers, such as AVI and MPEG-TS, a packet does not say which frame it holds, and seeking gives
# wrong ones. Those are decoded from their start.
INDEXED = ("mov", "matroska")
UNEVEN = 0.1  # seconds off the average rate, from which a frame is given its own time


class Timeline(NamedTuple):
    ticks: Array  # int64, rising: when each frame is shown
    keyframes: Array  # the same, for those at which decoding can start
    tick: Any  # seconds, as a fraction
    end: int

    @property
    def times(self) -> Array:
        times: Array = (self.ticks - self.ticks[0]) * float(self.tick)
        return times


def probe(data: str, clip: Clip) -> Probed:
    if clip.frames:
        return _probe_frames(data, clip)
    with open_stream(data, clip) as stream:
        timeline = _timeline(stream, clip)
        declared = _declared_seconds(stream)
    times, length = timeline.times, float((timeline.end - int(timeline.ticks[0])) * timeline.tick)
    if declared > float(timeline.end * timeline.tick) + 5 * UNEVEN:
        raise RecordError(f"truncated video: {length:.1f} of its {declared:.1f} s are there, in {clip}")
    start, stop = stretch(clip, length)
    first, last = times.searchsorted(np.array([start, stop or np.inf]) - 1e-6).tolist()
    if first == last:
        raise RecordError(f"range outside the video: it holds no frame, in {clip}")
    edges = [*timeline.ticks.tolist(), timeline.end]
    # In torchcodec's own order of rounding, since a processor cuts a duration to whole seconds.
    begins, ends = (edges[at] * timeline.tick.numerator / timeline.tick.denominator for at in (first, last))
    rate = (last - first) / (ends - begins)
    drift = np.abs(times[first:last] - times[first] - np.arange(last - first) / rate).max()
    probed = Probed(clip, last - first, rate, ends - begins, first=first)
    height, width, _ = next(decode(data, probed, [0])).shape
    return replace(probed, width=width, height=height, is_variable=bool(drift > max(UNEVEN, 1 / rate)))


def _probe_frames(data: str, clip: Clip) -> Probed:
    if clip.start is not None or clip.seconds is not None:
        raise RecordError(f"unsupported content: a range in a list of frames, in {clip}")
    sizes = set()
    for place in clip.frames:
        content = read_place(data, place, "video")
        try:
            sizes.add(check_image(content))
        except RecordError as error:
            raise RecordError(f"{error}, in the frame {place[:200]}") from None
    if len(sizes) > 1:
        raise RecordError(f"frames of different sizes: {clip}")
    return Probed(clip, len(clip.frames), 0.0, 0.0, *sizes.pop())


def _is_indexed(stream: Any) -> bool:
    return str(stream.container.format.name).startswith(INDEXED)


def _declared_seconds(stream: Any) -> float:
    """Of a Matroska file, whose index lies at its end and so cannot show that the file was cut short."""
    container = stream.container
    if not container.format.name.startswith("matroska"):
        return 0.0
    if tagged := stream.metadata.get("DURATION", "").split(":")[-3:]:
        try:
            return sum(float(part) * 60**power for power, part in enumerate(reversed(tagged)))
        except ValueError:
            pass
    return (container.duration or 0) / 1e6 if len(container.streams) == 1 else 0.0


def _timeline(stream: Any, clip: Clip) -> Timeline:
    if stream.width * stream.height > MAX_PIXELS:
        raise RecordError(f"video too large: {stream.width}x{stream.height}, in {clip}")
    ticks, keyframes, last = list[int](), list[int](), (-(2**63), 0)
    for packet in stream.container.demux(stream):
        if packet.is_corrupt:
            raise RecordError(f"damaged video: a packet is incomplete, in {clip}")
        if not _is_indexed(stream):
            shown = [(frame.pts, frame.duration) for frame in packet.decode()]
        elif packet.size and packet.pts is not None:
            shown = [] if packet.is_discard else [(packet.pts, packet.duration)]
            keyframes += [packet.pts] * packet.is_keyframe
        else:
            continue
        for tick, duration in shown:
            ticks.append(sum(last) if tick is None and ticks else tick or 0)
            last = max(last, (ticks[-1], duration or 0))
    if not ticks:
        raise RecordError(f"empty video: it has no frame, in {clip}")
    usual = (last[0] - min(ticks)) // (len(ticks) - 1) if len(ticks) > 1 else 0
    return Timeline(np.sort(ticks), np.sort(keyframes), stream.time_base, last[0] + (last[1] or usual or 1))


def frame_times(data: str, probed: Probed) -> Array:
    """float64: the second of the clip at which each of its frames is shown."""
    with open_stream(data, probed.clip) as stream:
        times = _timeline(stream, probed.clip).times[probed.first :][: probed.count]
    return np.asarray(times - times[0])


def decode(data: str, probed: Probed, numbers: Sequence[int]) -> Iterator[Array]:
    """uint8 (H, W, 3), upright: the clip's frames of these numbers, which rise."""
    clip = probed.clip
    if clip.frames:
        for number in numbers:
            yield np.asarray(open_image(read_place(data, clip.frames[number], "video")))
        return
    wanted, given = [probed.first + number for number in numbers], 0
    with open_stream(data, clip) as stream:
        timeline = _timeline(stream, clip) if _is_indexed(stream) and wanted != [0] else None
    with open_stream(data, clip) as stream:
        to_rgb = _Converter(stream)
        frames = _by_time(stream, timeline, wanted, clip) if timeline else _in_order(stream, wanted, clip)
        for frame in frames:
            given += 1
            yield to_rgb(frame)
    if given < len(wanted):
        raise RecordError(f"damaged video: frame {wanted[given]:,} cannot be decoded, in {clip}")


def _decoded(packet: Any, clip: Clip) -> list[Any]:
    """A decoder hides damage by repeating what it has, also in the frames that follow."""
    frames: list[Any] = packet.decode()
    if broken := [frame for frame in frames if frame.is_corrupt]:
        raise RecordError(f"damaged video: at {broken[0].time or 0:.1f} s, in {clip}")
    return frames


def _in_order(stream: Any, wanted: list[int], clip: Clip) -> Iterator[Any]:
    frames = (frame for packet in stream.container.demux(stream) for frame in _decoded(packet, clip))
    numbers = set(wanted)
    yield from (frame for at, frame in zip(range(wanted[-1] + 1), frames, strict=False) if at in numbers)


def _by_time(stream: Any, timeline: Timeline, wanted: list[int], clip: Clip) -> Iterator[Any]:
    """Seeks past the stretches between keyframes that hold none of them."""
    ticks = timeline.ticks[wanted].tolist()
    starts = timeline.keyframes.searchsorted(ticks, "right") - 1
    needed, container = set(ticks), stream.container
    # An H.264 frame that no other refers to need not be decoded. HEVC's mark for those is not as strict.
    may_skip = stream.codec_context.name == "h264"

    def frames() -> Iterator[Any]:
        for packet in container.demux(stream):
            if may_skip:
                stream.codec_context.skip_frame = "DEFAULT" if packet.pts in needed else "NONREF"
            yield from _decoded(packet, clip)

    running, reached, frame = frames(), 0, None
    for tick, start in zip(ticks, starts.tolist(), strict=True):
        if start > reached + 1:
            container.seek(int(timeline.keyframes[start]), stream=stream)
            running = frames()
        if frame is None or frame.pts != tick:
            frame = next((one for one in running if one.pts is not None and one.pts >= tick), None)
        if frame is None or frame.pts != tick:
            return
        reached = start
        yield frame


class _Converter:
    """Frames to upright RGB, all at the size that the stream declares."""

    def __init__(self, stream: Any) -> None:
        self._size = f"{stream.width}:{stream.height}"
        self._tick = stream.time_base
        self._form: tuple[Any, ...] = ()
        self._graph: Any = None

    def __call__(self, frame: Any) -> Array:
        if (form := (frame.width, frame.height, frame.format.name)) != self._form:
            graph = require("av.filter", "media").Graph()
            source = graph.add_buffer(width=form[0], height=form[1], format=form[2], time_base=self._tick)
            scale = graph.add("scale", f"{self._size}:flags=bicubic")
            graph.link_nodes(source, scale, graph.add("format", "rgb24"), graph.add("buffersink")).configure()
            self._form, self._graph = form, graph
        self._graph.vpush(frame)
        pixels: Array = self._graph.vpull().to_ndarray()
        return np.rot90(pixels, round(frame.rotation / 90))
