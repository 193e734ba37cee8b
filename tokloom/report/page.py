"""report.html: one page that needs no script and makes no request."""

import os
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec

from tokloom import __version__
from tokloom.core.errors import duration, plural
from tokloom.core.settings import Settings
from tokloom.dataset.examples import Examples
from tokloom.media.modalities import MODALITIES
from tokloom.report import charts
from tokloom.report.advice import warnings
from tokloom.report.charts import Plot, plots
from tokloom.report.gallery import exhibits
from tokloom.report.metrics import LOSSES, Figures, fates, metrics
from tokloom.report.padding import COLUMNS, MEANINGS, Comparison, compare, pictures
from tokloom.report.rendering import environment
from tokloom.report.statistics import Statistics, percentiles
from tokloom.store.manifest import to_json
from tokloom.store.record import SPLITS, Kind, Origin, kind_counts

LISTED = 20  # sources or reasons in a table
DUPLICATES = 5  # that are listed
# The sections below the warnings. Padding is no concern of a corpus, and the loss mask the first of the rest.
CORPUS_SECTIONS = ("records", "lengths", "filters", "duplicates", "examples", "padding", "parameters")
SECTIONS = ("records", "examples", "lengths", "filters", "duplicates", "merges", "padding", "parameters")
UNSHOWN = ("data", "runtime")  # these describe a machine, and the page is the same on all


def report_files(dataset: Examples, counted: Statistics, settings: Settings) -> dict[str, bytes]:
    """The page, the metrics and the plots, by their path in the result."""
    tables, comparison = plots(dataset, counted), compare(dataset, counted)
    files = {"metrics.json": to_json(metrics(dataset, counted))}
    files["report.html"] = _page(dataset, counted, settings, tables, comparison)
    files |= {f"plots/{name}.csv": plot.csv() for name, plot in tables.items()}
    drawn = pictures(comparison, dataset.settings.max_len)
    return files | {f"plots/padding/{name}.png": picture for name, picture in drawn.items()}


def _page(
    dataset: Examples,
    counted: Statistics,
    settings: Settings,
    tables: dict[str, Plot],
    comparison: Comparison,
) -> bytes:
    stores, sources = dataset.stores, fates(dataset, counted)
    figures, is_corpus = (
        metrics(dataset, counted),
        kind_counts(stores.records.shards).keys() == {Kind.DOCUMENT},
    )
    noun = "sequence" if counted.figures else "document" if is_corpus else "record"
    text = _lengths(counted.text_lengths, noun, "text_max_len", settings.text_max_len)
    whole = _lengths(
        counted.lengths, noun if counted.figures else "example", "pack.max_len", dataset.settings.max_len
    )
    context = {
        "is_corpus": is_corpus,
        "sections": CORPUS_SECTIONS if is_corpus else SECTIONS,
        "headlines": list(_headlines(dataset, figures, is_corpus)),
        "by_source": _largest_sources(figures),
        "duplicates": list(_first_duplicates(dataset)),
        "settings": settings,
        "figures": figures,
        "tokenised": stores.tokens.meta,
        "packed": dataset.pack.meta,
        "warnings": warnings(dataset, counted),
        "objective": stores.objective.describe(counted.figures) if counted.figures else "",
        "unit": "sequence" if counted.figures else "",
        "names": [source["source"] for source in sources],
        "sources": _folded(sources),
        "total": _summed(sources, "all sources"),
        "fates": (*SPLITS, *LOSSES),
        "reasons": {"rejected": stores.sample.meta.rejected, "dropped": dataset.pack.meta.dropped},
        "sampled": stores.sample.meta,
        "unused": [(source.name, field) for source in stores.sample.meta.sources for field in source.unused],
        "findings": stores.tokens.meta.findings,
        "text": text | {"cut": counted.totals["cut"]},
        "whole": whole,
        "fill": charts.fill_chart(tables["fill"]),
        "comparison": comparison,
        "exhibits": exhibits(dataset, counted),
        "merged": stores.merged.meta,
        "curve": charts.merge_chart(tables["merges"]) if len(tables["merges"].points) > 1 else None,
        "made_with": dict(_made_with(dataset)),
        "parameters": _parameters(settings),
    }
    template = environment().get_template("page.html")
    return template.render(context, LISTED=LISTED, COLUMNS=COLUMNS, MEANINGS=MEANINGS).encode()


def _headlines(dataset: Examples, figures: Figures, is_corpus: bool) -> Iterator[tuple[str, str, str]]:
    """The large figures at the top: each one's id in the page, its value and its caption."""
    records, packed, splits = figures["records"], dataset.pack.meta, figures.get("splits", {})
    yield (
        "kept",
        f"{records['kept']:,}",
        f"{'documents' if is_corpus else 'records'} kept of {records['read']:,}",
    )
    yield "text-tokens", f"{figures['text']['tokens']:,}", "text tokens"
    if is_corpus:
        for name, split in splits.items():
            yield f"{name}-tokens", f"{split['tokens']:,}", f"tokens in {name}"
        return
    counts = dataset.stores.sample.meta.images
    for kind, count in counts.by_kind.items():
        seconds = f", {duration(counts.seconds[kind])}" if counts.seconds.get(kind) else ""
        yield f"{kind}s", f"{count:,}", f"distinct {MODALITIES[kind].noun}s{seconds}"
    if supervised := sum(split["supervised"] for split in splits.values()):
        share = supervised / sum(split["tokens"] for split in splits.values())
        yield "supervised", f"{supervised:,}", f"supervised tokens ({share:.0%})"
    yield "row-tokens", f"{packed.tokens:,}", "tokens in rows"
    yield "rows", f"{packed.rows:,}", f"rows of up to {packed.settings.max_len:,}"
    yield "padding-share", f"{packed.padding:.1%}", f"padding, by {packed.settings.strategy}"


def _largest_sources(figures: Figures) -> list[tuple[str, Figures]]:
    """The figures by split of the sources with the most tokens and, if there are several, of all together."""
    sources = list(figures.get("sources", {}).items())
    if len(sources) > LISTED:
        sources.sort(key=lambda item: -sum(split["tokens"] for split in item[1].values()))
    return [*sources[:LISTED], ("all sources", figures["splits"])] if len(sources) > 1 else sources


def _first_duplicates(dataset: Examples) -> Iterator[tuple[Origin, str, Origin]]:
    """Each one's origin, its reason, and the origin that it repeats."""
    if "duplicates.jsonl" in dataset.stores.sample.manifest.files:
        with dataset.stores.sample.open("duplicates.jsonl") as file:
            for line in map(msgspec.json.decode, islice(file, DUPLICATES)):
                yield (
                    Origin(*(line[name] for name in Origin._fields)),
                    line["reason"],
                    Origin(**line["repeats"]),
                )


def _summed(sources: list[dict[str, Any]], name: str) -> dict[str, Any]:
    totals = {key: sum(source[key] for source in sources) for key in ("read", *SPLITS, *LOSSES)}
    return {"source": name, **totals}


def _folded(sources: list[dict[str, Any]]) -> list[dict[str, Any]]:
    if len(sources) <= LISTED:
        return sources
    ordered = sorted(sources, key=lambda source: -source["read"])
    return [*ordered[:LISTED], _summed(ordered[LISTED:], plural(len(ordered) - LISTED, "other source"))]


def _lengths(lengths: Counter[int], noun: str, key: str, limit: int | None) -> dict[str, Any]:
    marks = percentiles(lengths, [0, 0.5, 0.99, 1])
    return {
        "chart": charts.length_chart(lengths, noun, key, limit),
        "marks": dict(zip(("shortest", "median", "99th percentile", "longest"), marks, strict=True)),
        "over": sum(count for length, count in lengths.items() if limit and length > limit),
    }


def _made_with(dataset: Examples) -> Iterator[tuple[str, object]]:
    stores, vocabulary = dataset.stores, dataset.vocabulary
    yield "tokenizer", _portable(stores.tokens.meta.name)
    yield "its SHA-256", stores.tokenizer.sha256[:16]
    yield "its ids", f"{vocabulary.text_size:,}"
    yield "all ids", f"{vocabulary.size:,}"
    for role, token in stores.tokenizer.special_tokens.items():
        yield role, f"{token} = {stores.tokenizer.special_ids[role]}"
    for token, number in vocabulary.appended.items():
        yield f"new: {number}", token
    if vocabulary.codes:
        yield "codes", f"{vocabulary.codes:,} from id {vocabulary.vocab_pad}"
    if vocabulary.merges:
        yield "merges", f"{vocabulary.merges:,} from id {vocabulary.vocab_end}"
    if stores.encoding and stores.encoding.model:
        yield "image model", stores.encoding.model
    yield "tokloom", __version__
    yield from (stores.tokens.meta.versions | stores.encoded.meta.versions).items()


def _parameters(settings: Settings) -> dict[str, dict[str, str]]:
    """By section, with the top level's under ""."""
    sections: dict[str, dict[str, str]] = {"": {}}
    for name, value in msgspec.to_builtins(settings).items():
        if name in UNSHOWN:
            continue
        if isinstance(value, dict) and name != "source":
            sections[name] = {key: _written(key, item) for key, item in value.items()}
        else:
            sections[""][name] = _written(name, value)
    return sections


def _written(key: str, value: Any) -> str:
    if isinstance(value, str) and key != "prefix":
        return _portable(value)
    if isinstance(value, dict):
        given = {name: _written(name, item) for name, item in value.items() if item is not None}
        return "{" + ", ".join(f"{name}: {item}" for name, item in given.items() if item != "{}") + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(_written(key, item) for item in value) + "]"
    return msgspec.json.encode(value).decode()


def _portable(name: str) -> str:
    return f"…/{Path(name).name}" if os.path.isabs(name) else name
