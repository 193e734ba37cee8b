import json

import pytest

from tests.sources.saving import jsonl, parquet, records, save, table, talk_of

PHOTOS = {"images/a.jpg": "a", "images/b.jpg": "b"}


def read_one(folder, row, **settings):
    (record,) = records(save(folder, PHOTOS | {"a.jsonl": jsonl([row])}), "a.jsonl", **settings)
    return record["error"] or (talk_of(record["text"]), record["images"])


def turns(*spoken):
    return {"turns": [{"role": role, "parts": list(parts)} for role, *parts in spoken]}


def llava(question, **more):
    return {"conversations": [{"from": "human", "value": question}, {"from": "gpt", "value": "A"}], **more}


def openai(*content, **more):
    return {"messages": [{"role": "user", "content": content}, {"role": "assistant", "content": "A"}], **more}


Q = {"type": "text", "text": "Q"}


@pytest.mark.parametrize(
    "row",
    [
        llava("<image>\nQ", image="a.jpg"),
        llava("Q", image=["a.jpg"]),
        llava("<img>a.jpg</img>\nQ"),
        {
            "Image": "a.jpg",
            "Conversations": [{"From": "Human", "Value": "<IMAGE>Q"}, {"From": "GPT", "Value": "A"}],
        },
        openai({"type": "image"}, Q, images=["a.jpg"]),
        openai({"type": "image", "image": "a.jpg"}, Q),
        openai({"type": "image_url", "image_url": {"url": "file://a.jpg"}}, Q),
        {"instruction": "Q", "input": "", "output": "A", "images": ["a.jpg"]},
        {"question": "<|image_1|>Q", "answer": "A", "file_name": "a.jpg"},
        {"texts": [{"user": "Q", "assistant": "A", "source": "x"}], "images": ["a.jpg"]},
    ],
)
def test_every_layout_gives_the_same_conversation(tmp_path, row):
    assert read_one(tmp_path, row) == (turns(("user", None, "Q"), ("assistant", "A")), ["images/a.jpg"])


@pytest.mark.parametrize("write", [jsonl, parquet, table])
def test_the_container_does_not_change_a_conversation(tmp_path, write):
    row = llava("Q", system="S")
    stored = {**row, "conversations": json.dumps(row["conversations"])} if write is table else row
    (record,) = records(save(tmp_path, {"a.csv" if write is table else "a": write([stored])}))
    assert talk_of(record["text"]) == turns(("system", "S"), ("user", "Q"), ("assistant", "A"))
    assert json.loads(record["original"]) == stored


@pytest.mark.parametrize(
    ("question", "parts"),
    [
        ("<image>\n\n Q\n<image>", [None, "\n Q", None]),
        ("See\n<image>\nand <image> ", ["See\n", None, "\nand ", None, " "]),
        ("<image><image>", [None, None]),
    ],
)
def test_text_round_a_marker_is_kept_but_for_llavas_line_break(tmp_path, question, parts):
    talk, images = read_one(tmp_path, llava(question, image=["b.jpg", "a.jpg"]))
    assert (talk["turns"][0]["parts"], images) == (parts, ["images/b.jpg", "images/a.jpg"])


def test_alpaca_keeps_its_input_system_and_history(tmp_path):
    row = {
        "instruction": "I",
        "input": "X",
        "output": "O",
        "system": "S",
        "history": [["q", "a"]],
        "text": "I X O",
    }
    expected = turns(("system", "S"), ("user", "q"), ("assistant", "a"), ("user", "I\nX"), ("assistant", "O"))
    assert read_one(tmp_path, row) == (expected, [])
    assert records(tmp_path, "a.jsonl", fields={"text": "text"})[0]["text"] == "I X O"


def test_tool_calls_are_the_same_from_sharegpt_and_openai(tmp_path):
    tools, call = [{"name": "add"}], {"name": "add", "arguments": {"x": 1}}
    said = [("human", "Q"), ("function_call", json.dumps(call)), ("observation", "2")]
    sharegpt = {
        "conversations": [{"from": role, "value": text} for role, text in said],
        "tools": json.dumps(tools),
    }
    typed = {"type": "function", "function": {"name": "add", "arguments": '{"x": 1}'}}
    messages = [
        {"role": "user", "content": "Q"},
        {"role": "assistant", "content": None, "tool_calls": [typed]},
        {"role": "tool", "content": "2"},
    ]
    expected = turns(("user", "Q"), ("assistant",), ("tool", "2")) | {"tools": tools}
    expected["turns"][1]["calls"] = [call]
    assert (
        read_one(tmp_path, sharegpt)
        == read_one(tmp_path, {"messages": messages, "tools": tools})
        == (expected, [])
    )


def test_without_images_the_markers_go_and_the_name_stays(tmp_path):
    found = read_one(tmp_path, llava("<image>\nQ", image="x/a.jpg"), images=False)
    assert found == (turns(("user", "Q"), ("assistant", "A")), [])
    assert records(tmp_path, "a.jsonl", images=False)[0]["name"] == "a.jpg"


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        (llava("<image>Q"), "markers and images disagree: 1 marker, 0 images"),
        (llava("<image>Q", image=["a.jpg", "b.jpg"]), "markers and images disagree: 1 marker, 2 images"),
        (llava("<image_2><image_1>", image=["a.jpg", "b.jpg"]), "markers and images disagree"),
        (llava("<video>Q", video=None), "markers and videos disagree: 1 marker, 0 videos"),
        (openai({"type": "input_file"}), "unsupported content: input_file"),
        (llava(None), "malformed conversation"),
        ({"messages": [{"role": "narrator", "content": "x"}]}, "unknown role: narrator"),
        ({"messages": []}, "empty conversation"),
        ({"prompt": "Q", "answer": ""}, "empty answer"),
    ],
)
def test_a_conversation_that_cannot_be_read_right_is_rejected(tmp_path, row, reason):
    assert read_one(tmp_path, row).startswith(reason)
