"""Where every record went, and what about that deserves a warning."""

from typing import Any, NamedTuple

import numpy as np

from tokloom.core.terminal import plural
from tokloom.dataset.examples import Dataset
from tokloom.store.arrays import Array
from tokloom.store.record import SPLITS, Kind
from tokloom.store.store import Store

# The shares from which a warning is given.
TRUNCATED, UNKNOWN, LOST, UNSUPERVISED, PADDING = 0.1, 0.01, 0.02, 0.02, 0.3
LOSSES = ("dropped", "rejected", "duplicates", "not_sampled")


class Advice(NamedTuple):
    finding: str
    key: str  # the parameter to change
    cure: str


def fates(dataset: Dataset, sampled: Store) -> list[dict[str, Any]]:
    """For each source: `read`, and the splits and LOSSES that add up to it. A split counts what has a row."""
    fits, start, accounts = dataset.pack_array("fits"), 0, []
    for source in sampled.meta["sources"]:
        records = source["records"]
        own = slice(start, start := start + records["kept"])
        placed = np.bincount(dataset.splits[own][fits[own]], minlength=len(SPLITS)).tolist()
        accounts.append(
            {"source": source["name"], "read": records["read"], **dict(zip(SPLITS, placed, strict=True))}
            | {"dropped": records["kept"] - sum(placed)}
            | {name: records[name] for name in LOSSES[1:]}
        )
    return accounts


def text_lengths(dataset: Dataset) -> Array:
    """int64 (records,): the text tokens that were kept."""
    tokens = dataset.stores.tokens
    return np.concatenate([tokens.ragged(at, "ids").lengths for at in range(len(tokens.shards))])


def _unsupervised(dataset: Dataset) -> int:
    """The examples without a label: captions with no text and no end token, or texts of a single token."""
    stores = dataset.stores
    kinds = stores.record_column("records.arrow", "kind")
    ends = dataset.layout.ends_with_eos(kinds, stores.tokens.column("cut"))
    unlearnt = np.maximum(len(stores.tokenizer.head), dataset.image_entries.lengths == 0)
    # A conversation without a label is refused by `tokenise`, so it is among the dropped.
    bare = (kinds != Kind.CONVERSATION) & (text_lengths(dataset) + ends <= unlearnt)
    return int(np.count_nonzero(bare[dataset.records]))


def warnings(dataset: Dataset, sampled: Store) -> list[Advice]:
    tokens, packed, records = dataset.stores.tokens, dataset.pack.meta, sampled.meta["records"]
    kept, cut, total = records["kept"], tokens.column("cut"), int(text_lengths(dataset).sum())
    found = []

    def warn(count: int, of: int, limit: float, what: str, key: str, cure: str) -> None:
        if count and count >= limit * of:
            found.append(Advice(f"{count:,} of {of:,} ({count / of:.0%}) {what}.", key, cure))

    if np.count_nonzero(cut) >= TRUNCATED * kept or cut.sum() >= TRUNCATED * (total + cut.sum()):
        what = f"text tokens were cut off, in {plural(int(np.count_nonzero(cut)), 'record')}"
        warn(int(cut.sum()), total + int(cut.sum()), 0, what, "text_max_len", "raise it, or set null")
    unknown = sum(shard.summary.get("unknown", 0) for shard in tokens.shards)
    cure = "choose one whose vocabulary covers this text"
    warn(unknown, total, UNKNOWN, "text tokens are the unknown token", "tokenise.tokenizer", cure)
    what, cure = "examples have nothing supervised", "give those records text, or set it to true"
    warn(_unsupervised(dataset), len(dataset), UNSUPERVISED, what, "pack.append_eos", cure)
    for kind in packed["dropped"][:5]:
        warn(kind["count"], kept, LOST, f"records were dropped: {kind['reason']}", *_drop_cure(kind))
    what, cure = "records were rejected", "check its format and fields against sample/rejected.jsonl"
    warn(records["rejected"], records["read"], LOST, what, "source", cure)
    images, cure = sampled.meta["images"], "set it, with sample.own_splits: replace, to split afresh by image"
    warn(images["in_two_splits"], images["distinct"], 0, "images lie in two splits", "sample.val_share", cure)

    # With a few rows the last one's padding dominates, and no parameter would help.
    if packed["padding"] >= PADDING and packed["rows"] >= 10:
        packs = dataset.settings.strategy in ("best", "concat")
        advice = ("pack.max_len", "raise it, or pack.max_images") if packs else ("pack.strategy", "try best")
        found.append(Advice(f"{packed['padding']:.0%} of all positions are padding.", *advice))
    return found


def _drop_cure(kind: dict[str, Any]) -> tuple[str, str]:
    reason = kind["reason"]
    if reason.startswith("an image longer"):
        return "image_max_len", "lower it, or raise pack.max_len"
    for key in ("pack.max_len", "pack.max_images"):
        if key in reason:
            return key, "raise it, or set pack.overflow: split"
    if "text_max_len" in kind["first"]:
        return "text_max_len", "raise it, so that an answer is left to supervise"
    if reason == "nothing to learn":
        return "tokenise.train_on", "set all, to supervise conversations that have no answer"
    if "template" in reason:
        return "tokenise.chat_template", "name one that takes these conversations"
    return "source", "mend the records in pack/dropped.jsonl"
