"""The account of what was left out: a line for each record, the reasons grouped, and the unused fields."""

from collections import Counter
from typing import BinaryIO

import msgspec
import pyarrow as pa
from msgspec import Struct

from tokloom.core.errors import UserError
from tokloom.core.wording import plural
from tokloom.store.record import Origin

SHOWN_FIELDS = 50  # in the terminal; the manifest has them all
KEEP_OR_IGNORE = "source.keep carries a field along, and source.ignore leaves it out"


def origin_at(origins: pa.Table, row: int) -> Origin:
    return Origin(*(origins[name][row].as_py() for name in Origin._fields))


class Reason(Struct, frozen=True):
    """Records that were left out for one kind of reason, and the first of them."""

    reason: str
    count: int
    first: str


def listing(reasons: list[Reason]) -> str:
    """The commonest reasons, each on a new indented line."""
    return "".join(f"\n  {reason.count:,} like {reason.first}" for reason in reasons[:5])


class UnusedField(Struct, frozen=True):
    """A column, turn key or part key that holds content, and is neither used, kept nor ignored."""

    name: str
    count: int  # of its values that are not empty
    example: str
    first: str  # where the example is
    advice: str
    warning: bool  # it holds prose or images, not ids, scores or URLs

    @property
    def finding(self) -> str:
        return f'{self.first}: {self.name} is not used ({plural(self.count, "value")}, like "{self.example}")'


def warning_lines(fields: list[UnusedField]) -> list[str]:
    warned = [field for field in fields if field.warning]
    lines = [f"{field.finding}; {field.advice}" for field in warned[:SHOWN_FIELDS]]
    if rest := warned[SHOWN_FIELDS:]:
        lines.append(f"{plural(len(rest), 'more field')} with content not used, such as {rest[0].name}")
    return lines


def quiet_lines(fields: list[UnusedField], fix: str = KEEP_OR_IGNORE) -> list[str]:
    """One line for all ids, scores and URLs, if there are any."""
    quiet = [
        f'{field.name} ({field.count:,} like "{field.example}")' for field in fields if not field.warning
    ]
    more = f" and {len(quiet) - SHOWN_FIELDS:,} more" if len(quiet) > SHOWN_FIELDS else ""
    return [f"not used: {', '.join(quiet[:SHOWN_FIELDS])}{more}; {fix}"] if quiet else []


class Ledger:
    """Writes rejected.jsonl or dropped.jsonl, and remembers only the count and first case of each kind."""

    def __init__(self, file: BinaryIO | None = None) -> None:
        self._file = file
        self._counts: Counter[str] = Counter()
        self._first: dict[str, str] = {}

    def __len__(self) -> int:
        return self._counts.total()

    def add(self, origin: Origin, reason: str) -> None:
        if self._file:
            self._file.write(msgspec.json.encode({**origin._asdict(), "reason": reason}) + b"\n")
        kind = reason.partition(": ")[0]
        self._counts[kind] += 1
        self._first.setdefault(kind, f"{origin}: {reason[:300]}")

    def extend(self, other: "Ledger", lines: bytes) -> None:
        """Add the account that a worker made of later records, and the lines that it wrote."""
        if self._file:
            self._file.write(lines)
        self._counts += other._counts
        self._first = other._first | self._first

    @property
    def reasons(self) -> list[Reason]:
        """Commonest first."""
        return [Reason(kind, count, self._first[kind]) for kind, count in self._counts.most_common()]

    def listing(self) -> str:
        return listing(self.reasons)

    def check_share(self, bad: int, read: int, limit: float, key: str) -> None:
        if bad > limit * read:
            raise UserError(
                f"{bad:,} of {read:,} records are bad, more than the {limit * 100:g}% that {key} allows; "
                f"fix them, or raise it{self.listing()}"
            )
