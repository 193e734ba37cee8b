"""Finds the answers of most conversations in one rendering.

A conversation's *shape* is who speaks in each turn, and whether that has text, calls and reasoning. The rule
is worked out once for each shape, on probes. If it gives the official rendering, it also shows where each
answer lies in its turn. A conversation that then shows any sign of being written differently goes the long
way.
"""

import dataclasses
import itertools
from collections.abc import Hashable
from typing import NamedTuple

from msgspec.structs import replace

from tokloom.chat.contexts import ENDING, Answer, Conversation, Text, closes_reasoning
from tokloom.chat.findings import Changed, Finding, dropped, dropped_tools
from tokloom.chat.rendering import Rendered, to_json
from tokloom.chat.template import CALL, RESULT, TOOLS
from tokloom.core.errors import RecordError
from tokloom.store.record import AUDIO, IMAGE, VIDEO, Turn, text_of

REMEMBERED = 4096  # shapes
FAST_TURNS = 200  # minijinja would run out of fuel in a longer conversation
# A turn's text, where two template engines are most likely to differ.
AWKWARD = (
    "{}",
    "\x1c\x85\u3000 \n{} ß İ ǆ 👍🏽 <b>&'\"\\ \r\n\n\xa0\x1f",
    "<think>\nR\n</think>\n\n{} /no_think",
    "<tool_response>{}</tool_response>",
)

Shape = tuple[tuple[str, bool, int, bool], ...]  # each turn's role, lack of text, calls and lack of reasoning


class Place(NamedTuple):
    """Where an answer lies in the text of its turn."""

    header: str
    stop: str  # what the answer ends with
    shift: int  # from the end of its turn to its own end
    ending: str  # of its context
    is_closed: bool  # its context leaves no place for reasoning


class Places(NamedTuple):
    answers: dict[int, Place]  # by turn
    appended: str  # the stop token that the last answer lacks
    is_fast: bool  # minijinja has rendered its probes as Jinja does


class Shapes:
    def __init__(self) -> None:
        self._known: dict[Hashable, Places | None] = {}

    def example(
        self, talk: Conversation, supervised: list[int], findings: list[Finding], fast: bool
    ) -> Text | None:
        """As `Conversation.examples` gives it; None if that has to be asked."""
        turns = talk.turns
        shape = [
            (turn.role, not turn.parts, len(turn.calls), not turn.reasoning)
            for turn in turns
            if not turn.prefill
        ]
        if len(shape) < len(turns) or not (places := self._places(talk, tuple(shape))):
            return None
        fast = fast and places.is_fast and len(turns) <= FAST_TURNS
        rendered = talk.render(len(turns), False, fast)
        text, spans = rendered
        if dropped(turns, range(len(turns)), rendered) or (talk.tools and dropped_tools(talk.tools, text)):
            return None
        appended = places.appended if supervised[-1] == len(turns) - 1 else ""
        if appended:
            if talk.edges.stop_in(text, 0, len(text)):
                return None
            text += appended
        answers = []
        for at in supervised:
            header, stop, shift, ending, is_closed = places.answers[at]
            start, end = spans.get(at, (0, 0))
            if not (end and text.startswith(header, start) and text.endswith(stop, 0, end + shift)):
                return None
            start += len(header)
            if is_closed and "<think>" in text[start : start + ENDING]:
                return None
            if text[start] == "\n" and text_of(turns[at].parts).startswith("\n"):  # Qwen3 trims only the last
                return None
            answers.append(Answer(at, start, end + shift, ending))
        if not talk.template.renderer.has_fixed_prompt and not _follows_prompt(talk, text, answers[0], fast):
            return None
        if appended:
            findings.append(Finding(Changed.STOP_APPENDED, appended))
        return Text(Rendered(text, spans), len(turns), answers)

    def _places(self, talk: Conversation, shape: Shape) -> Places | None:
        key = talk.template.renderer, shape, talk.tools is None, talk.variables and to_json(talk.variables)
        if key not in self._known:
            if len(self._known) >= REMEMBERED:
                self._known.clear()
            short, stand_ins = _shortened(shape)
            if short == shape:
                places = _probed(talk, shape)
            elif places := self._places(talk, short):
                places = places._replace(answers={at: places.answers[like] for at, like in stand_ins.items()})
            self._known[key] = places
        return self._known[key]


def _follows_prompt(talk: Conversation, text: str, answer: Answer, fast: bool) -> bool:
    """A generation prompt can depend on the system prompt's words, as SmolLM3's does."""
    return answer.turn > 0 and talk.render(answer.turn, True, fast).text == text[: answer.start]


def _shortened(shape: Shape) -> tuple[Shape, dict[int, int]]:
    """With only the first and the last of equal steps, and for each answer the one that stands for it.

    A step is an answer with the turns before it.
    """
    ends = [at + 1 for at, (role, *_) in enumerate(shape) if role == "assistant"]
    steps = {end: shape[start:end] for start, end in zip([0, *ends], ends, strict=False)}
    lasts = {step: end for end, step in steps.items()}
    short: Shape = ()
    firsts, stand_ins = dict[Shape, int](), dict[int, int]()
    for end, step in steps.items():
        if step not in firsts or lasts[step] == end:
            short += step
            firsts.setdefault(step, len(short) - 1)
        stand_ins[end - 1] = len(short) - 1 if lasts[step] == end else firsts[step]
    return short + shape[ends[-1] :], stand_ins


def _probed(talk: Conversation, shape: Shape) -> Places | None:
    turns = []
    for at, (role, is_blank, calls, is_plain) in enumerate(shape):
        parts, reasoning = () if is_blank else (f"P{at}-probe",), "" if is_plain else f"T{at}-probe"
        tool = (RESULT.call_id, RESULT.name) if role == "tool" else ()
        turns.append(Turn(role, parts, CALL.calls * calls, reasoning, *tool))
    probe = dataclasses.replace(talk, turns=turns, tools=talk.tools and TOOLS)
    findings: list[Finding] = []
    try:
        whole = probe.render(len(turns))
        text, *more = probe.examples(
            [at for at, turn in enumerate(turns) if turn.role == "assistant"], findings
        )
    except RecordError:
        return None
    written = text.rendered.text
    appended = written[len(whole.text) :]
    if more or text.turns < len(turns) or not written.startswith(whole.text):
        return None
    if any(finding.kind != Changed.STOP_APPENDED for finding in findings):
        return None
    answers = {}
    for at, start, stop, ending in text.answers:
        first, end = whole.spans.get(at, (len(written), 0))
        token = next((token for token in talk.edges.special if written.endswith(token, 0, stop)), None)
        if first > start or token is None:
            return None
        answers[at] = Place(written[first:start], token, stop - end, ending, closes_reasoning(ending))
    return Places(answers, appended, _suits_minijinja(probe))


def _suits_minijinja(probe: Conversation) -> bool:
    """A tool's definition or call may hold any values, so no probe could stand for those."""
    if probe.tools or any(turn.calls or turn.role == "tool" for turn in probe.turns):
        return False
    template = probe.template
    for text, more in itertools.product(AWKWARD, ((), (IMAGE, "I-probe", VIDEO, AUDIO))):
        turns = [
            replace(
                turn,
                parts=turn.parts and (text.format(*turn.parts), *(more if turn.role == "user" else ())),
                reasoning=turn.reasoning and text.format(turn.reasoning),
            )
            for turn in probe.turns
        ]
        messages = template.marked_messages(turns)
        for shown, prompt in ((messages, False), (messages[:-1], True)):
            if not template.renderer.agrees(shown, prompt, probe.variables):
                return False
    return True
