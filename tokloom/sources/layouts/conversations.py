"""Makes one conversation of a row's messages, or its prompt and answer, and the columns beside them."""

from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from tokloom.core.errors import RecordError
from tokloom.media.modalities import CLIP_KINDS
from tokloom.sources.fields.names import EMPTY, ROLE_KEYS, Ambiguous, Roles, is_turns, plain_name
from tokloom.sources.fields.paths import leaves, parsed, path_name
from tokloom.sources.fields.unused import Leftover
from tokloom.sources.layouts.layout import Draft, Layout, SourceRow
from tokloom.sources.layouts.slots import Slots, with_sound
from tokloom.sources.layouts.turns import Keys, TurnReader, as_text, definitions, is_item
from tokloom.sources.media import given_kind
from tokloom.store.record import (
    TRAIN,
    Kind,
    RecordSequence,
    Turn,
    media_in,
    text_of,
    with_reasoning_apart,
)


def conversation(row: SourceRow) -> tuple[RecordSequence, list[Any]]:
    """The conversation, and its media in order: those listed beside it and those named inside it."""
    listed, left = row.images, row.unused
    reader = TurnReader(row.options.ignore, left, _slots(row))
    turns, prompt = _spoken(row, reader)
    if not any(turn.parts or turn.calls for turn in turns):
        raise RecordError("empty conversation")
    count = len(turns)
    turns = _with_reasoning(_with_system(turns, row, reader), row)
    if row.system and turns[0].role != "system":
        turns = [Turn("system", (row.system,)), *turns]
    if row.options.images:
        turns, images = reader.slots.fill(turns, listed)
        # Where the parts name their own media, the column should only repeat them.
        if others := [medium for medium in listed if medium not in images]:
            values = [getattr(medium, "value", medium) for medium in others]
            left.append(Leftover(getattr(row.roles, given_kind(others[0]))[0], values, "turn"))
        if row.options.sound:
            turns, images = with_sound(turns, images)
    else:
        turns = [
            replace(turn, parts=tuple(part for part in turn.parts if isinstance(part, str))) for turn in turns
        ]
        images = listed or reader.slots.named
    if "reasoning" in row.options.ignore:
        turns = [replace(with_reasoning_apart(turn), reasoning="") for turn in turns]
    kwargs = _template_kwargs(row.take("kwargs"))
    given = row.take("tools") or kwargs.pop("tools", None)
    tools = definitions(given) if given else []
    for tool in reader.tools:
        if tool not in tools:
            tools.append(tool)
    prompt = prompt and prompt + len(turns) - count
    return RecordSequence(tuple(turns), tuple(tools), prompt, template_kwargs=kwargs or None), images


def _slots(row: SourceRow) -> Slots:
    """LLaVA-Video marks a video with <image>."""
    kinds = set(map(given_kind, row.images))
    clips = [kind for kind in CLIP_KINDS if getattr(row.roles, kind)]
    marks = "video" if "video" in kinds and "image" not in kinds else "image"
    return Slots(not (kinds or row.options.images), clips, marks)


def _template_kwargs(given: Any) -> dict[str, Any]:
    """A null is no value, since a table gives each row the keys of all."""
    if given in EMPTY:
        return {}
    if not isinstance(given := parsed(given, python=True), dict):
        raise RecordError("malformed conversation: chat_template_kwargs is not an object")
    return {name: value for name, value in sorted(given.items()) if value is not None}


def with_prefill(prompt: Sequence[Turn]) -> list[Turn]:
    """The assistant's words at the end of a `prompt` are the start of its answer."""
    *asked, last = prompt
    is_words = (
        last.role == "assistant" and last.parts and not (last.calls or last.reasoning or media_in(last.parts))
    )
    return [*asked, replace(last, prefill=True) if asked and is_words else last]


def _spoken(row: SourceRow, reader: TurnReader) -> tuple[list[Turn], int]:
    """The turns, and how many of them are a prompt that has answers in it."""
    messages = row.take("conversation")
    if messages not in EMPTY or not row.roles.prompt:
        prompt = turns = reader.read(messages or [], row.roles.conversation[0])
        if not row.options.fields.answer:
            return turns, 0
    else:
        history = row.take("history")
        turns = reader.read(history, row.roles.history[0]) if history else []
        turns += (prompt := side_turns(row, "prompt", reader))
        if not row.roles.answer:
            return turns, 0
    answer = side_turns(row, "answer", reader)
    if answer[: len(turns)] == turns:  # as where `chosen` is the whole conversation
        answer = answer[len(turns) :]
    elif messages in EMPTY and row.roles.prompt and answer and answer[0].role == "assistant":
        turns = with_prefill(turns)
    return turns + answer, len(turns) if any(turn.role == "assistant" for turn in prompt) else 0


def side_turns(row: SourceRow, role: str, reader: TurnReader) -> list[Turn]:
    """The turns of the prompt or of the answer, which is a text, a message or a list of messages."""
    keys: tuple[str, ...] = getattr(row.roles, role)
    value = row.take(role)
    if row.options.has_cells and is_turns(listed := parsed(value, python=True)):
        value = listed
    if role == "answer" and row.roles.tools and not row.options.formatted and _are_calls(parsed(value)):
        value = {"role": "assistant", "tool_calls": value}
    if role == "prompt" and not isinstance(value, dict | list):
        context = [
            row.values.pop(key)
            for key in row.roles.context
            if not isinstance(row.values[key], dict | list | None)
        ]
        value = "\n".join(filter(None, map(as_text, ["" if value is None else value, *context])))
    if next(leaves(value), None) is None:
        raise RecordError(f"empty {role}")
    if not isinstance(value, dict | list):
        value = {"role": "user" if role == "prompt" else "assistant", "content": value}
    first = value[0] if isinstance(value, list) else value
    has_role = isinstance(first, dict) and Keys(first, "").left.keys() & {*ROLE_KEYS, "user", "assistant"}
    if not (has_role or isinstance(first, list) or is_item(first)):
        paths = [path for path, leaf in leaves(value) if isinstance(leaf, str)] or [next(leaves(value))[0]]
        path = next((path for path in paths if {"text", "value", role} & set(path)), paths[0])
        fix = row.options.advise(f"fields.{role}", path_name(keys[0], path))
        raise Ambiguous(f'not one {role}: "{keys[0]}" holds several values; to take the first, {fix}')
    is_message = isinstance(value, dict) and not all(isinstance(item, list) for item in value.values())
    return reader.read([value] if is_message else value, keys[0])


def _are_calls(value: Any) -> bool:
    """As xLAM's answers are."""
    calls = value if isinstance(value, list) else [value]
    return bool(calls) and all(
        isinstance(call, dict) and {"name", "arguments"} <= call.keys() for call in calls
    )


def _with_system(turns: list[Turn], row: SourceRow, reader: TurnReader) -> list[Turn]:
    """Beside a system turn, the column is used only if `fields.system` asks for it."""
    has_own = turns[0].role == "system"
    if not row.roles.system or (has_own and not row.options.fields.system):
        return turns
    if not (system := row.take("system")):
        return turns
    is_message = isinstance(system, dict) and system.keys() & {"parts", "content"}
    message = {**system, "role": "system"} if is_message else {"role": "system", "content": system}
    literal = TurnReader(row.options.ignore, reader.left)
    opening, *more = literal.read([message], row.roles.system[0])
    reader.tools += literal.tools
    if more or media_in(opening.parts):
        raise RecordError(f"malformed conversation: {row.roles.system[0]} is not text")
    if not has_own:
        return [opening, *turns]
    parts = turns[0].parts if turns[0].parts == opening.parts else (*opening.parts, "\n", *turns[0].parts)
    return [replace(turns[0], parts=parts), *turns[1:]]


def _with_reasoning(
    turns: list[Turn],
    row: SourceRow,
) -> list[Turn]:
    """A column of reasoning belongs to the last answer, unless that has its own."""
    is_text = all(isinstance(row.values[key], str) for key in row.roles.reasoning)
    if row.roles.reasoning and is_text and turns[-1].role == "assistant" and not turns[-1].reasoning:
        written = text_of(turns[-1].parts)
        reasoning = row.take("reasoning")
        if reasoning.strip() not in written:
            return [*turns[:-1], replace(turns[-1], reasoning=reasoning)]
    return turns


def _matches(values: dict[str, Any], used: Roles) -> bool:
    spoken = used.conversation + used.prompt
    is_alone = not used.text or used.text == used.prompt
    return bool(spoken) and (is_alone or any(values[key] not in EMPTY for key in spoken))


def _records(row: SourceRow) -> list[Draft]:
    """A `text` beside a conversation is the same words in some template, but a caption is other data."""
    used = row.roles
    if used.text and used.text != used.prompt and plain_name(used.text[0]).startswith("caption"):
        spoken = next(filter(row.has, used.conversation + used.prompt))
        if row.values[used.text[0]]:
            raise Ambiguous(
                f'two readings: "{used.text[0]}" as captions and "{spoken}" as conversations; set '
                f"source.fields.text or source.fields.{'conversation' if used.conversation else 'prompt'}"
            )
    if row.split > TRAIN and not row.has(*used.answer):
        # It may be withheld, and the prompt must still stay out of train.
        row = row._replace(roles=used._replace(answer=()))
    talk, images = conversation(row)
    return [Draft(Kind.CONVERSATION, [talk], images)]


CONVERSATIONS = Layout("next_token", _matches, _records)
