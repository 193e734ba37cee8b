"""The reference: what transformers' own image processor makes of an image, under the same budget."""

from functools import cache
from typing import Any

import numpy as np

from tokloom.store.arrays import Array
from tokloom.vision.checkpoint import Checkpoint
from tokloom.vision.encoding import Encoding
from tokloom.vision.pixels import PillowImage


def official_inputs(encoding: Encoding, model: str | None, image: PillowImage) -> dict[str, Array] | None:
    """What `reading.model_inputs` must give for a batch of this one image. `model` is encode.model.

    None where there is nothing to compare with: for features and codes, and for an image so thin that the
    official processor refuses it or overshoots the budget.
    """
    if encoding.encoder in ("features", "codes"):
        return None
    inputs = encoding.family.official(_processor(model), image)
    return {name: np.asarray(value) for name, value in inputs.items()} if inputs else None


@cache
def _processor(model: str | None) -> Any:
    import transformers

    if model is None:
        return transformers.Qwen2VLImageProcessorPil()
    checkpoint = Checkpoint.of(model)
    kind = getattr(transformers, f"{checkpoint.processor_name()}ImageProcessorPil")
    return kind.from_dict(checkpoint.image_config())
