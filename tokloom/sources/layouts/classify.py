"""Reads a row's text, pair of texts or conversation, and its class or score."""

import math
import re
from typing import Any

from msgspec.structs import replace

from tokloom.core.errors import RecordError
from tokloom.sources.fields.names import Roles, classify_roles, is_score, roles, seq2seq_roles
from tokloom.sources.layouts.conversations import conversation
from tokloom.sources.layouts.layout import Draft, Layout, SourceRow, identity_of
from tokloom.sources.options import ReadOptions
from tokloom.store.record import Kind, Label, RecordSequence

_INTEGER = re.compile(r"-?(0|[1-9][0-9]{0,17})")
_DECIMAL = re.compile(r"-?[0-9]*\.[0-9]+(e[-+]?[0-9]+)?|-?[0-9]+e-[0-9]+", re.IGNORECASE)


def _records(row: SourceRow) -> list[Draft]:
    used, images = row.roles, list[Any]()
    label = _label(row.take("label"), used.label[0])
    if used.text:
        sequences = [
            RecordSequence.plain(row.text(role)) for role in ("text", "text_pair") if getattr(used, role)
        ]
        if row.images and row.options.images:
            raise RecordError(
                "unsupported content: an image or a clip beside a text that is to be classified"
            )
    else:
        talk, images = conversation(row)
        sequences = [replace(talk, prompt=0)]
    labelled = [replace(sequences[0], label=label), *sequences[1:]]
    return [Draft(Kind.CLASSIFIED, labelled, images, identity_of(sequences), {"label": label})]


def _label(value: Any, column: str) -> Label:
    """A float is a score, and so is any number in a column such as `score`.

    A table's cells are all strings.
    """
    if isinstance(value, str):
        value = value.strip()
        if _INTEGER.fullmatch(value) or _DECIMAL.fullmatch(value):
            value = int(value) if _INTEGER.fullmatch(value) else float(value)
        elif value.lower() in ("true", "false"):
            value = value.lower() == "true"
    if value in (None, ""):
        raise RecordError("empty label")
    if isinstance(value, list | dict):
        raise RecordError(f"unsupported content: several labels in {column}")
    if not isinstance(value, str) and (abs(value) >= 2**63 or math.isnan(value)):
        raise RecordError(f"malformed label: {str(value)[:40]}")
    if is_score(column) and type(value) is int:
        return float(value)
    return value  # type: ignore[no-any-return]


def _matches(used: Roles) -> bool:
    return bool(used.label and (used.text or used.conversation or used.prompt))


def _is_labelled(rows: list[dict[str, Any]], keys: tuple[str, ...], options: ReadOptions) -> bool:
    """A decoder can be trained on the text alone, so for it only a pair that has no other reading counts."""
    used = classify_roles(keys, options.fields)
    if not _matches(used):
        return False
    if options.model in ("encoder", "classifier"):
        return True
    if options.model:
        other = seq2seq_roles(keys, options.fields)
        return not (other.target or other.prompt or other.conversation)
    usual = roles(keys, options.fields)
    return bool(used.text_pair) and not (usual.text or usual.prompt or usual.conversation)


LABELLED_TEXTS = Layout(
    "classify",
    matches=lambda values, used: _matches(used),
    records=_records,
    roles=lambda keys, options: classify_roles(keys, options.fields),
    suggests=_is_labelled,
    lacking=(
        "no text with a label; set source.fields.text and source.fields.label to their fields, and "
        "source.fields.text_pair for a second text"
    ),
)
