"""Tokenises one shard of bundles: pairs, labelled answers, prompts, or anchors with their passages.

A record's sequences lie end to end in its `ids`, and `sequences` says where each ends.
"""

from typing import Any, NamedTuple

import msgspec
import numpy as np

from tokloom.core.errors import RecordError
from tokloom.runner.tasks import Output
from tokloom.store.arrays import Array, Ragged, id_dtype, offsets_of
from tokloom.store.record import Bundle, Kind
from tokloom.store.store import read_file
from tokloom.text.chat import PROMPT, Chat, chat_tokenizer
from tokloom.text.document_shard import Options, count_unknown
from tokloom.text.documents import tokenise_texts
from tokloom.text.findings import summed, tally_of
from tokloom.text.tokenizer import Loadable

_NO_IDS = np.empty(0, np.int64)


class _Job(NamedTuple):
    kind: Kind
    loadable: Loadable
    options: Options
    notes: list[str]


def tokenise_bundle_shard(records: str, loadable: Loadable, options: Options) -> Output:
    """The files of `tokenise_shard`, where a slot counts from the start of its own sequence.

    Ragged `sequences` is int64 (n, 4): each one's ids, images, Kind, and the tokens that were cut from it.
    """
    table = read_file(records)
    bundles = list(map(msgspec.json.Decoder(Bundle).decode, table["text"].to_pylist()))
    job = _Job(Kind(table["kind"][0].as_py()), loadable, options, [])
    texts, conversations = iter(_texts(bundles, job)), iter(_conversations(bundles, job))
    entries, reasons, tallies = list[list[Chat]](), {}, []
    for index, bundle in enumerate(bundles):
        whole = [next(conversations if member.conversation else texts) for member in bundle.members]
        try:
            entries.append(_finished(bundle, whole, job))
        except RecordError as error:
            reasons[str(index)] = str(error)
            entries.append([Chat(_NO_IDS, _NO_IDS, _NO_IDS)] * len(whole))
        # What the sides share is found in each of them.
        findings = dict.fromkeys(finding for chat in entries[-1] for finding in chat.findings)
        tallies += [tally_of(finding, index) for finding in findings]

    def joined(name: str, dtype: Any) -> Ragged:
        return Ragged.of(
            [np.concatenate([getattr(chat, name) for chat in chats]) for chats in entries], dtype
        )

    described = [
        (len(chat.ids), len(chat.slots), member.kind, chat.cut)
        for bundle, chats in zip(bundles, entries, strict=True)
        for member, chat in zip(bundle.members, chats, strict=True)
    ]
    ids = joined("ids", id_dtype(loadable.tokenizer.vocab_size))
    files = {
        **ids.files("ids"),
        "cut.npy": np.array([sum(chat.cut for chat in chats) for chats in entries], np.int64),
        "mask.npy": joined("mask", bool).values,
        **joined("slots", np.int64).files("slots"),
        **Ragged(np.array(described, np.int64), offsets_of(list(map(len, entries)))).files("sequences"),
    }
    summary: dict[str, Any] = {"reasons": reasons} if reasons else {}
    summary |= {"findings": msgspec.to_builtins(summed(tallies))} if tallies else {}
    return Output(len(bundles), files, summary | count_unknown(loadable.tokenizer, ids), tuple(job.notes))


def _conversations(bundles: list[Bundle], job: _Job) -> list[Chat | RecordError]:
    """Whole: cutting one to an earlier exchange would leave only its prompt."""
    talks = [member.conversation for bundle in bundles for member in bundle.members if member.conversation]
    if not talks:
        return []
    train_on = PROMPT if job.kind == Kind.PROMPT else job.options.train_on
    chats, notes = chat_tokenizer(job.loadable).encode_all(talks, train_on, None, job.options.fast)
    job.notes.extend(notes)
    return chats


def _texts(bundles: list[Bundle], job: _Job) -> list[Chat | RecordError]:
    """With nothing supervised. Those of a pair are whole, and end with an EOS."""
    options, tokenizer, is_pair = job.options, job.loadable.tokenizer, job.kind == Kind.PAIR
    members = [
        (at, one) for bundle in bundles for at, one in enumerate(bundle.members) if not one.conversation
    ]
    if not members:
        return []
    prefixes = ("", "") if is_pair else (options.prefix, options.passage_prefix)
    texts = [member.text and prefixes[at > 0] + member.text for at, member in members]
    ids, cut, notes = tokenise_texts(
        job.loadable, texts, None if is_pair else options.max_len, fast=options.fast
    )
    job.notes.extend(notes)
    if is_pair and tokenizer.eos_id is not None and not tokenizer.adds_own_eos:
        ids = ids.append(tokenizer.eos_id, np.ones(len(texts), bool))
    slots = [np.full(member.images, len(tokenizer.head)) for _, member in members]
    entries = map(ids.entry, range(len(members)))
    return [
        Chat(entry, np.zeros(len(entry), bool), slots[at], int(cut[at])) for at, entry in enumerate(entries)
    ]


def _finished(bundle: Bundle, results: list[Chat | RecordError], job: _Job) -> list[Chat]:
    """The sequences within text_max_len. What is wrong with one is wrong with the record."""
    chats, max_len = list[Chat](), job.options.max_len
    for result in results:
        if isinstance(result, RecordError):
            raise result
        chats.append(result)
    if job.kind == Kind.CONTRASTIVE:
        _check_passages(chats)
        return chats
    if job.kind == Kind.PROMPT:
        # Its end is the question and the generation prompt, and its start the system prompt.
        if max_len is not None and len(chats[0].ids) > max_len:
            raise RecordError(f"prompt longer than text_max_len: {len(chats[0].ids)} tokens")
        return chats
    if job.kind == Kind.PAIR and np.array_equal(chats[0].ids, chats[1].ids):
        raise RecordError("equal sides: chosen and rejected have the same tokens")
    if not bundle.members[0].conversation:
        shared = max(_shared_start(chats[0].ids, chats[1].ids), 1)
        chats = [chat._replace(mask=np.arange(len(chat.ids)) >= shared) for chat in chats]
    chats = [_cut(chat, max_len) for chat in chats]
    if job.kind == Kind.PAIR and np.array_equal(chats[0].ids, chats[1].ids):
        raise RecordError("equal sides after truncation: text_max_len ends before chosen and rejected differ")
    if not all(chat.mask[1:].any() for chat in chats):
        raise RecordError("nothing to learn: text_max_len ends before the answer")
    return chats


def _check_passages(chats: list[Chat]) -> None:
    _, positive, *negatives = chats
    texts = (chat for chat in negatives if not (len(chat.slots) or len(positive.slots)))
    if twin := next((chat for chat in texts if np.array_equal(chat.ids, positive.ids)), None):
        if twin.cut or positive.cut:
            why = "text_max_len ends before the positive and a negative differ"
            raise RecordError(f"equal sides after truncation: {why}")
        raise RecordError("equal sides: the positive and a negative have the same tokens")


def _shared_start(first: Array, second: Array) -> int:
    length = min(len(first), len(second))
    differing = np.flatnonzero(first[:length] != second[:length])
    return int(differing[0]) if len(differing) else length


def _cut(chat: Chat, max_len: int | None) -> Chat:
    ids = chat.ids[:max_len]
    return chat._replace(ids=ids, mask=chat.mask[:max_len], cut=len(chat.ids) - len(ids))
