"""Reads a list of messages, in any of the usual layouts, as turns with their tool calls and media.

Every key of a message or a part is either read here or added to `left`, so that the run can name it.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from tokloom.core.errors import RecordError
from tokloom.files.archives import is_embedded
from tokloom.media.modalities import MODALITIES
from tokloom.sources.fields.names import EMPTY, FLAGS, ROLE_KEYS, ROLES, plain_name, truth
from tokloom.sources.fields.paths import parsed
from tokloom.sources.fields.unused import Context, Leftover
from tokloom.sources.layouts.slots import Slots
from tokloom.sources.media import GivenClip, as_seconds
from tokloom.store.record import Media, ToolCall, Turn

_REASONING = ("reasoningcontent", "reasoning", "thinking")
_TOOLS = ("tools", "functions")
_OPTIONAL = (*FLAGS, *_REASONING, *_TOOLS)  # the keys whose effect `ignore` takes away
_PLAIN_KEYS = {
    order: keys for keys in (("role", "content"), ("from", "value")) for order in (keys, keys[::-1])
}
# A whole exchange in one message: {"user": ..., "assistant": ...}, or XTuner's input and output.
_EXCHANGES = (
    {"system": "system", "input": "user", "output": "assistant"},
    {"system": "system", "question": "user", "answer": "assistant"},
    {"system": "system", "prompt": "user", "response": "assistant"},
)
# What a part is, by its `type` or, without one, by its key.
_PARTS = {
    name: kind
    for kind, names in {
        "text": "text inputtext outputtext",
        "image": "image imageurl imagepath inputimage inlinedata filedata",
        "video": "video videourl inputvideo",
        "audio": "audio audiourl inputaudio",
        "reasoning": "reasoning thinking reasoningtext reasoningcontent",
        "call": "toolcall tooluse functioncall",
        "result": "toolresult functionresponse",
        "opaque": "redactedthinking",
    }.items()
    for name in names.split()
}


@dataclass
class _Draft:
    """A message while its parts are read."""

    role: str
    parts: list[str | Media] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    earlier: list[Turn] = field(default_factory=list)  # tool results in it, and what stood before them

    @property
    def context(self) -> Context:
        return "answer" if self.role == "assistant" else "turn"

    def finish(self) -> Turn:
        """Neighbouring texts stay apart, since a template may put something between them."""
        parts = tuple([part for part in self.parts if part != ""])
        turn = Turn(self.role, parts, tuple(self.calls), "\n\n".join(filter(None, self.reasoning)))
        self.parts, self.calls, self.reasoning = [], [], []
        return turn


class Keys:
    """A mapping's keys that are still unread, by `plain_name`. A null is no key."""

    def __init__(self, mapping: dict[Any, Any], name: str) -> None:
        self.name = name  # the mapping's path in its row, without list indices
        self.left: dict[str, tuple[str, Any]] = {}
        for key, value in mapping.items():
            if value is not None:
                plain = plain_name(str(key))
                self.left[f"{key} " if plain in self.left else plain] = str(key), value

    def entry(self, *names: str) -> tuple[str, Any]:
        """Remove the first of these keys that is not empty, or else the first. Gives its path and value."""
        present = [name for name in names if name in self.left]
        if not present:
            return self.name, None
        key, value = self.left.pop(next((n for n in present if self.left[n][1] not in EMPTY), present[0]))
        return f"{self.name}.{key}", value

    def take(self, *names: str) -> Any:
        return self.entry(*names)[1]

    def text(self, *names: str) -> str:
        value = self.take(*names)
        return "" if value is None else as_text(value)

    def leftovers(self, context: Context) -> list[Leftover]:
        return [Leftover(f"{self.name}.{key}", value, context) for key, value in self.left.values()]


def plain_messages(messages: Any) -> list[tuple[str, str]]:
    """A short cut for the commonest list: each message is a role and a text. Empty for any other."""
    spoken = []
    for message in messages if type(messages) is list else ():
        keys = _PLAIN_KEYS.get(tuple(message)) if type(message) is dict else None
        if not keys or type(name := message[keys[0]]) is not str or type(text := message[keys[1]]) is not str:
            return []
        if (role := ROLES.get(name)) not in ("system", "user", "assistant"):
            return []
        spoken.append((role, text))
    return spoken


class TurnReader:
    """Reads the lists of messages of one row, and collects the media, tools and leftovers in them."""

    def __init__(self, ignore: tuple[str, ...], left: list[Leftover], slots: Slots | None = None) -> None:
        """Without `slots`, markers are text."""
        self.slots, self.left = slots or Slots(literal=True), left
        self.tools: list[Any] = []
        self._ignored = set(map(plain_name, ignore))

    def read(self, messages: Any, column: str) -> list[Turn]:
        messages = parsed(messages, python=True)
        if turns := self._plain(messages):
            return turns
        for keys in self._messages(messages, column):
            name = keys.take(*ROLE_KEYS) or ("user" if "parts" in keys.left else None)
            if name is None:
                raise RecordError("malformed conversation: a turn has no role")
            if (role := ROLES.get(plain_name(str(name)[:40]))) is None:
                raise RecordError(f"unknown role: {str(name)[:40]}")
            made = self._turns(keys, role)
            last = turns[-1] if turns else None
            if last and last.reasoning and not (last.parts or last.calls) and role == "assistant" and made:
                # The Responses API's reasoning is an item of its own, before the answer.
                reasoning = "\n\n".join(filter(None, [turns.pop().reasoning, made[0].reasoning]))
                made[0] = replace(made[0], reasoning=reasoning)
            last = last if role == "call" else None
            if last and (last.role, last.supervised) == ("assistant", made[0].supervised):
                # Calls in a row, with the words before them, are one turn of the assistant.
                reasoning = "\n\n".join(filter(None, [last.reasoning, made[0].reasoning]))
                turns[-1] = replace(last, calls=last.calls + made[0].calls, reasoning=reasoning)
            else:
                turns += made
        return turns

    def _plain(self, messages: Any) -> list[Turn]:
        parts = self.slots.parts
        spoken = plain_messages(messages)
        return [Turn(role, tuple([part for part in parts(text) if part != ""])) for role, text in spoken]

    def _messages(self, messages: Any, column: str) -> Iterator[Keys]:
        if isinstance(messages, dict) and all(isinstance(values, list) for values in messages.values()):
            # The `datasets` library stores a sequence of mappings as a mapping of sequences.
            if len(set(map(len, messages.values()))) > 1:
                raise RecordError("malformed conversation: its lists differ in length")
            messages = [dict(zip(messages, row, strict=True)) for row in zip(*messages.values(), strict=True)]
        if not isinstance(messages, list):
            raise RecordError("malformed conversation: not a list of turns")
        for message in map(parsed, messages):
            if isinstance(message, list) and len(message) == 2:
                message = {"user": message[0], "assistant": message[1]}
            if not isinstance(message, dict):
                raise RecordError("malformed conversation: a turn is not an object")
            keys = Keys(_from_item(message) if is_item(message) else message, column)
            for name in _OPTIONAL if self._ignored else ():
                if self._ignored & {name, plain_name(column) + name}:
                    self.left.append(Leftover(*keys.entry(name), "turn"))
            if (
                is_item(message)
                and message["type"] == "reasoning"
                and not any(keys.left.get("reasoning", ())[1:])
            ):
                continue
            if keys.left.keys() & ROLE_KEYS or "parts" in keys.left:
                yield keys
            else:
                yield from _exchange(keys)

    def _turns(self, keys: Keys, role: str) -> list[Turn]:
        draft = _Draft("assistant" if role == "call" else role)
        path, content = keys.entry("content", "value", "text", "parts")
        call_id = name = ""
        supervised = None
        if keys.left:
            supervised = _flag(keys, draft.role)
            self.tools += definitions(keys.take(*_TOOLS))
            if draft.role == "assistant":
                draft.reasoning.append(keys.text(*_REASONING))
            elif role == "tool":
                call_id, name = keys.text(*CALL_IDS), keys.text("name", "toolname")
        calls_path, calls = (path, content) if role == "call" else keys.entry("toolcalls", "functioncall")
        if role == "call" or calls not in EMPTY:
            listed = read_calls(calls, calls_path, self.left)
        elif content is None and not any(draft.reasoning) and not (role == "system" and self.tools):
            raise RecordError("malformed conversation: a turn has no content")
        else:
            listed = []
        if role != "call" and content is not None:
            self._add_content(draft, content, path)
        draft.calls += listed
        self.left += keys.leftovers(draft.context)
        turn = draft.finish()
        is_blank = not (turn.parts or turn.calls or turn.reasoning)
        turns = draft.earlier if is_blank and (draft.earlier or content is None) else [*draft.earlier, turn]
        if call_id or name or supervised is not None:
            marks = {"supervised": supervised}
            return [replace(t, call_id=t.call_id or call_id, name=t.name or name, **marks) for t in turns]
        return turns

    def _add_content(self, draft: _Draft, content: Any, path: str) -> None:
        parts = content if isinstance(content, list) else [content]
        if draft.role == "tool" and isinstance(content, str):
            draft.parts.append(content)
        elif draft.role == "tool" and isinstance(content, dict | list) and not all(map(_is_part, parts)):
            draft.parts.append(json.dumps(content, ensure_ascii=False))
        else:
            for part in parts:
                if isinstance(part, dict):
                    self._add_part(draft, Keys(part, path))
                else:
                    draft.parts += self.slots.parts(as_text(part))

    def _add_part(self, draft: _Draft, keys: Keys) -> None:
        typed = keys.text("type")
        names = [plain_name(typed)] if typed else [name for name in keys.left if name in _PARTS]
        if not names or names[0] not in _PARTS:
            unknown = typed.lower() or next((key for key, _ in keys.left.values()), "an empty part")
            raise RecordError(f"unsupported content: {unknown[:40]}")
        for name in names:
            kind = "reasoning" if name == "text" and truth(keys.take("thought")) else _PARTS[name]
            if kind == "text":
                draft.parts += self.slots.parts(keys.text(name, "text", "value", "content"))
            elif kind == "reasoning":
                path, text = keys.entry(name, "text", "value", "content")
                if draft.role != "assistant":
                    self.left.append(Leftover(path, text, "turn"))
                elif text is not None and self._ignored.isdisjoint({name, "reasoning"}):
                    draft.reasoning.append(as_text(text))
                elif text is not None:
                    self.left.append(
                        Leftover(f"{path}.{min(self._ignored & {name, 'reasoning'})}", text, "turn")
                    )
            elif kind in MODALITIES:
                draft.parts.append(self._add_medium(kind, name, keys))
            elif kind == "call":
                path, inner = keys.entry(name, "value", "content")
                if inner is None:
                    draft.calls.append(read_call(keys, self.left))
                    return
                draft.calls += read_calls(inner, path, self.left)
            elif kind == "result":
                self._add_result(draft, keys, name)
        self.left += keys.leftovers(draft.context)

    def _add_medium(self, kind: str, name: str, outer: Keys) -> Media:
        """By its path, URL or bytes, which may lie inside Anthropic's `source` or Gemini's `inlineData`."""
        path, value = outer.entry(name, kind, f"{kind}url", *_MEDIA_KEYS)
        if isinstance(value, dict) and (keys := Keys(value, path)).left.keys() & {"data", "fileuri"}:
            media_type = keys.text("mediatype", "mimetype")
            if (kind := media_type.partition("/")[0] or kind) not in MODALITIES:
                raise RecordError(f"unsupported content: {media_type[:40]}")
            keys.take("type")
            keys.take("format")
            if kind != "image" and "data" in keys.left and not is_embedded(str(keys.left["data"][1])):
                raise RecordError(f"unsupported content: {kind} in bare base64 of an unknown format")
            value = keys.take("data", "fileuri")
            self.left += keys.leftovers("turn")
        if kind == "image" or not value:
            return self.slots.add_typed(kind, value or None)
        # NeMo's names, and those of Qwen's own helpers.
        start, seconds = as_seconds(outer.take("offset", f"{kind}start")), outer.take("duration")
        if (end := outer.take(f"{kind}end")) is not None and not (
            seconds := (as_seconds(end) or 0) - (start or 0)
        ):
            raise RecordError("malformed range: it ends where it starts")
        return self.slots.add_typed(kind, GivenClip.of(kind, value, start, seconds))

    def _add_result(self, draft: _Draft, outer: Keys, name: str) -> None:
        """Anthropic and Gemini put a tool's result into a user's message. It becomes a turn of its own."""
        path, inner = outer.entry(name)
        keys = Keys(inner, path) if isinstance(inner, dict) else outer
        if any(part != "" for part in draft.parts) or draft.calls:
            draft.earlier.append(draft.finish())
        result = _Draft("tool")
        path, content = keys.entry("content", "response", "output", "value")
        self._add_content(result, (inner or "") if content is None and keys is outer else content or "", path)
        call_id, tool = keys.text(*CALL_IDS, "id"), keys.text("name")
        draft.earlier += [*result.earlier, replace(result.finish(), call_id=call_id, name=tool)]
        if keys is not outer:
            self.left += keys.leftovers("turn")


def is_item(message: Any) -> bool:
    """Whether it is one of the Responses API's items that have no role."""
    kinds = ("function_call", "function_call_output", "reasoning")
    return isinstance(message, dict) and message.get("type") in kinds and message.get("role") is None


def _from_item(item: dict[str, Any]) -> dict[str, Any]:
    """As a message. Reasoning that is only encrypted is of no use."""
    rest = {
        key: value for key, value in item.items() if key not in ("type", "id", "status", "encrypted_content")
    }
    if item["type"] == "function_call":
        return {"role": "function_call", "content": rest}
    if item["type"] == "function_call_output":
        return {"role": "tool", "content": rest.pop("output", None), **rest}
    written, summary = rest.pop("content", None), rest.pop("summary", None)
    parts = written or summary or []
    texts = [
        part.get("text") if isinstance(part, dict) else part
        for part in (parts if isinstance(parts, list) else [parts])
    ]
    return {**rest, "role": "assistant", "reasoning": "\n\n".join(map(as_text, filter(None, texts)))}


_MEDIA_KEYS = ("url", "path", "value", "source", "base64", "content")


def _is_part(value: Any) -> bool:
    """Whether something in a tool's result is a typed part, rather than the tool's own data."""
    if not isinstance(value, dict):
        return isinstance(value, str)
    present = [key for key in value if value[key] is not None]
    name = value.get("type") or (present[0] if len(present) == 1 else "")
    return plain_name(str(name)) in _PARTS


def _exchange(keys: Keys) -> Iterator[Keys]:
    """A message for each speaker in it. Its other keys, such as a flag, belong to the last."""
    speakers = next(
        (names for names in _EXCHANGES if len(names.keys() & keys.left.keys() - {"system"}) > 1), ROLES
    )
    spoken = [(role, keys.left.pop(name)) for name, role in speakers.items() if name in keys.left]
    spoken = [(role, entry) for role, entry in spoken if role != "system" or entry[1] != ""]
    for number, (role, entry) in enumerate(spoken, 1):
        message = Keys({"role": role}, keys.name)
        message.left = (keys.left if number == len(spoken) else {}) | message.left | {"content": entry}
        if number == len(spoken) and "content" in keys.left:
            message.left["content "] = keys.left["content"]
        yield message
    if not spoken:
        yield keys


def _flag(keys: Keys, role: str) -> bool | None:
    """What the turn's flags say, unless its role says the same. Any other weight stays, to stop the run."""
    names = [name for name in keys.left if name in FLAGS and truth(keys.left[name][1]) is not None]
    if not names:
        return None
    supervised = all([truth(keys.take(name)) == FLAGS[name] for name in names])  # noqa: C419
    return None if supervised and role == "assistant" else supervised


def as_text(value: Any) -> str:
    if not isinstance(value, str | int | float):
        raise RecordError("malformed conversation: a text is not a string")
    return str(value)


CALL_IDS = ("toolcallid", "tooluseid", "callid")


def read_calls(given: Any, name: str, left: list[Leftover]) -> list[ToolCall]:
    """One call or a list of them, perhaps as JSON text. Their other keys are added to `left`."""
    given = parsed(given, python=True)
    calls = map(parsed, given if isinstance(given, list) else [given])
    return [read_call(Keys(call if isinstance(call, dict) else {}, name), left) for call in calls]


def read_call(outer: Keys, left: list[Leftover]) -> ToolCall:
    outer.take("type")
    call_id = outer.text("id", *CALL_IDS)
    path, function = outer.entry("function")
    keys = Keys(function, path) if isinstance(function := parsed(function), dict) else outer
    name, arguments = keys.take("name"), keys.take("arguments", "args", "parameters", "input")
    if keys is outer and name is None:  # {"function": NAME, "arguments": ...}
        name = function
    elif keys is outer and function is not None:
        left.append(Leftover(path, function, "answer"))
    if not isinstance(name, str):
        raise RecordError("malformed conversation: a tool call is not an object with a name")
    rest = outer.leftovers("answer") + (keys.leftovers("answer") if keys is not outer else [])
    if arguments is None and (objects := [key for key, value, _ in rest if isinstance(parsed(value), dict)]):
        raise RecordError(f"malformed conversation: a tool call has no arguments, but {objects[0][:80]}")
    left += rest
    return ToolCall(name, {} if arguments is None else parsed(arguments), call_id)


def definitions(given: Any) -> list[Any]:
    """Each tool's definition, with its schema under `parameters`."""
    given = parsed(given, python=True)
    tools = []
    for tool in map(parsed, given if isinstance(given, list) else [given]):
        if not isinstance(tool, dict):
            if tool not in EMPTY:
                tools.append(tool)
        elif key := next((key for key in tool if plain_name(str(key)) == "functiondeclarations"), None):
            tools += definitions(tool[key]) + definitions({name: tool[name] for name in tool if name != key})
        elif "input_schema" in tool and "parameters" not in tool:
            tools.append({"parameters" if key == "input_schema" else key: tool[key] for key in tool})
        elif tool.get("type") == "function" and "name" in tool:  # the Responses API's, without the wrapping
            tools.append({key: value for key, value in tool.items() if key != "type"})
        elif tool:
            tools.append(tool)
    return tools
