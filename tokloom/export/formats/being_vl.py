"""`being_vl`: Being-VL's training files, in which each record has the ids before, of and after its one image.

NAME_base.jsonl holds the codes and NAME_vbpe.jsonl the merged tokens. Held-out records go to
NAME_val_base.jsonl and so on.
"""

from collections import Counter
from contextlib import ExitStack
from functools import lru_cache, partial
from typing import Any

import msgspec
import numpy as np

from tokloom.dataset.examples import Examples
from tokloom.dataset.stores import shard_groups
from tokloom.export.job import (
    Faults,
    FormatMeta,
    Job,
    check_count,
    check_lines,
    mixed_records,
    record_batches,
)
from tokloom.runner.runner import Runner
from tokloom.store.arrays import Array
from tokloom.store.manifest import MANIFEST
from tokloom.store.record import SPLITS, TRAIN, Kind, text_of
from tokloom.store.store import Store
from tokloom.store.writer import StoreWriter
from tokloom.tokenizer.tokenizer import DEFINITION, from_definition, hide_special_pieces

# Being-VL ends every answer with this, although in Llama 3's vocabulary it is mere text.
ANSWER_END = "</s>"
ROLES = ("user", "assistant")
OWN_KEYS = ("token_0", "token_1", "token_image", "token_image_new")


class BeingVL:
    holds_roles = False

    def write(self, job: Job, writer: StoreWriter) -> FormatMeta:
        dataset, settings = job.dataset, job.settings.export
        limit, counts, usable = 2 if settings.mode == "pt" else None, Counter(written=0), []
        groups = shard_groups(dataset.stores.records)
        for records, skipped in job.runner.map(partial(_writable, limit), groups, shared=job.shared):
            usable.append(records)
            counts.update(skipped)
        records = mixed_records(dataset, np.concatenate(usable))
        counts["written"], lines = len(records), dict[str, int]()
        for number, split in enumerate(SPLITS):
            members = records[dataset.splits[records] == number]
            stem = settings.name if number == TRAIN else f"{settings.name}_{split}"
            names = [f"{stem}_{form}.jsonl" for form in _forms(dataset) if len(members) or number == TRAIN]
            lines |= dict.fromkeys(names, len(members))
            with ExitStack() as stack:
                files = [stack.enter_context(writer.open(name)) for name in names]
                batches = record_batches(dataset, members, 2000)
                for made in job.runner.map(partial(_lines, limit), batches, shared=job.shared):
                    for file, content in zip(files, made, strict=True):
                        file.write(content)
        size, mode = dataset.vocabulary.size, settings.mode
        return FormatMeta(format="being_vl", vocab_size=size, mode=mode, records=dict(counts), lines=lines)

    def check(self, store: Store[FormatMeta], runner: Runner) -> Faults:
        written = store.meta.records["written"]
        lines = store.meta.lines
        for name, count in lines.items():
            yield from check_lines(store, name, count)
        base = sum(count for name, count in lines.items() if name.endswith("_base.jsonl"))
        yield from check_count(f"{store.folder}/{MANIFEST}", "lines", base, written)


BEING_VL = BeingVL()


def _writable(limit: int | None, dataset: Examples, shards: range) -> tuple[Array, Counter[str]]:
    """The records of these shards that the files can hold, and the others counted by their reason."""
    usable, skipped = [], Counter[str]()
    starts = dataset.stores.records.starts
    for record in dataset.records_in(range(starts[shards.start], starts[shards.stop])).tolist():
        images = dataset.media_entries.entry(record)
        if len(images) != 1 or len(dataset.stores.field(record, "images")) != 1:
            skipped["without_exactly_one_image"] += 1
        elif not _read(dataset, record, int(images[0]), limit)[1]:
            skipped["without_questions_and_answers"] += 1
        else:
            usable.append(record)
    return np.array(usable, np.int64), skipped


def _forms(dataset: Examples) -> dict[str, tuple[str, Store[Any], str]]:
    """For each file of a split: the key of the image's ids, and the store and array that hold them."""
    stores = dataset.stores
    merged = {"vbpe": ("token_image_new", stores.merged, "tokens")} if stores.merges else {}
    return {"base": ("token_image", stores.encoded, "values"), **merged}


def _lines(limit: int | None, dataset: Examples, records: Array) -> list[bytes]:
    forms, text = _forms(dataset), _text_encoder(dataset)
    lines: dict[str, list[bytes]] = {form: [] for form in forms}
    for record in records.tolist():
        (image,) = dataset.media_entries.entry(record).tolist()
        original, turns = _read(dataset, record, image, limit)
        line = {key: value for key, value in original.items() if key not in OWN_KEYS}
        line |= {"token_0": text.before, "token_1": text.after(turns)}
        for form, (key, store, array) in forms.items():
            ids = dataset.layout.visual_ids(store.entry(image, array))
            lines[form].append(msgspec.json.encode(line | {key: ids.tolist()}) + b"\n")
    return [b"".join(lines[form]) for form in forms]


def _read(dataset: Examples, record: int, image: int, limit: int | None) -> tuple[dict[str, Any], list[str]]:
    """A record's JSON, and the text of its first turns if those are questions and answers in turn."""
    stores = dataset.stores
    kind, text, original = (stores.field(record, name) for name in ("kind", "text", "original"))
    if kind != Kind.CONVERSATION:
        place = stores.media_field(image, "place")
        llava = [{"from": "human", "value": "<image>"}, {"from": "gpt", "value": text}]
        return {"image": place, "conversations": llava}, ["", text] if text else []
    (conversation,) = stores.content(record)
    turns = [turn for turn in conversation.turns if turn.role != "system"][:limit]
    plain = all(turn.role == ROLES[at % 2] and not turn.calls for at, turn in enumerate(turns))
    # Its files supervise every answer, and have no place for reasoning.
    plain &= not conversation.prompt and not any(turn.reasoning for turn in turns)
    plain &= all(turn.supervised in (None, turn.role == "assistant") for turn in turns)
    texts = [text_of(turn.parts) for turn in turns]
    return msgspec.json.decode(original), texts if plain and len(texts) > 1 else []


class _Text:
    """The ids on either side of an image.

    A special token's string in a turn must stay text. So the tokenizer is set to match none, and the markers
    are written as private stand-ins, at which it splits the text just as it would at the real ones.
    """

    def __init__(self, dataset: Examples) -> None:
        stores, vocabulary = dataset.stores, dataset.vocabulary
        bos = stores.tokenizer.special_ids.get("bos_token")
        self.before = [token for token in (bos, vocabulary.image_start) if token is not None]
        markers = {"image_end": vocabulary.image_end, "separator": vocabulary.separator}
        for token, added in stores.new_reference().get_added_tokens_decoder().items():
            if added.content == ANSWER_END:
                markers["answer_end"] = token
        self._stand_ins = {role: f"\ufdd0{role}\ufdd1" for role in markers}

        from tokenizers import AddedToken

        self._reference = from_definition(hide_special_pieces(stores.tokens.text(f"tokenizer/{DEFINITION}")))
        self._reference.encode_special_tokens = True
        self._reference.add_tokens([AddedToken(word, normalized=False) for word in self._stand_ins.values()])
        self._real = {self._reference.token_to_id(self._stand_ins[role]): markers[role] for role in markers}

    def after(self, turns: list[str]) -> list[Any]:
        words = [self._stand_ins["image_end"], turns[0].strip()]
        end = self._stand_ins.get("answer_end", ANSWER_END)
        for at, turn in enumerate(turns[1:]):
            words += (self._stand_ins["separator"], turn) if at % 2 else (" ", turn, end)
        ids = self._reference.encode("".join(words), add_special_tokens=False).ids
        return [self._real.get(token, token) for token in ids]


_text_encoder = lru_cache(maxsize=1)(_Text)
