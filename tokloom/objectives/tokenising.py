"""Tokenises one shard of records, as their objective says.

A record's sequences lie end to end in its `ids`. Unless all records are documents, the shard also has
`sequences`, int64 (n, 4): each one's ids, images, Kind and truncated tokens. A slot counts from the start of
its own sequence.
"""

from collections.abc import Iterator
from itertools import chain
from typing import Any, NamedTuple

import msgspec
import numpy as np
from msgspec import Struct

from tokloom.chat.findings import SequenceIds, Tally, summed, tally_of
from tokloom.core.errors import RecordError
from tokloom.objectives.objective import Limits
from tokloom.objectives.table import OBJECTIVES
from tokloom.runner.cache import Output
from tokloom.store.arrays import Ragged, id_dtype, offsets_of
from tokloom.store.record import Kind, RecordSequence, decode_sequences
from tokloom.store.store import read_file
from tokloom.store.tables import numbers
from tokloom.tokenizer.engines import tokenise_texts
from tokloom.tokenizer.profile import Profile
from tokloom.tokenizer.tokenizer import Loadable, Tokenizer

_NOTHING = SequenceIds(np.empty(0, np.int64), np.empty(0, bool), np.empty(0, np.int64))


class TokeniseMeta(Struct, frozen=True):
    tokenizer: Tokenizer
    name: str  # as the user gave it
    text_max_len: int | None
    prefix: str
    train_on: str
    versions: dict[str, str]
    inputs: dict[str, str]
    findings: list[Tally] = []  # what the chat template dropped, and what tokloom wrote itself
    objective: str = "next_token"
    passage_prefix: str = ""
    profile: Profile = Profile()
    commit: str | None = None  # of the hub model that also gives the image processing
    is_model: bool = False  # `model` names it, so its limits hold; a tokenizer alone may serve another model


class Options(NamedTuple):
    objective: str
    max_len: int | None
    prefixes: tuple[str, str]
    train_on: str
    fast: bool


def tokenise_shard(path: str, loadable: Loadable, options: Options) -> Output:
    records = read_file(path)
    kinds, texts = numbers(records["kind"]), records["text"].to_pylist()
    if not kinds.any():
        return _tokenise_documents(texts, loadable, options)
    tokenizer, objective, notes = loadable.tokenizer, OBJECTIVES[options.objective], list[str]()
    listed = list(map(decode_sequences, kinds, texts, map(len, records["images"].to_pylist())))
    plain = iter(_plain(listed, loadable, options, notes))
    chats = iter(_chats(listed, loadable, options, notes))
    limits = Limits(options.max_len, None if tokenizer.adds_own_eos else tokenizer.eos_id)
    entries, reasons, tallies = list[list[SequenceIds]](), {}, []
    for index, sequences in enumerate(listed):
        results = [next(chats) if sequence.turns else next(plain) for sequence in sequences]
        try:
            entries.append(objective.labels(sequences, list(map(_raising, results)), limits))
        except RecordError as error:
            reasons[str(index)] = str(error)
            entries.append([_NOTHING] * len(sequences))
        # What two answers share is found in each of them.
        findings = dict.fromkeys(finding for one in entries[-1] for finding in one.findings)
        tallies += [tally_of(finding, index) for finding in findings]

    flat, firsts = list(chain.from_iterable(entries)), offsets_of(list(map(len, entries)))
    ids = Ragged.of([one.ids for one in flat], id_dtype(tokenizer.vocab_size))
    slots = Ragged.of([one.slots for one in flat], np.int64)
    forms = [sequence.kind for sequence in chain.from_iterable(listed)]
    described = np.column_stack([ids.lengths, slots.lengths, forms, [one.cut for one in flat]])
    files = {
        **Ragged(ids.values, ids.offsets[firsts]).files("ids"),
        **Ragged(slots.values, slots.offsets[firsts]).files("slots"),
        **Ragged(described, firsts).files("sequences"),
        "cut.npy": np.add.reduceat(described[:, 3], firsts[:-1]),
    }
    if (kinds >= Kind.CONVERSATION).any():
        files["mask.npy"] = Ragged.of([one.mask for one in flat], bool).values
    summary: dict[str, Any] = {"reasons": reasons} if reasons else {}
    summary |= {"findings": msgspec.to_builtins(summed(tallies))} if tallies else {}
    return Output(len(listed), files, summary | _count_unknown(tokenizer, ids), tuple(notes))


def _tokenise_documents(texts: list[str], loadable: Loadable, options: Options) -> Output:
    """Without a Python object for each one's ids."""
    prefixed = [text and options.prefixes[0] + text for text in texts]
    ids, cut, notes = tokenise_texts(loadable, prefixed, options.max_len, fast=options.fast)
    files = {**ids.files("ids"), "cut.npy": cut}
    return Output(len(texts), files, _count_unknown(loadable.tokenizer, ids), tuple(notes))


def _plain(
    listed: list[list[RecordSequence]], loadable: Loadable, options: Options, notes: list[str]
) -> Iterator[SequenceIds]:
    """With every token supervised. An image without a caption has no text for a prefix to introduce."""
    plain = [(at, one) for sequences in listed for at, one in enumerate(sequences) if not one.turns]
    texts = [one.text and options.prefixes[at > 0] + one.text for at, one in plain]
    max_len = options.max_len if OBJECTIVES[options.objective].truncates else None
    ids, cut, more = tokenise_texts(loadable, texts, max_len, fast=options.fast)
    notes += more
    for at, (_, sequence) in enumerate(plain):
        slots = np.full(sequence.images, len(loadable.tokenizer.head))
        yield SequenceIds(ids.entry(at), np.ones(len(ids.entry(at)), bool), slots, int(cut[at]))


def _chats(
    listed: list[list[RecordSequence]], loadable: Loadable, options: Options, notes: list[str]
) -> Iterator[SequenceIds | RecordError]:
    from tokloom.chat.chat import PROMPT, chat_tokenizer  # only conversations pay for importing Jinja

    objective = OBJECTIVES[options.objective]
    conversations = [one for sequences in listed for one in sequences if one.turns]
    train_on = PROMPT if objective.generates else options.train_on
    max_len = options.max_len if objective.truncates else None
    chats, more = chat_tokenizer(loadable).encode_all(conversations, train_on, max_len, options.fast)
    notes += more
    yield from chats


def _raising(result: SequenceIds | RecordError) -> SequenceIds:
    """What is wrong with one sequence is wrong with its record."""
    if isinstance(result, RecordError):
        raise result
    return result


def _count_unknown(tokenizer: Tokenizer, ids: Ragged) -> dict[str, int]:
    """GPT-2 and its kin call their EOS "unknown" too, though they never meet an unknown text."""
    unknown = tokenizer.special_ids.get("unk_token", -1)
    if list(tokenizer.special_ids.values()).count(unknown) != 1:
        return {}
    return {"unknown": int(np.count_nonzero(ids.values == unknown))}
