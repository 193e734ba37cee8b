"""The workers' part of keeping related records in one split: hashes of each record's prompts.

A conversation has a prompt before each of its answers. The last is its *own*, and records with the same own
prompt are always related. The earlier ones are *openings*, through which a conversation is related to its own
beginning, and to others that start alike. `splits.py` leaves out the openings that many have.
"""

from collections.abc import Iterator
from enum import IntEnum
from os.path import commonprefix

import msgspec
import numpy as np
from xxhash import xxh3_64, xxh3_64_intdigest

from tokloom.curation.batch import RecordBatch
from tokloom.runner.cache import Output
from tokloom.store.record import Kind, RecordSequence, Turn, decode_sequences, media_in, text_of

PROMPTS, LINKED_IMAGES = "prompts.npy", "linked_images.npy"
GREETING_BYTES = 16


class PromptRole(IntEnum):
    OWN = 0  # also an anchor or a positive
    OPENING = 1
    GREETING = 2  # an opening so short, like "Hi", that only a record which ends there is related through it


Keyed = list[tuple[int, PromptRole]]


def hash_prompts(batch: RecordBatch) -> Output:
    """PROMPTS is uint64 (n, 4): a record's row, a key, its PromptRole, and that record's own prompt's key.

    A record's keys come in the order in which they may draw its split. LINKED_IMAGES is int32 (N,): so many
    of a contrastive record's images are those of its anchor and its positive; -1 for other records.
    """
    count = len(batch.table)
    rows, linked = list[tuple[int, ...]](), np.full(count, -1, np.int32)
    for row, (kind, text) in enumerate(batch.records):
        if kind < Kind.CONVERSATION:
            continue
        sequences = decode_sequences(kind, text)
        keyed = _of_sequences(kind, sequences)
        if kind == Kind.CONTRASTIVE:
            linked[row] = sum(len(sequence.media) for sequence in _anchored(sequences))
        own = next((key for key, role in keyed if role == PromptRole.OWN), None) or _hash(text)
        rows += [(row, key, role, own) for key, role in keyed]
    return Output(count, {PROMPTS: np.array(rows, np.uint64).reshape(-1, 4), LINKED_IMAGES: linked})


def _anchored(sequences: list[RecordSequence]) -> list[RecordSequence]:
    """The positives, then the anchor. Negatives are others' positives, and would join all records."""
    return [sequences[1], *(sequence for sequence in sequences[2:] if sequence.label), sequences[0]]


def _of_sequences(kind: int, sequences: list[RecordSequence]) -> Keyed:
    if kind == Kind.CONTRASTIVE:
        return [(_hash(one.text), PromptRole.OWN) for one in _anchored(sequences) if not one.media]
    if turns := sequences[0].turns:
        return _of_turns(turns if kind == Kind.CONVERSATION else turns[: sequences[0].prompt or None])
    if sequences[0].media:  # which relate it to others
        return []
    if kind == Kind.SEQ2SEQ or len(sequences) == 1:
        return [(_hash(sequences[0].text), PromptRole.OWN)]
    if (
        kind == Kind.CLASSIFIED
    ):  # a pair is the same in either order, and related to others through its first text
        both = "\n".join(sorted(sequence.text.strip() for sequence in sequences))
        return [(_hash(sequences[0].text), PromptRole.OPENING), (_hash(both), PromptRole.OWN)]
    # Of two plain texts, the prompt is the lines, or else the words, that both start with.
    shared = commonprefix([sequence.text for sequence in sequences])  # noqa: RUF071
    prompt = shared.rpartition("\n" if "\n" in shared.strip() else " ")[0]
    opening = [] if _is_greeting(prompt) else [(_hash(prompt), PromptRole.OPENING)]
    return [*opening, (_hash(sequences[0].text), PromptRole.OWN)]


def _of_turns(turns: tuple[Turn, ...]) -> Keyed:
    """A question is also an opening without its system prompt, which may or may not hold the task."""
    keyed = list(_prompts(turns))
    if any(turn.role == "system" for turn in turns):
        bare = _prompts(tuple(turn for turn in turns if turn.role != "system"), own=False)
        keyed = [(key, role) for key, role in bare if role == PromptRole.OPENING] + keyed
    return keyed


def _prompts(turns: tuple[Turn, ...], own: bool = True) -> Iterator[tuple[int, PromptRole]]:
    """Those before the first medium. From there on, that relates the records.

    Reasoning does not count, since a later beginning of the same conversation often lacks it.
    """
    digest, asked, is_greeting = xxh3_64(), "", True
    ends = {
        at
        for at, turn in enumerate(turns)
        if turn.role in ("user", "tool") and (at + 1 == len(turns) or turns[at + 1].role == "assistant")
    }
    last = max(ends, default=len(turns) - 1)
    for at, turn in enumerate(turns[: last + 1]):
        if media_in(turn.parts):
            return
        text = text_of(turn.parts).strip()
        digest.update(
            msgspec.json.encode([turn.role, text, [(call.name, call.arguments) for call in turn.calls]])
        )
        if is_greeting and turn.role == "user":
            is_greeting = _is_greeting(asked := asked + text)
        if own and at == last:
            yield digest.intdigest(), PromptRole.OWN
        elif at in ends:
            yield digest.intdigest(), PromptRole.GREETING if is_greeting else PromptRole.OPENING


def _is_greeting(text: str) -> bool:
    return len(text.strip().encode()) <= GREETING_BYTES and not any(map(str.isdigit, text))


def _hash(text: str) -> int:
    return xxh3_64_intdigest(text.strip().encode())
