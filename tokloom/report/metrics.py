"""metrics.json, the few figures by which experiments are compared, and where every record went."""

from typing import Any

from msgspec.structs import asdict

from tokloom.dataset.examples import Examples
from tokloom.report.statistics import Statistics
from tokloom.store.record import SPLITS, TRAIN

Figures = dict[str, Any]


def metrics(dataset: Examples, counted: Statistics) -> Figures:
    """DVC shows a column for each number, so what is empty or has not happened is left out."""
    packed, sampled = dataset.pack.meta, dataset.stores.sample.meta
    names = [source.name for source in sampled.sources]
    always = {
        "records": asdict(sampled.records),
        "text": {"tokens": counted.totals["tokens"], "truncated": counted.totals["truncated"]},
        "images": {"distinct": dataset.stores.image_count},
        "pack": {
            "rows": packed.rows,
            "dropped": sum(reason.count for reason in packed.dropped),
            "padding": packed.padding,
        },
    }
    leaks = {
        "left_out": sampled.leaks,
        "records": sampled.copies.leaked,
        "images": sampled.images.in_two_splits,
    }
    where_present = {
        "splits": _by_split(counted, range(len(names))),
        "sources": _present({name: _by_split(counted, range(at, at + 1)) for at, name in enumerate(names)}),
        **{
            f"{kind}s": {"distinct": count, "seconds": sampled.images.seconds[kind]}
            for kind, count in sampled.images.clips.items()
        },
        "skipped_files": sampled.skipped,
        "leaks": _present(leaks),
        "filtered": {one.name: one.count for one in sampled.filtered},
        "contaminated": sampled.contaminated,
        "rewritten": sampled.rewritten,
        "near_duplicates": sampled.near_duplicates,
        dataset.stores.tokens.meta.objective: dict(counted.figures),
        "split_conversations": _split_conversations(counted),
        "unused_fields": _unused_fields(dataset),
        **_findings(dataset),
    }
    return always | _present(where_present)


def _present(figures: Figures) -> Figures:
    return {name: value for name, value in figures.items() if value}


def _split_conversations(counted: Statistics) -> Figures:
    split = counted.totals["split"]
    examples = counted.totals["examples"] - counted.placed.total() + split
    return {"records": split, "examples": examples, "added_tokens": counted.totals["added"]} if split else {}


def _by_split(counted: Statistics, sources: range) -> Figures:
    """The examples of some sources, each once. `mixed_tokens` are those in the rows after a recipe."""
    splits = {}
    for split, name in enumerate(SPLITS):
        counters = {"records": counted.placed, "tokens": counted.tokens, "supervised": counted.supervised}
        totals = {what: sum(counts[source, split] for source in sources) for what, counts in counters.items()}
        if split == TRAIN and counted.mixed:
            totals["mixed_tokens"] = sum(counted.mixed[source] for source in sources)
        if totals["records"]:
            splits[name] = totals
    return splits


def _unused_fields(dataset: Examples) -> Figures:
    return {
        source.name: {field.name: {"count": field.count, "advice": field.advice} for field in source.unused}
        for source in dataset.stores.sample.meta.sources
        if source.unused
    }


def _findings(dataset: Examples) -> dict[str, Figures]:
    groups: dict[str, Figures] = {"dropped_strings": {}, "own_rendering": {}}
    for tally in dataset.stores.tokens.meta.findings:
        figures = {"count": tally.count, "example": tally.example, "first": tally.first}
        if tally.is_dropped:
            figures |= {"supervised": tally.supervised, "advice": tally.advice}
        groups["dropped_strings" if tally.is_dropped else "own_rendering"][tally.kind] = figures
    return groups


LOSSES = ("dropped", "rejected", "filtered", "duplicates", "not_sampled")


def fates(dataset: Examples, counted: Statistics) -> list[dict[str, Any]]:
    """For each source: `read`, and the splits and LOSSES that add up to it. A split counts what has a row."""
    accounts = []
    for number, source in enumerate(dataset.stores.sample.meta.sources):
        placed = {name: counted.placed[number, split] for split, name in enumerate(SPLITS)}
        losses = {"dropped": source.records.kept - sum(placed.values())}
        losses |= {name: getattr(source.records, name) for name in LOSSES[1:]}
        accounts.append({"source": source.name, "read": source.records.read, **placed, **losses})
    return accounts
