"""Batches on their way from a loader's workers, in the form that is quickest to send.

Each tensor needs shared memory and a connection of its own, which cost more than copying a row's ids. Pixels
take longer to send than to turn into floats, so the receiver reads them from its own mapping of the store.
"""

import mmap
from collections.abc import Sequence
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
import torch

from tokloom.dataset.batches import Batch, Collator, with_images
from tokloom.dataset.media import Image
from tokloom.dataset.rows import Pieces, Row
from tokloom.dataset.stores import Stores
from tokloom.dataset.unsupervised import with_finite_loss
from tokloom.files import storage
from tokloom.media.image.encoders import StoredImage
from tokloom.media.image.encoding import Encoding
from tokloom.store.arrays import Array

ROW_INTEGERS = {"input_ids", "labels", "position_ids", "attention_mask", "mm_token_type_ids"}
BOUNDARIES = {"cu_seq_lens_q", "cu_seq_lens_k"}  # which stay int32

_stores = WeakValueDictionary[int, Stores]()  # of this process's loaders, by their `id`


class Parcel(NamedTuple):
    """What is the batch once it is unpickled."""

    batch: dict[str, Any]  # with narrow arrays for the tensors of ROW_INTEGERS and BOUNDARIES
    is_filler: bool
    encoding: Encoding | None
    stores: int
    plans: list[list[list[int]]]  # of each row's pieces
    images: list[list[tuple[int | torch.Tensor, Array]]]  # each one's entry or values, and its grid

    def __reduce__(self) -> tuple[Any, ...]:
        return _opened, (tuple(self),)


class Sender:
    """The workers' `collate_fn`. It is made in the process that gets the batches."""

    def __init__(self, collator: Collator, stores: Stores) -> None:
        self._collator, self._stores = collator, id(stores)
        _stores[self._stores] = stores

    def __call__(self, rows: Sequence[Row]) -> Parcel:
        batch = self._collator.without_images(rows)
        for name in batch.keys() & ROW_INTEGERS:
            if batch[name].dtype == torch.int64:
                batch[name] = _narrowed(batch[name].numpy())
        batch.update({name: batch[name].numpy() for name in batch.keys() & BOUNDARIES})
        images = [[(_to_send(one), one.grid) for one in row] for row in self._collator.images_to_add(rows)]
        plans = [
            row.plan if isinstance(row, Pieces) else [list(one[:3]) for one in row] for row in batch.pieces
        ]
        return Parcel(dict(batch), batch.is_filler, self._collator.encoding, self._stores, plans, images)


def _narrowed(array: Array) -> Array:
    if array.view(np.uint64).max(initial=0) < 2**16:  # so none is negative
        return array.astype(np.uint16)
    return array.astype(np.int32) if array.max() < 2**31 else array


def _to_send(image: Image) -> int | torch.Tensor:
    values = image.values
    if image.encoding.lazy or storage.is_url(image.stores.encoded.folder):
        return torch.tensor(values)
    values[:: mmap.PAGESIZE // values.itemsize].copy()  # so that this worker waits for the disk
    return image.entry


def _opened(contents: tuple[Any, ...]) -> Batch:
    parcel = Parcel(*contents)
    stores = _stores[parcel.stores]

    def values(sent: int | torch.Tensor) -> Array:
        return stores.encoded.entry(sent, "values") if isinstance(sent, int) else sent.numpy()

    batch = Batch(parcel.batch)
    for name, value in parcel.batch.items():
        if isinstance(value, np.ndarray):
            batch[name] = torch.from_numpy(value.astype(np.int32 if name in BOUNDARIES else np.int64))
    batch["labels"], batch.is_filler = with_finite_loss(batch["labels"]), parcel.is_filler
    batch.pieces = [Pieces(plan, stores) for plan in parcel.plans]
    images: list[list[StoredImage]] = [[(values(sent), grid) for sent, grid in row] for row in parcel.images]
    return with_images(batch, parcel.encoding, images)
