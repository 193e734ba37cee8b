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

from tokloom.core.config import read_text
from tokloom.core.errors import UserError, first_line, nearest, require
from tokloom.core.settings import TokeniseSettings
from tokloom.core.terminal import log
from tokloom.files import storage
from tokloom.runner.fingerprints import fingerprint
from tokloom.text.official import Keys, auto_tokenizer, describe
from tokloom.text.tiktokens import PATTERNS, REPOSITORIES, with_pattern
from tokloom.text.tokenizer import DEFINITION, Loadable, Tokenizer, from_definition, read_definition

CACHE, DESCRIPTION = "tokenizers", "description.json"  # in the user's cache, and in each folder there
WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".gguf", ".onnx", ".h5", ".msgpack", ".npy")

PARAMS = Keys()
FLAGS = Keys("--tokenizer", "--eos-token", "--trust-remote-code")


def resolve(settings: TokeniseSettings, keys: Keys = PARAMS, *, conversations: bool = False) -> Loadable:
    """The tokenizer that the settings name, with their end token and chat template.

    For `conversations` the template must be certain, which it may not be when the hub is offline.
    """
    name = settings.tokenizer
    if name.startswith("tiktoken:"):
        found = _tiktoken(name.removeprefix("tiktoken:"), keys, conversations)
    elif is_function(name):
        found = _function(name, settings.trust_remote_code, keys)
    else:
        found = _cached(name, settings.trust_remote_code, keys, conversations)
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


def _cached(name: str, trust: bool, keys: Keys, conversations: bool, pattern: str | None = None) -> Loadable:
    """`pattern` is one of tiktoken's, to split text with."""
    identity: object = name
    if storage.is_local(name):
        path = Path(name).expanduser()
        if not path.exists():
            raise UserError(f"{keys.tokenizer}: there is no folder {name}; give a folder, or a hub name")
        parts = [path] if path.is_file() else sorted([*path.glob("*.*"), *path.glob("*/*.jinja")])
        parts = [part for part in parts if part.is_file() and part.suffix not in WEIGHTS]
        name, identity = str(path.resolve()), [(part.name, storage.sha256(part)) for part in parts]
    key = msgspec.json.encode(
        [identity, trust, pattern, fingerprint(__file__, ("transformers", "tokenizers"))]
    )
    folder = storage.user_cache() / CACHE / hashlib.sha256(key).hexdigest()[:32]
    with suppress(OSError, ValueError):
        tokenizer = msgspec.json.decode((folder / DESCRIPTION).read_bytes(), type=Tokenizer)
        if storage.sha256(folder / DEFINITION) == tokenizer.sha256:
            return Loadable(tokenizer, str(folder))
    tokenizer, definition, note, unknown = describe(name, trust, keys)
    if unknown and conversations:
        raise UserError(
            f"{keys.tokenizer}: the hub is offline, and its cache does not say whether {name} has a "
            f"{unknown[0]}, which decides the chat template; run once without HF_HUB_OFFLINE, or give the "
            "model's folder"
        )
    if note:
        log.info(note)
    if definition is None:
        return Loadable(tokenizer, name)
    if pattern:
        definition = with_pattern(definition, pattern)
        tokenizer = replace(tokenizer, sha256=hashlib.sha256(definition.encode()).hexdigest())
    storage.write_bytes(folder / DEFINITION, definition.encode())
    if not unknown:
        storage.write_bytes(folder / DESCRIPTION, msgspec.json.encode(tokenizer))
    return Loadable(tokenizer, str(folder))


def forget_tokenizers() -> None:
    """Empty the cache of resolved tokenizers. TOKLOOM_CACHE may name a folder that holds other things too."""
    for folder in (storage.user_cache() / CACHE).glob("[0-9a-f]" * 32):
        if (folder / DEFINITION).is_file():
            storage.remove(folder / DESCRIPTION)
            storage.remove(folder / DEFINITION)
            storage.remove_if_empty(folder)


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


def _tiktoken(encoding: str, keys: Keys, conversations: bool) -> Loadable:
    require("tiktoken", "tiktoken")
    if encoding not in REPOSITORIES:
        raise UserError(
            f"{keys.tokenizer}: no tiktoken encoding {encoding}; {nearest(encoding, REPOSITORIES)}"
        )
    found = _cached(REPOSITORIES[encoding], False, keys, conversations, PATTERNS.get(encoding))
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
