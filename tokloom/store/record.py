"""The record: a list of sequences, its media and its kept fields, as Arrow columns.

A document has one sequence, and a preference pair two. A part of a sequence is text, or a reference to the
record's next medium of some kind.
"""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from enum import IntEnum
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
    CAPTION = 1  # images, then a text that may be empty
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
    counts = Counter[Kind]()
    for shard in shards:
        counts.update(dict(zip(Kind, shard.summary["kinds"], strict=False)))
    return +counts


class Origin(NamedTuple):
    """Where a record came from. `index` counts its file's records from 0, and `line` its lines from 1."""

    source: str
    file: str
    index: int  # type: ignore[assignment]
    line: int | None

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" if self.line is not None else f"{self.file}[{self.index}]"


class Media(Struct, frozen=True):
    media: Literal["image"]


IMAGE = Media("image")
Parts = tuple[str | Media, ...]
Label = bool | int | float | str


def marked_text(parts: Parts) -> str:
    """With `<image>` for each image."""
    return "".join([part if isinstance(part, str) else f"<{part.media}>" for part in parts])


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
    def plain(cls, text: str, images: int = 0) -> "RecordSequence":
        return cls(parts=(*[IMAGE] * images, text))

    @property
    def text(self) -> str:
        return text_of(self.parts)

    @property
    def images(self) -> int:
        """So many of the record's, which are listed sequence by sequence."""
        return self.parts.count(IMAGE) + sum([turn.parts.count(IMAGE) for turn in self.turns])

    @property
    def is_plain_prompt(self) -> bool:
        """Whether it is one question, perhaps with one answer, and both are text alone."""
        if [turn.role for turn in self.turns] not in (["user"], ["user", "assistant"]):
            return False
        return not (self.tools or self.images or self.turns[-1].calls or self.turns[-1].reasoning)

    @property
    def kind(self) -> Kind:
        return Kind.CONVERSATION if self.turns else Kind.CAPTION if self.images else Kind.DOCUMENT


_decode_lines = msgspec.json.Decoder(RecordSequence).decode_lines


def decode_sequences(kind: int, text: str, images: int = 0) -> list[RecordSequence]:
    """From a record's columns. Only a caption needs the number of its images."""
    return [RecordSequence.plain(text, images)] if kind < Kind.CONVERSATION else _decode_lines(text)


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


# What a record says. `images` holds SHA-256 digests in hex, `original` a conversation's own JSON, and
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
