"""From the settings and a model's configuration files to an Encoding."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from tokloom.core.errors import UserError
from tokloom.core.settings import EncodeSettings
from tokloom.vision.checkpoint import Checkpoint
from tokloom.vision.codebook import BLOCK
from tokloom.vision.encoding import Colours, Crop, Encoding, Layout, Patches, Tiles

Config = dict[str, Any]

LANCZOS, BILINEAR, BICUBIC = 1, 2, 3
CODES_SIDE = 32  # of a codebook's grid, where no budget is given
MAX_CODES_SIDE = 256

# What transformers assumes where an image processor's file is silent.
_CLIP_COLOURS = {
    "image_mean": (0.48145466, 0.4578275, 0.40821073),
    "image_std": (0.26862954, 0.26130258, 0.27577711),
}
_HALVES = {"image_mean": 0.5, "image_std": 0.5}
_CLIP = {**_CLIP_COLOURS, "size": {"shortest_edge": 224}, "do_center_crop": True, "crop_size": 224}
_SQUARE = {**_HALVES, "size": {"height": 224, "width": 224}}
_IDEFICS = {**_HALVES, "resample": LANCZOS, "size": {"longest_edge": 1456}, "do_image_splitting": True}
PROCESSORS: dict[str, Config] = {
    "Qwen2VL": {**_CLIP_COLOURS, "patch_size": 14, "merge_size": 2, "temporal_patch_size": 2},
    "Idefics3": _IDEFICS,
    "SmolVLM": _IDEFICS,
    "Llava": _CLIP,
    "CLIP": _CLIP,
    "Bit": _CLIP,
    "Siglip": _SQUARE,
    "ViT": {**_SQUARE, "resample": BILINEAR},
    "Chameleon": {**_CLIP, "image_mean": 1, "image_std": 1, "rescale_factor": 0.0078, "resample": LANCZOS},
}


class Files(NamedTuple):
    """A model's configuration: its own, and its image processor's with the defaults filled in."""

    model: Config
    image: Config


class Family(NamedTuple):
    layout: Layout
    processor: str  # the usual one
    geometry: Callable[[Files, str, int | None], Patches | Tiles | Crop]
    encoders: tuple[str, ...]


def describe(settings: EncodeSettings, budget: int | None) -> Encoding:
    """The encoding that `settings` and image_max_len ask for. A codebook's digest is left to the caller."""
    if settings.model is None:
        return _blocks(settings, budget) if settings.encoder == "codes" else _plain_patches(settings, budget)
    checkpoint = Checkpoint.of(settings.model)
    family = FAMILIES[model_type(checkpoint)]
    if settings.encoder not in family.encoders:
        served = " or ".join(family.encoders)
        raise checkpoint.error(f"does not serve the {settings.encoder} encoder; set encode.encoder: {served}")
    image = PROCESSORS[processor_name(checkpoint)] | _given(checkpoint.image_config())
    found = Files(checkpoint.read("config.json"), image)
    if not image.get("do_resize", True):
        raise checkpoint.error("does not resize images, so nothing bounds their size; set its do_resize")
    try:
        geometry = family.geometry(found, settings.encoder, budget)
        encoding = Encoding(
            settings.encoder,
            family.layout,
            geometry,
            image.get("resample", BICUBIC),
            _colours(image),
            settings.lazy,
        )
        encoding = msgspec.convert(msgspec.to_builtins(encoding), Encoding)  # checks the files' types
    except UserError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        raise checkpoint.error(f"has image settings that tokloom cannot follow ({error!r})") from error
    if settings.encoder in ("patches", "pixels"):
        return replace(encoding, encoder="patches") if family.layout == "qwen" else encoding
    size = _quantiser(found).get("num_embeddings", 8192) if settings.encoder == "codes" else 0
    return replace(encoding, model=checkpoint.identity(), dtype=settings.dtype, codebook_size=size)


def model_type(checkpoint: Checkpoint) -> str:
    """A key of FAMILIES. Models built on Qwen2-VL, such as Jina v4, are known by their processor."""
    kind = str(checkpoint.read("config.json").get("model_type", ""))
    if kind in FAMILIES:
        return kind
    if _named_processor(checkpoint) == "Qwen2VL":
        return "qwen2_5_vl"
    what = f"is of type {kind}" if kind else "has no config.json that names its model_type"
    raise checkpoint.error(f"{what}; tokloom reads images for {', '.join(FAMILIES)}")


def processor_name(checkpoint: Checkpoint) -> str:
    """A key of PROCESSORS: the start of the name of the official image processor's class."""
    name = _named_processor(checkpoint) or FAMILIES[model_type(checkpoint)].processor
    if name not in PROCESSORS:
        raise checkpoint.error(f"has a {name} image processor; tokloom follows {', '.join(PROCESSORS)}")
    return name


def _named_processor(checkpoint: Checkpoint) -> str:
    image = checkpoint.image_config()
    name = str(image.get("image_processor_type") or image.get("feature_extractor_type") or "")
    return name.partition("ImageProcessor")[0].removesuffix("FeatureExtractor").replace("2_5_", "2")


def _given(config: Config) -> Config:
    return {key: value for key, value in config.items() if value is not None}


def _colours(image: Config) -> Colours:
    scale = image.get("rescale_factor", 1 / 255) if image.get("do_rescale", True) else 1.0
    if not image.get("do_normalize", True):
        return Colours(scale)
    mean, std = (
        (float(value),) * 3 if isinstance(value, int | float) else tuple(value)
        for value in (image["image_mean"], image["image_std"])
    )
    return Colours(scale, mean, std)


def _at_least(budget: int | None, least: int, what: str) -> None:
    if budget is not None and budget < least:
        raise UserError(f"image_max_len: {budget} is less than {what}; set it to {least} or more, or to null")


def _plain_patches(settings: EncodeSettings, budget: int | None) -> Encoding:
    # With no model there is no size of its own to stay under, so a budget alone decides.
    image = PROCESSORS["Qwen2VL"] | ({"max_pixels": 2**62} if budget else {})
    geometry = _patches(Files({}, image), "patches", budget)
    return Encoding("patches", "qwen", geometry, BICUBIC, _colours(image), settings.lazy)


def _blocks(settings: EncodeSettings, budget: int | None) -> Encoding:
    side = BLOCK * min(math.isqrt(budget) if budget else CODES_SIDE, MAX_CODES_SIDE)
    geometry = Crop(side, side, BLOCK, side)
    return Encoding("codes", "codes", geometry, BICUBIC, Colours(), codebook_size=settings.codebook_size)


def _patches(found: Files, encoder: str, budget: int | None) -> Patches:
    image, size = found.image, found.image.get("size", {})
    patch, merge = image["patch_size"], image["merge_size"]
    least = image.get("min_pixels") or size.get("shortest_edge") or 56 * 56
    most = image.get("max_pixels") or size.get("longest_edge") or 28 * 28 * 1280
    per_cell = 1 if encoder == "features" else merge**2
    _at_least(budget, per_cell, "the patches of one image token")
    if budget:
        most = min(most, budget * (patch * merge) ** 2 // per_cell)
    cells = budget // per_cell if budget else None
    return Patches(patch, merge, image["temporal_patch_size"], min(least, most), most, cells)


def _tiles(found: Files, encoder: str, budget: int | None) -> Tiles:
    model, image = found
    side = image.get("max_image_size", {}).get("longest_edge", 364)
    tokens = (side // model["vision_config"]["patch_size"] // model["scale_factor"]) ** 2
    _at_least(budget, tokens, "the positions of one tile")
    most = budget // tokens if budget else None
    return Tiles(side, tokens, image["size"]["longest_edge"], image["do_image_splitting"], most)


def _crop(image: Config, patch: int, budget: int | None) -> Crop:
    """The processor's own size or, if that has more patches than the budget, the same view made smaller."""
    size, cropped = image["size"], image.get("do_center_crop", False)
    resize = size.get("shortest_edge") or _sides(size) if isinstance(size, dict) else size
    height, width = _sides(image["crop_size"] if cropped else size)
    crop = Crop(height, width, patch, resize if cropped else (height, width))
    if budget is None or (height // patch) * (width // patch) <= budget:
        return crop
    side = math.isqrt(budget) * patch
    if isinstance(crop.resize, int):
        return Crop(side, side, patch, crop.resize * side // min(height, width))
    return Crop(side, side, patch, (crop.resize[0] * side // height, crop.resize[1] * side // width))


def _sides(size: int | Config) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else (size["height"], size["width"])


def _llava(found: Files, encoder: str, budget: int | None) -> Crop:
    tower = found.model.get("vision_config", {})
    crop = _crop(found.image, tower.get("patch_size", 14), None)
    class_token = "siglip" not in tower.get("model_type", "clip")
    extra = class_token - (found.model.get("vision_feature_select_strategy", "default") == "default")
    tokens = (crop.height // crop.patch) * (crop.width // crop.patch) + max(extra, 0)
    _at_least(budget, tokens, "LLaVA's one size, which cannot shrink")
    pads = "Llava" in found.image.get("image_processor_type", "") and found.image.get("do_pad", False)
    return replace(crop, pad=pads, extra_tokens=extra)


def _transformer(default_patch: int) -> Callable[[Files, str, int | None], Crop]:
    def geometry(found: Files, encoder: str, budget: int | None) -> Crop:
        patch = found.model.get("vision_config", found.model).get("patch_size", default_patch)
        return _crop(found.image, patch, budget)

    return geometry


def _quantiser(found: Files) -> Config:
    config: Config = found.model.get("vq_config", found.model)
    return config


def _chameleon(found: Files, encoder: str, budget: int | None) -> Crop:
    config = _quantiser(found)
    stride = 2 ** (len(config.get("channel_multiplier", range(5))) - 1)
    side = config.get("resolution", 512)
    # A VQ-GAN saved alone has no processor's file.
    own = {} if "image_processor_type" in found.image else {"size": side, "crop_size": side}
    return _crop(found.image | own, stride, budget)


_SEEING = ("pixels", "features")
_QWEN = Family("qwen", "Qwen2VL", _patches, ("patches", *_SEEING))
_CLIP_TOWER = Family("plain", "CLIP", _transformer(32), _SEEING)
_SIGLIP_TOWER = Family("plain", "Siglip", _transformer(16), _SEEING)
_DINO = Family("plain", "Bit", _transformer(14), _SEEING)
_VQGAN = Family("codes", "Chameleon", _chameleon, ("codes",))

FAMILIES = {
    "qwen2_vl": _QWEN,
    "qwen2_5_vl": _QWEN,
    "idefics3": Family("smolvlm", "Idefics3", _tiles, _SEEING),
    "smolvlm": Family("smolvlm", "SmolVLM", _tiles, _SEEING),
    "llava": Family("llava", "CLIP", _llava, _SEEING),
    "dinov2": _DINO,
    "dinov2_with_registers": _DINO,
    "vit": Family("plain", "ViT", _transformer(16), _SEEING),
    "clip": _CLIP_TOWER,
    "clip_vision_model": _CLIP_TOWER,
    "siglip": _SIGLIP_TOWER,
    "siglip_vision_model": _SIGLIP_TOWER,
    "chameleon": _VQGAN,
    "chameleon_vqgan": _VQGAN,
}
