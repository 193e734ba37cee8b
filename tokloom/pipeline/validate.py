"""The validate stage: refuses mistakes while the earlier result is still there.

DVC deletes a stage's outputs before it runs the stage. So whatever can be known to fail without reading the
data fails here. It also writes each stage's stamp: the digests of its code and of the local files that it
reads, so that DVC reruns a stage when one changes.
"""

import os
from operator import attrgetter
from pathlib import Path
from typing import Any

from tokloom.core.config import is_tokloom_stage, listed_keys, read_mapping, stages_of
from tokloom.core.errors import TokloomError, UserError, require
from tokloom.core.settings import Settings
from tokloom.core.terminal import log
from tokloom.files import storage
from tokloom.files.hub_datasets import is_hub
from tokloom.media.image.checkpoint import Checkpoint
from tokloom.media.image.encoding import EncodeMeta, Encoding
from tokloom.model.choice import (
    check_pairing,
    choose,
    fast_encoder,
    has_own_images,
    has_pictured_conversations,
    shared_commit,
)
from tokloom.model.clip_choice import names_codec
from tokloom.model.limits import check_max_len, check_objective, check_rows
from tokloom.pipeline.run import Run, refuse_untracked_links, remove_broken_links
from tokloom.pipeline.tokenise import checked_tokenizer
from tokloom.pipeline.vbpe import saved_merges
from tokloom.runner.fingerprints import STAGE_PACKAGES, stage_digest
from tokloom.runner.user_code import UserFunction
from tokloom.store.manifest import to_json
from tokloom.store.store import Store

MODELS, PARAMS, PIPELINE = Path("models"), Path("params.yaml"), Path("dvc.yaml")
# The keys that may name a local file, by the stage that reads them.
FILE_KEYS = {
    "tokenise": ("tokenise.tokenizer", "tokenise.chat_template"),
    "encode": ("encode.model", "encode.codebook"),
    "vbpe": ("vbpe.merges",),
}
ALWAYS_PATHS = ("tokenise.chat_template", "encode.codebook", "vbpe.merges")


def validate(run: Run) -> str:
    """The settings were checked when they were read. Here the things that they name are opened."""
    if Path.cwd().is_relative_to(run.data) or Path(run.data).is_relative_to(run.out):
        raise UserError(
            f"data: {run.settings.data} overlaps the pipeline's results; give the inputs their own folder"
        )
    if run.settings.runtime.work_dir and Path(run.runner.cache.folder).is_relative_to(run.data):
        log.warning("runtime.work_dir lies in `data`, so DVC will see new data after each run; move it out")
    _check_listed_keys()
    refuse_untracked_links("sample", run.settings.data)
    refuse_untracked_links("validate", str(MODELS))
    stamps = _stamps(run.settings)
    _check_curation(run)
    remove_broken_links()
    stamps["sample"]["commits"] = _commits(run.settings)
    _check_models(run)
    for stage, stamp in stamps.items():
        storage.write_bytes(f"{run.out}/validate/{stage}.json", to_json(stamp))
    return "validate: the settings are valid"


def _stamps(settings: Settings) -> dict[str, dict[str, object]]:
    stamps: dict[str, dict[str, object]] = {stage: {"code": stage_digest(stage)} for stage in STAGE_PACKAGES}
    if settings.model or settings.encode.model:  # whose encoder is chosen by tokenising some probes
        stamps["encode"]["probes"] = stage_digest("tokenise")
    overruled = ["tokenise.tokenizer"] if settings.model else []
    if settings.model and has_own_images(settings):
        overruled.append("encode.model")
    for stage, keys in FILE_KEYS.items():
        names = {key: attrgetter(key)(settings) for key in keys if key not in overruled}
        paths = {key: _local(key, name) for key, name in names.items() if name}
        stamps[stage] |= {key: storage.tree_digest(path) for key, path in paths.items() if path}
    shared: dict[str, object] = {"own_images": True} if has_own_images(settings) else {}
    if commit := shared_commit(settings):
        shared["commit"] = commit
    if settings.model:
        path = _local("model", settings.model)
        shared["model"] = [settings.model, path and storage.tree_digest(path)]
    return stamps | {stage: stamps[stage] | shared for stage in ("tokenise", "encode")}


def _check_curation(run: Run) -> None:
    """Checks all filters, and loads the user's code."""
    settings, trusted = run.settings, run.settings.tokenise.trust_remote_code
    if settings.sample.dedup == "near":
        require("rensa", "curation")
    code: list[Any] = [
        UserFunction.find("source.map", one.map, trusted=trusted) for one in settings.sources if one.map
    ]
    if settings.has_filters:
        from tokloom.curation.filters.table import Filters

        data = run.data if os.path.isdir(run.data) else None
        code += [step for own in set(settings.filters) for step in Filters(own, settings, data).steps]
    for function in code:
        with function.running():
            pass


def _commits(settings: Settings) -> list[str]:
    """Of the sources on the hub, whose configurations and splits are checked on the way."""
    if not (sources := [source for source in settings.sources if is_hub(source.path)]):
        return []
    from tokloom.sources.hub import hub_files

    return [hub_files(source).repository.revision for source in sources]


def _check_listed_keys() -> None:
    """DVC notices that a stage's key is missing only after it has deleted that stage's outputs."""
    if not (PIPELINE.is_file() and PARAMS.is_file()):
        return
    values = read_mapping(PARAMS)
    for name, stage in stages_of(read_mapping(PIPELINE)).items():
        for key in listed_keys(stage) if is_tokloom_stage(name, stage) else ():
            section, _, inner = key.partition(".")
            is_ours = section in Settings.__struct_fields__
            if is_ours and (section not in values or (inner and inner not in (values[section] or {}))):
                raise UserError(
                    f"{PARAMS}: {key} is missing, and the {name} stage needs it; put it back, or let "
                    "`tokloom init --upgrade` add its default"
                )


def _check_models(run: Run) -> None:
    """Processors and weights are slow to load, so they are tried only if there are images to lose."""
    settings, earlier = run.settings, _earlier_encoding(run)
    is_codec = names_codec(settings)
    loadable, encoder = checked_tokenizer(settings), None if is_codec else fast_encoder(settings)
    if settings.model:
        check_objective(settings.model, loadable, settings.objective)
        check_max_len(settings.model, loadable.profile, settings.pack, is_model=True)
    if settings.vbpe.merges and encoder:
        saved_merges(settings.vbpe, encoder.encoding.codebook_size)
    if earlier is None or is_codec:
        return
    if has_pictured_conversations(run.store("sample/records")):
        check_pairing(settings, loadable)
    if encoder is None and not Checkpoint.of(settings.model or settings.tokenise.tokenizer).image_config():
        return  # a text model, for what may now be text
    encoder = choose(settings).encoder
    encoding = encoder.encoding
    if encoding.processed:
        check_rows(settings.pack, encoding.processed)
    if encoder.checkpoint and (earlier.model, earlier.dtype) != (encoding.model, encoding.dtype):
        # The workers of a cluster may have a device that this machine lacks.
        (encoder._replace(device="cpu") if run.runner.remote else encoder).tower()


def _earlier_encoding(run: Run) -> Encoding | None:
    """None also without the sample that it was made from."""
    try:
        run.store("sample/records")
        return Store(f"{run.out}/encode", EncodeMeta).meta.encoding
    except TokloomError:
        return None


def _local(key: str, name: str) -> Path | None:
    """The file or folder that a setting names, or None for a hub name or an installed module."""
    module, colon, _ = name.partition(":")
    path = Path(f"{module.replace('.', '/')}.py") if colon else Path(name)
    if name.startswith("tiktoken:") or not path.exists():
        if key in ALWAYS_PATHS or (not colon and storage.is_local(name)):
            raise UserError(f"{key}: there is no {name}; put it under {MODELS}/ and give that path")
        return None
    if path.is_absolute() or ".." in path.parts or path.parts[:1] != MODELS.parts:
        raise UserError(
            f"{key}: DVC could not track {name}, so a change to it would go unseen; copy it to "
            f"{MODELS / path.name} and give that path"
        )
    return path
