"""Turns a row of any format into records: documents, captions, conversations, or rejected ones."""

import posixpath
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec

from tokloom.core.errors import RecordError
from tokloom.files import places
from tokloom.sources.conversations import conversation
from tokloom.sources.fields import Ambiguous, Roles, pick, plain_name, roles
from tokloom.sources.layout import ERROR, MAX_NESTING, MEMBER, TOO_DEEP, FileLayout
from tokloom.sources.splits import split_of_value
from tokloom.store.record import Kind

MAX_TEXTS = 10_000  # in one row's list

_URL = re.compile(r"(?!file:)[a-z][a-z0-9]+://", re.IGNORECASE)


class Record(NamedTuple):
    kind: int
    text: str | bytes  # a conversation is JSON in UTF-8
    images: tuple[str, ...] = ()
    original: bytes | None = None
    name: str = ""
    split: int = -1
    error: str | None = None


class NoText(RecordError):
    pass


def records(row: Any, file: str, layout: FileLayout) -> list[Record]:
    """One record, or one for each caption in a list. A bad one holds its reason."""
    try:
        # Plain documents are the commonest rows, so they take a short cut.
        if type(row) is dict and not layout.expects:
            text = row.get(roles(tuple(row), layout.fields, layout.text_only).document)
            if type(text) is str and ERROR not in row and (text.isascii() or text.encode()):
                return [Record(Kind.DOCUMENT, text, (), None, "", layout.split)]
        return list(convert(row, file, layout))
    except RecordError as error:
        return [_rejected(str(error), layout.split)]
    except UnicodeEncodeError:
        return [_rejected("invalid Unicode: half of a surrogate pair", layout.split)]
    except RecursionError:
        return [_rejected(TOO_DEEP, layout.split)]


def convert(row: Any, file: str, layout: FileLayout) -> Iterator[Record]:
    if isinstance(row, str) and not layout.expects:
        yield _text_record(row, Record(Kind.DOCUMENT, "", split=layout.split))
        return
    if not isinstance(row, dict):
        raise row if isinstance(row, RecordError) else RecordError("malformed row: not a JSON object")
    if ERROR in row:
        raise RecordError(str(row[ERROR]))
    used = roles(tuple(row), layout.fields, layout.text_only)
    split = _split(row, used, layout)
    given = images_of(row, used, layout)
    talk = None
    if is_conversation(row, used, layout):
        talk, given = conversation(row, used, given, layout)
    located = [_locate(image, file, layout) for image in given]
    images = tuple([path for path, _ in located]) if layout.images else ()
    name = "/".join([name for _, name in located])
    if talk:
        original = msgspec.json.encode(_without_bytes(row))
        yield Record(Kind.CONVERSATION, msgspec.json.encode(talk), images, original, name, split)
        return
    blank = Record(Kind.CAPTION if images else Kind.DOCUMENT, "", images, None, name, split)
    if layout.expects and layout.images and not images:
        raise RecordError("no image")
    if not used.text and layout.expects == "images" and images:
        yield blank
    elif not used.text:
        fields = ", ".join(key[:40] for key in list(row)[:12])
        raise NoText(f"no text field: the row has {fields or 'no fields'}")
    elif used.numbered:
        texts = [row[key] for key in used.text if row[key]] or [None]
        yield from (_text_record(text, blank) for text in texts)
    else:
        text = pick(row, used.text, "text", layout)
        texts = text if isinstance(text, list) and text else [text]
        if len(texts) > MAX_TEXTS:
            raise RecordError(f"record too large: over {MAX_TEXTS:,} texts")
        for item in texts:
            yield _text_record(item, blank)


def is_conversation(row: dict[str, Any], used: Roles, layout: FileLayout) -> bool:
    if not (used.conversation or used.prompt):
        return False
    if not used.text:
        return True
    spoken = [key for key in used.conversation + used.prompt if row[key] not in (None, "", [])]
    # A `text` beside a conversation is the same words in some template; a caption is other data.
    if spoken and plain_name(used.text[0]).startswith("caption") and row[used.text[0]]:
        role = "conversation" if used.conversation else "prompt"
        raise Ambiguous(
            f'two readings: "{used.text[0]}" as captions and "{spoken[0]}" as conversations; '
            f"set {layout.option('fields.text')} or {layout.option(f'fields.{role}')}"
        )
    return bool(spoken)


def images_of(row: dict[str, Any], used: Roles, layout: FileLayout) -> list[Any]:
    """What a row's image field holds, as a list."""
    value = pick(row, used.image, "image", layout)
    given = [image for image in (value if isinstance(value, list) else [value]) if image not in (None, "")]
    if used.folder and isinstance(folder := row[used.folder[0]], str) and isinstance(value, str):
        return [folder if folder.endswith(value) else posixpath.join(folder, value)]
    return given


def image_path(image: Any) -> str | None:
    """The path that an image is given by, unless it is embedded or at a URL."""
    if isinstance(image, dict) and MEMBER not in image:
        image = image.get("path") or image.get("url") or image.get("file_name") or image.get("filename")
    if isinstance(image, bool) or not isinstance(image, str | int):
        return None
    path = str(image).strip()
    if _URL.match(path) or places.DATA_URI.match(path):
        return None
    return path.removeprefix("file://").replace("\\", "/")


def _locate(image: Any, file: str, layout: FileLayout) -> tuple[str, str]:
    """An image's path and its name. Where images are dropped, only the name matters."""
    if isinstance(image, dict) and MEMBER in image:
        inside = f"{file}//{image[MEMBER]}" if image[MEMBER] else file
        return inside, _base_name(str(image.get("path") or file))
    if (path := image_path(image)) is not None:
        path = path.removeprefix(layout.prefix) + layout.suffix
        if len(path) > 4096 or "\0" in path:
            raise RecordError("malformed image: not a path")
        return _on_disk(layout.folder, path) if layout.images else ("", _base_name(path))
    address = str(image.get("url") or image.get("path") if isinstance(image, dict) else image).strip()
    if places.DATA_URI.match(address):
        member = places.uri_member(address)
        return f"{file}//{member}", member
    if not layout.images:
        return "", _base_name(address[:4096])
    if _URL.match(address):
        raise RecordError(f"image is a URL: {address[:200]}; download the images first, with img2dataset")
    raise RecordError("malformed image: neither a path nor an image's bytes")


@lru_cache(maxsize=16)  # an image's captions mostly follow each other
def _on_disk(folder: str, path: str) -> tuple[str, str]:
    return places.join(folder, path), _base_name(path)


def _base_name(path: str) -> str:
    return places.composed(path.replace("\\", "/").rpartition("/")[2])


def _text_record(text: Any, blank: Record) -> Record:
    if isinstance(text, dict):
        text = next((text[key] for key in ("raw", "caption", "text") if key in text), text)
    if type(text) in (int, float):
        text = str(text)
    if not isinstance(text, str | None):
        return _rejected("malformed text: not a string", blank.split, blank.name)
    # An empty document is ordinary (a third of WikiText's rows), and other tools give it its EOS too.
    if text is None or (blank.name and not text.strip()):
        return _rejected("empty caption" if blank.name else "empty text", blank.split, blank.name)
    text.encode()  # fails for half of a surrogate pair
    return Record(blank.kind, text, *blank[2:])


def _rejected(reason: str, split: int, name: str = "") -> Record:
    return Record(Kind.DOCUMENT, "", (), None, name, split, reason)


def _split(row: dict[str, Any], used: Roles, layout: FileLayout) -> int:
    value = pick(row, used.split, "split", layout)
    if value in (None, ""):
        return layout.split
    if (split := split_of_value(str(value))) < 0 and layout.fields.split:
        raise RecordError(f"unknown split: {str(value)[:40]}")
    return layout.split if split < 0 else split


def _without_bytes(value: Any, depth: int = 0) -> Any:
    if isinstance(value, str):
        return places.uri_member(value) if places.DATA_URI.match(value) else value
    if not isinstance(value, dict | list):
        return value
    if depth >= MAX_NESTING:
        raise RecordError(TOO_DEEP)
    if isinstance(value, list):
        return [_without_bytes(item, depth + 1) for item in value]
    if MEMBER in value:
        return value.get("path")
    return {key: _without_bytes(item, depth + 1) for key, item in value.items()}
