"""The vbpe stage: learns visual merges on the training split's codes, and applies them to every image."""

import hashlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from tokloom.core.errors import UserError, plural
from tokloom.core.settings import VbpeSettings, usual_values
from tokloom.files import storage
from tokloom.media.image.encoding import EncodeMeta
from tokloom.media.image.shards import training_order
from tokloom.pipeline.run import Run
from tokloom.runner.cache import Task
from tokloom.store.arrays import Array
from tokloom.store.manifest import Shard
from tokloom.store.record import SPLITS
from tokloom.store.store import Store
from tokloom.store.tables import numbers
from tokloom.vbpe.model import VisualBPE
from tokloom.vbpe.shards import COUNTS, MERGES, VbpeMeta, apply_merges, learn_merges, training_sample

CURVE_POINTS = 64
FEW_IMAGES = 1000  # are merged in less time than a worker takes to load numba
NUMBA_BYTES = 200 * 2**20


def vbpe(run: Run) -> str:
    """Write the merges, and each image's tokens in the shards of `encode`. Returns a summary."""
    settings, encoded = run.settings.vbpe, Store(f"{run.out}/encode", EncodeMeta)
    encoding, inputs = encoded.meta.encoding, {"encode": encoded.digest}
    with run.writer("vbpe") as writer:
        if not encoding or not (settings.num_merges or settings.merges):
            writer.meta = VbpeMeta(0, inputs)
            return ""
        images, size = run.store("sample/images"), encoding.codebook_size
        model = saved_merges(settings, size) if settings.merges else _trained(run, encoded, images, size)
        writer.write_file(MERGES, merges := model.to_json())

        histograms = np.zeros((len(SPLITS), model.vocab_size), np.int64)
        merged = np.zeros(len(SPLITS), np.int64)
        tasks, here = _tasks(encoded, images, merges), len(encoded) < FEW_IMAGES
        for result in run.runner.map(
            run.runner.cached(apply_merges, "vbpe"), tasks, memory=NUMBA_BYTES, here=here
        ):
            splits, tokens, counts = result.read(COUNTS)
            histograms[splits, tokens] += counts
            merged += result.shard.summary["images"]
            stored = {name: file for name, file in result.shard.files.items() if name != COUNTS}
            writer.add_shard(Shard(result.shard.entries, stored), result.folder)
        writer.meta = meta = _meta(model, inputs, histograms, merged)

    shares = ", ".join(f"{share:.1%} in {split}" for split, share in meta.compression.items())
    short = not settings.merges and len(model.merges) < settings.num_merges
    stop = f" (the pairs ran out before vbpe.num_merges: {settings.num_merges})" if short else ""
    made = plural(len(model.merges), f"{model.method} merge")
    return f"vbpe: {made}{stop}; tokens left: {shares or 'none'}; {run.runner.take_tally()}"


def saved_merges(settings: VbpeSettings, codebook_size: int) -> VisualBPE:
    """The merges in `vbpe.merges`, if the other settings agree with them."""
    path = settings.merges or ""
    model = VisualBPE.load(storage.absolute(path))
    if settings.method not in (VbpeSettings().method, model.method):
        raise UserError(f"vbpe.method: {path} holds {model.method} merges; set it to {model.method}")
    usual = usual_values("vbpe", "num_merges")
    if settings.num_merges < len(model.merges) and settings.num_merges not in usual:
        raise UserError(f"vbpe.num_merges: all {len(model.merges):,} merges in {path} are used; set it to 0")
    if model.merges and model.init_size != codebook_size:
        raise UserError(
            f"vbpe.merges: {path} was trained on {plural(model.init_size, 'code')}, but the encoder has "
            f"{codebook_size:,}; name the codebook or model that it was trained with"
        )
    return VisualBPE(model.method, codebook_size, model.merges)


def _trained(run: Run, encoded: Store[Any], images: Store[Any], codebook_size: int) -> VisualBPE:
    order = training_order(images, run.settings.seed)
    order = order[encoded.column("tokens")[order] > 0]
    if not len(order):
        raise UserError(
            "vbpe: the training split has no image to learn merges from; lower sample.val_share and "
            "sample.test_share, or name saved merges in vbpe.merges"
        )
    # All grids of codes have one shape.
    shard, index = encoded.locate(order[0])
    _, rows, columns = encoded.read(shard, "grid.npy")[index].tolist()
    entries = training_sample(order, rows * columns)
    grids = np.empty((len(entries), rows, columns), np.uint16)
    for grid, entry in zip(grids, entries, strict=True):
        grid[:] = encoded.entry(entry, "values").reshape(rows, columns)
    options = (run.settings.vbpe.num_merges, run.settings.vbpe.method, codebook_size)
    key = (hashlib.sha256(grids.data).hexdigest(), grids.shape, options)
    (result,) = run.runner.map(run.runner.cached(learn_merges, "vbpe"), [Task(key, (grids, *options))])
    run.runner.take_tally()
    return VisualBPE.load(f"{result.folder}/{MERGES}")


def _tasks(encoded: Store[Any], images: Store[Any], merges: bytes) -> Iterator[Task]:
    digest = hashlib.sha256(merges).hexdigest()
    for number, shard in enumerate(encoded.shards):
        key = [shard.files[name].sha256 for name in ("values.npy", "values_offsets.npy", "grid.npy")]
        codes, shapes = encoded.ragged(number, "values"), encoded.read(number, "grid.npy")[:, 1:]
        splits = numbers(images.read(number, "images.arrow")["split"])
        yield Task((digest, key, splits.tobytes()), (merges, codes, shapes, splits))


def _meta(model: VisualBPE, inputs: dict[str, str], histograms: Array, images: Array) -> VbpeMeta:
    """From each split's histogram of tokens and number of images."""
    means = {
        split: model.tokens_left(histogram) / count
        for split, histogram, count in zip(SPLITS, histograms, images, strict=True)
        if count
    }
    points = np.unique(np.linspace(0, len(model.merges), CURVE_POINTS).round().astype(int)).tolist()
    curve = [(at, round(float(means["train"][at]), 2)) for at in points if "train" in means]
    compression = {split: round(float(left[-1] / left[0]), 4) for split, left in means.items()}
    return VbpeMeta(len(model.merges), inputs, model.method, curve, compression)
