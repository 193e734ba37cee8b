"""Tokenises documents and captions, as `tokenizer(text, truncation=True, max_length=...)` does."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tokloom.store.arrays import Array, Ragged, id_dtype, offsets_of, ranges
from tokloom.text.engines import BATCH_SIZE, encode
from tokloom.text.tokenizer import Loadable


class Tokenised(NamedTuple):
    ids: Ragged  # uint16 where the vocabulary fits, else uint32
    cut: Array  # int64 (N,): the tokens that each text lost
    notes: list[str]


def tokenise_texts(
    loadable: Loadable,
    texts: Sequence[str],
    max_len: int | None = None,
    *,
    fast: bool = True,
    batch_size: int = BATCH_SIZE,
) -> Tokenised:
    """Each text's start, between the BOS and EOS that the tokenizer itself adds, in at most `max_len` ids."""
    tokenizer = loadable.tokenizer
    ids, notes = encode(loadable, texts, fast, batch_size)
    ids = Ragged(ids.values.astype(id_dtype(tokenizer.vocab_size), copy=False), ids.offsets)
    cut = np.zeros(len(texts), np.int64)
    if max_len is not None:
        kept = np.minimum(ids.lengths, max_len - len(tokenizer.head) - len(tokenizer.tail))
        cut = ids.lengths - kept
        ids = Ragged(ids.values[ranges(ids.offsets[:-1], kept)], offsets_of(kept))
    for token in reversed(tokenizer.head):
        ids = Ragged(np.insert(ids.values, ids.offsets[:-1], token), offsets_of(ids.lengths + 1))
    for token in tokenizer.tail:
        ids = ids.append(token, np.ones(len(texts), bool))
    return Tokenised(ids, cut, notes)
