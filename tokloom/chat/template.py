"""A chat template, and the form in which it takes a conversation.

Templates differ in whether content is a string or typed parts, arguments an object or a string, and so on.
`compile_template` finds that out by rendering small probes.
"""

import dataclasses
import hashlib
import itertools
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from msgspec.structs import replace

from tokloom.chat.findings import Changed, Finding
from tokloom.chat.rendering import Message, Rendered, Renderer, Tools, to_json
from tokloom.core.errors import RecordError
from tokloom.store.record import IMAGE, Media, Parts, RecordSequence, ToolCall, Turn, text_of

# How a role's content is given. `part` is typed parts of which the template reads only one text.
Form = Literal["string", "parts", "part"]

# Stands in the text for an image, in place of the markup of a template that has its own.
OWN_IMAGE = "\ufdef"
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
    image: str = OWN_IMAGE  # what it writes for an image
    forms: Mapping[str, Form] = field(default_factory=dict)  # of the roles that it has a place for
    takes_strings: frozenset[str] = frozenset()  # the roles that do, whatever their form
    repeats: bool = True  # it takes two user turns in a row
    keeps_system: bool = True  # also where the conversation ends with an answer
    definitions: bool = False  # it writes the tools' definitions
    calls: bool = False  # it writes tool calls
    string_arguments: bool = False
    null_content: bool = False  # a turn with only calls has None, not ""
    ids: Literal["optional", "needed", "nine characters"] = "optional"  # of calls and their results
    needs_names: bool = False  # of the tool, in its result
    reasoning: str | None = None  # the key for an answer's reasoning; None if that goes into the content

    def messages(self, turns: Sequence[Turn]) -> list[Message]:
        return [Message(index, self._message(turn)) for index, turn in enumerate(turns)]

    def _message(self, turn: Turn) -> dict[str, Any]:
        message = {"role": turn.role, "content": self._content(turn)}
        if turn.calls:
            message["tool_calls"] = list(map(self._call, turn.calls))
        if not (turn.reasoning or turn.call_id or turn.name):
            return message
        optional = {self.reasoning or "": turn.reasoning, "tool_call_id": turn.call_id, "name": turn.name}
        return message | {key: value for key, value in optional.items() if value}

    def _content(self, turn: Turn) -> Any:
        form, parts = self.forms.get(turn.role, "string"), turn.parts
        if not parts and turn.calls and self.null_content:
            return None
        if form == "string" or (not parts and turn.role in self.takes_strings):
            return "".join([OWN_IMAGE if isinstance(part, Media) else part for part in parts])
        if form == "part":
            parts = tuple(_with_one_text(parts))
        image = {"type": "text", "text": OWN_IMAGE} if self.image == OWN_IMAGE else {"type": "image"}
        return [
            image if isinstance(part, Media) else {"type": "text", "text": part} for part in parts or ("",)
        ]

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
    source: str | None, variables: Mapping[str, Any], tokens: Collection[str] = ()
) -> Template:
    """`tokens` are the tokenizer's added ones."""
    renderer = Renderer(source, variables)
    template = _with_role(Template(renderer, _image_markup(renderer, tokens)), "user")
    template = _with_role(template, "assistant", before=[ASK])
    template = _with_role(template, "system", after=[ASK])
    template = _with_calls(template)
    template = _with_role(template, "tool", [ASK, CALL if template.calls else ANSWER], [ANSWER])
    return dataclasses.replace(
        _with_needs(template),
        repeats=bool(template.tried(ASK, ASK, ANSWER).text),
        keeps_system="s-probe" in template.tried(Turn("system", ("s-probe",)), ASK, ANSWER).text.lower(),
        definitions="tool_probe" in template.tried(ASK, ANSWER, tools=TOOLS).text,
        reasoning=_reasoning_key(template),
    )


def _image_markup(renderer: Renderer, tokens: Collection[str]) -> str:
    """The run of tokens that each further image adds."""
    typed = Template(renderer, "typed", {"user": "parts"})
    one, two = (typed.tried(Turn("user", (*[IMAGE] * count, "Q-probe"))).text for count in (1, 2))
    added = [token for token in tokens if token.strip() and two.count(token) > one.count(token)]
    runs = re.findall(f"(?:{'|'.join(map(re.escape, added))})+", one) if added else []
    usual = [markup for markup in IMAGE_MARKUP if two.count(markup) > one.count(markup)]
    return max([*usual, *runs], key=len, default=OWN_IMAGE)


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

    order: list[Form] = ["string", "parts"] if template.image == OWN_IMAGE else ["parts", "string"]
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


def _reasoning_key(template: Template) -> str | None:
    thinking = Turn("assistant", ANSWER.parts, reasoning="T-probe")
    for key in ("reasoning_content", "thinking", "reasoning"):
        if "T-probe" in dataclasses.replace(template, reasoning=key).tried(ASK, thinking).text:
            return key
    # DeepSeek R1's removes reasoning from the content too, so nothing is gained by moving it there.
    text = template.tried(ASK, Turn("assistant", ("<think>T-probe</think>A-probe",))).text
    return "reasoning_content" if "A-probe" in text and "T-probe" not in text else None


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
