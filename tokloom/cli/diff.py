"""`tokloom diff`: what differs between two results, Git revisions or DVC experiments."""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import msgspec

from tokloom.cli.arguments import Commands, natural

PIPED_WIDTH = 400  # so that a line in a log or a pipe is not wrapped


def add_commands(commands: Commands) -> None:
    summary = "compare two results: settings, and added, removed, changed and moved records"
    parser = commands.add_parser("diff", help=summary, description=f"{summary.capitalize()}.")
    add = parser.add_argument
    add("a", metavar="A", help="a result folder, a Git revision or a DVC experiment")
    add("b", metavar="B", nargs="?", default="workspace", help="the same (default: the workspace)")
    add("--limit", type=_limit, default=3, metavar="N", help="records to list of each kind (3), or all")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--json", action="store_true", help="one JSON object, for scripts")
    add("--md", "--markdown", action="store_true", help="Markdown, for a pull request")
    parser.set_defaults(run=run)


def _limit(text: str) -> int | None:
    return None if text == "all" else int(natural(text))


def run(arguments: argparse.Namespace) -> None:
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
