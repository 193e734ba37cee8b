"""Which model gives the tokenizer, how images are encoded, and whether the two belong together."""

from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from tokloom.chat.template import IMAGE_MARKUP
from tokloom.core.errors import UserError, requirement
from tokloom.core.settings import EncodeSettings, Settings
from tokloom.files import storage
from tokloom.files.hub import pinned_name
from tokloom.media.image.checkpoint import Checkpoint, NoFamily
from tokloom.media.image.configuring import Encoder
from tokloom.media.image.encoders import ENCODERS, encoder_of
from tokloom.media.image.encoding import LAYOUT, Encoding
from tokloom.media.image.families.family import check_budget
from tokloom.media.image.families.table import FAMILIES
from tokloom.media.image.pixels import BICUBIC, Colours
from tokloom.model.parity import Verdict, verdict_on
from tokloom.objectives.table import OBJECTIVES
from tokloom.store.record import RecordsMeta
from tokloom.store.store import Store
from tokloom.tokenizer.official import Keys
from tokloom.tokenizer.resolve import resolve
from tokloom.tokenizer.tokenizer import Loadable


def named_tokenizer(settings: Settings, *, conversations: bool = False) -> Loadable:
    tokenise = replace(settings.tokenise, tokenizer=settings.model or settings.tokenise.tokenizer)
    return resolve(tokenise, Keys("model") if settings.model else Keys(), conversations=conversations)


def has_own_images(settings: Settings) -> bool:
    """Whether one model gives both the tokenizer and the image processing."""
    names = {settings.model or settings.tokenise.tokenizer, settings.model or settings.encode.model or ""}
    paths = {storage.absolute(name) if name and storage.is_local(name) else name for name in names}
    return len(paths) == 1 and not ENCODERS[settings.encode.encoder].in_vocabulary


def has_pictured_conversations(records: Store[Any]) -> bool:
    return any(shard.summary.get("pictured") for shard in records.shards)


def caption_prompts(settings: Settings, loadable: Loadable, records: Store[RecordsMeta]) -> dict[str, str]:
    """What the user says after each kind of medium, if captions are answers, as for a chat model."""
    is_chat = loadable.tokenizer.chat_template and not loadable.profile.is_jina
    if not (OBJECTIVES[records.meta.objective].packs and is_chat and has_own_images(settings)):
        return {}
    kinds = {kind for shard in records.shards for kind in shard.summary.get("captioned", ())}
    if "audio" in kinds and settings.audio.prompt is None:
        raise UserError(
            "audio.prompt: the text beside each clip becomes an answer, and may be a transcript or a "
            'description; give its question, such as "Transcribe the audio."'
        )
    prompts = {
        "image": settings.pack.image_prompt,
        "video": settings.video.prompt,
        "audio": settings.audio.prompt,
    }
    return {kind: str(prompt) for kind, prompt in prompts.items() if kind in kinds}


def shared_commit(settings: Settings) -> str | None:
    """The commit of a hub model that gives both the tokenizer and the image processing."""
    name = settings.model or settings.tokenise.tokenizer
    if not has_own_images(settings) or storage.is_local(name) or ":" in name:
        return None
    return pinned_name(name).partition("@")[2]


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
        if has_own_images(settings) and ENCODERS[encode.encoder].gives_pixels:
            return None
        raise NoFamily(f"{error}; {_without_family(encode)}") from error


def choose(settings: Settings) -> Choice:
    """For a run that has images."""
    encode, key = _encode_settings(settings)
    encoder, is_own = fast_encoder(settings), has_own_images(settings)
    if encoder and (not encode.model or ENCODERS[encode.encoder].in_vocabulary):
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
    if not (is_own and ENCODERS[encode.encoder].gives_pixels):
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
    if model and not ENCODERS[encode.encoder].in_vocabulary:
        return replace(encode, model=model, encoder=encode.encoder.replace("patches", "pixels")), "model"
    if model and not encode.codebook:
        # Codes come from a codebook or a VQ-GAN, whatever image processor the model has.
        with suppress(NoFamily):
            if "codes" in FAMILIES[Checkpoint.of(model, "model").model()[0]].encoders:
                return replace(encode, model=model), "model"
    return encode, "encode.model"


def _without_family(encode: EncodeSettings) -> str:
    needs = "set model to it" if ENCODERS[encode.encoder].gives_pixels else "set encode.encoder: pixels"
    return f"to use a vision-language model's own processor, {needs}"


def text_around_image(settings: Settings) -> tuple[str, str]:
    """What the model's own processor writes before and after an image, where it runs."""
    processed = choose(settings).encoder.encoding.processed if has_own_images(settings) else None
    return processed.around if processed else ("", "")


def check_pairing(settings: Settings, loadable: Loadable) -> str | None:
    """Refuse conversations with one vision model's tokenizer, and images processed as another's.

    A text model's tokenizer, a bare vision tower, codes and patches without a model are all put together on
    purpose. Returns a warning where the pair may or may not be meant.
    """
    if settings.model or ENCODERS[settings.encode.encoder].in_vocabulary or has_own_images(settings):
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
