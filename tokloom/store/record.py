"""The record: a list of sequences, its media and its kept fields, as Arrow columns.

A document has one sequence, and a preference pair two. A part of a sequence is text, or a reference to the
record's next medium of some kind.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from enum import IntEnum
from typing import Any, Literal, NamedTuple

import msgspec
import pyarrow as pa
from msgspec import Struct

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


CHATS = (Kind.CONVERSATION, Kind.PAIR, Kind.LABELLED, Kind.PROMPT)  # which may need a chat template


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


class RecordSequence(Struct, frozen=True, omit_defaults=True):
    """A conversation's turns, or else plain parts."""

    turns: tuple[Turn, ...] = ()
    tools: tuple[Any, ...] = ()
    prompt: int = 0  # so many turns are the prompt, if it has answers of its own; those are only context
    parts: Parts = ()  # the media, then one text
    label: bool | None = None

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


class RecordsMeta(Struct, frozen=True):
    objective: str = "next_token"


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
