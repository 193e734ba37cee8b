"""`filter.steps`: functions that keep, drop or rewrite each record in turn, before any other filter."""

import copy
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace

from tokloom.core.errors import UserError, first_line, plural, printable
from tokloom.curation.batch import STEPPED, VALUES, Measure, RecordBatch, RowError, whole_text
from tokloom.curation.filters.datatrove import LIBRARIES, PREFIX, DatatroveFilter, LoadedFilter
from tokloom.curation.filters.lines import LineRemover
from tokloom.files.archives import holder_of
from tokloom.media.clips import clip_of, places_of
from tokloom.objectives.table import OBJECTIVES
from tokloom.runner.cache import Output
from tokloom.runner.reads import Reads
from tokloom.runner.runner import Runner
from tokloom.runner.user_code import Loaded, UserFunction
from tokloom.sources.shards import RAW
from tokloom.store.record import (
    CONTENT,
    Kind,
    Media,
    RecordSequence,
    Turn,
    decode_sequences,
    encode_sequences,
    marked_text,
)
from tokloom.store.tables import table

Step = UserFunction | DatatroveFilter | LineRemover

BATCH = 256  # records in a call of a step that takes batches
DATATROVE_BYTES = 300 * 2**20
RETURNS = 'return True to keep it, False or (False, "why") to drop it, or the changed record'


def find_steps(names: Sequence[str], *, trusted: bool) -> list[Step]:
    return [
        DatatroveFilter.find(name)
        if name.startswith(PREFIX)
        else UserFunction.find("filter.steps", name, trusted=trusted)
        for name in names
    ]


def steps_measure(runner: Runner, steps: Sequence[Step], objective: str, data: str) -> Measure:
    libraries = LIBRARIES if any(isinstance(step, DatatroveFilter) for step in steps) else ()
    call, key = runner.tracked(run_steps, "sample", libraries), [*map(repr, steps), objective]
    return Measure(call, (steps, objective, data), key, DATATROVE_BYTES if libraries else 0)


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


def run_steps(batch: RecordBatch, steps: Sequence[Step], objective: str, data: str) -> Output:
    """VALUES holds the step and the reason for each record that was dropped."""
    rows, sources = batch.parsed.table, batch.parsed.rows
    columns = {name: rows[name] for name in RAW.names} | rows.select(CONTENT.names[:4]).to_pydict()
    views, texts = [View(Kind(kind), objective) for kind in columns["kind"]], columns["text"].copy()
    dropped: list[tuple[str, str] | None] = [None] * len(rows)
    left, reads = np.flatnonzero(batch.is_sound).tolist(), Reads()
    # A step may open its records' images in C, where that is not seen.
    images = {
        holder_of(data, place) for at in left for name in columns["images"][at] for place in places_of(name)
    }

    def fixed(at: int) -> dict[str, Any]:
        return _by_kind(columns["images"][at]) | {"row": sources[at] if type(sources[at]) is dict else {}}

    for step in steps:
        with step.running() as call:
            if isinstance(call, Loaded):
                reads |= call.recorder.note_apart(images)
            size = BATCH if call.takes_batches else 1
            seen = (
                [at for at in left if views[at].kind == Kind.DOCUMENT]
                if isinstance(call, LineRemover)
                else left
            )
            for some in (seen[start : start + size] for start in range(0, len(seen), size)):
                given = [_Given(views[at], texts[at], fixed(at)) for at in some]
                try:
                    at = some[0]
                    for at, one, verdict in zip(some, given, _verdicts(call, given), strict=True):
                        texts[at], reason = _judged(one, verdict)
                        dropped[at] = (step.name, reason) if reason else None
                except UserError as error:
                    raise RowError(at, f"the step {step.name} {error}") from error
        reads |= call.recorder.reads if isinstance(call, Loaded) else {}
        left = [at for at in left if not dropped[at]]
    rewritten = [at for at in left if texts[at] != columns["text"][at]]
    for at in rewritten:
        columns["original"][at] = columns["original"][at] and msgspec.json.encode(views[at].of(texts[at]))
        columns["text"][at] = texts[at]
    files = {STEPPED: table(RAW, columns), VALUES: msgspec.json.encode(dropped)}
    return Output(len(rows), files, {"rewritten": len(rewritten)}, reads=reads)


def _by_kind(names: list[str]) -> dict[str, list[str]]:
    """`images` and, if a record has any, `videos` and `audios`."""
    paths: dict[str, list[str]] = {"images": []}
    for name in names:
        clip = clip_of(name)
        paths.setdefault(f"{clip.kind}s" if clip else "images", []).append(clip.place if clip else name)
    return paths


class _Given:
    """What a step gets of a record, which it may change in place, and the record as it was."""

    def __init__(self, view: View, text: str, beside: dict[str, Any]) -> None:
        self.view, self.text, self.before = view, text, view.of(text)
        self.fixed = beside | ({} if "text" in self.before else {"text": whole_text(view.kind, text)})
        self.record = {key: copy.copy(value) for key, value in self.fixed.items()} | view.of(text)


def _verdicts(call: Loaded | LoadedFilter | LineRemover, given: list[_Given]) -> list[Any]:
    if not call.takes_batches:
        return [call(given[0].record, given[0].text.encode())]
    verdicts = call([one.record for one in given], given[0].text.encode())
    verdicts = verdicts.tolist() if hasattr(verdicts, "tolist") else verdicts
    if not isinstance(verdicts, list | tuple) or len(verdicts) != len(given):
        what = plural(len(verdicts), "verdict") if isinstance(verdicts, list) else type(verdicts).__name__
        raise UserError(
            f"returned {what} for {plural(len(given), 'record')}; return a list with one for each"
        )
    return list(verdicts)


def _judged(given: _Given, verdict: Any) -> tuple[str, str | None]:
    """The record's text after one step, and the reason if the step drops it."""
    view, text, before, fixed, record = given.view, given.text, given.before, given.fixed, given.record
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
        if not (_string(view, role).strip() or old.media or role == "text"):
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
    unchanged, media = {repr(_message(turn)): turn for turn in before}, RecordSequence(before).media
    turns = tuple(unchanged.get(repr(message)) or _turn(message, media) for message in messages)
    if (now := RecordSequence(turns).media) != media:
        if set(media) == set(now or media) and len(set(media)) == 1:
            raise ValueError(f"{key} with {len(now)} of <{media[0].media}> in place of {len(media)}")
        raise ValueError(f"{key} without the markers {marked_text(tuple(media))} in that order")
    return turns


def _turn(message: dict[str, Any], media: list[Media]) -> Turn:
    content = _string(message, "content")
    others = {key: value for key, value in message.items() if key != "content"}
    if unknown := [key for key in others if key not in Turn.__struct_fields__ or key == "parts"]:
        raise ValueError(f"a message with the unknown key {unknown[0]}")
    if message.get("role") not in ROLES:
        raise ValueError(f"a message whose role is not one of {', '.join(ROLES)}")
    pieces = re.split(f"<({'|'.join(part.media for part in media)})>", content) if media else [content]
    parts = [{"media": piece} if at % 2 else piece for at, piece in enumerate(pieces) if piece]
    return msgspec.convert(others | {"parts": parts}, Turn)
