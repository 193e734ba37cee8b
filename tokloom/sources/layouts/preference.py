"""Reads a row of preference data: a chosen and a rejected answer, or one answer and its label.

A side is a text, a message, the messages that follow the prompt, or the whole conversation. Whatever the
layout, both sides become whole conversations, and the turns that they share are the prompt.
"""

from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from tokloom.core.errors import RecordError
from tokloom.sources.fields.names import EMPTY, Roles, is_turns, preference_roles
from tokloom.sources.fields.paths import parsed
from tokloom.sources.fields.unused import is_good
from tokloom.sources.layouts.conversations import conversation, side_turns, with_prefill
from tokloom.sources.layouts.layout import Draft, Layout, SourceRow, identity_of
from tokloom.sources.layouts.prompt import answer_start, from_transcript, read_prompt, without_answer
from tokloom.sources.layouts.slots import refuse_media
from tokloom.sources.layouts.turns import TurnReader
from tokloom.sources.media import parts_of
from tokloom.sources.options import ReadOptions
from tokloom.store.record import Kind, RecordSequence, Turn, text_of

EQUAL = "equal sides: chosen and rejected are the same"

Side = tuple[RecordSequence, list[Any]]  # with its images


def _pair(row: SourceRow) -> Draft:
    used = row.roles
    values = {keys[0]: _value(row, role) for role in ("chosen", "rejected") if (keys := getattr(used, role))}
    has_prompt = row.has(*used.prompt, *used.conversation) or (row.images and row.options.images)
    if not has_prompt and list(map(type, values.values())) == [str, str]:
        return _plain_pair(row, *values.values())
    (chosen, images), (rejected, others) = _sides(row, values, count=2)
    if images != others:
        raise RecordError("no shared prompt: chosen and rejected have different images")
    if chosen.turns == rejected.turns:
        raise RecordError(EQUAL)
    pairs = enumerate(zip(chosen.turns, rejected.turns, strict=False))
    shortest = min(len(chosen.turns), len(rejected.turns))
    shared = next((at for at, (one, other) in pairs if one != other), shortest - 1)
    sides = [_with_prompt(side, shared) for side in (chosen, rejected)]
    return Draft(Kind.PAIR, sides, images * 2, identity_of(chosen.turns[:shared]))


def _plain_pair(row: SourceRow, *texts: str) -> Draft:
    if texts[0] == texts[1]:
        raise RecordError(EQUAL)
    # Bare answers whose prompt was lost would otherwise pass for whole texts.
    if row.roles.prompt or row.roles.conversation:
        raise RecordError("empty prompt")
    if texts[0][:2] != texts[1][:2]:
        raise RecordError("no shared prompt: the row has none, and the two texts do not start alike")
    identity = identity_of([{"text": text} for text in texts])
    return Draft(Kind.PAIR, list(map(RecordSequence.plain, texts)), row.images, identity)


def _labelled(row: SourceRow) -> Draft:
    given = row.take("label")
    if (label := is_good(given)) is None:
        raise RecordError(f"malformed label: {str(given)[:40]} is neither true nor false")
    values = {key: _value(row, "answer") for key in row.roles.answer[:1]}
    ((talk, images),) = _sides(row, values, count=1)
    # The label is about what follows the user's last turn, tool calls included.
    shared = talk.prompt or _after_question(talk)
    answered = replace(_with_prompt(talk, shared), label=label)
    return Draft(Kind.LABELLED, [answered], images, identity_of(talk.turns[:shared]), {"label": label})


def _after_question(talk: RecordSequence) -> int:
    """The index of what follows the user's last turn."""
    return max((at + 1 for at, turn in enumerate(talk.turns) if turn.role == "user"), default=0)


def _value(row: SourceRow, role: str) -> Any:
    """A side, as messages if it is a string that spells some."""
    value = row.take(role)
    if value in EMPTY:
        raise RecordError(f"empty answer: {role}")
    if isinstance(value, str) and value.startswith("[") and is_turns(messages := parsed(value, python=True)):
        return messages
    return value if row.options.formatted else from_transcript(value)


def _sides(row: SourceRow, values: dict[str, Any], count: int) -> list[Side]:
    """The conversation of each value. If the values are one short, the row's own conversation comes first.

    Beside a whole conversation, a prompt's field stays in the row, so that it is named as unused.
    """
    used, beside = row.roles, dict(row.values)
    wholes, answers = dict[str, Side](), dict[str, tuple[Turn, ...]]()

    def read(reader: Callable[[SourceRow], Side], copy: SourceRow) -> Side:
        """Each side reads the columns beside it again, from a copy."""
        side = reader(copy)
        for name in beside.keys() - copy.values.keys():
            row.values.pop(name, None)
        return side

    prompts = () if row.options.formatted else used.prompt
    after_transcript = any(from_transcript(beside[key]) is not beside[key] for key in prompts)
    for key, value in values.items():
        value = value.removeprefix(" ") if after_transcript and isinstance(value, str) else value
        reader = TurnReader(row.options.ignore, [])
        turns = side_turns(
            row._replace(values={key: value}, roles=used._replace(answer=(key,))), "answer", reader
        )
        if turns and turns[0].role == "assistant":
            answers[key] = tuple(turns)
            row.unused.extend(reader.left)
        else:
            as_whole = used._replace(conversation=(key,), prompt=(), answer=())
            wholes[key] = read(
                conversation, without_answer(row)._replace(values=beside | {key: value}, roles=as_whole)
            )
    if len(wholes) == count:
        return list(wholes.values())

    if wholes and len(values) == count:
        (talk, images) = next(iter(wholes.values()))
    elif any(beside[key] not in EMPTY for key in used.prompt + used.conversation):
        talk, images = read(read_prompt, row._replace(values=dict(beside)))
    elif row.images and row.options.images:
        talk, images = RecordSequence((Turn("user", parts_of(row.images)),)), row.images
    else:
        raise RecordError("empty prompt")
    asked = talk.turns[: answer_start(talk.turns)]
    if len(values) < count:  # as in ms-swift, the other side replaces the tool calls and results too
        asked = talk.turns[: _after_question(talk)]
    elif not wholes and talk.turns[len(asked) :] not in ((), *answers.values()):
        asked = tuple(with_prefill(talk.turns))
        if not asked[-1].prefill or any(beside[key] not in EMPTY for key in used.conversation):
            raise RecordError("malformed conversation: the prompt ends with an answer")
    sides = [
        wholes.get(key) or (replace(talk, turns=asked + answers[key], prompt=len(asked)), images)
        for key in values
    ]
    return sides if len(sides) == count else [(talk, images), *sides]


def _with_prompt(talk: RecordSequence, shared: int) -> RecordSequence:
    """With its first `shared` turns as the prompt."""
    asked, answer = talk.turns[:shared], talk.turns[shared:]
    if not answer:
        raise RecordError("empty answer")
    if answer[0].role != "assistant" or not any(turn.role == "user" for turn in asked):
        raise RecordError("no shared prompt: the sides differ before the assistant answers")
    refuse_media(answer)
    spoken = (turn for turn in answer if turn.role == "assistant")
    if not any(turn.calls or turn.reasoning or text_of(turn.parts).strip() for turn in spoken):
        raise RecordError("empty answer")
    return replace(talk, prompt=shared)


def _has_pair(used: Roles) -> bool:
    return bool(used.rejected and (used.chosen or used.conversation))


def _has_label(used: Roles) -> bool:
    return bool(used.label and (used.conversation or (used.prompt and used.answer)))


def _is_preference(rows: list[dict[str, Any]], keys: tuple[str, ...], options: ReadOptions) -> bool:
    """A label of 0 or 1 may as well be a class, and a list of rejected texts an embedding's negatives."""
    used = preference_roles(keys, options.fields)
    if _has_pair(used):
        sides = (row.get(used.rejected[0]) for row in rows)
        return not any(isinstance(side, list) and side and isinstance(side[0], str) for side in sides)
    if not _has_label(used):
        return False
    labels = {str(row.get(used.label[0])).lower() for row in rows} - {"none", ""}
    return bool(labels) and labels <= {"true", "false"}


PREFERENCES = Layout(
    "preference",
    matches=lambda values, used: _has_pair(used) or _has_label(used),
    records=lambda row: [_pair(row) if _has_pair(row.roles) else _labelled(row)],
    roles=lambda keys, options: preference_roles(keys, options.fields),
    suggests=_is_preference,
    lacking=(
        "no pair and no labelled answer; set source.fields.chosen and source.fields.rejected to their "
        "fields, or source.fields.label"
    ),
)
