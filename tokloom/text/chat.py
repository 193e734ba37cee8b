"""Tokenises conversations, with a loss mask and a slot where each image goes.

The whole conversation is rendered and tokenised at once, as the model's own code does. The answers are
found by rendering it again with marks around them, and reach the tokens through character offsets.
"""

import json
import re
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace

from tokloom.core.errors import RecordError, UserError
from tokloom.store.arrays import Array
from tokloom.store.record import Conversation, Turn
from tokloom.text.template import OWN_IMAGE, Message, compile_template
from tokloom.text.tokenizer import Loadable, Tokenizer, from_definition, read_definition

# Noncharacters, which Unicode sets aside for a program's own use.
OPEN, CLOSE, BREAK = "\ufdec", "\ufded", "\ufdee"
RESERVED = re.compile(f"[{OPEN}{CLOSE}{BREAK}{OWN_IMAGE}]")

Span = tuple[int, int]
Tools = list[Any] | None


class Chat(NamedTuple):
    ids: Array  # int64 (n,), without the images
    mask: Array  # bool (n,): true for supervised tokens
    slots: Array  # int64 (images,): the index in `ids` before which each image goes
    cut: int = 0  # tokens lost to the length limit


class ChatTokenizer:
    def __init__(self, loadable: Loadable) -> None:
        self.tokenizer = tokenizer = loadable.tokenizer
        if tokenizer.backend in ("python", "function"):
            raise UserError(
                "tokenise.tokenizer: conversations need offsets, which this tokenizer does not give; "
                "use one with a tokenizer.json"
            )
        self.template = compile_template(tokenizer.chat_template, tokenizer.special_tokens)
        self._definition = read_definition(loadable.place)
        self._reference = self._with_slot(self._definition)
        added = self._reference.get_added_tokens_decoder().values()
        special = {token.content for token in added if token.special} | set(tokenizer.special_tokens.values())
        markup = sorted(special | {self.template.image}, key=lambda text: (-len(text), text))
        self._special = re.compile("|".join(map(re.escape, markup)))
        self._end_token = re.compile(rf"\s*(?:{self._special.pattern})")
        self._slot = self._reference.token_to_id(OWN_IMAGE)

    def encode(self, conversation: Conversation, train_on: str, max_len: int | None) -> Chat:
        """Cut to `max_len` ids after the last whole exchange that fits, else inside the first answer."""
        conversation = self._escaped(self.template.adapt(_flagged(_unreserved(conversation), train_on)))
        turns = conversation.turns
        chat = whole = self._encode(conversation, train_on)
        if max_len is not None and len(whole.ids) > max_len:
            ends = [at + 1 for at, turn in enumerate(turns) if turn.role == "assistant"]
            # An exchange ends with an answer; a call whose result is cut off is only a last resort.
            ends = [end for end in ends if end == len(turns) or turns[end].role == "user"] or ends
            low, high, fits = 0, len(ends), None
            while low < high:
                middle = (low + high) // 2
                chat = self._encode(Conversation(turns[: ends[middle]], conversation.tools), train_on)
                if len(chat.ids) <= max_len:
                    low, fits = middle + 1, chat
                else:
                    high = middle
            chat = fits or Chat(chat.ids[:max_len], chat.mask[:max_len], chat.slots[chat.slots < max_len])
        if not chat.mask[1:].any():
            why = "text_max_len ends before the first answer" if whole.mask[1:].any() else "no answer"
            if why == "no answer" and any(
                turn.role == "assistant" and turn.supervised is False for turn in turns
            ):
                why = "no answer is marked as supervised"
            raise RecordError(f"nothing to learn: {why}")
        return chat._replace(cut=len(whole.ids) - len(chat.ids))

    def _encode(self, conversation: Conversation, train_on: str) -> Chat:
        turns = conversation.turns
        tools = [_as_function(tool) for tool in conversation.tools] or None
        messages = [self.template.message(turn) for turn in turns]
        text = self._render(messages, tools)
        reference, true_ids = self._guarded if BREAK in text else (self._reference, None)
        encoding = reference.encode(text, add_special_tokens=False)
        ids = np.array(encoding.ids, np.int64) if true_ids is None else true_ids[encoding.ids]
        mask = np.full(len(ids), train_on == "all")
        answers = _exceptions(turns, train_on)
        if not all(_is_blank(turns[at]) for at in answers):
            starts, stops = np.array(encoding.offsets, np.int64).reshape(-1, 2).T
            spans = self._marked(text, turns, messages, tools, answers)
            for start, stop in spans or [self._by_difference(text, messages, tools, at) for at in answers]:
                mask[(stops > start) & (starts < stop)] = train_on != "all"
        bos = self.tokenizer.head
        if self.tokenizer.template_takes_head and tuple(ids[: len(bos)]) != bos:
            ids, mask = np.insert(ids, 0, bos), np.insert(mask, 0, [False] * len(bos))
        is_slot = ids == self._slot
        images = sum(turn.parts.count(None) for turn in turns)
        if is_slot.sum() != images:
            raise RecordError(f"the chat template lost an image: it placed {is_slot.sum()} of {images}")
        return Chat(ids[~is_slot], mask[~is_slot], np.flatnonzero(is_slot) - np.arange(images))

    def _render(self, messages: list[Message], tools: Tools, prompt: bool = False) -> str:
        return self.template.render(messages, tools, prompt).replace(self.template.image, OWN_IMAGE)

    def _marked(
        self, text: str, turns: tuple[Turn, ...], messages: list[Message], tools: Tools, answers: list[int]
    ) -> list[Span] | None:
        """Each answer with its end token, or None if marks change what the template does."""
        if any(turns[at].calls or turns[at].reasoning for at in answers):
            return None
        for trimmed in (False, True):
            marked = list(messages)
            for at in answers:
                marked[at] = self.template.message(_mark(turns[at], trimmed))
            pieces = re.split(f"[{OPEN}{CLOSE}]", self._render(marked, tools))
            if len(pieces) == 2 * len(answers) + 1 and "".join(pieces) == text:
                boundaries = np.cumsum([len(piece) for piece in pieces[:-1]]).reshape(-1, 2).tolist()
                return [(start, self._past_end_token(text, stop)) for start, stop in boundaries]
        return None

    def _past_end_token(self, text: str, stop: int) -> int:
        match = self._end_token.match(text, stop)
        return match.end() if match else stop

    def _by_difference(self, text: str, messages: list[Message], tools: Tools, at: int) -> Span:
        """An answer as what the text has more than one without it.

        Slower than marks, but it covers tool calls and templates that rewrite answers, as by dropping
        earlier reasoning. Where another answer would change the text around it too, the conversation up to
        that turn shows the boundary.
        """

        def rendered(part: list[Message], prompt: bool = False) -> str:
            with suppress(RecordError):
                return self._render(part, tools, prompt)
            return OPEN  # which no text starts or ends with

        stand_in = self.template.message(Turn(messages[at]["role"], (CLOSE,)))
        before, mark, after = rendered([*messages[:at], stand_in, *messages[at + 1 :]]).partition(CLOSE)
        after = after[self._past_end_token(after, 0) :]
        if not (mark and text.startswith(before)):
            before = rendered(messages[:at], prompt=True)
        if mark and text.endswith(after):
            through = text[: len(text) - len(after)]
        else:
            through = rendered(messages[: at + 1]).rstrip()
        if not (text.startswith(through) and through.startswith(before)):
            raise RecordError("the chat template rewrites other turns, so the answers cannot be found")
        return len(before), len(through)

    def _escaped(self, conversation: Conversation) -> Conversation:
        """With each special token's string broken, so that `_guarded` reads it as text."""

        def escape(value: Any) -> Any:
            if isinstance(value, str):
                return self._special.sub(lambda match: BREAK.join(match[0]), value)
            if isinstance(value, dict):
                return {escape(key): escape(item) for key, item in value.items()}
            return [escape(item) for item in value] if isinstance(value, list | tuple) else value

        def whole(turn: Turn) -> Turn:
            """A token's string can also run from one part into the next."""
            if not self._special.search("".join(part or "" for part in turn.parts)):
                return turn
            return replace(turn, parts=tuple(part and BREAK.join(part) for part in turn.parts))

        escaped = msgspec.convert(escape(msgspec.to_builtins(conversation)), Conversation)
        return Conversation(tuple(map(whole, escaped.turns)), escaped.tools)

    @cached_property
    def _guarded(self) -> tuple[Any, Array]:
        """A reference that drops the breaks only after matching special tokens, and its ids' true values."""
        parsed = json.loads(self._definition)
        for token in parsed["added_tokens"]:
            token["normalized"] &= not self._special.fullmatch(token["content"])
        drop = {"type": "Replace", "pattern": {"String": BREAK}, "content": ""}
        steps = [drop, *filter(None, [parsed["normalizer"]])]
        parsed["normalizer"] = {"type": "Sequence", "normalizers": steps}
        if parsed["model"]["type"] == "Unigram":
            # Its vocabulary spells the special tokens too. Taken out of it, they get new ids.
            for piece in parsed["model"]["vocab"]:
                piece[0] = BREAK + piece[0] if self._special.fullmatch(piece[0]) else piece[0]
        guarded = self._with_slot(json.dumps(parsed))
        added = guarded.get_added_tokens_decoder()
        true_ids = np.arange(max(*added, self.tokenizer.vocab_size) + 1, dtype=np.int64)
        true_ids[list(added)] = [self._reference.token_to_id(token.content) for token in added.values()]
        return guarded, true_ids

    @staticmethod
    def _with_slot(definition: str) -> Any:
        reference = from_definition(definition)
        reference.add_special_tokens([OWN_IMAGE])
        return reference


def _unreserved(conversation: Conversation) -> Conversation:
    if match := RESERVED.search(msgspec.json.encode(conversation).decode()):
        raise RecordError(f"holds a noncharacter that tokloom reserves: U+{ord(match[0]):X}")
    return conversation


def _flagged(conversation: Conversation, train_on: str) -> Conversation:
    """With the answers inside its prompt marked as context, unless all text is to be supervised."""
    if not conversation.prompt or train_on == "all":
        return conversation
    prompt, rest = conversation.turns[: conversation.prompt], conversation.turns[conversation.prompt :]
    return Conversation((*(replace(turn, supervised=False) for turn in prompt), *rest), conversation.tools)


def _exceptions(turns: tuple[Turn, ...], train_on: str) -> list[int]:
    """The turns that are supervised or, under `all`, those that are not."""
    if train_on == "all":
        return [at for at, turn in enumerate(turns) if turn.supervised is False]
    flags = (turn.role == "assistant" if turn.supervised is None else turn.supervised for turn in turns)
    supervised = [at for at, flag in enumerate(flags) if flag]
    return supervised[-1:] if train_on == "last" else supervised


def _is_blank(turn: Turn) -> bool:
    return not (turn.calls or turn.reasoning) and not any(part is None or part.strip() for part in turn.parts)


def _as_function(tool: Any) -> Any:
    """A tool's definition in the form that templates take."""
    is_bare = isinstance(tool, dict) and "function" not in tool
    return {"type": "function", "function": tool} if is_bare else tool


def _mark(turn: Turn, trimmed: bool) -> Turn:
    """The turn between marks; inside its outer white space, for a template that trims that."""
    parts = list(turn.parts or ("",))
    parts = [*([""] if parts[0] is None else []), *parts, *([""] if parts[-1] is None else [])]
    first = parts[0] or ""
    lead = len(first) - len(first.lstrip()) if trimmed else 0
    parts[0] = first[:lead] + OPEN + first[lead:]
    last = parts[-1] or ""
    body = len(last.rstrip()) if trimmed else len(last)
    parts[-1] = last[:body] + CLOSE + last[body:]
    return replace(turn, parts=tuple(parts))


def chat_tokenizer(loadable: Loadable) -> ChatTokenizer:
    """One for each tokenizer and process."""
    return _chat_tokenizer(msgspec.json.encode(loadable.tokenizer), loadable.place)


@lru_cache(maxsize=4)
def _chat_tokenizer(description: bytes, place: str) -> ChatTokenizer:
    return ChatTokenizer(Loadable(msgspec.json.decode(description, type=Tokenizer), place))
