"""Rewrites what a template has no place for as text that it has a place for, and notes each such change."""

import hashlib
from collections.abc import Iterator

from msgspec.structs import replace

from tokloom.store.record import Parts, RecordSequence, ToolCall, Turn, text_of
from tokloom.text.findings import Changed, Finding
from tokloom.text.rendering import Tools, to_json
from tokloom.text.template import Template


def adapt(
    template: Template, conversation: RecordSequence, findings: list[Finding]
) -> tuple[list[Turn], Tools]:
    """The turns and the tool definitions to render. Each change is added to `findings`."""
    turns, tools = list(conversation.turns), list(conversation.tools)
    if tools and not template.definitions:
        text = "\n".join(["<tools>", *map(to_json, tools), "</tools>"])
        findings.append(Finding(Changed.DEFINITIONS_AS_TEXT, to_json(tools[0])))
        turns, tools = _with_definitions(template, turns, text), []
    if template.ids != "optional" or template.needs_names:
        turns = list(_linked(template, turns, findings))
    turns = [_answer(template, turn, findings) if turn.calls or turn.reasoning else turn for turn in turns]
    # Templates take a definition in OpenAI's wrapping.
    wrapped = [
        {"type": "function", "function": tool} if isinstance(tool, dict) and "function" not in tool else tool
        for tool in tools
    ]
    return _with_known_roles(template, turns, findings), wrapped or None


def _with_definitions(template: Template, turns: list[Turn], text: str) -> list[Turn]:
    """After the system prompt or, if the template would lose them there, before the first question."""
    first = next((at for at, turn in enumerate(turns) if turn.role == "user"), None)
    if not template.keeps_system and first is not None:
        asked = replace(turns[first], parts=_joined((text,), "\n\n", turns[first].parts))
        return [*turns[:first], asked, *turns[first + 1 :]]
    system, *rest = turns if turns[0].role == "system" else [Turn("system", ()), *turns]
    return [replace(system, parts=_joined(system.parts, "\n\n", (text,))), *rest]


def _answer(template: Template, turn: Turn, findings: list[Finding]) -> Turn:
    if turn.reasoning and template.reasoning is None:
        findings.append(Finding(Changed.REASONING_AS_TEXT, turn.reasoning))
        thought = f"<think>\n{turn.reasoning.strip()}\n</think>"
        turn = replace(turn, parts=_joined((thought,), "\n\n", turn.parts), reasoning="")
    if turn.calls and not template.calls:
        calls = [to_json({"name": call.name, "arguments": call.arguments}) for call in turn.calls]
        findings += [Finding(Changed.CALL_AS_TEXT, call) for call in calls]
        text = "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in calls)
        turn = replace(turn, parts=_joined(turn.parts, "\n", (text,)), calls=())
    return turn


def _with_known_roles(template: Template, turns: list[Turn], findings: list[Finding]) -> list[Turn]:
    """A system turn or a tool's result becomes the user's, and joins its neighbours if it has to."""
    made: list[Turn] = []
    last_role = ""
    for turn in turns:
        role, is_moved = turn.role, turn.role in ("system", "tool") and turn.role not in template.forms
        if is_moved:
            kind = Changed.SYSTEM_AS_USER if role == "system" else Changed.RESULT_AS_TEXT
            findings.append(Finding(kind, text_of(turn.parts)))
            parts = turn.parts
            if role == "tool":
                parts = _joined(_joined(("<tool_response>\n",), "", parts), "", ("\n</tool_response>",))
            turn = Turn("user", parts, supervised=turn.supervised)
        follows_user = bool(made) and made[-1].role == turn.role == "user"
        must_join = last_role == "system" or (not template.repeats and {role, last_role} != {"user"})
        if follows_user and must_join:
            gap = "\n" if role == last_role == "tool" else "\n\n"
            made[-1] = replace(turn, parts=_joined(made[-1].parts, gap, turn.parts))
        else:
            made.append(turn)
        last_role = role
    return made


def _linked(template: Template, turns: list[Turn], findings: list[Finding]) -> Iterator[Turn]:
    """With the ids and names that the template needs. A result without an id answers the oldest open call."""
    waiting: list[tuple[str, ToolCall]] = []  # each after its id in the source
    for at, turn in enumerate(turns):
        if turn.calls:
            ids = [_valid_id(template, call.id, f"{at}.{number}") for number, call in enumerate(turn.calls)]
            waiting = [(call.id, replace(call, id=new)) for call, new in zip(turn.calls, ids, strict=True)]
            findings += [Finding(Changed.NEW_CALL_ID, call.id) for old, call in waiting if old != call.id]
            turn = replace(turn, calls=tuple(call for _, call in waiting))
        elif turn.role == "tool":
            answered = (pair for pair in waiting if turn.call_id == pair[0] or not (turn.call_id and pair[0]))
            call = ToolCall("", None, _valid_id(template, turn.call_id, str(at)))
            if pair := next(answered, None):
                call = waiting.pop(waiting.index(pair))[1]
            name = turn.name or (call.name if template.needs_names else "")
            turn = replace(turn, call_id=call.id, name=name)
        yield turn


def _valid_id(template: Template, given: str, position: str) -> str:
    is_valid = {"optional": True, "needed": bool(given), "nine characters": len(given) == 9}[template.ids]
    return given if is_valid else hashlib.sha256((given or position).encode()).hexdigest()[:9]


def _joined(first: Parts, gap: str, second: Parts) -> Parts:
    """Texts that meet become one part, since some templates trim each part."""
    if first and second and isinstance(first[-1], str) and isinstance(second[0], str):
        return (*first[:-1], first[-1] + gap + second[0], *second[1:])
    return *first, *second
