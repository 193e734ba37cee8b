"""Converts what a chat template has no place for, so that a conversation keeps its meaning in it."""

import hashlib
from collections.abc import Iterator

from msgspec.structs import replace

from tokloom.chat.findings import Changed, Finding
from tokloom.chat.rendering import Tools, to_json
from tokloom.chat.template import Template, joined
from tokloom.store.record import RecordSequence, ToolCall, Turn, text_of


def adapt(
    template: Template, conversation: RecordSequence, findings: list[Finding]
) -> tuple[list[Turn], Tools]:
    """The turns and the tool definitions to render. Each change is added to `findings`."""
    turns, tools = list(conversation.turns), list(conversation.tools)
    if tools and not template.definitions:
        findings.append(Finding(Changed.DEFINITIONS_AS_TEXT, to_json(tools[0])))
        system, *rest = turns if turns[0].role == "system" else [Turn("system", ()), *turns]
        text = "\n".join(["<tools>", *map(to_json, tools), "</tools>"])
        turns, tools = [replace(system, parts=joined(system.parts, "\n\n", (text,))), *rest], []
    if [turn for turn in turns if turn.calls or turn.reasoning or turn.role == "tool"]:
        if not (template.prints_ids and template.parallel_calls):
            turns = [turn for step in _steps(turns) for turn in _in_order(template, step, findings)]
        if template.ids != "optional" or template.needs_names:
            turns = list(_linked(template, turns, findings))
        turns = [
            _answer(template, turn, findings) if turn.calls or turn.reasoning else turn for turn in turns
        ]
    # Templates take a definition in OpenAI's wrapping.
    wrapped = [
        {"type": "function", "function": tool} if isinstance(tool, dict) and "function" not in tool else tool
        for tool in tools
    ]
    return _with_known_roles(template, turns, findings), wrapped or None


def _steps(turns: list[Turn]) -> Iterator[list[Turn]]:
    """Turns that call tools together with the results after them, and each other turn alone."""
    step: list[Turn] = []
    for turn in turns:
        goes_on = bool(step and step[0].calls) and (
            turn.role == "tool" or bool(turn.calls and step[-1].calls)
        )
        if step and not goes_on:
            yield step
            step = []
        step.append(turn)
    yield step


def _in_order(template: Template, step: list[Turn], findings: list[Finding]) -> list[Turn]:
    """With the results in the order of their calls or, if a turn holds only one call, each after its own."""
    calls = [call for turn in step for call in turn.calls]
    if len(calls) < 2:
        return step
    calling = [turn for turn in step if turn.calls]
    results = _results_by_call(calls, step[len(calling) :])
    if template.parallel_calls:
        ordered = [results[number] for number in sorted(results)]
        if ordered != step[len(calling) :]:
            findings.append(Finding(Changed.RESULTS_ORDERED, text_of(ordered[0].parts)))
        return calling + ordered
    findings.append(Finding(Changed.CALLS_APART, calls[1].name))
    single = []
    for turn in calling:
        single.append(replace(turn, calls=turn.calls[:1]))
        single += [replace(turn, parts=(), reasoning="", calls=(call,)) for call in turn.calls[1:]]
    made = []
    for number, turn in enumerate(single):
        made += [turn, results.pop(number)] if number in results else [turn]
    return made + [results[number] for number in sorted(results)]


def _results_by_call(calls: list[ToolCall], results: list[Turn]) -> dict[int, Turn]:
    """By id, else by the tool's name, else in turn. Those left over get numbers beyond the calls'."""
    matched: dict[int, Turn] = {}
    for keys, key_of in (
        ([call.id for call in calls], lambda result: result.call_id),
        ([call.name for call in calls], lambda result: result.name),
    ):
        waiting: dict[str, list[int]] = {}
        for number in reversed(range(len(calls))):
            if keys[number] and number not in matched:
                waiting.setdefault(keys[number], []).append(number)
        unmatched = []
        for result in results:
            if numbers := waiting.get(key_of(result)):  # type: ignore[no-untyped-call]
                matched[numbers.pop()] = result
            else:
                unmatched.append(result)
        results = unmatched
    free = (number for number in range(len(calls) + len(results)) if number not in matched)
    return matched | dict(zip(free, results, strict=False))


def _answer(template: Template, turn: Turn, findings: list[Finding]) -> Turn:
    """Reasoning that the template cannot write stays in the turn, for `contexts.py` to put in its answer."""
    text = text_of(turn.parts)
    takes_text = template.text_beside_calls or not turn.calls
    if not takes_text and not text.strip():
        turn = replace(turn, parts=())
    if turn.reasoning and template.reasoning is None and not template.strips_reasoning:
        findings.append(Finding(Changed.REASONING_AS_TEXT, turn.reasoning))
        if takes_text:
            thought = f"<think>\n{turn.reasoning.strip()}\n</think>"
            turn = replace(turn, parts=joined((thought,), "\n\n", turn.parts), reasoning="")
    if turn.calls and turn.reasoning and text and not template.reasoning_beside_text:
        findings.append(Finding(Changed.TEXT_AS_REASONING, text))
        turn = replace(
            turn, parts=(), reasoning=f"{turn.reasoning}\n\n{text}" if text.strip() else turn.reasoning
        )
    if turn.calls and not template.calls:
        calls = [to_json({"name": call.name, "arguments": call.arguments}) for call in turn.calls]
        findings += [Finding(Changed.CALL_AS_TEXT, call) for call in calls]
        written = "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in calls)
        turn = replace(turn, parts=joined(turn.parts, "\n", (written,)), calls=())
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
                parts = joined(joined(("<tool_response>\n",), "", parts), "", ("\n</tool_response>",))
            turn = Turn("user", parts, supervised=turn.supervised)
        follows_user = bool(made) and made[-1].role == turn.role == "user"
        must_join = last_role == "system" or (not template.repeats and {role, last_role} != {"user"})
        if follows_user and must_join:
            gap = "\n" if role == last_role == "tool" else "\n\n"
            made[-1] = replace(turn, parts=joined(made[-1].parts, gap, turn.parts))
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
