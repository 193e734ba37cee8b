"""How a run's video and audio are encoded: by the model's own processor, or audio by a codec."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from tokloom.core.errors import UserError, requirement
from tokloom.core.settings import Settings
from tokloom.media.audio.codec import codec_of, is_codec
from tokloom.media.clip_encoding import ClipEncoding
from tokloom.media.clip_shards import ClipEncoder
from tokloom.media.image.checkpoint import Checkpoint
from tokloom.media.image.encoders import ENCODERS
from tokloom.model.choice import has_own_images, named_tokenizer
from tokloom.model.clip_parity import ClipVerdict, clip_verdict
from tokloom.model.limits import row_limit
from tokloom.store.store import Store

SUCH_AS = {"video": "SmolVLM2 or Qwen3-VL", "audio": "Qwen2.5-Omni or, for transcripts, Whisper"}
TEXT_ALONE = "set source.images to false for the text alone"


def clip_kinds(records: Store[Any]) -> list[str]:
    return sorted({kind for shard in records.shards for kind in shard.summary.get("clips", ())})


def names_codec(settings: Settings) -> bool:
    encode = settings.encode
    return bool(
        ENCODERS[encode.encoder].in_vocabulary and encode.model and is_codec(Checkpoint.of(encode.model))
    )


def choose_clips(settings: Settings, kinds: Collection[str]) -> ClipEncoder:
    """For a run that has clips of these kinds."""
    video, audio, encode = settings.video, settings.audio, settings.encode
    encoder = (
        _codec(settings, kinds) if ENCODERS[encode.encoder].in_vocabulary else _processor(settings, kinds)
    )
    encoding = replace(encoder.encoding, lazy=encode.lazy)
    if "video" in kinds:
        encoding = replace(encoding, fps=video.fps, max_frames=video.max_frames, max_pixels=video.max_pixels)
    if "audio" in kinds or video.sound:
        limit = encoding.most_samples and encoding.most_samples / encoding.audio.rate
        if audio.max_seconds and limit and audio.max_seconds > limit:
            raise UserError(f"audio.max_seconds: the model takes {limit:g} s at most; set it to that or less")
        encoding = replace(encoding, max_seconds=audio.max_seconds)
    return encoder._replace(encoding=encoding)


def _codec(settings: Settings, kinds: Collection[str]) -> ClipEncoder:
    encode = settings.encode
    if "video" in kinds:
        raise UserError(f"encode.encoder: there are no codes for video; set it to pixels, or {TEXT_ALONE}")
    if not encode.model:
        raise UserError("encode.model: codes for audio need a codec; name one, such as kyutai/mimi")
    if settings.vbpe.num_merges or settings.vbpe.merges or "being_vl" in settings.export.formats:
        raise UserError(
            "vbpe: merges and being_vl are for images; set vbpe.num_merges: 0, and export another format"
        )
    checkpoint = Checkpoint.of(encode.model)
    codec = codec_of(checkpoint, encode.dtype, settings.audio.codebooks)
    return ClipEncoder(ClipEncoding(codec=codec), checkpoint=checkpoint, device=encode.device)


def _processor(settings: Settings, kinds: Collection[str]) -> ClipEncoder:
    if not ENCODERS[settings.encode.encoder].gives_pixels:
        raise UserError(f"encode.encoder: there are no features for {min(kinds)}; set it to pixels")
    if not has_own_images(settings):
        raise UserError(
            f"model: the data has {min(kinds)}, which needs a model's own processor; name one such as "
            f"{SUCH_AS[min(kinds)]}, or {TEXT_ALONE}"
        )
    checkpoint = Checkpoint.of(settings.model or settings.tokenise.tokenizer, "model")
    has_processor = checkpoint.read("preprocessor_config.json") or checkpoint.read("processor_config.json")
    verdict, folder = (
        clip_verdict(checkpoint, settings.tokenise.trust_remote_code)
        if has_processor
        else (ClipVerdict(), Path())
    )
    for kind in (kind for kind in kinds if not getattr(verdict.model, kind, None)):
        if kind not in verdict.problems:
            codes = ", or use a codec's codes with encode.encoder: codes" * (kind == "audio")
            raise checkpoint.error(
                f"takes no {kind}, but the data has some; name a model such as {SUCH_AS[kind]}{codes}, or "
                f"{TEXT_ALONE}"
            )
        fix = f'pip install "{requirement("media")}"' if verdict.lacks_package else TEXT_ALONE
        raise checkpoint.error(f"is not supported for {kind}: {verdict.problems[kind]}; {fix}")
    assert verdict.model
    if (
        settings.video.sound
        and "video" in kinds
        and not (verdict.model.video and verdict.model.video.takes_sound)
    ):
        raise UserError(f"video.sound: {checkpoint.given} does not take a video's sound; set it to false")
    context = row_limit(named_tokenizer(settings).profile)
    return ClipEncoder(ClipEncoding(verdict.model, context=context), str(folder))


def text_around_clips(settings: Settings, kinds: Collection[str]) -> dict[str, tuple[str, str]]:
    """What the model's own processor writes before and after each kind."""
    model = choose_clips(settings, kinds).encoding.model
    return {kind: getattr(model, kind).markup.around if model else ("", "") for kind in kinds}
