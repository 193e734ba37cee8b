"""Searching texts, and tokens as the texts that they spell. Arrow's RE2 takes linear time for any pattern."""

import json
import re
import unicodedata
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokloom.core.errors import UserError, first_line
from tokloom.store.arrays import Array
from tokloom.store.tables import column, numbers
from tokloom.tokenizer.spelling import BYTE_TOKEN, byte_level_bytes

OPEN, CLOSE = 0xFE, 0xFF  # bytes that UTF-8 never has
AROUND = 60  # bytes of context on each side
LONGEST_MATCH = 400  # bytes that are quoted
LONGEST_PATTERN = 2000


class Context(NamedTuple):
    before: str
    match: str
    after: str


class Pattern(NamedTuple):
    expression: str
    literal: str | None  # if it stands for one text

    @classmethod
    def of(cls, text: str, is_regex: bool) -> "Pattern":
        if len(text) > LONGEST_PATTERN:
            raise UserError(
                f"the text to find has more than {LONGEST_PATTERN:,} characters; give a part of it"
            )
        text = text.encode(errors="replace").decode()
        pattern = cls(f"(?im){text}", None) if is_regex else cls._spelt(text, [])
        try:
            if len(pattern.matching(texts_column([""]))):
                raise UserError(f"{text!r} matches an empty text; give something that has to be there")
        except pa.ArrowInvalid as error:
            raise UserError(f"{text}: {first_line(error)}; write it in RE2's syntax") from error
        return pattern

    @classmethod
    def _spelt(cls, text: str, others: list[str]) -> "Pattern":
        forms = dict.fromkeys(
            [text, *(unicodedata.normalize(form, text) for form in ("NFC", "NFD")), *others]
        )
        escaped = (
            re.sub(r"[^\w\x80-\U0010ffff]", lambda one: rf"\x{ord(one[0]):02x}", form) for form in forms
        )
        return cls(f"(?i){'|'.join(escaped)}", text)

    def as_tokenised(self, reference: Any, spellings: pa.Array) -> "Pattern":
        """It also takes what the tokenizer makes of the text: BERT's spells "Café's" as "cafe ' s"."""
        if self.literal is None:
            return self
        ids = reference.encode(self.literal, add_special_tokens=False).ids
        if getattr(reference.model, "unk_token", None) in map(reference.id_to_token, ids) or not ids:
            return self
        spelt = b"".join(spellings[token].as_py() for token in ids).decode(errors="replace").strip()
        if spelt == self.literal.strip() or not spelt or "<unk>" in spelt:
            return self
        return self._spelt(self.literal, [spelt])

    def matching(self, texts: pa.Array | pa.ChunkedArray) -> Array:
        """int64: the texts with a match."""
        return np.flatnonzero(numbers(pc.match_substring_regex(texts, self.expression).cast(pa.uint8())))

    def spans(self, texts: pa.Array) -> Array:
        """int64 (n, 3): each match's text, and its start and stop in the bytes of all the texts."""
        if not len(rows := self.matching(texts)):
            return np.empty((0, 3), np.int64)
        marks = bytes([OPEN, *rb"\0", CLOSE])
        edges, data = bytes_of(pc.replace_substring_regex(texts.take(column(rows)), self.expression, marks))
        starts, stops = (np.flatnonzero(data[: edges[-1]] == mark) for mark in (OPEN, CLOSE))
        which = edges.searchsorted(starts, "right") - 1
        earlier = np.arange(len(starts)) - starts.searchsorted(edges[which])  # matches in the same text
        placed = starts - edges[which] - 2 * earlier + bytes_of(texts)[0][rows[which]]
        spans = np.column_stack([rows[which], placed, placed + stops - starts - 1])
        return np.asarray(spans[spans[:, 2] > spans[:, 1]])

    def contexts(self, texts: pa.Array, spans: Array) -> list[Context]:
        offsets, data = bytes_of(texts)

        def text(start: int, stop: int) -> str:
            return data[start:stop].tobytes().decode(errors="ignore")  # of a character that is cut

        return [
            Context(
                text(max(start - AROUND, offsets[row]), start),
                text(start, min(stop, start + LONGEST_MATCH)) + "…" * (stop - start > LONGEST_MATCH),
                text(stop, min(stop + AROUND, offsets[row + 1])),
            )
            for row, start, stop in spans.tolist()
        ]

    def in_texts(self, texts: Sequence[str]) -> list[tuple[int, Context]]:
        """Each match, after the number of its text."""
        spans = self.spans(array := texts_column(texts))
        return list(zip(spans[:, 0].tolist(), self.contexts(array, spans), strict=True))


def texts_column(texts: Sequence[str]) -> pa.Array:
    return column(list(texts), pa.large_string())


def bytes_of(texts: pa.Array) -> tuple[Array, Array]:
    """The offsets and the bytes of a large_string or large_binary array."""
    _, offsets, data = texts.buffers()
    return np.frombuffer(offsets, np.int64, len(texts) + 1, 8 * texts.offset), np.frombuffer(
        data or b"", np.uint8
    )


def spellings_of(reference: Any, size: int) -> pa.Array:
    """large_binary (size,): the bytes that each id adds to a text. They need not be whole characters."""
    names = [reference.id_to_token(token) or "" for token in range(size)]
    added = reference.get_added_tokens_decoder()
    decoder = json.loads(reference.decoder.__getstate__()) if reference.decoder else {}
    kinds = {one.get("type") for one in [decoder, *decoder.get("decoders", ())]}

    def spelt(token: int, name: str) -> bytes:
        if token in added or not name:
            return name.encode()
        if "ByteLevel" in kinds:
            return byte_level_bytes(name)
        if "ByteFallback" in kinds and (match := BYTE_TOKEN.fullmatch(name)):
            return bytes.fromhex(match[1])
        # Many decoders give a token its space only after another token.
        return str(reference.decoder.decode(["a", name])[1:] if reference.decoder else f" {name}").encode()

    spellings = (spelt(token, name).translate(None, bytes([OPEN, CLOSE])) for token, name in enumerate(names))
    return column(list(spellings), pa.large_binary())


def spelt_out(spellings: pa.Array, ids: Array, offsets: Array) -> tuple[pa.Array, Array]:
    """The texts of the sequences that start at these offsets, and int64, the byte at which each id starts."""
    edges, data = bytes_of(spellings.take(column(ids.astype(np.int64))))
    buffers = [None, pa.py_buffer(edges[offsets]), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.large_string(), len(offsets) - 1, buffers), edges
