"""A tokenizer as tokloom passes it around, and how a worker loads it.

`Tokenizer` is a short description, which manifests store. The definition, a tokenizer.json of some
megabytes, stays in a folder and is read only by the process that tokenises.
"""

import importlib
import json
import os
import sys
from collections.abc import Callable, Sequence
from functools import reduce
from pathlib import Path
from typing import Any, Literal, NamedTuple, cast

from msgspec import Struct

from tokloom.core.errors import UserError
from tokloom.files import storage
from tokloom.text.profile import Profile

DEFINITION = "tokenizer.json"

# `tokenizers` runs the definition, and `tiktoken` a translation of it. `python` is a transformers
# tokenizer that only its own code can run, and `function` is the user's; those two have no definition.
Backend = Literal["tokenizers", "tiktoken", "python", "function"]


class Tokenizer(Struct, frozen=True):
    """All that decides the ids. `sha256` is the digest of the definition."""

    backend: Backend
    sha256: str
    vocab_size: int
    special_tokens: dict[str, str]  # by role: bos_token, eos_token, pad_token, unk_token, sep_token
    special_ids: dict[str, int]
    head: tuple[int, ...] = ()  # BOS: the ids that the tokenizer itself puts before a text
    tail: tuple[int, ...] = ()  # EOS: those that it puts after a text
    chat_template: str | None = None
    template_takes_head: bool = True  # a processor adds BOS to a conversation, and a tokenizer does not
    tool_template: str | None = None  # the one named tool_use, for conversations with tools
    template_kwargs: dict[str, Any] = {}  # the user's, and the model's other named tokens
    matched_tokens: tuple[str, ...] = ()  # tokenise.special_tokens
    around_image: tuple[str, str] = ("", "")  # the text that the model's processor writes around an image

    @property
    def template_variables(self) -> dict[str, Any]:
        return self.special_tokens | self.template_kwargs

    @property
    def templates(self) -> dict[str, str]:
        """By the names that transformers gives them."""
        named = {"default": self.chat_template, "tool_use": self.tool_template}
        return {name: template for name, template in named.items() if template}

    @property
    def eos_id(self) -> int | None:
        return self.special_ids.get("eos_token")

    @property
    def pad_id(self) -> int:
        return self.special_ids.get("pad_token", self.eos_id or 0)

    @property
    def adds_own_eos(self) -> bool:
        """T5, XLM-R and BERT end every text themselves, and a document is to have one EOS, not two."""
        return self.tail[-1:] == (self.eos_id,)

    def need_eos(self, key: str, without: str) -> int:
        if self.eos_id is None:
            raise UserError(f"the tokenizer names no end-of-text token; name one with {key}, or {without}")
        return self.eos_id


class Loadable(NamedTuple):
    """A tokenizer with what a worker loads it from: a folder's path, or the name of its code."""

    tokenizer: Tokenizer
    place: str
    profile: Profile = Profile()  # of the model that it belongs to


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


def split_revision(name: str) -> tuple[str, str | None]:
    repository, _, revision = (name, "", "") if storage.is_local(name) else name.partition("@")
    return repository, revision or None


def auto_tokenizer(name: str, trust: bool) -> Any:
    """The official tokenizer of a hub name, NAME@REVISION, a folder or a tokenizer.json."""
    import transformers

    if Path(name).is_file():
        return transformers.PreTrainedTokenizerFast(tokenizer_file=name)
    repository, revision = split_revision(name)
    return transformers.AutoTokenizer.from_pretrained(repository, revision=revision, trust_remote_code=trust)


def import_function(name: str) -> Callable[[str], Sequence[int]]:
    """The user's `module:function`, also from the working directory."""
    module, _, attribute = name.partition(":")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    function = reduce(getattr, attribute.split("."), importlib.import_module(module))
    return cast(Callable[[str], Sequence[int]], function)


def saved_files(loadable: Loadable) -> dict[str, bytes]:
    """The files of a folder that `AutoTokenizer.from_pretrained` opens as this tokenizer, as it was used."""
    tokenizer = loadable.tokenizer
    if tokenizer.backend in ("python", "function"):
        return {}
    config: dict[str, Any] = {"tokenizer_class": "PreTrainedTokenizerFast", **tokenizer.special_tokens}
    if tokenizer.chat_template:
        config["chat_template"] = tokenizer.chat_template
    if tokenizer.tool_template:
        config["chat_template"] = [
            {"name": name, "template": text} for name, text in tokenizer.templates.items()
        ]
    return {
        DEFINITION: storage.read_bytes(f"{loadable.place}/{DEFINITION}"),
        "tokenizer_config.json": json.dumps(config, indent=2).encode(),
    }
