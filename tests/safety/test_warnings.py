"""Every warning that tokloom can print. Anything else that is wrong must be made right, or stop the run."""

import ast
from typing import NamedTuple

from tests.project.test_docs import flags
from tests.runs import ROOT
from tokloom.cli.main import build_parser
from tokloom.core.settings import Settings, SourceSettings
from tokloom.project.templates import parameter_values


class AskedBy(NamedTuple):
    """The parameter or flag by which the user asked for what the warning describes."""

    setting: str


NO_EFFECT = "the setting changes nothing, so the result is the one without it"
SAME_IDS = "the reference tokenizer does the work, so the ids are right"
SAME_BYTES = "it is about how the work is done, which changes no byte"
PASSED_ON = "it prints those that are listed where they are made"

# By module, and by a part of the message's source.
WARNINGS = {
    "calls/running.py": {"str(why)": AskedBy("filter.steps")},
    "cli/corpus.py": {"is for arrow and parquet": NO_EFFECT},
    "cli/vbpe.py": {"--torch_dtype is for a VQ-GAN": NO_EFFECT},
    "curation/benchmarks.py": {"match nothing": "so few words are no evidence of a copy"},
    "curation/selection.py": {
        "sample.allow_leaks keeps": AskedBy("sample.allow_leaks"),
        "has no column": AskedBy("filter.where"),
    },
    "curation/splits.py": {"replace moved": AskedBy("sample.own_splits")},
    "pipeline/encode_clips.py": {"audio.max_seconds cuts": AskedBy("audio.max_seconds")},
    "dataset/sampler.py": {
        "own negatives count": "every example is trained on, against the negatives it has"
    },
    "dataset/message_columns.py": {
        "problem": PASSED_ON,
        "chat_template_kwargs to GRPOConfig": "the rows hold them, and only the trainer's arguments can "
        "use them",
        "the tools to GRPOTrainer": "the rows hold them, and only the trainer's arguments can use them",
        "becomes that token": "it raises, unless the call has exact=False",
        "gets no stop token": "it raises, unless the call has exact=False",
        "as the model generates it": "it raises, unless the call has exact=False",
        "a bare caption": "it raises, unless the call has exact=False",
        "a prefill is supervised": "it raises, unless the call has exact=False",
        "alters the last digits": "it raises, unless the call has exact=False",
    },
    "inspection/diff/sides.py": {
        "is not the result that": "the records are compared as they are",
        "has no config.json": "the records are compared as they are",
        "after the result was made": "the settings that made the result are the ones shown",
    },
    "model/limits.py": {
        "for another model with its tokenizer": AskedBy("pack.max_len"),
        "pack.strategy is": AskedBy("pack.strategy"),
    },
    "pipeline/export.py": {
        "warning": PASSED_ON,
        "whole examples and no rows": AskedBy("pack.overflow"),
        "its layout is fixed": AskedBy("export.formats"),
    },
    "pipeline/pack.py": {"pack.image_prompt has no effect": NO_EFFECT, "or add data": AskedBy("pack.repeat")},
    "pipeline/tokenise.py": {
        "tally.line": AskedBy("tokenise.allow_dropped"),
        "warning": AskedBy("tokenise.tokenizer"),  # a vision model's, with other image processing
        "tokenise.prefix has no effect": NO_EFFECT,
        "it is for conversations": NO_EFFECT,
        "the reference redoes": SAME_IDS,
    },
    "pipeline/validate.py": {"lies in `data`": AskedBy("runtime.work_dir")},
    "project/init.py": {"the demo's photos": "nothing has run, and the stage that needs them stops"},
    "project/upgrade.py": {"left as it is": "the stage is the user's own"},
    "runner/runner.py": {
        "note": PASSED_ON,
        "one process alone": SAME_BYTES,
        "to keep within": SAME_BYTES,
        "a worker died": SAME_BYTES,
        "waiting for workers": SAME_BYTES,
    },
    "pipeline/vbpe_files.py": {"left out {name}": AskedBy("--max_rejected")},
    "sources/source.py": {"holds no plain text file": NO_EFFECT},
    "tokenizer/engines.py": {"the reference redid it": SAME_IDS, "[refusal]": SAME_IDS},
    "tokenizer/processor.py": {"the reference takes over": SAME_IDS},
    "vbpe/model.py": {"the pairs ran out": "every merge that the images allow is made"},
}
PRINTERS = ("log.warning", "log.error", "warnings.warn", "self._say", "self._inexact", "notes.append")


def messages(module):
    """The source of each message that a module prints, or hands to something that prints it."""
    for node in ast.walk(ast.parse(module.read_text())):
        if isinstance(node, ast.Call) and ast.unparse(node.func).endswith(PRINTERS):
            yield ast.unparse(node.args[0])
        elif isinstance(node, ast.Assign) and ast.unparse(node).startswith("notes = ["):
            yield ast.unparse(node.value)
        elif isinstance(node, ast.FunctionDef) and node.name == "_differences":
            yield from (ast.unparse(one.value) for one in ast.walk(node) if isinstance(one, ast.Yield))


def test_every_warning_is_listed_with_why_it_is_no_error():
    found = {}
    for module in ROOT.glob("tokloom/**/*.py"):
        name = module.relative_to(ROOT / "tokloom").as_posix()
        for message in set(messages(module)):
            parts = [part for part in WARNINGS.get(name, ()) if part in message]
            found.setdefault(name, []).append(max(parts, key=len, default=f"not listed: {message}"))
    assert {name: sorted(parts) for name, parts in found.items()} == {
        name: sorted(listed) for name, listed in WARNINGS.items()
    }


def test_the_settings_that_ask_for_a_warning_exist():
    known = {*parameter_values(Settings()), *flags(build_parser())}
    known |= {f"source.{key}" for key in SourceSettings.__struct_fields__}
    reasons = (reason for listed in WARNINGS.values() for reason in listed.values())
    assert {reason.setting for reason in reasons if isinstance(reason, AskedBy)} <= known
