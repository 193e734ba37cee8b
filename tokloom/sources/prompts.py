"""Reads a row's prompt: its turns up to where the model is to answer."""

import re
from typing import Any

import msgspec
from msgspec.structs import replace

from tokloom.core.errors import RecordError
from tokloom.sources.bundles import Bundled, OtherData, identity_of
from tokloom.sources.conversations import conversation
from tokloom.sources.fields import Roles
from tokloom.sources.layout import FileLayout
from tokloom.sources.unused import Leftover
from tokloom.store.record import Bundle, Conversation, Kind, Member, Turn

REFERENCE = "reference"  # the field for the answer that a conversation came with

_SPEAKER = re.compile(r"(?:\A\s*|\r?\n\r?\n)(Human|Assistant): ?")


def from_transcript(value: Any) -> Any:
    """The messages of a text in Anthropic HH's layout; any other value as it is."""
    if not (isinstance(value, str) and _SPEAKER.match(value)):
        return value
    _, *pieces = _SPEAKER.split(value)
    speakers, texts = pieces[::2], pieces[1::2]
    if speakers[0] != "Human" or "Assistant" not in speakers:
        return value
    return [{"role": speaker.lower(), "content": text} for speaker, text in zip(speakers, texts, strict=True)]


def read_prompt(
    row: dict[str, Any], used: Roles, listed: list[Any], layout: FileLayout, left: list[Leftover]
) -> tuple[Conversation, list[Any]]:
    """As `conversation`, without the answer's field. A transcript's open `Assistant:` is no turn."""
    for key in used.prompt + used.conversation:
        if (messages := from_transcript(row[key])) is not row[key]:
            row[key] = messages if messages[-1]["content"].strip() else messages[:-1]
    unanswered = replace(layout, fields=replace(layout.fields, answer=None))
    return conversation(row, used._replace(answer=(), reasoning=()), listed, unanswered, left)


def answer_start(turns: tuple[Turn, ...]) -> int:
    """The index of the first of the assistant's turns that a conversation ends with."""
    return max((at + 1 for at, turn in enumerate(turns) if turn.role != "assistant"), default=0)


def prompts(
    row: dict[str, Any], used: Roles, listed: list[Any], layout: FileLayout, left: list[Leftover]
) -> list[Bundled]:
    """An answer at the conversation's end is not part of the prompt, and goes to the field REFERENCE."""
    if not (used.prompt or used.conversation):
        raise OtherData(f"no prompt; set {layout.option('fields.prompt')} to its field")
    talk, images = read_prompt(row, used, listed, layout, left)
    start = answer_start(talk.turns)
    asked, answer = talk.turns[:start], talk.turns[start:]
    if not any(turn.parts for turn in asked):
        raise RecordError("empty prompt")
    if any(None in turn.parts for turn in answer):
        raise RecordError("unsupported content: an image in an answer")
    member = Member(Conversation(asked, talk.tools), images=len(images) if layout.images else 0)
    fields = {REFERENCE: _reference(answer)} if answer else None
    return [Bundled(Kind.PROMPT, Bundle((member,)), images, identity_of(asked), fields)]


def _reference(answer: tuple[Turn, ...]) -> str:
    """Its text or, if it has more than text, its turns as JSON."""
    if any(turn.calls or turn.reasoning for turn in answer):
        return msgspec.json.encode(answer).decode()
    return "\n".join("".join(filter(None, turn.parts)) for turn in answer)
