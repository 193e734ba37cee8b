"""Reads WebDataset tars, and media with their caption and JSON files, as rows."""

import io
import itertools
import posixpath
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO

import msgspec

from tokloom.core.encodings import composed, encoding_of, lines_before
from tokloom.core.errors import RecordError
from tokloom.files import streams
from tokloom.files.streams import LFS_FIX, LFS_POINTER, Undecodable, Unreadable
from tokloom.media.modalities import MODALITIES, kind_of_file
from tokloom.sources.fields.names import USUAL, given_names, plain_name, roles
from tokloom.sources.formats.format import Format
from tokloom.sources.formats.json import as_json_lines, as_row, line_rows, parse
from tokloom.sources.options import (
    COMPRESSED,
    ERROR,
    MAX_RECORD,
    MEMBER,
    SKIPPED,
    TEXT_SUFFIXES,
    TOO_LARGE,
    ReadOptions,
    SourceFile,
    is_about,
    is_hidden,
    is_readme,
    kind_of,
    stem_and_suffix,
)
from tokloom.sources.splits import SplitNames
from tokloom.store.record import SPLITS, TRAIN

SIDECARS = (".txt", ".caption", ".text")
_TABLES = (".csv", ".tsv", ".jsonl", ".parquet", ".arrow", ".token", ".tar")


@dataclass(frozen=True)
class _Other:
    """A member that is no image, caption or JSON file. Markup and source code are read."""

    name: str
    content: bytes | None

    def __len__(self) -> int:
        return len(self.content or self.name)


Member = bytes | _Other | dict[str, str]  # a caption or JSON file's content, another file, or an image
Sample = dict[str, dict[str, Member]]  # by the middle and the suffix of `KEY.middle.suffix`


def _image(file: BinaryIO, entry: SourceFile) -> Iterator[Any]:
    """`file` is what `pack_sidecars` made of the files beside the image."""
    texts: dict[str, Member] = msgspec.msgpack.decode(file.read())
    if entry.options.expects == "captions" and not texts:
        noun = MODALITIES[str(kind_of_file(entry.file))].noun
        yield {ERROR: f"no caption: the other {noun}s have a caption file beside them"}
    else:
        yield _row("its caption", {"": {**texts, ".image": {MEMBER: "", "path": entry.file}}}, entry.options)


def pack_sidecars(contents: dict[str, bytes]) -> BinaryIO:
    """An image's caption and JSON files, by their suffix, as one file."""
    return io.BytesIO(
        msgspec.msgpack.encode({stem_and_suffix(f"a{key}")[1]: contents[key] for key in contents})
    )


def _tar(file: BinaryIO, entry: SourceFile) -> Iterator[Any]:
    """The names of the members that give no row go with a row beside them, under SKIPPED.

    A licence or the like is a document if all rows are bare texts, which is known only at the end.
    """
    last: dict[str, Any] | None = None
    seen, skipped, about = set[tuple[bool, bool]](), list[str](), dict[str, bytes | None]()
    all_texts, names, options = True, SplitNames(None), entry.options
    for key, sample in _samples(file):
        halves = _halves(sample.values())
        alone = _by_name(key, sample)
        if not halves[0] and all(map(is_about, alone)):
            about |= alone
            continue
        if any(halves) and not (all_texts and _are_loose_texts(key, alone, options)):
            row = _row(key, sample, options)
            all_texts &= row.keys() == {"text"}
            rows = [_with_split(row, names.split_of(f"{key}.jpg" if halves[0] else min(alone)))]
            seen.add(halves)
        else:
            rows = list(_documents(alone, all_texts, skipped, names, options))
            seen |= {(False, True)} if rows else set()
        for row in rows:
            if last:
                yield last
            last = row | {SKIPPED: skipped} if skipped else row
            skipped = []
    if seen == {(True, False), (False, True)}:
        raise Unreadable("holds images and texts, but none under the same name; unpack it first")
    rows = [*filter(None, [last]), *_documents(about, all_texts, skipped, names, options)]
    if rows and skipped:
        rows[-1][SKIPPED] = [*rows[-1].get(SKIPPED, ()), *skipped]
    yield from rows


def _are_loose_texts(key: str, contents: dict[str, bytes | None], options: ReadOptions) -> bool:
    """Such as ch.1.txt and ch.2.txt. But KEY.prompt.txt and KEY.answer.txt are the columns of one row."""
    endings = (name.removeprefix(f"{key}.").rpartition(".")[0] for name in contents)
    is_row = bool(given_names(options.fields)) or not USUAL.isdisjoint(map(plain_name, endings))
    return None not in contents.values() and not is_row


def _with_split(row: dict[str, Any], split: int) -> dict[str, Any]:
    """A member's name holds its row out, unless the row names a split itself."""
    return {"split": SPLITS[split]} | row if split > TRAIN else row


def _by_name(key: str, sample: Sample) -> dict[str, bytes | None]:
    """Each member's content, if it is plain text."""
    contents = {}
    for middle, members in sample.items():
        for suffix, member in members.items():
            if isinstance(member, _Other):
                contents[member.name] = member.content
            else:
                name = ".".join(filter(None, [key, middle])) + suffix
                contents[name] = member if isinstance(member, bytes) and suffix != ".json" else None
    return contents


def _documents(
    contents: dict[str, bytes | None],
    wanted: bool,
    skipped: list[str],
    names: SplitNames,
    options: ReadOptions,
) -> Iterator[dict[str, Any]]:
    """A row for each text, if such rows are `wanted`. The other names are added to `skipped`."""
    for name, content in contents.items():
        if content is None or not wanted or (is_readme(name) and "/" not in name.removeprefix("./")):
            skipped.append(name)
            continue
        try:
            yield _with_split({"text": _decoded(name, content, options)}, names.split_of(name))
        except RecordError as error:
            yield {ERROR: str(error)}


def _samples(file: BinaryIO) -> Iterator[tuple[str, Sample]]:
    """WebDataset: the files whose base names are equal up to the first dot make one row, under that key.

    But `a.1.jpg` and `a.1.txt` are a row of their own, as they would be in a folder.
    """
    waiting: OrderedDict[str, Sample] = OrderedDict()
    held = 0
    for name, member in _members(file):
        stem, suffix = posixpath.splitext(COMPRESSED.sub("", name))
        middle = "" if stem in waiting else posixpath.basename(stem).partition(".")[2]
        key = stem.removesuffix(f".{middle}") if middle else stem
        # A tar made from a folder is in no order, so a row waits for its other half while there is room.
        while waiting and key not in waiting:
            if held <= 2 * MAX_RECORD and len(set(_halves(next(iter(waiting.values())).values()))) > 1:
                break
            oldest_key, oldest = waiting.popitem(last=False)
            held -= sum(len(one) + 1024 for members in oldest.values() for one in members.values())
            yield oldest_key, oldest
        members = waiting.setdefault(key, {}).setdefault(middle, {})
        if suffix.lower() in members:
            raise Unreadable(f"holds {name} twice; pack it again")
        members[suffix.lower()] = member
        held += len(member) + 1024
        if middle and all(_halves([members])):
            waiting[stem] = {"": waiting[key].pop(middle)}
            if not waiting[key]:
                del waiting[key]
    yield from waiting.items()


def _members(file: BinaryIO) -> Iterator[tuple[str, Member]]:
    for member, read in streams.members(file):
        name, suffix = member.name, stem_and_suffix(member.name)[1]
        if is_hidden(name):
            continue
        if suffix in _TABLES:
            raise Unreadable(f"holds {name}, so it is no WebDataset; unpack it first")
        if kind_of_file(name):
            yield name, dict.fromkeys((MEMBER, "path"), composed(name))
        elif suffix not in (*SIDECARS, ".json"):
            is_text = (suffix in TEXT_SUFFIXES or is_about(name)) and member.size <= MAX_RECORD
            yield name, _Other(composed(name), decompressed(read()) if is_text else None)
        elif member.size > MAX_RECORD:
            raise Unreadable(f"{name} in it is a {TOO_LARGE}; unpack it first")
        else:
            yield name, decompressed(read()) if COMPRESSED.search(name) else read()


def decompressed(content: bytes) -> bytes:
    """Of one that is too large, only enough to tell so."""
    return b"".join(itertools.islice(streams.blocks(io.BytesIO(content)), 2 + MAX_RECORD // streams.BLOCK))


def _halves(groups: Iterable[dict[str, Member]]) -> tuple[bool, bool]:
    """Whether they have an image, and whether they have text."""
    kinds = {type(member) for members in groups for member in members.values()}
    return dict in kinds, bytes in kinds


def _row(stem: str, sample: Sample, options: ReadOptions) -> dict[str, Any]:
    """The keys of its JSON, then `text` and `image`, and any other member under its own ending."""
    members = {
        middle + suffix: sample[middle][suffix] for middle in sorted(sample) for suffix in sample[middle]
    }
    images = [ending for ending, member in members.items() if isinstance(member, dict)]
    images = [ending for ending in images if ending.startswith(".")] or images
    images.sort(key=lambda ending: (len(ending.partition(".")[0]), ending))  # 2.jpg comes before 10.jpg
    row: dict[str, Any] = {}
    columns: dict[str, Any] = {}
    for medium in map(members.pop, images):
        columns.setdefault(str(kind_of(medium)), []).append(medium)
    texts = [
        end for end, member in members.items() if isinstance(member, bytes) and not end.endswith(".json")
    ]
    for ending, member in members.items():
        value: Any = member.name if isinstance(member, _Other) else member
        try:
            if isinstance(member, bytes):
                value = _decoded(f"{stem}.{ending.lstrip('.')}", member, options)
        except RecordError as error:
            return {ERROR: str(error)}
        middle, name = ending.rpartition(".")[0], ending.strip(".") or "file"
        if ending in texts:
            is_role = plain_name(middle) in USUAL and not kind_of_file(f"a.{middle}")  # not KEY.jpg.txt
            name = middle if is_role else "text" if len(texts) == 1 or ending == ".txt" else name
            columns[ending if name in columns else name] = str(value).strip() if images else value
        elif isinstance(member, bytes) and isinstance(value, dict) and row.keys().isdisjoint(value):
            row |= value
        else:
            columns[name] = value
    # A member wins over a key of the JSON with the same role, which is then called `json.KEY`.
    used = roles(tuple(row), options.fields)
    outdone = {*columns, *(key for kind in columns.keys() & MODALITIES for key in getattr(used, kind))}
    outdone |= set(used.text if columns.keys() & {"text", "caption"} and not options.fields.text else ())
    return {f"json.{key}" if key in outdone else key: value for key, value in row.items()} | columns


def _decoded(name: str, content: bytes, options: ReadOptions) -> Any:
    if len(content) > MAX_RECORD:
        raise RecordError(TOO_LARGE)
    if content.startswith(LFS_POINTER):
        raise RecordError(LFS_FIX)
    encoding = encoding_of(content, options.encoding)
    try:
        text = content.decode(encoding).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        raise Undecodable(f" ({name}:{lines_before(error) + 1})", encoding) from None
    return as_row(parse(text.encode())) if name.endswith(".json") else text


WEBDATASET = Format(
    line_rows, content=as_json_lines(_tar), magic=rb"(?s:.{257})ustar(?:\x00| )", suffixes=(".tar", ".tgz")
)
IMAGE_FILES = Format(line_rows, content=as_json_lines(_image))
