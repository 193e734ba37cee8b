"""Rows to the keyword arguments of a transformers model."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, chain, pairwise
from types import MappingProxyType
from typing import Any, Literal, get_args

import numpy as np

from tokloom.core.errors import RecordError, UserError, nearest, plural, require
from tokloom.dataset.examples import IGNORE, Examples
from tokloom.dataset.media import Image, Medium, TimedMedium, Video
from tokloom.dataset.rows import FillerRow, Piece, Row
from tokloom.media.clip_encoding import FOLDER as CLIP_FOLDER
from tokloom.media.clip_encoding import ClipModel
from tokloom.media.clip_processor import Tensors, open_clip_processor
from tokloom.media.clip_tensors import StoredClip, clip_tensors
from tokloom.media.image.encoders import StoredImage, encoder_of, for_processor
from tokloom.media.image.encoding import FOLDER, EncodeMeta, Encoding
from tokloom.media.image.families.qwen import Patches
from tokloom.media.image.families.table import FAMILIES
from tokloom.media.image.processor import Sample, open_processor
from tokloom.media.video import qwen
from tokloom.store.arrays import Array, offsets_of
from tokloom.store.record import Origin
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
    pieces: Sequence[Sequence[Piece]] = ()  # of each row

    @property
    def origins(self) -> list[list[Origin]]:
        """For each row, its examples' origins."""
        return [[piece.origin for piece in row] for row in self.pieces]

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
    clips: Store[EncodeMeta] | None = None  # the same, if it holds clips for one

    @classmethod
    def of(
        cls, dataset: Examples, trim: bool, side: Side, isolation: Isolation, mrope: bool | None, dtype: Any
    ) -> "Collator":
        for name, given, kind in (("isolation", isolation, Isolation), ("padding_side", side, Side)):
            if given not in get_args(kind):
                raise UserError(f"{name}: there is no {given!r}; {nearest(given, get_args(kind))}")
        strategy, encoding = dataset.settings.strategy, dataset.stores.encoding
        model = dataset.stores.clip_model
        if mrope is None and model:
            mrope = bool(model.video and model.video.rope)
        elif mrope is None:
            mrope = encoding.layout == "qwen" if encoding else _is_qwen_vl(dataset)
        width = None if trim or strategy == "pad" else dataset.settings.max_len
        packed = strategy not in ("pad", "fixed")
        pad_id, image_token = dataset.vocabulary.pad_id, dataset.vocabulary.image_token
        processed = dataset.layout.processed
        unknown = processed or (model if model and model.packing != "known" else None)
        if unknown and (mrope or isolation in ("mask", "flash")):
            raise UserError(
                f"{unknown.name}'s model makes its own masks and positions for media; "
                'leave out mrope, and use isolation="positions"'
            )
        encoded = dataset.stores.encoded if processed else None
        clips = dataset.stores.encoded if model else None
        return cls(
            pad_id, image_token, encoding, width, packed, side, isolation, mrope, dtype, encoded, clips
        )

    @property
    def clip_model(self) -> ClipModel | None:
        return self.clips.meta.clips.model if self.clips and self.clips.meta.clips else None

    def _images_join_clips(self, rows: Sequence[Row]) -> bool:
        """Whether the images go into the videos' tensors, and so are converted with those."""
        video = self.clip_model and self.clip_model.video
        return bool(video and video.shares_tensors) and any(row.videos for row in rows)

    def __call__(self, rows: Sequence[Row]) -> Batch:
        images: list[list[StoredImage]] = [
            [(image.values, image.grid) for image in row] for row in self.images_to_add(rows)
        ]
        return with_images(self.without_images(rows), self.encoding, images)

    def images_to_add(self, rows: Sequence[Row]) -> list[list[Image]]:
        """Empty if they are codes, which are among the ids, or go through the model's own processor."""
        if self.encoded is not None or self.encoding is None or encoder_of(self.encoding).in_vocabulary:
            return []
        return [] if self._images_join_clips(rows) else [row.images for row in rows]

    def without_images(self, rows: Sequence[Row]) -> Batch:
        torch = require("torch", "torch")
        from tokloom.dataset.unsupervised import with_finite_loss

        lengths = [[len(row.input_ids)] if self.isolation == "none" else row.lengths for row in rows]
        if is_joined := self.joins(rows):
            rows, lengths = [_joined(rows)], [list(chain.from_iterable(lengths))]
        longest = max(len(row.input_ids) for row in rows)
        shape = len(rows), longest if self.width is None or is_joined else self.width
        ids = self._padded([row.input_ids for row in rows], shape[1], self.pad_id)
        labels = self._padded([row.labels for row in rows], shape[1], IGNORE)
        real, images, stretches = np.ones(shape, bool), [], []
        for at, row in enumerate(rows):
            own, shift = lengths[at], 0
            if padding := shape[1] - len(row.input_ids):
                shift = padding if self.padding_side == "left" else 0
                real[at, :shift] = real[at, shift + len(row.input_ids) :] = False
                # Padding is one more stretch with positions of its own, so nothing attends to it or from it.
                own = [padding, *own] if shift else [*own, padding]
            stretches.append(own)
            images.append([image.moved(shift) for image in row.media])
        counting = np.arange(shape[1])
        positions = np.concatenate([counting[:length] for row in stretches for length in row]).reshape(shape)

        arrays = {"input_ids": ids, "labels": labels, "position_ids": positions}
        if (self.encoded is not None or self.clips is not None) and not self.packed:
            del arrays["position_ids"]  # which would replace the model's own, for media too
        if self.mrope:
            arrays["position_ids"] = self._rope_positions(positions, stretches, images)
        if self.isolation == "none" or (self.isolation == "positions" and not self.packed):
            arrays["attention_mask"] = real.astype(np.int64)
        # With a cache, transformers does not look for restarting positions.
        batch = Batch({name: torch.from_numpy(array) for name, array in arrays.items()}, use_cache=False)
        for name, value in self._by_processor(rows, images, ids, real).items():
            batch[name] = torch.from_numpy(value) if isinstance(value, np.ndarray) else value
        if self.isolation == "mask":
            batch["attention_mask"] = self._mask(stretches)
        if self._needs_boundaries(rows):
            sizes = [length for row in stretches for length in row if length]
            edges, most = torch.from_numpy(np.fromiter(accumulate(sizes, initial=0), np.int32)), max(sizes)
            batch.update(cu_seq_lens_q=edges, cu_seq_lens_k=edges, max_length_q=most, max_length_k=most)
        batch["labels"] = with_finite_loss(batch["labels"])
        batch.is_filler = isinstance(rows[0], FillerRow)
        batch.pieces = [() if batch.is_filler else row.pieces for row in rows]
        return batch

    def _padded(self, rows: list[Array], width: int, value: int) -> Array:
        """int64 (B, width)."""
        if all(len(row) == width for row in rows):
            return np.array(rows, np.int64)
        padded = np.empty((len(rows), width), np.int64)
        for into, row in zip(padded, rows, strict=True):
            if self.padding_side == "left":
                into[: width - len(row)], into[width - len(row) :] = value, row
            else:
                into[: len(row)], into[len(row) :] = row, value
        return padded

    def joins(self, rows: Sequence[Row]) -> bool:
        """Whether the batch is one row without padding.

        So it is for packed rows with pixels in a model like LLaVA, whose tower would take the boundaries of
        the text for those of its patches.
        """
        if self.isolation != "positions" or not self.packed or len(rows) < 2:
            return self.isolation == "flash"
        encoding = self.encoding
        is_llava = encoding is not None and encoding.layout == "llava" and self._has_pixels
        is_unknown = self.encoded is not None or (self.clip_model and self.clip_model.packing != "known")
        return bool(is_llava or is_unknown) and any(row.media for row in rows)

    def _needs_boundaries(self, rows: Sequence[Row]) -> bool:
        """FlashAttention finds the examples by their positions only in a batch of one row.

        There the positions have to do if it has pixels, since a model passes its keywords on to its tower.
        """
        if self.isolation != "flash" and not (self.isolation == "positions" and self.packed):
            return False
        has_tower = self._has_pixels or self.encoded is not None or self.clips is not None
        return len(rows) > 1 or not (has_tower and rows[0].media)

    @property
    def _has_pixels(self) -> bool:
        return self.encoding is not None and encoder_of(self.encoding).gives_pixels

    def _by_processor(
        self, rows: Sequence[Row], placed: list[list[Medium]], ids: Array, real: Array | bool = True
    ) -> Tensors:
        """The tokens' types, and all that a model's own processor makes of the media.

        `placed` are the media where they lie in the batch, and `real` marks those of its `ids` (B, L) that
        are no padding.
        """
        tensors, model, is_joint = Tensors(), self.clip_model, self._images_join_clips(rows)
        name = "mm_token_type_ids" if self.mrope else model and model.token_types
        if not (name or model or self.encoded is not None):
            return tensors
        image_token = -1 if self.image_token is None else self.image_token  # numpy is slow to compare None
        types = ((ids == image_token) & real).astype(np.int64)
        if self.encoded is not None and not is_joint:
            tensors = processor_inputs(self.encoded, rows, ids.shape[1], self.padding_side == "left")
        if self.clips and model:
            media = [
                self._stored(medium, row)
                for row in rows
                for medium in row.media
                if is_joint or medium.kind != "image"
            ]
            store = self.clips
            opened = partial(open_clip_processor, model, lambda file: store.open(f"{CLIP_FOLDER}/{file}"))
            tensors |= clip_tensors(model, opened, media)
            for at, clip in (
                (at, one) for at, row in enumerate(placed) for one in row if isinstance(one, TimedMedium)
            ):
                types[at, clip.start : clip.stop] = np.repeat(clip.runs[:, 2], clip.runs[:, 1])
        return tensors | ({name: types} if name else {})

    def _stored(self, medium: Medium, row: Row) -> StoredClip | Tensors:
        """A clip, or the tensors of one image."""
        if isinstance(medium, TimedMedium):
            return medium.stored
        assert isinstance(medium, Image)
        if self.encoded is None:
            return with_images(Batch(), self.encoding, [[(medium.values, medium.grid)]])
        ids = row.input_ids[medium.start : medium.stop]
        piece = row.pieces[0]._replace(start=0, stop=len(ids))
        return processor_inputs(
            self.encoded, [Row(ids, ids, [medium.moved(-medium.start)], [piece], row.split)], len(ids), False
        )

    def media_arrays(self, row: Row) -> dict[str, Array]:
        """What a batch of this row alone holds because of its media. Only a processor needs torch."""
        tensors = self._by_processor([row], [row.media], row.input_ids[None])
        arrays = {name: np.atleast_1d(tensor) for name, tensor in tensors.items()}
        for images in filter(None, self.images_to_add([row])):
            arrays = (
                encoder_of(images[0].encoding).collate([[(one.values, one.grid) for one in images]]) | arrays
            )
        if self.mrope and arrays.keys() - {"mm_token_type_ids"}:
            positions = np.concatenate(list(map(np.arange, row.lengths)))[None]
            arrays["mrope_position_ids"] = self._rope_positions(positions, [row.lengths], [row.media])
            arrays["mm_token_type_ids"] = arrays.pop("mm_token_type_ids")
        return arrays if arrays.keys() - {"mm_token_type_ids"} else {}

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
        self, positions: Array, stretches: list[list[int]], media: list[list[Medium]]
    ) -> Array:
        """(4, B, L) for Qwen-VL: the text positions, then time, height and width."""
        rope = np.stack([positions] * 4)
        for at, row in enumerate(media):
            edges = offsets_of(stretches[at])
            for first, own in (run for medium in row for run in self._rope_runs(medium)):
                after = first + own.shape[1]
                rope[1:, at, first:after] = rope[1, at, first] + own
                # The text goes on from the longest of the three axes, not from the number of tokens.
                rest = slice(after, edges[edges.searchsorted(first, "right")])
                rope[1:, at, rest] -= own.shape[1] - own.max() - 1
        return rope

    def _rope_runs(self, medium: Medium) -> Iterator[tuple[int, Array]]:
        """Where each run of its visual tokens starts, and int64 (3, n), their positions from there."""
        video = self.clip_model and self.clip_model.video
        if isinstance(medium, Video) and video and video.rope:
            for start, (_, count, kind) in zip(
                offsets_of(medium.runs[:, 1]).tolist(), medium.runs.tolist(), strict=False
            ):
                if kind == qwen.VIDEO_TYPE:
                    yield medium.start + start, qwen.token_positions(video.rope, medium.plan, count)
        elif isinstance(medium, Image) and isinstance(geometry := medium.encoding.geometry, Patches):
            yield medium.start + 1, np.indices((1, *medium.grid[1:] // geometry.merge)).reshape(3, -1)


def _is_qwen_vl(dataset: Examples) -> bool:
    """Its tokenizer may have been saved without its config.json."""
    if model_types := dataset.stores.profile.model_types:
        return model_types[0] in FAMILIES["qwen"].models
    return "<|image_pad|>" in (dataset.stores.tokenizer.chat_template or "")


def _joined(rows: Sequence[Row]) -> Row:
    starts = offsets_of([len(row.input_ids) for row in rows]).tolist()
    images = [image.moved(start) for row, start in zip(rows, starts, strict=False) for image in row.media]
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
    vars(rest).update(getattr(batch, "__dict__", {}))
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
    rest["inputs_embeds"] = vectors
    return rest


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
