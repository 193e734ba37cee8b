"""Renders a conversation with the model's chat template, as transformers does.

A template is first tried on probes, which show whether it takes typed parts, images, reasoning, tool
definitions, calls and results. What it would ignore is then moved into the text of the turns.
"""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, TemplateSyntaxError
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from msgspec import structs

from tokloom.core.errors import RecordError, UserError
from tokloom.core.wording import first_line
from tokloom.store.record import Conversation, ToolCall, Turn

Message = dict[str, Any]

# For a tokenizer that has none.
PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }}"
    "{{ eos_token if message.role == 'assistant' }}{{ '\\n' }}{% endfor %}"
    "{{ 'Assistant:' if add_generation_prompt }}"
)
# A template that prints today's date would give other bytes tomorrow.
TEMPLATE_DATE = datetime(2025, 1, 1)
# Stands in the text for an image, in place of the markup of a template that has its own.
OWN_IMAGE = "\ufdef"
IMAGE_MARKUP = (
    "<|vision_start|><|image_pad|><|vision_end|>",
    "<start_of_image>",
    "<|image|>",
    "<image>",
    "[IMG]",
    "<IMG_CONTEXT>",
)


class _Generation(Extension):
    """Some templates mark answers with `{% generation %}`, which only has to be let through."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: Any, **options: Any) -> str:
    return json.dumps(value, **{"ensure_ascii": False, **options})


@dataclass(frozen=True)
class Template:
    """A compiled template, and what trying it out showed it to understand."""

    jinja: Callable[..., str]
    typed: bool  # takes content as a list of parts
    image: str  # what it writes for an image
    definitions: bool  # writes the tools' definitions
    calls: bool  # writes tool calls
    tool_role: bool  # writes tools' results
    reasoning: str = ""  # the key under which it writes an answer's reasoning

    def render(self, messages: list[Message], tools: list[Any] | None, prompt: bool = False) -> str:
        try:
            return self.jinja(messages=messages, tools=tools, add_generation_prompt=prompt)
        except Exception as error:  # a template can fail in any way that Python can
            raise RecordError(f"the chat template refused it: {first_line(error)}") from error

    def adapt(self, conversation: Conversation) -> Conversation:
        """The conversation with whatever this template would ignore moved into its text."""
        turns, tools = list(conversation.turns), conversation.tools
        if tools and not self.definitions:
            text = "\n".join(["<tools>", *map(_to_json, tools), "</tools>"])
            system = turns.pop(0) if turns[0].role == "system" else Turn("system", ())
            turns, tools = [structs.replace(system, parts=_with_text(system.parts, text, "\n\n")), *turns], ()
        for at, turn in enumerate(turns):
            if turn.reasoning and not self.reasoning:
                thought = f"<think>\n{turn.reasoning.strip()}\n</think>"
                first, *rest = turn.parts or (None,)
                parts = (f"{thought}\n\n{first}", *rest) if first else (thought, *turn.parts)
                turns[at] = turn = structs.replace(turn, parts=parts, reasoning="")
            if turn.calls and not self.calls:
                text = "\n".join(map(_call_text, turn.calls))
                turns[at] = structs.replace(turn, parts=_with_text(turn.parts, text, "\n"), calls=())
            elif turn.role == "tool" and not self.tool_role:
                parts = ("<tool_response>\n", *turn.parts, "\n</tool_response>")
                turns[at] = Turn("user", parts, supervised=turn.supervised)
        return Conversation(tuple(turns), tools)

    def message(self, turn: Turn) -> Message:
        message: Message = {"role": turn.role}
        if self.typed:
            image = {"type": "text", "text": OWN_IMAGE} if self.image == OWN_IMAGE else {"type": "image"}
            parts = turn.parts or ("",)
            message["content"] = [image if part is None else {"type": "text", "text": part} for part in parts]
        else:
            message["content"] = "".join(OWN_IMAGE if part is None else part for part in turn.parts)
        if turn.calls:
            message["tool_calls"] = list(map(_call_message, turn.calls))
        optional = {self.reasoning: turn.reasoning, "tool_call_id": turn.call_id, "name": turn.name}
        return message | {key: value for key, value in optional.items() if value}


def _call_message(call: ToolCall) -> Message:
    message = {"type": "function", "function": {"name": call.name, "arguments": call.arguments}}
    return {"id": call.id, **message} if call.id else message


def _call_text(call: ToolCall) -> str:
    return f"<tool_call>\n{_to_json({'name': call.name, 'arguments': call.arguments})}\n</tool_call>"


def _with_text(parts: tuple[str | None, ...], text: str, gap: str) -> tuple[str | None, ...]:
    if parts and parts[-1]:
        return (*parts[:-1], parts[-1] + gap + text)
    return (*(part for part in parts if part != ""), text)


def compile_template(source: str | None, special_tokens: Mapping[str, str]) -> Template:
    """Compile it in the sandbox and with the helpers that transformers gives templates, then try it out."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, "jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(special_tokens, raise_exception=_refuse, strftime_now=TEMPLATE_DATE.strftime)
    try:
        jinja = environment.from_string(source or PLAIN_TEMPLATE).render
    except TemplateSyntaxError as error:
        problem = f"line {error.lineno} of the chat template: {error.message}"
        raise UserError(f"tokenise.chat_template: {problem}; fix it, or name another file") from error

    def tried(template: Template, *turns: Turn, tools: list[Any] | None = None) -> str:
        try:
            return template.render([template.message(turn) for turn in turns], tools)
        except RecordError:
            return ""

    ask, answer = Turn("user", ("Q-probe",)), Turn("assistant", ("A-probe",))
    parts, strings = (Template(jinja, typed, "", True, True, True) for typed in (True, False))
    as_parts = tried(parts, ask, answer)
    pictured = tried(parts, Turn("user", (None, "Q-probe")), answer)
    image = next((mark for mark in IMAGE_MARKUP if mark in pictured and mark not in as_parts), OWN_IMAGE)
    # Given a list, a text-only template raises or prints the list.
    takes_parts = "A-probe" in as_parts and "'type'" not in as_parts
    typed = takes_parts and (image != OWN_IMAGE or "A-probe" not in tried(strings, ask, answer))
    probe = parts if typed else strings

    call = Turn("assistant", (), (ToolCall("call_probe", {"x": 1}),))
    schema = {"name": "tool_probe", "description": "", "parameters": {"type": "object", "properties": {}}}
    calls = "call_probe" in tried(probe, ask, call)
    result = tried(probe, ask, call if calls else answer, Turn("tool", ("R-probe",)), answer)
    definitions = "tool_probe" in tried(probe, ask, answer, tools=[{"type": "function", "function": schema}])
    thinking = Turn("assistant", ("A-probe",), reasoning="T-probe")
    keys = ("reasoning_content", "thinking", "reasoning")
    key = next((key for key in keys if "T-probe" in tried(replace(probe, reasoning=key), ask, thinking)), "")
    return Template(jinja, typed, image if typed else OWN_IMAGE, definitions, calls, "R-probe" in result, key)
