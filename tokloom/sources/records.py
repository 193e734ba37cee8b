"""Turns a row of any format into records, good or rejected. What no layout uses goes to the FieldLog."""

from typing import Any, NamedTuple, cast

import msgspec
from xxhash import xxh3_64_intdigest

from tokloom.core.errors import RecordError, some
from tokloom.files.archives import is_embedded
from tokloom.sources.fields.names import EMPTY, Roles, conversation_key, given_names, take
from tokloom.sources.fields.paths import is_among, select, split_off
from tokloom.sources.fields.templates import template_key
from tokloom.sources.fields.unused import Context, FieldLog, Leftover
from tokloom.sources.layouts.documents import TABLES
from tokloom.sources.layouts.layout import Draft, NoLayout, SourceRow
from tokloom.sources.layouts.slots import has_marker
from tokloom.sources.layouts.table import layouts_of
from tokloom.sources.layouts.turns import plain_messages
from tokloom.sources.media import locate, media_leftovers, take_media, without_bytes
from tokloom.sources.options import ERROR, OUTSIDE, SKIPPED, TOO_DEEP, ReadOptions
from tokloom.sources.splits import split_of_value
from tokloom.store.record import Kind, RecordSequence, Turn, encode_sequences, text_of

_CONVERSATION = int(Kind.CONVERSATION)


class Record(NamedTuple):
    kind: int
    text: str
    images: tuple[str, ...] = ()
    original: bytes | None = None
    fields: bytes | None = None
    name: str = ""  # by which it is sampled, in place of its text
    split: int = -1
    error: str | None = None
    group: int = 0  # a hash of `fields.group`, or 0


class PlainConversations:
    """A short cut for the commonest rows: one column of `plain_messages`, and no other that plays a role."""

    def __init__(self, options: ReadOptions, log: FieldLog) -> None:
        self._options, self._log, self._keys = options, log, dict[tuple[str, ...], str | None]()
        is_altered = options.reshapes or options.ignore or options.keep or options.text_only
        self._applies = options.objective == "next_token" and not is_altered

    def records(self, row: Any) -> list[Record] | None:
        """As the function `records` gives them; None if that has to be asked."""
        if not self._applies or type(row) is not dict:
            return None
        if (columns := tuple(row)) not in self._keys:
            self._keys[columns] = conversation_key(columns, self._options)
        if not (key := self._keys[columns]):
            return None
        turns = []
        for role, text in plain_messages(row[key]):
            if not text or has_marker(text) or is_embedded(text):
                return None
            turns.append(Turn(role, (text,)))
        if not turns or turns[-1].role != "assistant":
            return None
        try:
            written, original = (
                msgspec.json.encode(RecordSequence(tuple(turns))),
                msgspec.json.encode({key: row[key]}),
            )
            for name in columns if len(columns) > 1 else ():
                if name != key:
                    self._log.add(name, [row[name]], "answered", [text_of(turn.parts) for turn in turns])
        except (UnicodeEncodeError, RecursionError):
            return None
        return [Record(_CONVERSATION, written.decode(), (), original, None, "", self._options.split)]


def records(row: Any, file: str, options: ReadOptions, log: FieldLog) -> list[Record]:
    """One record, or one for each caption in a list. A bad one holds its reason."""
    try:
        if options.format in TABLES and type(row) is dict and all(value is None for value in row.values()):
            return []
        return convert(row, file, options, log)
    except RecordError as error:
        reason = str(error)
    except UnicodeEncodeError:
        reason = "invalid Unicode: half of a surrogate pair"
    except RecursionError:
        reason = TOO_DEEP
    return [Record(Kind.DOCUMENT, "", split=options.split, error=reason)]


def convert(raw: Any, file: str, options: ReadOptions, log: FieldLog) -> list[Record]:
    """As `records`, but it raises for a row that gives none."""
    raw = _as_columns(raw, options, log)
    selected = select(raw, options)
    row, drafts, group = read_row(selected, options, raw.get(template_key("system"), ""))
    located = [[locate(image, file, options) for image in draft.images] for draft in drafts]
    fields = _kept(raw, options, log, drafts[0].fields if drafts else None)
    _log_unused(row, drafts, log)
    if not drafts:
        raise NoLayout(f"no text field: the row has {_names(raw)}")
    made = []
    for draft, places in zip(drafts, located, strict=True):
        name = "/".join([name for _, name in (places[:1] if draft.identity else places)]) or draft.identity
        if draft.error:
            made.append(Record(Kind.DOCUMENT, "", name=name, split=row.split, error=draft.error))
            continue
        images = tuple([path for path, _ in places]) if options.images else ()
        original = None
        if draft.kind == Kind.CONVERSATION:
            original = msgspec.json.encode(_original(selected, row, draft.sequences[0]))
        text = encode_sequences(draft.kind, draft.sequences)
        made.append(
            Record(draft.kind, text, images, original, fields, name, row.split, None, group or draft.group)
        )
    return made


def _as_columns(raw: Any, options: ReadOptions, log: FieldLog) -> dict[str, Any]:
    """Without what a format has added to it."""
    if isinstance(raw, str) and not options.expects:
        return {_bare_key(options): raw}
    if not isinstance(raw, dict):
        raise raw if isinstance(raw, RecordError) else RecordError("malformed row: not a JSON object")
    if OUTSIDE in raw or SKIPPED in raw:
        raw = dict(raw)
        for name, value in outside.items() if isinstance(outside := raw.pop(OUTSIDE, None), dict) else ():
            log.add(name, [value], "outside")
        if isinstance(members := raw.pop(SKIPPED, None), list):
            log.add_skipped(members)
    log.add_named(raw, options.fields)
    if ERROR in raw:
        raise RecordError(str(raw[ERROR]))
    return cast(dict[str, Any], raw)


def read_row(
    selected: dict[str, Any], options: ReadOptions, system: str = ""
) -> tuple[SourceRow, list[Draft], int]:
    """What is left of a row, its records, and its group."""
    values, request = dict(selected), selected.get("input")
    if options.objective != "next_token" and isinstance(request, dict) and "messages" in request:
        values |= values.pop("input")  # OpenAI's layout
    for layout in layouts_of(options):
        used = layout.roles(tuple(values), options)
        if layout.matches(values, used):
            group, split = _group(values, used), _split(values, used, options)
            row = SourceRow(values, used, options, take_media(values, used, options), [], split, system)
            return row, layout.records(row), group
    problem, _, fix = layout.lacking.partition("; ")
    raise NoLayout(f"{problem}: the row has {_names(selected)}; {fix}")


def _log_unused(row: SourceRow, drafts: list[Draft], log: FieldLog) -> None:
    kind = drafts[0].kind if drafts else None
    if images := drafts[0].images if kind == Kind.CONVERSATION else row.images:
        row.unused.extend(media_leftovers(images, row.roles))
    if not (row.values or row.unused):
        return
    sequences = [sequence for draft in drafts for sequence in draft.sequences]
    context: Context = "answered"
    if kind is None:
        context = "unread"
    elif kind < Kind.CONVERSATION or (kind == Kind.SEQ2SEQ and drafts[0].images):
        context = "caption" if row.images and row.options.images else "document"
    elif kind == Kind.CONVERSATION and sequences[0].turns[-1].role != "assistant":
        context = "unanswered"
    elif kind == Kind.CONTRASTIVE and not row.roles.negative:
        context = "paired"
    turns = [turn for sequence in sequences for turn in sequence.turns]
    said = [
        text for turn in turns for text in (turn.reasoning, *turn.parts) if text and isinstance(text, str)
    ]
    texts = said or [sequence.text for sequence in sequences]
    for field in (*map(Leftover, row.values, row.values.values()), *row.unused):
        log.add(field.name, [field.value], field.context or context, texts)


def _names(row: dict[str, Any]) -> str:
    return some([key[:40] for key in row], 30) or "no fields"


def _original(selected: dict[str, Any], row: SourceRow, talk: RecordSequence) -> Any:
    """The row's used and kept columns. Where one holds a key that is not used, the turns as read stand in."""
    unused, left = row.values, row.unused
    if not (unused or left or row.system):
        return without_bytes(selected)
    inner = {f"{field.name}." for field in left if field.value not in EMPTY}
    mixed = {key for key in selected if any(name.startswith(f"{key}.") for name in inner)}
    wanted = (
        key for key in selected if key not in mixed and (key not in unused or is_among(key, row.options.keep))
    )
    columns = without_bytes({key: selected[key] for key in wanted})
    return columns | ({"turns": talk.turns} if mixed or row.system else {})


def _kept(
    row: dict[str, Any], options: ReadOptions, log: FieldLog, more: dict[str, Any] | None = None
) -> bytes | None:
    """The `keep` columns, and `more` that the objective itself carries along."""
    if not (options.keep or more):
        return None
    for name in options.ignore:  # which may lie inside one that is kept
        row = split_off(row, name)[1]
    fields = {name: without_bytes(split_off(row, name)[0]) for name in options.keep}
    for name, value in (more or {}).items():
        is_taken = fields.get(name) is not None and name != "label"
        fields[f"own_{name}" if is_taken else name] = value
    log.add_kept(fields)
    return msgspec.json.encode(fields)


def _group(row: dict[str, Any], used: Roles) -> int:
    """Its field is taken out of the row unless it plays another role too. 7, "7" and 7.0 are one group."""
    if not used.group:
        return 0
    is_shared = any(used.group[0] in keys for role, keys in used.played().items() if role != "group")
    value = row[used.group[0]] if is_shared else row.pop(used.group[0])
    name = str(value).strip().removesuffix(".0")
    return 0 if value in EMPTY else xxh3_64_intdigest(name.encode(errors="backslashreplace"))


def _split(row: dict[str, Any], used: Roles, options: ReadOptions) -> int:
    value = take(row, used.split, "split", options)
    if value in (None, ""):
        return options.split
    if (split := split_of_value(str(value))) >= 0:
        return split
    if options.fields.split:
        raise RecordError(f"unknown split: {str(value)[:40]}")
    row[used.split[0]] = value
    return options.split


def _bare_key(options: ReadOptions) -> str:
    """The column that a bare string stands for."""
    role = "prompt" if options.objective == "prompt" else "text"
    return given_names(options.fields).get(role, (role,))[0]
