"""What a family's module provides: a `Family`, and a geometry unless it shares another family's.

A geometry is a tagged struct that is stored in the manifest. Its methods, of which `plain.Crop` documents
each, repeat the arithmetic of the official image processor: every rounding in them decides pixels.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from tokloom.core.errors import UserError
from tokloom.media.image.pixels import Grid

Config = dict[str, Any]


class Model(NamedTuple):
    """One `model_type`, and how to load only the part of its checkpoint that looks at images."""

    processor: str  # the usual image processor: the start of its class's name
    tower: str  # the part's class, by its path in transformers
    section: str | None = None  # of config.json, where a larger model holds the part
    prefix: str | None = None  # of the part's weights there, if transformers does not find them by itself


class Family(NamedTuple):
    models: dict[str, Model]
    processors: dict[str, Config]  # what transformers assumes where an image processor's file is silent
    # From config.json, the image processor's settings, the encoder and image_max_len.
    geometry: Callable[[Config, Config, str, int | None], Any]
    # From the tower and its keyword tensors: one tensor for each image, or all images' rows end to end.
    forward: Callable[[Any, dict[str, Any]], Any]
    placeholder: Callable[[Grid, int], str]  # the text that stands for an image of so many tokens
    markers: tuple[str, ...]  # the special tokens that it needs; the first stands for one position
    encoders: tuple[str, ...] = ("pixels", "features")
    # A model with these files has a whole processor to compare with. A bare tower has none.
    processor_files: tuple[str, ...] = ()
    codebook_size: Callable[[Config], int] = lambda config: 0


def check_budget(budget: int | None, least: int, what: str) -> None:
    if budget is not None and budget < least:
        raise UserError(f"image_max_len: {budget} is less than {what}; set it to {least} or more, or to null")
