"""Dense arrays for a notebook. Each split has its own, in which row i of each is the same record.

Records are in source order or in that of a recipe. The names of held-out arrays start with `val_` or `test_`.
"""

import math
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from itertools import product
from typing import Any

import numpy as np
from msgspec import Struct

from tokloom.core.errors import UserError, plural
from tokloom.core.settings import SHAPING, Settings
from tokloom.dataset.examples import Example, Examples
from tokloom.dataset.layout import Vocabulary
from tokloom.dataset.media import Image
from tokloom.dataset.stores import Stores
from tokloom.export.job import Job, record_batches
from tokloom.media.image.encoders import encoder_of
from tokloom.media.image.encoding import Encoding
from tokloom.store.arrays import Array
from tokloom.store.manifest import to_json
from tokloom.store.record import SPLITS, TRAIN
from tokloom.store.writer import StoreWriter, npy_header

ARRAYS = ("text_input_ids", "text_attention_mask", "img_tokens", "img_lengths", "img_grids", "splits")
SHOWN = 5  # records whose lengths are printed, and whose tokens the manifest spells out
PART_BYTES = 32 * 2**20

Shapes = Mapping[str, tuple[tuple[int, ...], np.dtype[Any]]]


class TensorsMeta(Struct, frozen=True, kw_only=True):
    rows: int  # of the arrays without a prefix
    held_out: dict[str, int] = {}  # the rows of the others, by split
    tokenizer: dict[str, str]  # its name and SHA-256
    vocabulary: Vocabulary
    encoding: Encoding | None
    frozen_parameters: int | None
    records_with_more_images: int
    first_records: list[dict[str, Any]]  # for people to read
    inputs: dict[str, str]


def describe_tensors(job: Job) -> tuple[Shapes, list[str]]:
    """The arrays' shapes and lines for the user, which are the same whether or not the arrays are written."""
    dataset, records, stores = job.dataset, job.records(), job.dataset.stores
    rows, first = _row_shapes(dataset, records, job.settings), _first(dataset, records)
    counts = np.bincount(dataset.splits[dataset.expanded(records)[0]], minlength=len(SPLITS)).tolist()
    shapes = {
        _named(split, name): ((count, *shape), dtype)
        for split, count in enumerate(counts)
        if count or split == TRAIN
        for name, (shape, dtype) in rows.items()
    }
    has_arrays = stores.encoder and stores.encoder.is_dense
    shown = (name for name in rows if has_arrays or not name.startswith("img"))
    lines = [f"{name} {shapes[name][0]} {shapes[name][1]}" for name in shown]
    lengths = f"text {[len(dataset.example(record).text_ids) for record in first]}"
    if has_arrays:
        entries = (dataset.media_entries.entry(record).tolist() for record in first)
        positions = [_image_shape(stores, images[0])[0] if images else 0 for images in entries]
        lengths += f", image {positions}"
    lines.append(f"real lengths of the first {plural(len(first), 'sample')}, without padding: {lengths}")
    if stores.encoding and not encoder_of(stores.encoding).is_dense:
        lines.append(
            "the images have no dense arrays: tokloom.loader gives their tensors, by the model's processor"
        )
    elif several := _with_more_images(dataset, records):
        lines.append(f"img_tokens holds only the first image of {plural(several, 'record')} with several")
    for split, count in _held_out(shapes).items():
        lines.append(f"{plural(count, 'row')} held out in {split}_text_input_ids and so on")
    if parameters := stores.encoded.meta.frozen_parameters:
        frozen = f"none of {parameters:,} parameters takes a gradient"
    else:
        subject = f" and the {stores.encoding.encoder} encoder have" if stores.encoding else " has"
        frozen = f"the tokenizer{subject} no trainable parameters"
    return shapes, [*lines, f"the encoders are frozen: {frozen}"]


def _named(split: int, array: str) -> str:
    return array if split == TRAIN else f"{SPLITS[split]}_{array}"


def _held_out(shapes: Shapes) -> dict[str, int]:
    return {split: shapes[f"{split}_splits"][0][0] for split in SPLITS if f"{split}_splits" in shapes}


def _first(dataset: Examples, records: Array) -> list[int]:
    """The first records of the first split that has some."""
    splits = dataset.splits[records]
    first: list[int] = records[splits == splits.min()][:SHOWN].tolist()
    return first


def write_tensors(job: Job, shapes: Shapes, writer: StoreWriter) -> TensorsMeta:
    dataset, settings, (rows,) = job.dataset, job.settings, shapes["splits"][0]
    size = sum(math.prod(shape) * dtype.itemsize for shape, dtype in shapes.values())
    if size / 2**30 > settings.export.max_dense_gb:
        raise UserError(
            f"save_tensors: the dense arrays would take {size / 2**30:,.2f} GB, above export.max_dense_gb "
            f"({settings.export.max_dense_gb:g}); set save_tensors: false and use tokloom.load, "
            "lower sample_size, or raise that limit"
        )
    records, stores = job.records(), dataset.stores
    batches = record_batches(dataset, records, max(1, PART_BYTES * len(records) // size))
    with ExitStack() as stack:
        files = {}
        for name, (shape, dtype) in shapes.items():
            files[name] = stack.enter_context(writer.open(f"{name}.npy", dtype.name, shape))
            files[name].write(npy_header(dtype, shape))
        for arrays in job.runner.map(partial(_arrays, shapes), batches, shared=job.shared):
            for split, name in product(np.unique(arrays["splits"]).tolist(), ARRAYS):
                files[_named(split, name)].write(arrays[name][arrays["splits"] == split].tobytes())
    writer.write_file("config.json", to_json({name: getattr(settings, name) for name in SHAPING}))
    return TensorsMeta(
        rows=rows,
        held_out=_held_out(shapes),
        tokenizer={"name": stores.tokens.meta.name, "sha256": stores.tokenizer.sha256},
        vocabulary=dataset.vocabulary,
        encoding=stores.encoding,
        frozen_parameters=stores.encoded.meta.frozen_parameters,
        records_with_more_images=_with_more_images(dataset, records),
        first_records=[_readable(dataset.example(record)) for record in _first(dataset, records)],
        inputs={"pack": dataset.pack.digest},
    )


def _with_more_images(dataset: Examples, records: Array) -> int:
    return int(np.count_nonzero(dataset.media_entries.lengths[records] > 1)) if dataset.stores.encoding else 0


def _row_shapes(dataset: Examples, records: Array, settings: Settings) -> Shapes:
    """Of one record in each array."""
    stores, whole = dataset.stores, np.dtype(np.int64)
    shards = range(len(stores.tokens.shards))
    text = settings.text_max_len or max(int(stores.sequences(at)[0].values[:, 0].max()) for at in shards)
    positions, width = 0, 0
    is_dense = stores.encoding and encoder_of(stores.encoding).is_dense
    pictured = records[dataset.media_entries.lengths[records] > 0] if is_dense else records[:0]
    if len(pictured):
        entries = dataset.media_entries.values[dataset.media_entries.offsets[pictured]]
        longest, width = _image_shape(stores, int(entries[stores.encoded.column("tokens")[entries].argmax()]))
        positions = max(settings.image_max_len or 0, longest)
    codes = len(pictured) and dataset.vocabulary.codes
    return {
        "text_input_ids": ((text,), whole),
        "text_attention_mask": ((text,), whole),
        "img_tokens": ((positions, width), np.dtype(np.uint16 if codes else np.float32)),
        "img_lengths": ((), whole),
        "img_grids": ((3,), whole),
        "splits": ((), np.dtype(np.uint8)),
    }


def _image_shape(stores: Stores, entry: int) -> tuple[int, int]:
    length, width = Image(entry, 0, 0, stores).array().shape
    return length, width


def _arrays(shapes: Shapes, dataset: Examples, records: Array) -> dict[str, Array]:
    records, numbers = dataset.expanded(records)
    arrays = {name: np.zeros((len(records), *shapes[name][0][1:]), shapes[name][1]) for name in ARRAYS}
    arrays["text_input_ids"][:], arrays["splits"][:] = dataset.vocabulary.pad_id, dataset.splits[records]
    for row, example in enumerate(map(dataset.example, records.tolist(), numbers.tolist())):
        length = len(example.text_ids)
        arrays["text_input_ids"][row, :length] = example.text_ids
        arrays["text_attention_mask"][row, :length] = 1
        for image in example.images[:1] if arrays["img_tokens"].size else ():
            positions = image.array()
            arrays["img_tokens"][row, : len(positions)] = positions
            arrays["img_lengths"][row], arrays["img_grids"][row] = len(positions), image.grid
    return arrays


def _readable(example: Example) -> dict[str, Any]:
    ids, layout = example.text_ids[:256].tolist(), example.layout
    places = [image.place[:200] for image in example.images]
    shown = {"origin": example.origin._asdict(), "images": places, "ids": ids}
    if layout.stores.tokenizer.backend in ("python", "function"):
        return shown
    reference = layout.reference
    text = reference.decode(ids, skip_special_tokens=False)
    return shown | {"tokens": [reference.id_to_token(token) for token in ids], "text": text}
