"""Tokenises rendered conversations, and finds the tokens that lie in some spans of their text."""

import re
from collections.abc import Collection, Sequence
from functools import cached_property, lru_cache
from itertools import chain, pairwise
from typing import Any, NamedTuple

import numpy as np

from tokloom.chat.escapes import BREAK, Escaper
from tokloom.chat.rendering import Span
from tokloom.store.arrays import Array, Ragged, offsets_of
from tokloom.tokenizer.engines import (
    BATCH_SIZE,
    fast_engine,
    reference_engine,
    repays_loading,
    run_fast,
)
from tokloom.tokenizer.equivalents import Engine
from tokloom.tokenizer.spelling import BYTE_TOKEN, byte_level_bytes

ACROSS = -1  # in place of the token before a span, where one token lies on both sides of its start


class Masked(NamedTuple):
    ids: Array
    mask: Array  # bool: the tokens that overlap a span
    before: list[int]  # the token before each span


class SpanEncoder:
    def __init__(self, definition: str, reference: Any, escaper: Escaper, written: Collection[str]) -> None:
        """`written` are the added tokens that the template may write."""
        self._reference, self._escaper, self._written = reference, escaper, written
        self._definition, self._added = definition, reference.get_added_tokens_decoder()
        self._headers = {number for number, token in self._added.items() if token.content.strip()}
        self._anchors = {
            number: token
            for number, token in self._added.items()
            if token.content in written and not (token.normalized and reference.normalizer)
        }
        self._is_byte_level = "ByteLevel" in repr(reference.pre_tokenizer)
        # By id, and filled in as ids are met: the token's length in bytes times 256, plus its first byte.
        self._spellings = np.zeros(0, np.int32)
        self.last_token = lru_cache(maxsize=1024)(self._last_token)

    def encode(
        self, texts: Sequence[str], spans: Sequence[Sequence[Span]], fast: bool, notes: list[str]
    ) -> list[Masked]:
        """Remarks for the log go to `notes`."""
        done: dict[int, Masked] = {}
        chosen = [at for at, text in enumerate(texts) if BREAK not in text] if fast else []
        if chosen and repays_loading(texts):
            quick, refusal = self._fast
            notes += [refusal] if refusal else []
            plain = [texts[at] for at in chosen]
            if ids := quick and run_fast(quick, reference_engine(self._reference), plain, BATCH_SIZE, notes):
                (_, mask, before), is_spelt = self._by_bytes(plain, [spans[at] for at in chosen], ids)
                entries, first = (
                    zip(chosen, pairwise(ids.offsets.tolist()), is_spelt.tolist(), strict=True),
                    0,
                )
                for at, (start, stop), is_exact in entries:
                    if is_exact:
                        last = first + len(spans[at])
                        done[at], first = (
                            Masked(ids.values[start:stop], mask[start:stop], before[first:last]),
                            last,
                        )
        return [done.get(at) or self.by_reference(text, spans[at]) for at, text in enumerate(texts)]

    def _last_token(self, text: str) -> int:
        return int(self._escaper.encode(text)[0][-1:].sum())

    def after(self, text: str, spans: Sequence[Span], start: int) -> Masked | None:
        """As `by_reference`, but with no token across `start`: the text before it has the tokens of a prompt.

        By itself the rest would get a leading space from some tokenizers. So it is tokenised after a
        character that it does not merge with. None if it merges with all of them.
        """
        head = self.by_reference(text[:start], [span for span in spans if span[0] < start])
        for guard in ("0", "\n", "."):
            moved = [(first - start + 1, last - start + 1) for first, last in spans if first >= start]
            rest, lead = self.by_reference(guard + text[start:], moved), self._escaper.encode(guard)[0]
            if np.array_equal(rest.ids[: len(lead)], lead) and not rest.mask[: len(lead)].any():
                ids = np.concatenate([head.ids, rest.ids[len(lead) :]])
                return Masked(ids, np.concatenate([head.mask, rest.mask[len(lead) :]]), [])
        return None

    @cached_property
    def _fast(self) -> tuple[Engine | None, str | None]:
        return fast_engine(self._definition, self._reference, self._written)

    def by_reference(self, text: str, spans: Sequence[Span]) -> Masked:
        ids, encoding = self._escaper.encode(text)
        starts, stops = np.array(encoding.offsets, np.int64).reshape(-1, 2).T.copy()
        return self._covered(ids, starts, stops, np.array(spans, np.int64).reshape(-1, 2))

    def _by_bytes(self, texts: list[str], spans: list[Sequence[Span]], ids: Ragged) -> tuple[Masked, Array]:
        """All texts as one, and for each text whether its tokens spell it, so that its mask holds."""
        encoded = [text.encode() for text in texts]
        joined, text_edges = b"".join([*encoded, b" "]), _edges(encoded)
        data, spellings = np.frombuffer(joined, np.uint8), self._spelt(ids.values)
        lengths, moved = spellings >> 8, np.empty(0, np.int64)
        if self._anchor_pattern:
            moved = self._align(self._anchor_pattern, joined, text_edges, ids, spellings, lengths)
        edges = offsets_of(lengths)
        drift = edges[ids.offsets] - text_edges  # from the texts before each, whose tokens did not add up
        is_spelt = np.diff(drift) == 0
        in_data = edges[:-1] - np.repeat(drift[:-1], ids.lengths) if drift.any() else edges[:-1]
        is_wrong = data.take(in_data, mode="clip") != spellings.astype(np.uint8)
        is_wrong[moved] = False
        is_spelt[ids.offsets.searchsorted(np.flatnonzero(is_wrong), "right") - 1] = False

        owners = np.repeat(np.arange(len(texts)), list(map(len, spans)))
        characters = np.array(list(chain.from_iterable(spans)), np.int64).reshape(-1, 2)
        in_bytes = _byte_offsets(data, characters + _edges(texts)[owners, None]) + drift[owners, None]
        # A token that is only an added space overlaps the character after it.
        stops = edges[1:] + (lengths == 0) if len(moved) else edges[1:]
        return self._covered(ids.values, edges[:-1], stops, in_bytes[is_spelt[owners]]), is_spelt

    @cached_property
    def _anchor_pattern(self) -> re.Pattern[bytes] | None:
        """Of the template's tokens, if they swallow white space or a text gets a space before it."""
        anchors = sorted(self._anchors.values(), key=lambda token: -len(token.content))
        adds_space = self._bytes_of(int(self._escaper.encode("a")[0][0])).startswith(b" ")
        if not (adds_space or any(token.lstrip or token.rstrip for token in anchors)):
            return None
        patterns = (r"\s*" * one.lstrip + re.escape(one.content) + r"\s*" * one.rstrip for one in anchors)
        return re.compile(("|".join(patterns) or "(?!)").encode())

    def _align(
        self,
        pattern: re.Pattern[bytes],
        data: bytes,
        edges: Array,
        ids: Ragged,
        spellings: Array,
        lengths: Array,
    ) -> Array:
        """Correct `lengths`, and give the tokens that may not start with the first byte of their spelling.

        The template's tokens are found in the text. Where the tokens between two of them spell one byte too
        many, that is the space which the tokenizer has added. Any other mismatch stays, and shows in the sum.
        """
        anchors, found = np.flatnonzero(np.isin(ids.values, list(self._anchors))), list[Span]()
        counts = np.diff(anchors.searchsorted(ids.offsets)).tolist()
        for (start, stop), count in zip(pairwise(edges.tolist()), counts, strict=True):
            spans = [match.span() for match in pattern.finditer(data, start, stop)]
            found += spans if len(spans) == count else [(start, start)] * count
        starts, stops = np.array(found, np.int64).reshape(-1, 2).T
        firsts, lasts = (
            np.sort(np.r_[ids.offsets[:-1], anchors + 1]),
            np.sort(np.r_[anchors, ids.offsets[1:]]),
        )
        sums, sizes = (
            offsets_of(lengths),
            np.sort(np.r_[starts, edges[1:]]) - np.sort(np.r_[edges[:-1], stops]),
        )
        spaced = firsts[sums[lasts] - sums[firsts] == sizes + 1]
        spaced = spaced[spellings[spaced] & 255 == ord(" ")]
        lengths[spaced] -= 1
        lengths[anchors] = stops - starts
        return np.append(spaced, anchors)

    def _spelt(self, ids: Array) -> Array:
        if (missing := int(ids.max(initial=0)) + 1 - len(self._spellings)) > 0:
            self._spellings = np.pad(self._spellings, (0, missing))
        spellings: Array = self._spellings.take(ids, mode="wrap")  # which spares checking them
        if len(new := np.flatnonzero(spellings == 0)):
            for number in set(ids[new].tolist()):
                spelling = self._bytes_of(number) or b"?"
                self._spellings[number] = len(spelling) << 8 | spelling[0]
            spellings[new] = self._spellings[ids[new]]
        return spellings

    def _bytes_of(self, number: int) -> bytes:
        """What a token most likely stands for. A wrong reading only leaves its texts to the reference."""
        added = self._added.get(number)
        if added and added.normalized and (normalizer := self._reference.normalizer):
            return str(normalizer.normalize_str(added.content)).replace("▁", " ").encode()
        if added and added.content.strip("▁"):  # Gemma lists its runs of spaces as added tokens too
            return str(added.content).encode()
        token: str = self._reference.id_to_token(number)
        if self._is_byte_level:
            return byte_level_bytes(token)
        byte = BYTE_TOKEN.fullmatch(token)
        return bytes.fromhex(byte[1]) if byte else token.replace("▁", " ").encode()

    def _covered(self, ids: Array, starts: Array, stops: Array, spans: Array) -> Masked:
        """A header that has swallowed the white space after it does not overlap the span there."""
        mask = np.zeros(len(ids), bool)
        if not (len(ids) and len(spans)):
            return Masked(ids, mask, [ACROSS] * len(spans))
        firsts, lasts = stops.searchsorted(spans[:, 0], "right"), starts.searchsorted(spans[:, 1])
        is_across = (firsts < lasts) & (starts.take(firsts, mode="clip") < spans[:, 0])
        for at in np.flatnonzero(is_across).tolist():
            if int(ids[firsts[at]]) in self._headers:
                firsts[at], is_across[at] = firsts[at] + 1, False
        filled = spans[:, 0] < spans[:, 1]
        for first, last in zip(firsts[filled].tolist(), lasts[filled].tolist(), strict=True):
            mask[first:last] = True
        before = np.where(is_across | (firsts == 0), ACROSS, ids[firsts - 1].astype(np.int64)).tolist()
        return Masked(ids, mask, before)


def _edges(texts: Sequence[str] | Sequence[bytes]) -> Array:
    return offsets_of(list(map(len, texts)))


def _byte_offsets(data: Array, characters: Array) -> Array:
    """Where these characters start in a text's UTF-8."""
    continuations = np.flatnonzero(data.view(np.int8) < -64)
    characters_before = continuations - np.arange(len(continuations))
    offsets: Array = characters + characters_before.searchsorted(characters, "right")
    return offsets
