"""The types that the readers share: a source's file, the settings that say how to read it, and the limits."""

import posixpath
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from msgspec import Struct, field

from tokloom.core.settings import Documents, Fields
from tokloom.files.columnar import ALL_ROWS

MAX_RECORD = 64 * 2**20
MAX_NESTING = 64
TOO_LARGE = f"record too large: over {MAX_RECORD >> 20} MiB"
TOO_DEEP = f"nested too deeply: over {MAX_NESTING} levels"

# In a row, {MEMBER: where in the file, "path": a name} stands for an image's bytes,
# and {ERROR: reason} for a row that could not be made.
MEMBER, ERROR = "tokloom:member", "tokloom:error"

IMAGE_SUFFIXES = "jpe?g|jfif|png|webp|gif|bmp|tiff?|avif|mpo|p[bgpn]m|jp2|heic"
_IMAGE = re.compile(rf"[^.]\.(?:{IMAGE_SUFFIXES})\s*$", re.IGNORECASE)
_COMPRESSED = re.compile(r"\.(gz|zstd?|bz2|xz)$", re.IGNORECASE)
_FLAGS = {"fields.text": "--text-field", "format": "--input-format"}

# Each row of some content after its line, counted from 0. A row that cannot be parsed is a RecordError.
LineRows = Iterator[tuple[int, Any]]
# (buffer, start, whether the file ends with the buffer) -> where the row at `start` ends, or -1 for more.
End = Callable[[bytes, int, bool], int]


class FileLayout(Struct, frozen=True, omit_defaults=True):
    """All that decides, besides its name and bytes, which records a file gives."""

    format: str = ""
    fields: Fields = field(default_factory=Fields)
    text_only: bool = False
    images: bool = True
    split: int = -1
    expects: str = ""  # "captions" or "images" where a row that lacks a part of those is bad

    encoding: str = ""  # empty until it is given or guessed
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

    folder: str = ""  # an image's path is this, its name without `prefix`, and `suffix`
    prefix: str = ""
    suffix: str = ""

    def option(self, key: str) -> str:
        """A setting, as this user would give it."""
        return _FLAGS.get(key, f"--{key}") if self.text_only else f"source.{key}"


class FileEntry(NamedTuple):
    """A file of a source, or some row groups of a Parquet file."""

    file: str  # relative to the data folder
    size: int
    layout: FileLayout
    rows: range = ALL_ROWS

    @property
    def is_sequential(self) -> bool:
        """Whether it takes a pass from the start to reach a row. Compression is judged by the name."""
        return self.layout.format in ("object", "webdataset") or _COMPRESSED.search(self.file) is not None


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
    return posixpath.splitext(_COMPRESSED.sub("", posixpath.basename(file).lower()))
