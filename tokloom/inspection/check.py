"""A look at a source before any run, through the pipeline's own first two stages."""

from collections import Counter
from typing import Any

import numpy as np

from tokloom.core.errors import UserError, plural
from tokloom.curation.meta import SampleMeta
from tokloom.media.modalities import MODALITIES
from tokloom.objectives.table import OBJECTIVES
from tokloom.objectives.tokenising import TokeniseMeta
from tokloom.pipeline.encode_clips import checked_clips
from tokloom.pipeline.job import NEEDS_MODEL
from tokloom.pipeline.run import Run
from tokloom.pipeline.sample import sample
from tokloom.pipeline.tokenise import objective_hints, tokenise
from tokloom.store.arrays import Array
from tokloom.store.ledger import SHOWN_FIELDS, UNSUPPORTED, origin_at, unused_lines
from tokloom.store.record import Kind, RecordsMeta, Turn, decode_sequences, marked_text, medium_of
from tokloom.store.store import Store

SHOWN, TURNS = 3, 4
WIDTH = 160
STOPS = "stops a run: "
PERCENTILES = {"min": 0, "median": 50, "90%": 90, "99%": 99, "max": 100}


def check(run: Run, *, has_model: bool) -> str:
    """`run` should allow any share of bad records and cut no text. Without a model nothing is tokenised."""
    sample(run, preview=True)
    meta, records = (
        Store(f"{run.out}/sample", SampleMeta).meta,
        Store(f"{run.out}/sample/records", RecordsMeta),
    )
    counts, images, lines = meta.records, meta.images, []
    for source in meta.sources:
        lines += [source.name, *(f"  {key}: {detected}" for key, detected in source.found.items())]
        lines += [f"  {line}" for line in unused_lines([one for one in source.unused if not one.is_content])]
    lines += ["", f"{plural(counts.read, 'record')}, of which {counts.rejected:,} bad"]
    if counts.not_sampled:
        lines.append(f"  images, splits and lengths are those of a sample of {counts.kept:,} (--sample-size)")
    lines.append("  " + ", ".join(f"{count:,} {split}" for split, count in meta.splits.items() if count))
    lines += [f"  {images}", *_preview(run, meta), "", "First records"]
    lines += [line for entry in range(min(SHOWN, len(records))) for line in _shown(records, entry)]

    problems, lengths = _problems(meta), []
    if has_model:
        tokenise(run, preview=True)
        tokens = Store(f"{run.out}/tokenise", TokeniseMeta)
        problems += _token_problems(tokens, records)
        problems += _clip_problems(run) if images.clips else []
        lengths = _lengths(tokens)
    else:
        problems.append(f"{STOPS}{NEEDS_MODEL}")
    return "\n".join(
        [*lines, "", "Problems", *(f"  {problem}" for problem in problems or ["none"]), *lengths]
    )


def _problems(meta: SampleMeta) -> list[str]:
    problems = [
        f"{STOPS * one.is_needed}{one.finding}; {one.advice}" for one in meta.unused_content()[:SHOWN_FIELDS]
    ]
    problems += [
        f"{STOPS * (one.reason in UNSUPPORTED)}{one.count:,} like {one.first}" for one in meta.rejected
    ]
    if meta.leaks:
        share = meta.leaks / (meta.leaks + meta.splits["train"])
        problems.append(
            f"{meta.leaks:,} of train ({share:.0%}) repeat held-out records, and would be left out"
        )
    if meta.copies.leaked:
        problems.append(meta.copies.leak_line)
    if meta.images.in_two_splits:
        first = meta.images.in_two_splits_first[0]
        problems.append(f"{plural(meta.images.in_two_splits, 'image')} in two splits, like {first}")
    return problems


def _clip_problems(run: Run) -> list[str]:
    try:
        checked_clips(run.settings, run.store("sample/images"))
    except UserError as error:
        return [f"{STOPS}{error}"]
    return []


def _token_problems(tokens: Store[TokeniseMeta], records: Store[Any]) -> list[str]:
    problems = []
    if failed := tokens.failures():
        shard, at = records.locate(first := min(failed))
        origin = origin_at(records.read(shard, "origins.arrow"), at)
        problems.append(f"{len(failed):,} that cannot be tokenised, like {origin}: {failed[first]}")
        problems += objective_hints(failed, len(records))
    problems += [STOPS + question for question in tokens.meta.questions]
    return problems + [f"{STOPS * tally.is_loss}{tally.line}" for tally in tokens.meta.findings]


def _lengths(tokens: Store[TokeniseMeta]) -> list[str]:
    lengths = np.concatenate([_longest_sequences(tokens, at) for at in range(len(tokens.shards))])
    if not len(lengths := np.delete(lengths, list(tokens.failures()))):
        return []
    marks = np.percentile(lengths, list(PERCENTILES.values()), method="inverted_cdf")
    spread = dict(zip(PERCENTILES, map(int, marks), strict=True))
    unit = "a record" if OBJECTIVES[tokens.meta.objective].packs else "a record's longest sequence"
    lines = ["", f"Text tokens in {unit}, by {tokens.meta.name}"]
    lines.append("  " + ", ".join(f"{name} {length:,}" for name, length in spread.items()))
    lines.append(f"  text_max_len: {max(spread['99%'], 1)} would keep 99% whole")
    context = tokens.meta.profile.context
    if context and (over := np.count_nonzero(lengths > context)):
        lines.append(f"  {over:,} above the model's context of {context:,}")
    return lines


def _preview(run: Run, meta: SampleMeta) -> list[str]:
    """What the filters and de-duplication would leave out, with the text of some."""
    counts, has_filters = meta.records, run.settings.has_filters or bool(meta.filtered)
    if not (has_filters or run.settings.sample.dedup):
        return []
    is_sample = has_filters and counts.not_sampled > 0
    seen = counts.read - counts.rejected - (counts.not_sampled if is_sample else 0)
    lines = ["", f"Filters and duplicates, in {'a sample of ' if is_sample else ''}{plural(seen, 'record')}"]
    for one in meta.filtered:
        lines.append(f"  {one.name} would drop {one.count:,} ({one.count / seen:.1%})")
        lines += [
            f"    {shown.origin} ({shown.detail}): {_shortened(shown.text)}" for shown in one.examples[:SHOWN]
        ]
    if has_filters and not meta.filtered:
        lines.append("  the filters would drop none")
    if meta.rewritten:
        lines.append(f"  filter.steps would rewrite {meta.rewritten:,}")
    if run.settings.sample.dedup:
        unseen = ", and more that repeat records outside the sample" if is_sample else ""
        lines.append(f"  sample.dedup would drop {counts.duplicates - meta.leaks:,}{unseen}")
    return lines


def _shortened(text: str) -> str:
    return text[:WIDTH].replace("\n", "\\n") + ("..." if len(text) > WIDTH else "")


def _longest_sequences(tokens: Store[TokeniseMeta], shard: int) -> Array:
    """For each record, the length that text_max_len is held against."""
    if "sequences.npy" not in tokens.shards[shard].files:
        return tokens.ragged(shard, "ids").lengths
    sequences = tokens.ragged(shard, "sequences")
    return np.maximum.reduceat(sequences.values[:, 0], sequences.offsets[:-1])


def _shown(records: Store[RecordsMeta], entry: int) -> list[str]:
    """The end of a prompt, and then the start of each sequence."""
    shard, at = records.locate(entry)
    (record,) = records.read(shard, "records.arrow").slice(at, 1).to_pylist()
    kind, sequences = Kind(record["kind"]), decode_sequences(record["kind"], record["text"], record["images"])
    roles, first = OBJECTIVES[records.meta.objective].named(kind, sequences), sequences[0]
    if first.prompt and roles and kind != Kind.CLASSIFIED:
        texts = list(map(_turn_line, first.turns[: first.prompt][-2:]))
        label = "" if first.label is None else f" (label {str(first.label).lower()})"
        texts += [
            _turn_line(one.turns[one.prompt], role + label)
            for role, one in zip(roles, sequences, strict=True)
        ]
    elif first.turns:
        texts = list(map(_turn_line, first.turns[-TURNS:] if roles else first.turns[:TURNS]))
    else:
        texts = [f"{role}: {marked_text(one.parts)}" for role, one in zip(roles, sequences, strict=False)]
    origin = origin_at(records.read(shard, "origins.arrow"), at)
    media = Counter(medium_of(digest).media for digest in dict.fromkeys(record["images"])) or {"image": 0}
    heading = f"  {origin}: {kind.name.lower()}, " + ", ".join(
        plural(count, MODALITIES[one].noun) for one, count in media.items()
    )
    heading += f", label {_shortened(str(first.label))}" if kind == Kind.CLASSIFIED else ""
    return [heading, *(f"    {_shortened(text)}" for text in texts[:TURNS] or [first.text] if text)]


def _turn_line(turn: Turn, speaker: str = "") -> str:
    return (
        f"{speaker or turn.role}{' (not supervised)' if turn.supervised is False else ''}: "
        + ("<reasoning>" if turn.reasoning else "")
        + marked_text(turn.parts)
        + "".join(f"<calls {call.name}>" for call in turn.calls)
    )
