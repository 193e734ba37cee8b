"""Train, val or test for each record: by the source's word, or by a hash so that new data moves no record."""

import numpy as np
import pyarrow as pa

from tokloom.core.settings import SampleSettings, Settings
from tokloom.core.wording import plural
from tokloom.store.arrays import Array, offsets_of, scramble
from tokloom.store.record import TEST, TRAIN, VAL
from tokloom.store.tables import numbers


def assign_splits(given: Array, keys: Array, settings: Settings) -> Array:
    """uint8 (N,), from `own_splits` and a uint64 key for each record. Equal keys draw the same split."""
    shares = settings.sample.val_share, settings.sample.test_share
    if not any(shares):
        return given
    return merged_splits(given, splits_by_share(keys, settings.seed, *shares), settings.sample)


def splits_by_share(keys: Array, seed: int, val_share: float, test_share: float) -> Array:
    """uint8 (N,). The shares take opposite ends of the range, so changing one leaves the other alone."""
    position = (scramble(~keys, seed) >> np.uint64(11)) / 2.0**53
    return np.select([position < val_share, position >= 1 - test_share], [VAL, TEST], TRAIN).astype(np.uint8)


def own_splits(given: Array) -> Array:
    """uint8 (N,): the split that the source gives each record, or train where it gives -1."""
    return np.where(given < 0, TRAIN, given).astype(np.uint8)


def keeps_own_splits(settings: SampleSettings) -> bool:
    return settings.own_splits == "keep" or not (settings.val_share or settings.test_share)


def follow_images(given: Array, keys: Array, records: Array, lengths: Array, checks: pa.Table) -> None:
    """Give these records, which have `lengths` of the checked images, their first one's key and split."""
    pictured, firsts = records[lengths > 0], offsets_of(lengths)[:-1][lengths > 0]
    keys[pictured] = numbers(checks["key"])[firsts]
    given[pictured] = np.maximum(given[pictured], numbers(checks["held"])[firsts])


def merged_splits(given: Array, drawn: Array, settings: SampleSettings) -> Array:
    return np.where(given == TRAIN, drawn, given) if settings.own_splits == "keep" else drawn


def leaks(given: Array, splits: Array) -> int:
    """How many records that the source holds out are in train."""
    return int(np.count_nonzero((given != TRAIN) & (splits == TRAIN)))


def leak_warning(count: int, setting: str, fix: str) -> str:
    return f"{setting} moved {plural(count, 'record')} from the source's own val or test into train; {fix}"
