"""The splits of a survey's records, with related records kept together and held-out ones kept out of train.

Records are related by a document's text, a prompt, an anchor or a positive, an image, or `fields.group`.
Texts relate all records, whether or not they are sampled. Images are opened, and so relate, only if they are.
The main process holds three bytes for each record, and the links whose key repeats.
"""

from collections.abc import Iterator

import numpy as np

from tokloom.core.settings import SampleSettings
from tokloom.core.terminal import log
from tokloom.curation import splits
from tokloom.curation.images import Images
from tokloom.curation.measures import Measure, measured
from tokloom.curation.prompts import LINKED_IMAGES, PROMPTS, Role, hash_prompts
from tokloom.curation.splits import Links, is_among
from tokloom.curation.survey import ROWS, Fate, Survey
from tokloom.runner.runner import Result
from tokloom.store.arrays import Array, Ragged, offsets_of, ranges
from tokloom.store.record import TRAIN
from tokloom.store.tables import numbers

# An opening from which more conversations branch is a template or a formula, and makes no group of them.
MOST_BRANCHES = 16


class Splitter:
    def __init__(self, survey: Survey, images: Images, settings: SampleSettings, hold_out: bool) -> None:
        """Without `hold_out` every record is in train."""
        self._survey, self._images, self._settings = survey, images, settings
        self._is_drawn = hold_out and splits.has_shares(settings)
        self._own, self._drawn = np.zeros((2, len(survey.fates)), np.uint8)
        for piece in survey.pieces:
            if hold_out and piece.result.shard.summary["held_out"]:
                self._own[piece.span] = splits.own_splits(numbers(piece.result.read(ROWS)["split"]))
        self.given = self._own if splits.keeps_own_splits(settings) else np.zeros_like(self._own)
        self._prompts: list[Result] = []
        self._links = Links()
        if not (self._is_drawn or self.given.any()):
            return
        if any(piece.result.shard.summary["prompts"] for piece in survey.pieces):
            (self._prompts,) = measured(survey, [Measure(hash_prompts)])
        prompt_links, formulas = self._prompt_links()
        self._links = Links.join(splits.shared_links(self._column_links), prompt_links)
        for number, piece in enumerate(survey.pieces) if self._is_drawn else ():
            self._drawn[piece.span] = splits.draw(self._drawing_keys(number, formulas), settings)

    def _column_links(self) -> Iterator[Links]:
        for piece in self._survey.pieces:
            rows = piece.result.read(ROWS)
            for keys in (numbers(rows["document"]), numbers(rows["group"])):
                yield Links(piece.span.start + np.flatnonzero(keys), keys[keys > 0])

    def _prompt_links(self) -> tuple[Links, Array]:
        """Also the openings that make no group, rising."""
        repeated = splits.repeated_keys(lambda: (result.read(PROMPTS)[:, 1] for result in self._prompts))
        parts = [np.empty((0, 4), np.uint64)]
        for piece, result in zip(self._survey.pieces, self._prompts, strict=False):
            rows = result.read(PROMPTS)
            parts.append(
                rows[is_among(rows[:, 1], repeated)] + np.array([piece.span.start, 0, 0, 0], np.uint64)
            )
        records, keys, roles, owns = np.concatenate(parts).T
        is_own = roles == Role.OWN
        # A record whose own prompt is another's opening is only a beginning of that branch.
        is_branch = ~is_own & ~is_among(owns, np.unique(keys[~is_own]))
        openings, branches = np.unique(
            np.unique([keys[is_branch], owns[is_branch]], axis=1)[0], return_counts=True
        )
        formulas = openings[branches > MOST_BRANCHES]
        is_begun = (roles == Role.OPENING) | is_among(keys, np.unique(keys[is_own]))
        wanted = is_own | (is_begun & ~is_among(keys, formulas))
        return Links(records[wanted].astype(np.int64), keys[wanted]), formulas

    def _drawing_keys(self, number: int, formulas: Array) -> Array:
        """uint64, for each record of a piece: the key that draws its split, or 0 where an image is to."""
        rows = self._survey.pieces[number].result.read(ROWS)
        keys = numbers(rows["document"]).copy()
        if self._prompts:
            at, hashes, roles, _ = self._prompts[number].read(PROMPTS).T
            may_draw = (roles == Role.OWN) | ((roles == Role.OPENING) & ~is_among(hashes, formulas))
            drawing, firsts = np.unique(at[may_draw], return_index=True)
            keys[drawing] = hashes[may_draw][firsts]
            keys[self._linked_counts(number) > 0] = 0
        groups = numbers(rows["group"])
        return np.where(groups > 0, groups, keys)

    def _linked_counts(self, number: int) -> Array:
        """For each record of a piece, how many of its first images relate it to others."""
        counts = np.diff(numbers(self._survey.pieces[number].result.read(ROWS)["images"].chunk(0).offsets))
        linked = self._prompts[number].read(LINKED_IMAGES) if self._prompts else -1
        return np.where(linked < 0, counts, linked)

    def _linked_images(self, records: Array) -> Ragged:
        """For each of these rising records, those of its rows in the images' checks that relate it."""
        rows, parts = self._images.rows(records), [np.empty(0, np.int64)]
        for number, piece in enumerate(self._survey.pieces):
            inside = records[slice(*records.searchsorted([piece.span.start, piece.span.stop]))]
            if len(inside):
                parts.append(self._linked_counts(number)[inside - piece.span.start])
        counts = np.concatenate(parts)
        return Ragged(rows.values[ranges(rows.offsets[:-1], counts)], offsets_of(counts))

    def _image_links(self) -> Links:
        records = self._images.records(Fate.KEPT)
        rows = self._linked_images(records)
        same = self._images.identities(by_look=self._settings.dedup == "near")
        return Links(np.repeat(records, rows.lengths), same[rows.values].astype(np.uint64))

    def alone(self, records: Array) -> Array:
        """uint8: the split of each of these rising records, if it is related to no other."""
        drawn = self._drawn[records]
        if self._is_drawn and self._images.pieces:
            rows = self._linked_images(records)
            by_image = (rows.lengths > 0) & (self._survey.values("group", records) == 0)
            # The last is a contrastive record's positive, which several anchors are likelier to share.
            keys = numbers(self._images.checks["key"])[rows.values[rows.offsets[1:][by_image] - 1]]
            drawn[by_image] = splits.draw(keys, self._settings)
        return np.where(self.given[records] == TRAIN, drawn, self.given[records])

    def text_leaks(self) -> tuple[Array, Array]:
        """The kept training records that repeat a held-out one, rising, and that record for each."""
        return self._kept(*splits.find_leaks(self._links, self.given))

    def image_leaks(self) -> tuple[Array, Array]:
        """The same by their images, among the records that are still kept."""
        links = self._image_links() if self.given.any() and self._images.pieces else Links()
        return splits.find_leaks(links, self.given)

    def _kept(self, records: Array, others: Array) -> tuple[Array, Array]:
        is_kept = self._survey.fates[records] == Fate.KEPT
        return records[is_kept], others[is_kept]

    def final(self) -> Array:
        """uint8: every record's split."""
        if not self._is_drawn:
            return self.given
        drawn, links, fates = self._drawn, self._links, self._survey.fates
        if self._images.pieces:
            pictured = self._images.records(Fate.KEPT)
            drawn[pictured] = self.alone(pictured)
            links = Links.join(links, self._image_links())
        is_free = self.given == TRAIN
        counts = is_free & (fates != Fate.REJECTED) & (fates != Fate.DUPLICATE)
        splits.draw_together(drawn, links.select(is_free[links.records]), counts, self._settings)
        np.copyto(drawn, self.given, where=~is_free)
        if moved := int(np.count_nonzero((self._own != TRAIN) & (drawn == TRAIN) & (fates == Fate.KEPT))):
            log.warning(
                splits.moved_warning(moved, "sample.own_splits: replace", "set it to keep to hold them out")
            )
        return drawn
