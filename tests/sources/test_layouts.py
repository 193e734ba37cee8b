"""The layouts that people download, and the types of Arrow and `datasets`."""

import base64
import datetime
import gzip
import io
import json

import datasets
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from tests.sources.saving import accounted, jsonl, parquet, records, save, source_at, table, tar, texts
from tokloom.core.errors import UserError
from tokloom.files.places import read_place
from tokloom.store.record import Kind

RAIN = {"name": "rain", "parameters": {"type": "object", "properties": {"city": {"type": "string"}}}}
OSLO, ROME = ({"name": "rain", "arguments": {"city": city}} for city in ("Oslo", "Rome"))


def picture(form, colour="red"):
    Image.new("RGB", (8, 8), colour).save(file := io.BytesIO(), form)
    return file.getvalue()


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def turn(role, *parts, **more):
    return {"role": role, "parts": list(parts), **more}


def talks(folder, path="auto", **settings):
    return [row["error"] or json.loads(row["text"]) for row in records(folder, path, **settings)]


def one(folder, row, **settings):
    """A row's conversation, of which no field may be left over."""
    (record,), unused = accounted(save(folder, {"a.jsonl": jsonl([row])}), "a.jsonl", **settings)
    assert not record["error"] and not unused
    return json.loads(record["text"])


@pytest.mark.parametrize(
    "row",
    [
        [said("system", "S"), said("user", "Q"), said("assistant", "A")],
        {"system": [{"type": "text", "text": "S"}], "messages": [said("user", "Q"), said("assistant", "A")]},
        {
            "systemInstruction": {"parts": [{"text": "S"}]},
            "contents": [
                {"role": "user", "parts": [{"text": "Q"}]},
                {"role": "model", "parts": [{"text": "A"}]},
            ],
        },
        {"conversation": [{"system": "S", "input": "Q", "output": "A"}]},
        {"system": "S", "conversation": [{"system": "", "input": "Q", "output": "A"}]},
        {"system": "S", "prompt": [said("user", "Q")], "completion": said("assistant", "A")},
        {"system": "S", "messages": [said("user", [{"type": "text", "value": "Q"}]), said("assistant", "A")]},
    ],
)
def test_every_layout_gives_the_same_turns(tmp_path, row):
    assert one(tmp_path, row) == {"turns": [turn("system", "S"), turn("user", "Q"), turn("assistant", "A")]}


@pytest.mark.parametrize("through_parquet", [False, True])
def test_messages_that_pandas_wrote_into_a_csv_are_read(tmp_path, through_parquet):
    frame = pd.DataFrame([{"messages": [said("user", "It's\n{}"), said("assistant", "A")]}])
    if through_parquet:  # the lists become numpy's
        frame = pd.read_parquet(io.BytesIO(frame.to_parquet()))
    frame.to_csv(tmp_path / "a.csv")
    assert talks(tmp_path) == [{"turns": [turn("user", "It's\n{}"), turn("assistant", "A")]}]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [said("user", "Q"), said("assistant", "A", reasoning_content="R")]},
        {"messages": [said("user", "Q"), said("assistant", "A", thinking="R", reasoning_content="")]},
        {"messages": [said("user", "Q"), said("assistant", [{"type": "reasoning", "value": "R"}, "A"])]},
        {"messages": [said("user", "Q"), said("assistant", [{"type": "thinking", "thinking": "R"}, "A"])]},
        {"contents": [{"parts": ["Q"]}, {"role": "model", "parts": [{"text": "R", "thought": True}, "A"]}]},
        {"question": "Q", "reasoning": "R", "answer": "A"},
    ],
)
def test_reasoning_is_kept_unless_it_is_ignored(tmp_path, row):
    assert one(tmp_path, row)["turns"][1] == turn("assistant", "A", reasoning="R")
    assert one(tmp_path, row, ignore=("reasoning", "thinking", "reasoning_content"))["turns"][1] == turn(
        "assistant", "A"
    )


def _openai(call, number):
    function = {"name": call["name"], "arguments": json.dumps(call["arguments"])}
    return {"id": number, "type": "function", "function": function}


WITH_IDS = {
    "openai": {
        "tools": [RAIN],
        "messages": [
            said("user", "Q"),
            said("assistant", None, tool_calls=[_openai(OSLO, "1"), _openai(ROME, "2")]),
            said("tool", "no", tool_call_id="1"),
            said("tool", "yes", tool_call_id="2"),
        ],
    },
    "langchain": {
        "messages": [
            said("user", "Q", tools=json.dumps([RAIN])),
            said(
                "ai",
                "",
                tool_calls=[
                    {"name": "rain", "args": call["arguments"], "id": number, "type": "tool_call"}
                    for call, number in ((OSLO, "1"), (ROME, "2"))
                ],
            ),
            said("tool", "no", tool_call_id="1"),
            said("tool", "yes", tool_call_id="2"),
        ],
    },
    "anthropic": {
        "tools": [{"name": "rain", "input_schema": RAIN["parameters"]}],
        "messages": [
            said("user", "Q"),
            said(
                "assistant",
                [
                    {"type": "tool_use", "id": number, "name": "rain", "input": call["arguments"]}
                    for call, number in ((OSLO, "1"), (ROME, "2"))
                ],
            ),
            said(
                "user",
                [
                    {"type": "tool_result", "tool_use_id": "1", "content": "no"},
                    {"type": "tool_result", "tool_use_id": "2", "content": [{"type": "text", "text": "yes"}]},
                ],
            ),
        ],
    },
}


@pytest.mark.parametrize("name", WITH_IDS)
def test_parallel_calls_keep_their_ids_and_definitions(tmp_path, name):
    calls = turn("assistant", calls=[OSLO | {"id": "1"}, ROME | {"id": "2"}])
    results = [turn("tool", "no", call_id="1"), turn("tool", "yes", call_id="2")]
    assert one(tmp_path, WITH_IDS[name]) == {"turns": [turn("user", "Q"), calls, *results], "tools": [RAIN]}


def test_calls_in_a_row_are_one_turn(tmp_path):
    calls = [said("tool_call", json.dumps(call)) for call in (OSLO, ROME)]
    talk = one(tmp_path, {"messages": [said("user", "Q"), said("assistant", "Wait."), *calls]})
    assert talk["turns"][1:] == [turn("assistant", "Wait.", calls=[OSLO, ROME])]


def test_geminis_calls_and_results_are_read(tmp_path):
    result = {"functionResponse": {"name": "rain", "response": {"mm": 0}}}
    row = {
        "tools": [{"functionDeclarations": [RAIN]}],
        "contents": [
            {"role": "model", "parts": [{"functionCall": {"name": "rain", "args": OSLO["arguments"]}}]},
            {"role": "user", "parts": [result, {"text": "Well?"}]},
        ],
    }
    turns = [turn("assistant", calls=[OSLO]), turn("tool", '{"mm": 0}', name="rain"), turn("user", "Well?")]
    assert one(tmp_path, row) == {"turns": turns, "tools": [RAIN]}


def test_a_call_whose_arguments_have_an_unknown_key_is_rejected(tmp_path):
    call = said("assistant", "", tool_calls=[{"name": "rain", "kwargs": {"city": "Oslo"}}])
    (reason,) = talks(save(tmp_path, {"a.jsonl": jsonl([{"messages": [call]}])}))
    assert reason.endswith("a tool call has no arguments, but messages.tool_calls.kwargs")


def _asking(*content, **more):
    answer = said("assistant", [{"type": "text", "text": "A"}])
    return {"messages": [said("user", list(content)), answer], **more}


@pytest.mark.parametrize("form", ["PNG", "JPEG", "GIF", "WEBP"])
@pytest.mark.parametrize("write", [jsonl, parquet, lambda rows: jsonl(rows).replace("/", "\\/")])
def test_bare_base64_is_an_image_in_every_layout(tmp_path, form, write):
    data = base64.b64encode(content := picture(form)).decode()
    source, asked = {"type": "base64", "media_type": "image/png", "data": data}, {"type": "text", "text": "Q"}
    rows = {
        "a": _asking(asked, images=[data]),
        "b": _asking({"type": "image", "source": source}, asked),
        "c": {
            "contents": [{"parts": [{"inlineData": {"mimeType": "image/png", "data": data}}, {"text": "Q"}]}]
        },
    }
    for name, row in rows.items():
        (record,) = records(save(tmp_path, {name: write([row])}), name)
        assert json.loads(record["text"])["turns"][0] == turn("user", None, "Q")
        assert read_place(str(tmp_path), *record["images"]) == content


@pytest.mark.parametrize(
    ("row", "parts"),
    [
        (_asking({"type": "image_url", "value": "a.jpg"}, "Q", {"image": "b.jpg"}), [None, "Q", None]),
        (_asking("Q", images=["a.jpg", "b.jpg"]), [None, None, "Q"]),
        (_asking({"image": "a.jpg"}, {"image": "b.jpg"}, "<IMG_CONTEXT>\nQ<IMG_CONTEXT>"), [None, "Q", None]),
        ({"images": ["a.jpg", "b.jpg"], "text": "Q", "answer": "A"}, [None, None, "Q"]),
    ],
)
def test_images_go_to_their_markers_or_else_first(tmp_path, row, parts):
    (record,) = records(save(tmp_path, {"a.jsonl": jsonl([row]), "a.jpg": "", "b.jpg": ""}))
    assert json.loads(record["text"])["turns"] == [turn("user", *parts), turn("assistant", "A")]
    assert record["images"] == ["a.jpg", "b.jpg"]


def _calling(name, **arguments):
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    schema = {"properties": {key: {"type": "string"} for key in arguments}}
    messages = [said("user", "Q"), said("assistant", "", tool_calls=[call])]
    return {"messages": messages, "tools": [{"name": name, "parameters": schema}]}


CALLING = [_calling("rain", city="Oslo"), _calling("play", genre="jazz")]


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
    assert unused["messages.at"].example.startswith("2024-05-01 12:00:00")


@pytest.mark.parametrize(("path", "text_only"), [("auto", False), (".", True), ("*.arrow", True)])
def test_a_saved_data_set_is_the_files_that_its_state_lists(tmp_path, path, text_only):
    datasets.Dataset.from_dict({"text": ["a", "b"]}).save_to_disk(tmp_path, num_shards=2)
    datasets.load_from_disk(tmp_path).map(lambda row: {"text": row["text"].upper()})
    assert len(list(tmp_path.glob("*.arrow"))) == 3
    assert texts(tmp_path, path, text_only=text_only) == ["a", "b"]
    (tmp_path / "data-00001-of-00002.arrow").unlink()
    with pytest.raises(UserError, match=r"state\.json: lists data-00001"):
        texts(tmp_path)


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
    assert not [field for field in unused.values() if field.warning]


def test_a_tars_numbered_images_are_one_record_and_an_extra_one_is_named(tmp_path):
    asking = json.dumps(_asking("Q")).encode()
    save(tmp_path, {"a.tar": tar({**{f"k.{n}.jpg": b"" for n in (10, 2)}, "k.json": asking})})
    assert records(tmp_path)[0]["images"] == ["a.tar//k.2.jpg", "a.tar//k.10.jpg"]
    save(
        tmp_path, {"a.tar": tar({"k.jpg": b"", "k.txt": b"x", "k.seg.png": b"", "k.cls": b"1", "x.py": b""})}
    )
    (row,), unused = accounted(tmp_path)
    assert row["images"] == ["a.tar//k.jpg"]
    assert {name: field.warning for name, field in unused.items()} == {
        "seg.png": True,
        "cls": False,
        "py": False,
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
