"""`tokloom show`, `find` and `view`: look inside a result."""

import argparse
import json
import sys
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from tokloom.cli.arguments import Commands, natural, positive
from tokloom.core.errors import A_RESULT, UserError, plural, printable, require

if TYPE_CHECKING:
    from rich.console import Console

    from tokloom.inspection.show import View


def add_commands(commands: Commands) -> None:
    parser = _add(commands, "show", "show a result's summary, an example's tokens and loss mask, or a step")
    add = parser.add_mutually_exclusive_group().add_argument
    add(
        "--example",
        metavar="N",
        help="an example's tokens and loss mask, by its number from 0 or as FILE:LINE",
    )
    add("--row", type=natural, metavar="N", help="a row's tokens")
    add(
        "--step",
        type=natural,
        metavar="N",
        help="what each rank got at a training step, from 0; needs --state",
    )
    add("--bin", metavar="FILE", help="the .bin file in DIR that --token counts in (default: train.bin)")
    add = parser.add_argument
    add("--token", type=natural, metavar="P", help="trace the token at position P back to its record")
    add("--split", choices=("train", "val", "test"), help="count examples and rows in this split alone")
    add("--limit", type=positive, default=2048, metavar="N", help="tokens to print of one example (2048)")
    add("--json", action="store_true", help="JSON, for scripts")
    parser.set_defaults(run=show)

    parser = _add(commands, "find", "search a result for a text, whatever its letter case and tokens")
    add = parser.add_argument
    add("text", metavar="TEXT", help="what to find; put -- before one that starts with a hyphen")
    add("--regex", action="store_true", help="TEXT is a regular expression, in RE2's syntax")
    add("--left-out", action="store_true", help="also search the records that were left out, in the data")
    add("--limit", type=positive, metavar="N", help="stop after so many hits")
    add("--json", action="store_true", help="a JSON list, for scripts")
    parser.set_defaults(run=find)

    parser = _add(commands, "view", "browse a result in a page that only this machine can open")
    add = parser.add_argument
    add("--port", type=natural, metavar="N", help="on 127.0.0.1 (default: 8765, or else a free one)")
    add("--diff", metavar="A", help="an earlier result, a Git revision or a DVC experiment to compare with")
    parser.set_defaults(run=view)


def _add(commands: Commands, name: str, summary: str) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = commands.add_parser(
        name, help=summary, description=f"{summary.capitalize()}."
    )
    add = parser.add_argument
    add("folder", type=lambda name: name.rstrip("/") or "/", metavar="DIR", help=A_RESULT)
    add("--state", type=Path, metavar="FILE", help="a loader's state as JSON, which tells the training steps")
    add("--data", metavar="PATH", help="the data folder, or the IN of `tokloom tokenise`, if it has moved")
    add("--trust-remote-code", action="store_true", help="run source.map, to read records that were left out")
    return parser


def _console() -> "Console":
    from rich.console import Console

    return Console(soft_wrap=True, markup=False, highlight=False, emoji=False)


def _as_json(facts: object) -> str:
    """Unlike msgspec, this escapes everything that a terminal would obey."""
    return json.dumps(msgspec.to_builtins(facts))


def show(arguments: argparse.Namespace) -> None:
    from tokloom.store.publish import readable

    if arguments.bin and arguments.token is None:
        raise UserError("--bin needs --token, the position in that file")
    if (arguments.step is None) != (arguments.state is None):
        raise UserError("--step and --state go together: a step's number, and a loader's state as JSON")
    facts, lines = _shown(readable(arguments.folder), arguments)
    if arguments.json:
        print(_as_json(facts))
        return
    console = _console()
    for line in lines:
        console.print(printable(line).replace("\n", "↵") if isinstance(line, str) else line)


def _shown(folder: str, arguments: argparse.Namespace) -> "View":
    from tokloom.api import load
    from tokloom.inspection import show

    position, split, limit, data = arguments.token, arguments.split, arguments.limit, arguments.data
    if arguments.example is not None and arguments.example.isdecimal():
        return show.example(load(folder, split, data), int(arguments.example), position, limit)
    if arguments.example is not None or arguments.step is not None:
        return _traced(folder, arguments)
    if arguments.row is not None:
        return show.row(load(folder, split, data), arguments.row, position, limit)
    if position is None:
        return show.summary(folder)
    return show.file_token(folder, arguments.bin or f"{split or 'train'}.bin", position)


def _traced(folder: str, arguments: argparse.Namespace) -> "View":
    from tokloom.api import load
    from tokloom.inspection import trace
    from tokloom.inspection.records import Name, Records
    from tokloom.inspection.source_records import SourceTexts

    dataset = load(folder, "all", arguments.data)
    if arguments.step is not None:
        return trace.step(trace.open_history(dataset, arguments.state), arguments.step)
    name = Name.parse(arguments.example)
    texts = SourceTexts(Records(dataset), arguments.data, arguments.trust_remote_code)
    return trace.record(texts, name, arguments.token, arguments.limit)


def find(arguments: argparse.Namespace) -> None:
    from tokloom.api import load
    from tokloom.inspection import trace
    from tokloom.inspection.find import Searcher, left_out_hits, visits_of
    from tokloom.inspection.patterns import Pattern
    from tokloom.inspection.records import Records
    from tokloom.inspection.source_records import SourceTexts
    from tokloom.runner.runner import Runner

    pattern, dataset = (
        Pattern.of(arguments.text, arguments.regex),
        load(arguments.folder, "all", arguments.data),
    )
    history = trace.open_history(dataset, arguments.state) if arguments.state else None
    console, count = _console(), 0
    with Runner.temporary() as runner:
        hits = Searcher(dataset).hits(runner, pattern)
        if arguments.left_out:
            texts = SourceTexts(Records(dataset), arguments.data, arguments.trust_remote_code)
            hits = chain(hits, left_out_hits(runner, texts, pattern))
        for count, hit in enumerate(islice(hits, arguments.limit), 1):
            visits = visits_of(history, hit) if history else None
            if arguments.json:
                print("[" if count == 1 else ",", _as_json(trace.hit_facts(dataset, hit, visits)), flush=True)
            elif console.is_terminal:
                console.print(trace.hit_line(dataset, hit, visits))
            else:  # ten times as fast
                print(trace.hit_line(dataset, hit, visits).plain, flush=True)
    if arguments.json:
        print("]" if count else "[]")
    else:
        more = (
            "" if arguments.left_out or count else "; --left-out also searches the records that were left out"
        )
        print(f"{'stopped after ' * (count == arguments.limit)}{plural(count, 'hit')}{more}", file=sys.stderr)


def view(arguments: argparse.Namespace) -> None:
    for module in ("starlette", "uvicorn"):
        require(module, "view")
    from tokloom.inspection.view.server import serve
    from tokloom.inspection.view.site import Options

    options = Options(arguments.state, arguments.diff, arguments.data, arguments.trust_remote_code)
    serve(arguments.folder, options, arguments.port)
