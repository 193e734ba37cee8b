"""Conversations to ids, with a loss mask and a slot where each image goes.

The whole conversation is rendered and tokenised at once, as the model's own code does. The answers are
found by rendering it again with marks around them, and reach the tokens through character offsets.
"""

import json
import re
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import msgspec
import numpy as np

from tokloom.core.arrays import Array
from tokloom.core.errors import RecordError, UserError
from tokloom.core.record import Conversation, Turn
from tokloom.text.template import OWN_IMAGE, Message, compile_template
from tokloom.text.tokenizer import Loadable, Tokenizer, from_definition, read_definition

# Noncharacters, which Unicode sets aside for a program's own use.
OPEN, CLOSE, BREAK = "\ufdec", "\ufded", "\ufdee"
RESERVED = re.compile(f"[{OPEN}{CLOSE}{BREAK}{OWN_IMAGE}]")
SLOT = "<\ufdd0image\ufdd1>"

Span = tuple[int, int]


class Chat(NamedTuple):
    ids: Array  # int64 (n,), without the images
    mask: Array  # bool (n,): true where the model is to learn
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
        self._slot = self._reference.token_to_id(SLOT)

    def encode(self, conversation: Conversation, train_on: str, max_len: int | None) -> Chat:
        """Cut to `max_len` ids after the last whole exchange that fits, else inside the first answer."""
        conversation = self._escaped(self.template.adapt(self._unreserved(conversation)))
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
                low, high, fits = (
                    (middle + 1, high, chat) if len(chat.ids) <= max_len else (low, middle, fits)
                )
            chat = fits or Chat(chat.ids[:max_len], chat.mask[:max_len], chat.slots[chat.slots < max_len])
        if not chat.mask[1:].any():
            why = "text_max_len ends before the first answer" if whole.mask[1:].any() else "no assistant turn"
            raise RecordError(f"nothing to learn: {why}")
        return chat._replace(cut=len(whole.ids) - len(chat.ids))

    def _encode(self, conversation: Conversation, train_on: str) -> Chat:
        turns = conversation.turns
        tools = [_as_function(tool) for tool in conversation.tools] or None
        messages = [self.template.message(turn) for turn in turns]
        text = self._render(messages, tools)
        reference = self._guarded if BREAK in text else self._reference
        encoding = reference.encode(text, add_special_tokens=False)
        ids = np.array(encoding.ids, np.int64)
        mask = np.full(len(ids), train_on == "all")
        if train_on != "all":
            starts, stops = np.array(encoding.offsets, np.int64).reshape(-1, 2).T
            answers = [at for at, turn in enumerate(turns) if turn.role == "assistant"]
            answers = answers[-1:] if train_on == "last" else answers
            spans = self._marked(text, turns, messages, tools, answers)
            for start, stop in spans or [self._by_prefix(text, messages, tools, at) for at in answers]:
                mask |= (stops > start) & (starts < stop)
        head = self.tokenizer.head
        if self.tokenizer.template_takes_head and tuple(ids[: len(head)]) != head:
            ids, mask = np.insert(ids, 0, head), np.insert(mask, 0, [False] * len(head))
        is_slot = ids == self._slot
        images = sum(turn.parts.count(None) for turn in turns)
        if is_slot.sum() != images:
            raise RecordError(f"the chat template lost an image: it placed {is_slot.sum()} of {images}")
        return Chat(ids[~is_slot], mask[~is_slot], np.flatnonzero(is_slot) - np.arange(images))

    def _render(self, messages: list[Message], tools: list[Any] | None, prompt: bool = False) -> str:
        return self.template.render(messages, tools, prompt).replace(self.template.image, SLOT)

    def _marked(
        self,
        text: str,
        turns: tuple[Turn, ...],
        messages: list[Message],
        tools: list[Any] | None,
        answers: list[int],
    ) -> list[Span] | None:
        """Each answer with its end token, or None if marks change what the template does."""
        if any(turns[at].calls for at in answers):
            return None
        for trimmed in (False, True):
            marked = list(messages)
            for at in answers:
                marked[at] = self.template.message(_mark(turns[at], trimmed))
            pieces = re.split(f"[{OPEN}{CLOSE}]", self._render(marked, tools))
            if len(pieces) == 2 * len(answers) + 1 and "".join(pieces) == text:
                edges = np.cumsum([len(piece) for piece in pieces[:-1]]).reshape(-1, 2).tolist()
                return [(start, self._past_end_token(text, stop)) for start, stop in edges]
        return None

    def _past_end_token(self, text: str, stop: int) -> int:
        found = self._end_token.match(text, stop)
        return found.end() if found else stop

    def _by_prefix(self, text: str, messages: list[Message], tools: list[Any] | None, at: int) -> Span:
        """An answer as what its turn adds to the prompt before it; slower, but it covers tool calls."""
        prompt, through = self._render(messages[:at], tools, True), self._render(messages[: at + 1], tools)
        if not (text.startswith(through.rstrip()) and through.startswith(prompt)):
            raise RecordError("the chat template rewrites earlier turns, so the answers cannot be found")
        return len(prompt), len(through.rstrip())

    def _unreserved(self, conversation: Conversation) -> Conversation:
        if found := RESERVED.search(msgspec.json.encode(conversation).decode()):
            raise RecordError(f"holds a noncharacter that tokloom reserves: U+{ord(found[0]):X}")
        return conversation

    def _escaped(self, conversation: Conversation) -> Conversation:
        """With each special token's string broken, so that `_guarded` reads it as text."""

        def escape(value: Any) -> Any:
            if isinstance(value, str):
                return self._special.sub(lambda match: BREAK.join(match[0]), value)
            if isinstance(value, dict):
                return {escape(key): escape(item) for key, item in value.items()}
            return [escape(item) for item in value] if isinstance(value, list | tuple) else value

        return msgspec.convert(escape(msgspec.to_builtins(conversation)), Conversation)

    @cached_property
    def _guarded(self) -> Any:
        """The reference, matching special tokens in the raw text and only then dropping the breaks."""
        parsed = json.loads(self._definition)
        special = {token["content"] for token in parsed["added_tokens"] if token["special"]}
        for token in parsed["added_tokens"]:
            token["normalized"] &= not token["special"]
        drop = {"type": "Replace", "pattern": {"String": BREAK}, "content": ""}
        parsed["normalizer"] = {
            "type": "Sequence",
            "normalizers": [drop, *filter(None, [parsed["normalizer"]])],
        }
        if parsed["model"]["type"] == "Unigram":
            # Its vocabulary spells the special tokens too; at this score letters always win.
            parsed["model"]["vocab"] = [
                [piece, -1e9 if piece in special else score] for piece, score in parsed["model"]["vocab"]
            ]
        return self._with_slot(json.dumps(parsed))

    @staticmethod
    def _with_slot(definition: str) -> Any:
        reference = from_definition(definition)
        reference.add_special_tokens([SLOT])
        return reference


def _as_function(tool: Any) -> Any:
    """A tool's definition in the form that templates take."""
    return (
        tool if not isinstance(tool, dict) or "function" in tool else {"type": "function", "function": tool}
    )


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
    return Turn(turn.role, tuple(parts))


def chat_tokenizer(loadable: Loadable) -> ChatTokenizer:
    """One for each tokenizer and process."""
    return _chat_tokenizer(msgspec.json.encode(loadable.tokenizer), loadable.place)


@lru_cache(maxsize=4)
def _chat_tokenizer(description: bytes, place: str) -> ChatTokenizer:
    return ChatTokenizer(Loadable(msgspec.json.decode(description, type=Tokenizer), place))
