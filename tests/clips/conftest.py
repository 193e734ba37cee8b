import ctypes
import json
import os
import shutil
from pathlib import Path

import pytest
import transformers

from tests.model.conftest import models  # noqa: F401


@pytest.fixture(scope="session")
def media(data):
    return data / "media"


@pytest.fixture(scope="session")
def torchcodec():
    """Its decoders. It needs FFmpeg's libraries: the system's, or those below TOKLOOM_TEST_FFMPEG."""
    if folder := os.environ.get("TOKLOOM_TEST_FFMPEG"):
        for name in ("avutil", "swresample", "swscale", "avcodec", "avformat", "avfilter", "avdevice"):
            ctypes.CDLL(str(Path(folder, "lib", f"lib{name}.so")))
    try:
        from torchcodec import decoders

        decoders.VideoDecoder(Path(__file__).parents[2] / "tokloom/demo_texts/clips/ball.mp4")
    except (ImportError, RuntimeError, OSError):
        if folder:
            raise
        pytest.skip("torchcodec needs FFmpeg: install it, or set TOKLOOM_TEST_FFMPEG")
    return decoders


@pytest.fixture(scope="session")
def families(models, tmp_path_factory):  # noqa: F811
    """Each family's folder. Qwen2-Audio's is put together from its classes and Qwen2.5-Omni's tokenizer."""
    folder = tmp_path_factory.mktemp("qwen2_audio")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(models / "qwen2_5_omni" / name, folder)
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    settings.pop("chat_template", None)
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"processor_class": None}))
    extractor = transformers.WhisperFeatureExtractor(feature_size=128, return_attention_mask=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    transformers.Qwen2AudioProcessor(extractor, tokenizer).save_pretrained(folder)
    transformers.Qwen2AudioConfig(architectures=["Qwen2AudioForConditionalGeneration"]).save_pretrained(
        folder
    )
    return {path.name: path for path in models.iterdir()} | {"qwen2_audio": folder}
