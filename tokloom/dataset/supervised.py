"""How many tokens of each example are supervised, counted from the stores without building any example."""

import numpy as np

from tokloom.dataset.examples import Dataset
from tokloom.store.arrays import Array, offsets_of
from tokloom.store.record import Kind


def supervised_counts(dataset: Dataset, shard: int) -> Array:
    """int64, for each record of a shard: the labels that are not -100, in all of its sequences."""
    tokens, head = dataset.stores.tokens, len(dataset.stores.tokenizer.head)
    first, stop = tokens.starts[shard : shard + 2]
    kinds, offsets = dataset.stores.kinds(shard), tokens.read(shard, "ids_offsets.npy")
    has_images = np.diff(dataset.image_entries.offsets[first : stop + 1]) > 0

    # Of a document or a caption: all but the BOS or, if no image comes before it, the first token.
    lengths = np.diff(offsets) + dataset.layout.ends_with_eos(kinds, tokens.read(shard, "cut.npy"))
    counts: Array = np.maximum(lengths - np.maximum(head, ~has_images), 0)
    if (is_masked := kinds >= Kind.CONVERSATION).any():
        counts = np.where(is_masked, _masked_counts(dataset, shard), counts)
    if dataset.vocabulary.codes and tokens.meta.train_on == "all":
        counts = np.where(has_images, dataset.pack_array("lengths")[first:stop] - 1, counts)
    return counts


def _masked_counts(dataset: Dataset, shard: int) -> Array:
    """By the loss mask. Nothing predicts a first token, unless it is no BOS and an image comes before it."""
    tokens = dataset.stores.tokens
    offsets, (_, slots) = tokens.read(shard, "ids_offsets.npy"), dataset.stores.sequences(shard)
    mask = np.append(tokens.read(shard, "mask.npy"), False)
    follows_image = (slots.lengths > 0) & (np.append(slots.values, 1)[slots.offsets[:-1]] == 0)
    is_predicted = follows_image & (len(dataset.stores.tokenizer.head) != 1)
    mask[offsets[:-1][~is_predicted & (np.diff(offsets) > 0)]] = False
    counts: Array = np.diff(offsets_of(mask)[offsets])
    return counts
