"""Finds what the model has to generate: from the end of the generation prompt through the stop token.

A generation prompt that can depend on the conversation costs one short rendering for each role that an answer
follows. Only a template that does not write its messages in a plain loop is rendered again for each answer.
"""

import re
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import NamedTuple

from tokloom.core.errors import RecordError
from tokloom.store.record import Turn
from tokloom.text.rendering import Rendered, Span
from tokloom.text.template import ANSWER, ASK, CALL, RESULT, Template

# Renders the first so many turns, with the generation prompt or without.
Prefixes = Callable[[int, bool], Rendered]

_ATOM = re.compile(r"<[^<>]*>|\[[^\[\]]*\]|\w+|.", re.DOTALL)


class Edges(NamedTuple):
    """What a template writes around an answer."""

    header: str  # the generation prompt, or what stands before an answer if that is not it
    varies: bool  # `header` is a generation prompt that can depend on the conversation
    tail: str  # what an answer ends with, from its stop token on; empty if its turn has no stop token
    stop: str  # its own, or else the next turn's header, or else EOS
    call_stop: str  # the same, after a tool call
    token: re.Pattern[str]  # any of the template's tokens, after any white space
    special: tuple[str, ...]  # the special ones among them


def edges_of(template: Template, added: Collection[str], special: Collection[str], eos: str) -> Edges:
    """`added` are the tokenizer's added tokens, of which some are `special`."""
    turns = (ASK, ANSWER, Turn("user", ("L-probe",)), Turn("assistant", ("M-probe",)))
    whole, calling = template.tried(*turns), template.tried(ASK, CALL, RESULT, ANSWER)
    written = f"{template.renderer.source} {whole.text} {calling.text} {eos}"
    tokens = sorted((token for token in added if token.strip() and token in written), key=len, reverse=True)
    token = re.compile(rf"\s*({'|'.join(map(re.escape, tokens)) or '(?!)'})")

    def prefixes(count: int, prompt: bool) -> Rendered:
        return template.tried(*turns[:count], prompt=prompt)

    start, end = 0, 0
    with suppress(RecordError):
        start, end = _turn_span(whole, 1, prefixes, token)
    header, *tails = re.split("(?i)A-probe", whole.text[start:end], maxsplit=1)
    tail, prompt = "".join(tails), _generation_prompt(1, prefixes)
    closers = [match[1] for match in token.finditer(tail)]
    closers.sort(key=lambda closer: (closer != eos, closer not in special))
    following = token.match(whole.text, end)
    stop = closers[0] if closers else following[1] if following else eos
    after_call = token.match(calling.text, calling.spans[1][1]) if 1 in calling.spans else None
    is_header = bool(prompt.strip()) and (header.startswith(prompt.rstrip()) or prompt.startswith(header))
    return Edges(
        header=prompt if is_header else header.rstrip(" "),
        varies=is_header and not template.renderer.has_fixed_prompt,
        tail=tail[tail.index(stop) :] if closers else "",
        stop=stop,
        call_stop=after_call[1] if after_call and not closers else stop,
        token=token,
        special=tuple(token for token in tokens if token in special),
    )


class Answers:
    """The spans of the turns in one rendered conversation."""

    def __init__(self, edges: Edges, turns: list[Turn], rendered: Rendered, prefixes: Prefixes) -> None:
        self.edges, self.turns, self.rendered, self.prefixes = edges, turns, rendered, prefixes
        self._prompts: dict[str, str] = {}  # by the role before the answer

    def generated(self, at: int) -> tuple[Span, bool]:
        """A turn without its header, and whether that ends with a stop token."""
        text, turn = self.rendered.text, self.turns[at]
        start, end = self._span(at)
        stop = self._stop(start, end, at == len(self.turns) - 1)
        if turn.role == "assistant":
            start += shared_start(self._header(at), text[start:end])
        else:
            first = next((part for part in turn.parts if part and isinstance(part, str)), "").strip()
            start += max(text[start:end].rfind(first) if first else 0, 0)
        return (start, stop or max(start, start + len(text[start:end].rstrip()))), stop is not None

    def missing_stop(self) -> str:
        """The token to append, if the template leaves the last answer open."""
        at = len(self.turns) - 1
        if self.turns[at].role != "assistant":
            return ""
        with suppress(RecordError):
            if self._stop(*self._span(at), True) is None:
                return self.edges.call_stop if self.turns[at].calls else self.edges.stop
        return ""

    def close(self, stop: str) -> None:
        """Append a stop token to the last answer."""
        text, at = self.rendered.text + stop, len(self.turns) - 1
        self.rendered = Rendered(text, self.rendered.spans | {at: (self._span(at)[0], len(text) - len(stop))})

    def _span(self, at: int) -> Span:
        start, end = _turn_span(self.rendered, at, self.prefixes, self.edges.token)
        later = self.turns[at + 1] if at + 1 < len(self.turns) else None
        if later and later.role == "tool" and at in self.rendered.spans and at + 1 not in self.rendered.spans:
            # The template looks ahead, and writes the results within the turn that called for them.
            alone = self.prefixes(at + 1, False)
            end = start + shared_start(alone.text[slice(*alone.spans[at])], self.rendered.text[start:end])
        return start, end

    def _header(self, at: int) -> str:
        if not (self.edges.varies and at):
            return self.edges.header
        role = self.turns[at - 1].role
        if role not in self._prompts:
            try:
                self._prompts[role] = _generation_prompt(at, self.prefixes)
            except RecordError:
                self._prompts[role] = self.edges.header
        return self._prompts[role]

    def _stop(self, start: int, end: int, is_last: bool) -> int | None:
        """Where the stop token of the turn at `start:end` ends."""
        text, edges = self.rendered.text, self.edges
        if edges.tail:
            at = text.rfind(edges.stop, start, end)
            if at >= 0 and (text[at:end] == edges.tail or not edges.token.sub("", text[at:end]).strip()):
                return at + len(edges.stop)
            # gpt-oss, for one, has a stop token for calls and another for the last answer.
            if (body := text[start:end].rstrip()).endswith(edges.special):
                return start + len(body)
        following = edges.token.match(text, end) if is_last or not edges.tail else None
        return following.end() if following else None


def _turn_span(rendered: Rendered, at: int, prefixes: Prefixes, token: re.Pattern[str]) -> Span:
    """All that the template wrote for a turn; else, what the text has more than without it."""
    if span := rendered.spans.get(at):
        return span

    def end_of(count: int) -> int:
        prefix = prefixes(count, False).text if count else ""
        shared = shared_start(prefix, rendered.text)
        if token.sub("", prefix[shared:]).strip():
            raise RecordError("the chat template rewrites other turns, so the answers cannot be found")
        return shared

    return end_of(at), end_of(at + 1)


def _generation_prompt(count: int, prefixes: Prefixes) -> str:
    """What the template writes after so many turns, for the model to go on from."""
    text, spans = prefixes(count, True)
    if count - 1 in spans and (after_loop := text[spans[count - 1][1] :]).strip():
        return after_loop
    return text[shared_start(text, prefixes(count, False).text) :]


def shared_start(first: str, second: str) -> int:
    """How many characters they start with in common, without ending inside a word or a tag of the first."""
    if second.startswith(first):
        return len(first)
    pairs = enumerate(zip(first, second, strict=False))
    shared = next((at for at, (one, other) in pairs if one != other), len(second))
    atoms = _ATOM.finditer(first, max(shared - 64, 0))
    return next(atom.start() for atom in atoms if atom.end() > shared)
