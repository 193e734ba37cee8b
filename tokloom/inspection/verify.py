"""`tokloom verify`: every file's hash, that the stores belong together, and that each export can be read.

A manifest has a digest of its own, so the hashes vouch for every byte that tokloom wrote.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import msgspec

from tokloom.core.errors import A_RESULT, DamagedError, UserError
from tokloom.export.formats.table import EXPORTS
from tokloom.export.job import Faults, FormatMeta
from tokloom.files import storage
from tokloom.runner.progress import STATUS
from tokloom.runner.runner import SMALL_BYTES, Runner
from tokloom.store.manifest import MANIFEST, File
from tokloom.store.publish import ExportMeta
from tokloom.store.record import SPLITS
from tokloom.store.store import Store

PIPELINE = ("sample", "sample/records", "sample/images", "tokenise", "encode", "vbpe", "pack", "export")
# What is left of the OUT of `tokloom tokenise` when its manifest is gone.
REMAINS = (STATUS, "tokenizer/tokenizer.json", *(f"{split}.origins" for split in SPLITS))


@dataclass
class Verified:
    files: int = 0
    bytes: int = 0
    faults: list[str] = field(default_factory=list)  # each starts with a file's path


def verify(folder: str) -> Verified:
    def has(*names: str) -> bool:
        return any(storage.exists(f"{folder}/{name}") for name in names)

    verified, pipeline = Verified(), has(*(f"{name}/{MANIFEST}" for name in PIPELINE))
    if not pipeline and not has(MANIFEST, *REMAINS):
        raise UserError(f"{folder}: not a result; give {A_RESULT}")
    top = [""] if not pipeline or has(MANIFEST, "config.json") else []
    stores = _open_stores(folder, [*top, *(PIPELINE if pipeline else ())], verified)
    if "export" in stores:
        exports = Store(f"{folder}/export", ExportMeta).meta.stores
        stores |= _open_stores(folder, [f"export/{name}" for name in exports], verified)
    files = [
        (f"{store.folder}/{name}", file)
        for store in stores.values()
        for name, file in store.manifest.all_files().items()
    ]
    # A result is whole without its report, but figures that are there must be its own.
    figures = stores[""].manifest.meta.get("report", {}).get("metrics.json") if "" in stores else None
    if figures and has("metrics.json"):
        files.append((f"{folder}/metrics.json", msgspec.convert(figures, File)))
    verified.files, verified.bytes = len(files) + len(stores), sum(file.size for _, file in files)

    with Runner.temporary() as runner:
        for damaged in runner.map(_check_files, _in_batches(files)):
            verified.faults += damaged
        verified.faults = verified.faults or list(_check_inputs(stores))
        for store in () if verified.faults else stores.values():
            if store.manifest.kind == "corpus" or store.manifest.kind.removeprefix("export/") in EXPORTS:
                export = Store(store.folder, FormatMeta)
                verified.faults += EXPORTS[export.meta.format].check(export, runner)
    return verified


def _open_stores(folder: str, names: list[str], verified: Verified) -> dict[str, Store[Any]]:
    """By their folder in the result; the top is ""."""
    stores = {}
    for name in names:
        path = f"{folder}/{name}".rstrip("/")
        try:
            if storage.exists(f"{path}/{MANIFEST}"):
                stores[name] = Store(path)
            else:
                verified.faults.append(f"{path}/{MANIFEST}: missing")
        except DamagedError as error:
            verified.faults.append(str(error).partition("; rebuild")[0])
    return stores


def _in_batches(files: list[tuple[str, File]]) -> Iterator[list[tuple[str, File]]]:
    start = size = 0
    for stop, (_, file) in enumerate(files, 1):
        size += file.size
        if size >= SMALL_BYTES or stop == len(files):
            yield files[start:stop]
            start, size = stop, 0


def _check_files(files: list[tuple[str, File]]) -> list[str]:
    faults = []
    for path, file in files:
        if (size := storage.size(path)) is None:
            faults.append(f"{path}: missing")
        elif size != file.size:
            faults.append(f"{path}: {size:,} bytes where the manifest says {file.size:,}")
        elif not file.matches(path):
            faults.append(f"{path}: its SHA-256 is not the manifest's")
    return faults


def _check_inputs(stores: dict[str, Store[Any]]) -> Faults:
    for name, store in stores.items():
        if name and store.manifest.kind != name:
            yield f"{store.folder}/{MANIFEST}: belongs to a store of kind {store.manifest.kind}"
        for source, digest in store.manifest.meta.get("inputs", {}).items():
            if stores[source].digest != digest:
                yield f"{store.folder}/{MANIFEST}: made from another {source} than {stores[source].folder}"
