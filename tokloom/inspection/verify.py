"""`tokloom verify`: every file's hash first, and then whether what the files say adds up."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from tokloom.core.errors import DamagedError, UserError
from tokloom.dataset.examples import Dataset
from tokloom.files import storage
from tokloom.inspection.exported import PIPELINE, is_pipeline
from tokloom.inspection.verify_exports import check_export, check_tensors
from tokloom.inspection.verify_stores import check_plan, check_stores
from tokloom.shortcuts.status import STATUS
from tokloom.store.manifest import MANIFEST, File
from tokloom.store.record import SPLITS
from tokloom.store.store import Store

# What is left of the OUT of `tokloom tokenise` when its manifest is gone.
REMAINS = (STATUS, "tokenizer/tokenizer.json", *(f"{split}.origins" for split in SPLITS))


@dataclass
class Verdict:
    stores: dict[str, Store] = field(default_factory=dict)  # by their folder in the result; the top is ""
    files: int = 0
    bytes: int = 0
    faults: list[str] = field(default_factory=list)  # each starts with a file's path


def verify(folder: str) -> Verdict:
    """Each round trusts the one before it, so the first that finds a fault is the last."""
    verdict, pipeline = Verdict(), is_pipeline(folder)
    if not pipeline and not any(storage.exists(f"{folder}/{name}") for name in (MANIFEST, *REMAINS)):
        raise UserError(
            f"{folder}: not a result; give intermediate/, a run's folder or the OUT of `tokloom tokenise`"
        )
    has_top = not pipeline or any(storage.exists(f"{folder}/{name}") for name in (MANIFEST, "config.json"))
    for name in [*([""] if has_top else []), *(PIPELINE if pipeline else ())]:
        _check_files(folder, name, verdict)
    if "export" in verdict.stores:
        meta = verdict.stores["export"].meta
        for name in [*meta["formats"], *(["tensors"] if meta["tensors"] else [])]:
            _check_files(folder, f"export/{name}", verdict)

    stores = verdict.stores
    rounds = [_check_inputs(stores), check_stores(stores), _check_joined(folder, stores)] if pipeline else []
    for faults in [*rounds, *(check_export(store) for store in stores.values() if "format" in store.meta)]:
        if not verdict.faults:
            verdict.faults += faults
    return verdict


def _check_files(folder: str, name: str, verdict: Verdict) -> None:
    place = f"{folder}/{name}".rstrip("/")
    if not storage.exists(f"{place}/{MANIFEST}"):
        verdict.faults.append(f"{place}/{MANIFEST}: missing")
        return
    try:
        store = verdict.stores[name] = Store(place)
    except DamagedError as error:
        verdict.faults.append(str(error).partition("; rebuild")[0])
        return
    listed = store.manifest.all_files()
    for own, file in listed.items():
        if fault := _file_fault(f"{place}/{own}", file):
            verdict.faults.append(f"{place}/{own}: {fault}")
    verdict.files += len(listed) + 1
    verdict.bytes += sum(file.size for file in listed.values())


def _file_fault(path: str, file: File) -> str | None:
    try:
        with storage.open_file(path) as opened:
            size = opened.seek(0, 2)
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
        return "missing"
    if size != file.size:
        return f"{size:,} bytes where the manifest says {file.size:,}"
    return None if storage.sha256(path) == file.sha256 else "its SHA-256 is not the manifest's"


def _check_inputs(stores: dict[str, Store]) -> Iterator[str]:
    for name, store in stores.items():
        if store.manifest.kind != (name or "run"):
            yield f"{store.folder}/{MANIFEST}: belongs to a store of kind {store.manifest.kind}"
        for source, digest in store.meta.get("inputs", {}).items():
            if stores[source].digest != digest:
                yield f"{store.folder}/{MANIFEST}: made from another {source} than {stores[source].folder}"


def _check_joined(folder: str, stores: dict[str, Store]) -> Iterator[str]:
    dataset = Dataset(Path(folder), unpacked=True)
    yield from check_plan(dataset, stores["sample"], stores["pack"])
    if "export/tensors" in stores:
        yield from check_tensors(stores["export/tensors"], len(dataset), dataset.vocabulary.size)
