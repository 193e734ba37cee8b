"""Chameleon's VQ-GAN, saved alone or inside the whole model: an image becomes a square grid of codes."""

from tokloom.media.image.families.family import Config, Family, Model
from tokloom.media.image.families.plain import CLIP, Crop, crop_for, placeholder
from tokloom.media.image.pixels import LANCZOS

_VQGAN = Model("Chameleon", "ChameleonVQVAE", "vq_config", "vqmodel")
_DEFAULTS = {**CLIP, "image_mean": 1, "image_std": 1, "rescale_factor": 0.0078, "resample": LANCZOS}


def _geometry(config: Config, processor: Config, encoder: str, budget: int | None) -> Crop:
    vqgan = config.get("vq_config", config)
    stride = 2 ** (len(vqgan.get("channel_multiplier", range(5))) - 1)
    if "image_processor_type" not in processor:  # a VQ-GAN saved alone has no processor's file
        side = vqgan.get("resolution", 512)
        processor = processor | {"size": side, "crop_size": side}
    return crop_for(processor, stride, budget)


FAMILY = Family(
    models={"chameleon": _VQGAN, "chameleon_vqgan": _VQGAN},
    processors={"Chameleon": _DEFAULTS},
    geometry=_geometry,
    forward=lambda tower, inputs: tower.encode(inputs["pixel_values"]).image_tokens,
    placeholder=placeholder,
    markers=(),  # the vocabulary chooses those around codes
    encoders=("codes",),
    codebook_size=lambda config: config.get("vq_config", config).get("num_embeddings", 8192),
)
