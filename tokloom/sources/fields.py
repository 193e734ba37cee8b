"""Decides from their names which of a row's fields is the text, the image, the conversation and so on."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple

from tokloom.core.errors import RecordError
from tokloom.core.settings import Fields
from tokloom.sources.layout import FileLayout

# The usual names of each role, as `plain_name` gives them. An earlier group wins over a later one.
NAMES = {
    "text": (
        "text caption captions",
        "content comment sentence sentences raw description txt document story article body code alttext",
    ),
    "image": (
        "image images img imgs",
        "imagepath imagepaths imagename imagefile imagefilename imgpath jpg png webp",
    ),
    "split": ("split",),
    "conversation": ("conversations conversation messages", "dialog dialogue chat turns texts"),
    "prompt": ("instruction", "prompt question query problem", "input inputs"),
    "answer": ("output response answer completion", "outputs solution target targets"),
    "system": ("system systemprompt",),
    "tools": ("tools functions",),
    "context": ("input context",),
    "history": ("history",),
    "folder": ("filepath",),
    "media": ("video videos audio audios",),
}
# Names that also occur beside plain documents, so that the values decide whether they name images.
MAYBE_IMAGE = (
    "filename",
    "filenames",
    "file",
    "path",
    "filepath",
    "photo",
    "picture",
    "imageid",
    "imageurl",
    "url",
)
_GROUPS = {role: [frozenset(group.split()) for group in groups] for role, groups in NAMES.items()}
USUAL = frozenset(MAYBE_IMAGE).union(*(group for groups in _GROUPS.values() for group in groups))


class Roles(NamedTuple):
    """The keys that may play each role. A row has a conversation, or a prompt and an answer, or a text."""

    text: tuple[str, ...]
    image: tuple[str, ...]
    split: tuple[str, ...]
    conversation: tuple[str, ...]
    prompt: tuple[str, ...]
    answer: tuple[str, ...]
    system: tuple[str, ...]
    tools: tuple[str, ...]
    context: tuple[str, ...]
    history: tuple[str, ...]
    folder: tuple[str, ...]
    media: tuple[str, ...]
    document: str | None  # the text's key, where no other role is played
    numbered: bool  # `text` is caption_1, caption_2 and so on, each a record


class Ambiguous(RecordError):
    pass


def two_readings(keys: Iterable[str], role: str, layout: FileLayout) -> str:
    both = " and ".join(f'"{key}"' for key in keys)
    return f"two readings: {both} could each be the {role}; set {layout.option(f'fields.{role}')}"


def plain_name(key: str) -> str:
    return re.sub(r"[\W_]", "", key.casefold())


@lru_cache(maxsize=256)
def roles(keys: tuple[str, ...], fields: Fields, text_only: bool) -> Roles:
    names = {key: plain_name(key) for key in keys}
    given = {role: name for role in fields.__struct_fields__ if (name := getattr(fields, role))}
    taken = set(map(plain_name, given.values()))

    def named(wanted: Iterable[str]) -> tuple[str, ...]:
        return tuple(key for key, name in names.items() if name in wanted)

    def find(role: str) -> tuple[str, ...]:
        if role in given:
            return (given[role],) if given[role] in names else named({plain_name(given[role])})
        return next(filter(None, (named(group - taken) for group in _GROUPS[role])), ())

    keys_of = {role: find(role) if role == "text" or not text_only else () for role in NAMES}
    if text_only and "text" not in given:
        keys_of["text"] = named({"text"}) or keys_of["text"]
    if given.keys() & {"text", "prompt", "answer"} and "conversation" not in given:
        keys_of["conversation"] = ()
    asked = given.keys() & {"prompt", "answer"}
    overruled = given.keys() & {"text", "conversation"} and not asked
    if overruled or not (keys_of["prompt"] and keys_of["answer"]):
        keys_of["prompt"] = keys_of["answer"] = ()
    if keys_of["image"] and not keys_of["text"] and not keys_of["answer"] and "text" not in given:
        keys_of["text"] = named({"prompt"})
    if asked or "conversation" in given:
        keys_of["text"] = ()
    keys_of["context"] = tuple(key for key in keys_of["context"] if key not in keys_of["prompt"])
    keys_of["folder"] = keys_of["folder"] if named({"filename"}) == keys_of["image"] else ()
    several = tuple(key for key, name in names.items() if re.fullmatch(r"caption\d+", name))
    if numbered := bool(several and not keys_of["text"] and not given.keys() - {"image", "split"}):
        keys_of["text"] = several
    alone = not numbered and sum(map(len, keys_of.values())) == len(keys_of["text"]) == 1
    return Roles(**keys_of, document=keys_of["text"][0] if alone else None, numbered=numbered)


def pick(row: dict[str, Any], keys: tuple[str, ...], role: str, layout: FileLayout) -> Any:
    """A role's value, or None. Two fields may play it as long as they do not disagree."""
    if len(keys) < 2:
        return row[keys[0]] if keys else None
    filled = [key for key in keys if row[key] not in (None, "", [])]
    if any(row[key] not in (row[filled[0]], [row[filled[0]]]) for key in filled):
        raise Ambiguous(two_readings(map(str.strip, filled), role, layout))
    return row[(filled or keys)[0]]
