"""Tokenises conversations, with a loss mask and a slot where each image goes.

The whole conversation is rendered and tokenised at once, as the model's own code does. The answers' spans in
the text reach the tokens through their offsets.
"""

from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace

from tokloom.chat.escapes import BREAK, Escaper, with_slot
from tokloom.chat.findings import NO_ANSWER, Changed, Finding, SequenceIds, dropped
from tokloom.chat.loss_mask import Answers, Edges, SpanEncoder, edges_of
from tokloom.chat.rendering import Rendered, Span, Tools
from tokloom.chat.template import OWN_IMAGE, Template, adapt, compile_template
from tokloom.core.errors import RecordError, UserError
from tokloom.store.arrays import Array
from tokloom.store.record import IMAGE, RecordSequence, Turn, text_of
from tokloom.tokenizer.tokenizer import Loadable, Tokenizer, read_definition

PROMPT = "prompt"  # in place of a `train_on`: nothing is supervised, and the generation prompt is added

_NO_SLOTS = np.empty(0, np.int64)


class Prepared(NamedTuple):
    """A conversation as its template takes it."""

    template: Template
    edges: Edges
    turns: list[Turn]
    tools: Tools


class _Draft(NamedTuple):
    """A conversation that is rendered, and yet to be tokenised."""

    text: str
    spans: list[Span]  # what is supervised or, under `all`, what is not
    images: int
    findings: tuple[Finding, ...]


class _Job(NamedTuple):
    train_on: str
    fast: bool
    notes: list[str]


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
        self._slot, tokens = reference.token_to_id(OWN_IMAGE), reference.get_added_tokens_decoder().values()
        special = {token.content for token in tokens if token.special}
        special |= {*tokenizer.special_tokens.values(), *tokenizer.matched_tokens}
        added = sorted(special | {token.content for token in tokens})

        def compiled(source: str | None) -> tuple[Template, Edges]:
            template = compile_template(source, tokenizer.template_variables, added)
            return template, edges_of(template, added, special, tokenizer.special_tokens.get("eos_token", ""))

        self._usual = compiled(tokenizer.chat_template)
        self._for_tools = compiled(tokenizer.tool_template) if tokenizer.tool_template else self._usual
        self.image_markup = self._usual[0].image
        escaped = special - set(tokenizer.matched_tokens) | {self.image_markup}
        self._escaper = Escaper(definition, reference, escaped)
        written = f"{tokenizer.templates} {tokenizer.template_variables} {tokenizer.around_image} {OWN_IMAGE}"
        self._spans = SpanEncoder(reference, self._escaper, [token for token in added if token in written])

    def prepare(self, conversation: RecordSequence, findings: list[Finding]) -> Prepared:
        template, edges = self._for_tools if conversation.tools else self._usual
        return Prepared(template, edges, *adapt(template, conversation, findings))

    def encode(
        self, conversation: RecordSequence, train_on: str, max_len: int | None, fast: bool = False
    ) -> SequenceIds:
        """As `encode_all`, but it raises for a conversation that cannot be used."""
        (chat,), _ = self.encode_all([conversation], train_on, max_len, fast)
        if isinstance(chat, RecordError):
            raise chat
        return chat

    def encode_all(
        self, conversations: Iterable[RecordSequence], train_on: str, max_len: int | None, fast: bool
    ) -> tuple[list[SequenceIds | RecordError], list[str]]:
        """Each conversation's tokens or why it has none, and notes for the log.

        One of more than `max_len` ids is cut after the last whole exchange that fits, else inside the first
        answer. With `fast` this can raise Disagreement.
        """
        job, results = _Job(train_on, fast, []), dict[int, SequenceIds | RecordError]()
        prepared, findings = dict[int, Prepared](), dict[int, list[Finding]]()
        for at, conversation in enumerate(conversations):
            noted = findings[at] = []
            try:
                escaped = self._escaper.escaped(_flagged(conversation, train_on), noted)
                prepared[at] = self.prepare(escaped, noted)
            except RecordError as error:
                results[at] = error
        wholes = self._encode(prepared, job)
        too_long = {
            at: prepared[at]
            for at, whole in wholes.items()
            if max_len is not None and isinstance(whole, SequenceIds) and len(whole.ids) > max_len
        }
        shortened = self._shortened(too_long, max_len, job) if max_len is not None else {}
        for at, whole in wholes.items():
            chat = shortened.get(at, whole)
            if isinstance(chat, SequenceIds) and isinstance(whole, SequenceIds):
                chat = _finished(chat, whole, max_len, findings[at])
                if train_on != PROMPT and not np.count_nonzero(chat.mask[1:]):
                    chat = _nothing_to_learn(whole, prepared[at].turns)
            results[at] = chat
        return [results[at] for at in range(len(results))], job.notes

    def _shortened(
        self, too_long: dict[int, Prepared], max_len: int, job: _Job
    ) -> dict[int, SequenceIds | RecordError]:
        """The most exchanges that fit, or else the first. All are bisected at once, a batch for each step."""
        untried = {at: _exchange_ends(prepared.turns) for at, prepared in too_long.items()}
        best, fitting = dict[int, SequenceIds | RecordError](), set[int]()
        while untried := {at: ends for at, ends in untried.items() if ends}:
            trials = {
                at: too_long[at]._replace(turns=too_long[at].turns[: ends[len(ends) // 2]])
                for at, ends in untried.items()
            }
            for at, chat in self._encode(trials, job).items():
                ends, middle = untried[at], len(untried[at]) // 2
                if isinstance(chat, RecordError):
                    best[at], untried[at] = chat, []
                elif len(chat.ids) <= max_len:
                    best[at], untried[at] = chat, ends[middle + 1 :]
                    fitting.add(at)
                else:
                    best[at], untried[at] = best[at] if at in fitting else chat, ends[:middle]
        return best

    def rendered(self, prepared: Prepared, prompt: bool = False) -> tuple[Answers, str]:
        """The text, with OWN_IMAGE for each image, and the stop token that was appended to it."""
        template, edges, turns, tools = prepared
        messages, (before, after) = template.messages(turns), self.tokenizer.around_image
        # A template that prints a Python object spells a break out.
        replacements = {template.image: OWN_IMAGE, OWN_IMAGE: before + OWN_IMAGE + after, r"\ufdee": BREAK}

        def prefixes(count: int, prompt: bool) -> Rendered:
            return template.renderer.render(messages[:count], tools, prompt, replacements)

        answers = Answers(edges, turns, prefixes(len(turns), prompt), prefixes)
        if stop := answers.missing_stop():
            answers.close(stop)
        return answers, stop

    def _encode(self, conversations: dict[int, Prepared], job: _Job) -> dict[int, SequenceIds | RecordError]:
        drafts, results = dict[int, _Draft](), dict[int, SequenceIds | RecordError]()
        for at, prepared in conversations.items():
            try:
                drafts[at] = self._draft(prepared, job.train_on)
            except RecordError as error:
                results[at] = error
        texts, spans = [draft.text for draft in drafts.values()], [draft.spans for draft in drafts.values()]
        encoded = self._spans.encode(texts, spans, job.fast, job.notes)
        for (at, draft), (ids, in_spans) in zip(drafts.items(), encoded, strict=True):
            results[at] = self._chat(draft, ids, ~in_spans if job.train_on == "all" else in_spans)
        return results

    def _draft(self, prepared: Prepared, train_on: str) -> _Draft:
        turns, (answers, stop) = prepared.turns, self.rendered(prepared, train_on == PROMPT)
        findings = [Finding(Changed.STOP_APPENDED, stop)] if stop else []
        spans, exceptions = [], _exceptions(turns, train_on)
        if not all(_is_blank(turns[at]) for at in exceptions):
            for at in exceptions:
                span, has_stop = answers.generated(at)
                spans.append(span)
                if not has_stop and train_on != "all":
                    findings.append(Finding(Changed.NO_STOP, answers.rendered.text[slice(*span)]))
        supervised = set(exceptions)
        if train_on == "all":
            supervised = {at for at, turn in enumerate(turns) if turn.role == "assistant"} - supervised
        findings += dropped(turns, prepared.tools, answers.rendered, supervised)
        images = sum([turn.parts.count(IMAGE) for turn in turns])
        return _Draft(answers.rendered.text, spans, images, tuple(findings))

    def _chat(self, draft: _Draft, ids: Array, mask: Array) -> SequenceIds | RecordError:
        bos = self.tokenizer.head
        if bos and self.tokenizer.template_takes_head and tuple(ids[: len(bos)].tolist()) != bos:
            ids, mask = np.concatenate([bos, ids]), np.concatenate([[False] * len(bos), mask])
        if not draft.images and OWN_IMAGE not in draft.text:
            return SequenceIds(ids, mask, _NO_SLOTS, 0, draft.findings)
        is_slot = ids == self._slot
        if (placed := is_slot.sum()) != draft.images:
            return RecordError(f"the chat template lost an image: it placed {placed} of {draft.images}")
        slots = np.flatnonzero(is_slot) - np.arange(draft.images)
        return SequenceIds(ids[~is_slot], mask[~is_slot], slots, 0, draft.findings)


def _finished(
    chat: SequenceIds, whole: SequenceIds, max_len: int | None, findings: list[Finding]
) -> SequenceIds:
    """`chat` is `whole` or its first exchanges, and `findings` are those from before it was rendered."""
    ids, mask, slots = chat[:3]
    if max_len is not None and len(whole.ids) > max_len:
        ids, mask, slots = ids[:max_len], mask[:max_len], slots[slots < max_len]
    shown = [one._replace(example=one.example.replace(BREAK, "")) for one in (*findings, *chat.findings)]
    return SequenceIds(ids, mask, slots, len(whole.ids) - len(ids), tuple(shown))


def _nothing_to_learn(whole: SequenceIds, turns: list[Turn]) -> RecordError:
    if whole.mask[1:].any():
        return RecordError("nothing to learn: text_max_len ends before the first answer")
    if any(turn.role == "assistant" and turn.supervised is False for turn in turns):
        return RecordError("nothing to learn: no answer is marked as supervised")
    return RecordError(NO_ANSWER)


def _exchange_ends(turns: list[Turn]) -> list[int]:
    """An exchange ends with an answer; a call whose result is cut off is only a last resort."""
    ends = [at + 1 for at, turn in enumerate(turns) if turn.role == "assistant"]
    return [end for end in ends if end == len(turns) or turns[end].role == "user"] or ends


def _flagged(conversation: RecordSequence, train_on: str) -> RecordSequence:
    """With the answers inside its prompt marked as context, unless all text is to be supervised."""
    if not conversation.prompt or train_on == "all":
        return conversation
    prompt, rest = conversation.turns[: conversation.prompt], conversation.turns[conversation.prompt :]
    return RecordSequence((*(replace(turn, supervised=False) for turn in prompt), *rest), conversation.tools)


def supervised_answers(conversation: RecordSequence, train_on: str) -> list[int]:
    """The indices of the assistant's turns that are supervised, under `assistant` or `last`."""
    turns = list(_flagged(conversation, train_on).turns)
    return [at for at in _exceptions(turns, train_on) if turns[at].role == "assistant"]


def _exceptions(turns: list[Turn], train_on: str) -> list[int]:
    """The turns that are supervised or, under `all`, those that are not."""
    if train_on == PROMPT:
        return []
    if train_on == "all":
        return [at for at, turn in enumerate(turns) if turn.supervised is False]
    flags = (turn.role == "assistant" if turn.supervised is None else turn.supervised for turn in turns)
    supervised = [at for at, flag in enumerate(flags) if flag]
    return supervised[-1:] if train_on == "last" else supervised


def _is_blank(turn: Turn) -> bool:
    return not (turn.calls or turn.reasoning or IMAGE in turn.parts or text_of(turn.parts).strip())


def chat_tokenizer(loadable: Loadable) -> ChatTokenizer:
    """One for each tokenizer and process."""
    return _chat_tokenizer(msgspec.json.encode(loadable.tokenizer), loadable.place)


@lru_cache(maxsize=4)
def _chat_tokenizer(description: bytes, place: str) -> ChatTokenizer:
    return ChatTokenizer(Loadable(msgspec.json.decode(description, type=Tokenizer), place))
