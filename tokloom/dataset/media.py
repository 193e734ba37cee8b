"""An example's images, videos and audio clips. Nothing is read until it is asked for."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import ClassVar, Self

import msgspec
import numpy as np

from tokloom.core.errors import RecordError, UserError, plural
from tokloom.dataset.stores import Stores
from tokloom.files.archives import read_place
from tokloom.media import previews
from tokloom.media.clip_encoding import BLOCK, PLANS, ClipEncoding, Plan
from tokloom.media.clip_shards import values_of, waveform_of
from tokloom.media.clip_tensors import StoredClip
from tokloom.media.clips import Probed, clip_hash
from tokloom.media.image.encoders import encoder_of
from tokloom.media.image.encoding import CODEBOOK, Encoding
from tokloom.store.arrays import Array

MOVED = "give the folder that it was made from as data=, or run the pipeline again"


@dataclass(frozen=True)
class Medium:
    entry: int  # in the media store
    start: int  # its tokens, markers included, are `input_ids[start:stop]`
    stop: int
    stores: Stores = field(repr=False, compare=False)
    kind: ClassVar[str]

    @staticmethod
    def of(entry: int, start: int, stop: int, stores: Stores) -> "Medium":
        return _BY_KIND[stores.modality(entry)](entry, start, stop, stores)

    def moved(self, shift: int) -> Self:
        return replace(self, start=self.start + shift, stop=self.stop + shift)

    @property
    def hash(self) -> str:
        """The SHA-256 of its file. That of a stretch of a file covers its range too."""
        return str(self.stores.media_field(self.entry, "hash")).rpartition(":")[2]

    @property
    def place(self) -> str:
        """Where it lies in the data folder."""
        return str(self.stores.media_field(self.entry, "place"))

    @property
    def grid(self) -> Array:
        """int64 (3,). For an image's patches it is Qwen's `image_grid_thw`, and for a video (T, H, W)."""
        shard, at = self.stores.encoded.locate(self.entry)
        return np.array(self.stores.encoded.read(shard, "grid.npy")[at], np.int64)

    @property
    def note(self) -> str:
        """What the model gets of it, in a few words."""
        return ""

    def picture(self) -> Array | None:
        raise NotImplementedError


class Image(Medium):
    kind = "image"

    @property
    def encoding(self) -> Encoding:
        assert self.stores.encoding
        return self.stores.encoding

    @property
    def values(self) -> Array:
        """Flat, as stored: uint8 pixels, float features, uint16 codes, or its file for a processor."""
        if not self.encoding.lazy:
            return self.stores.encoded.entry(self.entry, "values")
        return encoder_of(self.encoding).encode(self.source_bytes()).reshape(-1)

    def source_bytes(self) -> bytes:
        """Its file, from the data folder."""
        try:
            content = read_place(self.stores.data, self.place)
        except RecordError as error:
            raise UserError(f"{self.stores.data}: {error}; {MOVED}") from error
        if hashlib.sha256(content).hexdigest() != self.hash:
            raise UserError(f"{self.stores.data}/{self.place}: not the image that was sampled; {MOVED}")
        return content

    def array(self) -> Array:
        """(positions, D): float32 patches, pixels or features, or uint16 codes with D = 1."""
        return encoder_of(self.encoding).positions(self.values, self.grid)

    def picture(self) -> Array | None:
        """uint8 (H, W, 3): the image as the model gets it; None for a network's features or codes."""
        blocks = self.stores.encoded.array(CODEBOOK) if self.encoding.codebook else None
        return encoder_of(self.encoding).picture(self.values, self.grid, blocks)


class TimedMedium(Medium):
    """What a video and an audio clip share."""

    @property
    def encoding(self) -> ClipEncoding:
        assert self.stores.clips
        return self.stores.clips

    @cached_property
    def probed(self) -> Probed:
        return msgspec.json.decode(self.stores.media_field(self.entry, "clip"), type=Probed)

    @cached_property
    def plan(self) -> Plan:
        shard, at = self.stores.encoded.locate(self.entry)
        return msgspec.json.decode(self.stores.encoded.read(shard, PLANS)["plan"][at].as_py(), type=Plan)

    @property
    def runs(self) -> Array:
        """int32 (n, 3): each id of its block, how often it is repeated, and its token type."""
        return self.stores.encoded.entry(self.entry, BLOCK)

    @contextmanager
    def source(self) -> Iterator[str]:
        """The data folder, once its files there are known to be those that were sampled."""
        data = self.stores.data
        try:
            if not clip_hash(data, self.probed.clip).endswith(self.hash):
                raise UserError(f"{data}/{self.place}: not the {self.kind} that was sampled; {MOVED}")
            yield data
        except RecordError as error:
            raise UserError(f"{data}: {error}; {MOVED}") from error

    @property
    def values(self) -> Array:
        """Flat, as stored. If they are not, the clip is decoded from the data folder."""
        if len(stored := self.stores.encoded.entry(self.entry, "values")):
            return stored
        with self.source() as data:
            return values_of(data, self.probed, self.plan, self.encoding)

    @property
    def stored(self) -> StoredClip:
        return StoredClip(self.plan, self.values)

    @property
    def rate(self) -> int:
        """Of the waveform, in Hz."""
        return self.encoding.audio.rate

    def waveform(self) -> Array | None:
        """float32 (n,), mono: the audio, or a video's sound if the model gets that."""
        if not self.encoding.codec:
            return self.stored.waveform if self.plan.samples else None
        with self.source() as data:
            return waveform_of(data, self.probed, self.encoding)


class Video(TimedMedium):
    kind = "video"

    @property
    def seconds(self) -> float:
        return float(self.plan.metadata["duration"])

    @property
    def times(self) -> Array:
        """float64 (T,): the second of the clip at which each frame is shown."""
        return np.asarray(np.array(self.plan.places) / float(self.plan.metadata["fps"]))

    def frames(self) -> Array:
        """uint8 (T, H, W, 3), as the model gets them before they are scaled."""
        return self.stored.frames.transpose(0, 2, 3, 1)

    @property
    def note(self) -> str:
        count, _, height, width = self.plan.shape
        sound = ", with sound" if self.plan.samples else ""
        return f"{plural(count, 'frame')} of {width}×{height} from {self.seconds:.1f} s{sound}"

    def picture(self) -> Array:
        """uint8 (H, W, 3): a strip of its frames."""
        return previews.strip(self.frames())


class Audio(TimedMedium):
    kind = "audio"

    @property
    def seconds(self) -> float:
        return self.plan.samples / self.rate

    def codes(self) -> Array:
        """int64 (codebooks, frames), as the codec gives and takes them."""
        if not (codec := self.encoding.codec):
            raise UserError("codes: only encode.encoder: codes gives them; use waveform()")
        return np.asarray(self.values.reshape(-1, codec.codebooks).T % codec.codebook_size, np.int64)

    @property
    def note(self) -> str:
        start = self.probed.clip.start
        return f"{self.seconds:.2f} s{f' from {start:g} s' if start else ''} at {self.rate:,} Hz"

    def picture(self) -> Array | None:
        """uint8 (H, W, 3): its waveform; None for codes."""
        return None if self.encoding.codec else previews.wave(self.stored.waveform)


_BY_KIND: dict[str, type[Medium]] = {one.kind: one for one in (Image, Video, Audio)}


class HasMedia:
    media: list[Medium]

    @property
    def images(self) -> list[Image]:
        return [medium for medium in self.media if isinstance(medium, Image)]

    @property
    def videos(self) -> list[Video]:
        return [medium for medium in self.media if isinstance(medium, Video)]

    @property
    def audios(self) -> list[Audio]:
        return [medium for medium in self.media if isinstance(medium, Audio)]

    @property
    def clips(self) -> list[TimedMedium]:
        return [medium for medium in self.media if isinstance(medium, TimedMedium)]
