"""The modalities: the kinds of media that a record can hold."""

import re
from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from tokloom.core.errors import RecordError
from tokloom.files import images
from tokloom.media.audio import decoding as audio
from tokloom.media.clips import Clip, Probed
from tokloom.media.video import decoding as video
from tokloom.store.record import AUDIO, IMAGE, VIDEO, Media


class Modality(NamedTuple):
    part: Media
    noun: str  # for one of them
    suffixes: str  # a pattern
    implied: tuple[str, ...]  # the suffixes to try, where names have none
    probe: Callable[[str, Clip], Probed] | None = None  # of a clip, from the data folder


MODALITIES = {
    "image": Modality(IMAGE, "image", images.SUFFIXES, (".jpg", ".png", ".jpeg", ".webp")),
    "video": Modality(VIDEO, "video", video.SUFFIXES, (".mp4", ".mkv", ".webm", ".avi"), video.probe),
    "audio": Modality(AUDIO, "audio clip", audio.SUFFIXES, (".wav", ".flac", ".mp3"), audio.probe),
}
CLIP_KINDS = tuple(kind for kind, modality in MODALITIES.items() if modality.probe)
_BY_SUFFIX = re.compile(
    r"[^.]\.(?:{})\s*$".format("|".join(f"(?P<{kind}>{one.suffixes})" for kind, one in MODALITIES.items())),
    re.IGNORECASE,
)


def kind_of_file(name: object) -> str | None:
    """By its suffix."""
    match = _BY_SUFFIX.search(name[-16:]) if isinstance(name, str) else None
    return match.lastgroup if match else None


def probe_clip(data: str, clip: Clip) -> Probed:
    """Raises RecordError if it cannot be used."""
    probe = MODALITIES[clip.kind].probe
    assert probe
    probed = probe(data, clip)
    if not clip.sound:
        return probed
    try:
        return replace(probed, sound=probe_clip(data, clip.sound))
    except RecordError as error:
        is_silent = clip.sound.place == clip.place and (clip.frames or str(error).startswith("no audio"))
        raise RecordError(f"a video without sound: {clip}") if is_silent else error from None
