"""The stores of one result that come before `pack`, checked to belong together."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from tokloom.core.errors import UserError, nearest
from tokloom.core.settings import DEMO
from tokloom.curation.meta import SampleMeta
from tokloom.files import storage
from tokloom.files.storage import Location, user_cache
from tokloom.media.clip_encoding import ClipEncoding, ClipModel, Codec
from tokloom.media.image.encoders import Pixels, encoder_of
from tokloom.media.image.encoding import EncodeMeta, Encoding
from tokloom.objectives.objective import Objective
from tokloom.objectives.table import OBJECTIVES
from tokloom.objectives.tokenising import Options, TokeniseMeta, options_of
from tokloom.store import v1
from tokloom.store.arrays import Array, Ragged, offsets_of
from tokloom.store.ledger import origin_at
from tokloom.store.record import (
    Kind,
    Origin,
    Reading,
    RecordSequence,
    class_name,
    decode_sequences,
    modality_counts,
    modality_of,
)
from tokloom.store.store import Store
from tokloom.store.tables import numbers
from tokloom.tokenizer.profile import Profile
from tokloom.tokenizer.tokenizer import DEFINITION, Loadable, Tokenizer, from_definition
from tokloom.vbpe.shards import VbpeMeta

SHARDS_IN_A_TASK = 16


def shard_groups(store: Store[Any]) -> list[range]:
    """A store's shards in groups that are worth a task each."""
    shards = range(len(store.shards))
    return [shards[start : start + SHARDS_IN_A_TASK] for start in shards[::SHARDS_IN_A_TASK]]


@dataclass
class Stores:
    folder: Location
    records: Store[Any]
    images: Store[Any]
    tokens: Store[TokeniseMeta]  # its shards are those of `records`
    encoded: Store[EncodeMeta]
    merged: Store[VbpeMeta]
    data_folder: str | None = None  # if the caller knows it
    holds_eos: bool = False  # each text's ids end with an appended EOS, as those of an export do
    _derived: tuple[int, tuple[Ragged, Ragged]] | None = None

    @classmethod
    def open(cls, folder: Location, data: Location | None = None) -> "Stores":
        stores = cls(
            folder,
            Store(f"{folder}/sample/records"),
            Store(f"{folder}/sample/images"),
            Store(f"{folder}/tokenise", TokeniseMeta),
            Store(f"{folder}/encode", EncodeMeta),
            Store(f"{folder}/vbpe", VbpeMeta),
            storage.absolute(data) if data else None,
        )
        for store in (stores.tokens, stores.encoded, stores.merged):
            stores.check_inputs(store)
        return stores

    def by_name(self) -> dict[str, Store[Any]]:
        sampled = {"sample/records": self.records, "sample/images": self.images}
        return sampled | {"tokenise": self.tokens, "encode": self.encoded, "vbpe": self.merged}

    @property
    def size(self) -> int:
        return sum(
            file.size for store in self.by_name().values() for file in store.manifest.all_files().values()
        )

    def check_inputs(self, store: Store[Any]) -> None:
        """A run that stopped halfway leaves later stores that were made from other, earlier ones."""
        for name, earlier in self.by_name().items():
            if store.meta.inputs.get(name, earlier.digest) != earlier.digest:
                raise UserError(
                    f"{store.folder}: made from another {name} than the one beside it; "
                    "run the pipeline to its end, or `dvc checkout`"
                )

    @cached_property
    def sample(self) -> Store[SampleMeta]:
        """Opened only for the account of the records, which training does without."""
        self.check_inputs(store := Store(f"{self.folder}/sample", SampleMeta))
        return store

    @property
    def tokenizer(self) -> Tokenizer:
        return self.tokens.meta.tokenizer

    @property
    def loadable(self) -> Loadable:
        return Loadable(self.tokenizer, f"{self.tokens.folder}/tokenizer")

    @property
    def profile(self) -> Profile:
        return self.tokens.meta.profile

    @property
    def objective(self) -> Objective:
        return OBJECTIVES[self.tokens.meta.objective]

    @property
    def encoder(self) -> Pixels | None:
        return encoder_of(self.encoding) if self.encoding else None

    def sequences(self, shard: int) -> tuple[Ragged, Ragged]:
        """For each record of a shard: its rows of `sequences` in the token store, and its slots."""
        tokens, files = self.tokens, self.tokens.shards[shard].files
        if "sequences.npy" in files:
            return tokens.ragged(shard, "sequences"), tokens.ragged(shard, "slots")
        if self._derived is None or self._derived[0] != shard:
            # A shard of documents, or of format 1.
            lengths, kinds = self.text_lengths(shard), self.kinds(shard)
            slots = tokens.ragged(shard, "slots") if "slots.npy" in files else None
            images = np.zeros(len(kinds), np.int64)
            if kinds.any():
                listed = self.records.read(shard, "records.arrow")["images"]
                images = np.diff(numbers(listed.combine_chunks().offsets))
            head = len(self.tokenizer.head)
            self._derived = (
                shard,
                v1.sequences_and_slots(kinds, images, lengths, self.cuts(shard), slots, head),
            )
        return self._derived[1]

    def text_lengths(self, shard: int) -> Array:
        """int64: the ids that each record of a shard has in the token store."""
        return np.diff(np.asarray(self.tokens.read(shard, "ids_offsets.npy")))

    def cuts(self, shard: int) -> Array:
        """int64: the tokens that truncation took from each record of a shard."""
        if "cut.npy" in self.tokens.shards[shard].files:
            return np.asarray(self.tokens.read(shard, "cut.npy"))
        return np.zeros(self.tokens.shards[shard].entries, np.int64)

    @property
    def encoding(self) -> Encoding | None:
        return self.encoded.meta.encoding

    @property
    def clips(self) -> ClipEncoding | None:
        return self.encoded.meta.clips

    @property
    def clip_model(self) -> ClipModel | None:
        return self.clips.model if self.clips else None

    @property
    def codec(self) -> Codec | None:
        return self.clips.codec if self.clips else None

    @cached_property
    def image_count(self) -> int:
        """The images are the first entries of the media store."""
        return modality_counts(self.images.shards)["image"]

    def modality(self, entry: int) -> str:
        return (
            "image"
            if entry < self.image_count
            else modality_of(self.images.shards[self.images.locate(entry)[0]])
        )

    @property
    def merges(self) -> int:
        return self.merged.meta.merges

    def new_reference(self) -> Any:
        """A fresh `tokenizers.Tokenizer` of the tokenizer as it was used."""
        if f"tokenizer/{DEFINITION}" not in self.tokens.manifest.files:
            raise UserError(
                "tokenise.tokenizer: image markers need a tokenizer with a tokenizer.json; name one"
            )
        return from_definition(self.tokens.text(f"tokenizer/{DEFINITION}"))

    def field(self, record: int, name: str) -> Any:
        """A record's `kind`, `text`, `images`, `original` or `fields`."""
        shard, at = self.records.locate(record)
        return self.records.read(shard, "records.arrow")[name][at].as_py()

    def kept(self, record: int) -> dict[str, Any]:
        """A record's `keep` columns, with a class as its id."""
        fields = msgspec.json.decode(self.field(record, "fields") or "{}", type=dict[str, Any])
        if self.tokens.meta.objective == "classify":
            label = fields["label"]
            fields["label"] = self._class_ids[class_name(label)] if self._class_ids else float(label)
        return fields

    @cached_property
    def _class_ids(self) -> dict[str, int]:
        return {name: number for number, name in enumerate(self.tokens.meta.classes)}

    @cached_property
    def kept_types(self) -> dict[str, str]:
        """Of the values that `kept` gives, as keys of `store.tables.TYPES`."""
        if self.tokens.meta.objective != "classify":
            return self.sample.meta.kept
        return self.sample.meta.kept | {"label": "int" if self._class_ids else "float"}

    def options(self, record: int) -> Options:
        """Those that a record was tokenised with."""
        return options_of(self.tokens.meta, self.records.shards[self.records.locate(record)[0]])

    def train_on(self, shard: int) -> str:
        return Reading.of(self.records.shards[shard]).train_on or self.tokens.meta.train_on

    def content(self, record: int) -> list[RecordSequence]:
        kind, text, images = (self.field(record, name) for name in ("kind", "text", "images"))
        return decode_sequences(kind, text, images)

    def media_field(self, entry: int, name: str) -> Any:
        """A distinct medium's `hash`, `place`, `width` or `height`."""
        shard, at = self.images.locate(entry)
        return self.images.read(shard, "images.arrow")[name][at].as_py()

    def origin(self, record: int) -> Origin:
        shard, at = self.records.locate(record)
        return origin_at(self.records.read(shard, "origins.arrow"), at)

    def kinds(self, shard: int) -> Array:
        """uint8: the Kind of each record of a shard."""
        entries, counts = (
            self.records.shards[shard].entries,
            self.records.shards[shard].summary.get("kinds", ()),
        )
        if entries in counts:  # which spares reading their text
            return np.full(entries, counts.index(entries), np.uint8)
        return numbers(self.records.read(shard, "records.arrow")["kind"])

    def forms(self, shard: int) -> Array:
        """The Kind of each record's first sequence. That of a caption is CONVERSATION for a chat model."""
        if "sequences.npy" not in self.tokens.shards[shard].files:
            return self.kinds(shard)
        sequences = self.tokens.ragged(shard, "sequences")
        return np.asarray(sequences.values[sequences.offsets[:-1], 2])

    def closed(self, shard: int) -> Array:
        """bool: the records that end by themselves, and so get no EOS."""
        closed: Array = self.forms(shard) == Kind.CONVERSATION
        if "closed.npy" in self.tokens.shards[shard].files:
            closed |= self.tokens.read(shard, "closed.npy")
        return closed

    def moves(self, shard: int) -> Array:
        """For each slot of a shard: how far its medium lies from the slot's own number, in its record."""
        if "moves.npy" in self.tokens.shards[shard].files:
            return np.asarray(self.tokens.read(shard, "moves.npy"))
        return np.zeros(len(self.sequences(shard)[1].values), np.int32)

    def example_counts(self, shard: int) -> Array:
        """int32: how many examples each record of a shard gives."""
        if "examples.npy" in self.tokens.shards[shard].files:
            return np.asarray(self.tokens.read(shard, "examples.npy"))
        return np.broadcast_to(np.int32(1), self.tokens.shards[shard].entries)

    @cached_property
    def has_several(self) -> bool:
        """Whether some record gives more than one example."""
        return any("examples.npy" in shard.files for shard in self.tokens.shards)

    def source_numbers(self, records: Array) -> Array:
        """int64 (N,): the index of each record's source. The record store holds one source after another."""
        ends = np.cumsum([source.records.kept for source in self.sample.meta.sources])
        return np.searchsorted(ends, records, side="right")

    def records_of(self, source: str) -> range:
        """Those of the source of this name."""
        counts = {one.name: one.records.kept for one in self.sample.meta.sources}
        if source not in counts:
            raise UserError(f"there is no source {source!r}; {nearest(source, counts)}")
        start = sum(list(counts.values())[: list(counts).index(source)])
        return range(start, start + counts[source])

    def media_entries(self, shard: int) -> Ragged:
        """For each record of a shard, its images' entries in the image store."""
        if not len(self.images):
            return Ragged(np.empty(0, np.int64), np.zeros(self.records.shards[shard].entries + 1, np.int64))
        listed = self.records.read(shard, "records.arrow")["images"].to_pylist()
        hashes, order = self._image_hashes
        wanted = np.array([name for names in listed for name in names], hashes.dtype)
        entries = order[np.searchsorted(hashes, wanted, sorter=order)]
        return Ragged(entries, offsets_of(list(map(len, listed))))

    @cached_property
    def _image_hashes(self) -> tuple[Array, Array]:
        """Each distinct image's, and the order that sorts them."""
        tables = (self.images.read(shard, "images.arrow") for shard in range(len(self.images.shards)))
        hashes = np.concatenate([np.array(table["hash"].to_pylist(), "S") for table in tables])
        return hashes, np.argsort(hashes)

    @cached_property
    def data(self) -> str:
        """The data folder. No output names it, so it comes from the settings that lie beside the result."""
        from tokloom.core.config import read_config

        if self.data_folder:
            return self.data_folder
        folder = Path(self.folder)
        for settings in (folder / "config.json", folder.parent / "params.yaml"):
            with suppress(UserError):
                name = read_config(settings).get("data", DEMO)
                if storage.is_url(name):
                    return storage.absolute(name)
                demo = [user_cache()] if name == DEMO else []
                for base in (*folder.parents, Path.cwd(), *demo):
                    if (path := base / Path(name).expanduser()).is_dir():
                        return storage.absolute(path)
        why = (
            "made with encode.lazy, so it needs"
            if any(one and one.lazy for one in (self.encoding, self.clips))
            else "this needs"
        )
        raise UserError(
            f"{folder}: {why} its {'clips' if self.clips else 'images'}; give their folder as data="
        )
