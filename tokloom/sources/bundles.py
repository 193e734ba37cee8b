"""What the readers of preference, prompt and contrastive rows give: a bundle of sequences, and its images."""

from typing import Any, NamedTuple

import msgspec
from xxhash import xxh3_64_hexdigest

from tokloom.core.errors import RecordError
from tokloom.store.record import Bundle, Kind


class Bundled(NamedTuple):
    kind: Kind
    bundle: Bundle
    images: list[Any]  # as the row gives them, member by member
    identity: str  # a hash of its prompt or anchor, by which it is sampled if it has no image
    fields: dict[str, Any] | None = None  # for `example.fields`, besides the `keep` columns


class OtherData(RecordError):
    """A row that lacks the objective's fields. The message names the setting that would supply them."""


def identity_of(value: Any) -> str:
    return xxh3_64_hexdigest(msgspec.json.encode(value))
