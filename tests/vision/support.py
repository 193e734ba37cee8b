import io

import numpy as np
from PIL import Image

from tokloom.core.settings import EncodeSettings
from tokloom.media.image.configuring import Encoder

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def encoder_for(encoder, model=None, budget=None, **settings):
    return Encoder.of(EncodeSettings(encoder=encoder, model=model, **settings), budget, 2)


def saved(image, form="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, form, **options)
    return buffer.getvalue()


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def assert_same(ours, theirs):
    assert ours.keys() == theirs.keys()
    for name, array in ours.items():
        other = np.asarray(theirs[name])
        assert (array.dtype, array.shape) == (other.dtype, other.shape), name
        assert np.array_equal(array, other), name
