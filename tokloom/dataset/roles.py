"""Batches of whole records, with one for each role, and the inputs of Jina Embeddings v4's decoder."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tokloom.core.errors import UserError, require
from tokloom.dataset.batches import Batch, Collator
from tokloom.dataset.examples import IGNORE, Example, Examples
from tokloom.dataset.rows import Row
from tokloom.media.image.encoders import encoder_of
from tokloom.objectives.table import OBJECTIVES
from tokloom.store.arrays import Array
from tokloom.store.record import Kind
from tokloom.tokenizer.engines import tokenise_texts


class Filler(Example):
    """Stands in where a rank has no record left."""


@dataclass(frozen=True)
class RoleCollator:
    rows: Collator
    objective: str
    is_jina: bool  # whose forward takes each image's patches padded to the most
    has_towers: bool  # the model is one like CLIP, whose image tower takes no ids

    @classmethod
    def of(cls, dataset: Examples, rows: Collator) -> "RoleCollator":
        stores, objective = dataset.stores, dataset.stores.tokens.meta.objective
        is_causal = stores.objective.is_supervised and stores.objective.is_causal
        if not is_causal and rows.isolation in ("mask", "flash"):
            raise UserError(f"isolation: objective {objective} gives a plain attention_mask; leave it out")
        layout = stores.encoder and stores.encoder.gives_pixels and stores.encoder.encoding.layout
        profile = stores.profile
        return cls(
            rows, objective, profile.is_jina and layout == "qwen", profile.has_images and layout == "plain"
        )

    def __call__(self, examples: Sequence[Example]) -> Batch:
        first, is_filler = examples[0], isinstance(examples[0], Filler)
        if any(example.sequences.keys() != first.sequences.keys() for example in examples):
            raise UserError(
                f"{first.origin}: its batch differs in the number of negatives; use tokloom.loader"
            )
        roles = {
            role: self._role([one.sequences[role] for one in examples], is_filler) for role in first.sequences
        }
        kept = [example.fields for example in examples]
        fields = {name: [one.get(name) for one in kept] for name in first.layout.stores.sample.meta.kept}
        batch = Batch(OBJECTIVES[self.objective].batch(dict(roles), fields))
        if is_filler and "labels" in batch and not batch["labels"].is_floating_point():
            from tokloom.dataset.unsupervised import with_finite_loss

            batch["labels"] = with_finite_loss(batch["labels"].fill_(IGNORE))
        batch.fields, batch.is_filler = fields, is_filler
        batch.pieces = [() if is_filler else Row.of(example).pieces for example in examples]
        return batch

    def _role(self, sequences: list[Example], is_filler: bool) -> Batch:
        rows = list(map(Row.of, sequences))
        if is_filler:
            rows = [replace(row, labels=np.full_like(row.labels, IGNORE)) for row in rows]
        if OBJECTIVES[self.objective].is_supervised:
            return self.rows(rows)
        images = [image for row in rows for image in row.images]
        batch = self.rows.without_images(rows) if self.is_jina else self.rows(rows)
        # The model makes its own positions from the mask, and `generate` needs its cache.
        unwanted = {"labels", "position_ids", "use_cache"}
        if self.is_jina or not any(row.media for row in rows):
            unwanted |= {"mm_token_type_ids"}
        if self.has_towers and images and not any(len(one.text_ids) > self._added(one) for one in sequences):
            unwanted |= {"input_ids", "attention_mask"}
        if types := [one.token_type_ids for one in sequences if one.token_type_ids is not None]:
            padded = np.zeros(batch["input_ids"].shape, np.int64)
            padded[batch["attention_mask"].numpy() > 0] = np.concatenate(types)
            batch["token_type_ids"] = require("torch", "torch").from_numpy(padded)
        if self.is_jina and images:
            from_numpy = require("torch", "torch").from_numpy
            batch["pixel_values"] = from_numpy(stacked([image.array() for image in images]))
            batch["image_grid_thw"] = from_numpy(np.stack([image.grid for image in images]))
        return Batch((name, value) for name, value in batch.items() if name not in unwanted)

    @staticmethod
    def _added(example: Example) -> int:
        """The ids that the tokenizer gives even an empty text."""
        tokenizer = example.layout.stores.tokenizer
        return len(tokenizer.head) + len(tokenizer.tail)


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
    if layout.stores.clips:
        raise UserError("prepare_decoder_inputs: Jina takes no video or audio; use tokloom.loader")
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
        return tensors([np.concatenate(_image_row_and_text(example)) for example in examples], True)
    for example in examples:
        if example.kind != Kind.CAPTION or not example.images:
            raise UserError(f"{example.origin}: not a caption pair, so it has no separate text and image")
    rows, texts = zip(*map(_image_row_and_text, examples), strict=True)
    head = np.array(layout.stores.tokenizer.head, np.int64)
    return {
        "text": tensors([np.append(head, text) for text in texts], False),
        "image": tensors(list(rows), True),
    }


def _image_row_and_text(example: Example) -> tuple[Array, Array]:
    """Jina's row of a caption's images, and the caption's ids. Any other example is all text."""
    layout, ids = example.layout, example.input_ids
    stores, head = layout.stores, len(layout.stores.tokenizer.head)
    if example.kind != Kind.CAPTION or not example.images:
        return ids[:0], example.text_ids if not example.images else ids
    blocks = [ids[image.start : image.stop] for image in example.images]
    row = np.concatenate([ids[:head], layout.frame[0], *blocks, layout.frame[1]])
    options = stores.options(example.record)
    if options.image_prompt is None:
        return row, example.text_ids[head:]
    # For a chat model it was stored as a conversation.
    caption = stores.content(example.record)[0].text
    texts = [caption and options.prefixes[0] + caption]
    return row, tokenise_texts(stores.loadable, texts, options.max_len).ids.values[head:].astype(np.int64)
