"""What the readers share: a source's file, the options that say how to read it, and the limits."""

import dataclasses
import json
import posixpath
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from msgspec import Struct, field

from tokloom.core.errors import UserError
from tokloom.core.settings import Documents, Fields
from tokloom.files.archives import embedded_type, is_embedded
from tokloom.files.columnar import ALL_ROWS
from tokloom.media.modalities import MODALITIES, kind_of_file
from tokloom.runner.cache import Tracked
from tokloom.runner.user_code import UserFunction
from tokloom.sources.fields.templates import template_of
from tokloom.store.record import Kind

MAX_RECORD = 64 * 2**20
MAX_NESTING = 64
TOO_LARGE = f"record too large: over {MAX_RECORD >> 20} MiB"
TOO_DEEP = f"nested too deeply: over {MAX_NESTING} levels"

# In a row, {MEMBER: where in the file, "path": a name} stands for a medium's bytes, {MEDIA: "audio"} says
# what those are, and {ERROR: reason} stands for a row that could not be made. {OUTSIDE: {name: value}}
# carries what a file holds besides its rows, and {SKIPPED: names} the members of a tar that belong to no row,
# so that they are accounted for.
MEMBER, MEDIA, ERROR, OUTSIDE = "tokloom:member", "tokloom:media", "tokloom:error", "tokloom:outside"
SKIPPED = "tokloom:skipped"

MEDIA_SUFFIXES = "|".join(modality.suffixes for modality in MODALITIES.values())
# Markup and source code. Such a file is one document among other text, and a note beside a data set.
_TEXT_SUFFIXES = """
    .md .markdown .mdx .rst .adoc .asciidoc .org .tex .bib .texi .rmd .qmd .html .htm .xhtml .css .scss .sass
    .less .py .pyi .pyx .c .h .cc .cpp .cxx .hh .hpp .hxx .cu .cuh .m .mm .cs .fs .vb .java .kt .kts .scala
    .groovy .gradle .clj .cljs .go .rs .zig .swift .d .nim .js .mjs .cjs .jsx .ts .tsx .vue .svelte .php .rb
    .pl .pm .lua .tcl .r .jl .dart .ex .exs .erl .hrl .hs .ml .mli .elm .lisp .el .scm .rkt .f .f90 .f95 .pas
    .adb .cob .asm .s .v .sv .vhd .vhdl .sol .lean .sh .bash .zsh .fish .bat .ps1 .awk .sql .proto .graphql
    .cmake .mk .tf .nix .toml .yaml .yml .ini .cfg
"""
TEXT_SUFFIXES = frozenset(_TEXT_SUFFIXES.split())
COMPRESSED = re.compile(r"\.(gz|zstd?|bz2|xz)$", re.IGNORECASE)
_FLAGS = {"fields.text": "--text-field", "format": "--input-format", "sheet": "-S source.sheet"}


@dataclass(frozen=True)
class RowMap:
    """`source.map`."""

    function: UserFunction
    call: Tracked = dataclasses.field(repr=False, compare=False)


class Base(NamedTuple):
    """Where the media of one kind are: a path is `folder`, the name without `prefix`, and `suffix`."""

    kind: str = "image"
    folder: str = ""
    prefix: str = ""
    suffix: str = ""


class ReadOptions(Struct, frozen=True, omit_defaults=True):
    """All that decides, besides its name and bytes, which records a file gives."""

    format: str = ""
    fields: Fields = field(default_factory=Fields)
    keep: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    objective: str = "next_token"  # `auto` only until the file's start has been read
    model: str = ""  # for `auto`: encoder, encoder-decoder or classifier, if the model is one of those
    formatted: bool = False
    map: RowMap | None = None
    templates: tuple[tuple[str, str], ...] = ()  # of the roles system, prompt and answer
    sheets: tuple[str, ...] = ()
    root: str = ""  # what stands before the path of each image, if the files are not in the data folder
    text_only: bool = False
    images: bool = True
    split: int = -1
    expects: str = ""  # "captions" or "images" where a row that lacks a part of those is bad

    encoding: str = ""  # the user's, until the file's start has been read
    returns: bool = False  # lines end in a bare carriage return
    numbered: bool = True  # line numbers mean something
    skip: int = 0  # bytes before the first row
    first_line: int = 1

    array: bool = False  # JSON values stand in brackets
    documents: Documents = "auto"
    delimiter: str = ""
    quoted: bool = True
    padded: bool = False  # spaces around a cell are not part of it
    columns: tuple[str, ...] = ()
    sidecars: tuple[str, ...] = ()  # the suffixes of an image's caption and JSON files

    bases: tuple[Base, ...] = ()
    sound: bool = False  # a video comes with its sound
    joined: tuple[str, ...] = ()  # where BEIR's queries and corpus are

    @property
    def reshapes(self) -> bool:
        return bool(self.map or self.templates)

    @property
    def templated(self) -> tuple[str, ...]:
        """The columns that the templates read."""
        return tuple(column for _, text in self.templates for column in template_of(text).columns)

    @property
    def has_cells(self) -> bool:
        """Whether it is a table whose cells may spell lists, and are empty where others have a null."""
        return self.format in ("csv", "xlsx")

    def base_of(self, kind: str) -> Base:
        """For a kind that the first rows lack, the folder of another."""
        own = (base for base in self.bases if base.kind == kind)
        return next(own, None) or Base(kind, self.bases[0].folder if self.bases else "")

    def option(self, key: str) -> str:
        """A setting, as this user would give it."""
        return _FLAGS.get(key, f"--{key}") if self.text_only else f"source.{key}"

    def undecodable(self, place: str, encoding: str) -> UserError:
        return UserError(
            f"{place}: not {encoding.upper()}; save it as UTF-8 or, if all files of the source have one "
            f"encoding, set {self.option('encoding')} to it, such as cp1252"
        )

    def advise(self, key: str, value: str | Sequence[str]) -> str:
        """How this user would give a setting that value, which is a name or a list of names."""
        names = [value] if isinstance(value, str) else value
        if self.text_only:
            return "pass " + " ".join(f"{self.option(key)} {shlex.quote(name)}" for name in names)
        written = ", ".join(map(_as_yaml, names))
        return f"set {self.option(key)} to {written if isinstance(value, str) else f'[{written}]'}"


def _as_yaml(name: str) -> str:
    is_keyword = name.lower() in ("null", "true", "false", "yes", "no", "on", "off")
    is_bare = re.fullmatch(r"[^\W\d][\w.-]*", name) and not is_keyword
    return name if is_bare else json.dumps(name, ensure_ascii=False)


class SourceFile(NamedTuple):
    """A file of a source, or some row groups of a Parquet file."""

    file: str  # relative to the data folder
    size: int
    options: ReadOptions
    rows: range = ALL_ROWS

    @property
    def is_sequential(self) -> bool:
        """Whether it takes a pass from the start to reach a row. Compression is judged by the name."""
        return (
            self.options.format in ("object", "webdataset", "beir", "xlsx")
            or ".zip/" in self.file.lower()
            or COMPRESSED.search(self.file) is not None
        )


def is_image(name: object) -> bool:
    return kind_of_file(name) == "image"


def kind_of(value: object) -> str | None:
    """The modality of a value that is a medium, or the name of its file."""
    if isinstance(value, dict):
        named = value.get(MEDIA) or ("audio" if "sampling_rate" in value else kind_of_file(value.get("path")))
        return named or ("image" if MEMBER in value else None)
    if isinstance(value, str) and is_embedded(value):
        return embedded_type(value) if embedded_type(value) in MODALITIES else None
    return kind_of_file(value)


def clip_kind_of(value: object) -> str | None:
    """The same, for video and audio. A URL is neither, and nor is a text that ends like a name."""
    is_text = isinstance(value, str) and not is_embedded(value) and (len(value) >= 1000 or "://" in value)
    return None if is_text or (kind := kind_of(value)) == "image" else kind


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
    return posixpath.splitext(COMPRESSED.sub("", posixpath.basename(file).lower()))


_ABOUT = ("readme", "license", "licence", "copying", "citation", "sources", "dataset_info", "dataset_infos")


def is_readme(file: str) -> bool:
    return is_about(file) and stem_and_suffix(file)[0] == "readme"


def is_about(file: str) -> bool:
    """Whether a file describes a data set rather than belongs to it."""
    stem, suffix = stem_and_suffix(file)
    if suffix == ".json" and (stem in ("state", "dataset_dict", "manifest") or stem.endswith("_stats")):
        return True
    return stem in _ABOUT and suffix in ("", ".txt", ".md", ".rst", ".json", ".cff")


class NotData(UserError):
    """A file that is readable, but holds nothing known. A folder may hold such files beside its data."""


class Probe(NamedTuple):
    entry: SourceFile
    kind: Kind
    notes: tuple[tuple[str, str], ...]  # what was detected, for people to read
    paths: tuple[tuple[str, str], ...] = ()  # of the first media, each after its kind
    pictured: bool = False  # most rows name media
    modalities: frozenset[str] = frozenset()  # of those
    sections: Sequence[SourceFile] = ()  # of a Parquet file
    columns: tuple[str, ...] = ()  # of its first rows, sorted
    is_empty: bool = False
    is_one_object: bool = False  # the file is one JSON object, and that is one row
    plain_prompts: bool = False  # its first rows' prompts are strings, and not messages
    classes: tuple[str, ...] = ()  # that a table declares for its labels
