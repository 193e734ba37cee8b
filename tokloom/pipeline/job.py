"""The job: what a run does where the user says nothing follows from the data's layout and from the model."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace as replace_run
from functools import partial
from typing import Any

from msgspec.structs import replace

from tokloom.core.errors import UserError, plural
from tokloom.core.settings import Settings
from tokloom.curation.benchmarks import benchmark_paths
from tokloom.curation.exclusion import watched_files
from tokloom.files import storage
from tokloom.files.storage import Location
from tokloom.media.image.encoders import ENCODERS
from tokloom.media.modalities import MODALITIES
from tokloom.model.choice import named_tokenizer
from tokloom.model.limits import check_max_len, check_objective
from tokloom.pipeline.run import Run
from tokloom.pipeline.settings import check_together, is_given, names_a_model, preset_for
from tokloom.runner.runner import Runner
from tokloom.sources.folders import NOUNS
from tokloom.sources.source import Source, only_objective, open_source
from tokloom.store.record import Kind
from tokloom.tokenizer.profile import Profile

Layers = Sequence[Mapping[str, Any]]  # the user's keys, as for `build_settings`

NEEDS_MODEL = "conversations need a model, for its chat template; name yours with --model"


def open_sources(
    settings: Settings,
    data: Location,
    runner: Runner | None = None,
    *,
    text_only: bool = False,
    model: str = "",
) -> list[Source]:
    """`model` is as `ReadOptions.model`."""
    if not storage.is_url(data) and not os.path.isdir(data):
        fix = (
            "give its folder as `data` and its name as `source`" if os.path.exists(data) else "check the path"
        )
        raise UserError(f"data: {settings.data} is not a folder; {fix}")
    opened = partial(
        open_source,
        objective=settings.objective,
        barred=_barred(settings, str(data)),
        max_memory_gb=settings.runtime.max_memory_gb,
        runner=runner,
        text_only=text_only,
        model=model,
        trusted=settings.tokenise.trust_remote_code,
        sound=settings.video.sound,
    )
    sources = [opened(source, str(data)) for source in settings.sources]
    name, count = Counter(source.name for source in sources).most_common(1)[0]
    if count > 1:
        raise UserError(f"source: {count} entries are called {name}; give each a `name` of its own")
    return sources


def _barred(settings: Settings, data: str) -> dict[str, str]:
    """The files that a filter reads, which are no sources, each with its key."""
    benchmarks = benchmark_paths(data, [name for own in settings.filters for name in own.decontaminate])
    excluded = (
        file for own in settings.filters for name in own.exclude for file in watched_files(data, name)
    )
    return {os.path.realpath(file): "filter.exclude" for file in excluded} | dict.fromkeys(
        benchmarks, "filter.decontaminate"
    )


def with_objective(settings: Settings, sources: Sequence[Source]) -> Settings:
    """With the objective that the sources were opened for in place of `auto`, and their commits."""
    if any(source.pinned for source in sources):
        pairs = zip(settings.sources, sources, strict=True)
        pinned = tuple(replace(given, path=source.pinned or given.path) for given, source in pairs)
        settings = replace(settings, source=pinned if isinstance(settings.source, tuple) else pinned[0])
    objective = only_objective({source.given.objective: source.name for source in sources})
    check_together(settings := replace(settings, objective=objective))
    return settings


def with_job(run: Run, preset: str | None, layers: Layers) -> Run:
    """The run with its job chosen, and its sources open."""
    settings, sources = choose_job(run.settings, run.data, preset, layers, run.runner)
    return replace_run(run, settings=settings, sources=sources)


def start_job(run: Run, preset: str | None, layers: Layers) -> tuple[Run, str]:
    """As `with_job`, for one that is to be run, with the job in words."""
    job = with_job(run, preset, layers)
    assert job.sources
    if lacks_model(job.sources, preset, layers):
        raise UserError(f"{job.sources[0].name}: {NEEDS_MODEL}")
    return job, describe_job(job.settings, job.sources, preset, layers)


def choose_job(
    settings: Settings, data: Location, preset: str | None, layers: Layers, runner: Runner | None = None
) -> tuple[Settings, list[Source]]:
    """A preset is a job already. What the user has set always stays."""
    if preset_for(preset, layers):
        sources = open_sources(settings, data, runner)
        return with_objective(settings, sources), sources
    loadable = named_tokenizer(settings) if settings.model else None
    profile = loadable.profile if loadable else Profile()
    sources = open_sources(settings, data, runner, model=_model_kind(profile))
    kinds = _kinds(sources)
    if profile.has_towers and settings.objective == "auto" and kinds == {Kind.CAPTION}:
        settings = replace(settings, objective="contrastive")
        sources = open_sources(settings, data, runner)
    settings = with_objective(settings, sources)
    if settings.model and loadable:
        check_objective(settings.model, loadable, settings.objective)
        check_max_len(settings.model, profile, settings.pack, is_model=True)

    is_corpus = kinds == {Kind.DOCUMENT} and settings.objective == "next_token"
    if is_corpus and not is_given(layers, "pack.overflow"):
        settings = replace(settings, pack=replace(settings.pack, overflow="split"))
    if _suits_lazy(settings, sources) and not is_given(layers, "encode.lazy"):
        settings = replace(settings, encode=replace(settings.encode, lazy=True))
    return settings, sources


def _model_kind(profile: Profile) -> str:
    if profile.is_classifier:
        return "classifier"
    return "" if profile.has_towers or profile.kind in (None, "decoder") else str(profile.kind)


def lacks_model(sources: Sequence[Source], preset: str | None, layers: Layers) -> bool:
    """Another model's chat template would give tokens that look right, and are not."""
    return Kind.CONVERSATION in _kinds(sources) and not (preset_for(preset, layers) or names_a_model(layers))


def _kinds(sources: Sequence[Source]) -> set[Kind]:
    return {kind for source in sources for kind in source.kinds}


def _modalities(sources: Sequence[Source]) -> set[str]:
    return {kind for source in sources for kind in source.modalities}


def _suits_lazy(settings: Settings, sources: Sequence[Source]) -> bool:
    """At a model's own size a photo's pixels take up to a hundred times its file.

    An image inside a compressed file can be read only from that file's start, which no loader can afford.
    Nor can it afford to decode a clip.
    """
    is_pixels = settings.model is not None and ENCODERS[settings.encode.encoder].gives_pixels
    entries = (entry for source in sources for entry in source.entries)
    is_archived = any(entry.is_sequential and not entry.file.endswith((".tar", ".json")) for entry in entries)
    return is_pixels and _modalities(sources) == {"image"} and not is_archived


def describe_job(settings: Settings, sources: Sequence[Source], preset: str | None, layers: Layers) -> str:
    """A command's first line."""
    kinds, modalities = _kinds(sources), _modalities(sources)
    media = " and ".join(f"{one.noun}s" for kind, one in MODALITIES.items() if kind in modalities)
    data = " and ".join(noun for kind, noun in NOUNS.items() if kind in kinds)
    data = data.replace(NOUNS[Kind.CAPTION], f"{media} and captions" if media else "captions")
    if media and Kind.CAPTION not in kinds:
        data += f" with {media}"
    model = settings.model or f"the tokenizer of {settings.tokenise.tokenizer}"
    is_sample = settings.sample_size != "all"
    choices = [
        f"a sample of {plural(int(settings.sample_size), 'record')}" if is_sample else "every record",
        f"truncated at {plural(settings.text_max_len, 'token')}"
        if settings.text_max_len
        else "not truncated",
    ]
    if "image" in modalities:
        budget = settings.image_max_len
        choices.append(
            f"images in up to {budget:,} positions" if budget else "images at the model's own size"
        )
        choices += ["read while loading"] if settings.encode.lazy else []
    if settings.pack.overflow == "split":
        choices.append("what is longer than a row goes on in the next")
    line = f"job: {settings.objective} on {data}, for {model}; {', '.join(choices)}"
    if preset_for(preset, layers) == "captions" and is_sample:
        line += ". This is only a sample: with --data and without --preset, nothing is left out"
    return line
