"""One file of a model, from its folder or the model hub. Only the answer "no such file" means absent."""

import os
from pathlib import Path

from tokloom.core.wording import first_line


class HubError(Exception):
    """The hub did not say whether the file exists. The message is the reason."""


def is_offline() -> bool:
    from huggingface_hub import constants

    return bool(constants.HF_HUB_OFFLINE)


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
