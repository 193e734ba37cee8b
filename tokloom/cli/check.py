"""`tokloom check`: what a source holds, before any run."""

import argparse
import glob
import tempfile
from pathlib import Path

from tokloom.cli.arguments import Commands, add_settings, data_and_source, layers_from
from tokloom.core.errors import UserError
from tokloom.core.terminal import say


def add_commands(commands: Commands) -> None:
    parser = commands.add_parser("check", help="show a source's format, counts and problems, before a run")
    add = parser.add_argument
    add("source", metavar="SOURCE", help="a file, folder or glob")
    add("--data", type=Path, metavar="DIR", help="the folder above SOURCE that also holds its images")
    add("--sample-size", default="10000", help="records to open and tokenise (10,000), or all")
    add_settings(parser, config=False)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    from tokloom.core.config import build_settings
    from tokloom.inspection.check import check
    from tokloom.pipeline.run import Run
    from tokloom.shortcuts.corpus import split_location

    path = Path(arguments.source).absolute()
    if path.exists():
        data, source = data_and_source(path)
    elif glob.has_magic(arguments.source) or not arguments.data:
        folder, source = split_location(arguments.source)
        data = Path(folder)
    else:
        data, source = arguments.data.absolute(), arguments.source
    if arguments.data and data != arguments.data.absolute():
        if not path.is_relative_to(data := arguments.data.absolute()):
            raise UserError(
                f"--data: {arguments.source} does not lie under {arguments.data}; name a folder above it"
            )
        source = str(path.relative_to(data))

    with tempfile.TemporaryDirectory() as scratch:
        # The user's -S comes after SOURCE, so that it can choose among a folder's sources.
        layers = [
            {"data": str(data), "source": source},
            *layers_from(arguments, f"sample_size={arguments.sample_size}"),
        ]
        layers.append({"text_max_len": None, "sample": {"max_rejected": 1}})
        layers.append({"runtime": {"work_dir": f"{scratch}/work"}})
        with Run.open(build_settings(arguments.preset, layers), Path(scratch, "out")) as opened:
            say(check(opened))
