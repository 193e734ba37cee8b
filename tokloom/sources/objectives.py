"""`objective: auto`: the objective that a file's layout leaves as its only reading.

Any other layout is read for the next token, which stops at a field that suggests otherwise.
"""

from typing import Any

from tokloom.core.settings import Objective
from tokloom.sources.fields import bundle_roles, given_names, plain_name, roles
from tokloom.sources.jsons import parsed
from tokloom.sources.layout import OUTSIDE, FileLayout
from tokloom.sources.selection import is_among, select
from tokloom.sources.speakers import is_turns, speaker

Rows = list[dict[str, Any]]


def objective_of(rows: Rows, layout: FileLayout) -> Objective:
    given = given_names(layout.fields).keys()
    if given & {"anchor", "positive", "negative"}:
        return "contrastive"
    if given & {"chosen", "rejected", "label"}:
        return "preference"
    if given & {"text", "answer"}:
        return "next_token"
    rows = [select(row, layout) for row in rows]
    keys = tuple(dict.fromkeys(key for row in rows for key in row if key != OUTSIDE))
    contrast = bundle_roles(keys, layout.fields, "contrastive")
    if contrast.anchor and any(plain_name(key).startswith("pos") for key in contrast.positive):
        return "contrastive"
    if _is_preference(rows, keys, layout):
        return "preference"
    return "prompt" if _is_prompts(rows, keys, layout) else "next_token"


def _is_preference(rows: Rows, keys: tuple[str, ...], layout: FileLayout) -> bool:
    """A label of 0 or 1 may as well be a class, and a list of rejected texts an embedding's negatives."""
    used = bundle_roles(keys, layout.fields, "preference")
    if used.rejected and (used.chosen or used.conversation):
        sides = (row.get(used.rejected[0]) for row in rows)
        return not any(isinstance(side, list) and side and isinstance(side[0], str) for side in sides)
    if not (used.label and (used.conversation or (used.prompt and used.answer))):
        return False
    labels = {str(row.get(used.label[0])).lower() for row in rows} - {"none", ""}
    return bool(labels) and labels <= {"true", "false"}


def _is_prompts(rows: Rows, keys: tuple[str, ...], layout: FileLayout) -> bool:
    """No row has an answer, or a column that could hold one."""
    used = bundle_roles(keys, layout.fields, "prompt")
    if not (used.prompt or used.conversation) or roles(keys, layout.fields, False).text:
        return False
    read = {*used.context, *used.history, *(key for names in used.played().values() for key in names)}
    if not all(key in read or plain_name(key) == "id" or is_among(key, layout.keep) for key in keys):
        return False
    values = [parsed(row.get(key), python=True) for row in rows for key in used.conversation or used.prompt]
    if used.conversation and not all(isinstance(value, list) and is_turns(value) for value in values):
        return False
    turns = (turn for value in values if used.conversation and isinstance(value, list) for turn in value)
    return all(speaker(turn) in ("system", "user") for turn in turns)
