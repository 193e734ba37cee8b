"""Where every record went: metrics.json, each source's account, and what deserves a warning."""

from typing import Any, NamedTuple

from msgspec.structs import asdict

from tokloom.core.settings import FilterSettings
from tokloom.core.terminal import plural
from tokloom.dataset.examples import Dataset
from tokloom.report.statistics import Statistics
from tokloom.store.ledger import SHOWN_FIELDS, Reason
from tokloom.store.record import SPLITS

# The shares from which a warning is given.
TRUNCATED, UNKNOWN, LOST, UNSUPERVISED, PADDING, FILTERED = 0.1, 0.01, 0.02, 0.02, 0.3, 0.5
LOSSES = ("dropped", "rejected", "filtered", "duplicates", "not_sampled")


class Advice(NamedTuple):
    finding: str
    key: str  # the parameter to change
    cure: str  # the fix, under the name that `show --json` gives it


def metrics(dataset: Dataset, counted: Statistics) -> dict[str, Any]:
    """The few figures by which experiments are compared."""
    packed, sources = dataset.pack.meta, dataset.stores.sample.meta.sources
    unused = {
        source.name: {
            field.name: {"count": field.count, "example": field.example, "advice": field.advice}
            for field in source.unused
        }
        for source in sources
        if source.unused
    }
    sampled, records = dataset.stores.sample, asdict(dataset.stores.sample.meta.records)
    if (
        "filtered.jsonl" not in sampled.manifest.files
    ):  # of the first release, whose metrics.json has to verify
        del records["filtered"]
    curation = {
        "filtered": {one.name: one.count for one in sampled.meta.filtered},
        "contaminated": sampled.meta.contaminated,
        "rewritten": sampled.meta.rewritten,
        "near_duplicates": sampled.meta.near_duplicates,
    }
    return {
        "records": records,
        **{name: figures for name, figures in curation.items() if figures},
        "text": {"tokens": counted.totals["tokens"], "truncated": counted.totals["truncated"]},
        "images": {"distinct": len(dataset.stores.images)},
        "pack": {
            "rows": packed.rows,
            "dropped": sum(reason.count for reason in packed.dropped),
            "padding": packed.padding,
        },
        **({dataset.stores.tokens.meta.objective: dict(counted.bundles)} if counted.bundles else {}),
        **({"unused_fields": unused} if unused else {}),
        **{name: kinds for name, kinds in _findings(dataset).items() if kinds},
    }


def objective_line(counted: Statistics) -> str:
    """What the records of an objective other than the next token hold."""
    figures = counted.bundles
    if "pairs" in figures:
        chosen, rejected = (
            figures[name] / max(figures["pairs"], 1) for name in ("chosen_longer", "rejected_longer")
        )
        pairs = plural(figures["pairs"], "pair")
        return f"of {pairs}, chosen is the longer in {chosen:.0%} and rejected in {rejected:.0%}"
    if "desirable" in figures:
        return f"{figures['desirable']:,} desirable and {figures['undesirable']:,} undesirable answers"
    if "anchors" in figures:
        negatives = plural(figures["negatives"], "negative")
        return f"{plural(figures['anchors'], 'anchor')} with a positive, and {negatives}"
    return plural(figures["prompts"], "prompt")


def _findings(dataset: Dataset) -> dict[str, dict[str, Any]]:
    groups: dict[str, dict[str, Any]] = {"dropped_strings": {}, "own_rendering": {}}
    for tally in dataset.stores.tokens.meta.findings:
        figures = {"count": tally.count, "example": tally.example, "first": tally.first}
        if tally.is_dropped:
            figures |= {"supervised": tally.supervised, "advice": tally.advice}
        groups["dropped_strings" if tally.is_dropped else "own_rendering"][tally.kind] = figures
    return groups


def fates(dataset: Dataset, counted: Statistics) -> list[dict[str, Any]]:
    """For each source: `read`, and the splits and LOSSES that add up to it. A split counts what has a row."""
    accounts = []
    for number, source in enumerate(dataset.stores.sample.meta.sources):
        placed = {name: counted.placed[number, split] for split, name in enumerate(SPLITS)}
        losses = {"dropped": source.records.kept - sum(placed.values())}
        losses |= {name: getattr(source.records, name) for name in LOSSES[1:]}
        accounts.append({"source": source.name, "read": source.records.read, **placed, **losses})
    return accounts


def warnings(dataset: Dataset, counted: Statistics) -> list[Advice]:
    packed, sampled, totals = dataset.pack.meta, dataset.stores.sample.meta, counted.totals
    records, images, tokens, advice = sampled.records, sampled.images, totals["tokens"], []

    def warn(count: int, of: int, limit: float, what: str, key: str, fix: str) -> None:
        if count and count >= limit * of:
            advice.append(Advice(f"{count:,} of {of:,} ({count / of:.0%}) {what}.", key, fix))

    unused = [field for source in sampled.sources for field in source.unused if field.warning]
    advice += [Advice(f"{field.finding}.", "source", field.advice) for field in unused[:SHOWN_FIELDS]]
    losses = (tally for tally in dataset.stores.tokens.meta.findings if tally.is_dropped)
    advice += [Advice(f"{tally.finding}.", tally.fix[0], f"set it to {tally.fix[1]}") for tally in losses]
    cut, truncated = totals["cut"], totals["truncated"]
    if truncated >= TRUNCATED * records.kept or cut >= TRUNCATED * (tokens + cut):
        what = f"text tokens were cut off, in {plural(truncated, 'record')}"
        warn(cut, tokens + cut, 0, what, "text_max_len", "raise it, or set null")
    unknown = sum(shard.summary.get("unknown", 0) for shard in dataset.stores.tokens.shards)
    fix = "choose one whose vocabulary covers this text"
    warn(unknown, tokens, UNKNOWN, "text tokens are the unknown token", "tokenise.tokenizer", fix)
    what, fix = "examples have nothing supervised", "give those records text, or set it to true"
    warn(totals["unsupervised"], counted.placed.total(), UNSUPERVISED, what, "pack.append_eos", fix)
    for dropped in packed.dropped[:5]:
        what = f"records were dropped: {dropped.reason}"
        warn(dropped.count, records.kept, LOST, what, *_drop_fix(dropped, dataset.stores.has_bundles))
    what, fix = "records were rejected", "check its format and fields against sample/rejected.jsonl"
    warn(records.rejected, records.read, LOST, what, "source", fix)
    for one in sampled.filtered:
        what, key = f"records were filtered by {one.name}", one.name.partition(" ")[0]
        key = key if key in FilterSettings.__struct_fields__ else "steps"
        warn(
            one.count,
            records.read,
            FILTERED,
            what,
            f"filter.{key}",
            "check its examples, and loosen it if need be",
        )
    advice += [Advice(f"{finding}.", key, "change it, or add data") for finding, key in packed.overused()]
    fix = "set it, with sample.own_splits: replace, to split afresh by image"
    warn(images.in_two_splits, images.distinct, 0, "images lie in two splits", "sample.val_share", fix)

    # With a few rows the last one's padding dominates, and no parameter would help.
    may_pack = not (
        dataset.stores.tokenizer.leaks_through or dataset.layout.processed or dataset.stores.has_bundles
    )
    if packed.padding >= PADDING and packed.rows >= 10 and may_pack:
        key, fix = "pack.strategy", "try best"
        if dataset.settings.strategy in ("best", "concat"):
            key, fix = "pack.max_len", "raise it, or pack.max_images"
        advice.append(Advice(f"{packed.padding:.0%} of all positions are padding.", key, fix))
    return advice


def _drop_fix(dropped: Reason, has_bundles: bool) -> tuple[str, str]:
    reason = dropped.reason
    if reason.startswith("an image longer"):
        return "image_max_len", "lower it, or raise pack.max_len"
    for key in ("pack.max_len", "pack.max_images"):
        if key in reason:
            return key, "raise it" if has_bundles else "raise it, or set pack.overflow: split"
    if reason.startswith("prompt longer"):
        return "text_max_len", "raise it, or set null, since a prompt is never cut"
    if "text_max_len" in dropped.first:
        return "text_max_len", "raise it, so that an answer is left to supervise"
    if reason == "nothing to learn" and not has_bundles:
        return (
            "tokenise.train_on",
            "set all, to supervise conversations that have no answer; or set objective: prompt",
        )
    if "template" in reason:
        return "tokenise.chat_template", "name one that takes these conversations"
    return "source", "fix the records in pack/dropped.jsonl"
