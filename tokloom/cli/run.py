"""`tokloom init`, `run` and `check`: the pipeline as a DVC project, without DVC, and a look before either."""

import argparse
import glob
import shlex
import shutil
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from msgspec.structs import replace

from tokloom.cli.arguments import Commands, add_settings, layers_from
from tokloom.core.errors import UserError
from tokloom.core.settings import DEMO, Settings
from tokloom.core.terminal import say
from tokloom.files import storage
from tokloom.files.hub_datasets import as_hub, is_hub
from tokloom.files.storage import data_and_source

# Each of these flags sets one parameter.
FLAGS = {
    "--data": (
        "data",
        "the data folder, one source file, their URL, or OWNER/NAME on the hub (default: the demo)",
    ),
    "--source": ("source.path", "a file, folder or glob in it, or auto"),
    "--sample-size": ("sample_size", "records to keep, or all"),
    "--text-max-length": ("text_max_len", "truncate each record's text to this many tokens, or null"),
    "--image-max-length": ("image_max_len", "resize each image to at most this many positions, or null"),
    "--batch-size": ("batch_size", "rows in a batch"),
    "--seed": ("seed", "random seed for sampling and splitting"),
    "--scheduler": ("runtime.scheduler", "a Dask scheduler's address, or local"),
}


def add_commands(commands: Commands) -> None:
    _add_init(commands)
    _add_run(commands)
    _add_check(commands)


def _add_run(commands: Commands) -> None:
    parser = commands.add_parser("run", help="run all stages, without Git or DVC")
    add_settings(parser)
    add = parser.add_argument
    add("--out", metavar="DIR", help="a folder or a URL; default: intermediate/tokens_YYYYMMDD-HHMMSS")
    for flag, (key, meaning) in FLAGS.items():
        add(flag, dest=key, metavar=flag.split("-")[-1].upper(), help=meaning)
    meaning = "also write dense arrays; with --no-save-tensors and no --out, only print"
    add("--save-tensors", action=argparse.BooleanOptionalAction, help=meaning)
    parser.set_defaults(run=run_command)


def run_command(arguments: argparse.Namespace) -> None:
    from tokloom.pipeline.all_stages import new_folder, run_all
    from tokloom.pipeline.job import start_job
    from tokloom.pipeline.run import Run
    from tokloom.pipeline.settings import build_settings

    given = {key: getattr(arguments, key) for key in (*(key for key, _ in FLAGS.values()), "save_tensors")}
    given["data"] = given["data"] and as_hub(given["data"])
    if given["data"] and not is_hub(given["data"]) and storage.size(given["data"]) is not None:
        if given["source.path"]:
            raise UserError("--data names a file, which is then the source; give its folder, or no --source")
        given["data"], given["source.path"] = data_and_source(given["data"])
    changes = (f"{key}={value}" for key, value in given.items() if value is not None)
    layers = layers_from(arguments, *changes)
    settings = build_settings(arguments.preset, layers)
    only_print = arguments.save_tensors is False and arguments.out is None
    out: storage.Location
    with ExitStack() as stack:
        if only_print:
            out = Path(stack.enter_context(tempfile.TemporaryDirectory()), "out")
            default_work = ".work" if Path(".work").is_dir() else str(out.with_name("work"))
            work = settings.runtime.work_dir or default_work
            settings = replace(settings, runtime=replace(settings.runtime, work_dir=work))
        else:
            out = arguments.out or new_folder()
        if not (arguments.out and storage.exists(out)):
            stack.callback(storage.remove_if_empty, out)
        opened = stack.enter_context(Run.open(settings, out, _demo(settings)))
        job, described = start_job(opened, arguments.preset, layers)
        say(described)
        for summary in run_all(job):
            say(summary)
    if not only_print:
        say(f"wrote {out}")


def _demo(settings: Settings) -> Path | None:
    """The demo, if the settings ask for it and the working directory has none."""
    if settings.data != DEMO or Path(DEMO).is_dir():
        return None
    from tokloom.pipeline.demo import build_demo

    build_demo(folder := storage.user_cache() / DEMO)
    return folder


def _add_init(commands: Commands) -> None:
    parser = commands.add_parser("init", help="start a DVC project of your own")
    add = parser.add_argument
    add("folder", nargs="?", type=Path, default=Path(), metavar="DIR", help="default: the current folder")
    add(
        "--data",
        metavar="PATH",
        help="your data's folder or file, or OWNER/NAME on the hub (default: the demo)",
    )
    add_settings(parser, config=False)
    add("--upgrade", action="store_true", help="update a project's files for the installed tokloom")
    parser.set_defaults(run=init_command)


def init_command(arguments: argparse.Namespace) -> None:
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


SAMPLE_OF_A_PRESET = 10_000


def _add_check(commands: Commands) -> None:
    parser = commands.add_parser("check", help="show a source's format, counts and problems, before a run")
    add = parser.add_argument
    add("source", metavar="SOURCE", help="a file, folder or glob, or OWNER/NAME on the hub")
    add("--data", type=Path, metavar="DIR", help="the folder above SOURCE that also holds its images")
    add("--sample-size", help="records to open and tokenise (default: all, or 10,000 with --preset)")
    add_settings(parser, config=False)
    parser.set_defaults(run=check_command)


def check_command(arguments: argparse.Namespace) -> None:
    from tokloom.core.config import parse_change
    from tokloom.inspection.check import check
    from tokloom.pipeline.job import describe_job, lacks_model, with_job
    from tokloom.pipeline.run import Run
    from tokloom.pipeline.settings import build_settings
    from tokloom.sources.listing import split_location

    path = Path(arguments.source).absolute()
    if storage.exists(path):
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
