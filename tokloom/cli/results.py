"""`tokloom show` and `tokloom verify`: look at a result, and check that it is undamaged."""

import argparse
import json
from typing import TYPE_CHECKING

import msgspec

from tokloom.cli.arguments import Commands, natural, positive
from tokloom.core.errors import DamagedError, UserError
from tokloom.core.terminal import say
from tokloom.core.wording import A_RESULT, plural, printable
from tokloom.files import storage

if TYPE_CHECKING:
    from tokloom.inspection.show import View

FAULTS_LISTED = 20


def add_commands(commands: Commands) -> None:
    parser = commands.add_parser("show", help="show a result's summary, or an example's tokens and loss mask")
    parser.add_argument("folder", metavar="DIR", help=A_RESULT)
    add = parser.add_mutually_exclusive_group().add_argument
    add("--example", type=natural, metavar="N", help="an example's tokens and loss mask; numbers start at 0")
    add("--row", type=natural, metavar="N", help="a row's tokens")
    add("--bin", metavar="FILE", help="the .bin file in DIR that --token counts in (default: train.bin)")
    add = parser.add_argument
    add("--token", type=natural, metavar="P", help="trace the token at position P back to its record")
    add("--split", choices=("train", "val", "test"), help="count examples and rows in this split alone")
    add("--limit", type=positive, default=2048, metavar="N", help="tokens to print of one example (2048)")
    add("--json", action="store_true", help="one JSON object, for scripts")
    parser.set_defaults(run=show)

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


def show(arguments: argparse.Namespace) -> None:
    from rich.console import Console

    from tokloom.store.publish import readable

    if arguments.bin and arguments.token is None:
        raise UserError("--bin needs --token, the position in that file")
    facts, lines = _view(readable(arguments.folder.rstrip("/") or "/"), arguments)
    if arguments.json:
        # Unlike msgspec, this escapes everything that a terminal would obey.
        print(json.dumps(msgspec.to_builtins(facts)))
        return
    console = Console(soft_wrap=True, markup=False, highlight=False, emoji=False)
    for line in lines:
        console.print(printable(line).replace("\n", "↵") if isinstance(line, str) else line)


def _view(folder: str, arguments: argparse.Namespace) -> "View":
    from tokloom.api import load
    from tokloom.inspection import show

    position, split, limit = arguments.token, arguments.split, arguments.limit
    if arguments.example is not None:
        return show.example(load(folder, split), arguments.example, position, limit)
    if arguments.row is not None:
        return show.row(load(folder, split), arguments.row, position, limit)
    if position is None:
        return show.summary(folder)
    return show.file_token(folder, arguments.bin or f"{split or 'train'}.bin", position)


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
