"""Workbooks as a spreadsheet saves them, and zip archives, against the same data in plain files."""

import datetime
import io
import json
import zipfile

import openpyxl
import pyarrow as pa
import pytest
from pyarrow import parquet

from tests.curation.support import Curated
from tests.runs import write_photo
from tokloom import UserError

TABLE = [["Question", "Answer"], ["Why?", "Because."], ["2 + 2?", 4]]
ROWS = [{"question": "Why?", "answer": "Because."}, {"question": "2 + 2?", "answer": "4"}]


def workbook(tmp_path, sheets, change=lambda book: None, rejected=0, **source):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    change(book)
    (tmp_path / "data").mkdir(exist_ok=True)
    book.save(tmp_path / "data/a.xlsx")
    return Curated(tmp_path, source={"path": "a.xlsx", **source}, sample__max_rejected=rejected)


@pytest.mark.parametrize(
    ("rows", "lines"),
    [
        (TABLE, [2, 3]),
        (
            [
                ["Questions of the week"],
                ["Checked by", "the desk"],
                [],
                TABLE[0],
                [],
                TABLE[1],
                [None, " "],
                TABLE[2],
            ],
            [6, 8],
        ),
        ([[], *([None, None, *row] for row in TABLE)], [3, 4]),
    ],
)
def test_a_table_is_found_below_titles_and_beside_empty_cells(tmp_path, rows, lines):
    done = workbook(tmp_path, {"Sheet1": rows, "Sheet2": []})
    assert [record["line"] for record in done.records] == lines
    assert done.texts == Curated(tmp_path, ROWS).texts


def test_numbers_and_dates_are_as_the_sheet_shows_them(tmp_path):
    cells = [3, 0.1 + 0.2, 1234567890123, datetime.date(2024, 2, 29), datetime.datetime(2024, 2, 29, 9, 30)]
    done = workbook(tmp_path, {"a": [["text"], *([cell] for cell in [*cells, "007", "two\nlines"])]})
    assert done.texts == [
        "3",
        "0.3",
        "1234567890123",
        "2024-02-29",
        "2024-02-29 09:30:00",
        "007",
        "two\nlines",
    ]


def test_merged_cells_and_errors(tmp_path):
    rows = [TABLE[0], ["Why?", "Because."], [None, "Just so."], ["How?", "#N/A"]]
    done = workbook(tmp_path, {"a": rows}, lambda book: book["a"].merge_cells("A2:A3"), rejected=1)
    assert [(row["line"], row["reason"]) for row in done.rejected] == [(4, "malformed row: Answer is #N/A")]
    assert done.texts == Curated(tmp_path, [ROWS[0], ROWS[0] | {"answer": "Just so."}]).texts


def test_several_sheets(tmp_path):
    sheets = {"Notes": [["Read this first."]], "Data": TABLE}
    with pytest.raises(UserError, match=r"has the sheets Notes, Data; name one.*source\.sheet"):
        workbook(tmp_path, sheets)
    with pytest.raises(UserError, match="has no sheet Dat; "):
        workbook(tmp_path, sheets, sheet="Dat")
    assert len(workbook(tmp_path, sheets, sheet="Data").records) == 2
    assert (
        len(workbook(tmp_path, sheets, lambda book: setattr(book["Notes"], "sheet_state", "hidden")).records)
        == 2
    )
    done = workbook(tmp_path, {"Train": TABLE[:2], "Test": TABLE[::2]})
    assert [record["split"] for record in done.records] == [0, 2]


def test_a_damaged_workbook_is_named(tmp_path):
    workbook(tmp_path, {"a": TABLE})
    (path := tmp_path / "data/a.xlsx").write_bytes(path.read_bytes()[:900])
    with pytest.raises(UserError, match=r"a\.xlsx: not a readable workbook"):
        Curated(tmp_path, source="a.xlsx")


def zipped(path, members):
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


@pytest.mark.parametrize("source", ["auto", "a.zip", "a.zip/set", "a.zip/set/t*"])
def test_an_archive_is_read_like_a_folder(tmp_path, source):
    parquet.write_table(pa.Table.from_pylist(ROWS[1:]), table := io.BytesIO())
    members = {"set/train.jsonl": json.dumps(ROWS[0]), "set/test.parquet": table.getvalue(), "set/": ""}
    if source == "auto":
        members = {"set/train.jsonl": json.dumps(ROWS[0]), "set/test.jsonl": json.dumps(ROWS[1])}
    zipped(tmp_path / "data/a.zip", members | {"__MACOSX/set/._train.jsonl": b"\0\5", "README.md": "Hello."})
    done = Curated(tmp_path, source=source)
    assert [(one["file"].partition(".zip/")[0], one["split"]) for one in done.records] == [("a", 2), ("a", 0)]
    assert done.texts == Curated(tmp_path, ROWS[::-1]).texts


@pytest.mark.parametrize(
    ("member", "named"),
    [
        ("é.png", "é.png"),
        ("images/é.png", "images/é.png"),
        ("e\u0301.png", "images/é.png"),
        ("x\\é.png", "é.png"),
    ],
)
def test_images_are_found_in_an_archive(tmp_path, member, named):
    photo = write_photo(tmp_path / "plain/data/é.png", 0)
    zipped(tmp_path / "data/images.zip", {member: photo.read_bytes()})
    (ours,) = Curated(tmp_path, [{"image": named, "caption": "A."}], source="auto").records
    (theirs,) = Curated(tmp_path / "plain", [{"image": "é.png", "caption": "A."}]).records
    assert ours["images"] == theirs["images"]


def test_an_archive_of_images_with_their_captions(tmp_path):
    zipped(tmp_path / "data/a.zip", {"1.png": write_photo(tmp_path / "1.png", 0).read_bytes(), "1.txt": "A."})
    assert [(one["text"], len(one["images"])) for one in Curated(tmp_path, source="a.zip").records] == [
        ("A.", 1)
    ]


def test_an_archive_that_has_been_unpacked_is_not_read_twice(tmp_path):
    zipped(tmp_path / "data/a.zip", {"rows.jsonl": '{"text": "a"}\n'})
    assert Curated(tmp_path, ["a"], source=".").texts == ["a"]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-30], "a.zip: cut short or damaged"),
        (lambda data: data[:60] + b"\xff\xff" + data[62:], "a.jsonl: cut short or damaged"),
        (lambda data: data.replace(b"PK\1\2\x14\3\x14\0\0", b"PK\1\2\x14\3\x14\0\1"), "it has a password"),
    ],
)
def test_a_bad_archive_is_named(tmp_path, damage, message):
    path = zipped(tmp_path / "data/a.zip", {"a.jsonl": "".join(f'{{"text": "{n}"}}\n' for n in range(500))})
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(UserError, match=message):
        Curated(tmp_path, source="a.zip")
