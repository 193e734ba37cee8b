"""The export stage: dense tensors, and other tools' layouts."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from tokloom.core.settings import ExportSettings, TokeniseSettings
from tokloom.core.terminal import log
from tokloom.dataset.examples import Dataset
from tokloom.dataset.rows import Rows
from tokloom.export.being_vl import write_being_vl
from tokloom.export.documents import whole_documents
from tokloom.export.streams import STREAM_FORMATS, StreamWriter, stream_dtype
from tokloom.export.tables import PACKED, TableWriter
from tokloom.export.tensors import Tensors
from tokloom.pipeline.run import Run
from tokloom.store.record import Kind
from tokloom.store.store import StoreWriter

# Writes a format's files into the writer's folder. Returns their names, and what the manifest is to say.
Exporter = Callable[[Dataset, str, ExportSettings, StoreWriter], tuple[list[str], dict[str, Any]]]


def export(run: Run) -> str:
    settings = run.settings.export
    dataset = Dataset(run.out, data=run.data, unpacked=True)
    inputs, formats, lines = {"pack": dataset.pack.digest}, list(dict.fromkeys(settings.formats)), []
    with run.writer("export") as top:
        top.meta = {"tensors": run.settings.save_tensors, "formats": formats, "inputs": inputs}
        tensors = Tensors.of(dataset, run.settings)
        lines += tensors.summary()
        lines.append("saved in tensors/" if run.settings.save_tensors else "not saved (save_tensors: false)")
        if run.settings.save_tensors:
            with top.inner("tensors") as writer:
                tensors.write(run.settings, writer)
        for form in formats:
            with top.inner(form) as writer:
                names, meta = EXPORTERS[form](dataset, form, settings, writer)
                for name in names:
                    writer.adopt_file(name)
                writer.meta = {
                    "format": form,
                    **meta,
                    "vocab_size": dataset.vocabulary.size,
                    "inputs": inputs,
                }
            lines.append(f"{form}/: {_counts(meta)}")
    for warning in _differences(dataset, formats, run.settings.tokenise):
        log.warning(warning)
    return "\n  ".join(["export:", *lines])


def _differences(dataset: Dataset, formats: Sequence[str], tokenise: TokeniseSettings) -> Iterator[str]:
    """What the rows have by the settings, but a format has no place for."""
    stores = dataset.stores
    streams = " and ".join(form for form in formats if form in STREAM_FORMATS)
    if streams and any(shard.summary["kinds"][Kind.CONVERSATION] for shard in stores.records.shards):
        yield (
            f"{streams}: no loss mask, so prompts would be supervised too, whatever tokenise.train_on says; "
            "parquet and arrow hold labels"
        )
    if streams and stores.encoding and stores.encoding.encoder != "codes":
        yield f"{streams}: placeholders for the images, but no pixels; tokloom.loader gives both"
    whole = " and ".join(form for form in formats if form in (*STREAM_FORMATS, "being_vl"))
    unfit = ~dataset.pack_array("fits") & (dataset.pack_array("lengths") > 0)
    if whole and (count := int(np.count_nonzero(unfit[dataset.records]))):
        yield (
            f"{whole}: whole examples and no rows, so also the {count:,} that pack.max_len or "
            "pack.max_images dropped from the rows; parquet and arrow hold the rows"
        )
    if "being_vl" in formats:
        names = ("prefix", "chat_template", "train_on", "eos_token")
        keys = [
            f"tokenise.{name}"
            for name in names
            if getattr(tokenise, name) != getattr(TokeniseSettings(), name)
        ]
        keys += ["text_max_len"] if stores.tokens.column("cut").any() else []
        keys += [] if dataset.settings.append_eos else ["pack.append_eos"]
        if keys:
            yield f"being_vl: its layout is fixed, so {', '.join(keys)} changed the rows but not its files"


def _streams(
    dataset: Dataset, form: str, _: ExportSettings, writer: StoreWriter
) -> tuple[list[str], dict[str, Any]]:
    size = dataset.vocabulary.size
    writers: dict[str, StreamWriter] = {}
    splits: dict[str, Counter[str]] = {}
    for split, documents, origins in whole_documents(dataset):
        if split not in writers:
            writers[split], splits[split] = StreamWriter(writer.folder, split, form, size), Counter()
        writers[split].add(documents, origins)
        splits[split].update(documents=len(origins), tokens=len(documents.values))
    names = [name for own in writers.values() for name in own.close()]
    return names, {"dtype": stream_dtype(form, size).name, "splits": splits}


def _tables(
    dataset: Dataset, form: str, settings: ExportSettings, writer: StoreWriter
) -> tuple[list[str], dict[str, Any]]:
    writers: dict[str, TableWriter] = {}
    splits: dict[str, Counter[str]] = {}
    for row in Rows(dataset):
        if row.split not in writers:
            options = (form, PACKED, settings.compression, settings.chunk_size)
            writers[row.split], splits[row.split] = TableWriter(writer.folder, row.split, *options), Counter()
        writers[row.split].add_row(row)
        splits[row.split].update(rows=1, tokens=len(row.input_ids))
    return [name for own in writers.values() for name in own.close()], {"splits": splits}


def _being_vl(
    dataset: Dataset, _: str, settings: ExportSettings, writer: StoreWriter
) -> tuple[list[str], dict[str, Any]]:
    lines, counts = write_being_vl(dataset, writer.folder, settings.name, settings.mode)
    return list(lines), {"mode": settings.mode, "records": counts, "lines": lines}


EXPORTERS: dict[str, Exporter] = {
    **dict.fromkeys(STREAM_FORMATS, _streams),
    **dict.fromkeys(("parquet", "arrow"), _tables),
    "being_vl": _being_vl,
}


def _counts(meta: dict[str, Any]) -> str:
    groups = meta.get("splits") or {"records": meta.get("records", {})}
    parts = [
        f"{name}: " + ", ".join(f"{count:,} {what.replace('_', ' ')}" for what, count in counts.items())
        for name, counts in groups.items()
    ]
    return "; ".join([*parts, *(f"{count:,} in {name}" for name, count in meta.get("lines", {}).items())])
