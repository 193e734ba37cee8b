"""Reads a row's prompt: its turns up to where the model is to answer."""

import re
from typing import Any

import msgspec
from msgspec.structs import replace

from tokloom.core.errors import RecordError
from tokloom.sources.fields.names import is_turns, plain_name, prompt_roles, roles, speaker
from tokloom.sources.fields.paths import is_among, parsed
from tokloom.sources.layouts.conversations import conversation, with_prefill
from tokloom.sources.layouts.layout import Draft, Layout, SourceRow, identity_of
from tokloom.sources.layouts.slots import refuse_media
from tokloom.sources.options import ReadOptions
from tokloom.store.record import Kind, RecordSequence, Turn, text_of

REFERENCE = "reference"  # the field for the answer that a conversation came with

_COMPLETIONS = ("completion", "response", "output")
_SPEAKER = re.compile(r"(?:\A\s*|\r?\n\r?\n)(Human|Assistant): ?")


def from_transcript(value: Any) -> Any:
    """The messages of a text in Anthropic HH's layout; any other value as it is."""
    if not (isinstance(value, str) and _SPEAKER.match(value)):
        return value
    _, *pieces = _SPEAKER.split(value)
    speakers, texts = pieces[::2], pieces[1::2]
    if speakers[0] != "Human" or "Assistant" not in speakers:
        return value
    return [{"role": speaker.lower(), "content": text} for speaker, text in zip(speakers, texts, strict=True)]


def read_prompt(row: SourceRow) -> tuple[RecordSequence, list[Any]]:
    """As `conversation`, without the answer's field. A transcript's open `Assistant:` is no turn."""
    for key in () if row.options.formatted else row.roles.prompt + row.roles.conversation:
        if (messages := from_transcript(row.values[key])) is not row.values[key]:
            row.values[key] = messages if messages[-1]["content"].strip() else messages[:-1]
    return conversation(without_answer(row)._replace(roles=row.roles._replace(answer=(), reasoning=())))


def without_answer(row: SourceRow) -> SourceRow:
    return row._replace(options=replace(row.options, fields=replace(row.options.fields, answer=None)))


def answer_start(turns: tuple[Turn, ...]) -> int:
    """The index of the first of the assistant's turns that a conversation ends with."""
    return max((at + 1 for at, turn in enumerate(turns) if turn.role != "assistant"), default=0)


def _records(row: SourceRow) -> list[Draft]:
    """An answer that ends a conversation goes to the field REFERENCE. In a `prompt` it is a prefill."""
    is_prompt = not row.has(*row.roles.conversation)
    talk, images = read_prompt(row)
    turns = tuple(with_prefill(talk.turns)) if is_prompt else talk.turns
    start = len(turns) if turns[-1].prefill else answer_start(turns)
    asked, answer = turns[:start], turns[start:]
    if not any(turn.parts for turn in asked):
        raise RecordError("empty prompt")
    refuse_media(answer)
    fields = {REFERENCE: _reference(answer)} if answer else None
    return [Draft(Kind.PROMPT, [replace(talk, turns=asked, prompt=0)], images, identity_of(asked), fields)]


def _reference(answer: tuple[Turn, ...]) -> str:
    """Its text or, if it has more than text, its turns as JSON."""
    if any(turn.calls or turn.reasoning for turn in answer):
        return msgspec.json.encode(answer).decode()
    return "\n".join(text_of(turn.parts) for turn in answer)


def with_rewards_kept(rows: list[dict[str, Any]], options: ReadOptions) -> ReadOptions:
    """In verl's layout, all that stands beside the prompt is for the reward."""
    keys = dict.fromkeys(key for row in rows for key in row if not key.startswith("tokloom:"))
    if options.objective not in ("auto", "prompt") or "reward_model" not in keys or options.fields.answer:
        return options
    used = prompt_roles(tuple(keys), options.fields)
    read = {*used.kwargs, *(key for names in used.played().values() for key in names)}
    others = [key for key in keys if key not in read and not is_among(key, options.keep + options.ignore)]
    others = [key for key in others if any(row.get(key) is not None for row in rows)]
    return replace(options, keep=(*options.keep, *others)) if used.prompt else options


def _is_prompts(rows: list[dict[str, Any]], keys: tuple[str, ...], options: ReadOptions) -> bool:
    """No row has an answer, or a column that could hold one. After a prefill, only a completion is one."""
    used = prompt_roles(keys, options.fields)
    prompts = [parsed(row.get(key), python=True) for row in rows for key in used.prompt]
    text = roles(keys, options.fields).text  # beside an image, a `prompt` that is a string is its caption
    if not (used.prompt or used.conversation) or (
        text and not (text == used.prompt and any(map(is_turns, prompts)))
    ):
        return False
    if prompts and all(
        isinstance(turns, list) and turns and speaker(turns[-1]) == "assistant" for turns in prompts
    ):
        answers = roles(keys, options.fields).answer
        return not any(plain_name(key) in _COMPLETIONS or is_turns(rows[0].get(key)) for key in answers)
    read = {
        *used.context,
        *used.history,
        *used.kwargs,
        *(key for names in used.played().values() for key in names),
    }
    if not all(key in read or plain_name(key) == "id" or is_among(key, options.keep) for key in keys):
        return False
    values = [parsed(row.get(key), python=True) for row in rows for key in used.conversation or used.prompt]
    if used.conversation and not all(isinstance(value, list) and is_turns(value) for value in values):
        return False
    turns = (turn for value in values if used.conversation and isinstance(value, list) for turn in value)
    return all(speaker(turn) in ("system", "user") for turn in turns)


PROMPT_ROWS = Layout(
    "prompt",
    matches=lambda values, used: bool(used.prompt or used.conversation),
    records=_records,
    roles=lambda keys, options: prompt_roles(keys, options.fields),
    suggests=_is_prompts,
    lacking="no prompt; set source.fields.prompt to its field",
)
