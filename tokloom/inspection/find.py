"""`tokloom find`: a text among a result's tokens, or in the records that were left out.

The tokens are spelt out, so a hit is what the model gets, and has its place in the loss mask and in a row.
Spelling is most of the cost. So documents are first searched as they are stored, and only matches are spelt.
"""

from collections.abc import Iterator
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from tokloom.api import load
from tokloom.dataset.examples import IGNORE, Examples
from tokloom.dataset.steps import History, Visit
from tokloom.inspection.patterns import Context, Pattern, spellings_of, spelt_out
from tokloom.inspection.records import NOT_SAMPLED, LeftOut
from tokloom.inspection.source_records import SourceTexts, stored_text
from tokloom.runner.runner import Runner, Shared
from tokloom.store.arrays import Array, Ragged, offsets_of
from tokloom.store.record import SPLITS, Kind, Origin

FIRST_TOKENS, TASK_TOKENS = 2**13, 2**21


class Hit(NamedTuple):
    origin: Origin
    split: str | None
    supervised: bool  # any of its tokens is
    context: Context
    entry: int | None  # as in `Records`; None for a record that was not sampled
    sequence: int = 0  # of the record's
    span: tuple[int, int] | None = None  # its tokens there
    left_out: LeftOut | None = None


class Searcher:
    """What a worker keeps from one search to the next."""

    def __init__(self, dataset: Examples) -> None:
        self.dataset = dataset

    @classmethod
    def open(cls, folder: str, data: str | None) -> "Searcher":
        return cls(load(folder, "all", data))

    @cached_property
    def _spellings(self) -> pa.Array:
        return spellings_of(reference_of(self.dataset), self.dataset.vocabulary.size)

    def _tasks(self) -> Iterator[range]:
        """Records of one shard, with about so many tokens. The first are fewer, so that hits come at once."""
        starts, lengths = self.dataset.stores.tokens.starts, self.dataset.pack_array("lengths")
        for first, stop in pairwise(starts):
            before = offsets_of(lengths[first:stop])[:-1]
            parts = before // TASK_TOKENS
            if not first:
                parts += np.log2(np.clip(before, FIRST_TOKENS, TASK_TOKENS)).astype(np.int64)
            edges = (first + np.flatnonzero(np.diff(parts, prepend=-1))).tolist()
            yield from map(range, edges, [*edges[1:], stop])

    def _map(self, runner: Runner, function: Any) -> Iterator[Any]:
        stores = self.dataset.stores
        reopen = partial(Searcher.open, str(stores.folder), stores.data_folder)
        size = 8 * int(self.dataset.pack_array("lengths").sum())
        return runner.map(function, self._tasks(), shared=Shared(self, reopen, size))

    def hits(self, runner: Runner, pattern: Pattern) -> Iterator[Hit]:
        """In the examples, in their order."""
        for hits in self._map(runner, partial(_hits, pattern)):
            yield from hits

    def holders(self, runner: Runner, pattern: Pattern) -> Array:
        """int64: the records with a hit."""
        return np.concatenate(list(self._map(runner, partial(_holders, pattern))))

    def _candidates(self, pattern: Pattern, records: range) -> tuple[int, Array]:
        """Their shard, and the rows of it that may have a hit."""
        stores, (shard, first) = self.dataset.stores, self.dataset.stores.tokens.locate(records.start)
        rows = np.arange(len(records))
        is_plain = (stores.kinds(shard) == Kind.DOCUMENT).all() and not stores.tokens.meta.prefix
        if is_plain and not self.dataset.is_one_pass:
            rows = pattern.matching(
                stores.records.read(shard, "records.arrow")["text"].slice(first, len(records))
            )
        return shard, first + rows[self.dataset.pack_array("fits")[records.start + rows]]

    def _matches(self, pattern: Pattern, shard: int, rows: Array) -> tuple[pa.Array, Array, Array]:
        """The texts of these rows' sequences, their `spans`, and int64 (n, 5) for those.

        That has the record, the sequence, where that starts in the record's text, and the tokens in it.
        """
        tokens, described = self.dataset.stores.tokens, self.dataset.stores.sequences(shard)[0].take(rows)
        stored = tokens.ragged(shard, "ids")
        if len(rows) == rows[-1] - rows[0] + 1:
            ids = stored.values[stored.offsets[rows[0]] : stored.offsets[rows[-1] + 1]]
        else:
            ids = Ragged.of(list(map(stored.entry, rows.tolist())), np.int64).values
        offsets = offsets_of(described.values[:, 0])
        texts, edges = spelt_out(self._spellings, ids, offsets)
        spans = pattern.as_tokenised(reference_of(self.dataset), self._spellings).spans(texts)
        which = spans[:, 0]
        owners = described.offsets.searchsorted(which, "right") - 1
        firsts = described.offsets[owners]
        starts, stops = edges.searchsorted(spans[:, 1], "right") - 1, edges.searchsorted(spans[:, 2])
        places = [tokens.starts[shard] + rows[owners], which - firsts, offsets[which] - offsets[firsts]]
        return texts, spans, np.column_stack([*places, starts - offsets[which], stops - offsets[which]])

    def hits_in(self, pattern: Pattern, records: range, most: int | None = None) -> list[Hit]:
        """These are records of one shard."""
        dataset, (shard, rows) = self.dataset, self._candidates(pattern, records)
        if not len(rows):
            return []
        if reference_of(dataset) is None:  # only its own code can spell its tokens
            own = (dataset.stores.tokens.starts[shard] + rows).tolist()
            found = pattern.in_texts([stored_text(dataset, record) for record in own])
            return [self._hit(own[row], context, 0, None, True) for row, context in found[:most]]
        texts, spans, places = self._matches(pattern, shard, rows)
        hits = []
        for context, place in zip(pattern.contexts(texts, spans[:most]), places[:most].tolist(), strict=True):
            record, sequence, before, start, stop = place
            if len(dataset.media_entries.entry(record)):
                start, stop, labels = self._among_media(record, sequence, start, stop)
            else:
                _, labels = dataset.stretch(record, before + start, before + stop)
                labels = labels[int(dataset.stores.objective.is_causal and not start) :]
            hits.append(self._hit(record, context, sequence, (start, stop), bool((labels != IGNORE).any())))
        return hits

    def _hit(
        self, record: int, context: Context, sequence: int, span: tuple[int, int] | None, supervised: bool
    ) -> Hit:
        origin, split = self.dataset.stores.origin(record), SPLITS[self.dataset.splits[record]]
        return Hit(origin, split, supervised, context, record, sequence, span)

    def _among_media(self, record: int, sequence: int, start: int, stop: int) -> tuple[int, int, Array]:
        """Where these tokens of its text lie once the media are in it, and their labels."""
        example = self.dataset.sequence(record, sequence)
        is_text = np.ones(len(example.input_ids), bool)
        for medium in example.media:
            is_text[medium.start : medium.stop] = False
        if example.kind == Kind.CAPTION and example.media and example.media[0].kind == "image":
            (lead, trail), first, last = map(len, example.layout.frame), example.media[0], example.media[-1]
            is_text[first.start - lead : last.stop + trail] = False
        places = np.flatnonzero(is_text)[start:stop]
        return int(places[0]), int(places[-1]) + 1, example.labels[places]

    def holders_in(self, pattern: Pattern, records: range) -> Array:
        shard, rows = self._candidates(pattern, records)
        if not len(rows) or reference_of(self.dataset) is None:
            return np.unique(np.array([hit.entry for hit in self.hits_in(pattern, records)], np.int64))
        return np.unique(self._matches(pattern, shard, rows)[2][:, 0])


def _hits(pattern: Pattern, searcher: Searcher, records: range) -> list[Hit]:
    return searcher.hits_in(pattern, records)


def _holders(pattern: Pattern, searcher: Searcher, records: range) -> Array:
    return searcher.holders_in(pattern, records)


def left_out_hits(runner: Runner, texts: SourceTexts, pattern: Pattern) -> Iterator[Hit]:
    """From the sources, in their order."""
    records = texts.records
    if not (records.not_sampled or records.table["reason"].any()):
        return
    for origin, context in texts.search(runner, pattern.in_texts):
        if (entry := records.entry(origin)) is None:
            yield Hit(origin, None, False, context, None, left_out=NOT_SAMPLED)
        elif why := records.left_out(entry):
            yield Hit(origin, records.split(entry), False, context, entry, left_out=why)


def visits_of(history: History, hit: Hit) -> list[Visit]:
    """The steps that held a hit itself. The rest of a long document may be in others."""
    dataset, record = history.rows.dataset, hit.entry
    if record is None or hit.left_out:
        return []
    if hit.span is None:
        return history.visits(record)
    if dataset.stores.objective.packs:
        before = int(dataset.sequence_sizes.entry(record)[: hit.sequence, 0].sum()) if hit.sequence else 0
        return history.visits(record, before + hit.span[0], before + hit.span[1])
    count, examples = len(dataset.sequence_sizes.entry(record)), int(dataset.counts(np.array([record]))[0])
    holding = (
        at for at in range(examples) if hit.sequence in dataset.stores.objective.members(count, examples, at)
    )
    return sorted(visit for at in holding for visit in history.visits(record, at, at + 1))


def reference_of(dataset: Examples) -> Any:
    """The `tokenizers.Tokenizer`, or None for a tokenizer that only its own code can run."""
    return None if dataset.stores.tokenizer.backend in ("python", "function") else dataset.layout.reference
