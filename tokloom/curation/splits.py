"""Train, val or test for each record: by the source's word, or else by a hash.

Records are related through *links*: pairs of a record and a key, which is a document's text, a prompt, an
anchor or a positive, an image, or `fields.group`. Each record draws a split by one key, and a group of
related records is held out if any of them draws that. So new records never move one back into train, as they
would if a group drew by its least key.

Texts relate all records, whether or not they are sampled. Images are opened, and so relate, only if they are.
The main process keeps three bytes for each record, and the links whose key repeats. Finding those takes 18.
"""

from typing import NamedTuple

import numpy as np

from tokloom.core.errors import plural
from tokloom.core.settings import SampleSettings
from tokloom.core.terminal import log
from tokloom.curation.batch import Measure
from tokloom.curation.catalogue import Catalogue
from tokloom.curation.images import Images
from tokloom.curation.meta import Status
from tokloom.curation.prompts import LINKED_IMAGES, PROMPTS, PromptRole, hash_prompts
from tokloom.curation.similar import Groups
from tokloom.runner.cache import Result
from tokloom.store.arrays import (
    STEP,
    Array,
    Ragged,
    is_in_sorted,
    offsets_of,
    ranges,
    repeated_keys,
    scramble,
    with_repeated_key,
)
from tokloom.store.record import TEST, TRAIN, VAL
from tokloom.store.tables import numbers

LEAK = "repeats a held-out record"  # the reason in duplicates.jsonl


class Links(NamedTuple):
    records: Array = np.empty(0, np.int64)
    keys: Array = np.empty(0, np.uint64)

    @classmethod
    def join(cls, *parts: "Links") -> "Links":
        return cls(*map(np.concatenate, zip(cls(), *parts, strict=True)))

    def select(self, wanted: Array) -> "Links":
        return Links(self.records[wanted], self.keys[wanted])


def shared_links(keys: Array) -> Links:
    """From each record's key, or 0: those that another has too, which are the only ones that relate."""
    records = with_repeated_key(keys, keys > 0)
    return Links(records, keys[records])


def own_splits(given: Array) -> Array:
    """uint8 (N,): the split that the source gives each record, or train where it gives -1."""
    return np.where(given < 0, TRAIN, given).astype(np.uint8)


def has_shares(settings: SampleSettings) -> bool:
    return bool(settings.val_share or settings.test_share)


def keeps_own_splits(settings: SampleSettings) -> bool:
    return settings.own_splits == "keep" or not has_shares(settings)


def draw(keys: Array, settings: SampleSettings) -> Array:
    """uint8 (N,); train for the key 0. The shares take opposite ends, so neither moves the other."""
    position = (scramble(~keys, settings.split_seed) >> np.uint64(11)) / 2.0**53
    choices = [keys == 0, position < settings.val_share, position >= 1 - settings.test_share]
    return np.select(choices, [TRAIN, VAL, TEST], TRAIN).astype(np.uint8)


def draw_together(drawn: Array, links: Links, counts: Array, seen: Array, settings: SampleSettings) -> None:
    """Give each group one split in `drawn`. `counts` is true for the records that the shares are taken of.

    A group of more records than its share stays in train, and so does one with a record that training has
    `seen`. So do all records, if every one was drawn.
    """
    records, members = np.unique(links.records, return_inverse=True)
    _, firsts, key_numbers = np.unique(links.keys, return_index=True, return_inverse=True)
    joined = Groups(len(records))
    joined.join(np.array([members, members[firsts][key_numbers]]))
    groups = joined.of_all()
    splits = np.zeros(len(records), np.uint8)
    np.maximum.at(splits, groups, drawn[records])
    sizes = np.bincount(groups, counts[records], len(records))
    room = np.array([0, settings.val_share, settings.test_share]) * np.count_nonzero(counts)
    splits[sizes > np.maximum(room[splits], 1)] = TRAIN
    splits[groups[is_in_sorted(records, seen)]] = TRAIN
    drawn[records] = splits[groups]
    if not np.any(drawn == TRAIN, where=counts):
        drawn[:] = TRAIN


def find_leaks(links: Links, given: Array) -> tuple[Array, Array]:
    """The training records that share a key with a held-out one, rising, and such a record for each."""
    is_held = given[links.records] != TRAIN
    held = links.select(is_held)
    keys, firsts = np.unique(held.keys, return_index=True)
    leaking = links.select(~is_held & is_in_sorted(links.keys, keys))
    records, at = np.unique(leaking.records, return_index=True)
    return records, held.records[firsts[keys.searchsorted(leaking.keys[at])]]


# An opening from which more conversations branch is a template or a formula, and makes no group of them.
MOST_BRANCHES = 16


class Splitter:
    def __init__(
        self, catalogue: Catalogue, images: Images, settings: SampleSettings, hold_out: bool
    ) -> None:
        """Without `hold_out` every record is in train."""
        self._catalogue, self._images, self._settings = catalogue, images, settings
        self._is_drawn = hold_out and has_shares(settings)
        self._own, self._drawn = np.zeros((2, len(catalogue.status)), np.uint8)
        for entry in catalogue.entries:
            if hold_out and entry.summary["held_out"]:
                self._own[entry.span] = own_splits(numbers(entry.rows()["split"]))
        self.given = self._own if keeps_own_splits(settings) else np.zeros_like(self._own)
        self._prompts: list[Result] = []
        self._links = Links()
        if not (self._is_drawn or self.given.any()):
            return
        if any(entry.summary["prompts"] for entry in catalogue.entries):
            if lacking := [entry for entry in catalogue.entries if PROMPTS not in entry.results]:
                catalogue.measure(
                    {PROMPTS: Measure(catalogue.runner.cached(hash_prompts, "sample"))}, entries=lacking
                )
            self._prompts = catalogue.results(PROMPTS)
        prompt_links, formulas = self._prompt_links()
        keys, groups = catalogue.columns("document", "group")
        self._links = Links.join(shared_links(keys), shared_links(groups), prompt_links)
        if not self._is_drawn:
            return
        for number, entry in enumerate(catalogue.entries) if self._prompts else ():
            self._key_by_prompts(number, keys[entry.span], formulas)
        for part in (slice(start, start + STEP) for start in range(0, len(keys), STEP)):
            self._drawn[part] = draw(np.where(groups[part] > 0, groups[part], keys[part]), settings)

    def _prompt_links(self) -> tuple[Links, Array]:
        """Also the openings that make no group, rising."""
        hashes = (result.read(PROMPTS)[:, 1].copy() for result in self._prompts)
        repeated = repeated_keys(np.concatenate([np.empty(0, np.uint64), *hashes]))
        parts = [np.empty((0, 4), np.uint64)]
        for entry, result in zip(self._catalogue.entries, self._prompts, strict=False):
            rows = result.read(PROMPTS)
            parts.append(
                rows[is_in_sorted(rows[:, 1], repeated)] + np.array([entry.span.start, 0, 0, 0], np.uint64)
            )
        records, keys, roles, owns = np.concatenate(parts).T
        is_own = roles == PromptRole.OWN
        # A record whose own prompt is another's opening is only a beginning of that branch.
        is_branch = ~is_own & ~is_in_sorted(owns, np.unique(keys[~is_own]))
        openings, branches = np.unique(
            np.unique([keys[is_branch], owns[is_branch]], axis=1)[0], return_counts=True
        )
        formulas = openings[branches > MOST_BRANCHES]
        is_begun = (roles == PromptRole.OPENING) | is_in_sorted(keys, np.unique(keys[is_own]))
        wanted = is_own | (is_begun & ~is_in_sorted(keys, formulas))
        return Links(records[wanted].astype(np.int64), keys[wanted]), formulas

    def _key_by_prompts(self, number: int, keys: Array, formulas: Array) -> None:
        """Set the key that draws the split of each prompt in an entry, or 0 where an image is to."""
        at, hashes, roles, _ = self._prompts[number].read(PROMPTS).T
        may_draw = (roles == PromptRole.OWN) | (
            (roles == PromptRole.OPENING) & ~is_in_sorted(hashes, formulas)
        )
        drawing, firsts = np.unique(at[may_draw], return_index=True)
        keys[drawing] = hashes[may_draw][firsts]
        if self._catalogue.entries[number].summary["images"]:
            keys[self._linked_counts(number) > 0] = 0

    def _linked_counts(self, number: int) -> Array:
        """For each record of an entry, how many of its first images relate it to others."""
        counts = np.diff(numbers(self._catalogue.entries[number].rows()["images"].chunk(0).offsets))
        linked = self._prompts[number].read(LINKED_IMAGES) if self._prompts else -1
        return np.where(linked < 0, counts, linked)

    def _linked_images(self, records: Array) -> Ragged:
        """For each of these rising records, those of its rows in the images' checks that relate it."""
        rows, parts = self._images.rows(records), [np.empty(0, np.int64)]
        for number, entry in enumerate(self._catalogue.entries):
            if len(inside := entry.inside(records)):
                parts.append(self._linked_counts(number)[inside])
        counts = np.concatenate(parts)
        return Ragged(rows.values[ranges(rows.offsets[:-1], counts)], offsets_of(counts))

    def _pictured(self) -> Array:
        """The kept records and the sound excluded ones, so that excluding some changes no other's split."""
        excluded = self._images.records(Status.EXCLUDED)
        if len(excluded):
            excluded = excluded[self._images.verdicts(excluded) == Status.KEPT]
        return np.union1d(self._images.records(Status.KEPT), excluded)

    def _image_links(self, records: Array) -> Links:
        rows = self._linked_images(records)
        same = self._images.relations(by_look=self._settings.dedup == "near")
        return Links(np.repeat(records, rows.lengths), same[rows.values].astype(np.uint64))

    def alone(self, records: Array) -> Array:
        """uint8: the split of each of these rising records, if it is related to no other."""
        drawn = self._drawn[records]
        if self._is_drawn and self._images.entries:
            rows = self._linked_images(records)
            by_image = (rows.lengths > 0) & (self._catalogue.values("group", records) == 0)
            # The last is a contrastive record's positive, which several anchors are likelier to share.
            keys = numbers(self._images.checks["key"])[rows.values[rows.offsets[1:][by_image] - 1]]
            drawn[by_image] = draw(keys, self._settings)
        return np.where(self.given[records] == TRAIN, drawn, self.given[records])

    def text_leaks(self) -> tuple[Array, Array]:
        """The kept training records that repeat a held-out one, rising, and that record for each."""
        return self._kept(*find_leaks(self._links, self.given))

    def image_leaks(self) -> tuple[Array, Array]:
        """The same by their images, among the records that are still kept."""
        has_any = self.given.any() and self._images.entries
        links = self._image_links(self._images.records(Status.KEPT)) if has_any else Links()
        return find_leaks(links, self.given)

    def _kept(self, records: Array, others: Array) -> tuple[Array, Array]:
        is_kept = self._catalogue.status[records] == Status.KEPT
        return records[is_kept], others[is_kept]

    def final(self, seen: Array) -> Array:
        """uint8: every record's split.

        `seen` has those that were left out for having been trained on, rising.
        """
        if not self._is_drawn:
            return self.given
        drawn, links, status = self._drawn, self._links, self._catalogue.status
        if self._images.entries:
            pictured = self._pictured()
            drawn[pictured] = self.alone(pictured)
            links = Links.join(links, self._image_links(pictured))
        is_free = self.given == TRAIN
        counts = is_free & (status != Status.REJECTED) & (status != Status.DUPLICATE)
        draw_together(drawn, links.select(is_free[links.records]), counts, seen, self._settings)
        np.copyto(drawn, self.given, where=~is_free)
        if moved := int(np.count_nonzero((self._own != TRAIN) & (drawn == TRAIN) & (status == Status.KEPT))):
            log.warning(
                f"sample.own_splits: replace moved {plural(moved, 'record')} from the source's own val or "
                "test into train; set it to keep to hold them out"
            )
        return drawn
