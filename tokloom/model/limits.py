"""What a model can be trained on, how long its rows may be, and whether examples may share one."""

from msgspec.structs import replace

from tokloom.core.errors import UserError
from tokloom.core.settings import LONG_ROW, SHORT_ROW, PackSettings
from tokloom.core.terminal import log
from tokloom.media.clip_encoding import ClipModel
from tokloom.media.image.encoding import Encoding, Processed
from tokloom.objectives.table import OBJECTIVES
from tokloom.tokenizer.model_types import LEAKING
from tokloom.tokenizer.profile import Profile
from tokloom.tokenizer.tokenizer import Loadable

OWN_MODEL = "to use only its tokenizer, for a model of your own, name it in tokenise.tokenizer instead"
_A_MODEL = {"decoder": "a decoder", "encoder": "an encoder", "encoder-decoder": "an encoder-decoder"}
_SUCH_AS = {"decoder": "Llama or Qwen", "encoder": "BERT", "encoder-decoder": "T5 or BART"}


def check_objective(name: str, loadable: Loadable, objective: str) -> None:
    """Only a decoder predicts the next token. Any model can give embeddings, or take a classifier's head."""
    profile = loadable.profile
    if objective == "auto":
        return
    kinds = OBJECTIVES[objective].models
    if profile.kind and kinds and profile.kind not in kinds:
        others = [other for other, one in OBJECTIVES.items() if not one.models or profile.kind in one.models]
        raise UserError(
            f"model: {name} is {_A_MODEL[profile.kind]}, and objective {objective} needs "
            f"{_A_MODEL[kinds[0]]}, such as {_SUCH_AS[kinds[0]]}. Name one; or set `objective` to "
            f"{' or '.join(others)}; or, {OWN_MODEL}"
        )
    if "encoder-decoder" in kinds and profile.modalities != ("text",) and not loadable.tokenizer.speech:
        raise UserError(
            f"model: {name} takes {profile.modalities[1]}, and objective {objective} gives it text"
        )
    if "encoder-decoder" in kinds and loadable.tokenizer.has_target_mode:
        raise UserError(
            f"model: {name} tokenises a target by its language, which is not supported; name a model like "
            "T5 or BART"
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


CHECK = "tokloom.check_packing(model, loader)"
UNPACKED = ("auto", "pad", "fixed")
_UNTESTED = f"is not known to keep packed examples apart; use pack.strategy: best if {CHECK} then passes"
_WHOLE_ROW = "ties images to a whole row, by its positions or its attention mask"


def check_rows(settings: PackSettings, processed: Processed) -> None:
    """Refuse rows that the model's own processor has no tensors for."""
    if settings.strategy not in UNPACKED and not processed.packable:
        raise UserError(
            f"pack.strategy: {processed.name} {_WHOLE_ROW}, so examples cannot share one; set it to auto"
        )
    if settings.overflow == "split" and (processed.counts_images or not processed.packable):
        raise UserError(f"pack.overflow: {processed.name} takes only whole examples; set it to stop or drop")


def settled(
    settings: PackSettings, profile: Profile, encoding: Encoding | None, clips: ClipModel | None = None
) -> tuple[PackSettings, str]:
    """The settings without `auto` and, if that means no packing, the reason."""
    why = ""
    if clips and clips.packing == "never":
        why = f"{clips.name} {_WHOLE_ROW.replace('images', 'clips')}"
        if settings.strategy not in UNPACKED or settings.overflow == "split":
            key, fix = ("overflow", "stop or drop") if settings.overflow == "split" else ("strategy", "auto")
            raise UserError(f"pack.{key}: {why}, so each row is one whole example; set it to {fix}")
    elif clips and clips.packing == "untested":
        why = f"this model {_UNTESTED}"
    if encoding and (processed := encoding.processed):
        check_rows(settings, processed)
        why = (why or f"this model {_UNTESTED}") if processed.packable else f"{processed.name} {_WHOLE_ROW}"
    if not profile.is_packable and (profile.leaks_through or not why):
        why = _why_unpackable(profile)
        # Documents that `concat` joins usually see each other, and an unknown type may well be safe.
        is_known = profile.leaks_through or not LEAKING.isdisjoint(profile.model_types)
        if is_known and settings.strategy not in (*UNPACKED, "concat"):
            log.warning(f"pack.strategy is {settings.strategy}, but {why}; set it to auto, or see {CHECK}")
    if settings.strategy != "auto":
        return settings, ""
    return replace(settings, strategy="pad" if why else "best"), why


def _why_unpackable(profile: Profile) -> str:
    if profile.leaks_through:
        return f"the model has {profile.leaks_through}, through which packed examples leak into each other"
    if leaking := [name for name in profile.model_types if name in LEAKING]:
        return f"packed examples leak into each other in a model of type {leaking[0]}"
    model = f"a model of type {profile.model_types[0]}" if profile.model_types else "a model without a type"
    return f"{model} {_UNTESTED}"
