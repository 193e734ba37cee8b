"""`tokloom init`: the pipeline as the user's own DVC project."""

import argparse
import importlib.util
import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from msgspec.structs import replace

from tokloom.cli.arguments import Commands, add_settings, data_and_source, settings_from
from tokloom.core.errors import TokloomError, UserError, missing_extra
from tokloom.core.settings import DEMO, Settings
from tokloom.core.terminal import log, say


def add_commands(commands: Commands) -> None:
    parser = commands.add_parser("init", help="start a DVC project of your own")
    parser.add_argument(
        "folder", nargs="?", type=Path, default=Path(), metavar="DIR", help="default: this one"
    )
    parser.add_argument(
        "--data", type=Path, metavar="PATH", help="your data's folder or file (default: the demo)"
    )
    add_settings(parser, config=False)
    parser.add_argument(
        "--upgrade", action="store_true", help="bring a project's files and pin up to the installed tokloom"
    )
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    from tokloom.core.config import read_config
    from tokloom.project.ignores import write_ignores
    from tokloom.project.templates import project_files
    from tokloom.runner.fingerprints import PIN, installed_pin

    folder = arguments.folder
    pin = folder / PIN
    if arguments.upgrade:
        from tokloom.project.upgrade import upgrade

        if arguments.changes or arguments.data or arguments.preset != "captions":
            raise UserError(
                "--upgrade changes no value, so it takes no -S, --data or --preset; edit params.yaml"
            )
        return say("\n".join(upgrade(folder)))

    settings = _settings(arguments, folder.absolute())
    contents = project_files(settings, pinned=True) | {PIN: f"{installed_pin()}\n"}
    there = [name for name in contents if os.path.lexists(folder / name)]
    if not pin.exists() and (
        foreign := [name for name in there if contents[name] and "__init__" not in name]
    ):
        raise UserError(
            f"{folder / foreign[0]}: already there, and tokloom overwrites nothing; "
            f"start in a folder of its own, such as `tokloom init {shlex.quote(str(folder / 'tokens'))}`"
        )
    if not shutil.which("git"):
        raise UserError("git: not found, and DVC needs it; install Git, or use `tokloom run`")
    # The pin comes first and params.yaml last, so a second `init` finishes an interrupted one.
    for name in () if "params.yaml" in there else reversed(contents):
        if name not in there:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(contents[name], encoding="utf-8")
    _start_repositories(folder)
    # The project's own data folder, which a second `init` is not told.
    write_ignores(folder, read_config(folder / "params.yaml").get("data", DEMO))

    if "params.yaml" in there:
        say(f"{folder} is a tokloom project already; params.yaml and dvc.yaml are unchanged")
    else:
        source = settings.sources[0].path
        say(f"wrote a {arguments.preset} project in {folder}, reading {source} in {settings.data}")
    scripts = Path(sys.executable).parent
    path = (
        ""
        if Path(shutil.which("python") or "/").parent == scripts
        else f'PATH={shlex.quote(str(scripts))}:"$PATH" '
    )
    return say(f"next: {'' if folder == Path() else f'cd {shlex.quote(str(folder))} && '}{path}dvc repro")


def _settings(arguments: argparse.Namespace, folder: Path) -> Settings:
    """With the data as the project will name it, and the source that `auto` finds there."""
    from tokloom.sources.source import open_source

    settings = settings_from(arguments)
    given = arguments.data or (None if settings.data == DEMO else Path(settings.data))
    if given is None:
        if not importlib.util.find_spec("skimage"):
            log.warning(f"the demo's photos: {missing_extra('scikit-image', 'demo')}")
        return settings
    if not given.exists():
        raise UserError(f"--data: there is no {given}")
    data, source = data_and_source(Path(os.path.abspath(given)))
    folder = Path(os.path.abspath(folder))
    if folder.is_relative_to(data):
        raise UserError(
            f"--data: the project would lie inside {data}, which DVC is to track; "
            "move the data into a folder of its own"
        )
    name = str(data.relative_to(folder) if data.is_relative_to(folder) else data)
    settings = settings_from(arguments, f"data={json.dumps(name, ensure_ascii=False)}")
    sources = [replace(own, path=source) if own.path == "auto" else own for own in settings.sources]
    found = [open_source(own, str(data)) for own in sources]
    if isinstance(settings.source, str):
        return replace(settings, source=found[0].name)
    return replace(settings, source=tuple(sources))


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
