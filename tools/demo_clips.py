"""Draws the demo's clips again: `python -m tools.demo_clips`.

They are kept in the package, since an encoder's bytes change with its version and the demo's must not.
"""

from collections.abc import Callable
from pathlib import Path

import av
import numpy as np
from PIL import Image, ImageDraw

FOLDER = Path(__file__).parents[1] / "tokloom/demo_texts/clips"
SIZE, FPS, RATE = (192, 128), 12, 16000


def ball(draw: ImageDraw.ImageDraw, time: float) -> None:
    x, y = 16 + 40 * time, 112 - 90 * abs(np.sin(np.pi * time / 2))
    draw.ellipse((x - 12, y - 12, x + 12, y + 12), "red")


def square(draw: ImageDraw.ImageDraw, time: float) -> None:
    half = 6 + 17 * time
    draw.rectangle((96 - half, 64 - half, 96 + half, 64 + half), "blue")


def lights(draw: ImageDraw.ImageDraw, time: float) -> None:
    draw.rectangle((74, 4, 118, 124), "black")
    for at, colour in enumerate(("red", "yellow", "lime")):
        draw.ellipse((80, 10 + 38 * at, 112, 42 + 38 * at), colour if int(time) == 2 - at else "dimgray")


def write_video(scene: Callable[[ImageDraw.ImageDraw, float], None], seconds: int) -> None:
    with av.open(FOLDER / f"{scene.__name__}.mp4", "w") as container:
        stream = container.add_stream("libx264", FPS, width=SIZE[0], height=SIZE[1])
        for number in range(seconds * FPS):
            scene(ImageDraw.Draw(picture := Image.new("RGB", SIZE, "white")), number / FPS)
            container.mux(stream.encode(av.VideoFrame.from_image(picture)))
        container.mux(stream.encode(None))


def write_audio(name: str, samples: np.ndarray) -> None:
    with av.open(FOLDER / f"{name}.flac", "w") as container:
        stream = container.add_stream("flac", RATE, layout="mono")
        frame = av.AudioFrame.from_ndarray((12000 * samples).astype(np.int16)[None], "s16", "mono")
        frame.rate, frame.pts = RATE, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for scene, seconds in ((ball, 4), (square, 3), (lights, 3)):
        write_video(scene, seconds)
    times = np.arange(3 * RATE // 2) / RATE
    write_audio("beeps", np.sin(2 * np.pi * 880 * times) * (times % 0.5 < 0.2))
    write_audio("rising", np.sin(2 * np.pi * (200 + 200 * times) * times) * times / 1.5)
