"""The record: a document, a caption pair, a conversation or a bundle of those, as Arrow columns."""

from collections import Counter
from collections.abc import Iterable
from enum import IntEnum
from typing import Any, NamedTuple

import pyarrow as pa
from msgspec import Struct

from tokloom.core.settings import Objective
from tokloom.store.manifest import Shard

SPLITS = ("train", "val", "test")
TRAIN, VAL, TEST = range(len(SPLITS))


class Kind(IntEnum):
    DOCUMENT = 0  # text alone
    CAPTION = 1  # images, then a text that may be empty
    CONVERSATION = 2  # `text` holds a Conversation as JSON
    # For the other objectives, `text` holds a Bundle as JSON.
    PAIR = 3
    LABELLED = 4  # one answer, which is good or bad
    PROMPT = 5
    CONTRASTIVE = 6

    @property
    def objective(self) -> Objective:
        return _OBJECTIVES.get(self, "next_token")

    def roles(self, count: int) -> list[str]:
        """The names of the sequences in a bundle of this kind that has `count` of them."""
        return [*_ROLES[self], *(f"negative_{number}" for number in range(1, count - 1))]


_OBJECTIVES: dict[Kind, Objective] = {
    Kind.PAIR: "preference",
    Kind.LABELLED: "preference",
    Kind.PROMPT: "prompt",
    Kind.CONTRASTIVE: "contrastive",
}
_ROLES = {
    Kind.PAIR: ("chosen", "rejected"),
    Kind.LABELLED: ("completion",),
    Kind.PROMPT: ("prompt",),
    Kind.CONTRASTIVE: ("anchor", "positive"),
}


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


class Member(Struct, frozen=True, omit_defaults=True):
    """One sequence of a bundle: a conversation, or else a text after its images."""

    conversation: Conversation | None = None
    text: str = ""
    images: int = 0  # so many of the record's, which are listed member by member

    @property
    def kind(self) -> Kind:
        return Kind.CONVERSATION if self.conversation else Kind.CAPTION if self.images else Kind.DOCUMENT


class Bundle(Struct, frozen=True, omit_defaults=True):
    """Sequences that are sampled, split, truncated, dropped and batched as one. `Kind.roles` names them."""

    members: tuple[Member, ...]
    label: bool | None = None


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
