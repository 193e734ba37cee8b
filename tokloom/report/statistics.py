"""All that the report counts over the records. Workers count groups of shards, and the counts add up."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from tokloom.dataset.examples import Examples, share
from tokloom.dataset.rows import row_lengths
from tokloom.dataset.stores import shard_groups
from tokloom.objectives.objective import Counted
from tokloom.runner.runner import Runner
from tokloom.store.arrays import Array, Ragged, offsets_of, scramble
from tokloom.store.record import SPLITS, TRAIN, Kind

DRAWN = 10_000  # examples of each split
FILL_STEP = 5  # per cent
WITH_ANSWERS = (Kind.CONVERSATION, Kind.PAIR, Kind.LABELLED)


@dataclass
class Statistics:
    totals: Counter[str] = field(default_factory=Counter)  # see `_of_shards`
    figures: Counter[str] = field(default_factory=Counter)  # the objective's own, of the records with rows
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


def statistics(dataset: Examples, runner: Runner) -> Statistics:
    total, groups = Statistics(), shard_groups(dataset.stores.records)
    step = (
        len(groups) // (2 * runner.slots) + 1
    )  # adding up takes this process's time, so the workers do most
    shares = [groups[start : start + step] for start in range(0, len(groups), step)]
    for part in runner.map(_of_groups, shares, shared=share(dataset)):
        total.add(part, dataset.pack.meta.seed)
    total.fills = _fills(dataset)
    if dataset.settings.has_recipe:
        total.mixed = _mixed(dataset)
    dataset.unmap()
    return total


def _of_groups(dataset: Examples, groups: list[range]) -> Statistics:
    total = Statistics()
    for shards in groups:
        total.add(_of_shards(dataset, shards), dataset.pack.meta.seed)
        dataset.unmap()
    return total


def _of_shards(dataset: Examples, shards: range) -> Statistics:
    result = Statistics()
    stores, tokens = dataset.stores, dataset.stores.tokens
    span = slice(tokens.starts[shards.start], tokens.starts[shards.stop])
    text = np.concatenate(list(map(stores.text_lengths, shards)))
    cut = np.concatenate(list(map(stores.cuts, shards)))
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
    # Lengths are those of sequences, since the limits apply to each.
    described = Ragged.join([stores.sequences(shard)[0] for shard in shards], np.int64)
    uncut = Ragged(described.values[:, 0] + described.values[:, 3], described.offsets)
    result.text_lengths, result.lengths = _counted(uncut.select(usable).values), _counted(lengths[usable])
    if stores.has_several or not stores.objective.packs:
        result.lengths = _counted(
            dataset.sequence_sizes.take(span.start + np.flatnonzero(usable)).values[:, 0]
        )
    fields = (stores.kept(span.start + int(row)) for row in np.flatnonzero(fits))
    examples = dataset.counts(span.start + np.flatnonzero(fits))
    counted = Counted(Kind(kinds[0]), uncut.select(fits), examples, fields, tokens.meta.classes)
    result.figures.update(stores.objective.figures(counted))
    if stores.objective.packs:
        result.totals.update(split=int(np.count_nonzero(examples > 1)), examples=int(examples.sum()))
        last = described.values[described.offsets[1:] - 1, 0]
        result.totals.update(added=int((text - last)[fits].sum()))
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


def _fills(dataset: Examples) -> Counter[int]:
    plans = (dataset.pack.ragged(split, "pieces") for split in range(len(SPLITS)))
    lengths = np.concatenate([row_lengths(pieces) for pieces in plans])
    return _counted(lengths * 100 // dataset.settings.max_len // FILL_STEP)


def _mixed(dataset: Examples) -> Counter[int]:
    records, starts, stops = dataset.pack.ragged(TRAIN, "pieces").values.T
    tokens = np.bincount(dataset.stores.source_numbers(records), stops - starts)
    return Counter(dict(enumerate(tokens.astype(np.int64).tolist())))


def _counted(values: Array) -> Counter[int]:
    distinct, counts = np.unique(values, return_counts=True)
    return Counter(dict(zip(distinct.tolist(), counts.tolist(), strict=True)))


def supervised_counts(dataset: Examples, shard: int) -> Array:
    """int64, for each record of a shard: the labels that are not -100, in all of its sequences."""
    tokens, head = dataset.stores.tokens, len(dataset.stores.tokenizer.head)
    first, stop = tokens.starts[shard : shard + 2]
    kinds, offsets = dataset.stores.kinds(shard), tokens.read(shard, "ids_offsets.npy")
    has_images = np.diff(dataset.media_entries.offsets[first : stop + 1]) > 0

    # Of a document or a caption: all but the BOS or, if no image comes before it, the first token.
    lengths = np.diff(offsets) + dataset.layout.ends_with_eos(
        dataset.stores.closed(shard), dataset.stores.cuts(shard)
    )
    counts: Array = np.maximum(lengths - np.maximum(head, ~has_images), 0)
    if (is_masked := np.maximum(kinds, dataset.stores.forms(shard)) >= Kind.CONVERSATION).any():
        counts = np.where(is_masked, _masked_counts(dataset, shard), counts)
    if dataset.vocabulary.codes and dataset.stores.train_on(shard) == "all":
        counts = np.where(has_images, dataset.pack_array("lengths")[first:stop] - 1, counts)
    return counts


def _masked_counts(dataset: Examples, shard: int) -> Array:
    """By the loss mask. Nothing predicts a first token, unless it is no BOS and an image comes before it."""
    tokens = dataset.stores.tokens
    offsets, (_, slots) = tokens.read(shard, "ids_offsets.npy"), dataset.stores.sequences(shard)
    mask = np.append(tokens.read(shard, "mask.npy"), False)
    follows_image = (slots.lengths > 0) & (np.append(slots.values, 1)[slots.offsets[:-1]] == 0)
    is_predicted = follows_image & (len(dataset.stores.tokenizer.head) != 1)
    mask[offsets[:-1][~is_predicted & (np.diff(offsets) > 0)]] = False
    counts: Array = np.diff(offsets_of(mask)[offsets])
    return counts
