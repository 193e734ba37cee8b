"""From a tokenizer's name to its definition. Importing transformers takes seconds, so the answer is kept."""

import hashlib
import importlib
import inspect
import json
import os
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from tokloom.core import files
from tokloom.core.code import fingerprint
from tokloom.core.config import read_text
from tokloom.core.errors import UserError, first_line, nearest, require
from tokloom.core.settings import TokeniseSettings
from tokloom.core.terminal import log
from tokloom.text.tokenizer import DEFINITION, Loadable, Tokenizer, from_definition, read_definition

ROLES = ("bos_token", "eos_token", "pad_token", "unk_token", "sep_token")
USUAL_EOS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[SEP]")
WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".gguf", ".onnx", ".h5", ".msgpack", ".npy")

# tiktoken would fetch these from a host of its own, so each is rebuilt from the hub's copy.
TIKTOKEN = {
    "gpt2": "openai-community/gpt2",
    "r50k_base": "openai-community/gpt2",
    "cl100k_base": "Xenova/gpt-4",
    "o200k_base": "Xenova/gpt-4o",
    "o200k_harmony": "openai/gpt-oss-20b",
}


class Keys(NamedTuple):
    """What the user calls each setting, for messages."""

    tokenizer: str = "tokenise.tokenizer"
    eos: str = "tokenise.eos_token"
    trust: str = "tokenise.trust_remote_code: true"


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


def auto_tokenizer(name: str, trust: bool) -> Any:
    """The official tokenizer of a hub name, NAME@REVISION, a folder or a tokenizer.json."""
    import transformers

    if Path(name).is_file():
        return transformers.PreTrainedTokenizerFast(tokenizer_file=name)
    repository, revision = _located(name)
    return transformers.AutoTokenizer.from_pretrained(repository, revision=revision, trust_remote_code=trust)


def _located(name: str) -> tuple[str, str | None]:
    repository, _, revision = (name, "", "") if files.is_local(name) else name.partition("@")
    return repository, revision or None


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
    tokenizer, definition = _describe(name, trust, keys)
    if definition is None:
        return Loadable(tokenizer, name)
    files.write_bytes(folder / DEFINITION, definition)
    files.write_bytes(folder / "description.json", msgspec.json.encode(tokenizer))
    return Loadable(tokenizer, str(folder))


def _describe(name: str, trust: bool, keys: Keys) -> tuple[Tokenizer, bytes | None]:
    try:
        official = auto_tokenizer(name, trust)
        template, of_processor = _chat_template(name, official)
    except (
        Exception
    ) as error:  # the hub, transformers and the tokenizer's parser each have kinds of their own
        if "trust_remote_code" in str(error):
            message = f"{name} runs code of its own; read that code, then allow it with {keys.trust}"
        else:
            cure = "check the name, the network and, for a gated model, `hf auth login`"
            cure = (
                "it should hold a tokenizer.json or what save_pretrained writes"
                if files.is_local(name)
                else cure
            )
            message = f"cannot load {name} ({first_line(error)}); {cure}"
        raise UserError(f"{keys.tokenizer}: {message}") from error

    vocab = official.get_vocab()
    if len(vocab) <= len(official.all_special_tokens):
        raise UserError(f"{keys.tokenizer}: {name} has no vocabulary; add its tokenizer.json")
    special = {role: str(token) for role in ROLES if (token := getattr(official, role, None)) in vocab}
    if "eos_token" not in special and (usual := [token for token in USUAL_EOS if token in vocab]):
        log.info(f"{name} names no end-of-text token; taking {usual[0]} ({keys.eos} changes that)")
        special["eos_token"] = usual[0]
    bare, whole = official.encode("a", add_special_tokens=False), official.encode("a")
    start = next(at for at in range(len(whole) + 1) if whole[at : at + len(bare)] == bare)

    definition = None
    identity = json.dumps(sorted(vocab.items())).encode()
    if type(official).__module__.startswith("transformers_modules"):
        identity += Path(inspect.getfile(type(official))).read_bytes()
    elif hasattr(official, "backend_tokenizer"):
        official.backend_tokenizer.no_truncation()
        official.backend_tokenizer.no_padding()
        definition = identity = official.backend_tokenizer.to_str().encode()
    tokenizer = Tokenizer(
        backend="tokenizers" if definition else "python",
        sha256=hashlib.sha256(identity).hexdigest(),
        vocab_size=max(vocab.values()) + 1,
        special_tokens=special,
        special_ids={role: vocab[token] for role, token in special.items()},
        head=tuple(whole[:start]),
        tail=tuple(whole[start + len(bare) :]),
        chat_template=template,
        template_takes_head=of_processor or template is None,
    )
    return tokenizer, definition


def _chat_template(name: str, official: Any) -> tuple[str | None, bool]:
    """The template, and whether it is a processor's. That one knows images, where the tokenizer's may not."""
    from transformers.utils import cached_file

    def beside(file: str) -> dict[str, Any]:
        repository, revision = _located(name)
        with suppress(OSError):
            path = None if Path(name).is_file() else cached_file(repository, file, revision=revision)
            return dict(json.loads(read_text(Path(path)))) if path else {}
        return {}

    processor = (
        beside("preprocessor_config.json") | beside("processor_config.json") | beside("chat_template.json")
    )
    template = processor.get("chat_template") or official.chat_template
    return template.get("default") if isinstance(template, dict) else template, bool(processor)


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
