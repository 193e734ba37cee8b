import csv
import gzip
import json

import pytest

from tests.sources.saving import jsonl, parquet, records, save, source_at, tar, texts
from tokloom.core.errors import UserError
from tokloom.files.archives import read_place

DOCUMENT = jsonl([{"text": "x"}])
CAPTION = jsonl([{"image": "a.jpg", "text": "x"}])


@pytest.mark.parametrize(
    ("folder", "path", "settings", "count", "images"),
    [
        ("flickr8k", "llava_pt.json", {}, 323, 323),
        ("flickr8k", "llava_sft.json", {}, 323, 323),
        ("flickr30k_text", "results_20130124.token", {"images": False}, 25_000, 0),
        ("coco", "auto", {}, 250, 50),
        ("hf_imagefolder", "auto", {}, 3, 3),
        ("webdataset", "auto", {}, 32, 32),
        ("parquet_chat", "auto", {}, 20, 20),
        ("llava", ".", {}, 8, 8),
        ("openai_messages", "auto", {}, 6, 3),
        ("sharegpt", "auto", {}, 300, 0),
        ("alpaca", "auto", {}, 999, 0),
        ("text", "corpus", {}, 31_242, 0),
        ("text", "c4_demo.jsonl", {}, 300, 0),
        ("text", "tinystories_sample.txt", {}, 2_317, 0),
        ("text/tatoeba", "auto", {"documents": "line"}, 8_548, 0),
        ("images/exif", "auto", {}, 8, 8),
        ("images/pngsuite", "auto", {}, 161, 161),
        ("images/formats", "auto", {}, 22, 22),
    ],
)
def test_real_data_sets_give_their_published_counts(data, folder, path, settings, count, images):
    rows = records(data / folder, path, **settings)
    assert [row["error"] for row in rows] == [None] * count
    places = dict.fromkeys(place for row in rows for place in row["images"])
    assert sum(bool(read_place(str(data / folder), place)) for place in places) == images


@pytest.mark.parametrize(
    "path", ["captions.txt", "Flickr8k.token.txt", "train.jsonl", "dataset_flickr8k.json"]
)
def test_flickr8k_is_the_same_in_every_layout(data, path):
    with open(data / "flickr8k/captions.txt", newline="") as file:
        expected = [([f"Images/{row['image']}"], row["caption"].strip()) for row in csv.DictReader(file)]
    assert [(row["images"], row["text"]) for row in records(data / "flickr8k", path)] == expected


def test_karpathys_splits_are_kept(data):
    rows = records(data / "flickr8k", "dataset_flickr8k.json")
    assert [len({row["name"] for row in rows if row["split"] == split}) for split in range(3)] == [
        251,
        35,
        37,
    ]


def test_flickr30ks_malformed_line_affects_no_other(data):
    lines = (data / "flickr30k_text/results.csv").read_text().splitlines()
    expected = {number: line.split("|")[-1].strip() for number, line in enumerate(lines, 1) if number > 1}
    expected[20001] = "malformed row: 2 columns where the table has 3"
    rows = records(data / "flickr30k_text", "results.csv", images=False)
    assert {row["line"]: row["error"] or row["text"] for row in rows} == expected


@pytest.mark.parametrize(
    ("name", "split"),
    [
        ("train-00000-of-00002.jsonl", 0),
        ("captions_val2017.jsonl", -1),
        ("validation/part-0.jsonl", 1),
        ("valid.txt", 1),
        ("the_turing_test.txt", -1),
        ("software_development.jsonl", -1),
        ("half_test.go", -1),
        ("test/main.py", -1),
        ("test_of_time.txt", -1),
        ("contest.jsonl", -1),
        ("train_test.jsonl", -1),
        ("test/train_station.jpg", 2),
    ],
)
def test_a_name_gives_its_split(tmp_path, name, split):
    save(tmp_path, {name: DOCUMENT if name.endswith("jsonl") else "x"})
    assert [row["split"] for row in records(tmp_path)] == [split]


@pytest.mark.parametrize(
    ("name", "sibling", "split"),
    [
        ("captions_val2017.jsonl", "captions_train2017.jsonl", 1),
        ("TinyStoriesV2-valid.txt", "TinyStoriesV2-train.txt", 1),
        ("wiki.test.txt", "wiki.train.txt", 2),
        ("en_ewt-ud-dev.jsonl", "en_ewt-ud-train.jsonl", 1),
        ("myTestSet.jsonl", "myTrainSet.jsonl", 2),
        ("test/main.py", "train/main.py", 2),
        ("the_turing_test.txt", "the_night_train.txt", -1),
    ],
)
def test_a_part_of_a_name_gives_its_split_beside_one_for_train(tmp_path, name, sibling, split):
    save(tmp_path, dict.fromkeys((name, sibling), DOCUMENT if name.endswith("jsonl") else "x"))
    assert [row["split"] for row in records(tmp_path, name)] == [split]


@pytest.mark.parametrize(
    ("files", "taken", "skipped"),
    [
        ({"a.jsonl": DOCUMENT, "b.parquet": parquet([{"Content": "y"}]), "c.txt": "z"}, 3, None),
        (
            {"a.jsonl": DOCUMENT, "logo.png": "", "config.json": '{"a": 1}', "run.py": "x"},
            1,
            "config.json, logo.png, run.py",
        ),
        ({"a.jsonl": CAPTION, "a.jpg": "", "notes.txt": "x"}, 1, "notes.txt"),
        (
            {"0.tar": tar({"a.jpg": b"", "a.txt": b"x"}), "0.parquet": b"", "0_stats.json": "{}"},
            1,
            "0.parquet, 0_stats.json",
        ),
        ({"a.md": "x", "b.md": "y", "README.md": "z", ".tokloom/c.md": "z"}, 2, "README.md"),
    ],
)
def test_a_folders_side_files_are_skipped_and_named(tmp_path, files, taken, skipped):
    source = source_at(save(tmp_path, files), ".")
    assert (source.files, source.found.get("skipped")) == (list(files)[:taken], skipped)


@pytest.mark.parametrize(
    ("files", "settings", "message"),
    [
        ({"a.jsonl": DOCUMENT, "b.jsonl": DOCUMENT}, {}, r"(?s)2 sources.*a\.jsonl.*b\.jsonl.*set source"),
        (
            {"a.jsonl": jsonl([{"text": "x", "caption": "y"}])},
            {},
            r'"text" and "caption".*source\.fields\.text',
        ),
        ({"a.jsonl": CAPTION, "big/a.jpg": "", "small/a.jpg": ""}, {}, r"big and small.*source\.images"),
        ({"a.jsonl": CAPTION}, {}, r"a\.jpg.*source\.images.*false"),
        ({"a.jsonl": CAPTION}, {"images": "nowhere"}, "nowhere is not a folder"),
        (
            {"a.jsonl": jsonl([{"prompt": "x", "reply": "y"}])},
            {},
            r"has prompt, reply.*source\.fields\.text, prompt, answer",
        ),
        ({"a.jsonl": jsonl([{"words": "x"}])}, {"text_only": True}, "--text-field"),
        ({"a.jsonl": DOCUMENT}, {"fields": {"text": "txet"}}, "did you mean text"),
        ({"a.jsonl": DOCUMENT}, {"format": "jsnol", "text_only": True}, "--input-format.*did you mean jsonl"),
        ({"a.jsonl": DOCUMENT}, {"format": "parquet"}, "not parquet"),
        ({"a.jsonl": DOCUMENT}, {"path": "a.json"}, r"did you mean a\.jsonl"),
        ({"a.jsonl": DOCUMENT}, {"path": "../a.jsonl"}, "must lie in the data folder"),
        ({"a.jsonl": DOCUMENT}, {"path": "*.csv"}, "no file matches"),
        (
            {"a.jsonl": DOCUMENT, "b.jsonl": jsonl([{"words": "x"}])},
            {"path": "."},
            r"b\.jsonl: no text field",
        ),
        ({"a.parquet": "version https://git-lfs.github.com/spec/v1\n"}, {}, "git lfs pull"),
        ({"a.7z": b"7z\xbc\xaf"}, {}, "unpack it"),
        ({"a.json": "<html>\n<body>\n"}, {}, "not JSON"),
        ({"a.tar": tar({"Images/a.jpg": b"", "captions.txt": b"a.jpg,x"})}, {}, "unpack it"),
        ({"a.jpg": "", "b.jpg": "", "a.csv": "x,y\n1,2\n"}, {}, r"a\.csv.*source\.format to images"),
    ],
)
def test_a_refusal_names_its_cause_and_the_setting_that_decides(tmp_path, files, settings, message):
    with pytest.raises(UserError, match=message):
        records(save(tmp_path, files), **settings)


def test_settings_decide_between_readings(tmp_path):
    row = {"photo": "a", "text": "x", "caption": "y"}
    save(tmp_path, {"a.jsonl": jsonl([row]), "big/a.jpg": "", "small/a.jpg": ""})
    (record,) = records(tmp_path, images="small", fields={"text": "caption", "image": "photo"})
    assert (record["text"], record["images"]) == ("y", ["small/a.jpg"])


def test_a_file_name_beside_a_document_is_no_image(tmp_path):
    (record,) = records(save(tmp_path, {"a.jsonl": jsonl([{"file_name": "a.py", "content": "x"}])}))
    assert (record["text"], record["images"]) == ("x", [])


def test_text_only_takes_every_record_for_a_document(tmp_path):
    row = {"image": "a.jpg", "text": "x", "caption": "y", "split": "test"}
    save(
        tmp_path, {"a.json.gz": gzip.compress(json.dumps(row).encode()), "b.txt": "image,caption\na.jpg,x\n"}
    )
    rows = records(tmp_path, ".", text_only=True)
    assert [(row["text"], row["images"], row["split"]) for row in rows] == [
        ("x", [], 2),
        ("image,caption\na.jpg,x\n", [], -1),
    ]


def test_an_image_without_its_caption_file_is_reported(tmp_path):
    save(tmp_path, {"a.jpg": "", "a.txt": "x\n".encode("utf-16"), "b.jpg": "", "c.png": "", "c.png.txt": "y"})
    assert [text.partition(":")[0] for text in texts(tmp_path)] == ["x", "no caption", "y"]
    assert texts(tmp_path, format="images") == ["", "", ""]
