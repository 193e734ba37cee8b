"""Reads format 1. No file is rewritten: what a store holds is converted when it is read.

In format 1 a record of several sequences was one JSON object of `members`, and null stood for an image. Only
such records had `sequences` in the token store, and a caption's images had no slots.
"""

from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from tokloom.store.arrays import Array, Ragged, offsets_of
from tokloom.store.manifest import Manifest
from tokloom.store.record import CONTENT, IMAGE, Kind, RecordSequence, encode_sequences
from tokloom.store.tables import numbers, table


def upgraded_meta(manifest: Manifest) -> dict[str, Any]:
    meta = manifest.meta
    if manifest.kind == "tokenise" and not meta.get("profile"):
        facts = meta["tokenizer"]
        profile = {
            "modalities": ["text", "image"] if facts.get("has_images") else ["text"],
            "is_jina": facts.get("is_jina", False),
            "leaks_through": facts.get("leaks_through"),
        }
        meta = meta | {"profile": profile}
    if manifest.kind == "tokenise" and meta.get("objective") == "preference":
        meta = meta | {"prefix": ""}  # which was stored, but not used
    if manifest.kind == "export/being_vl" and not meta.get("lines"):
        meta = meta | {"lines": dict.fromkeys(manifest.files, meta["records"]["written"])}
    return meta


def upgraded_records(records: pa.Table) -> pa.Table:
    columns = {"fields": pa.nulls(len(records), pa.large_string())}
    columns |= {name: records[name] for name in records.schema.names}
    kinds = numbers(records["kind"])
    if (kinds >= Kind.CONVERSATION).any():
        columns["text"] = list(map(_text, kinds.tolist(), records["text"].to_pylist()))
    return table(CONTENT, columns)


def _text(kind: int, text: str) -> str:
    if kind < Kind.CONVERSATION:
        return text
    stored = msgspec.json.decode(text)
    members = [{"conversation": stored}] if kind == Kind.CONVERSATION else stored["members"]
    return encode_sequences(kind, [_sequence(member, stored.get("label")) for member in members])


def _sequence(member: dict[str, Any], label: bool | None) -> RecordSequence:
    if "conversation" not in member:
        return RecordSequence.plain(member.get("text", ""), [IMAGE] * member.get("images", 0))
    for turn in member["conversation"]["turns"]:
        turn["parts"] = [{"media": "image"} if part is None else part for part in turn["parts"]]
    return msgspec.convert(member["conversation"] | {"label": label}, RecordSequence)


def sequences_and_slots(
    kinds: Array, images: Array, lengths: Array, cut: Array, stored: Ragged | None, head: int
) -> tuple[Ragged, Ragged]:
    """For a shard with one sequence in each record. `stored` has the slots of its conversations."""
    if stored:
        images = np.where(kinds == Kind.CONVERSATION, stored.lengths, images)
    slots = np.full(images.sum(), head, np.int64)
    if stored:
        slots[np.repeat(kinds == Kind.CONVERSATION, images)] = stored.values
    sequences = np.column_stack([lengths, images, kinds, cut]).astype(np.int64)
    return Ragged(sequences, np.arange(len(kinds) + 1)), Ragged(slots, offsets_of(images))
