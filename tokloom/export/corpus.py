"""The OUT of `tokloom tokenise` as a data set like any other.

It holds only an export's files. Views give them the shape of a pipeline's stores, so that examples, rows,
`show` and `verify` need no code of their own for it. Opening one reads each document's origin and length.
"""

from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from tokloom.core.settings import PackSettings, Settings
from tokloom.dataset.examples import Dataset
from tokloom.dataset.meta import PackMeta, SplitRows, TokeniseMeta
from tokloom.dataset.stores import Stores
from tokloom.dataset.vocabulary import build_vocabulary
from tokloom.export.documents import StoredDocuments
from tokloom.export.formats import DOCUMENT_FORMATS
from tokloom.export.meta import CorpusMeta
from tokloom.export.tables import part_offsets
from tokloom.packing.plan import plan
from tokloom.store.arrays import Array, Ragged, offsets_of
from tokloom.store.manifest import Shard
from tokloom.store.record import SPLITS
from tokloom.store.store import Store
from tokloom.store.tables import table
from tokloom.vbpe.meta import VbpeMeta
from tokloom.vision.meta import EncodeMeta

Meta = TypeVar("Meta")

_RECORDS = pa.schema([("kind", pa.uint8()), ("original", pa.null())])


class _View(Store[Meta]):
    """A store whose shards and arrays are worked out from an export."""

    def __init__(
        self, files: "_Files", meta: Meta, entries: list[int], read: Callable[[int, str], Any]
    ) -> None:
        vars(self).update(vars(files.store))
        self.meta, self._files, self._read = meta, files, read
        self.shards = [Shard(count, {}) for count in entries]
        self.starts = offsets_of(entries).tolist()

    def read(self, shard: int, name: str) -> Any:
        return self._read(shard, name)

    def array(self, name: str) -> Array:
        return self._files.arrays[name]

    def path(self, shard: int, name: str) -> str:
        return f"{self.folder}/{self._files.documents[shard].file}"


class _Files:
    """Each entry of `documents` is a shard."""

    def __init__(self, store: Store[CorpusMeta]) -> None:
        self.store, meta = store, store.meta
        by_split = [
            DOCUMENT_FORMATS[meta.format].read(store, name) if name in meta.splits else [] for name in SPLITS
        ]
        self.documents: list[StoredDocuments] = [shard for shards in by_split for shard in shards]
        self.offsets = [offsets_of(shard.lengths) for shard in self.documents]
        self.starts = offsets_of([sum(len(shard.lengths) for shard in shards) for shards in by_split])
        # A table's rows are the parts of its documents. A .bin file has none, so it is cut into full ones.
        self.settings = PackSettings(
            strategy="pad" if meta.max_seq_length else "concat",
            max_len=meta.max_seq_length or Settings().pack.max_len,
            overflow="split",
            append_eos=False,
        )
        self._tokens: tuple[int, Any] = (-1, None)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_tokens": (-1, None)}

    def shard_file(self, shard: int, name: str) -> Any:
        count = len(self.documents[shard].lengths)
        if name == "ids.npy" and self._tokens[0] != shard:
            self._tokens = shard, self.documents[shard].tokens()
        if name == "records.arrow":
            return table(_RECORDS, {"kind": self.arrays["zeros"][:count], "original": pa.nulls(count)})
        files = {
            "ids.npy": self._tokens[1],
            "ids_offsets.npy": self.offsets[shard],
            "cut.npy": self.arrays["zeros"],
        }
        return self.documents[shard].origins if name == "origins.arrow" else files[name]

    @cached_property
    def arrays(self) -> Mapping[str, Array]:
        count = int(self.starts[-1])
        return {
            "lengths.npy": np.concatenate([shard.lengths for shard in self.documents]),
            "splits.npy": np.repeat(np.arange(len(SPLITS), dtype=np.uint8), np.diff(self.starts)),
            "fits.npy": np.broadcast_to(True, count),
            "images.npy": np.empty(0, np.int64),
            "images_offsets.npy": np.broadcast_to(0, count + 1),
            "zeros": np.zeros(count, np.uint8),
        }

    @cached_property
    def rows(self) -> list[Ragged]:
        """For each split, its rows' pieces."""
        planned, max_len = [], self.settings.max_len
        for first, stop in zip(self.starts, self.starts[1:], strict=False):
            lengths = self.arrays["lengths.npy"][first:stop]
            if self.settings.strategy == "concat":
                spans = Ragged(np.empty((0, 2), np.int64), np.zeros(len(lengths) + 1, np.int64))
                pieces, offsets, _ = plan(
                    lengths, spans, strategy="concat", max_len=max_len, max_images=None, overflow="split"
                )
            else:
                owners, parts = part_offsets(lengths, max_len)
                stops = np.minimum((parts + 1) * max_len, lengths[owners])
                pieces, offsets = np.column_stack([owners, parts * max_len, stops]), np.arange(len(parts) + 1)
            planned.append(Ragged(pieces + np.array([first, 0, 0]), offsets))
        return planned

    def plan_file(self, split: int, name: str) -> Array:
        return self.rows[split].files("pieces")[name]


def open_corpus_result(folder: str, split: str | None) -> Dataset:
    files = _Files(store := Store(folder, CorpusMeta))
    meta, settings, entries = store.meta, files.settings, [len(shard.lengths) for shard in files.documents]
    view = partial(_View, files)
    tokenised = TokeniseMeta(meta.tokenizer, meta.name, None, "", "all", meta.versions, {})
    stores = Stores(
        folder,
        records=view(None, entries, files.shard_file),
        images=view(None, [], files.shard_file),
        tokens=view(tokenised, entries, files.shard_file),
        encoded=view(EncodeMeta(None, {}, {}), [], files.shard_file),
        merged=view(VbpeMeta(0, {}), [], files.shard_file),
        holds_eos=meta.appended_eos is not None,
    )
    counts = [len(rows.lengths) for rows in files.rows]
    tokens = [meta.splits[name].tokens if name in meta.splits else 0 for name in SPLITS]
    splits = {
        name: SplitRows(rows, count, count) for name, rows, count in zip(SPLITS, counts, tokens, strict=True)
    }
    vocabulary = build_vocabulary(meta.tokenizer, None, None, 0, settings)
    packed = PackMeta(
        settings,
        Settings().batch_size,
        meta.seed,
        vocabulary,
        sum(counts),
        sum(tokens),
        0,
        splits,
        [],
        [],
        {},
    )
    return Dataset(stores, view(packed, counts, files.plan_file), split)
