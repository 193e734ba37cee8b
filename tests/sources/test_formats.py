import base64
import bz2
import gzip
import json
import lzma
import random
import tempfile
import unicodedata

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.sources.saving import (
    WRITERS,
    arrow,
    jsonl,
    parquet,
    records,
    save,
    source_at,
    table,
    tar,
    texts,
    written,
    zstd,
)
from tokloom.core.errors import RecordError, UserError
from tokloom.files.archives import read_place
from tokloom.store.record import Kind

AWKWARD = st.sampled_from(
    ['"', ",", ";", "\t", "|", "\n", "\r\n", "\\", "{", "]", " ", "NA", "null", "007", "é", "#1"]
)
TEXT = st.lists(
    AWKWARD | st.text(st.characters(codec="utf-8", min_codepoint=32), max_size=6), max_size=6
).map("".join)
seeded = settings(derandomize=True, deadline=None, max_examples=25, database=None)

PAIRS = [
    ("a.jpg", "NA"),
    ("a.jpg", 'A "dog", running; fast'),
    ("café.jpg", "Crème – brûlée"),
    ("b.png", "007"),
]
ROWS = [{"image": image, "caption": caption} for image, caption in PAIRS]
PHOTOS = {f"set/photos/{image}": image for image, _ in PAIRS}


def pairs(folder, path="auto", **more):
    """Each record's image, by its content, and its text."""
    rows = records(folder, path, **more)
    return [row["error"] or (read_place(str(folder), *row["images"]).decode(), row["text"]) for row in rows]


@pytest.mark.parametrize("name", WRITERS)
@seeded
@given(st.lists(TEXT.filter(str.strip), min_size=1, max_size=8))
@example(['".JPG'])
@example([" see cat.png", "dog.jpg#1", "words"])
def test_random_documents_come_back_unaltered(name, documents):
    with tempfile.TemporaryDirectory() as folder:
        save(
            folder,
            {name: written(name, [{"id": index, "text": text} for index, text in enumerate(documents)])},
        )
        assert texts(folder) == texts(folder, text_only=True) == documents


@pytest.mark.parametrize("name", WRITERS)
@seeded
@given(st.lists(TEXT.map(str.strip).filter(bool), min_size=1, max_size=8))
@example(["#1", ",\t,"])
def test_random_captions_come_back_with_their_images(name, captions):
    expected = [(f"{index}.jpg", caption) for index, caption in enumerate(captions)]
    with tempfile.TemporaryDirectory() as folder:
        rows = [{"Caption": caption, "file_name": image} for image, caption in expected]
        save(folder, {name: written(name, rows), **{f"img/{image}": image for image, _ in expected}})
        assert pairs(folder) == expected


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_a_damaged_copy_gives_records_or_a_clear_error(tmp_path, name, compress):
    rows = [{"id": index, "text": f'Text "{index}", é'} for index in range(30)]
    whole, chance = compress(written(name, rows)), random.Random(name)
    for _ in range(25):
        at = chance.randrange(len(whole))
        rest = chance.choice([b"", whole[at + 1 :], chance.randbytes(1) + whole[at + 1 :], b'"' + whole[at:]])
        save(tmp_path, {name: whole[:at] + rest})
        try:
            found = records(tmp_path, name)
        except UserError as error:
            assert str(error).startswith(name)
        else:
            assert all(bool(row["text"]) != bool(row["error"]) for row in found)
            assert not rest or len(found) >= len(rows) - 2


SAVINGS = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-le"),
    "windows-1252": lambda text: text.encode("windows-1252"),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "blank rows": lambda text: "\n" + text.replace("\n", "\n\n"),
    "no last line break": str.rstrip,
    "decomposed": lambda text: text.replace("café", unicodedata.normalize("NFD", "café")),
    "gzip": lambda text: gzip.compress(text.encode()),
    "zstd": lambda text: zstd(text.encode()),
    "bzip2": lambda text: bz2.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode()),
}
COCO = {
    "annotations": [{"image_id": index, "caption": caption} for index, (_, caption) in enumerate(PAIRS)],
    "images": [{"id": index, "file_name": image} for index, (image, _) in enumerate(PAIRS)],
}
KARPATHY = [{"filepath": "photos", "filename": image, "sentences": [{"raw": text}]} for image, text in PAIRS]
LAYOUTS = {
    "captions.txt": table(ROWS, lineterminator="\n"),
    "titled.csv": "Photos;\nsep=;\n;\n Image ; CAPTION \n"
    + table(ROWS, delimiter=";", lineterminator="\n").partition("\n")[2],
    "other_names.csv": "Bild,Beschreibung\n" + table(ROWS, lineterminator="\n").partition("\n")[2],
    "results.csv": "image_name| comment_number| comment\n" + "".join(f"{a}| 0| {b}\n" for a, b in PAIRS),
    "x.token.txt": "".join(f"{image}#0\t{caption}\n" for image, caption in PAIRS),
    "spaces.txt": "".join(f"{image} {caption}\n" for image, caption in PAIRS),
    "metadata.jsonl": jsonl(
        {"file_name": f".\\photos\\{image}", "text": caption} for image, caption in PAIRS
    ),
    "elsewhere.jsonl": jsonl(
        {"image": f"C:\\me\\photos\\{image}", "text": caption} for image, caption in PAIRS
    ),
    "array.json": json.dumps(ROWS, indent=1, ensure_ascii=False),
    "notes/coco.json": json.dumps(COCO, indent=1, ensure_ascii=False),
    "karpathy.json": json.dumps({"images": KARPATHY, "dataset": "x"}, ensure_ascii=False),
    "mapping.json": json.dumps({a: [b for c, b in PAIRS if c == a] for a, _ in PAIRS}, ensure_ascii=False),
    "pandas.json": json.dumps({key: dict(enumerate(row[key] for row in ROWS)) for key in ROWS[0]}),
    "lists.csv": table(
        [{"image": a, "captions": [b for c, b in PAIRS if c == a]} for a in dict(PAIRS)], lineterminator="\n"
    ),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout_saved_in_every_way_gives_the_same_records(tmp_path, name):
    save(
        tmp_path, PHOTOS | {"__MACOSX/set/._a.csv": b"\0\5", "set/.DS_Store": b"\0", "README.md": "# Photos"}
    )
    for way, saving in SAVINGS.items():
        save(tmp_path, {f"set/{name}": saving(LAYOUTS[name])})
        encoding = {"windows-1252": "windows-1252", "utf-16 without a mark": "utf-16-le"}.get(way)
        named = {"encoding": encoding} if encoding else {}
        assert pairs(tmp_path, **named) == PAIRS, way
        assert [row["name"] for row in records(tmp_path, **named)] == [image for image, _ in PAIRS], way


def uri(content):
    return "data:image/jpeg;base64," + base64.b64encode(content).decode()


OWN = [(f"{index}.jpg", f"Caption {index}") for index in range(300)]
FILES = {
    name: content.encode()
    for image, text in OWN
    for name, content in ((image, image), (image[:-3] + "txt", text))
}
EMBEDDED = [{"image": {"bytes": image.encode(), "path": image}, "text": text} for image, text in OWN]
URIS = [{"image": uri(image.encode()), "text": text} for image, text in OWN]
CONTAINERS = {
    "folder": lambda: FILES,
    "tar": lambda: {"a.tar": tar(FILES)},
    "unordered tgz": lambda: {
        "a.tgz": tar(dict(sorted(FILES.items(), key=lambda item: item[0][-3:])), "w:gz")
    },
    "parquet": lambda: {"a.parquet": parquet(EMBEDDED, row_group_size=70)},
    "gzipped parquet": lambda: {"a.parquet.gz": gzip.compress(parquet(EMBEDDED))},
    "bare bytes": lambda: {"a.arrow": arrow([{"jpg": a.encode(), "txt": b.encode()} for a, b in OWN])},
    "uris": lambda: {"a.jsonl.gz": gzip.compress(jsonl(URIS).replace("/", "\\/").encode())},
    "uris in a table": lambda: {"a.csv": table(URIS).encode("utf-16")},
    "uris in parquet": lambda: {"a.parquet": parquet(URIS)},
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_embedded_images_are_found_again_in_any_order(tmp_path, name):
    rows = records(save(tmp_path, CONTAINERS[name]()))
    rows = rows[:200] + rows[:199:-1]
    found = [(read_place(str(tmp_path), *row["images"]).decode(), row["text"]) for row in rows]
    assert sorted(found) == sorted(OWN)
    assert {row["kind"] for row in rows} == {Kind.CAPTION}


@pytest.mark.parametrize(
    "content",
    [
        tar(FILES),
        tar(FILES, "w:gz"),
        parquet(EMBEDDED),
        arrow(EMBEDDED),
        zstd(jsonl(URIS).encode()),
        json.dumps(URIS).encode(),
    ],
    ids=["tar", "tgz", "parquet", "arrow", "zstd", "array"],
)
def test_a_container_that_is_cut_short_is_an_error(tmp_path, content):
    for size in {len(content) // 2, len(content) // 2048 * 1024 or 600, len(content) // 1024 * 512 + 300}:
        with pytest.raises(UserError, match=r"^data.*cut short"):
            records(save(tmp_path, {"data": content[:size]}), "data")


@pytest.mark.parametrize(
    ("name", "bad", "reason"),
    [
        ("a.jsonl", b'{"image": "a.jpg", "caption": "cut', "invalid JSON"),
        ("a.jsonl", b'{"image": "a.jpg", "caption": "\\ud800"}', "invalid Unicode"),
        ("a.jsonl", b'{"image": "a.jpg", "caption": null}', "empty caption"),
        ("a.jsonl", b'{"image": "a.jpg"}', "no text field"),
        ("a.jsonl", b'{"caption": "x"}', "no image"),
        ("a.jsonl", b'{"image": "../../../a.jpg", "caption": "x"}', "image outside the data folder"),
        ("a.jsonl", b'{"image": "https://example.org/a.jpg", "caption": "x"}', "img2dataset"),
        ("a.jsonl", b"[1]", "not a JSON object"),
        ("a.csv", b"a.jpg", "1 column where the table has 2"),
        ("a.csv", b"a.jpg,one, two", "3 columns where the table has 2"),
        ("a.csv", b'a.jpg,"open', "quote is never closed"),
        ("a.csv", b"image,caption", "the header again"),
    ],
)
def test_a_bad_row_is_reported_at_its_line_and_spares_its_neighbours(tmp_path, name, bad, reason):
    lines = written({"a.csv": "comma.csv"}.get(name, name), ROWS).splitlines()
    for at in (len(lines) - 4, len(lines) - 3, len(lines)):
        save(tmp_path, PHOTOS | {name: b"\n".join([*lines[:at], bad, *lines[at:]])})
        rows = records(tmp_path)
        assert [(row["line"], reason in row["error"]) for row in rows if row["error"]] == [(at + 1, True)]
        assert [row["text"] for row in rows if not row["error"]] == [caption for _, caption in PAIRS]


def test_a_quote_in_an_unquoted_list_is_text(tmp_path):
    captions = ['"Hello"', '"Stop', 'a 5" nail"', 'He says "no"']
    save(tmp_path, {"a.txt": "".join(f"a.jpg#{index}\t{text}\n" for index, text in enumerate(captions))})
    assert texts(tmp_path, images=False) == captions


TEXT_FILE = " One\r\nstill one <|endoftext|>\n\n \nTwo \n<|endoftext|>\r\nThree\n"


@pytest.mark.parametrize(
    ("documents", "expected"),
    [
        ("file", {1: TEXT_FILE}),
        ("line", {1: " One", 2: "still one <|endoftext|>", 5: "Two ", 6: "<|endoftext|>", 7: "Three"}),
        ("paragraph", {1: " One\r\nstill one <|endoftext|>", 5: "Two \n<|endoftext|>\r\nThree"}),
        ("auto", {1: " One\r\nstill one <|endoftext|>\n\n \nTwo ", 7: "Three"}),
    ],
)
def test_plain_text_is_split_as_asked_and_never_altered(tmp_path, documents, expected):
    rows = records(save(tmp_path, {"a.txt": TEXT_FILE}), documents=documents)
    assert {row["line"]: row["text"] for row in rows} == expected


@pytest.mark.parametrize(
    "text", ["[1] A note\n", "{x}\n", '{"a": 1}\n', "See a.jpg, then b.\nOr not.\nEnd\n", "a,b\n1,2\n"]
)
def test_prose_that_resembles_data_stays_prose(tmp_path, text):
    assert texts(save(tmp_path, {"a.txt": text})) == [text]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Crème – brûlée", "cp1252"),
        ("Pies biegnie przez łąkę. Żółty kwadrat", "cp1250"),
        ("Собака бежит", "cp1251"),
        ("犬が走っている", "cp932"),
        ("一只狗在跑", "gb18030"),
    ],
)
def test_a_legacy_encoding_is_refused_with_the_key_that_sets_it(tmp_path, text, encoding):
    save(tmp_path, {"a.csv": table([{"id": 1, "text": text}]).encode(encoding)})
    assert texts(tmp_path, encoding=encoding) == [text]
    for text_only, key in ((False, "source.encoding"), (True, "--encoding")):
        with pytest.raises(UserError, match=f"a.csv:2: not UTF-8; .* set {key} "):
            texts(tmp_path, text_only=text_only)


def test_utf_16_without_its_mark_is_refused(tmp_path):
    save(tmp_path, {"a.jsonl": jsonl([{"text": "plain"}]).encode("utf-16-le")})
    with pytest.raises(UserError, match=r"a.jsonl:1: not UTF-8; .* set source.encoding"):
        texts(tmp_path)


def test_a_stray_zero_byte_in_a_short_file_is_text(tmp_path):
    save(tmp_path, {"a.csv": b"id,text\n1,padded\0\n"})
    assert texts(tmp_path) == ["padded\0"]


def test_a_byte_that_the_named_encoding_lacks_is_refused(tmp_path):
    save(tmp_path, {"a.csv": b"id,text\n1,caf\xe9\n2,\x81\n3,end\n"})
    with pytest.raises(UserError, match=r"a.csv:3: not CP1252"):
        texts(tmp_path, encoding="cp1252")


@pytest.mark.parametrize("pack", [dict, lambda files: {"a.tar": tar(files)}], ids=["folder", "tar"])
def test_caption_files_take_the_named_encoding_unless_they_have_a_mark(tmp_path, pack):
    captions = {"a": "Собака бежит по траве", "b": "Кошка спит на окне", "c": "Птица", "d": "é"}
    encodings = {"a": "cp1251", "b": "cp1251", "c": "utf-16", "d": "utf-8-sig"}
    files = {f"{name}.txt": text.encode(encodings[name]) for name, text in captions.items()}
    save(tmp_path, pack(files | {f"{name}.jpg": b"" for name in captions}))
    assert texts(tmp_path, encoding="cp1251") == list(captions.values())
    with pytest.raises(UserError, match=r"txt:1\): not UTF-8"):
        texts(tmp_path)


@pytest.mark.parametrize("name", ["utf-9", "base64"])
def test_an_unknown_encoding_is_refused(tmp_path, name):
    with pytest.raises(UserError, match=f"source.encoding: {name} is not an encoding"):
        texts(save(tmp_path, {"a.txt": "x"}), encoding=name)


def test_odd_cells_in_a_column_of_documents_spoil_only_their_rows(tmp_path):
    cells = pa.array([b"a", None, b"\xff", b"", "é".encode()]).view(pa.string())
    pq.write_table(pa.table({"text": cells}), tmp_path / "a.parquet")
    assert [text[:10] for text in texts(tmp_path)] == ["a", "malformed ", "", "é"]


def test_places_stay_in_the_data_folder_but_follow_its_links(tmp_path):
    save(tmp_path, {"outside/a.jpg": "a", "data/inner/b.jpg": "b"})
    (tmp_path / "data/linked").symlink_to(tmp_path / "outside")
    (tmp_path / "data/inner/loop").symlink_to(tmp_path / "data")
    data = str(tmp_path / "data")
    assert source_at(data).files == ["inner/b.jpg", "linked/a.jpg"]
    assert read_place(data, "linked/a.jpg") == b"a"
    refused = {
        "../outside/a.jpg": "outside",
        f"{tmp_path}/outside/a.jpg": "outside",
        "inner": "not a regular file",
    }
    for place, reason in (refused | {"c.jpg": "missing image: c.jpg", "inner/b.jpg//x": "missing"}).items():
        with pytest.raises(RecordError, match=reason):
            read_place(data, place)


def test_an_oversized_image_is_refused_without_being_read(tmp_path):
    with open(tmp_path / "a.jpg", "wb") as file:
        file.truncate(2**40)
    with pytest.raises(RecordError, match="larger than 256 MiB"):
        read_place(str(tmp_path), "a.jpg")
