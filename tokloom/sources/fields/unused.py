"""Notes, in the worker that reads a shard, each field that holds content and that no record used.

A field's values are reduced to a count, a place and some traits. No value is kept, since an unused column may
be private. The main process adds up the shards, and the traits decide whether the field stops the run.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec import Struct

from tokloom.core.settings import Fields
from tokloom.files.archives import is_embedded
from tokloom.sources.fields.names import NAMES, ROLE_KEYS, ROLES, plain_name, sparse_names, speaker, truth
from tokloom.sources.fields.paths import has_field, leaves
from tokloom.sources.options import MEMBER, clip_kind_of, is_image, kind_of
from tokloom.store.tables import types_of

# Where a value stood: in a record of some kind, in a row that gave none, in a turn, or outside all rows.
# A `paired` record has an anchor and a positive, in a row that names no negatives.
Context = Literal[
    "document", "caption", "answered", "unanswered", "paired", "unread", "answer", "turn", "outside"
]
TALKS, INSIDE = {"answered", "unanswered", "paired"}, {"answer", "turn", "outside"}
# These traits come from a field's first value alone, since among a million titles one ends in .mp3.
FIRST_ONLY = {"audio", "video", "role"}

MAX_FIELDS, OTHERS = 1000, "(other fields)"  # keys that are really data, such as ids, have no end
LONG_STRETCH = 60  # characters that do not occur in a text by chance
PROSE_WORDS, METADATA_WORDS = 3, 12  # the words that make prose; more under a name such as `license`


def word_set(words: str) -> frozenset[str]:
    return frozenset(words.split())


METADATA = word_set(
    "id ids uid uuid key hash url urls uri link path file filename source sources src dataset subset origin "
    "domain license licence author authors creator date time timestamp created updated language lang "
    "category tag tags topic type task model name version status error score rating reason meta metadata"
)
# Under these names even one word is content.
_CONTENT = word_set(
    "answer answers output outputs response responses completion completions solution solutions reasoning "
    "thinking thought thoughts cot rationale choices options hint explanation context passage"
)
_CONTENT |= word_set(" ".join((NAMES["text"][0], *NAMES["prompt"], *NAMES["system"], *NAMES["tools"])))
_CHOICE = re.compile(r"(option|choice|op)?[a-e]|(option|choice|ending)\d")  # of a question, as a column
_NEVER_PROSE = word_set("exif info licenses categories")
_VERDICTS = {
    **dict.fromkeys(word_set("good chosen accepted desirable correct thumbsup"), "true"),
    **dict.fromkeys(word_set("bad rejected undesirable incorrect wrong thumbsdown"), "false"),
    **dict.fromkeys(word_set("yes positive pos up like"), "one"),
    **dict.fromkeys(word_set("no negative neg down dislike"), "zero"),
}
# Chinese, Japanese and Thai have no spaces, so two characters count as a word.
_WORD = re.compile(r"[\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff]{2}|(?<!\S)\S*?[^\W\d_]")


class Leftover(NamedTuple):
    """A value that reading a row did not use. Without a context, it has its record's."""

    name: str
    value: Any
    context: Context | None = None


class Seen(Struct):
    """A field's values so far. Its place is that of its first prose, or else of its first value."""

    count: int
    file: str
    line: int | None
    traits: set[str]  # its contexts, and what its values showed

    @property
    def where(self) -> str:
        return self.file if self.line is None else f"{self.file}:{self.line}"

    @property
    def is_content(self) -> bool:
        return "prose" in self.traits or "image" in self.traits


class Summary(Struct):
    unused: dict[str, Seen]
    kept: dict[str, set[str]]  # the types of each `keep` column's values
    named: list[str]  # those names of `fields` that some row has
    skipped: list[str]  # members of tars, as FILE//MEMBER
    has_content: bool  # some record is more than an empty text


class FieldLog:
    """The unused fields of some rows. The reader sets `file` and `line` before each row."""

    def __init__(self) -> None:
        self.unused: dict[str, Seen] = {}
        self.kept: dict[str, set[str]] = {}
        self.named: set[str] = set()
        self.skipped: list[str] = []
        self.has_content = False
        self.file = ""
        self.line: int | None = None

    def summary(self) -> Any:
        """A Summary as plain values, for a shard's entry in the work cache."""
        return msgspec.to_builtins(
            Summary(self.unused, self.kept, sorted(self.named), self.skipped, self.has_content)
        )

    def add_kept(self, fields: dict[str, Any]) -> None:
        for name, value in fields.items():
            self.kept.setdefault(name, set()).update(types_of(value))

    def add_named(self, row: dict[str, Any], fields: Fields) -> None:
        for name in sparse_names(fields).keys() - self.named:
            if has_field(row, name):
                self.named.add(name)

    def add_skipped(self, members: list[str]) -> None:
        self.skipped += [_storable(f"{self.file}//{member}") for member in members]

    def add(self, name: str, values: list[Any], context: Context, texts: Sequence[str] = ()) -> None:
        """One field's values in consecutive rows. What only repeats the record's `texts` is no prose."""
        filled = [value for value in values if value or value == 0]
        if not {dict, list}.isdisjoint(map(type, filled)):
            filled = [value for value in filled if next(leaves(value), None)]
        if not filled:
            return
        name = _storable(name.strip()[:200])
        if name not in self.unused and len(self.unused) >= MAX_FIELDS:
            name = OTHERS
        if (seen := self.unused.get(name)) is None:
            seen = self.unused[name] = Seen(
                0, *self._place(values.index(filled[0])), set(_kinds(name, filled[0]))
            )
        seen.count += len(filled)
        seen.traits.add(context)
        for value in filled if len(filled) == 1 else _telling(filled):
            seen.traits.update(_traits(value, context))
            if not seen.is_content and (content := next(_contents(name, value, texts), None)):
                seen.traits.add(content)
                seen.file, seen.line = self._place(values.index(value))

    def _place(self, row: int) -> tuple[str, int | None]:
        return _storable(self.file), None if self.line is None else self.line + row


def _storable(text: str) -> str:
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def _telling(values: list[Any]) -> list[Any]:
    """The first value, and those that can be more than a number or an id."""
    texts = dict.fromkeys(value for value in values if type(value) is str)
    wordy = [text for text in texts if " " in text or "." in text[-5:] or not text.isascii()]
    return [values[0], *wordy, *(value for value in values if type(value) in (dict, list))]


@lru_cache(maxsize=4096)
def words_of(name: str) -> frozenset[str]:
    """The words in the last part of a name, and all of them joined: `a.isGood` has is, good and isgood."""
    last = name.rpartition(".")[2]
    words = re.findall(r"[^\W\d_]+", re.sub("(?<=[a-z])(?=[A-Z])", "_", last).lower())
    return frozenset([*words, plain_name(last)])


def _kinds(name: str, value: Any) -> Iterable[str]:
    first = value[0] if isinstance(value, list) else value
    if media := clip_kind_of(first):
        yield media
    elif plain_name(name) in (*NAMES["video"][0].split(), *NAMES["audio"][0].split()) and isinstance(
        first, str | dict
    ):
        yield plain_name(name).removesuffix("s")
    if isinstance(value, str) and plain_name(name) in ROLE_KEYS and plain_name(value[:40]) in ROLES:
        yield "role"


def _traits(value: Any, context: Context) -> Iterable[str]:
    first = value[0] if isinstance(value, list) else value
    if role := speaker(first):
        yield "reply" if role in ("assistant", "call") else "dialogue"
    if context == "document":
        yield "other" if isinstance(first, int | float) else "text"
    else:
        yield from map(_verdict, value[:100] if isinstance(value, list) else [value])


def _verdict(value: Any) -> str:
    """true and false judge an answer whatever their field is called; one and zero only under some names."""
    if (meaning := truth(value)) is not None:
        spelt = str(value).strip()[0] in "01"
        return ("one" if meaning else "zero") if spelt else str(meaning).lower()
    if value in (-1, "-1"):
        return "zero"
    if isinstance(value, str):
        return _VERDICTS.get(plain_name(value), "text") if len(value) < 16 else "text"
    return "text" if isinstance(value, dict | list) else "other"


def is_good(label: Any) -> bool | None:
    """What a label says of an answer; None if it is no verdict."""
    return {"true": True, "one": True, "false": False, "zero": False}.get(_verdict(label))


def _contents(name: str, value: Any, texts: Sequence[str]) -> Iterator[str]:
    """The word prose or image, for each of those in a value."""
    if name in _NEVER_PROSE or (isinstance(value, list) and isinstance(value[0], int | float)):
        return
    for path, leaf in leaves(value):
        key = next((key for key in reversed(path) if isinstance(key, str)), name)
        is_metadata = not METADATA.isdisjoint(words_of(key))
        if isinstance(leaf, dict):
            if MEMBER in leaf and kind_of(leaf) == "image" and not is_metadata:
                yield "image"
        elif isinstance(leaf, str):
            if is_embedded(leaf) or (is_image(leaf) and len(leaf) < 300):
                if not is_metadata and "://" not in leaf and "." not in name:
                    yield "image"
                continue
            is_named = {plain_name(name.rpartition(".")[2]), plain_name(key)} & _CONTENT and not is_metadata
            least = METADATA_WORDS if is_metadata else PROSE_WORDS
            if (is_named and key != "label") or _CHOICE.fullmatch(plain_name(name)):
                least = 0
            if len(_WORD.findall(leaf[:400])) >= least and leaf.strip() and not _repeats(leaf.strip(), texts):
                yield "prose"


def _repeats(value: str, texts: Sequence[str]) -> bool:
    """Whether it is one of the texts, a long stretch of one, or all of them in some template."""
    texts = [text.strip() for text in texts]
    if value in texts or (len(value) > LONG_STRETCH and any(value in text for text in texts)):
        return True
    return len(texts) > 1 and all(line in value for text in texts for line in text.splitlines())
