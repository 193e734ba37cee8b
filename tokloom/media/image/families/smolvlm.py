"""SmolVLM and Idefics3: an image becomes square tiles in reading order, then the whole as one more tile."""

import math
from typing import Any

import numpy as np
from msgspec import Struct

from tokloom.media.image.families.family import Config, Family, Model, check_budget
from tokloom.media.image.families.llava import connector_vectors
from tokloom.media.image.pixels import LANCZOS, Colours, Grid, Picture, PillowImage, blocks
from tokloom.media.image.resizing import resize
from tokloom.store.arrays import Array

MAX_EDGE = 4096
_SPLITTING = {"size": {"longest_edge": 1456}, "do_image_splitting": True}
_DEFAULTS = {**_SPLITTING, "image_mean": 0.5, "image_std": 0.5, "resample": LANCZOS}


class Tiles(Struct, frozen=True, tag="tiles"):
    """Pixels are (tiles, side, side, 3). The grid is tiles, rows and columns; (1, 0, 0) if unsplit."""

    side: int
    tokens: int  # for each tile
    longest_edge: int
    split: bool
    max_tiles: int | None

    def grid_of(self, width: int, height: int) -> Grid:
        _, rows, columns = self._tiling(width, height)
        return (rows * columns + 1, rows, columns) if rows * columns > 1 else (1, 0, 0)

    def tokens_of(self, grid: Grid) -> int:
        return grid[0] * self.tokens

    def shape_of(self, grid: Grid) -> tuple[int, ...]:
        return grid[0], self.side, self.side, 3

    def pixels(self, image: Picture, resample: int, colours: Colours) -> Array:
        size, rows, columns = self._tiling(*image.size)
        sizes = [size, (columns * self.side, rows * self.side)]
        if rows * columns == 1:
            return resize(image, sizes, resample)[0][None]
        sheet, whole = resize(image, [*sizes, (self.side, self.side)], resample, keep=2)
        tiles = np.empty((rows * columns + 1, *whole.shape), np.uint8)
        tiles[:-1].reshape(rows, columns, *whole.shape)[:] = blocks(sheet, self.side)
        tiles[-1] = whole
        return tiles

    def positions(self, pixels: Array, colours: Colours) -> Array:
        """One row for each token's square of a tile, channels first."""
        square = self.side // math.isqrt(self.tokens)
        return colours.normalise(blocks(pixels, square)).reshape(-1, 3 * square**2)

    def inputs(self, rows: list[list[Array]], colours: Colours) -> dict[str, Array]:
        """float32 `pixel_values` (rows, most tiles, 3, H, W), and their int64 `pixel_attention_mask`."""
        most = max(sum(map(len, row)) for row in rows)
        padded = np.zeros((len(rows), most, 3, self.side, self.side), np.float32)
        mask = np.zeros((len(rows), most, self.side, self.side), np.int64)
        for number, row in enumerate(rows):
            for slot, tile in enumerate(tile for tiles in row for tile in tiles):
                colours.normalise(tile, padded[number, slot])
                mask[number, slot] = 1
        return {"pixel_values": padded, "pixel_attention_mask": mask}

    def official(self, processor: Any, image: PillowImage) -> Any:
        """The model card's way to spend fewer tokens: a longest edge of fewer tiles."""
        edge = processor.size["longest_edge"]
        while True:
            inputs = processor(images=[image], size={"longest_edge": edge})
            if self.max_tiles is None or len(inputs["pixel_values"][0]) <= self.max_tiles:
                return inputs
            edge = (math.ceil(edge / self.side) - 1) * self.side

    def _tiling(self, width: int, height: int) -> tuple[tuple[int, int], int, int]:
        """The first resize's width and height, then rows and columns: the finest that the budget allows."""
        edge, side = self.longest_edge, self.side
        while True:
            size = _with_longest_edge(width, height, edge, even=True)
            if max(size) > MAX_EDGE:
                size = _with_longest_edge(*size, MAX_EDGE, even=False)
            if not self.split:
                return size, 1, 1
            long, aspect = math.ceil(max(size) / side), size[0] / size[1]
            short_edge = int(long * side / aspect if aspect >= 1 else long * side * aspect)
            short = max(1, math.ceil(short_edge / side))
            if long == 1 or self.max_tiles is None or long * short < self.max_tiles:
                return (size, short, long) if aspect >= 1 else (size, long, short)
            edge = (long - 1) * side


def _with_longest_edge(width: int, height: int, edge: int, *, even: bool) -> tuple[int, int]:
    aspect = width / height
    short = int(edge / aspect if width >= height else edge * aspect)
    short = max(1, short + (short % 2 if even else 0))
    return (edge, short) if width >= height else (short, edge)


def _geometry(config: Config, processor: Config, encoder: str, budget: int | None) -> Tiles:
    side = processor.get("max_image_size", {}).get("longest_edge", 364)
    tokens = (side // config["vision_config"]["patch_size"] // config["scale_factor"]) ** 2
    check_budget(budget, tokens, "the positions of one tile")
    most = budget // tokens if budget else None
    return Tiles(side, tokens, processor["size"]["longest_edge"], processor["do_image_splitting"], most)


def _placeholder(grid: Grid, tokens: int) -> str:
    tiles, rows, columns = grid
    marker, tile = "<fake_token_around_image>", "<image>" * (tokens // tiles)
    lines = [
        "".join(f"{marker}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(columns)) + "\n"
        for row in range(rows)
    ]
    return "".join([*lines, "\n" if rows else "", marker, "<global-img>", tile, marker])


FAMILY = Family(
    models={"idefics3": Model("Idefics3", "Idefics3Model"), "smolvlm": Model("SmolVLM", "SmolVLMModel")},
    processors={"Idefics3": _DEFAULTS, "SmolVLM": _DEFAULTS},
    geometry=_geometry,
    forward=connector_vectors,
    placeholder=_placeholder,
    markers=("<image>", "<fake_token_around_image>"),
    processor_files=("tokenizer_config.json", "processor_config.json"),
)
