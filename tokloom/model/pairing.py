"""Refuses conversations whose tokenizer is one vision model's, and whose images are processed as another's.

No model would know the tokens that result. A text model's tokenizer, a bare vision tower, codes and patches
without a model are all put together on purpose.
"""

from tokloom.core.errors import UserError
from tokloom.core.settings import EncodeSettings, Settings
from tokloom.model.choice import choose
from tokloom.model.naming import has_own_images
from tokloom.text.template import IMAGE_MARKUP
from tokloom.text.tokenizer import Loadable
from tokloom.vision.checkpoint import Checkpoint, NoFamily
from tokloom.vision.encoder_table import encoder_of
from tokloom.vision.encoders import Encoder
from tokloom.vision.families.table import FAMILIES


def text_around_image(settings: Settings) -> tuple[str, str]:
    """What the model's own processor writes before and after an image, where it runs."""
    processed = choose(settings).encoder.encoding.processed if has_own_images(settings) else None
    return processed.around if processed else ("", "")


def check_pairing(settings: Settings, loadable: Loadable) -> str | None:
    """For conversations with images. Returns a warning where the pair may or may not be meant."""
    if settings.model or settings.encode.encoder == "codes" or has_own_images(settings):
        return None
    name, other = settings.tokenise.tokenizer, settings.encode.model
    # A vision model's tokenizer may have been saved without its processor.
    template = "" if settings.tokenise.chat_template else loadable.tokenizer.chat_template or ""
    markups = [markup for markup in IMAGE_MARKUP if markup in template]
    if not (loadable.profile.has_images or markups):
        return None
    choice, fix = choose(settings), f"set model to {name}, which chooses both"
    encoding = choice.encoder.encoding
    if not (other and FAMILIES[encoding.layout].processor_files):
        return (
            f"{name} has image tokens of its own, but gets those of {other or 'Qwen2-VL'}; to train it, {fix}"
        )
    if loadable.profile.has_images:
        is_same = _image_settings(name) == _image_settings(other)
    else:
        is_same = any(markup in encoder_of(encoding).placeholder((1, 0, 0), 1) for markup in markups)
    if not is_same or (choice.verdict and choice.verdict.difference):
        raise UserError(
            f"tokenise.tokenizer is {name}, but encode.model is {other}, another vision model, so the "
            f"images' tokens would be wrong; {fix}"
        )
    return None


def _image_settings(model: str) -> object:
    """Equal for a model and its fine-tuned copies, whichever transformers saved them."""
    try:
        encoding = Encoder.of(EncodeSettings("pixels", model), None, 1).encoding
    except NoFamily:
        return model
    return Checkpoint.of(model).read("config.json").get("model_type"), encoding
