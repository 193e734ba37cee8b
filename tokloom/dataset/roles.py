"""Batches of whole records: one for each role, in which row i belongs to record i."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tokloom.core.errors import UserError, require
from tokloom.dataset.batches import Batch, Collator
from tokloom.dataset.examples import IGNORE, Dataset, Example
from tokloom.dataset.jina import stacked
from tokloom.dataset.rows import Row
from tokloom.objectives.table import OBJECTIVES


class Filler(Example):
    """Stands in where a rank has no record left."""


@dataclass(frozen=True)
class RoleCollator:
    rows: Collator
    objective: str
    is_jina: bool  # whose forward takes each image's patches padded to the most
    has_towers: bool  # the model is one like CLIP, whose image tower takes no ids

    @classmethod
    def of(cls, dataset: Dataset, rows: Collator) -> "RoleCollator":
        stores, objective = dataset.stores, dataset.stores.tokens.meta.objective
        if not stores.objective.is_supervised and rows.isolation in ("mask", "flash"):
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
        batch.fields, batch.is_filler = fields, is_filler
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
        if self.is_jina or not images:
            unwanted |= {"mm_token_type_ids"}
        if self.has_towers and images and not any(len(one.text_ids) > self._added(one) for one in sequences):
            unwanted |= {"input_ids", "attention_mask"}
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
