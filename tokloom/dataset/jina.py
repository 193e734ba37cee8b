"""Examples as the inputs of Jina Embeddings v4's decoder, which is Qwen2.5-VL."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tokloom.core.errors import UserError, require
from tokloom.dataset.batches import Batch
from tokloom.dataset.examples import Example
from tokloom.store.arrays import Array
from tokloom.store.record import Kind
from tokloom.vision.encoder_table import encoder_of


def stacked(patches: Sequence[Array]) -> Array:
    """float32 (images, most patches, D), padded with zeros: Jina's form of the images' patches."""
    most = max(map(len, patches))
    return np.stack([np.pad(one, ((0, most - len(one)), (0, 0))) for one in patches])


def prepare_decoder_inputs(
    batch: Sequence[Example], *, separate: bool = False, flat: bool = False
) -> dict[str, Any]:
    """Torch tensors for caption pairs: each image's row, then its caption, with no EOS appended.

    `input_ids` and `attention_mask` are int64 (B, L), padded on the right. `pixel_values` is float32
    (images, most patches, 1176), padded with zeros, and `image_grid_thw` int64 (images, 3).

    `separate` gives `{"text": ..., "image": ...}`, the two batches that Jina's embedding call takes.
    `flat` suits the stock Qwen2.5-VL: `pixel_values` (all patches, 1176), and `mm_token_type_ids`.
    """
    torch = require("torch", "torch")
    examples = [batch] if isinstance(batch, Example) else list(batch)
    if not examples or not all(isinstance(example, Example) for example in examples):
        raise UserError("prepare_decoder_inputs: give a list of examples, such as tokloom.load(DIR)[:2]")
    layout = examples[0].layout
    vocabulary, encoding = layout.vocabulary, layout.stores.encoding
    if encoding and (encoding.layout != "qwen" or not encoder_of(encoding).gives_pixels):
        raise UserError(
            f"prepare_decoder_inputs: Jina takes patches, not {encoding.encoder}; "
            "set encode.encoder: patches, or use tokloom.loader"
        )

    def tensors(rows: list[Array], pictured: bool) -> Batch:
        lengths = np.array(list(map(len, rows)))
        mask = np.arange(lengths.max()) < lengths[:, None]
        ids = np.full(mask.shape, vocabulary.pad_id, np.int64)
        ids[mask] = np.concatenate(rows)
        arrays = {"input_ids": ids, "attention_mask": mask.astype(np.int64)}
        if images := [image for example in examples for image in example.images if pictured]:
            patches = [image.array() for image in images]
            arrays["pixel_values"] = np.concatenate(patches) if flat else stacked(patches)
            arrays["image_grid_thw"] = np.stack([image.grid for image in images])
            if flat:
                arrays["mm_token_type_ids"] = (ids == vocabulary.image_token).astype(np.int64)
        return Batch({name: torch.from_numpy(array) for name, array in arrays.items()})

    if not separate:
        ends = (len(one.input_ids) - layout.ends_with_eos(one.kind, one.cut) for one in examples)
        return tensors([one.input_ids[:end] for one, end in zip(examples, ends, strict=True)], True)
    for example in examples:
        if example.kind != Kind.CAPTION or not example.images:
            raise UserError(f"{example.origin}: not a caption pair, so it has no separate text and image")
    rows = [example.input_ids[: example.images[-1].stop + len(layout.frame[1])] for example in examples]
    return {"text": tensors([example.text_ids for example in examples], False), "image": tensors(rows, True)}
