"""The layouts of files that people download: sidecars, tars and bare tables."""

import gzip
import json

import pytest

from tests.sources.messages import asking
from tests.sources.saving import accounted, jsonl, parquet, records, save, source_at, table, tar, texts
from tokloom.core.errors import UserError
from tokloom.files.archives import read_place
from tokloom.store.record import Kind


def _each(make):
    return {name: content for key in ("0", "1") for name, content in make(key).items()}


def _meta(key, **more):
    return json.dumps({"url": f"https://example.org/{key}.jpg", "status": "success", **more}).encode()


CAPTIONED = {
    "img2dataset's files": {
        "00000.parquet": parquet([{"caption": "text 0", "url": "https://example.org/0.jpg"}]),
        **_each(
            lambda key: {
                f"00000/{key}.jpg": key,
                f"00000/{key}.txt": f"text {key}",
                f"00000/{key}.json": _meta(key, caption=f"text {key}"),
            }
        ),
    },
    "JSON sidecars": _each(lambda key: {f"{key}.jpg": key, f"{key}.json": _meta(key, caption=f"text {key}")}),
    "JSON files that name their images": _each(
        lambda key: {
            f"{key}.jpg": key,
            f"{key}.json": json.dumps({"image": f"{key}.jpg", "text": f"text {key}"}),
        }
    ),
    "kohya": {
        "0.png": "0",
        "1.png": "1",
        "m.json": json.dumps(_each(lambda key: {key: {"caption": f"text {key}"}})),
    },
    "a table without a header": {"0.jpg": "0", "1.jpg": "1", "a.csv": '"0.jpg","text 0"\n"1.jpg","text 1"\n'},
    **{
        f"a tar with {text}": {
            "a.tar": tar(
                _each(
                    lambda key, i=image, t=text, p=pack: {
                        key + i: key.encode(),
                        key + t: p(f"text {key}".encode()),
                    }
                )
            )
        }
        for image, text, pack in [
            (".jpg", ".caption.txt", bytes),
            (".jpg", ".jpg.txt", bytes),
            (".jpg", ".txt.gz", gzip.compress),
            (".input.jpg", ".txt", bytes),
        ]
    },
    "a tar of dotted names": {
        "a.tar": tar(
            _each(lambda key: {f"a.{key}.jpg": key.encode(), f"a.{key}.txt": f"text {key}".encode()})
        )
    },
}


@pytest.mark.parametrize("name", CAPTIONED)
def test_every_layout_of_captions_gives_the_same_pairs_and_no_warning(tmp_path, name):
    rows, unused = accounted(save(tmp_path, CAPTIONED[name]))
    assert [(read_place(str(tmp_path), *row["images"]), row["text"]) for row in rows] == [
        (b"0", "text 0"),
        (b"1", "text 1"),
    ]
    assert not [field for field in unused.values() if field.is_content]


def test_a_tars_numbered_images_are_one_record_and_an_extra_one_is_named(tmp_path):
    talk = json.dumps(asking("Q")).encode()
    save(tmp_path, {"a.tar": tar({**{f"k.{n}.jpg": b"" for n in (10, 2)}, "k.json": talk})})
    assert records(tmp_path)[0]["images"] == ["a.tar//k.2.jpg", "a.tar//k.10.jpg"]
    save(
        tmp_path, {"a.tar": tar({"k.jpg": b"", "k.txt": b"x", "k.seg.png": b"", "k.cls": b"1", "x.py": b""})}
    )
    (row,), unused = accounted(tmp_path)
    assert row["images"] == ["a.tar//k.jpg"]
    assert {name: field.is_content for name, field in unused.items()} == {
        "seg.png": True,
        "cls": False,
    }


def test_a_failed_download_is_rejected_as_that(tmp_path):
    failed = {"caption": "y", "status": "failed_to_download", "error_message": "HTTP Error 404", "jpg": None}
    rows = [failed, failed, failed | {"status": "success", "error_message": None, "jpg": b"a"}]
    assert texts(save(tmp_path, {"0.parquet": parquet(rows)})) == ["failed download: HTTP Error 404"] * 2 + [
        "y"
    ]


def test_paths_may_start_at_a_folder_above_the_data(tmp_path):
    files = {"demo/images/a.jpg": "", "demo/a.jsonl": jsonl([{"image": "demo/images/a.jpg", "text": "x"}])}
    save(tmp_path / "data", files | {"demo/b.jsonl": jsonl([{"image": "other/images/a.jpg", "text": "x"}])})
    assert records(tmp_path / "data/demo", "a.jsonl")[0]["images"] == ["images/a.jpg"]
    with pytest.raises(UserError, match="its images, such as other/images"):
        source_at(tmp_path / "data/demo", "b.jsonl")


@pytest.mark.parametrize(
    ("content", "fields", "expected"),
    [
        ('a.jpg,"A red square, plain"\na.jpg,N/A\n', {}, ["A red square, plain", "N/A"]),
        (
            "b,The first has no suffix.\na.jpg,Two words\na.jpg,More\n",
            {},
            ["The first has no suffix.", "Two words", "More"],
        ),
        ("1,One mill grinds.\n2,Two mills grind.\n", {}, ["One mill grinds.", "Two mills grind."]),
        (
            "1,One mill grinds.\ncode,Two mills grind.\n",
            {"text": "2"},
            ["One mill grinds.", "Two mills grind."],
        ),
        ("One mill grinds.\nTwo mills grind.\n", {}, ["One mill grinds.", "Two mills grind."]),
        ("x,one\ny,two\n", {"text": "2"}, ["one", "two"]),
        (table([{"Is this what you asked for?": "yes", "text": "One."}]), {}, ["One."]),
    ],
)
def test_a_table_without_a_header_keeps_its_first_row(tmp_path, content, fields, expected):
    rows = records(save(tmp_path, {"a.csv": content, "a.jpg": ""}), "a.csv", fields=fields)
    assert [row["text"] for row in rows] == expected
    assert {row["kind"] for row in rows} == {Kind.CAPTION if "jpg" in content else Kind.DOCUMENT}
