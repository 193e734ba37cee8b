"""The file of `loader.save_seen`: a line of JSON for each record, with a hash of its content and its origin.

The content finds a record wherever it has moved. The origin tells a seen record from an unseen copy.
"""

from collections.abc import Iterator, Sequence
from typing import Annotated

import msgspec
import numpy as np
import pyarrow as pa
from xxhash import xxh3_64_intdigest

from tokloom.core.errors import UserError
from tokloom.curation.batch import text_hashes
from tokloom.files import storage
from tokloom.store.arrays import Array
from tokloom.store.record import Origin

SEEN_KEY = "seen"


class Line(msgspec.Struct):
    seen: Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{32}$")] | None  # the OUT of `tokenise` has no text
    source: str
    file: str
    index: int
    line: int | None


def images_key(hashes: Sequence[str]) -> int:
    return xxh3_64_intdigest("".join(hashes).encode()) if hashes else 0


def origin_key(origin: Origin | Line) -> int:
    return xxh3_64_intdigest(f"{origin.source}\n{origin.file}\n{origin.index}".encode())


def content_key(text: int, images: int) -> str:
    return f"{text:016x}{images:016x}"


def content_keys(records: pa.Table) -> list[str]:
    """Of rows of the record store."""
    images = map(images_key, records["images"].to_pylist())
    return list(map(content_key, text_hashes(records)[:, 0].tolist(), images))


def seen_line(origin: Origin, key: str | None) -> bytes:
    return msgspec.json.encode(Line(key, *origin)) + b"\n"


def is_seen_file(path: str) -> bool:
    """Whatever its name is. One that was saved before the first step is empty."""
    if storage.size(path) is None:
        return False
    with storage.open_file(path) as file:
        start = file.readline(2**16)
    try:
        return not start or bool(msgspec.json.decode(start, type=Line))
    except ValueError:
        return False


def read_seen(path: str, name: str) -> Iterator[Line]:
    decode = msgspec.json.Decoder(Line).decode
    with storage.open_file(path) as file:
        for number, line in enumerate(file, 1):
            try:
                yield from [decode(line)] if line.strip() else ()
            except ValueError as error:
                fix = "put other records to leave out in a file of their own"
                raise UserError(f"filter.exclude: {name}:{number}: not a line of save_seen; {fix}") from error


def keys_of(lines: Iterator[Line]) -> Array:
    """uint64 (N, 3): the hashes of each one's text, media and origin."""
    keys = ((int(one.seen[:16], 16), int(one.seen[16:], 16), origin_key(one)) for one in lines if one.seen)
    return np.fromiter(keys, np.dtype((np.uint64, 3)))
