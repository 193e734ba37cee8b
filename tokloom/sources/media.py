"""Reads a row's media, each a path or embedded bytes."""

import posixpath
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from msgspec.structs import replace

from tokloom.core.encodings import composed
from tokloom.core.errors import RecordError, with_article
from tokloom.files import archives as places
from tokloom.media.clips import Clip
from tokloom.media.modalities import CLIP_KINDS, MODALITIES
from tokloom.sources.fields.names import EMPTY, Roles, plain_name, take
from tokloom.sources.fields.unused import Leftover
from tokloom.sources.options import (
    MAX_NESTING,
    MEDIA,
    MEMBER,
    TOO_DEEP,
    ReadOptions,
    kind_of,
)
from tokloom.store.record import Media

_URL = re.compile(r"(?!file:)[a-z][a-z0-9]+://", re.IGNORECASE)
# Where an object that stands for a medium has it.
_ADDRESSES = ("bytes", "path", "url", "file_name", "filename", "image", "video", "audio")
RANGE = ("offset", "duration")


@dataclass(frozen=True)
class GivenClip:
    """A clip as its row gives it. An image is given by its bare value."""

    kind: str
    value: Any  # a list, for frames
    start: float | None = None
    seconds: float | None = None
    sound: "GivenClip | None" = None

    @classmethod
    def of(cls, kind: str, value: Any, start: Any = None, seconds: Any = None) -> "GivenClip":
        """An object may hold its own range. As in NeMo, a duration of 0 is the rest of the file."""
        if isinstance(value, dict) and value.get("offset") is not None:
            start, seconds = map(value.get, RANGE)
            value = {key: item for key, item in value.items() if key not in RANGE}
        return cls(kind, value, as_seconds(start), as_seconds(seconds) or None)


def as_seconds(value: Any) -> float | None:
    if value in EMPTY:
        return None
    with suppress(TypeError, ValueError, OverflowError):
        if 0 <= float(value) < 1e9:
            return float(value)
    raise RecordError(f"malformed range: {str(value)[:40]} is no number of seconds")


def given_kind(medium: Any) -> str:
    return medium.kind if isinstance(medium, GivenClip) else "image"


def parts_of(media: list[Any]) -> tuple[Media, ...]:
    return tuple(MODALITIES[given_kind(medium)].part for medium in media)


def take_media(row: dict[str, Any], used: Roles, options: ReadOptions) -> list[Any]:
    """Remove what a row's fields for media hold, and give it as one list."""
    media = _take_images(row, used, options)
    for kind in CLIP_KINDS:
        if not (keys := getattr(used, kind)):
            continue
        value = take(row, keys, kind, options)
        listed = [one for one in (value if isinstance(value, list) else [value]) if one not in EMPTY]
        if (
            kind == "video"
            and listed
            and all(kind_of(one) == "image" for one in listed)
            and listed != [value]
        ):
            listed = [listed]
        # Only in NeMo's manifests do these columns surely cut the file. Elsewhere they may describe it.
        is_nemo = len(listed) == 1 and plain_name(keys[0]) == f"{kind}filepath"
        stretch = [row.pop(key, None) for key in RANGE] if is_nemo else []
        media += [GivenClip.of(kind, one, *stretch) for one in listed]
    return media


def _take_images(row: dict[str, Any], used: Roles, options: ReadOptions) -> list[Any]:
    value = take(row, used.image, "image", options)
    if used.folder and isinstance(row[used.folder[0]], str) and isinstance(value, str):
        folder = row.pop(used.folder[0])
        return [folder if folder.endswith(value) else posixpath.join(folder, value)]
    return [image for image in (value if isinstance(value, list) else [value]) if image not in (None, "")]


def media_leftovers(media: list[Any], used: Roles) -> list[Leftover]:
    left = []
    for medium in media:
        kind, value = given_kind(medium), getattr(medium, "value", medium)
        if isinstance(value, dict):
            column = (*getattr(used, kind), kind)[0]
            others = [key for key in value if key not in (MEMBER, MEDIA, *_ADDRESSES) or key in MODALITIES]
            left += [
                Leftover(f"{column}.{key}", value[key])
                for key in others
                if _address(value[key]) != _address(value)
            ]
    return left


def _address(image: Any) -> Any:
    if not isinstance(image, dict) or MEMBER in image:
        return image
    given = [image[key] for key in _ADDRESSES if image.get(key)]
    if given and isinstance(given[0], dict):
        return _address(given[0])
    # In JSON, `bytes` is usable only as base64.
    usable = (value for value in given if value != image.get("bytes") or places.is_embedded(str(value)))
    return next(usable, None)


def image_path(image: Any) -> str | None:
    """The path that an image is given by, unless it is embedded or at a URL."""
    image = _address(image)
    if isinstance(image, bool) or not isinstance(image, str | int):
        return None
    path = str(image).strip()
    if _URL.match(path) or places.is_embedded(path):
        return None
    return path.removeprefix("file://").replace("\\", "/")


def paths_of(medium: Any) -> list[tuple[str, str]]:
    """For a probe: each path after the medium's kind."""
    value = getattr(medium, "value", medium)
    paths = map(image_path, value[:1] if isinstance(value, list) else [value])
    return [(given_kind(medium), path) for path in paths if path]


def locate(medium: Any, file: str, options: ReadOptions) -> tuple[str, str]:
    """A medium's name in its record, and one by which it is sampled.

    If media are dropped, only that counts.
    """
    if not isinstance(medium, GivenClip):
        return _locate(medium, "image", file, options)
    clip, name = _locate_clip(medium, file, options)
    return clip.name, name


def _locate_clip(given: GivenClip, file: str, options: ReadOptions) -> tuple[Clip, str]:
    is_frames = isinstance(given.value, list) and given.kind == "video" and given.value
    if (
        options.images
        and isinstance(given.value, dict)
        and "array" in given.value
        and MEMBER not in given.value
    ):
        raise RecordError("unsupported content: audio as a list of samples, in place of a file or its bytes")
    located = [
        _locate(one, given.kind, file, options) for one in (given.value if is_frames else [given.value])
    ]
    place, name = located[0]
    clip = Clip(
        given.kind,
        place,
        tuple(frame for frame, _ in located) if is_frames else (),
        given.start,
        given.seconds,
    )
    if given.sound:
        clip = replace(clip, sound=_locate_clip(given.sound, file, options)[0])
    elif options.sound and given.kind == "video":
        clip = replace(clip, sound=Clip("audio", place, (), given.start, given.seconds))
    return clip, f"{name}@{given.start}" if given.start else name


def _locate(value: Any, kind: str, file: str, options: ReadOptions) -> tuple[str, str]:
    value = _address(value)
    if isinstance(value, dict) and MEMBER in value:
        inside = f"{file}//{value[MEMBER]}" if value[MEMBER] else file
        return options.root + inside, _base_name(str(value.get("path") or file))
    if (path := image_path(value)) is not None:
        base = options.base_of(kind)
        path = path.removeprefix(base.prefix) + base.suffix
        if len(path) > 4096 or "\0" in path:
            raise RecordError(f"malformed {kind}: not a path")
        return _on_disk(options.root, base.folder, path, kind) if options.images else ("", _base_name(path))
    address = str(value).strip()
    if places.is_embedded(address):
        member = places.uri_member(address)
        return f"{options.root}{file}//{member}", member
    if not options.images:
        return "", _base_name(address[:4096])
    if _URL.match(address):
        fix = "download the images first, with img2dataset" if kind == "image" else "download it first"
        raise RecordError(f"{kind} is a URL: {address[:200]}; {fix}")
    raise RecordError(f"malformed {kind}: neither a path nor {with_article(MODALITIES[kind].noun)}'s bytes")


@lru_cache(maxsize=16)  # an image's captions mostly follow each other
def _on_disk(root: str, folder: str, path: str, kind: str) -> tuple[str, str]:
    return root + places.join(folder, path, kind), _base_name(path)


def _base_name(path: str) -> str:
    return composed(path.replace("\\", "/").rpartition("/")[2])


def without_bytes(value: Any, depth: int = 0) -> Any:
    """The value with a name in place of each embedded image."""
    if isinstance(value, str):
        return places.uri_member(value) if places.is_embedded(value) else value
    if not isinstance(value, dict | list):
        return value
    if depth >= MAX_NESTING:
        raise RecordError(TOO_DEEP)
    if isinstance(value, list):
        return [without_bytes(item, depth + 1) for item in value]
    if MEMBER in value or MEDIA in value:
        return value.get("path")
    for item in value.values():
        if type(item) is not str or places.is_embedded(item):
            return {key: without_bytes(item, depth + 1) for key, item in value.items()}
    return value
