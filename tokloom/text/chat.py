"""Tokenises conversations, with a loss mask and a slot where each image goes.

The whole conversation is rendered and tokenised at once, as the model's own code does. The answers' spans in
the text reach the tokens through character offsets.
"""

from functools import lru_cache
from typing import NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace

from tokloom.core.errors import RecordError, UserError
from tokloom.store.arrays import Array
from tokloom.store.record import Conversation, Turn
from tokloom.text.adapting import adapt
from tokloom.text.answers import Answers, Edges, edges_of
from tokloom.text.escapes import BREAK, Escaper, with_slot
from tokloom.text.findings import Changed, Finding
from tokloom.text.losses import dropped
from tokloom.text.rendering import Rendered, Span, Tools
from tokloom.text.template import OWN_IMAGE, Template, compile_template
from tokloom.text.tokenizer import Loadable, Tokenizer, read_definition


class Chat(NamedTuple):
    ids: Array  # int64 (n,), without the images
    mask: Array  # bool (n,): true for supervised tokens
    slots: Array  # int64 (images,): the index in `ids` before which each image goes
    cut: int = 0  # tokens lost to the length limit
    findings: tuple[Finding, ...] = ()


class Prepared(NamedTuple):
    """A conversation as its template takes it."""

    template: Template
    edges: Edges
    turns: list[Turn]
    tools: Tools


class ChatTokenizer:
    def __init__(self, loadable: Loadable) -> None:
        self.tokenizer = tokenizer = loadable.tokenizer
        if tokenizer.backend in ("python", "function"):
            raise UserError(
                "tokenise.tokenizer: conversations need offsets, which this tokenizer does not give; "
                "use one with a tokenizer.json"
            )
        definition = read_definition(loadable.place)
        reference = with_slot(definition)
        self._slot, self._added = reference.token_to_id(OWN_IMAGE), reference.get_added_tokens_decoder()
        special = {token.content for token in self._added.values() if token.special}
        special |= {*tokenizer.special_tokens.values(), *tokenizer.matched_tokens}
        added = sorted(special | {token.content for token in self._added.values()})

        def compiled(source: str | None) -> tuple[Template, Edges]:
            template = compile_template(source, tokenizer.template_variables, added)
            return template, edges_of(template, added, special, tokenizer.special_tokens.get("eos_token", ""))

        self._usual = compiled(tokenizer.chat_template)
        self._for_tools = compiled(tokenizer.tool_template) if tokenizer.tool_template else self._usual
        self.image_markup = self._usual[0].image
        escaped = special - set(tokenizer.matched_tokens) | {self.image_markup}
        self._escaper = Escaper(definition, reference, escaped)

    def prepare(self, conversation: Conversation, findings: list[Finding]) -> Prepared:
        template, edges = self._for_tools if conversation.tools else self._usual
        return Prepared(template, edges, *adapt(template, conversation, findings))

    def encode(self, conversation: Conversation, train_on: str, max_len: int | None) -> Chat:
        """Cut to `max_len` ids after the last whole exchange that fits, else inside the first answer."""
        findings: list[Finding] = []
        prepared = self.prepare(self._escaper.escaped(_flagged(conversation, train_on), findings), findings)
        chat = whole = self._encode(prepared, train_on)
        if max_len is not None and len(whole.ids) > max_len:
            chat = self._shortened(prepared, train_on, max_len) or whole
            chat = Chat(chat.ids[:max_len], chat.mask[:max_len], chat.slots[chat.slots < max_len], *chat[3:])
        if not chat.mask[1:].any():
            why = "text_max_len ends before the first answer" if whole.mask[1:].any() else "no answer"
            is_marked = any(turn.role == "assistant" and turn.supervised is False for turn in prepared.turns)
            why = "no answer is marked as supervised" if why == "no answer" and is_marked else why
            raise RecordError(f"nothing to learn: {why}")
        shown = (one._replace(example=one.example.replace(BREAK, "")) for one in (*findings, *chat.findings))
        return chat._replace(cut=len(whole.ids) - len(chat.ids), findings=tuple(shown))

    def _shortened(self, prepared: Prepared, train_on: str, max_len: int) -> Chat | None:
        """The most exchanges that fit, or else the first; None if there is no answer."""
        turns = prepared.turns
        ends = [at + 1 for at, turn in enumerate(turns) if turn.role == "assistant"]
        # An exchange ends with an answer; a call whose result is cut off is only a last resort.
        ends = [end for end in ends if end == len(turns) or turns[end].role == "user"] or ends
        low, high, fits, chat = 0, len(ends), None, None
        while low < high:
            middle = (low + high) // 2
            chat = self._encode(prepared._replace(turns=turns[: ends[middle]]), train_on)
            if len(chat.ids) <= max_len:
                low, fits = middle + 1, chat
            else:
                high = middle
        return fits or chat

    def rendered(self, prepared: Prepared) -> tuple[Answers, str]:
        """The text, with OWN_IMAGE for each image, and the stop token that was appended to it."""
        template, edges, turns, tools = prepared
        messages, (before, after) = template.messages(turns), self.tokenizer.around_image
        # A template that prints a Python object spells a break out.
        replacements = {template.image: OWN_IMAGE, OWN_IMAGE: before + OWN_IMAGE + after, r"\ufdee": BREAK}

        def prefixes(count: int, prompt: bool) -> Rendered:
            return template.renderer.render(messages[:count], tools, prompt, replacements)

        answers = Answers(edges, turns, prefixes(len(turns), False), prefixes)
        if stop := answers.missing_stop():
            answers.close(stop)
        return answers, stop

    def _encode(self, prepared: Prepared, train_on: str) -> Chat:
        turns, (answers, stop) = prepared.turns, self.rendered(prepared)
        ids, encoding = self._escaper.encode(answers.rendered.text)
        findings = [Finding(Changed.STOP_APPENDED, stop)] if stop else []
        mask, exceptions = np.full(len(ids), train_on == "all"), _exceptions(turns, train_on)
        if not all(_is_blank(turns[at]) for at in exceptions):
            offsets = np.array(encoding.offsets, np.int64).reshape(-1, 2).T.copy()
            for at in exceptions:
                span, has_stop = answers.generated(at)
                mask[self._tokens_in(span, ids, offsets)] = train_on != "all"
                if not has_stop and train_on != "all":
                    findings.append(Finding(Changed.NO_STOP, answers.rendered.text[slice(*span)]))
        supervised = set(exceptions)
        if train_on == "all":
            supervised = {at for at, turn in enumerate(turns) if turn.role == "assistant"} - supervised
        findings += dropped(turns, prepared.tools, answers.rendered, supervised)

        bos = self.tokenizer.head
        if self.tokenizer.template_takes_head and tuple(ids[: len(bos)]) != bos:
            ids, mask = np.insert(ids, 0, bos), np.insert(mask, 0, [False] * len(bos))
        is_slot = ids == self._slot
        images = sum(turn.parts.count(None) for turn in turns)
        if is_slot.sum() != images:
            raise RecordError(f"the chat template lost an image: it placed {is_slot.sum()} of {images}")
        slots = np.flatnonzero(is_slot) - np.arange(images)
        return Chat(ids[~is_slot], mask[~is_slot], slots, 0, tuple(findings))

    def _tokens_in(self, span: Span, ids: Array, offsets: Array) -> slice:
        """Those that overlap it, but for a header that has swallowed the white space after it."""
        (start, stop), (starts, stops) = span, offsets
        first = int(stops.searchsorted(start, "right"))
        if first < len(ids) and starts[first] < start and (token := self._added.get(int(ids[first]))):
            first += bool(token.content.strip())
        return slice(first, int(starts.searchsorted(stop)) if start < stop else first)


def _flagged(conversation: Conversation, train_on: str) -> Conversation:
    """With the answers inside its prompt marked as context, unless all text is to be supervised."""
    if not conversation.prompt or train_on == "all":
        return conversation
    prompt, rest = conversation.turns[: conversation.prompt], conversation.turns[conversation.prompt :]
    return Conversation((*(replace(turn, supervised=False) for turn in prompt), *rest), conversation.tools)


def _exceptions(turns: list[Turn], train_on: str) -> list[int]:
    """The turns that are supervised or, under `all`, those that are not."""
    if train_on == "all":
        return [at for at, turn in enumerate(turns) if turn.supervised is False]
    flags = (turn.role == "assistant" if turn.supervised is None else turn.supervised for turn in turns)
    supervised = [at for at, flag in enumerate(flags) if flag]
    return supervised[-1:] if train_on == "last" else supervised


def _is_blank(turn: Turn) -> bool:
    return not (turn.calls or turn.reasoning) and not any(part is None or part.strip() for part in turn.parts)


def chat_tokenizer(loadable: Loadable) -> ChatTokenizer:
    """One for each tokenizer and process."""
    return _chat_tokenizer(msgspec.json.encode(loadable.tokenizer), loadable.place)


@lru_cache(maxsize=4)
def _chat_tokenizer(description: bytes, place: str) -> ChatTokenizer:
    return ChatTokenizer(Loadable(msgspec.json.decode(description, type=Tokenizer), place))
