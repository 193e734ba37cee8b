"""Builds Settings from a preset and the user's keys, and refuses those that conflict or have no effect."""

import json
from collections.abc import Collection, Mapping, Sequence
from itertools import product
from operator import attrgetter
from typing import Any

from tokloom.core.config import as_declared, convert_settings
from tokloom.core.errors import UserError, nearest
from tokloom.core.settings import DEMO, DEMO_PRESETS, PRESETS, Compression, Fields, Settings
from tokloom.export.formats.table import EXPORTS, STREAM_FORMATS
from tokloom.files.hub_datasets import Repository, is_hub
from tokloom.media.image.encoders import ENCODERS
from tokloom.objectives.table import OBJECTIVES
from tokloom.sources.fields.templates import check_template

COMPRESSIONS = {"parquet": ("none", "gzip", "snappy", "zstd"), "arrow": ("none", "zstd")}
# The parameters whose choices follow from a table.
TABLES: dict[str, Collection[str]] = {
    "objective": ["auto", *OBJECTIVES],
    "encode.encoder": ENCODERS,
    "export.formats": EXPORTS,
}


def build_settings(preset: str | None = None, layers: Sequence[Mapping[str, Any]] = ()) -> Settings:
    """The defaults or a preset, with each layer of keys laid over them in turn."""
    if preset is not None and preset not in PRESETS:
        raise UserError(f"--preset: there is no {preset}; {nearest(preset, PRESETS)}")
    given, preset = _given(layers), preset_for(preset, layers)
    below = [PRESETS[preset]] if preset else []
    # A preset names a file of the demo, and rows that suit its own model.
    below.append(
        DEMO_PRESETS.get(preset or "", {}) if given.get("data", DEMO) == DEMO else {"source": "auto"}
    )
    if names_a_model(layers):
        below.append({"pack": {"max_len": "auto"}})
    settings = convert_settings(merged(*below, as_declared(given)))
    check_together(settings)
    return settings


def preset_for(preset: str | None, layers: Sequence[Mapping[str, Any]]) -> str | None:
    """The demo is a sample of captions, unless another preset is named."""
    return preset or ("captions" if _given(layers).get("data", DEMO) == DEMO else None)


def _given(layers: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """A data set of the hub is a source, also where it is given as `data`. It needs no folder."""
    given = merged(*layers)
    data, source = given.get("data"), given.get("source") or "auto"

    def in_data(entry: Any) -> Any:
        path = entry.get("path", "auto") if isinstance(entry, dict) else entry
        if is_hub(data) and not is_hub(path):
            path = data if path in ("auto", ".") else f"{str(data).rstrip('/')}/{path}"
        return entry | {"path": path} if isinstance(entry, dict) else path

    entries = list(map(in_data, source if isinstance(source, list) else [source]))
    paths = [entry["path"] if isinstance(entry, dict) else entry for entry in entries]
    if is_hub(data) or (data is None and paths and all(map(is_hub, paths))):
        return given | {"data": ".", "source": entries if isinstance(source, list) else entries[0]}
    return given


def is_given(layers: Sequence[Mapping[str, Any]], key: str) -> bool:
    """Whether the user gave a dotted key a value."""
    value: Any = merged(*layers)
    for name in key.split("."):
        value = value.get(name) if isinstance(value, dict) else None
    return value is not None


def names_a_model(layers: Sequence[Mapping[str, Any]]) -> bool:
    return is_given(layers, "model") or is_given(layers, "tokenise.tokenizer")


def merged(*layers: Mapping[str, Any]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for layer in layers:
        for key, value in layer.items():
            old = result.get(key)
            if key == "source" and isinstance(old, str) and isinstance(value, dict):
                old = {"path": old}
            result[key] = merged(old, value) if isinstance(old, dict) and isinstance(value, dict) else value
    return result


def check_together(settings: Settings) -> None:
    for key, table in TABLES.items():
        given = attrgetter(key)(settings)
        for name in [given] if isinstance(given, str) else given:
            if name not in table:
                raise UserError(f'{key}: expected a valid choice, not "{name}"; {nearest(name, table)}')
    _check_conflicts(settings)
    _check_sources(settings)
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
    codes, tables = ENCODERS[encode.encoder].in_vocabulary, formats & COMPRESSIONS.keys()
    # Whether some keys take effect, what they need for that, and the keys.
    needs = [
        (tables, "parquet or arrow in export.formats", "export.compression export.chunk_size"),
        (formats & STREAM_FORMATS.keys(), "bin, llmc or megatron in export.formats", "export.shuffle"),
        (
            formats - {"being_vl", "jsonl"},
            "a format other than being_vl and jsonl in export.formats",
            "export.part_tokens",
        ),
        ("being_vl" in formats, "being_vl in export.formats", "export.mode export.name"),
        (ENCODERS[encode.encoder].is_neural or (codes and encode.model), "a neural encoder", "encode.dtype"),
        (codes, "encode.encoder: codes", "vbpe.method pack.image_start pack.image_end pack.separator"),
        (codes, "encode.encoder: codes", "pack.vocab_pad pack.vocab_end audio.codebooks"),
        (settings.objective in ("seq2seq", "auto"), "objective: seq2seq", "audio.language audio.task"),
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
    name, pack = settings.objective, settings.pack
    if name == "auto":
        return
    objective = OBJECTIVES[name]
    for source, role in product(settings.sources, Fields.__struct_fields__):
        readers = [other for other in OBJECTIVES if role in OBJECTIVES[other].fields]
        if getattr(source.fields, role) and readers and name not in readers:
            fix = f"set objective to {' or '.join(readers)}, or take it out"
            raise UserError(f"source.fields.{role}: objective {name} does not read it; {fix}")
    if settings.tokenise.train_on not in objective.train_on:
        raise UserError(f"tokenise.train_on: objective {name} decides the loss mask; set it to assistant")
    if any(source.train_on not in (None, *objective.train_on) for source in settings.sources):
        raise UserError(f"source.train_on: objective {name} decides the loss mask; take it out")
    if objective.packs:
        return
    alone = f"objective {name} keeps each sequence whole, in a row of its own"
    if pack.strategy not in ("auto", "pad", "fixed"):
        raise UserError(f"pack.strategy: {alone}; set it to auto, pad or fixed")
    if pack.overflow == "split":
        raise UserError(f"pack.overflow: {alone}; set it to stop or drop")
    if others := [form for form in settings.export.formats if not EXPORTS[form].holds_roles]:
        raise UserError(f"export.formats: {others[0]} cannot hold objective {name}; use parquet or arrow")


def _check_conflicts(settings: Settings) -> None:
    sample, encode, vbpe, pack = settings.sample, settings.encode, settings.vbpe, settings.pack
    codes = ENCODERS[encode.encoder].in_vocabulary
    if not settings.sources:
        raise UserError("source: the list is empty; name a file, a folder or auto")
    if sample.val_share + sample.test_share >= 1:
        raise UserError(
            "sample.val_share and sample.test_share leave nothing to train on; keep their sum below 1"
        )
    if encode.encoder in ("pixels", "features") and not (encode.model or settings.model):
        raise UserError(f"encode.model: the {encode.encoder} encoder needs a model; name one, or use patches")
    if encode.lazy and not ENCODERS[encode.encoder].gives_pixels:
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
    for own, unit in product(settings.filters, ("chars", "seconds")):
        least, most = getattr(own, f"min_{unit}"), getattr(own, f"max_{unit}")
        if least is not None and most is not None and least > most:
            raise UserError(f"filter.min_{unit} is above filter.max_{unit}, which leaves no record; lower it")


def _check_sources(settings: Settings) -> None:
    weights = settings.weights
    if weights and (len(weights) < len(settings.sources) or not sum(weights)):
        raise UserError("source.weight: give one to every source, and not 0 to all")
    if weights and (settings.pack.mix or settings.pack.repeat):
        key = "pack.mix" if settings.pack.mix else "pack.repeat"
        raise UserError(f"source.weight and {key} both say how much of each source to use; set {key} to []")
    for source in settings.sources:
        if is_hub(source.path):
            Repository.of(source.path)
        elif source.config or source.split:
            key, fix = (
                ("config", "take it out")
                if source.config
                else ("split", "a column's name goes in source.fields.split")
            )
            raise UserError(
                f"source.{key}: it is for a data set of the hub, and {source.path} is none; {fix}"
            )
        for role in ("system", "prompt", "answer"):
            check_template(f"source.{role}", getattr(source, role) or "")
            if role != "system" and getattr(source, role) and getattr(source.fields, role):
                raise UserError(f"source.{role} and source.fields.{role} both give the {role}; take one out")
        if source.system and source.formatted:
            raise UserError(
                "source.system: formatted text has its system prompt already; take one of them out"
            )
        if source.train_on not in (None, "assistant") and "being_vl" in settings.export.formats:
            raise UserError(
                "export.formats: being_vl always supervises every answer; take source.train_on out"
            )
