"""The export stage: dense tensors, and other tools' layouts."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from tokloom.core.record import Kind
from tokloom.core.settings import ExportSettings
from tokloom.core.store import StoreWriter
from tokloom.core.terminal import log
from tokloom.dataset.examples import Dataset
from tokloom.dataset.rows import Rows
from tokloom.export.being_vl import write_being_vl
from tokloom.export.documents import whole_documents
from tokloom.export.streams import STREAM_FORMATS, StreamWriter, stream_dtype
from tokloom.export.tables import PACKED, TableWriter
from tokloom.export.tensors import write_tensors
from tokloom.pipeline.run import Run

# Writes a format's files into the writer's folder. Returns their names, and what the manifest is to say.
Exporter = Callable[[Dataset, str, ExportSettings, StoreWriter], tuple[list[str], dict[str, Any]]]


def export(run: Run) -> str:
    settings = run.settings.export
    dataset = Dataset(run.out, data=run.data, unpacked=True)
    inputs, formats, lines = {"pack": dataset.pack.digest}, list(dict.fromkeys(settings.formats)), []
    with run.writer("export") as top:
        top.meta = {"tensors": run.settings.save_tensors, "formats": formats, "inputs": inputs}
        if run.settings.save_tensors:
            with run.writer("export/tensors") as writer:
                lines += [f"tensors/{line}" for line in write_tensors(dataset, run.settings, writer)]
        for form in formats:
            with run.writer(f"export/{form}") as writer:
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
    return "\n  ".join(["export:" if lines else "export: nothing to write", *lines])


def _streams(
    dataset: Dataset, form: str, _: ExportSettings, writer: StoreWriter
) -> tuple[list[str], dict[str, Any]]:
    size = dataset.vocabulary.size
    if any(shard.summary["kinds"][Kind.CONVERSATION] for shard in dataset.stores.records.shards):
        log.warning(f"{form} holds no loss mask, so prompts would be learnt too; parquet and arrow hold one")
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
    names, counts = write_being_vl(dataset, writer.folder, settings.name, settings.mode)
    return names, {"mode": settings.mode, "records": counts}


EXPORTERS: dict[str, Exporter] = {
    **dict.fromkeys(STREAM_FORMATS, _streams),
    **dict.fromkeys(("parquet", "arrow"), _tables),
    "being_vl": _being_vl,
}


def _counts(meta: dict[str, Any]) -> str:
    groups = meta.get("splits") or {"records": meta.get("records", {})}
    return "; ".join(
        f"{name}: " + ", ".join(f"{count:,} {what.replace('_', ' ')}" for what, count in counts.items())
        for name, counts in groups.items()
    )
