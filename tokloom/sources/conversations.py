"""Converts LLaVA, ShareGPT, OpenAI, Alpaca and prompt/answer rows to one kind of conversation."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from tokloom.core.errors import RecordError
from tokloom.core.terminal import plural
from tokloom.sources.fields import Roles, pick
from tokloom.sources.jsons import parse_text
from tokloom.sources.layout import IMAGE_SUFFIXES, FileLayout
from tokloom.store.record import Conversation, ToolCall, Turn

_ROLES = {
    name: role
    for role, names in {
        "system": "system developer",
        "user": "user human prompter",
        "assistant": "assistant gpt chatgpt bot model ai bard bing",
        "tool": "tool observation function function_response tool_response ipython",
        "call": "function_call tool_call",
    }.items()
    for name in names.split()
}
_MARKER = re.compile(
    rf"<\|?image(?:[_ -]?(\d{{1,4}})|here|_placeholder)?\|?>|<img>([^<>\n]+\.(?:{IMAGE_SUFFIXES}))</img>",
    re.IGNORECASE,
)


def conversation(
    row: dict[str, Any], used: Roles, listed: list[Any], layout: FileLayout
) -> tuple[Conversation, list[Any]]:
    """The conversation, and its images in order: those `listed` beside it and those named inside it."""
    if media := [key for key in used.media if row[key]]:
        raise RecordError(f"unsupported content: {media[0]}")
    slots = _Slots(literal=not listed and not layout.images)
    turns = [_turn(message, slots) for message in _messages(row, used, layout)]
    if not any(turn.parts or turn.calls for turn in turns):
        raise RecordError("empty conversation")
    system = pick(row, used.system, "system", layout)
    if system and turns[0].role != "system":
        turns.insert(0, Turn("system", (_string(system),)))
    images = slots.images
    if not layout.images:
        turns = [Turn(turn.role, _filled([part or "" for part in turn.parts]), turn.calls) for turn in turns]
        images = listed or [image for image in images if image is not None]
    elif not images and len(listed) == 1:
        first = next((index for index, turn in enumerate(turns) if turn.role == "user"), 0)
        turns[first] = Turn(turns[first].role, (None, *turns[first].parts), turns[first].calls)
        images = listed
    elif images.count(None) == len(listed):
        waiting = iter(listed)
        images = [next(waiting) if image is None else image for image in images]
    elif None in images or len(images) != len(listed):
        counts = f"{plural(images.count(None), 'marker')}, {plural(len(listed), 'image')}"
        raise RecordError(f"markers and images disagree: {counts}")
    tools = _parsed(pick(row, used.tools, "tools", layout) or [])
    return Conversation(tuple(turns), tuple(tools) if isinstance(tools, list) else (tools,)), images


class _Slots:
    """Collects a conversation's images as its text is read; None stands for the next one listed beside it."""

    def __init__(self, literal: bool) -> None:
        self.literal = literal
        self.images: list[Any] = []

    def parts(self, text: str) -> list[str | None]:
        parts: list[str | None] = []
        start = 0
        for marker in () if self.literal else _MARKER.finditer(text):
            if marker[1] and int(marker[1]) not in (len(self.images), len(self.images) + 1):
                raise RecordError(f"markers and images disagree: {marker[0]} is out of order")
            before, start = text[start : marker.start()], marker.end()
            parts += [re.sub(r"\r?\n\Z", "", before) if start == len(text) else before, None]
            if marker.start() == 0:
                start += 2 if text.startswith("\r\n", start) else text.startswith("\n", start)
            self.images.append(marker[2])
        return [*parts, text[start:]]


def _messages(row: dict[str, Any], used: Roles, layout: FileLayout) -> Iterator[dict[str, Any]]:
    listed = pick(row, used.conversation, "conversation", layout)
    if listed is not None or not used.prompt:
        yield from _listed(_parsed(listed or []))
        return
    yield from _listed(_parsed(pick(row, used.history, "history", layout) or []))
    prompt, answer = pick(row, used.prompt, "prompt", layout), pick(row, used.answer, "answer", layout)
    context = [_string(row[key]) for key in used.context if row[key] not in (None, "")]
    if context and not isinstance(prompt, list):
        prompt = "\n".join(filter(None, [_string(prompt or ""), *context]))
    for name, role, value in (("prompt", "user", prompt), ("answer", "assistant", answer)):
        if value in (None, "", []):
            raise RecordError(f"empty {name}")
        yield from _listed(value) if isinstance(value, list) else [{"role": role, "content": value}]


def _listed(messages: Any) -> Iterator[dict[str, Any]]:
    if isinstance(messages, dict) and all(isinstance(column, list) for column in messages.values()):
        # The `datasets` library stores a sequence of mappings as a mapping of sequences.
        messages = [dict(zip(messages, row, strict=False)) for row in zip(*messages.values(), strict=False)]
    if not isinstance(messages, list):
        raise RecordError("malformed conversation: not a list of turns")
    for message in messages:
        if isinstance(message, list) and len(message) == 2:
            message = {"user": message[0], "assistant": message[1]}
        if not isinstance(message, dict):
            raise RecordError("malformed conversation: a turn is not an object")
        message = _lowered(message)
        if message.keys() & {"role", "from", "speaker"} or not message.keys() & _ROLES.keys():
            yield message
        else:
            spoken = (name for name in _ROLES if name in message)
            yield from ({"role": name, "content": message[name]} for name in spoken)


def _turn(message: dict[str, Any], slots: _Slots) -> Turn:
    name = _first(message, "role", "from", "speaker")
    role = _ROLES.get(str(name).strip().lower())
    if role is None:
        raise RecordError(
            f"unknown role: {str(name)[:40]}" if name else "malformed conversation: a turn has no role"
        )
    content = _first(message, "content", "value", "text")
    calls = _calls(content if role == "call" else _first(message, "tool_calls", "function_call") or [])
    if role == "call":
        return Turn("assistant", (), calls)
    if content is None and not calls:
        raise RecordError("malformed conversation: a turn has no content")
    if role == "tool" and isinstance(content, str):
        return Turn(role, _filled([content]))
    parts: list[str | None] = []
    for part in content if isinstance(content, list) else [] if content is None else [content]:
        parts += _typed(_lowered(part), slots) if isinstance(part, dict) else slots.parts(_string(part))
    return Turn(role, _filled(parts), calls)


def _typed(part: dict[str, Any], slots: _Slots) -> list[str | None]:
    kind = str(part.get("type") or next(iter(part), "")).lower()
    if kind in ("text", "input_text", "output_text"):
        return slots.parts(_string(_first(part, "text", "value", "content") or ""))
    if kind not in ("image", "image_url", "input_image"):
        raise RecordError(f"unsupported content: {kind[:40]}")
    slots.images.append(_first(part, "image", "image_url", "url", "path") or None)
    return [None]


def _calls(given: Any) -> tuple[ToolCall, ...]:
    given = _parsed(given)
    calls = []
    for call in given if isinstance(given, list) else [given]:
        call = call.get("function") or call if isinstance(call, dict) else None
        if not isinstance(call, dict) or not isinstance(call.get("name"), str):
            raise RecordError("malformed conversation: a tool call is not an object with a name")
        arguments = _first(call, "arguments", "parameters")
        calls.append(ToolCall(call["name"], {} if arguments is None else _parsed(arguments)))
    return tuple(calls)


def _filled(parts: list[str | None]) -> tuple[str | None, ...]:
    """Without empty texts. Neighbouring texts stay apart, since a template may put something between them."""
    return tuple(part for part in parts if part != "")


def _lowered(mapping: dict[str, Any]) -> dict[str, Any]:
    """Parquet gives each mapping every key that any has, so a null is no key."""
    return {key.strip().lower(): value for key, value in mapping.items() if value is not None}


def _first(mapping: dict[str, Any], *keys: str) -> Any:
    return next((mapping[key] for key in keys if mapping.get(key) is not None), None)


def _parsed(value: Any) -> Any:
    if isinstance(value, str):
        with suppress(RecordError):
            return parse_text(value)
    return value


def _string(value: Any) -> str:
    if not isinstance(value, str | int | float):
        raise RecordError("malformed conversation: a text is not a string")
    return str(value)
