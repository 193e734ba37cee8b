"""A look at a source before any run, through the pipeline's own first two stages."""

from typing import Any

import msgspec
import numpy as np

from tokloom.core.terminal import plural
from tokloom.curation.meta import SampleMeta
from tokloom.dataset.meta import TokeniseMeta
from tokloom.pipeline.run import Run
from tokloom.pipeline.sample import sample
from tokloom.pipeline.tokenise import tokenise
from tokloom.store.ledger import origin_at, quiet_lines, warning_lines
from tokloom.store.record import Conversation, Kind
from tokloom.store.store import Store

SHOWN = 3
WIDTH = 160
PERCENTILES = {"min": 0, "median": 50, "90%": 90, "99%": 99, "max": 100}


def check(run: Run) -> str:
    """`run` should allow any share of bad records and cut no text."""
    sample(run, warn=False)
    tokenise(run, warn=False)
    meta, tokens = Store(run.out / "sample", SampleMeta).meta, Store(run.out / "tokenise", TokeniseMeta)
    records, counts, images, lines = Store(run.out / "sample/records"), meta.records, meta.images, []
    for source in meta.sources:
        lines += [source.name, *(f"  {key}: {detected}" for key, detected in source.found.items())]
        lines += [f"  {line}" for line in quiet_lines(source.unused)]

    lines += ["", f"{plural(counts.read, 'record')}, of which {counts.rejected:,} bad"]
    if counts.not_sampled:
        lines.append(f"  images, splits and lengths are those of a sample of {counts.kept:,} (--sample-size)")
    lines.append("  " + ", ".join(f"{count:,} {split}" for split, count in meta.splits.items() if count))
    lines += [f"  {plural(images.distinct, 'distinct image')}", "", "First records"]
    lines += [line for entry in range(min(SHOWN, len(records))) for line in _shown(records, entry)]

    problems = [f"warning: {line}" for source in meta.sources for line in warning_lines(source.unused)]
    problems += [f"{reason.count:,} like {reason.first}" for reason in meta.rejected]
    if failed := tokens.failures():
        shard, at = records.locate(first := min(failed))
        origin = origin_at(records.read(shard, "origins.arrow"), at)
        problems.append(f"{len(failed):,} that cannot be tokenised, like {origin}: {failed[first]}")
    problems += [tally.line for tally in tokens.meta.findings]
    if images.in_two_splits:
        first_image = images.in_two_splits_first[0]
        problems.append(f"{plural(images.in_two_splits, 'image')} in two splits, like {first_image}")
    lines += ["", "Problems", *(f"  {problem}" for problem in problems or ["none"])]

    lengths = np.concatenate([tokens.ragged(at, "ids").lengths for at in range(len(tokens.shards))])
    lengths = np.delete(lengths, list(failed))
    if len(lengths):
        marks = np.percentile(lengths, list(PERCENTILES.values()), method="inverted_cdf")
        spread = dict(zip(PERCENTILES, map(int, marks), strict=True))
        lines += ["", f"Text tokens in a record, by {tokens.meta.name}"]
        lines.append("  " + ", ".join(f"{name} {length:,}" for name, length in spread.items()))
        lines.append(f"  text_max_len: {max(spread['99%'], 1)} would keep 99% whole")
    return "\n".join(lines)


def _shown(records: Store[Any], entry: int) -> list[str]:
    shard, at = records.locate(entry)
    (record,) = records.read(shard, "records.arrow").slice(at, 1).to_pylist()
    kind, texts = Kind(record["kind"]), [record["text"]]
    if kind == Kind.CONVERSATION:
        turns = msgspec.json.decode(record["text"], type=Conversation).turns
        texts = [
            f"{turn.role}{' (not supervised)' if turn.supervised is False else ''}: "
            + ("<reasoning>" if turn.reasoning else "")
            + "".join("<image>" if part is None else part for part in turn.parts)
            + "".join(f"<calls {call.name}>" for call in turn.calls)
            for turn in turns[:4]
        ]
    origin = origin_at(records.read(shard, "origins.arrow"), at)
    cut = (text[:WIDTH].replace("\n", "\\n") + ("..." if len(text) > WIDTH else "") for text in texts if text)
    heading = f"  {origin}: {kind.name.lower()}, {plural(len(record['images']), 'image')}"
    return [heading, *(f"    {text}" for text in cut)]
