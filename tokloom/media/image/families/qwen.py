"""Qwen2-VL, Qwen2.5-VL and the models built on them, such as Jina v4: an image keeps its shape."""

import math
from typing import Any

import numpy as np
from msgspec import Struct

from tokloom.media.image.families.family import Config, Family, Model, check_budget
from tokloom.media.image.families.plain import CLIP_COLOURS, MARKERS, placeholder
from tokloom.media.image.pixels import MAX_ASPECT, Colours, Grid, Picture, PillowImage, blocks
from tokloom.media.image.resizing import resize
from tokloom.store.arrays import Array

PROCESSOR = "Qwen2VL"
BASE_MODEL = "qwen2_5_vl"  # what a model of an unknown type is taken for, if it has that processor
_QWEN2_TOWER = "models.qwen2_vl.modeling_qwen2_vl.Qwen2VisionTransformerPretrainedModel"


class Patches(Struct, frozen=True, tag="patches"):
    """Whole cells of `merge` by `merge` patches. Pixels are (H, W, 3); the grid is 1, rows and columns."""

    patch: int
    merge: int
    frames: int  # how often a still image is repeated in each patch
    min_pixels: int
    max_pixels: int
    max_cells: int | None  # the budget, which rounding to whole cells could otherwise overshoot

    def grid_of(self, width: int, height: int) -> Grid:
        cell = self.patch * self.merge
        sides = [round(side / cell) for side in (height, width)]
        if math.prod(sides) * cell**2 > self.max_pixels:
            shrink = math.sqrt(height * width / self.max_pixels)
            sides = [max(1, math.floor(side / shrink / cell)) for side in (height, width)]
        elif math.prod(sides) * cell**2 < self.min_pixels:
            grow = math.sqrt(self.min_pixels / (height * width))
            sides = [math.ceil(side * grow / cell) for side in (height, width)]
        if self.max_cells and math.prod(sides) > self.max_cells:
            short = min(*sides, math.isqrt(self.max_cells))
            long = min(max(sides), self.max_cells // short)
            sides = [short, long] if height <= width else [long, short]
        return 1, sides[0] * self.merge, sides[1] * self.merge

    def tokens_of(self, grid: Grid) -> int:
        return math.prod(grid) // self.merge**2

    def shape_of(self, grid: Grid) -> tuple[int, ...]:
        return grid[1] * self.patch, grid[2] * self.patch, 3

    def pixels(self, image: Picture, resample: int, colours: Colours) -> Array:
        height, width, _ = self.shape_of(self.grid_of(*image.size))
        return resize(image, [(width, height)], resample)[0]

    def positions(self, pixels: Array, colours: Colours) -> Array:
        """The official processor's rows: cells in reading order, and each cell's patches in reading order."""
        patches = blocks(blocks(pixels, self.patch * self.merge), self.patch)
        still = colours.normalise(patches).reshape(-1, 3, 1, self.patch**2)
        return still.repeat(self.frames, axis=2).reshape(len(still), -1)

    def inputs(self, rows: list[list[Array]], colours: Colours) -> dict[str, Array]:
        """float32 `pixel_values` (all patches, D), and int64 `image_grid_thw` (images, 3)."""
        images = [pixels for row in rows for pixels in row]
        grids = [(1, pixels.shape[0] // self.patch, pixels.shape[1] // self.patch) for pixels in images]
        patches = np.concatenate([self.positions(pixels, colours) for pixels in images])
        return {"pixel_values": patches, "image_grid_thw": np.array(grids, np.int64)}

    def official(self, processor: Any, image: PillowImage) -> Any:
        if max(image.size) > MAX_ASPECT * min(image.size):
            return None
        size = {"shortest_edge": self.min_pixels, "longest_edge": self.max_pixels}
        inputs = processor(images=[image], size=size)
        fits = self.max_cells is None or len(inputs["pixel_values"]) <= self.max_cells * self.merge**2
        return inputs if fits else None


def _geometry(config: Config, processor: Config, encoder: str, budget: int | None) -> Patches:
    patch, merge, size = processor["patch_size"], processor["merge_size"], processor.get("size", {})
    least = processor.get("min_pixels") or size.get("shortest_edge") or 56 * 56
    most = processor.get("max_pixels") or size.get("longest_edge") or 28 * 28 * 1280
    per_cell = 1 if encoder == "features" else merge**2
    check_budget(budget, per_cell, "the patches of one image token")
    if budget:
        most = min(most, budget * (patch * merge) ** 2 // per_cell)
    cells = budget // per_cell if budget else None
    return Patches(patch, merge, processor["temporal_patch_size"], min(least, most), most, cells)


def _merged_vectors(tower: Any, inputs: dict[str, Any]) -> Any:
    return tower(inputs["pixel_values"], grid_thw=inputs["image_grid_thw"]).pooler_output


FAMILY = Family(
    models={
        "qwen2_vl": Model(PROCESSOR, _QWEN2_TOWER, "vision_config", "visual"),
        "qwen2_5_vl": Model(PROCESSOR, "Qwen2_5_VisionTransformerPretrainedModel", "vision_config", "visual"),
    },
    processors={PROCESSOR: {**CLIP_COLOURS, "patch_size": 14, "merge_size": 2, "temporal_patch_size": 2}},
    geometry=_geometry,
    forward=_merged_vectors,
    placeholder=placeholder,
    markers=(*MARKERS, "<|im_start|>", "<|im_end|>"),
    encoders=("patches", "pixels", "features"),
    processor_files=("tokenizer_config.json",),
)
