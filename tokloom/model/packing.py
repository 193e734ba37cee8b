"""Settles `pack.strategy` for a model, since not every model keeps the examples of a row apart."""

from msgspec.structs import replace

from tokloom.core.errors import UserError
from tokloom.core.settings import PackSettings
from tokloom.core.terminal import log
from tokloom.text.model_types import LEAKING
from tokloom.text.profile import Profile
from tokloom.vision.encoding import Encoding
from tokloom.vision.processed import Processed

CHECK = "tokloom.check_packing(model, loader)"
UNPACKED = ("auto", "pad", "fixed")
_WHOLE_ROW = "ties images to a whole row, by its positions or its attention mask"


def check_rows(settings: PackSettings, processed: Processed) -> None:
    """Refuse rows that the model's own processor has no tensors for."""
    if settings.strategy not in UNPACKED and not processed.packable:
        raise UserError(
            f"pack.strategy: {processed.name} {_WHOLE_ROW}, so examples cannot share one; set it to auto"
        )
    if settings.overflow == "split" and (processed.counts_images or not processed.packable):
        raise UserError(f"pack.overflow: {processed.name} takes only whole examples; set it to stop or drop")


def settled(settings: PackSettings, profile: Profile, encoding: Encoding | None) -> tuple[PackSettings, str]:
    """The settings without `auto` and, if that means no packing, the reason."""
    why = ""
    if encoding and (processed := encoding.processed):
        check_rows(settings, processed)
        if processed.packable:
            fix = f"use pack.strategy: best if {CHECK} then passes"
            why = f"this model is not known to keep packed examples apart; {fix}"
        else:
            why = f"{processed.name} {_WHOLE_ROW}"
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
    return (
        f"{model} is not known to keep packed examples apart; use pack.strategy: best if {CHECK} then passes"
    )
