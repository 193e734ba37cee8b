"""Text, images, video, audio and conversations to training-ready tokens."""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.1.0"

# Imported on first use, so that `tokloom --help` and each stage load only what they need.
_HOMES = {
    "api": ("Dataset", "load", "loader"),
    "calls.running": ("preview", "run"),
    "runner.user_code": ("batched",),
    "core.errors": ("UserError",),
    "dataset.batches": ("Batch", "embed"),
    "dataset.examples": ("Example",),
    "dataset.media": ("Audio", "Image", "Video"),
    "dataset.roles": ("prepare_decoder_inputs",),
    "dataset.leaks": ("PackingCheck", "check_packing"),
    "packing.rows": ("pack",),
    "packing.stream": ("pack_stream",),
    "tokenizer.processor": ("processor", "processor_gemma3_tokenizer", "processor_gpt2_tokenizer"),
    "vbpe.model": ("VisualBPE",),
}
__all__ = [
    "Audio",
    "Batch",
    "Dataset",
    "Example",
    "Image",
    "PackingCheck",
    "UserError",
    "Video",
    "VisualBPE",
    "batched",
    "check_packing",
    "embed",
    "load",
    "loader",
    "pack",
    "pack_stream",
    "prepare_decoder_inputs",
    "preview",
    "processor",
    "processor_gemma3_tokenizer",
    "processor_gpt2_tokenizer",
    "run",
]


if TYPE_CHECKING:
    from tokloom.api import Dataset, load, loader
    from tokloom.calls.running import preview, run
    from tokloom.core.errors import UserError
    from tokloom.dataset.batches import Batch, embed
    from tokloom.dataset.examples import Example
    from tokloom.dataset.leaks import PackingCheck, check_packing
    from tokloom.dataset.media import Audio, Image, Video
    from tokloom.dataset.roles import prepare_decoder_inputs
    from tokloom.packing.rows import pack
    from tokloom.packing.stream import pack_stream
    from tokloom.runner.user_code import batched
    from tokloom.tokenizer.processor import processor, processor_gemma3_tokenizer, processor_gpt2_tokenizer
    from tokloom.vbpe.model import VisualBPE
else:

    def __getattr__(name):
        for home, names in _HOMES.items():
            if name in names:
                return getattr(import_module(f"tokloom.{home}"), name)
        raise AttributeError(f"module 'tokloom' has no attribute {name!r}")

    def __dir__():
        return [*__all__, "__version__"]
