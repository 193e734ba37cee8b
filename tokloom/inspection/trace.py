"""`tokloom show` for a record by its name and for a training step, and the hits of `tokloom find`."""

from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
from rich.text import Text

from tokloom.core.config import read_mapping
from tokloom.core.errors import UserError, plural, some
from tokloom.dataset.examples import Examples, checked_split
from tokloom.dataset.rows import rows_of
from tokloom.dataset.steps import History, Pass, State, Visit
from tokloom.inspection import show
from tokloom.inspection.diff.summary import opening
from tokloom.inspection.find import Hit
from tokloom.inspection.records import NOT_SAMPLED, LeftOut, Name
from tokloom.inspection.show import View
from tokloom.inspection.source_records import SourceTexts
from tokloom.report.tokens import visible, words
from tokloom.store.record import Origin

VISITS = 12  # of one hit, in the terminal
CHARACTERS = 4  # of a text, for each token that --limit allows
SAVE = "save one with json.dump(loader.state_dict(), file)"


def open_history(dataset: Examples, path: Path) -> History:
    """`dataset` has all splits."""
    try:
        state = msgspec.convert(read_mapping(path), State)
    except (UserError, msgspec.ValidationError) as error:
        problem = "not a loader's state as JSON" if path.is_file() else "no such file"
        raise UserError(f"{path}: {problem}; {SAVE}") from error
    if state.data != dataset.pack.digest:
        raise UserError(
            f"{path}: saved with other data than {dataset.stores.folder}; give the result that was trained on"
        )
    if state.step is None:
        raise UserError(
            f"{path}: this run began with a tokloom that did not count its steps; use a state of a newer run"
        )
    own = Examples(dataset.stores, dataset.pack, checked_split(state.split), source=state.source)
    rows = rows_of(own)
    for one in (*state.passes, Pass.of(state, state.epoch, state.row, state.row, 0)):
        if (
            not (0 <= one.start <= one.stop <= len(rows) and one.steps <= one.stop - one.start)
            or min(one.batch_size, one.world_size) < 1
        ):
            raise UserError(f"{path}: its numbers do not fit together; {SAVE}")
    return History(rows, state)


class Served(NamedTuple):
    """A record, or a piece of one, in a step."""

    visit: Visit
    record: int
    start: int  # its tokens in the record
    stop: int


def served(history: History, step: int) -> Iterator[Served]:
    dataset, plan = history.rows.dataset, history.holders.plan
    for visit in history.step(step):
        for record, start, stop in plan.entry(visit.row).tolist():
            span = (
                (start, stop)
                if dataset.stores.objective.packs
                else (0, int(dataset.pack_array("lengths")[record]))
            )
            yield Served(visit, record, *span)


def piece_opening(dataset: Examples, record: int, start: int, stop: int) -> str:
    """The start of a record's text or, for a later piece of a document, of that piece."""
    if not start or len(dataset.media_entries.entry(record)):
        return opening(dataset, record)
    ids, labels = dataset.stretch(record, start, min(stop, start + 30))
    return "…" + "".join(word.text for word in words(dataset, ids, labels, [], len(ids))) + "…"


def step(history: History, number: int) -> View:
    dataset, pieces, taken = history.rows.dataset, list(served(history, number)), history.state.step or 0
    facts, lines = [], [f"step {number:,}: epoch {pieces[0].visit.epoch}, {plural(len(pieces), 'example')}"]
    if number >= taken:
        lines[0] += f"; the state ends before step {taken:,}, so this holds if the run went on unchanged"
    for visit, own in groupby(pieces, lambda piece: piece.visit):
        lines += [f"rank {visit.rank}, row {visit.row}"] if dataset.stores.objective.packs else []
        for _, record, start, stop in own:
            origin, length = dataset.stores.origin(record), int(dataset.pack_array("lengths")[record])
            facts.append(
                {
                    "origin": origin._asdict(),
                    **visit._asdict(),
                    "start": start,
                    "stop": stop,
                    "is_ahead": number >= taken,
                }
            )
            size = (
                plural(length, "token") if stop - start == length else f"tokens {start}:{stop} of {length:,}"
            )
            lead = "  " if dataset.stores.objective.packs else f"rank {visit.rank}: "
            lines.append(f"{lead}{origin}, {size}: {piece_opening(dataset, record, start, stop)}")
    return View(facts, lines)


class Explained(NamedTuple):
    """A record that was left out, and what it matched."""

    origin: Origin
    why: LeftOut
    text: str | None
    repeated: str | None  # the text of `why.repeats`
    problem: str  # why a text is missing


def explained(texts: SourceTexts, origin: Origin, why: LeftOut) -> Explained:
    found, problem = list[str | None](), ""
    for own in (origin, why.repeats):
        try:
            found.append(own and texts.text(own))
        except UserError as error:
            found, problem = [*found, None], str(error)
    return Explained(origin, why, found[0], found[1], problem)


def locate(texts: SourceTexts, name: Name) -> list[int] | Origin:
    """The entries of that name, or else the origin of a record that was not sampled."""
    records = texts.records
    if entries := records.named(name):
        return entries
    if records.not_sampled and (found := texts.read(name)):
        return found[0]
    raise records.missing(name)


def record(texts: SourceTexts, name: Name, position: int | None, limit: int) -> View:
    """The first record of that name, with all of its examples."""
    records, dataset, found = texts.records, texts.records.dataset, locate(texts, name)
    if isinstance(found, Origin):
        return _left_out(explained(texts, found, NOT_SAMPLED), None, limit)
    entry, others = found[0], list(map(records.origin, found[1:]))
    if why := records.left_out(entry):
        facts, lines = _left_out(explained(texts, records.origin(entry), why), records.split(entry), limit)
    else:
        first = dataset.index_of(entry)
        count = 1 if position is not None else int(dataset.counts(np.array([entry]))[0])
        views = [show.example(dataset, first + at, position, limit) for at in range(count)]
        facts = views[0].facts | {"left_out": None, "later_examples": [view.facts for view in views[1:]]}
        lines = [line for view in views for line in view.lines]
    if others:
        named = (f"{one.file}[{one.index}] of {one.source}" for one in others)
        lines = [*lines, f"{name} also names {some(named)}"]
    return View(facts | {"others": [one._asdict() for one in others]}, lines)


def _why_facts(why: LeftOut) -> dict[str, Any]:
    return {
        "left_out": why.fate,
        "reason": why.reason,
        "repeats": why.repeats and why.repeats._asdict(),
        "item": why.item,
    }


def _left_out(one: Explained, split: str | None, limit: int) -> View:
    def quoted(text: str | None) -> list[str]:
        most = CHARACTERS * limit
        more = [f"… and {plural(len(text) - most, 'more character')}"] if text and text[most:] else []
        return [f"  {line}" for line in text[:most].split("\n") + more] if text else []

    facts = {"origin": one.origin._asdict(), "split": split, **_why_facts(one.why), "text": one.text}
    lines = [f"{one.origin}: left out, {one.why}", *quoted(one.text)]
    if one.why.repeats:
        facts["repeated_text"] = one.repeated
        lines += [f"it repeats {one.why.repeats}", *quoted(one.repeated)]
    if one.why.item:
        lines += ["the benchmark's item", *quoted(one.why.item)]
    return View(facts, lines + ([f"its text cannot be shown: {one.problem}"] if one.problem else []))


def hit_facts(dataset: Examples, hit: Hit, visits: list[Visit] | None) -> dict[str, Any]:
    facts: dict[str, Any] = {"origin": hit.origin._asdict(), "split": hit.split, "supervised": hit.supervised}
    facts |= {"match": hit.context.match, "context": "".join(hit.context)}
    if hit.left_out:
        facts |= _why_facts(hit.left_out)
    elif hit.span:
        facts |= {
            "sequence": hit.sequence,
            "role": _role(dataset, hit),
            "start": hit.span[0],
            "stop": hit.span[1],
        }
    if visits is not None:
        facts |= {
            "steps": sorted({visit.step for visit in visits}),
            "visits": [one._asdict() for one in visits],
        }
    return facts


def _role(dataset: Examples, hit: Hit) -> str | None:
    if hit.entry is None or hit.left_out or dataset.stores.objective.packs:
        return None
    return dataset.roles(hit.entry)[hit.sequence]


def hit_line(dataset: Examples, hit: Hit, visits: list[Visit] | None) -> Text:
    traits = [hit.split, _role(dataset, hit), "supervised" if hit.supervised else "not supervised"]
    traits += [f"in its example {hit.sequence + 1}"] if hit.sequence and not traits[1] else []
    if visits is not None:
        steps = [str(step) for step in sorted({visit.step for visit in visits})]
        traits.append(f"step{'s' * (len(steps) > 1)} {some(steps, VISITS)}" if steps else "in no step yet")
    said = f"left out, {hit.left_out}"[:200] if hit.left_out else ", ".join(filter(None, traits))
    before, match, after = map(visible, hit.context)
    heading = (visible(str(hit.origin)), "cyan"), (f" ({visible(said)}) ", "dim")
    return Text.assemble(*heading, before, (match, "bold red"), after)
