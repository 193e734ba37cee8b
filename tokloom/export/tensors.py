"""Dense arrays for a notebook: row i of each is the same record, in source order."""

import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from tokloom.core.arrays import Array
from tokloom.core.errors import UserError
from tokloom.core.settings import SHAPING, Settings
from tokloom.core.store import StoreWriter, to_json
from tokloom.dataset.examples import Dataset, Example

SHOWN = 5  # records whose tokens the manifest spells out

Shapes = Mapping[str, tuple[tuple[int, ...], np.dtype[Any]]]


def write_tensors(dataset: Dataset, settings: Settings, writer: StoreWriter) -> list[str]:
    """Returns lines for the summary."""
    shapes = _shapes(dataset, settings)
    size = sum(math.prod(shape) * dtype.itemsize for shape, dtype in shapes.values()) / 2**30
    if size > settings.export.max_dense_gb:
        raise UserError(
            f"save_tensors: the dense arrays would take {size:,.2f} GB, above export.max_dense_gb "
            f"({settings.export.max_dense_gb:g}); set save_tensors: false and use tokloom.load, "
            "lower sample_size, or raise that limit"
        )
    write_rows(writer.folder, shapes, (_row(example, shapes) for example in dataset))
    for name in shapes:
        writer.adopt_file(f"{name}.npy")
    writer.write_file("config.json", to_json({name: getattr(settings, name) for name in SHAPING}))

    stores = dataset.stores
    several = int(np.count_nonzero(dataset.image_entries.lengths[dataset.records] > 1))
    writer.meta = {
        "tokenizer": {"name": stores.tokens.meta["name"], "sha256": stores.tokenizer.sha256},
        "vocabulary": dataset.vocabulary,
        "encoding": stores.encoding,
        "frozen_parameters": stores.encoded.meta.get("frozen_parameters"),
        "records_with_more_images": several,
        "first_records": [_readable(example) for example in dataset[:SHOWN]],
        "inputs": {"pack": dataset.pack.digest},
    }
    lines = [f"{name}.npy {shape} {dtype}" for name, (shape, dtype) in shapes.items()]
    return lines + (
        [f"{several:,} records have several images; img_tokens holds their first"] if several else []
    )


def _shapes(dataset: Dataset, settings: Settings) -> Shapes:
    stores, count, whole = dataset.stores, len(dataset), np.dtype(np.int64)
    shards = range(len(stores.tokens.shards))
    text = settings.text_max_len or max(int(stores.tokens.ragged(at, "ids").lengths.max()) for at in shards)
    positions, width, dtype = 0, 0, np.dtype(np.float32)
    pictured = dataset.records[dataset.image_entries.lengths[dataset.records] > 0]
    if len(pictured):
        entries = dataset.image_entries.values[dataset.image_entries.offsets[pictured]]
        largest = (
            dataset.example(int(pictured[stores.encoded.column("tokens")[entries].argmax()]))
            .images[0]
            .array()
        )
        positions, width, dtype = (
            max(settings.image_max_len or 0, len(largest)),
            largest.shape[1],
            largest.dtype,
        )
    return {
        "text_input_ids": ((count, text), whole),
        "text_attention_mask": ((count, text), whole),
        "img_tokens": ((count, positions, width), dtype),
        "img_lengths": ((count,), whole),
        "img_grids": ((count, 3), whole),
    }


def _row(example: Example, shapes: Shapes) -> dict[str, Array]:
    row = {name: np.zeros(shape[1:], dtype) for name, (shape, dtype) in shapes.items()}
    length = len(example.text_ids)
    row["text_input_ids"][:length], row["text_attention_mask"][:length] = example.text_ids, 1
    row["text_input_ids"][length:] = example.layout.vocabulary.pad_id
    for image in example.images[:1]:
        array = image.array()
        row["img_tokens"][: len(array)], row["img_lengths"][...], row["img_grids"][:] = (
            array,
            len(array),
            image.grid,
        )
    return row


def write_rows(folder: Path, shapes: Shapes, rows: Iterator[dict[str, Array]]) -> None:
    """A row at a time and without a memory map, on which a full disk would be a crash and not an error."""
    with ExitStack() as stack:
        files = {name: stack.enter_context(open(folder / f"{name}.npy", "wb")) for name in shapes}
        for name, (shape, dtype) in shapes.items():
            header = {"descr": dtype.str, "fortran_order": False, "shape": shape}
            np.lib.format.write_array_header_1_0(files[name], header)
        for row in rows:
            for name, array in row.items():
                files[name].write(array.tobytes())


def _readable(example: Example) -> dict[str, Any]:
    ids, layout = example.text_ids[:256].tolist(), example.layout
    shown = {
        "origin": example.origin._asdict(),
        "images": [image.place[:200] for image in example.images],
        "ids": ids,
    }
    if layout.stores.tokenizer.backend in ("python", "function"):
        return shown
    reference = layout.reference
    text = reference.decode(ids, skip_special_tokens=False)
    return shown | {"tokens": [reference.id_to_token(token) for token in ids], "text": text}
