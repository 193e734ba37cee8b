"""The vbpe stage: learns visual merges on the training split's codes, and applies them to every image."""

import hashlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from tokloom.core.errors import UserError
from tokloom.core.settings import VbpeSettings, usual_values
from tokloom.core.terminal import log, plural
from tokloom.files import storage
from tokloom.pipeline.run import Run
from tokloom.runner.runner import Output, Task
from tokloom.store.arrays import Array, Ragged, id_dtype
from tokloom.store.record import SPLITS
from tokloom.store.store import Store
from tokloom.vbpe.model import Method, VisualBPE

MERGES = "merges.json"
TRAINING_CODES = 20_000 * 32 * 32  # what training takes at most, which keeps it under 2 GB
CURVE_POINTS = 64


def vbpe(run: Run) -> str:
    settings, encoded = run.settings.vbpe, run.store("encode")
    with run.writer("vbpe") as writer:
        writer.meta = {"merges": 0, "inputs": {"encode": encoded.digest}}
        if not len(encoded) or not (settings.num_merges or settings.merges):
            return "vbpe: nothing to merge"
        images, size = run.store("sample/images"), encoded.meta["encoding"]["codebook_size"]
        model = saved_merges(settings, size) if settings.merges else _trained(run, encoded, images, size)
        writer.write_file(MERGES, model.to_json())

        histograms = np.zeros((len(SPLITS), model.vocab_size), np.int64)
        counts = np.zeros(len(SPLITS), np.int64)
        # A shard takes less time to merge than a worker takes to import numba.
        results = run.runner.map(_apply_merges, _shards(encoded, model), in_process=True)
        for shard, result in enumerate(results):
            writer.copy_shard(result.shard, result.folder)
            tokens = Ragged(result.read("tokens.npy"), result.read("tokens_offsets.npy"))
            splits = images.read(shard, "images.arrow")["split"].to_numpy()
            np.add.at(histograms, (np.repeat(splits, tokens.lengths), tokens.values), 1)
            np.add.at(counts, splits[tokens.lengths > 0], 1)
        writer.meta |= _figures(model, histograms, counts)

    shares = ", ".join(f"{share:.1%} in {split}" for split, share in writer.meta["compression"].items())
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
    if settings.num_merges < len(model.merges) and settings.num_merges not in usual_values(
        "vbpe", "num_merges"
    ):
        raise UserError(f"vbpe.num_merges: all {len(model.merges):,} merges in {path} are used; set it to 0")
    if model.merges and model.init_size != codebook_size:
        raise UserError(
            f"vbpe.merges: {path} was trained on {plural(model.init_size, 'code')}, but the encoder has "
            f"{codebook_size:,}; name the codebook or model that it was trained with"
        )
    return VisualBPE(model.method, codebook_size, model.merges)


def _trained(run: Run, encoded: Store, images: Store, codebook_size: int) -> VisualBPE:
    chosen = _training_sample(encoded, images, run.settings.seed)
    codes = Ragged.of([encoded.entry(entry, "values").copy() for entry in chosen], np.uint16)
    shapes = encoded.column("grid")[chosen, 1:]
    options = (run.settings.vbpe.num_merges, run.settings.vbpe.method, codebook_size)
    key = (hashlib.sha256(codes.values.data).hexdigest(), shapes.tolist(), options)
    (result,) = run.runner.map(_learn_merges, [Task(key, (codes, shapes, *options))], in_process=True)
    run.runner.take_tally()
    return VisualBPE.load(f"{result.folder}/{MERGES}")


def _training_sample(encoded: Store, images: Store, seed: int) -> list[int]:
    """The entries to learn from. Each is drawn by its own hash, so other images hardly change the draw."""
    candidates = []
    for shard, start in enumerate(encoded.starts[:-1]):
        table, sizes = images.read(shard, "images.arrow"), encoded.ragged(shard, "values").lengths
        names = table["hash"].to_pylist()
        for at in np.flatnonzero((table["split"].to_numpy() == SPLITS.index("train")) & (sizes > 0)).tolist():
            candidates.append((xxh3_64_intdigest(names[at].encode(), seed), start + at, int(sizes[at])))
    if not candidates:
        raise UserError(
            "vbpe: the training split has no image to learn merges from; lower sample.val_share and "
            "sample.test_share, or name saved merges in vbpe.merges"
        )
    candidates.sort()
    fitting = max(1, int(np.searchsorted(np.cumsum([size for *_, size in candidates]), TRAINING_CODES + 1)))
    if fitting < len(candidates):
        log.info(f"learning merges from {fitting:,} of {len(candidates):,} training images, drawn by `seed`")
    return sorted(entry for _, entry, _ in candidates[:fitting])


def _shards(encoded: Store, model: VisualBPE) -> Iterator[Task]:
    digest = hashlib.sha256(model.to_json()).hexdigest()
    for number, shard in enumerate(encoded.shards):
        key = [shard.files[name].sha256 for name in ("values.npy", "values_offsets.npy", "grid.npy")]
        codes, shapes = encoded.ragged(number, "values"), encoded.read(number, "grid.npy")[:, 1:]
        yield Task((digest, key), (model, codes, shapes))


def _grids(codes: Ragged, shapes: Array) -> Iterator[Array]:
    """An image that could not be encoded has no codes, and becomes an empty grid."""
    for at, shape in enumerate(shapes):
        entry = codes.entry(at)
        yield entry.reshape(shape if entry.size else (0, 0))


def _learn_merges(codes: Ragged, shapes: Array, num_merges: int, method: Method, init_size: int) -> Output:
    model = VisualBPE.train(_grids(codes, shapes), num_merges, method=method, init_size=init_size)
    return Output(0, {MERGES: model.to_json()})


def _apply_merges(model: VisualBPE, codes: Ragged, shapes: Array) -> Output:
    tokens = Ragged.of([model.encode(grid) for grid in _grids(codes, shapes)], id_dtype(model.vocab_size))
    return Output(len(shapes), tokens.files("tokens"))


def _figures(model: VisualBPE, histograms: Array, counts: Array) -> dict[str, Any]:
    """From each split's histogram of tokens and number of images."""
    means = {
        split: model.tokens_left(histogram) / count
        for split, histogram, count in zip(SPLITS, histograms, counts, strict=True)
        if count
    }
    points = np.unique(np.linspace(0, len(model.merges), CURVE_POINTS).round().astype(int)).tolist()
    return {
        "merges": len(model.merges),
        "method": model.method,
        "curve": [[at, round(float(means["train"][at]), 2)] for at in points if "train" in means],
        "compression": {split: round(float(left[-1] / left[0]), 4) for split, left in means.items()},
    }
