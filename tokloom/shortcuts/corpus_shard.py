"""One piece of a text corpus to its ids. All that this module imports is part of the cache key."""

import numpy as np

from tokloom.curation.hashes import document_keys
from tokloom.runner.tasks import Output
from tokloom.sources.origins import ending_of
from tokloom.sources.piece import Piece, read_texts
from tokloom.sources.unused import FieldLog
from tokloom.store.record import TRAIN
from tokloom.store.tables import numbers
from tokloom.text.documents import tokenise_texts
from tokloom.text.tokenizer import Loadable


def tokenise_piece(piece: Piece, loadable: Loadable, eos: int | None, fast: bool, batch_size: int) -> Output:
    """The splits are left to the caller, so that other shares or another seed reuse the ids."""
    texts, rows = read_texts(piece, log := FieldLog())
    ids, _, notes = tokenise_texts(loadable, texts, fast=fast, batch_size=batch_size)
    if eos is not None:
        ids = ids.append(eos, np.ones(len(texts), bool))
    reasons = rows["error"].to_pylist() if rows["error"].null_count < len(rows) else ()
    errors = [(row, reason) for row, reason in enumerate(reasons) if reason is not None]
    tokens = len(ids.values) - sum(len(ids.entry(row)) for row, _ in errors)
    files = {"rows.arrow": rows.select(["file", "line", "split"]), "keys.npy": document_keys(texts)}
    summary = {"errors": errors, "tokens": tokens, "ending": ending_of(rows), "fields": log.summary()}
    summary["held_out"] = bool((numbers(rows["split"]) > TRAIN).any())
    return Output(len(texts), ids.files("ids") | files, summary, tuple(notes))
