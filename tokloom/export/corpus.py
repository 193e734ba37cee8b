"""The OUT of `tokloom tokenise` as a data set like any other.

It holds only an export's files. Views give them the shape of a pipeline's stores, so that examples, rows,
`show` and `verify` need no code of their own for it. Opening one reads each document's origin and length.
"""

from functools import lru_cache
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from tokloom.core.settings import SHORT_ROW, RowSettings, Settings
from tokloom.dataset.examples import Examples
from tokloom.dataset.layout import PackMeta, SplitRows, build_vocabulary
from tokloom.dataset.rows import plan_rows
from tokloom.dataset.stores import Stores
from tokloom.export.formats.table import DOCUMENT_FORMATS
from tokloom.export.job import CorpusMeta
from tokloom.export.tables import part_offsets
from tokloom.media.image.encoding import EncodeMeta
from tokloom.objectives.tokenising import TokeniseMeta
from tokloom.store.arrays import Array, Ragged, offsets_of
from tokloom.store.manifest import Shard
from tokloom.store.record import CONTENT, SPLITS
from tokloom.store.store import Store
from tokloom.store.tables import table
from tokloom.vbpe.shards import VbpeMeta

Meta = TypeVar("Meta")


@lru_cache(maxsize=4)
def _no_content(count: int) -> pa.Table:
    columns = {field.name: pa.nulls(count, field.type) for field in CONTENT}
    return table(CONTENT, columns | {"kind": np.zeros(count, np.uint8)})


class _View(Store[Meta]):
    """A store whose shards and arrays are worked out from an export."""

    def __init__(self, files: "_Files", meta: Meta, entries: list[int]) -> None:
        vars(self).update(vars(files.store))
        self.meta, self._files = meta, files
        self.shards = [Shard(count, {}) for count in entries]
        self.starts = offsets_of(entries).tolist()

    def read(self, shard: int, name: str) -> Any:
        return self._files.read(shard, name)

    def array(self, name: str) -> Array:
        return self._files.arrays[name]

    def path(self, shard: int, name: str) -> str:
        return f"{self.folder}/{self._files.documents[shard].file}"


class _Files:
    """Each entry of `documents` is a shard, but for the pack store, which has one for each split."""

    def __init__(self, store: Store[CorpusMeta]) -> None:
        self.store, meta, form = store, store.meta, DOCUMENT_FORMATS[store.meta.format]
        by_split = [form.read(store, name) if name in meta.splits else [] for name in SPLITS]
        self.documents = [shard for shards in by_split for shard in shards]
        self.offsets = [offsets_of(shard.lengths) for shard in self.documents]
        self.starts = offsets_of([sum(len(shard.lengths) for shard in shards) for shards in by_split])
        # A table's rows are the parts of its documents. A .bin file has none, so it is cut into full ones.
        max_len = meta.max_seq_length or SHORT_ROW
        self.settings = RowSettings(
            strategy="pad" if meta.max_seq_length else "concat",
            max_len=min(max_len, meta.context or max_len),
            overflow="split",
            append_eos=False,
        )
        count = int(self.starts[-1])
        self.arrays: dict[str, Array] = {
            "lengths.npy": np.concatenate([shard.lengths for shard in self.documents]),
            "splits.npy": np.repeat(np.arange(len(SPLITS), dtype=np.uint8), np.diff(self.starts)),
            "fits.npy": np.broadcast_to(True, count),
            "images.npy": np.empty(0, np.int64),
            "images_offsets.npy": np.broadcast_to(0, count + 1),
        }
        self.rows = [self._plan(first, stop) for first, stop in pairwise(self.starts)]
        self._tokens: tuple[int, Any] = (-1, None)  # the latest shard's

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_tokens": (-1, None)}

    def read(self, shard: int, name: str) -> Any:
        if name.startswith("pieces"):
            return self.rows[shard].files("pieces")[name]
        documents = self.documents[shard]
        if name == "records.arrow":
            return _no_content(len(documents.lengths))
        if name == "ids.npy" and self._tokens[0] != shard:
            self._tokens = shard, documents.tokens()
        files = {"ids.npy": self._tokens[1], "ids_offsets.npy": self.offsets[shard]}
        return documents.origins if name == "origins.arrow" else files[name]

    def _plan(self, first: int, stop: int) -> Ragged:
        """The pieces of the rows of one split, whose documents are `first:stop`."""
        lengths, max_len = self.arrays["lengths.npy"][first:stop], self.settings.max_len
        if self.settings.strategy == "concat":
            pieces, offsets, _ = plan_rows(self.settings, lengths)
        else:
            owners, parts = part_offsets(lengths, max_len)
            stops = np.minimum((parts + 1) * max_len, lengths[owners])
            pieces, offsets = np.column_stack([owners, parts * max_len, stops]), np.arange(len(parts) + 1)
        return Ragged(pieces + np.array([first, 0, 0]), offsets)


def open_corpus_result(folder: str, split: str | None) -> Examples:
    files = _Files(store := Store(folder, CorpusMeta))
    meta, settings, entries = store.meta, files.settings, [len(shard.lengths) for shard in files.documents]
    tokenised = TokeniseMeta(
        meta.tokenizer, meta.name, meta.text_max_len, meta.prefix, "all", meta.versions, {}
    )
    stores = Stores(
        folder,
        records=_View(files, None, entries),
        images=_View(files, None, []),
        tokens=_View(files, tokenised, entries),
        encoded=_View(files, EncodeMeta(None, {}, {}), []),
        merged=_View(files, VbpeMeta(0, {}), []),
        holds_eos=meta.appended_eos is not None,
    )
    counts = [len(rows.lengths) for rows in files.rows]
    tokens = [meta.splits[name].tokens if name in meta.splits else 0 for name in SPLITS]
    splits = dict(zip(SPLITS, map(SplitRows, counts, tokens, tokens), strict=True))
    vocabulary = build_vocabulary(meta.tokenizer, None, None, 0, settings)
    totals = sum(counts), sum(tokens)
    packed = PackMeta(settings, Settings().batch_size, meta.seed, vocabulary, *totals, 0, splits, [], [], {})
    return Examples(stores, _View(files, packed, counts), split)
