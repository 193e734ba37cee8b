"""A chat template, and the form in which it takes a conversation.

Templates differ in whether content is a string or typed parts, arguments an object or a string, and so on.
`compile_template` finds that out by rendering small probes.
"""

import dataclasses
import itertools
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from msgspec.structs import replace

from tokloom.chat.rendering import Message, Rendered, Renderer, Tools, mark_of, to_json
from tokloom.chat.translation import MARK
from tokloom.core.errors import RecordError
from tokloom.media.modalities import MODALITIES
from tokloom.store.record import Media, Parts, ToolCall, Turn, text_of

# How a role's content is given. `part` is typed parts of which the template reads only one text.
Form = Literal["string", "parts", "part"]

# Stands in the text for an image, in place of the markup of a template that has its own.
OWN_IMAGE = "\ufdef"
SLOTS = {"image": OWN_IMAGE, "video": "\ufdea", "audio": "\ufdeb"}
# Known also where the tokenizer lacks them as tokens.
IMAGE_MARKUP = (
    "<|vision_start|><|image_pad|><|vision_end|>",
    "<start_of_image>",
    "<|image|>",
    "<image>",
    "[IMG]",
    "<IMG_CONTEXT>",
)
ASK, ANSWER = Turn("user", ("Q-probe",)), Turn("assistant", ("A-probe",))
CALL = Turn("assistant", (), (ToolCall("call_probe", {"key": "V-probe"}, "probe1234"),))
RESULT = Turn("tool", ("R-probe",), call_id="probe1234", name="call_probe")
_SCHEMA = {"name": "tool_probe", "description": "D", "parameters": {"type": "object", "properties": {}}}
TOOLS = [{"type": "function", "function": _SCHEMA}]


@dataclass(frozen=True)
class Template:
    renderer: Renderer
    markups: Mapping[str, str] = field(default_factory=SLOTS.copy)  # what it writes for each kind of medium
    forms: Mapping[str, Form] = field(default_factory=dict)  # of the roles that it has a place for
    takes_strings: frozenset[str] = frozenset()  # the roles that do, whatever their form
    repeats: bool = True  # it takes two user turns in a row
    definitions: bool = False  # it writes the tools' definitions
    calls: bool = False  # it writes tool calls
    parallel_calls: bool = True  # and several in one turn
    text_beside_calls: bool = True
    reasoning_beside_text: bool = True  # gpt-oss's takes only one of the two beside a call
    prints_ids: bool = False  # by which a result is tied to its call
    string_arguments: bool = False
    null_content: bool = False  # a turn with only calls has None, not ""
    ids: Literal["optional", "needed", "nine characters"] = "optional"  # of calls and their results
    needs_names: bool = False  # of the tool, in its result
    reasoning: str | None = None  # the key for an answer's reasoning; None if it has none
    strips_reasoning: bool = False  # from the content, even of the last answer

    @property
    def image(self) -> str:
        return self.markups["image"]

    def messages(self, turns: Sequence[Turn]) -> list[Message]:
        """A prefill and the turn that goes on from it are one message, with the index of the latter."""
        messages: list[Message] = []
        prefill: Parts | None = None
        for index, turn in enumerate(turns):
            if prefill is not None:
                turn = replace(turn, parts=joined(prefill, "", turn.parts))
                messages.pop()
            messages.append(Message(index, self._message(turn)))
            prefill = turn.parts if turn.prefill else None
        return messages

    def marked_messages(self, turns: Sequence[Turn]) -> list[dict[str, Any]]:
        """For `Renderer.render_fast`, from turns without a prefill."""
        messages = list(map(self._message, turns))
        for index, message in enumerate(messages):
            message[MARK] = mark_of(index)
        return messages

    def _message(self, turn: Turn) -> dict[str, Any]:
        parts = turn.parts
        is_string = len(parts) == 1 and type(parts[0]) is str and self.forms.get(turn.role) == "string"
        message = {"role": turn.role, "content": parts[0] if is_string else self._content(turn)}
        if turn.calls:
            message["tool_calls"] = list(map(self._call, turn.calls))
        if not (turn.reasoning or turn.call_id or turn.name):
            return message
        optional = {self.reasoning or "": turn.reasoning, "tool_call_id": turn.call_id, "name": turn.name}
        return message | {key: value for key, value in optional.items() if key and value}

    def _content(self, turn: Turn) -> Any:
        form, parts = self.forms.get(turn.role, "string"), turn.parts
        if not parts and turn.calls and self.null_content:
            return None
        if form == "string" or (not parts and turn.role in self.takes_strings):
            return "".join([SLOTS[part.media] if isinstance(part, Media) else part for part in parts])
        if form == "part":
            parts = tuple(_with_one_text(parts))
        return [self._typed(part) for part in parts or ("",)]

    def _typed(self, part: str | Media) -> dict[str, str]:
        if isinstance(part, str):
            return {"type": "text", "text": part}
        slot = SLOTS[part.media]
        return {"type": "text", "text": slot} if self.markups[part.media] == slot else {"type": part.media}

    def _call(self, call: ToolCall) -> dict[str, Any]:
        is_text = self.string_arguments and not isinstance(call.arguments, str)
        function = {"name": call.name, "arguments": to_json(call.arguments) if is_text else call.arguments}
        return ({"id": call.id} if call.id else {}) | {"type": "function", "function": function}

    def tried(self, *turns: Turn, tools: Tools = None, prompt: bool = False) -> Rendered:
        """A probe's rendering; empty if the template refuses it."""
        try:
            return self.renderer.render(self.messages(turns), tools, prompt, {})
        except RecordError:
            return Rendered("", {})


def _with_one_text(parts: Parts) -> Iterator[str | Media]:
    for is_image, group in itertools.groupby(parts, lambda part: isinstance(part, Media)):
        run = tuple(group)
        yield from run if is_image else [text_of(run)]


def compile_template(
    source: str | None,
    variables: Mapping[str, Any],
    tokens: Collection[str] = (),
    clips: Collection[str] = (),
) -> Template:
    """`tokens` are the tokenizer's added ones, and `clips` the kinds of media that occur besides images."""
    renderer = Renderer(source, variables)
    markups = SLOTS | {kind: _markup(renderer, tokens, kind) for kind in ("image", *clips)}
    template = _with_role(Template(renderer, markups), "user")
    template = _with_role(template, "assistant", before=[ASK])
    template = _with_role(template, "system", after=[ASK])
    template = _with_calls(template)
    template = _with_role(template, "tool", [ASK, CALL if template.calls else ANSWER], [ANSWER])
    template = dataclasses.replace(
        _with_reasoning(_with_needs(template)),
        repeats=bool(template.tried(ASK, ASK, ANSWER).text),
        definitions="tool_probe" in template.tried(ASK, ANSWER, tools=TOOLS).text,
    )
    return _with_call_limits(template) if template.calls else template


def _markup(renderer: Renderer, tokens: Collection[str], kind: str) -> str:
    """The run of tokens that each further medium of a kind adds."""
    typed, part = Template(renderer, {kind: "typed"}, {"user": "parts"}), MODALITIES[kind].part
    one, two = (typed.tried(Turn("user", (*[part] * count, "Q-probe"))).text for count in (1, 2))
    added = [token for token in tokens if token.strip() and two.count(token) > one.count(token)]
    runs = re.findall(f"(?:{'|'.join(map(re.escape, added))})+", one) if added else []
    usual = [markup for markup in (*IMAGE_MARKUP, f"<{kind}>") if two.count(markup) > one.count(markup)]
    return max([*usual, *runs], key=len, default=SLOTS[kind])


def _with_role(
    template: Template, role: str, before: Sequence[Turn] = (), after: Sequence[Turn] = ()
) -> Template:
    """With the first form in which the role's text comes through. A vision template prefers typed parts."""

    def takes(form: Form) -> bool:
        turn = Turn(role, ("X-probe", "Y-probe"), call_id=RESULT.call_id, name=RESULT.name)
        turn = turn if role == "tool" else Turn(role, turn.parts)
        text = (
            dataclasses.replace(template, forms={**template.forms, role: form})
            .tried(*before, turn, *after)
            .text
        )
        # Given a list, a template for strings raises or prints the list.
        return "x-probe" in text.lower() and "y-probe" in text.lower() and not re.search("text['\"]: ", text)

    order: list[Form] = ["string", "parts"] if template.markups == SLOTS else ["parts", "string"]
    order.append("part")
    if not (forms := list(filter(takes, order))):
        return template
    strings = template.takes_strings | ({role} if "string" in forms else set())
    return dataclasses.replace(template, forms={**template.forms, role: forms[0]}, takes_strings=strings)


def _with_calls(template: Template) -> Template:
    for null_content, string_arguments in itertools.product((False, True), repeat=2):
        trial = dataclasses.replace(
            template, calls=True, null_content=null_content, string_arguments=string_arguments
        )
        text = trial.tried(ASK, CALL).text
        # One that expects a string prints an object as Python does.
        if "call_probe" in text and "V-probe" in text and "{'key'" not in text:
            return trial
    return dataclasses.replace(template, calls="call_probe" in template.tried(ASK, CALL).text)


def _with_needs(template: Template) -> Template:
    """With what it raises without."""

    def takes(call_id: str, name: str = RESULT.name) -> bool:
        call = Turn("assistant", (), (ToolCall("call_probe", {}, call_id),)) if template.calls else ANSWER
        results = [Turn("tool", RESULT.parts, call_id=call_id, name=name)] if "tool" in template.forms else []
        return bool(template.tried(ASK, call, *results).text)

    if not takes(RESULT.call_id):
        return template
    template = dataclasses.replace(template, needs_names=not takes(RESULT.call_id, ""))
    return (
        template
        if takes("")
        else dataclasses.replace(template, ids="needed" if takes("1") else "nine characters")
    )


def _with_call_limits(template: Template) -> Template:
    spoken = replace(CALL, parts=ANSWER.parts)
    text = template.tried(ASK, spoken).text
    return dataclasses.replace(
        template,
        parallel_calls=template.tried(ASK, replace(CALL, calls=CALL.calls * 2)).text.count("V-probe") == 2,
        text_beside_calls="A-probe" in text and "V-probe" in text,
        reasoning_beside_text=not text
        or bool(template.tried(ASK, replace(spoken, reasoning="T-probe")).text),
        prints_ids=template.tried(ASK, CALL, RESULT).text.count(RESULT.call_id) > 1,
    )


def _with_reasoning(template: Template) -> Template:
    thinking = Turn("assistant", ANSWER.parts, reasoning="T-probe")
    for key in ("reasoning_content", "thinking", "reasoning"):
        trial = dataclasses.replace(template, reasoning=key)
        if "T-probe" in trial.tried(ASK, thinking).text:
            return trial
    text = template.tried(ASK, Turn("assistant", ("<think>T-probe</think>A-probe",))).text
    return dataclasses.replace(template, strips_reasoning="A-probe" in text and "T-probe" not in text)


def joined(first: Parts, gap: str, second: Parts) -> Parts:
    """Texts that meet become one part, since some templates trim each part."""
    if first and second and isinstance(first[-1], str) and isinstance(second[0], str):
        return (*first[:-1], first[-1] + gap + second[0], *second[1:])
    return *first, *second
