"""The list of all records: searched, narrowed and sorted."""

from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from tokloom.core.errors import UserError
from tokloom.inspection.diff.summary import opening
from tokloom.inspection.find import Hit, left_out_hits
from tokloom.inspection.patterns import Pattern
from tokloom.inspection.records import LeftOut, Name
from tokloom.inspection.view.site import Paging, Query, Site
from tokloom.report.charts import Chart, length_chart
from tokloom.runner.runner import Runner
from tokloom.store.arrays import Array
from tokloom.store.record import SPLITS, Origin

COUNTS = ("tokens", "supervised")
SORTS = ("origin", "source", "split", *COUNTS, "reason")
QUOTED = 10_000  # hits in records that were left out, whose context is kept


class Listed(NamedTuple):
    origin: Origin
    split: str | None
    tokens: int
    supervised: int
    left_out: LeftOut | None
    text: str
    hit: Hit | None


class Found(NamedTuple):
    entries: Array
    left_out: dict[int, Hit]  # by entry


def listing(site: Site, query: Query) -> dict[str, Any]:
    records, text = site.records, query.text("q")
    sources = list(dict.fromkeys(source for source, _ in records.files))
    source_of = np.array([sources.index(source) for source, _ in records.files], np.int32)
    counts = np.bincount(records.table["reason"], minlength=len(records.reasons)).tolist()
    reasons = {": ".join(pair): at for at, pair in enumerate(records.reasons) if at}
    wanted = np.ones(len(records), bool)
    if source := query.choice("source", sources):
        wanted &= (source_of == sources.index(source))[records.table["file"]]
    if split := query.choice("split", SPLITS):
        wanted &= records.table["split"] == SPLITS.index(split)
    if fate := query.choice("fate", ["kept", "left out", *reasons]):
        wanted &= (
            records.table["reason"] > 0
            if fate == "left out"
            else records.table["reason"] == reasons.get(fate, 0)
        )
    for name in COUNTS:
        if query.text(f"min_{name}") or query.text(f"max_{name}"):
            values = getattr(records, name)
            wanted &= (query.number(f"min_{name}") <= values) & (values <= query.number(f"max_{name}", 2**31))

    pattern, found = None, Found(np.empty(0, np.int64), {})
    if text and not query.text("regex") and len(named := _named(site, text)):
        wanted &= _mask(len(records), named)
    elif text:
        pattern = Pattern.of(text, bool(query.text("regex")))
        found = _search(site, pattern, fate not in ("", "kept"))
        wanted &= _mask(len(records), found.entries)

    entries = records.in_order[wanted[records.in_order]]
    if (sort := query.choice("sort", SORTS, "origin")) != "origin":
        keys = (
            getattr(records, sort) if sort in COUNTS else records.table["file" if sort == "source" else sort]
        )
        keys = source_of[keys[entries]] if sort == "source" else keys[entries]
        entries = entries[np.argsort(keys, kind="stable")]
    entries = entries[::-1] if query.text("down") else entries
    paging = Paging.of(query, len(entries))
    return {
        "listed": [_listed(site, entry, pattern, found) for entry in entries[paging.span].tolist()],
        "count": len(entries),
        "total": len(records),
        "paging": paging,
        "sort": sort,
        "sources": sources,
        "splits": SPLITS,
        "fates": {"kept": counts[0], "left out": sum(counts[1:])}
        | {name: counts[at] for name, at in reasons.items()},
        "charts": {name: _chart(getattr(records, name)[wanted]) for name in COUNTS},
    }


def _mask(size: int, entries: Array) -> Array:
    mask = np.zeros(size, bool)
    mask[entries] = True
    return mask


def _named(site: Site, text: str) -> Array:
    try:
        return np.array(site.records.named(Name.parse(text)), np.int64)
    except UserError:
        return np.empty(0, np.int64)


def _search(site: Site, pattern: Pattern, in_left_out: bool) -> Found:
    if site.search[0] != (pattern, in_left_out):
        with Runner.temporary() as runner:
            if in_left_out:
                entries, quoted = set(), dict[int, Hit]()
                for hit in left_out_hits(runner, site.texts, pattern):
                    if hit.entry is not None:
                        entries.add(hit.entry)
                        if len(quoted) < QUOTED:
                            quoted.setdefault(hit.entry, hit)
                found = Found(np.fromiter(entries, np.int64), quoted)
            else:
                found = Found(site.searcher.holders(runner, pattern), {})
        site.search = (pattern, in_left_out), found
    own: Found = site.search[1]
    return own


def _listed(site: Site, entry: int, pattern: Pattern | None, found: Found) -> Listed:
    records, why, hit = site.records, site.records.left_out(entry), found.left_out.get(entry)
    if pattern and not why:
        hit = next(iter(site.searcher.hits_in(pattern, range(entry, entry + 1), 1)), None)
    text = opening(site.dataset, entry) if entry < records.stored and not hit else ""
    counts = int(records.tokens[entry]), int(records.supervised[entry])
    return Listed(records.origin(entry), records.split(entry), *counts, why, text, hit)


def _chart(values: Array) -> Chart | None:
    distinct, counts = np.unique(values[values >= 0], return_counts=True)
    counted = Counter(dict(zip(distinct.tolist(), counts.tolist(), strict=True)))
    return length_chart(counted, "record", "", None) if distinct.any() else None
