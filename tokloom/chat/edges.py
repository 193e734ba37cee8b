"""What a chat template writes around an answer, found by rendering probes: its header and its stop token."""

import re
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import NamedTuple

from msgspec.structs import replace

from tokloom.chat.rendering import Rendered, Span
from tokloom.chat.template import ANSWER, ASK, CALL, RESULT, Template
from tokloom.core.errors import RecordError
from tokloom.store.record import Turn

_ATOM = re.compile(r"<[^<>]*>|\[[^\[\]]*\]|\w+|.", re.DOTALL)


class Edges(NamedTuple):
    header: str  # the generation prompt, or what stands before an answer if that is not it
    lead: str  # the white space that the template writes after its generation prompt, before any answer
    has_stop: bool  # an answer's own turn ends with a stop token
    stop: str  # that token, or else the next turn's header, or else EOS
    call_stop: str  # the same, after a tool call
    calls_end: str  # what closes a turn's calls, if the template writes it only after a second call
    token: re.Pattern[str]  # any of the template's tokens, after any white space
    special: tuple[str, ...]  # the special ones among them, and `stop`

    def stop_in(self, text: str, start: int, end: int) -> int | None:
        """Where the stop token ends, if it is among the special tokens that `text[start:end]` ends with."""
        last = first_stop = None
        while True:
            while end > start and text[end - 1].isspace():
                end -= 1
            token = next((token for token in self.special if text.endswith(token, start, end)), None)
            if token is None:
                # gpt-oss, for one, has a stop token for calls and another for the last answer.
                return first_stop or (last if self.has_stop else None)
            last = last or end
            first_stop = end if token == self.stop else first_stop
            end -= len(token)


def edges_of(template: Template, added: Collection[str], special: Collection[str], eos: str) -> Edges:
    """`added` are the tokenizer's added tokens, of which some are `special`."""
    turns = (ASK, ANSWER, Turn("user", ("L-probe",)), Turn("assistant", ("M-probe",)))
    whole, calling = template.tried(*turns), template.tried(ASK, CALL, RESULT, ANSWER)
    written = f"{template.renderer.source} {whole.text} {calling.text} {eos}"
    tokens = sorted((token for token in added if token.strip() and token in written), key=len, reverse=True)
    token = re.compile(rf"\s*({'|'.join(map(re.escape, tokens)) or '(?!)'})")

    start, end = 0, 0
    with suppress(RecordError):
        start, end = turn_span(whole, 1, lambda count: template.tried(*turns[:count]), token)
    header, *tail = re.split("(?i)A-probe", whole.text[start:end], maxsplit=1)
    closers = [match[1] for match in token.finditer("".join(tail))]
    closers.sort(key=lambda closer: (closer != eos, closer not in special))
    following = token.match(whole.text, end)
    stop = closers[0] if closers else following[1] if following else eos
    after_call = token.match(calling.text, calling.spans[1][1]) if 1 in calling.spans else None

    asked = template.tried(ASK, prompt=True).text
    prompt = asked[start:] if asked.startswith(whole.text[:start]) else ""
    is_header = bool(prompt.strip()) and (header.startswith(prompt.rstrip()) or prompt.startswith(header))
    return Edges(
        header=prompt if is_header else header.rstrip(" "),
        lead=header[len(prompt) :] if is_header and header[len(prompt) :].isspace() else "",
        has_stop=bool(closers),
        stop=stop,
        call_stop=after_call[1] if after_call and not closers else stop,
        calls_end=_calls_end(template, stop),
        token=token,
        special=tuple(token for token in tokens if token in special or token == stop),
    )


def _calls_end(template: Template, stop: str) -> str:
    texts = (template.tried(ASK, replace(CALL, calls=CALL.calls * count)).text for count in (1, 2))
    one, two = (text.rpartition("V-probe")[2] for text in texts)
    return two[len(one) :] if two.startswith(one) and stop not in one and stop in two else ""


def turn_span(
    rendered: Rendered, at: int, first_turns: Callable[[int], Rendered], token: re.Pattern[str]
) -> Span:
    """All that the template wrote for a turn; else, what the text has more than without it."""
    if span := rendered.spans.get(at):
        return span

    def end_of(count: int) -> int:
        prefix = first_turns(count).text if count else ""
        shared = shared_start(prefix, rendered.text)
        if token.sub("", prefix[shared:]).strip():
            raise RecordError("the chat template rewrites other turns, so a flagged turn cannot be found")
        return shared

    return end_of(at), end_of(at + 1)


def shared_start(first: str, second: str) -> int:
    """How many characters they start with in common, without ending inside a word or a tag of the first."""
    if second.startswith(first):
        return len(first)
    pairs = enumerate(zip(first, second, strict=False))
    shared = next((at for at, (one, other) in pairs if one != other), len(second))
    atoms = _ATOM.finditer(first, max(shared - 64, 0))
    return next(atom.start() for atom in atoms if atom.end() > shared)
