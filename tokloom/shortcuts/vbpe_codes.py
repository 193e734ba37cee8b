"""`tokloom vbpe images` and `dataset`: the pipeline's own stages, run in a temporary folder."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from tokloom.core.config import build_settings
from tokloom.core.errors import UserError
from tokloom.core.settings import Settings
from tokloom.core.terminal import log, plural
from tokloom.export.tensors import write_rows
from tokloom.files import storage
from tokloom.pipeline.encode import encode
from tokloom.pipeline.run import Run
from tokloom.pipeline.sample import sample
from tokloom.pipeline.vbpe import vbpe
from tokloom.shortcuts.vbpe_files import earlier_codes, earlier_json
from tokloom.store.publish import publish
from tokloom.vbpe.model import VisualBPE
from tokloom.vision.checkpoint import Checkpoint
from tokloom.vision.encoding import CODEBOOK

REJECTED = "sample/rejected.jsonl"
NO_TRAINING = {"vbpe": {"num_merges": 0}}  # merges are applied only if a file names them


def encode_images(images: Path, output: Path, keys: Mapping[str, Any]) -> Iterator[str]:
    """Lines for the user. Writes uint16 (N, rows, cols), the N files' names and any codebook that it fits."""
    if not images.is_dir():
        raise UserError(f"{images}: not a folder; give the folder that holds the images")
    if output.suffix != ".npy" or output.is_dir():
        raise UserError(f"{output}: name a file that ends in .npy, such as codes.npy")
    source = {"source": {"path": ".", "name": str(images), "format": "images"}}
    with _temporary_run(output.parent, images, source, keys) as run:
        (built := run.out.with_name("built")).mkdir()
        yield _sample(run, built, rejected := output.with_name(f"{output.stem}_rejected.jsonl"))
        yield encode(run)
        names, entries = zip(*_encoded_files(run), strict=True)
        encoded = run.store("encode")
        shape = (len(names), *encoded.column("grid")[entries[0], 1:].tolist())
        rows = ({output.stem: encoded.entry(entry, "values")} for entry in entries)
        write_rows(built, {output.stem: (shape, np.dtype(np.uint16))}, rows)
        listing, codebook = (
            output.with_name(f"{output.stem}_{ending}") for ending in ("files.txt", CODEBOOK)
        )
        (built / listing.name).write_bytes("".join(f"{name}\n" for name in names).encode())
        if fitted := not (run.settings.encode.model or run.settings.encode.codebook):
            storage.copy(f"{encoded.folder}/{CODEBOOK}", built / codebook.name)

        earlier = earlier_codes(output, with_codebook=fitted) + earlier_json(output.parent, [rejected.name])
        publish(built, output.parent, output.name, earlier)
        yield f"wrote {shape} to {output}, and the files in that order to {listing}"
        if fitted:
            yield f"wrote the codebook to {codebook}"


def _encoded_files(run: Run) -> list[tuple[str, int]]:
    """Each file that has codes, with its entry in the image store. Copies of an image share one."""
    records, images, reasons = (
        run.store("sample/records"),
        run.store("sample/images"),
        run.store("encode").reasons(),
    )
    tables = (images.read(shard, "images.arrow") for shard in range(len(images.shards)))
    entries = {
        name: at for at, name in enumerate(name for table in tables for name in table["hash"].to_pylist())
    }
    found = []
    for shard in range(len(records.shards)):
        names = records.read(shard, "origins.arrow")["file"].to_pylist()
        for name, (image,) in zip(
            names, records.read(shard, "records.arrow")["images"].to_pylist(), strict=True
        ):
            if entries[image] in reasons:
                log.warning(f"left out {name}: {reasons[entries[image]]}")
            else:
                found.append((name, entries[image]))
    if not found:
        raise UserError(f"none of the {plural(len(records), 'image')} could be encoded; see the warnings")
    return found


def tokenise_dataset(records: Path, images: Path, folder: Path, keys: Mapping[str, Any]) -> Iterator[str]:
    """Lines for the user. Writes the being_vl export of a LLaVA file into `folder`."""
    # These bring the tokenizers, which `encode_images` can do without.
    from tokloom.pipeline.export import export
    from tokloom.pipeline.pack import pack
    from tokloom.pipeline.tokenise import tokenise

    if not records.is_file():
        raise UserError(f"--json_path: there is no file {records}; give a JSON file of LLaVA records")
    if not images.is_dir():
        raise UserError(f"--image_path: {images} is not a folder; give the folder that holds the images")
    source = {"source": {"path": records.name, "images": "image_path"}, "pack": {"strategy": "pad"}}
    with _temporary_run(folder, None, source, keys) as run:
        _check_models(run.settings)
        # A source lies in one data folder with its images, and these two may lie anywhere.
        (run.data / records.name).symlink_to(records.resolve())
        (run.data / "image_path").symlink_to(images.resolve())
        (built := run.out.with_name("built")).mkdir()
        stem = run.settings.export.name
        yield _sample(run, built, folder / f"{stem}_rejected.jsonl")
        for stage in (tokenise, encode, vbpe):
            yield stage(run)
        pack(run)
        export(run)
        written, vocabulary = run.store("export/being_vl"), run.store("pack").meta["vocabulary"]
        yield "ids: codes from {vocab_pad}, merges from {vocab_end}, {size:,} in all".format_map(vocabulary)
        yield "records: " + ", ".join(
            f"{count:,} {what.replace('_', ' ')}" for what, count in written.meta["records"].items()
        )
        for name in written.manifest.files:
            storage.move(Path(written.folder, name), built / name)
        names = [f"{stem}_{ending}.jsonl" for ending in ("base", "vbpe", "rejected")]
        publish(built, folder, names[0], earlier_json(folder, names))
        yield from (f"wrote {folder / name}" for name in written.manifest.files)


def _check_models(settings: Settings) -> None:
    """Mistakes that the stages would come to only after they had read every image."""
    if settings.vbpe.merges:
        VisualBPE.load(storage.absolute(settings.vbpe.merges))
    if (name := settings.encode.model) and "chameleon" not in str(
        Checkpoint.of(name).read("config.json").get("model_type")
    ):
        raise UserError(
            f"--model_path: {name} holds no Chameleon VQ-GAN; name the codebook of `tokloom vbpe images` "
            "with --codebook"
        )


def _sample(run: Run, built: Path, rejected: Path) -> str:
    """The stage, with its list of bad records put among the files that will be published."""
    summary = sample(run, hold_out=False)
    if run.store("sample").meta["records"]["rejected"]:
        storage.copy(run.out / REJECTED, built / rejected.name)
    return summary.replace(REJECTED, str(rejected))


@contextmanager
def _temporary_run(beside: Path, data: Path | None, *layers: Mapping[str, Any]) -> Iterator[Run]:
    """A run of the vbpe preset on the outputs' file system. Without `data`, its data folder is empty."""
    settings = build_settings("vbpe", [{"data": str(data or beside)}, NO_TRAINING, *layers])
    beside.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".tokloom-", dir=beside) as name:
        folder = Path(name).absolute()
        (folder / "data").mkdir()
        with Run.open(settings, folder / "run", data or folder / "data") as run:
            yield run
