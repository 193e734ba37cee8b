"""`tokloom vbpe train`: merges from a .npy file of grids."""

import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from tokloom.core.errors import UserError, first_line
from tokloom.core.terminal import log, plural
from tokloom.pipeline.vbpe import TRAINING_CODES
from tokloom.shortcuts.vbpe_files import earlier_json, earlier_merges
from tokloom.store.arrays import Array
from tokloom.store.manifest import to_json
from tokloom.store.publish import publish
from tokloom.vbpe.model import VisualBPE, check_grid, is_being_file

BEING_VOCAB_PAD = 128261


def train_merges(
    data: Path,
    output: Path,
    num_merges: int,
    untrained: VisualBPE,
    *,
    seed: int,
    checks: bool,
    statistics: bool,
) -> Iterator[str]:
    """Lines for the user. `untrained` gives the method and the ranges of ids."""
    if is_being_file(output) and untrained.method != "being":
        raise UserError(f"{output}: a .pkl file holds only merges of the being method; save as .json")
    if output.is_dir() or (output.exists() and data.exists() and output.samefile(data)):
        raise UserError(f"--output_path: {output} is a folder or the data itself; name a .json or .pkl file")
    stored, size = _read_grids(data), untrained.init_size
    first = _first_id(stored[0], size, untrained.vocab_pad or BEING_VOCAB_PAD)
    used = np.zeros(size, bool)
    for at, grid in enumerate(stored):
        used[check_grid(grid, size, f"{data}: grid {at}", first) - first] = True
    if checks:
        low, high = np.flatnonzero(used)[[0, -1]] + first
        yield f"shape {stored.shape} and dtype {stored.dtype}: valid"
        yield f"values {low} to {high}: all within {first} to {first + size - 1}"
        yield f"codes in use: {used.sum():,} of {size:,}"

    fitting = max(1, TRAINING_CODES // stored[0].size)
    if fitting < len(stored):
        log.info(f"learning merges from {fitting:,} of {len(stored):,} grids, drawn by --seed")
    grids = stored[np.sort(np.random.default_rng(seed).permutation(len(stored))[:fitting])] - first
    learnt = VisualBPE.train(grids, num_merges, method=untrained.method, init_size=size)
    model = replace(untrained, merges=learnt.merges)

    histogram = np.zeros(model.vocab_size, np.int64)
    for grid in grids:
        np.add.at(histogram, model.encode(grid), 1)
    left, steps = model.tokens_left(histogram), output.with_name(f"{output.stem}_stats.json")
    output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".tokloom-", dir=output.parent) as built:
        model.save(Path(built, output.name))
        earlier = earlier_merges(output)
        if statistics:
            figures = {"grids": len(grids), "codes": grids.size, "merges": _steps(model, left)}
            Path(built, steps.name).write_bytes(to_json(figures))
            earlier += earlier_json(steps.parent, [steps.name])
        publish(Path(built), output.parent, output.name, earlier)
    yield (
        f"tokens left on {plural(len(grids), 'grid')}: {left[-1] / len(grids):,.1f} of {grids[0].size:,} "
        f"({left[-1] / left[0]:.1%})"
    )
    yield f"wrote {plural(len(model.merges), f'{model.method} merge')} to {output}"
    if statistics:
        yield f"wrote each merge's statistics to {steps}"


def _read_grids(path: Path) -> Array:
    """(N, rows, cols), memory-mapped."""
    cure = "give integer codes of shape (N, rows, cols), as `tokloom vbpe images` writes them"
    try:
        grids = np.asarray(np.lib.format.open_memmap(path, "r"))
    except Exception as error:  # a damaged header raises any of several unrelated kinds
        reason = error.strerror if isinstance(error, OSError) else first_line(error)
        raise UserError(f"{path}: cannot be read as a .npy file ({reason}); {cure}") from error
    if grids.ndim != 3 or not grids.size:
        raise UserError(f"{path}: its shape is {grids.shape}; {cure}")
    return grids


def _first_id(grid: Array, init_size: int, vocab_pad: int) -> int:
    """What code 0 is stored as. Being-VL's guide saves bare codes, but its trainer expects ids."""
    are_ids = grid.dtype.kind in "iu" and int(np.median(grid)) >= max(vocab_pad, init_size)
    return vocab_pad if are_ids else 0


def _steps(model: VisualBPE, left: Array) -> list[dict[str, object]]:
    ids = model.ids(np.arange(model.init_size, model.vocab_size)).tolist()
    return [
        {
            "id": ids[at],
            "merge": merge,
            "places": int(left[at] - left[at + 1]),
            "tokens_left": int(left[at + 1]),
        }
        for at, merge in enumerate(model.merges)
    ]
