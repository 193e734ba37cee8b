"""The workers' part of keeping related records in one split: hashes of each record's prompts.

A conversation has a prompt before each of its answers. The last is its *own*, and records with the same own
prompt are always related. The earlier ones are *openings*, through which a conversation is related to its own
beginning, and to others that start alike. `splitter.py` leaves out the openings that many have.
"""

from collections.abc import Iterator
from enum import IntEnum
from os.path import commonprefix

import msgspec
import numpy as np
from xxhash import xxh3_64, xxh3_64_intdigest

from tokloom.curation.measures import OpenPiece
from tokloom.runner.tasks import Output
from tokloom.store.record import Bundle, Conversation, Kind, Member, Turn

PROMPTS, LINKED_IMAGES = "prompts.npy", "linked_images.npy"
GREETING_BYTES = 16


class Role(IntEnum):
    OWN = 0  # also an anchor or a positive
    OPENING = 1
    GREETING = 2  # an opening so short, like "Hi", that only a record which ends there is related through it


Keyed = list[tuple[int, Role]]


def hash_prompts(piece: OpenPiece) -> Output:
    """PROMPTS is uint64 (n, 4): a record's row, a key, its Role, and the key of that record's own prompt.

    A record's keys come in the order in which they may draw its split. LINKED_IMAGES is int32 (N,): so many
    of a contrastive record's images are those of its anchor and its positive; -1 for other records.
    """
    count = piece.surveyed.result.shard.entries
    rows, linked = list[tuple[int, ...]](), np.full(count, -1, np.int32)
    for row, (kind, text) in enumerate(
        piece.records if piece.surveyed.result.shard.summary["prompts"] else ()
    ):
        if kind < Kind.CONVERSATION:
            continue
        if kind == Kind.CONVERSATION:
            keyed = _of_turns(msgspec.json.decode(text, type=Conversation).turns)
        else:
            members = msgspec.json.decode(text, type=Bundle).members
            keyed = _of_bundle(Kind(kind), members)
            if kind == Kind.CONTRASTIVE:
                linked[row] = members[0].images + members[1].images
        own = next((key for key, role in keyed if role == Role.OWN), None) or _hash(text)
        rows += [(row, key, role, own) for key, role in keyed]
    return Output(count, {PROMPTS: np.array(rows, np.uint64).reshape(-1, 4), LINKED_IMAGES: linked})


def _of_bundle(kind: Kind, members: tuple[Member, ...]) -> Keyed:
    """Negatives are other records' positives, so they would join all records into one group."""
    if kind == Kind.CONTRASTIVE:
        return [(_hash(member.text), Role.OWN) for member in (members[1], members[0]) if not member.images]
    if talk := members[0].conversation:
        return _of_turns(talk.turns[: talk.prompt or None])
    # Of two plain texts, the prompt is the lines, or else the words, that both start with.
    shared = commonprefix([member.text for member in members])  # noqa: RUF071
    prompt = shared.rpartition("\n" if "\n" in shared.strip() else " ")[0]
    opening = [] if _is_greeting(prompt) else [(_hash(prompt), Role.OPENING)]
    return [*opening, (_hash(members[0].text), Role.OWN)]


def _of_turns(turns: tuple[Turn, ...]) -> Keyed:
    """A question is also an opening without its system prompt, which may or may not hold the task."""
    keyed = list(_prompts(turns))
    if any(turn.role == "system" for turn in turns):
        bare = _prompts(tuple(turn for turn in turns if turn.role != "system"), own=False)
        keyed = [(key, role) for key, role in bare if role == Role.OPENING] + keyed
    return keyed


def _prompts(turns: tuple[Turn, ...], own: bool = True) -> Iterator[tuple[int, Role]]:
    """Those before the first image. From there on, the image relates the records.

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
        if None in turn.parts:
            return
        text = "".join(filter(None, turn.parts)).strip()
        digest.update(
            msgspec.json.encode([turn.role, text, [(call.name, call.arguments) for call in turn.calls]])
        )
        if is_greeting and turn.role == "user":
            is_greeting = _is_greeting(asked := asked + text)
        if own and at == last:
            yield digest.intdigest(), Role.OWN
        elif at in ends:
            yield digest.intdigest(), Role.GREETING if is_greeting else Role.OPENING


def _is_greeting(text: str) -> bool:
    return len(text.strip().encode()) <= GREETING_BYTES and not any(map(str.isdigit, text))


def _hash(text: str) -> int:
    return xxh3_64_intdigest(text.strip().encode())
