"""Chooses the encoder: from the settings and a model's configuration files to an `Encoding`."""

import math

import msgspec
from msgspec.structs import replace

from tokloom.core.errors import UserError
from tokloom.core.settings import EncodeSettings, usual_values
from tokloom.files import storage
from tokloom.media.image import codebook
from tokloom.media.image.checkpoint import Checkpoint, NoFamily
from tokloom.media.image.encoders import ENCODERS
from tokloom.media.image.encoding import Encoding
from tokloom.media.image.families import plain, qwen
from tokloom.media.image.families.family import Config
from tokloom.media.image.families.table import FAMILIES, PROCESSORS
from tokloom.media.image.pixels import BICUBIC, Colours
from tokloom.media.image.shards import FileEncoder

CODES_SIDE = 32  # of a codebook's grid, where no budget is given
MAX_CODES_SIDE = 256


class Encoder(FileEncoder):
    """Adds what only the main process needs, so that the workers' cache keys do not cover the settings."""

    @classmethod
    def of(
        cls, settings: EncodeSettings, image_max_len: int | None, batch_size: int, key: str = "encode.model"
    ) -> "Encoder":
        """Reads configuration files, but loads no weights."""
        checkpoint = Checkpoint.of(settings.model, key) if settings.model else None
        if checkpoint:
            encoding = _from_model(checkpoint, settings, image_max_len)
        else:
            encoding = _without_model(settings, image_max_len)
        encoder = cls(encoding).with_codebook(settings.codebook) if settings.codebook else cls(encoding)
        if checkpoint and encoding.model:
            encoder = cls(encoding, checkpoint, settings.device, batch_size)
        usual_sizes = usual_values("encode", "codebook_size")
        if settings.codebook_size not in {encoder.encoding.codebook_size, *usual_sizes}:
            raise UserError(
                "encode.codebook_size: it has no effect unless a codebook is fitted, by the codes encoder "
                f"without encode.model or encode.codebook; set it back to {EncodeSettings().codebook_size}"
            )
        return encoder

    def with_codebook(self, path: storage.Location) -> "Encoder":
        size = len(codebook.load(path))
        encoding = replace(self.encoding, codebook=storage.sha256(path), codebook_size=size)
        return Encoder(encoding, codebook=storage.absolute(path))


def _without_model(settings: EncodeSettings, budget: int | None) -> Encoding:
    """Qwen's patches, or the codes of a codebook of pixel blocks."""
    if ENCODERS[settings.encoder].in_vocabulary:
        side = codebook.BLOCK * min(math.isqrt(budget) if budget else CODES_SIDE, MAX_CODES_SIDE)
        crop = plain.Crop(side, side, codebook.BLOCK, side)
        return Encoding("codes", "codes", crop, BICUBIC, Colours(), codebook_size=settings.codebook_size)
    # There is no model's own size to stay under, so a budget alone decides.
    processor = PROCESSORS[qwen.PROCESSOR] | ({"max_pixels": 2**62} if budget else {})
    patches = qwen.FAMILY.geometry({}, processor, "patches", budget)
    return Encoding("patches", "qwen", patches, BICUBIC, _colours(processor), settings.lazy)


def _from_model(checkpoint: Checkpoint, settings: EncodeSettings, budget: int | None) -> Encoding:
    name, _ = checkpoint.model()
    family, encoder, config = FAMILIES[name], settings.encoder, checkpoint.read("config.json")
    if encoder not in family.encoders:
        served = " or ".join(family.encoders)
        raise checkpoint.error(f"does not serve the {encoder} encoder; set encode.encoder: {served}")
    given = {key: value for key, value in checkpoint.image_config().items() if value is not None}
    processor = PROCESSORS[checkpoint.processor_name()] | given
    if not processor.get("do_resize", True):
        raise checkpoint.error(
            "does not resize images, so nothing bounds their size; set its do_resize", NoFamily
        )
    try:
        geometry = family.geometry(config, processor, encoder, budget)
        resample = processor.get("resample", BICUBIC)
        encoding = Encoding(encoder, name, geometry, resample, _colours(processor), settings.lazy)
        encoding = msgspec.convert(msgspec.to_builtins(encoding), Encoding)  # checks the files' types
    except UserError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        raise checkpoint.error(
            f"has image settings that tokloom cannot follow ({error!r})", NoFamily
        ) from error
    if ENCODERS[encoder].gives_pixels:
        return replace(encoding, encoder="patches") if "patches" in family.encoders else encoding
    size = family.codebook_size(config)
    return replace(encoding, model=checkpoint.identity(), dtype=settings.dtype, codebook_size=size)


def _colours(processor: Config) -> Colours:
    scale = processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 1.0
    if not processor.get("do_normalize", True):
        return Colours(scale)
    mean, std = (
        (float(value),) * 3 if isinstance(value, int | float) else tuple(value)
        for value in (processor["image_mean"], processor["image_std"])
    )
    return Colours(scale, mean, std)
