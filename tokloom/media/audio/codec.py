"""Mimi's codes for audio, as ids: each frame's codebooks in turn, with `codebook_size` ids for each."""

from functools import lru_cache
from typing import Any

import numpy as np

from tokloom.core.errors import TokloomError, UserError, require
from tokloom.media.clip_encoding import Codec
from tokloom.media.image.checkpoint import Checkpoint
from tokloom.media.image.families.family import Model
from tokloom.media.image.towers import load_frozen
from tokloom.store.arrays import Array

MIMI = Model("", "MimiModel")


def is_codec(checkpoint: Checkpoint) -> bool:
    return checkpoint.read("config.json").get("model_type") == "mimi"


def codec_of(checkpoint: Checkpoint, dtype: str, codebooks: int | None) -> Codec:
    config = checkpoint.read("config.json")
    if not is_codec(checkpoint):
        raise checkpoint.error(
            "gives no codes for audio; set encode.model to kyutai/mimi, or a model like it"
        )
    available, rate = config.get("num_quantizers", 32), config.get("sampling_rate", 24000)
    if codebooks and codebooks > available:
        raise UserError(f"audio.codebooks: {checkpoint.given} has {available}; set it to that or fewer")
    # Its transformer runs before the last step down, at twice the rate of the codes.
    most = int(config.get("max_position_embeddings", 8000) / (2 * config.get("frame_rate", 12.5)) * rate)
    return Codec(
        checkpoint.identity(), dtype, rate, most, codebooks or available, config.get("codebook_size", 2048)
    )


@lru_cache(maxsize=1)
def load_codec(checkpoint: Checkpoint, codec: Codec, device: str) -> Any:
    return load_frozen(checkpoint, MIMI, codec.dtype, device)


def codes_of(module: Any, codec: Codec, waveform: Array) -> Array:
    """uint16 (frames * codebooks,). A clip runs alone, since padding would change its last frame."""
    torch = require("torch", "torch")
    try:
        with torch.inference_mode():
            samples = torch.from_numpy(waveform).to(module.device, module.dtype)[None, None]
            codes = module.encode(samples, num_quantizers=codec.codebooks).audio_codes[0].cpu().numpy()
    except RuntimeError as error:
        if "memory" not in str(error):
            raise
        raise TokloomError(f"out of memory on {module.device}; lower audio.max_seconds") from error
    ids: Array = (codes.T + codec.codebook_size * np.arange(codec.codebooks)).astype(np.uint16).ravel()
    return ids
