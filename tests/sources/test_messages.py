"""Each vendor's message format gives the same turns, reasoning, calls and images."""

import base64
import io
import json

import pandas as pd
import pytest

from tests.sources.messages import OSLO, RAIN, ROME, WITH_IDS, asking, said, turn
from tests.sources.saving import (
    accounted,
    jsonl,
    parquet,
    picture,
    records,
    save,
    talk_of,
    talks,
)
from tokloom.files.archives import read_place


def one(folder, row, **settings):
    """A row's conversation, of which no field may be left over."""
    (record,), unused = accounted(save(folder, {"a.jsonl": jsonl([row])}), "a.jsonl", **settings)
    assert not record["error"] and not unused
    return talk_of(record["text"])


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


@pytest.mark.parametrize("form", ["PNG", "JPEG", "GIF", "WEBP"])
@pytest.mark.parametrize("write", [jsonl, parquet, lambda rows: jsonl(rows).replace("/", "\\/")])
def test_bare_base64_is_an_image_in_every_layout(tmp_path, form, write):
    data = base64.b64encode(content := picture(form)).decode()
    source, asked = {"type": "base64", "media_type": "image/png", "data": data}, {"type": "text", "text": "Q"}
    rows = {
        "a": asking(asked, images=[data]),
        "b": asking({"type": "image", "source": source}, asked),
        "c": {
            "contents": [{"parts": [{"inlineData": {"mimeType": "image/png", "data": data}}, {"text": "Q"}]}]
        },
    }
    for name, row in rows.items():
        (record,) = records(save(tmp_path, {name: write([row])}), name)
        assert talk_of(record["text"])["turns"][0] == turn("user", None, "Q")
        assert read_place(str(tmp_path), *record["images"]) == content


@pytest.mark.parametrize(
    ("row", "parts"),
    [
        (asking({"type": "image_url", "value": "a.jpg"}, "Q", {"image": "b.jpg"}), [None, "Q", None]),
        (asking("Q", images=["a.jpg", "b.jpg"]), [None, None, "Q"]),
        (asking({"image": "a.jpg"}, {"image": "b.jpg"}, "<IMG_CONTEXT>\nQ<IMG_CONTEXT>"), [None, "Q", None]),
        ({"images": ["a.jpg", "b.jpg"], "text": "Q", "answer": "A"}, [None, None, "Q"]),
    ],
)
def test_images_go_to_their_markers_or_else_first(tmp_path, row, parts):
    (record,) = records(save(tmp_path, {"a.jsonl": jsonl([row]), "a.jpg": "", "b.jpg": ""}))
    assert talk_of(record["text"])["turns"] == [turn("user", *parts), turn("assistant", "A")]
    assert record["images"] == ["a.jpg", "b.jpg"]
