"""Runs a chat template as transformers does, and notes which stretch of the text each message gave.

The template's outermost loops are rewritten to print a mark at the start of each pass. The marks go straight
to the output, where the template's own logic cannot see them, so one rendering gives the text and the spans.
"""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from datetime import datetime
from functools import lru_cache
from types import BuiltinMethodType
from typing import Any, NamedTuple, NoReturn

from jinja2 import TemplateError, TemplateSyntaxError, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from tokloom.chat.budget import (
    CALL_STEPS,
    Budget,
    TemplateOverBudget,
    bounded,
    check_size,
    count_steps,
    power,
    product,
)
from tokloom.chat.translation import MARK, translated
from tokloom.core.errors import RecordError, UserError, first_line
from tokloom.tokenizer.engines import Disagreement

Span = tuple[int, int]
Tools = list[Any] | None

# For a tokenizer that has none.
PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }}"
    "{{ eos_token if message.role == 'assistant' }}{{ '\\n' }}{% endfor %}"
    "{{ 'Assistant:' if add_generation_prompt }}"
)
# For text that is in the model's format already.
NO_TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"
# Noncharacters, which Unicode sets aside for a program's own use. They enclose a message's index.
OPEN, CLOSE = "\ufdec", "\ufded"
SPOT_CHECKED = 128  # one in so many of minijinja's texts is rendered by Jinja too
_GIVEN = {"messages", "tools", "add_generation_prompt", "loop"}
_MARK = re.compile(f"{OPEN}([0-9]*){CLOSE}")


class Rendered(NamedTuple):
    text: str
    spans: dict[int, Span]  # by message; none for one that the template wrote elsewhere, or not at all


class Message(dict[str, Any]):
    """A message that knows its index. The sandbox hides an attribute with such a name."""

    __slots__ = ("_index",)

    def __init__(self, index: int, content: Mapping[str, Any]) -> None:
        super().__init__(content)
        self._index = index


class Renderer:
    """A template, compiled in the sandbox and with the helpers that transformers gives it."""

    def __init__(self, source: str | None, variables: Mapping[str, Any]) -> None:
        environment = Sandbox(
            trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, "jinja2.ext.loopcontrols"]
        )
        environment.filters.update(tojson=to_json, message_mark=_mark)
        self._budget = environment.budget
        environment.globals.update(raise_exception=_refuse, strftime_now=TEMPLATE_DATE.strftime)
        helpers, given = set(environment.globals), {"documents": None, **variables}
        environment.globals.update(given)
        self.source = source or PLAIN_TEMPLATE
        try:
            tree = environment.parse(self.source)
            names = {name.name for name in tree.find_all(nodes.Name) if name.ctx == "load"}
            # Those that a caller may set.
            self.variables = names - _GIVEN - helpers
            self.has_fixed_prompt = _has_fixed_prompt(tree)
            tree.body = list(_with_marks(tree.body))
            self._quick = translated(tree, {"strftime_now": TEMPLATE_DATE.strftime, **given})
            count_steps(tree)
            tree.set_environment(environment).set_lineno(1)
            template = environment.from_string(tree)
            template.globals = dict(template.globals)  # each rendering copies them, slowly from a ChainMap
            self._render = template.render
        except TemplateSyntaxError as error:
            problem = f"line {error.lineno} of the chat template: {error.message}"
            raise UserError(f"tokenise.chat_template: {problem}; fix it, or name another file") from error

    def render(
        self,
        messages: list[Message],
        tools: Tools,
        prompt: bool,
        replacements: Mapping[str, str],
        variables: Mapping[str, Any] | None = None,
    ) -> Rendered:
        """`prompt` adds the generation prompt. The `replacements` are made in the text, in their order."""
        return _unmarked(self._by_jinja(_given(messages, tools, prompt, variables)), replacements)

    def render_fast(
        self,
        messages: list[dict[str, Any]],
        prompt: bool,
        replacements: Mapping[str, str],
        variables: Mapping[str, Any] | None,
    ) -> Rendered | None:
        """With minijinja, for messages like some on which it `agrees`. None if it leaves them to Jinja.

        Each has `mark_of` its index under MARK.
        """
        if (marked := self._quick(_given(messages, None, prompt, variables))) is None:
            return None
        if not len(marked) % SPOT_CHECKED and not self.agrees(messages, prompt, variables):
            raise Disagreement(f"minijinja disagreed with Jinja on {_MARK.sub('', marked)[:60]!r}")
        return _unmarked(marked, replacements)

    def agrees(
        self, messages: list[dict[str, Any]], prompt: bool, variables: Mapping[str, Any] | None
    ) -> bool:
        """Whether minijinja gives Jinja's text for them, if it gives any."""
        marked = self._quick(_given(messages, None, prompt, variables))
        plain = [
            Message(at, {key: one[key] for key in one if key != MARK}) for at, one in enumerate(messages)
        ]
        try:
            return marked is None or marked == self._by_jinja(_given(plain, None, prompt, variables))
        except RecordError:
            return False

    def _by_jinja(self, given: dict[str, Any]) -> str:
        self._budget.start(len(given["messages"]) + len(given["tools"] or ()))
        try:
            return self._render(given)
        except TemplateOverBudget:
            raise
        except Exception as error:  # a template can fail in any way that Python can
            raise RecordError(f"the chat template refused it: {first_line(error)}") from error


def _given(
    messages: list[Any], tools: Tools, prompt: bool, variables: Mapping[str, Any] | None
) -> dict[str, Any]:
    given = {"messages": messages, "tools": tools, "add_generation_prompt": prompt}
    return {**variables, **given} if variables else given


def _unmarked(marked: str, replacements: Mapping[str, str]) -> Rendered:
    for old, new in replacements.items():
        if old[0] in marked:  # one character is found many times as fast as a string
            marked = marked.replace(old, new)
    first, *rest = marked.split(OPEN)
    pieces, spans, start = [first], dict[int, Span](), len(first)
    for part in rest:
        index, _, piece = part.partition(CLOSE)
        if piece:
            pieces.append(piece)
            # A template may loop over the messages several times.
            if index and not piece.isspace():
                spans[int(index)] = start, start + len(piece)
            start += len(piece)
    return Rendered("".join(pieces), spans)


def _has_fixed_prompt(tree: nodes.Template) -> bool:
    """Whether the generation prompt is written after the last loop, from nothing that a conversation sets."""

    def names(statements: list[nodes.Node]) -> set[str]:
        return {name.name for node in statements for name in node.find_all(nodes.Name)}

    assigned = {name.name for name in tree.find_all(nodes.Name) if name.ctx != "load"}
    assigned |= {macro.name for macro in tree.find_all(nodes.Macro)}
    loops = [at + 1 for at, node in enumerate(tree.body) if isinstance(node, nodes.For)]
    if not loops or "add_generation_prompt" in names(tree.body[: loops[-1]]):
        return False
    return names(tree.body[loops[-1] :]).isdisjoint({"messages", "tools", *assigned})


def _with_marks(body: list[nodes.Node]) -> Iterator[nodes.Node]:
    """The statements, with a mark at the start of each pass of a loop, and one after the loop."""
    for node in body:
        yield node
        if isinstance(node, nodes.For) and isinstance(node.target, nodes.Name):
            mark = nodes.Filter(nodes.Name(node.target.name, "load"), "message_mark", [], [], None, None)
            node.body.insert(0, nodes.Output([mark]))
            yield nodes.Output([nodes.TemplateData(OPEN + CLOSE)])
        elif isinstance(node, nodes.If):
            for branch in (node, *node.elif_):
                branch.body = list(_with_marks(branch.body))
            node.else_ = list(_with_marks(node.else_))


def _mark(item: Any) -> str:
    return mark_of(item._index) if type(item) is Message else ""


@lru_cache(maxsize=4096)
def mark_of(index: int) -> str:
    return f"{OPEN}{index}{CLOSE}"


class _Generation(Extension):
    """Some templates mark answers with `{% generation %}`, which only has to be let through."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> Any:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


TEMPLATE_DATE = datetime(2025, 1, 1)


class _Fixed(datetime):
    @classmethod
    def now(cls, tz: Any = None) -> Any:
        return TEMPLATE_DATE


def official_date() -> AbstractContextManager[Any]:
    """Shows transformers' own rendering that date too, for a comparison. It has no option for this."""
    from unittest.mock import patch

    return patch("transformers.utils.chat_template_utils.datetime", _Fixed)


_MAPPINGS, _MAPPING_ATTRIBUTES = {dict, Message}, set(dir(Message))
# The sandbox allows every public attribute of these, but for a string's two methods that reach further.
_HARMLESS, _GUARDED = {str, LoopContext, Namespace}, {"format", "format_map"}
_MISSING = object()


class Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(("*", "**"))

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.budget = Budget()
        self.filters.update(budget_steps=self.budget.steps, budget_size=bounded)
        self.binop_table |= {"*": product, "**": power}

    @staticmethod
    def concat(pieces: Iterable[str]) -> str:
        check_size(sum(map(len, listed := list(pieces))))
        return "".join(listed)

    def getattr(self, obj: Any, attribute: str) -> Any:
        kind = type(obj)
        if kind in _MAPPINGS and attribute not in _MAPPING_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        is_allowed = kind in _HARMLESS and attribute[:1] != "_" and attribute not in _GUARDED
        if is_allowed and (value := getattr(obj, attribute, _MISSING)) is not _MISSING:
            return value
        return super().getattr(obj, attribute)

    def call(self, context: Context, function: Any, /, *args: Any, **keywords: Any) -> Any:
        if type(function) is not BuiltinMethodType or type(function.__self__) is not str:
            self.budget.spend(CALL_STEPS)
            result = super().call(context, function, *map(bounded, args), **keywords)
            return self.budget.steps(result) if type(result) is range else bounded(result)
        # Jinja passes these for functions that take its context.
        keywords.pop("_loop_vars", None)
        keywords.pop("_block_vars", None)
        return function(*args, **keywords)
