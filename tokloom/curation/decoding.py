"""The workers' check of image files. It has its own module so that other code changes decode nothing."""

import hashlib

import pyarrow as pa

from tokloom.core.errors import RecordError
from tokloom.files.images import check_image
from tokloom.files.places import read_place, stamp
from tokloom.runner.boundaries import SHARD_IMAGES, shard_weight, spans
from tokloom.runner.tasks import Output
from tokloom.store.tables import table

# A bad image has only its path and an error. `key` draws the split, and is the hash's first 64 bits.
CHECKS = pa.schema(
    dict.fromkeys(["place", "error", "hash"], pa.large_string())
    | {"width": pa.int32(), "height": pa.int32(), "key": pa.uint64()}
)


def stamp_batches(data: str, chunk: tuple[int, list[str]]) -> list[tuple[int, int, str]]:
    """Cut the paths from some position on into batches: each one's position, length and cache key."""
    start, paths = chunk
    batches = []
    for span in spans(paths, shard_weight(SHARD_IMAGES, start)):
        # Like DVC, this trusts a file whose size and times are unchanged; `encode` checks the bytes again.
        stamps = [(path, stamp(data, path)) for path in paths[span]]
        batches.append((start + span.start, len(stamps), hashlib.sha256(repr(stamps).encode()).hexdigest()))
    return batches


def check_images(data: str, paths: list[str]) -> Output:
    rows: list[tuple[object, ...]] = []
    for path in paths:
        content = None
        try:
            content = read_place(data, path)
            digest = hashlib.sha256(content).hexdigest()
            rows.append((path, None, digest, *check_image(content), int(digest[:16], 16)))
        except RecordError as error:
            # An error from reading names the path already.
            where = "" if content is None else f"{', in' if ': ' in str(error) else ':'} {path[:200]}"
            rows.append((path, f"{error}{where}", "", None, None, 0))
    columns = dict(zip(CHECKS.names, zip(*rows, strict=True), strict=True))
    return Output(len(rows), {"checks.arrow": table(CHECKS, columns)})
