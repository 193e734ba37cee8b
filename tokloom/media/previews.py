"""Pictures of clips, for people: a strip of frames, or a waveform."""

import numpy as np

from tokloom.store.arrays import Array

STRIP = 6  # frames
WAVE = (96, 480)  # pixels
INK = (47, 111, 208)
LEVELS = "▁▂▃▄▅▆▇█"


def strip(frames: Array) -> Array:
    """uint8 (H, W, 3): some of the frames (T, H, W, 3) side by side, from the first to the last."""
    shown = frames[np.linspace(0, len(frames) - 1, min(STRIP, len(frames))).round().astype(int)]
    gap = max(shown.shape[2] // 40, 1)
    return np.hstack(list(np.pad(shown, ((0, 0), (0, 0), (0, gap), (0, 0)), constant_values=128)))[:, :-gap]


def _peaks(waveform: Array, count: int) -> Array:
    """From 0 to 1, for so many stretches."""
    peaks = np.maximum.reduceat(np.abs(waveform), np.arange(count) * len(waveform) // count)
    return np.asarray(peaks / (peaks.max() or 1))


def wave(waveform: Array) -> Array:
    """uint8 (H, W, 3)."""
    height, width = WAVE
    is_ink = np.abs(np.linspace(-1, 1, height))[:, None] <= np.maximum(_peaks(waveform, width), 2 / height)
    return np.where(is_ink[..., None], INK, 255).astype(np.uint8)


def wave_line(waveform: Array, width: int = 40) -> str:
    """For a terminal."""
    return "".join(LEVELS[round(peak * (len(LEVELS) - 1))] for peak in _peaks(waveform, width).tolist())
