"""Dense arrays for a notebook: row i of each is the same record, in source order or in that of `pack.mix`."""

import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tokloom.core.errors import UserError
from tokloom.core.settings import SHAPING, Settings
from tokloom.core.terminal import plural
from tokloom.dataset.examples import Dataset, Example, Image
from tokloom.dataset.mixing import mixed_records
from tokloom.dataset.stores import Stores
from tokloom.store.arrays import Array
from tokloom.store.manifest import to_json
from tokloom.store.record import SPLITS, TRAIN
from tokloom.store.store import StoreWriter
from tokloom.vision.reading import positions_shape

SHOWN = 5  # records whose lengths are printed, and whose tokens the manifest spells out

Shapes = Mapping[str, tuple[tuple[int, ...], np.dtype[Any]]]


class Tensors(NamedTuple):
    """The arrays that a data set makes. They can be described without being written."""

    dataset: Dataset
    records: Array  # int64 (B,): each row's
    shapes: Shapes

    @classmethod
    def of(cls, dataset: Dataset, settings: Settings) -> "Tensors":
        records = mixed_records(dataset, dataset.records)
        return cls(dataset, records, _shapes(dataset, records, settings))

    def summary(self) -> list[str]:
        dataset, first = self.dataset, self.records[:SHOWN].tolist()
        stores, images = dataset.stores, dataset.image_entries
        shown = {
            name: own for name, own in self.shapes.items() if stores.encoding or not name.startswith("img")
        }
        lines = [f"{name} {shape} {dtype}" for name, (shape, dtype) in shown.items()]
        lengths = f"text {[len(stores.tokens.entry(record, 'ids')) for record in first]}"
        if stores.encoding:
            entries = (images.entry(record).tolist() for record in first)
            positions = [_image_shape(stores, own[0])[0] if own else 0 for own in entries]
            lengths += f", image {positions}"
        lines.append(f"real lengths of the first {plural(len(first), 'sample')}, without padding: {lengths}")
        if several := self._with_more_images():
            lines.append(f"{several:,} records have several images; img_tokens holds their first")
        if held_out := int(np.count_nonzero(dataset.splits[self.records] != TRAIN)):
            lines.append(f"{held_out:,} rows are held out; `splits` is 0 for train, 1 for val and 2 for test")
        if parameters := stores.encoded.meta.get("frozen_parameters"):
            return [*lines, f"the encoders are frozen: none of {parameters:,} parameters takes a gradient"]
        parts = f" and the {stores.encoding.encoder} encoder have" if stores.encoding else " has"
        return [*lines, f"the encoders are frozen: the tokenizer{parts} no trainable parameters"]

    def write(self, settings: Settings, writer: StoreWriter) -> None:
        dataset, records, shapes = self
        size = sum(math.prod(shape) * dtype.itemsize for shape, dtype in shapes.values()) / 2**30
        if size > settings.export.max_dense_gb:
            raise UserError(
                f"save_tensors: the dense arrays would take {size:,.2f} GB, above export.max_dense_gb "
                f"({settings.export.max_dense_gb:g}); set save_tensors: false and use tokloom.load, "
                "lower sample_size, or raise that limit"
            )
        write_rows(writer.folder, shapes, (_row(dataset.example(at), shapes) for at in records.tolist()))
        for name in shapes:
            writer.adopt_file(f"{name}.npy")
        writer.write_file("config.json", to_json({name: getattr(settings, name) for name in SHAPING}))
        stores = dataset.stores
        writer.meta = {
            "rows": len(records),
            "tokenizer": {"name": stores.tokens.meta["name"], "sha256": stores.tokenizer.sha256},
            "vocabulary": dataset.vocabulary,
            "encoding": stores.encoding,
            "frozen_parameters": stores.encoded.meta.get("frozen_parameters"),
            "records_with_more_images": self._with_more_images(),
            "first_records": [_readable(dataset.example(at)) for at in records[:SHOWN].tolist()],
            "inputs": {"pack": dataset.pack.digest},
        }

    def _with_more_images(self) -> int:
        return int(np.count_nonzero(self.dataset.image_entries.lengths[self.records] > 1))


def _shapes(dataset: Dataset, records: Array, settings: Settings) -> Shapes:
    stores, count, whole = dataset.stores, len(records), np.dtype(np.int64)
    shards = range(len(stores.tokens.shards))
    text = settings.text_max_len or max(int(stores.tokens.ragged(at, "ids").lengths.max()) for at in shards)
    positions, width = 0, 0
    pictured = records[dataset.image_entries.lengths[records] > 0]
    if len(pictured):
        entries = dataset.image_entries.values[dataset.image_entries.offsets[pictured]]
        longest, width = _image_shape(stores, int(entries[stores.encoded.column("tokens")[entries].argmax()]))
        positions = max(settings.image_max_len or 0, longest)
    codes = len(pictured) and dataset.vocabulary.codes
    return {
        "text_input_ids": ((count, text), whole),
        "text_attention_mask": ((count, text), whole),
        "img_tokens": ((count, positions, width), np.dtype(np.uint16 if codes else np.float32)),
        "img_lengths": ((count,), whole),
        "img_grids": ((count, 3), whole),
        "splits": ((count,), np.dtype(np.uint8)),
    }


def _image_shape(stores: Stores, entry: int) -> tuple[int, int]:
    image = Image(entry, 0, 0, stores)
    length, width = positions_shape(image.encoding, image.grid)
    return length, len(image.values) // length if image.encoding.encoder == "features" else width


def _row(example: Example, shapes: Shapes) -> dict[str, Array]:
    row = {name: np.zeros(shape[1:], dtype) for name, (shape, dtype) in shapes.items()}
    length, row["splits"][...] = len(example.text_ids), SPLITS.index(example.split)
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
