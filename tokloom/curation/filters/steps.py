"""`filter.steps`: functions that keep, drop or rewrite each record in turn, before any other filter."""

import copy
import os
import re
import traceback
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace

from tokloom.core.errors import UserError, first_line, printable
from tokloom.core.settings import Settings
from tokloom.curation.batch import STEPPED, VALUES, Measure, RecordBatch, RowError, whole_text
from tokloom.curation.filters.datatrove import LIBRARIES, PREFIX, DatatroveFilter
from tokloom.curation.filters.user_code import UserFunction
from tokloom.objectives.table import OBJECTIVES
from tokloom.runner.cache import Output
from tokloom.runner.runner import Runner
from tokloom.sources.shards import RAW
from tokloom.store.record import (
    CONTENT,
    IMAGE,
    Kind,
    RecordSequence,
    Turn,
    decode_sequences,
    encode_sequences,
    marked_text,
)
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


class View(NamedTuple):
    kind: Kind
    objective: str

    def _named(self, text: str) -> list[tuple[str, RecordSequence]]:
        sequences = decode_sequences(self.kind, text)
        roles = OBJECTIVES[self.objective].named(self.kind, sequences)
        if roles in ([], ["text"]):
            roles = ["messages" if sequences[0].turns else "text"]
        return list(zip(roles, sequences, strict=True))

    def of(self, text: str) -> dict[str, Any]:
        view = dict[str, Any]()
        for role, sequence in self._named(text):
            start = 0 if role == "messages" else sequence.prompt
            if start:
                view["prompt"] = list(map(_message, sequence.turns[:start]))
            view[role] = list(map(_message, sequence.turns[start:])) or sequence.text
        return view

    def stored(self, text: str, view: dict[str, Any]) -> str:
        """The stored text of the record `text` once it is as in `view`. Raises ValueError if it cannot be."""
        return encode_sequences(self.kind, [_sequence(view, *named) for named in self._named(text)])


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


ROLES = ("system", "user", "assistant", "tool")


def _sequence(view: dict[str, Any], role: str, old: RecordSequence) -> RecordSequence:
    if not old.turns:
        if not (_string(view, role).strip() or old.images or role == "text"):
            raise ValueError(f"an empty {role}")
        return replace(old, parts=(*old.parts[:-1], view[role]))
    if role == "messages":
        turns = _turns(view, role, old.turns)
        if old.prompt and len(turns) != len(old.turns):
            raise ValueError("another number of messages, which leaves open where the prompt ends")
        return replace(old, turns=turns)
    prompt = _turns(view, "prompt", old.turns[: old.prompt]) if old.prompt else ()
    return replace(old, turns=prompt + _turns(view, role, old.turns[old.prompt :]), prompt=len(prompt))


def _message(turn: Turn) -> dict[str, Any]:
    others = msgspec.json.decode(msgspec.json.encode(turn))
    del others["parts"]
    return {"role": turn.role, "content": marked_text(turn.parts), **others}


def _string(view: dict[str, Any], key: str) -> str:
    if not isinstance(text := view.get(key), str):
        raise ValueError(f"a {key} that is not a string")
    text.encode()  # fails for half of a surrogate pair
    return text


def _turns(view: dict[str, Any], key: str, before: tuple[Turn, ...]) -> tuple[Turn, ...]:
    messages = view[key]
    if not (messages and isinstance(messages, list) and all(isinstance(one, dict) for one in messages)):
        raise ValueError(f"{key} without a list of messages")
    unchanged, images = list(map(_message, before)), _images(before)
    turns = tuple(
        before[unchanged.index(message)] if message in unchanged else _turn(message, images > 0)
        for message in messages
    )
    if _images(turns) != images:
        raise ValueError(f"{key} with {_images(turns)} of <image> in place of {images}")
    return turns


def _images(turns: tuple[Turn, ...]) -> int:
    return sum(turn.parts.count(IMAGE) for turn in turns)


def _turn(message: dict[str, Any], has_images: bool) -> Turn:
    content = _string(message, "content")
    others = {key: value for key, value in message.items() if key != "content"}
    if unknown := [key for key in others if key not in Turn.__struct_fields__ or key == "parts"]:
        raise ValueError(f"a message with the unknown key {unknown[0]}")
    if message.get("role") not in ROLES:
        raise ValueError(f"a message whose role is not one of {', '.join(ROLES)}")
    texts = content.split("<image>") if has_images else [content]
    parts = [part for text in texts for part in ({"media": "image"}, text) if part != ""][1:]
    return msgspec.convert(others | {"parts": parts}, Turn)
