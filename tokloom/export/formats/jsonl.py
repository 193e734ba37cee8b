"""`jsonl`: the curated records as text, in the columns that other trainers read, and tokloom too.

Each split is a file. The media are copied to images/, videos/ and audios/, and a row names them by their
paths from there.
"""

import io
import json
import posixpath
import shutil
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from tokloom.core.errors import UserError
from tokloom.dataset.examples import Examples
from tokloom.dataset.media import Image, Medium, TimedMedium
from tokloom.export.job import Faults, FormatMeta, Job, check_lines, record_batches
from tokloom.files.archives import open_place
from tokloom.media.clips import Clip, file_hash
from tokloom.media.modalities import CLIP_KINDS, MODALITIES, kind_of_file
from tokloom.runner.runner import Runner
from tokloom.sources.layouts.slots import Slots
from tokloom.store.arrays import Ragged
from tokloom.store.record import SPLITS, Kind, RecordSequence, Turn, marked_text, text_of
from tokloom.store.store import Store
from tokloom.store.writer import StoreWriter

Row = dict[str, Any]
_SUFFIXES = {"JPEG": "jpg", "MPO": "jpg", "JPEG2000": "jp2"}


class JsonLines:
    holds_roles = True

    def write(self, job: Job, writer: StoreWriter) -> FormatMeta:
        dataset, records, lines = job.dataset, job.records(), dict[str, int]()
        stores, shards = dataset.stores, range(len(dataset.stores.records.shards))
        # In the records' own order, which a chat template or truncation may have changed in the examples.
        listed = Ragged.join(list(map(stores.media_entries, shards)), np.int64)
        entries = np.unique(listed.take(records).values).tolist()
        paths = {entry: _copied(Medium.of(entry, 0, 0, stores), writer) for entry in entries}
        for number, split in enumerate(SPLITS):
            if len(members := records[dataset.splits[records] == number]):
                lines[f"{split}.jsonl"] = len(members)
                tasks = (
                    [
                        (one, [paths[entry] for entry in listed.entry(one).tolist()] if paths else [])
                        for one in batch.tolist()
                    ]
                    for batch in record_batches(dataset, members)
                )
                with writer.open(f"{split}.jsonl") as file:
                    file.writelines(job.runner.map(_lines, tasks, shared=job.shared))
        return FormatMeta(format="jsonl", vocab_size=dataset.vocabulary.size, lines=lines)

    def check(self, store: Store[FormatMeta], runner: Runner) -> Faults:
        for name, count in store.meta.lines.items():
            yield from check_lines(store, name, count)


JSONL_EXPORT = JsonLines()


def _copied(medium: Medium, writer: StoreWriter) -> Any:
    """How a row names it, once its files are in the export."""
    if isinstance(medium, TimedMedium):
        with medium.source() as data:
            return _copied_clip(data, medium.probed.clip, writer)
    from PIL import Image as Pillow

    assert isinstance(medium, Image)
    with Pillow.open(io.BytesIO(content := medium.source_bytes())) as opened:
        suffix = _SUFFIXES.get(opened.format or "", str(opened.format).lower())
    writer.write_file(path := f"images/{medium.hash[:2]}/{medium.hash[:32]}.{suffix}", content)
    return path


def _copied_clip(data: str, clip: Clip, writer: StoreWriter) -> Any:
    if clip.sound and clip.sound.place != clip.place:
        raise UserError("export.formats: jsonl keeps a video and its <audio> apart; set video.sound to false")
    paths = []
    for place in clip.frames or [clip.place]:
        digest = file_hash(data, place, clip.kind)
        # A table's cell has no name. A decoder goes by the content, and other tools only need some suffix.
        usual = MODALITIES["image" if clip.frames else clip.kind].implied[0]
        suffix = posixpath.splitext(place)[1].lower().strip() if kind_of_file(place) else usual
        paths.append(f"{clip.kind}s/{digest[:2]}/{digest[:32]}{suffix}")
        if paths[-1] not in writer.files:
            with open_place(data, place, clip.kind) as file, writer.open(paths[-1]) as copy:
                shutil.copyfileobj(file, copy)
    if clip.start is None and clip.seconds is None:
        return paths if clip.frames else paths[0]
    return {"path": paths[0], "offset": clip.start or 0.0, "duration": clip.seconds}


def _lines(dataset: Examples, records: list[tuple[int, list[Any]]]) -> bytes:
    lines = []
    for record, images in records:
        row = _row(dataset, record, images)
        for name, value in msgspec.json.decode(dataset.stores.field(record, "fields") or "{}").items():
            row[f"kept_{name}" if name in row else name] = value
        lines.append(msgspec.json.encode(row) + b"\n")
    return b"".join(lines)


def _row(dataset: Examples, record: int, images: list[Any]) -> Row:
    stores = dataset.stores
    kind, sequences, options = (
        Kind(stores.field(record, "kind")),
        stores.content(record),
        stores.options(record),
    )
    first = sequences[0]
    if kind == Kind.CONTRASTIVE:
        return _contrastive(sequences, images)
    # Each example of a conversation, and each side of a pair, lists the same images again.
    shared: Row = {}
    for part, path in zip(first.media, images, strict=False):
        shared.setdefault(f"{part.media}s", []).append(path)
    if kind == Kind.SEQ2SEQ and first.media:
        return {"audio": images[0], "text": sequences[1].text, **(sequences[1].template_kwargs or {})}
    if not first.turns:
        roles = stores.objective.named(kind, sequences) or ["text"]
        return {role: one.text for role, one in zip(roles, sequences, strict=True)} | shared
    shared |= {"tools": _tools(first.tools)} if first.tools else {}
    shared |= {"chat_template_kwargs": first.template_kwargs} if first.template_kwargs else {}
    is_plain = options.formatted or (options.plain_prompts and not stores.tokenizer.chat_template)
    is_plain &= all(one.is_plain_prompt for one in sequences)
    start = first.prompt or next(
        (at + 1 for at, turn in enumerate(first.turns) if turn.prefill), int(is_plain)
    )
    if kind in (Kind.CONVERSATION, Kind.CLASSIFIED) and not (
        is_plain or any(turn.prefill for turn in first.turns)
    ):
        only_last = options.train_on == "last" != stores.tokens.meta.train_on  # by its source alone
        return {"messages": list(map(_message, _flagged(first, only_last)))} | shared

    def side(turns: tuple[Turn, ...]) -> Any:
        return text_of(turns[0].parts) if is_plain else list(map(_message, turns))

    if kind == Kind.PROMPT or not first.turns[start:]:
        return {"prompt": side(first.turns)} | shared
    roles = ["chosen", "rejected"] if kind == Kind.PAIR else ["completion"]
    answers = {role: side(one.turns[start:]) for role, one in zip(roles, sequences, strict=True)}
    return {"prompt": side(first.turns[:start]), **answers} | shared


def _flagged(talk: RecordSequence, only_last: bool) -> list[Turn]:
    """With a weight of 0 on each answer that is only context."""
    answers = [
        at for at, turn in enumerate(talk.turns) if turn.role == "assistant" and turn.supervised is not False
    ]
    start = max([talk.prompt, *answers[-1:] * only_last])
    return [
        replace(turn, supervised=False) if at < start and at in answers else turn
        for at, turn in enumerate(talk.turns)
    ]


def _contrastive(sequences: list[RecordSequence], images: list[str]) -> Row:
    waiting, items = iter(images), list[Any]()
    for one in sequences:
        own = [next(waiting) for _ in range(len(one.media))]
        items.append({"text": one.text, "image": own if own[1:] else own[0]} if own else one.text)
    end = 2 + sum(bool(one.label) for one in sequences)
    row = {"anchor": items[0], "positive": items[1:end] if end > 2 else items[1]}
    return row | ({"negative": items[end:] if items[end + 1 :] else items[end]} if items[end:] else {})


def _tools(tools: tuple[Any, ...]) -> str:
    """As a string, since a table's reader would give every tool the parameters of all."""
    return json.dumps(tools, ensure_ascii=False)


def _message(turn: Turn) -> Row:
    message: Row = {"role": turn.role, "content": _content(turn)}
    calls = [
        {
            **({"id": call.id} if call.id else {}),
            "type": "function",
            "function": {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)},
        }
        for call in turn.calls
    ]
    others = {
        "reasoning_content": turn.reasoning,
        "tool_calls": calls,
        "tool_call_id": turn.call_id,
        "name": turn.name,
    }
    message |= {key: value for key, value in others.items() if value}
    # OpenAI's name for the flag, and ms-swift's.
    return message | (
        {} if turn.supervised is None else {"weight": int(turn.supervised), "loss": turn.supervised}
    )


def _content(turn: Turn) -> Any:
    """A string with a marker for each medium, unless that would be read as other parts."""
    text = marked_text(turn.parts)
    if turn.parts in ((), (text,)):
        return text
    if (
        turn.role != "tool"
        and tuple(part for part in Slots(False, CLIP_KINDS).parts(text) if part != "") == turn.parts
    ):
        return text
    return [
        {"type": "text", "text": part} if isinstance(part, str) else {"type": part.media}
        for part in turn.parts
    ]
