"""Tokenises one shard of records, which may mix conversations with documents and captions."""

from typing import Any

import msgspec
import numpy as np

from tokloom.core.errors import RecordError
from tokloom.runner.tasks import Output
from tokloom.store.arrays import Ragged, id_dtype
from tokloom.store.record import Conversation, Kind
from tokloom.store.store import read_file
from tokloom.store.tables import numbers
from tokloom.text.document_shard import Options as Options
from tokloom.text.document_shard import count_unknown, tokenise_document_shard, tokenise_prefixed
from tokloom.text.findings import summed, tally_of
from tokloom.text.tokenizer import Loadable


def tokenise_shard(records: str, loadable: Loadable, options: Options) -> Output:
    """Ragged `ids`, and `cut`; with conversations also `mask`, beside `ids`, and ragged `slots`."""
    table = read_file(records)
    is_chat = numbers(table["kind"]) == Kind.CONVERSATION
    if not is_chat.any():
        return tokenise_document_shard(records, loadable, options)
    from tokloom.text.chat import Chat, chat_tokenizer  # only conversations pay for importing Jinja

    texts, plain = table["text"].to_pylist(), np.flatnonzero(~is_chat).tolist()
    ids, cut, notes = tokenise_prefixed([texts[index] for index in plain], loadable, options)
    nothing = np.empty(0, np.int64)
    entries = [Chat(nothing, nothing, nothing)] * len(texts)
    for at, index in enumerate(plain):
        entries[index] = Chat(ids.entry(at), np.ones(len(ids.entry(at))), nothing, cut[at])
    indices, reasons, tallies = np.flatnonzero(is_chat).tolist(), {}, []
    conversations = map(msgspec.json.Decoder(Conversation).decode, [texts[index] for index in indices])
    chats, more_notes = chat_tokenizer(loadable).encode_all(
        conversations, options.train_on, options.max_len, options.fast
    )
    for index, chat in zip(indices, chats, strict=True):
        if isinstance(chat, RecordError):
            reasons[str(index)] = str(chat)
        else:
            entries[index] = chat
            tallies += [tally_of(finding, index) for finding in chat.findings]
    ids = Ragged.of([entry.ids for entry in entries], id_dtype(loadable.tokenizer.vocab_size))
    files = {
        **ids.files("ids"),
        "cut.npy": np.array([entry.cut for entry in entries], np.int64),
        "mask.npy": Ragged.of([entry.mask for entry in entries], bool).values,
        **Ragged.of([entry.slots for entry in entries], np.int64).files("slots"),
    }
    summary: dict[str, Any] = {"reasons": reasons} if reasons else {}
    summary |= {"findings": msgspec.to_builtins(summed(tallies))} if tallies else {}
    return Output(len(texts), files, summary | count_unknown(loadable.tokenizer, ids), (*notes, *more_notes))
