"""A record as the plain dict that a step of `filter.steps` gets, and the record that a changed dict means.

Only the keys that are made here can be rewritten: `text`, `messages`, or a prompt and the objective's roles.
"""

from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from tokloom.objectives.table import OBJECTIVES
from tokloom.store.record import (
    IMAGE,
    Kind,
    RecordSequence,
    Turn,
    decode_sequences,
    encode_sequences,
    marked_text,
)

ROLES = ("system", "user", "assistant", "tool")


class View(NamedTuple):
    kind: Kind
    objective: str

    def _named(self, text: str) -> list[tuple[str, RecordSequence]]:
        sequences = decode_sequences(self.kind, text)
        roles = OBJECTIVES[self.objective].roles(self.kind, len(sequences))
        return list(zip(roles or ["messages" if sequences[0].turns else "text"], sequences, strict=True))

    def of(self, text: str) -> dict[str, Any]:
        view = dict[str, Any]()
        for role, sequence in self._named(text):
            start = 0 if role == "messages" else sequence.prompt
            if start:
                view["prompt"] = list(map(_message, sequence.turns[:start]))
            view[role] = list(map(_message, sequence.turns[start:])) or sequence.text
        return view

    def stored(self, text: str, view: dict[str, Any]) -> str:
        """The stored text of the record `text` once it is as in `view`. Raises ValueError if it cannot be."""
        return encode_sequences(self.kind, [_sequence(view, *named) for named in self._named(text)])


def _sequence(view: dict[str, Any], role: str, old: RecordSequence) -> RecordSequence:
    if not old.turns:
        if not (_string(view, role).strip() or old.images or role == "text"):
            raise ValueError(f"an empty {role}")
        return replace(old, parts=(*old.parts[:-1], view[role]))
    if role == "messages":
        turns = _turns(view, role, old.turns)
        if old.prompt and len(turns) != len(old.turns):
            raise ValueError("another number of messages, which leaves open where the prompt ends")
        return replace(old, turns=turns)
    prompt = _turns(view, "prompt", old.turns[: old.prompt]) if old.prompt else ()
    return replace(old, turns=prompt + _turns(view, role, old.turns[old.prompt :]), prompt=len(prompt))


def _message(turn: Turn) -> dict[str, Any]:
    others = msgspec.json.decode(msgspec.json.encode(turn))
    del others["parts"]
    return {"role": turn.role, "content": marked_text(turn.parts), **others}


def _string(view: dict[str, Any], key: str) -> str:
    if not isinstance(text := view.get(key), str):
        raise ValueError(f"a {key} that is not a string")
    text.encode()  # fails for half of a surrogate pair
    return text


def _turns(view: dict[str, Any], key: str, before: tuple[Turn, ...]) -> tuple[Turn, ...]:
    messages = view[key]
    if not (messages and isinstance(messages, list) and all(isinstance(one, dict) for one in messages)):
        raise ValueError(f"{key} without a list of messages")
    unchanged, images = list(map(_message, before)), _images(before)
    turns = tuple(
        before[unchanged.index(message)] if message in unchanged else _turn(message, images > 0)
        for message in messages
    )
    if _images(turns) != images:
        raise ValueError(f"{key} with {_images(turns)} of <image> in place of {images}")
    return turns


def _images(turns: tuple[Turn, ...]) -> int:
    return sum(turn.parts.count(IMAGE) for turn in turns)


def _turn(message: dict[str, Any], has_images: bool) -> Turn:
    content = _string(message, "content")
    others = {key: value for key, value in message.items() if key != "content"}
    if unknown := [key for key in others if key not in Turn.__struct_fields__ or key == "parts"]:
        raise ValueError(f"a message with the unknown key {unknown[0]}")
    if message.get("role") not in ROLES:
        raise ValueError(f"a message whose role is not one of {', '.join(ROLES)}")
    texts = content.split("<image>") if has_images else [content]
    parts = [part for text in texts for part in ({"media": "image"}, text) if part != ""][1:]
    return msgspec.convert(others | {"parts": parts}, Turn)
