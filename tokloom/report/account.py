"""Where every record went: each source's account, and what the records of an objective hold."""

from typing import Any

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
