"""The record: a list of sequences, its media and its kept fields, as Arrow columns.

A document has one sequence, and a preference pair two. A part of a sequence is text, or a reference to the
record's next medium of some kind.
"""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from enum import IntEnum
from itertools import zip_longest
from typing import Any, Literal, NamedTuple

import msgspec
import pyarrow as pa
from msgspec import Struct
from msgspec.structs import replace

from tokloom.store.manifest import Shard

SPLITS = ("train", "val", "test")
TRAIN, VAL, TEST = range(len(SPLITS))


class Kind(IntEnum):
    # `text` holds the text of the one sequence, since parsing it would cost more than tokenising it.
    DOCUMENT = 0
    CAPTION = 1  # media, then a text that may be empty
    # `text` holds a line of JSON for each sequence.
    CONVERSATION = 2
    PAIR = 3
    LABELLED = 4  # one answer, which is good or bad
    PROMPT = 5
    CONTRASTIVE = 6
    OTHER = 7  # of any other objective
    SEQ2SEQ = 8
    CLASSIFIED = 9


CHATS = (Kind.CONVERSATION, Kind.PAIR, Kind.LABELLED, Kind.PROMPT, Kind.CLASSIFIED)  # which may have turns


def kind_counts(shards: Iterable[Shard]) -> Counter[Kind]:
    """The records of each kind in these shards of a record store."""
    counts = zip_longest(*(shard.summary["kinds"] for shard in shards), fillvalue=0)
    return Counter({Kind(kind): count for kind, count in enumerate(map(sum, counts)) if count})


class Origin(NamedTuple):
    """Where a record came from. `index` counts its file's records from 0, and `line` its lines from 1."""

    source: str
    file: str
    index: int  # type: ignore[assignment]
    line: int | None

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" if self.line is not None else f"{self.file}[{self.index}]"


class Media(Struct, frozen=True):
    media: Literal["image", "video", "audio"]


IMAGE, VIDEO, AUDIO = Media("image"), Media("video"), Media("audio")
Parts = tuple[str | Media, ...]
Label = bool | int | float | str


def marked_text(parts: Parts) -> str:
    """With `<image>`, `<video>` or `<audio>` for each medium."""
    return "".join([part if isinstance(part, str) else f"<{part.media}>" for part in parts])


def media_in(parts: Parts) -> list[Media]:
    return [part for part in parts if not isinstance(part, str)]


def medium_of(digest: str) -> Media:
    """By its hash in the record store, which for a clip is KIND:HEX."""
    return Media(digest.rpartition(":")[0] or "image")  # type: ignore[arg-type]


def text_of(parts: Parts) -> str:
    return "".join([part for part in parts if isinstance(part, str)])


class ToolCall(Struct, frozen=True, omit_defaults=True):
    name: str
    arguments: Any
    id: str = ""


class Turn(Struct, frozen=True, omit_defaults=True):
    """`role` is system, user, assistant or tool."""

    role: str
    parts: Parts
    calls: tuple[ToolCall, ...] = ()
    reasoning: str = ""
    call_id: str = ""  # of the call that a tool's turn answers
    name: str = ""  # that tool's
    supervised: bool | None = None  # the source's own flag; None leaves it to `tokenise.train_on`
    prefill: bool = False  # an answer's start, from which the next turn or the model goes on


_THOUGHT = re.compile(r"\s*<think>(.*?)</think>\n*", re.DOTALL)


def with_reasoning_apart(turn: Turn) -> Turn:
    """An answer's leading <think> block as its reasoning."""
    first = turn.parts[0] if turn.parts and turn.role == "assistant" and not turn.reasoning else None
    match = _THOUGHT.match(first) if isinstance(first, str) else None
    if match is None:
        return turn
    rest = match.string[match.end() :]
    parts = (rest, *turn.parts[1:]) if rest else turn.parts[1:]
    return replace(turn, parts=parts, reasoning=match[1].strip("\n") if match[1].strip() else "")


class RecordSequence(Struct, frozen=True, omit_defaults=True):
    """A conversation's turns, or else plain parts."""

    turns: tuple[Turn, ...] = ()
    tools: tuple[Any, ...] = ()
    prompt: int = 0  # so many turns are the prompt, if it has answers of its own; those are only context
    parts: Parts = ()  # the media, then one text
    # Whether an answer is good, a class or a score. True for each positive of an anchor after its first.
    label: Label | None = None
    template_kwargs: dict[str, Any] | None = None  # the row's own

    @classmethod
    def plain(cls, text: str, media: Iterable[Media] = ()) -> "RecordSequence":
        return cls(parts=(*media, text))

    @property
    def text(self) -> str:
        return text_of(self.parts)

    @property
    def media(self) -> list[Media]:
        """The kinds of its share of the record's, which are listed sequence by sequence."""
        spoken = [part for turn in self.turns for part in turn.parts if not isinstance(part, str)]
        return media_in(self.parts) + spoken

    @property
    def is_plain_prompt(self) -> bool:
        """Whether it is one question, perhaps with one answer, and both are text alone."""
        if [turn.role for turn in self.turns] not in (["user"], ["user", "assistant"]):
            return False
        return not (self.tools or self.media or self.turns[-1].calls or self.turns[-1].reasoning)

    @property
    def kind(self) -> Kind:
        return Kind.CONVERSATION if self.turns else Kind.CAPTION if self.media else Kind.DOCUMENT


_decode_lines = msgspec.json.Decoder(RecordSequence).decode_lines


def decode_sequences(kind: int, text: str, hashes: Iterable[str] = ()) -> list[RecordSequence]:
    """From a record's columns. Only a caption needs the hashes of its media."""
    if kind < Kind.CONVERSATION:
        return [RecordSequence.plain(text, map(medium_of, hashes))]
    return _decode_lines(text)


def encode_sequences(kind: int, sequences: Sequence[RecordSequence]) -> str:
    if kind < Kind.CONVERSATION:
        return sequences[0].text
    return b"\n".join(map(msgspec.json.encode, sequences)).decode()


def class_name(label: Label) -> str:
    return str(label).lower() if isinstance(label, bool) else str(label)


class Reading(Struct, frozen=True, omit_defaults=True):
    """What a source says of how its text is to be tokenised. A shard's summary has it, unless it is this."""

    formatted: bool | None = None  # as `source.formatted`
    plain_prompts: bool = False  # its prompts are strings, and not messages
    train_on: str | None = None

    @classmethod
    def of(cls, shard: Shard) -> "Reading":
        return cls(**shard.summary.get("reading", {}))


class RecordsMeta(Struct, frozen=True):
    objective: str = "next_token"
    classes: tuple[str, ...] = ()  # by id; none if the labels are scores


# What a record says. `images` holds the hashes of all its media, `original` a conversation's own JSON, and
# `fields` the `keep` columns as a JSON object.
CONTENT = pa.schema(
    [
        ("kind", pa.uint8()),
        ("text", pa.large_string()),
        ("images", pa.list_(pa.string())),
        ("original", pa.large_string()),
        ("fields", pa.large_string()),
    ]
)

# Its position, stored separately from its content because an insertion shifts it. `split` indexes SPLITS.
ORIGINS = pa.schema(
    [
        ("source", pa.string()),
        ("file", pa.string()),
        ("index", pa.int64()),
        ("line", pa.int64()),
        ("split", pa.uint8()),
    ]
)

# Each distinct image, with its upright size. `place` is its path in the data folder.
IMAGES = pa.schema(
    [
        ("hash", pa.string()),
        ("split", pa.uint8()),
        ("place", pa.string()),
        ("width", pa.int32()),
        ("height", pa.int32()),
    ]
)
# The shards after those of the images hold clips, of one kind each. `clip` is a `Probed` as JSON.
CLIPS = IMAGES.append(pa.field("clip", pa.string()))


def modality_of(shard: Shard) -> str:
    """Of a shard of `sample/images` or of the media store."""
    return str(shard.summary.get("modality", "image"))


def modality_counts(shards: Iterable[Shard]) -> Counter[str]:
    counts = Counter[str]()
    for shard in shards:
        counts[modality_of(shard)] += shard.entries
    return counts
