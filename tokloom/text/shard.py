"""One shard of records to one shard of the token store."""

from typing import Any, NamedTuple

import msgspec
import numpy as np

from tokloom.core.errors import RecordError
from tokloom.runner.runner import Output
from tokloom.store.arrays import Array, Ragged, id_dtype
from tokloom.store.record import Conversation, Kind
from tokloom.store.store import read_file
from tokloom.store.tables import numbers
from tokloom.text.documents import tokenise_texts
from tokloom.text.tokenizer import Loadable


class Options(NamedTuple):
    max_len: int | None
    prefix: str
    train_on: str
    fast: bool


def tokenise_shard(records: str, loadable: Loadable, options: Options) -> Output:
    """Ragged `ids`, and `cut`; with conversations also `mask`, beside `ids`, and ragged `slots`."""
    table = read_file(records)
    texts, is_chat = table["text"].to_pylist(), numbers(table["kind"]) == Kind.CONVERSATION
    # An image without a caption has no text for a prefix to introduce.
    plain = [text and options.prefix + text for text, chat in zip(texts, is_chat, strict=True) if not chat]
    ids, cut, notes = tokenise_texts(loadable, plain, options.max_len, fast=options.fast and bool(plain))
    files: dict[str, Array] = {}
    summary: dict[str, Any] = {}
    if is_chat.any():
        from tokloom.text.chat import Chat, chat_tokenizer

        tokenizer, nothing, reasons = chat_tokenizer(loadable), np.empty(0, np.int64), {}
        others = (
            Chat(ids.entry(at), np.ones(len(ids.entry(at))), nothing, cut[at]) for at in range(len(plain))
        )
        entries = []
        for index, text in enumerate(texts):
            try:
                if is_chat[index]:
                    conversation = msgspec.json.decode(text, type=Conversation)
                    entries.append(tokenizer.encode(conversation, options.train_on, options.max_len))
                else:
                    entries.append(next(others))
            except RecordError as error:
                reasons[str(index)] = str(error)
                entries.append(Chat(nothing, nothing, nothing))
        files["mask.npy"] = Ragged.of([entry.mask for entry in entries], bool).values
        files |= Ragged.of([entry.slots for entry in entries], np.int64).files("slots")
        summary |= {"reasons": reasons} if reasons else {}
        cut = np.array([entry.cut for entry in entries], np.int64)
        ids = Ragged.of([entry.ids for entry in entries], id_dtype(loadable.tokenizer.vocab_size))
    special = loadable.tokenizer.special_ids
    # GPT-2 and its kin call their end token "unknown" too, though they never meet an unknown text.
    if list(special.values()).count(unknown := special.get("unk_token", -1)) == 1:
        summary["unknown"] = int(np.count_nonzero(ids.values == unknown))
    return Output(len(texts), {**ids.files("ids"), "cut.npy": cut, **files}, summary, tuple(notes))
