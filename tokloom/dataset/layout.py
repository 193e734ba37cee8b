"""Where images go among a record's tokens, and the ids that stand for them.

The token store holds text alone, with a slot for each image. Only here do the two meet.
"""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from tokloom.core.settings import PackSettings
from tokloom.dataset.stores import Stores
from tokloom.dataset.vocabulary import MARKERS, Vocabulary
from tokloom.files.storage import Location
from tokloom.store.arrays import Array, Ragged, offsets_of, ranges
from tokloom.store.record import Kind
from tokloom.store.tables import numbers
from tokloom.vision.encoder_table import encoder_of
from tokloom.vision.processed import BLOCKS, block_lengths, from_runs

# Around a caption's images and pack.image_prompt, these make the row of Jina Embeddings v4's decoder.
JINA_FRAME = ("<|im_start|>user\n", "<|im_end|>\n")
# Loading a tokenizer takes longer than a small stage, and the stages of one run all need the same.
_latest: dict[object, Any] = {}


class Sizes(NamedTuple):
    """Of some records' examples, worked out without building any."""

    lengths: Array  # int64 (N,)
    splits: Array  # uint8 (N,)
    spans: Ragged  # values int64 (images, 2): each image's start and stop in its example
    images: Ragged  # each image's entry in the image store; not those that truncation cut off
    failures: dict[int, str]  # the records that a stage could not process, by their entry in the store
    # Where each sequence gets a row: int64 (n, 3), its tokens, its images, and a hash of both.
    sequences: Ragged | None

    @classmethod
    def join(cls, parts: list["Sizes"]) -> "Sizes":
        lengths, splits, spans, images, failures, sequences = zip(*parts, strict=True)
        return cls(
            np.concatenate(lengths),
            np.concatenate(splits),
            Ragged.join(spans, np.int64),
            Ragged.join(images, np.int64),
            {record: reason for failed in failures for record, reason in failed.items()},
            sequences[0] and Ragged.join(sequences, np.int64),
        )

    def files(self) -> dict[str, Array]:
        """The arrays under their names in the pack store."""
        arrays = {"lengths.npy": self.lengths, "splits.npy": self.splits, "spans.npy": self.spans.values}
        if self.sequences:
            arrays |= self.sequences.files("sequences")
        return arrays | self.images.files("images")


class ExampleLayout:
    def __init__(
        self, stores: Stores, vocabulary: Vocabulary, settings: PackSettings, fresh: Any = None
    ) -> None:
        """`fresh` is a `stores.new_reference()` that the caller has no more use for."""
        self._fresh = fresh
        self.stores, self.vocabulary = stores, vocabulary
        self.append_eos = settings.append_eos and stores.objective.packs and not stores.tokenizer.adds_own_eos
        self._image_prompt = settings.image_prompt
        self.processed = stores.encoding.processed if stores.encoding else None
        self._placeholders: dict[tuple[int, ...], Array] = {}

    @classmethod
    def open(cls, vocabulary: Vocabulary, settings: PackSettings, folder: Location) -> "ExampleLayout":
        return cls(Stores.open(folder), vocabulary, settings)

    @cached_property
    def reference(self) -> Any:
        """The `tokenizers.Tokenizer`, with the markers that were appended."""
        encoding = self.stores.encoding
        key = self.stores.tokenizer.sha256, encoding and encoding.layout, *self.vocabulary.appended
        if (reference := _latest.get(key)) is None:
            _latest.clear()
            reference = self._fresh or self.stores.new_reference()
            reference.add_special_tokens(list(self.vocabulary.appended))
            # A marker that is in the vocabulary as a mere word would not be matched whole.
            added = {token.content for token in reference.get_added_tokens_decoder().values()}
            markers = MARKERS.get(encoding.layout, ()) if encoding else ()
            reference.add_special_tokens([token for token in markers if token not in added])
            _latest[key] = reference
        return reference

    def _ids(self, text: str) -> Array:
        return np.array(self.reference.encode(text, add_special_tokens=False).ids, np.int64)

    @cached_property
    def frame(self) -> tuple[Array, Array]:
        """The ids before and after the images of a caption pair."""
        if self.stores.encoding and self.stores.encoding.layout == "qwen":
            self.reference.encode_special_tokens = True  # the user's text stays text
            prompt = self._ids(self._image_prompt)
            self.reference.encode_special_tokens = False
            return self._ids(JINA_FRAME[0]), np.concatenate([prompt, self._ids(JINA_FRAME[1])])
        if self.processed:
            return self._ids(self.processed.around[0]), self._ids(self.processed.around[1])
        return np.empty(0, np.int64), np.empty(0, np.int64)

    def ends_with_eos(self, kind: Any, cut: Any) -> Any:
        """For one record or an array of them. A text that was cut did not end there."""
        return self.append_eos & (kind != Kind.CONVERSATION) & (cut == 0)

    def visual_ids(self, tokens: Array) -> Array:
        """int64: codes and merges, which count from 0 in their stores, as ids of the vocabulary."""
        vocabulary, ids = self.vocabulary, tokens.astype(np.int64)
        first_code, first_merge = vocabulary.vocab_pad or 0, vocabulary.vocab_end or 0
        return ids + np.where(ids < vocabulary.codes, first_code, first_merge - vocabulary.codes)

    def block(self, entry: int, among_others: bool = False) -> Array:
        """int64: the ids that take the place of an image's slot, markers included."""
        stores, vocabulary = self.stores, self.vocabulary
        if self.processed:
            return from_runs(stores.encoded.entry(entry, BLOCKS[among_others]))
        if vocabulary.codes:
            store, name = (stores.merged, "tokens") if stores.merges else (stores.encoded, "values")
            ids = self.visual_ids(store.entry(entry, name))
            return np.array([vocabulary.image_start, *ids, vocabulary.image_end], np.int64)
        shard, at = stores.encoded.locate(entry)
        grid, count = (stores.encoded.read(shard, name)[at] for name in ("grid.npy", "tokens.npy"))
        return self._placeholder((*grid.tolist(), int(count)))

    def _placeholder(self, shape: tuple[int, ...]) -> Array:
        if shape not in self._placeholders:
            assert self.stores.encoding
            text = encoder_of(self.stores.encoding).placeholder(np.array(shape[:3]), shape[3])
            self._placeholders[shape] = self._ids(text)
        return self._placeholders[shape]

    @cached_property
    def _block_lengths(self) -> Array:
        """int64 (distinct images,)."""
        encoded, merged = self.stores.encoded, self.stores.merged
        counts: Array = encoded.column("tokens").astype(np.int64)
        if self.stores.merges:
            counts = np.concatenate([merged.ragged(at, "tokens").lengths for at in range(len(merged.shards))])
        if self.vocabulary.codes or not len(counts):
            return counts + 2  # the start and end markers
        all_shapes = np.column_stack([encoded.column("grid"), counts])
        shapes, which = np.unique(all_shapes, axis=0, return_inverse=True)
        lengths = [len(self._placeholder(tuple(shape))) if shape[3] else 0 for shape in shapes.tolist()]
        blocks: Array = np.array(lengths, np.int64)[which.reshape(-1)]
        return blocks

    @cached_property
    def _processed_lengths(self) -> Array:
        """int64 (2, distinct images): alone, and among others."""
        encoded, shards = self.stores.encoded, range(len(self.stores.encoded.shards))
        return np.stack(
            [np.concatenate([block_lengths(encoded.ragged(at, name)) for at in shards]) for name in BLOCKS]
        )

    @cached_property
    def _failed_images(self) -> dict[int, str]:
        return self.stores.encoded.failures()

    def sizes(self, shards: range) -> Sizes:
        """Of the records in these shards, whose sequences lie end to end."""
        stores, tokens = self.stores, self.stores.tokens
        described, slots = (
            Ragged.join(parts, np.int64) for parts in zip(*map(stores.sequences, shards), strict=True)
        )
        texts, counts, kinds, cuts = described.values.T
        listed = Ragged.join(list(map(stores.image_entries, shards)), np.int64)
        images = Ragged(listed.values[ranges(listed.offsets[:-1], slots.lengths)], slots.offsets)

        records = np.repeat(tokens.starts[shards.start] + np.arange(len(slots.lengths)), slots.lengths)
        bad = np.flatnonzero(np.isin(images.values, list(self._failed_images)))
        failures = {int(records[at]): self._failed_images[int(images.values[at])] for at in bad}
        failures |= tokens.failures(shards)

        by_sequence = Ragged(slots.values, offsets_of(counts))
        lengths, spans = self._with_images(
            kinds, texts + self.ends_with_eos(kinds, cuts), by_sequence, images.values
        )
        edges, firsts = offsets_of(lengths), described.offsets
        spans += np.repeat(edges[:-1] - np.repeat(edges[firsts[:-1]], described.lengths), counts)[:, None]
        sequences = None
        if not stores.objective.packs:
            ids = Ragged(np.concatenate([tokens.read(at, "ids.npy") for at in shards]), offsets_of(texts))
            pictured = Ragged(images.values, by_sequence.offsets)
            contents = (ids.entry(at).tobytes() + pictured.entry(at).tobytes() for at in range(len(texts)))
            hashes = np.fromiter(map(xxh3_64_intdigest, contents), np.uint64).view(np.int64)
            sequences = Ragged(np.column_stack([lengths, counts, hashes]), firsts)
        splits = np.concatenate([numbers(stores.records.read(at, "origins.arrow")["split"]) for at in shards])
        return Sizes(
            np.diff(edges[firsts]), splits, Ragged(spans, slots.offsets), images, failures, sequences
        )

    def _with_images(self, kind: Array, length: Array, slot: Ragged, images: Array) -> tuple[Array, Array]:
        """The lengths of some texts once their images are in them, and int64 (images, 2), where those are."""
        counts = slot.lengths
        if self.processed:
            blocks = self._processed_lengths[np.repeat(counts > 1, counts).astype(int), images]
        else:
            blocks = self._block_lengths[images]
        before = offsets_of(blocks)
        framed = (kind == Kind.CAPTION) & (counts > 0)
        lead, trail = map(len, self.frame)
        starts = slot.values + before[:-1] + np.repeat(lead * framed - before[slot.offsets[:-1]], counts)
        added = np.diff(before[slot.offsets]) + (lead + trail) * framed
        return length + added, np.column_stack([starts, starts + blocks])
