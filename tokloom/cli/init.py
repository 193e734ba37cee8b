"""`tokloom init`: the pipeline as the user's own DVC project."""

import argparse
import shlex
import shutil
import sys
from pathlib import Path

from tokloom.cli.arguments import Commands, add_settings, layers_from
from tokloom.core.errors import UserError
from tokloom.core.terminal import say


def add_commands(commands: Commands) -> None:
    parser = commands.add_parser("init", help="start a DVC project of your own")
    add = parser.add_argument
    add("folder", nargs="?", type=Path, default=Path(), metavar="DIR", help="default: the current folder")
    add("--data", type=Path, metavar="PATH", help="your data's folder or file (default: the demo)")
    add_settings(parser, config=False)
    add("--upgrade", action="store_true", help="update a project's files for the installed tokloom")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    folder = arguments.folder
    if arguments.upgrade:
        from tokloom.project.upgrade import upgrade

        if arguments.changes or arguments.data or arguments.model or arguments.preset:
            raise UserError(
                "--upgrade changes no value, so it takes no -S, --data, --model or --preset; edit params.yaml"
            )
        say("\n".join(upgrade(folder)))
        return
    from tokloom.project.init import init

    lines = init(folder, arguments.preset, layers_from(arguments), arguments.data)
    if lines is None:
        say(f"{folder} is a tokloom project already; params.yaml and dvc.yaml are unchanged")
    else:
        say("\n".join(lines))
    scripts = Path(sys.executable).parent
    is_on_path = Path(shutil.which("python") or "/").parent == scripts
    set_path = "" if is_on_path else f'PATH={shlex.quote(str(scripts))}:"$PATH" '
    enter = "" if folder == Path() else f"cd {shlex.quote(str(folder))} && "
    say(f"next: {enter}{set_path}dvc repro")
