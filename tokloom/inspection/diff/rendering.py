"""A diff for people: as tables for the terminal, and as the same tables in Markdown for a pull request."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from rich import box
from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from tokloom.inspection.diff.summary import Difference, Listed, Name, Position, Summary
from tokloom.report.tokens import visible
from tokloom.store.record import Origin

VALUE_CHARACTERS = 300


class Quoted(str):
    """The user's text, which Markdown must not read as markup."""


class Section(NamedTuple):
    title: str
    header: tuple[str, ...]
    rows: list[tuple[str, ...]]


def as_text(summary: Summary) -> Iterator[RenderableType]:
    yield Text(f"A is {_name(summary.a)}, and B is {_name(summary.b)}.")
    yield from map(Text, counts(summary))
    for section in sections(summary):
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for name in section.header:
            table.add_column(name, overflow="fold")
        for row in section.rows:
            table.add_row(*map(Text, row))
        yield from (Text(), Text(section.title, "bold"), table)


def as_markdown(summary: Summary) -> str:
    lines = [
        "### tokloom diff",
        "",
        f"A is {_code(_name(summary.a))}, and B is {_code(_name(summary.b))}.",
        "",
    ]
    lines += [f"- {line}" for line in counts(summary)]
    for section in sections(summary):
        lines += ["", f"#### {section.title}", ""]
        for row in (section.header, ["---"] * len(section.header), *section.rows):
            cells = (_code(cell).replace("|", r"\|") if isinstance(cell, Quoted) else cell for cell in row)
            lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def _code(text: str) -> str:
    """A code span, in which no tag, link or @mention has an effect."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    gap = " " if text[:1] in "` " or text[-1:] in "` " else ""
    return f"{fence}{gap}{text}{gap}{fence}" if text else ""


def _name(side: Name) -> str:
    is_commit = not side.commit or side.commit.startswith(side.name)
    return visible(side.name) + ("" if is_commit else f" ({str(side.commit)[:7]})")


def counts(summary: Summary) -> Iterator[str]:
    if not (summary.added or summary.removed or summary.changed or summary.moved):
        yield f"No record differs: {summary.unchanged:,} unchanged."
        return
    yield (
        f"Records: {summary.added:,} added, {summary.removed:,} removed, {summary.changed:,} changed, "
        f"{summary.moved:,} moved between splits, {summary.unchanged:,} unchanged."
    )
    if summary.changed:
        aspects = (f"{name} in {count:,}" for name, count in summary.differs.items() if count)
        yield f"Changed: {', '.join(aspects)}."
    if summary.moved:
        yield f"Moved: {', '.join(f'{count:,} from {move}' for move, count in summary.moves.items())}."


def sections(summary: Summary) -> Iterator[Section]:
    for title, differences in (("Settings", summary.settings), ("Versions", summary.versions)):
        if differences:
            rows = [(Quoted(visible(key)), _value(one.a), _value(one.b)) for key, one in differences.items()]
            yield Section(title, ("Name", "A", "B"), list(rows))
    if summary.totals:
        yield Section(
            "Totals", ("Total", "A", "B", "Change"), [_total(*item) for item in summary.totals.items()]
        )
    for kind, listed in summary.records.items():
        if not listed:
            continue
        count = getattr(summary, kind)
        title = kind.capitalize() + (
            f": the first {len(listed):,} of {count:,}" if len(listed) < count else ""
        )
        if kind == "changed":
            yield Section(title, ("What", "A", "B"), [row for one in listed for row in _changed_rows(one)])
        else:
            yield Section(title, ("Record", "Split", "Text"), list(map(_record_row, listed)))


def _value(value: Any) -> Quoted:
    is_word = isinstance(value, str) and re.fullmatch(r"[^\W\d]\S*", value)
    text = value if is_word else json.dumps(value, ensure_ascii=False, default=str)
    return Quoted(visible(text[:VALUE_CHARACTERS]) + ("…" if len(text) > VALUE_CHARACTERS else ""))


def _total(name: str, total: Difference) -> tuple[str, ...]:
    return name, f"{total.a:,}", f"{total.b:,}", f"{total.b - total.a:+,}"


def _origin(position: Position) -> str:
    return visible(str(Origin(**position.origin)))


def _record_row(record: Listed) -> tuple[str, ...]:
    positions = [position for position in (record.a, record.b) if position]
    origin = _origin(positions[-1])
    if record.dropped:
        origin += f" (dropped from {'B' if record.a else 'A'}: {visible(record.dropped[:VALUE_CHARACTERS])})"
    return Quoted(origin), " to ".join(position.split for position in positions), Quoted(record.text)


def _changed_rows(record: Listed) -> Iterator[tuple[str, ...]]:
    yield "record", *(Quoted(f"{_origin(one)}, in {one.split}") for one in (record.a, record.b) if one)
    for aspect, (old, new) in record.excerpts.items():
        yield aspect, Quoted(old), Quoted(new)
