"""Where images go among a record's tokens, and the ids that stand for them.

The token store holds text alone, with a slot for each image. Only here do the two meet, in one vocabulary:
the tokenizer's ids, then any markers that it lacks, then codes, then merges.
"""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from xxhash import xxh3_64_intdigest

from tokloom.core.errors import UserError
from tokloom.core.settings import PackSettings, RowSettings
from tokloom.dataset.stores import Stores
from tokloom.files.storage import Location
from tokloom.media.clip_encoding import BLOCK, Codec
from tokloom.media.image.encoders import encoder_of
from tokloom.media.image.encoding import BLOCKS, Encoding, block_lengths, from_runs
from tokloom.media.image.families.table import FAMILIES
from tokloom.store.arrays import Array, Ragged, offsets_of, ranges
from tokloom.store.ledger import Reason
from tokloom.store.record import Kind, modality_of
from tokloom.store.tables import numbers
from tokloom.tokenizer.spelling import Speller
from tokloom.tokenizer.tokenizer import DEFINITION, Tokenizer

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


class Vocabulary(Struct, frozen=True):
    size: int  # the rows that a model's embedding needs
    text_size: int  # the tokenizer's own
    pad_id: int
    eos_id: int | None
    appended: dict[str, int] = {}
    image_token: int | None = None  # stands for one position of an image, unless images are codes
    image_start: int | None = None
    image_end: int | None = None
    separator: int | None = None
    vocab_pad: int | None = None  # the first code's id
    vocab_end: int | None = None  # the first merge's id
    codes: int = 0
    merges: int = 0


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

    @cached_property
    def speller(self) -> Speller | None:
        """None for a tokenizer that only its own code can run."""
        if self.stores.tokenizer.backend in ("python", "function"):
            return None
        return Speller(self.stores.tokens.text(f"tokenizer/{DEFINITION}"), self.vocabulary.appended)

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

    def ends_with_eos(self, is_closed: Any, cut: Any) -> Any:
        """For one record or an array of them. A text that was cut did not end there."""
        return self.append_eos & np.logical_not(is_closed) & (cut == 0)

    def visual_ids(self, tokens: Array) -> Array:
        """int64: codes and merges, which count from 0 in their stores, as ids of the vocabulary."""
        vocabulary, ids = self.vocabulary, tokens.astype(np.int64)
        first_code, first_merge = vocabulary.vocab_pad or 0, vocabulary.vocab_end or 0
        return ids + np.where(ids < vocabulary.codes, first_code, first_merge - vocabulary.codes)

    def block(self, entry: int, among_others: bool = False) -> Array:
        """int64: the ids that take the place of an image's slot, markers included."""
        stores, vocabulary = self.stores, self.vocabulary
        if entry >= stores.image_count and not vocabulary.codes:
            return from_runs(stores.encoded.entry(entry, BLOCK))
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
        """int64 (distinct media,). Those of the images that a processor writes are `_processed_lengths`."""
        encoded, merged = self.stores.encoded, self.stores.merged
        counts: Array = encoded.column("tokens").astype(np.int64)
        if self.stores.merges:
            counts = np.concatenate([merged.ragged(at, "tokens").lengths for at in range(len(merged.shards))])
        if self.vocabulary.codes or not len(counts):
            return counts + 2  # the start and end markers
        if not (images := 0 if self.processed else self.stores.image_count):
            return counts
        all_shapes = np.column_stack([encoded.column("grid"), counts])[:images]
        shapes, which = np.unique(all_shapes, axis=0, return_inverse=True)
        lengths = [len(self._placeholder(tuple(shape))) if shape[3] else 0 for shape in shapes.tolist()]
        return np.append(np.array(lengths, np.int64)[which.reshape(-1)], counts[images:])

    @cached_property
    def _processed_lengths(self) -> Array:
        """int64 (2, distinct images): alone, and among others."""
        encoded = self.stores.encoded
        shards = [at for at, shard in enumerate(encoded.shards) if modality_of(shard) == "image"]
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
        listed = Ragged.join(list(map(stores.media_entries, shards)), np.int64)
        if stores.objective.packs:  # each example of a conversation has its images from the first on
            places = ranges(np.repeat(listed.offsets[:-1], described.lengths), counts)
        else:
            places = ranges(listed.offsets[:-1], slots.lengths)
        if stores.clips:
            places += np.concatenate(list(map(stores.moves, shards)))
        images = Ragged(listed.values[places], slots.offsets)

        records = np.repeat(tokens.starts[shards.start] + np.arange(len(slots.lengths)), slots.lengths)
        bad = np.flatnonzero(np.isin(images.values, list(self._failed_images)))
        failures = {int(records[at]): self._failed_images[int(images.values[at])] for at in bad}
        failures |= self._uneven_videos(images.values, records) | tokens.failures(shards)

        by_sequence = Ragged(slots.values, offsets_of(counts))
        closed = np.repeat(np.concatenate(list(map(stores.closed, shards))), described.lengths)
        lengths, spans = self._with_images(
            kinds, texts + self.ends_with_eos(closed, cuts), by_sequence, images.values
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
        elif stores.has_several:
            sequences = Ragged(np.column_stack([lengths, counts, np.zeros_like(counts)]), firsts)
        splits = np.concatenate([numbers(stores.records.read(at, "origins.arrow")["split"]) for at in shards])
        return Sizes(
            np.diff(edges[firsts]), splits, Ragged(spans, slots.offsets), images, failures, sequences
        )

    def _uneven_videos(self, entries: Array, records: Array) -> dict[int, str]:
        """For a model whose videos are one tensor, with no padding."""
        model, frames, uneven = self.stores.clip_model, dict[int, int](), {}
        if not (model and model.video and model.video.equal_frames):
            return {}
        counts = self.stores.encoded.column("grid")[:, 0]
        for entry, record in zip(entries.tolist(), records.tolist(), strict=True):
            count = int(counts[entry]) if self.stores.modality(entry) == "video" else 0
            if count and frames.setdefault(record, count) != count:
                uneven[record] = (
                    f"videos of different lengths: {frames[record]} and {count} frames, which {model.name} "
                    "cannot take together"
                )
        return uneven

    def _with_images(self, kind: Array, length: Array, slot: Ragged, images: Array) -> tuple[Array, Array]:
        """The lengths of some texts once their images are in them, and int64 (images, 2), where those are."""
        counts = slot.lengths
        blocks, is_image = self._block_lengths[images], images < self.stores.image_count
        if self.processed:
            among = np.repeat(np.diff(offsets_of(is_image)[slot.offsets]) > 1, counts)
            blocks[is_image] = self._processed_lengths[among[is_image].astype(int), images[is_image]]
        before = offsets_of(blocks)
        framed = (kind == Kind.CAPTION) & (counts > 0) & np.append(is_image, False)[slot.offsets[:-1]]
        lead, trail = map(len, self.frame)
        starts = slot.values + before[:-1] + np.repeat(lead * framed - before[slot.offsets[:-1]], counts)
        added = np.diff(before[slot.offsets]) + (lead + trail) * framed
        return length + added, np.column_stack([starts, starts + blocks])


VISION = ("<|vision_start|>", "<|vision_end|>")
# The tokens that each layout writes. The first stands for one position of an image.
MARKERS = {name: family.markers for name, family in FAMILIES.items()}
# For codes: the first of each that the tokenizer has, else the last, appended. Being-VL's come first.
CODE_MARKERS = {
    "image_start": ("<racm3:break>", "<|image_start|>", "<start_of_image>", VISION[0]),
    "image_end": ("<eoss>", "<|image_end|>", "<end_of_image>", VISION[1]),
    "separator": ("<reserved08706>", "<|separator|>"),
}
AUDIO_MARKERS = {"image_start": ("<|audio_bos|>",), "image_end": ("<|audio_eos|>",)}
# Being-VL's tokenizer ends with placeholders for its codes and merges, of which this is the first.
FIRST_PLACEHOLDER = "IMGIMGAAAAAAZ"


def build_vocabulary(
    tokenizer: Tokenizer,
    reference: Any,
    encoding: Encoding | None,
    merges: int,
    settings: PackSettings,
    codec: Codec | None = None,
) -> Vocabulary:
    """`reference` is the tokenizer's `tokenizers.Tokenizer`, needed only with images or codes."""
    text = (tokenizer.vocab_size, tokenizer.pad_id, tokenizer.eos_id)
    if not (encoding or codec):
        return Vocabulary(tokenizer.vocab_size, *text)

    if encoding and encoding.processed:
        return Vocabulary(tokenizer.vocab_size, *text, image_token=encoding.processed.image_token)

    appended: dict[str, int] = {}

    def id_of(token: str) -> int:
        if (known := reference.token_to_id(token)) is not None:
            return int(known)
        return appended.setdefault(token, tokenizer.vocab_size + len(appended))

    if encoding and not encoder_of(encoding).in_vocabulary:
        ids = [id_of(token) for token in MARKERS[encoding.layout]]
        return Vocabulary(tokenizer.vocab_size + len(appended), *text, appended, image_token=ids[0])

    markers = {}
    for role, usual in (AUDIO_MARKERS if codec else CODE_MARKERS).items():
        known = (token for token in usual if reference.token_to_id(token) is not None)
        markers[role] = id_of(getattr(settings, role) or next(known, usual[-1]))
    codes = codec.codebooks * codec.codebook_size if codec else encoding.codebook_size if encoding else 0
    free = tokenizer.vocab_size + len(appended)
    if not appended:
        free = reference.token_to_id(FIRST_PLACEHOLDER) or free
    first_code = free if settings.vocab_pad is None else settings.vocab_pad
    first_merge = first_code + codes if settings.vocab_end is None else settings.vocab_end
    start = max(free, first_code)
    fix = f"use pack.vocab_pad: {start} and pack.vocab_end: {start + codes}, or leave both null"
    for key, what, first in (("vocab_pad", "codes", first_code), ("vocab_end", "merges", first_merge)):
        if first < free:
            names = {number: name for name, number in appended.items()}
            token = reference.id_to_token(first) or names.get(first, "")
            raise UserError(
                f"pack.{key}: {what} from {first} would overlap the text and its special tokens, "
                f"which run to {free - 1} ({first} is {token!r}); {fix}"
            )
    if first_code - merges < first_merge < first_code + codes:
        raise UserError(
            f"pack.vocab_end: merges from {first_merge} would overlap the codes, {first_code} to "
            f"{first_code + codes - 1}; {fix}"
        )
    size = max(tokenizer.vocab_size, first_code + codes, first_merge + merges)
    vocabulary = Vocabulary(size, *text, appended, codes=codes, merges=merges)
    return replace(vocabulary, vocab_pad=first_code, vocab_end=first_merge, **markers)


USEFUL_PASSES = 4  # Muennighoff and others (2023), Scaling Data-Constrained Language Models


class SplitRows(Struct, frozen=True):
    rows: int
    tokens: int
    positions: int  # with the padding


class MixShare(Struct, frozen=True):
    """What `pack.mix`, `pack.repeat` and `pack.max_tokens` did to one source."""

    source: str
    share: float
    repeated: int
    left_out: int
    passes: float | None = None  # its tokens in the rows, over those that it has; the first release had none

    def line(self, settings: PackSettings) -> str:
        key = "mix" if settings.mix else "repeat" if settings.repeat else "max_tokens"
        passes = "" if self.passes is None else f", {self.passes:g} pass{'es' * (self.passes != 1)}"
        return (
            f"pack.{key} gives {self.source} {self.share:.1%} of the training tokens: "
            f"{self.repeated:,} repeated, {self.left_out:,} left out{passes}"
        )


class PackMeta(Struct, frozen=True):
    settings: RowSettings
    batch_size: int
    seed: int
    vocabulary: Vocabulary
    rows: int
    tokens: int
    padding: float
    splits: dict[str, SplitRows]
    dropped: list[Reason]
    mix: list[MixShare]
    inputs: dict[str, str]

    def overused(self) -> list[tuple[str, str]]:
        """For each source that is repeated too often to help: the finding, and the key to lower."""
        key = "pack.max_tokens" if self.settings.max_tokens else "pack.mix"
        if self.settings.repeat:
            key = "pack.repeat"
        advice = f"passes beyond {USEFUL_PASSES} teach little"
        overused = [share for share in self.mix if share.passes and share.passes > USEFUL_PASSES]
        return [(f"{share.source} is seen {share.passes:g} times, and {advice}", key) for share in overused]
