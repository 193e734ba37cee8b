"""The sample stage: reads the sources, and checks, de-duplicates, samples and splits their records."""

import os
from collections import Counter
from collections.abc import Iterator
from itertools import compress, zip_longest
from typing import Any

import numpy as np
import pyarrow as pa

from tokloom.core.errors import UserError
from tokloom.core.terminal import log, plural
from tokloom.curation.choice import (
    image_groups,
    leak_warning,
    leaks,
    merged_splits,
    own_splits,
    splits_by_share,
    text_hashes,
)
from tokloom.curation.survey import (
    RECORDS,
    Checked,
    Fate,
    Survey,
    Surveyed,
    records_shard,
    source_pieces,
    unchanged,
)
from tokloom.files.streams import forget_cursors
from tokloom.pipeline.run import Run
from tokloom.runner.boundaries import SHARD_IMAGES, spans
from tokloom.runner.memory import text_memory
from tokloom.runner.runner import Output, Task
from tokloom.sources.origins import Numbering
from tokloom.sources.source import Piece, Source, open_source, read
from tokloom.store.arrays import Array
from tokloom.store.ledger import Ledger, origin_at
from tokloom.store.manifest import Shard
from tokloom.store.record import CONTENT, IMAGES, SPLITS, TRAIN
from tokloom.store.store import Store, StoreWriter
from tokloom.store.tables import table

AFRESH = "sample.val_share with sample.own_splits: replace would split the source afresh"
COUNTS = {
    "kept": Fate.KEPT,
    "rejected": Fate.REJECTED,
    "duplicates": Fate.DUPLICATE,
    "not_sampled": Fate.NOT_SAMPLED,
}


def sample(run: Run, *, hold_out: bool = True) -> str:
    """Without `hold_out` every record is in train, for an output that has no splits."""
    sources = _open_sources(run)
    with run.runner.reading(max(source.reader_memory for source in sources), in_workers=True):
        return _sample(run, sources, hold_out)


def _sample(run: Run, sources: list[Source], hold_out: bool) -> str:
    settings = run.settings
    with unchanged(sources):
        survey = Survey(run.runner, str(run.data), sources, settings.sample_size == "all")
    for source in sources:
        if not any(piece.source is source and piece.result.shard.entries for piece in survey.pieces):
            raise UserError(f"source: {source.name} holds no records; name a file that has some")
    if settings.sample.dedup:
        survey.drop_duplicates()
    if settings.sample_size == "all":
        survey.take_all()
    else:
        survey.take(settings.sample_size, settings.seed)
    forget_cursors()  # the second pass may open the same files again
    splits = _splits(run, survey) if hold_out else np.full(len(survey.fates), TRAIN, np.uint8)

    with run.writer("sample") as writer:
        with open(writer.folder / "rejected.jsonl", "wb") as file:
            rejected = _list_rejected(survey, splits, Ledger(file))
        writer.adopt_file("rejected.jsonl")
        rejected.check_share(
            len(rejected), len(survey.fates), settings.sample.max_rejected, "sample.max_rejected"
        )
        if not survey.count(Fate.KEPT):
            raise UserError(f"source: no record can be used; mend them{rejected.listing()}")
        with writer.inner("records") as records:
            _write_records(run, sources, survey, splits, records)
        with writer.inner("images") as images:
            distinct, shared = _write_images(survey, splits, images)
        writer.meta = meta = {
            "records": _counts(survey.fates),
            "splits": _split_counts(splits[survey.fates == Fate.KEPT]),
            "sources": [_account(source, survey, splits) for source in sources],
            "rejected": rejected.reasons,
            "images": {"distinct": distinct, "in_two_splits": len(shared), "in_two_splits_first": shared[:5]},
            "inputs": {inner.kind: Store(inner.folder).digest for inner in (records, images)},
        }
    return _summary(run, meta, rejected)


def _open_sources(run: Run) -> list[Source]:
    if not run.data.is_dir():
        cure = "give its folder as `data` and its name as `source`" if run.data.exists() else "check the path"
        raise UserError(f"data: {run.settings.data} is not a folder; {cure}")
    limit = run.settings.runtime.max_memory_gb
    sources = [open_source(settings, str(run.data), max_memory_gb=limit) for settings in run.settings.sources]
    name, count = Counter(source.name for source in sources).most_common(1)[0]
    if count > 1:
        raise UserError(f"source: {count} entries are called {name}; give each a `name` of its own")
    if "DVC_ROOT" in os.environ:
        for folder, inner, _ in os.walk(run.data):
            for link in filter(os.path.islink, (os.path.join(folder, name) for name in inner)):
                log.warning(
                    f"DVC does not look behind the linked folder {os.path.relpath(link)}; "
                    "after a change there, run `dvc repro -f sample`"
                )
    return sources


def _splits(run: Run, survey: Survey) -> Array:
    """uint8 for each record. Text goes by its own hash, and a record with images by their group."""
    shares = run.settings.sample.val_share, run.settings.sample.test_share
    own = np.concatenate([own_splits(piece.result.read("rows.arrow")) for piece in survey.pieces])
    if not any(shares):
        return own
    seed = run.settings.seed
    keys = (piece.result.read("hashes.npy")[:, 0] for piece in survey.pieces)
    splits = np.concatenate([splits_by_share(part, seed, *shares) for part in keys])
    pictured = [record for record in survey.places if survey.fates[record] == Fate.KEPT]
    group = image_groups(survey.hashes(record) for record in pictured if len(survey.places[record]) > 1)
    groups = np.array([group(survey.hashes(record)[0]) for record in pictured], np.uint64)
    splits[pictured] = splits_by_share(groups, seed, *shares)
    splits, kept = merged_splits(own, splits, run.settings.sample), survey.fates == Fate.KEPT
    if moved := leaks(own[kept], splits[kept]):
        log.warning(leak_warning(moved, "sample.own_splits: replace", "set it to keep to hold them out"))
    return splits


def _origins(survey: Survey, splits: Array, fate: Fate) -> Iterator[tuple[Surveyed, pa.Table]]:
    """Each piece that has records of this fate, with their origins."""
    numberings = {piece.source.name: Numbering(piece.source.name) for piece in survey.pieces}
    for piece in survey.pieces:
        rows, keep = piece.result.read("rows.arrow"), survey.fates[piece.span] == fate
        origins = numberings[piece.source.name].origins(rows, piece.first_line, splits[piece.span], keep)
        if len(origins):
            yield piece, origins


def _list_rejected(survey: Survey, splits: Array, ledger: Ledger) -> Ledger:
    for piece, origins in _origins(survey, splits, Fate.REJECTED) if survey.count(Fate.REJECTED) else ():
        errors = piece.result.read("rows.arrow")["error"].to_pylist()
        for row, at in enumerate(np.flatnonzero(survey.fates[piece.span] == Fate.REJECTED).tolist()):
            ledger.add(origin_at(origins, row), errors[at] or survey.fault(piece.start + at) or "")
    return ledger


def select_records(piece: Piece, keep: Array, images: list[list[str]]) -> Output:
    rows = read(piece)
    columns = {name: rows[name] for name in CONTENT.names}
    if not keep.all():
        columns = {name: list(compress(column.to_pylist(), keep)) for name, column in columns.items()}
    records = table(CONTENT, columns | {"images": images})
    return records_shard(records, text_hashes(records))


def _write_records(
    run: Run, sources: list[Source], survey: Survey, splits: Array, writer: StoreWriter
) -> None:
    """The second pass: the kept records' text. Reading twice spares a copy of all that is not kept."""

    def ready(piece: Surveyed) -> bool:
        return RECORDS in piece.result.shard.files and bool((survey.fates[piece.span] == Fate.KEPT).all())

    def tasks() -> Iterator[Task]:
        for source in sources:
            surveyed = [piece for piece in survey.pieces if piece.source is source]
            if all(map(ready, surveyed)):
                continue
            for before, piece in zip_longest(surveyed, source_pieces(run.runner, source)):
                if before is None or piece is None or before.digest != piece.digest:
                    raise UserError(f"source: {source.name} changed during the run; run it again")
                keep = survey.fates[before.span] == Fate.KEPT
                if keep.any() and not ready(before):
                    images = [
                        survey.hashes(record) for record in (before.start + np.flatnonzero(keep)).tolist()
                    ]
                    key = [piece.digest, np.packbits(keep).tobytes(), images]
                    yield Task(key, (piece, keep, images), text_memory(piece.size), piece.oversized)

    results = run.runner.map(select_records, tasks())
    for piece, origins in _origins(survey, splits, Fate.KEPT):
        shard, folder, *_ = piece.result if ready(piece) else next(results)
        content = Shard(shard.entries, {RECORDS: shard.files[RECORDS]}, shard.summary)
        writer.copy_shard(content, folder, {"origins.arrow": origins})
    # Reading to the end is what checks the last pieces for a change.
    next(results, None)


def _write_images(survey: Survey, splits: Array, writer: StoreWriter) -> tuple[int, list[str]]:
    """Each distinct image once, where it first appears. Returns their count, and those in two splits."""
    first: dict[str, tuple[str, int, str, int, int]] = {}
    shared: dict[str, None] = {}
    for record in sorted(survey.places):
        for place in survey.places[record] if survey.fates[record] == Fate.KEPT else ():
            image, split = survey.images[place], int(splits[record])
            assert isinstance(image, Checked)
            row = first.setdefault(image.hash, (image.hash, split, place, image.width, image.height))
            if row[1] != split:
                shared[row[2][:200]] = None
                # What is held out anywhere must not shape a codebook or merges.
                first[image.hash] = (row[0], max(row[1], split), *row[2:])
    rows = list(first.values())
    for span in spans(list(first), SHARD_IMAGES):
        columns = dict(zip(IMAGES.names, map(list, zip(*rows[span], strict=True)), strict=True))
        writer.write_shard(span.stop - span.start, {"images.arrow": table(IMAGES, columns)})
    return len(rows), list(shared)


def _counts(fates: Array) -> dict[str, int]:
    return {"read": len(fates)} | {
        name: int(np.count_nonzero(fates == fate)) for name, fate in COUNTS.items()
    }


def _split_counts(splits: Array) -> dict[str, int]:
    return {name: int(np.count_nonzero(splits == at)) for at, name in enumerate(SPLITS)}


def _account(source: Source, survey: Survey, splits: Array) -> dict[str, Any]:
    own = [piece.span for piece in survey.pieces if piece.source is source]
    span = slice(own[0].start, own[-1].stop)
    fates = survey.fates[span]
    kept = _split_counts(splits[span][fates == Fate.KEPT])
    return {"name": source.name, "found": source.found, "records": _counts(fates), "splits": kept}


def _summary(run: Run, meta: dict[str, Any], rejected: Ledger) -> str:
    records, images, wanted = meta["records"], meta["images"], run.settings.sample_size
    by_split = ", ".join(f"{count:,} {name}" for name, count in meta["splits"].items() if count)
    lines = [
        f"sample: kept {records['kept']:,} of {plural(records['read'], 'record')} ({by_split}), with "
        f"{plural(images['distinct'], 'distinct image')}; {run.runner.take_tally()}"
    ]
    for source in meta["sources"]:
        lines.append(
            f"  {source['name']}: " + "; ".join(f"{key} {found}" for key, found in source["found"].items())
        )
    if wanted != "all" and wanted > records["kept"]:
        lines.append(
            f"  sample_size is {wanted:,} but only {records['kept']:,} can be used, so all were taken"
        )
    if images["in_two_splits"]:
        lines.append(
            f"  the source puts {plural(images['in_two_splits'], 'image')} in two splits, such as "
            f"{images['in_two_splits_first'][0]}; {AFRESH}"
        )
    if not meta["splits"]["train"]:
        lines.append(f"  no record is in train; {AFRESH}")
    if rejected:
        lines.append(f"  rejected {len(rejected):,}, listed in sample/rejected.jsonl:{rejected.listing()}")
    return "\n".join(lines)
