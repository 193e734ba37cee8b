"""Refuses settings that are each valid, but conflict with one another or would have no effect."""

import json
from operator import attrgetter

from tokloom.core.errors import UserError
from tokloom.core.settings import Compression, Settings

COMPRESSIONS = {"parquet": ("none", "gzip", "snappy", "zstd"), "arrow": ("none", "zstd")}
STREAMS = {"bin", "llmc", "megatron"}
# The keys of `source.fields` that only some objectives read.
OBJECTIVE_FIELDS = {
    **dict.fromkeys(("chosen", "rejected", "label"), ("preference",)),
    **dict.fromkeys(("anchor", "positive", "negative"), ("contrastive",)),
    **dict.fromkeys(("answer", "reasoning"), ("next_token", "preference")),
    **dict.fromkeys(("conversation", "system", "tools"), ("next_token", "preference", "prompt")),
    "text": ("next_token", "contrastive"),
}


def check_together(settings: Settings) -> None:
    _check_conflicts(settings)
    for form in settings.export.formats:
        if form in COMPRESSIONS:
            check_compression("export.compression", settings.export.compression, form)
    _check_effects(settings)
    _check_objective(settings)


def check_compression(key: str, compression: Compression, form: str) -> None:
    allowed = COMPRESSIONS.get(form, ("none",))
    if compression not in allowed:
        raise UserError(f"{key}: {form} has no {compression}; use {' or '.join(allowed)}, or write parquet")


def _check_effects(settings: Settings) -> None:
    encode, formats = settings.encode, set(settings.export.formats)
    codes, tables = encode.encoder == "codes", formats & COMPRESSIONS.keys()
    # Whether some keys take effect, what they need for that, and the keys.
    needs = [
        (tables, "parquet or arrow in export.formats", "export.compression export.chunk_size"),
        (formats & STREAMS, "bin, llmc or megatron in export.formats", "export.shuffle"),
        (formats - {"being_vl"}, "a format other than being_vl in export.formats", "export.part_tokens"),
        ("being_vl" in formats, "being_vl in export.formats", "export.mode export.name"),
        (encode.encoder == "features" or (codes and encode.model), "a neural encoder", "encode.dtype"),
        (codes, "encode.encoder: codes", "vbpe.method pack.image_start pack.image_end pack.separator"),
        (codes, "encode.encoder: codes", "pack.vocab_pad pack.vocab_end"),
        (settings.objective in ("contrastive", "auto"), "objective: contrastive", "tokenise.passage_prefix"),
        (settings.objective in ("next_token", "auto"), "objective: next_token", "pack.append_eos"),
    ]
    defaults = Settings()
    for effective, what, keys in needs:
        for key in keys.split():
            default = attrgetter(key)(defaults)
            if not effective and attrgetter(key)(settings) != default:
                shown = default if isinstance(default, str) else json.dumps(default)
                raise UserError(f"{key}: it has no effect without {what}; set it back to {shown}")


def _check_objective(settings: Settings) -> None:
    objective, pack = settings.objective, settings.pack
    if objective == "auto":
        return
    for source in settings.sources:
        for role, readers in OBJECTIVE_FIELDS.items():
            if getattr(source.fields, role) and objective not in readers:
                fix = f"set objective to {' or '.join(readers)}, or take it out"
                raise UserError(f"source.fields.{role}: objective {objective} does not read it; {fix}")
    if objective == "next_token":
        return
    alone = f"objective {objective} keeps each sequence whole, in a row of its own"
    if pack.strategy not in ("auto", "pad", "fixed"):
        raise UserError(f"pack.strategy: {alone}; set it to auto, pad or fixed")
    if pack.overflow == "split":
        raise UserError(f"pack.overflow: {alone}; set it to stop or drop")
    if others := [form for form in settings.export.formats if form not in COMPRESSIONS]:
        raise UserError(
            f"export.formats: {others[0]} cannot hold objective {objective}; use parquet or arrow"
        )
    if settings.tokenise.train_on not in ("assistant", "last" if objective == "preference" else ""):
        raise UserError(
            f"tokenise.train_on: objective {objective} decides the loss mask; set it to assistant"
        )


def _check_conflicts(settings: Settings) -> None:
    sample, encode, vbpe, pack = settings.sample, settings.encode, settings.vbpe, settings.pack
    codes = encode.encoder == "codes"
    if not settings.sources:
        raise UserError("source: the list is empty; name a file, a folder or auto")
    if sample.val_share + sample.test_share >= 1:
        raise UserError(
            "sample.val_share and sample.test_share leave nothing to train on; keep their sum below 1"
        )
    if encode.encoder in ("pixels", "features") and not (encode.model or settings.model):
        raise UserError(f"encode.model: the {encode.encoder} encoder needs a model; name one, or use patches")
    if encode.lazy and encode.encoder in ("features", "codes"):
        raise UserError(f"encode.lazy: {encode.encoder} cannot be made while loading; set it to false")
    if encode.codebook and (encode.model or not codes):
        raise UserError(
            "encode.codebook: it serves only encode.encoder: codes without an encode.model; set it to null"
        )
    if (vbpe.num_merges or vbpe.merges) and not codes:
        raise UserError("vbpe: merges are made of codes; set encode.encoder: codes, or vbpe.num_merges: 0")
    if "being_vl" in settings.export.formats and not codes:
        raise UserError("export.formats: being_vl holds codes; set encode.encoder: codes")
    if "being_vl" in settings.export.formats and settings.tokenise.train_on != "assistant":
        raise UserError(
            "export.formats: being_vl always supervises every answer; set tokenise.train_on: assistant"
        )
    if pack.mix and pack.repeat:
        raise UserError("pack.mix and pack.repeat both say how much of each source to use; set one to []")
    for key, noun, weights in (("mix", "share", pack.mix), ("repeat", "number of passes", pack.repeat)):
        if weights and (len(weights) != (sources := len(settings.sources)) or not sum(weights)):
            raise UserError(f"pack.{key}: give one {noun} for each entry of `source` ({sources}), not all 0")
    least, most = settings.filter.min_chars, settings.filter.max_chars
    if least is not None and most is not None and least > most:
        raise UserError("filter.min_chars is above filter.max_chars, which leaves no record; lower it")
