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


class ToolCall(Struct, frozen=True, omit_defaults=True):
    name: str
    arguments: Any
    id: str = ""


class Turn(Struct, frozen=True, omit_defaults=True):
    """`role` is system, user, assistant or tool. A part is text, or None for the record's next image."""

    role: str
    parts: tuple[str | None, ...]
    calls: tuple[ToolCall, ...] = ()
    reasoning: str = ""
    call_id: str = ""  # of the call that a tool's turn answers
    name: str = ""  # that tool's
    supervised: bool | None = None  # the source's own flag; None leaves it to `tokenise.train_on`


class Conversation(Struct, frozen=True, omit_defaults=True):
    turns: tuple[Turn, ...]
    tools: tuple[Any, ...] = ()
    prompt: int = 0  # so many turns are the prompt, if it has answers of its own; those are only context


# What a record says. `images` holds SHA-256 digests in hex, `original` a conversation's own JSON, and
# `fields` the `keep` columns as a JSON object. Stores of the first release have no `fields`.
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
