"""Finds what the model has to generate: from the end of the generation prompt through the stop token.

A generation prompt that can depend on the conversation costs one short rendering for each role that an answer
follows. Only a template that does not write its messages in a plain loop is rendered again for each answer.
"""

import re
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import chain, pairwise
from typing import Any, NamedTuple

import numpy as np

from tokloom.chat.escapes import BREAK, Escaper
from tokloom.chat.rendering import Rendered, Span
from tokloom.chat.template import ANSWER, ASK, CALL, RESULT, Template
from tokloom.core.errors import RecordError
from tokloom.store.arrays import Array, Ragged, offsets_of
from tokloom.store.record import Turn
from tokloom.tokenizer.engines import (
    BATCH_SIZE,
    Engine,
    fast_engine,
    reference_engine,
    repays_loading,
    run_fast,
)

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


# A byte-level vocabulary writes these bytes as the characters from U+0100 on, and all others as Latin-1.
_INVISIBLE = (*range(33), *range(127, 161), 173)
_TO_LATIN_1 = {256 + number: byte for number, byte in enumerate(_INVISIBLE)}
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


class SpanEncoder:
    def __init__(self, reference: Any, escaper: Escaper, written: Collection[str]) -> None:
        """`written` are the added tokens that the template may write."""
        self._reference, self._escaper, self._written = reference, escaper, written
        self._added = {
            number: token.content for number, token in reference.get_added_tokens_decoder().items()
        }
        self._headers = {number for number, token in self._added.items() if token.strip()}
        self._is_byte_level = "ByteLevel" in repr(reference.pre_tokenizer)
        # By id, and filled in as ids are met: the token's length in bytes times 256, plus its first byte.
        self._spellings = np.zeros(0, np.int32)

    def encode(
        self, texts: Sequence[str], spans: Sequence[Sequence[Span]], fast: bool, notes: list[str]
    ) -> list[tuple[Array, Array]]:
        """For each text its ids, and which of them lie in its spans. Remarks for the log go to `notes`."""
        done: dict[int, tuple[Array, Array]] = {}
        chosen = [at for at, text in enumerate(texts) if BREAK not in text] if fast else []
        if chosen and repays_loading(texts):
            quick, refusal = self._fast
            notes += [refusal] if refusal else []
            plain = [texts[at] for at in chosen]
            if ids := quick and run_fast(quick, reference_engine(self._reference), plain, BATCH_SIZE, notes):
                mask, is_spelt = self._by_bytes(plain, [spans[at] for at in chosen], ids)
                entries = zip(chosen, pairwise(ids.offsets.tolist()), is_spelt.tolist(), strict=True)
                done = {at: (ids.values[a:b], mask[a:b]) for at, (a, b), is_exact in entries if is_exact}
        return [done.get(at) or self._by_reference(text, spans[at]) for at, text in enumerate(texts)]

    @cached_property
    def _fast(self) -> tuple[Engine | None, str | None]:
        return fast_engine(self._reference.to_str(), self._reference, self._written)

    def _by_reference(self, text: str, spans: Sequence[Span]) -> tuple[Array, Array]:
        ids, encoding = self._escaper.encode(text)
        starts, stops = np.array(encoding.offsets, np.int64).reshape(-1, 2).T.copy()
        return ids, self._covered(ids, starts, stops, np.array(spans, np.int64).reshape(-1, 2))

    def _by_bytes(self, texts: list[str], spans: list[Sequence[Span]], ids: Ragged) -> tuple[Array, Array]:
        """The mask of all tokens, and for each text whether its tokens spell it, so that its mask holds."""
        encoded = [text.encode() for text in texts]
        data, text_edges = np.frombuffer(b"".join([*encoded, b" "]), np.uint8), _edges(encoded)
        spellings = self._spelt(ids.values)
        edges = offsets_of(spellings >> 8)
        drift = edges[ids.offsets] - text_edges  # from the texts before each, whose tokens did not add up
        is_spelt = np.diff(drift) == 0
        in_data = edges[:-1] - np.repeat(drift[:-1], ids.lengths) if drift.any() else edges[:-1]
        wrong = np.flatnonzero(data.take(in_data, mode="clip") != spellings.astype(np.uint8))
        is_spelt[ids.offsets.searchsorted(wrong, "right") - 1] = False

        owners = np.repeat(np.arange(len(texts)), list(map(len, spans)))
        characters = np.array(list(chain.from_iterable(spans)), np.int64).reshape(-1, 2)
        in_bytes = _byte_offsets(data, characters + _edges(texts)[owners, None]) + drift[owners, None]
        return self._covered(ids.values, edges[:-1], edges[1:], in_bytes[is_spelt[owners]]), is_spelt

    def _spelt(self, ids: Array) -> Array:
        if (missing := int(ids.max(initial=0)) + 1 - len(self._spellings)) > 0:
            self._spellings = np.pad(self._spellings, (0, missing))
        spellings: Array = self._spellings.take(ids)
        if len(new := np.flatnonzero(spellings == 0)):
            for number in set(ids[new].tolist()):
                spelling = self._bytes_of(number) or b"?"
                self._spellings[number] = len(spelling) << 8 | spelling[0]
            spellings[new] = self._spellings[ids[new]]
        return spellings

    def _bytes_of(self, number: int) -> bytes:
        """What a token most likely stands for. A wrong reading only leaves its texts to the reference."""
        if self._added.get(number, "").strip("▁"):  # Gemma lists its runs of spaces as added tokens too
            return str(self._added[number]).encode()
        token: str = self._reference.id_to_token(number)
        if self._is_byte_level:
            return token.translate(_TO_LATIN_1).encode("latin-1", "replace")
        byte = _BYTE_TOKEN.fullmatch(token)
        return bytes.fromhex(byte[1]) if byte else token.replace("▁", " ").encode()

    def _covered(self, ids: Array, starts: Array, stops: Array, spans: Array) -> Array:
        """The tokens that overlap a span, but for a header that has swallowed the white space after it."""
        mask, spans = np.zeros(len(ids), bool), spans[spans[:, 0] < spans[:, 1]]
        firsts, lasts = stops.searchsorted(spans[:, 0], "right"), starts.searchsorted(spans[:, 1])
        for start, first, last in zip(spans[:, 0].tolist(), firsts.tolist(), lasts.tolist(), strict=True):
            is_header = first < last and starts[first] < start and int(ids[first]) in self._headers
            mask[first + 1 if is_header else first : last] = True
        return mask


def _edges(texts: Sequence[str] | Sequence[bytes]) -> Array:
    return offsets_of(list(map(len, texts)))


def _byte_offsets(data: Array, characters: Array) -> Array:
    """Where these characters start in a text's UTF-8."""
    continuations = np.flatnonzero(data.view(np.int8) < -64)
    characters_before = continuations - np.arange(len(continuations))
    offsets: Array = characters + characters_before.searchsorted(characters, "right")
    return offsets
