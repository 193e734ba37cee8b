"""The model's profile: the facts in its files from which a job's defaults and limits follow.

Reading it needs transformers, for the defaults of the model's type. So it is read and cached together with
the tokenizer.
"""

import copy
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct

from tokloom.tokenizer.model_types import ENCODERS, LEAKING, PACKABLE, UNTESTED

Kind = Literal["decoder", "encoder", "encoder-decoder"]
Config = Mapping[str, Any]

PROMPTS_FILE = "config_sentence_transformers.json"
EMBEDDER_FILES = (PROMPTS_FILE, "modules.json")  # of Sentence Transformers
JINA_PREFIXES = ("Query: ", "Passage: ")  # which are in Jina's code, and in none of its files
_TEXT_SECTIONS = ("thinker_config", "text_config", "llm_config", "language_config")
_CONTEXT_KEYS = (
    "max_position_embeddings",
    "n_positions",
    "max_seq_len",
    "max_sequence_length",
    "seq_length",
    "max_target_positions",
)
_NO_LIMIT = 10**9  # a tokenizer without one says 1e30
# What lets packed examples see each other, and may be switched on in a model whose type is packable.
# Found in a layer's type, in the name of a setting that is on, or in the model's type.
_SIGNS = {
    "linear attention": r"linear_att|linear_conv|linear_key_head|lightning|deltanet|rwkv|xlstm",
    "state-space layers": r"mamba|^ssm_|recurrent|lru_width",
    "convolutions": r"^conv$|conv_l_cache|conv_kernel|^lfm2",
}
_SWITCHES = {"alibi": "ALiBi", "use_bidirectional_attention": "attention in both directions"}


class Profile(Struct, frozen=True, omit_defaults=True):
    """What a model's files do not say is None or empty, and limits nothing."""

    kind: Kind | None = None
    model_types: tuple[str, ...] = ()  # its own, then those of the language model in it
    context: int | None = None  # the most tokens in a sequence
    modalities: tuple[str, ...] = ("text",)
    prefixes: tuple[str, str] = ("", "")  # before a query, and before a passage
    is_jina: bool = False  # Jina Embeddings v4 or a fine-tuned copy, which takes no text without a prefix
    leaks_through: str | None = None  # the layers in which packed examples cannot be kept apart
    is_classifier: bool = False  # it has a head for classes or for a score
    classes: tuple[str, ...] = ()  # that head's, by id
    is_embedder: bool = False  # a Sentence Transformers model, which embeds each text by itself

    @property
    def has_images(self) -> bool:
        return "image" in self.modalities

    @property
    def is_packable(self) -> bool:
        """Whether its type was proved to keep packed examples apart, and its settings add nothing to that."""
        is_proved = bool(self.model_types) and self.model_types[0] in PACKABLE
        return is_proved and (LEAKING | UNTESTED).isdisjoint(self.model_types) and not self.leaks_through

    @property
    def has_towers(self) -> bool:
        """Like CLIP, it encodes images and texts apart, so an image takes none of its context."""
        return self.kind == "encoder" and self.has_images


def read_profile(paths: Mapping[str, Path], processor: Config, tokenizer_limit: int) -> Profile:
    """`paths` has the model's files by name, and `processor` the settings in those of its processor."""
    stated = json.loads(paths["config.json"].read_bytes()) if "config.json" in paths else {}
    sections = [_with_defaults(stated)]
    while inner := next(filter(None, map(sections[-1].get, _TEXT_SECTIONS)), None):
        sections.append(inner)
    config, text = sections[0], sections[-1]
    kind, is_jina = _kind(config), "JinaEmbeddingsV4Model" in (config.get("architectures") or ())
    # A saved section leaves out its type's defaults. Elsewhere a default limits only a table of positions.
    is_stated = any(map(stated.get, (*_TEXT_SECTIONS, *_CONTEXT_KEYS)))
    context = _context(text, kind) if is_stated or not text.get("rope_parameters") else None
    named = {"image": any("image" in key for key in processor)}
    named["video"] = any("video" in key for section in sections for key in section)
    named["audio"] = any("audio" in key or "mel_bins" in key for section in sections for key in section)
    is_classifier = any(
        name.endswith("ForSequenceClassification") for name in config.get("architectures") or ()
    )
    names = stated.get("id2label") or {} if is_classifier else {}
    return Profile(
        kind=kind,
        model_types=tuple(dict.fromkeys(filter(None, (section.get("model_type") for section in sections)))),
        context=context or (int(tokenizer_limit) if tokenizer_limit < _NO_LIMIT else None),
        modalities=("text", *(name for name in named if named[name])),
        prefixes=JINA_PREFIXES if is_jina else _prompts(paths),
        is_jina=is_jina,
        leaks_through=leaking_layers(text),
        is_classifier=is_classifier,
        classes=tuple(str(names[number]) for number in sorted(names, key=int)),
        is_embedder=not is_classifier and any(map(paths.__contains__, EMBEDDER_FILES)),
    )


def _with_defaults(stated: Config) -> Config:
    """config.json with the defaults of its type, which may be all that says what its layers are."""
    import transformers

    config = dict(stated)
    with suppress(Exception):  # of a type that transformers does not know, or that it refuses
        config |= transformers.CONFIG_MAPPING[config["model_type"]].from_dict(copy.deepcopy(config)).to_dict()
    return config


def _kind(config: Config) -> Kind | None:
    model_type, classes = config.get("model_type"), " ".join(config.get("architectures") or ())
    if config.get("is_encoder_decoder") or "EncoderModel" in classes:
        return "encoder-decoder"
    if config.get("is_decoder") or "ForCausalLM" in classes or "LMHeadModel" in classes:
        return "decoder"
    if model_type in ENCODERS:
        return "encoder"
    return "decoder" if model_type in PACKABLE | LEAKING | UNTESTED else None


def _context(config: Config, kind: Kind | None) -> int | None:
    limits = (config.get(key) for key in _CONTEXT_KEYS)
    positions = next((limit for limit in limits if isinstance(limit, int) and limit > 0), None)
    if positions is None:
        return None
    if kind == "encoder" and (positions - 2).bit_count() == 1:
        return positions - 2  # RoBERTa and its kin keep their first two positions for padding
    # Qwen's owners extend a model by adding YaRN to its config.json, and leave its positions as they were.
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    if rope.get("rope_type", rope.get("type")) != "yarn":
        return positions
    extended = (rope.get("factor") or 0) * (rope.get("original_max_position_embeddings") or 0)
    return max(positions, int(extended))


def _prompts(paths: Mapping[str, Path]) -> tuple[str, str]:
    """Those that Sentence Transformers' `encode_query` and `encode_document` use."""
    settings = json.loads(paths[PROMPTS_FILE].read_bytes()) if PROMPTS_FILE in paths else {}
    prompts = settings.get("prompts") or {}
    default = prompts.get(settings.get("default_prompt_name")) or ""
    passage = next(filter(None, map(prompts.get, ("document", "passage", "corpus"))), default)
    return prompts.get("query") or default, passage


def leaking_layers(config: Config) -> str | None:
    """Of a language model. A vision tower's layers see each image alone, so they do not count."""
    for key, kind in _SWITCHES.items():
        if config.get(key) in (True, "all"):
            return kind
    listed = config.get("layer_types") or config.get("layers_block_type")
    names = [config.get("model_type", ""), *(listed or (key for key, value in config.items() if value))]
    # Some hybrids call every layer that.
    if "hybrid" in names:
        return "state-space layers"
    signs = (kind for kind, sign in _SIGNS.items() for name in names if re.search(sign, str(name).lower()))
    return next(signs, None)
