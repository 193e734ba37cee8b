"""What needs the user's attention, with the parameter that fixes it. Lost content and leaks come first."""

from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

from tokloom.core.errors import plural
from tokloom.core.settings import FilterSettings
from tokloom.dataset.examples import Examples
from tokloom.report.statistics import Statistics
from tokloom.store.ledger import SHOWN_FIELDS, Reason

# The shares from which a warning is given.
TRUNCATED, UNKNOWN, LOST, UNSUPERVISED, PADDING, FILTERED = 0.1, 0.01, 0.02, 0.02, 0.3, 0.5
FEW_ROWS = 10  # below this the last row's padding dominates, and no parameter would help


class Advice(NamedTuple):
    finding: str
    key: str  # the parameter to change
    cure: str  # the fix, under the name that `show --json` gives it


def warnings(dataset: Examples, counted: Statistics) -> list[Advice]:
    return list(
        chain(
            _lost_content(dataset, counted),
            _leaks(dataset),
            _useless_tokens(dataset, counted),
            _lost_records(dataset),
            _packing(dataset),
        )
    )


def _from_share(least: float, count: int, total: int, what: str, key: str, fix: str) -> Iterator[Advice]:
    if count and count >= least * total:
        yield Advice(f"{count:,} of {total:,} ({count / total:.0%}) {what}.", key, fix)


def _lost_content(dataset: Examples, counted: Statistics) -> Iterator[Advice]:
    sampled, totals, fix = dataset.stores.sample.meta, counted.totals, "raise it, or set null"
    for field in sampled.unused_content()[:SHOWN_FIELDS]:
        yield Advice(f"{field.finding}.", "source", field.advice)
    for tally in dataset.stores.tokens.meta.findings:
        if tally.is_dropped:
            yield Advice(f"{tally.finding}.", tally.fix[0], f"set it to {tally.fix[1]}")
    what = "examples have a truncated answer: its end is missing, or all of it"
    yield from _from_share(0, totals["truncated_answers"], counted.placed.total(), what, "text_max_len", fix)
    cut, truncated, uncut = totals["cut"], totals["truncated"], totals["tokens"] + totals["cut"]
    if truncated >= TRUNCATED * sampled.records.kept or cut >= TRUNCATED * uncut:
        what = f"text tokens were cut off, in {plural(truncated, 'record')}"
        yield from _from_share(0, cut, uncut, what, "text_max_len", fix)


def _leaks(dataset: Examples) -> Iterator[Advice]:
    sampled = dataset.stores.sample.meta
    copies, images, held_out = sampled.copies, sampled.images, sampled.records.kept - sampled.splits["train"]
    what = f"val and test records are in train too, such as {copies.first_leaked}"
    fix = "set it to false, which leaves the training records out"
    yield from _from_share(0, copies.leaked, held_out, what, "sample.allow_leaks", fix)
    if dataset.stores.tokens.meta.objective != "contrastive":  # whose negatives are other records' positives
        what = "images are in two splits"
        yield from _from_share(0, images.in_two_splits, images.distinct, what, "sample.allow_leaks", fix)


def _useless_tokens(dataset: Examples, counted: Statistics) -> Iterator[Advice]:
    unknown = sum(shard.summary.get("unknown", 0) for shard in dataset.stores.tokens.shards)
    what, fix = "text tokens are the unknown token", "choose one whose vocabulary covers this text"
    yield from _from_share(UNKNOWN, unknown, counted.totals["tokens"], what, "tokenise.tokenizer", fix)
    unsupervised, examples = counted.totals["unsupervised"], counted.placed.total()
    what, fix = "examples have nothing supervised", "give those records text, or set it to true"
    yield from _from_share(UNSUPERVISED, unsupervised, examples, what, "pack.append_eos", fix)


def _lost_records(dataset: Examples) -> Iterator[Advice]:
    sampled = dataset.stores.sample.meta
    records = sampled.records
    for dropped in dataset.pack.meta.dropped[:5]:
        key, fix = _drop_fix(dropped, dataset.stores.objective.packs)
        yield from _from_share(
            LOST, dropped.count, records.kept, f"records were dropped: {dropped.reason}", key, fix
        )
    what, fix = "records were rejected", "check its format and fields against sample/rejected.jsonl"
    yield from _from_share(LOST, records.rejected, records.read, what, "source", fix)
    for filtered in (one for one in sampled.filtered if not one.name.startswith("exclude ")):
        name = filtered.name.partition(" ")[0]
        key = f"filter.{name if name in FilterSettings.__struct_fields__ else 'steps'}"
        what, fix = f"records were filtered by {filtered.name}", "check its examples, and loosen it if needed"
        yield from _from_share(FILTERED, filtered.count, records.read, what, key, fix)


def _packing(dataset: Examples) -> Iterator[Advice]:
    packed, stores = dataset.pack.meta, dataset.stores
    for finding, key in packed.overused():
        yield Advice(f"{finding}.", key, "change it, or add data")
    may_pack = stores.profile.is_packable and stores.objective.packs and not dataset.layout.processed
    may_pack &= stores.clip_model is None or stores.clip_model.packing == "known"
    if packed.padding >= PADDING and packed.rows >= FEW_ROWS and may_pack:
        key, fix = "pack.strategy", "try best"
        if dataset.settings.strategy in ("best", "concat"):
            key, fix = "pack.max_len", "raise it, or pack.max_images"
        yield Advice(f"{packed.padding:.0%} of all positions are padding.", key, fix)


def _drop_fix(dropped: Reason, packs: bool) -> tuple[str, str]:
    reason = dropped.reason
    if reason.startswith(("an image longer", "an image or clip longer")):
        return "image_max_len", "lower it or video.max_frames, or raise pack.max_len"
    for key in ("pack.max_len", "pack.max_images"):
        if key in reason:
            return key, "raise it, or set pack.overflow: split" if packs else "raise it"
    if reason.startswith("prompt longer"):
        return "text_max_len", "raise it, or set null, since a prompt is never cut"
    if "text_max_len" in dropped.first:
        return "text_max_len", "raise it, so that an answer is left to supervise"
    if reason == "nothing to learn" and packs:
        fix = "set all, to supervise conversations that have no answer; or set objective: prompt"
        return "tokenise.train_on", fix
    if "template" in reason:
        return "tokenise.chat_template", "name one that takes these conversations"
    return "source", "fix the records in pack/dropped.jsonl"
