"""Turns a row of any format into records: documents, captions, conversations, bundles, or rejected ones.

Reading takes each field that it uses out of a copy of the row. What is left goes to the FieldLog.
"""

from typing import Any, NamedTuple

import msgspec
from xxhash import xxh3_64_intdigest

from tokloom.core.errors import RecordError
from tokloom.sources.bundles import Bundled, OtherData
from tokloom.sources.contrasts import contrasts
from tokloom.sources.conversations import conversation
from tokloom.sources.fields import (
    EMPTY,
    Ambiguous,
    Roles,
    bundle_roles,
    document_key,
    plain_name,
    roles,
    take,
)
from tokloom.sources.image_fields import image_leftovers, locate, take_images, without_bytes
from tokloom.sources.layout import ERROR, OUTSIDE, SKIPPED, TOO_DEEP, FileLayout
from tokloom.sources.preferences import preferences
from tokloom.sources.prompts import prompts
from tokloom.sources.selection import is_among, select, split_off
from tokloom.sources.splits import split_of_value
from tokloom.sources.unused import Context, FieldLog, Leftover
from tokloom.store.ledger import EMPTY_ROW
from tokloom.store.record import TRAIN, Conversation, Kind

MAX_TEXTS = 10_000  # in one row's list
TABLES = ("csv", "parquet", "arrow")
READERS = {"preference": preferences, "prompt": prompts, "contrastive": contrasts}


class Record(NamedTuple):
    kind: int
    text: str | bytes  # a conversation or a bundle is JSON in UTF-8
    images: tuple[str, ...] = ()
    original: bytes | None = None
    fields: bytes | None = None
    name: str = ""
    split: int = -1
    error: str | None = None
    group: int = 0  # a hash of `fields.group`, or 0


class NoText(RecordError):
    pass


def records(row: Any, file: str, layout: FileLayout, log: FieldLog) -> list[Record]:
    """One record, or one for each caption in a list. A bad one holds its reason."""
    try:
        # Plain documents are the commonest rows, so they take a short cut.
        key = document_key(tuple(row), layout) if type(row) is dict else None
        if layout.format in TABLES and type(row) is dict and _is_empty_row(row):
            return []
        text = row[key] if key else None
        if key and type(text) is str and text and not text.isspace() and (text.isascii() or text.encode()):
            if len(row) > 1:
                log.add_documents([row], [other for other in row if other != key], key)
            return [Record(Kind.DOCUMENT, text, split=layout.split)]
        return convert(row, file, layout, log)
    except RecordError as error:
        return [_rejected(str(error), layout.split)]
    except UnicodeEncodeError:
        return [_rejected("invalid Unicode: half of a surrogate pair", layout.split)]
    except RecursionError:
        return [_rejected(TOO_DEEP, layout.split)]


def convert(row: Any, file: str, layout: FileLayout, log: FieldLog) -> list[Record]:
    """As `records`, but it raises for a row that gives none."""
    if isinstance(row, str) and layout.has_bundles:
        row = {"prompt" if layout.objective == "prompt" else "text": row}
    if isinstance(row, str) and not layout.expects:
        return [_text_record(row, Record(Kind.DOCUMENT, "", split=layout.split))]
    if not isinstance(row, dict):
        raise row if isinstance(row, RecordError) else RecordError("malformed row: not a JSON object")
    if OUTSIDE in row or SKIPPED in row:
        row = dict(row)
        for name, value in outside.items() if isinstance(outside := row.pop(OUTSIDE, None), dict) else ():
            log.add(name, [value], "outside", {})
        if isinstance(members := row.pop(SKIPPED, None), list):
            log.add_skipped(members)
    log.add_named(row, layout.fields)
    if ERROR in row:
        raise RecordError(str(row[ERROR]))
    if layout.has_bundles:
        return _bundle_records(row, file, layout, log)
    selected = select(row, layout)
    rest, left = dict(selected), list[Leftover]()
    used = roles(tuple(rest), layout.fields, layout.text_only)
    group = _group(rest, used)
    split, given = _split(rest, used, layout), take_images(rest, used, layout)
    talk = None
    if is_conversation(rest, used, layout):
        if split > TRAIN and all(rest[key] in EMPTY for key in used.answer):
            used = used._replace(answer=())  # it may be withheld, and the prompt must still stay out of train
        talk, given = conversation(rest, used, given, layout, left)
    located = [locate(image, file, layout) for image in given]
    left += image_leftovers(given, used) if given else ()
    images = tuple([path for path, _ in located]) if layout.images else ()
    name = "/".join([name for _, name in located])
    kind = Kind.CONVERSATION if talk else Kind.CAPTION if images else Kind.DOCUMENT
    blank = Record(kind, "", images, None, _kept(row, layout, log), name, split, group=group)
    context: Context
    if talk:
        original = msgspec.json.encode(_original(selected, rest, left, talk, layout))
        made = [Record(kind, msgspec.json.encode(talk), images, original, *blank[4:])]
        context = "answered" if talk.turns[-1].role == "assistant" else "unanswered"
    else:
        made = _text_records(rest, used, layout, blank, left)
        context = "unread" if not made else "caption" if images else "document"
    if rest or left:
        played, texts = used.played(), _texts(talk) if talk else [str(record.text) for record in made]
        for field in (*map(Leftover, rest, rest.values()), *left):
            log.add(field.name, [field.value], field.context or context, played, texts)
    if not made:
        raise NoText(f"no text field: the row has {_names(row)}")
    return made


def _is_empty_row(row: dict[str, Any]) -> bool:
    return all(value is None for value in row.values())


def _original(
    selected: dict[str, Any],
    unused: dict[str, Any],
    left: list[Leftover],
    talk: Conversation,
    layout: FileLayout,
) -> Any:
    """The row's used and kept columns. Where one holds a key that is not used, the turns as read stand in."""
    if not (unused or left):
        return without_bytes(selected)
    inner = {f"{field.name}." for field in left if field.value not in EMPTY}
    mixed = {key for key in selected if any(name.startswith(f"{key}.") for name in inner)}
    wanted = (
        key for key in selected if key not in mixed and (key not in unused or is_among(key, layout.keep))
    )
    columns = without_bytes({key: selected[key] for key in wanted})
    return columns | ({"turns": talk.turns} if mixed else {})


def _names(row: dict[str, Any]) -> str:
    return ", ".join(key[:40] for key in list(row)[:12]) or "no fields"


def read_bundles(
    row: dict[str, Any], layout: FileLayout, left: list[Leftover]
) -> tuple[list[Bundled], Roles, int, int]:
    """A row's bundles, the keys that played each role, its split and group. `left` gets what is unused."""
    rest = select(row, layout)
    if isinstance(request := rest.get("input"), dict) and "messages" in request:  # OpenAI's layout
        rest = {key: value for key, value in rest.items() if key != "input"} | request
    used = bundle_roles(tuple(rest), layout.fields, layout.objective)
    group = _group(rest, used)
    split, listed = _split(rest, used, layout), take_images(rest, used, layout)
    try:
        bundles = READERS[layout.objective](rest, used, listed, layout, left)
    except OtherData as error:
        problem, _, fix = str(error).partition("; ")
        raise OtherData(f"{problem}: the row has {_names(row)}; {fix}") from None
    left += [*image_leftovers(listed, used), *map(Leftover, rest, rest.values())]
    return bundles, used, split, group


def _bundle_records(row: dict[str, Any], file: str, layout: FileLayout, log: FieldLog) -> list[Record]:
    bundles, used, split, own_group = read_bundles(row, layout, left := list[Leftover]())
    made, fields = [], _kept(row, layout, log, bundles[0].fields)
    has_positives = any(one.bundle.members[1:2] != bundles[0].bundle.members[1:2] for one in bundles[1:])
    for kind, bundle, given, prompt_hash, _ in bundles:
        located = [locate(image, file, layout) for image in given]
        images = tuple([path for path, _ in located]) if layout.images else ()
        name = located[0][1] if located else prompt_hash
        # A positive draws its records' split. Several would each give their anchor a chance to be held out.
        group = own_group or (int(prompt_hash, 16) if has_positives and not bundle.members[0].images else 0)
        made.append(Record(kind, msgspec.json.encode(bundle), images, None, fields, name, split, group=group))
    members = [member for one in bundles for member in one.bundle.members] if left else []
    texts = [
        text for one in members for text in (_texts(one.conversation) if one.conversation else [one.text])
    ]
    for field in left:
        log.add(field.name, [field.value], field.context or "answered", used.played(), texts)
    return made


def is_conversation(row: dict[str, Any], used: Roles, layout: FileLayout) -> bool:
    if not (used.conversation or used.prompt):
        return False
    if not used.text or used.text == used.prompt:
        return True
    spoken = [key for key in used.conversation + used.prompt if row[key] not in EMPTY]
    # A `text` beside a conversation is the same words in some template; a caption is other data.
    if spoken and plain_name(used.text[0]).startswith("caption") and row[used.text[0]]:
        role = "conversation" if used.conversation else "prompt"
        raise Ambiguous(
            f'two readings: "{used.text[0]}" as captions and "{spoken[0]}" as conversations; '
            f"set {layout.option('fields.text')} or {layout.option(f'fields.{role}')}"
        )
    return bool(spoken)


def _texts(talk: Conversation) -> list[str]:
    return [text for turn in talk.turns for text in (turn.reasoning, *turn.parts) if text]


def _text_records(
    row: dict[str, Any], used: Roles, layout: FileLayout, blank: Record, left: list[Leftover]
) -> list[Record]:
    """The row's documents or captions; none if it has no field for them."""
    if layout.images and not blank.images:
        # img2dataset keeps the rows whose image it could not fetch.
        if used.image and str(status := row.get("status")).startswith("failed"):
            raise RecordError(f"failed download: {str(row.get('error_message') or status)[:200]}")
        if layout.expects:
            raise RecordError("no image")
    if not used.text:
        return [blank] if layout.expects == "images" and blank.images else []
    if used.numbered:
        texts = [text for text in map(row.pop, used.text) if text] or [None]
    else:
        text = take(row, used.text, "text", layout)
        texts = text if isinstance(text, list) and text else [text]
        if not blank.name:  # a list of documents may have gaps
            texts = [item for item in texts if item is not None] or [None]
    if len(texts) > MAX_TEXTS:
        raise RecordError(f"record too large: over {MAX_TEXTS:,} texts")
    is_null = texts == [None] or (layout.format == "csv" and not str(texts[0]).strip())
    if is_null and layout.format in TABLES and not blank.name:
        return [_rejected(EMPTY_ROW, blank.split)]
    return [_text_record(_unwrapped(text, used.text[0], left), blank) for text in texts]


def _unwrapped(text: Any, column: str, left: list[Leftover]) -> Any:
    """A text may be an object, as Karpathy's sentences are."""
    for key in ("raw", "caption", "text") if isinstance(text, dict) else ():
        if key in text:
            left += [Leftover(f"{column}.{other}", text[other]) for other in text if other != key]
            return text[key]
    return text


def _text_record(text: Any, blank: Record) -> Record:
    if type(text) in (int, float):
        text = str(text)
    if not isinstance(text, str | None):
        return _rejected("malformed text: not a string", blank.split, blank.name)
    # An empty document is ordinary (a third of WikiText's rows), and other tools give it its EOS too.
    if text is None or (blank.name and not text.strip()):
        return _rejected("empty caption" if blank.name else "empty text", blank.split, blank.name)
    text.encode()  # fails for half of a surrogate pair
    return Record(blank.kind, text, *blank[2:])


def _rejected(reason: str, split: int, name: str = "") -> Record:
    return Record(Kind.DOCUMENT, "", name=name, split=split, error=reason)


def _kept(
    row: dict[str, Any], layout: FileLayout, log: FieldLog, more: dict[str, Any] | None = None
) -> bytes | None:
    """The `keep` columns, and `more` that the objective itself carries along."""
    if not (layout.keep or more):
        return None
    for name in layout.ignore:  # which may lie inside one that is kept
        row = split_off(row, name)[1]
    fields = {name: without_bytes(split_off(row, name)[0]) for name in layout.keep}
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


def _split(row: dict[str, Any], used: Roles, layout: FileLayout) -> int:
    value = take(row, used.split, "split", layout)
    if value in (None, ""):
        return layout.split
    if (split := split_of_value(str(value))) >= 0:
        return split
    if layout.fields.split:
        raise RecordError(f"unknown split: {str(value)[:40]}")
    row[used.split[0]] = value
    return layout.split
