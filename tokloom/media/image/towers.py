"""Frozen networks: vision towers that give features, and the VQ-GAN that gives codes."""

import pkgutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import numpy as np

from tokloom.core.errors import RecordError, TokloomError, UserError, first_line, require
from tokloom.media.image.checkpoint import Checkpoint
from tokloom.media.image.encoders import encoder_of
from tokloom.media.image.encoding import Encoding
from tokloom.media.image.families.family import Model
from tokloom.media.image.families.table import FAMILIES
from tokloom.media.image.pixels import Grid
from tokloom.store.arrays import Array


def assert_frozen(module: Any) -> int:
    """Check that no parameter takes a gradient, and return how many numbers they hold."""
    trainable = [name for name, parameter in module.named_parameters() if parameter.requires_grad]
    if trainable:  # not an `assert`, which python -O would remove
        raise AssertionError(
            f"{len(trainable)} of the encoder's tensors are not frozen, such as {trainable[0]}"
        )
    return sum(parameter.numel() for parameter in module.parameters())


def pick_device(wanted: str) -> str:
    torch = require("torch", "torch")
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if wanted == "auto":
        return next(name for name, there in present.items() if there)
    if not present[wanted]:
        raise UserError(
            f"encode.device: torch {torch.__version__} finds no {wanted} here; set it to auto or cpu"
        )
    return wanted


@lru_cache(maxsize=1)
def load_tower(checkpoint: Checkpoint, encoding: Encoding, device: str) -> Any:
    """A torch module, loaded once in a process. The encoding names the weights, so a change is seen."""
    return load_frozen(checkpoint, checkpoint.model()[1], encoding.dtype, device)


def load_frozen(checkpoint: Checkpoint, model: Model, dtype: str | None, device: str) -> Any:
    device = pick_device(device)
    try:
        with quiet():
            module, report = _from_pretrained(checkpoint, model, dtype)
    except MemoryError:
        raise
    except Exception as error:  # transformers, safetensors and the hub each have kinds of their own
        raise checkpoint.error(
            f"cannot be loaded ({first_line(error)}); it needs its config.json and safetensors weights"
        ) from error
    for unused in ("text_model", "language_model", "pooler"):
        if hasattr(module, unused):
            setattr(module, unused, None)
    # transformers fills in missing weights at random, which would give plausible nonsense.
    if missing := sorted(set(report["missing_keys"]) & module.state_dict().keys()):
        raise checkpoint.error(f"lacks {len(missing)} of its encoder's weights, such as {missing[0]}")
    try:
        module.requires_grad_(False).eval().to(device)
    except (RuntimeError, TypeError) as error:  # too little memory, or a dtype that the device lacks
        raise checkpoint.error(
            f"cannot be put on {device} ({first_line(error)}); change encode.device or encode.dtype"
        ) from error
    assert_frozen(module)
    return module


def run_tower(
    module: Any, encoding: Encoding, batch: Sequence[tuple[Array, Grid]]
) -> list[Array | RecordError]:
    """For each resized image its features (tokens, D), float16 or else float32, or its uint16 codes."""
    torch = require("torch", "torch")
    geometry = encoding.family
    inputs = geometry.inputs([[pixels for pixels, _ in batch]], encoding.colours)
    try:
        with torch.inference_mode():
            for name, array in inputs.items():
                dtype = module.dtype if array.dtype.kind == "f" else None
                inputs[name] = torch.from_numpy(array).to(module.device, dtype)
            output = FAMILIES[encoding.layout].forward(module, inputs).cpu()
    except RuntimeError as error:
        if "memory" not in str(error):
            raise
        raise TokloomError(f"out of memory on {module.device}; lower batch_size or image_max_len") from error
    if encoder_of(encoding).in_vocabulary:
        return list(output.numpy().astype(np.uint16).reshape(len(batch), -1))
    vectors = (output if encoding.dtype == "float16" else output.float()).flatten(0, -2)
    parts = [part.numpy() for part in vectors.split([geometry.tokens_of(grid) for _, grid in batch])]
    overflow = RecordError(f"features not finite: in {encoding.dtype}; try encode.dtype: float32")
    return [part if np.isfinite(part).all() else overflow for part in parts]


def _from_pretrained(checkpoint: Checkpoint, model: Model, dtype: str | None) -> Any:
    kind, options = pkgutil.resolve_name(f"transformers.{model.tower}"), dict[str, Any]()
    if section := checkpoint.read("config.json").get(model.section or ""):
        options["config"] = kind.config_class.from_dict(section)
        if model.prefix:
            options["key_mapping"] = {rf"^(?:model\.)?{model.prefix}\.": ""}
    return kind.from_pretrained(
        checkpoint.source,
        revision=checkpoint.revision,
        dtype=dtype,
        use_safetensors=True,
        output_loading_info=True,
        use_kernels=False,  # kernels from the hub are code, and round differently
        **options,
    )


@contextmanager
def quiet() -> Iterator[None]:
    """Without it transformers draws a bar, and lists every weight that the part does not use."""
    from transformers.utils import logging

    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()
