"""`filter.steps`: functions that keep, drop or rewrite each record in turn, before any other filter sees it."""

import copy
import os
import re
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
import numpy as np

from tokloom.core.errors import UserError
from tokloom.core.settings import Settings
from tokloom.core.wording import first_line, printable
from tokloom.curation.batch import STEPPED, VALUES, Measure, RecordBatch, RowError, whole_text
from tokloom.curation.filters.datatrove_filters import LIBRARIES, PREFIX, DatatroveFilter
from tokloom.curation.filters.user_code import UserFunction
from tokloom.curation.filters.views import View
from tokloom.runner.cache import Output
from tokloom.runner.runner import Runner
from tokloom.sources.shards import RAW
from tokloom.store.record import CONTENT, Kind
from tokloom.store.tables import table

Step = UserFunction | DatatroveFilter

DATATROVE_BYTES = 300 * 2**20
RETURNS = 'return True to keep it, False or (False, "why") to drop it, or the changed record'


def find_steps(settings: Settings) -> list[Step]:
    steps: list[Step] = []
    for name in settings.filter.steps:
        if name.startswith(PREFIX):
            steps.append(DatatroveFilter.find(name))
        elif not re.fullmatch(r"\w+(\.\w+)*:\w+(\.\w+)*", name) or name.partition(":")[0].endswith(".py"):
            fix = "give module:function, such as models.clean:keep for models/clean.py, or datatrove:NAME"
            raise UserError(f"filter.steps: cannot read {name}; {fix}")
        elif not settings.tokenise.trust_remote_code:
            fix = "allow it with tokenise.trust_remote_code: true"
            raise UserError(f"filter.steps: {name} is code that would be run; {fix}")
        else:
            steps.append(UserFunction.find(name))
    return steps


def steps_measure(runner: Runner, steps: Sequence[Step], objective: str) -> Measure:
    libraries = LIBRARIES if any(isinstance(step, DatatroveFilter) for step in steps) else ()
    call, key = runner.cached(run_steps, "sample", libraries), [(step.name, step.digest) for step in steps]
    return Measure(
        call, (steps, objective), [key, objective, call.versions], DATATROVE_BYTES if libraries else 0
    )


def run_steps(batch: RecordBatch, steps: Sequence[Step], objective: str) -> Output:
    """VALUES holds the step and the reason for each record that was dropped."""
    rows, sources = batch.parsed.table, batch.parsed.rows
    columns = {name: rows[name] for name in RAW.names} | rows.select(CONTENT.names[:4]).to_pydict()
    functions, rewritten = [(step.name, step.load()) for step in steps], 0
    dropped: list[tuple[str, str] | None] = [None] * len(rows)
    for at in np.flatnonzero(batch.is_sound).tolist():
        view, text = View(Kind(columns["kind"][at]), objective), columns["text"][at]
        beside = {"images": columns["images"][at], "row": sources[at] if type(sources[at]) is dict else {}}
        for name, function in functions:
            try:
                text, reason = _apply(function, view, text, beside)
            except UserError as error:
                raise RowError(at, f"the step {name} {error}") from error
            if reason:
                dropped[at] = name, reason
                break
        if not dropped[at] and text != columns["text"][at]:
            rewritten += 1
            columns["original"][at] = columns["original"][at] and msgspec.json.encode(view.of(text))
            columns["text"][at] = text
    return Output(
        len(rows),
        {STEPPED: table(RAW, columns), VALUES: msgspec.json.encode(dropped)},
        {"rewritten": rewritten},
    )


def _apply(
    function: Callable[[dict[str, Any]], Any], view: View, text: str, beside: dict[str, Any]
) -> tuple[str, str | None]:
    """The record's text after one step, and the reason if the step drops it."""
    before = view.of(text)
    fixed = beside | ({} if "text" in before else {"text": whole_text(view.kind, text)})
    record = {key: copy.copy(value) for key, value in fixed.items()}
    record |= view.of(text)
    try:
        verdict = function(record)
    except (Exception, SystemExit) as error:
        last = traceback.extract_tb(error.__traceback__)[-1]
        place = f"{os.path.basename(last.filename)}:{last.lineno}"
        raise UserError(f"raised {type(error).__name__} at {place} ({first_line(error)}); fix it") from error

    verdict, reason = verdict if isinstance(verdict, tuple) and len(verdict) == 2 else (verdict, "")
    if not isinstance(verdict, bool | np.bool_ | dict | None):
        raise UserError(f"returned {type(verdict).__name__}; {RETURNS}")
    if not verdict:
        return text, printable(str(reason or ("it returned None" if verdict is None else "dropped"))[:200])
    after = record | verdict if isinstance(verdict, dict) else record
    for key in after.keys() - before.keys():
        if key not in fixed or after[key] != fixed[key]:
            raise UserError(f"set {key}, but here only {' and '.join(before)} can be rewritten")
    if all(after.get(key) == value for key, value in before.items()):
        return text, None
    try:
        rewritten = view.stored(text, dict.fromkeys(before) | after)
    except (ValueError, TypeError) as error:
        raise UserError(f"returned {first_line(error)}; fix it, or drop such a record") from error
    return (text, "no text is left") if not rewritten.strip() else (rewritten, None)
