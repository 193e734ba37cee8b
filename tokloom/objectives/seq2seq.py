"""`seq2seq`: an input for the encoder, and a target that is the decoder's labels."""

import numpy as np

from tokloom.chat.findings import SequenceIds
from tokloom.objectives.objective import Columns, Limits, Objective, Tensors
from tokloom.store.record import RecordSequence


def _labels(sequences: list[RecordSequence], ids: list[SequenceIds], _: Limits) -> list[SequenceIds]:
    given, target = ids
    return [given._replace(mask=np.zeros_like(given.mask)), target]


def _batch(roles: dict[str, Tensors], fields: Columns) -> Tensors:
    """The model shifts the labels into its decoder's input."""
    given, names = roles["input"], ["input_ids", "attention_mask"]
    if "input_features" in given:  # with a mask only if the feature extractor has given one
        names = ["input_features", *names[1:] * (given["attention_mask"].shape != given["input_ids"].shape)]
    encoder = {name: given[name] for name in names}
    return encoder | {"labels": roles["target"]["labels"]}


SEQ2SEQ = Objective(
    roles=lambda kind, count: ["input", "target"],
    labels=_labels,
    batch=_batch,
    prefixes=lambda settings, profile: (settings.prefix, ""),
    fields=("input", "target", "text", "conversation", "prompt", "answer", "system"),
    models=("encoder-decoder",),
    is_causal=False,
)
