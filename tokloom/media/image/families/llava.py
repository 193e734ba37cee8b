"""LLaVA: a plain tower at its one size, and a connector to the language model."""

from typing import Any

from msgspec.structs import replace

from tokloom.media.image.families.family import Config, Family, Model, check_budget
from tokloom.media.image.families.plain import CLIP, Crop, crop_for


def _geometry(config: Config, processor: Config, encoder: str, budget: int | None) -> Crop:
    tower = config.get("vision_config", {})
    crop = crop_for(processor, tower.get("patch_size", 14), None)
    class_token = "siglip" not in tower.get("model_type", "clip")
    extra = class_token - (config.get("vision_feature_select_strategy", "default") == "default")
    tokens = (crop.height // crop.patch) * (crop.width // crop.patch) + max(extra, 0)
    check_budget(budget, tokens, "LLaVA's one size, which cannot shrink")
    pads = "Llava" in processor.get("image_processor_type", "") and processor.get("do_pad", False)
    return replace(crop, pad=pads, extra_tokens=extra)


def connector_vectors(tower: Any, inputs: dict[str, Any]) -> Any:
    import torch

    return torch.cat(list(tower.get_image_features(**inputs, return_dict=True).pooler_output))


FAMILY = Family(
    models={"llava": Model("CLIP", "LlavaModel")},
    processors={"Llava": CLIP},
    geometry=_geometry,
    forward=connector_vectors,
    placeholder=lambda grid, tokens: "<image>" * tokens,
    markers=("<image>",),
    processor_files=("tokenizer_config.json", "processor_config.json"),
)
