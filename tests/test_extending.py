"""A format, a layout, a filter, an objective and an export each take one module, and one line in a table."""

import json
import shutil
import sys

import pytest

from tests.runs import ROOT, cli, command, read_jsonl
from tests.stored.make import save_byte_tokenizer

FORMAT = """
from msgspec.structs import replace
from tokloom.sources.formats.format import Format

def matches(head):
    return replace(head.options, format="arrows") if head.suffix == ".arrows" else None

def rows(content, options):
    for number, line in enumerate(content.decode().splitlines()):
        yield number, dict(zip(("english", "french"), line.split(" => ")))

TOY = Format(rows, matches=matches)
"""
LAYOUT = """
from tokloom.sources.layouts.layout import Draft, Layout
from tokloom.store.record import Kind, RecordSequence

COLUMNS = ("english", "french")

def records(row):
    return [Draft(Kind.OTHER, [RecordSequence.plain(row.values.pop(name)) for name in COLUMNS], [])]

TOY = Layout(
    "translate",
    matches=lambda values, roles: values.keys() >= set(COLUMNS),
    records=records,
    suggests=lambda rows, keys, options: set(keys) >= set(COLUMNS),
)
"""
FILTER = """
from tokloom.curation.batch import Filter, whole_text

def measure(batch):
    return [whole_text(*record).count("!") for record in batch.records]

def rejects(counts):
    return [f"{count} marks" if count > 1 else None for count in counts]

def TOY(settings):
    yield Filter("shouting", measure, rejects, "marks")
"""
OBJECTIVE = """
import numpy as np
from tokloom.objectives.objective import Objective

def labels(sequences, ids, limits):
    return [ids[0]._replace(mask=np.zeros_like(ids[0].mask)), ids[1]]

TOY = Objective(
    roles=lambda kind, count: ["input", "target"],
    labels=labels,
    batch=lambda own, fields: {"input_ids": own["input"]["input_ids"], "labels": own["target"]["labels"]},
)
"""
EXPORT = """
from tokloom.export.job import FormatMeta, check_lines

class Texts:
    holds_roles = True

    def write(self, job, writer):
        examples = map(job.dataset.example, job.records().tolist())
        lines = [bytes(one.sequences["target"].input_ids.tolist()) + b"\\n" for one in examples]
        writer.write_file("targets.txt", b"".join(lines))
        return FormatMeta(format="texts", vocab_size=256, lines={"targets.txt": len(lines)})

    def check(self, store, runner):
        return check_lines(store, "targets.txt", store.meta.lines["targets.txt"])

TOY = Texts()
"""
# By package: the module, the line that opens its table, and the table's new line.
TOYS = {
    "sources/formats": (FORMAT, "FORMATS = {", '"arrows": TOY,'),
    "sources/layouts": (LAYOUT, "LAYOUTS = [", "TOY,"),
    "curation/filters": (FILTER, "Iterable[Filter]]] = [", "TOY,"),
    "objectives": (OBJECTIVE, "dict[str, Objective] = {", '"translate": TOY,'),
    "export/formats": (EXPORT, "dict[str, Export] = {", '"texts": TOY,'),
}
BATCH = """
import json, tokloom
batch = next(iter(tokloom.loader("out", shuffle=False)))
print(json.dumps({name: tensor.tolist() for name, tensor in batch.items()}))
"""


@pytest.fixture(scope="module")
def extended(tmp_path_factory):
    """The options that run a copy of the package with the toys, in a folder where it has made a result."""
    folder = tmp_path_factory.mktemp("extended")
    shutil.copytree(ROOT / "tokloom", folder / "tokloom", ignore=shutil.ignore_patterns("__pycache__"))
    for package, (module, opening, line) in TOYS.items():
        (folder / f"tokloom/{package}/toy.py").write_text(module)
        table = folder / f"tokloom/{package}/table.py"
        before, after = table.read_text().split(opening)
        table.write_text(
            f"from tokloom.{package.replace('/', '.')}.toy import TOY\n{before}{opening}{line}{after}"
        )
    save_byte_tokenizer(folder / "bytes")
    (folder / "data").mkdir()
    (folder / "data/a.arrows").write_text("snow => neige\nstop!! => halte\nrain => pluie\n")
    options = {"cwd": folder, "env": {"PYTHONPATH": str(folder)}}
    changes = "-Stokenise.tokenizer=bytes", "-Sexport.formats=[texts]"
    assert "job: translate on" in cli("run", "--data", "data", "--out", "out", *changes, **options).stdout
    return options


def test_the_filter_and_the_export_take_effect(extended):
    (filtered,) = read_jsonl(extended["cwd"] / "out/sample/filtered.jsonl")
    assert (filtered["file"], filtered["line"], filtered["reason"]) == ("a.arrows", 2, "shouting: 2 marks")
    assert (extended["cwd"] / "out/export/texts/targets.txt").read_text() == "neige\npluie\n"


def test_the_objective_decides_the_batch(extended):
    batch = json.loads(command(sys.executable, "-c", BATCH, **extended).stdout)
    assert batch == {
        "input_ids": [list(b"snow"), list(b"rain")],
        "labels": [[-100, *b"eige"], [-100, *b"luie"]],
    }


def test_the_commands_know_the_result(extended):
    assert "whole" in cli("verify", "out", **extended).stdout
    shown = json.loads(cli("show", "out", "--example", 1, "--json", **extended).stdout)
    assert shown["sequences"]["input"]["labels"] == [-100] * 4
    assert "target: neige" in cli("check", "data", "-Stokenise.tokenizer=bytes", **extended).stdout
