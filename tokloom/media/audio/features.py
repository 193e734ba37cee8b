"""A waveform's tokens and features, by the model's own processor.

Extractors like Whisper's pad every clip to the longest that the model takes, which is five minutes for
Qwen2.5-Omni, and spend their time on that silence. Here they get only enough of it for one silent column,
which is then repeated.
"""

from typing import Any

import numpy as np

from tokloom.core.errors import require
from tokloom.media.clip_encoding import AudioInput
from tokloom.media.clip_processor import ClipProcessor, Tensors
from tokloom.store.arrays import Array

INT16 = np.float32(2**15)


def audio_arguments(audio: AudioInput, waveform: Array) -> Tensors:
    options: dict[str, Any] = {"sampling_rate": audio.rate}
    if audio.hop and audio.most_samples:
        needed = -(-(len(waveform) + audio.window + audio.hop) // audio.hop) * audio.hop
        options["max_length"] = min(needed, audio.most_samples)
    return {"audio": [np.array(waveform)], "audio_kwargs": options}


def run_audio(processor: ClipProcessor, audio: AudioInput, waveform: Array) -> tuple[Array, Tensors]:
    """As `ClipProcessor.run`, with the features not yet `widened`.

    Without markup, one pad token stands in.
    """
    arguments = audio_arguments(audio, waveform)
    if audio.markup.text:
        return processor.run(audio.markup, **arguments)
    made = processor.call(
        processor.official.feature_extractor, arguments["audio"], **arguments["audio_kwargs"]
    )
    return np.array([[processor.tokenizer.pad_token_id or 0, 0]]), made


def widened(audio: AudioInput, parts: list[Tensors]) -> list[Tensors]:
    """From what `run_audio` gave for some clips: their tensors, as if each clip had been padded in full."""
    if not (audio.hop and audio.most_samples and parts):
        return parts
    torch, columns, wide = require("torch", "torch"), audio.most_samples // audio.hop, {}
    for name, first in parts[0].items():
        whole = np.empty((len(parts), *first.shape[1:-1], columns), first.numpy().dtype)
        for row, part in zip(whole, parts, strict=True):
            short = part[name][0].numpy()
            row[..., : short.shape[-1]], row[..., short.shape[-1] :] = short, short[..., -1:]
        wide[name] = torch.from_numpy(whole)
    return [wide]


def compact(waveforms: Array) -> Array:
    """As int16 if that loses nothing, as for 16-bit audio that was not resampled."""
    whole = np.clip(waveforms * INT16, -INT16, INT16 - 1).astype(np.int16)
    return whole if np.array_equal(whole / INT16, waveforms) else waveforms


def as_float(stored: Array) -> Array:
    return stored / INT16 if stored.dtype == np.int16 else stored
