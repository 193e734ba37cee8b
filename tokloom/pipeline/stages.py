"""All stages in one process, without Git or DVC."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import msgspec

from tokloom.core import files
from tokloom.core.errors import UserError
from tokloom.core.store import MANIFEST, Manifest, describe, seal, to_json
from tokloom.pipeline.encode import encode
from tokloom.pipeline.export import export
from tokloom.pipeline.pack import pack
from tokloom.pipeline.report import report
from tokloom.pipeline.run import Run
from tokloom.pipeline.sample import sample
from tokloom.pipeline.status import STATE
from tokloom.pipeline.tokenise import tokenise
from tokloom.pipeline.vbpe import vbpe

STAGES: tuple[Callable[[Run], str], ...] = (sample, tokenise, encode, vbpe, pack, export, report)
BUILDING, REPLACED = f"{STATE}/building", f"{STATE}/replaced"
TENSORS = ("text_input_ids", "text_attention_mask", "img_tokens", "img_lengths", "img_grids")
OWN_NAMES = (
    *("pack", MANIFEST, "config.json", "sample", "tokenise", "encode", "vbpe", "export"),
    *("metrics.json", "plots", "report.html", *(f"{name}.npy" for name in TENSORS)),
)


def run_all(run: Run) -> Iterator[str]:
    """Each stage's summary as it ends. An earlier result in the folder stays until the new one is whole."""
    building = replace(run, out=run.out / BUILDING)
    with files.sole_writer(run.out):
        _refuse_foreign(run.out)
        files.remove(building.out)
        building.out.mkdir(parents=True)
        try:
            for stage in STAGES:
                yield stage(building)
            _write_top(building)
            _swap(building.out, run.out)
        finally:
            files.remove(building.out)
            with suppress(OSError):
                building.out.parent.rmdir()


def _refuse_foreign(out: Path) -> None:
    """Only a finished result, or one that a crash left half replaced, may be replaced."""
    if not (out / REPLACED).exists() and not (out / "pack" / MANIFEST).exists():
        for name in OWN_NAMES:
            if files.exists(out / name):
                raise UserError(f"{out / name}: tokloom did not write this; move it, or choose another --out")


def _swap(new: Path, out: Path) -> None:
    """By renames, so a store is whole or absent. Readers start from `pack`: it goes first and comes last."""
    (old := out / REPLACED).mkdir(exist_ok=True)
    for name in OWN_NAMES:
        if files.exists(out / name):
            files.remove(old / name)
            (out / name).rename(old / name)
    for name in reversed(OWN_NAMES):
        if (new / name).exists():
            (new / name).rename(out / name)
    files.remove(old)


def _write_top(run: Run) -> None:
    """The settings and the dense tensors at the top of the folder, where a notebook looks first."""
    settings = msgspec.to_builtins(run.settings)
    del settings["runtime"]  # which must not change a byte
    (run.out / "config.json").write_bytes(to_json(settings))
    source = run.store("export/tensors" if run.settings.save_tensors else "export")
    arrays = {name: file for name, file in source.manifest.files.items() if name.endswith(".npy")}
    for name in arrays:
        files.link(f"{source.folder}/{name}", run.out / name)
    listed = {"config.json": describe(run.out / "config.json"), **arrays}
    manifest = Manifest(source.manifest.format_version, "run", source.meta, listed, [])
    (run.out / MANIFEST).write_bytes(seal(manifest))
