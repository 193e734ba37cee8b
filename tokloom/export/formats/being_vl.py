"""Being-VL's training files: each record with the ids before, of and after its one image."""

from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from tokloom.dataset.examples import Dataset
from tokloom.dataset.mixing import mixed_records
from tokloom.store.record import SPLITS, TRAIN, Conversation, Kind
from tokloom.text.tokenizer import from_definition, hide_special_pieces, read_definition

# Being-VL ends every answer with this, although in Llama 3's vocabulary it is mere text.
ANSWER_END = "</s>"
OWN_KEYS = ("token_0", "token_1", "token_image", "token_image_new")


def write_being_vl(
    dataset: Dataset, folder: Path, name: str, mode: str
) -> tuple[dict[str, int], dict[str, int]]:
    """Write NAME_base.jsonl and, with merges, NAME_vbpe.jsonl; for held-out records NAME_val_base.jsonl etc.

    Returns the lines of each file, and the records counted by what became of them.
    """
    stores, counts, limit = dataset.stores, Counter(written=0), 2 if mode == "pt" else None
    forms = {"base": ("token_image", stores.encoded, "values")}
    if stores.merges:
        forms["vbpe"] = ("token_image_new", stores.merged, "tokens")
    text = _Text(dataset) if stores.encoding else None

    def can_write(record: int) -> bool:
        images = dataset.image_entries.entry(record)
        if text is None or len(images) != 1 or len(stores.field(record, "images")) != 1:
            counts["without_exactly_one_image"] += 1
        elif not _read(dataset, record, int(images[0]), limit)[1]:
            counts["without_questions_and_answers"] += 1
        else:
            return True
        return False

    records = mixed_records(dataset, np.array(list(filter(can_write, dataset.records.tolist())), np.int64))
    lines: dict[str, int] = {}
    for number, split in enumerate(SPLITS):
        members = records[dataset.splits[records] == number].tolist()
        if not members and number != TRAIN:
            continue
        names = [f"{name}{'' if number == TRAIN else f'_{split}'}_{form}.jsonl" for form in forms]
        with ExitStack() as stack:
            opened = [stack.enter_context(open(folder / file, "wb")) for file in names]
            for record in members:
                assert text
                (image,) = dataset.image_entries.entry(record).tolist()
                original, turns = _read(dataset, record, image, limit)
                line = {key: value for key, value in original.items() if key not in OWN_KEYS}
                line |= {"token_0": text.before, "token_1": text.after(turns)}
                for file, (key, store, array) in zip(opened, forms.values(), strict=True):
                    ids = dataset.layout.visual_ids(store.entry(image, array))
                    file.write(msgspec.json.encode(line | {key: ids.tolist()}) + b"\n")
        lines |= dict.fromkeys(names, len(members))
        counts["written"] += len(members)
    return lines, dict(counts)


def _read(dataset: Dataset, record: int, image: int, limit: int | None) -> tuple[dict[str, Any], list[str]]:
    """A record's JSON, and the text of its first turns if those are questions and answers in turn."""
    stores = dataset.stores
    kind, text, original = (stores.field(record, name) for name in ("kind", "text", "original"))
    if kind != Kind.CONVERSATION:
        shard, at = stores.images.locate(image)
        place = stores.images.read(shard, "images.arrow")["place"][at].as_py()
        llava = [{"from": "human", "value": "<image>"}, {"from": "gpt", "value": text}]
        return {"image": place, "conversations": llava}, ["", text] if text else []
    turns = [turn for turn in msgspec.json.decode(text, type=Conversation).turns if turn.role != "system"][
        :limit
    ]
    plain = all(
        turn.role == ("user", "assistant")[at % 2] and not turn.calls for at, turn in enumerate(turns)
    )
    texts = ["".join(part or "" for part in turn.parts) for turn in turns]
    return msgspec.json.decode(original), texts if plain and len(texts) > 1 else []


class _Text:
    """The ids on either side of an image.

    A special token's string in a turn must stay text. So the tokenizer is set to match none, and the markers
    are written as private stand-ins, at which it splits the text just as it would at the real ones.
    """

    def __init__(self, dataset: Dataset) -> None:
        stores, vocabulary = dataset.stores, dataset.vocabulary
        bos = stores.tokenizer.special_ids.get("bos_token")
        self.before = [token for token in (bos, vocabulary.image_start) if token is not None]
        markers = {"image_end": vocabulary.image_end, "separator": vocabulary.separator}
        for token, added in stores.new_reference().get_added_tokens_decoder().items():
            if added.content == ANSWER_END:
                markers["answer_end"] = token
        self._stand_ins = {role: f"\ufdd0{role}\ufdd1" for role in markers}

        from tokenizers import AddedToken

        self._reference = from_definition(
            hide_special_pieces(read_definition(f"{stores.tokens.folder}/tokenizer"))
        )
        self._reference.encode_special_tokens = True
        self._reference.add_tokens([AddedToken(word, normalized=False) for word in self._stand_ins.values()])
        self._real: dict[int, Any] = {
            self._reference.token_to_id(self._stand_ins[role]): markers[role] for role in markers
        }

    def after(self, turns: list[str]) -> list[int]:
        words = [self._stand_ins["image_end"], turns[0].strip()]
        end = self._stand_ins.get("answer_end", ANSWER_END)
        for at, turn in enumerate(turns[1:]):
            words += (self._stand_ins["separator"], turn) if at % 2 else (" ", turn, end)
        ids = self._reference.encode("".join(words), add_special_tokens=False).ids
        return [self._real.get(token, token) for token in ids]
