"""What the layouts of `Dataset.to_datasets` share."""

from collections.abc import Callable, Iterator
from typing import Any

from tokloom.dataset.examples import Examples
from tokloom.dataset.media import Image
from tokloom.files.images import as_plain_rgb

Columns = dict[str, Any]  # a row's values, or each column's feature
Generated = tuple[Columns, Callable[[], Iterator[Columns]]]  # the features, and what gives the rows

USE_LOADER = "use tokloom.loader"


def image_files(dataset: Examples, entries: list[int]) -> list[Columns]:
    """These entries of the image store, as `datasets` takes images."""
    files = {entry: as_plain_rgb(Image(entry, 0, 0, dataset.stores).source_bytes()) for entry in set(entries)}
    return [{"bytes": files[entry], "path": None} for entry in entries]


def token_ends(dataset: Examples, text: str) -> list[int]:
    """Where each of a text's tokens ends in it."""
    return [stop for _, stop in dataset.layout.reference.encode(text, add_special_tokens=False).offsets]
