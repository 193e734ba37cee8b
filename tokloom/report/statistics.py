"""All that the report counts over the records. Workers count groups of shards, and the counts add up."""

from collections import Counter
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from tokloom.dataset.examples import Dataset
from tokloom.dataset.rows import row_lengths
from tokloom.dataset.stores import shard_groups
from tokloom.dataset.supervised import supervised_counts
from tokloom.runner.workers import Shared, Workers
from tokloom.store.arrays import Array, scramble
from tokloom.store.record import SPLITS, TRAIN, Kind

DRAWN = 10_000  # examples of each split
FILL_STEP = 5  # per cent
WITH_ANSWERS = (Kind.CONVERSATION, Kind.PAIR, Kind.LABELLED)


@dataclass
class Statistics:
    totals: Counter[str] = field(default_factory=Counter)  # see `_of_shards`
    bundles: Counter[str] = field(default_factory=Counter)  # of those that have rows; see `_of_bundles`
    text_lengths: Counter[int] = field(default_factory=Counter)  # before any cut: records by length
    lengths: Counter[int] = field(default_factory=Counter)  # with images and markers
    fills: Counter[int] = field(default_factory=Counter)  # rows by how full they are, in steps
    # The records that have a row, their tokens and their supervised tokens, by source and split.
    placed: Counter[tuple[int, int]] = field(default_factory=Counter)
    tokens: Counter[tuple[int, int]] = field(default_factory=Counter)
    supervised: Counter[tuple[int, int]] = field(default_factory=Counter)
    mixed: Counter[int] = field(default_factory=Counter)  # with a recipe: tokens in training rows, by source
    drawn: dict[int, Array] = field(default_factory=dict)  # a seeded sample of each split's records
    longest: tuple[int, int] = (-1, 0)  # its tokens, and minus its record, so that the first one wins
    most_cut: tuple[int, int] = (0, 0)

    def add(self, other: "Statistics", seed: int) -> None:
        for name, counts in vars(other).items():
            if isinstance(counts, Counter):
                getattr(self, name).update(counts)
        for split, records in other.drawn.items():
            earlier = self.drawn.get(split, records[:0])
            self.drawn[split] = draw(np.concatenate([earlier, records]), seed, DRAWN)
        self.longest, self.most_cut = max(self.longest, other.longest), max(self.most_cut, other.most_cut)


def draw(records: Array, seed: int, count: int) -> Array:
    return records[np.argsort(scramble(records, seed))[:count]]


def percentiles(counts: Counter[int], shares: list[float]) -> list[int]:
    """For each share, the least value that so many of the counted ones do not exceed."""
    values = sorted(counts)
    reached = np.cumsum([counts[value] for value in values])
    return [values[int(np.searchsorted(reached, share * reached[-1] - 1e-9))] for share in shares]


def statistics(dataset: Dataset, workers: Workers) -> Statistics:
    shared, total = workers.share(dataset, Dataset.open), Statistics()
    for part in workers.map(partial(_of_shards, shared), shard_groups(dataset.stores.records)):
        total.add(part, dataset.pack.meta.seed)
    total.fills = workers.call(_fills, shared)
    if dataset.settings.has_recipe:
        total.mixed = workers.call(_mixed, shared)
    return total


def _of_shards(shared: Shared[Dataset], shards: range) -> Statistics:
    dataset, result = shared.get(), Statistics()
    stores, tokens = dataset.stores, dataset.stores.tokens
    span = slice(tokens.starts[shards.start], tokens.starts[shards.stop])
    text = np.concatenate([tokens.ragged(shard, "ids").lengths for shard in shards])
    cut = np.concatenate([tokens.read(shard, "cut.npy") for shard in shards])
    kinds = np.concatenate([stores.kinds(shard) for shard in shards])
    usable, fits = dataset.pack_array("usable")[span], dataset.pack_array("fits")[span]
    lengths, splits = dataset.pack_array("lengths")[span], dataset.splits[span]
    supervised = np.concatenate([supervised_counts(dataset, shard) for shard in shards])
    totals = {
        "tokens": text,
        "truncated": cut > 0,
        "cut": cut,
        "truncated_answers": fits & (cut > 0) & np.isin(kinds, WITH_ANSWERS),
        # A caption with no text and no EOS, or a text of one token. Such a conversation is dropped.
        "unsupervised": fits & (kinds < Kind.CONVERSATION) & (supervised == 0),
    }
    result.totals.update({name: int(values.sum()) for name, values in totals.items()})
    result.text_lengths, result.lengths = _counted((text + cut)[usable]), _counted(lengths[usable])
    if stores.has_bundles:
        _of_bundles(dataset, shards, result)
    if len(rows := np.flatnonzero(fits)):
        records = span.start + rows
        groups = stores.source_numbers(records) * len(SPLITS) + splits[rows]
        for group in np.unique(groups).tolist():
            members, key = rows[groups == group], divmod(group, len(SPLITS))
            result.placed[key] = len(members)
            result.tokens[key] = int(lengths[members].sum())
            result.supervised[key] = int(supervised[members].sum())
        for split in np.unique(splits[rows]).tolist():
            result.drawn[split] = draw(records[splits[rows] == split], dataset.pack.meta.seed, DRAWN)
        result.longest = int(lengths[rows].max()), -int(records[lengths[rows].argmax()])
        result.most_cut = int(cut[rows].max()), -int(records[cut[rows].argmax()])
    return result


def _of_bundles(dataset: Dataset, shards: range, result: Statistics) -> None:
    """Lengths are those of sequences, since the limits apply to each."""
    tokens, kind = dataset.stores.tokens, Kind(dataset.stores.kinds(shards.start)[0])
    first, stop = tokens.starts[shards.start], tokens.starts[shards.stop]
    offsets = dataset.sequence_sizes.offsets[first : stop + 1]
    described = np.concatenate([tokens.read(shard, "sequences.npy") for shard in shards])
    texts, counts = described[:, 0] + described[:, 3], np.diff(offsets)
    usable, fits = (dataset.pack_array(name)[first:stop] for name in ("usable", "fits"))
    result.text_lengths = _counted(texts[np.repeat(usable, counts)])
    lengths = dataset.sequence_sizes.values[offsets[0] : offsets[-1], 0]
    result.lengths = _counted(lengths[np.repeat(usable, counts)])
    if kind == Kind.PAIR:
        chosen, rejected = texts.reshape(-1, 2)[fits].T
        figures = {"pairs": len(chosen), "chosen_longer": (chosen > rejected).sum()}
        figures["rejected_longer"] = (chosen < rejected).sum()
    elif kind == Kind.LABELLED:
        good = sum(dataset.stores.kept(record)["label"] for record in (first + np.flatnonzero(fits)).tolist())
        figures = {"desirable": good, "undesirable": fits.sum() - good}
    elif kind == Kind.CONTRASTIVE:
        figures = {"anchors": fits.sum(), "negatives": (counts[fits] - 2).sum()}
    else:
        figures = {"prompts": fits.sum()}
    result.bundles.update({name: int(figure) for name, figure in figures.items()})


def _fills(shared: Shared[Dataset]) -> Counter[int]:
    dataset = shared.get()
    plans = (dataset.pack.ragged(split, "pieces") for split in range(len(SPLITS)))
    lengths = np.concatenate([row_lengths(pieces) for pieces in plans])
    return _counted(lengths * 100 // dataset.settings.max_len // FILL_STEP)


def _mixed(shared: Shared[Dataset]) -> Counter[int]:
    dataset = shared.get()
    records, starts, stops = dataset.pack.ragged(TRAIN, "pieces").values.T
    tokens = np.bincount(dataset.stores.source_numbers(records), stops - starts)
    return Counter(dict(enumerate(tokens.astype(np.int64).tolist())))


def _counted(values: Array) -> Counter[int]:
    distinct, counts = np.unique(values, return_counts=True)
    return Counter(dict(zip(distinct.tolist(), counts.tolist(), strict=True)))
