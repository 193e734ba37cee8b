"""Turns the `data` of `tokloom.run` into a data folder and its sources."""

import itertools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokloom.calls.rows import IMAGES, ROWS, named_by_content, save
from tokloom.core.errors import UserError
from tokloom.core.settings import Settings, SourceSettings
from tokloom.files import storage
from tokloom.files.hub_datasets import as_hub, is_hub
from tokloom.media.modalities import kind_of_file
from tokloom.pipeline.settings import merged
from tokloom.sources.listing import split_location

SOURCE_KEYS = frozenset(SourceSettings.__struct_fields__)
_INNER = "path inside"
Entry = dict[str, Any]  # the keys of a source


def entries_of(data: Any) -> list[Entry]:
    """Each source, with its data under `path`."""
    items = data if isinstance(data, list | tuple) and data and _is_source(data[0]) else [data]
    return [dict(item) if isinstance(item, Mapping) and "path" in item else {"path": item} for item in items]


def _is_source(item: Any) -> bool:
    """Rather than a row, which may have a path too: an image's, or that of a file of code beside its text."""
    if not isinstance(item, Mapping):
        return not (isinstance(item, list) and item and isinstance(item[0], Mapping) and "role" in item[0])
    if "path" not in item:
        return type(item).__name__.endswith("DatasetDict")
    path = item["path"]
    return (
        not kind_of_file(str(path)) and item.keys() <= SOURCE_KEYS if _is_location(path) else path is not None
    )


def _is_location(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def with_shared_keys(entries: list[Entry], parameters: dict[str, Any]) -> list[Entry]:
    """Takes a source's keys out of the parameters.

    As on the command line, `source` may choose in a folder.
    """
    source = parameters.pop("source", None) or {}
    own = SOURCE_KEYS - set(Settings.__struct_fields__)
    shared = {key: parameters.pop(key) for key in list(parameters) if key in own}
    listed = source if isinstance(source, list) else [source]
    choices = [merged(shared, one if isinstance(one, dict) else {"path": one}) for one in listed]
    result = []
    for entry, choice in itertools.product(entries, choices):
        data, inner = entry["path"], choice.get("path")
        if inner and not _is_location(data):
            raise UserError(
                f"source: {inner} is no file of data that is in memory; give a list of sources as the data"
            )
        result.append(
            merged(choice, entry | {"path": None}) | {"path": data, **({_INNER: inner} if inner else {})}
        )
    return result


def gather(entries: list[Entry], benchmarks: list[list[str]], inputs: Path) -> str:
    """The data folder. Each entry, and each list of benchmarks, gets its paths in that.

    What lies in several folders is linked into one, in `inputs`.
    """
    homes: dict[int, str] = {}
    for at, entry in enumerate(entries):
        given, inner = entry["path"], entry.pop(_INNER, None)
        if _is_location(given) and is_hub(name := as_hub(os.fspath(given))):
            entry["path"] = f"{name}/{inner}" if inner else name
        elif _is_location(given):
            homes[at], path = _located(os.fspath(given))
            entry["path"] = path if not inner else inner if path == "auto" else f"{path}/{inner}"
        else:
            images = entry["images"] if isinstance(entry.get("images"), str) else None
            folder, files = save(given, inputs, images)
            homes[at], entry["path"] = str(folder), files[0] if len(files) == 1 else _covering(files)
            entry |= {"images": IMAGES} if images else {}
            entry.setdefault("name", ROWS if len(entries) == 1 else f"{ROWS}{at + 1}")
    folders = list(dict.fromkeys(homes.values())) or ["."]
    named = [(names, at) for names in benchmarks for at in range(len(names))]
    if len(folders) == 1 and all(
        _is_in(folders[0], names[at]) or not os.path.exists(names[at]) for names, at in named
    ):
        return folders[0]
    if urls := list(filter(storage.is_url, folders)):
        raise UserError(f"{urls[0]}: sources in object storage must share a folder; copy them there, or here")
    with named_by_content(inputs) as linked:
        for number, home in enumerate(folders, 1):
            (linked[0] / str(number)).symlink_to(os.path.abspath(home))
        for at, home in homes.items():
            path, number = entries[at]["path"], folders.index(home) + 1
            entries[at].setdefault(
                "name", os.path.basename(os.path.abspath(home)) if path == "auto" else path
            )
            entries[at]["path"] = f"{number}" if path == "auto" else f"{number}/{path}"
        for count, (names, at) in enumerate(named, len(folders) + 1):
            number = next((n for n, home in enumerate(folders, 1) if _is_in(home, names[at])), count)
            if number == count:
                above, names[at] = os.path.split(os.path.abspath(names[at]))
                (linked[0] / str(number)).symlink_to(above)
            names[at] = f"{number}/{names[at]}"
    return str(linked[0])


def _is_in(folder: str, name: str) -> bool:
    return not name.startswith(("/", "../")) and storage.exists(f"{folder}/{name}")


def _located(name: str) -> tuple[str, str]:
    if storage.exists(whole := os.path.expanduser(name)):
        return storage.data_and_source(whole)
    if "*" not in name:
        raise UserError(f'{name[:200]}: no such file or folder; a text goes in a row, as {{"text": ...}}')
    return split_location(os.path.expanduser(name))


def _covering(files: list[str]) -> str:
    """A glob for a split's files, without the images beside them."""
    suffixes = {os.path.splitext(file)[1] for file in files}
    if len(suffixes) != 1:
        raise UserError("data: give at least one split, and all of them as a Dataset or none")
    return f"**/*{suffixes.pop()}"
