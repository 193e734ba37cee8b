"""Settles `pack.strategy` for a model, since not every model keeps the examples of a row apart."""

from msgspec.structs import replace

from tokloom.core.errors import UserError
from tokloom.core.settings import PackSettings
from tokloom.core.terminal import log
from tokloom.text.tokenizer import Tokenizer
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
        raise UserError(f"pack.overflow: {processed.name} takes only whole examples; set it to drop")


def settled(
    settings: PackSettings, tokenizer: Tokenizer, encoding: Encoding | None
) -> tuple[PackSettings, str]:
    """The settings without `auto` and, if that means no packing, the reason."""
    why = ""
    if encoding and (processed := encoding.processed):
        check_rows(settings, processed)
        if processed.packable:
            fix = f"use pack.strategy: best if {CHECK} then passes"
            why = f"this model is not known to keep packed examples apart; {fix}"
        else:
            why = f"{processed.name} {_WHOLE_ROW}"
    if tokenizer.leaks_through:
        why = f"the model has {tokenizer.leaks_through}, through which packed examples leak into each other"
        if settings.strategy not in UNPACKED:
            log.warning(f"pack.strategy is {settings.strategy}, but {why}; set it to auto, or see {CHECK}")
    if settings.strategy != "auto":
        return settings, ""
    return replace(settings, strategy="pad" if why else "best"), why
