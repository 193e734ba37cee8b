"""A finished result as a sequence of examples.

An example is built when it is asked for, from slices of memory-mapped arrays.
"""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, overload

import numpy as np

from tokloom.core.errors import UserError, nearest
from tokloom.dataset.display import LISTED, Shown, as_html, as_text, stretches
from tokloom.dataset.layout import ExampleLayout, PackMeta
from tokloom.dataset.media import HasMedia, Medium
from tokloom.dataset.stores import Stores
from tokloom.files.storage import Location
from tokloom.runner.runner import Shared
from tokloom.store.arrays import Array, Ragged, offsets_of, ranges
from tokloom.store.record import SPLITS, Kind, Origin
from tokloom.store.store import Store

IGNORE = -100
Several = slice | Sequence[int] | Array


def checked_split(split: str | None) -> str | None:
    """None stands for all."""
    if split not in (None, "all", *SPLITS):
        raise UserError(f"there is no split {split!r}; {nearest(split, (*SPLITS, 'all'))}")
    return None if split == "all" else split


@dataclass(frozen=True, eq=False, repr=False)
class Example(HasMedia):
    input_ids: Array  # int64 (n,)
    labels: Array  # int64 (n,): the same ids, not shifted, and -100 where the token is not supervised
    media: list[Medium]  # in their order; `images`, `videos` and `audios` have those of one kind
    origin: Origin
    split: str
    kind: Kind
    text_ids: Array  # int64: the text as tokenised, without images and without an appended EOS
    cut: int  # the tokens that text_max_len cut off
    record: int  # its entry in the record store
    layout: ExampleLayout = field(repr=False)
    # For the other objectives, by role. The ids, labels and images above are then those of the first.
    # Under `seq2seq` the labels are the target's, as the model takes them.
    sequences: dict[str, "Example"] = field(default_factory=dict, repr=False)
    number: int = 0  # among the examples of its record
    token_type_ids: Array | None = field(default=None, repr=False)  # int64 (n,), if a classifier takes them

    def __getitem__(self, name: str) -> Any:
        """`example["input_ids"]`, for code that expects a dict."""
        if name not in self:
            raise KeyError(name)
        return getattr(self, name)

    def __contains__(self, name: object) -> bool:
        return name in ("fields", "images", "videos", "audios") or name in self.__dataclass_fields__

    def __repr__(self) -> str:
        return as_text(self._shown())

    def _repr_html_(self) -> str:
        return as_html(self._shown())

    def _shown(self) -> Shown:
        is_labelled = self.kind in (Kind.CLASSIFIED, Kind.LABELLED)
        heading = f"{self.origin}, {self.split}" + (f", label {self.fields['label']}" if is_labelled else "")
        return Shown(
            heading,
            {
                role: stretches(
                    self.layout.speller,
                    one.input_ids,
                    one.labels != IGNORE,
                    {(medium.start, medium.stop): medium.kind for medium in one.media},
                )
                for role, one in (self.sequences or {"": self}).items()
            },
        )

    @property
    def fields(self) -> dict[str, Any]:
        """The source's `keep` columns; None for one that this record lacks."""
        return self.layout.stores.kept(self.record)

    @property
    def label_note(self) -> str:
        """Under `classify`, its class or its score for people to read."""
        classes, label = self.layout.stores.tokens.meta.classes, self.fields["label"]
        return f"class {label} ({classes[label]})" if classes else f"score {label:g}"

    @property
    def original(self) -> str | None:
        """A conversation's own JSON."""
        return self.layout.stores.field(self.record, "original")  # type: ignore[no-any-return]


class ExampleList(list[Example]):
    """A list that a notebook shows example by example."""

    def __repr__(self) -> str:
        more = [f"and {len(self) - LISTED:,} more"] if self[LISTED:] else []
        return "[" + ",\n".join([*map(repr, self[:LISTED]), *more]) + "]"

    def _repr_html_(self) -> str:
        more = f"<p>and {len(self) - LISTED:,} more</p>" if self[LISTED:] else ""
        return "".join(example._repr_html_() for example in self[:LISTED]) + more or "<p>no example</p>"


def sequences_of(example: Example) -> list[Example]:
    """Its roles' examples or, under the objective `next_token`, itself."""
    return list(example.sequences.values()) or [example]


class Examples(Sequence[Example]):
    """The examples in source order, without those that `pack` lists as dropped.

    With `unpacked`, those that were dropped only for not fitting a row are there too. With `source`, only
    those of the source of that name are.
    """

    def __init__(
        self,
        stores: Stores,
        pack: Store[PackMeta],
        split: str | None,
        unpacked: bool = False,
        source: str | None = None,
    ) -> None:
        self.stores, self.pack, self.split = stores, pack, split
        self.settings, self.vocabulary = pack.meta.settings, pack.meta.vocabulary
        self.layout = ExampleLayout(stores, self.vocabulary, self.settings)
        self._head = len(stores.tokenizer.head)
        self._wanted = "usable" if unpacked else "fits"
        self.source, self.span = source, range(len(stores.records))
        if source is not None and self.is_one_pass:
            raise UserError(f"{stores.folder}: `tokloom tokenise` reads one source; leave out source=")
        if source is not None:
            self.span = stores.records_of(source)

    @classmethod
    def open(
        cls,
        folder: Location,
        split: str | None = None,
        data: Location | None = None,
        *,
        unpacked: bool = False,
    ) -> "Examples":
        pack, stores = Store(f"{folder}/pack", PackMeta), Stores.open(folder, data)
        stores.check_inputs(pack)
        return cls(stores, pack, split, unpacked)

    @property
    def is_one_pass(self) -> bool:
        """Whether it is the OUT of `tokloom tokenise`, which holds ids and no text."""
        return self.pack.manifest.kind == "corpus"

    @property
    def splits(self) -> Array:
        """uint8: each record's index in SPLITS."""
        return self.pack_array("splits")

    @cached_property
    def records(self) -> Array:
        """int64: the entries of its records in the record store."""
        return self.records_in(self.span)

    def counts(self, records: Array) -> Array:
        """How many examples each of these records gives."""
        if self.stores.has_several:
            return np.asarray(self.pack_array("examples")[records])
        return np.broadcast_to(np.int32(1), len(records))

    def expanded(self, records: Array) -> tuple[Array, Array]:
        """For each example of these records: its record, and its number in that."""
        if not self.stores.has_several:
            return records, np.broadcast_to(np.int64(0), len(records))
        counts = self.counts(records)
        return np.repeat(records, counts), ranges(np.zeros(len(records), np.int64), counts)

    @cached_property
    def _examples(self) -> tuple[Array, Array]:
        return self.expanded(self.records)

    def index_of(self, record: int, start: int = 0) -> int:
        """That of the example which holds the token `start` of a record."""
        number = self.sequence_at(record, start)[0] if self.stores.objective.packs else 0
        return int(np.searchsorted(self._examples[0], record)) + number

    def records_in(self, span: range) -> Array:
        wanted = self.pack_array(self._wanted)[span.start : span.stop]
        if self.split:
            wanted = wanted & (self.splits[span.start : span.stop] == SPLITS.index(self.split))
        return span.start + np.flatnonzero(wanted)

    def unmap(self) -> None:
        """Give back the memory of all that was read."""
        for store in self.pack, *self.stores.by_name().values():
            store.unmap()

    def pack_array(self, name: str) -> Array:
        """One of the pack store's arrays, with an element for each record."""
        return self.pack.array(f"{name}.npy")

    @cached_property
    def media_entries(self) -> Ragged:
        """For each record, its images' entries in the image store."""
        return Ragged(self.pack_array("images"), self.pack_array("images_offsets"))

    @cached_property
    def sequence_sizes(self) -> Ragged:
        """int64 (n, 3) for each record, if some have several sequences: their tokens, images and hashes."""
        return Ragged(self.pack_array("sequences"), self.pack_array("sequences_offsets"))

    def __len__(self) -> int:
        return len(self._examples[0])

    @overload
    def __getitem__(self, index: int) -> Example: ...
    @overload
    def __getitem__(self, index: Several) -> list[Example]: ...
    def __getitem__(self, index: int | Several) -> Example | list[Example]:
        return self.pick(*self._examples, index)

    def pick(self, records: Array, numbers: Array, index: Any) -> Example | list[Example]:
        """From the examples that `expanded` lists."""
        if isinstance(index, slice) or np.ndim(index):
            index = index if isinstance(index, slice) else np.asarray(index, None if len(index) else np.int64)
            return ExampleList(map(self.example, records[index].tolist(), numbers[index].tolist()))
        return self.example(int(records[operator.index(index)]), int(numbers[index]))

    def stretch(self, record: int, start: int, stop: int) -> tuple[Array, Array]:
        """int64 ids and labels `start:stop` of a record's text and EOS, without its images.

        It costs time and memory for these tokens alone, however long the document is.
        """
        return self.stretches([[record, start, stop]])

    def stretches(self, pieces: Sequence[Sequence[int]]) -> tuple[Array, Array]:
        """Those of several records, end to end. Each piece is a record, a start and a stop."""
        tokens, head, eos = self.stores.tokens, self._head, self.vocabulary.eos_id or 0
        input_ids = np.empty(sum([stop - start for _, start, stop in pieces]), np.int64)
        filled, masks, heads = 0, list[tuple[int, Array]](), list[slice]()
        for record, start, stop in pieces:
            shard, at = tokens.locate(record)
            offsets = tokens.read(shard, "ids_offsets.npy")
            span = slice(offsets.item(at) + start, min(offsets.item(at) + stop, offsets.item(at + 1)))
            stored, end = tokens.read(shard, "ids.npy")[span], filled + stop - start
            input_ids[filled : (middle := filled + len(stored))] = stored
            if middle < end:
                input_ids[middle:end] = eos
            if "mask.npy" in tokens.shards[shard].files:  # which is all true for a text among conversations
                masks.append((filled, tokens.read(shard, "mask.npy")[span]))
            # Nothing predicts a first token, so the usual head of one BOS needs no look at the record's kind.
            if start < head and (head == 1 or self.stores.kinds(shard)[at] != Kind.CONVERSATION):
                heads.append(slice(filled, min(filled + head - start, end)))
            filled = end
        labels = input_ids.copy()
        for first, mask in masks:
            np.putmask(labels[first : first + len(mask)], ~mask, IGNORE)
        for span in heads:
            labels[span] = IGNORE
        return input_ids, labels

    def _shape(self, record: int) -> tuple[Kind, int, int]:
        """A record's kind, its sequences and its examples."""
        stores, (shard, at) = self.stores, self.stores.tokens.locate(record)
        count = len(stores.sequences(shard)[0].entry(at))
        return Kind(stores.kinds(shard)[at]), count, int(stores.example_counts(shard)[at])

    def example(self, record: int, number: int = 0) -> Example:
        """One example of an entry of the record store."""
        objective, (kind, count, examples) = self.stores.objective, self._shape(record)
        sequences = [self.sequence(record, member) for member in objective.members(count, examples, number)]
        by_role = dict(zip(objective.roles(kind, len(sequences)), sequences, strict=False))
        labels = sequences[0 if objective.is_causal else -1].labels
        return replace(sequences[0], labels=labels, kind=kind, sequences=by_role, number=number)

    def examples_of(self, record: int) -> list[Example]:
        return [self.example(record, number) for number in range(self._shape(record)[2])]

    def sequences(self, record: int) -> list[Example]:
        """All of a record's, as they are stored."""
        return [self.sequence(record, number) for number in range(self._shape(record)[1])]

    def roles(self, record: int) -> list[str]:
        """Of those; none under `next_token`."""
        return self.stores.objective.stored_roles(*self._shape(record))

    def sequence_at(self, record: int, position: int) -> tuple[int, int]:
        """The sequence that holds a position of its record, and where that starts."""
        if not position or (self.stores.objective.packs and not self.stores.has_several):
            return 0, 0
        starts = offsets_of(self.sequence_sizes.entry(record)[:, 0])
        number = int(starts.searchsorted(position, "right")) - 1
        return number, int(starts[number])

    def sequence(self, record: int, number: int) -> Example:
        """One sequence of a record, with its images in their slots."""
        stores, layout, head = self.stores, self.layout, self._head
        shard, at = stores.tokens.locate(record)
        described, all_slots = (ragged.entry(at) for ragged in stores.sequences(shard))
        start, first = described[:number, :2].sum(axis=0).tolist()
        length, count, form, cut = described[number].tolist()
        kind, slots = Kind(form), all_slots[first : first + count].tolist()
        entries = self.media_entries.entry(record)[first : first + count].tolist()
        files = stores.tokens.shards[shard].files
        is_closed = kind == Kind.CONVERSATION or (
            "closed.npy" in files and stores.tokens.read(shard, "closed.npy")[at]
        )
        input_ids, labels = self.stretch(
            record, start, start + length + int(layout.ends_with_eos(is_closed, cut))
        )
        text = input_ids[: length - stores.holds_eos]
        blocks = [
            layout.block(entry, sum(other < stores.image_count for other in entries) > 1) for entry in entries
        ]
        inserts: list[tuple[int, Array, int | None]] = list(zip(slots, blocks, entries, strict=True))
        if kind == Kind.CAPTION and entries and entries[0] < stores.image_count:
            inserts = [(head, layout.frame[0], None), *inserts, (head, layout.frame[1], None)]
        images, shift = [], 0
        for slot, block, entry in inserts:
            if entry is not None:
                images.append(Medium.of(entry, slot + shift, slot + shift + len(block), stores))
            shift += len(block)
        if inserts:
            places = np.repeat([slot for slot, _, _ in inserts], [len(block) for _, block, _ in inserts])
            input_ids = np.insert(input_ids, places, np.concatenate([block for _, block, _ in inserts]))
            labels = np.insert(labels, places, IGNORE)
            if self.vocabulary.codes and stores.train_on(shard) == "all" and not number:
                labels = input_ids.copy()  # unlike placeholders, codes can be predicted
        if stores.objective.is_causal:
            labels[:1] = IGNORE
        types = None
        if "types.npy" in files and not inserts:
            first = int(stores.tokens.read(shard, "ids_offsets.npy")[at]) + start
            types = stores.tokens.read(shard, "types.npy")[first : first + length].astype(np.int64)
        origin, split = stores.origin(record), SPLITS[self.splits[record]]
        return Example(
            input_ids, labels, images, origin, split, kind, text, cut, record, layout, token_type_ids=types
        )

    def visual_name(self, token: int) -> str | None:
        """How a code or a merge is shown; None for any other id."""
        vocabulary = self.vocabulary
        for name, first, count in (
            ("code", vocabulary.vocab_pad, vocabulary.codes),
            ("merge", vocabulary.vocab_end, vocabulary.merges),
        ):
            if first is not None and first <= token < first + count:
                return f"<{name}:{token - first}>"
        return None


def share(dataset: Examples, *, unpacked: bool = False) -> Shared:
    """For `Runner.map`."""
    reopen = partial(
        Examples.open, dataset.stores.folder, dataset.split, dataset.stores.data_folder, unpacked=unpacked
    )
    return Shared(dataset, reopen, dataset.stores.size)
