"""`tokloom verify`, `diff` and `clean`: check results, compare them, and free the work cache."""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import msgspec

from tokloom.cli.arguments import Commands, natural, positive
from tokloom.core.errors import A_RESULT, DamagedError, UserError, plural
from tokloom.core.terminal import say
from tokloom.files import storage

FAULTS_LISTED = 20


def add_commands(commands: Commands) -> None:
    parser = commands.add_parser("verify", help="check a result's hashes, and compare it with its source")
    add = parser.add_argument
    add("folder", metavar="DIR", help=A_RESULT)
    meaning = "compare a sample with the model's own tokenizer and processor"
    add("--against-source", action="store_true", help=meaning)
    add("--sample-size", type=positive, default=50, help="records to tokenise again (50)")
    add("--seed", type=natural, default=42, help="random seed for choosing them")
    add("--data", metavar="PATH", help="the data folder, or the IN of `tokloom tokenise`, if it has moved")
    add("--trust-remote-code", action="store_true", help="let the tokenizer run its own code")
    parser.set_defaults(run=verify)
    _add_diff(commands)
    _add_clean(commands)


def verify(arguments: argparse.Namespace) -> None:
    from tokloom.inspection.verify import verify as check
    from tokloom.store.publish import readable

    if not storage.exists(folder := arguments.folder.rstrip("/") or "/"):
        raise UserError(f"{folder}: no such folder; give {A_RESULT}")
    verified = check(folder := readable(folder))
    _refuse(
        verified.faults, f"{folder} is damaged; delete these files and run it again, or run `dvc checkout`"
    )
    say(f"{folder}: whole ({plural(verified.files, 'file')}, {verified.bytes / 1e6:,.1f} MB)")
    if not arguments.against_source:
        return
    from tokloom.inspection.verify_source import Sampling, against_source

    sampling = Sampling(arguments.sample_size, arguments.seed, arguments.data, arguments.trust_remote_code)
    outcome = against_source(folder, sampling)
    _refuse(outcome.faults, f"{folder} is not what its source gives now; run it again")
    say("against the source: " + ", ".join(f"{count:,} {what}" for what, count in outcome.counts.items()))


def _refuse(faults: list[str], message: str) -> None:
    if faults := list(dict.fromkeys(faults)):
        more = [f"and {len(faults) - FAULTS_LISTED:,} more"] if faults[FAULTS_LISTED:] else []
        raise DamagedError("\n  ".join([message, *faults[:FAULTS_LISTED], *more]))


PIPED_WIDTH = 400  # so that a line in a log or a pipe is not wrapped


def _add_diff(commands: Commands) -> None:
    summary = "compare two results: settings, and added, removed, changed and moved records"
    parser = commands.add_parser("diff", help=summary, description=f"{summary.capitalize()}.")
    add = parser.add_argument
    add("a", metavar="A", help="a result folder, a Git revision or a DVC experiment")
    add("b", metavar="B", nargs="?", default="workspace", help="the same (default: the workspace)")
    add("--limit", type=_limit, default=3, metavar="N", help="records to list of each kind (3), or all")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--json", action="store_true", help="one JSON object, for scripts")
    add("--md", "--markdown", action="store_true", help="Markdown, for a pull request")
    parser.set_defaults(run=diff_command)


def _limit(text: str) -> int | None:
    return None if text == "all" else int(natural(text))


def diff_command(arguments: argparse.Namespace) -> None:
    from rich.console import Console

    from tokloom.inspection.diff.changes import find_changes
    from tokloom.inspection.diff.rendering import as_markdown, as_text
    from tokloom.inspection.diff.sides import Opener
    from tokloom.inspection.diff.summary import summarise

    with tempfile.TemporaryDirectory() as scratch:
        a, b = map(Opener(Path(scratch)).open, (arguments.a, arguments.b))
        summary = summarise(a, b, find_changes(a, b), arguments.limit)
    if arguments.json:
        print(json.dumps(msgspec.to_builtins(summary)))
    elif arguments.md:
        print(as_markdown(summary))
    else:
        console = Console(highlight=False, width=None if sys.stdout.isatty() else PIPED_WIDTH)
        for part in as_text(summary):
            console.print(part)


def _add_clean(commands: Commands) -> None:
    parser = commands.add_parser("clean", help="empty the work cache; results are untouched")
    add = parser.add_argument
    folder = "a work cache, or the OUT of `tokloom tokenise` (default: this project's)"
    add("folder", nargs="?", metavar="DIR", help=folder)
    add(
        "--tokenizers",
        action="store_true",
        help="also empty the cache of tokenizers and processors",
    )
    parser.set_defaults(run=clean_command)


def clean_command(arguments: argparse.Namespace) -> None:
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
        from tokloom.model.verdicts import forget_verdicts
        from tokloom.tokenizer.resolve import forget_tokenizers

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
