"""Tokenises one shard of records that holds no conversation.

It is apart from shard.py so that a change to the code for conversations tokenises no corpus again.
"""

from typing import NamedTuple

import numpy as np

from tokloom.runner.tasks import Output
from tokloom.store.arrays import Ragged
from tokloom.store.store import read_file
from tokloom.text.documents import Tokenised, tokenise_texts
from tokloom.text.tokenizer import Loadable, Tokenizer


class Options(NamedTuple):
    max_len: int | None
    prefix: str
    train_on: str
    fast: bool
    passage_prefix: str = ""  # before a positive or a negative


def tokenise_document_shard(records: str, loadable: Loadable, options: Options) -> Output:
    """Ragged `ids`, and `cut`: int64 (N,), the tokens that each text lost."""
    texts = read_file(records)["text"].to_pylist()
    ids, cut, notes = tokenise_prefixed(texts, loadable, options)
    summary = count_unknown(loadable.tokenizer, ids)
    return Output(len(texts), {**ids.files("ids"), "cut.npy": cut}, summary, tuple(notes))


def tokenise_prefixed(texts: list[str], loadable: Loadable, options: Options) -> Tokenised:
    # An image without a caption has no text for a prefix to introduce.
    prefixed = [text and options.prefix + text for text in texts]
    return tokenise_texts(loadable, prefixed, options.max_len, fast=options.fast)


def count_unknown(tokenizer: Tokenizer, ids: Ragged) -> dict[str, int]:
    """GPT-2 and its kin call their EOS "unknown" too, though they never meet an unknown text."""
    unknown = tokenizer.special_ids.get("unk_token", -1)
    if list(tokenizer.special_ids.values()).count(unknown) != 1:
        return {}
    return {"unknown": int(np.count_nonzero(ids.values == unknown))}
