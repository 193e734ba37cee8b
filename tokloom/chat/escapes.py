"""Keeps a special token's string in a user's text from becoming that token.

The string is broken up by a noncharacter, which a copy of the tokenizer drops after matching special tokens.
"""

import json
import re
from bisect import bisect_right
from collections.abc import Collection, Sequence
from functools import cached_property
from itertools import accumulate, groupby
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from tokloom.chat.rendering import CLOSE, OPEN
from tokloom.chat.template import SLOTS
from tokloom.core.errors import RecordError
from tokloom.store.arrays import Array
from tokloom.store.record import RecordSequence, Turn, text_of
from tokloom.tokenizer.tokenizer import from_definition

BREAK = "\ufdee"
RESERVED = OPEN, CLOSE, BREAK, *SLOTS.values()


def with_slot(definition: str) -> Any:
    """The reference, with one more token for each kind of medium."""
    reference = from_definition(definition)
    reference.add_special_tokens(list(SLOTS.values()))
    reference.post_processor = None  # which adds no token here, and could only trim the offsets
    return reference


class Escaper:
    def __init__(self, definition: str, reference: Any, special: Collection[str]) -> None:
        self._definition, self._reference = definition, reference
        longest_first = sorted(special, key=lambda text: (-len(text), text))
        self._special = re.compile("|".join(map(re.escape, longest_first)))
        # A pattern with one first character is searched for many times as fast.
        groups = groupby(sorted({*special} - {*RESERVED}), lambda text: text[:1])
        self._by_start = [re.compile("|".join(map(re.escape, texts))) for _, texts in groups]
        # In JSON's bytes. All reserved characters start with the same two.
        self._signs = [re.compile(pattern.pattern.encode()) for pattern in self._by_start]
        self._signs.append(re.compile(OPEN.encode()[:2]))

    def suspects(self, conversations: Sequence[RecordSequence]) -> set[int]:
        """Those that `escaped` might change or refuse, found in one search of them all."""
        written = list(map(msgspec.json.encode, conversations))
        joined, ends = b"".join(written), list(accumulate(map(len, written)))
        found = {bisect_right(ends, match.start()) for sign in self._signs for match in sign.finditer(joined)}
        several = (at for at, one in enumerate(conversations) for turn in one.turns if len(turn.parts) > 1)
        return found.union(several)

    def escaped(self, conversation: RecordSequence, formatted: bool) -> RecordSequence:
        written = msgspec.json.encode(conversation).decode()
        for character in RESERVED:
            if character in written:
                raise RecordError(f"holds a noncharacter that tokloom reserves: U+{ord(character):X}")
        if formatted:
            return conversation
        if [pattern for pattern in self._by_start if pattern.search(written)]:
            conversation = msgspec.convert(self._escape(msgspec.to_builtins(conversation)), RecordSequence)
        if not [turn for turn in conversation.turns if len(turn.parts) > 1]:
            return conversation
        return replace(conversation, turns=tuple(map(self._across_parts, conversation.turns)))

    def _escape(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._special.sub(lambda match: BREAK.join(match[0]), value)
        if isinstance(value, dict):
            return {self._escape(key): self._escape(item) for key, item in value.items()}
        return [self._escape(item) for item in value] if isinstance(value, list | tuple) else value

    def _across_parts(self, turn: Turn) -> Turn:
        """A token's string can also run from one part into the next."""
        if len(turn.parts) < 2 or not self._special.search(text_of(turn.parts)):
            return turn
        parts = (BREAK.join(part) + BREAK if part and isinstance(part, str) else part for part in turn.parts)
        return replace(turn, parts=tuple(parts))

    def encode(self, text: str) -> tuple[Array, Any]:
        """int64 ids, and the `tokenizers.Encoding` that has their offsets."""
        reference, true_ids = self._guarded if BREAK in text else (self._reference, None)
        encoding = reference.encode(text, add_special_tokens=False)
        return np.array(encoding.ids, np.int64) if true_ids is None else true_ids[encoding.ids], encoding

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
        guarded = with_slot(json.dumps(parsed))
        added = guarded.get_added_tokens_decoder()
        true_ids = np.arange(max(*added, max(self._reference.get_added_tokens_decoder())) + 1, dtype=np.int64)
        true_ids[list(added)] = [self._reference.token_to_id(token.content) for token in added.values()]
        return guarded, true_ids
