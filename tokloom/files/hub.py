"""One file of a model, from its folder or the model hub. Only the answer "no such file" means absent."""

import os
import re
from contextlib import suppress
from pathlib import Path

from tokloom.core.errors import first_line


class HubError(Exception):
    """The hub did not say whether the file exists. The message is the reason."""


def is_offline() -> bool:
    from huggingface_hub import constants

    return bool(constants.HF_HUB_OFFLINE)


def commit_of(model: str, revision: str | None = None) -> str | None:
    """The commit that a hub name stands for: the one in the hub's cache, or else the newest.

    Every file is then asked for by that commit, which leaves the cache's own choice as it is. If the hub
    does not say, this gives `revision` back, and asking for a file gives the reason.
    """
    if re.fullmatch("[0-9a-f]{40}", revision or ""):
        return revision
    from huggingface_hub import constants

    with suppress(OSError):
        folder = f"models--{model.replace('/', '--')}"
        return Path(constants.HF_HUB_CACHE, folder, "refs", revision or "main").read_text().strip()
    with suppress(HubError):
        for name in ("config.json", "tokenizer_config.json", "tokenizer.json", "preprocessor_config.json"):
            if path := model_file(model, name, revision):
                return path.parent.name
    return revision


def pinned_name(name: str) -> str:
    """A hub name or NAME@REVISION, as NAME@COMMIT."""
    model, _, revision = name.partition("@")
    return "@".join(filter(None, [model, commit_of(model, revision or None)]))


def model_file(model: str, name: str, revision: str | None = None, *, fresh: bool = False) -> Path | None:
    """The file's local path, or None if the model has no such file. `model` is a folder or a hub name.

    What the hub's cache knows, also that a file does not exist, is taken at once or, with `fresh`, only if
    the hub fails. A mirror of the hub may give None for a model that does not exist.
    """
    if os.path.isdir(model):
        return path if os.path.lexists(path := Path(model, name)) else None
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    cached = None
    try:
        cached = try_to_load_from_cache(model, name, revision=revision)
        if fresh or not cached:
            cached = hf_hub_download(model, name, revision=revision)
    except errors.RemoteEntryNotFoundError:
        return None
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError) as error:
        raise HubError(first_line(error)) from error
    except Exception as error:  # the hub's client and its HTTP library each have kinds of their own
        # A mirror's 404 lacks the header by which the client knows a missing file.
        cause = error.__cause__ or error
        if any(getattr(getattr(link, "response", None), "status_code", 0) == 404 for link in (error, cause)):
            return None
        if not cached:
            raise HubError(first_line(cause)) from error
    return Path(cached) if isinstance(cached, str) else None
