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

from tokloom.core.errors import UserError, require
from tokloom.files import storage
from tokloom.tokenizer.profile import Profile

DEFINITION = "tokenizer.json"

# `tokenizers` runs the definition, and `tiktoken` a translation of it. `python` is a transformers
# tokenizer that only its own code can run, and `function` is the user's; those two have no definition.
Backend = Literal["tokenizers", "tiktoken", "python", "function"]


class Speech(Struct, frozen=True):
    """The ids with which Whisper's transcripts start: a language's, a task's, and one for no timestamps."""

    languages: dict[str, int]  # by code and by name; none for a model that knows only English
    tasks: dict[str, int]
    untimed: int
    language: str | None = None  # of every record, whatever it says
    task: str = "transcribe"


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
    gives_types: bool = False  # its model takes `token_type_ids`
    has_target_mode: bool = False  # it tokenises a seq2seq target otherwise than an input, as for translation
    around_clips: dict[str, tuple[str, str]] = {}  # as `around_image`, for each kind of clip in the data
    speech: Speech | None = None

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


REPOSITORIES = {
    "gpt2": "openai-community/gpt2",
    "r50k_base": "openai-community/gpt2",
    "cl100k_base": "Xenova/gpt-4",
    "o200k_base": "Xenova/gpt-4o",
    "o200k_harmony": "openai/gpt-oss-20b",
}

_GPT2 = r"""'(?:[sdmt]|ll|ve|re)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"""
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_O200K = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+{_CONTRACTION}"
    rf"|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*{_CONTRACTION}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# How each encoding splits text, where that is not GPT-2's way. tiktoken and tokenizers both run these, and
# their regex engines differ on `$` and `{1,3}+`; so those are written as `\z` and `{1,3}`.
PATTERNS = {
    "cl100k_base": (
        r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}++|\p{N}{1,3}| ?[^\s\p{L}\p{N}]++[\r\n]*+"
        r"|\s++\z|\s*[\r\n]|\s+(?!\S)|\s"
    ),
    "o200k_base": _O200K,
    "o200k_harmony": _O200K,
}


def with_pattern(definition: str, pattern: str) -> str:
    """A byte-level BPE definition that splits and merges as tiktoken does with this pattern.

    transformers loads these vocabularies as a GPT2Tokenizer, which replaces their pattern with GPT-2's.
    """
    parsed = json.loads(definition)
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False}
    parsed["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": [split, to_bytes]}
    parsed["model"]["ignore_merges"] = True  # a piece that is a token is that token
    return json.dumps(parsed, ensure_ascii=False, separators=(",", ":"))


def encoding_of(definition: str) -> Any:
    """A `tiktoken.Encoding` with the ranks and the pattern of a byte-level BPE definition."""
    parsed = json.loads(definition)
    # A byte-level vocabulary spells a visible byte as itself, and the others as U+0100 onwards.
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = [byte for byte in range(256) if byte not in visible]
    byte_of = {chr(byte): byte for byte in visible} | {chr(256 + at): byte for at, byte in enumerate(hidden)}
    added = {token["content"] for token in parsed["added_tokens"]}
    vocab = parsed["model"]["vocab"].items()
    ranks = {bytes(byte_of[letter] for letter in token): rank for token, rank in vocab if token not in added}
    steps = parsed["pre_tokenizer"].get("pretokenizers", [])
    pattern = next((step["pattern"]["Regex"] for step in steps if step["type"] == "Split"), _GPT2)
    return require("tiktoken", "tiktoken").Encoding(
        "hub", pat_str=pattern, mergeable_ranks=ranks, special_tokens={}
    )
