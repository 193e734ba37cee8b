"""The record: a document, a caption pair or a conversation, as Arrow columns."""

from enum import IntEnum
from typing import Any, NamedTuple

import pyarrow as pa
from msgspec import Struct

SPLITS = ("train", "val", "test")
TRAIN, VAL, TEST = range(len(SPLITS))


class Kind(IntEnum):
    DOCUMENT = 0  # text alone
    CAPTION = 1  # images, then a text that may be empty
    CONVERSATION = 2  # `text` holds a Conversation as JSON


class Origin(NamedTuple):
    """Where a record came from. `index` counts its file's records from 0, and `line` its lines from 1."""

    source: str
    file: str
    index: int  # type: ignore[assignment]
    line: int | None

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" if self.line is not None else f"{self.file}[{self.index}]"


class ToolCall(Struct, frozen=True):
    name: str
    arguments: Any


class Turn(Struct, frozen=True, omit_defaults=True):
    """`role` is system, user, assistant or tool. A part is text, or None for the record's next image."""

    role: str
    parts: tuple[str | None, ...]
    calls: tuple[ToolCall, ...] = ()


class Conversation(Struct, frozen=True, omit_defaults=True):
    turns: tuple[Turn, ...]
    tools: tuple[Any, ...] = ()


# What a record says. `images` holds SHA-256 digests in hex, and `original` a conversation's own JSON.
CONTENT = pa.schema(
    [
        ("kind", pa.uint8()),
        ("text", pa.large_string()),
        ("images", pa.list_(pa.string())),
        ("original", pa.large_string()),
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
