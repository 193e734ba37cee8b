"""Hashes of what a record says and of what the model gets for it. Workers make them, a range at a time."""

from collections.abc import Iterator
from typing import NamedTuple

import msgspec
import numpy as np
from xxhash import xxh3_64, xxh3_64_intdigest

from tokloom.curation.batch import whole_text
from tokloom.dataset.examples import IGNORE, Dataset, Image, sequences_of
from tokloom.store.arrays import Array
from tokloom.store.tables import numbers
from tokloom.vision.encoder_table import encoder_of

ENDS = (48, 12)  # characters at each end of a text, by which it is recognised after an edit
STRETCH = 2**20  # tokens of a long document that are hashed at a time

# One element for each record. Of the hashes, 0 stands for something that the record lacks.
DIGESTS = np.dtype(
    [
        ("record", np.int64),  # its entry in the record store
        ("file", np.uint64),
        ("index", np.int64),  # in that file
        ("text", np.uint64),
        ("image_files", np.uint64),
        ("ends", np.uint64, 2 * len(ENDS)),
        ("fields", np.uint64),
        ("ids", np.uint64),
        ("labels", np.uint64),
        ("pixels", np.uint64),
        ("cut", np.int64),
    ]
)


class Basis(NamedTuple):
    """What both sides have, and can therefore be compared by."""

    texts: bool
    image_values: bool  # the pixels, features or codes are stored
    sources: frozenset[str]  # their names


def digests_of(dataset: Dataset, records: range, basis: Basis) -> Array:
    """DIGESTS of some records of one shard. It reads their text, their tokens and their images once."""
    stores, digests = dataset.stores, np.zeros(len(records), DIGESTS)
    shard, first = stores.records.locate(records.start)
    origins = stores.records.read(shard, "origins.arrow").slice(first, len(records))
    digests["record"], digests["index"] = records, numbers(origins["index"])
    # A source's name is its path by default, so one that only this side has says nothing about a file.
    paths = zip(origins["source"].to_pylist(), origins["file"].to_pylist(), strict=True)
    digests["file"] = [
        _hash(f"{source if source in basis.sources else ''}\n{file}") for source, file in paths
    ]
    digests["cut"] = stores.tokens.read(shard, "cut.npy")[first : first + len(records)]
    if basis.texts:
        rows = stores.records.read(shard, "records.arrow").slice(first, len(records)).to_pylist()
        digests["text"] = [_hash(row["text"], row["kind"]) for row in rows]
        digests["image_files"] = [_hash("".join(row["images"])) for row in rows]
        digests["fields"] = [_hash(row["fields"] or "") for row in rows]
        digests["ends"] = [list(_ends(whole_text(row["kind"], row["text"], system=False))) for row in rows]
    has_row = dataset.pack_array("fits")[records.start : records.stop]
    by_image: dict[int, bytes] = {}
    for at in np.flatnonzero(has_row).tolist():
        hashes = _token_hashes(dataset, records[at], basis, by_image)
        digests["ids"][at], digests["labels"][at], digests["pixels"][at] = hashes
    return digests


def _hash(text: str, seed: int = 0) -> int:
    return xxh3_64_intdigest(text.encode(), seed) if text else 0


def _ends(text: str) -> Iterator[int]:
    """Case and spacing are left out, since cleaning a text often changes them everywhere."""
    head, tail = ("".join(end.casefold().split()) for end in (text[: 4 * ENDS[0]], text[-4 * ENDS[0] :]))
    for size in ENDS:
        yield from (_hash(head[:size]), _hash(tail[-size:]))


def _token_hashes(dataset: Dataset, record: int, basis: Basis, by_image: dict[int, bytes]) -> list[int]:
    """Of the ids, the labels and the images that `tokloom.load` gives."""
    ids, labels, pixels = hashes = xxh3_64(), xxh3_64(), xxh3_64()
    if not dataset.stores.objective.packs or len(dataset.image_entries.entry(record)):
        for number, sequence in enumerate(sequences_of(dataset.example(record))):
            separator = b"|" if number else b""
            ids.update(separator + sequence.input_ids.tobytes())
            labels.update(separator + sequence.labels.tobytes())
            for image in sequence.images:
                if image.entry not in by_image:
                    by_image[image.entry] = _image_hash(image, basis)
                pixels.update(by_image[image.entry])
    else:
        length = int(dataset.pack_array("lengths")[record])
        for start in range(0, length, STRETCH):
            some_ids, some_labels = dataset.stretch(record, start, min(start + STRETCH, length))
            if start == 0:
                some_labels[0] = IGNORE
            ids.update(some_ids.data)
            labels.update(some_labels.data)
    return [one.intdigest() for one in hashes]


def _image_hash(image: Image, basis: Basis) -> bytes:
    """Not of the whole encoding: a new `image_max_len` leaves an image that is below it as it was."""
    encoding, grid = image.encoding, image.grid.tolist()
    size = encoding.processed.digest if encoding.processed else encoder_of(encoding).pixel_shape(grid)
    digest = xxh3_64(msgspec.json.encode([encoding.encoder, encoding.colours, grid, size]))
    if basis.image_values:
        digest.update(np.ascontiguousarray(image.values).data)
    else:
        digest.update(msgspec.json.encode([encoding.resample, encoding.model, encoding.codebook]))
    return digest.digest()
