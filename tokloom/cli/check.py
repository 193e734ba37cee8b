"""`tokloom check`: what a source holds, before any run."""

import argparse
import glob
import tempfile
from pathlib import Path

from tokloom.cli.arguments import Commands, add_settings, layers_from
from tokloom.core.errors import UserError
from tokloom.core.terminal import say
from tokloom.files.storage import data_and_source

SAMPLE_OF_A_PRESET = 10_000


def add_commands(commands: Commands) -> None:
    parser = commands.add_parser("check", help="show a source's format, counts and problems, before a run")
    add = parser.add_argument
    add("source", metavar="SOURCE", help="a file, folder or glob")
    add("--data", type=Path, metavar="DIR", help="the folder above SOURCE that also holds its images")
    add("--sample-size", help="records to open and tokenise (default: all, or 10,000 with --preset)")
    add_settings(parser, config=False)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    from tokloom.core.config import parse_change
    from tokloom.inspection.check import check
    from tokloom.pipeline.job import describe_job, lacks_model, with_job
    from tokloom.pipeline.run import Run
    from tokloom.pipeline.settings import build_settings
    from tokloom.sources.listing import split_location

    path = Path(arguments.source).absolute()
    if path.exists():
        folder, source = data_and_source(path)
        data = Path(folder)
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
        layers = [{"data": str(data), "source": source}, *layers_from(arguments)]
        if size := arguments.sample_size or (arguments.preset and SAMPLE_OF_A_PRESET):
            layers.append(parse_change(f"sample_size={size}"))
        layers.append(
            {"text_max_len": None, "sample": {"max_rejected": 1, "unsupported": "drop", "max_leaked": 1}}
        )
        layers.append({"runtime": {"work_dir": f"{scratch}/work"}})
        with Run.open(build_settings(arguments.preset, layers), Path(scratch, "out")) as opened:
            job = with_job(opened, arguments.preset, layers)
            assert job.sources
            say(describe_job(job.settings, job.sources, arguments.preset, layers))
            say(check(job, has_model=not lacks_model(job.sources, arguments.preset, layers)))
