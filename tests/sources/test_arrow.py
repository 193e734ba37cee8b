"""The types of Arrow and `datasets` are read for what they mean."""

import datetime
import json

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.sources.messages import CALLING, said, turn
from tests.sources.saving import accounted, jsonl, parquet, save, talks, texts
from tokloom.core.errors import UserError


@pytest.mark.parametrize("as_json", [(), ("tools",), ("messages", "tools")])
def test_parquet_gives_the_same_conversations_as_json_lines(tmp_path, as_json):
    plain = datasets.Dataset.from_dict({key: [row[key] for row in CALLING] for key in CALLING[0]}).features
    features = datasets.Features(plain | dict.fromkeys(as_json, datasets.List(datasets.Json())))
    datasets.Dataset.from_list(CALLING, features=features).to_parquet(tmp_path / "a.parquet")
    save(tmp_path, {"a.jsonl": jsonl(CALLING), "padded.parquet": parquet(CALLING)})
    assert texts(tmp_path, "a.parquet") == texts(tmp_path, "padded.parquet") == texts(tmp_path, "a.jsonl")


@pytest.mark.parametrize("ignore", [(), ("id",)])
def test_a_class_label_is_its_name(tmp_path, ignore):
    rows = datasets.Dataset.from_dict({"id": [1, 2, 3], "question": ["Q"] * 3, "answer": [1, 0, -1]})
    rows = rows.cast_column("answer", datasets.ClassLabel(names=["blue", "red"]))
    rows.to_parquet(tmp_path / "a.parquet")
    rows.save_to_disk(tmp_path / "saved")
    for path in ("a.parquet", "saved"):
        red, blue, unlabelled = talks(tmp_path, path, ignore=ignore)
        assert [red["turns"][1]["parts"], blue["turns"][1]["parts"], unlabelled] == [
            ["red"],
            ["blue"],
            "empty answer",
        ]


def test_times_and_maps_do_not_cost_a_column(tmp_path):
    when = datetime.datetime(2024, 5, 1, 12)
    message = pa.struct([("role", pa.string()), ("content", pa.string()), ("at", pa.timestamp("ns", "UTC"))])
    columns = {
        "messages": pa.array([[said("user", "Q", at=when), said("assistant", "A")]], pa.list_(message))
    }
    columns["notes"] = pa.array([[("a", "b")]], pa.map_(pa.string(), pa.string()))
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    (record,), unused = accounted(tmp_path, keep=("notes",))
    assert json.loads(record["text"])["turns"][1] == turn("assistant", "A")
    assert json.loads(record["fields"]) == {"notes": {"a": "b"}}
    assert unused["messages.at"].count == 1


@pytest.mark.parametrize(("path", "text_only"), [("auto", False), (".", True), ("*.arrow", True)])
def test_a_saved_data_set_is_the_files_that_its_state_lists(tmp_path, path, text_only):
    datasets.Dataset.from_dict({"text": ["a", "b"]}).save_to_disk(tmp_path, num_shards=2)
    datasets.load_from_disk(tmp_path).map(lambda row: {"text": row["text"].upper()})
    assert len(list(tmp_path.glob("*.arrow"))) == 3
    assert texts(tmp_path, path, text_only=text_only) == ["a", "b"]
    (tmp_path / "data-00001-of-00002.arrow").unlink()
    with pytest.raises(UserError, match=r"state\.json: lists data-00001"):
        texts(tmp_path)
