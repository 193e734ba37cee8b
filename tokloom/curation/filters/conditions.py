"""`filter.where`: conditions on a row's columns. They are parsed, and never run as code."""

import operator
import re
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import msgspec

from tokloom.core.errors import UserError
from tokloom.core.settings import FilterSettings
from tokloom.curation.batch import Filter, RecordBatch, RowError
from tokloom.sources.fields.paths import split_off

Value = str | int | float | bool | None

ORDERS: dict[str, Any] = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
FORM = "write COLUMN OPERATOR VALUE, such as score >= 0.3, with ==, !=, <, <=, >, >=, in, not in or contains"

_QUOTED = r""""[^"]*"|'[^']*'"""
_VALUE = rf"{_QUOTED}|[\w.:/@+-]+"
_CONDITION = re.compile(
    rf"""\s*(?P<column>{_QUOTED}|[^<>=!"'()]+?)
    (?:\s*(?P<sign>[<>=!]=|[<>=])\s*|\s+(?P<word>(?:not\s+)?(?:in|contains))(?:\s+|(?=\[)))
    (?:(?P<value>{_VALUE})|\[\s*(?P<values>(?:{_VALUE})(?:\s*,\s*(?:{_VALUE}))*)\s*\])\s*""",
    re.VERBOSE,
)
_INTEGER, _DECIMAL = re.compile(r"[-+]?[0-9]{1,300}"), re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_DRESSED = re.compile(r"\W*\d[\d\W]*")  # a number with commas, spaces, a currency or a per cent sign
_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_WORDS: dict[str, Value] = {"true": True, "false": False, "null": None}
_TRUTHS = dict.fromkeys(("true", "yes", "1"), True) | dict.fromkeys(("false", "no", "0"), False)


class Condition(NamedTuple):
    text: str  # as the user wrote it
    column: str
    operator: str  # one of ORDERS, `in` or `contains`
    values: tuple[Value, ...]
    negated: bool

    def holds(self, cell: Any) -> bool:
        """A cell is read as what it is compared with, since every cell of a CSV file is a string."""
        value = self.values[0]
        if self.operator in ORDERS:
            converted = _like(value, cell)
            return converted is not None and ORDERS[self.operator](converted, _like(value, value))
        if self.operator == "in":
            return any(_equal(value, cell) for value in self.values) != self.negated
        if isinstance(cell, list):
            return any(_equal(value, item) for item in cell) != self.negated
        return (isinstance(cell, str) and str(value) in cell) != self.negated


def parse_condition(text: str) -> Condition:
    match = _CONDITION.fullmatch(text)
    if not match or bool(match["values"]) != (match["word"] or "").endswith("in"):
        fix = FORM
        if re.search(r"(?i)\s(and|or)\s|&|\|", text):
            fix = "give each condition an entry of its own, since all must hold; for a choice, use in [a, b]"
        elif re.search(r"[<>=]\s*\w+\s+\w", text):
            fix = "put a value with spaces in quotes"
        raise UserError(f"filter.where: cannot read `{text}`; {fix}")
    name = match["sign"] or match["word"].split()[-1]
    values = tuple(map(_literal, re.findall(_VALUE, match["values"] or match["value"])))
    is_word = isinstance(values[0], str) and (match["value"] or "")[:1].isalpha()
    if name in ORDERS and (is_word or isinstance(values[0], bool | None)):
        raise UserError(f"filter.where: `{text}` has no order; compare with a number, a date or quoted text")
    negated = name == "!=" or (match["word"] or "").startswith("not")
    name = name if name in (*ORDERS, "contains") else "in"
    return Condition(" ".join(text.split()), match["column"].strip("\"'"), name, values, negated)


def _literal(word: str) -> Value:
    if word[0] in "\"'":
        return word[1:-1]
    number = _number(word)
    return _WORDS.get(word.lower(), word) if number is None else number


def _number(text: str) -> int | float | None:
    return int(text) if _INTEGER.fullmatch(text) else float(text) if _DECIMAL.fullmatch(text) else None


def _like(value: Value, cell: Any) -> Any:
    """The cell as the same type as the value, or None if it is no such thing. Raises for two readings."""
    if not isinstance(cell, str | int | float):
        return None
    word = cell.strip() if isinstance(cell, str) else str(cell).lower()
    if isinstance(value, bool):
        return _TRUTHS.get(word.lower())
    if isinstance(value, str) and _DATE.match(value):
        if not _DATE.match(word) and any(map(str.isdigit, word)):
            raise ValueError(f"{word[:40]}, which is no ISO date; for filter.where, save dates as YYYY-MM-DD")
        return word.replace(" ", "T")[: len(value)] if _DATE.match(word) else None
    if isinstance(value, str):
        return word or None
    number = int(cell) if isinstance(cell, bool) else _number(word)
    if number is None and _DRESSED.fullmatch(word):
        raise ValueError(f"{word[:40]}, which is no plain number; for filter.where, save numbers as 1234.5")
    return number


def _equal(value: Value, cell: Any) -> bool:
    return cell in (None, "") if value in (None, "") else bool(_like(value, cell) == _like(value, value))


def condition_filters(settings: FilterSettings) -> Iterator[Filter]:
    for one in map(parse_condition, dict.fromkeys(settings.where)):
        yield Filter(f"where {one.text}", partial(_failures, one), list, repr(one), column=one.column)


def _failures(condition: Condition, batch: RecordBatch) -> list[str | None]:
    cells = (split_off(row, condition.column)[0] if type(row) is dict else None for row in batch.parsed.rows)
    return [_failure(condition, at, cell) if batch.wanted[at] else None for at, cell in enumerate(cells)]


def _failure(condition: Condition, row: int, cell: Any) -> str | None:
    """Shows the cell of a record that fails."""
    try:
        if condition.holds(cell):
            return None
    except ValueError as error:
        raise RowError(row, f"{condition.column} is {error}") from None
    if cell in (None, ""):
        return "no value"
    return (cell if isinstance(cell, str) else msgspec.json.encode(cell).decode())[:80]
