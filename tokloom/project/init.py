"""`tokloom init`: writes the pipeline as the user's own Git and DVC project, and overwrites nothing."""

import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from tokloom.core.config import build_settings, read_config
from tokloom.core.errors import TokloomError, UserError, missing_extra
from tokloom.core.settings import DEMO, Settings
from tokloom.core.terminal import log
from tokloom.files.storage import data_and_source
from tokloom.project.ignores import write_ignores
from tokloom.project.templates import project_files
from tokloom.runner.fingerprints import PIN, installed_pin
from tokloom.sources.source import open_source


def init(folder: Path, preset: str, layers: list[dict[str, Any]], data: Path | None) -> Settings | None:
    """Returns the new project's settings, or None if the folder was a project already."""
    settings = build_settings(preset, layers)
    if data or settings.data != DEMO:
        settings = _with_data(data or Path(settings.data), Path(os.path.abspath(folder)), preset, layers)
    elif not importlib.util.find_spec("skimage"):
        log.warning(f"the demo's photos: {missing_extra('scikit-image', 'demo')}")
    contents = project_files(settings, pinned=True) | {PIN: f"{installed_pin()}\n"}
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
    return settings if is_new else None


def _with_data(given: Path, folder: Path, preset: str, layers: list[dict[str, Any]]) -> Settings:
    """The settings with the data as the project will name it, and the source that `auto` finds there."""
    if not given.exists():
        raise UserError(f"--data: there is no {given}")
    data, path = data_and_source(Path(os.path.abspath(given)))
    if folder.is_relative_to(data):
        raise UserError(
            f"--data: the project would lie inside {data}, which DVC is to track; "
            "move the data into a folder of its own"
        )
    name = str(data.relative_to(folder) if data.is_relative_to(folder) else data)
    settings = build_settings(preset, [*layers, {"data": name}])
    sources = [replace(source, path=path) if source.path == "auto" else source for source in settings.sources]
    opened = [open_source(source, str(data), objective=settings.objective) for source in sources]
    return replace(settings, source=opened[0].name if isinstance(settings.source, str) else tuple(sources))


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
