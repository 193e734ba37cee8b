"""What Qwen's models do with frames: their rows of patches, and their positions in time, height and width."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tokloom.core.errors import require
from tokloom.media.clip_encoding import Patching, Plan, Rope
from tokloom.store.arrays import Array

PIXELS, GRID, SECONDS = "pixel_values_videos", "video_grid_thw", "second_per_grid_ts"
VIDEO_TYPE = 2  # in `mm_token_type_ids`
MODEL_TYPES = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")


def patching_of(sampler: Any) -> Patching | None:
    """From a video processor's settings, if it has such."""
    sides = [getattr(sampler, name, None) for name in ("patch_size", "merge_size", "temporal_patch_size")]
    if not (all(sides) and sampler.do_rescale and sampler.do_normalize):
        return None
    # The processor folds its scale into these two, in float32.
    mean, std = (
        tuple((np.broadcast_to(np.float32(values), 3) * np.float32(1 / sampler.rescale_factor)).tolist())
        for values in (sampler.image_mean, sampler.image_std)
    )
    return Patching(*map(int, sides), mean, std)  # type: ignore[arg-type, call-arg]


def patches(patching: Patching, videos: Sequence[Array]) -> Any:
    """A float32 tensor (all patches, D), from uint8 (T, 3, H, W) for each video.

    It is written once, a patch of frames at a time, which stays in the processor's cache.
    """
    torch = require("torch", "torch")
    side, merge, depth = patching.patch, patching.merge, patching.frames
    counts = [-(-len(video) // depth) * video[0, 0].size // side**2 for video in videos]
    result, filled = torch.from_numpy(np.empty((sum(counts), 3, depth * side**2), np.float32)), 0
    mean, std = (torch.tensor(values)[:, None] for values in (patching.mean, patching.std))
    for video in videos:
        rows, columns = video.shape[2] // (merge * side), video.shape[3] // (merge * side)
        for start in range(0, len(video), depth):
            frames = video[start : start + depth]
            if len(frames) < depth:
                frames = np.concatenate([frames, *[frames[-1:]] * (depth - len(frames))])
            # A patch's row of pixels moves as one item, which is several times as fast as byte by byte.
            lines = frames.view(f"V{side}").reshape(depth, 3, rows, merge, side, columns, merge)
            ordered = np.ascontiguousarray(lines.transpose(2, 5, 3, 6, 1, 0, 4)).view(np.uint8)
            part = result[filled : (filled := filled + rows * columns * merge**2)]
            part.copy_(torch.from_numpy(ordered).view(part.shape)).sub_(mean).div_(std)
    return result.flatten(1)


def token_positions(rope: Rope, plan: Plan, count: int) -> Array:
    """int64 (3, count), counted from the first of a run of so many of a video's tokens."""
    _, height, width = plan.extras[GRID][1][0]
    cells = height // rope.merge, width // rope.merge
    positions: Array = np.indices((count // (cells[0] * cells[1]), *cells)).reshape(3, -1)
    if rope.per_second:
        step = np.float32(rope.per_second) * np.float32(plan.extras[SECONDS][1][0])
        positions[0] = positions[0].astype(np.float32) * step
    return positions
