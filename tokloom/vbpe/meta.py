"""The metadata in the manifest of `vbpe/`: how many merges there are, and how much they shorten."""

from msgspec import Struct


class VbpeMeta(Struct, frozen=True, omit_defaults=True):
    merges: int
    inputs: dict[str, str]  # the digests of the stores that it was made from
    method: str | None = None
    curve: list[tuple[int, float]] = []  # the mean tokens of a training image after so many merges
    compression: dict[str, float] = {}  # the share of tokens left in each split
