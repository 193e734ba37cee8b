"""Workbooks. A sheet is a table, perhaps below a title, and a row's line is its number in the sheet."""

import datetime
import io
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO

from msgspec.structs import replace

from tokloom.core.errors import UserError, nearest, some
from tokloom.files.streams import Unreadable, check_expansion
from tokloom.sources.fields.paths import is_among
from tokloom.sources.formats.csv import TITLE_ROWS, distinct_names, find_header
from tokloom.sources.formats.format import Format
from tokloom.sources.formats.json import as_line, line_rows
from tokloom.sources.options import ERROR, ReadOptions, SourceFile
from tokloom.sources.splits import split_of_value

WORKBOOK_MEMORY = 40  # times the file's size, since a sheet is unpacked and held whole

Cells = list[list[Any]]


@contextmanager
def _opened(file: BinaryIO) -> Iterator[Any]:
    from python_calamine import CalamineError, CalamineWorkbook

    file.seek(0)
    content = file.read()
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(io.BytesIO(content)) as parts:
        check_expansion(sum(part.file_size for part in parts.infolist()), content.__len__)
    try:
        with CalamineWorkbook.from_filelike(io.BytesIO(content)) as workbook:
            yield workbook
    except CalamineError as error:
        raise Unreadable(f"not a readable workbook ({error}); save it again, without a password") from None


def settle_workbook(file: BinaryIO, entry: SourceFile) -> ReadOptions:
    """With the sheets to read: those that the user names, the only one in use, or one for each split."""
    from python_calamine import SheetTypeEnum, SheetVisibleEnum

    with _opened(file) as workbook:
        sheets = [one for one in workbook.sheets_metadata if one.typ == SheetTypeEnum.WorkSheet]
        names, chosen = [one.name for one in sheets], entry.options.sheets
        if missing := [name for name in chosen if name not in names]:
            raise UserError(f"{entry.file}: has no sheet {missing[0]}; {nearest(missing[0], names)}")
        if not chosen:
            visible = [one.name for one in sheets if one.visible == SheetVisibleEnum.Visible]
            chosen = tuple(
                name
                for name in visible
                if not visible[1:] or workbook.get_sheet_by_name(name, load_merged_cells=False).height
            )
            if len(chosen) > 1 and min(map(split_of_value, chosen)) < 0:
                fix = f"name one, or a list of several, in {entry.options.option('sheet')}"
                raise UserError(f"{entry.file}: has the sheets {some(chosen, 20)}; {fix}")
    return replace(entry.options, sheets=chosen, numbered=len(chosen) == 1)


def _content(file: BinaryIO, entry: SourceFile) -> Iterator[bytes]:
    with _opened(file) as workbook:
        for name in entry.options.sheets:
            split = {"split": name} if len(workbook.sheet_names) > 1 and split_of_value(name) >= 0 else {}
            rows = _rows(_cells(workbook.get_sheet_by_name(name, load_merged_cells=True)), entry.options)
            yield b"".join(as_line(split | row) if row else b"\n" for row in rows)


def _cells(sheet: Any) -> Cells:
    """From the sheet's first row. A cell that is merged downwards holds for each of its rows."""
    from python_calamine import MergedCellsNotSupported

    cells: Cells = sheet.to_python(skip_empty_area=False, preserve_errors=True)
    with suppress(MergedCellsNotSupported):
        for (top, left), (bottom, right) in sheet.merged_cell_ranges:
            for row in cells[top + 1 : bottom + 1] if left == right < len(cells[0]) else ():
                row[left] = cells[top][left]
    return cells


def _rows(cells: Cells, options: ReadOptions) -> Iterator[dict[str, Any] | None]:
    """None for a title, the header and an empty row."""
    from python_calamine import CellError

    filled = [at for at, row in enumerate(cells) if any(str(cell).strip() for cell in row)]
    used = [at for at in range(len(cells[0]) if cells else 0) if any(row[at] != "" for row in cells)]
    above = [[str(_value(cells[row][at])).strip() for at in used] for row in filled[:TITLE_ROWS]]
    header, _ = find_header(above, len(used), False, options)
    names = [""] * len(used) if header is None else above[header]
    start = 0 if header is None else filled[header] + 1
    columns = distinct_names([name or str(at + 1) for name, at in zip(names, used, strict=True)])
    yield from [None] * start
    for row in cells[start:]:
        values = {name: _value(row[at]) for name, at in zip(columns, used, strict=True)}
        faults = [name for name in values if isinstance(values[name], CellError)]
        if needed := [name for name in faults if not is_among(name, options.ignore)]:
            yield {ERROR: f"malformed row: {needed[0]} is {values[needed[0]].value}"}
        elif [str(value).strip() for value in values.values()] == names and any(names):
            yield {ERROR: "malformed row: the header again"}
        else:
            yield values | dict.fromkeys(faults) if any(str(one).strip() for one in values.values()) else None


def _value(cell: Any) -> Any:
    """Every number is stored as a float, of which a spreadsheet shows 15 digits."""
    if isinstance(cell, float):
        return int(cell) if cell.is_integer() and abs(cell) < 1e15 else float(f"{cell:.15g}")
    return str(cell) if isinstance(cell, datetime.date | datetime.time | datetime.timedelta) else cell


WORKBOOK = Format(line_rows, content=_content, suffixes=(".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"))
