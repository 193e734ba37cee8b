"""Tells tokloom's own results and work caches from the data that they may lie among."""

import posixpath
import re
from collections.abc import Collection
from pathlib import Path

from tokloom.runner.cache import is_entry
from tokloom.store.manifest import MANIFEST
from tokloom.store.publish import STATE, stored_kind, written_files

# How the JSON files of `tokloom vbpe` start. Other tools space or order their keys differently.
_STARTS = {
    "_rejected.jsonl": rb'\{"source":".*","index":\d+,"line":\w+,"reason":"',
    "_duplicates.jsonl": rb'\{"source":".*","index":\d+,"line":\w+,"reason":".*","repeats":',
    "_base.jsonl": rb'\{.*"token_0":\[[\d,]*\],"token_1":\[[\d,]*\],"token_image":\[',
    "_vbpe.jsonl": rb'\{.*"token_0":\[[\d,]*\],"token_1":\[[\d,]*\],"token_image_new":\[',
    "_stats.json": rb'\{\n  "grids": \d+,\n  "codes": \d+,\n  "merges": \[',
}


def written_by_tokloom(
    data: str, names: Collection[str], everything: Collection[str] | None = None
) -> set[str]:
    """Those of these paths in the data folder that some run of tokloom wrote.

    It costs a few failed `open` calls for each folder. In object storage `everything` lists all paths, so
    that only the folders with a manifest or a journal are asked about.
    """
    parents = set(map(posixpath.dirname, names))
    entries = {folder for folder in parents if is_entry(f"{data}/{folder}")}
    folders = {above for folder in parents - entries for above in _with_parents(folder)}
    if everything is not None:
        marks = (name for name in everything if posixpath.basename(name) == MANIFEST or STATE in name)
        folders &= {above for name in marks for above in _with_parents(posixpath.dirname(name))}
    written: set[str] = set()
    for folder in folders:
        path = posixpath.join(data, folder).rstrip("/")
        # DVC's intermediate/ has no manifest at its top, and neither has a result that a crash interrupted.
        for kind in {"run", "corpus", stored_kind(path) or "run"}:
            written.update(posixpath.join(folder, name) for name in written_files(path, kind))
    written.update(
        name for name in names if name.endswith(tuple(_STARTS)) and is_loose_output(Path(data, name))
    )
    return {name for name in names if name in written or posixpath.dirname(name) in entries}


def is_loose_output(path: Path) -> bool:
    """Whether a local file with one of their names holds records or figures of `tokloom vbpe`."""
    if not path.is_file():
        return False
    pattern = next(pattern for ending, pattern in _STARTS.items() if path.name.endswith(ending))
    with open(path, "rb") as file:
        start = b"".join(file.readline(2**26) for _ in range(4))
    # With no record to write, a file of records is empty.
    return re.match(pattern, start) is not None if start else path.stem.endswith(("_base", "_vbpe"))


def _with_parents(folder: str) -> list[str]:
    parts = folder.split("/") if folder else []
    return ["/".join(parts[:depth]) for depth in range(len(parts) + 1)]
