"""Asks transformers what a tokenizer's name means: its definition, special tokens and chat template.

Run as a script, it answers one such question as JSON, so that the caller need not import transformers.
"""

import hashlib
import inspect
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tokloom.core.child import answer_parent, ask_child
from tokloom.core.errors import UserError, first_line
from tokloom.files import storage
from tokloom.files.hub import HubError, is_offline, model_file
from tokloom.tokenizer.profile import EMBEDDER_FILES, Profile, read_profile
from tokloom.tokenizer.tokenizer import Speech, Tokenizer, split_revision, with_pattern
from tokloom.tokenizer.tokenizer import auto_tokenizer as auto_tokenizer

ROLES = ("bos_token", "eos_token", "pad_token", "unk_token", "sep_token")
USUAL_EOS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[SEP]")

# A processor's template knows images, where the tokenizer's may not. A later file's wins.
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "chat_template.json")
# transformers goes on without any of these if the hub fails, and so builds another tokenizer.
TOKENIZER_FILES = (
    *("config.json", "tokenizer_config.json", "tokenizer.json", "chat_template.jinja"),
    *("special_tokens_map.json", "added_tokens.json"),
)
FOLDER_ADVICE = "it should hold a tokenizer.json or what save_pretrained writes"
HUB_ADVICE = (
    "check the name, the network and, for a gated model, `hf auth login`; "
    "to work from the hub's cache, set HF_HUB_OFFLINE=1"
)


class Keys(NamedTuple):
    """What the user calls each setting, for messages."""

    tokenizer: str = "tokenise.tokenizer"
    eos: str = "tokenise.eos_token"
    trust: str = "tokenise.trust_remote_code: true"


class Described(NamedTuple):
    tokenizer: Tokenizer
    profile: Profile
    definition: str | None
    note: str | None
    unknown: tuple[str, ...] = ()  # files that may hold the chat template, but cannot be asked for offline


def describe(
    name: str, trust: bool, keys: Keys, pattern: str | None = None, tokens: Sequence[str] = ()
) -> Described:
    """Asks a child process, which also does without the time of importing torch.

    `pattern` is one of tiktoken's, to split text with. `tokens` are to be matched in any text.
    """
    if trust or "transformers" in sys.modules:
        return _describe(name, trust, keys, pattern, tokens)
    return ask_child(__name__, [name, keys, pattern, tokens], Described, f"loading {name}")


def _without_torch(question: list[Any]) -> Described:
    name, keys, pattern, tokens = question
    sys.modules["torch"] = None  # type: ignore[assignment]
    return _describe(name, False, Keys(*keys), pattern, tokens)


def _describe(name: str, trust: bool, keys: Keys, pattern: str | None, tokens: Sequence[str]) -> Described:
    try:
        paths, unknown = _fetch(name)
        official = auto_tokenizer(name, trust)
        processor = _processor_settings(paths)
        templates = named_templates(processor.get("chat_template") or official.chat_template)
        profile = read_profile(paths, processor, official.model_max_length)
    except Exception as error:  # the hub, transformers and the parser each have kinds of their own
        if "trust_remote_code" in str(error):
            message = f"{name} runs code of its own; read that code, then allow it with {keys.trust}"
            raise UserError(f"{keys.tokenizer}: {message}") from error
        advice = FOLDER_ADVICE if storage.is_local(name) else HUB_ADVICE
        raise UserError(f"{keys.tokenizer}: cannot load {name} ({first_line(error)}); {advice}") from error

    add_tokens(official, tokens)
    vocab = official.get_vocab()
    if len(vocab) <= len(official.all_special_tokens):
        raise UserError(f"{keys.tokenizer}: {name} has no vocabulary; add its tokenizer.json")
    special = {role: str(token) for role in ROLES if (token := getattr(official, role, None)) in vocab}
    note = None
    if "eos_token" not in special and (usual := [token for token in USUAL_EOS if token in vocab]):
        note = f"the tokenizer names no end-of-text token; taking {usual[0]} ({keys.eos} changes that)"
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
        definition = official.backend_tokenizer.to_str()
        definition = with_pattern(definition, pattern) if pattern else definition
        definition = _with_matched(definition, tokens) if tokens else definition
        identity = definition.encode()
    tokenizer = Tokenizer(
        backend="tokenizers" if definition else "python",
        sha256=hashlib.sha256(identity).hexdigest(),
        vocab_size=max(vocab.values()) + 1,
        special_tokens=special,
        special_ids={role: vocab[token] for role, token in special.items()},
        head=tuple(whole[:start]),
        tail=tuple(whole[start + len(bare) :]),
        chat_template=templates.get("default"),
        template_takes_head=bool(processor) or "default" not in templates,
        tool_template=templates.get("tool_use"),
        template_kwargs={
            role: str(token)
            for role, token in official.special_tokens_map.items()
            if role not in special and role in "".join(templates.values())
        },
        matched_tokens=tuple(tokens),
        gives_types="token_type_ids" in official.model_input_names,
        has_target_mode=hasattr(official, "_switch_to_target_mode"),
        speech=_speech(official, vocab),
    )
    return Described(tokenizer, profile, definition, note, unknown)


def _speech(official: Any, vocab: dict[str, int]) -> Speech | None:
    if not hasattr(official, "set_prefix_tokens") or "<|notimestamps|>" not in vocab:
        return None
    from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

    # A model for English alone has these tokens too, on top of GPT-2's own vocabulary, and never uses them.
    is_english = vocab.get("<|endoftext|>") == 50256
    codes = {} if is_english else {code: code for code in LANGUAGES} | TO_LANGUAGE_CODE
    languages = {name: vocab[f"<|{code}|>"] for name, code in codes.items() if f"<|{code}|>" in vocab}
    tasks = {task: vocab[f"<|{task}|>"] for task in ("transcribe", "translate")}
    return Speech(languages, tasks, vocab["<|notimestamps|>"], official.language)


def _fetch(name: str) -> tuple[dict[str, Path], tuple[str, ...]]:
    """The model's files that exist, and those of the template that the hub's cache knows nothing of."""
    repository, revision = split_revision(name)
    paths, unknown = {}, []
    for file in () if Path(name).is_file() else (*TOKENIZER_FILES, *PROCESSOR_FILES, *EMBEDDER_FILES):
        try:
            if path := model_file(repository, file, revision, fresh=True):
                paths[file] = path
        except HubError as error:
            if not is_offline():
                raise HubError(f"the hub did not give its {file}: {error}") from error
            unknown.append(file)
    return paths, tuple(file for file in unknown if file in (*PROCESSOR_FILES, "chat_template.jinja"))


def _processor_settings(paths: dict[str, Path]) -> dict[str, Any]:
    processor: dict[str, Any] = {}
    for file in filter(paths.__contains__, PROCESSOR_FILES):
        processor |= json.loads(paths[file].read_bytes())
    return processor


def named_templates(given: Any) -> dict[str, str]:
    """From a template, a mapping of them, or the list in which a tokenizer_config.json keeps several."""
    if isinstance(given, list):
        return {entry["name"]: entry["template"] for entry in given}
    return given if isinstance(given, dict) else {"default": given} if given else {}


def add_tokens(official: Any, tokens: Sequence[str]) -> None:
    from transformers import AddedToken

    added = {token.content for token in official.added_tokens_decoder.values()}
    if missing := [token for token in tokens if token not in added]:
        official.add_tokens([AddedToken(token, normalized=False) for token in missing])


def _with_matched(definition: str, tokens: Sequence[str]) -> str:
    """An added token is matched in a user's text unless it is marked as special."""
    parsed = json.loads(definition)
    for token in parsed["added_tokens"]:
        token["special"] &= token["content"] not in tokens
    return json.dumps(parsed, ensure_ascii=False, separators=(",", ":"))


if __name__ == "__main__":
    answer_parent(_without_torch, list)
