"""Turns a tokenizer's name into a `Loadable`: its description, and the folder of its definition.

Importing transformers takes seconds, so its answer is kept in the user's cache. The key covers the commit or
the local files, the versions of transformers and tokenizers, and the code that builds the definition.
"""

import hashlib
import json
import re
import sys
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
from tokloom.files.hub import pinned_name
from tokloom.runner.fingerprints import code_digest, version
from tokloom.tokenizer.official import Keys, describe, named_templates
from tokloom.tokenizer.profile import Profile
from tokloom.tokenizer.tokenizer import (
    DEFINITION,
    PATTERNS,
    REPOSITORIES,
    Loadable,
    Tokenizer,
    auto_tokenizer,
    read_definition,
)
from tokloom.tokenizer.tokenizer import import_function as import_function

CACHE, DESCRIPTION = "tokenizers", "description.json"  # in the user's cache, and in each folder there
WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".gguf", ".onnx", ".h5", ".msgpack", ".npy")

PARAMS = Keys()
FLAGS = Keys("--tokenizer", "--eos-token", "--trust-remote-code")


def resolve(settings: TokeniseSettings, keys: Keys = PARAMS, *, conversations: bool = False) -> Loadable:
    """The tokenizer that the settings name, with their EOS and chat template.

    For `conversations` the template must be certain, which it may not be when the hub is offline.
    """
    name = settings.tokenizer
    if name.startswith("tiktoken:"):
        loadable = _tiktoken(name.removeprefix("tiktoken:"), keys, conversations)
    elif re.fullmatch(r"[\w.]+:[\w.]+", name):
        loadable = _function(name, settings.trust_remote_code, keys)
    else:
        tokens = tuple(dict.fromkeys(settings.special_tokens))
        loadable = _cached(name, settings.trust_remote_code, keys, conversations, tokens=tokens)
    tokenizer = loadable.tokenizer
    if settings.special_tokens and tokenizer.backend != "tokenizers":
        raise UserError(f"tokenise.special_tokens: {name} has no tokenizer.json to add them to; set it to []")
    if eos := settings.eos_token:
        tokenizer = replace(
            tokenizer,
            special_tokens=tokenizer.special_tokens | {"eos_token": eos},
            special_ids=tokenizer.special_ids | {"eos_token": _token_id(loadable, eos, keys)},
        )
    if settings.chat_template:
        templates = _read_templates(Path(settings.chat_template))
        tokenizer = replace(
            tokenizer, chat_template=templates["default"], tool_template=templates.get("tool_use")
        )
    if settings.template_kwargs:
        tokenizer = replace(tokenizer, template_kwargs=tokenizer.template_kwargs | template_kwargs(settings))
    return loadable._replace(tokenizer=tokenizer)


def template_kwargs(settings: TokeniseSettings) -> dict[str, Any]:
    """Each value is JSON, or Python's True, False or None, or else a string."""
    values = {}
    for name, _, text in (assignment.partition("=") for assignment in settings.template_kwargs):
        try:
            value = json.loads({"True": "true", "False": "false", "None": "null"}.get(text.strip(), text))
        except ValueError:
            value = text.strip()
        values[name.strip()] = value
    return values


def local_identity(path: Path) -> list[tuple[str, str]]:
    """The digests of a model's files, without its weights."""
    parts = [path] if path.is_file() else sorted([*path.glob("*.*"), *path.glob("*/*.jinja")])
    return [
        (part.name, storage.sha256(part)) for part in parts if part.is_file() and part.suffix not in WEIGHTS
    ]


def _cached(
    name: str,
    trust: bool,
    keys: Keys,
    conversations: bool,
    pattern: str | None = None,
    tokens: tuple[str, ...] = (),
) -> Loadable:
    """`pattern` and `tokens` are as for `describe`."""
    identity: object
    if not storage.is_local(name):
        identity = name = pinned_name(name)
    else:
        path = Path(name).expanduser()
        if not path.exists():
            raise UserError(f"{keys.tokenizer}: there is no folder {name}; give a folder, or a hub name")
        name, identity = str(path.resolve()), local_identity(path)
    versions = version("transformers"), version("tokenizers")
    key = msgspec.json.encode([identity, trust, pattern, tokens, versions, code_digest("tokenizer")])
    folder = storage.user_cache() / CACHE / hashlib.sha256(key).hexdigest()[:32]
    with suppress(OSError, ValueError):
        described = (folder / DESCRIPTION).read_bytes()
        tokenizer, profile = msgspec.json.decode(described, type=tuple[Tokenizer, Profile])
        if storage.sha256(folder / DEFINITION) == tokenizer.sha256:
            return Loadable(tokenizer, str(folder), profile)
    tokenizer, profile, definition, note, unknown = describe(name, trust, keys, pattern, tokens)
    if unknown and conversations:
        raise UserError(
            f"{keys.tokenizer}: the hub is offline, and its cache does not say whether {name} has a "
            f"{unknown[0]}, which decides the chat template; run once without HF_HUB_OFFLINE, or give the "
            "model's folder"
        )
    if note:
        log.info(note)
    if definition is None:
        return Loadable(tokenizer, name, profile)
    storage.write_bytes(folder / DEFINITION, definition.encode())
    if not unknown:
        storage.write_bytes(folder / DESCRIPTION, msgspec.json.encode((tokenizer, profile)))
    return Loadable(tokenizer, str(folder), profile)


def forget_tokenizers() -> None:
    """Empty the cache of resolved tokenizers. TOKLOOM_CACHE may name a folder that holds other things too."""
    for folder in (storage.user_cache() / CACHE).glob("[0-9a-f]" * 32):
        if (folder / DEFINITION).is_file():
            storage.remove(folder / DESCRIPTION)
            storage.remove(folder / DEFINITION)
            storage.remove_if_empty(folder)


def _read_templates(path: Path) -> dict[str, str]:
    # Jinja reads every kind of line end as a line feed.
    text = read_text(path).replace("\r\n", "\n")
    if path.suffix.lower() != ".json":
        return {"default": text}
    try:
        templates = named_templates(json.loads(text)["chat_template"])
        return templates | {"default": str(templates["default"])}
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f'{path}: expected {{"chat_template": "..."}}, or use a .jinja file') from error


def _tiktoken(encoding: str, keys: Keys, conversations: bool) -> Loadable:
    require("tiktoken", "tiktoken")
    if encoding not in REPOSITORIES:
        raise UserError(
            f"{keys.tokenizer}: no tiktoken encoding {encoding}; {nearest(encoding, REPOSITORIES)}"
        )
    loadable = _cached(REPOSITORIES[encoding], False, keys, conversations, PATTERNS.get(encoding))
    # An encoding belongs to no one model, so it has no profile.
    return Loadable(replace(loadable.tokenizer, backend="tiktoken", head=(), tail=()), loadable.place)


def _function(name: str, trust: bool, keys: Keys) -> Loadable:
    if not trust:
        raise UserError(f"{keys.tokenizer}: {name} is code that would be run; allow it with {keys.trust}")
    try:
        function = import_function(name)
    except Exception as error:
        advice = "give module:function, with the module installed or in this folder"
        raise UserError(f"{keys.tokenizer}: cannot import {name} ({first_line(error)}); {advice}") from error
    source = getattr(sys.modules[name.partition(":")[0]], "__file__", None)
    digest = hashlib.sha256(name.encode() + (Path(source).read_bytes() if source else b"")).hexdigest()
    eos = getattr(function, "eos_id", None)
    ids = {} if eos is None else {"eos_token": int(eos)}
    return Loadable(Tokenizer("function", digest, getattr(function, "vocab_size", 2**31 - 1), {}, ids), name)


def _token_id(loadable: Loadable, token: str, keys: Keys) -> int:
    if loadable.tokenizer.backend == "function":
        if not token.isdecimal() or int(token) >= loadable.tokenizer.vocab_size:
            raise UserError(f"{keys.eos}: a function has no token names; give the id, below its vocab_size")
        return int(token)
    if loadable.tokenizer.backend == "python":
        number = auto_tokenizer(loadable.place, True).get_vocab().get(token)
    else:
        number = _vocabulary(read_definition(loadable.place)).get(token)
    if number is None:
        known = ", ".join(sorted(set(loadable.tokenizer.special_tokens.values()))) or "its tokens"
        raise UserError(f"{keys.eos}: {token} is not in the vocabulary; use one of {known}")
    return int(number)


def _vocabulary(definition: str) -> dict[str, int]:
    """Read as JSON: importing `tokenizers` here would keep the runner from forking its workers."""
    parsed = msgspec.json.decode(definition)
    vocab = parsed["model"]["vocab"]
    if isinstance(vocab, list):  # Unigram's pieces, with their scores
        vocab = {piece: index for index, (piece, _) in enumerate(vocab)}
    return {**vocab, **{token["content"]: token["id"] for token in parsed["added_tokens"]}}
