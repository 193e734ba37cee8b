"""`tokloom init`: writes the pipeline as the user's own Git and DVC project, and overwrites nothing."""

import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from contextlib import chdir
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from tokloom.core.config import read_config
from tokloom.core.errors import TokloomError, UserError, missing_extra
from tokloom.core.settings import DEMO, Settings, SourceSettings
from tokloom.core.terminal import log
from tokloom.files.hub_datasets import as_hub, is_hub
from tokloom.files.storage import data_and_source
from tokloom.pipeline.job import NEEDS_MODEL, choose_job, describe_job, lacks_model
from tokloom.pipeline.settings import build_settings
from tokloom.project.templates import OWN_DATA, project_files
from tokloom.runner.fingerprints import PIN, installed_pin
from tokloom.runner.runner import Runner


def init(
    folder: Path, preset: str | None, layers: list[dict[str, Any]], data: str | None
) -> list[str] | None:
    """Returns lines for the user, or None if the folder was a project already."""
    if data and is_hub(data := as_hub(data)):
        layers = [*layers, {"data": data}]
    named = data or next((str(layer["data"]) for layer in reversed(layers) if "data" in layer), DEMO)
    whole = Path(os.path.abspath(folder))
    if is_hub(named) or (named == DEMO and build_settings(preset, layers).data != DEMO):
        settings, job = _job(build_settings(preset, layers), Path(), whole, preset, layers)
        settings = replace(settings, data=OWN_DATA)
    elif data or named != DEMO:
        settings, job = _with_data(Path(named), whole, preset, layers)
    else:
        settings = build_settings(preset, layers)
        _refuse_models_elsewhere(settings, folder)
        job = f"job: the demo of the preset {preset or 'captions'}"
        job += "" if settings.sample_size == "all" else f", a sample of {settings.sample_size} records"
        if not importlib.util.find_spec("skimage"):
            log.warning(f"the demo's photos: {missing_extra('scikit-image', 'demo')}")
    contents = project_files(settings, folder, pinned=True) | {PIN: f"{installed_pin()}\n"}
    existing = [name for name in contents if os.path.lexists(folder / name)]
    foreign = [name for name in existing if contents[name] and "__init__" not in name]
    if foreign and not (folder / PIN).exists():
        raise UserError(
            f"{folder / foreign[0]}: already there, and tokloom overwrites nothing; "
            f"start in a folder of its own, such as `tokloom init {shlex.quote(str(folder / 'tokens'))}`"
        )
    if not shutil.which("git"):
        raise UserError("git: not found, and DVC needs it; install Git, or use `tokloom run`")
    is_new = "params.yaml" not in existing
    # The pin comes first and params.yaml last, so a second `init` finishes an interrupted one.
    for name in reversed(contents):
        if is_new and name not in existing:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(contents[name], encoding="utf-8")
    _start_repositories(folder)
    # The project's own data folder, which a second `init` is not told.
    write_ignores(folder, read_config(folder / "params.yaml").get("data", DEMO))
    wrote = f"wrote a project in {folder}, reading {settings.sources[0].path} in {settings.data}"
    return [job, wrote] if is_new else None


def _refuse_models_elsewhere(settings: Settings, folder: Path) -> None:
    """In the project, a folder that is only here would be taken for a name on the hub."""
    for name in filter(None, [settings.model, settings.tokenise.tokenizer, settings.encode.model]):
        if os.path.exists(name) and not (folder / name).exists():
            inside = f"models/{Path(name).name}"
            copy = os.path.relpath(folder / inside)
            raise UserError(f"{name}: is outside the project; copy it to {copy}, and name it {inside}")


def _with_data(
    given: Path, folder: Path, preset: str | None, layers: list[dict[str, Any]]
) -> tuple[Settings, str]:
    """The job's settings, with the data as the project will name it, and the job in words."""
    if not given.exists():
        raise UserError(f"--data: there is no {given}")
    above, path = data_and_source(os.path.abspath(given))
    data = Path(above)
    if folder.is_relative_to(data):
        raise UserError(
            f"--data: the project would lie inside {data}, which DVC is to track; "
            "move the data into a folder of its own"
        )
    name = (
        str(data)
        if given.is_absolute() and not data.is_relative_to(folder)
        else os.path.relpath(data, folder)
    )
    layers = [*layers, {"data": name}]
    settings = build_settings(preset, layers)
    named = tuple(
        replace(source, path=path) if source.path == "auto" else source for source in settings.sources
    )
    source = named if isinstance(settings.source, tuple) else named[0]
    return _job(replace(settings, source=source), data, folder, preset, layers)


def _job(
    settings: Settings, data: Path, folder: Path, preset: str | None, layers: list[dict[str, Any]]
) -> tuple[Settings, str]:
    _refuse_models_elsewhere(settings, folder)
    # The paths of a model and of the user's code start from the project.
    with chdir(folder if folder.is_dir() else "."), Runner.temporary(settings.runtime) as runner:
        chosen, sources = choose_job(settings, data, preset, layers, runner)
    if lacks_model(sources, preset, layers):
        raise UserError(f"{sources[0].name}: {NEEDS_MODEL}")
    if chosen.source == SourceSettings():
        chosen = replace(chosen, source=sources[0].name)
    return chosen, describe_job(chosen, sources, preset, layers)


def _start_repositories(folder: Path) -> None:
    def call(*command: str, check: bool = True) -> str:
        done = subprocess.run(
            command, cwd=folder, capture_output=True, text=True, env=os.environ | {"DVC_NO_ANALYTICS": "1"}
        )
        if check and done.returncode:
            raise TokloomError(f"`{' '.join(command[-3:])}` failed in {folder}: {done.stderr.strip()}")
        return done.stdout.strip()

    here = folder.resolve()
    top = Path(call("git", "rev-parse", "--show-toplevel", check=False) or here)
    if not (top / ".git").exists():
        call("git", "init", "--quiet")
    if not any((above / ".dvc").is_dir() for above in (here, *here.parents) if above.is_relative_to(top)):
        call(sys.executable, "-m", "dvc", "init", "--quiet", *([] if top == here else ["--subdir"]))
        for key in ("core.analytics", "core.check_update"):
            call(sys.executable, "-m", "dvc", "config", key, "false")


DVCIGNORE = ("__pycache__", ".DS_Store")


def gitignore_lines(data: str) -> list[str]:
    """Git is to ignore the inputs, since `dvc exp run` would commit them, but not DVC's files among them."""
    lines = ["__pycache__/", "/.work/", "/dvc_plots/"]
    for folder in _input_folders(data):
        # Git never looks into a folder that it ignores, so only the files are ignored.
        root = "/" + re.sub(r"([*?\[\\])", r"\\\1", folder)
        lines += [f"!{root}/", f"{root}/**", f"!{root}/**/", f"!{root}/**/*.dvc", f"!{root}/**/.gitignore"]
    results = ["/intermediate/*", "!/intermediate/metrics.json", "!/intermediate/plots/"]
    return [*lines, "!/models/.gitkeep", *results, "/intermediate/plots/padding/"]


def write_ignores(folder: Path, data: str) -> list[str]:
    """Returns the names of the files that changed."""
    changed = {
        ".gitignore": _ensure_lines(folder / ".gitignore", gitignore_lines(data)),
        ".dvcignore": _ensure_lines(folder / ".dvcignore", DVCIGNORE),
    }
    return [name for name in changed if changed[name]]


def _input_folders(data: str) -> list[str]:
    path = Path(data)
    elsewhere = path.is_absolute() or not path.parts or path.parts[0] in ("data", "models", "..", "~")
    return ["data", "models", *([] if elsewhere else [path.as_posix()])]


def _ensure_lines(path: Path, wanted: Sequence[str]) -> bool:
    """The order of tokloom's lines matters, so if one is missing all are written again, at the end."""
    lines = path.read_bytes().splitlines(keepends=True) if path.exists() else []
    ours = [line.encode() for line in wanted]
    if {line.rstrip(b"\r\n") for line in lines}.issuperset(ours):
        return False
    theirs = [line if line.endswith(b"\n") else line + b"\n" for line in lines if line.rstrip() not in ours]
    path.write_bytes(b"".join(theirs) + b"\n".join(ours) + b"\n")
    return True
