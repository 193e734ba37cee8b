"""`contrastive`: an anchor, its positive and any negatives, for an embedding model.

A record holds each text of its row once. It gives an example for each positive, with all the negatives.
"""

from collections.abc import Mapping

import numpy as np

from tokloom.chat.findings import SequenceIds
from tokloom.core.errors import RecordError, plural
from tokloom.core.settings import TokeniseSettings
from tokloom.objectives.objective import Counted, Limits, Objective
from tokloom.store.record import Kind, RecordSequence
from tokloom.tokenizer.profile import Profile


def _roles(kind: Kind, count: int) -> list[str]:
    return ["anchor", "positive", *(f"negative_{number}" for number in range(1, count - 1))]


def _positives(sequences: list[RecordSequence], count: int) -> int:
    return 1 + sum(bool(sequence.label) for sequence in sequences)


def _members(count: int, positives: int, number: int) -> list[int]:
    return [0, 1 + number, *range(1 + positives, count)]


def _labels(sequences: list[RecordSequence], ids: list[SequenceIds], _: Limits) -> list[SequenceIds]:
    first_negative = 1 + _positives(sequences, len(ids))
    positives = {one.ids.tobytes(): one for one in ids[1:first_negative] if not len(one.slots)}
    for negative in ids[first_negative:]:
        positive = positives.get(negative.ids.tobytes())
        if positive is None or len(negative.slots):
            continue
        if negative.cut or positive.cut:
            why = "text_max_len ends before the positive and a negative differ"
            raise RecordError(f"equal sides after truncation: {why}")
        raise RecordError("equal sides: the positive and a negative have the same tokens")
    return [one._replace(mask=np.zeros_like(one.mask)) for one in ids]


def _prefixes(settings: TokeniseSettings, profile: Profile) -> tuple[str, str]:
    query, passage = profile.prefixes
    return settings.prefix or query, passage if settings.passage_prefix is None else settings.passage_prefix


def _figures(counted: Counted) -> dict[str, int]:
    negatives = counted.lengths.lengths - 1 - counted.examples
    return {"anchors": int(counted.examples.sum()), "negatives": int(negatives.sum())}


def _describe(figures: Mapping[str, int]) -> str:
    negatives = plural(figures["negatives"], "negative")
    return f"{plural(figures['anchors'], 'anchor')} with a positive, and {negatives}"


CONTRASTIVE = Objective(
    roles=_roles,
    labels=_labels,
    prefixes=_prefixes,
    examples=_positives,
    members=_members,
    figures=_figures,
    describe=_describe,
    fields=("anchor", "positive", "negative", "text", "prompt"),
    models=(),
    is_supervised=False,
    embeds=True,
)
