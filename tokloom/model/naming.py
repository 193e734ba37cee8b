"""Which model the settings name for the text, and whether it is also the one for the images."""

from typing import Any

from msgspec.structs import replace

from tokloom.core.settings import Settings
from tokloom.files import storage
from tokloom.files.hub import pinned_name
from tokloom.store.store import Store
from tokloom.text.official import Keys
from tokloom.text.resolve import resolve
from tokloom.text.tokenizer import Loadable


def named_tokenizer(settings: Settings, *, conversations: bool = False) -> Loadable:
    tokenise = replace(settings.tokenise, tokenizer=settings.model or settings.tokenise.tokenizer)
    return resolve(tokenise, Keys("model") if settings.model else Keys(), conversations=conversations)


def has_own_images(settings: Settings) -> bool:
    """Whether one model gives both the tokenizer and the image processing."""
    names = {settings.model or settings.tokenise.tokenizer, settings.model or settings.encode.model or ""}
    paths = {storage.absolute(name) if name and storage.is_local(name) else name for name in names}
    return len(paths) == 1 and settings.encode.encoder != "codes"


def has_pictured_conversations(records: Store[Any]) -> bool:
    return any(shard.summary.get("pictured") for shard in records.shards)


def shared_commit(settings: Settings) -> str | None:
    """The commit of a hub model that gives both the tokenizer and the image processing."""
    name = settings.model or settings.tokenise.tokenizer
    if not has_own_images(settings) or storage.is_local(name) or ":" in name:
        return None
    return pinned_name(name).partition("@")[2]
