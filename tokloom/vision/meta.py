"""The metadata in the manifest of `encode/`: how its images were encoded, and from what."""

from msgspec import Struct

from tokloom.vision.encoding import Encoding


class EncodeMeta(Struct, frozen=True, omit_defaults=True):
    encoding: Encoding | None  # None without images
    inputs: dict[str, str]  # the digests of the stores that it was made from
    versions: dict[str, str]
    frozen_parameters: int | None = None  # of a neural encoder
    commit: str | None = None  # of the hub model that also gives the tokenizer
