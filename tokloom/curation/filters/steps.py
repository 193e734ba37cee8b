"""`filter.steps`: functions that keep, drop or rewrite each record, in turn.

Their result takes the place of the survey's, so everything after them sees the rewritten records.
"""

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
from tokloom.core.wording import first_line
from tokloom.curation.filters.datatrove_filters import LIBRARIES, PREFIX, DatatroveFilter
from tokloom.curation.filters.user_code import UserFunction
from tokloom.curation.filters.views import text_of, view_of
from tokloom.curation.measures import VALUES, Measure, OpenPiece, strings
from tokloom.curation.survey import RECORDS, describe
from tokloom.curation.texts import whole_text
from tokloom.runner.tasks import Output
from tokloom.sources.piece import RAW, read, read_rows
from tokloom.store.record import CONTENT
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


def measure(steps: Sequence[Step], whole: bool) -> Measure:
    key = [whole, [(step.name, step.digest) for step in steps]]
    if any(isinstance(step, DatatroveFilter) for step in steps):
        return Measure(run_steps, (steps, whole), key, LIBRARIES, DATATROVE_BYTES)
    return Measure(run_steps, (steps, whole), key)


def run_steps(piece: OpenPiece, steps: Sequence[Step], whole: bool) -> Output:
    """Each step's column of VALUES holds the reason of a record that it dropped."""
    rows, sources = read(piece.surveyed.piece), read_rows(piece.surveyed.piece)
    columns = {name: rows[name] for name in RAW.names} | rows.select(CONTENT.names[:4]).to_pydict()
    functions, rewritten = [step.load() for step in steps], 0
    reasons: list[list[str | None]] = [[None] * len(rows) for _ in steps]
    for at in np.flatnonzero(piece.wanted).tolist():
        kind, text = columns["kind"][at], columns["text"][at]
        beside = {"images": columns["images"][at], "row": sources[at] if type(sources[at]) is dict else {}}
        for step, function, dropped in zip(steps, functions, reasons, strict=True):
            try:
                text, dropped[at] = _apply(function, kind, text, beside)
            except UserError as error:
                raise UserError(f"{piece.origin(at)}: the step {step.name} {error}") from error
            if dropped[at]:
                break
        else:
            rewritten += text != columns["text"][at]
            if text != columns["text"][at] and columns["original"][at]:
                columns["original"][at] = msgspec.json.encode(view_of(kind, text))
            columns["text"][at] = text
    rows = table(RAW, columns)
    is_dropped = np.array(list(map(any, zip(*reasons, strict=True))), bool)
    output = describe(rows, whole, filtered=is_dropped)
    files = {RECORDS: rows.select(CONTENT.names), **output.files, VALUES: strings(reasons)}
    return Output(len(rows), files, {**output.summary, "rewritten": rewritten})


def _apply(
    function: Callable[[dict[str, Any]], Any], kind: int, text: str, beside: dict[str, Any]
) -> tuple[str, str | None]:
    """The record's text after one step, and the reason if the step drops it."""
    before = view_of(kind, text)
    fixed = beside | ({} if "text" in before else {"text": whole_text(kind, text)})
    record = {key: copy.copy(value) for key, value in fixed.items()}
    record |= view_of(kind, text)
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
        return text, str(reason or ("it returned None" if verdict is None else "dropped"))[:200]
    after = record | verdict if isinstance(verdict, dict) else record
    for key in after.keys() - before.keys():
        if key not in fixed or after[key] != fixed[key]:
            raise UserError(f"set {key}, but here only {' and '.join(before)} can be rewritten")
    if all(after.get(key) == value for key, value in before.items()):
        return text, None
    try:
        rewritten = text_of(kind, text, dict.fromkeys(before) | after)
    except (ValueError, TypeError) as error:
        raise UserError(f"returned {first_line(error)}; fix it, or drop such a record") from error
    return (text, "no text is left") if not rewritten.strip() else (rewritten, None)
