"""What a model can be trained on, and how long its rows may be, by its profile."""

from tokloom.core.errors import UserError
from tokloom.core.settings import LONG_ROW, SHORT_ROW, PackSettings
from tokloom.core.terminal import log
from tokloom.objectives.table import OBJECTIVES
from tokloom.text.profile import Profile

OWN_MODEL = "to use only its tokenizer, for a model of your own, name it in tokenise.tokenizer instead"


def check_objective(name: str, profile: Profile, objective: str) -> None:
    """Only a decoder predicts the next token. Any model can give embeddings."""
    if profile.kind in (None, "decoder") or objective == "auto" or OBJECTIVES[objective].embeds:
        return
    raise UserError(
        f"model: {name} is an {profile.kind}, and objective {objective} needs a decoder, such as Llama or "
        f"Qwen. Name one; or, for an embedding model, set `objective: contrastive`; or, {OWN_MODEL}"
    )


def row_limit(profile: Profile) -> int | None:
    return None if profile.has_towers else profile.context


def check_max_len(name: str, profile: Profile, settings: PackSettings, *, is_model: bool) -> None:
    limit, max_len = row_limit(profile), settings.max_len
    if limit is None or max_len == "auto" or max_len <= limit:
        return
    problem = f"pack.max_len: {max_len:,} is above the context of {name}, which is {limit:,} tokens"
    if is_model:
        raise UserError(f"{problem}; set it to auto, or to {limit} at most; or, {OWN_MODEL}")
    log.warning(f"{problem}, so these rows are for another model with its tokenizer")


def auto_max_len(profile: Profile, longest: int) -> int:
    """The least power of two that holds the longest example, within the usual range and the context."""
    wanted = min(max(1 << (longest - 1).bit_length(), SHORT_ROW), LONG_ROW)
    return min(wanted, row_limit(profile) or wanted)
