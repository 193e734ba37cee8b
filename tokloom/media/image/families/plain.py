"""Vision towers without a language model (CLIP, SigLIP, ViT, DINOv2), which take all images at one size."""

import math
from typing import Any

import numpy as np
from msgspec import Struct

from tokloom.files.images import MAX_PIXELS, as_image
from tokloom.media.image.families.family import Config, Family, Model
from tokloom.media.image.pixels import BILINEAR, MAX_ASPECT, Colours, Grid, Picture, PillowImage, blocks
from tokloom.media.image.resizing import resize
from tokloom.store.arrays import Array

CLIP_COLOURS = {
    "image_mean": (0.48145466, 0.4578275, 0.40821073),
    "image_std": (0.26862954, 0.26130258, 0.27577711),
}
CLIP = {**CLIP_COLOURS, "size": {"shortest_edge": 224}, "do_center_crop": True, "crop_size": 224}
MARKERS = ("<|image_pad|>", "<|vision_start|>", "<|vision_end|>")
_SQUARE = {"image_mean": 0.5, "image_std": 0.5, "size": {"height": 224, "width": 224}}
_DEFAULT_PATCH = {"clip": 32, "siglip": 16, "vit": 16, "dinov2": 14}  # by the model type's first word


class Crop(Struct, frozen=True, tag="crop"):
    """Resize, then keep the centre. Pixels are (height, width, 3); the grid is 1, rows and columns."""

    height: int
    width: int
    patch: int
    resize: int | tuple[int, int]  # the shorter side, or height and width
    pad: bool = False  # to a square of the mean colour, first
    extra_tokens: int = 0  # beyond one for each patch

    def grid_of(self, width: int, height: int) -> Grid:
        """The grid of an upright image of this size."""
        return 1, self.height // self.patch, self.width // self.patch

    def tokens_of(self, grid: Grid) -> int:
        """How many positions the language model gives an image, markers aside."""
        return math.prod(grid) + self.extra_tokens

    def shape_of(self, grid: Grid) -> tuple[int, ...]:
        """The shape of what `pixels` returns."""
        return self.height, self.width, 3

    def pixels(self, image: Picture, resample: int, colours: Colours) -> Array:
        """An RGB image as the official processor has it just before scaling: uint8, channels last."""
        if self.pad:
            image = _on_square(as_image(image), tuple(int(mean * 255) for mean in colours.mean))
        if isinstance(self.resize, int):
            short = min(image.size)
            # A very thin image is trimmed before it is enlarged, as only its centre is kept anyway.
            if max(image.size) > MAX_ASPECT * short:
                image = _centre(as_image(image), *(min(side, MAX_ASPECT * short) for side in image.size))
            width, height = (int(self.resize * side / short) for side in image.size)
        else:
            height, width = self.resize
        (resized,) = resize(image, [(width, height)], resample)
        # As in Pillow's crop, what lies outside the picture is black.
        left, top = (width - self.width) // 2, (height - self.height) // 2
        kept = resized[max(top, 0) : top + self.height, max(left, 0) : left + self.width]
        result = np.zeros((self.height, self.width, 3), np.uint8)
        result[max(-top, 0) :, max(-left, 0) :][: len(kept), : kept.shape[1]] = kept
        return result

    def positions(self, pixels: Array, colours: Colours) -> Array:
        """float32 (n, D): one row for each patch, channels first."""
        return colours.normalise(blocks(pixels, self.patch)).reshape(-1, 3 * self.patch**2)

    def inputs(self, rows: list[list[Array]], colours: Colours) -> dict[str, Array]:
        """The model's arguments for rows of images' pixels: float32 `pixel_values` (images, 3, H, W)."""
        return {"pixel_values": colours.normalise(np.stack([pixels for row in rows for pixels in row]))}

    def official(self, processor: Any, image: PillowImage) -> Any:
        """What transformers' processor gives under the same budget; None if it cannot be compared."""
        if max(image.size) > MAX_ASPECT * min(image.size):
            return None
        to = self.resize
        size = {"shortest_edge": to} if isinstance(to, int) else {"height": to[0], "width": to[1]}
        crop = {"crop_size": {"height": self.height, "width": self.width}} if processor.do_center_crop else {}
        return processor(images=[image], size=size, **crop)


def _on_square(image: PillowImage, colour: tuple[int, ...]) -> PillowImage:
    from PIL import Image

    if max(image.size) ** 2 > MAX_PIXELS:
        image = image.reduce(math.ceil(max(image.size) / math.isqrt(MAX_PIXELS)))
    side = max(image.size)
    square = Image.new("RGB", (side, side), colour)
    square.paste(image, ((side - image.width) // 2, (side - image.height) // 2))
    return square


def _centre(image: PillowImage, width: int, height: int) -> PillowImage:
    left, top = (image.width - width) // 2, (image.height - height) // 2
    return image.crop((left, top, left + width, top + height))


def crop_for(processor: Config, patch: int, budget: int | None) -> Crop:
    """The processor's own size or, if that has more patches than the budget, the same view made smaller."""
    size, cropped = processor["size"], processor.get("do_center_crop", False)
    resize = size.get("shortest_edge") or _sides(size) if isinstance(size, dict) else size
    height, width = _sides(processor["crop_size"] if cropped else size)
    crop = Crop(height, width, patch, resize if cropped else (height, width))
    if budget is None or (height // patch) * (width // patch) <= budget:
        return crop
    side = math.isqrt(budget) * patch
    if isinstance(crop.resize, int):
        return Crop(side, side, patch, crop.resize * side // min(height, width))
    return Crop(side, side, patch, (crop.resize[0] * side // height, crop.resize[1] * side // width))


def _sides(size: int | Config) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else (size["height"], size["width"])


def _geometry(config: Config, processor: Config, encoder: str, budget: int | None) -> Crop:
    default = _DEFAULT_PATCH[config["model_type"].partition("_")[0]]
    return crop_for(processor, config.get("vision_config", config).get("patch_size", default), budget)


def _patch_vectors(tower: Any, inputs: dict[str, Any]) -> Any:
    """The last layer's vector for each patch, without the class and register tokens before them."""
    pixels, config = inputs["pixel_values"], tower.config
    height, width = pixels.shape[-2:]
    # DINOv2 interpolates its positions unasked.
    ask = (height, width) != (config.image_size,) * 2 and not config.model_type.startswith("dinov2")
    hidden = tower(pixels, **({"interpolate_pos_encoding": True} if ask else {})).last_hidden_state
    return hidden[:, -(height // config.patch_size) * (width // config.patch_size) :]


def placeholder(grid: Grid, tokens: int) -> str:
    """Qwen's markers, which also serve the models that have none."""
    return f"<|vision_start|>{'<|image_pad|>' * tokens}<|vision_end|>"


FAMILY = Family(
    models={
        "dinov2": Model("Bit", "Dinov2Model"),
        "dinov2_with_registers": Model("Bit", "Dinov2WithRegistersModel"),
        "vit": Model("ViT", "ViTModel"),
        "clip": Model("CLIP", "CLIPVisionModel", "vision_config"),
        "clip_vision_model": Model("CLIP", "CLIPVisionModel", "vision_config"),
        "siglip": Model("Siglip", "SiglipVisionModel", "vision_config"),
        "siglip_vision_model": Model("Siglip", "SiglipVisionModel", "vision_config"),
    },
    processors={"CLIP": CLIP, "Bit": CLIP, "Siglip": _SQUARE, "ViT": {**_SQUARE, "resample": BILINEAR}},
    geometry=_geometry,
    forward=_patch_vectors,
    placeholder=placeholder,
    markers=MARKERS,
)
