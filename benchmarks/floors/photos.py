"""JPEG photos to the pixels of Qwen's patches. Argument: their folder."""

import hashlib
import sys
import tempfile
from pathlib import Path

import numpy as np
import simplejpeg

from benchmarks.floors import report, step
from tokloom.core.settings import EncodeSettings
from tokloom.files.images import Packed
from tokloom.media.image.configuring import Encoder
from tokloom.media.image.resizing import compiled_resize, pillows_order

if __name__ == "__main__":
    encoding, order = Encoder.of(EncodeSettings(), 256, 1).encoding, pillows_order()
    with tempfile.TemporaryFile() as out:
        for path in sorted(Path(sys.argv[1]).iterdir()):
            with step("read and hash the file"):
                hashlib.sha256(content := path.read_bytes())
            with step("decode"):
                picture = Packed(simplejpeg.decode_jpeg(content, "RGBX").view(np.uint32)[..., 0])
            with step("resize"):
                height, width, _ = encoding.family.shape_of(encoding.family.grid_of(*picture.size))
                (pixels,) = compiled_resize(picture, [(width, height)], encoding.resample, 1, order)
            with step("hash and write the pixels"):
                hashlib.sha256(pixels.data)
                out.write(pixels.data)
    report()
