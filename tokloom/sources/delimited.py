"""Tables as text: CSV, TSV, and the caption lists of Flickr8k and Flickr30k.

The `csv` module lets one stray quote swallow the rows after it, and cannot say where a row ends without
building it. Here a quote opens a cell only if another closes that cell properly.
"""

import ast
import itertools
import re
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

from msgspec.structs import astuple, replace

from tokloom.core.errors import RecordError
from tokloom.core.terminal import plural
from tokloom.sources import plain
from tokloom.sources.fields import USUAL, plain_name
from tokloom.sources.jsons import parse_text
from tokloom.sources.layout import IMAGE_SUFFIXES, MAX_RECORD, End, Layout, Rows, is_image

DELIMITERS = {",": "comma", "\t": "tab", ";": "semicolon", "|": "bar", " ": "space"}
_TITLE_ROWS = 20
_NUMBERED = re.compile(rf"(\.(?:{IMAGE_SUFFIXES})(?:\.\d)?)#\d+\s*$", re.IGNORECASE)
_LIST = re.compile(r"""\[\s*(?:(?:"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+')\s*(?:,\s*|(?=\])))++\]""")


class _Grammar(NamedTuple):
    row: re.Pattern[bytes]
    open_row: re.Pattern[bytes]  # also takes a quoted cell that runs to the buffer's end
    cell: re.Pattern[str]


@cache
def _grammar(delimiter: str) -> _Grammar:
    mark = re.escape(delimiter)
    # A line that starts with an image's name and the delimiter is a row, whatever quote stands open.
    inside = rf'(?:[^"\n]++|""|\n(?![^\s"{mark}]{{1,255}}\.(?i:{IMAGE_SUFFIXES})(?:#\d+)?{mark}))*+'
    quoted = rf' *+"({inside})" *+(?={mark}|\r?\n|\r?\Z)'

    def row(cell: str) -> re.Pattern[bytes]:
        cell = rf"(?>{cell}\r?|[^{mark}\n]*+)"
        return re.compile(rf"{cell}(?:{mark}{cell})*+\n?".encode())

    cell = re.compile(rf"{mark}(?:{quoted}|([^{mark}]*+))")
    return _Grammar(row(quoted), row(rf' *+"{inside}\Z|{quoted}'), cell)


def ends(layout: Layout) -> End:
    grammar = _grammar(layout.delimiter)

    def end(buffer: bytes, start: int, final: bool) -> int:
        stop = plain.line_end(buffer, start, final)
        if stop < 0 or buffer.find(b'"', start, stop) < 0:
            return stop
        settled = final or len(buffer) - start > MAX_RECORD
        match = (grammar.row if settled else grammar.open_row).match(buffer, start)
        assert match
        return match.end() if final or match.end() < len(buffer) else -1

    return end if layout.quoted else plain.line_end


def _cells(text: str, layout: Layout) -> list[str]:
    text = text.removesuffix("\n").removesuffix("\r")
    if not layout.quoted or '"' not in text:
        cells = text.split(layout.delimiter, 1 if layout.delimiter == " " else -1)
        return [cell.strip() for cell in cells] if layout.padded else cells
    cells = []
    for match in _grammar(layout.delimiter).cell.finditer(layout.delimiter + text):
        if (cell := match[2]) is None:
            cells.append(match[1].replace('""', '"'))
        elif cell.lstrip().startswith('"') and cell.count('"') % 2:
            raise RecordError("malformed row: a quote is never closed")
        else:
            cells.append(cell.strip() if layout.padded else cell)
    return cells


class _Line(NamedTuple):
    number: int
    start: int
    cells: list[str] | RecordError


def _lines(content: bytes, layout: Layout) -> Iterator[_Line]:
    """The rows that are not blank."""
    end = ends(layout)
    number = start = 0
    while start < len(content):
        stop = end(content, start, True)
        try:
            cells = _cells(plain.decode(content[start:stop], layout), layout)
            if "".join(cells).strip(" \t\r\n\x1a\xa0"):
                yield _Line(number, start, cells)
        except RecordError as error:
            yield _Line(number, start, error)
        number += content.count(b"\n", start, stop)
        start = stop


def rows(content: bytes, layout: Layout) -> Rows:
    columns = layout.columns
    header = [name.strip() for name in columns]
    width = max((index for index, name in enumerate(header, 1) if name), default=0)
    for number, _, cells in _lines(content, layout):
        if isinstance(cells, RecordError):
            yield number, cells
        elif len(cells) < width or "".join(cells[width:]).strip():
            yield (
                number,
                RecordError(f"malformed row: {plural(len(cells), 'column')} where the table has {width}"),
            )
        elif cells[0].lstrip("\ufeff") == header[0] and cells[1:width] == header[1:width]:
            yield number, RecordError("malformed row: the header again")
        else:
            yield (
                number,
                dict(zip(columns[:width], map(_value, cells) if layout.expects else cells, strict=False)),
            )


def _value(cell: str) -> Any:
    """Beside images, a cell may be `name.jpg#0`, or a list as JSON or pandas writes it."""
    if cell.startswith("[") and _LIST.fullmatch(cell):
        with suppress(RecordError):
            return parse_text(cell)
        with suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
            return ast.literal_eval(cell)
    return _NUMBERED.sub(r"\1", cell) if "#" in cell else cell


class Guess(NamedTuple):
    names: int  # usual or given field names in the header
    has_images: bool
    regular: float  # the share of rows as wide as the table
    layout: Layout


def guess(head: bytes, layout: Layout, usual: str) -> Guess | None:
    """The likeliest way to read a file's start as a table. `usual` is the delimiter that wins a tie."""
    tried = (_guess(head, replace(layout, format="csv", delimiter=mark)) for mark in (usual, *DELIMITERS))
    return max(
        filter(None, tried), key=lambda found: (found.names, found.has_images, found.regular), default=None
    )


def _guess(head: bytes, layout: Layout) -> Guess | None:
    layout = replace(layout, quoted=_is_quoted(head, layout.delimiter))
    sample = itertools.islice(_lines(head[layout.skip :], layout), 200)
    lines = [(line, line.cells) for line in sample if isinstance(line.cells, list)]
    known = USUAL | {plain_name(name) for name in astuple(layout.fields) if name and not name.isdigit()}
    named = [
        sum(plain_name(cell) in known for cell in cells if len(cell) < 40) for _, cells in lines[:_TITLE_ROWS]
    ]
    pictured = [index for index, (_, cells) in enumerate(lines) if _image_columns(cells, layout)]
    has_images = (
        len(pictured) * 2 >= len(lines[pictured[0] :]) and pictured[0] <= _TITLE_ROWS if pictured else False
    )
    if not lines or (layout.delimiter == " " and not has_images):
        return None
    width = Counter(len(cells) for _, cells in lines[pictured[0] if has_images else 0 :]).most_common(1)[0][0]
    above = range(min(len(named), pictured[0] if has_images else len(named)))
    full = [
        index
        for index in above
        if len(lines[index][1]) == width and sum(map(bool, lines[index][1])) >= min(2, width)
    ]
    header = next((index for index in full if named[index]), None)
    if header is None and not (has_images and full):
        header = next((index for index in above if named[index]), None)
    if header is None and full:
        header = full[-1 if has_images else 0]
    body = lines[header + 1 :] if header is not None else lines[pictured[0] if has_images else 0 :]
    if header is None and width < 2 and not has_images:
        return None
    names = lines[header][1] if header is not None else [str(number + 1) for number in range(width)]
    columns: list[str] = []
    for name in names:
        columns.append(name.strip())
        while columns[-1] in columns[:-1]:
            columns[-1] += " "
    layout = replace(
        layout,
        columns=tuple(columns),
        padded=has_images or (len(names) > 1 and all(name.startswith(" ") for name in names[1:])),
        expects="captions" if has_images else "",
        skip=layout.skip + body[0][0].start if body else len(head),
        first_line=1 + (body[0][0].number if body else 0),
    )
    if header is not None:
        layout = _after(head, layout, lines[header][0], layout.skip - body[0][0].start if body else 0)
    regular = sum(len(cells) == len(columns) for _, cells in body) / max(len(body), 1)
    return Guess(0 if header is None else named[header], has_images, regular - (len(columns) < 2) / 2, layout)


def _after(head: bytes, layout: Layout, header: _Line, origin: int) -> Layout:
    """Start right after the header, so that a first row that cannot be parsed is still counted."""
    if layout.skip == len(head):
        return layout
    skip = ends(layout)(head, origin + header.start, True)
    return replace(layout, skip=skip, first_line=1 + head.count(b"\n", 0, skip))


def _image_columns(cells: list[str], layout: Layout) -> bool:
    names = (_value(cell.strip()) for cell in (cells[:1] if layout.delimiter == " " else cells))
    firsts = (name[0] if isinstance(name, list) else name for name in names)
    return any(is_image(name) and not re.search("[\t;|\n]", name) for name in firsts)


def _is_quoted(head: bytes, delimiter: str) -> bool:
    """Lists with tabs or bars are mostly written without quoting, and then a quote is part of the text."""
    if delimiter in ",; ":
        return delimiter != " "
    mark = re.escape(delimiter.encode())
    if re.search(
        rb'(?:^|%s) *"[^"\n]*+(?:""|\n[^"%s]*"(?:%s|\r?$))|^"[^"\n]*"%s' % ((mark,) * 4), head, re.MULTILINE
    ):
        return True
    return not re.search(rb'#\d+\t[^"]|(?:^|%s) *[^" %s\n][^"%s\n]*+"' % ((mark,) * 3), head, re.MULTILINE)
