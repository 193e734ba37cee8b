"""Saves data that is in memory as the files which the pipeline reads, in a folder named by their bytes."""

import io
import os
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import date, time, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Any
from uuid import UUID

import pyarrow as pa
from PIL import Image
from xxhash import xxh3_128_hexdigest

from tokloom.core.errors import UserError
from tokloom.files import storage
from tokloom.media.modalities import CLIP_KINDS, kind_of_file
from tokloom.sources.formats.json import as_line
from tokloom.sources.splits import is_split_name, split_of_value
from tokloom.store.record import SPLITS

ROWS = "rows"  # the stem of the file for data without splits
IMAGES = "pictures"  # the link to a folder of them
GROUP_BYTES = 8 * 2**20  # in a row group
KINDS = (
    "a path, a name on the hub, a Dataset, a DatasetDict, a data frame, a list of rows or a list of sources"
)


@contextmanager
def named_by_content(inputs: Path) -> Iterator[list[Path]]:
    """Gives a list with a new folder. Afterwards the list has the folder in `inputs` that holds the same."""
    inputs.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=inputs) as scratch:
        (folder := Path(scratch, "new")).mkdir()
        yield (made := [folder])
        paths = (Path(above, name) for above, inner, names in os.walk(folder) for name in (*inner, *names))
        digests = {
            str(path.relative_to(folder)): os.readlink(path)
            if path.is_symlink()
            else path.is_file() and storage.sha256(path)
            for path in paths
        }
        made[0] = inputs / xxh3_128_hexdigest(ascii(sorted(digests.items())).encode())
        with suppress(OSError):  # an earlier call's stays, with the times that the work cache knows
            folder.rename(made[0])


def save(data: Any, inputs: Path, images: str | None) -> tuple[Path, list[str]]:
    """The folder, and the files of rows in it. `images` is a folder in which their paths start."""
    with named_by_content(inputs) as folder:
        if images and not os.path.isdir(images):
            raise UserError(f"source.images: {images} is not a folder")
        if images:
            (folder[0] / IMAGES).symlink_to(os.path.abspath(images))
        if not isinstance(data, Mapping):
            files = [_save(data, folder[0], ROWS)]
        else:
            files = [_save(part, folder[0], _stem(str(name))) for name, part in data.items()]
    return folder[0], files


def _stem(name: str) -> str:
    """A path that leaves no doubt of the split."""
    if (split := split_of_value(name)) < 0 or "/" in name:
        fix = "call it train, validation or test; or, for one row or source, put the dict in a list"
        raise UserError(f"data: a dict holds splits, and {name[:40]} is none; {fix}")
    return (
        name
        if is_split_name(name)
        else f"{SPLITS[split]}/{SPLITS[split]}_{xxh3_128_hexdigest(name.encode())[:6]}"
    )


def _save(data: Any, folder: Path, stem: str) -> str:
    (folder / stem).parent.mkdir(exist_ok=True)
    datasets = sys.modules.get("datasets")
    if datasets and isinstance(data, datasets.Dataset) and data.format["type"] != "custom":
        _save_table(data, folder / f"{stem}.parquet")
        return f"{stem}.parquet"
    with open(folder / f"{stem}.jsonl", "wb") as file:
        for number, row in enumerate(_rows(data)):
            try:
                file.write(as_line(_plain(row, (folder / stem).parent)))
            except (TypeError, RecursionError) as error:
                raise UserError(
                    f"data: row {number} holds {error}; convert it, or take its column out"
                ) from None
    return f"{stem}.jsonl"


def _save_table(dataset: Any, path: Path) -> None:
    """With its images inside, and the features that say what its columns mean."""
    from datasets.table import embed_table_storage
    from pyarrow import parquet

    schema, table = dataset.features.arrow_schema, dataset.with_format("arrow")
    sample = embed_table_storage(table[:16].cast(schema))
    size = max(GROUP_BYTES * len(sample) // max(sample.nbytes, 1), 1)
    with parquet.ParquetWriter(path, schema) as writer:
        for batch in table.iter(size):
            writer.write_table(embed_table_storage(batch.cast(schema)))
    for name in _strings(table, schema):
        _link(name, path.parent)


def _strings(table: Any, schema: pa.Schema) -> Iterator[str]:
    """The values that name image files, in the columns whose first rows do."""
    first = table[:100].to_pydict()
    for name in (name for name in schema.names if any(map(_names_a_file, _texts(first[name])))):
        for batch in table.select_columns([name]).iter(10_000):
            yield from filter(_names_a_file, _texts(batch[name].to_pylist()))


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list) or (isinstance(value, dict) and "bytes" not in value):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)


def _rows(data: Any) -> Iterable[Any]:
    if hasattr(data, "iter_rows"):  # polars
        return data.iter_rows(named=True)  # type: ignore[no-any-return]
    if hasattr(data, "itertuples"):  # pandas
        return (dict(zip(data.columns, row, strict=True)) for row in data.itertuples(index=False, name=None))
    if isinstance(data, pa.Table):
        return (row for batch in data.to_batches(1024) for row in batch.to_pylist())
    if isinstance(data, str | bytes) or not (isinstance(data, Iterable) or hasattr(data, "__getitem__")):
        raise UserError(f"data: cannot read a {type(data).__name__}; give {KINDS}")
    return data  # type: ignore[no-any-return]


def _plain(value: Any, folder: Path) -> Any:
    """What JSON can hold. An image becomes a file in the folder, or a link to its own."""
    if isinstance(value, str | os.PathLike):
        return _link(text, folder) if _names_a_file(text := str(os.fspath(value))) else text
    if value is None or type(value) in (int, float, bool):
        return value
    if isinstance(value, Mapping):
        if isinstance(value.get("bytes"), bytes) and kind_of_file(value.get("path")) in CLIP_KINDS:
            return _saved(value["bytes"], os.path.splitext(value["path"])[1][1:], folder)
        if isinstance(value.get("bytes"), bytes):
            return _plain(value["bytes"], folder)
        return {str(key): _plain(item, folder) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, folder) for item in value]
    if isinstance(value, Image.Image | bytes):
        return _image_file(value, folder)
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    if isinstance(value, date | time | timedelta | Decimal | UUID):
        return str(value)
    if hasattr(value, "tolist"):  # numpy and torch
        return _plain(value.tolist(), folder)
    raise TypeError(f"a value of the type {type(value).__name__}")


def _names_a_file(text: str) -> bool:
    return bool(kind_of_file(text)) and len(text) < 4096 and os.path.isfile(text)


def _link(path: str, folder: Path) -> str:
    """A path from the working directory stays as it is."""
    name = os.path.normpath(path)
    name = os.path.abspath(path).lstrip("/") if name.startswith(("/", "../")) else name
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    with suppress(FileExistsError):
        (folder / name).symlink_to(os.path.abspath(path))
    return name


def _image_file(image: Image.Image | bytes, folder: Path) -> str:
    if isinstance(image, bytes):
        try:
            content, suffix = image, str(Image.open(io.BytesIO(image)).format).lower()
        except OSError:
            raise TypeError("bytes that are no image") from None
    else:
        lossless = (
            image if image.mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16") else image.convert("RGB")
        )
        lossless.save(written := io.BytesIO(), "PNG", exif=image.getexif(), compress_level=1)
        content, suffix = written.getvalue(), "png"
    return _saved(content, suffix, folder)


def _saved(content: bytes, suffix: str, folder: Path) -> str:
    name = f"images/{xxh3_128_hexdigest(content)}.{suffix}"
    storage.write_bytes(folder / name, content)
    return name
