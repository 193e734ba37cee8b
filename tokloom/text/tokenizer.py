"""A tokenizer as tokloom uses it: a short description, and the definition in a folder beside it."""

import json
from functools import cache
from typing import Any, Literal, NamedTuple

from msgspec import Struct

from tokloom.core.errors import UserError
from tokloom.files import storage

DEFINITION = "tokenizer.json"

# `tokenizers` runs the definition, and `tiktoken` a translation of it. `python` is a transformers
# tokenizer that only its own code can run, and `function` is the user's; those two have no definition.
Backend = Literal["tokenizers", "tiktoken", "python", "function"]


class Tokenizer(Struct, frozen=True):
    """All that decides the ids, but for the definition, for which `sha256` stands."""

    backend: Backend
    sha256: str
    vocab_size: int
    special_tokens: dict[str, str]  # by role: bos_token, eos_token, pad_token, unk_token, sep_token
    special_ids: dict[str, int]
    head: tuple[int, ...] = ()  # what the tokenizer itself puts before a text, such as its BOS
    tail: tuple[int, ...] = ()
    chat_template: str | None = None
    template_takes_head: bool = True  # a processor adds `head` to a conversation, and a tokenizer does not

    @property
    def eos_id(self) -> int | None:
        return self.special_ids.get("eos_token")

    @property
    def pad_id(self) -> int:
        return self.special_ids.get("pad_token", self.eos_id or 0)

    @property
    def adds_own_eos(self) -> bool:
        """T5, XLM-R and BERT end every text themselves, and a document is to have one end token, not two."""
        return self.tail[-1:] == (self.eos_id,)

    def need_eos(self, key: str, without: str) -> int:
        if self.eos_id is None:
            raise UserError(f"the tokenizer names no end-of-text token; name one with {key}, or {without}")
        return self.eos_id


class Loadable(NamedTuple):
    """A tokenizer with the place that a worker loads it from: a folder, or the name of its code."""

    tokenizer: Tokenizer
    place: str


def read_definition(folder: storage.Location) -> str:
    return storage.read_bytes(f"{folder}/{DEFINITION}").decode()


def from_definition(definition: str) -> Any:
    """The reference: a `tokenizers.Tokenizer`, which is what `AutoTokenizer` runs."""
    import tokenizers

    return tokenizers.Tokenizer.from_str(definition)


def hide_special_pieces(definition: str) -> str:
    """The definition with special tokens out of reach of the model itself.

    A SentencePiece vocabulary lists `</s>` as a piece, so that text becomes the token even when
    transformers is asked to split special tokens.
    """
    if '"type":"Unigram"' not in definition:
        return definition
    parsed = json.loads(definition)
    special = {token["content"] for token in parsed["added_tokens"] if token["special"]}
    for piece in parsed["model"]["vocab"]:
        if piece[0] in special:
            piece[0] = f"\ufdd0{piece[0]}\ufdd1"
    for token in parsed["added_tokens"]:
        if token["special"]:
            token["content"] = f"\ufdd0{token['content']}\ufdd1"
    return json.dumps(parsed)


@cache
def text_reference(folder: str, sha256: str) -> Any:
    """The reference, set to read every special token's string as text. `sha256` only keys the cache."""
    reference = from_definition(hide_special_pieces(read_definition(folder)))
    reference.encode_special_tokens = True
    return reference


def saved_files(loadable: Loadable) -> dict[str, bytes]:
    """The files of a folder that `AutoTokenizer.from_pretrained` opens as this tokenizer, as it was used."""
    tokenizer = loadable.tokenizer
    if tokenizer.backend in ("python", "function"):
        return {}
    config = {"tokenizer_class": "PreTrainedTokenizerFast", **tokenizer.special_tokens}
    if tokenizer.chat_template:
        config["chat_template"] = tokenizer.chat_template
    return {
        DEFINITION: storage.read_bytes(f"{loadable.place}/{DEFINITION}"),
        "tokenizer_config.json": json.dumps(config, indent=2).encode(),
    }
