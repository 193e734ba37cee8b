"""The records' images: which are valid, which are the same, and the store `sample/images`.

The main process holds one Arrow row for each checked path. Only images that are asked for are opened.
"""

from functools import partial

import numpy as np
import pyarrow as pa

from tokloom.core.settings import FilterSettings
from tokloom.curation.decoding import CHECKS, check_images, stamp_batches
from tokloom.curation.filters.sizes import failing_sizes
from tokloom.curation.looks import perceptual_hashes, same_photos
from tokloom.curation.meta import ImageCounts
from tokloom.curation.similar import similar_groups
from tokloom.curation.survey import ROWS, Fate, Survey
from tokloom.runner.boundaries import SHARD_IMAGES, spans
from tokloom.runner.runner import Result
from tokloom.runner.tasks import Task
from tokloom.store.arrays import Array, Ragged, offsets_of, ranges, scramble
from tokloom.store.record import IMAGES
from tokloom.store.store import StoreWriter, serialise
from tokloom.store.tables import column, numbers, table

STAMPS_AT_ONCE = 2**15


class Images:
    def __init__(self, survey: Survey, data: str, limits: FilterSettings) -> None:
        self._survey, self._runner, self._fates, self._data = survey, survey.runner, survey.fates, data
        self.pieces = [piece for piece in survey.pieces if piece.result.shard.summary["images"]]
        self.checks, self.limits = table(CHECKS, dict.fromkeys(CHECKS.names, ())), limits
        self._batches: list[Result] = []  # whose rows `checks` holds
        self._hashed: list[Result] = []  # the perceptual hashes of the first of those

    def records(self, fate: Fate) -> Array:
        """int64, rising: the records of this fate in the pieces that have images."""
        parts = (piece.span.start + np.flatnonzero(self._fates[piece.span] == fate) for piece in self.pieces)
        return np.concatenate([np.empty(0, np.int64), *parts])

    def rows(self, records: Array) -> Ragged:
        """For each record, its images' rows in `checks`. Images that are new are checked first."""
        order, lengths = np.argsort(records), np.zeros(len(records), np.int32)
        rising, paths = records[order], []
        for piece in self.pieces:
            span = slice(*np.searchsorted(rising, [piece.span.start, piece.span.stop]))
            if span.stop > span.start:
                in_piece = column(rising[span] - piece.span.start)
                lists = piece.result.read(ROWS)["images"].chunk(0).take(in_piece)
                lengths[span] = numbers(lists.value_lengths())
                paths.append(lists.flatten().cast(pa.large_string()).dictionary_encode())
        if not paths:
            return Ragged(np.empty(0, np.int32), offsets_of(lengths))
        # One dictionary for all, which begins with the paths that are checked already.
        checked = self.checks["place"].combine_chunks().dictionary_encode()
        paths = pa.chunked_array([checked, *paths]).unify_dictionaries().chunks[1:]
        self._check(paths[0].dictionary[len(checked) :])
        rows = np.concatenate([numbers(part.indices) for part in paths])
        return Ragged(rows, offsets_of(lengths)).take(np.argsort(order))

    def _check(self, paths: pa.Array) -> None:
        starts = range(0, len(paths), STAMPS_AT_ONCE)
        chunks = ((start, paths.slice(start, STAMPS_AT_ONCE).to_pylist()) for start in starts)
        stamped = list(self._runner.spread(partial(stamp_batches, self._data), chunks, in_worker=True))
        tasks = (
            Task([self._data, key], (self._data, paths.slice(start, length).to_pylist()))
            for batches in stamped
            for start, length, key in batches
        )
        results = list(self._runner.map(check_images, tasks, libraries=("pillow", "simplejpeg")))
        self._batches += results
        checks = [result.read("checks.arrow") for result in results]
        self.checks = pa.concat_tables([self.checks, *checks]).combine_chunks()

    def verdicts(self, records: Array) -> Array:
        """uint8 (N,): each record's fate by its images, which all have to decode and to pass the filters."""
        rows, fates = self.rows(records), np.full(len(records), Fate.KEPT, np.uint8)
        failing = [(fails, Fate.FILTERED) for fails in failing_sizes(self.checks, self.limits).values()]
        for fails, fate in (*failing, (numbers(self.checks["width"]) < 0, Fate.REJECTED)):
            fates[np.diff(offsets_of(fails[rows.values])[rows.offsets]) > 0] = fate
        return fates

    def content_keys(self, records: Array, *, by_look: bool = False) -> Array:
        """int64 (N,): equal for records whose images have the same bytes or look, in the same order."""
        rows = self.rows(records)
        positions = ranges(np.zeros(len(records), np.int64), rows.lengths)
        terms = scramble((positions << 32) + self.identities(by_look=by_look)[rows.values], 0)
        return np.diff(offsets_of(terms.view(np.int64))[rows.offsets])

    def _contents(self) -> Array:
        """For each row of `checks`, a number that only rows with the same bytes share."""
        return numbers(self.checks["hash"].combine_chunks().dictionary_encode().indices)

    def _looks(self) -> Array:
        """The same for copies of one photo too."""
        if not self._batches:
            return self._contents()
        tasks = (Task(batch.key, (self._data, batch)) for batch in self._batches[len(self._hashed) :])
        self._hashed += self._runner.map(perceptual_hashes, tasks, libraries=("pillow",))
        return similar_groups(self._runner, self._hashed, numbers(self.checks["width"]) > 0, same_photos)

    def identities(self, *, by_look: bool) -> Array:
        """For each row of `checks`, a number that only the same image, or with `by_look` photo, shares."""
        return self._looks() if by_look else self._contents()

    def write_images(self, splits: Array, writer: StoreWriter) -> ImageCounts:
        """Each distinct image of the kept records once, where it first appears, given all records' splits."""
        records = self.records(Fate.KEPT)
        if not len((rows := self.rows(records)).values):
            return ImageCounts(0, 0, [])
        used_in = np.repeat(splits[records], rows.lengths)
        _, firsts, image = np.unique(self._contents()[rows.values], return_index=True, return_inverse=True)
        clashes = np.flatnonzero(used_in != used_in[firsts][image])
        _, first_clashes = np.unique(image[clashes], return_index=True)
        shown = rows.values[firsts[image[clashes[np.sort(first_clashes)[:5]]]]]
        # What is held out anywhere must not shape a codebook or merges.
        np.maximum.at(used_in, firsts[image[clashes]], used_in[clashes])
        firsts.sort()
        distinct = self.checks.take(column(rows.values[firsts]))
        distinct = distinct.append_column("split", column(used_in[firsts]))
        (shards,) = self._runner.spread(_image_shards, [distinct.select(IMAGES.names)], in_worker=True)
        for entries, content in shards:
            writer.write_shard(entries, {"images.arrow": content})
        paths = [self.checks["place"][row].as_py()[:200] for row in shown]
        return ImageCounts(len(distinct), len(first_clashes), paths)


def _image_shards(images: pa.Table) -> list[tuple[int, bytes]]:
    shards = (images[span] for span in spans(images["hash"].to_pylist(), SHARD_IMAGES))
    return [(len(rows), serialise(table(IMAGES, rows.to_pydict()))[0]) for rows in shards]
