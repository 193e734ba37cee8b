"""The pack stage: plans which examples share a row. It stores indices, never tokens."""

from typing import Any

import numpy as np

from tokloom.core.errors import UserError
from tokloom.core.terminal import plural
from tokloom.dataset.layout import Layout, Sizes
from tokloom.dataset.mixing import source_numbers
from tokloom.dataset.rows import row_lengths
from tokloom.dataset.stores import Stores
from tokloom.dataset.vocabulary import build_vocabulary
from tokloom.packing.mix import mix
from tokloom.packing.plan import Plan, plan, widths
from tokloom.pipeline.run import Run
from tokloom.store.arrays import Array, Ragged
from tokloom.store.ledger import Ledger
from tokloom.store.record import SPLITS, Kind


def pack(run: Run) -> str:
    settings, stores, sampled = run.settings.pack, Stores(run.out), run.store("sample").meta
    reference = stores.new_reference() if stores.encoding else None
    vocabulary = build_vocabulary(stores.tokenizer, reference, stores.encoding, stores.merges, settings)
    layout = Layout(stores, vocabulary, settings.append_eos, reference)
    if layout.append_eos and any(
        sum(shard.summary["kinds"][: Kind.CONVERSATION]) for shard in stores.records.shards
    ):
        stores.tokenizer.need_eos("tokenise.eos_token", "set pack.append_eos: false")
    sizes, splits = layout.sizes(), stores.record_column("origins.arrow", "split")
    usable = np.ones(len(splits), bool)
    usable[list(sizes.reasons)] = False
    _check_failures(run, stores, sizes.reasons, sampled["records"])

    with run.writer("pack") as writer:
        # An empty document without an EOS is not bad, but there is nothing of it to put in a row.
        dropped, figures = dict.fromkeys(np.flatnonzero(sizes.lengths == 0).tolist(), "no tokens"), {}
        dropped |= sizes.reasons
        mixed: list[dict[str, Any]] = []
        for at, split in enumerate(SPLITS):
            members = np.flatnonzero(usable & (sizes.lengths > 0) & (splits == at))
            planned = _plan(run, sizes, members)
            dropped |= planned.dropped
            if settings.mix and split == "train":
                members, mixed = _mixed(
                    run, sizes, np.setdiff1d(members, list(planned.dropped)), sampled["sources"]
                )
                planned = _plan(run, sizes, members)
            pieces = Ragged(planned.pieces, planned.offsets)
            writer.write_shard(len(pieces.lengths), pieces.files("pieces"))
            lengths = row_lengths(pieces)
            padded = widths(lengths, settings.strategy, run.settings.batch_size, settings.max_len)
            figures[split] = {
                "rows": len(lengths),
                "tokens": int(lengths.sum()),
                "positions": int(padded.sum()),
            }

        with open(writer.folder / "dropped.jsonl", "wb") as file:
            ledger = _listed(stores, dropped, Ledger(file))
        writer.adopt_file("dropped.jsonl")
        fits = usable.copy()
        fits[list(dropped)] = False
        arrays = {"lengths.npy": sizes.lengths, "splits.npy": splits, "usable.npy": usable, "fits.npy": fits}
        for name, array in (
            arrays | sizes.images.files("images") | {"spans.npy": sizes.spans.values}
        ).items():
            writer.write_file(name, array)
        rows, tokens, positions = (sum(own[key] for own in figures.values()) for key in figures["train"])
        writer.meta = meta = {
            "settings": settings,
            "batch_size": run.settings.batch_size,
            "seed": run.settings.seed,
            "vocabulary": vocabulary,
            "rows": rows,
            "tokens": tokens,
            "padding": round(1 - tokens / positions, 6) if positions else 0.0,
            "splits": figures,
            "dropped": ledger.reasons,
            "mix": mixed,
            "inputs": stores.digests,
        }
    return _summary(meta, ledger)


def _listed(stores: Stores, reasons: dict[int, str], ledger: Ledger) -> Ledger:
    for record in sorted(reasons):
        ledger.add(stores.origin(record), reasons[record])
    return ledger


def _check_failures(run: Run, stores: Stores, reasons: dict[int, str], records: dict[str, int]) -> None:
    """What a later stage could not process is a bad record too."""
    ledger, limit = _listed(stores, reasons, Ledger()), run.settings.sample.max_rejected
    ledger.check_share(records["rejected"] + len(ledger), records["read"], limit, "sample.max_rejected")
    if len(ledger) == records["kept"]:
        raise UserError(f"none of the {len(ledger):,} sampled records can be used{ledger.listing()}")


def _plan(run: Run, sizes: Sizes, members: Array) -> Plan:
    """The plan of these records, in terms of all records."""
    settings = run.settings.pack
    pieces, offsets, dropped = plan(
        sizes.lengths[members],
        sizes.spans.take(members),
        strategy=settings.strategy,
        max_len=settings.max_len,
        max_images=settings.max_images,
        overflow=settings.overflow,
    )
    pieces[:, 0] = members[pieces[:, 0]]
    return Plan(pieces, offsets, {int(members[at]): reason for at, reason in dropped.items()})


def _mixed(run: Run, sizes: Sizes, members: Array, sources: list[Any]) -> tuple[Array, list[dict[str, Any]]]:
    """The training records in the shares of `pack.mix`, and what that did to each source."""
    owners = source_numbers(members, sources)
    lengths = sizes.lengths[members]
    picks = mix(lengths, owners, run.settings.pack.mix, run.settings.seed)
    if len(members) and not len(picks):
        raise UserError("pack.mix: every source with training records has a share of 0; give one more")
    uses = np.bincount(picks, minlength=len(members))
    account = [
        {
            "source": source["name"],
            "share": round(float((uses * lengths)[owners == at].sum() / max(lengths[picks].sum(), 1)), 6),
            "repeated": int(np.maximum(uses[owners == at] - 1, 0).sum()),
            "left_out": int(np.count_nonzero(uses[owners == at] == 0)),
        }
        for at, source in enumerate(sources)
    ]
    return members[picks], account


def _summary(meta: dict[str, Any], dropped: Ledger) -> str:
    settings, vocabulary = meta["settings"], meta["vocabulary"]
    lines = [
        f"pack: {plural(meta['tokens'], 'token')} in {plural(meta['rows'], 'row')} of up to "
        f"{settings.max_len:,} by {settings.strategy}, {meta['padding']:.2%} padding"
    ]
    if vocabulary.size != vocabulary.text_size:
        added = [*vocabulary.appended, *([f"{vocabulary.codes:,} codes"] if vocabulary.codes else [])]
        added += [f"{vocabulary.merges:,} merges"] if vocabulary.merges else []
        lines.append(
            f"  the vocabulary grows from {vocabulary.text_size:,} to {vocabulary.size:,}: {', '.join(added)}"
        )
    for own in meta["mix"]:
        lines.append(
            f"  pack.mix gives {own['source']} {own['share']:.1%} of the training tokens: "
            f"{own['repeated']:,} repeated, {own['left_out']:,} left out"
        )
    if dropped:
        lines.append(f"  dropped {len(dropped):,}, listed in pack/dropped.jsonl:{dropped.listing()}")
    return "\n".join(lines)
