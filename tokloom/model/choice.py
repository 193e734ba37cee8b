"""Chooses how a run's images are encoded: by a proved fast family, or by the model's own processor."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from tokloom.core.errors import requirement
from tokloom.core.settings import EncodeSettings, Settings
from tokloom.model.naming import has_own_images
from tokloom.model.verdict import Verdict, verdict_on
from tokloom.vision.checkpoint import Checkpoint, NoFamily
from tokloom.vision.encoders import Encoder
from tokloom.vision.encoding import Encoding
from tokloom.vision.families.family import check_budget
from tokloom.vision.families.table import FAMILIES
from tokloom.vision.pixels import BICUBIC, Colours
from tokloom.vision.processed import LAYOUT


class Choice(NamedTuple):
    encoder: Encoder
    verdict: Verdict | None = None  # None where there is no official processor to compare with
    processor: Path | None = None  # its files, if it is to run
    note: str = ""  # for the user


def fast_encoder(settings: Settings) -> Encoder | None:
    """By the model's configuration files alone. None if only a model's own processor could serve."""
    encode, key = _encode_settings(settings)
    try:
        return Encoder.of(encode, settings.image_max_len, settings.batch_size, key)
    except NoFamily as error:
        if has_own_images(settings) and encode.encoder in ("patches", "pixels"):
            return None
        raise NoFamily(f"{error}; {_without_family(encode)}") from error


def choose(settings: Settings) -> Choice:
    """For a run that has images."""
    encode, key = _encode_settings(settings)
    encoder, is_own = fast_encoder(settings), has_own_images(settings)
    if encoder and (not encode.model or encode.encoder == "codes"):
        return Choice(encoder)
    checkpoint = Checkpoint.of(str(encode.model), key)
    if not (encoder or checkpoint.image_config()):
        raise checkpoint.error(
            "has no image processor, but the data has images; name a vision model, or set source.images to "
            "false for the text alone. To pair its tokenizer with an encoder on purpose, set model to null, "
            "and name them in tokenise.tokenizer and encode.model"
        )
    own_size = encoder and Encoder.of(EncodeSettings("pixels", encode.model), None, 1, key).encoding
    verdict, folder = verdict_on(checkpoint, own_size or None, settings.tokenise.trust_remote_code)
    if encoder and verdict.pixels_equal and not (is_own and verdict.difference):
        is_partial = is_own and verdict.unchecked
        note = f"only the pixels were compared with the official ones, as {verdict.unchecked}"
        return Choice(encoder, verdict, note=note if is_partial else "")

    differs = f"the fast {encoder.encoding.layout} family gives {verdict.difference}" if encoder else ""
    if not (is_own and encode.encoder in ("patches", "pixels")):
        raise checkpoint.error(f"needs its own processor, since {differs}; {_without_family(encode)}")
    if not verdict.processed:
        fix = "set source.images to false for the text alone"
        if verdict.lacks_package:
            fix = f'install what it lacks; pip install "{requirement("torch")}" has what most need'
        raise checkpoint.error(
            f"is not supported: {differs + ', and ' if differs else ''}{verdict.unchecked}; {fix}"
        )
    check_budget(settings.image_max_len, verdict.processed.least_tokens, "what the model gives a small image")
    processed = replace(verdict.processed, budget=settings.image_max_len)
    encoding = Encoding("pixels", LAYOUT, processed, BICUBIC, Colours(), encode.lazy)
    note = f"through the model's own {processed.name}" + (f", since {differs}" if differs else "")
    return Choice(Encoder(encoding), verdict, folder, note)


def _encode_settings(settings: Settings) -> tuple[EncodeSettings, str]:
    """With `model` in them, and the key that names the image model."""
    encode, model = settings.encode, settings.model
    if model and encode.encoder != "codes":
        return replace(encode, model=model, encoder=encode.encoder.replace("patches", "pixels")), "model"
    if model and not encode.codebook:
        # Codes come from a codebook or a VQ-GAN, whatever image processor the model has.
        with suppress(NoFamily):
            if "codes" in FAMILIES[Checkpoint.of(model, "model").model()[0]].encoders:
                return replace(encode, model=model), "model"
    return encode, "encode.model"


def _without_family(encode: EncodeSettings) -> str:
    needs = "set model to it" if encode.encoder in ("patches", "pixels") else "set encode.encoder: pixels"
    return f"to use a vision-language model's own processor, {needs}"
