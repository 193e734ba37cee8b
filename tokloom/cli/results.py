"""`tokloom show` and `tokloom verify`: look at a result, and prove it whole."""

import argparse
import json
import posixpath
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from tokloom.cli.arguments import Commands, natural, positive
from tokloom.core.errors import DamagedError, UserError
from tokloom.core.terminal import plural, printable, say
from tokloom.files import storage

if TYPE_CHECKING:
    from tokloom.inspection.show import View
    from tokloom.store.store import Store

RESULT = "intermediate/, a run's folder or the OUT of `tokloom tokenise`"
FAULTS_LISTED = 20


def add_commands(commands: Commands) -> None:
    parser = commands.add_parser("show", help="look at a result: a summary, an example, a row or a token")
    parser.add_argument("folder", metavar="DIR", help=RESULT)
    add = parser.add_mutually_exclusive_group().add_argument
    add("--example", type=natural, metavar="N", help="an example's tokens; all numbers count from 0")
    add("--row", type=natural, metavar="N", help="a row's tokens")
    add("--bin", metavar="FILE", help="the .bin file in DIR that --token counts in (default: train.bin)")
    add = parser.add_argument
    add("--token", type=natural, metavar="P", help="trace one position of those back to its record")
    add("--split", choices=("train", "val", "test"), help="count examples and rows in this split alone")
    add("--limit", type=positive, default=2048, metavar="N", help="tokens to print of one example (2048)")
    add("--json", action="store_true", help="one JSON object, for scripts")
    parser.set_defaults(run=show)

    parser = commands.add_parser("verify", help="check a result's hashes, offsets, ids, budgets and counts")
    add = parser.add_argument
    add("folder", metavar="DIR", help=RESULT)
    add(
        "--against-source",
        action="store_true",
        help="redo a sample with the official tokenizer and processor",
    )
    add("--sample-size", type=positive, default=50, help="records to redo (50)")
    add("--seed", type=natural, default=42, help="decides which")
    add("--data", metavar="PATH", help="the data folder, or the IN of `tokloom tokenise`, if it has moved")
    add("--trust-remote-code", action="store_true", help="let the tokenizer run its own code")
    parser.set_defaults(run=verify)


def _folder(given: str) -> tuple[str, bool]:
    """The folder, and whether it is a pipeline's."""
    from tokloom.inspection.exported import is_pipeline

    folder = given.rstrip("/") or given
    if not storage.exists(folder):
        raise UserError(f"{folder}: no such folder; give {RESULT}")
    if (pipeline := is_pipeline(folder)) and storage.is_url(folder):
        raise UserError(f"{folder}: a pipeline's result is read from this machine; copy it here")
    return folder, pipeline


def _corpus(folder: str) -> "Store":
    from tokloom.store.store import Store

    if (store := Store(folder)).manifest.kind != "corpus":
        raise UserError(f"{folder}: only a part of a result; give {RESULT}")
    return store


def show(arguments: argparse.Namespace) -> None:
    from rich.console import Console

    if arguments.bin and arguments.token is None:
        raise UserError("--bin needs --token, the position in that file")
    folder, pipeline = _folder(arguments.folder)
    facts, lines = (_pipeline_view if pipeline else _corpus_view)(folder, arguments)
    if arguments.json:
        # Unlike msgspec, this escapes everything that a terminal would obey.
        print(json.dumps(msgspec.to_builtins(facts)))
        return
    console = Console(soft_wrap=True, markup=False, highlight=False, emoji=False)
    for line in lines:
        console.print(printable(line).replace("\n", "↵") if isinstance(line, str) else line)


def _pipeline_view(folder: str, arguments: argparse.Namespace) -> "View":
    from tokloom.dataset.examples import Dataset
    from tokloom.inspection import show
    from tokloom.inspection.show_exported import bin_token
    from tokloom.report.tokens import token_name
    from tokloom.store.store import Store

    position, example, row = arguments.token, arguments.example, arguments.row
    if example is None and row is None and position is None:
        return show.summary(Dataset(Path(folder)))
    dataset = Dataset(Path(folder), arguments.split)
    if example is not None:
        if position is None:
            return show.example(dataset, example, arguments.limit)
        return show.example_token(dataset, example, position)
    if row is not None:
        return (
            show.row(dataset, row, arguments.limit)
            if position is None
            else show.row_token(dataset, row, position)
        )

    name = arguments.bin or f"{arguments.split or 'train'}.bin"
    given = (Path(folder, name), Path(name))
    exports = sorted(Path(folder).glob("export/*/*.bin"))
    found = [
        path for path in exports if path.name == name or any(path.resolve() == own.resolve() for own in given)
    ]
    if not found:
        among = ", ".join(str(path.relative_to(folder)) for path in exports)
        raise UserError(
            f"--token: say where, with --row N, --example N{among and f' or --bin and one of {among}'}"
        )
    token, origin, offset = bin_token(Store(found[0].parent), found[0].name, position)
    place = str(found[0].relative_to(folder))
    facts, lines = show.traced(place, position, token, token_name(dataset, token), origin, offset)
    return show.View({"file": place} | facts, lines)


def _corpus_view(folder: str, arguments: argparse.Namespace) -> "View":
    from tokloom.inspection import show_exported as show
    from tokloom.inspection.show import View, traced
    from tokloom.report.tokens import vocabulary_entry

    store, position = _corpus(folder), arguments.token
    for index, view in ((arguments.example, show.document), (arguments.row, show.row)):
        if index is not None:
            return view(store, arguments.split, index, position, arguments.limit)
    if position is None:
        return show.summary(store)
    if "dtype" not in store.meta:
        raise UserError("--token: say where, with --row N or --example N")
    name = posixpath.basename(arguments.bin or f"{arguments.split or 'train'}.bin")
    token, origin, offset = show.bin_token(store, name, position)
    facts, lines = traced(
        name, position, token, vocabulary_entry(show.corpus_reference(store), token), origin, offset
    )
    return View({"file": name} | facts, lines)


def verify(arguments: argparse.Namespace) -> None:
    from tokloom.inspection.verify import verify as check

    folder, pipeline = _folder(arguments.folder)
    verdict = check(folder)
    _refuse(verdict.faults, f"{folder} is damaged; rebuild it, or run `dvc checkout`")
    say(f"{folder}: whole ({plural(verdict.files, 'file')}, {verdict.bytes / 1e6:,.1f} MB)")
    if not arguments.against_source:
        return
    from tokloom.inspection.verify_source import Sampling, corpus_against_source, pipeline_against_source

    sampling = Sampling(arguments.sample_size, arguments.seed, arguments.data, arguments.trust_remote_code)
    outcome = (
        pipeline_against_source(Path(folder), sampling)
        if pipeline
        else corpus_against_source(_corpus(folder), sampling)
    )
    _refuse(outcome.faults, f"{folder} is not what its source gives now; run it again")
    say("against the source: " + ", ".join(f"{count:,} {what}" for what, count in outcome.counts.items()))


def _refuse(faults: list[str], message: str) -> None:
    if faults := list(dict.fromkeys(faults)):
        more = [f"and {len(faults) - FAULTS_LISTED:,} more"] if faults[FAULTS_LISTED:] else []
        raise DamagedError("\n  ".join([message, *faults[:FAULTS_LISTED], *more]))
