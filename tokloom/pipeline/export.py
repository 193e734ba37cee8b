"""The export stage: dense tensors, and other tools' formats."""

from collections.abc import Iterator, Sequence

import numpy as np
from msgspec.structs import asdict, replace

from tokloom.core.errors import UserError
from tokloom.core.settings import TokeniseSettings
from tokloom.core.terminal import log
from tokloom.dataset.examples import Examples, share
from tokloom.dataset.stores import Stores
from tokloom.export.formats.table import EXPORTS, STREAM_FORMATS
from tokloom.export.job import FormatMeta, Job
from tokloom.export.tensors import describe_tensors, write_tensors
from tokloom.pipeline.run import Run
from tokloom.store.publish import ExportMeta


def export(run: Run) -> str:
    settings, dataset = run.settings, Examples.open(run.out, data=run.data, unpacked=True)
    inputs, formats = {"pack": dataset.pack.digest}, list[str](dict.fromkeys(settings.export.formats))
    _refuse_lossy(dataset, [name for name in formats if name in STREAM_FORMATS])
    has_arrays = dataset.stores.objective.packs and not dataset.stores.clips
    is_saved = settings.save_tensors and has_arrays
    # With both limits the arrays have fixed shapes, which are worth seeing before any is written.
    is_dense = has_arrays and bool(settings.text_max_len and settings.image_max_len)
    with run.writer("export") as top:
        job, lines = Job(dataset, share(dataset, unpacked=True), run.runner, settings), list[str]()
        top.meta = ExportMeta(is_saved, formats, inputs)
        if is_saved or is_dense:
            shapes, lines = describe_tensors(job)
            lines.append("saved in tensors/" if is_saved else "not saved (save_tensors: false)")
        elif settings.save_tensors:
            why = "hold no clips" if dataset.stores.clips else "only objective next_token has"
            lines = [f"no dense arrays, which {why}; tokloom.loader gives its batches"]
        if is_saved:
            with top.inner("tensors") as writer:
                writer.meta = write_tensors(job, shapes, writer)
        for name in formats:
            with top.inner(name) as writer:
                writer.meta = meta = replace(EXPORTS[name].write(job, writer), inputs=inputs)
            lines.append("; ".join(filter(None, [f"{name}/: {_counts(meta)}", meta.type_note()])))
    for warning in _differences(dataset, formats, settings.tokenise):
        log.warning(warning)
    return "\n  ".join(["export:", *lines]) if lines else ""


def _refuse_lossy(dataset: Examples, streams: Sequence[str]) -> None:
    """These formats are bare ids, all of which a trainer supervises."""
    stores, fix = dataset.stores, "use parquet or arrow, or tokloom.loader"
    if not streams:
        return
    if stores.clip_model:
        raise UserError(
            f"export.formats: {streams[0]} holds no video or audio, only their placeholders; {fix}"
        )
    if stores.encoder and not stores.encoder.in_vocabulary:
        raise UserError(
            f"export.formats: {streams[0]} holds no pixels, only the images' placeholders; {fix}; or, "
            "for the text alone, set source.images: false"
        )
    if any(_has_masked_tokens(stores, shard) for shard in range(len(stores.tokens.shards))):
        is_flagged = all(stores.train_on(shard) == "all" for shard in range(len(stores.tokens.shards)))
        other = "take the turns' loss flags out" if is_flagged else "set tokenise.train_on: all"
        if is_flagged and stores.has_several:
            other = "name a tokenise.chat_template that does not rewrite earlier turns"
        raise UserError(
            f"export.formats: {streams[0]} holds no loss mask, so the prompts would be trained on too; "
            f"{fix}; or, if that is meant, {other}"
        )


def _has_masked_tokens(stores: Stores, shard: int) -> bool:
    """Besides each example's BOS."""
    if "mask.npy" not in stores.tokens.shards[shard].files:
        return False
    masked = np.flatnonzero(~stores.tokens.read(shard, "mask.npy"))
    offsets = stores.tokens.read(shard, "ids_offsets.npy")
    starts = offsets[offsets.searchsorted(masked, "right") - 1]
    return bool((masked - starts >= len(stores.tokenizer.head)).any())


def _differences(dataset: Examples, formats: Sequence[str], tokenise: TokeniseSettings) -> Iterator[str]:
    """What the rows have by the settings, but a format cannot hold."""
    stores = dataset.stores
    whole = " and ".join(name for name in formats if name in (*STREAM_FORMATS, "being_vl"))
    unfit = sum(dropped.count for dropped in dataset.pack.meta.dropped if " than pack.max_" in dropped.reason)
    if whole and unfit:
        yield (
            f"{whole}: whole examples and no rows, so also the {unfit:,} that pack.max_len or "
            "pack.max_images dropped from the rows; parquet and arrow hold the rows"
        )
    if "being_vl" in formats:
        names, defaults = ("prefix", "chat_template", "eos_token"), TokeniseSettings()
        keys = [f"tokenise.{name}" for name in names if getattr(tokenise, name) != getattr(defaults, name)]
        cuts = map(stores.cuts, range(len(stores.tokens.shards)))
        keys += ["text_max_len"] if any(map(np.any, cuts)) else []
        keys += [] if dataset.settings.append_eos else ["pack.append_eos"]
        if keys:
            yield f"being_vl: its layout is fixed, so {', '.join(keys)} changed the rows but not its files"


def _counts(meta: FormatMeta) -> str:
    groups = {name: asdict(counts) for name, counts in meta.splits.items()}
    parts = []
    for name, counts in (groups | ({"records": meta.records} if meta.records else {})).items():
        figures = (
            f"{count:,} {what.replace('_', ' ')}" for what, count in counts.items() if count is not None
        )
        parts.append(f"{name}: {', '.join(figures)}")
    return "; ".join([*parts, *(f"{count:,} in {name}" for name, count in meta.lines.items())])
