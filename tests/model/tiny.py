"""A tiny random model of a real model's class, from its own config.json."""

import torch
import transformers

WIDTH = 32
SIZES = {
    **dict.fromkeys(("hidden_size", "out_hidden_size", "embed_dim", "d_model", "output_dim"), WIDTH),
    **dict.fromkeys(("intermediate_size", "encoder_ffn_dim"), 48),
    **dict.fromkeys(("num_attention_heads", "num_heads", "attention_heads", "encoder_attention_heads"), 2),
    **dict.fromkeys(("num_key_value_heads", "linear_num_key_heads", "linear_num_value_heads"), 2),
    **dict.fromkeys(("num_hidden_layers", "depth"), 2),
    **dict.fromkeys(("num_global_layers", "encoder_layers"), 1),
    **dict.fromkeys(("head_dim", "linear_key_head_dim", "linear_value_head_dim"), 16),
    **dict.fromkeys(("fullatt_block_indexes", "cross_attention_layers"), (1,)),
    **dict.fromkeys(("deepstack_visual_indexes", "intermediate_layers_indices"), (0,)),
    "vision_output_dim": 2 * WIDTH,
    "pad_token_id": 0,
}


def _shrunk(config, vocabulary):
    made = {
        key: _shrunk(value, vocabulary) if isinstance(value, dict) else value for key, value in config.items()
    }
    made |= {
        key: list(size) if isinstance(size, tuple) else size for key, size in SIZES.items() if key in made
    }
    if "vocab_size" in made:
        made["vocab_size"] = vocabulary
    if made.get("layer_types"):
        made["layer_types"] = [made["layer_types"][0], "full_attention"]
    if "mrope_section" in made:
        pairs = int(8 * made.get("partial_rotary_factor", 1))
        made["mrope_section"] = [pairs - 2 * (pairs // 3), pairs // 3, pairs // 3]
    return made


def tiny_model(folder, processor):
    """With weights large enough for positions, masks and pixels to matter."""
    config = transformers.AutoConfig.from_pretrained(folder)
    config = getattr(config, "thinker_config", config)
    config = type(config).from_dict(_shrunk(config.to_dict(), len(processor.tokenizer)))
    if config.model_type == "glm4v":  # whose file has this where transformers no longer looks for it
        config.text_config.rope_parameters |= {"partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
    # Some of the folders are assembled from several models' files.
    if hasattr(processor, "image_token"):
        token = getattr(processor.tokenizer, "image_token", processor.image_token)
        config.image_token_id = processor.tokenizer.convert_tokens_to_ids(token)
    torch.manual_seed(0)
    if "omni" in config.model_type:
        model = transformers.Qwen2_5OmniThinkerForConditionalGeneration(config)
    elif config.model_type == "qwen2_audio":
        model = transformers.Qwen2AudioForConditionalGeneration(config)
    else:
        model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    model.requires_grad_(False).eval()
    for name, weights in model.named_parameters():
        if weights.ndim > 1 or "gate" in name:
            weights.normal_(0, 0.2)
    return model
