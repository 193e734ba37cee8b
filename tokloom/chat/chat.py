"""Tokenises conversations, with a loss mask and a slot where each medium goes.

`contexts.py` gives a conversation's examples as text. Each is tokenised at once, as the model's own code
does, and its answers' spans reach the tokens through their offsets.
"""

import dataclasses
import re
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace

from tokloom.chat.adapting import adapt
from tokloom.chat.contexts import Answer, Conversation, Text
from tokloom.chat.edges import Edges, edges_of
from tokloom.chat.escapes import BREAK, Escaper, with_slot
from tokloom.chat.findings import NO_ANSWER, Changed, Finding, Outcome, SequenceIds
from tokloom.chat.loss_mask import Masked, SpanEncoder
from tokloom.chat.rendering import NO_TEMPLATE, Span
from tokloom.chat.shapes import Shapes
from tokloom.chat.template import OWN_IMAGE, SLOTS, Template, compile_template
from tokloom.core.errors import RecordError, UserError
from tokloom.media.modalities import MODALITIES
from tokloom.store.arrays import Array
from tokloom.store.record import RecordSequence, Turn, media_in, text_of, with_reasoning_apart
from tokloom.tokenizer.tokenizer import Loadable, Tokenizer, read_definition

# In place of a `train_on`: nothing is supervised. The first adds the generation prompt.
PROMPT, WHOLE = "prompt", "whole"

_NO_SLOTS = np.empty(0, np.int64)


class Mode(NamedTuple):
    train_on: str = "assistant"
    max_len: int | None = None
    fast: bool = False  # which can raise Disagreement
    may_split: bool = True  # otherwise a conversation is one sequence, tokenised in one piece
    formatted: bool = False  # no template is applied, and special tokens are matched
    plain_prompts: bool = False  # the source's prompts are strings, and not messages


class _Format(NamedTuple):
    template: Template
    edges: Edges
    replacements: dict[str, str]


class _Draft(NamedTuple):
    """An example that is yet to be tokenised."""

    text: str
    spans: list[Span]  # what is supervised, the answers first; under `all`, what is not
    answers: list[Answer]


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
        self._around = {"image": tokenizer.around_image, **tokenizer.around_clips}
        self._first_slot, tokens = (
            reference.token_to_id(OWN_IMAGE),
            reference.get_added_tokens_decoder().values(),
        )
        self._special = {token.content for token in tokens if token.special}
        self._special |= {*tokenizer.special_tokens.values(), *tokenizer.matched_tokens}
        self._added = sorted(self._special | {token.content for token in tokens})
        self._shapes = Shapes()
        self._usual = self._compiled(tokenizer.chat_template)
        self._for_tools = self._compiled(tokenizer.tool_template) if tokenizer.tool_template else self._usual
        self.image_markup = self._usual.template.image
        escaped = self._special - set(tokenizer.matched_tokens) | {*self._usual.template.markups.values()}
        self._escaper = Escaper(definition, reference, escaped)
        written = f"{tokenizer.templates} {tokenizer.template_variables} {self._around}"
        written += "".join(SLOTS[kind] for kind in self._around)
        self._spans = SpanEncoder(
            definition, reference, self._escaper, [one for one in self._added if one in written]
        )

    def _compiled(self, source: str | None) -> _Format:
        tokenizer, replacements = self.tokenizer, dict[str, str]()
        template = compile_template(source, tokenizer.template_variables, self._added, tokenizer.around_clips)
        edges = edges_of(template, self._added, self._special, tokenizer.special_tokens.get("eos_token", ""))
        for kind, (before, after) in self._around.items():
            replacements |= {template.markups[kind]: SLOTS[kind], SLOTS[kind]: before + SLOTS[kind] + after}
        # A template that prints a Python object spells a break out.
        return _Format(template, edges, replacements | {r"\ufdee": BREAK})

    @cached_property
    def _bare(self) -> _Format:
        return self._compiled(NO_TEMPLATE)

    def _format(self, conversation: RecordSequence, mode: Mode, findings: list[Finding]) -> _Format:
        if mode.formatted:
            return self._bare
        if mode.plain_prompts and not self.tokenizer.chat_template and conversation.is_plain_prompt:
            findings.append(Finding(Changed.NO_TEMPLATE, text_of(conversation.turns[0].parts)))
            return self._bare
        return self._for_tools if conversation.tools else self._usual

    def prepare(
        self, conversation: RecordSequence, mode: Mode, findings: list[Finding], escape: bool = True
    ) -> Conversation:
        """As its template takes it. With `escape`, a special token's string in it stays text."""
        template, edges, replacements = self._format(conversation, mode, findings)
        conversation = _flagged(conversation, mode.train_on)
        if not mode.formatted:
            conversation = self._with_reasoning_apart(template, conversation)
        if escape:
            conversation = self._escaper.escaped(conversation, mode.formatted)
        variables = conversation.template_kwargs
        if variables:
            read = template.renderer.variables - self.tokenizer.special_tokens.keys()
            findings += [Finding(Changed.UNREAD_KWARG, name) for name in variables if name not in read]
            variables = {name: value for name, value in variables.items() if name in read}
        turns, tools = adapt(template, conversation, findings)
        return Conversation(template, edges, replacements, turns, tools, variables or None)

    def _with_reasoning_apart(self, template: Template, conversation: RecordSequence) -> RecordSequence:
        """A template that has no place for reasoning would only get the block back, with other spacing."""
        has_place = template.reasoning or template.strips_reasoning or "<think>" in self._special
        if not has_place and template.text_beside_calls:
            return conversation
        turns = list(conversation.turns)
        for at, turn in enumerate(turns):
            is_answer = turn.role == "assistant" and not (turn.prefill or turns[at - 1].prefill)
            if is_answer and (has_place or turn.calls):
                turns[at] = with_reasoning_apart(turn)
        return replace(conversation, turns=tuple(turns))

    def encode(self, conversation: RecordSequence, mode: Mode) -> list[SequenceIds]:
        """As `encode_all`, but it raises for a conversation that cannot be used."""
        (examples,), _ = self.encode_all([conversation], mode)
        if isinstance(examples, RecordError):
            raise examples
        return examples

    def encode_all(
        self, conversations: Sequence[RecordSequence], mode: Mode
    ) -> tuple[list[Outcome], list[str]]:
        """Each conversation's examples, and notes for the log.

        One that has an example of more than `max_len` ids is cut after the last whole exchange that fits,
        else inside the first.
        """
        results, notes = dict[int, Outcome](), list[str]()
        prepared, findings = dict[int, Conversation](), dict[int, list[Finding]]()
        suspects = self._escaper.suspects(conversations)
        for at, conversation in enumerate(conversations):
            findings[at] = []
            try:
                prepared[at] = self.prepare(conversation, mode, findings[at], at in suspects)
            except RecordError as error:
                results[at] = error
        wholes = self._encode(prepared, mode, notes)
        shortened = {}
        if mode.max_len is not None:
            too_long = {at: prepared[at] for at, whole in wholes.items() if _longest(whole) > mode.max_len}
            shortened = self._shortened(too_long, mode.max_len, mode, notes)
        for at, whole in wholes.items():
            kept = shortened.get(at, whole)
            if not (isinstance(kept, RecordError) or isinstance(whole, RecordError)):
                kept = _finished(kept, whole, mode, findings[at]) or _nothing_to_learn(
                    whole, prepared[at].turns
                )
            results[at] = kept
        return [results[at] for at in range(len(results))], notes

    def encode_prepared(self, talk: Conversation, mode: Mode) -> list[SequenceIds]:
        """Its examples, whatever their length."""
        outcome = self._encode({0: talk}, mode, [])[0]
        if isinstance(outcome, RecordError):
            raise outcome
        return outcome

    def _shortened(
        self, too_long: dict[int, Conversation], max_len: int, mode: Mode, notes: list[str]
    ) -> dict[int, Outcome]:
        """The most exchanges that fit, or else the first. All are bisected at once, a batch for each step."""
        untried = {at: exchange_ends(talk.turns) for at, talk in too_long.items()}
        best, fitting = dict[int, Outcome](), set[int]()
        while untried := {at: ends for at, ends in untried.items() if ends}:
            trials = {
                at: dataclasses.replace(too_long[at], turns=too_long[at].turns[: ends[len(ends) // 2]])
                for at, ends in untried.items()
            }
            for at, outcome in self._encode(trials, mode, notes).items():
                ends, middle = untried[at], len(untried[at]) // 2
                if isinstance(outcome, RecordError):
                    best[at], untried[at] = outcome, []
                elif _longest(outcome) <= max_len:
                    best[at], untried[at] = outcome, ends[middle + 1 :]
                    fitting.add(at)
                else:
                    best[at], untried[at] = best[at] if at in fitting else outcome, ends[:middle]
        return best

    def _encode(self, talks: dict[int, Conversation], mode: Mode, notes: list[str]) -> dict[int, Outcome]:
        drafts, results = dict[int, list[_Draft]](), dict[int, Outcome]()
        findings = {at: list[Finding]() for at in talks}
        for at, talk in talks.items():
            try:
                drafts[at] = self._drafts(talk, mode, findings[at])
            except RecordError as error:
                results[at] = error
        flat = [draft for listed in drafts.values() for draft in listed]
        encoded = iter(
            self._spans.encode([one.text for one in flat], [one.spans for one in flat], mode.fast, notes)
        )
        for at, listed in drafts.items():
            is_bare = talks[at].template.renderer.source == NO_TEMPLATE
            takes_head = self.tokenizer.template_takes_head or is_bare
            examples = []
            for draft in listed:
                whole = next(encoded)
                for text, masked in (
                    self._at_token_starts(draft, whole, talks[at], is_bare)
                    if mode.may_split
                    else [(draft.text, whole)]
                ):
                    examples.append(self._sequence(text, masked, mode.train_on == "all", takes_head))
                    if self.tokenizer.around_clips:
                        examples[-1] = examples[-1]._replace(moves=_moves(text, talks[at].turns))
            if findings[at]:
                examples[0] = examples[0]._replace(findings=tuple(findings[at]))
            results[at] = examples
        return results

    def _texts(self, talk: Conversation, mode: Mode, findings: list[Finding]) -> list[Text]:
        """A conversation's examples, with a slot's character for each medium."""
        train_on = mode.train_on
        answers = supervised_answers(talk.turns, train_on)
        if not answers:
            return [talk.whole(train_on == PROMPT, findings)]
        text = self._shapes.example(talk, answers, findings, mode.fast)
        texts = [text] if text else talk.examples(answers, findings)
        later = talk.turns[texts[-1].turns :]
        if later and any(
            turn.supervised or (train_on == "all" and turn.supervised is None) for turn in later
        ):
            texts.append(talk.whole(False, findings))
        return texts

    def _drafts(self, talk: Conversation, mode: Mode, findings: list[Finding]) -> list[_Draft]:
        texts, turns = self._texts(talk, mode, findings), talk.turns
        if len(texts) > 1 and not mode.may_split:
            raise RecordError(
                "the chat template rewrites earlier answers: no one sequence holds a side's answers"
            )
        is_all = mode.train_on == "all"
        flagged = [at for at, turn in enumerate(turns) if turn.supervised is not None]
        if flagged:
            flagged = [
                at for at in _exceptions(turns, mode.train_on) if is_all or turns[at].role != "assistant"
            ]
        drafts, done = [], 0
        for rendered, count, answers in texts:
            for kind in self._around:
                part, what = MODALITIES[kind].part, "an image" if kind == "image" else "a clip"
                media = sum([turn.parts.count(part) for turn in turns[:count]])
                if (placed := rendered.text.count(SLOTS[kind])) != media:
                    raise RecordError(f"the chat template lost {what}: it placed {placed} of {media}")
            spans = [talk.body(rendered, at) for at in flagged if done <= at < count]
            if is_all:
                if done:  # an earlier example has supervised these turns
                    spans.append((0, talk.span(rendered, done - 1)[1]))
                drafts.append(_Draft(rendered.text, spans, []))
            else:
                drafts.append(_Draft(rendered.text, [answer[1:3] for answer in answers] + spans, answers))
            done = count
        return drafts

    def _at_token_starts(
        self, draft: _Draft, whole: Masked, talk: Conversation, is_bare: bool
    ) -> list[tuple[str, Masked]]:
        """An answer can merge with the end of its context, as a line break does with the header's.

        The model would never have those tokens before it. So that answer is tokenised apart, and since later
        contexts do have them, it ends its example. But the template's own white space has merged in every
        answer that the model has learnt: a space that ends its header, or a line break that follows it.
        """
        text, encoder, made, done = draft.text, self._spans, [], 0
        for answer, before in zip(draft.answers, whole.before, strict=False):
            if before == encoder.last_token(answer.ending) or (answer.ending.endswith(" ") and not is_bare):
                continue
            if talk.edges.lead and text.startswith(talk.edges.lead, answer.start):
                continue
            context = encoder.by_reference(text[: answer.start], []).ids
            if np.array_equal(context, whole.ids[: len(context)]):
                continue
            stop = len(text) if answer is draft.answers[-1] else answer.stop
            spans = [span for span in draft.spans if done <= span[0] < stop]
            if apart := encoder.after(text[:stop], spans, answer.start):
                made.append((text[:stop], apart))
                done = stop
        if not made:
            return [(text, whole)]
        rest = [span for span in draft.spans if done <= span[0]]
        return [*made, (text, encoder.by_reference(text, rest))] if rest else made

    def _sequence(self, text: str, masked: Masked, is_inverted: bool, takes_head: bool) -> SequenceIds:
        ids, mask, bos = masked.ids, ~masked.mask if is_inverted else masked.mask, self.tokenizer.head
        if bos and takes_head and tuple(ids[: len(bos)].tolist()) != bos:
            ids, mask = np.concatenate([bos, ids]), np.concatenate([[False] * len(bos), mask])
        if OWN_IMAGE not in text and not self.tokenizer.around_clips:
            return SequenceIds(ids, mask, _NO_SLOTS)
        is_slot = ids >= self._first_slot
        return SequenceIds(ids[~is_slot], mask[~is_slot], np.flatnonzero(is_slot) - np.arange(is_slot.sum()))


def _moves(text: str, turns: list[Turn]) -> Array | None:
    """LLaVA-OneVision's template writes a turn's images before its videos."""
    kinds = [SLOTS[part.media] for turn in turns for part in media_in(turn.parts)]
    waiting = {slot: iter([at for at, kind in enumerate(kinds) if kind == slot]) for slot in SLOTS.values()}
    numbers = [next(waiting[slot]) for slot in re.findall(f"[{''.join(SLOTS.values())}]", text)]
    moves = np.array(numbers, np.int64) - np.arange(len(numbers))
    return moves if moves.any() else None


def _longest(outcome: Outcome) -> int:
    return 0 if isinstance(outcome, RecordError) else max([len(example.ids) for example in outcome])


def _finished(
    kept: list[SequenceIds], whole: list[SequenceIds], mode: Mode, findings: list[Finding]
) -> list[SequenceIds]:
    """Those that have something to learn. `kept` is `whole` or its first exchanges.

    `findings` are from before it was rendered.
    """
    findings += kept[0].findings
    limit = mode.max_len
    is_cut = limit is not None and _longest(whole) > limit
    if is_cut:
        kept = [
            SequenceIds(one.ids[:limit], one.mask[:limit], one.slots[one.slots < limit], moves=one.moves)
            for one in kept
        ]
    if mode.train_on not in (PROMPT, WHOLE):
        kept = [example for example in kept if np.count_nonzero(example.mask[1:])]
    if kept and is_cut:
        lost = sum(len(example.ids) for example in whole) - sum(len(example.ids) for example in kept)
        kept[-1] = kept[-1]._replace(cut=max(lost, 1))
    if kept and findings:
        shown = [one._replace(example=one.example.replace(BREAK, "")) for one in findings]
        kept = [kept[0]._replace(findings=tuple(shown)), *kept[1:]]
    return kept


def _nothing_to_learn(whole: list[SequenceIds], turns: list[Turn]) -> RecordError:
    if any(example.mask[1:].any() for example in whole):
        return RecordError("nothing to learn: text_max_len ends before the first answer")
    if any(turn.role == "assistant" and turn.supervised is False for turn in turns):
        return RecordError("nothing to learn: no answer is marked as supervised")
    return RecordError(NO_ANSWER)


def exchange_ends(turns: list[Turn]) -> list[int]:
    """An exchange ends with an answer; a call whose result is cut off is only a last resort."""
    ends = [at + 1 for at, turn in enumerate(turns) if turn.role == "assistant"]
    return [end for end in ends if end == len(turns) or turns[end].role == "user"] or ends


def _flagged(conversation: RecordSequence, train_on: str) -> RecordSequence:
    """With the answers inside its prompt marked as context, unless all text is to be supervised."""
    if not conversation.prompt or train_on == "all":
        return conversation
    prompt, rest = conversation.turns[: conversation.prompt], conversation.turns[conversation.prompt :]
    return replace(
        conversation, turns=(*(replace(turn, supervised=False) for turn in prompt), *rest), prompt=0
    )


def supervised_answers(turns: list[Turn], train_on: str) -> list[int]:
    """The assistant's turns that are supervised; none if all of those are blank."""
    if train_on == "all":
        chosen = [at for at, turn in enumerate(turns) if turn.supervised is not False]
    else:
        chosen = _exceptions(turns, train_on)
    answers = [at for at in chosen if turns[at].role == "assistant" and not turns[at].prefill]
    for at in answers:
        if not _is_blank(turns[at]):
            return answers
    return []


def _exceptions(turns: list[Turn], train_on: str) -> list[int]:
    """The turns that are supervised or, under `all`, those that are not."""
    if train_on in (PROMPT, WHOLE):
        return []
    if train_on == "all":
        return [at for at, turn in enumerate(turns) if turn.supervised is False]
    supervised = [
        at
        for at, turn in enumerate(turns)
        if turn.supervised or (turn.supervised is None and turn.role == "assistant")
    ]
    return supervised[-1:] if train_on == "last" else supervised


def _is_blank(turn: Turn) -> bool:
    return not (turn.calls or turn.reasoning or media_in(turn.parts) or text_of(turn.parts).strip())


def chat_tokenizer(loadable: Loadable) -> ChatTokenizer:
    """One for each tokenizer and process."""
    return _chat_tokenizer(msgspec.json.encode(loadable.tokenizer), loadable.place)


@lru_cache(maxsize=4)
def _chat_tokenizer(description: bytes, place: str) -> ChatTokenizer:
    return ChatTokenizer(Loadable(msgspec.json.decode(description, type=Tokenizer), place))
