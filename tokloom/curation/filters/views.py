"""A record as the plain dict that a step of `filter.steps` gets, and the record that a changed dict means.

Only the keys that are made here can be rewritten: `text`, `messages`, or a bundle's prompt and roles.
"""

from typing import Any

import msgspec
from msgspec.structs import replace

from tokloom.store.record import Bundle, Conversation, Kind, Member, Turn

IMAGE = "<image>"
ROLES = ("system", "user", "assistant", "tool")


def view_of(kind: int, text: str) -> dict[str, Any]:
    if kind < Kind.CONVERSATION:
        return {"text": text}
    if kind == Kind.CONVERSATION:
        return {"messages": list(map(_message, msgspec.json.decode(text, type=Conversation).turns))}
    members, view = msgspec.json.decode(text, type=Bundle).members, dict[str, Any]()
    for role, member in zip(Kind(kind).roles(len(members)), members, strict=True):
        if (talk := member.conversation) and talk.prompt:
            view["prompt"] = list(map(_message, talk.turns[: talk.prompt]))
        view[role] = list(map(_message, talk.turns[talk.prompt :])) if talk else member.text
    return view


def _message(turn: Turn) -> dict[str, Any]:
    others = msgspec.json.decode(msgspec.json.encode(turn))
    del others["parts"]
    return {"role": turn.role, "content": "".join(IMAGE if p is None else p for p in turn.parts), **others}


def text_of(kind: int, text: str, view: dict[str, Any]) -> str:
    """The stored text of the record `text` once it is as in `view`. Raises ValueError if it cannot be."""
    if kind < Kind.CONVERSATION:
        return _string(view, "text")
    if kind == Kind.CONVERSATION:
        talk = msgspec.json.decode(text, type=Conversation)
        turns = _turns(view, "messages", talk.turns)
        if talk.prompt and len(turns) != len(talk.turns):
            raise ValueError("another number of messages, which leaves open where the prompt ends")
        return msgspec.json.encode(replace(talk, turns=turns)).decode()
    bundle = msgspec.json.decode(text, type=Bundle)
    named = zip(Kind(kind).roles(len(bundle.members)), bundle.members, strict=True)
    return msgspec.json.encode(replace(bundle, members=tuple(_member(view, *one) for one in named))).decode()


def _member(view: dict[str, Any], role: str, member: Member) -> Member:
    if not (talk := member.conversation):
        if not (_string(view, role).strip() or member.images):
            raise ValueError(f"an empty {role}")
        return replace(member, text=view[role])
    prompt = _turns(view, "prompt", talk.turns[: talk.prompt]) if talk.prompt else ()
    turns = _turns(view, role, talk.turns[talk.prompt :])
    return replace(member, conversation=replace(talk, turns=prompt + turns, prompt=len(prompt)))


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
        raise ValueError(f"{key} with {_images(turns)} of {IMAGE} in place of {images}")
    return turns


def _images(turns: tuple[Turn, ...]) -> int:
    return sum(turn.parts.count(None) for turn in turns)


def _turn(message: dict[str, Any], has_images: bool) -> Turn:
    content = _string(message, "content")
    others = {key: value for key, value in message.items() if key != "content"}
    if unknown := [key for key in others if key not in Turn.__struct_fields__ or key == "parts"]:
        raise ValueError(f"a message with the unknown key {unknown[0]}")
    if message.get("role") not in ROLES:
        raise ValueError(f"a message whose role is not one of {', '.join(ROLES)}")
    texts = content.split(IMAGE) if has_images else [content]
    parts = [part for text in texts for part in (None, text) if part != ""][1:]
    return msgspec.convert(others | {"parts": parts}, Turn)
