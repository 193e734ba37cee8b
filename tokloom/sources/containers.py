"""Reads WebDataset tars, and images with their caption files, as rows."""

import itertools
import posixpath
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

from tokloom.core.errors import RecordError
from tokloom.files import places, streams
from tokloom.files.encodings import guess_encoding
from tokloom.files.streams import Unreadable
from tokloom.sources import plain
from tokloom.sources.fields import roles
from tokloom.sources.jsons import parse
from tokloom.sources.layout import (
    ERROR,
    MAX_RECORD,
    MEMBER,
    TOO_LARGE,
    FileLayout,
    is_hidden,
    is_image,
    stem_and_suffix,
)

SIDECARS = (".txt", ".caption", ".text")
_TABLES = (".csv", ".tsv", ".jsonl", ".parquet", ".arrow", ".token", ".tar")
_ABOUT = ("readme", "license", "licence", "copying", "citation", "sources", "dataset_info", "dataset_infos")

Sample = dict[str, bytes | str]  # by suffix: a text's content, or an image's name


def image(file: BinaryIO, layout: FileLayout) -> Iterator[Any]:
    """`file` is the image's caption file, or empty."""
    row: dict[str, Any] = {"image": {MEMBER: ""}}
    if layout.sidecar:
        row |= _member(".txt", file.read(MAX_RECORD + 1), layout, caption=True)
    elif layout.expects == "captions":
        row[ERROR] = "no caption: the other images have a .txt beside them"
    yield row


def tar(file: BinaryIO, layout: FileLayout) -> Iterator[Any]:
    """WebDataset: the files that differ only in their suffix make one row."""
    waiting: OrderedDict[str, Sample] = OrderedDict()
    held = 0
    seen: set[tuple[bool, bool]] = set()

    def oldest() -> dict[str, Any]:
        nonlocal held
        _, parts = waiting.popitem(last=False)
        held -= sum(len(part) + 1024 for part in parts.values())
        seen.add(_halves(parts))
        return _sample(parts, layout)

    for member, read in streams.members(file):
        key, suffix = posixpath.splitext(member.name)
        suffix = suffix.lower()
        if is_hidden(member.name) or is_about(member.name):
            continue
        if stem_and_suffix(member.name)[1] in _TABLES:
            raise Unreadable(f"holds {member.name}, so it is no WebDataset; unpack it first")
        if is_image(member.name):
            part: bytes | str = places.composed(member.name)
        elif suffix in (*SIDECARS, ".json"):
            if member.size > MAX_RECORD:
                raise Unreadable(f"{member.name} in it is a {TOO_LARGE}; unpack it first")
            part = read()
        else:
            continue
        if suffix in waiting.get(key, ()):
            raise Unreadable(f"holds {member.name} twice; pack it again")
        # A tar made from a folder is in no order, so a row waits for its other half while there is room.
        while waiting and key not in waiting:
            if held <= 2 * MAX_RECORD and not all(_halves(next(iter(waiting.values())))):
                break
            yield oldest()
        waiting.setdefault(key, {})[suffix] = part
        held += len(part) + 1024
    while waiting:
        yield oldest()
    if seen == {(True, False), (False, True)}:
        raise Unreadable("holds images and texts, but none under the same name; unpack it first")


def _halves(parts: Sample) -> tuple[bool, bool]:
    """Whether it has an image, and whether it has text."""
    kinds = set(map(type, parts.values()))
    return str in kinds, bytes in kinds


def _sample(parts: Sample, layout: FileLayout) -> dict[str, Any]:
    names = [part for part in parts.values() if isinstance(part, str)]
    row: dict[str, Any] = {}
    for suffix, part in sorted(parts.items(), key=lambda item: item[0] != ".json"):
        if isinstance(part, bytes):
            added = _member(suffix, part, layout, caption=bool(names))
            outdone = roles(tuple(row), layout.fields, False).text if not layout.fields.text else ()
            row = {key: value for key, value in row.items() if key not in outdone} | added
    if names:
        outdone = roles(tuple(row), layout.fields, False).image
        row = {key: value for key, value in row.items() if key not in outdone}
        row["image"] = [{MEMBER: name, "path": name} for name in names]
    return row


def _member(suffix: str, content: bytes, layout: FileLayout, *, caption: bool) -> dict[str, Any]:
    try:
        if len(content) > MAX_RECORD:
            raise RecordError(TOO_LARGE)
        # Each member was saved by itself, so the source's encoding is only for those that are not Unicode.
        encoding = _unicode(content) or layout.encoding
        text = plain.decode(content, layout, encoding).removeprefix("\ufeff")
        if suffix != ".json":
            return {"text": text.strip() if caption else text}
        return value if isinstance(value := parse(text.encode(), layout), dict) else {}
    except RecordError as error:
        return {ERROR: str(error)}


def members_encoding(texts: Iterable[bytes]) -> str:
    """One guess for the first few caption files, since each is too short for a guess of its own."""
    undecided = (text for text in itertools.islice(texts, 100) if not _unicode(text))
    return guess_encoding(b"\n".join(undecided))


def _unicode(text: bytes) -> str | None:
    return encoding if (encoding := guess_encoding(text)).startswith("utf") else None


def is_about(file: str) -> bool:
    """Whether a file describes a data set rather than belongs to it."""
    stem, suffix = stem_and_suffix(file)
    bookkeeping = suffix == ".json" and (
        stem in ("state", "dataset_dict", "manifest") or stem.endswith("_stats")
    )
    return bookkeeping or (stem in _ABOUT and suffix in ("", ".txt", ".md", ".rst", ".json", ".cff"))
