"""From a tokenizer's name to its definition. Importing transformers takes seconds, so the answer is kept."""

import hashlib
import importlib
import json
import os
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from tokloom.core import files
from tokloom.core.code import fingerprint
from tokloom.core.config import read_text
from tokloom.core.errors import UserError, first_line, nearest, require
from tokloom.core.settings import TokeniseSettings
from tokloom.core.terminal import log
from tokloom.text.official import Keys, auto_tokenizer, describe
from tokloom.text.tokenizer import DEFINITION, Loadable, Tokenizer, from_definition, read_definition

WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".gguf", ".onnx", ".h5", ".msgpack", ".npy")

# tiktoken would fetch these from a host of its own, so each is rebuilt from the hub's copy.
TIKTOKEN = {
    "gpt2": "openai-community/gpt2",
    "r50k_base": "openai-community/gpt2",
    "cl100k_base": "Xenova/gpt-4",
    "o200k_base": "Xenova/gpt-4o",
    "o200k_harmony": "openai/gpt-oss-20b",
}


PARAMS = Keys()
FLAGS = Keys("--tokenizer", "--eos-token", "--trust-remote-code")


def resolve(settings: TokeniseSettings, keys: Keys = PARAMS) -> Loadable:
    """The tokenizer that the settings name, with their end token and chat template."""
    name = settings.tokenizer
    if name.startswith("tiktoken:"):
        found = _tiktoken(name.removeprefix("tiktoken:"), keys)
    elif is_function(name):
        found = _function(name, settings.trust_remote_code, keys)
    else:
        found = _cached(name, settings.trust_remote_code, keys)
    tokenizer = found.tokenizer
    if eos := settings.eos_token:
        tokenizer = replace(
            tokenizer,
            special_tokens=tokenizer.special_tokens | {"eos_token": eos},
            special_ids=tokenizer.special_ids | {"eos_token": _token_id(found, eos, keys)},
        )
    if settings.chat_template:
        tokenizer = replace(tokenizer, chat_template=_read_template(Path(settings.chat_template)))
    return Loadable(tokenizer, found.place)


def is_function(name: str) -> bool:
    return bool(re.fullmatch(r"[\w.]+:[\w.]+", name)) and not name.startswith("tiktoken:")


def import_function(name: str) -> Callable[[str], Sequence[int]]:
    """The user's `module:function`, also from the working directory."""
    module, _, attribute = name.partition(":")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    found: Any = importlib.import_module(module)
    for part in attribute.split("."):
        found = getattr(found, part)
    return found  # type: ignore[no-any-return]


def _cached(name: str, trust: bool, keys: Keys) -> Loadable:
    identity: object = name
    if files.is_local(name):
        path = Path(name).expanduser()
        if not path.exists():
            raise UserError(f"{keys.tokenizer}: there is no folder {name}; give a folder, or a hub name")
        parts = [path] if path.is_file() else sorted([*path.glob("*.*"), *path.glob("*/*.jinja")])
        parts = [part for part in parts if part.is_file() and part.suffix not in WEIGHTS]
        name, identity = str(path.resolve()), [(part.name, files.sha256(part)) for part in parts]
    key = msgspec.json.encode([identity, trust, fingerprint(__file__, ("transformers", "tokenizers"))])
    folder = files.user_cache() / "tokenizers" / hashlib.sha256(key).hexdigest()[:32]
    with suppress(OSError, ValueError):
        tokenizer = msgspec.json.decode((folder / "description.json").read_bytes(), type=Tokenizer)
        if files.sha256(folder / DEFINITION) == tokenizer.sha256:
            return Loadable(tokenizer, str(folder))
    tokenizer, definition, note = describe(name, trust, keys)
    if note:
        log.info(note)
    if definition is None:
        return Loadable(tokenizer, name)
    files.write_bytes(folder / DEFINITION, definition.encode())
    files.write_bytes(folder / "description.json", msgspec.json.encode(tokenizer))
    return Loadable(tokenizer, str(folder))


def _read_template(path: Path) -> str:
    # Jinja reads every kind of line end as a line feed.
    text = read_text(path).replace("\r\n", "\n")
    if path.suffix.lower() != ".json":
        return text
    try:
        return str(json.loads(text)["chat_template"])
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(
            f'{path}: expected {{"chat_template": "..."}}, or the template alone in a .jinja'
        ) from error


def _tiktoken(encoding: str, keys: Keys) -> Loadable:
    require("tiktoken", "tiktoken")
    if encoding not in TIKTOKEN:
        raise UserError(f"{keys.tokenizer}: no tiktoken encoding {encoding}; {nearest(encoding, TIKTOKEN)}")
    found = _cached(TIKTOKEN[encoding], False, keys)
    return Loadable(replace(found.tokenizer, backend="tiktoken", head=(), tail=()), found.place)


def _function(name: str, trust: bool, keys: Keys) -> Loadable:
    if not trust:
        raise UserError(f"{keys.tokenizer}: {name} is code that would be run; allow it with {keys.trust}")
    try:
        function = import_function(name)
    except Exception as error:
        cure = "give module:function, with the module installed or in this folder"
        raise UserError(f"{keys.tokenizer}: cannot import {name} ({first_line(error)}); {cure}") from error
    source = getattr(sys.modules[name.partition(":")[0]], "__file__", None)
    digest = hashlib.sha256(name.encode() + (Path(source).read_bytes() if source else b"")).hexdigest()
    eos = getattr(function, "eos_id", None)
    ids = {} if eos is None else {"eos_token": int(eos)}
    return Loadable(Tokenizer("function", digest, getattr(function, "vocab_size", 2**31 - 1), {}, ids), name)


def _token_id(found: Loadable, token: str, keys: Keys) -> int:
    if found.tokenizer.backend == "function":
        if not token.isdecimal() or int(token) >= found.tokenizer.vocab_size:
            raise UserError(f"{keys.eos}: a function has no token names; give the id, below its vocab_size")
        return int(token)
    if found.tokenizer.backend == "python":
        number = auto_tokenizer(found.place, True).get_vocab().get(token)
    else:
        number = from_definition(read_definition(found.place)).token_to_id(token)
    if number is None:
        known = ", ".join(sorted(set(found.tokenizer.special_tokens.values()))) or "its tokens"
        raise UserError(f"{keys.eos}: {token} is not in the vocabulary; use one of {known}")
    return int(number)
