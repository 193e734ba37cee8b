"""`tokloom vbpe images|train|dataset`: the stages' work on loose files. Each yields lines for the user.

The outputs have no manifest, so those of an earlier command, which may be replaced, are known by content.
"""

import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from tokloom.core.errors import UserError, first_line, plural
from tokloom.core.settings import Settings
from tokloom.core.terminal import log
from tokloom.dataset.layout import PackMeta
from tokloom.export.job import FormatMeta
from tokloom.files import storage
from tokloom.media.image import codebook
from tokloom.media.image.checkpoint import Checkpoint
from tokloom.media.image.encoding import CODEBOOK
from tokloom.media.image.shards import image_tables
from tokloom.pipeline.encode import encode
from tokloom.pipeline.run import Run
from tokloom.pipeline.sample import sample
from tokloom.pipeline.settings import build_settings
from tokloom.pipeline.vbpe import vbpe
from tokloom.sources.listing import is_loose_output
from tokloom.sources.splits import SplitNames
from tokloom.store.arrays import Array
from tokloom.store.manifest import to_json
from tokloom.store.publish import publish_loose
from tokloom.store.record import TRAIN
from tokloom.store.store import Store
from tokloom.vbpe.model import VisualBPE, check_grid, is_being_file
from tokloom.vbpe.shards import merge_grids, training_sample

LISTS = ("rejected", "duplicates")  # of the records that `sample` left out
BEING_VOCAB_PAD = 128261
WHOLE_EXAMPLES = {"pack": {"strategy": "pad", "max_len": 2**31 - 1}}  # Being-VL's files have no rows
NO_TRAINING = {"vbpe": {"num_merges": 0}}  # merges are applied only if a file names them


def encode_images(images: Path, output: Path, keys: Mapping[str, Any]) -> Iterator[str]:
    """Writes uint16 (N, rows, cols), the N files' names and any codebook that it fits."""
    if not images.is_dir():
        raise UserError(f"{images}: not a folder; give the folder that holds the images")
    if output.suffix != ".npy" or output.is_dir():
        raise UserError(f"{output}: name a file that ends in .npy, such as codes.npy")
    source = {"source": {"path": ".", "name": str(images), "format": "images"}}
    with _temporary_run(output.parent, images, source, keys) as (run, built):
        yield _sample(run, built, output.with_suffix(""), hold_out=False)
        rejected = output.with_name(f"{output.stem}_rejected.jsonl")
        yield encode(run)
        listing, fitted = (output.with_name(f"{output.stem}_{ending}") for ending in ("files.txt", CODEBOOK))
        encoded, entries = run.store("encode"), _list_files(run, built / listing.name)
        shape = (len(entries), *encoded.column("grid")[entries[0], 1:].tolist())
        codes = np.lib.format.open_memmap(built / output.name, "w+", np.uint16, shape)
        for grid, entry in zip(codes, entries, strict=True):
            grid.flat = encoded.entry(entry, "values")
        codes.flush()
        if fits := not (run.settings.encode.model or run.settings.encode.codebook):
            storage.copy(f"{encoded.folder}/{CODEBOOK}", built / fitted.name)

        earlier = _earlier_json([rejected])
        with suppress(OSError, ValueError, EOFError):
            grids, listed = np.lib.format.open_memmap(output, "r"), listing.read_bytes().count(b"\n")
            if grids.ndim == 3 and grids.dtype == np.uint16 and listed == len(grids):
                earlier += [output.name, listing.name]
                if fits:
                    codebook.load(fitted)
                    earlier.append(fitted.name)
        publish_loose(built, output.parent, output.name, earlier)
        yield f"wrote {shape} to {output}, and the files in that order to {listing}"
        if fits:
            yield f"wrote the codebook to {fitted}"


def _list_files(run: Run, listing: Path) -> Array:
    """Write the name of each file that has codes, and return their image entries. Copies share an entry."""
    records, images = run.store("sample/records"), run.store("sample/images")
    hashes = np.concatenate([np.array(table["hash"].to_pylist(), "S64") for table in image_tables(images)])
    order, reasons, kept = np.argsort(hashes), run.store("encode").failures(), []
    with open(listing, "wb") as file:
        for shard in range(len(records.shards)):
            wanted = np.array(records.read(shard, "records.arrow")["images"].to_pylist(), "S64").ravel()
            entries = order[np.searchsorted(hashes, wanted, sorter=order)]
            for name, entry in zip(records.read(shard, "origins.arrow")["file"], entries, strict=True):
                if entry in reasons:
                    log.warning(f"left out {name}: {reasons[entry]}")
                else:
                    file.write(f"{name}\n".encode())
            kept.append(entries[~np.isin(entries, list(reasons))])
    if len(reasons) == len(images):
        raise UserError(f"none of the {plural(len(records), 'image')} could be encoded; see the warnings")
    return np.concatenate(kept)


def train_merges(data: Path, output: Path, settings: Settings, checks: bool, stats: bool) -> Iterator[str]:
    """Writes the merges learned from a .npy file of grids and, with `stats`, what each merge saves."""
    method, size, pack = settings.vbpe.method, settings.encode.codebook_size, settings.pack
    untrained = VisualBPE(method, size, (), pack.vocab_pad, pack.vocab_end)
    if is_being_file(output) and method != "being":
        raise UserError(f"{output}: a .pkl file holds only merges of the being method; save as .json")
    if output.is_dir() or (output.exists() and data.exists() and output.samefile(data)):
        raise UserError(f"--output_path: {output} is a folder or the data itself; name a .json or .pkl file")
    stored, pad = _read_grids(data), pack.vocab_pad or BEING_VOCAB_PAD
    # Being-VL's guide saves bare codes, but its trainer expects ids.
    first = pad if stored.dtype.kind in "iu" and int(np.median(stored[0])) >= max(pad, size) else 0
    used = np.zeros(size, bool)
    for at, grid in enumerate(stored):
        used[check_grid(grid, size, f"{data}: grid {at}", first) - first] = True
    if checks:
        low, high = np.flatnonzero(used)[[0, -1]] + first
        yield f"shape {stored.shape} and dtype {stored.dtype}: valid"
        yield f"values {low} to {high}: all within {first} to {first + size - 1}"
        yield f"codes in use: {used.sum():,} of {size:,}"

    order = np.random.default_rng(settings.seed).permutation(len(stored))
    grids = stored[training_sample(order, stored[0].size)] - first
    learned = VisualBPE.train(grids, settings.vbpe.num_merges, method=method, init_size=size)
    model = replace(untrained, merges=learned.merges)
    left = model.tokens_left(np.bincount(merge_grids(model, grids).values, minlength=model.vocab_size))

    steps = output.with_name(f"{output.stem}_stats.json")
    earlier = _earlier_json([steps]) if stats else []
    with suppress(UserError):
        if not (output.is_file() and output.stat().st_size == 0):  # as `mktemp` leaves it
            VisualBPE.load(output)
        earlier.append(output.name)
    with _temporary_folder(output.parent) as built:
        model.save(built / output.name)
        if stats:
            figures = {"grids": len(grids), "codes": grids.size, "merges": _steps(model, left.tolist())}
            (built / steps.name).write_bytes(to_json(figures))
        publish_loose(built, output.parent, output.name, earlier)
    mean = f"{left[-1] / len(grids):,.1f} of {grids[0].size:,}"
    yield f"tokens left on {plural(len(grids), 'grid')}: {mean} ({left[-1] / left[0]:.1%})"
    yield f"wrote {plural(len(model.merges), f'{model.method} merge')} to {output}"
    if stats:
        yield f"wrote each merge's statistics to {steps}"


def _read_grids(path: Path) -> Array:
    """(N, rows, cols), memory-mapped."""
    fix = "give integer codes of shape (N, rows, cols), as `tokloom vbpe images` writes them"
    try:
        grids = np.asarray(np.lib.format.open_memmap(path, "r"))
    except Exception as error:  # a damaged header raises any of several unrelated kinds
        reason = error.strerror if isinstance(error, OSError) else first_line(error)
        raise UserError(f"{path}: cannot be read as a .npy file ({reason}); {fix}") from error
    if grids.ndim != 3 or not grids.size:
        raise UserError(f"{path}: its shape is {grids.shape}; {fix}")
    return grids


def _steps(model: VisualBPE, left: list[int]) -> list[dict[str, object]]:
    ids = model.ids(np.arange(model.init_size, model.vocab_size)).tolist()
    return [
        {"id": ids[at], "merge": merge, "places": left[at] - left[at + 1], "tokens_left": left[at + 1]}
        for at, merge in enumerate(model.merges)
    ]


def tokenise_dataset(records: Path, images: Path, folder: Path, *keys: Mapping[str, Any]) -> Iterator[str]:
    """Writes the being_vl export of a LLaVA file into `folder`."""
    # These bring the tokenizers, which the other two commands can do without.
    from tokloom.pipeline.export import export
    from tokloom.pipeline.pack import pack
    from tokloom.pipeline.tokenise import tokenise

    if not records.is_file():
        raise UserError(f"--json_path: there is no file {records}; give a JSON file of LLaVA records")
    if not images.is_dir():
        raise UserError(f"--image_path: {images} is not a folder; give the folder that holds the images")
    source = {
        "source": {"path": records.name, "images": "image_path", "formatted": False},
        "sample": {"val_share": 0},
    }
    with _temporary_run(folder, None, source, *keys, WHOLE_EXAMPLES) as (run, built):
        _check_models(run.settings)
        # A source lies in one data folder with its images, and these two may lie anywhere.
        Path(run.data, records.name).symlink_to(records.resolve())
        Path(run.data, "image_path").symlink_to(images.resolve())
        stem = run.settings.export.name
        # A file that is one split as a whole, such as test.json, has nothing to be held out from.
        hold_out = SplitNames(run.data).split_of(records.name) <= TRAIN
        yield _sample(run, built, folder / stem, hold_out)
        for stage in (tokenise, encode, vbpe):
            yield stage(run)
        pack(run, rows=False)
        export(run)
        written = Store(f"{run.out}/export/being_vl", FormatMeta)
        ids = Store(f"{run.out}/pack", PackMeta).meta.vocabulary
        yield f"ids: codes from {ids.vocab_pad}, merges from {ids.vocab_end}, {ids.size:,} in all"
        counts = (f"{count:,} {what.replace('_', ' ')}" for what, count in written.meta.records.items())
        yield f"records: {', '.join(counts)}"
        for name in written.manifest.files:
            storage.move(Path(written.folder, name), built / name)
        forms = [f"{split}{form}" for split in ("", "val_", "test_") for form in ("base", "vbpe")]
        paths = [folder / f"{stem}_{ending}.jsonl" for ending in (*forms, *LISTS)]
        publish_loose(built, folder, paths[0].name, _earlier_json(paths))
        yield from (f"wrote {folder / name}" for name in written.manifest.files)


def _check_models(settings: Settings) -> None:
    """Mistakes that the stages would come to only after they had read every image."""
    if settings.vbpe.merges:
        VisualBPE.load(storage.absolute(settings.vbpe.merges))
    name = settings.encode.model
    if name and "chameleon" not in str(Checkpoint.of(name).read("config.json").get("model_type")):
        raise UserError(
            f"--model_path: {name} holds no Chameleon VQ-GAN; name the codebook of `tokloom vbpe images` "
            "with --codebook"
        )


def _sample(run: Run, built: Path, stem: Path, hold_out: bool) -> str:
    """The stage, with its lists among the files that will be published: STEM_rejected.jsonl and so on."""
    summary = sample(run, hold_out=hold_out)
    for name in LISTS:
        if (listed := Path(run.out, f"sample/{name}.jsonl")).stat().st_size:
            storage.copy(listed, built / f"{stem.name}_{name}.jsonl")
        summary = summary.replace(f"sample/{name}.jsonl", f"{stem}_{name}.jsonl")
    return summary.replace(", listed in sample/skipped.jsonl", "")


def _earlier_json(paths: Iterable[Path]) -> list[str]:
    """The names of those of these lists of records or statistics that are there, and tokloom's."""
    return [path.name for path in paths if is_loose_output(path)]


@contextmanager
def _temporary_folder(beside: Path) -> Iterator[Path]:
    """On the outputs' file system, so that they can be moved into place."""
    beside.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".tokloom-", dir=beside) as name:
        yield Path(name).absolute()


@contextmanager
def _temporary_run(beside: Path, data: Path | None, *layers: Mapping[str, Any]) -> Iterator[tuple[Run, Path]]:
    """A run of the vbpe preset, and a folder for what is published. Without `data`, the data is empty."""
    settings = build_settings("vbpe", [{"data": str(data or beside)}, NO_TRAINING, *layers])
    with _temporary_folder(beside) as folder:
        (folder / "data").mkdir()
        (folder / "built").mkdir()
        with Run.open(settings, folder / "run", data or folder / "data") as run:
            yield run, folder / "built"
