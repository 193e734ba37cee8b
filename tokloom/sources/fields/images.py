"""Reads a row's images: each is a path, a reference to embedded bytes, or base64."""

import posixpath
import re
from functools import lru_cache
from typing import Any

from tokloom.core.errors import RecordError
from tokloom.files import places
from tokloom.sources.fields.names import Roles, take
from tokloom.sources.fields.unused import Leftover
from tokloom.sources.options import MAX_NESTING, MEDIA, MEMBER, TOO_DEEP, ReadOptions

_URL = re.compile(r"(?!file:)[a-z][a-z0-9]+://", re.IGNORECASE)
_ADDRESSES = ("bytes", "path", "url", "file_name", "filename")  # of an image that is an object


def take_images(row: dict[str, Any], used: Roles, options: ReadOptions) -> list[Any]:
    """Remove what a row's image field holds, and give it as a list."""
    value = take(row, used.image, "image", options)
    if used.folder and isinstance(row[used.folder[0]], str) and isinstance(value, str):
        folder = row.pop(used.folder[0])
        return [folder if folder.endswith(value) else posixpath.join(folder, value)]
    return [image for image in (value if isinstance(value, list) else [value]) if image not in (None, "")]


def image_leftovers(images: list[Any], used: Roles) -> list[Leftover]:
    column, objects = (*used.image, "image")[0], (image for image in images if isinstance(image, dict))
    others = ((key, image[key]) for image in objects for key in image if key not in (MEMBER, *_ADDRESSES))
    return [Leftover(f"{column}.{key}", value) for key, value in others]


def _address(image: Any) -> Any:
    if not isinstance(image, dict) or MEMBER in image:
        return image
    given = [image[key] for key in _ADDRESSES if image.get(key)]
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


def locate(image: Any, file: str, options: ReadOptions) -> tuple[str, str]:
    """An image's path and its name. Where images are dropped, only the name matters."""
    image = _address(image)
    if isinstance(image, dict) and MEMBER in image:
        inside = f"{file}//{image[MEMBER]}" if image[MEMBER] else file
        return inside, _base_name(str(image.get("path") or file))
    if (path := image_path(image)) is not None:
        path = path.removeprefix(options.prefix) + options.suffix
        if len(path) > 4096 or "\0" in path:
            raise RecordError("malformed image: not a path")
        return _on_disk(options.folder, path) if options.images else ("", _base_name(path))
    address = str(image).strip()
    if places.is_embedded(address):
        member = places.uri_member(address)
        return f"{file}//{member}", member
    if not options.images:
        return "", _base_name(address[:4096])
    if _URL.match(address):
        raise RecordError(f"image is a URL: {address[:200]}; download the images first, with img2dataset")
    raise RecordError("malformed image: neither a path nor an image's bytes")


@lru_cache(maxsize=16)  # an image's captions mostly follow each other
def _on_disk(folder: str, path: str) -> tuple[str, str]:
    return places.join(folder, path), _base_name(path)


def _base_name(path: str) -> str:
    return places.composed(path.replace("\\", "/").rpartition("/")[2])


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
    return {key: without_bytes(item, depth + 1) for key, item in value.items()}
