"""`tokloom clean`: frees the work cache."""

import argparse
from pathlib import Path

from tokloom.cli.arguments import Commands
from tokloom.core.errors import UserError
from tokloom.core.terminal import say
from tokloom.files import storage


def add_commands(commands: Commands) -> None:
    parser = commands.add_parser("clean", help="empty the work cache; results are untouched")
    add = parser.add_argument
    folder = "a work cache, or the OUT of `tokloom tokenise` (default: this project's)"
    add("folder", nargs="?", metavar="DIR", help=folder)
    add(
        "--tokenizers",
        action="store_true",
        help="also empty the cache of tokenizers and processors",
    )
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    from tokloom.runner.cache import Cache

    folder = arguments.folder or _projects_cache()
    if arguments.folder and not storage.exists(folder):
        raise UserError(f"{folder}: no such folder")
    inside = (f"{folder}/{name}" for name in (".tokloom/checkpoints", ".work"))
    folder = next(filter(storage.exists, inside), folder)
    freed = Cache(folder).trim(0)
    if freed is None:
        raise UserError(f"{folder}: a run is using it; wait until that has ended")
    if arguments.tokenizers:
        from tokloom.model.verdict import forget_verdicts
        from tokloom.text.resolve import forget_tokenizers

        forget_tokenizers()
        forget_verdicts()
    say(f"removed {freed / 1e6:,.1f} MB from {folder}")


def _projects_cache() -> str:
    from tokloom.core.config import read_mapping

    params = Path("params.yaml")
    runtime = read_mapping(params).get("runtime") if params.exists() else None
    named = runtime.get("work_dir") if isinstance(runtime, dict) else None
    root = next((folder for folder in (Path.cwd(), *Path.cwd().parents) if (folder / ".dvc").is_dir()), None)
    return str(named or (".work" if root is None or Path(".work").is_dir() else root / ".work"))
