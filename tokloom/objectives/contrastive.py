"""`contrastive`: an anchor, its positive and any negatives, for an embedding model."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from tokloom.chat.findings import SequenceIds
from tokloom.core.errors import RecordError, plural
from tokloom.core.settings import TokeniseSettings
from tokloom.objectives.objective import Limits, Objective
from tokloom.store.arrays import Ragged
from tokloom.store.record import Kind, RecordSequence
from tokloom.tokenizer.profile import Profile


def _roles(kind: Kind, count: int) -> list[str]:
    return ["anchor", "positive", *(f"negative_{number}" for number in range(1, count - 1))]


def _labels(sequences: list[RecordSequence], ids: list[SequenceIds], _: Limits) -> list[SequenceIds]:
    positive = ids[1]
    for negative in ids[2:]:
        if len(negative.slots) or len(positive.slots) or not np.array_equal(negative.ids, positive.ids):
            continue
        if negative.cut or positive.cut:
            why = "text_max_len ends before the positive and a negative differ"
            raise RecordError(f"equal sides after truncation: {why}")
        raise RecordError("equal sides: the positive and a negative have the same tokens")
    return [one._replace(mask=np.zeros_like(one.mask)) for one in ids]


def _prefixes(settings: TokeniseSettings, profile: Profile) -> tuple[str, str]:
    query, passage = profile.prefixes
    return settings.prefix or query, passage if settings.passage_prefix is None else settings.passage_prefix


def _figures(kind: Kind, lengths: Ragged, fields: Iterable[dict[str, Any]]) -> dict[str, int]:
    return {"anchors": len(lengths.lengths), "negatives": int((lengths.lengths - 2).sum())}


def _describe(figures: Mapping[str, int]) -> str:
    negatives = plural(figures["negatives"], "negative")
    return f"{plural(figures['anchors'], 'anchor')} with a positive, and {negatives}"


CONTRASTIVE = Objective(
    roles=_roles,
    labels=_labels,
    prefixes=_prefixes,
    figures=_figures,
    describe=_describe,
    fields=("anchor", "positive", "negative", "text", "prompt"),
    is_supervised=False,
    embeds=True,
)
