"""`tokloom show` for the OUT of `tokloom tokenise`, and for a position in any exported .bin file."""

from typing import Any

import numpy as np

from tokloom.core.errors import UserError
from tokloom.core.terminal import plural
from tokloom.inspection import exported
from tokloom.inspection.show import View, checked, counted, reason_lines, token_table, traced
from tokloom.report.tokens import vocabulary_entry
from tokloom.store.arrays import Array
from tokloom.store.ledger import origin_at
from tokloom.store.record import Origin
from tokloom.store.store import Store
from tokloom.text.tokenizer import DEFINITION, from_definition, read_definition


def corpus_reference(store: Store) -> Any:
    """The `tokenizers.Tokenizer` that was saved with a corpus, if any."""
    saved = f"tokenizer/{DEFINITION}" in store.manifest.files
    return from_definition(read_definition(f"{store.folder}/tokenizer")) if saved else None


def summary(store: Store) -> View:
    meta, splits = store.meta, exported.splits_of(store)
    facts = {key: meta[key] for key in ("format", "records", "rejected", "vocab_size", "appended_eos")}
    lines = [f"records: {counted(meta['records'])}", *reason_lines("rejected", meta["rejected"])]
    lines.append(f"text: {meta['format']}, by {meta['name']} with {plural(meta['vocab_size'], 'id')}")
    lines += [
        f"  {split}: {plural(own['documents'], 'document')}, {plural(own['tokens'], 'token')}"
        for split, own in splits.items()
    ]
    return View({"kind": "corpus", **facts, "tokenizer": meta["name"], "splits": splits}, lines)


def _splits(store: Store, split: str | None) -> dict[str, dict[str, int]]:
    return {name: own for name, own in exported.splits_of(store).items() if split in (None, name)}


def document(store: Store, split: str | None, index: int, position: int | None, limit: int) -> View:
    splits = _splits(store, split)
    left = checked("--example", index, sum(own["documents"] for own in splits.values()), "document")
    names = iter(splits)
    while left >= (count := splits[name := next(names)]["documents"]):
        left -= count
    ((origin, ids),) = exported.documents(store, name, np.array([left]))
    return _view(store, {"example": index, "split": name}, origin, ids, 0, position, limit)


def row(store: Store, split: str | None, index: int, position: int | None, limit: int) -> View:
    if exported.is_stream(store):
        raise UserError(f"--row: {store.meta['format']} files have no rows; use --example, or --token alone")
    left = index
    for name in _splits(store, split):
        for _, batch in exported.batches(store, name):
            if left < len(batch):
                ids, origin = exported.lists(batch["input_ids"]).entry(left), origin_at(batch, left)
                offset = batch["part"][left].as_py() * store.meta["max_seq_length"]
                return _view(store, {"row": index, "split": name}, origin, ids, offset, position, limit)
            left -= len(batch)
    raise UserError(f"--row {index}: out of range, with {plural(index - left, 'row')}; count from 0")


def _view(
    store: Store,
    where: dict[str, Any],
    origin: Origin,
    ids: Array,
    offset: int,
    position: int | None,
    limit: int,
) -> View:
    (noun, index), reference = next(iter(where.items())), corpus_reference(store)
    if position is not None:
        token = int(ids[checked("--token", position, len(ids), "token")])
        name = vocabulary_entry(reference, token)
        facts, lines = traced(f"{noun} {index}", position, token, name, origin, offset + position)
        return View(where | facts, lines)
    facts = where | {"origin": origin._asdict(), "offset": offset, "input_ids": ids.tolist()}
    heading = f"{noun} {index}: {where['split']}, {plural(len(ids), 'token')}"
    place = f"{origin}{f', from its token {offset}' if offset else ''}"
    return View(facts, [heading, place, *token_table(reference, ids, ids, limit)])


def bin_token(store: Store, file: str, position: int) -> tuple[int, Origin, int]:
    """The id at a position of a .bin file, its document's origin, and its position in that document."""
    for split in exported.splits_of(store) if "dtype" in store.meta else ():
        if (held := exported.bin_files(store, split).get(file)) is not None:
            position = held[checked("--token", position, len(held), "token")]
            origin, positions = exported.document_at(store, split, position)
            token = int(exported.read_tokens(store, split, position, position + 1)[0])
            return token, origin, position - positions.start
    raise UserError(f"--bin: {store.folder} has no file {file}; name one of its .bin files")
