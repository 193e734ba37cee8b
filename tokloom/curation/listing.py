"""The lists of what `sample` left out: rejected.jsonl, filtered.jsonl and duplicates.jsonl."""

import io
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, BinaryIO, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from tokloom.core.settings import FilterSettings
from tokloom.curation.duplicates import REASONS, Duplicates
from tokloom.curation.filters.rules import BY_IMAGE, Filters, Rule
from tokloom.curation.filters.sizes import failing_sizes
from tokloom.curation.images import Images
from tokloom.curation.measures import VALUES
from tokloom.curation.meta import Excerpt, FilterCount
from tokloom.curation.selections import Selection, map_selections
from tokloom.curation.survey import ROWS, Fate, Survey
from tokloom.curation.texts import whole_text
from tokloom.store.arrays import Array
from tokloom.store.ledger import Ledger, origin_at
from tokloom.store.record import Origin
from tokloom.store.tables import numbers, take

EXAMPLES = 3  # of each filter
EXCERPT = 240  # characters


class _Dropped(NamedTuple):
    record: int
    origin: Origin
    rule: str
    detail: str


def list_rejected(survey: Survey, images: Images, ledger: Ledger) -> None:
    for lines, part in map_selections(survey, _rejected, survey.having(Fate.REJECTED), images):
        ledger.extend(part, lines.getvalue())


def _rejected(selection: Selection) -> tuple[io.BytesIO, Ledger]:
    rows, lines = selection.surveyed.result.read(ROWS), io.BytesIO()
    origins, ledger = selection.origins(), Ledger(lines)
    errors = take(rows, np.flatnonzero(selection.chosen))["error"].to_pylist()
    for at, image_errors in enumerate(selection.of_images(rows, "error")):
        ledger.add(origin_at(origins, at), errors[at] or next(filter(None, image_errors), ""))
    return lines, ledger


def _origins(table: pa.Table) -> Iterator[Origin]:
    return map(Origin, *(table[name].to_pylist() for name in Origin._fields))


def _line(origin: Origin, **more: Any) -> bytes:
    return msgspec.json.encode(origin._asdict() | more) + b"\n"


def list_filtered(survey: Survey, images: Images, filters: Filters, file: BinaryIO) -> list[FilterCount]:
    """Each filter's count and first records, the commonest first."""
    is_filtered = survey.having(Fate.FILTERED)
    by_image = images.records(Fate.FILTERED)
    by_image = by_image[filters.dropped_by(slice(0, len(survey.fates)))[by_image] == BY_IMAGE]
    rows = images.rows(by_image)

    def extra(number: int) -> tuple[Array, list[Rule], pa.Table, Array]:
        span = survey.pieces[number].span
        start, stop = by_image.searchsorted([span.start, span.stop])
        checks = take(images.checks, rows.values[rows.offsets[start] : rows.offsets[stop]])
        rules = [rule._replace(results=[rule.results[number]]) for rule in filters.rules]
        return filters.dropped_by(span), rules, checks, np.diff(rows.offsets[start : stop + 1])

    counts, firsts = Counter[str](), defaultdict[str, list[_Dropped]](list)
    listed = map_selections(survey, partial(_filtered, images.limits), is_filtered, None, extra)
    for lines, piece_counts, first in listed:
        file.write(lines)
        counts += piece_counts
        for dropped in first:
            if len(firsts[dropped.rule]) < EXAMPLES:
                firsts[dropped.rule].append(dropped)
    texts = _excerpts(survey, sorted(dropped.record for shown in firsts.values() for dropped in shown))
    return [
        FilterCount(
            rule, count, [Excerpt(str(one.origin), one.detail, texts[one.record]) for one in firsts[rule]]
        )
        for rule, count in counts.most_common()
    ]


def _filtered(limits: FilterSettings, selection: Selection) -> tuple[bytes, Counter[str], list[_Dropped]]:
    dropped_by, rules, checks, lengths = selection.extra
    chosen, start = np.flatnonzero(selection.chosen).tolist(), selection.surveyed.span.start
    used = set(dropped_by[chosen].tolist()) - {BY_IMAGE}
    values = {at: rules[at].results[0].read(VALUES)[rules[at].column].to_pylist() for at in used}
    by_size = _size_reasons(checks, lengths, limits)
    lines, counts, firsts = [], Counter[str](), []
    for row, origin in zip(chosen, _origins(selection.origins()), strict=True):
        at = int(dropped_by[row])
        if at == BY_IMAGE:
            rule, detail = next(by_size)
        else:
            rule, detail = rules[at].name, rules[at].detail(values[at][row])
        lines.append(_line(origin, reason=f"{rule}: {detail}"))
        counts[rule] += 1
        if counts[rule] <= EXAMPLES:
            firsts.append(_Dropped(start + row, origin, rule, detail))
    return b"".join(lines), counts, firsts


def _size_reasons(checks: pa.Table, lengths: Array, limits: FilterSettings) -> Iterator[tuple[str, str]]:
    """For records that have `lengths` of these images each: the key that drops one of them, and which."""
    failing, images = failing_sizes(checks, limits), checks.to_pylist()
    for rows in np.split(np.arange(len(checks)), np.cumsum(lengths)[:-1]):
        key, image = next((key, images[at]) for key in failing for at in rows if failing[key][at])
        yield key, f"{image['width']}x{image['height']}, {image['place'][:200]}"


def _excerpts(survey: Survey, records: list[int]) -> dict[int, str]:
    texts = map_selections(survey, _excerpts_of, _among(np.array(records, np.int64)))
    return dict(zip(records, (text for some in texts for text in some), strict=True))


def _excerpts_of(selection: Selection) -> list[str]:
    rows = take(selection.surveyed.content(), np.flatnonzero(selection.chosen))
    texts = map(whole_text, rows["kind"].to_pylist(), rows["text"].to_pylist())
    return [text[:EXCERPT] + "…" * (len(text) > EXCERPT) for text in texts]


def _among(records: Array) -> Callable[[slice], Array]:
    """Chooses these records, which are rising."""

    def choose(span: slice) -> Array:
        chosen = np.zeros(span.stop - span.start, bool)
        chosen[records[slice(*records.searchsorted([span.start, span.stop]))] - span.start] = True
        return chosen

    return choose


def list_duplicates(survey: Survey, duplicates: Duplicates, file: BinaryIO) -> None:
    """The origins of the records that stay pass through the main process, as a few numbers each."""
    stayed, which = np.unique(duplicates.repeated, return_inverse=True)
    names, places = dict[tuple[str, str], int](), [np.empty((3, 0), np.int64)]
    for source, files, place in map_selections(survey, _places, _among(stayed)):
        place[0] = np.array([names.setdefault((source, name), len(names)) for name in files])[place[0]]
        places.append(place)
    joined, listed = np.hstack(places), list(names)

    def extra(number: int) -> tuple[dict[int, tuple[str, str]], Array, Array]:
        span = survey.pieces[number].span
        entries = slice(*duplicates.records.searchsorted([span.start, span.stop]))
        place = joined[:, which[entries]]
        return {at: listed[at] for at in np.unique(place[0]).tolist()}, place, duplicates.reasons[entries]

    file.writelines(map_selections(survey, _duplicates, _among(duplicates.records), None, extra))


def _places(selection: Selection) -> tuple[str, list[str], Array]:
    """int64 (3, n): each record's file as an index into the list, its index, and its line or -1."""
    origins = selection.origins()
    files = origins["file"].combine_chunks().dictionary_encode()
    place = np.array([numbers(files.indices), numbers(origins["index"]), numbers(origins["line"])], np.int64)
    return selection.surveyed.source, files.dictionary.to_pylist(), place


def _duplicates(selection: Selection) -> bytes:
    names, places, reasons = selection.extra
    stayed = (
        Origin(names[file][0], names[file][1], index, None if line < 0 else line)
        for file, index, line in places.T.tolist()
    )
    return b"".join(
        _line(origin, reason=REASONS[reason], repeats=other._asdict())
        for origin, other, reason in zip(_origins(selection.origins()), stayed, reasons, strict=True)
    )
