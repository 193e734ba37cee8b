"""A pipeline's result as the lines of a table: packed rows, or for the other objectives whole records.

A line with media also holds the tensors that the loader would give for a batch of that line alone.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, reduce
from typing import Any

import numpy as np
import pyarrow as pa

from tokloom.dataset.batches import Collator
from tokloom.dataset.examples import Example, Examples
from tokloom.dataset.rows import Row, Rows, WholeRecords
from tokloom.store.arrays import Array, offsets_of, ranges, scramble
from tokloom.store.record import ORIGINS, SPLITS, Origin, kind_counts, modality_counts
from tokloom.store.tables import TYPES, as_type, column, table

IDS = pa.list_(pa.int32())
BATCH_TOKENS = 2**20  # in a record batch

Values = dict[str, Any]  # by column; an array may have any number of axes


class Lines:
    """The lines of one split. All splits have the same `schema`."""

    def __init__(self, dataset: Examples, split: str) -> None:
        self._all = Examples(dataset.stores, dataset.pack, None)
        self._own = Examples(dataset.stores, dataset.pack, split)
        self._kept, self._objective = dataset.stores.kept_types, dataset.stores.objective
        self._media = modality_counts(dataset.stores.images.shards)
        self.items: Rows | WholeRecords = (
            Rows(self._own) if self._objective.packs else WholeRecords(self._own)
        )

    def lengths(self) -> Array:
        """int64: the tokens of each line."""
        if isinstance(self.items, WholeRecords):
            if self._own.stores.has_several:
                return np.array([self.items.sizes(at)[:, 0].sum() for at in range(len(self.items))], np.int64)
            return np.asarray(self._own.pack_array("lengths")[self.items.records], np.int64)
        return self.items.lengths()

    def hashes(self) -> Array:
        """uint64: for each line, a hash of its first record's ids and of where in them the line starts."""
        tokens = self._own.stores.tokens
        by_record = np.concatenate([tokens.ragged(at, "ids").hashes() for at in range(len(tokens.shards))])
        if isinstance(self.items, WholeRecords):
            return scramble(by_record[self.items.records] + self.items.numbers.astype(np.uint64), 0)
        pieces = self._own.pack.ragged(SPLITS.index(str(self._own.split)), "pieces")
        records, starts, _ = pieces.values[pieces.offsets[:-1]].T
        return scramble(by_record[records] + starts.astype(np.uint64), 0)

    @cached_property
    def _collator(self) -> Collator:
        return replace(Collator.of(self._all, True, "right", "positions", None, None), packed=True)

    @cached_property
    def _tensor_types(self) -> dict[str, pa.DataType]:
        """From the first row with each kind of medium."""
        dataset, rows, arrays, first = self._all, Rows(self._all), dict[str, Array](), 0
        entries = dataset.media_entries
        for kind, count in self._media.items():
            is_own = (first <= entries.values) & (entries.values < first + count)
            having = (rows[at] for at in rows.of_records(np.diff(offsets_of(is_own)[entries.offsets]) > 0))
            if row := next((row for row in having if getattr(row, f"{kind}s")), None):
                arrays |= self._tensors(row)
            first += count
        return {name: _type_of(array) for name, array in arrays.items()}

    def _tensors(self, row: Row) -> dict[str, Array]:
        return self._collator.media_arrays(row) if row.media else {}

    @cached_property
    def _roles(self) -> list[str]:
        kind = max(kind_counts(self._all.stores.records.shards))
        counts = self._all.sequence_sizes.lengths
        return self._objective.roles(kind, int((counts - self._all.counts(np.arange(len(counts)))).max()) + 1)

    def _row_types(self) -> dict[str, pa.DataType]:
        names = ["input_ids", "labels", "position_ids", "seq_lengths"]
        if not self._objective.packs:
            names = names[: 2 if self._objective.is_supervised else 1]
        if self._objective.joins and self._all.stores.tokenizer.gives_types:
            names.append("token_type_ids")
        return dict.fromkeys(names, IDS) | {f"{kind}s": pa.list_(pa.string()) for kind in self._media}

    @cached_property
    def schema(self) -> pa.Schema:
        """The tokens, the origins, the `keep` columns, and last the tensors. A taken name gets `kept_`."""
        tensors = self._tensor_types if self._media else {}
        types, origins = self._row_types(), {name: ORIGINS.field(name).type for name in Origin._fields}
        if not self._objective.packs:
            types = {f"{role}_{name}": kind for role in self._roles for name, kind in types.items()}
            tensors = {f"{role}_{name}": kind for role in self._roles for name, kind in tensors.items()}
        scalars = dict(origins)
        for name, kind in self._kept.items():
            while name in types or name in tensors or name in scalars:
                name = f"kept_{name}"
            scalars[name] = TYPES[kind]
        # A packed row has a value for each of its examples.
        described = (
            {name: pa.list_(kind) for name, kind in scalars.items()} if self._objective.packs else scalars
        )
        self._described = list(described)
        return pa.schema(types | described | tensors)

    def tables(self, entries: range) -> Iterator[pa.Table]:
        """These lines, some at a time. Tensors are so large that a line with them comes alone."""
        schema, has_tensors = self.schema, self._media and self._tensor_types
        step = 1 if has_tensors else max(1, BATCH_TOKENS // self._all.settings.max_len)
        for start in entries[::step]:
            lines = [self._line(item) for item in self.items[start : min(start + step, entries.stop)]]
            columns = {
                field.name: _column([line.get(field.name) for line in lines], field.type) for field in schema
            }
            yield table(schema, columns)

    def _line(self, item: Any) -> Values:
        if isinstance(item, Example):
            rows = {
                role: self._of_row(Row.of(one)) | {"token_type_ids": one.token_type_ids}
                for role, one in item.sequences.items()
            }
            tokens = {f"{role}_{name}": value for role, row in rows.items() for name, value in row.items()}
            return tokens | dict(zip(self._described, self._describe(item.record, item.origin), strict=True))
        described = zip(*(self._describe(piece.record, piece.origin) for piece in item.pieces), strict=True)
        return self._of_row(item) | dict(zip(self._described, described, strict=True))

    def _of_row(self, row: Row) -> Values:
        lengths = np.array(row.lengths)
        values = {"input_ids": row.input_ids, "labels": row.labels, "seq_lengths": lengths}
        values["position_ids"] = ranges(np.zeros_like(lengths), lengths)
        hashes = {f"{kind}s": [one.hash for one in row.media if one.kind == kind] for kind in self._media}
        return values | hashes | self._tensors(row)

    def _describe(self, record: int, origin: Origin) -> list[Any]:
        fields = self._all.stores.kept(record) if self._kept else {}
        return [*origin, *(as_type(fields.get(name), kind) for name, kind in self._kept.items())]


def _type_of(array: Array) -> pa.DataType:
    """Lists within lists, one for each axis."""
    number = pa.float32() if array.dtype.kind == "f" else pa.int32()
    return reduce(lambda inner, _: pa.list_(inner), array.shape, number)


def _column(values: Sequence[Any], kind: pa.DataType) -> Any:
    arrays = [value for value in values if isinstance(value, np.ndarray)]
    if not arrays:
        return pa.nulls(len(values), kind) if all(value is None for value in values) else column(values, kind)
    return nested_lists(values, kind)


def nested_lists(values: Sequence[Array | None], kind: pa.DataType) -> pa.Array:
    """A column of arrays with the same number of axes, without a Python object for each number."""
    arrays, kinds = [value for value in values if value is not None], [kind]
    while pa.types.is_list(kinds[-1]):
        kinds.append(kinds[-1].value_type)
    inner = column(np.concatenate(arrays, axis=None), kinds.pop())
    for axis in reversed(range(len(kinds))):
        if axis:
            counts = [int(np.prod(array.shape[:axis])) for array in arrays]
            lengths, valid = np.repeat([array.shape[axis] for array in arrays], counts), None
        else:
            lengths = np.array([0 if value is None else len(value) for value in values])
            present = np.packbits([value is not None for value in values], bitorder="little")
            valid = pa.py_buffer(present) if len(arrays) < len(values) else None
        offsets = pa.py_buffer(offsets_of(lengths).astype(np.int32))
        inner = pa.Array.from_buffers(kinds[axis], len(lengths), [valid, offsets], children=[inner])
    return inner
