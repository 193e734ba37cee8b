"""The stores of one result, checked to belong together."""

from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from tokloom.core.errors import UserError
from tokloom.core.settings import DEMO
from tokloom.store.arrays import Array, Ragged, offsets_of
from tokloom.store.ledger import origin_at
from tokloom.store.record import Origin
from tokloom.store.store import Store
from tokloom.store.tables import numbers
from tokloom.text.tokenizer import DEFINITION, Tokenizer, from_definition
from tokloom.vision.encoding import Encoding

NAMES = ("sample/records", "sample/images", "tokenise", "encode", "vbpe")


class Stores:
    def __init__(self, folder: Path, data: Path | None = None) -> None:
        self.folder, self._data = folder.absolute(), data and data.absolute()
        self._stores = {name: Store(self.folder / name) for name in NAMES}
        self.records, self.images, self.tokens, self.encoded, self.merged = self._stores.values()
        self.digests = {name: store.digest for name, store in self._stores.items()}
        for store in self._stores.values():
            self.check_inputs(store)
        self.tokenizer = msgspec.convert(self.tokens.meta["tokenizer"], Tokenizer)
        self.encoding: Encoding | None = msgspec.convert(self.encoded.meta["encoding"], Encoding | None)
        self.merges: int = self.merged.meta["merges"]

    def check_inputs(self, store: Store) -> None:
        """A run that stopped halfway leaves later stores that were made from other, earlier ones."""
        for name, digest in store.meta.get("inputs", {}).items():
            if self.digests.get(name, digest) != digest:
                raise UserError(
                    f"{store.folder}: made from another {name} than the one beside it; "
                    "run the pipeline to its end, or `dvc checkout`"
                )

    def new_reference(self) -> Any:
        """A fresh `tokenizers.Tokenizer` of the tokenizer as it was used."""
        if f"tokenizer/{DEFINITION}" not in self.tokens.manifest.files:
            raise UserError(
                "tokenise.tokenizer: image markers need a tokenizer with a tokenizer.json; name one"
            )
        return from_definition(self.tokens.text(f"tokenizer/{DEFINITION}"))

    def field(self, record: int, name: str) -> Any:
        """A record's `kind`, `text`, `images` or `original`."""
        shard, at = self.records.locate(record)
        return self.records.read(shard, "records.arrow")[name][at].as_py()

    def origin(self, record: int) -> Origin:
        shard, at = self.records.locate(record)
        return origin_at(self.records.read(shard, "origins.arrow"), at)

    def record_column(self, file: str, name: str) -> Array:
        """(records,): a column of numbers from records.arrow or origins.arrow."""
        shards = range(len(self.records.shards))
        return np.concatenate([np.array(numbers(self.records.read(at, file)[name])) for at in shards])

    def image_entries(self) -> Ragged:
        """For each record, its images' entries in the image store."""
        if not len(self.images):
            return Ragged(np.empty(0, np.int64), np.zeros(len(self.records) + 1, np.int64))
        listed = (self.images.read(at, "images.arrow") for at in range(len(self.images.shards)))
        entry = {
            name: at for at, name in enumerate(name for part in listed for name in part["hash"].to_pylist())
        }
        values, counts = [], []
        for shard in range(len(self.records.shards)):
            images = self.records.read(shard, "records.arrow")["images"].to_pylist()
            values.append(np.array([entry[name] for own in images for name in own], np.int64))
            counts.append(np.array(list(map(len, images)), np.int64))
        return Ragged(np.concatenate(values), offsets_of(np.concatenate(counts)))

    @cached_property
    def data(self) -> Path:
        """The data folder. No output names it, so it comes from the settings that lie beside the result."""
        from tokloom.core.config import read_config
        from tokloom.files.storage import user_cache

        if self._data:
            return self._data
        for settings in (self.folder / "config.json", self.folder.parent / "params.yaml"):
            with suppress(UserError):
                name = read_config(settings).get("data", DEMO)
                demo = [user_cache()] if name == DEMO else []
                for base in (*self.folder.parents, Path.cwd(), *demo):
                    if (found := base / Path(name).expanduser()).is_dir():
                        return found
        raise UserError(
            f"{self.folder}: made with encode.lazy, so it needs its images; give their folder as data="
        )
