"""The reference: what transformers' own image processor makes of an image, under the same budget."""

import math
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

from tokloom.store.arrays import Array
from tokloom.vision.checkpoint import Checkpoint
from tokloom.vision.describe import processor_name
from tokloom.vision.encoding import Crop, Encoding, Patches, Tiles
from tokloom.vision.geometry import MAX_ASPECT

if TYPE_CHECKING:
    from PIL.Image import Image


def official_inputs(encoding: Encoding, model: str | None, image: "Image") -> dict[str, Array] | None:
    """What `reading.model_inputs` must give for a batch of this one image. `model` is encode.model.

    None where there is nothing to compare with: for features and codes, and for an image so thin that the
    official processor refuses it or overshoots the budget.
    """
    if encoding.encoder in ("features", "codes"):
        return None
    processor, geometry = _processor(model), encoding.geometry
    if isinstance(geometry, Tiles):
        return _tiled(processor, geometry, image)
    if max(image.size) > MAX_ASPECT * min(image.size):
        return None
    if isinstance(geometry, Crop):
        return _call(processor, image, **_crop_options(processor, geometry))
    size = {"shortest_edge": geometry.min_pixels, "longest_edge": geometry.max_pixels}
    inputs = _call(processor, image, size=size)
    return inputs if _fits(geometry, len(inputs["pixel_values"])) else None


@cache
def _processor(model: str | None) -> Any:
    import transformers

    if model is None:
        return transformers.Qwen2VLImageProcessorPil()
    checkpoint = Checkpoint.of(model)
    kind = getattr(transformers, f"{processor_name(checkpoint)}ImageProcessorPil")
    return kind.from_dict(checkpoint.image_config())


def _call(processor: Any, image: "Image", **options: Any) -> dict[str, Array]:
    return {name: np.asarray(value) for name, value in processor(images=[image], **options).items()}


def _fits(geometry: Patches, patches: int) -> bool:
    return geometry.max_cells is None or patches <= geometry.max_cells * geometry.merge**2


def _crop_options(processor: Any, geometry: Crop) -> dict[str, Any]:
    resize = geometry.resize
    size = {"shortest_edge": resize} if isinstance(resize, int) else {"height": resize[0], "width": resize[1]}
    crop = {"height": geometry.height, "width": geometry.width}
    return {"size": size, **({"crop_size": crop} if processor.do_center_crop else {})}


def _tiled(processor: Any, geometry: Tiles, image: "Image") -> dict[str, Array]:
    """The model card's way to spend fewer tokens: a longest edge of fewer tiles."""
    edge = processor.size["longest_edge"]
    while True:
        inputs = _call(processor, image, size={"longest_edge": edge})
        if geometry.max_tiles is None or inputs["pixel_values"].shape[1] <= geometry.max_tiles:
            return inputs
        edge = (math.ceil(edge / geometry.side) - 1) * geometry.side
