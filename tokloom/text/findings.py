"""A sequence's tokens, and where they differ from it: what the template dropped, and what tokloom wrote."""

from collections.abc import Iterable
from enum import StrEnum
from typing import NamedTuple

from msgspec import Struct

from tokloom.core.wording import plural
from tokloom.store.arrays import Array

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
    STOP_APPENDED = "stop token appended to the last answer"
    NO_STOP = "answer left without a stop token, since the template writes none"
    SPECIAL_AS_TEXT = "special token's string kept as text (tokenise.special_tokens would match it)"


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
        if self.wording == Dropped.EARLIER_REASONING:
            return "tokenise.train_on", "last, so that only the answer that keeps its reasoning is supervised"
        other_way = ", or give each call a turn of its own" if self.wording == Dropped.TOOL_CALL else ""
        return "tokenise.chat_template", f"a copy of the template that writes this{other_way}"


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

    ids: Array  # (n,), without the images
    mask: Array  # bool (n,): true for supervised tokens
    slots: Array  # int64 (images,): the index in `ids` before which each image goes
    cut: int = 0  # tokens lost to the length limit
    findings: tuple[Finding, ...] = ()
