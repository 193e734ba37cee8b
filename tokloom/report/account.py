"""Where every record went: each source's account, and what the records of an objective hold."""

from typing import Any

from tokloom.core.wording import plural
from tokloom.dataset.examples import Dataset
from tokloom.report.statistics import Statistics
from tokloom.store.record import SPLITS

LOSSES = ("dropped", "rejected", "filtered", "duplicates", "not_sampled")


def fates(dataset: Dataset, counted: Statistics) -> list[dict[str, Any]]:
    """For each source: `read`, and the splits and LOSSES that add up to it. A split counts what has a row."""
    accounts = []
    for number, source in enumerate(dataset.stores.sample.meta.sources):
        placed = {name: counted.placed[number, split] for split, name in enumerate(SPLITS)}
        losses = {"dropped": source.records.kept - sum(placed.values())}
        losses |= {name: getattr(source.records, name) for name in LOSSES[1:]}
        accounts.append({"source": source.name, "read": source.records.read, **placed, **losses})
    return accounts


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
