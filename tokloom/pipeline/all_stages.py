"""All stages in one process, without Git or DVC."""

import itertools
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import msgspec

from tokloom.export.tensors import ARRAYS
from tokloom.files import storage
from tokloom.pipeline.encode import early_encoding, encode
from tokloom.pipeline.export import export
from tokloom.pipeline.pack import pack
from tokloom.pipeline.report import report
from tokloom.pipeline.run import Run
from tokloom.pipeline.sample import sample
from tokloom.pipeline.tokenise import tokenise
from tokloom.pipeline.vbpe import vbpe
from tokloom.store.manifest import MANIFEST, File, Manifest, seal, to_json
from tokloom.store.publish import (
    INNER_STORES,
    REPORT_FILES,
    ExportMeta,
    publish,
    refuse_edited,
    refuse_foreign,
    staging,
    written_files,
)
from tokloom.store.store import Store

STAGES: tuple[Callable[[Run], str], ...] = (sample, tokenise, encode, vbpe, pack, export, report)
TOP_NAMES = (
    *(MANIFEST, "config.json", *INNER_STORES["run"], "metrics.json", "plots", "report.html"),
    *(f"{name}.npy" for name in ARRAYS),
)


def new_folder() -> Path:
    """Making the folder claims the name, so two runs in one second cannot share it."""
    stem = time.strftime("intermediate/tokens_%Y%m%d-%H%M%S")
    Path(stem).parent.mkdir(exist_ok=True)
    for number in itertools.count(1):
        with suppress(FileExistsError):
            (folder := Path(stem if number == 1 else f"{stem}-{number}")).mkdir()
            break
    return folder


def run_all(run: Run) -> Iterator[str]:
    """Each stage's summary as it ends. An earlier result in the folder stays until the new one is whole."""
    with run.writing():
        # `publish` has the last word. This says at once what can be known before hours of work.
        earlier = written_files(run.out, "run")
        refuse_foreign(run.out, {MANIFEST} - earlier)
        refuse_foreign(run.out, () if earlier else TOP_NAMES)
        refuse_edited(run.out, "run", partial(_is_config, run))
        with staging(run.out) as folder:
            building = replace(run, out=folder)
            yield sample(building, early=early_encoding)
            yield tokenise(building)
            run.runner.renew_workers()
            for stage in STAGES[2:]:
                if summary := stage(building):
                    yield summary
            _write_top(building)
            publish(folder, run.out, "run")


def _config(run: Run) -> bytes:
    settings = msgspec.to_builtins(run.settings)
    del settings["runtime"]  # which must not change a byte
    return to_json(settings)


def _is_config(run: Run, name: str) -> bool:
    """An edited config.json may be what this run was given, and would write again."""
    return name == "config.json" and storage.read_bytes(f"{run.out}/{name}") == _config(run)


def _write_top(run: Run) -> None:
    """The settings and the dense tensors at the top of the folder, where a notebook looks first."""
    storage.write_bytes(f"{run.out}/config.json", _config(run))
    has_tensors = Store(f"{run.out}/export", ExportMeta).meta.tensors
    source = run.store("export/tensors" if has_tensors else "export").manifest
    arrays = {name: file for name, file in source.files.items() if name.endswith(".npy")}
    for name in arrays:
        storage.copy(f"{run.out}/{source.kind}/{name}", f"{run.out}/{name}")
    listed = {"config.json": _listed(f"{run.out}/config.json"), **arrays}
    # A result is whole without its report, whose hashes only show whether the user has edited it.
    paths = {name: f"{run.out}/{name}" for name in REPORT_FILES}
    report = {name: _listed(path) for name, path in paths.items() if storage.exists(path)}
    meta = source.meta | {"report": report}
    storage.write_bytes(
        f"{run.out}/{MANIFEST}", seal(Manifest(source.format_version, "run", meta, listed, []))
    )


def _listed(path: str) -> File:
    return File(storage.sha256(path), storage.size(path) or 0)
