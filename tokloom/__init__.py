"""Text, captioned images and conversations to training-ready tokens."""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

# Imported on first use, so that `tokloom --help` and each stage load only what they need.
_HOMES = {
    "UserError": "core.errors",
    "VisualBPE": "vbpe.model",
    "embed": "dataset.batches",
    "load": "dataset.examples",
    "loader": "dataset.loader",
    "pack": "packing.rows",
    "pack_stream": "packing.stream",
    "prepare_decoder_inputs": "dataset.jina",
    "processor": "text.processor",
    "processor_gemma3_tokenizer": "text.processor",
    "processor_gpt2_tokenizer": "text.processor",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'tokloom' has no attribute {name!r}")
    return getattr(import_module(f"tokloom.{_HOMES[name]}"), name)
