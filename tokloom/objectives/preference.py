"""`preference`: a chosen and a rejected answer to one prompt, or one answer that is labelled good or bad."""

from collections.abc import Mapping

import numpy as np

from tokloom.chat.findings import SequenceIds
from tokloom.core.errors import RecordError, plural, require
from tokloom.objectives.objective import Columns, Counted, Limits, Objective, Tensors
from tokloom.store.record import Kind, RecordSequence


def _labels(sequences: list[RecordSequence], sides: list[SequenceIds], limits: Limits) -> list[SequenceIds]:
    """A side comes whole, since cutting it to an earlier exchange would leave only its prompt."""
    if _are_equal(sides):
        raise RecordError("equal sides: chosen and rejected have the same tokens")
    if not sequences[0].turns:
        sides = _after_shared_start(sides, limits.eos)
    elif len(sides) == 2 and not any(
        turn.supervised is False for one in sequences for turn in one.turns[one.prompt :]
    ):
        sides = _from_one_start(sides)
    sides = [_cut(side, limits.max_len) for side in sides]
    if _are_equal(sides):
        raise RecordError("equal sides after truncation: text_max_len ends before chosen and rejected differ")
    if not all(side.mask[1:].any() for side in sides):
        raise RecordError("nothing to learn: text_max_len ends before the answer")
    return sides


def _are_equal(sides: list[SequenceIds]) -> bool:
    return len(sides) == 2 and np.array_equal(sides[0].ids, sides[1].ids)


def _from_one_start(sides: list[SequenceIds]) -> list[SequenceIds]:
    """One answer's first token can merge with the prompt's last. The sides then differ from that token on."""
    starts = [int(side.mask.argmax()) for side in sides]
    for side, start in zip(sides, starts, strict=True):
        side.mask[min(starts) : start] = True
    return sides


def _after_shared_start(sides: list[SequenceIds], eos: int | None) -> list[SequenceIds]:
    """Two plain texts end with an EOS, and are supervised from where they differ."""
    first, second = (
        side.ids if eos is None or side.is_closed else np.append(side.ids, eos) for side in sides
    )
    length = min(len(first), len(second))
    differing = np.flatnonzero(first[:length] != second[:length])
    shared = max(int(differing[0]) if len(differing) else length, 1)
    return [
        SequenceIds(ids, np.arange(len(ids)) >= shared, sides[0].slots, moves=sides[0].moves)
        for ids in (first, second)
    ]


def _cut(side: SequenceIds, max_len: int | None) -> SequenceIds:
    ids = side.ids[:max_len]
    return side._replace(ids=ids, mask=side.mask[:max_len], cut=len(side.ids) - len(ids))


def _batch(roles: dict[str, Tensors], fields: Columns) -> Tensors:
    if "completion" not in roles:
        return roles
    return roles | {"label": require("torch", "torch").tensor(fields["label"])}


def _figures(counted: Counted) -> dict[str, int]:
    kind, lengths, _, fields, _ = counted
    if kind == Kind.LABELLED:
        good = sum(kept["label"] for kept in fields)
        return {"desirable": good, "undesirable": len(lengths.values) - good}
    chosen, rejected = lengths.values.reshape(-1, 2).T
    longer = {
        "chosen_longer": int((chosen > rejected).sum()),
        "rejected_longer": int((chosen < rejected).sum()),
    }
    return {"pairs": len(chosen), **longer}


def _describe(figures: Mapping[str, int]) -> str:
    if "desirable" in figures:
        return f"{figures['desirable']:,} desirable and {figures['undesirable']:,} undesirable answers"
    chosen, rejected = (
        figures[f"{role}_longer"] / max(figures["pairs"], 1) for role in ("chosen", "rejected")
    )
    pairs = plural(figures["pairs"], "pair")
    return f"of {pairs}, chosen is the longer in {chosen:.0%} and rejected in {rejected:.0%}"


PREFERENCE = Objective(
    roles=lambda kind, count: ["chosen", "rejected"] if kind == Kind.PAIR else ["completion"],
    labels=_labels,
    batch=_batch,
    figures=_figures,
    describe=_describe,
    fields=(
        "chosen",
        "rejected",
        "label",
        "conversation",
        "prompt",
        "answer",
        "reasoning",
        "system",
        "tools",
    ),
    train_on=("assistant", "last"),
    truncates=False,
)
