"""Frozen networks: vision towers that give features, and the VQ-GAN that gives codes."""

import pkgutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from tokloom.core.errors import RecordError, TokloomError, UserError, first_line, require
from tokloom.store.arrays import Array
from tokloom.vision.checkpoint import Checkpoint
from tokloom.vision.describe import model_type
from tokloom.vision.encoding import Encoding
from tokloom.vision.geometry import tokens_of
from tokloom.vision.reading import Entry, pixel_inputs

# A module and its keyword tensors give one tensor for each image, or all images' rows end to end.
Forward = Callable[[Any, dict[str, Any]], Any]


class Recipe(NamedTuple):
    """How to load only the part of a checkpoint that looks at images, and how to call it."""

    module: str  # its class, by its path in transformers
    forward: Forward
    section: str | None = None  # of config.json, where a larger model holds the part
    prefix: str | None = None  # of the part's weights there, if transformers does not find them by itself


class Tower(NamedTuple):
    module: Any
    forward: Forward
    parameters: int  # how many were checked to be frozen


def assert_frozen(module: Any) -> int:
    """Check that no parameter takes a gradient, and return how many numbers they hold."""
    loose = [name for name, parameter in module.named_parameters() if parameter.requires_grad]
    if loose:  # not an `assert`, which python -O would remove
        raise AssertionError(f"{len(loose)} of the encoder's tensors are not frozen, such as {loose[0]}")
    return sum(parameter.numel() for parameter in module.parameters())


def pick_device(wanted: str) -> str:
    torch = require("torch", "torch")
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if wanted == "auto":
        return next(name for name, there in present.items() if there)
    if not present[wanted]:
        raise UserError(
            f"encode.device: torch {torch.__version__} finds no {wanted} here; set it to auto or cpu"
        )
    return wanted


@lru_cache(maxsize=1)
def load_tower(checkpoint: Checkpoint, encoding: Encoding, device: str) -> Tower:
    """Loaded once in a process. The encoding names the weights, so a changed folder is read again."""
    device = pick_device(device)
    recipe = RECIPES[model_type(checkpoint)]
    try:
        with _quiet():
            module, report = _from_pretrained(checkpoint, recipe, encoding.dtype)
    except MemoryError:
        raise
    except Exception as error:  # transformers, safetensors and the hub each have kinds of their own
        raise checkpoint.error(
            f"cannot be loaded ({first_line(error)}); it needs its config.json and safetensors weights"
        ) from error
    for unused in ("text_model", "language_model", "pooler"):
        if hasattr(module, unused):
            setattr(module, unused, None)
    # transformers fills in missing weights at random, which would give plausible nonsense.
    if missing := sorted(set(report["missing_keys"]) & module.state_dict().keys()):
        raise checkpoint.error(f"lacks {len(missing)} of its encoder's weights, such as {missing[0]}")
    try:
        module.requires_grad_(False).eval().to(device)
    except (RuntimeError, TypeError) as error:  # too little memory, or a dtype that the device lacks
        raise checkpoint.error(
            f"cannot be put on {device} ({first_line(error)}); change encode.device or encode.dtype"
        ) from error
    return Tower(module, recipe.forward, assert_frozen(module))


def run_tower(tower: Tower, encoding: Encoding, batch: Sequence[Entry]) -> list[Array | RecordError]:
    """For each resized image its features (tokens, D), float16 or else float32, or its uint16 codes."""
    torch = require("torch", "torch")
    module = tower.module
    try:
        with torch.inference_mode():
            inputs = {
                name: torch.from_numpy(array).to(
                    module.device, module.dtype if array.dtype.kind == "f" else None
                )
                for name, array in pixel_inputs(encoding, [batch]).items()
            }
            output = tower.forward(module, inputs).cpu()
    except RuntimeError as error:
        if "memory" not in str(error):
            raise
        raise TokloomError(f"out of memory on {module.device}; lower batch_size or image_max_len") from error
    if encoding.encoder == "codes":
        return list(output.numpy().astype(np.uint16).reshape(len(batch), -1))
    vectors = (output if encoding.dtype == "float16" else output.float()).flatten(0, -2)
    parts = [part.numpy() for part in vectors.split([tokens_of(encoding, grid) for _, grid in batch])]
    overflow = RecordError(f"features not finite: in {encoding.dtype}; try encode.dtype: float32")
    return [part if np.isfinite(part).all() else overflow for part in parts]


def _from_pretrained(checkpoint: Checkpoint, recipe: Recipe, dtype: str | None) -> Any:
    kind, options = pkgutil.resolve_name(f"transformers.{recipe.module}"), dict[str, Any]()
    if section := checkpoint.read("config.json").get(recipe.section or ""):
        options["config"] = kind.config_class.from_dict(section)
        if recipe.prefix:
            options["key_mapping"] = {rf"^(?:model\.)?{recipe.prefix}\.": ""}
    return kind.from_pretrained(
        checkpoint.source,
        revision=checkpoint.revision,
        dtype=dtype,
        use_safetensors=True,
        output_loading_info=True,
        **options,
    )


@contextmanager
def _quiet() -> Iterator[None]:
    """Without it transformers draws a bar, and lists every weight that the part does not use."""
    from transformers.utils import logging

    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()


def _patch_vectors(module: Any, inputs: dict[str, Any]) -> Any:
    """The last layer's vector for each patch, without the class and register tokens before them."""
    pixels, config = inputs["pixel_values"], module.config
    height, width = pixels.shape[-2:]
    # DINOv2 interpolates its positions unasked.
    ask = (height, width) != (config.image_size,) * 2 and not config.model_type.startswith("dinov2")
    hidden = module(pixels, **({"interpolate_pos_encoding": True} if ask else {})).last_hidden_state
    return hidden[:, -(height // config.patch_size) * (width // config.patch_size) :]


def _merged(module: Any, inputs: dict[str, Any]) -> Any:
    return module(inputs["pixel_values"], grid_thw=inputs["image_grid_thw"]).pooler_output


def _projected(module: Any, inputs: dict[str, Any]) -> Any:
    import torch

    return torch.cat(list(module.get_image_features(**inputs, return_dict=True).pooler_output))


def _quantised(module: Any, inputs: dict[str, Any]) -> Any:
    return module.encode(inputs["pixel_values"]).image_tokens


_QWEN2_TOWER = "models.qwen2_vl.modeling_qwen2_vl.Qwen2VisionTransformerPretrainedModel"
_CLIP = Recipe("CLIPVisionModel", _patch_vectors, "vision_config")
_SIGLIP = Recipe("SiglipVisionModel", _patch_vectors, "vision_config")
_VQGAN = Recipe("ChameleonVQVAE", _quantised, "vq_config", "vqmodel")

RECIPES = {
    "qwen2_vl": Recipe(_QWEN2_TOWER, _merged, "vision_config", "visual"),
    "qwen2_5_vl": Recipe("Qwen2_5_VisionTransformerPretrainedModel", _merged, "vision_config", "visual"),
    "idefics3": Recipe("Idefics3Model", _projected),
    "smolvlm": Recipe("SmolVLMModel", _projected),
    "llava": Recipe("LlavaModel", _projected),
    "dinov2": Recipe("Dinov2Model", _patch_vectors),
    "dinov2_with_registers": Recipe("Dinov2WithRegistersModel", _patch_vectors),
    "vit": Recipe("ViTModel", _patch_vectors),
    "clip": _CLIP,
    "clip_vision_model": _CLIP,
    "siglip": _SIGLIP,
    "siglip_vision_model": _SIGLIP,
    "chameleon": _VQGAN,
    "chameleon_vqgan": _VQGAN,
}
