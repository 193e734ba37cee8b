"""Writes tokloom/tokenizer/model_types.py: `python -m tools.model_types`.

Every causal and vision-language class of transformers gets a tiny random model, and `check_packing` runs on
it under each attention that the class has. It takes about ten minutes.
"""

import json
import sys
import tempfile
import textwrap
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers.models.auto import modeling_auto as auto

import tokloom
from tokloom.core.errors import first_line
from tokloom.media.image.families.table import FAMILIES
from tokloom.pipeline.all_stages import run_all
from tokloom.pipeline.run import Run
from tokloom.pipeline.settings import build_settings
from tokloom.tokenizer.profile import leaking_layers
from tools.flash import flash_attention

TABLE = Path(tokloom.__file__).parent / "tokenizer/model_types.py"
MOST_PARAMETERS = 150_000_000
WIDTH, HEADS, HEAD, VOCABULARY = 64, 4, 16, 320
SIZES = {
    **dict.fromkeys(("hidden_size", "d_model", "n_embd", "embed_dim", "embedding_size", "emb_dim"), WIDTH),
    **dict.fromkeys(("out_hidden_size", "word_embed_proj_dim", "projection_dim", "text_hidden_size"), WIDTH),
    **dict.fromkeys(("num_attention_heads", "n_head", "n_heads", "num_heads", "attention_heads"), HEADS),
    **dict.fromkeys(("num_key_value_heads", "num_kv_heads", "decoder_attention_heads"), HEADS),
    "encoder_attention_heads": HEADS,
    **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), HEADS),
    **dict.fromkeys(("head_dim", "v_head_dim", "kv_lora_rank", "q_lora_rank", "qk_head_dim"), HEAD),
    **dict.fromkeys(("qk_rope_head_dim", "qk_nope_head_dim", "rotary_dim"), HEAD // 2),
    **dict.fromkeys(("n_routed_experts", "num_experts", "num_local_experts", "moe_num_experts"), 4),
    **dict.fromkeys(("num_experts_per_tok", "num_experts_per_token", "moe_k", "moe_topk"), 2),
    **dict.fromkeys(("n_group", "topk_group"), 1),
}
LAYERS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "depth")
FEW_LAYERS = 6  # enough for every kind of layer in a model that alternates them
# Some classes work out a size from several others, or name layers by number, and take only a milder way.
_OUTER_SIZES = {key: size for key, size in SIZES.items() if "head" not in key and "rank" not in key}
WAYS = [(sizes, layers) for sizes in (SIZES, _OUTER_SIZES, {}) for layers in (FEW_LAYERS, 1000)]
NEEDED = ("head_dim", "num_key_value_heads", "n_routed_experts", "num_experts_per_tok")  # but null by default


def classes() -> dict[str, str]:
    """The class that is trained, by model type."""
    return {**auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, **auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES}


def encoders() -> set[str]:
    return {
        *auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
        *auto.MODEL_FOR_ZERO_SHOT_IMAGE_CLASSIFICATION_MAPPING_NAMES,
    }


def packed_result(folder: Path) -> Path:
    """Rows of several short documents, with an id for each byte."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({letter: at + 8 for at, letter in enumerate(alphabet)} | _specials(), []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<7>").save_pretrained(
        folder / "bytes"
    )
    texts = [
        "Mills grind.",
        "Rain falls on the hill.",
        "Why not?",
        "A loom weaves cloth.",
        "So it goes",
        "Tea",
    ]
    (folder / "data").mkdir()
    (folder / "data/d.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    keys = {
        "data": str(folder / "data"),
        "tokenise": {"tokenizer": str(folder / "bytes")},
        "pack": {"strategy": "greedy", "max_len": 48},
        "runtime": {"workers": 1, "work_dir": str(folder / "work")},
    }
    with Run.open(build_settings(None, [keys]), folder / "out") as run:
        list(run_all(run))
    return folder / "out"


def _specials() -> dict[str, int]:
    return {f"<{number}>": number for number in range(8)}


def _shrunk(config: dict[str, Any], sizes: dict[str, int], most_layers: int) -> dict[str, Any]:
    made = {key: value for key, value in config.items() if value is not None or key not in NEEDED}
    made = {key: sizes.get(key) for key in NEEDED if key in config} | made
    layers = next((made[key] for key in LAYERS if isinstance(made.get(key), int)), 0)
    for key, value in made.items():
        if isinstance(value, dict):
            made[key] = _shrunk(value, sizes, most_layers)
        elif isinstance(value, list) and len(value) == layers > most_layers:
            made[key] = value[: most_layers - 1] + value[-1:]
        elif type(value) is not int or not isinstance(key, str):
            continue
        elif key in LAYERS:
            made[key] = min(value, most_layers)
        elif key in sizes and value:
            made[key] = sizes[key]
        elif "intermediate" in key or "ffn" in key or key in ("n_inner", "dff"):
            made[key] = min(value, WIDTH)
        elif key.startswith("vocab_size"):
            made[key] = VOCABULARY
        elif key.endswith(("token_id", "token_index")) and value >= VOCABULARY:
            made[key] = VOCABULARY - 1
    if made.get("qk_rope_head_dim") and config.get("head_dim") == config["qk_rope_head_dim"]:
        made["head_dim"] = made["qk_rope_head_dim"]
    if isinstance(rope := made.get("rope_parameters"), dict) and "head_dim" in sizes:
        pairs = int(HEAD * rope.get("partial_rotary_factor", 1)) // 2
        if "mrope_section" in rope or any(word in made.get("model_type", "") for word in ("vl", "4v", "3_5")):
            rope["mrope_section"] = [pairs - 2 * (pairs // 3), pairs // 3, pairs // 3]
    return made


def tiny_models(model_type: str) -> Iterator[Any]:
    """One for each way of shrinking that the class takes, with weights large enough for a leak to show."""
    model_class = getattr(transformers, classes()[model_type])
    for sizes, layers in WAYS:
        with suppress(Exception):  # each class has errors of its own
            config_class = model_class.config_class
            config = config_class.from_dict(_shrunk(config_class().to_dict(), sizes, layers))
            with torch.device("meta"):
                count = sum(weights.numel() for weights in model_class(config).parameters())
            if count <= MOST_PARAMETERS:
                torch.manual_seed(0)
                model = model_class(config).float().requires_grad_(False).eval()
                for weights in model.parameters():
                    if weights.ndim > 1 and weights.is_floating_point():
                        weights.normal_(0, weights.shape[-1] ** -0.5)
                yield model


def verdict(model_type: str, result: Path) -> tuple[str, str]:
    """PACKABLE, LEAKING or UNTESTED, and why."""
    mrope, why = model_type in FAMILIES["qwen"].models, "no tiny model could be built"
    # A hybrid's default layers may all be attention, and no released model's are.
    with suppress(Exception):
        config = getattr(transformers, classes()[model_type]).config_class()
        if layers := leaking_layers(config.get_text_config().to_dict()):
            return "LEAKING", layers
    for model in tiny_models(model_type):
        try:
            return _checked(model, result, mrope)
        except Exception as error:
            why = f"{type(error).__name__}: {first_line(error)}"
    return "UNTESTED", why


def _checked(model: Any, result: Path, mrope: bool) -> tuple[str, str]:
    loader = tokloom.loader(result, batch_size=2, mrope=mrope)
    for attention in ("eager", "sdpa") if model._supports_sdpa else ("eager",):
        model.set_attn_implementation(attention)
        check = tokloom.check_packing(model, loader)
        if check.difference == float("inf"):
            raise ValueError("its logits are not finite")
        if not check:
            return "LEAKING", attention
    if tokloom.check_packing(model, tokloom.loader(result, batch_size=2, mrope=mrope, isolation="none")):
        raise ValueError("the check does not notice a leak in this model")
    if model._supports_flash_attn:
        with flash_attention(model):
            if not tokloom.check_packing(model, loader):
                return "LEAKING", "FlashAttention"
    return "PACKABLE", ""


def table(groups: dict[str, set[str]]) -> str:
    comments = {
        "ENCODERS": "Those with a masked language model, and those like CLIP.",
        "PACKABLE": "`check_packing` passes, under eager attention, SDPA and FlashAttention's interface.",
        "LEAKING": "It fails under one of them, or the model has layers that carry state along a row.",
        "UNTESTED": "It could not be run.",
    }
    parts = [
        f'"""The model types of transformers {transformers.__version__}. '
        '`python -m tools.model_types` writes this file."""\n\n\n'
        "def _names(text: str) -> frozenset[str]:\n    return frozenset(text.split())\n\n"
    ]
    for name, comment in comments.items():
        names = " ".join(sorted(groups[name]))
        lines = textwrap.fill(
            names, 110, initial_indent="    ", subsequent_indent="    ", break_on_hyphens=False
        )
        parts.append(f'# {comment}\n{name} = _names("""\n{lines}\n""")\n')
    return "\n".join(parts)


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    groups: dict[str, set[str]] = {
        "ENCODERS": encoders(),
        "PACKABLE": set(),
        "LEAKING": set(),
        "UNTESTED": set(),
    }
    with tempfile.TemporaryDirectory() as scratch:
        packed = packed_result(Path(scratch))
        for name in sys.argv[1:] or classes():
            group, reason = verdict(name, packed)
            groups[group].add(name)
            print(name, group, reason, flush=True)
    if not sys.argv[1:]:
        TABLE.write_text(table(groups))
