"""How one file is read, and what its name says."""

import posixpath
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from msgspec import Struct, field

from tokloom.core.settings import Documents, Fields

MAX_RECORD = 64 * 2**20
MAX_NESTING = 64

IMAGE_SUFFIXES = "jpe?g|jfif|png|webp|gif|bmp|tiff?|avif|mpo|p[bgpn]m|jp2|heic"
_IMAGE = re.compile(rf"[^.]\.(?:{IMAGE_SUFFIXES})\s*$", re.IGNORECASE)
_FLAGS = {"fields.text": "--text-field", "format": "--input-format", "documents": "--documents"}

# Each row of some content after its line, counted from 0. A row that cannot be parsed is a RecordError.
Rows = Iterator[tuple[int, Any]]
# (buffer, start, whether the file ends with the buffer) -> where the row at `start` ends, or -1 for more.
End = Callable[[bytes, int, bool], int]


class Layout(Struct, frozen=True, omit_defaults=True):
    """All that decides, besides its name and bytes, which records a file gives."""

    format: str = ""
    fields: Fields = field(default_factory=Fields)
    text_only: bool = False
    images: bool = True
    split: int = -1
    expects: str = ""  # "captions" or "images" where a row that lacks a part of those is bad

    legacy: bool = False  # a row that is not UTF-8 may be Windows-1252
    returns: bool = False  # lines end in a bare carriage return
    numbered: bool = True  # line numbers mean something
    skip: int = 0  # bytes before the first row
    first_line: int = 1

    array: bool = False  # JSON values stand in brackets
    documents: Documents = "auto"
    delimiter: str = ""
    quoted: bool = True
    padded: bool = False  # spaces round a cell are not part of it
    columns: tuple[str, ...] = ()
    sidecar: str = ""  # the suffix of an image's caption file

    folder: str = ""  # an image's place is this, its name without `prefix`, and `suffix`
    prefix: str = ""
    suffix: str = ""

    def option(self, key: str) -> str:
        """A setting, as this user would give it."""
        return _FLAGS.get(key, key) if self.text_only else f"source.{key}"


class Entry(NamedTuple):
    file: str  # relative to the data folder
    size: int
    layout: Layout


def is_image(name: object) -> bool:
    return isinstance(name, str) and _IMAGE.search(name[-16:]) is not None


def is_hidden(path: str) -> bool:
    return any(
        (name.startswith(".") and name not in (".", ".."))
        or name.startswith("~$")
        or name.endswith(".dvc")
        or name.lower() in ("__macosx", "__pycache__", "thumbs.db", "desktop.ini")
        for name in path.split("/")
    )


def stem_and_suffix(file: str) -> tuple[str, str]:
    """Of the base name in lower case, without the suffix of a compression."""
    return posixpath.splitext(re.sub(r"\.(gz|zstd?|bz2|xz)$", "", posixpath.basename(file).lower()))
