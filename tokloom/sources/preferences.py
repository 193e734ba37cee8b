"""Reads a row of preference data: a chosen and a rejected answer, or one answer and its label.

A side is a text, a message, the messages that follow the prompt, or the whole conversation. Whatever the
layout, both sides become whole conversations, and the turns that they share are the prompt.
"""

from typing import Any

from msgspec.structs import replace

from tokloom.core.errors import RecordError
from tokloom.sources.bundles import Bundled, OtherData, identity_of
from tokloom.sources.conversations import conversation, side_turns
from tokloom.sources.fields import EMPTY, Roles, take
from tokloom.sources.jsons import parsed
from tokloom.sources.layout import FileLayout
from tokloom.sources.prompts import answer_start, from_transcript, read_prompt
from tokloom.sources.speakers import is_turns
from tokloom.sources.turns import TurnReader
from tokloom.sources.unused import Leftover, is_good
from tokloom.store.record import Bundle, Conversation, Kind, Member, Turn

EQUAL = "equal sides: chosen and rejected are the same"

Side = tuple[Conversation, list[Any]]  # with its images


def preferences(
    row: dict[str, Any], used: Roles, listed: list[Any], layout: FileLayout, left: list[Leftover]
) -> list[Bundled]:
    if used.rejected and (used.chosen or used.conversation):
        return [_pair(row, used, listed, layout, left)]
    if used.label and (used.conversation or (used.prompt and used.answer)):
        return [_labelled(row, used, listed, layout, left)]
    chosen, rejected, label = (layout.option(f"fields.{role}") for role in ("chosen", "rejected", "label"))
    raise OtherData(
        f"no pair and no labelled answer; set {chosen} and {rejected} to their fields, or {label}"
    )


def _pair(
    row: dict[str, Any], used: Roles, listed: list[Any], layout: FileLayout, left: list[Leftover]
) -> Bundled:
    keys = {"chosen": used.chosen, "rejected": used.rejected}
    values = {names[0]: _value(take(row, names, role, layout), role) for role, names in keys.items() if names}
    has_prompt = any(row[key] not in EMPTY for key in used.prompt + used.conversation)
    if not (has_prompt or (listed and layout.images)) and list(map(type, values.values())) == [str, str]:
        texts = tuple(Member(text=text) for text in values.values())
        if texts[0] == texts[1]:
            raise RecordError(EQUAL)
        # Bare answers whose prompt was lost would otherwise pass for whole texts.
        if used.prompt or used.conversation:
            raise RecordError("empty prompt")
        if texts[0].text[:2] != texts[1].text[:2]:
            raise RecordError("no shared prompt: the row has none, and the two texts do not start alike")
        return Bundled(Kind.PAIR, Bundle(texts), listed, identity_of(texts))
    (chosen, images), (rejected, others) = _sides(row, values, used, listed, layout, left, count=2)
    if images != others:
        raise RecordError("no shared prompt: chosen and rejected have different images")
    if chosen.turns == rejected.turns:
        raise RecordError(EQUAL)
    pairs = enumerate(zip(chosen.turns, rejected.turns, strict=False))
    shortest = min(len(chosen.turns), len(rejected.turns))
    shared = next((at for at, (one, other) in pairs if one != other), shortest - 1)
    members = [_member(talk, shared, len(images) * layout.images) for talk in (chosen, rejected)]
    return Bundled(Kind.PAIR, Bundle(tuple(members)), images * 2, identity_of(chosen.turns[:shared]))


def _labelled(
    row: dict[str, Any], used: Roles, listed: list[Any], layout: FileLayout, left: list[Leftover]
) -> Bundled:
    given = take(row, used.label, "label", layout)
    if (label := is_good(given)) is None:
        raise RecordError(f"malformed label: {str(given)[:40]} is neither true nor false")
    values = {key: _value(take(row, used.answer, "answer", layout), "answer") for key in used.answer[:1]}
    ((talk, images),) = _sides(row, values, used, listed, layout, left, count=1)
    # The label is about what follows the user's last turn, tool calls included.
    asked = (at + 1 for at, turn in enumerate(talk.turns) if turn.role == "user")
    shared = talk.prompt or max(asked, default=0)
    bundle = Bundle((_member(talk, shared, len(images) * layout.images),), label)
    return Bundled(Kind.LABELLED, bundle, images, identity_of(talk.turns[:shared]), {"label": label})


def _value(value: Any, role: str) -> Any:
    """A side, as messages if it is a string that spells some."""
    if value in EMPTY:
        raise RecordError(f"empty answer: {role}")
    if isinstance(value, str) and value.startswith("[") and is_turns(messages := parsed(value, python=True)):
        return messages
    return from_transcript(value)


def _sides(
    row: dict[str, Any],
    values: dict[str, Any],
    used: Roles,
    listed: list[Any],
    layout: FileLayout,
    left: list[Leftover],
    count: int,
) -> list[Side]:
    """The conversation of each value. If the values are one short, the row's own conversation comes first.

    Beside a whole conversation, a prompt's field stays in the row, so that it is named as unused.
    """
    beside, wholes, answers = dict(row), dict[str, Side](), dict[str, tuple[Turn, ...]]()
    after_transcript = any(from_transcript(row[key]) is not row[key] for key in used.prompt)
    for key, value in values.items():
        value = value.removeprefix(" ") if after_transcript and isinstance(value, str) else value
        reader = TurnReader(layout.ignore, [], literal=True)
        turns = side_turns({key: value}, used._replace(answer=(key,)), "answer", layout, reader)
        if turns and turns[0].role == "assistant":
            answers[key] = tuple(turns)
            left += reader.left
            continue
        alone = replace(layout, fields=replace(layout.fields, answer=None))
        unread, as_whole = beside | {key: value}, used._replace(conversation=(key,), prompt=(), answer=())
        wholes[key] = conversation(unread, as_whole, listed, alone, left)
        for name in beside.keys() - unread.keys():
            row.pop(name, None)
    if len(wholes) == count:
        return list(wholes.values())

    if wholes and len(values) == count:
        (talk, images) = next(iter(wholes.values()))
    elif any(beside[key] not in EMPTY for key in used.prompt + used.conversation):
        talk, images = read_prompt(unread := dict(beside), used, listed, layout, left)
        for name in beside.keys() - unread.keys():
            row.pop(name, None)
    elif listed and layout.images:
        talk, images = Conversation((Turn("user", (None,) * len(listed)),)), listed
    else:
        raise RecordError("empty prompt")
    start = answer_start(talk.turns)
    if len(values) == count and not wholes and talk.turns[start:] not in ((), *answers.values()):
        raise RecordError("malformed conversation: the prompt ends with an answer")
    sides = [
        wholes.get(key) or (Conversation(talk.turns[:start] + answers[key], talk.tools, start), images)
        for key in values
    ]
    return sides if len(sides) == count else [(talk, images), *sides]


def _member(talk: Conversation, shared: int, images: int) -> Member:
    """With its first `shared` turns as the prompt."""
    asked, answer = talk.turns[:shared], talk.turns[shared:]
    if not answer:
        raise RecordError("empty answer")
    if answer[0].role != "assistant" or not any(turn.role == "user" for turn in asked):
        raise RecordError("no shared prompt: the sides differ before the assistant answers")
    if any(None in turn.parts for turn in answer):
        raise RecordError("unsupported content: an image in an answer")
    spoken = (turn for turn in answer if turn.role == "assistant")
    if not any(turn.calls or turn.reasoning or "".join(map(str, turn.parts)).strip() for turn in spoken):
        raise RecordError("empty answer")
    return Member(replace(talk, prompt=shared), images=images)
