"""The export stage: dense tensors, and other tools' formats."""

from collections.abc import Iterator, Sequence

import numpy as np
from msgspec.structs import asdict, replace

from tokloom.core.settings import TokeniseSettings
from tokloom.core.terminal import log
from tokloom.dataset.examples import Dataset
from tokloom.export.formats import FORMATS, STREAM_FORMATS, tensors
from tokloom.export.job import Job
from tokloom.export.meta import FormatMeta
from tokloom.pipeline.run import Run
from tokloom.runner.workers import Workers
from tokloom.store.publish import ExportMeta
from tokloom.store.record import Kind


def export(run: Run) -> str:
    settings, dataset = run.settings, Dataset.open(run.out, data=run.data, unpacked=True)
    inputs, formats = {"pack": dataset.pack.digest}, list[str](dict.fromkeys(settings.export.formats))
    with run.writer("export") as top, Workers.open(run.runner, run.out, dataset.all_stores()) as workers:
        job, is_dense = Job.of(dataset, workers, settings), not dataset.stores.has_bundles
        top.meta = ExportMeta(settings.save_tensors and is_dense, formats, inputs)
        if is_dense:
            shapes, lines = tensors.describe_tensors(job)
            lines.append("saved in tensors/" if settings.save_tensors else "not saved (save_tensors: false)")
        else:
            lines = ["no dense arrays, which only objective next_token has; tokloom.loader gives its batches"]
        if settings.save_tensors and is_dense:
            with top.inner("tensors") as writer:
                writer.meta = tensors.export(job, shapes, writer)
        for name in formats:
            with top.inner(name) as writer:
                writer.meta = meta = replace(FORMATS[name].export(job, writer), inputs=inputs)
            lines.append(f"{name}/: {_counts(meta)}")
    for warning in _differences(dataset, formats, settings.tokenise):
        log.warning(warning)
    return "\n  ".join(["export:", *lines])


def _differences(dataset: Dataset, formats: Sequence[str], tokenise: TokeniseSettings) -> Iterator[str]:
    """What the rows have by the settings, but a format cannot hold."""
    stores = dataset.stores
    streams = " and ".join(name for name in formats if name in STREAM_FORMATS)
    if streams and any(shard.summary["kinds"][Kind.CONVERSATION] for shard in stores.records.shards):
        yield (
            f"{streams}: no loss mask, so prompts would be supervised too, whatever tokenise.train_on says; "
            "parquet and arrow hold labels"
        )
    if streams and stores.encoding and stores.encoding.encoder != "codes":
        yield f"{streams}: placeholders for the images, but no pixels; tokloom.loader gives both"
    whole = " and ".join(name for name in formats if name in (*STREAM_FORMATS, "being_vl"))
    unfit = sum(dropped.count for dropped in dataset.pack.meta.dropped if " than pack.max_" in dropped.reason)
    if whole and unfit:
        yield (
            f"{whole}: whole examples and no rows, so also the {unfit:,} that pack.max_len or "
            "pack.max_images dropped from the rows; parquet and arrow hold the rows"
        )
    if "being_vl" in formats:
        names, defaults = ("prefix", "chat_template", "train_on", "eos_token"), TokeniseSettings()
        keys = [f"tokenise.{name}" for name in names if getattr(tokenise, name) != getattr(defaults, name)]
        cuts = (stores.tokens.read(shard, "cut.npy") for shard in range(len(stores.tokens.shards)))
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
