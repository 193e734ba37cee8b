"""The work of the pack stage: each example's size, and then the rows of each split.

Sizes are worked out shard by shard. The plan needs all lengths at once, so the main process makes it.
"""

from functools import partial
from typing import NoReturn

import numpy as np
from msgspec.structs import asdict

from tokloom.core.errors import UserError, plural
from tokloom.core.settings import PackSettings, RowSettings, SampleSettings, Settings
from tokloom.dataset.layout import ExampleLayout, MixShare, PackMeta, Sizes, SplitRows
from tokloom.dataset.rows import plan_rows, row_lengths
from tokloom.dataset.stores import Stores, shard_groups
from tokloom.model.limits import auto_max_len, row_limit
from tokloom.packing.mix import follow_recipe
from tokloom.packing.plan import (
    Plan,
    by_sequence,
    plan_sequences,
    role_widths,
    sequence_starts,
    unfit_examples,
    widths,
)
from tokloom.runner.runner import Runner, Shared
from tokloom.store.arrays import Array, Ragged, offsets_of
from tokloom.store.ledger import Ledger, check_reasons
from tokloom.store.record import SPLITS, TRAIN, Kind, kind_counts, modality_counts
from tokloom.store.writer import StoreWriter


def write_plan(runner: Runner, layout: ExampleLayout, settings: Settings, writer: StoreWriter) -> PackMeta:
    stores, packs = layout.stores, layout.stores.objective.packs
    shared = Shared(
        layout, partial(ExampleLayout.open, layout.vocabulary, settings.pack, stores.folder), stores.size
    )
    sizes = Sizes.join(list(runner.map(ExampleLayout.sizes, shard_groups(stores.records), shared=shared)))
    _check_failures(stores, sizes.failures, settings.sample)
    usable = np.ones(len(sizes.lengths), bool)
    usable[list(sizes.failures)] = False
    longest = _longest(sizes, usable)
    pack = _row_settings(settings.pack, stores, longest)
    if pack.overflow != "drop":
        _refuse_overflow(stores, sizes, usable, pack, longest)
    # An empty document without an EOS is not bad, but there is nothing of it to put in a row.
    dropped = dict.fromkeys(np.flatnonzero(sizes.lengths == 0).tolist(), "no tokens") | sizes.failures
    splits, shares = {}, list[MixShare]()
    for number, split in enumerate(SPLITS):
        members = np.flatnonzero(usable & (sizes.lengths > 0) & (sizes.splits == number))
        planned = _plan(pack, sizes, members, packs)
        dropped |= planned.dropped
        if number == TRAIN and len(members) and not len(planned.pieces):
            _refuse_empty(stores, dropped)
        if pack.has_recipe and number == TRAIN:
            members, shares = _mixed(stores, settings, sizes, np.setdiff1d(members, list(planned.dropped)))
            planned = _plan(pack, sizes, members, packs)
        elif number != TRAIN and len(stores.sample.meta.sources) > 1:
            planned = _by_source(pack, sizes, members, packs, stores.source_numbers(members))
        pieces = Ragged(planned.pieces.astype(np.int64, copy=False), planned.offsets)
        lengths = row_lengths(pieces)
        writer.write_shard(len(lengths), pieces.files("pieces"))
        padded = widths(lengths, pack.strategy, settings.batch_size, pack.max_len)
        if not packs and pack.strategy == "pad":
            padded = role_widths(pieces.values, settings.batch_size)
        splits[split] = SplitRows(len(lengths), int(lengths.sum()), int(padded.sum()))

    if not any(split.rows for split in splits.values()):
        _refuse_empty(stores, dropped)

    with writer.open("dropped.jsonl") as file:
        ledger = _listed(stores, dropped, Ledger(file))
    fits = usable.copy()
    fits[list(dropped)] = False
    for name, array in (sizes.files() | {"usable.npy": usable, "fits.npy": fits}).items():
        writer.write_file(name, array)
    if stores.has_several:
        counts = map(stores.example_counts, range(len(stores.tokens.shards)))
        writer.write_file("examples.npy", np.concatenate(list(counts)))
    tokens = sum(split.tokens for split in splits.values())
    positions = sum(split.positions for split in splits.values())
    return PackMeta(
        settings=pack,
        batch_size=settings.batch_size,
        seed=settings.seed,
        vocabulary=layout.vocabulary,
        rows=sum(one.rows for one in splits.values()),
        tokens=tokens,
        padding=round(1 - tokens / positions, 6) if positions else 0.0,
        splits=splits,
        dropped=ledger.reasons,
        mix=shares,
        inputs={name: store.digest for name, store in stores.by_name().items()},
    )


def _listed(stores: Stores, reasons: dict[int, str], ledger: Ledger) -> Ledger:
    for record in sorted(reasons):
        ledger.add(stores.origin(record), reasons[record])
    return ledger


def _check_failures(stores: Stores, failures: dict[int, str], settings: SampleSettings) -> None:
    """What a later stage could not process is a bad record too."""
    ledger, records = _listed(stores, failures, Ledger()), stores.sample.meta.records
    check_reasons([*ledger.reasons, *stores.sample.meta.rejected], records.read, settings)
    if len(ledger) == records.kept:
        raise UserError(f"none of the {len(ledger):,} sampled records can be used{ledger.listing()}")


def _longest(sizes: Sizes, usable: Array) -> int:
    """The tokens of the longest sequence."""
    if sizes.sequences:
        return int(sizes.sequences.select(usable).values[:, 0].max())
    return int(sizes.lengths.max(where=usable, initial=0))


def _row_settings(settings: PackSettings, stores: Stores, longest: int) -> RowSettings:
    """Documents can be cut anywhere, so the longest of them does not decide the rows."""
    values = asdict(settings)
    if settings.max_len == "auto":
        is_corpus = kind_counts(stores.records.shards).keys() == {Kind.DOCUMENT}
        values["max_len"] = auto_max_len(stores.profile, 0 if is_corpus else longest)
    return RowSettings(**values)


def _refuse_overflow(
    stores: Stores, sizes: Sizes, usable: Array, settings: RowSettings, longest: int
) -> None:
    """Names every way to fit them, since only the user can say which is right."""
    packs = stores.objective.packs
    unfit = _unfit(sizes, settings, packs)
    if not (unfit := {record: reason for record, reason in unfit.items() if usable[record]}):
        return
    first, limit, fixes = min(unfit), row_limit(stores.profile), []
    has_images = len(sizes.spans.values) > 0
    if "pack.max_images" in unfit[first]:
        most = sizes.sequences.values[:, 1] if sizes.sequences else sizes.spans.lengths
        fixes.append(f"to fit all, set pack.max_images: {most.max()}")
    elif limit and longest > limit and stores.tokens.meta.is_model:
        fixes.append(f"all would need pack.max_len: {longest}, but the model's context is {limit:,} tokens")
    else:
        fixes.append(f"to fit all, set pack.max_len: {longest}")
    if "pack.max_len" in unfit[first] and has_images:
        keys = {
            "image": "image_max_len",
            "video": "video.max_frames, video.fps, video.max_pixels",
            "audio": "audio.max_seconds",
        }
        kinds = modality_counts(stores.images.shards)
        fixes.append(f"to shorten them, lower {', '.join(keys[kind] for kind in kinds)} or text_max_len")
    elif "pack.max_len" in unfit[first] and all(
        _may_truncate(stores, one, settings.max_len) for one in unfit
    ):
        is_whole = stores.field(first, "kind") >= Kind.CONVERSATION
        fixes.append(f"to truncate them, set text_max_len: {max(settings.max_len - (not is_whole), 1)}")
    if settings.overflow == "stop" and packs and not has_images:
        fixes.append("to go on in the next row, set pack.overflow: split")
    raise UserError(
        f"no row of {settings.max_len:,} holds {len(unfit):,} of {plural(int(usable.sum()), 'example')}, "
        f"like {stores.origin(first)} ({unfit[first]}); {'; '.join(fixes)}; "
        "to leave them out, set pack.overflow: drop"
    )


def _may_truncate(stores: Stores, record: int, limit: int) -> bool:
    """A prompt is never cut, and an answer that starts after the limit would be lost."""
    kind = stores.field(record, "kind")
    if kind not in (Kind.CONVERSATION, Kind.PAIR, Kind.LABELLED):
        return bool(kind != Kind.PROMPT)
    shard, at = stores.tokens.locate(record)
    start, stop = stores.tokens.read(shard, "ids_offsets.npy")[at : at + 2]
    return bool(stores.tokens.read(shard, "mask.npy")[start:stop][:limit].any())


def _unfit(sizes: Sizes, settings: RowSettings, packs: bool) -> dict[int, str]:
    """By record. One whose examples do not all fit is left out whole."""
    if not packs:
        return _plan(settings, sizes, np.arange(len(sizes.lengths)), packs).dropped
    lengths, spans = sizes.lengths, sizes.spans
    if sizes.sequences:
        lengths, spans = by_sequence(sizes.sequences, spans)
    unfit = unfit_examples(lengths, spans, settings.max_len, settings.max_images, settings.overflow)
    if not sizes.sequences:
        return unfit
    owners = sizes.sequences.offsets.searchsorted(list(unfit), "right") - 1
    return dict(zip(owners.tolist(), unfit.values(), strict=True))


def _refuse_empty(stores: Stores, dropped: dict[int, str]) -> NoReturn:
    reasons = _listed(stores, dropped, Ledger()).listing()
    raise UserError(
        f"no example is left to train on; change the setting or the data that drops them{reasons}"
    )


def _plan(settings: RowSettings, sizes: Sizes, members: Array, packs: bool) -> Plan:
    """The plan of these records, in terms of all records."""
    if sizes.sequences and packs:
        unfit = _unfit(sizes, settings, packs)
        is_unfit = np.isin(members, list(unfit))
        fitting = members[~is_unfit]
        sequences = sizes.sequences.take(fitting)
        pieces, offsets, _ = plan_rows(settings, *by_sequence(sequences, sizes.spans.take(fitting)))
        pieces[:, 1:] += sequence_starts(sequences)[pieces[:, :1]].astype(pieces.dtype)
        pieces[:, 0] = np.repeat(fitting, sequences.lengths)[pieces[:, 0]]
        return Plan(pieces, offsets, {record: unfit[record] for record in members[is_unfit].tolist()})
    if sizes.sequences:
        sequences = sizes.sequences.take(members)
        lengths, images = Ragged(sequences.values[:, 0], sequences.offsets), sequences.values[:, 1]
        pieces, offsets, dropped = plan_sequences(lengths, images, settings.max_len, settings.max_images)
    else:
        spans = sizes.spans.take(members) if len(sizes.spans.values) else None
        pieces, offsets, dropped = plan_rows(settings, sizes.lengths[members], spans)
    pieces[:, 0] = members[pieces[:, 0]]
    return Plan(pieces, offsets, {int(members[at]): reason for at, reason in dropped.items()})


def _by_source(settings: RowSettings, sizes: Sizes, members: Array, packs: bool, sources: Array) -> Plan:
    """No held-out row holds two sources, so that each source's loss can be measured alone."""
    plans = [
        _plan(settings, sizes, members[sources == source], packs)
        for source in np.unique(sources).tolist() or [0]
    ]
    counts = np.concatenate([np.diff(one.offsets) for one in plans])
    return Plan(np.concatenate([one.pieces for one in plans]), offsets_of(counts), {})


def _mixed(stores: Stores, settings: Settings, sizes: Sizes, members: Array) -> tuple[Array, list[MixShare]]:
    """The training records by the recipe, and what that did to each source."""
    sources, lengths = stores.source_numbers(members), sizes.lengths[members]
    key, weights = ("mix", settings.pack.mix) if settings.pack.mix else ("repeat", settings.pack.repeat)
    key = "source.weight" if settings.weights else f"pack.{key}"
    for number, (source, weight) in enumerate(zip(stores.sample.meta.sources, weights, strict=False)):
        if weight and not (sources == number).any():
            raise UserError(
                f"{key}: {source.name} has a share, but no training tokens; see what its records became "
                "with `tokloom check`, or set its share to 0"
            )
    picks = follow_recipe(lengths, sources, settings.pack, settings.seed)
    if len(members) and not len(picks):
        if settings.pack.max_tokens:
            raise UserError(
                f"pack.max_tokens: no example fits in {settings.pack.max_tokens:,} tokens; raise it"
            )
        raise UserError(f"{key}: it leaves no example to train on; raise it")
    uses, total, shares = np.bincount(picks, minlength=len(members)), max(lengths[picks].sum(), 1), []
    for number, source in enumerate(stores.sample.meta.sources):
        used, source_lengths = uses[sources == number], lengths[sources == number]
        tokens = int(used @ source_lengths)
        share, passes = round(tokens / int(total), 6), round(tokens / max(int(source_lengths.sum()), 1), 2)
        repeated, left_out = int(np.maximum(used - 1, 0).sum()), int((used == 0).sum())
        shares.append(MixShare(source.name, share, repeated, left_out, passes))
    return members[picks], shares
