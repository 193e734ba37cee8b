"""The account of what was left out: a line for each record, the reasons grouped, and the unused fields."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO

import msgspec
import pyarrow as pa
from msgspec import Struct

from tokloom.core.errors import UserError, plural, printable
from tokloom.core.settings import SampleSettings
from tokloom.store.record import Origin
from tokloom.store.writer import HashedFile

SHOWN_FIELDS = 50  # in the terminal; the manifest has them all
KEEP_OR_IGNORE = "source.keep carries a field along, and source.ignore leaves it out"
EMPTY_ROW = "empty row"  # of a table; nothing is lost or damaged
_KINDS = ("image", "video", "audio")
_OTHER_TEMPLATE = "change the conversation, or name another template in tokenise.chat_template"
# The kinds of reason that a sound record can have, each with the fix unless the reason gives one itself.
# All other reasons are damage.
UNSUPPORTED = {
    "unknown role": "rename it to system, user, assistant or tool",
    "unknown split": "rename it to train, val or test",
    "unsupported content": "take that out of the record",
    "unsupported image": "",
    "a Git LFS pointer": "",
    "unsupported codec": "",
    **{f"{kind} is a URL": "" for kind in _KINDS},
    **{f"{kind} outside the data folder": "copy or link it in there" for kind in _KINDS},
    "a video without sound": "set video.sound to false, or give that video an <audio> right after it",
    "videos of different lengths": "set video.max_frames to the fewer",
    "no language": "give the records a column `language`, or set audio.language, such as to en",
    "unknown language": "correct it, or set audio.language",
    "two readings": "",
    "not one prompt": "",
    "not one answer": "",
    "record too large": "split it",
    "holds a noncharacter that tokloom reserves": "take that out of the record",
    "the chat template refused it": _OTHER_TEMPLATE,
    "the chat template lost an image": _OTHER_TEMPLATE,
    "the chat template lost a clip": _OTHER_TEMPLATE,
    "the chat template rewrites other turns, so a flagged turn cannot be found": _OTHER_TEMPLATE,
    "the chat template rewrites earlier answers": "to train on each side's last, set tokenise.train_on: last",
    "the model's processor refused it": "change the image or the clip",
}


def origin_at(origins: pa.Table, row: int) -> Origin:
    return Origin(*(origins[name][row].as_py() for name in Origin._fields))


def origins_in(origins: pa.Table) -> Iterator[Origin]:
    return map(Origin, *(origins[name].to_pylist() for name in Origin._fields))


def listed_line(origin: Origin, **more: Any) -> bytes:
    return msgspec.json.encode(origin._asdict() | more) + b"\n"


class Reason(Struct, frozen=True):
    """Records that were left out for one kind of reason, and the first of them."""

    reason: str
    count: int
    first: str


def listing(reasons: list[Reason]) -> str:
    """The commonest reasons, each on a new indented line."""
    return "".join(f"\n  {reason.count:,} like {reason.first}" for reason in reasons[:5])


class UnusedField(Struct, frozen=True):
    """A column, turn key or part key that is neither used, kept nor ignored. None of its values is stored."""

    name: str
    count: int  # of its values that are not empty
    first: str  # where its first prose is, or else its first value
    advice: str
    is_content: bool = msgspec.field(name="warning")  # it holds prose or images, not ids, scores or URLs
    is_needed: bool = False  # without it the records may be wrong, so it stops a run

    @property
    def finding(self) -> str:
        return f"{self.first}: {self.name} is not used ({plural(self.count, 'value')})"


def refuse_needed(fields: list[UnusedField]) -> None:
    if needed := [field for field in fields if field.is_needed]:
        others = ", ".join(field.name for field in needed[1:SHOWN_FIELDS])
        more = f". The same holds for {others}" if others else ""
        raise UserError(f"{needed[0].finding}, and training may need it; {needed[0].advice}{more}")


def unused_lines(fields: list[UnusedField], fix: str = KEEP_OR_IGNORE) -> list[str]:
    """A line for each field with content, and one for all ids, scores and URLs."""
    content = [field for field in fields if field.is_content][:SHOWN_FIELDS]
    lines = [f"{field.finding}; {field.advice}" for field in content]
    if others := [f"{field.name} ({field.count:,})" for field in fields if field not in content]:
        more = f" and {len(others) - SHOWN_FIELDS:,} more" if len(others) > SHOWN_FIELDS else ""
        lines.append(f"not used: {', '.join(others[:SHOWN_FIELDS])}{more}; {fix}")
    return lines


def skipped_lines(source: str, skipped: Mapping[str, str]) -> bytes:
    """For skipped.jsonl, from each file's reason."""
    rows = (
        {"source": source, "file": printable(file), "reason": printable(why)} for file, why in skipped.items()
    )
    return b"".join(msgspec.json.encode(row) + b"\n" for row in rows)


def check_reasons(reasons: list[Reason], read: int, settings: SampleSettings) -> None:
    """Stop for any sound record that cannot be read, and for too many damaged ones."""
    for reason in reasons if settings.unsupported == "stop" else ():
        if reason.reason in UNSUPPORTED:
            fixes = "; ".join(
                filter(
                    None,
                    [UNSUPPORTED[reason.reason], "to leave such records out, set sample.unsupported: drop"],
                )
            )
            raise UserError(f"{plural(reason.count, 'record')} cannot be read, like {reason.first}; {fixes}")
    damaged = [reason for reason in reasons if reason.reason not in (*UNSUPPORTED, EMPTY_ROW)]
    bad, limit = sum(reason.count for reason in damaged), settings.max_rejected
    if bad > limit * read:
        raise UserError(
            f"{bad:,} of {read:,} records are bad, more than the {limit * 100:g}% that sample.max_rejected "
            f"allows; fix them, or raise it{listing(damaged)}"
        )


class Ledger:
    """Writes rejected.jsonl or dropped.jsonl, and remembers only the count and first case of each kind."""

    def __init__(self, file: BinaryIO | HashedFile | None = None) -> None:
        self._file = file
        self._counts: Counter[str] = Counter()
        self._first: dict[str, str] = {}

    def __len__(self) -> int:
        return self._counts.total()

    def add(self, origin: Origin, reason: str) -> None:
        if self._file:
            self._file.write(listed_line(origin, reason=reason))
        kind = reason.partition(": ")[0]
        self._counts[kind] += 1
        self._first.setdefault(kind, f"{origin}: {reason[:300]}")

    def extend(self, other: "Ledger") -> None:
        """Add the account that a worker made of later records."""
        self._counts += other._counts
        self._first = other._first | self._first

    @property
    def reasons(self) -> list[Reason]:
        """Commonest first."""
        return [Reason(kind, count, self._first[kind]) for kind, count in self._counts.most_common()]

    def listing(self) -> str:
        return listing(self.reasons)
