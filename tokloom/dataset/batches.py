"""Rows to the keyword arguments of a transformers model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from types import MappingProxyType
from typing import Any, Literal, get_args

import numpy as np

from tokloom.core.errors import RecordError, UserError, nearest, plural, require
from tokloom.dataset.examples import IGNORE, Examples, Image
from tokloom.dataset.rows import FillerRow, Row
from tokloom.media.image.encoders import StoredImage, encoder_of, for_processor
from tokloom.media.image.encoding import FOLDER, Encoding
from tokloom.media.image.families.qwen import Patches
from tokloom.media.image.families.table import FAMILIES
from tokloom.media.image.processor import Sample, open_processor
from tokloom.store.arrays import Array, offsets_of
from tokloom.store.store import Store

Isolation = Literal["positions", "mask", "flash", "none"]
Side = Literal["left", "right"]

SMALL_MASK = 2**28  # bytes; below this the free memory is not worth asking for
MAX_MASK = 2**35  # even a machine that has more could not move it to a GPU and attend through it


class Batch(dict[str, Any]):
    """A model's keyword arguments. Not all are tensors, so `to` moves those that are."""

    # For the objectives other than the next token: each `keep` column's values, one for each record.
    fields: Mapping[str, list[Any]] = MappingProxyType({})
    is_filler = False  # it only keeps this rank in step with the others, and is not to be trained on

    def to(self, device: Any, *, non_blocking: bool = False) -> "Batch":
        moved = Batch(
            (name, value.to(device, non_blocking=non_blocking) if hasattr(value, "to") else value)
            for name, value in self.items()
        )
        vars(moved).update(vars(self))
        return moved


def with_images(batch: Batch, encoding: Encoding | None, rows: list[list[StoredImage]]) -> Batch:
    if encoding and any(rows):
        from_numpy = require("torch", "torch").from_numpy
        batch.update({name: from_numpy(array) for name, array in encoder_of(encoding).collate(rows).items()})
    return batch


@dataclass(frozen=True)
class Collator:
    """Picklable, and a `data_collator` for the transformers `Trainer`."""

    pad_id: int
    image_token: int | None
    encoding: Encoding | None
    width: int | None  # None pads each batch to its longest row
    packed: bool  # whether a row can hold several examples
    padding_side: Side
    isolation: Isolation
    mrope: bool
    mask_dtype: Any
    encoded: Store[Any] | None = None  # the image store, if it holds a model's own processor

    @classmethod
    def of(
        cls, dataset: Examples, trim: bool, side: Side, isolation: Isolation, mrope: bool | None, dtype: Any
    ) -> "Collator":
        for name, given, kind in (("isolation", isolation, Isolation), ("padding_side", side, Side)):
            if given not in get_args(kind):
                raise UserError(f"{name}: there is no {given!r}; {nearest(given, get_args(kind))}")
        strategy, encoding = dataset.settings.strategy, dataset.stores.encoding
        if mrope is None:
            mrope = encoding.layout == "qwen" if encoding else _is_qwen_vl(dataset)
        width = None if trim or strategy == "pad" else dataset.settings.max_len
        packed = strategy not in ("pad", "fixed")
        pad_id, image_token = dataset.vocabulary.pad_id, dataset.vocabulary.image_token
        if (processed := dataset.layout.processed) and (mrope or isolation in ("mask", "flash")):
            raise UserError(
                f"{processed.name}'s model makes its own masks and positions for images; "
                'leave out mrope, and use isolation="positions"'
            )
        encoded = dataset.stores.encoded if processed else None
        return cls(pad_id, image_token, encoding, width, packed, side, isolation, mrope, dtype, encoded)

    def __call__(self, rows: Sequence[Row]) -> Batch:
        images: list[list[StoredImage]] = [
            [(image.values, image.grid) for image in row] for row in self.images_to_add(rows)
        ]
        return with_images(self.without_images(rows), self.encoding, images)

    def images_to_add(self, rows: Sequence[Row]) -> list[list[Image]]:
        """Empty if they are codes, which are among the ids, or go through the model's own processor."""
        if self.encoded is not None or self.encoding is None or encoder_of(self.encoding).in_vocabulary:
            return []
        return [row.images for row in rows]

    def without_images(self, rows: Sequence[Row]) -> Batch:
        torch = require("torch", "torch")
        from tokloom.dataset.unsupervised import with_finite_loss

        lengths = [[len(row.input_ids)] if self.isolation == "none" else row.lengths for row in rows]
        if is_joined := self.joins(rows):
            rows, lengths = [_joined(rows)], [list(chain.from_iterable(lengths))]
        longest = max(len(row.input_ids) for row in rows)
        shape = len(rows), longest if self.width is None or is_joined else self.width
        ids, labels = np.full(shape, self.pad_id, np.int64), np.full(shape, IGNORE, np.int64)
        real, images, stretches = np.zeros(shape, bool), [], []
        for at, row in enumerate(rows):
            padding = shape[1] - len(row.input_ids)
            shift = padding if self.padding_side == "left" else 0
            span = slice(shift, shift + len(row.input_ids))
            ids[at, span], labels[at, span], real[at, span] = row.input_ids, row.labels, True
            # Padding is one more stretch with positions of its own, so nothing attends to it or from it.
            stretches.append([shift, *lengths[at], padding - shift])
            images.append([image.moved(shift) for image in row.images])
        counting = np.arange(shape[1])
        positions = np.concatenate([counting[:length] for row in stretches for length in row]).reshape(shape)

        arrays = {"input_ids": ids, "labels": labels, "position_ids": positions}
        if self.encoded is not None and not self.packed:
            del arrays["position_ids"]  # which would replace the model's own, for images too
        if self.mrope:
            arrays["position_ids"] = self._rope_positions(positions, stretches, images)
            arrays["mm_token_type_ids"] = ((ids == self.image_token) & real).astype(np.int64)
        if self.isolation == "none" or (self.isolation == "positions" and not self.packed):
            arrays["attention_mask"] = real.astype(np.int64)
        # With a cache, transformers does not look for restarting positions.
        batch = Batch({name: torch.from_numpy(array) for name, array in arrays.items()}, use_cache=False)
        if self.encoded is not None:
            batch.update(processor_inputs(self.encoded, rows, shape[1], self.padding_side == "left"))
        if self.isolation == "mask":
            batch["attention_mask"] = self._mask(stretches)
        if self._needs_boundaries(rows):
            sizes = [length for row in stretches for length in row if length]
            edges, most = torch.from_numpy(offsets_of(sizes)).int(), max(sizes)
            batch.update(cu_seq_lens_q=edges, cu_seq_lens_k=edges, max_length_q=most, max_length_k=most)
        batch["labels"] = with_finite_loss(batch["labels"])
        batch.is_filler = isinstance(rows[0], FillerRow)
        return batch

    def joins(self, rows: Sequence[Row]) -> bool:
        """Whether the batch is one row without padding.

        So it is for packed rows with pixels in a model like LLaVA, whose tower would take the boundaries of
        the text for those of its patches.
        """
        if self.isolation != "positions" or not self.packed or len(rows) < 2:
            return self.isolation == "flash"
        encoding = self.encoding
        is_llava = encoding is not None and encoding.layout == "llava" and self._has_pixels
        return (is_llava or self.encoded is not None) and any(row.images for row in rows)

    def _needs_boundaries(self, rows: Sequence[Row]) -> bool:
        """FlashAttention finds the examples by their positions only in a batch of one row.

        There the positions have to do if it has pixels, since a model passes its keywords on to its tower.
        """
        if self.isolation != "flash" and not (self.isolation == "positions" and self.packed):
            return False
        return len(rows) > 1 or not ((self._has_pixels or self.encoded is not None) and rows[0].images)

    @property
    def _has_pixels(self) -> bool:
        return self.encoding is not None and encoder_of(self.encoding).gives_pixels

    def image_arrays(self, row: Row) -> dict[str, Array]:
        """What a batch of this row alone holds because of its images. Only a processor needs torch."""
        if self.encoded is not None:
            tensors = processor_inputs(self.encoded, [row], len(row.input_ids), False)
            return {name: np.asarray(tensor) for name, tensor in tensors.items()}
        assert self.encoding
        arrays = encoder_of(self.encoding).collate([[(image.values, image.grid) for image in row.images]])
        if self.mrope and arrays:
            positions = np.concatenate(list(map(np.arange, row.lengths)))[None]
            arrays["mrope_position_ids"] = self._rope_positions(positions, [row.lengths], [row.images])
            arrays["mm_token_type_ids"] = (row.input_ids == self.image_token).astype(np.int64)[None]
        return arrays

    def check_mask(self, rows: int, width: int) -> None:
        """Refuse a 4D mask that could not be held: it grows with the square of the row."""
        import psutil

        size = rows * width**2 * (self.mask_dtype.itemsize if self.mask_dtype else 4)
        if size > SMALL_MASK and size > min(MAX_MASK, psutil.virtual_memory().available):
            raise UserError(
                f'isolation="mask": the mask for {plural(rows, "row")} of {width:,} tokens would take '
                f'{size / 2**30:,.1f} GB; use isolation="positions" or "flash", which need no mask, '
                "or lower pack.max_len or batch_size"
            )

    def _mask(self, stretches: list[list[int]]) -> Any:
        """(B, 1, L, L), additive: causal within each stretch. No second array of its size is made."""
        torch = require("torch", "torch")
        rows, width, dtype = len(stretches), sum(stretches[0]), self.mask_dtype or torch.float32
        self.check_mask(rows, width)
        mask = torch.full((rows, 1, width, width), torch.finfo(dtype).min, dtype=dtype)
        for at, row in enumerate(stretches):
            for start, stop in pairwise(offsets_of(row).tolist()):
                mask[at, 0, start:stop, start:stop].triu_(1)
        return mask

    def _rope_positions(
        self, positions: Array, stretches: list[list[int]], images: list[list[Image]]
    ) -> Array:
        """(4, B, L) for Qwen-VL: the text positions, then time, height and width."""
        rope = np.stack([positions] * 4)
        if not (self.encoding and isinstance(self.encoding.geometry, Patches)):
            return rope
        for at, row in enumerate(images):
            edges = offsets_of(stretches[at])
            for image in row:
                height, width = image.grid[1:] // self.encoding.geometry.merge
                first, after = image.start + 1, image.start + 1 + height * width
                rope[1:, at, first:after] = rope[1, at, first] + np.indices((1, height, width)).reshape(3, -1)
                # The text goes on from the image's longer side, not from its area.
                rest = slice(after, edges[edges.searchsorted(image.start, "right")])
                rope[1:, at, rest] -= height * width - max(height, width)
        return rope


def _is_qwen_vl(dataset: Examples) -> bool:
    """Its tokenizer may have been saved without its config.json."""
    if model_types := dataset.stores.profile.model_types:
        return model_types[0] in FAMILIES["qwen"].models
    return "<|image_pad|>" in (dataset.stores.tokenizer.chat_template or "")


def _joined(rows: Sequence[Row]) -> Row:
    starts = offsets_of([len(row.input_ids) for row in rows]).tolist()
    images = [image.moved(start) for row, start in zip(rows, starts, strict=False) for image in row.images]
    ids = np.concatenate([row.input_ids for row in rows])
    labels = np.concatenate([row.labels for row in rows])
    pieces = tuple(piece for row in rows for piece in row.pieces)
    return type(rows[0])(ids, labels, images, pieces, rows[0].split)


def embed(model: Any, batch: Mapping[str, Any], image_token: int | None = None) -> Batch:
    """A batch of stored features as one with `inputs_embeds` (B, L, D), which is how models take them.

    `image_token` is `loader.vocabulary.image_token`, by default the model's own. Gradients reach the model's
    token embedding, and any projection that was applied to `batch["image_features"]` first.
    """
    rest = Batch(batch)
    ids, features = rest.pop("input_ids"), rest.pop("image_features", None)
    vectors = model.get_input_embeddings()(ids)
    if features is not None:
        places = ids == (getattr(model.config, "image_token_id", -1) if image_token is None else image_token)
        if features.shape != (wanted := (int(places.sum()), vectors.shape[-1])):
            raise UserError(
                f"embed: image_features is {tuple(features.shape)}, but the image tokens take {wanted}; "
                "give loader.vocabulary.image_token, and project the features to the model's width first"
            )
        vectors = vectors.masked_scatter(places[..., None], features.to(vectors))
    return Batch(rest, inputs_embeds=vectors)


def sample_of(ids: Array, images: Sequence[Image]) -> Sample:
    pictures = [for_processor(image.encoding, image.values, image.grid) for image in images]
    return Sample(ids, [(image.start, image.stop) for image in images], pictures)


def processor_inputs(encoded: Store[Any], rows: Sequence[Row], width: int, pads_left: bool) -> dict[str, Any]:
    """All that the processor gives besides the ids. A tensor for the tokens is (rows, width, ...)."""
    processed = encoded.meta.encoding.processed
    processor = open_processor(processed, lambda name: encoded.open(f"{FOLDER}/{name}"))
    samples = [sample_of(example.input_ids, example.images) for row in rows for example in row.apart()]
    try:
        images, tokens, sources = processor.inputs(samples, processed.image_token)
    except RecordError as error:
        fix = "if transformers was upgraded, run the pipeline again; else try a batch_size of 1"
        raise UserError(f"the batch with {rows[0].pieces[0].origin}: {error}; {fix}") from error
    index, waiting = np.empty((len(rows), width), np.int64), iter(sources)
    for at, row in enumerate(rows):
        row_sources, padding = [next(waiting) for _ in row.pieces], width - len(row.input_ids)
        left, real = padding * pads_left, [source[1:-1] for source in row_sources]
        before, after = row_sources[0][:1].repeat(left), row_sources[-1][-1:].repeat(padding - left)
        index[at] = np.concatenate([before, *real, after])
    return images | {name: tensor[index] for name, tensor in tokens.items()}
