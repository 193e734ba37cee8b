"""A sequence's tokens, and where they differ from it: what the template dropped, and what tokloom wrote."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from enum import StrEnum
from typing import Any, NamedTuple

from msgspec import Struct

from tokloom.chat.rendering import Rendered, Tools, to_json
from tokloom.core.errors import RecordError, plural
from tokloom.store.arrays import Array
from tokloom.store.record import Media, Turn

EXAMPLE = 60  # characters
NO_ANSWER = "nothing to learn: no answer"  # the reason for a conversation that is only a prompt


class Dropped(StrEnum):
    """A string that did not reach the rendering."""

    EARLIER_REASONING = "earlier reasoning"
    LAST_REASONING = "the last answer's reasoning"
    SYSTEM_PROMPT = "a system prompt"
    TOOL_DEFINITION = "a tool definition"
    TOOL_CALL = "a tool call"
    TEXT_BESIDE_CALL = "text beside a tool call"
    TOOL_RESULT = "a tool result"
    USER_TEXT = "a user's text"
    ANSWER = "an answer"


class Changed(StrEnum):
    """Something that the template has no place for, or does not write."""

    DEFINITIONS_AS_TEXT = "tool definitions written into the prompt, between <tools> tags"
    CALL_AS_TEXT = "tool call written into the answer, between <tool_call> tags"
    RESULT_AS_TEXT = "tool result written as a user's turn, between <tool_response> tags"
    REASONING_AS_TEXT = "reasoning written into the answer, between <think> tags"
    SYSTEM_AS_USER = "system prompt written into a user's turn"
    NEW_CALL_ID = "tool call given an id that the template accepts"
    CALLS_APART = "parallel tool calls written as a turn each, with its result"
    RESULTS_ORDERED = "tool results put in the order of their calls"
    TEXT_AS_REASONING = "text beside a tool call written after its reasoning"
    AS_GENERATED = "answer written as the model generates it, and not as the template records it"
    STOP_APPENDED = "stop token appended to an answer"
    NO_STOP = "answer left without a stop token, since the tokenizer has none"
    UNREAD_KWARG = "chat_template_kwargs that the template does not read"
    NO_TEMPLATE = "prompt taken as it is, since the model has no chat template"
    SPECIAL_AS_TEXT = "special token's string kept as text (source.formatted would match it)"


class Finding(NamedTuple):
    kind: Dropped | Changed
    example: str
    supervised: bool = False  # it was dropped from a supervised answer


class Tally(Struct):
    """The findings of one kind."""

    kind: str  # a name from Dropped or Changed, in lower case
    count: int
    supervised: int
    example: str  # the first, or else the first in a supervised answer
    record: int  # that has the example
    first: str = ""  # its origin

    @property
    def is_dropped(self) -> bool:
        return self.kind.upper() in Dropped.__members__

    @property
    def is_loss(self) -> bool:
        """A model never sees the reasoning of earlier turns, so that is lost only if it is supervised."""
        is_reasoning = self.wording in (Dropped.EARLIER_REASONING, Dropped.LAST_REASONING)
        return self.is_dropped and (self.supervised > 0 or not is_reasoning)

    @property
    def wording(self) -> str:
        return (Dropped if self.is_dropped else Changed)[self.kind.upper()].value

    @property
    def finding(self) -> str:
        counted = plural(self.count, "time")
        counted += f", {self.supervised:,} in supervised answers" if self.supervised else ""
        what = f"the chat template dropped {self.wording}" if self.is_dropped else self.wording
        return f'{self.first}: {what} ({counted}, like "{self.example}")'

    @property
    def line(self) -> str:
        return f"{self.finding}; {self.advice}" if self.is_dropped else self.finding

    @property
    def advice(self) -> str:
        return "set {} to {}".format(*self.fix)

    @property
    def fix(self) -> tuple[str, str]:
        """The key to change, and what to."""
        if self.wording in (Dropped.EARLIER_REASONING, Dropped.LAST_REASONING):
            thinking = "what lets the model think, such as [enable_thinking=true]"
            return "tokenise.template_kwargs", f"{thinking}, or source.ignore to [reasoning]"
        return "tokenise.chat_template", "a copy of the template that writes this"


def tally_of(finding: Finding, record: int) -> Tally:
    words = " ".join(finding.example[: 10 * EXAMPLE].split())
    example = words[:EXAMPLE] + ("..." if len(words) > EXAMPLE else "")
    return Tally(finding.kind.name.lower(), 1, int(finding.supervised), example, record)


def summed(tallies: Iterable[Tally]) -> list[Tally]:
    """One for each kind, from those of records or shards in their order."""
    totals: dict[str, Tally] = {}
    for tally in tallies:
        if (total := totals.setdefault(tally.kind, tally)) is not tally:
            if tally.supervised and not total.supervised:
                total.example, total.record = tally.example, tally.record
            total.count += tally.count
            total.supervised += tally.supervised
    return list(totals.values())


class SequenceIds(NamedTuple):
    """The tokens of one sequence."""

    ids: Array  # (n,), without the media
    mask: Array  # bool (n,): true for supervised tokens
    slots: Array  # int64 (media,): the index in `ids` before which each medium goes
    cut: int = 0  # tokens lost to the length limit
    findings: tuple[Finding, ...] = ()
    types: Array | None = None  # uint8 (n,): `token_type_ids`, for a model that takes them
    is_closed: bool = False  # a formatted text that ends with its own EOS
    # int64 (slots,): from each slot's number to its medium's, if the template has changed their order
    moves: Array | None = None


Outcome = list[SequenceIds] | RecordError  # a conversation's examples, or why it has none

_KINDS = {"system": Dropped.SYSTEM_PROMPT, "user": Dropped.USER_TEXT, "tool": Dropped.TOOL_RESULT}
_NO_LETTER = re.compile(r"\W+")
# Templates take these out of a text on purpose.
_SWITCHES = re.compile(r"</?think>|/(?:no_?think|think|system_override)\b")


def dropped(turns: list[Turn], wanted: range, rendered: Rendered) -> list[Finding]:
    """From some turns. Each is looked for in its own stretch of the text, if it has one."""
    whole, spans = rendered
    findings = []
    for at in wanted:
        turn = turns[at]
        start, stop = spans.get(at) or (0, len(whole))
        part = turn.parts[0] if len(turn.parts) == 1 and not (turn.calls or turn.reasoning) else None
        if type(part) is not str or whole.find(part, start, stop) < 0:
            findings += [Finding(*missing) for missing in _missing(turns, at, whole[start:stop])]
    return findings


def dropped_from_answer(turns: list[Turn], at: int, answer: str) -> list[Finding]:
    return [Finding(kind, string, True) for kind, string in _missing(turns, at, answer)]


def dropped_tools(tools: Tools, text: str) -> list[Finding]:
    findings = []
    for tool in tools or ():
        if missing := [string for string in _described(tool) if not _is_in(string, text)]:
            findings.append(Finding(Dropped.TOOL_DEFINITION, missing[0]))
    return findings


def _missing(turns: list[Turn], at: int, text: str) -> Iterator[tuple[Dropped, str]]:
    turn = turns[at]
    thought = Dropped.LAST_REASONING if at == len(turns) - 1 else Dropped.EARLIER_REASONING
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
