"""Turns ids into text as a `tokenizers.Tokenizer` does, without the time that its model takes to load."""

import re
from collections.abc import Mapping, Sequence

import msgspec

from tokloom.tokenizer.tokenizer import from_definition

# A byte-level vocabulary writes these bytes as the characters from U+0100 on, and all others as Latin-1.
_TO_LATIN_1 = dict(enumerate((*range(33), *range(127, 161), 173), 256))
BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")  # of a vocabulary with byte fallback


def byte_level_bytes(token: str) -> bytes:
    return token.translate(_TO_LATIN_1).encode("latin-1", "replace")


class _Model(msgspec.Struct):
    vocab: dict[str, int] | list[tuple[str, float]]  # the second is Unigram's


class _Added(msgspec.Struct):
    id: int
    content: str


class Speller:
    def __init__(self, definition: str, appended: Mapping[str, int]) -> None:
        """`appended` are further tokens, with their ids."""
        parts = msgspec.json.decode(definition, type=dict[str, msgspec.Raw])
        vocab = msgspec.json.decode(parts["model"], type=_Model).vocab
        pieces = vocab if isinstance(vocab, dict) else {piece: at for at, (piece, _) in enumerate(vocab)}
        self._pieces = dict(zip(pieces.values(), pieces, strict=True)) | {
            at: one for one, at in appended.items()
        }
        # The library still spells the added tokens, and runs the decoder.
        added = {one.content: one.id for one in msgspec.json.decode(parts["added_tokens"], type=list[_Added])}
        model = {"type": "WordLevel", "vocab": added, "unk_token": ""}
        self._shell = from_definition(msgspec.json.encode(parts | {"model": model}).decode())
        self._added = set(added.values())

    def token(self, number: int) -> str | None:
        return self._pieces.get(number) if number not in self._added else str(self._shell.id_to_token(number))

    def decode(self, ids: Sequence[int]) -> str:
        tokens, decoder = [token for token in map(self.token, ids) if token is not None], self._shell.decoder
        return str(decoder.decode(tokens)) if decoder else " ".join(tokens)
