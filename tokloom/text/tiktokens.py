"""tiktoken's encodings, built from the hub's copies: tiktoken would fetch them from a host of its own."""

import json
from typing import Any

from tokloom.core.errors import require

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
