"""The one rule: an answer follows the text that the model has before it when it generates that answer.

That text, the answer's *context*, is the earlier turns rendered with the generation prompt. The answer is
what the template writes for it while it is the last turn, up to its stop token. Answers share an example for
as long as each context starts with the answer before it. This costs two renderings for each answer, which
`shapes.py` spares most conversations.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple

from msgspec.structs import replace

from tokloom.chat.edges import Edges, shared_start, turn_span
from tokloom.chat.findings import Changed, Finding, dropped, dropped_from_answer, dropped_tools
from tokloom.chat.rendering import Message, Rendered, Span, Tools
from tokloom.chat.template import ANSWER, ASK, Template, joined
from tokloom.core.errors import RecordError
from tokloom.store.record import Turn, text_of, with_reasoning_apart

MAX_CHARACTERS = 2**26  # in all the examples of one conversation
ENDING = 24  # characters of a context that settle its last token
_EMPTY_THOUGHT = re.compile(r"\A<think>\s*</think>\n*")
_OPENING = re.compile(r"\A\s*<think>\s*")
_PREFILL_END, _THINK_END = "PREFILL_END ", "\ufdd0think\ufdd1"


class Answer(NamedTuple):
    turn: int
    start: int
    stop: int
    ending: str  # of its context


class Text(NamedTuple):
    """One example of a conversation."""

    rendered: Rendered
    turns: int  # it holds so many of the first
    answers: list[Answer]


def closes_reasoning(context: str) -> bool:
    """As a generation prompt does under `enable_thinking=false`."""
    return context[-ENDING:].rstrip().endswith("</think>")


@dataclass(slots=True)
class Conversation:
    """Turns as their template takes them."""

    template: Template
    edges: Edges
    replacements: Mapping[str, str]
    turns: list[Turn]
    tools: Tools
    variables: Mapping[str, Any] | None
    _messages: list[Message] = field(default_factory=list, init=False)

    def render(self, count: int, prompt: bool = False, fast: bool = False) -> Rendered:
        """The first so many turns, perhaps with the generation prompt. A prefill at their end stays open."""
        if fast:
            marked = self.template.marked_messages(self.turns[:count])
            if rendered := self.template.renderer.render_fast(
                marked, prompt, self.replacements, self.variables
            ):
                return rendered
        if count and self.turns[count - 1].prefill:
            return self._prefilled(self.turns[:count])
        messages = self._messages = self._messages or self.template.messages(self.turns)
        if count < len(self.turns):
            messages = messages[: count - sum([turn.prefill for turn in self.turns[:count]])]
        return self.template.renderer.render(messages, self.tools, prompt, self.replacements, self.variables)

    def _render(self, turns: list[Turn], prompt: bool = False) -> Rendered:
        messages = self.template.messages(turns)
        return self.template.renderer.render(messages, self.tools, prompt, self.replacements, self.variables)

    def _prefilled(self, turns: list[Turn]) -> Rendered:
        """As with transformers' `continue_final_message`, a template that trims an answer trims this too."""
        last = replace(turns[-1], parts=joined(turns[-1].parts, "", (_PREFILL_END,)))
        text, spans = self._render([*turns[:-1], last])
        before, found, after = text.rpartition(_PREFILL_END.strip())
        if not found:
            raise RecordError("the chat template refused it: it does not write the prefill")
        return Rendered(before if after.startswith(" ") else before.rstrip(), spans)

    def whole(self, prompt: bool, findings: list[Finding]) -> Text:
        """The official rendering, with no answer marked."""
        rendered, count = self.render(len(self.turns), prompt), len(self.turns)
        findings += dropped(self.turns, range(count), rendered)
        findings += dropped_tools(self.tools, rendered.text)
        return Text(rendered, count, [])

    def examples(self, supervised: list[int], findings: list[Finding]) -> list[Text]:
        """As few as hold each of these answers once. The last is the official rendering, if that will do."""
        texts: list[Text] = []
        size = 0
        changes: list[list[Finding]] = []  # to the last answer of each text
        for at in supervised:
            context = self._context(at)
            changed: list[Finding] = []
            answer, rest = self._generated(at, context.text, changed)
            findings += dropped(self.turns, range(texts[-1].turns if texts else 0, at), context)
            findings += dropped_from_answer(self.turns, at, answer)
            findings += () if texts else dropped_tools(self.tools, context.text)
            earlier = _carried(texts[-1], context.text) if texts else []
            if earlier:
                size -= len(texts.pop().rendered.text)
                changes.pop()
            changes.append(changed)
            start = len(context.text)
            answers = [*earlier, Answer(at, start, start + len(answer), context.text[-ENDING:])]
            texts.append(Text(Rendered(context.text + answer + rest, context.spans), at + 1, answers))
            size += len(texts[-1].rendered.text)
            if size > MAX_CHARACTERS and len(texts) > 1:
                raise RecordError(f"record too large: its examples have over {MAX_CHARACTERS:,} characters")
        if texts[-1].turns < len(self.turns):
            whole = self.render(len(self.turns))
            if answers := _carried(texts[-1], whole.text):
                findings += dropped(self.turns, range(texts[-1].turns, len(self.turns)), whole)
                texts[-1], changes[-1] = Text(whole, len(self.turns), answers), []
        findings += chain.from_iterable(changes)
        return texts

    def _context(self, at: int) -> Rendered:
        try:
            return self.render(at, True)
        except RecordError:
            if at:
                raise
        # Many templates fail without a message, so there is no generation prompt to go by.
        text = self._render([ANSWER]).text
        return Rendered(text[: text.lower().rfind("a-probe")].rstrip(" "), {})

    def _generated(self, at: int, context: str, findings: list[Finding]) -> tuple[str, str]:
        """An answer with its reasoning and its stop token, and what the template writes after that."""
        turn, edges = self.turns[at], self.edges
        is_prefilled = at > 0 and self.turns[at - 1].prefill
        if closes_reasoning(context) and not is_prefilled and with_reasoning_apart(turn).reasoning:
            # The answer has no place for it. The caller finds that it was dropped.
            turn = replace(with_reasoning_apart(turn), reasoning="")
            own = self._render([*self.turns[:at], turn]).text
        else:
            own = self.render(at + 1).text
        if self.template.strips_reasoning and "</think>" in text_of(turn.parts) and not is_prefilled:
            # The template would remove all that stands before the tag.
            parts = [
                part.replace("</think>", _THINK_END) if isinstance(part, str) else part for part in turn.parts
            ]
            text = self._alone(replace(turn, parts=tuple(parts))).replace(_THINK_END, "</think>")
        elif own.startswith(context):
            text = own[len(context) :]
        else:
            text = text_of(turn.parts) if is_prefilled else self._alone(turn)
        if not is_prefilled and (self.template.reasoning is None or not own.startswith(context)):
            text = self._with_reasoning(turn, context, text)
        if turn.calls and edges.calls_end:
            text = text.replace(edges.calls_end, "") + edges.calls_end
        if context + text != own:
            findings.append(Finding(Changed.AS_GENERATED, text))
        if end := edges.stop_in(text, 0, len(text)):
            return text[:end], text[end:]
        stop = edges.call_stop if turn.calls else edges.stop
        findings.append(Finding(Changed.STOP_APPENDED, stop) if stop else Finding(Changed.NO_STOP, text))
        return text + stop, ""

    def _alone(self, turn: Turn) -> str:
        """An answer as it is written after one question, without its header."""
        text, asked = self._render([ASK, turn]).text, self._render([ASK], True).text
        if text.startswith(asked):
            return text[len(asked) :]
        usual = self._render([ASK, ANSWER]).text
        header = usual[: usual.lower().rfind("a-probe")].rstrip(" ")
        return text[len(header) if text.startswith(header) else shared_start(asked, text) :]

    def _with_reasoning(self, turn: Turn, context: str, text: str) -> str:
        """With the reasoning that the template leaves out, and the end of a block that the context opens."""
        is_open = context[-ENDING:].rstrip().endswith("<think>")
        if turn.reasoning and self.template.reasoning is None:
            opening = "" if is_open else "<think>\n"
            return f"{opening}{turn.reasoning.strip()}\n</think>\n\n{text}"
        if not is_open:
            return text
        return _OPENING.sub("", text) if "</think>" in text else f"</think>\n\n{text}"

    def span(self, rendered: Rendered, at: int) -> Span:
        """All that the template wrote for a turn."""
        return turn_span(rendered, at, self.render, self.edges.token)

    def body(self, rendered: Rendered, at: int) -> Span:
        """A turn that is no supervised answer, from the end of its header through its stop token."""
        text, turn, edges = rendered.text, self.turns[at], self.edges
        start, end = self.span(rendered, at)
        stop = edges.stop_in(text, start, end)
        if stop is None and not edges.has_stop and (following := edges.token.match(text, end)):
            stop = following.end()
        if turn.role == "assistant":
            start += shared_start(edges.header, text[start:end])
        else:
            first = next((part for part in turn.parts if part and isinstance(part, str)), "").strip()
            start += max(text[start:end].rfind(first) if first else 0, 0)
        return start, stop or max(start, start + len(text[start:end].rstrip()))


def _carried(example: Text, text: str) -> list[Answer]:
    """An example's answers as they lie in a later text; none if that does not start with them.

    Qwen3 writes an empty <think> block only into the last answer, which is just as whole without it.
    """
    own, last = example.rendered.text, example.answers[-1]
    if text.startswith(own[: last.start]):
        written = own[last.start : last.stop]
        for answer in (written, _EMPTY_THOUGHT.sub("", written)):
            if text.startswith(answer, last.start):
                return [*example.answers[:-1], last._replace(stop=last.start + len(answer))]
    return []
