"""Makes one conversation of a row's messages, or its prompt and answer, and the columns beside them."""

from typing import Any

from msgspec.structs import replace

from tokloom.core.errors import RecordError
from tokloom.sources.fields import EMPTY, Ambiguous, Roles, take
from tokloom.sources.jsons import parsed
from tokloom.sources.keys import Keys, as_text
from tokloom.sources.layout import FileLayout
from tokloom.sources.selection import leaves, path_name
from tokloom.sources.speakers import ROLE_KEYS, is_turns
from tokloom.sources.tools import definitions
from tokloom.sources.turns import TurnReader
from tokloom.sources.unused import Leftover
from tokloom.store.record import Conversation, Turn


def conversation(
    row: dict[str, Any], used: Roles, listed: list[Any], layout: FileLayout, left: list[Leftover]
) -> tuple[Conversation, list[Any]]:
    """The conversation, and its images in order: those `listed` beside it and those named inside it.

    The columns that it uses are removed from `row`, and the unread keys inside them added to `left`.
    """
    if media := [key for key in used.media if row[key]]:
        raise RecordError(f"unsupported content: {media[0]}")
    reader = TurnReader(layout.ignore, left, literal=not listed and not layout.images)
    turns, prompt = _spoken(row, used, layout, reader)
    if not any(turn.parts or turn.calls for turn in turns):
        raise RecordError("empty conversation")
    count = len(turns)
    turns = _with_reasoning(_with_system(turns, row, used, layout, reader), row, used, layout)
    images = reader.slots.images
    if layout.images:
        turns, images = reader.slots.fill(turns, listed)
        # Where the parts name their own images, the column should only repeat them.
        if others := [image for image in listed if image not in images]:
            left.append(Leftover(used.image[0], others, "turn"))
    else:
        turns = [replace(turn, parts=tuple(filter(None, turn.parts))) for turn in turns]
        images = listed or [image for image in images if image is not None]
    tools = definitions(take(row, used.tools, "tools", layout))
    for tool in reader.tools:
        if tool not in tools:
            tools.append(tool)
    return Conversation(tuple(turns), tuple(tools), prompt and prompt + len(turns) - count), images


def _spoken(
    row: dict[str, Any], used: Roles, layout: FileLayout, reader: TurnReader
) -> tuple[list[Turn], int]:
    """The turns, and how many of them are a prompt that has answers in it."""
    messages = take(row, used.conversation, "conversation", layout)
    if messages not in EMPTY or not used.prompt:
        prompt = turns = reader.read(messages or [], used.conversation[0])
        if not layout.fields.answer:
            return turns, 0
    else:
        history = take(row, used.history, "history", layout)
        turns = reader.read(history, used.history[0]) if history else []
        turns += (prompt := side_turns(row, used, "prompt", layout, reader))
        if not used.answer:
            return turns, 0
    answer = side_turns(row, used, "answer", layout, reader)
    if answer[: len(turns)] == turns:  # as where `chosen` is the whole conversation
        answer = answer[len(turns) :]
    return turns + answer, len(turns) if any(turn.role == "assistant" for turn in prompt) else 0


def side_turns(
    row: dict[str, Any], used: Roles, role: str, layout: FileLayout, reader: TurnReader
) -> list[Turn]:
    """The turns of the prompt or of the answer, which is a text, a message or a list of messages."""
    keys: tuple[str, ...] = getattr(used, role)
    value = take(row, keys, role, layout)
    if layout.format == "csv" and is_turns(listed := parsed(value, python=True)):
        value = listed
    if role == "prompt" and not isinstance(value, dict | list):
        context = [row.pop(key) for key in used.context if not isinstance(row[key], dict | list | None)]
        value = "\n".join(filter(None, map(as_text, ["" if value is None else value, *context])))
    if next(leaves(value), None) is None:
        raise RecordError(f"empty {role}")
    if not isinstance(value, dict | list):
        value = {"role": "user" if role == "prompt" else "assistant", "content": value}
    first = value[0] if isinstance(value, list) else value
    has_role = isinstance(first, dict) and Keys(first, "").left.keys() & {*ROLE_KEYS, "user", "assistant"}
    if not (has_role or isinstance(first, list)):
        paths = [path for path, leaf in leaves(value) if isinstance(leaf, str)] or [next(leaves(value))[0]]
        path = next((path for path in paths if {"text", "value", role} & set(path)), paths[0])
        fix = layout.advise(f"fields.{role}", path_name(keys[0], path))
        raise Ambiguous(f'not one {role}: "{keys[0]}" holds several values; to take the first, {fix}')
    is_message = isinstance(value, dict) and not all(isinstance(item, list) for item in value.values())
    return reader.read([value] if is_message else value, keys[0])


def _with_system(
    turns: list[Turn], row: dict[str, Any], used: Roles, layout: FileLayout, reader: TurnReader
) -> list[Turn]:
    """Beside a system turn, the column is used only if `fields.system` asks for it."""
    has_own = turns[0].role == "system"
    if not used.system or (has_own and not layout.fields.system):
        return turns
    if not (system := take(row, used.system, "system", layout)):
        return turns
    is_message = isinstance(system, dict) and system.keys() & {"parts", "content"}
    message = {**system, "role": "system"} if is_message else {"role": "system", "content": system}
    literal = TurnReader(layout.ignore, reader.left, literal=True)
    opening, *more = literal.read([message], used.system[0])
    reader.tools += literal.tools
    if more or None in opening.parts:
        raise RecordError(f"malformed conversation: {used.system[0]} is not text")
    if not has_own:
        return [opening, *turns]
    parts = turns[0].parts if turns[0].parts == opening.parts else (*opening.parts, "\n", *turns[0].parts)
    return [replace(turns[0], parts=parts), *turns[1:]]


def _with_reasoning(turns: list[Turn], row: dict[str, Any], used: Roles, layout: FileLayout) -> list[Turn]:
    """A column of reasoning belongs to the last answer, unless that has its own."""
    is_text = all(isinstance(row[key], str) for key in used.reasoning)
    if used.reasoning and is_text and turns[-1].role == "assistant" and not turns[-1].reasoning:
        written = "".join(filter(None, turns[-1].parts))
        reasoning = take(row, used.reasoning, "reasoning", layout)
        if reasoning.strip() not in written:
            return [*turns[:-1], replace(turns[-1], reasoning=reasoning)]
    return turns
