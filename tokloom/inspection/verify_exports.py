"""Counts, id ranges, headers and budgets in exported files. Each check yields the faults it finds."""

import struct
from collections import Counter

import numpy as np

from tokloom.export.streams import LLMC_MAGIC
from tokloom.files import storage
from tokloom.inspection.exported import batches, bin_files, is_stream, lists, read_tokens, splits_of
from tokloom.inspection.verify_stores import Faults, check_budget, check_count, check_ids, check_lines
from tokloom.store.arrays import Array, offsets_of
from tokloom.store.manifest import MANIFEST
from tokloom.store.store import Store, read_file
from tokloom.store.tables import numbers

STEP = 2**24  # tokens read at a time
MEGATRON_HEADER = 34


def check_export(store: Store) -> Faults:
    meta = store.meta
    if meta["format"] == "being_vl":
        written = meta["records"]["written"]
        # The first release put all splits into each file, and listed no `lines`.
        lines = meta.get("lines") or dict.fromkeys(store.manifest.files, written)
        for name, count in lines.items():
            yield from check_lines(store, name, count)
        base = sum(count for name, count in lines.items() if name.endswith("_base.jsonl"))
        yield from check_count(f"{store.folder}/{MANIFEST}", "lines", base, written)
        return
    for split, stated in splits_of(store).items():
        found: Counter[str] = Counter()
        yield from (_check_stream if is_stream(store) else _check_tables)(store, split, found)
        for what, count in stated.items():
            yield from check_count(f"{store.folder}/{MANIFEST}", f"{what} in {split}", found[what], count)
    if store.manifest.kind == "corpus":
        path, records = f"{store.folder}/{MANIFEST}", meta["records"]
        kept = sum(stated["documents"] for stated in meta["splits"].values())
        yield from check_count(path, "records accounted for", kept + records["rejected"], records["read"])
        if records["rejected"]:
            yield from check_lines(store, "rejected.jsonl", records["rejected"])


def _check_stream(store: Store, split: str, found: Counter[str]) -> Faults:
    lengths = np.concatenate([numbers(batch["tokens"]).copy() for _, batch in batches(store, split)])
    held, form, dtype = bin_files(store, split), store.meta["format"], store.meta["dtype"]
    found.update(documents=len(lengths), tokens=sum(map(len, held.values())))
    yield from check_count(f"{store.folder}/{split}.origins", "tokens", int(lengths.sum()), found["tokens"])
    for name, positions in held.items():
        path = f"{store.folder}/{name}"
        for start in positions[::STEP]:
            ids = read_tokens(store, split, start, min(start + STEP, positions.stop))
            yield from check_ids(path, ids, store.meta["vocab_size"])
        if form == "llmc":
            with storage.open_file(path) as file:
                if struct.unpack("<3i", file.read(12)) != (*LLMC_MAGIC[dtype], len(positions)):
                    yield f"{path}: its header does not describe its {len(positions):,} tokens"
    if form == "megatron":
        yield from _check_megatron(f"{store.folder}/{split}.idx", lengths, np.dtype(dtype).itemsize)


def _check_megatron(path: str, lengths: Array, itemsize: int) -> Faults:
    index, count = storage.read_bytes(path), len(lengths)
    arrays = (lengths.astype("<i4"), offsets_of(lengths)[:-1] * itemsize, np.arange(count + 1, dtype="<i8"))
    wanted = struct.pack("<QQ", count, count + 1) + b"".join(array.tobytes() for array in arrays)
    if index[MEGATRON_HEADER - 16 :] != wanted:
        yield f"{path}: its lengths and offsets are not those of the documents"


def _check_tables(store: Store, split: str, found: Counter[str]) -> Faults:
    for name, batch in batches(store, split):
        path, ids = f"{store.folder}/{name}", lists(batch["input_ids"])
        found.update(rows=len(batch), tokens=len(ids.values))
        yield from check_ids(path, ids.values, store.meta["vocab_size"])
        if store.manifest.kind == "corpus":
            found.update(documents=int(np.count_nonzero(numbers(batch["part"]) == 0)))
            limit = store.meta["max_seq_length"]
            yield from check_budget(path, ids.lengths, "tokens in a row", "--max-seq-length", limit)
            lengths = [numbers(batch["length"])]
        else:
            pieces = lists(batch["seq_lengths"])
            lengths = [np.diff(offsets_of(pieces.values)[pieces.offsets])]
            lengths += [lists(batch[column]).lengths for column in ("labels", "position_ids")]
        if not all(np.array_equal(ids.lengths, own) for own in lengths):
            yield f"{path}: a row's columns disagree about its length"


def check_tensors(store: Store, examples: int, vocab_size: int) -> Faults:
    for name, file in store.manifest.files.items():
        if file.shape:
            yield from check_count(
                f"{store.folder}/{name}", "rows", file.shape[0], store.meta.get("rows", examples)
            )
    path = f"{store.folder}/text_input_ids.npy"
    yield from check_ids(path, read_file(path), vocab_size)
