"""Reads a row's input and target: two columns, audio and its text, or one exchange of a conversation."""

from typing import Any

from msgspec.structs import replace

from tokloom.core.errors import RecordError
from tokloom.sources.fields.names import LANGUAGE, Roles, plain_name, seq2seq_roles
from tokloom.sources.layouts.conversations import conversation
from tokloom.sources.layouts.layout import Draft, Layout, SourceRow, identity_of
from tokloom.sources.media import parts_of
from tokloom.sources.options import ReadOptions
from tokloom.store.record import AUDIO, Kind, RecordSequence, text_of


def _records(row: SourceRow) -> list[Draft]:
    if row.roles.target and not row.roles.input:
        return [_transcript(row)]
    texts = (row.text("input"), row.text("target")) if row.roles.input else _exchange(row)
    if row.images and row.options.images:
        raise RecordError(
            "unsupported content: an image or a clip beside the input, which objective seq2seq has no "
            "place for"
        )
    return [Draft(Kind.SEQ2SEQ, list(map(RecordSequence.plain, texts)), [], identity_of(texts[0]))]


def _transcript(row: SourceRow) -> Draft:
    if parts_of(row.images) != (AUDIO,):
        raise RecordError("unsupported content: more than one audio clip" if row.images else "no audio")
    # Silence has an empty transcript, and teaches a model to write nothing.
    text = (
        row.take("target")
        if row.values[row.roles.target[0]] == "" and not row.options.has_cells
        else row.text("target")
    )
    target = RecordSequence.plain(text)
    for key in [key for key in row.values if plain_name(key) in LANGUAGE and row.values[key]][:1]:
        target = replace(target, template_kwargs={"language": str(row.values.pop(key))})
    return Draft(Kind.SEQ2SEQ, [RecordSequence.plain("", [AUDIO]), target], row.images, identity_of(text))


def _exchange(row: SourceRow) -> tuple[str, str]:
    """A system prompt is the input's first line."""
    talk, _ = conversation(row)
    *asked, answer = talk.turns
    is_one = [turn.role for turn in talk.turns] in (["user", "assistant"], ["system", "user", "assistant"])
    if not is_one or talk.tools or talk.media or answer.calls or answer.reasoning:
        raise RecordError("unsupported content: more than a question and its answer, for objective seq2seq")
    if not text_of(answer.parts).strip():
        raise RecordError("empty target")
    return "\n".join(text_of(turn.parts) for turn in asked), text_of(answer.parts)


def _matches(used: Roles) -> bool:
    return bool(used.target or used.prompt or used.conversation)


def _is_seq2seq(rows: list[dict[str, Any]], keys: tuple[str, ...], options: ReadOptions) -> bool:
    return options.model == "encoder-decoder" and _matches(
        seq2seq_roles(keys, options.fields, options.images)
    )


INPUTS_AND_TARGETS = Layout(
    "seq2seq",
    matches=lambda values, used: _matches(used),
    records=_records,
    roles=lambda keys, options: seq2seq_roles(keys, options.fields, options.images),
    suggests=_is_seq2seq,
    lacking="no input with a target; set source.fields.input and source.fields.target to their fields",
)
