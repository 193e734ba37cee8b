"""What a record of any kind says, as plain text for the filters and for de-duplication."""

import msgspec

from tokloom.store.record import Bundle, Conversation, Kind, Turn


def whole_text(kind: int, text: str, *, system: bool = True) -> str:
    """Every message, on lines of their own. A prompt that two answers share is there once."""
    return "\n".join(text_parts(kind, text, system=system))


def text_parts(kind: int, text: str, *, system: bool = True) -> list[str]:
    """One text, or for a bundle its prompt and then each of its sequences."""
    if kind < Kind.CONVERSATION:
        return [text]
    if kind == Kind.CONVERSATION:
        return [_spoken(msgspec.json.decode(text, type=Conversation).turns, system)]
    members = msgspec.json.decode(text, type=Bundle).members
    talks = [member.conversation for member in members if member.conversation]
    if not talks:
        return [member.text for member in members]
    prompts = [talks[0].turns[: talks[0].prompt]] if talks[0].prompt else []
    return [_spoken(turns, system) for turns in (*prompts, *(talk.turns[talk.prompt :] for talk in talks))]


def _spoken(turns: tuple[Turn, ...], system: bool) -> str:
    strings: list[str | None] = []
    for turn in turns:
        if system or turn.role != "system":
            strings += [turn.reasoning, *turn.parts]
            strings += [f"{call.name} {msgspec.json.encode(call.arguments).decode()}" for call in turn.calls]
    return "\n".join(filter(None, strings))
