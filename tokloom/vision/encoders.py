"""The encoders, behind one call: the bytes of image files in, each one's values and grid out."""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from tokloom.core.errors import RecordError, UserError
from tokloom.core.settings import EncodeSettings, usual_values
from tokloom.files import storage
from tokloom.files.images import open_image
from tokloom.store.arrays import Array
from tokloom.vision import codebook
from tokloom.vision.checkpoint import Checkpoint
from tokloom.vision.describe import describe
from tokloom.vision.encoding import Encoding, Grid
from tokloom.vision.geometry import grid_of, resized
from tokloom.vision.towers import Tower, load_tower, run_tower


class Encoded(NamedTuple):
    values: Array
    grid: Grid


class Encoder(NamedTuple):
    """An encoding, and where this run finds what it needs. Small enough to send with every task."""

    encoding: Encoding
    checkpoint: Checkpoint | None = None  # only if its weights run
    device: str = "auto"
    batch_size: int = 1
    codebook: str | None = None  # a file's location

    @classmethod
    def of(cls, settings: EncodeSettings, image_max_len: int | None, batch_size: int) -> "Encoder":
        """Reads configuration files, but loads no weights."""
        encoding = describe(settings, image_max_len)
        encoder = cls(encoding).with_codebook(settings.codebook) if settings.codebook else cls(encoding)
        if encoding.model and settings.model:
            encoder = cls(encoding, Checkpoint.of(settings.model).pinned(), settings.device, batch_size)
        if settings.codebook_size not in {
            encoder.encoding.codebook_size,
            *usual_values("encode", "codebook_size"),
        }:
            raise UserError(
                "encode.codebook_size: it has no effect unless a codebook is fitted, by the codes encoder "
                f"without encode.model or encode.codebook; set it back to {EncodeSettings().codebook_size}"
            )
        return encoder

    @property
    def needs_codebook(self) -> bool:
        """Whether one must be fitted, saved and given to `with_codebook` before any image is encoded."""
        return self.encoding.encoder == "codes" and not (self.checkpoint or self.codebook)

    @property
    def dtype(self) -> type[np.generic]:
        """Of the values."""
        floats = np.float16 if self.encoding.dtype == "float16" else np.float32
        return {"features": floats, "codes": np.uint16}.get(self.encoding.encoder, np.uint8)

    def with_codebook(self, path: storage.Location) -> "Encoder":
        size = len(codebook.load(path))
        encoding = replace(self.encoding, codebook=storage.sha256(path), codebook_size=size)
        return Encoder(encoding, codebook=storage.absolute(path))

    def tower(self) -> Tower | None:
        return load_tower(self.checkpoint, self.encoding, self.device) if self.checkpoint else None

    def fit_codebook(self, images: Iterable[bytes], seed: int) -> Array:
        """uint8 (codebook_size, 8, 8, 3), from the files that `codebook.choose` picked."""
        pictures = (item.values for item in map(self._resized, images) if isinstance(item, Encoded))
        return codebook.fit(pictures, self.encoding.codebook_size, seed)

    def encode(self, images: Iterable[bytes]) -> Iterator[Encoded | RecordError]:
        """For each file, in order, its flat values and its grid, or why it has none."""
        tower, items = self.tower(), map(self._resized, images)
        blocks = codebook.load(self.codebook) if self.codebook else None
        while batch := list(itertools.islice(items, 16 if self.codebook else self.batch_size)):
            good = [item for item in batch if isinstance(item, Encoded)]
            values: Iterator[Array | RecordError] = (item.values for item in good)
            if good and tower:
                values = iter(run_tower(tower, self.encoding, good))
            elif good and blocks is not None:
                values = iter(codebook.apply(blocks, np.stack([item.values for item in good])))
            for item in batch:
                if isinstance(item, RecordError):
                    yield item
                else:
                    found = next(values)
                    yield found if isinstance(found, RecordError) else Encoded(found.reshape(-1), item.grid)

    def _resized(self, data: bytes) -> Encoded | RecordError:
        try:
            image = open_image(data)
        except RecordError as error:
            return error
        return Encoded(resized(self.encoding, image), grid_of(self.encoding, *image.size))
