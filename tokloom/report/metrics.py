"""The few figures by which experiments are compared."""

from typing import Any

import numpy as np

from tokloom.dataset.examples import Dataset
from tokloom.store.store import Store


def metrics(dataset: Dataset, sampled: Store) -> dict[str, Any]:
    tokens, packed = dataset.stores.tokens, dataset.pack.meta
    total = sum(int(tokens.ragged(at, "ids").offsets[-1]) for at in range(len(tokens.shards)))
    return {
        "records": sampled.meta["records"],
        "text": {"tokens": total, "truncated": int(np.count_nonzero(tokens.column("cut")))},
        "images": {"distinct": len(dataset.stores.images)},
        "pack": {
            "rows": packed["rows"],
            "dropped": sum(kind["count"] for kind in packed["dropped"]),
            "padding": packed["padding"],
        },
    }
