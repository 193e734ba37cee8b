"""The `tokloom` command. Each module adds its commands, and imports what they need only when they run."""

import argparse
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from tokloom import __version__
from tokloom.cli import corpus, looking, results, run, vbpe
from tokloom.core.errors import UserError
from tokloom.core.terminal import program


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today would stop working when a flag is added.
        super().__init__(**{"allow_abbrev": False, **options})

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}; see `{self.prog} --help`")


def build_parser() -> Parser:
    parser = Parser(
        prog="tokloom", description="Text, images, clips and conversations to training-ready tokens."
    )
    parser.add_argument("--version", action="version", version=f"tokloom {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in (run, corpus, vbpe, looking, results):
        module.add_commands(commands)
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
    with program():
        arguments = build_parser().parse_args(argv)
        arguments.run(arguments)
