"""`prompt`: a conversation up to where the model is to answer, for reinforcement learning or generation."""

from tokloom.chat.findings import SequenceIds
from tokloom.core.errors import RecordError
from tokloom.objectives.objective import Limits, Objective
from tokloom.store.record import RecordSequence


def _labels(sequences: list[RecordSequence], prompts: list[SequenceIds], limits: Limits) -> list[SequenceIds]:
    """Neither end can be cut: one is the question, and the other the system prompt."""
    if limits.max_len is not None and len(prompts[0].ids) > limits.max_len:
        raise RecordError(f"prompt longer than text_max_len: {len(prompts[0].ids)} tokens")
    return prompts


PROMPTS = Objective(
    roles=lambda kind, count: ["prompt"],
    labels=_labels,
    batch=lambda roles, fields: roles["prompt"],
    figures=lambda counted: {"prompts": len(counted.examples)},
    fields=("conversation", "prompt", "system", "tools"),
    truncates=False,
    is_supervised=False,
    generates=True,
)
