"""Tiny, randomly initialised models of the real classes. Each builder saves one and returns its folder."""

import json
import shutil

from tests.runs import GPT2

QWEN_SPECIAL = (
    "endoftext im_start im_end object_ref_start object_ref_end box_start box_end quad_start quad_end "
    "vision_start vision_end vision_pad image_pad video_pad"
)
TOWER = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
LANGUAGE = {**TOWER, "num_key_value_heads": 2}
VQGAN = {
    "embed_dim": 8,
    "num_embeddings": 64,
    "latent_channels": 8,
    "base_channels": 32,
    "channel_multiplier": [1, 1],
    "num_res_blocks": 1,
    "resolution": 64,
}


def _save(folder, kind, config, *others):
    import torch

    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = kind(config)
    for part in (model, *others):
        part.save_pretrained(folder)
    return folder


def qwen_files(folder):
    """Qwen2.5-VL without weights: GPT-2's merges, padded so that Qwen's special tokens get their real ids."""
    import transformers as t

    gpt2 = json.loads(t.AutoTokenizer.from_pretrained(GPT2).backend_tokenizer.to_str())["model"]
    tokens = sorted(gpt2["vocab"].keys() - {"<|endoftext|>"}, key=gpt2["vocab"].get)
    tokens += [f"unused{number}" for number in range(len(tokens), 151643)]
    special = [f"<|{name}|>" for name in QWEN_SPECIAL.split()]
    vocabulary = {token: number for number, token in enumerate(tokens + special)}
    merges = list(map(tuple, gpt2["merges"]))
    t.Qwen2Tokenizer(
        vocabulary, merges, eos_token="<|im_end|>", extra_special_tokens=special
    ).save_pretrained(folder)
    template = (
        "{% for message in messages %}<|im_start|>{{ message.role }}\n"
        "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
        "{{ '<|vision_start|><|image_pad|><|vision_end|>' if part.type == 'image' else part.text }}"
        "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    t.Qwen2VLImageProcessorPil().save_pretrained(folder)
    t.Qwen2_5_VLConfig().save_pretrained(folder)
    return folder


def qwen2_5_vl(folder, files):
    """With the tokenizer, chat template and image processor of the `qwen_files` fixture."""
    import transformers as t

    ignore = shutil.ignore_patterns("config.json", "generation_config.json")
    shutil.copytree(files, folder, ignore=ignore, copy_function=shutil.copyfile, dirs_exist_ok=True)
    folder.chmod(0o755)
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [2, 1, 1]}
    vision = {"depth": 2, "hidden_size": 16, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 16}
    config = t.Qwen2_5_VLConfig(
        text_config={**LANGUAGE, "vocab_size": 151936, "rope_parameters": rope},
        vision_config={**vision, "fullatt_block_indexes": [1]},
        tie_word_embeddings=True,
    )
    return _save(folder, t.Qwen2_5_VLForConditionalGeneration, config)


def smolvlm(folder):
    """Tiles of 64 pixels and 4 tokens, up to 4 along a side; no tokenizer."""
    import transformers as t

    config = t.Idefics3Config(
        vision_config={**TOWER, "image_size": 64, "patch_size": 16},
        text_config={**LANGUAGE, "model_type": "llama", "vocab_size": 64},
        scale_factor=2,
        image_token_id=63,
        pad_token_id=0,
    )
    processor = t.Idefics3ImageProcessorPil(size={"longest_edge": 256}, max_image_size={"longest_edge": 64})
    return _save(folder, t.Idefics3ForConditionalGeneration, config, processor)


def llava(folder, tokenizer="HuggingFaceTB/SmolLM2-135M-Instruct", pad=False):
    """16 tokens an image, with a whole processor: that tokenizer with `<image>`, and a chat template."""
    import transformers as t

    words = t.AutoTokenizer.from_pretrained(tokenizer, extra_special_tokens={"image_token": "<image>"})
    template = (
        "{% for message in messages %}{{ message.role | upper }}: "
        "{% for part in message.content %}"
        "{{ '<image>\n' if part.type == 'image' else part.text }}{% endfor %}"
        "{{ eos_token if message.role == 'assistant' else ' ' }}{% endfor %}"
        "{% if add_generation_prompt %}ASSISTANT: {% endif %}"
    )
    images = t.LlavaImageProcessorPil(size={"shortest_edge": 56}, crop_size=56, do_pad=pad)
    processor = t.LlavaProcessor(images, words, 14, "default", template, num_additional_image_tokens=1)
    config = t.LlavaConfig(
        vision_config=t.CLIPVisionConfig(**TOWER, image_size=56, patch_size=14),
        text_config=t.LlamaConfig(**LANGUAGE, vocab_size=len(words)),
        image_token_index=words.image_token_id,
        image_seq_length=16,
    )
    return _save(folder, t.LlavaForConditionalGeneration, config, processor)


def clip(folder):
    """Both towers; 4x4 patches."""
    import transformers as t

    config = t.CLIPConfig(text_config=TOWER, vision_config={**TOWER, "image_size": 64, "patch_size": 16})
    return _save(folder, t.CLIPModel, config, t.CLIPImageProcessorPil(size=64, crop_size=64))


def siglip(folder):
    """Both towers; 4x4 patches, with pixels left over at the edges as in the 384-pixel models."""
    import transformers as t

    config = t.SiglipConfig(text_config=TOWER, vision_config={**TOWER, "image_size": 60, "patch_size": 14})
    return _save(folder, t.SiglipModel, config, t.SiglipImageProcessorPil(size={"height": 60, "width": 60}))


def vit(folder):
    """A classifier, as most ViT checkpoints are; 4x4 patches."""
    import transformers as t

    config = t.ViTConfig(**TOWER, image_size=64, patch_size=16)
    return _save(folder, t.ViTForImageClassification, config, t.ViTImageProcessorPil(size=64))


def vqgan(folder):
    """Chameleon's VQ-GAN alone, with no processor's file: 32x32 codes out of 64."""
    import transformers as t

    return _save(folder, t.ChameleonVQVAE, t.ChameleonVQVAEConfig(**VQGAN))


def chameleon(folder):
    """A whole Chameleon round such a VQ-GAN, with its image processor; no tokenizer."""
    import transformers as t

    config = t.ChameleonConfig(**LANGUAGE, vocab_size=64, vq_config=VQGAN, vocabulary_map={"<image>": 3})
    processor = t.ChameleonImageProcessorPil(size=64, crop_size=64)
    return _save(folder, t.ChameleonForConditionalGeneration, config, processor)
