"""`tokloom verify`: every file's hash first, and then whether what the files say adds up.

Each round trusts the one before it, so the first that finds a fault is the last. All cores do the reading.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from tokloom.core.errors import DamagedError, UserError
from tokloom.core.wording import A_RESULT
from tokloom.dataset.examples import Dataset
from tokloom.export.formats import FORMATS, tensors
from tokloom.export.meta import CorpusMeta, FormatMeta
from tokloom.files import storage
from tokloom.inspection.verify_stores import check_plan, check_stores
from tokloom.runner.workers import SMALL_BYTES, Workers
from tokloom.shortcuts.status import STATUS
from tokloom.store.checks import Faults, check_count, check_lines
from tokloom.store.manifest import MANIFEST, File
from tokloom.store.publish import ExportMeta
from tokloom.store.record import SPLITS
from tokloom.store.store import Store

PIPELINE = ("sample", "sample/records", "sample/images", "tokenise", "encode", "vbpe", "pack", "export")
# What is left of the OUT of `tokloom tokenise` when its manifest is gone.
REMAINS = (STATUS, "tokenizer/tokenizer.json", *(f"{split}.origins" for split in SPLITS))


@dataclass
class Verdict:
    files: int = 0
    bytes: int = 0
    faults: list[str] = field(default_factory=list)  # each starts with a file's path


def verify(folder: str) -> Verdict:
    def has(*names: str) -> bool:
        return any(storage.exists(f"{folder}/{name}") for name in names)

    verdict, pipeline = Verdict(), has(*(f"{name}/{MANIFEST}" for name in PIPELINE))
    if not pipeline and not has(MANIFEST, *REMAINS):
        raise UserError(f"{folder}: not a result; give {A_RESULT}")
    top = [""] if not pipeline or has(MANIFEST, "config.json") else []
    stores = _open_stores(folder, [*top, *(PIPELINE if pipeline else ())], verdict)
    if "export" in stores:
        exports = Store(f"{folder}/export", ExportMeta).meta.stores
        stores |= _open_stores(folder, [f"export/{name}" for name in exports], verdict)
    files = [
        (f"{store.folder}/{name}", file)
        for store in stores.values()
        for name, file in store.manifest.all_files().items()
    ]
    verdict.files, verdict.bytes = len(files) + len(stores), sum(file.size for _, file in files)

    with Workers.for_reading(folder, verdict.bytes) as workers:
        for damaged in workers.map(_check_files, _in_batches(files)):
            verdict.faults += damaged
        for faults in () if verdict.faults else _rounds(folder, stores, workers):
            verdict.faults += faults
            if verdict.faults:
                break
    return verdict


def _open_stores(folder: str, names: list[str], verdict: Verdict) -> dict[str, Store[Any]]:
    """By their folder in the result; the top is ""."""
    stores = {}
    for name in names:
        path = f"{folder}/{name}".rstrip("/")
        try:
            if storage.exists(f"{path}/{MANIFEST}"):
                stores[name] = Store(path)
            else:
                verdict.faults.append(f"{path}/{MANIFEST}: missing")
        except DamagedError as error:
            verdict.faults.append(str(error).partition("; rebuild")[0])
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
        elif storage.sha256(path) != file.sha256:
            faults.append(f"{path}: its SHA-256 is not the manifest's")
    return faults


def _rounds(folder: str, stores: dict[str, Store[Any]], workers: Workers) -> Iterator[Faults]:
    if "pack" in stores:
        yield _check_inputs(stores)
        dataset = Dataset.open(folder)
        yield check_stores(dataset, workers)
        yield check_plan(dataset, workers)
    if "export/tensors" in stores:
        examples = int(dataset.pack_array("usable").sum())
        yield tensors.check(Store(f"{folder}/export/tensors", tensors.TensorsMeta), examples)
    for store in stores.values():
        if store.manifest.kind == "corpus":
            yield _check_records(Store(store.folder, CorpusMeta))
        if store.manifest.kind == "corpus" or store.manifest.kind.removeprefix("export/") in FORMATS:
            export = Store(store.folder, FormatMeta)
            yield FORMATS[export.meta.format].check(export, workers)


def _check_inputs(stores: dict[str, Store[Any]]) -> Faults:
    for name, store in stores.items():
        if store.manifest.kind != (name or "run"):
            yield f"{store.folder}/{MANIFEST}: belongs to a store of kind {store.manifest.kind}"
        for source, digest in store.manifest.meta.get("inputs", {}).items():
            if stores[source].digest != digest:
                yield f"{store.folder}/{MANIFEST}: made from another {source} than {stores[source].folder}"


def _check_records(store: Store[CorpusMeta]) -> Faults:
    path, records = f"{store.folder}/{MANIFEST}", store.meta.records
    accounted = records["kept"] + records["rejected"] + records.get("duplicates", 0)
    yield from check_count(path, "records accounted for", accounted, records["read"])
    if records["rejected"]:
        yield from check_lines(store, "rejected.jsonl", records["rejected"])
