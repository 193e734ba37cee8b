"""Tokenises one shard of records, as their objective says.

A record's sequences lie end to end in its `ids`. Unless all records are documents, the shard also has
`sequences`, int64 (n, 4): each one's ids, images, Kind and truncated tokens. A slot counts from the start of
its own sequence. Files that would say nothing are left out: `cut`, each record's truncated tokens,
`examples`, how many each record gives, `closed`, whether a formatted text has its own EOS, `types`, each
token's type, and `moves`, as in `SequenceIds`.
"""

from collections.abc import Iterator
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec
import numpy as np
from msgspec import Struct

from tokloom.chat.findings import Outcome, SequenceIds, Tally, summed, tally_of
from tokloom.core.errors import RecordError
from tokloom.objectives.objective import Limits
from tokloom.objectives.table import OBJECTIVES
from tokloom.objectives.transcripts import PREFIX, with_prefix
from tokloom.runner.cache import Output
from tokloom.store.arrays import Array, Ragged, id_dtype, offsets_of
from tokloom.store.manifest import Shard
from tokloom.store.record import (
    CHATS,
    Kind,
    Reading,
    RecordSequence,
    Turn,
    decode_sequences,
    kind_counts,
    media_in,
    text_of,
)
from tokloom.store.store import read_file
from tokloom.store.tables import numbers
from tokloom.tokenizer.engines import tokenise_pair, tokenise_texts
from tokloom.tokenizer.profile import Profile
from tokloom.tokenizer.special import end_with_eos, find_spelt
from tokloom.tokenizer.tokenizer import Loadable, Tokenizer

if TYPE_CHECKING:
    from tokloom.chat.chat import Mode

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
    image_prompt: str | None = None  # the user's words before each caption, if those are conversations
    classes: tuple[str, ...] = ()  # by id
    questions: list[str] = []  # about `source.formatted`, which only a preview goes on without
    clip_prompts: dict[str, str] = {}  # as `image_prompt`, by kind


class Options(NamedTuple):
    objective: str
    max_len: int | None
    prefixes: tuple[str, str]
    train_on: str
    fast: bool
    formatted: bool = False
    plain_prompts: bool = False
    image_prompt: str | None = None  # with one, a caption is the answer to it
    clip_prompts: tuple[tuple[str, str], ...] = ()  # the same, after each kind of clip

    def for_shard(self, shard: Shard) -> "Options":
        """For a shard of the record store. Formatted text has its prefix and its template already."""
        reading = Reading.of(shard)
        own = self._replace(train_on=reading.train_on or self.train_on)
        if reading.formatted:
            return own._replace(formatted=True, prefixes=("", ""), image_prompt=None, clip_prompts=())
        has_captions = self.image_prompt is not None and kind_counts([shard])[Kind.CAPTION]
        prompt = self.image_prompt if has_captions else None
        return own._replace(plain_prompts=reading.plain_prompts, image_prompt=prompt)

    @property
    def mode(self) -> "Mode":
        from tokloom.chat.chat import PROMPT, WHOLE, Mode  # only conversations pay for importing Jinja

        objective, train_on = OBJECTIVES[self.objective], self.train_on
        if not objective.is_supervised:
            train_on = PROMPT if objective.generates else WHOLE
        max_len = self.max_len if objective.truncates else None
        return Mode(train_on, max_len, self.fast, objective.packs, self.formatted, self.plain_prompts)

    def as_trained(self, sequences: list[RecordSequence], tokenizer: Tokenizer) -> list[RecordSequence]:
        """A record's content in the form that this model takes."""
        first = sequences[0]
        media, prompts = media_in(first.parts), dict(self.clip_prompts, image=self.image_prompt)
        if media and first.text and (prompt := prompts.get(media[-1].media)) is not None:
            asked = Turn("user", (*media, *filter(None, [prompt])))
            return [RecordSequence((asked, Turn("assistant", (self.prefixes[0] + first.text,))))]
        is_pair = self.plain_prompts and OBJECTIVES[self.objective].joins and not tokenizer.chat_template
        if is_pair and first.is_plain_prompt:
            return [RecordSequence.plain(text_of(turn.parts)) for turn in first.turns]
        return sequences


def options_of(meta: TokeniseMeta, shard: Shard) -> Options:
    """Those that a shard of the record store was tokenised with."""
    prefixes = meta.prefix, meta.passage_prefix
    options = Options(meta.objective, meta.text_max_len, prefixes, meta.train_on, fast=False)
    return options._replace(
        image_prompt=meta.image_prompt, clip_prompts=tuple(meta.clip_prompts.items())
    ).for_shard(shard)


def tokenise_shard(path: str, loadable: Loadable, options: Options) -> Output:
    records = read_file(path)
    kinds, texts = numbers(records["kind"]), records["text"].to_pylist()
    spelt = None if options.formatted else find_spelt(loadable, texts, bool(np.isin(kinds, CHATS).any()))
    if not kinds.any():
        output = _tokenise_documents(texts, loadable, options)
    else:
        listed = map(decode_sequences, kinds.tolist(), texts, records["images"].to_pylist())
        output = _tokenise_records(
            [options.as_trained(one, loadable.tokenizer) for one in listed], loadable, options
        )
    if spelt:
        output.summary["spelt"] = list(spelt)
    return output


def _tokenise_records(listed: list[list[RecordSequence]], loadable: Loadable, options: Options) -> Output:
    tokenizer, objective, notes = loadable.tokenizer, OBJECTIVES[options.objective], list[str]()
    speech = tokenizer.speech if options.objective == "seq2seq" else None
    if speech and options.max_len:
        options = options._replace(max_len=max(options.max_len - PREFIX, 2))
    is_joined = [
        objective.joins and not one[0].turns and (len(one) > 1 or tokenizer.gives_types) for one in listed
    ]
    apart = [sequences for sequences, joined in zip(listed, is_joined, strict=True) if not joined]
    plain, chats = _plain(apart, loadable, options, notes), _chats(apart, loadable, options, notes)
    limits = Limits(options.max_len, None if tokenizer.adds_own_eos else tokenizer.eos_id)
    entries, forms, examples, reasons, tallies = list[list[SequenceIds]](), [], [], {}, []
    for index, sequences in enumerate(listed):
        if is_joined[index]:
            outcomes: list[Outcome] = [[_joined(sequences, loadable, options)]]
        else:
            outcomes = [next(chats) if sequence.turns else [next(plain)] for sequence in sequences]
        try:
            made = [one for outcome in outcomes for one in _raising(outcome)]
            made = objective.labels(
                sequences, with_prefix(speech, sequences, made) if speech else made, limits
            )
        except RecordError as error:
            reasons[str(index)], made = str(error), [_NOTHING] * len(outcomes)
        entries.append(made)
        examples.append(objective.examples(sequences, len(made)))
        forms += (
            [one.kind for one in sequences]
            if len(made) == len(sequences)
            else [sequences[0].kind] * len(made)
        )
        # What two answers share is found in each of them.
        if findings := [finding for one in made for finding in one.findings]:
            tallies += [tally_of(finding, index) for finding in dict.fromkeys(findings)]

    flat, firsts = list(chain.from_iterable(entries)), offsets_of(list(map(len, entries)))
    ids = Ragged.of([one.ids for one in flat], id_dtype(tokenizer.vocab_size))
    slots = Ragged.of([one.slots for one in flat], np.int64)
    described = np.column_stack([ids.lengths, slots.lengths, forms, [one.cut for one in flat]])
    files = {
        **Ragged(ids.values, ids.offsets[firsts]).files("ids"),
        **Ragged(slots.values, slots.offsets[firsts]).files("slots"),
        **Ragged(described, firsts).files("sequences"),
    }
    if described[:, 3].any():
        files["cut.npy"] = np.add.reduceat(described[:, 3], firsts[:-1])
    if Kind.CONVERSATION in forms or not objective.packs:
        files["mask.npy"] = Ragged.of([one.mask for one in flat], bool).values
    if any(one.moves is not None for one in flat):
        moves = [one.slots * 0 if one.moves is None else one.moves[: len(one.slots)] for one in flat]
        files["moves.npy"] = Ragged.of(moves, np.int32).values
    if max(examples) > 1:
        files["examples.npy"] = np.array(examples, np.int32)
    if options.formatted:
        files["closed.npy"] = np.array([made[0].is_closed for made in entries], bool)
    if objective.joins and tokenizer.gives_types:
        types = [np.zeros(len(one.ids)) if one.types is None else one.types for one in flat]
        files["types.npy"] = Ragged.of(types, np.uint8).values
    summary: dict[str, Any] = {"reasons": reasons} if reasons else {}
    summary |= {"findings": msgspec.to_builtins(summed(tallies))} if tallies else {}
    return Output(len(listed), files, summary | _counts(tokenizer, ids, files), tuple(notes))


def _tokenise_documents(texts: list[str], loadable: Loadable, options: Options) -> Output:
    """Without a Python object for each one's ids."""
    prefixed = [text and options.prefixes[0] + text for text in texts]
    ids, cut, notes = tokenise_texts(
        loadable, prefixed, options.max_len, fast=options.fast, formatted=options.formatted
    )
    files = ids.files("ids") | ({"cut.npy": cut} if cut.any() else {})
    if options.formatted:
        files["closed.npy"] = end_with_eos(loadable.tokenizer, texts) & (cut == 0)
    return Output(len(texts), files, _counts(loadable.tokenizer, ids, files), tuple(notes))


def _plain(
    listed: list[list[RecordSequence]], loadable: Loadable, options: Options, notes: list[str]
) -> Iterator[SequenceIds]:
    """With every token supervised. An image without a caption has no text for a prefix to introduce."""
    plain = [(at, one) for sequences in listed for at, one in enumerate(sequences) if not one.turns]
    texts = [one.text and options.prefixes[at > 0] + one.text for at, one in plain]
    max_len = options.max_len if OBJECTIVES[options.objective].truncates else None
    ids, cut, more = tokenise_texts(loadable, texts, max_len, fast=options.fast, formatted=options.formatted)
    closed = end_with_eos(loadable.tokenizer, texts) & (cut == 0) & options.formatted
    notes += more
    for at, (_, sequence) in enumerate(plain):
        slots = np.full(len(sequence.media), len(loadable.tokenizer.head))
        mask = np.ones(len(ids.entry(at)), bool)
        yield SequenceIds(ids.entry(at), mask, slots, int(cut[at]), is_closed=bool(closed[at]))


def _joined(sequences: list[RecordSequence], loadable: Loadable, options: Options) -> SequenceIds:
    texts = [options.prefixes[at] + sequence.text for at, sequence in enumerate(sequences)]
    ids, types, cut = tokenise_pair(loadable, texts, options.max_len, options.formatted)
    return SequenceIds(ids, np.ones(len(ids), bool), _NOTHING.slots, cut, types=types)


def _chats(
    listed: list[list[RecordSequence]], loadable: Loadable, options: Options, notes: list[str]
) -> Iterator[Outcome]:
    from tokloom.chat.chat import chat_tokenizer

    conversations = [one for sequences in listed for one in sequences if one.turns]
    outcomes, more = chat_tokenizer(loadable).encode_all(conversations, options.mode)
    notes += more
    yield from outcomes


def _raising(outcome: Outcome) -> list[SequenceIds]:
    """What is wrong with one sequence is wrong with its record."""
    if isinstance(outcome, RecordError):
        raise outcome
    return outcome


def _counts(tokenizer: Tokenizer, ids: Ragged, files: dict[str, Array]) -> dict[str, int]:
    """For the stage's summary, which then opens no shard."""
    lengths = np.diff(files["ids_offsets.npy"])
    counts = {"shortest": int(lengths.min()), "longest": int(lengths.max())}
    if "cut.npy" in files:
        counts["truncated"] = int(np.count_nonzero(files["cut.npy"]))
    # GPT-2 and its kin call their EOS "unknown" too, though they never meet an unknown text.
    unknown = tokenizer.special_ids.get("unk_token", -1)
    if list(tokenizer.special_ids.values()).count(unknown) == 1:
        counts["unknown"] = int(np.count_nonzero(ids.values == unknown))
    return counts
