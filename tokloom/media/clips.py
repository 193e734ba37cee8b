"""A clip: the video or the audio in a file, in a stretch of one, or in a list of frames.

A record lists its media by name. Until they are checked, an image's name is its path, and a clip's is
`Clip.name`. From then on it is a hash, which for a clip starts with its kind.
"""

import hashlib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, cast

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from tokloom.core.errors import RecordError, require
from tokloom.files import images
from tokloom.files.archives import Stamp, files_in, open_place, read_place, stamp

_MARK = "\0"  # which no path holds
_FRAME = re.compile(rf"\.(?:{images.SUFFIXES})$", re.IGNORECASE)
# FFmpeg's readers of containers that hold their own data. Playlists and scripts, which name other files and
# URLs, are not among them.
DEMUXERS = "mov,matroska,avi,mpegts,mpeg,flv,asf,gif,ogg,wav,w64,aiff,caf,au,flac,mp3,aac,amr,nistsphere"
SLACK = 0.1  # seconds by which a manifest's rounded figures may miss the end of a file


class Clip(Struct, frozen=True, omit_defaults=True):
    kind: str
    place: str  # of its file, of its folder of frames, or of its first frame
    frames: tuple[str, ...] = ()
    start: float | None = None  # seconds
    seconds: float | None = None
    sound: "Clip | None" = None  # that goes with a video

    @property
    def name(self) -> str:
        return _MARK + msgspec.json.encode(self).decode()

    @property
    def places(self) -> tuple[str, ...]:
        return (self.frames or (self.place,)) + (self.sound.places if self.sound else ())

    def __str__(self) -> str:
        return self.place[:200] + (f" from {self.start:g} s" if self.start else "")


class Probed(Struct, frozen=True, omit_defaults=True):
    """A clip that can be decoded.

    `count` is of its frames or its samples, and `rate` of those in a second.
    """

    clip: Clip
    count: int
    rate: float  # 0 for a list of frames, which has none
    seconds: float
    width: int = 0  # upright
    height: int = 0
    first: int = 0  # of its frames or samples, among those of its file
    is_variable: bool = False  # its frames are not evenly spaced
    sound: "Probed | None" = None


def clip_of(name: str) -> Clip | None:
    """None for an image's path."""
    return msgspec.json.decode(name[1:], type=Clip) if name.startswith(_MARK) else None


def shown_name(name: str) -> str:
    return str(clip_of(name) or name[:200])


def places_of(name: str) -> tuple[str, ...]:
    clip = clip_of(name)
    return clip.places if clip else (name,)


def with_frames(data: str, clip: Clip) -> Clip:
    """With its frames listed, if it names a folder of them."""
    listed = files_in(data, clip.place) if clip.kind == "video" and not clip.frames else None
    return replace(clip, frames=tuple(filter(_FRAME.search, listed))) if listed else clip


def stamps(data: str, name: str) -> list[tuple[str, Stamp]]:
    """They change whenever a medium's files do."""
    clip = clip_of(name)
    return [(place, stamp(data, place)) for place in (with_frames(data, clip).places if clip else [name])]


def file_hash(data: str, place: str, noun: str) -> str:
    """Its SHA-256. A file is read once in a process, however many clips lie in it."""
    return _file_hash(data, place, noun, stamp(data, place))


@lru_cache(maxsize=2**14)
def _file_hash(data: str, place: str, noun: str, _stamp: Stamp) -> str:
    with open_place(data, place, noun) as file:
        return hashlib.file_digest(cast(Any, file), "sha256").hexdigest()


def files_hash(data: str, clip: Clip) -> str:
    """Equal for the clips of one file."""
    hashes = [file_hash(data, place, clip.kind) for place in clip.frames or [clip.place]]
    return hashlib.sha256("".join(hashes).encode()).hexdigest() if clip.frames else hashes[0]


def clip_hash(data: str, clip: Clip) -> str:
    """KIND:HEX. For a whole file, the digits are its SHA-256."""
    digest = files_hash(data, clip)
    if clip.start is not None or clip.seconds is not None or clip.sound:
        described = [digest, clip.start, clip.seconds, clip.sound and clip_hash(data, clip.sound)]
        digest = hashlib.sha256(msgspec.json.encode(described)).hexdigest()
    return f"{clip.kind}:{digest}"


def hash_of(data: str, name: str) -> str:
    """What the record store calls a medium of this name."""
    if clip := clip_of(name):
        return clip_hash(data, with_frames(data, clip))
    return hashlib.sha256(read_place(data, name)).hexdigest()


def stretch(clip: Clip, length: float) -> tuple[float, float | None]:
    """The seconds at which a clip starts and stops in a file of this length; None is the file's end."""
    start = clip.start or 0.0
    stop = None if clip.seconds is None else start + clip.seconds
    if start >= length or (stop is not None and stop > length + SLACK):
        raise RecordError(f"range outside the {clip.kind}: it has {length:.2f} s, in {clip}")
    # A duration alone is mostly the file's own, rounded.
    is_whole = stop is None or stop >= length - SLACK * (clip.start is None)
    return start, None if is_whole else stop


@contextmanager
def open_stream(data: str, clip: Clip) -> Iterator[Any]:
    """PyAV's best stream of the clip's kind. Any failure of FFmpeg's in the block becomes a RecordError."""
    av = require("av", "media")
    options = {"format_whitelist": DEMUXERS, "protocol_whitelist": "none"}
    with open_place(data, clip.place, clip.kind) as file:
        head, size = file.read(512), file.seek(0, 2)
        file.seek(0)
        if not head:
            raise RecordError(f"empty {clip.kind}: the file has no bytes, in {clip}")
        if b"git-lfs" in head[:100]:
            raise RecordError(f"a Git LFS pointer: run `git lfs pull`, for {clip}")
        try:
            with av.open(_Nameless(file), container_options=options, metadata_errors="ignore") as container:
                stream = container.streams.best(clip.kind)
                if stream is None or stream.disposition & av.stream.Disposition.attached_pic:
                    raise RecordError(f"no {clip.kind} in the file: {clip}")
                if stream.codec_context is None:
                    raise RecordError(f"unsupported codec: convert {clip} to MP4 or FLAC")
                if _is_cut_short(stream, head, size):
                    raise RecordError(f"truncated {clip.kind}: the file ends early, in {clip}")
                # With more threads, whether a frame is marked as damaged depends on their timing.
                stream.codec_context.thread_count = 1
                yield stream
        except av.FFmpegError as error:
            raise RecordError(f"damaged {clip.kind}: {error.strerror}, in {clip}") from None


class _Nameless:
    """A file from which FFmpeg can take no hint of its format, and no folder. Its content alone decides."""

    def __init__(self, file: Any) -> None:
        self.read, self.tell, self._file = file.read, file.tell, file

    def seek(self, offset: int, whence: int = 0) -> int:
        try:
            return int(self._file.seek(offset, whence))
        except (OSError, ValueError, OverflowError):  # where a damaged index points
            return -1


def _is_cut_short(stream: Any, head: bytes, size: int) -> bool:
    """By the size that a header declares, or by an index. FFmpeg reads such a file without a complaint."""
    if head.startswith(b"RIFF"):
        declared = int.from_bytes(head[4:8], "little")
        # A file that was written to a pipe declares nearly 2 or 4 GiB. Some writers count these 8 bytes too.
        return size < declared < 2**31 - 2**17
    entries = stream.index_entries
    return len(entries) > 0 and bool(entries[-1].pos + entries[-1].size > size)
