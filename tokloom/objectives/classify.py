"""`classify`: a text, a pair of texts or a conversation, with a class or a score."""

from collections import Counter
from collections.abc import Mapping

import numpy as np

from tokloom.chat.findings import SequenceIds
from tokloom.core.errors import plural, require, some
from tokloom.objectives.objective import Columns, Counted, Limits, Objective, Tensors
from tokloom.store.record import RecordSequence

COUNTED_CLASSES = 20  # with more, metrics.json would be mostly their counts


def _labels(sequences: list[RecordSequence], ids: list[SequenceIds], _: Limits) -> list[SequenceIds]:
    return [one._replace(mask=np.zeros_like(one.mask)) for one in ids]


def _batch(roles: dict[str, Tensors], fields: Columns) -> Tensors:
    """`labels` is int64 for classes and float32 for scores, by which transformers chooses the loss."""
    return roles["text"] | {"labels": require("torch", "torch").tensor(fields["label"])}


def _figures(counted: Counted) -> dict[str, int]:
    figures = {"records": len(counted.examples)}
    if 0 < len(counted.classes) <= COUNTED_CLASSES:
        counts = Counter(fields["label"] for fields in counted.fields)
        figures |= {f"class {name}": counts[number] for number, name in enumerate(counted.classes)}
    return figures


def _describe(figures: Mapping[str, int]) -> str:
    classes = [f"{count:,} of {name}" for name, count in figures.items() if name != "records"]
    return plural(figures["records"], "record") + (f": {some(classes, COUNTED_CLASSES)}" if classes else "")


def in_models_order(classes: tuple[str, ...], own: tuple[str, ...]) -> tuple[str, ...]:
    """A classifier's `own` classes keep their ids, if the data's are among them in any letter case."""
    spellings = {name.casefold(): name for name in classes}
    is_known = len(spellings) == len(classes) and spellings.keys() <= set(map(str.casefold, own))
    return tuple(spellings.get(name.casefold(), name) for name in own) if classes and is_known else classes


CLASSIFY = Objective(
    roles=lambda kind, count: ["text", "text_pair"][:count],
    labels=_labels,
    batch=_batch,
    prefixes=lambda settings, profile: (settings.prefix, ""),
    figures=_figures,
    describe=_describe,
    fields=("text", "text_pair", "label", "conversation", "prompt", "answer", "reasoning", "system", "tools"),
    models=(),
    joins=True,
    is_supervised=False,
)
