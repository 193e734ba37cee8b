"""Tables as text: CSV, TSV, and the caption lists of Flickr8k and Flickr30k.

The `csv` module lets one stray quote swallow the rows after it, and cannot say where a row ends without
building it. Here a quote opens a cell only if another closes that cell properly.
"""

import itertools
import re
from collections import Counter
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

from msgspec.structs import replace

from tokloom.core.errors import RecordError, plural
from tokloom.files.streams import HEAD
from tokloom.media.modalities import kind_of_file
from tokloom.sources.fields.names import USUAL_IN_HEADERS, given_names, plain_name, roles
from tokloom.sources.fields.paths import parsed
from tokloom.sources.formats.format import End, Format, Head, LineRows, line_end
from tokloom.sources.options import MAX_RECORD, MEDIA_SUFFIXES, NotData, ReadOptions

DELIMITERS = {",": "comma", "\t": "tab", ";": "semicolon", "|": "bar", " ": "space"}
TITLE_ROWS = 20
_NUMBERED = re.compile(rf"(\.(?:{MEDIA_SUFFIXES})(?:\.\d)?)#\d+\s*$", re.IGNORECASE)
# A quote that opens no cell, or a row of Flickr's lists, which never quote.
_NOT_QUOTED = re.compile(rf'"|\.(?i:{MEDIA_SUFFIXES})(?:\.\d)?#\d+\t'.encode())
_REQUOTED = re.compile(r'"([^"]*+(?:""[^"]*+)+)"')
_SENTENCE_END = re.compile(r"\w \w+[.!]\s*$|[。！]")
_LIST = re.compile(r"""\[\s*(?:(?:"(?:\\.|[^"\\])*+"|'(?:\\.|[^'\\])*+')\s*+(?:,\s*+|(?=\])))+\]""")


class _Grammar(NamedTuple):
    row: re.Pattern[bytes]
    open_row: re.Pattern[bytes]  # also takes a quoted cell that runs to the buffer's end
    cell: re.Pattern[str]


@cache
def _grammar(delimiter: str) -> _Grammar:
    mark = re.escape(delimiter)
    # A line that starts with an image's name and the delimiter is a row, whatever quote stands open.
    row_start = rf'[^\s"{mark}]{{1,255}}\.(?i:{MEDIA_SUFFIXES})(?:#\d+)?{mark}'
    # Before Python 3.11.5 a possessive group goes wrong if its last choice can fail half way.
    inside = rf'(?:""|\n(?!{row_start})|[^"\n]++)*+'
    closed = rf'" *+(?={mark}|\r?\n|\r?\Z)'

    def row(ending: str) -> re.Pattern[bytes]:
        cell = rf'(?> *+"{inside}(?:{ending})\r?|[^{mark}\n]*+)'
        return re.compile(rf"{cell}(?:{mark}{cell})*+\n?".encode())

    cell = re.compile(rf'{mark}(?: *+"({inside}){closed}|([^{mark}]*+))')
    return _Grammar(row(closed), row(rf"\Z|{closed}"), cell)


def _ends(options: ReadOptions) -> End:
    grammar = _grammar(options.delimiter)

    def end(buffer: bytes, start: int, final: bool) -> int:
        stop = line_end(buffer, start, final)
        if stop < 0 or buffer.find(b'"', start, stop) < 0:
            return stop
        settled = final or len(buffer) - start > MAX_RECORD
        match = (grammar.row if settled else grammar.open_row).match(buffer, start)
        assert match
        return match.end() if final or match.end() < len(buffer) else -1

    return end if options.quoted else line_end


def unquoted(cell: str) -> str:
    """In a list without quoting, a cell whose quotes a spreadsheet or pandas has doubled in saving it."""
    match = _REQUOTED.fullmatch(cell)
    return match[1].replace('""', '"') if match else cell


def _cells(text: str, options: ReadOptions) -> list[str]:
    text = text.removesuffix("\n").removesuffix("\r")
    if not options.quoted or '"' not in text:
        cells = text.split(options.delimiter, 1 if options.delimiter == " " else -1)
        cells = list(map(unquoted, cells)) if '""' in text else cells
        return [cell.strip() for cell in cells] if options.padded else cells
    cells = []
    for match in _grammar(options.delimiter).cell.finditer(options.delimiter + text):
        if (cell := match[2]) is None:
            cell = match[1].replace('""', '"')
        elif cell.lstrip().startswith('"') and cell.count('"') % 2:
            raise RecordError("malformed row: a quote is never closed")
        cells.append(cell.strip() if options.padded else cell)
    return cells


class _Line(NamedTuple):
    number: int
    start: int
    cells: list[str] | RecordError


def _lines(content: bytes, options: ReadOptions) -> Iterator[_Line]:
    """The rows that are not blank."""
    end = _ends(options)
    number = start = 0
    while start < len(content):
        stop = end(content, start, True)
        try:
            cells = _cells(content[start:stop].decode(), options)
            if "".join(cells).strip(" \t\r\n\x1a\xa0"):
                yield _Line(number, start, cells)
        except RecordError as error:
            yield _Line(number, start, error)
        number += content.count(b"\n", start, stop)
        start = stop


def _rows(content: bytes, options: ReadOptions) -> LineRows:
    header = [name.strip() for name in options.columns]
    columns = [name if name.strip() else str(number) for number, name in enumerate(options.columns, 1)]
    width = max((index for index, name in enumerate(header, 1) if name), default=0)
    for number, _, cells in _lines(content, options):
        if isinstance(cells, RecordError):
            yield number, cells
        elif len(cells) < width or "".join(cells[width:]).strip():
            counted = plural(len(cells), "column")
            yield number, RecordError(f"malformed row: {counted} where the table has {width}")
        elif cells[0].lstrip("\ufeff") == header[0] and cells[1:width] == header[1:width]:
            yield number, RecordError("malformed row: the header again")
        else:
            values = map(_value, cells) if options.expects else cells
            yield number, dict(zip(columns[:width], values, strict=False))


def _value(cell: str) -> Any:
    """Beside images, a cell may be `name.jpg#0`, or a list as JSON or pandas writes it."""
    if cell.startswith("[") and _LIST.fullmatch(cell):
        return parsed(cell, python=True)
    return _NUMBERED.sub(r"\1", cell) if "#" in cell else cell


class Guess(NamedTuple):
    names: int  # usual or given field names in the header
    has_images: bool
    regular: float  # the share of rows as wide as the table
    options: ReadOptions


def guess(head: bytes, options: ReadOptions, usual: str) -> Guess | None:
    """The likeliest way to read a file's start as a table. `usual` is the delimiter that wins a tie."""
    tried = (_guess(head, replace(options, format="csv", delimiter=mark)) for mark in (usual, *DELIMITERS))
    guesses = filter(None, tried)
    return max(guesses, key=lambda option: (option.names, option.has_images, option.regular), default=None)


def _guess(head: bytes, options: ReadOptions) -> Guess | None:
    options = replace(options, quoted=_is_quoted(head, options.delimiter))
    lines = list(itertools.islice(_lines(head[options.skip :], options), 200))
    table = [line.cells if isinstance(line.cells, list) else [] for line in lines]
    pictured = [index for index, cells in enumerate(table) if _names_an_image(cells, options)]
    has_images = (
        bool(pictured) and pictured[0] <= TITLE_ROWS and len(pictured) * 2 >= len(table) - pictured[0]
    )
    first = pictured[0] if has_images else 0
    widths = Counter(len(cells) for cells in table[first:] if cells)
    if not widths or (options.delimiter == " " and not has_images):
        return None
    width = widths.most_common(1)[0][0]
    header, usual = find_header(table[: first if has_images else TITLE_ROWS], width, has_images, options)
    if header is not None:
        names, body = table[header], table[header + 1 :]
        skip = _ends(options)(head, options.skip + lines[header].start, True)
        has_images = has_images and _has_image_column(distinct_names(names), body, options)
    elif has_images or width > 1 or options.delimiter == ",":
        # What cannot be parsed is no title, but a bad row to be counted. Nor is a row with a sentence.
        is_row = [
            not cells or (len(cells) == width and all(cells) and _has_sentence(cells)) for cells in table
        ]
        first = next((index for index in range(first) if is_row[index]), first)
        names, body = [str(number + 1) for number in range(width)], table[first:]
        skip = options.skip + lines[first].start
    else:
        return None
    options = replace(
        options,
        columns=distinct_names(names),
        padded=has_images or (len(names) > 1 and all(name.startswith(" ") for name in names[1:])),
        expects="captions" if has_images else "",
        skip=skip,
        first_line=1 + head.count(b"\n", 0, skip),
    )
    regular = sum(len(cells) == len(names) for cells in body) / max(len(body), 1)
    return Guess(usual, has_images, regular - (len(names) < 2) / 2, options)


def find_header(
    above: list[list[str]], width: int, has_images: bool, options: ReadOptions
) -> tuple[int | None, int]:
    """Which of the first rows is the header, the others being titles, and how many known names it has."""
    given = [*(name for names in given_names(options.fields).values() for name in names), *options.templated]
    known = USUAL_IN_HEADERS | {
        plain_name(part) for name in given for part in (name, name.partition(".")[0]) if not part.isdigit()
    }
    counts = [sum(plain_name(cell) in known for cell in cells if len(cell) < 100) for cells in above]
    full = [index for index, cells in enumerate(above) if len(cells) == width and any(cells[1:] or cells)]
    # A row with a sentence in it is data, unless it is the first and also has a known name.
    data = {
        index for index in full if _has_sentence(above[index]) and not (index == full[0] and counts[index])
    }
    named = [index for index, count in enumerate(counts) if count and index not in data]
    by_number = any(name.isdigit() and not any(name in cells for cells in above[:1]) for name in given)
    if has_images:
        unnamed = [index for index in full[-1:] if index not in data] or named
    else:
        unnamed = named or [index for index in full[:1] if index not in data and not by_number]
    likeliest = [index for index in full if index in named] or unnamed
    return (likeliest[0], counts[likeliest[0]]) if likeliest else (None, 0)


def _has_sentence(cells: list[str]) -> bool:
    return any(len(cell.split(maxsplit=4)) > 3 or _SENTENCE_END.search(cell) for cell in cells)


def distinct_names(names: list[str]) -> tuple[str, ...]:
    """A repeated name gets spaces, so that all its columns are seen and the user is asked to choose."""
    seen: Counter[str] = Counter()
    columns = []
    for name in map(str.strip, names):
        columns.append(name + " " * seen[name])
        seen[name] += 1
    return tuple(columns)


def _has_image_column(columns: tuple[str, ...], body: list[list[str]], options: ReadOptions) -> bool:
    """What the header calls text is text, even if it ends like an image's name."""
    text = roles(columns, options.fields, options.text_only).text
    others = (
        [cell for name, cell in itertools.zip_longest(columns, cells, fillvalue="") if name not in text]
        for cells in body
    )
    return any(_names_an_image(cells, options) for cells in others)


def _names_an_image(cells: list[str], options: ReadOptions) -> bool:
    names = (_value(cell.strip()) for cell in (cells[:1] if options.delimiter == " " else cells))
    firsts = (name[0] if isinstance(name, list) else name for name in names)
    return any(kind_of_file(name) and not re.search("[\t;|\n]", name) for name in firsts)


def _is_quoted(head: bytes, delimiter: str) -> bool:
    """Lists with tabs or bars are often written without quoting, and then a quote is part of the text."""
    if delimiter in ",; ":
        return delimiter != " "
    if re.match(rb"(?:\xef\xbb\xbf)?client_id\tpath\t", head):  # Common Voice
        return False
    mark = re.escape(delimiter.encode())
    cell = re.compile(rb'(?m)(?:^|%s) *+"((?:""|[^"]++)*+)(?:" *(?=%s|\r?$)|\Z)' % (mark, mark))
    head = head.removeprefix(b"\xef\xbb\xbf")
    doubled = any(b'""' in inside for inside in cell.findall(head))
    return doubled or not _NOT_QUOTED.search(cell.sub(b"", head))


TABLE_SUFFIXES = (".csv", ".tsv", ".psv", ".tab", ".token")


def _matches(start: Head) -> ReadOptions | None:
    head, whole, options, suffix = start
    is_claimed, sample = options.format == "csv" or suffix in TABLE_SUFFIXES, head[:HEAD]
    may_be = re.search(rb"(?i)\.(?:jpe?g|png|webp|gif|bmp|tif|wav|flac|mp[34])", sample) or _has_header(
        sample
    )
    if not is_claimed and (options.text_only or not may_be):
        return None
    lines = head if whole else head[: head.rfind(b"\n", 0, 4 * HEAD) + 1] or head
    likeliest = guess(lines, options, "\t" if suffix == ".tsv" else ",")
    if likeliest and (is_claimed or _is_table(likeliest)):
        return likeliest.options
    if is_claimed and head[options.skip :].strip():
        raise NotData(f"no header found; for plain text set {options.option('format')} to txt")
    return None


def _has_header(sample: bytes) -> bool:
    return re.match(rb'(?:\xef\xbb\xbf)?\s*"?\w+"?(?: ?[,;|\t] ?"?\w+"?)+\r?\n', sample) is not None


def _is_table(guess: Guess) -> bool:
    """Whether a file with no table's suffix is one all the same."""
    wide = len(guess.options.columns) > 1
    return wide and guess.regular >= 0.5 and (guess.has_images or guess.names > 1)


CSV = Format(_rows, _ends, matches=_matches, suffixes=TABLE_SUFFIXES)
