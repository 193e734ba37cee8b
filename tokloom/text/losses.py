"""Looks for each string of a conversation in its rendering, since templates drop things without a word."""

import json
import re
from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any

from tokloom.store.record import Media, Turn, text_of
from tokloom.text.findings import Dropped, Finding
from tokloom.text.rendering import Rendered, Tools, to_json

_KINDS = {"system": Dropped.SYSTEM_PROMPT, "user": Dropped.USER_TEXT, "tool": Dropped.TOOL_RESULT}
_NO_LETTER = re.compile(r"\W+")
# Templates take these out of a text on purpose.
_SWITCHES = re.compile(r"</?think>|/(?:no_?think|think|system_override)\b")


def dropped(
    turns: list[Turn], tools: Tools, rendered: Rendered, supervised: Collection[int]
) -> Iterator[Finding]:
    """A turn is looked for in its own stretch of the text, if it has one."""
    whole, spans = rendered
    last_answer = None
    for at, turn in enumerate(turns):
        text = whole[slice(*spans[at])] if at in spans else whole
        is_plain = len(turn.parts) == 1 and not (turn.calls or turn.reasoning)
        if is_plain and text_of(turn.parts).strip() in text:
            continue
        if last_answer is None:
            last_answer = max((at for at, turn in enumerate(turns) if turn.role == "assistant"), default=-1)
        for kind, string in _missing(turn, text, at == last_answer):
            yield Finding(kind, string, at in supervised)
    for tool in tools or ():
        if missing := [string for string in _described(tool) if not _is_in(string, rendered.text)]:
            yield Finding(Dropped.TOOL_DEFINITION, missing[0])


def _missing(turn: Turn, text: str, is_last: bool) -> Iterator[tuple[Dropped, str]]:
    thought = Dropped.LAST_REASONING if is_last else Dropped.EARLIER_REASONING
    if turn.reasoning and not _is_quoted(turn.reasoning.strip(), text):
        yield thought, turn.reasoning
    for part in turn.parts:
        if isinstance(part, Media) or part in text:
            continue
        if turn.role == "assistant" and "</think>" in part:
            reasoning, _, part = part.rpartition("</think>")
            reasoning = reasoning.replace("<think>", "", 1).strip()
            if not _is_quoted(reasoning, text):
                yield thought, reasoning
        if not _is_in(part, text):
            yield _KINDS.get(turn.role, Dropped.TEXT_BESIDE_CALL if turn.calls else Dropped.ANSWER), part
    counts = Counter[str]()
    for call in turn.calls:
        counts[call.name] += 1
        values = (_is_in(str(value), text) for value in _leaves(call.arguments))
        if text.count(call.name) < counts[call.name] or not all(values):
            yield Dropped.TOOL_CALL, to_json({"name": call.name, "arguments": call.arguments})


def _is_quoted(string: str, text: str) -> bool:
    """As it is, or as JSON or Python spell it."""
    return string in text or any(spell(string)[1:-1] in text for spell in (to_json, json.dumps, repr))


def _is_in(string: str, text: str) -> bool:
    """Its letters and digits at the least, since a template may change white space and letter case."""
    if _is_quoted(string.strip(), text):
        return True
    string = _SWITCHES.sub("", string).strip()
    letters = _NO_LETTER.sub("", string).casefold()
    return letters in _NO_LETTER.sub("", _SWITCHES.sub("", text)).casefold() if letters else string in text


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _leaves(item)
    elif value is not None:
        yield value


def _described(value: Any) -> Iterator[str]:
    """The names and descriptions in a tool's definition."""
    if isinstance(value, str):
        yield value
    for key, item in value.items() if isinstance(value, dict) else ():
        if isinstance(item, dict) or key in ("name", "description"):
            yield from _described(item)
